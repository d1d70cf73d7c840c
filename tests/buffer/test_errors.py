"""Bad input gets an error that names its cause, and changes nothing."""

import json
from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Graph, Sequence, Text, Tuple
from model import assert_same, stack

import mmreplay
from mmreplay import SchemaError

OBS = {"pixels": np.ones((2, 3), np.uint8), "speed": np.float32(1), "note": "ok"}
OBSERVATION_SPACE = Dict(pixels=Box(0, 255, (2, 3), np.uint8), speed=Box(0, 1, ()), note=Text(4))
STEP = {
    "obs": OBS,
    "action": 1,
    "reward": 0.5,
    "next_obs": OBS,
    "terminated": False,
    "truncated": False,
    "extras": {"value": 0.25},
}
BAD_STEPS = {
    "transposed": ({"obs": OBS | {"pixels": np.ones((3, 2), np.uint8)}}, "pixels"),
    "broadcastable": ({"next_obs": OBS | {"pixels": np.ones(3, np.uint8)}}, "pixels"),
    "extra axis": ({"action": [1]}, "action"),
    "fraction": ({"obs": OBS | {"pixels": np.full((2, 3), 0.5)}}, "pixels"),
    "too large": ({"next_obs": OBS | {"pixels": np.full((2, 3), 300)}}, "pixels"),
    "negative": ({"obs": OBS | {"pixels": np.full((2, 3), -1, np.int8)}}, "pixels"),
    "nan as integer": ({"action": np.nan}, "action"),
    "unsigned overflow": ({"action": np.uint64(2**63)}, "action"),
    "huge integer": ({"action": 2**70}, "action"),
    "integer rounded as float": ({"reward": 2**24 + 1}, "reward"),
    "float overflow": ({"reward": 1e300}, "reward"),
    "complex": ({"reward": 1j}, "reward"),
    "digits as text": ({"reward": "1"}, "reward"),
    "none": ({"action": None}, "action"),
    "missing key": ({"obs": {"pixels": OBS["pixels"], "note": ""}}, "speed"),
    "unknown key": ({"next_obs": OBS | {"sped": 1.0}}, "sped"),
    "no dict": ({"obs": np.ones(3)}, "obs"),
    "long text": ({"obs": OBS | {"note": "12345"}}, "note"),
    "number as text": ({"obs": OBS | {"note": 5}}, "note"),
    "flag of two": ({"terminated": 2}, "terminated"),
    "flag of a half": ({"truncated": 0.5}, "truncated"),
    "no extras": ({"extras": None}, "extras"),
    "unknown extra": ({"extras": {"value": 0.0, "entropy": 0.0}}, "entropy"),
}


@pytest.fixture
def started(make):
    """A buffer with one step. Afterwards it must go on as if the test had not touched it."""
    buffer = make(OBSERVATION_SPACE, extras={"value": Box(0, 1, ())}, capacity=2)
    buffer.add(**STEP)
    before = buffer.get([0])
    yield buffer
    assert buffer.add(**STEP) == 1
    assert_same(buffer.get([0]), before)
    assert buffer.episodes.table()["length"].tolist() == [2]
    assert buffer.priorities([0, 1]).tolist() == [1, 1]


def test_errors_derive_from_one_base_and_the_fitting_built_in():
    built_ins = {ValueError: ("SchemaError", "NotEnoughData"), OSError: ("LockedError", "CorruptError")}
    for built_in, names in built_ins.items():
        for name in names:
            assert {mmreplay.Error, built_in} <= set(getattr(mmreplay, name).__mro__)


@pytest.mark.parametrize("case", BAD_STEPS)
def test_a_bad_step_is_refused_by_name(started, case):
    change, name = BAD_STEPS[case]
    with pytest.raises(SchemaError, match=name):
        started.add(**STEP | change, priority=9)


