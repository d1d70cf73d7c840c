"""The first stores with encoded pictures open, and give each step its frame."""

import tarfile
from pathlib import Path

import numpy as np
import pytest
from camera_samples import CAMERAS, ROWS, SMALL, observation
from footage import pictures

import mmreplay

pytestmark = pytest.mark.usefixtures("no_syncs")


def unpack(name, folder):
    with tarfile.open(Path(__file__).parent / "groups" / f"{name}.tar.xz") as tar:
        tar.extractall(folder, filter="data")
    return folder / "store"


def nearest(found, candidates):
    """Which picture each is. Libraries may convert colours a little differently, so no pixels are frozen."""
    errors = np.abs(found[:, None].astype(int) - candidates).reshape(len(found), len(candidates), -1).mean(2)
    assert errors.min(axis=1).max() < 15
    return errors.argmin(axis=1).tolist()


def test_imported_video_and_images(tmp_path):
    path = unpack("imported", tmp_path)
    for _ in range(2):
        assert mmreplay.verify(path)["ok"]
        with mmreplay.open(path) as buffer:
            obs = buffer.get(buffer.ids())["obs"]
        for seed, name in enumerate(CAMERAS):
            assert nearest(obs[name], pictures(12, seed)) == ROWS.tolist(), name
        assert (obs["png"] == SMALL[ROWS]).all() and nearest(obs["jpeg"], SMALL) == ROWS.tolist()
        mmreplay.compact(path)


@pytest.mark.filterwarnings("error")
def test_a_killed_recording_takes_more_steps(tmp_path):
    path = unpack("recorded", tmp_path)
    with mmreplay.open(path, "a") as buffer:
        buffer.add(observation(0), None, 0, observation(1), False, False, extras={"goal": SMALL[2]})
        batch = buffer.get(buffer.ids())
    assert nearest(batch["obs"]["colour"], SMALL) == [*range(12), 0]
    assert nearest(batch["next_obs"]["greys"][:, 1], SMALL[..., 0]) == [*range(2, 14), 2]
    assert (batch["extras"]["goal"] == SMALL[[0] * 6 + [1] * 6 + [2]]).all()
    assert mmreplay.verify(path)["ok"]
