"""Every export, imported again, has the same fields in the same roles, and the same steps and endings."""

import shutil

import h5py
import numpy as np
import pyarrow.parquet
import pytest
import zarr
from gymnasium import spaces
from played import NESTED, NUMBER, assert_same, episodes, joined, play

import mmreplay

LEAVES = [
    NUMBER,
    spaces.Box(-1, 1, (1,), np.float16),
    spaces.Box(0, 255, (3, 2), np.uint8),
    spaces.Box(0, 1, (2,), bool),
    spaces.Discrete(5, start=-2),
    spaces.MultiDiscrete([2, 3]),
    spaces.MultiBinary(2),
    spaces.Text(4, min_length=0, charset="aé漢 "),
]
KEYS = ["action", "reward", "obs", "terminated", "next_obs", "infos", "done", "t", "0", "a.b", "mmreplay"]


def random_space(rng, depth):
    kind = rng.integers(4) if depth else 0
    if kind == 2:
        return spaces.Tuple([random_space(rng, depth - 1) for _ in range(rng.integers(1, 3))])
    return random_dict(rng, depth - 1) if kind == 3 else LEAVES[rng.integers(len(LEAVES))]


def random_dict(rng, depth):
    keys = rng.choice(KEYS, rng.integers(1, 4), replace=False).tolist()
    return spaces.Dict([(key, random_space(rng, depth)) for key in keys])


def assert_returned(back, source):
    for (found, info, ending), (wanted, _, was) in zip(episodes(back.path), episodes(source), strict=True):
        assert info.get("has_start", True) == (wanted["t"][0] == 0) and ending == was.replace("open", "cut")
        assert_same(found, {**wanted, "t": wanted["t"] - wanted["t"][0], "priority": found["priority"]})


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("format", ["minari", "d4rl", "zarr", "npz", "parquet"])
def test_an_export_comes_back_as_it_was(make, imported, tmp_path, monkeypatch, format, seed):
    monkeypatch.setattr("mmreplay.formats.reading.PIECE_BYTES", [1, 1000, 1 << 23][seed % 3])
    rng = np.random.default_rng(seed)
    obs, action = (
        LEAVES[rng.integers(len(LEAVES) - 1)] if format == "d4rl" else random_space(rng, 2) for _ in range(2)
    )
    buffer = make(obs, action, extras=random_dict(rng, 1) if seed else None, capacity=70)
    buffer.info["tasks"] = {"0": "öffne"}
    source = play(buffer, 80, seed, has_finals=format == "minari" or seed == 0)
    mmreplay.export(source, tmp_path / "out-v0", format=format)
    report, back = imported(tmp_path / "out-v0")
    for name in ("observation_space", "action_space", "reward_space", "extras"):
        assert getattr(back, name) == getattr(buffer, name)
    assert (back.info["tasks"], report["notes"]) == ({"0": "öffne"}, [])
    assert_returned(back, source)


@pytest.mark.parametrize("format", ["zarr", "npz", "parquet"])
def test_a_field_that_the_store_lacks_is_not_found_in_a_name(make, imported, tmp_path, format):
    obs = spaces.Dict(action=NUMBER, terminated=NUMBER)
    buffer = make(obs, None, reward_space=None, extras={"reward": NUMBER})
    buffer.add({"action": 1, "terminated": 2}, None, None, None, False, False, extras={"reward": 3})
    mmreplay.export(buffer.path, tmp_path / "out", format=format)
    assert_returned(imported(tmp_path / "out")[1], buffer.path)


@pytest.mark.parametrize("format", ["minari", "d4rl", "zarr", "npz", "parquet"])
def test_a_reward_of_shape_one_stays_so_and_a_tilde_is_the_home_folder(make, tmp_path, monkeypatch, format):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    buffer = make(reward_space=spaces.Box(0, 9, (1,), np.int8))
    buffer.add(0, 0, [3], 1, True, False)
    mmreplay.copy(f"~/{buffer.path.name}", "~/copy")
    mmreplay.export("~/copy", "~/out-v0", format=format)
    mmreplay.import_dataset("~/out-v0", "~/back")
    assert_same(joined(tmp_path / "back"), joined(buffer.path))
    assert not (tmp_path / "~").exists()


def test_an_npz_export_that_numpy_saved_again_has_its_roles_in_its_names(make, imported, tmp_path):
    source = play(make(NESTED, extras={"cost": NUMBER}), 40)
    mmreplay.export(source, tmp_path / "out.npz", format="npz")
    with np.load(tmp_path / "out.npz") as archive:
        np.savez(tmp_path / "again.npz", **archive)
        np.savez(tmp_path / "reversed.npz", **{name: values[::-1] for name, values in archive.items()})
        np.savez(tmp_path / "more.npz", **archive, score=archive["t"])
    assert_returned(imported(tmp_path / "again.npz")[1], source)
    for name, cause in ("reversed", "order of episode and t"), ("more", "'score'"):
        with pytest.raises(mmreplay.DatasetError, match=cause):
            imported(tmp_path / f"{name}.npz")


def test_an_edited_or_zipped_zarr_export_keeps_its_extras_out_of_obs(make, imported, tmp_path):
    source = play(make(extras={"return_to_go": NUMBER}), 40)
    mmreplay.export(source, path := tmp_path / "out.zarr", format="zarr")
    assert_returned(imported(shutil.make_archive(path, "zip", path))[1], source)
    zarr.open_group(path, mode="r+", zarr_format=2)["data/obs"][:] = 7
    _, back = imported(path)
    steps = joined(back.path)
    assert back.observation_space.shape == () and "return_to_go" in back.extras
    assert set(steps["next_obs"][steps["has_next_obs"]]) == {7}


def test_endings_that_were_edited_in_a_d4rl_export_count(make, fill, imported, tmp_path):
    fill(buffer := make(), 6, 6)
    mmreplay.export(buffer.path, tmp_path / "out.hdf5", format="d4rl")
    with h5py.File(tmp_path / "out.hdf5", "r+") as file:
        file["timeouts"][1] = True
    assert imported(tmp_path / "out.hdf5")[1].episodes.table()["length"].tolist() == [2, 4]


def test_rows_taken_out_of_a_parquet_export_cut_their_episode(make, fill, imported, tmp_path):
    fill(buffer := make(), 6, 6)
    mmreplay.export(buffer.path, path := tmp_path / "out.parquet", format="parquet")
    pyarrow.parquet.write_table(pyarrow.parquet.read_table(path).take([0, 1, 3, 4, 5]), path)
    found = [(arrays["obs"].tolist(), ending) for arrays, _, ending in episodes(imported(path)[1].path)]
    assert found == [([0, 1], "cut"), ([3, 4, 5], "terminated")]
