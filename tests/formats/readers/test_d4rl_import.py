import zlib

import numpy as np
import pytest
from gymnasium import spaces

from mmreplay.errors import DatasetError, SchemaError
from mmreplay.formats import reading
from mmreplay.formats.containers import hdf5, hdf5_chunks
from mmreplay.formats.readers import d4rl

h5py = pytest.importorskip("h5py")

ROWS = 30
FIELDS = ("obs", "action", "reward", "next_obs", "terminated", "truncated", "is_last", "has_next_obs")


def at(*rows):
    return np.isin(np.arange(ROWS), rows)


@pytest.fixture(params=[64, 64 * 7, 1 << 20])
def pieces(request, monkeypatch):
    monkeypatch.setattr(reading, "PIECE_BYTES", request.param)


@pytest.fixture
def written(tmp_path):
    def written(**changes):
        rng, path = np.random.default_rng(0), tmp_path / "data.hdf5"
        arrays = {
            "observations": rng.random((ROWS, 3), np.float32),
            "actions": rng.random((ROWS, 2), np.float32),
            "rewards": rng.random(ROWS, np.float32),
            "terminals": at(29),
        } | changes
        with h5py.File(path, "w") as file:
            for name, values in arrays.items():
                if values is not None:
                    file.create_dataset(name, data=values, compression="gzip" if np.ndim(values) else None)
        return path, arrays

    return written


@pytest.fixture
def rows(imported):
    def rows(path, **options):
        report, buffer = imported(path, format="d4rl", **options)
        return report, buffer.get(buffer.ids(), fields=FIELDS)

    return rows


def where(flags):
    return np.flatnonzero(flags).tolist()


def test_the_real_file_imports_row_for_row(real_data, imported, rows):
    path = real_data / "d4rl/maze2d-umaze-v1-sparse.hdf5"
    assert d4rl.matches(path)
    report, buffer = imported(path.parent, format="d4rl")
    assert (report["steps"], report["episodes"]) == (10_000, 137)
    assert "maze2d" in " ".join(report["notes"])
    batch = buffer.get(buffer.ids(), fields=(*FIELDS, "extras"))
    with h5py.File(path) as file:
        for field, name in zip(FIELDS[:3], ("observations", "actions", "rewards"), strict=True):
            np.testing.assert_array_equal(batch[field], file[name][:], strict=True)
        np.testing.assert_array_equal(batch["extras"]["infos"]["qpos"], file["infos/qpos"][:], strict=True)
        terminals = where(file["terminals"][:])
    assert where(batch["terminated"]) == where(batch["is_last"]) == terminals
    assert where(~batch["has_next_obs"]) == [*terminals, 9999]
    assert (batch["reward"].sum(), buffer.episodes.table()["ending"][-1]) == (815, "cut")
    report, batch = rows(path, episode_end="none")
    assert (report["episodes"], where(batch["terminated"])) == (1, terminals)


def test_next_obs_never_comes_from_across_an_ending(written, rows, pieces):
    path, arrays = written(
        terminals=at(6, 20)[:, None].astype("f4"), timeouts=at(13), rewards=np.ones((ROWS, 1))
    )
    report, batch = rows(path)
    assert (where(batch["terminated"]), where(batch["truncated"])) == ([6, 20], [13])
    assert where(~batch["has_next_obs"]) == [6, 13, 20, 29]
    known = np.flatnonzero(batch["has_next_obs"])
    np.testing.assert_array_equal(batch["next_obs"][known], arrays["observations"][known + 1])
    assert (batch["reward"].shape, batch["reward"].dtype) == ((ROWS,), np.float64)
    assert report["notes"][0] == "the last 9 rows have no ending, and are kept as a cut episode"
    assert len(report["notes"]) == 2 and "never draws 1 of the rewards" in report["notes"][1]


