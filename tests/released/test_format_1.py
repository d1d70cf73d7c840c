"""Stores that the first release wrote open, whole, and take more steps."""

import json

import numpy as np
import pytest
import samples
from samples import CHANNELS_LAST, EPISODE, NESTED, STACK, VECTOR, step, unpack

import mmreplay
from mmreplay.schema import trees

pytestmark = pytest.mark.usefixtures("no_syncs")
KEYS = ("obs", "action", "reward", "next_obs", "terminated", "truncated")
# For each store: its space, its streams, and the ids that it holds.
STORES = {
    "vector": (VECTOR, 2, range(200, 300)),
    "frames": (STACK, 3, range(180, 300)),
    "compacted": (CHANNELS_LAST, 1, range(40)),
    "nested": (NESTED, 1, range(20)),
    "priorities": (VECTOR, 1, range(30)),
    "writers": (VECTOR, 1, [*range(10), *range(1 << 48, (1 << 48) + 25)]),
    "checkpoint": (STACK, 1, range(30)),
    "killed": (STACK, 1, range(30)),
}


def check_steps(buffer, space, streams, ids):
    assert buffer.ids().tolist() == list(ids)
    assert buffer.observation_space == space
    for id in ids:
        number, stream = divmod(id % (1 << 48), streams)
        batch = buffer.get(id, fields=(*KEYS, "stream", "t"))
        expected = dict(
            zip(KEYS, step(space, number, stream), strict=True), stream=stream, t=number % EPISODE
        )
        trees.map(np.testing.assert_array_equal, expected, batch)
        following = min(number + 1, number // EPISODE * EPISODE + EPISODE - 1)
        if (target := id + (following - number) * streams) in ids:
            assert buffer.shift(id, 1)[0] == target


@pytest.mark.parametrize("name", STORES)
def test_it_holds_what_was_added(name, tmp_path, fingerprint):
    path = unpack(name, tmp_path)
    before = fingerprint(path)
    with mmreplay.open(path) as buffer:
        check_steps(buffer, *STORES[name])
    assert mmreplay.verify(path)["ok"]
    assert fingerprint(path) == before


@pytest.mark.parametrize("name", STORES)
def test_it_takes_more_steps_and_compacts(name, tmp_path):
    path, (space, _, ids) = unpack(name, tmp_path), STORES[name]
    with mmreplay.open(path, "a") as buffer:
        added = buffer.add(*step(space, 0), extras={"logp": 0} if buffer.extras else None)
        kept = buffer.get(buffer.ids())
    assert added == max(id for id in ids if id < 1 << 48) + 1
    mmreplay.compact(path)
    assert mmreplay.verify(path)["ok"]
    with mmreplay.open(path) as buffer:
        trees.map(np.testing.assert_array_equal, kept, buffer.get(buffer.ids()))


def test_the_line_that_created_it_resumes_it(tmp_path):
    with samples._create(unpack("vector", tmp_path), VECTOR, capacity=100, exist_ok=True) as buffer:
        assert buffer.info == {"note": {"seed": 2**70, "text": "größe"}}
        assert {episode.id: episode.info for episode in buffer.episodes if episode.info} == {
            40: {"task": "reach"}
        }


def test_extras_and_priorities(tmp_path):
    with mmreplay.open(unpack("nested", tmp_path / "a")) as buffer:
        np.testing.assert_array_equal(
            buffer.get([1, 19])["extras"]["logp"], np.float16([-1, -19]), strict=True
        )
    with mmreplay.open(unpack("priorities", tmp_path / "b")) as buffer:
        assert buffer.alpha == 0.7
        assert buffer.priorities([2, 3, 4, 29]).tolist() == [2.25, 100.5, 0, 29.25]


def test_its_checkpoint_opens_and_restores(tmp_path):
    path = unpack("checkpoint", tmp_path)
    check_steps(mmreplay.open(path, checkpoint="ten"), STACK, 1, range(10))
    with mmreplay.open(path, "a") as buffer:
        buffer.restore("ten")
        buffer.add(*step(STACK, 10))
        check_steps(buffer, STACK, 1, range(11))


def test_a_killed_one_has_the_priorities_and_info_of_its_last_commit(tmp_path):
    path = unpack("killed", tmp_path)
    assert not mmreplay.inspect(path)["closed"]
    with mmreplay.open(path, "a") as buffer:
        assert buffer.priorities([0, 10, 20]).tolist() == [2, 12, 22]
        assert buffer.info == {"played": 30}


@pytest.mark.parametrize("change", [{"format": 2}, {"features": ["warp"]}], ids=str)
def test_a_newer_format_is_refused_untouched(tmp_path, fingerprint, change):
    path, other = unpack("killed", tmp_path), unpack("killed", tmp_path / "other")
    document = json.loads((path / "zarr.json").read_text())
    document["attributes"]["mmreplay"] |= change
    (path / "zarr.json").write_text(json.dumps(document))
    before = fingerprint(path)
    for call in (
        mmreplay.open,
        mmreplay.inspect,
        mmreplay.compact,
        lambda path: mmreplay.open(path, "a"),
        lambda path: mmreplay.verify(path, repair=True),
        lambda path: mmreplay.sync(other, path, force=True),
        lambda path: samples._create(path, STACK, exist_ok=True),
    ):
        with pytest.raises(mmreplay.SchemaError, match="upgrade"):
            call(path)
    assert fingerprint(path) == before
