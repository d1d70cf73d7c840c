"""Random sequences of every operation give the same answers from the buffer and from its twin."""

import contextlib
import copy
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from children import TORTURE
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from model import DERIVED, Model, Player, assert_holds_the_steps, assert_same, map_leaves, stack, zeros_like

import mmreplay

pytestmark = [
    pytest.mark.usefixtures("tiny_files", "no_syncs"),
    pytest.mark.filterwarnings("ignore::UserWarning"),  # Irregular play earns the warnings about loops.
]


def image(*shape):
    return Box(0, 255, shape, np.uint8)


def schema(observation_space, **changes):
    defaults = {"action_space": Discrete(5), "reward_space": Box(-8, 8, (), np.float32)}
    return defaults | {"observation_space": observation_space} | changes


NESTED = Dict(
    camera=image(2, 16, 16),
    mission=Text(6),
    body=Tuple((Box(-1, 1, (2,), np.float16), Dict(keys=MultiBinary(3), room=Discrete(9)))),
)
SCHEMAS = {
    "vector": schema(Box(-1, 1, (3,), np.float32), action_space=Box(-1, 1, (2,), np.float64)),
    "frames-first-lz4": schema(image(4, 16, 16), frames=(4, 0)),
    "frames-last-zstd": schema(image(16, 17, 4), frames=(4, -1), frame_stack=4, compression="zstd"),
    "frames-raw": schema(image(3, 16, 16), frames=(3, 0), frame_stack=3, compression="none"),
    "colour-frames": schema(image(9, 16, 16), frames=(3, 0), frame_stack=3, compression="lz4"),
    "frames-in-groups": schema(image(4, 16, 16), frames=(4, 0), compression="kept"),
    "wrong-guess": schema(image(4, 16, 16), frames=(2, 0), frame_stack=4),
    "nested": schema(NESTED, action_space=Tuple((MultiDiscrete([3, 4]), Text(3))), frames=(2, 0)),
    "image-extras": schema(
        Discrete(7),
        reward_space=Box(-8, 8, (), np.int16),
        extras={"render": image(16, 16, 3), "log_prob": Box(-9, 0, (), np.float32)},
    ),
    "observations-only": schema(Box(0, 1, (2,), bool), action_space=None, reward_space=None),
}
STREAMS = [0, 1, 2, 1000]

# Hypothesis picks the operations; a seed picks their details, evenly rather than at their simplest.
seeds = st.integers(0, 2**32).map(np.random.default_rng)


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def some_priorities(rng, count):
    return np.where(rng.random(count) < 0.1, 0.0, 10.0 ** rng.uniform(-3, 2, count))


def some_window(rng):
    n_step = pick(rng, 1, 1, 2, 3, 7)
    return {"n_step": n_step, "gamma": pick(rng, 0.5, 1.0 if n_step > 1 else None)}


def some_fields(rng, keys):
    """None for the default keys, all keys, or a few; `id` is needed to check the rest."""
    keys = [key for key in keys if key not in ("discount", "valid")]
    return pick(rng, None, keys, [key for key in keys if key == "id" or rng.random() < 0.4])


def only(batch, fields, *also):
    wanted = [key for key in batch if key not in DERIVED] if fields is None else fields
    return {key: batch[key] for key in batch if key in wanted or key in also}


