"""Parquet logs. What they share with CSV logs is tested there."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from gymnasium import spaces

import mmreplay
from mmreplay.errors import DatasetError
from mmreplay.formats import reading
from mmreplay.formats.exporting import export
from mmreplay.schema import trees


@pytest.fixture
def load(tmp_path, imported):
    def load(columns, **options):
        pq.write_table(pa.table(columns), tmp_path / "log.parquet", row_group_size=2)
        report, buffer = imported(tmp_path / "log.parquet", **options)
        return buffer.get(buffer.ids()), " ".join(report["notes"])

    return load


def assert_same(found, expected):
    found, expected = dict(trees.items(found)), dict(trees.items(expected))
    assert found.keys() == expected.keys()
    for path, array in expected.items():
        np.testing.assert_array_equal(found[path], array, str(path), strict=True)


def test_lists_structs_and_tensors_keep_their_dtypes(load):
    rng = np.random.default_rng(0)
    obs = {
        "Image": rng.integers(0, 256, (5, 2, 3), np.uint8),
        "arm": {"angles": rng.random((5, 2), np.float32), "grid": rng.integers(0, 9, (5, 2, 2), np.int16)},
    }
    angles = pa.FixedSizeListArray.from_arrays(obs["arm"]["angles"].ravel(), 2)
    grid = pa.array(obs["arm"]["grid"].tolist(), pa.large_list(pa.list_(pa.int16())))
    arm = pa.StructArray.from_arrays([angles, grid], ["angles", "grid"])
    image = pa.FixedShapeTensorArray.from_numpy_ndarray(obs["Image"])
    action, reward = np.arange(5, dtype=np.uint64) + np.uint64(2**63), rng.random(5, np.float32)
    steps, notes = load(
        {
            "Observation": pa.StructArray.from_arrays([image, arm], ["Image", "arm"]),
            "action": action,
            "reward": reward,
            "task": pa.array(list("aabba")).dictionary_encode(),
            "when": pa.array(range(5), pa.timestamp("s")),
            "contacts": [[1], [2], [1, 2], [1, 2], [3]],
        }
    )
    extras = {"task": np.array(list("aabba"), object)}
    expected = {"obs": obs, "action": action, "reward": reward, "extras": extras}
    assert_same({key: steps[key] for key in expected}, expected)
    assert "skipped the column 'when'" in notes and "skipped the column 'contacts'" in notes


@pytest.mark.parametrize("done", [[False, True, True], [[0], [1], [1]]])
def test_a_lone_done_is_terminated_and_nulls_in_side_columns_are_nan(load, done):
    columns = {"obs": [1.0, 2.0, 3.0], "action": [0, 1, 0], "next.done": done, "lives": [3, None, 1]}
    steps, notes = load(columns)
    assert steps["terminated"].tolist() == [False, True, True] and "--ending" in notes
    np.testing.assert_array_equal(steps["extras"]["lives"], [3, np.nan, 1])
    assert load(columns, ending="truncated")[0]["truncated"].tolist() == [False, True, True]


def test_a_null_action_marks_the_final_observation(load):
    steps, _ = load({"obs": [[1.0], [2.0], [3.0]], "action": [[1], [2], None], "reward": [0.5, 1.5, None]})
    assert (steps["next_obs"].tolist(), steps["action"].tolist()) == ([[2], [3]], [[1], [2]])


@pytest.mark.parametrize(
    ("obs", "message"),
    [
        ([1.0, 2.0, None], "row 2 (from 0) has no value in the column 'obs'"),
        ([[1, 2], [3, None], [5, 6]], "row 1 (from 0) has missing values"),
        ([[1, 2], [3], [5, 6]], "row 1 (from 0) has lists of differing lengths, 2 and 1"),
        ([[1, 2], [3, 4], [5]], "row 2 (from 0) has the shape (1,), but row 0 (from 0) has the shape (2,)"),
        ([{"x": 1}, None, {"x": 2}], "row 1 (from 0) has no value in the column 'obs/x'"),
        ([b"a", b"b", b"c"], "the type binary"),
    ],
)
def test_values_that_a_store_cannot_hold_are_named(load, obs, message):
    with pytest.raises(DatasetError, match=re.escape(message)):
        load({"obs": obs, "action": [0, 0, 0]})


@pytest.mark.parametrize(
    ("name", "has_ids", "lengths"),
    [
        ("part-{}.parquet", True, [24]),
        ("episode={}/0.parquet", False, [2] * 12),
        ("{}.parquet", False, [2] * 12),
    ],
)
def test_parts_come_in_natural_order_and_join_only_on_evidence(tmp_path, imported, name, has_ids, lengths):
    for i in range(12):
        path = tmp_path / "log" / name.format(i)
        path.parent.mkdir(parents=True, exist_ok=True)
        ids = {"episode": [7, 7]} if has_ids else {}
        pq.write_table(pa.table({"obs": [2 * i, 2 * i + 1], "action": [0, 0], **ids}), path)
    (tmp_path / "log" / "_temporary.parquet").touch()
    _, buffer = imported(tmp_path / "log")
    assert buffer.get(buffer.ids())["obs"].tolist() == list(range(24))
    assert [len(episode) for episode in buffer.episodes] == lengths


def test_parts_with_other_columns_and_damaged_files_are_refused(tmp_path, imported):
    (folder := tmp_path / "log").mkdir()
    table = pa.table({"obs": [0.25, 0.75], "action": [0, 0]})
    pq.write_table(table, folder / "0.parquet", compression="none", write_page_checksum=True)
    pq.write_table(table.drop_columns("action"), folder / "1.parquet")
    with pytest.raises(DatasetError, match="only one of 0.parquet and 1.parquet has 'action'"):
        imported(folder)
    whole = (folder / "0.parquet").read_bytes()
    for damaged in (whole[:-20], whole.replace(np.float64(0.75).tobytes(), bytes(8), 1)):
        (folder / "0.parquet").write_bytes(damaged)
        with pytest.raises(DatasetError, match="0.parquet is damaged"):
            imported(folder / "0.parquet")


NESTED = spaces.Dict(
    camera=spaces.Box(0, 255, (2, 3, 1), np.uint8),
    Pair=spaces.Tuple([spaces.Discrete(9), spaces.Dict(goal=spaces.Box(0, 1, (1,), np.float16))]),
    mission=spaces.Text(5),
)


@pytest.mark.parametrize("piece_bytes", [1, reading.PIECE_BYTES])
@pytest.mark.parametrize("action_space", [spaces.Dict(only=spaces.Box(0, 1, (2,))), None])
def test_an_exported_store_comes_back_with_no_option(
    tmp_path, imported, monkeypatch, action_space, piece_bytes
):
    extras = spaces.Dict(done=spaces.MultiBinary(2), info=spaces.Dict(lives=spaces.Discrete(4)))
    for space in filter(None, (NESTED, extras, action_space)):
        space.seed(0)
    fields = ("obs", "reward", "next_obs", "terminated", "truncated", "extras", "is_last", "has_next_obs")
    fields += ("episode", "t") + ("action",) * (action_space is not None)
    marks = {2: {"is_last": False}, 4: {}, 6: {"is_last": True}, 7: {"has_next_obs": False}, 10: {}}
    with mmreplay.create(tmp_path / "store", NESTED, action_space, extras=extras) as store:
        obs = NESTED.sample()
        for i in range(14):
            action, next_obs = action_space and action_space.sample(), NESTED.sample()
            store.add(
                obs, action, i, next_obs, i in (2, 4), i == 10, extras=extras.sample(), **marks.get(i, {})
            )
            obs = NESTED.sample() if i in (4, 6, 8, 10) else next_obs  # 8 is a cut
        expected = store.get(store.ids(), fields=fields)
    export(tmp_path / "store", tmp_path / "log.parquet", format="parquet")
    monkeypatch.setattr(reading, "PIECE_BYTES", piece_bytes)
    report, buffer = imported(tmp_path / "log.parquet")
    assert_same(buffer.get(buffer.ids(), fields=fields), expected)
    assert (report["format"], report["notes"]) == ("parquet", [])