def test_next_observations_give_the_final_ones_even_of_one_step_episodes(written, rows, pieces):
    obs, terminals = np.arange(ROWS * 2.0).reshape(ROWS, 2), at(5, 6, 7, 8)
    following = np.where((terminals | at(29))[:, None], -obs, obs + 2)
    path, _ = written(observations=obs, next_observations=following, terminals=terminals, timeouts=at(29))
    report, batch = rows(path)
    np.testing.assert_array_equal(batch["next_obs"], following)
    assert (where(batch["is_last"]), report["notes"]) == ([5, 6, 7, 8, 29], [])


@pytest.mark.parametrize("terminals", [at(4, 5, 6, 7, 9, 20, 21), at(5, 20)])
def test_antmaze_terminals_are_kept_but_end_nothing(written, rows, pieces, terminals):
    goal = {"infos/goal": np.zeros((ROWS, 2))} if terminals.sum() == 2 else {}
    path, arrays = written(terminals=terminals, rewards=terminals * 1.0, timeouts=at(9, 29), **goal)
    report, batch = rows(path)
    assert (where(batch["is_last"]), where(batch["terminated"])) == ([9, 29], where(terminals))
    np.testing.assert_array_equal(batch["next_obs"][5], arrays["observations"][6])
    assert "AntMaze" in report["notes"][0]
    assert where(rows(path, episode_end="flags")[1]["is_last"]) == where(terminals | at(9, 29))


def test_runs_of_terminals_without_timeouts_need_an_option(written, rows):
    path, _ = written(terminals=at(4, 5, 6, 7))
    with pytest.raises(DatasetError, match=r"--max-episode-steps.*--episode-end"):
        rows(path)
    assert where(rows(path, max_episode_steps=10)[1]["is_last"]) == [9, 19, 29]
    assert where(rows(path, episode_end="terminals")[1]["is_last"]) == [4, 5, 6, 7]


def test_a_time_limit_counts_from_each_episodes_start(written, rows, pieces):
    _, batch = rows(written(terminals=at(2, 12, 23))[0], max_episode_steps=5)
    assert (where(batch["terminated"]), where(batch["truncated"])) == ([2, 12, 23], [7, 17, 22, 28])
    assert where(batch["is_last"]) == [2, 7, 12, 17, 22, 23, 28]


def test_jumps_in_position_can_end_episodes(written, rows, pieces):
    obs = np.tile(np.r_[0:7, 0:23][:, None] * 0.2, 3)
    batch = rows(written(observations=obs, timeouts=at(9))[0], episode_end="jumps")[1]
    assert (where(batch["is_last"]), where(batch["truncated"])) == ([6], [6, 9])


def test_antmaze_resets_that_its_timeouts_miss_end_episodes(written, rows):
    obs = np.tile(np.r_[0:12, 0:18][:, None] * 0.1, 29)
    more = {"infos/goal": np.zeros((ROWS, 2)), "terminals": at(9, 10, 11), "timeouts": at(13)}
    batch = rows(written(observations=obs, **more)[0])[1]
    assert where(batch["is_last"]) == where(batch["truncated"]) == [11, 13]


def test_without_timeouts_unclear_ends_are_refused(written, rows, monkeypatch):
    def path(*terminals):
        return written(observations=np.r_[0:5, 0:15, 0:10][:, None] * 1.0, terminals=at(*terminals))[0]

    assert where(rows(path(4, 19))[1]["is_last"]) == [4, 19]
    assert where(rows(path(4), max_episode_steps=15)[1]["is_last"]) == [4, 19]
    assert where(rows(path(4), episode_end="terminals")[1]["is_last"]) == [4]
    with pytest.raises(DatasetError, match=r"no terminals either.*--max-episode-steps"):
        rows(path())
    monkeypatch.setattr(reading, "PIECE_BYTES", 64 * 10)  # the jump lies between two pieces
    with pytest.raises(DatasetError, match=r"jumps at row 20.*--max-episode-steps"):
        rows(path(4))
    assert where(rows(path(4, 19))[1]["is_last"]) == [4, 19]
    monkeypatch.setattr(d4rl, "_LONGEST", 14)
    with pytest.raises(DatasetError, match=r"within 14 rows of row 5.*--max-episode-steps"):
        rows(path(4, 19))


