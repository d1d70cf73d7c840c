"""The first stores with updates, deletions, changed extras or a `reach` open, and take more."""

import json

import numpy as np
import pytest
from change_samples import DELETED, STREAMS, TURNS
from samples import EPISODE, STACK, step, unpack

import mmreplay

pytestmark = pytest.mark.usefixtures("no_syncs")
FEATURES = ["changed-extras", "deletions", "updates"]


def features(path):
    return json.loads((path / "zarr.json").read_text())["attributes"]["mmreplay"]["features"]


def check_changes(buffer, name):
    ids = np.delete(np.arange(30), DELETED)
    found, is_updated = buffer.get(ids), np.isin(ids, [8, 20])
    assert buffer.ids()[: len(ids)].tolist() == ids.tolist() and buffer.capacity == 50
    assert list(buffer.extras) == ["picture", "latent", "note"][: 3 if name == "unfolded" else 2]
    for key, position in (("obs", 0), ("next_obs", 3)):
        np.testing.assert_array_equal(found[key], [step(STACK, id)[position] for id in ids])
    assert (found["action"] == np.where((ids == 3) & (name == "unfolded"), 4, ids % 5)).all()
    assert (found["reward"] == np.where(is_updated, 200, ids)).all()
    assert (found["extras"]["picture"].T == np.where(is_updated, 200, ids)).all()
    assert (found["extras"]["latent"].T == 200 * is_updated).all()
    noted = {
        episode.id: episode.ids.tolist() for episode in buffer.episodes if episode.info == {"task": "reach"}
    }
    assert noted == {1: [7, 8], 5: [11, 12, 13]}


@pytest.mark.parametrize("name", ["folded", "unfolded"])
def test_it_has_its_changes_and_takes_more(name, tmp_path, fingerprint):
    path = unpack(name, tmp_path, "changes")
    before = fingerprint(path)
    with mmreplay.open(path) as buffer:
        check_changes(buffer, name)
    assert mmreplay.verify(path)["ok"] and features(path) == FEATURES
    assert fingerprint(path) == before

    with mmreplay.open(path, "a") as buffer:
        assert buffer.add(*step(STACK, 30), extras={"picture": np.zeros((16, 16), np.uint8)}) == 30
        buffer.update([30], {"extras": {"latent": np.ones((1, 5))}})
    mmreplay.compact(path)
    with mmreplay.open(path) as buffer:
        check_changes(buffer, name)
        assert buffer.get(30)["extras"]["latent"].tolist() == [1] * 5
    assert mmreplay.verify(path)["ok"]


def test_steps_that_reach_far_back_keep_their_frames_through_eviction(tmp_path):
    path = unpack("reach", tmp_path, "changes")
    assert features(path) == ["reach"]
    with mmreplay.open(path, "a") as buffer:
        for first in range(STREAMS * TURNS - 500, STREAMS * TURNS, 130):
            buffer.trim(first)
            found = buffer.get(buffer.ids(), fields=["obs", "t"])
            places = [divmod(id, STREAMS) for id in range(first, STREAMS * TURNS)]
            np.testing.assert_array_equal(found["obs"], [step(STACK, *place)[0] for place in places])
            assert found["t"].tolist() == [number % EPISODE for number, _ in places]
    assert mmreplay.verify(path)["ok"]
