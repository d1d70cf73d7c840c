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
SPACES["streams"] = SPACES["frames"]  # each episode has its own, so that the store comes to need a `reach`
SPACES["extras"] = SPACES["vectors"]
CAPACITIES = {"vectors": 20, "frames": 10, "groups": 10, "streams": 10, "extras": 12}
ROWS_IN_FILE = {"vectors": 16, "frames": 4, "groups": 4, "streams": 4, "extras": 8}
# Only the last kind has these from the start. A latent straddles sectors, and a picture is compressed.
EXTRAS = {"latent": Box(0, 255, (150,), np.float32), "picture": Box(0, 255, (16, 16, 3), np.uint8)}
_COMPARED = ("obs", "action", "next_obs", "terminated", "truncated", "stream")


@functools.cache
def content(kind, serial):
    count, stream = divmod(serial, STREAMS)
    episode, t = divmod(count, EPISODE_LENGTH)
    rngs = [np.random.default_rng([stream, episode, max(0, t + back)]) for back in range(-3, 2)]
    if kind in ("vectors", "extras"):
        obs, next_obs = (rng.random(40, np.float32) for rng in rngs[-2:])
    else:
        frames = np.stack([rng.integers(1, 256, (16, 1), np.uint8).repeat(16, axis=1) for rng in rngs])
        obs, next_obs = frames[:-1], frames[1:]
    is_last, number = t == EPISODE_LENGTH - 1, stream + STREAMS * episode * (kind == "streams")
    values = obs, serial + 1, next_obs, is_last and stream == 0, is_last and stream == 1, number
    return dict(zip(_COMPARED, values, strict=True))


def space_of(name):
    """An extra that was added later has the next serial number of that time in its name, as `latent-17`."""
    return EXTRAS[name.partition("-")[0]]


def is_given(name, serial):
    """Whether `add` gets this extra. Every other step leaves out one that was added later."""
    since = name.partition("-")[2]
    return not since or (serial >= int(since) and serial % 2 == 0)


@functools.cache
def extra(name, serial, version):
    """Its first number is its version, which is 0 until it is updated."""
    space = space_of(name)
    value = np.random.default_rng([serial, version]).integers(1, 256, 30).repeat(30).astype(space.dtype)
    value[0] = version
    return np.resize(value, space.shape) * (version > 0 or is_given(name, serial))


def first_priority(serial):
    """No priority exceeds 1, so a step that is given none gets 1."""
    return 1 / serial if serial % 7 == 6 else None


class Step(NamedTuple):
    id: int
    serial: int
    episode: int  # negative while `delete` has yet to name the later part of an episode
    t: int


def are_alike(found, promised):
    """Whether these are the same steps, where an episode that has no name yet may get any that is free."""
    names = {old.episode: new.episode for old, new in zip(promised, found, strict=False) if old.episode < 0}
    named = tuple(step._replace(episode=names.get(step.episode, step.episode)) for step in promised)
    return named == found and len({s.episode for s in found}) == len({s.episode for s in promised})