def test_d3rlpy_1_keeps_discrete_actions(written, imported):
    actions = np.arange(ROWS, dtype=np.int32) % 4
    buffer = imported(written(actions=actions, episode_terminals=at(29), discrete_action=True)[0])[1]
    assert buffer.action_space == spaces.Discrete(4, dtype=np.int32)
    np.testing.assert_array_equal(buffer.get(buffer.ids())["action"], actions, strict=True)


def test_metadata_is_never_per_step(written, imported):
    more = {
        "metadata/algorithm": "SAC",
        "metadata/bias": np.ones(ROWS),
        "metadata/weight": np.ones((ROWS, 99)),
    }
    report, buffer = imported(written(**more, short=np.ones(3), timeouts=at(29))[0], format="d4rl")
    assert buffer.info["d4rl"] == {"algorithm": "SAC", "bias": [1.0] * ROWS}
    assert not buffer.extras
    assert "short" in report["notes"][0] and "metadata/weight" in report["notes"][1]


def test_d3rlpy_1_splits_on_episode_terminals(written, rows, pieces):
    path, _ = written(
        terminals=at(8, 9) * 1.0, episode_terminals=at(9, 29) * 1.0, discrete_action=False, version="1.0"
    )
    _, batch = rows(path)
    assert [where(batch[flag]) for flag in ("is_last", "terminated", "truncated")] == [[9, 29], [8, 9], [29]]


def test_d3rlpy_2_has_arrays_for_each_episode(tmp_path, rows):
    with h5py.File(tmp_path / "data.h5", "w") as file:
        file["columns"] = ["observations", "actions", "rewards", "terminated"]
        file["num_episodes"], file["version"] = 12, "2.1"
        for i in range(12):
            file[f"observations_{i}_0"], file[f"observations_{i}_1"] = np.full((2, 3), i), np.eye(2) * i
            file[f"actions_{i}"], file[f"rewards_{i}"] = np.full((2, 1), -i), np.full((2, 1), i / 2)
            file[f"terminated_{i}"] = i == 10
    assert d4rl.matches(tmp_path / "data.h5")
    report, batch = rows(tmp_path / "data.h5")
    number = np.arange(12).repeat(2)
    assert batch["obs"][0][:, 0].tolist() == batch["obs"][1].sum(1).tolist() == number.tolist()
    assert (batch["reward"] * 2).tolist() == (-batch["action"][:, 0]).tolist() == number.tolist()
    assert (report["episodes"], where(batch["terminated"]), batch["truncated"].sum()) == (12, [21], 11)
    assert where(batch["has_next_obs"]) == list(range(0, 24, 2))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"terminals": None}, "lacks terminals"),
        ({"rewards": np.ones(ROWS - 1)}, "rewards has 29 rows, where 30"),
        ({"terminals": np.full(ROWS, np.nan)}, "terminals holds nan"),
        ({"timeouts": np.zeros((ROWS, 2))}, "timeouts must have one flag a step"),
        ({"next_observations": np.ones((ROWS, 9))}, "not shaped like"),
        ({"observations": np.ones((ROWS, 2), complex)}, "observations: it holds neither numbers"),
    ],
)
def test_a_malformed_file_is_named(written, rows, changes, message):
    with pytest.raises(DatasetError, match=message):
        rows(written(**changes)[0])


def test_wrong_options_are_refused(written, rows):
    with pytest.raises(SchemaError, match="episode_end"):
        rows(written()[0], episode_end="soon")
    with pytest.raises(DatasetError, match="no timeouts"):
        rows(written()[0], episode_end="timeouts")


def _other_file(file):
    other = file.filename + ".other"
    with h5py.File(other, "w") as outside:
        outside["x"] = np.ones((ROWS, 3))
    return other


def external_link(file):
    file["observations"] = h5py.ExternalLink(_other_file(file), "x")


def soft_link_to_external(file):
    file["zone"] = h5py.ExternalLink(_other_file(file), "/")
    file["observations"] = h5py.SoftLink("/zone/x")


def external_storage(file):
    file.create_dataset("observations", (ROWS, 3), "u1", external=[(_other_file(file), 0, 90)])