@pytest.mark.parametrize("method", ["extend", "add_vector"])
@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"action": [1, 1, 0.5]}, "action"),
        ({"action": [1, [1, 1], 1]}, "action"),
        ({"reward": [0.0, 0.0]}, "reward"),
        ({"reward": 0.0}, "reward"),
        ({"next_obs": stack([OBS, OBS, OBS | {"note": "12345"}])}, "note"),
        ({"obs": stack([OBS] * 3) | {"note": "abc"}}, "note"),
        ({"has_next_obs": [True]}, "has_next_obs"),
        ({"next_obs": None, "has_next_obs": [True] * 3}, "next_obs"),
        ({"is_last": [0, 0, 3]}, "is_last"),
        ({"priority": [5.0, 5.0]}, "priority"),
    ],
)
def test_one_bad_row_refuses_the_whole_batch(started, method, change, name):
    with pytest.raises(SchemaError, match=name):
        getattr(started, method)(**stack([STEP] * 3) | change)


@pytest.mark.parametrize("stream", [-1, 2**20, 2**70, 0.5, "0"])
def test_a_bad_stream_is_refused(started, stream):
    with pytest.raises(SchemaError, match="stream"):
        started.add(**STEP, stream=stream)
    with pytest.raises(SchemaError, match="stream"):
        started.add_vector(**stack([STEP] * 2), streams=[1, stream])
    with pytest.raises(SchemaError, match="stream"):
        started.end_episode(stream)


@pytest.mark.parametrize(
    ("name", "value"), [("streams", [1, 1]), ("streams", [1]), ("mask", [True]), ("mask", [0, 2])]
)
def test_bad_streams_and_masks_are_refused(started, name, value):
    with pytest.raises(SchemaError, match=name.rstrip("s")):
        started.add_vector(**stack([STEP] * 2), **{name: value})


def test_a_value_for_a_field_that_was_left_out_is_refused(make):
    buffer = make(action_space=None, reward_space=None)
    for name, values in (("action", (1, None)), ("reward", (None, 1.0))):
        with pytest.raises(SchemaError, match=name):
            buffer.add(0, *values, 1, False, False)
    with pytest.raises(SchemaError, match="extras"):
        buffer.add(0, None, None, 1, False, False, extras={"value": 1})
    assert buffer.total_added == 0


@pytest.mark.parametrize(
    ("method", "arguments", "options", "name"),
    [
        ("sample", [-1], {}, "batch_size"),
        ("sample", [2.5], {}, "batch_size"),
        ("sample", [2], {"n_step": 3}, "gamma"),
        ("sample", [2], {"n_step": 0, "gamma": 0.9}, "n_step"),
        ("sample", [2], {"gamma": np.nan}, "gamma"),
        ("sample", [2], {"prioritized": True, "beta": np.nan}, "beta"),
        ("sample", [2], {"fields": ["obs/sped"]}, "sped"),
        ("sample", [2], {"fields": ["rewards"]}, "rewards"),
        ("sample_sequences", [2, 0], {}, "length"),
        ("sample_sequences", [2, 1], {"stride": 0}, "stride"),
        ("sample_sequences", [2, 1], {"boundary": "wrap"}, "wrap"),
        ("sample_sequences", [2, 1], {"layout": "dreamer"}, "dreamer"),
        ("get", [[0.5]], {}, "id"),
        ("get", [[0]], {"n_step": 2}, "gamma"),
        ("shift", [[0], [0.5]], {}, "offset"),
        ("shift", [[0, 0], [1, 2, 3]], {}, "shape|broadcast"),
        ("epoch", [0], {}, "batch_size"),
        ("epoch", [2], {"shard": (2, 2)}, "shard"),
        ("update_priorities", [[0, 0], [5.0]], {}, "shape"),
        ("update_priorities", [[0.5], [5.0]], {}, "id"),
        ("set_episode_info", [0, {"when": object()}], {}, "JSON"),
        ("trim", [0.5], {}, "before_id"),
    ],
)
def test_a_bad_argument_is_refused_by_name(started, method, arguments, options, name):
    with pytest.raises(SchemaError, match=name):
        getattr(started, method)(*arguments, **options)


@pytest.mark.parametrize("id", [1, 9, -2, 2**48 + 5])
def test_an_id_that_is_gone_or_was_never_issued_is_a_key_error(make, fill, id):
    buffer = make(capacity=3)
    fill(buffer, 5)
    for read in (buffer.get, buffer.priorities, lambda ids: buffer.shift(ids, 0)):
        with pytest.raises(KeyError, match=str(id)) as caught:
            read([3, id])
        assert isinstance(caught.value, mmreplay.Error)
    assert buffer.update_priorities([3, id, -1], [2.0, 2.0, 2.0]) == 1


