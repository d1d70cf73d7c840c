"""A user of a store who notes what each call promised, and holds the store to it after a crash.

Each step has a serial number, from which its content follows. Unlike an id it is never issued again, so a
row or a priority that is left over from before a rollback shows.
"""

import contextlib
import functools
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from gymnasium.spaces import Box, Discrete

import mmreplay
from mmreplay.errors import NotAStoreError
from mmreplay.sampling.randomness import Randomness
from mmreplay.storage.format.manifest import Manifest

STREAMS, EPISODE_LENGTH = 2, 5
# Vectors straddle sectors, and their files have several. Frames are sealed into compressed shards.
SPACES = {"vectors": Box(0, 255, (40,), np.float32), "frames": Box(0, 255, (4, 16, 16), np.uint8)}
SPACES["groups"] = SPACES["frames"]  # which are encoded, without loss
CAPACITIES = {"vectors": 20, "frames": 10, "groups": 10}
ROWS_IN_FILE = {"vectors": 16, "frames": 4, "groups": 4}
_COMPARED = ("obs", "action", "next_obs", "terminated", "truncated", "stream")


@functools.cache
def content(kind, serial):
    count, stream = divmod(serial, STREAMS)
    episode, t = divmod(count, EPISODE_LENGTH)
    rngs = [np.random.default_rng([stream, episode, max(0, t + back)]) for back in range(-3, 2)]
    if kind == "vectors":
        obs, next_obs = (rng.random(40, np.float32) for rng in rngs[-2:])
    else:
        frames = np.stack([rng.integers(1, 256, (16, 1), np.uint8).repeat(16, axis=1) for rng in rngs])
        obs, next_obs = frames[:-1], frames[1:]
    is_last = t == EPISODE_LENGTH - 1
    values = obs, serial + 1, next_obs, is_last and stream == 0, is_last and stream == 1, stream
    return dict(zip(_COMPARED, values, strict=True))


def first_priority(serial):
    """No priority exceeds 1, so a step that is given none gets 1."""
    return 1 / serial if serial % 7 == 6 else None


class Step(NamedTuple):
    id: int
    serial: int
    episode: int
    t: int


# A store's state, in the parts that are committed apart.
_EMPTY = {
    "steps": (0, ()),  # how many were added, and the live ones
    "priorities": {},  # by serial, where updated
    "notes": ({}, frozenset()),  # the info, and the steps that are named in their episode's info
    "draws": 0,
    "checkpoints": {},  # from names to states
}


@dataclass(frozen=True)
class Promise:
    kind: str
    state: dict = field(default_factory=lambda: _EMPTY)
    # For each part, its values since it was last promised to be durable, each with the restores until then.
    allowed: dict = field(default_factory=lambda: {part: ((0, value),) for part, value in _EMPTY.items()})
    restores: int = 0
    serial: int = 0
    exists: bool = False
    has_learner: bool = False
    damaged: tuple = ()  # the contents of damaged files; the state is the one after a repair
    is_whole: bool = True
    source: dict | None = None  # the state of a store beside this one, until a sync has brought it here

    def changed(self, **parts):
        allowed = {part: (*self.allowed[part], (self.restores, value)) for part, value in parts.items()}
        return replace(self, state=self.state | parts, allowed=self.allowed | allowed)

    def kept(self, parts):
        allowed = {part: ((self.restores, self.state[part]),) for part in parts}
        return replace(self, allowed=self.allowed | allowed)


