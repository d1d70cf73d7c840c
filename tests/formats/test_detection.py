"""Files that resemble another format, or no longer their own, are never read by the wrong rules."""

import json
import shutil

import h5py
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from click.testing import CliRunner

import mmreplay
from mmreplay.errors import DatasetError
from mmreplay_cli.main import main

ROWS = np.arange(6, dtype=np.float32)[:, None]
ENDS = np.arange(6) % 3 == 2
CHUNK = {
    "image": ROWS,
    "action": np.array([1, 2, 0, 3, 4, 0]),
    "reward": np.array([0.0, 1, 2, 0, 3, 4]),
    "is_first": np.roll(ENDS, 1),
    "is_last": ENDS,
    "is_terminal": ENDS,
}


def write_hdf5(path, arrays):
    with h5py.File(path, "w") as file:
        file.update(arrays)
    return path


def test_a_dreamer_chunk_is_known_whatever_its_time_looks_like(tmp_path, imported):
    np.savez(tmp_path / "1700000000-aaa-bbb-6.npz", **CHUNK)
    _, buffer = imported(tmp_path / "1700000000-aaa-bbb-6.npz")
    assert buffer.get(buffer.ids())["action"].tolist() == [1, 2, 3, 4]


def test_a_renamed_dreamer_chunk_is_not_taken_for_one_episode(tmp_path, imported):
    np.savez(path := tmp_path / "chunk.npz", **CHUNK)
    with pytest.raises(DatasetError, match="--format .* as dreamerv3"):
        imported(path)
    with pytest.raises(DatasetError, match="is_first after its first row"):
        imported(path, format="exorl")
    _, buffer = imported(path, format="dreamerv3")
    assert buffer.get(buffer.ids())["action"].tolist() == [1, 2, 3, 4]


def test_d4rl_arrays_are_not_read_by_the_rules_of_ogbench(tmp_path, imported):
    np.savez(tmp_path / "d.npz", observations=ROWS, actions=ROWS, terminals=ENDS, timeouts=~ENDS)
    with pytest.raises(DatasetError, match="D4RL's"):
        imported(tmp_path / "d.npz", format="ogbench")


def test_a_d4rl_file_with_an_observation_too_many_is_refused(tmp_path, imported):
    arrays = {"observations": ROWS, "actions": ROWS[1:], "rewards": ROWS[1:], "terminals": ENDS[1:]}
    with pytest.raises(DatasetError, match="observations has 6 rows, where 5"):
        imported(write_hdf5(tmp_path / "d.hdf5", arrays))


@pytest.mark.parametrize(
    ("given", "message"),
    [("", "lacks metadata.json"), ("data/0", "one episode of"), ("data/0/part-0.parquet", "one episode of")],
)
def test_the_padding_of_a_minari_episode_never_becomes_a_step(tmp_path, imported, given, message):
    (folder := tmp_path / "set-v0" / "data" / "0").mkdir(parents=True)
    (folder / "metadata.json").write_text(json.dumps({"id": 0, "total_steps": 1}))
    table = pyarrow.table({"observations": [1, 2], "actions": [1, 0], "rewards": [1.0, 0.0]})
    pyarrow.parquet.write_table(table, folder / "part-0.parquet")
    with pytest.raises(DatasetError, match=message):
        imported(tmp_path / "set-v0" / given)


def test_lerobot_without_its_info_is_not_taken_for_a_log(tmp_path, imported):
    for name in ("meta", "data"):
        (tmp_path / "set" / name).mkdir(parents=True)
    (tmp_path / "set/meta/episodes.jsonl").write_text('{"episode_index": 0}')
    table = pyarrow.table({"observation.state": [1, 2], "action": [1, 0]})
    pyarrow.parquet.write_table(table, tmp_path / "set/data/episode_000000.parquet")
    with pytest.raises(DatasetError, match="meta/info.json is missing"):
        imported(tmp_path / "set")


@pytest.mark.parametrize("as_folder", [False, True])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[: len(data) // 2], "cut short"),
        (lambda data: b"", "is empty"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\nsize 12\n", "git lfs pull"),
    ],
)
def test_a_failed_download_is_named_as_such(tmp_path, imported, damage, message, as_folder):
    (folder := tmp_path / "set").mkdir()
    np.savez(path := folder / "maze.npz", observations=ROWS, actions=ROWS, terminals=ENDS)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(DatasetError, match=message):
        imported(folder if as_folder else path)


def test_a_folder_that_is_no_dataset_says_what_it_is(tmp_path, imported, make):
    (folder := tmp_path / "set").mkdir()
    with pytest.raises(DatasetError, match="folder is empty"):
        imported(folder)
    for name in "ab":
        write_hdf5(folder / f"{name}.hdf5", {"observations": ROWS, "actions": ROWS, "terminals": ENDS})
    with pytest.raises(DatasetError, match="one file, such as a.hdf5"):
        imported(folder)
    with pytest.raises(DatasetError, match="a store already"):
        imported(make().path)


def test_the_command_can_say_that_a_field_has_no_column(tmp_path, no_syncs):
    (tmp_path / "log.csv").write_text("t,obs,action,reward\n5,1,1,1\n5,2,1,1\n")
    demo = {f"data/demo_0/{key}": ROWS for key in ("obs/x", "actions", "rewards")}
    write_hdf5(tmp_path / "demo.hdf5", demo)
    for name, field, extra in ("log.csv", "t", "t"), ("demo.hdf5", "terminated", "rewards"):
        paths = [str(tmp_path / name), str(tmp_path / field)]
        result = CliRunner().invoke(main, ["import", *paths, "--column", f"{field}=", "--column", "reward="])
        assert result.exit_code == 0, result.output
        with mmreplay.open(paths[1]) as buffer:
            assert buffer.reward_space is None and extra in buffer.extras


def test_a_part_of_lerobot_says_what_the_whole_would_give(real_data, imported):
    report, _ = imported(min(real_data.glob("lerobot/*/data/*/*.parquet")))
    assert report["format"] == "parquet" and "without the videos" in report["notes"][0]


@pytest.mark.parametrize("is_zipped", [False, True])
def test_a_zarr_array_that_lost_its_description_is_not_passed_over(tmp_path, imported, make, fill, is_zipped):
    fill(buffer := make(), 4, 2)
    mmreplay.export(buffer.path, path := tmp_path / "out.zarr", format="zarr")
    (path / "data/reward/.zarray").unlink()
    with pytest.raises(DatasetError, match="data/reward has chunks, but its .zarray is missing"):
        imported(shutil.make_archive(path, "zip", path) if is_zipped else path)


def test_a_zarr_export_does_not_pose_as_a_zip_file(tmp_path, make, fill):
    fill(buffer := make(), 4, 2)
    with pytest.raises(DatasetError, match="makes a folder"):
        mmreplay.export(buffer.path, tmp_path / "out.zarr.zip", format="zarr")
    assert not (tmp_path / "out.zarr.zip").exists()