@pytest.mark.parametrize("prioritized", [False, True])
@pytest.mark.parametrize("state", ["new", "cleared", "nothing eligible"])
def test_sampling_with_nothing_to_draw_raises(make, fill, state, prioritized):
    buffer = make()
    if state != "new":
        fill(buffer, 3, has_next_obs=[False] * 3)
    if state == "cleared":
        buffer.clear()
    with pytest.raises(mmreplay.NotEnoughData):
        buffer.sample(1, prioritized=prioritized)
    with pytest.raises(mmreplay.NotEnoughData):
        buffer.sample_sequences(1, 4, prioritized=prioritized)
    id = fill(buffer, 1)[0]
    assert buffer.sample(2, prioritized=prioritized)["id"].tolist() == [id, id]


@pytest.mark.parametrize("kind", ["missing", "empty", "file", "other files", "other zarr"])
@pytest.mark.parametrize("call", ["open", "append", "inspect", "verify", "compact"])
def test_a_path_that_is_no_store_is_refused_untouched(tmp_path, fingerprint, kind, call):
    path = tmp_path / "somewhere"
    if kind == "file":
        path.write_text("mine")
    elif kind != "missing":
        path.mkdir()
    if kind.startswith("other"):
        name = "zarr.json" if kind == "other zarr" else "notes.json"
        (path / name).write_text('{"zarr_format": 3, "node_type": "group"}')
    before = fingerprint(tmp_path)
    with pytest.raises(FileNotFoundError, match="somewhere") as caught:
        mmreplay.open(path, "a") if call == "append" else getattr(mmreplay, call)(path)
    assert isinstance(caught.value, mmreplay.Error)
    assert fingerprint(tmp_path) == before


@pytest.mark.parametrize("exist_ok", [False, True])
def test_create_never_takes_over_a_folder_with_other_files(tmp_path, fingerprint, exist_ok):
    (tmp_path / "thesis.tex").write_text("mine")
    before = fingerprint(tmp_path)
    with pytest.raises(mmreplay.Error, match=tmp_path.name):
        mmreplay.create(tmp_path, Discrete(2), Discrete(2), exist_ok=exist_ok)
    assert fingerprint(tmp_path) == before


@pytest.mark.parametrize(
    ("change", "error", "name"),
    [
        ({"exist_ok": False}, FileExistsError, "exist_ok"),
        ({"observation_space": Dict(goal=Box(0, 1, (3,)))}, SchemaError, "goal"),
        ({"observation_space": Dict(goal=Box(0, 1, (2,), np.float64))}, SchemaError, "float64"),
        ({"observation_space": Dict(goal=Box(0, 2, (2,)))}, SchemaError, "goal"),
        ({"observation_space": Dict(aim=Box(0, 1, (2,)))}, SchemaError, "aim|goal"),
        ({"action_space": Discrete(5)}, SchemaError, "action"),
        ({"action_space": None}, SchemaError, "action"),
        ({"reward_space": None}, SchemaError, "reward"),
        ({"extras": {"value": Discrete(2)}}, SchemaError, "extras"),
        ({"capacity": 11}, SchemaError, "capacity"),
        ({"capacity": None}, SchemaError, "capacity"),
        ({"alpha": 0.5}, SchemaError, "alpha"),
        ({"compression": "zstd"}, SchemaError, "compression"),
    ],
)
def test_creating_over_a_different_store_names_the_difference(make, fingerprint, change, error, name):
    options = {"observation_space": Dict(goal=Box(0, 1, (2,))), "action_space": Discrete(4), "capacity": 10}
    with make(**options) as buffer:
        buffer.add({"goal": [0, 1]}, 0, 0, None, False, False)
    before = fingerprint(Path(buffer.path))
    with pytest.raises(error, match=name):
        mmreplay.create(buffer.path, **options | {"exist_ok": True} | change)
    assert fingerprint(Path(buffer.path)) == before