# A store's state, in the parts that are committed apart.
_EMPTY = {
    "steps": (0, ()),  # how many were added, and the live ones
    "priorities": {},  # by serial, where updated
    "notes": ({}, frozenset()),  # the info, and the steps that are named in their episode's info
    "draws": 0,
    "versions": {},  # of the extras, by name and serial, where updated
    "shape": None,  # the capacity and the names of the extras, once the store is made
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
    version: int = 0  # of the newest update
    exists: bool = False
    has_learner: bool = False
    damaged: tuple = ()  # the contents of damaged files; the state is the one after a repair
    is_whole: bool = True
    source: dict | None = None  # the state of a store beside this one, until a sync has brought it here

    def changed(self, **parts):
        allowed = {part: (*self.allowed[part], (self.restores, value)) for part, value in parts.items()}
        return replace(self, state=self.state | parts, allowed=self.allowed | allowed)

    def back_to(self, restores):
        """Later restores and changes of shape were begun, but turned out not to have happened."""
        allowed = {
            part: tuple(v for v in values if v[0] <= restores) for part, values in self.allowed.items()
        }
        return replace(self, allowed=allowed, restores=restores)

    def kept(self, parts):
        allowed = {part: ((self.restores, self.state[part]),) for part in parts}
        return replace(self, allowed=self.allowed | allowed)


def check(root, promise, checkpoint=None):
    """Asserts that the store is in a state that the promise allows, and returns it and its `restores`."""
    with mmreplay.open(root, checkpoint=checkpoint) as buffer:
        ids, names = buffer.ids(), [] if checkpoint else buffer.checkpoints
        shape = buffer.capacity, frozenset(buffer.extras)
        batch = buffer.get(ids, fields=[*_COMPARED, "episode", "t", *["extras"] * bool(buffer.extras)])
        columns = (ids, batch["action"] - 1, batch["episode"], batch["t"])
        steps = tuple(map(Step, *(column.tolist() for column in columns)))
        total, info, serials = buffer.total_added, dict(buffer.info), [step.serial for step in steps]
        priorities = dict(zip(serials, buffer.priorities(ids).tolist(), strict=True))
        notes = {episode.id: episode.info for episode in buffer.episodes}
    noted = frozenset(step.serial for step in steps if notes[step.episode] == {"serial": step.serial})
    draws = Randomness.load(Manifest.read(_folder(root, checkpoint)).journal("random")).draws
    newest = {step.serial for step in promise.state["steps"][1]}
    versions = {}
    for name in shape[1]:
        for serial, value in zip(serials, batch["extras"][name], strict=True):
            versions[name, serial] = version = int(value.flat[0])
            assert np.array_equal(value, extra(name, serial, version)), f"a {name} is torn, or another step's"

    def has_priorities(updated):
        return all(
            value == updated.get(serial, first_priority(serial) or 1)
            # A learner's commit may be ahead of the actor's, and then lacks the steps evicted between them.
            or (promise.has_learner and serial not in newest and value == 1)
            for serial, value in priorities.items()
        )

    found = {
        "steps": ((total, steps), lambda value: value[0] == total and are_alike(steps, value[1])),
        "priorities": (priorities, has_priorities),
        "notes": ((info, noted), lambda value: value[0] == info and value[1].intersection(serials) == noted),
        "draws": (draws, lambda value: value == draws),
        "versions": (versions, lambda value: all(value.get(key, 0) == versions[key] for key in versions)),
        "shape": (shape, lambda value: value == shape),
    }
    eras = set(range(promise.restores + 1))
    for part, (value, fits) in found.items():
        fitting = {restores for restores, allowed in promise.allowed[part] if fits(allowed)}
        assert fitting, f"{part}: found {value}, but the last promise was {promise.allowed[part][0][1]}"
        eras &= fitting
    assert eras, "a restore, or a change of shape, took effect in part"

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
    return {part: value for part, (value, _) in found.items()} | {"checkpoints": listings[-1]}, max(eras)


def _folder(root, checkpoint):
    return root / "journal" / "checkpoints" / checkpoint if checkpoint else root


def assert_sound(root):
    faults = mmreplay.verify(root)["faults"]
    assert not faults, f"verify found {faults}"
    spare = Manifest.read(root, Manifest.read(root).spare_path)
    folders = [spare.column_folder(0, column) for column in range(len(spare.layout.columns))]
    assert all(folder.is_dir() for folder in folders), "a repair could not use the spare manifest"


class User:
    """`returned` is told of each call that has promised something."""

    def __init__(self, root, promise):
        self.root, self.promise = root, promise
        self.returned, self.added = lambda call: None, lambda: None
        self.actor = self.learner = None  # the same handle, unless `open_learner` was called
        self._unsaved = {}  # for each part, the handle that has yet to commit it

    @property
    def capacity(self):
        return self.promise.state["shape"][0]

    @property
    def extras(self):
        return self.promise.state["shape"][1]

    def open(self):
        """The line with which a program starts, and starts again."""
        kind, is_new = self.promise.kind, not (self.root / "zarr.json").exists()
        extras = EXTRAS if kind == "extras" else {}
        if is_new:
            self.promise = self.promise.changed(shape=(CAPACITIES[kind], frozenset(extras)))
        options = {"capacity": self.capacity, "flush_seconds": None, "seed": 0, "exist_ok": True}
        options |= {"extras": extras, "compression": "kept" if kind == "groups" else "auto"}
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
            state, restores = check(self.root, self.promise)
        except NotAStoreError:
            assert not self.promise.exists, "the store is gone"
        else:
            self.promise = self.promise.back_to(restores).changed(**state)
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
            extras = {name: extra(name, serial, 0) for name in self.extras if is_given(name, serial)}
            more = {"reward": None, "extras": extras or None, "priority": first_priority(serial)}
            id = self.actor.add(**content(kind, serial), **more)
            self.added()
            total, steps = self.promise.state["steps"]
            assert id == total
            place = self.actor.get(id, fields=["episode", "t"])
            step = Step(id, serial, int(place["episode"]), int(place["t"]))
            live = tuple(step for step in (*steps, step) if step.id > id - self.capacity)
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

    def update(self, every=1):
        """Gives new extras to some of the steps, among them the oldest and the newest."""
        steps, version = self.promise.state["steps"][1], self.promise.version + 1
        steps = (*steps[::every], steps[-1])
        values = {
            name: np.stack([extra(name, step.serial, version) for step in steps]) for name in self.extras
        }
        updated = {(name, step.serial): version for name in self.extras for step in steps}
        self.promise = replace(self.promise, version=version)
        assert self.learner.update([step.id for step in steps], {"extras": values}) == 0
        self._change(self.learner, versions=self.promise.state["versions"] | updated)
        self.added()

    def delete(self, *places):
        """Deletes the live steps at these places."""
        total, steps = self.promise.state["steps"]
        doomed, kept, parts = {steps[place] for place in places}, [], {}
        for step in steps:
            if step not in doomed:
                kept.append(step._replace(episode=parts.setdefault(step.episode, step.episode)))
            elif step.episode in parts:
                parts[step.episode] = -1 - step.id
        self._change(self.actor, steps=(total, tuple(kept)))
        assert self.actor.delete([step.id for step in doomed]) == len(doomed)
        episodes = self.actor.get([step.id for step in kept], fields=["episode"])["episode"].tolist()
        named = tuple(step._replace(episode=episode) for step, episode in zip(kept, episodes, strict=True))
        assert are_alike(named, kept)
        self._change(self.actor, steps=(total, named))
        self._saved(None, "delete", "steps")

    def add_extra(self, kind):
        name = f"{kind}-{self.promise.serial}"
        self._reshape("add_extras", {name: space_of(name)}, shape=(self.capacity, self.extras | {name}))
        return name

    def drop_extra(self, name):
        self._reshape("drop_extras", [name], shape=(self.capacity, self.extras - {name}))

    def resize(self, capacity):
        total, steps = self.promise.state["steps"]
        live = tuple(step for step in steps if step.id >= total - capacity)
        self._reshape("resize", capacity, shape=(capacity, self.extras), steps=(total, live))

    def _reshape(self, call, argument, **changes):
        """As with a restore, all parts change at once."""
        parts = {part: value for part, value in self.promise.state.items() if part != "checkpoints"} | changes
        self.promise = replace(self.promise, restores=self.promise.restores + 1).changed(**parts)
        getattr(self.actor, call)(argument)
        self._saved(self.actor, call, *parts)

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