def check(root, promise, checkpoint=None):
    """Asserts that the store is in a state that the promise allows, and returns that state."""
    with mmreplay.open(root, checkpoint=checkpoint) as buffer:
        ids, names = buffer.ids(), [] if checkpoint else buffer.checkpoints
        batch = buffer.get(ids, fields=[*_COMPARED, "episode", "t"])
        columns = (ids, batch["action"] - 1, batch["episode"], batch["t"])
        steps = tuple(map(Step, *(column.tolist() for column in columns)))
        total, info, serials = buffer.total_added, dict(buffer.info), [step.serial for step in steps]
        priorities = dict(zip(serials, buffer.priorities(ids).tolist(), strict=True))
        notes = {episode.id: episode.info for episode in buffer.episodes}
    noted = frozenset(step.serial for step in steps if notes[step.episode] == {"serial": step.serial})
    draws = Randomness.load(Manifest.read(_folder(root, checkpoint)).journal("random")).draws
    newest = {step.serial for step in promise.state["steps"][1]}

    def has_priorities(updated):
        return all(
            value == updated.get(serial, first_priority(serial) or 1)
            # A learner's commit may be ahead of the actor's, and then lacks the steps evicted between them.
            or (promise.has_learner and serial not in newest and value == 1)
            for serial, value in priorities.items()
        )

    found = {
        "steps": ((total, steps), lambda value: value == (total, steps)),
        "priorities": (priorities, has_priorities),
        "notes": ((info, noted), lambda value: value[0] == info and value[1].intersection(serials) == noted),
        "draws": (draws, lambda value: value == draws),
    }
    eras = set(range(promise.restores + 1))
    for part, (value, fits) in found.items():
        fitting = {restores for restores, allowed in promise.allowed[part] if fits(allowed)}
        assert fitting, f"{part}: found {value}, but the last promise was {promise.allowed[part][0][1]}"
        eras &= fitting
    assert eras, "a restore took effect in part"

    for key in _COMPARED if steps else ():
        expected = [content(promise.kind, serial)[key] for serial in serials]
        assert np.array_equal(batch[key], expected), f"a step's {key} is not what was added"
    for step in steps:
        if named := notes[step.episode].get("serial"):
            assert (named - step.serial) % STREAMS == 0 and abs(
                named - step.serial
            ) < STREAMS * EPISODE_LENGTH, f"episode {step.episode} has the info of another"

    listings = [states for _, states in promise.allowed["checkpoints"] if set(states) == set(names)]
    assert listings, (
        f"found the checkpoints {names}, but {list(promise.allowed['checkpoints'][0][1])} were promised"
    )
    return {part: value for part, (value, _) in found.items()} | {"checkpoints": listings[-1]}


def _folder(root, checkpoint):
    return root / "journal" / "checkpoints" / checkpoint if checkpoint else root


def assert_sound(root):
    faults = mmreplay.verify(root)["faults"]
    assert not faults, f"verify found {faults}"