class Machine(RuleBasedStateMachine):
    def __init__(self, folder, options):
        super().__init__()
        self.path = Path(tempfile.mkdtemp(dir=folder)) / "store"
        self.options = dict(options)
        self.frames = self.options.pop("frames", None)
        self.handles = []

    @initialize(rng=seeds)
    def create(self, rng):
        capacity, alpha = pick(rng, 1, 3, 8, 13, 21, 40, None, None), pick(rng, 0.6, 0.6, 1.0, 0.0)
        self.options |= {"capacity": capacity, "alpha": alpha, "flush_seconds": None}
        self.writer = mmreplay.create(self.path, **self.options, seed=1)
        self.reader = mmreplay.open(self.path, seed=2)
        self.handles += [self.writer, self.reader]
        self.model = Model(capacity, alpha)
        spaces = [self.options.get(key) for key in ("observation_space", "action_space", "reward_space")]
        self.player = Player(*spaces, self.options.get("extras"), self.frames, rng.integers(2**32))
        self.chances = {"ending": pick(rng, 0.03, 0.15, 0.4), "irregular": pick(rng, 0.0, 0.05, 0.2)}
        self.info = {}

    def teardown(self):
        for handle in self.handles:
            handle.close()
        shutil.rmtree(self.path.parent)

    def either(self, rng):
        return pick(rng, self.writer, self.reader)

    def has_steps(self):
        return bool(self.model.ids())

    @invariant()
    def counts_agree(self):
        # Reading more here would bring every lazy structure up to date, and so hide its faults.
        assert len(self.writer) == len(self.model.ids())
        assert self.writer.total_added == len(self.model.steps)

    @rule(rng=seeds)
    def add(self, rng):
        for _ in range(rng.integers(1, 9)):
            stream = pick(rng, 0, *STREAMS)
            step = self.player.step(stream, **self.chances) | {"stream": stream}
            if rng.random() < 0.2:
                step["priority"] = float(some_priorities(rng, 1)[0])
            if step["is_last"] == (step["terminated"] or step["truncated"]):
                del step["is_last"]
            assert self.writer.add(**step) == self.model.add(**step)

    @rule(rng=seeds)
    def add_vector(self, rng):
        named = rng.random() < 0.5
        streams = rng.permutation(STREAMS)[: rng.integers(1, 5)].tolist() if named else [0, 1, 2]
        for _ in range(rng.integers(1, 6)):
            mask = rng.random(len(streams)) < pick(rng, 0.5, 1.0)
            mask[rng.integers(len(streams))] = True
            # A masked row holds a step of no stream, which must leave no trace.
            sources = [stream if live else "masked" for stream, live in zip(streams, mask, strict=True)]
            steps = [self.player.step(source, **self.chances) for source in sources]
            priority, priorities = self.priority_argument(rng, len(steps))
            ids = self.writer.add_vector(
                **self.player.batch(steps),
                streams=streams if named else None,
                mask=None if mask.all() else mask,
                priority=priority,
            )
            expected = [
                self.model.add(**steps[row], stream=streams[row], priority=priorities[row]) if live else -1
                for row, live in enumerate(mask)
            ]
            assert_same(ids, np.array(expected, np.int64), "ids")

    @rule(rng=seeds)
    def extend(self, rng):
        self.extend_stream(rng, pick(rng, *STREAMS), rng.integers(1, 14))

    @rule(rng=seeds)
    def stall_a_stream_while_another_runs_on(self, rng):
        self.extend_stream(rng, 1, 2)
        self.extend_stream(rng, 0, rng.integers(15, 45))
        self.extend_stream(rng, 1, 2)

    def extend_stream(self, rng, stream, count):
        steps = [self.player.step(stream, **self.chances) for _ in range(count)]
        priority, priorities = self.priority_argument(rng, count)
        ids = self.writer.extend(**self.player.batch(steps), stream=stream, priority=priority)
        expected = [self.model.add(**steps[k], stream=stream, priority=priorities[k]) for k in range(count)]
        assert_same(ids, np.array(expected, np.int64), "ids")

    def priority_argument(self, rng, count):
        each = some_priorities(rng, count).tolist()
        return pick(rng, *[(None, [None] * count)] * 3, (each[0], each[:1] * count), (each, each))

    @rule(rng=seeds)
    def end_episode(self, rng):
        stream = pick(rng, *STREAMS)
        self.writer.end_episode(stream)
        self.model.end_episode(stream)

    @precondition(has_steps)
    @rule(rng=seeds)
    def trim_or_clear(self, rng):
        if rng.random() < 0.25:
            self.writer.clear()
            self.model.clear()
        else:
            before_id = int(rng.integers(max(self.model.first - 2, 0), len(self.model.steps) + 1))
            self.writer.trim(before_id)
            self.model.trim(before_id)

    @rule(rng=seeds)
    def update_priorities(self, rng):
        known = rng.integers(max(self.model.first - 3, 0), len(self.model.steps) + 2, 12)
        ids = np.where(rng.random(12) < 0.1, -1, known)
        # Whether a repeated id that is gone counts once or twice is not promised.
        ids = ids[[id in self.model.ids() or id not in ids[:k] for k, id in enumerate(ids)]]
        priorities = some_priorities(rng, len(ids))
        skipped = self.model.update_priorities(ids.tolist(), priorities.tolist())
        assert self.writer.update_priorities(ids, priorities) == skipped

    @precondition(has_steps)
    @rule(rng=seeds)
    def set_infos(self, rng):
        episode, _ = pick(rng, *self.model.episodes())
        episode.info = {pick(rng, "level", "é/\n"): [int(rng.integers(99)), None]}
        self.writer.set_episode_info(episode.id, episode.info)
        self.info["mark"] = self.writer.info["mark"] = int(rng.integers(99))

    @rule()
    def flush(self):
        self.writer.flush()
        assert mmreplay.verify(self.path)["steps"] == len(self.model.ids())
        with mmreplay.open(self.path) as newcomer:
            self.check_everything(newcomer)

    @rule(rng=seeds)
    def reopen(self, rng):
        self.writer.close()
        self.resume(rng)

    @rule(rng=seeds)
    def compact(self, rng):
        self.writer.close()
        mmreplay.compact(self.path, pick(rng, None, "lz4", "zstd", "none"))
        self.verify()
        self.resume(rng)
        self.check_everything(self.writer)
        assert_holds_the_steps(self.reader, self.model)

    def resume(self, rng):
        if rng.random() < 0.5:
            self.writer = mmreplay.open(self.path, "a")
        else:
            self.writer = mmreplay.create(self.path, **self.options, exist_ok=True)
        self.handles.append(self.writer)
        self.model.reopen()

    @rule()
    def verify(self):
        report = mmreplay.verify(self.path)
        assert (report["ok"], report["faults"]) == (True, [])

    @rule()
    def read_everything(self):
        self.check_everything(self.writer)
        assert_holds_the_steps(self.reader, self.model)
        self.check_episodes(self.reader)

    def check_everything(self, buffer):
        assert_holds_the_steps(buffer, self.model)
        self.check_episodes(buffer)
        assert [episode.info for episode in buffer.episodes] == [e.info for e, _ in self.model.episodes()]
        assert buffer.info == self.info
        assert_same(buffer.priorities(buffer.ids()), self.model.priorities(self.model.ids()), "priorities")

    def check_episodes(self, buffer):
        episodes = buffer.episodes
        expected = [(episode.id, ids, len(ids)) for episode, ids in self.model.episodes()]
        assert [(episode.id, episode.ids.tolist(), len(episode)) for episode in episodes] == expected
        np.testing.assert_equal({k: v.tolist() for k, v in episodes.table().items()}, self.model.table())

    def all_keys(self):
        return list(self.model.steps[0].row()) if self.model.steps else ["id"]

    @precondition(has_steps)
    @rule(rng=seeds)
    def get_and_shift(self, rng):
        buffer, window, fields = self.either(rng), some_window(rng), some_fields(rng, self.all_keys())
        ids = rng.choice(self.model.ids(), (3, 4))
        expected = stack([self.model.get(row, **window) for row in ids])
        batch = buffer.get(ids, **window, fields=fields)
        batch.pop("is_cut", None)  # which has a test of its own
        assert_same(batch, only(expected, fields, "discount"))

        starts, offsets = ids.reshape(-1, 1), [-50, -3, -1, 0, 1, 2, 5, 50]
        moves = np.array([[self.model.shift(id, offset) for offset in offsets] for id in starts[:, 0]])
        assert_same(tuple(buffer.shift(starts, offsets)), (moves[..., 0], moves[..., 1] == 1), "shift")

        for absent in (self.model.first - 1, len(self.model.steps)):
            with pytest.raises(KeyError):
                buffer.get([ids[0, 0], absent])

    @rule(rng=seeds)
    def sample(self, rng):
        for prioritized in (False, True):
            buffer = self.writer if prioritized else self.either(rng)
            window, fields = some_window(rng), some_fields(rng, self.all_keys())
            eligible = self.model.drawable(window["n_step"])
            if not eligible:
                with pytest.raises(mmreplay.NotEnoughData):
                    buffer.sample(4, **window, prioritized=prioritized)
                continue
            batch = buffer.sample(6, **window, prioritized=prioritized, beta=0.7, fields=fields)
            self.check_draw(batch, batch["id"], eligible, prioritized)
            assert_same(batch, only(self.model.get(batch["id"], **window), fields, "discount"))
            many = buffer.sample(30 * len(eligible), **window, prioritized=prioritized, fields=["id"])
            self.check_reach(many["id"], eligible, prioritized)

    @rule(rng=seeds)
    def sample_sequences(self, rng):
        for boundary in ("within", "pad", "cross"):
            prioritized = rng.random() < 0.4
            buffer = self.writer if prioritized else self.either(rng)
            length, stride = pick(rng, 1, 2, 3, 5, 9), pick(rng, 1, 1, 2, 3)
            layout = pick(rng, "transitions", "observations")
            eligible = self.model.sequence_starts(length, boundary, stride, layout)
            options = {"boundary": boundary, "stride": stride, "layout": layout, "prioritized": prioritized}
            if not eligible:
                with pytest.raises(mmreplay.NotEnoughData):
                    buffer.sample_sequences(4, length, **options)
                continue
            fields = some_fields(rng, self.model.sequence(eligible[0], 1, boundary, layout))
            batch = buffer.sample_sequences(5, length, **options, beta=0.7, fields=fields)
            starts = batch["id"][:, 0]
            self.check_draw(batch, starts, eligible, prioritized)
            expected = stack([self.model.sequence(id, length, boundary, layout) for id in starts])
            assert_same(batch, only(expected, fields, "valid", "is_first"))
            many = buffer.sample_sequences(30 * len(eligible), length, **options, fields=["id"])
            self.check_reach(many["id"][:, 0], eligible, prioritized)

    def check_draw(self, batch, ids, eligible, prioritized):
        assert set(ids.tolist()) <= set(eligible)
        if prioritized:
            weight = batch.pop("weight")
            assert (weight.dtype, weight.shape) == (np.float32, ids.shape)
            np.testing.assert_allclose(weight, self.model.weights(ids, 0.7), rtol=1e-5)

    def check_reach(self, ids, eligible, prioritized):
        """A step that is expected 25 times is missed once in e^25."""
        masses = self.model.masses(eligible) if prioritized else np.ones(len(eligible))
        certain = np.array(eligible)[len(ids) * masses / masses.sum() >= 25]
        assert set(certain.tolist()) <= set(ids.tolist()) <= set(eligible)

    @rule(rng=seeds)
    def epoch(self, rng):
        window, shuffle, size = some_window(rng), rng.random() < 0.7, pick(rng, 3, 16)
        shards = pick(rng, 1, 1, 2, 3)
        shard = int(rng.integers(shards))
        turn = lambda id: ((id & 2**48 - 1) // shards * 0x1E3779B97F4A7C15 >> 32) % 2**31  # noqa: E731
        due = [id for id in self.model.ids() if (id & 2**48 - 1) % shards == (turn(id) + shard) % shards]
        n_step, has_gamma = window.get("n_step", 1), window.get("gamma") is not None
        eligible = lambda: set(self.model.drawable(n_step) if has_gamma else self.model.ids())  # noqa: E731
        seen, certain = [], set(due) & eligible()
        for batch in self.either(rng).epoch(size, shuffle=shuffle, shard=(shard, shards), **window):
            ids = batch["id"].tolist()
            assert 0 < len(ids) <= size
            assert set(ids) <= eligible()
            batch.pop("is_cut", None)
            assert_same(batch, only(self.model.get(ids, **window), None))
            seen += ids
            if rng.random() < 0.15:
                self.extend_stream(rng, 2, 3)
                certain &= eligible()
        assert len(set(seen)) == len(seen)
        assert certain <= set(seen) <= set(due)
        assert shuffle or seen == sorted(seen)


LATER_EXTRAS = {
    "latent": Box(-1, 1, (5,), np.float32),
    "render": image(16, 16, 3),
    "a/b": Dict(word=Text(4), pair=Tuple((Discrete(3), MultiBinary(3)))),
    "essay": Text(70),
}


def some_members(rng, tree):
    """A part of a nest of dicts, which is never empty."""
    if not isinstance(tree, dict | Dict):
        return tree
    keys = [key for key in tree.keys() if rng.random() < 0.5] or [pick(rng, *tree.keys())]
    return Dict({key: some_members(rng, tree[key]) for key in keys})


class ChangingMachine(Machine):
    """It also updates, deletes, changes the extras and the capacity, and goes back to checkpoints."""

    def __init__(self, folder, options):
        super().__init__(folder, options)
        self.saved = {}

    def some_ids(self, rng, count):
        """Mostly live ones. Some are gone, still to come, repeated or -1."""
        known = rng.integers(max(self.model.first - 2, 0), len(self.model.steps) + 1, count)
        ids = np.where(rng.random(count) < 0.1, -1, known)
        return ids[[id in self.model.ids() or id not in ids[:k] for k, id in enumerate(ids)]]

    def update_through(self, handle, rng):
        player = self.player
        groups = {
            "action": player.action_space,
            "reward": player.reward_space,
            "extras": player.extras or None,
        }
        groups = {key: space for key, space in groups.items() if space is not None}
        if not groups:
            return
        ids, space = self.some_ids(rng, pick(rng, 1, 4, 12, 60)), some_members(rng, groups)
        rows = [player.draw(space) for _ in ids]
        for row in rows if "reward" in space.spaces else ():
            row["reward"] = player.reward()
        shape = (2, -1) if len(ids) % 2 == 0 else (-1,)
        values = map_leaves(lambda leaf: leaf.reshape(ids.reshape(shape).shape + leaf.shape[1:]), stack(rows))
        assert handle.update(ids.reshape(shape), values) == self.model.update(ids.tolist(), rows)

    @rule(rng=seeds)
    def update(self, rng):
        for _ in range(pick(rng, 1, 1, 3)):
            self.update_through(self.writer, rng)
        assert_holds_the_steps(self.either(rng), self.model)

    @rule(rng=seeds)
    def update_and_commit_in_turns(self, rng):
        for _ in range(3):
            self.update_through(self.writer, rng)
            self.extend_stream(rng, pick(rng, *STREAMS), rng.integers(1, 6))
            self.writer.flush()

    @rule(rng=seeds)
    def update_from_a_learner(self, rng):
        """It is refused if the writer owns the updates. Otherwise it leaves its own to the writer."""
        with mmreplay.open(self.path, "a") as learner, contextlib.suppress(mmreplay.LockedError):
            self.update_through(learner, rng)
        assert_holds_the_steps(self.either(rng), self.model)

    @precondition(Machine.has_steps)
    @rule(rng=seeds)
    def delete(self, rng):
        _, ids = pick(rng, *self.model.episodes())
        low, high = sorted(rng.integers(len(ids) + 1, size=2))
        scattered, newest = self.some_ids(rng, 5).tolist(), self.model.ids()[-1:]
        ids = pick(rng, ids, ids[low:high], ids[low : low + 1], ids[1::2], ids[low:], scattered, newest)
        assert self.writer.delete(np.array(ids, np.int64)) == self.model.delete(ids)
        self.check_episodes(self.either(rng))

    @rule(rng=seeds)
    def add_or_drop_extras(self, rng):
        name, extras = pick(rng, *LATER_EXTRAS, *self.player.extras), self.player.extras
        if name in extras:
            self.writer.drop_extras([name])
            self.model.drop_extras([name])
            del extras[name]
        else:
            extras[name] = LATER_EXTRAS[name]
            self.writer.add_extras({name: extras[name]})
            self.model.add_extras({name: zeros_like(self.player.draw(extras[name]))})
        assert_holds_the_steps(self.either(rng), self.model)

    @precondition(lambda self: self.model.default_extras)
    @rule(rng=seeds)
    def add_without_the_later_extras(self, rng):
        steps = [self.player.step(0, **self.chances) for _ in range(3)]
        for step in steps:
            kept = {
                name: value for name, value in step["extras"].items() if name not in self.model.default_extras
            }
            step["extras"] = kept or None
        assert self.writer.add(**steps[0]) == self.model.add(**steps[0])
        ids = self.writer.extend(**self.player.batch(steps[1:]))
        assert ids.tolist() == [self.model.add(**step) for step in steps[1:]]

    @rule(rng=seeds)
    def resize(self, rng):
        self.options["capacity"] = capacity = pick(rng, 1, 5, 8, 14, 30, 100, None)
        self.writer.resize(capacity)
        self.model.resize(capacity)

    @rule(rng=seeds)
    def checkpoint_or_restore(self, rng):
        if self.saved and rng.random() < 0.6:
            self.extend_stream(rng, 0, 1)
            name = pick(rng, *self.saved)
            self.writer.restore(name)
            self.model, self.info, self.player.extras = copy.deepcopy(self.saved[name])
            self.model.resume()
            self.options["capacity"] = self.model.capacity
            self.check_everything(self.writer)
        else:
            self.extend_stream(rng, 0, 1)
            self.writer.checkpoint(name := str(len(self.saved)))
            self.saved[name] = copy.deepcopy((self.model, self.info, self.player.extras))
        # Whether a later writer would go on with the checkpoint's episodes is tested elsewhere.
        self.extend_stream(rng, 0, 1)

    @precondition(lambda self: self.saved)
    @rule(rng=seeds)
    def read_a_checkpoint(self, rng):
        name = pick(rng, *self.saved)
        with mmreplay.open(self.path, checkpoint=name) as checkpoint:
            assert_holds_the_steps(checkpoint, self.saved[name][0])

    def check_episodes(self, buffer):
        super().check_episodes(buffer)
        assert (buffer.capacity, dict(buffer.extras or {})) == (self.model.capacity, self.player.extras)


def run(machine, name, folder, examples):
    budget = settings(
        max_examples=examples,
        stateful_step_count=40,
        database=None,
        deadline=None,
        phases=[Phase.generate],  # shrinking seeds finds nothing simpler, and takes many minutes
        suppress_health_check=list(HealthCheck),
    )
    # A fixed seed for each schema: `derandomize` would give them all the same operations.
    run_state_machine_as_test(seed(name)(lambda: machine(folder, SCHEMAS[name])), settings=budget)


@pytest.mark.parametrize("name", SCHEMAS)
def test_the_buffer_agrees_with_a_plain_list(name, tmp_path):
    run(Machine, name, tmp_path, 8)


@pytest.mark.parametrize("name", SCHEMAS if TORTURE else ["vector", "nested", "image-extras"])
def test_a_buffer_that_is_changed_agrees_with_a_plain_list(name, tmp_path):
    run(ChangingMachine, name, tmp_path, 150 if TORTURE else 4)
