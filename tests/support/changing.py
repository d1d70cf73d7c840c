"""Stores that get changed. Each value reveals its step, and the number of the update that wrote it."""

import functools
import tempfile
from pathlib import Path

import numpy as np
import pytest
from children import Child
from gymnasium.spaces import Box, Discrete, Text
from model import assert_same, bits, map_leaves

import mmreplay

EPISODE_LENGTH = 10
NUMBER = Box(-(2**62), 2**62, (), np.int64)
# A plain column, a compressed one, and text.
EXTRAS = {
    "latent": Box(0, 2**62, (160,), np.int64),
    "picture": Box(0, 255, (16, 16, 3), np.uint8),
    "word": Text(20),
}
LATER = {"later": Box(0, 9, (3,), np.float32)}


def create(path, rows=16, **options):
    """With so many rows in a file."""
    options = {"extras": EXTRAS, "flush_seconds": None, "seed": 0, "exist_ok": True} | options
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("mmreplay.layout.planning.MAX_ROWS", rows)
        return mmreplay.create(path, NUMBER, Discrete(2**62), **options)


def values(ids, version):
    """The argument of `update`. A step is added with version 0."""
    ids = np.asarray(ids, np.int64)
    stamps = np.asarray(np.asarray(version, np.int64) << 24 | ids % 9_999_991)
    extras = {
        "latent": stamps[..., None].repeat(160, -1),
        "picture": stamps[..., None].repeat(96, -1).view(np.uint8).reshape(*ids.shape, 16, 16, 3),
        "word": stamps.astype(str).astype(object),
    }
    return {"action": stamps, "reward": np.asarray(stamps >> 24, np.float32), "extras": extras}


def add(buffer, count, first=None):
    """A step's obs is its id. Its next_obs is one more, and negated at an episode's end."""
    ids = (buffer.total_added if first is None else first) + np.arange(count)
    ends, rows = (ids % 2**48 + 1) % EPISODE_LENGTH == 0, values(ids, 0)
    extras = {name: rows["extras"][name] for name in buffer.extras if name in EXTRAS}
    next_obs = np.where(ends, -ids - 1, ids + 1)
    added = buffer.extend(ids, rows["action"], rows["reward"], next_obs, ends, ends & False, extras=extras)
    assert_same(added, ids, "ids")
    return ids


def update(buffer, ids, version):
    return buffer.update(ids, values(ids, version))


def versions_in(batch):
    """Asserts that each value is whole and its step's own. Returns a row of versions for each field."""
    ids, extras = batch["id"].ravel(), batch["extras"]
    stamps = {
        "action": batch["action"].reshape(len(ids), 1),
        "latent": extras["latent"].reshape(len(ids), 160),
        "picture": extras["picture"].reshape(len(ids), 768).view(np.int64),
        "word": extras["word"].reshape(len(ids), 1).astype(np.int64),
    }
    for name, rows in stamps.items():
        assert (rows == rows[:, :1]).all(), f"a {name} is torn"
        assert (rows[:, 0] % 2**24 == ids % 9_999_991).all(), f"a {name} is another step's"
    assert (batch["obs"].ravel() == ids).all()
    return np.stack(
        [batch["reward"].ravel().astype(np.int64), *(rows[:, 0] >> 24 for rows in stamps.values())]
    )


def versions(buffer):
    """The version of each live step, on which all its fields must agree."""
    found = versions_in(buffer.get(buffer.ids()))
    assert (found == found[0]).all(), found
    return found[0].tolist()


def state_of(buffer):
    """All that a reader can learn of any store, in a form that compares with ==."""
    ids, episodes = buffer.ids(), buffer.episodes
    batch = buffer.get(ids) | buffer.get(ids, fields=["episode", "t"]) | {"priority": buffer.priorities(ids)}
    columns = batch | {f"extras/{name}": array for name, array in batch.pop("extras", {}).items()}
    columns.pop("extras", None)
    return {
        "shape": (buffer.capacity, list(buffer.extras), buffer.total_added),
        "episodes": [(episode.id, episode.ids.tolist(), episode.info) for episode in episodes],
        "info": dict(buffer.info),
        **map_leaves(lambda array: [bits(row) for row in array], columns),
    }


def state_at(path, mode="r", **options):
    with mmreplay.open(path, mode, **options) as buffer:
        return state_of(buffer)


def assert_sound(path):
    assert mmreplay.verify(path)["faults"] == []


def prepare(path, **options):
    """A closed store that has wrapped. It holds the steps 5 to 24, and episode 1 has an info."""
    with create(path, capacity=20, **options) as buffer:
        add(buffer, 25)
        buffer.set_episode_info(1, {"task": "reach"})
        buffer.update_priorities([12, 18], [2.0, 3.0])
    return path


# One of each change, for such a store. All but an update happen completely or not at all.
CHANGES = {
    "update": lambda buffer: update(buffer, np.arange(6, 25, 2), 7),
    "delete": lambda buffer: buffer.delete([5, 13, 14, 24]),
    "add_extras": lambda buffer: buffer.add_extras(LATER),
    "drop_extras": lambda buffer: buffer.drop_extras(["picture", "latent"]),
    "resize": lambda buffer: buffer.resize(11),
}


def assert_between(found, before, after, change):
    """It is the state before a change or after it. An update may have reached only some of its values."""
    if change != "update":
        # A delete that fails uses up the ids that it had chosen for the later parts of episodes.
        found, before, after = (
            state | {"episode": None, "episodes": [rest for _, *rest in state["episodes"]]}
            for state in (found, before, after)
        )
        assert found in (before, after), f"{change} took effect in part"
        return
    assert found.keys() == before.keys()
    for key, rows in found.items():
        if rows not in (before[key], after[key]):
            assert all(row in pair for row, *pair in zip(rows, before[key], after[key], strict=True)), key


@functools.cache
def load_kernels():
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr("os.fsync", lambda descriptor: None)
        with mmreplay.open(prepare(Path(folder, "store")), "a") as buffer:
            for change in CHANGES.values():
                change(buffer)
                buffer.sample(4, n_step=2, gamma=0.5), buffer.sample_sequences(4, 2), state_of(buffer)
                buffer.flush()
                assert_sound(buffer.path)


class Changer(Child):
    """A child that has the kernels of changes from the start."""

    def __init__(self, job, *arguments, **options):
        load_kernels()
        super().__init__(job, *arguments, **options)


def abandon(path, job):
    """Runs `job(buffer)` in a process that then dies without closing."""
    kept = []  # a buffer that nothing refers to would close
    Changer(lambda say: kept.append(mmreplay.open(path, "a")) or job(kept[0])).finish()
    return path