class User:
    """`returned` is told of each call that has promised something."""

    def __init__(self, root, promise):
        self.root, self.promise = root, promise
        self.returned, self.added = lambda call: None, lambda: None
        self.actor = self.learner = None  # the same handle, unless `open_learner` was called
        self._unsaved = {}  # for each part, the handle that has yet to commit it

    def open(self):
        """The line with which a program starts, and starts again."""
        kind, is_new = self.promise.kind, not (self.root / "zarr.json").exists()
        options = {"capacity": CAPACITIES[kind], "flush_seconds": None, "seed": 0, "exist_ok": True}
        options["compression"] = "kept" if kind == "groups" else "auto"
        self.actor = mmreplay.create(self.root, SPACES[kind], Discrete(1 << 30), reward_space=None, **options)
        self.learner = self.actor
        if is_new:
            self._saved(self.actor, "create", *_EMPTY)

    def open_learner(self):
        self.promise = replace(self.promise, has_learner=True)
        self.learner = mmreplay.open(self.root, "a")

    def look(self, *, after_power_cut):
        """Checks what a crash left, and goes on from there."""
        if not self.promise.is_whole:
            self.repair()
        set_aside = [path.read_bytes() for path in self.root.glob("journal/damaged-*/*")]
        assert all(content in set_aside for content in self.promise.damaged), "a damaged file is gone"
        try:
            state = check(self.root, self.promise)
        except NotAStoreError:
            assert not self.promise.exists, "the store is gone"
        else:
            self.promise = self.promise.changed(**state)
            assert_sound(self.root)
        if after_power_cut:
            self.promise = self.promise.kept(_EMPTY)
        self.promise = replace(self.promise, serial=self.promise.serial + 3)
        if self.promise.source:
            self.sync()

    def _change(self, handle, **parts):
        self.promise = self.promise.changed(**parts)
        self._unsaved |= dict.fromkeys(parts, handle)

    def _saved(self, handle, call, *more):
        parts = [part for part, owner in self._unsaved.items() if owner is handle]
        self._unsaved = {part: owner for part, owner in self._unsaved.items() if owner is not handle}
        self.promise = self.promise.kept([*parts, *more])
        self.promise = replace(self.promise, exists=self.promise.exists or bool(parts or more))
        self.returned(f"after {call}")

    def add(self, count):
        for _ in range(count):
            serial, kind = self.promise.serial, self.promise.kind
            self.promise = replace(self.promise, serial=serial + 1)
            id = self.actor.add(**content(kind, serial), reward=None, priority=first_priority(serial))
            self.added()
            total, steps = self.promise.state["steps"]
            assert id == total
            place = self.actor.get(id, fields=["episode", "t"])
            step = Step(id, serial, int(place["episode"]), int(place["t"]))
            live = tuple(step for step in (*steps, step) if step.id > id - CAPACITIES[kind])
            self._change(self.actor, steps=(total + 1, live))

    def learn(self):
        """Draws a batch, and changes priorities, the info and an episode's info."""
        state, learner, stamp = self.promise.state, self.learner, self.promise.serial
        steps, (info, noted) = state["steps"][1], state["notes"]
        updated = {step: 1 / (2 + step.serial + stamp + state["draws"]) for step in (steps[0], steps[-1])}
        learner.sample(2, prioritized=True)
        learner.update_priorities([step.id for step in updated], list(updated.values()))
        learner.info["stamp"] = stamp
        ends = [step for step in steps if step.serial // STREAMS % EPISODE_LENGTH == EPISODE_LENGTH - 1]
        for step in ends[-1:]:
            learner.set_episode_info(step.episode, {"serial": step.serial})
            noted |= {step.serial}
        priorities = state["priorities"] | {step.serial: value for step, value in updated.items()}
        notes = info | {"stamp": stamp}, noted
        self._change(learner, priorities=priorities, notes=notes, draws=state["draws"] + 1)

    def flush(self, handle=None):
        handle = self.actor if handle is None else handle
        handle.flush()
        self._saved(handle, "flush")

    def trim(self, keep):
        total, steps = self.promise.state["steps"]
        self._change(self.actor, steps=(total, tuple(step for step in steps if step.id >= total - keep)))
        self.actor.trim(total - keep)
        self.flush()

    def close(self):
        for handle in (self.actor, self.learner):
            handle.close()
            self._saved(handle, "close")

    def abandon(self):
        """Lets go of the locks after a kill or a failure."""
        for handle in (self.learner, self.actor):
            with contextlib.suppress(BaseException):
                handle.close()
        self._unsaved = {}

    def compact(self, compression):
        mmreplay.compact(self.root, compression)
        self.returned("after compact")

    def checkpoint(self):
        state, name = self.promise.state, f"at-{self.promise.serial}"
        self.promise = self.promise.changed(checkpoints=state["checkpoints"] | {name: state})
        self.learner.checkpoint(name)
        self._saved(self.learner, "checkpoint", "checkpoints")
        return name

    def delete_checkpoint(self, name):
        states = self.promise.state["checkpoints"]
        self.promise = self.promise.changed(checkpoints={key: states[key] for key in states if key != name})
        self.actor.delete_checkpoint(name)
        self._saved(None, "delete_checkpoint", "checkpoints")

    def restore(self, name):
        state = self.promise.state["checkpoints"][name]
        parts = {part: value for part, value in state.items() if part != "checkpoints"}
        self.promise = replace(self.promise, restores=self.promise.restores + 1).changed(**parts)
        self.actor.restore(name)
        self._saved(self.actor, "restore", *parts)

    def sync(self):
        """New checkpoints come before the steps, and old ones go after them."""
        state, promise = self.promise.source, self.promise
        both = promise.changed(checkpoints=promise.state["checkpoints"] | state["checkpoints"])
        self.promise = replace(both, restores=promise.restores + 1).changed(**state)
        mmreplay.sync(self.root.with_name("source"), self.root)
        self.promise = replace(self.promise, source=None)
        self._saved(None, "sync", *state)

    def check_checkpoints(self):
        for name, state in self.promise.state["checkpoints"].items():
            exact = Promise(self.promise.kind, state | {"checkpoints": {}}).kept(_EMPTY)
            check(self.root, exact, name)
            assert_sound(_folder(self.root, name))

    def damage(self, path, offset, **parts):
        """Flips a bit. `parts` say what a repair can keep."""
        data = bytearray(path.read_bytes())
        data[offset] ^= 1
        path.write_bytes(data)
        promise = self.promise.changed(**parts).kept(parts)
        self.promise = replace(promise, damaged=(*promise.damaged, bytes(data)), is_whole=False)

    def repair(self):
        assert mmreplay.verify(self.root, repair=True)["ok"]
        self.promise = replace(self.promise, is_whole=True)
        self.returned("after repair")