def external_virtual(file):
    layout = h5py.VirtualLayout((ROWS, 3), "f8")
    layout[:] = h5py.VirtualSource(_other_file(file), "x", (ROWS, 3))
    file.create_virtual_dataset("observations", layout)


def circle(file):
    file["observations/again"] = file


def missing_chunk(file):
    file.create_dataset("observations", (ROWS, 3), "f4", chunks=(10, 3))[:20] = 1


def unwritten(file):
    file.create_dataset("observations", (ROWS, 3), "f4")


def huge_row(file):
    file.create_dataset("observations", (ROWS, 10**10), "f4", chunks=(1, 100))


def huge_chunk(file):
    file.create_dataset("observations", (ROWS, 3), "f4", chunks=(10**8, 3), maxshape=(None, 3))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        *(
            (make, "external")
            for make in (external_link, soft_link_to_external, external_storage, external_virtual)
        ),
        (circle, "nested too deeply"),
        (missing_chunk, "never written"),
        (unwritten, "never written"),
        (huge_row, "declares"),
        (huge_chunk, "chunk of observations declares"),
    ],
)
def test_data_that_is_not_in_the_file_is_refused(written, rows, make, message):
    path, _ = written(observations=None)
    with h5py.File(path, "a") as file:
        make(file)
    with pytest.raises(DatasetError, match=message):
        rows(path)


def test_a_damaged_chunk_is_an_error(written, rows):
    path, _ = written()
    with h5py.File(path) as file:
        chunk = file["actions"].id.get_chunk_info(0)
    data = bytearray(path.read_bytes())
    data[chunk.byte_offset + chunk.size // 2] ^= 1
    path.write_bytes(data)
    with pytest.raises(DatasetError, match="actions is damaged"):
        rows(path)


@pytest.mark.parametrize("size", [8, 10_000_000])
def test_a_chunk_must_inflate_to_its_declared_size(written, rows, size):
    path, _ = written()
    with h5py.File(path, "a") as file:
        file["actions"].id.write_direct_chunk((0, 0), zlib.compress(bytes(size)))
    with pytest.raises(DatasetError, match="declared 240 bytes"):
        rows(path)


@pytest.mark.parametrize("band_bytes", [0, 1 << 20])
@pytest.mark.parametrize("chunks", [(40, 2, 3), (7, 5, 4), (1, 1, 1)])
@pytest.mark.parametrize(("compression", "shuffle"), [("gzip", False), ("gzip", True), ("lzf", False)])
def test_any_cut_into_pieces_decodes_each_chunk_once(
    tmp_path, monkeypatch, band_bytes, chunks, compression, shuffle
):
    monkeypatch.setattr(hdf5, "_BAND_BYTES", band_bytes)
    reader = hdf5_chunks.Inflating if compression == "gzip" else h5py.Dataset
    rng, decoded, read = np.random.default_rng(1), np.zeros((101, 5, 4), int), reader.__getitem__
    values = rng.random(decoded.shape).astype(">f4")

    def counting(self, selection):
        for chunk in dataset.iter_chunks((*np.index_exp[selection], slice(None), slice(None))[:3]):
            firsts = [part.start - part.start % size for part, size in zip(chunk, chunks, strict=True)]
            decoded[
                tuple(slice(first, first + size) for first, size in zip(firsts, chunks, strict=True))
            ] += 1
        return read(self, selection)

    with h5py.File(tmp_path / "data.h5", "w") as file:
        dataset = file.create_dataset(
            "x", data=values, chunks=chunks, compression=compression, shuffle=shuffle
        )
        array = hdf5.Array(dataset)
        monkeypatch.setattr(reader, "__getitem__", counting)
        taken = [array.take(count) for count in (1, 12, 3, 50, 14, 2, 19)]
    np.testing.assert_array_equal(np.concatenate(taken), values)
    assert (decoded == 1).all()


def test_a_tilde_means_the_home_folder(written, imported, monkeypatch):
    monkeypatch.setenv("HOME", str(written()[0].parent))
    assert imported("~/data.hdf5")[0]["steps"] == ROWS