def nested(depth):
    return Tuple([nested(depth - 1)]) if depth else Discrete(2)


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"capacity": 0}, "capacity"),
        ({"capacity": 2.5}, "capacity"),
        ({"alpha": -1}, "alpha"),
        ({"alpha": np.nan}, "alpha"),
        ({"compression": "gzip"}, "gzip"),
        ({"frame_stack": 0}, "frame_stack"),
        ({"flush_seconds": 0}, "flush_seconds"),
        ({"writers": 0}, "writers"),
        ({"writers": 4097}, "4,?096"),
        ({"observation_space": None}, "obs"),
        ({"observation_space": (4, 84, 84)}, "obs"),
        ({"observation_space": Dict(tokens=Sequence(Discrete(2)))}, "Sequence"),
        ({"action_space": Graph(Discrete(2), None)}, "Graph"),
        ({"extras": {"value": np.float32}}, "value"),
        ({"observation_space": nested(40)}, "32"),
        ({"observation_space": Tuple([Discrete(2)] * 1100)}, "1,?024"),
        ({"observation_space": Text(2**31)}, "1,073,741,824"),
        ({"observation_space": Dict(nothing=Box(0, 1, (0,)))}, "nothing"),
    ],
)
def test_bad_settings_and_excessive_spaces_create_nothing(tmp_path, change, name):
    options = {"observation_space": Discrete(2), "action_space": Discrete(2)} | change
    with pytest.raises(SchemaError, match=name):
        mmreplay.create(tmp_path / "store", **options)
    assert not list(tmp_path.iterdir())


def test_a_second_writer_is_refused_until_the_first_closes(make, fill):
    first = make()
    fill(first, 3)
    with mmreplay.open(first.path, "a") as second:
        for write in (lambda: fill(second, 1), second.clear, lambda: mmreplay.compact(first.path)):
            with pytest.raises(mmreplay.LockedError, match=Path(first.path).name):
                write()
        fill(first, 2)
        assert second.episodes.table()["length"].tolist() == [5]
        first.close()
        assert fill(second, 2).tolist() == [5, 6]
        assert second.get(second.ids())["obs"].tolist() == list(range(7))


def test_a_second_priority_owner_is_refused(make, fill):
    writer = make()
    fill(writer, 3)
    with mmreplay.open(writer.path, "a") as learner:
        learner.update_priorities([0], [0.5])
        with pytest.raises(mmreplay.LockedError, match="priorit"):
            writer.update_priorities([1], [0.25])
    writer.update_priorities([2], [0.125])
    assert writer.priorities([0, 1, 2]).tolist() == [0.5, 1, 0.125]


def test_a_read_only_handle_refuses_every_write(started):
    with mmreplay.open(started.path) as reader:
        for write in (
            lambda: reader.add(**STEP),
            lambda: reader.extend(**stack([STEP])),
            lambda: reader.add_vector(**stack([STEP])),
            lambda: reader.end_episode(0),
            lambda: reader.set_episode_info(0, {}),
            lambda: reader.trim(1),
            reader.clear,
        ):
            with pytest.raises(PermissionError, match="read-only"):
                write()


def test_an_unknown_mode_is_refused(started):
    with pytest.raises(SchemaError, match="mode"):
        mmreplay.open(started.path, "w")


def test_a_closed_handle_says_so(make, fill):
    buffer = make()
    fill(buffer, 3)
    epoch = buffer.epoch(1)
    buffer.close()
    for use in (lambda: buffer.sample(1), lambda: buffer.add(0, 0, 0, 1, False, False), lambda: next(epoch)):
        with pytest.raises(ValueError, match="closed"):
            use()


@pytest.mark.parametrize("mode", ["r", "a"])
@pytest.mark.parametrize(("change", "name"), [({"format": 99}, "99"), ({"features": ["warp"]}, "warp")])
def test_a_store_from_the_future_is_refused_untouched(make, fingerprint, mode, change, name):
    buffer = make()
    buffer.close()
    root = Path(buffer.path, "zarr.json")
    metadata = json.loads(root.read_text())
    assert set(change) <= set(metadata["attributes"]["mmreplay"])
    metadata["attributes"]["mmreplay"] |= change
    root.write_text(json.dumps(metadata))
    before = fingerprint(root.parent)
    with pytest.raises(SchemaError, match=name):
        mmreplay.open(buffer.path, mode)
    assert fingerprint(root.parent) == before
