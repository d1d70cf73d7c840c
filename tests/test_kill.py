"""A process killed at any moment loses nothing that it acknowledged, and leaves nothing torn.

Every value follows from its step's id, so the tests know what must be there. The tests of faults, damage
and races use the same steps and the same forked children. MMREPLAY_TORTURE=1 makes all four run longer.
"""

import faulthandler
import functools
import itertools
import json
import os
import signal
import tempfile
import time
import traceback
from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from model import assert_same, stack

import mmreplay

pytestmark = pytest.mark.usefixtures("tiny_files")

TORTURE = os.environ.get("MMREPLAY_TORTURE") == "1"
KILLS = 100 if TORTURE else 12  # in each test
PATIENCE = 280 if TORTURE else 120  # seconds, after which a child counts as hung

SPACES = {"vector": Box(0, 255, (5,), np.float32), "frames": Box(0, 255, (4, 16, 16), np.uint8)}
# The streams of the calls that a writer repeats: add_vector, add and extend.
CALLS = [[0, 1, 2], [1], [0] * 6, [2], [2, 0], [1, 1], [0]]
ORDER = [stream for call in CALLS for stream in call]
EPISODE_LENGTHS = [23, 7, 4]


@functools.lru_cache(4096)
def frame(kind, stream, episode, t):
    rng = np.random.default_rng([stream, episode, max(t, 0)])
    if kind == "vector":
        return rng.random(5, np.float32)
    return rng.integers(0, 256, 16, np.uint8).repeat(16).reshape(16, 16)


def place(id):
    """The stream of a step, and how many steps of that stream came before it."""
    rounds, index = divmod(id, len(ORDER))
    stream = ORDER[index]
    return stream, rounds * ORDER.count(stream) + ORDER[:index].count(stream)


@functools.lru_cache(4096)
def step(kind, id):
    stream, count = place(id)
    episode, t = divmod(count, EPISODE_LENGTHS[stream])
    if kind == "vector":
        obs, next_obs = frame(kind, stream, episode, t), frame(kind, stream, episode, t + 1)
    else:
        frames = np.stack([frame(kind, stream, episode, t + k) for k in range(-3, 2)])
        obs, next_obs = frames[:-1], frames[1:]
    last = t == EPISODE_LENGTHS[stream] - 1
    return {
        "obs": obs,
        "action": np.int64(id),
        "reward": np.float32(id % 1000),
        "next_obs": next_obs,
        "terminated": np.bool_(last and episode % 2 == 0),
        "truncated": np.bool_(last and episode % 2 == 1),
    }


def priority(id):
    return (id % 7) / 8


def create(path, kind, **options):
    return mmreplay.create(path, SPACES[kind], Discrete(2**40), exist_ok=True, **options)


def write(acknowledge, path, kind, options, steps=10**9):
    """Adds steps for ever, and now and then commits new priorities for the newest."""
    buffer = create(path, kind, **options)
    id = buffer.total_added
    while id < steps:
        index = id % len(ORDER)
        starts = np.cumsum([len(call) for call in CALLS])
        streams = ORDER[index : starts[starts > index][0]]
        rows = [step(kind, id + k) for k in range(len(streams))]
        if len(rows) == 1:
            buffer.add(**rows[0], stream=streams[0])
        elif len(set(streams)) == 1:
            buffer.extend(**stack(rows), stream=streams[0])
        else:
            buffer.add_vector(**stack(rows), streams=streams)
        id += len(rows)
        acknowledge("added", id)
        if id % (3 * len(ORDER)) == 0:
            buffer.update_priorities([id - 1], [priority(id - 1)])
            buffer.flush()
            acknowledge("prioritized", id - 1)
    buffer.close()


def add_steps(buffer, count, first=None, **options):
    first = buffer.total_added if first is None else first
    for id in range(first, first + count):
        assert buffer.add(**step(kind_of(buffer), id), stream=place(id)[0], **options) == id


def kind_of(buffer):
    return "vector" if len(buffer.observation_space.shape) == 1 else "frames"


def assert_exact(batch, kind):
    """Each row of a batch of transitions is the step that its id names."""
    ids = batch["id"].tolist()
    expected = stack([step(kind, id) | {"id": np.int64(id)} for id in ids])
    assert_same({key: batch[key] for key in expected}, expected)


def assert_whole(buffer, kind):
    total = buffer.total_added
    ids = np.arange(max(total - (buffer.capacity or total), 0), total)
    assert_same(buffer.ids(), ids, "ids")
    if not len(ids):
        return
    assert_exact(buffer.get(ids), kind)

    streams, counts = np.array([place(id) for id in ids]).T
    assert_same(buffer.get(ids, fields=["stream"])["stream"], streams, "stream")
    episodes = [episode.ids - ids[0] for episode in buffer.episodes]
    assert sorted(np.concatenate(episodes)) == list(range(len(ids)))
    for rows in episodes:
        assert len(set(streams[rows])) == 1 and (np.diff(counts[rows]) == 1).all()
        assert len(set(counts[rows] // EPISODE_LENGTHS[streams[rows[0]]])) == 1

    # The links along each stream survive too, across every restart.
    if len(ids) >= len(ORDER):
        for first, second in buffer.sample_sequences(50, 2, boundary="cross", fields=["id"])["id"]:
            assert place(second) == (place(first)[0], place(first)[1] + 1)


@functools.cache
def load_kernels():
    """Or else each child would, and most kills would fall there."""
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr("os.fsync", lambda descriptor: None)
        for kind in SPACES:
            write(lambda *_: None, Path(folder, kind), kind, {"capacity": 30}, steps=50)
            mmreplay.compact(Path(folder, kind), "zstd")
            with mmreplay.open(Path(folder, kind)) as buffer:
                assert_whole(buffer, kind)
                ids = buffer.sample(4, n_step=2, gamma=0.5, prioritized=True)["id"]
                buffer.priorities(buffer.shift(ids, 1)[0]), list(buffer.epoch(8))


class Child:
    """Runs `job(say, ...)` in a forked process. What it says, as `say(word, value)`, outlives it."""

    def __init__(self, job, *arguments, **options):
        load_kernels()
        self._log, self.exit = tempfile.TemporaryFile(buffering=0), None  # unlike a pipe, it never fills up
        self.pid = os.fork()
        if self.pid == 0:
            try:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                faulthandler.register(signal.SIGALRM, file=2, chain=True)
                signal.alarm(PATIENCE)
                job(self._say, *arguments, **options)
                os._exit(0)
            except BaseException:
                self._say("failure", traceback.format_exc())
            finally:
                os._exit(1)

    def _say(self, word, value=None):
        self._log.write(f"{json.dumps([word, value])}\n".encode())

    def said(self, word):
        lines = os.pread(self._log.fileno(), os.fstat(self._log.fileno()).st_size, 0).split(b"\n")[:-1]
        return [json.loads(line)[1] for line in lines if line.startswith(f'["{word}"'.encode())]

    def is_running(self, flags=os.WNOHANG):
        if self.exit is None:
            pid, status = os.waitpid(self.pid, flags)
            self.exit = os.waitstatus_to_exitcode(status) if pid else None
        return self.exit is None

    def wait_for(self, word):
        while self.is_running() and not self.said(word):
            time.sleep(0.001)
        assert self.said(word), self._fate()

    def send(self, number):
        if self.is_running():
            os.kill(self.pid, number)

    def finish(self, *exits):
        self.is_running(flags=0)
        assert self.exit in (exits or (0,)), self._fate()
        return self

    def kill(self):
        self.send(signal.SIGKILL)
        return self.finish(0, -signal.SIGKILL)

    def _fate(self):
        end = {1: "failed", -signal.SIGALRM: "hung"}.get(self.exit, f"ended with {self.exit}")
        return "\n".join([f"the child {end}", *map(str, self.said("case")[-1:]), *self.said("failure")])

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()

    def __del__(self):
        self._log.close()


@pytest.fixture
def kill(record_property):
    """Starts a job, and kills it within `seconds` of its start, or of its first saying `after`."""
    rng = np.random.default_rng(0)

    def kill(seconds, job, *arguments, after=None, **options):
        with Child(job, *arguments, **options) as victim:
            if after:
                victim.wait_for(after)
            time.sleep(rng.uniform(0, seconds))
        if victim.exit == -signal.SIGKILL:
            record_property("kills", 1)  # `make torture` prints the sum
        return victim

    return kill


def seconds_for(job, *arguments, **options):
    load_kernels()
    began = time.monotonic()
    Child(job, *arguments, **options).finish()
    return time.monotonic() - began


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("vector", {"capacity": 50, "flush_seconds": None}),
        ("vector", {"capacity": 101, "flush_seconds": 0.005}),
        ("frames", {"capacity": 50, "flush_seconds": None, "compression": "lz4"}),
        ("frames", {"capacity": 101, "flush_seconds": 0.005, "compression": "zstd"}),
    ],
    ids=["vector", "vector-committing", "lz4-frames", "zstd-frames-committing"],
)
def test_a_killed_writer_loses_no_acknowledged_step(kill, tmp_path, no_syncs, kind, options):
    path = tmp_path / "store"
    create(path, kind, **options).close()
    total, prioritized, kills = 0, set(), 0
    while kills < KILLS or total < 3 * options["capacity"] or not prioritized:
        # One kill in three may fall within opening and recovery, before the first add.
        victim = kill(0.04, write, path, kind, options, after="added" if kills % 3 else None)
        assert victim.exit == -signal.SIGKILL
        kills += 1
        acknowledged = max([total, *victim.said("added")])
        prioritized.update(victim.said("prioritized"))

        # Mostly only look, which leaves recovery to the next victim.
        with mmreplay.open(path, "a" if kills % 7 == 0 else "r") as buffer:
            total = buffer.total_added
            assert acknowledged <= total <= acknowledged + max(map(len, CALLS))
            assert_whole(buffer, kind)
            for id, found in zip(buffer.ids(), buffer.priorities(buffer.ids()), strict=True):
                assert found == priority(id) or (found == 1 and id not in prioritized)
        assert mmreplay.verify(path)["faults"] == []


def priorities_after(turn, ids):
    """Each turn of `learn` sets every third priority to its own number, and a little for the id."""
    latest = turn - (turn - ids) % 3
    return np.where(latest > 0, latest + ids / 1024, 1.0)


def learn(say, path, flush_seconds):
    buffer = create(path, "vector", flush_seconds=flush_seconds)
    ids = buffer.ids()
    for turn in itertools.count(buffer.info["turn"] + 1):
        buffer.sample(8, prioritized=True)
        chosen = ids[ids % 3 == turn % 3]
        buffer.update_priorities(chosen, priorities_after(turn, chosen))
        say("updated", turn)
        if turn % 7 == 0:
            buffer.flush()
            say("flushed", turn)


@pytest.mark.parametrize("flush_seconds", [None, 0.001])
def test_a_killed_learner_goes_back_to_a_commit(kill, tmp_path, no_syncs, flush_seconds):
    path, turn, draws = tmp_path / "store", 0, 0
    with create(path, "vector", seed=0) as actor, mmreplay.open(path, seed=0) as twin:
        add_steps(actor, 200)
        actor.flush()
        ids, batches = actor.ids(), []
        for kills in range(KILLS):
            actor.info["turn"] = turn
            actor.flush()
            victim = kill(0.03, learn, path, flush_seconds, after="flushed" if kills % 3 else None)
            assert victim.exit == -signal.SIGKILL
            oldest, newest = max([turn, *victim.said("flushed")]), max([turn, *victim.said("updated")]) + 1
            with mmreplay.open(path, "a") as buffer:
                found, batch = buffer.priorities(ids), buffer.sample(8)["id"].tolist()

            # The random state is that of some turn since the last flush too.
            possible = range(draws + oldest - turn, draws + newest - turn + 1)
            batches += [twin.sample(8)["id"].tolist() for _ in range(len(batches), possible.stop)]
            draws = batches.index(batch) + 1
            assert draws - 1 in possible
            turn = int(found.max()) if found.max() > 1 else 0
            assert oldest <= turn <= newest
            assert_same(found, priorities_after(turn, ids), "priorities")
            assert_same(actor.priorities(ids), found, "the actor's priorities")
        assert turn > 0
        add_steps(actor, 5)
        assert_whole(actor, "vector")
    assert mmreplay.verify(path)["faults"] == []


def test_a_creation_that_is_killed_can_be_repeated(kill, tmp_path):
    whole, kills = seconds_for(write, tmp_path / "trial", "frames", {}, steps=0), 0
    for attempt in itertools.count():
        path = tmp_path / f"store{attempt}"
        kills += kill(whole, write, path, "frames", {}, steps=0).exit == -signal.SIGKILL
        with create(path, "frames") as buffer:
            assert buffer.add(**step("frames", 0)) == 0
            assert_whole(buffer, "frames")
        if kills == KILLS:
            break


def contents(path, mode="r", **options):
    """All but the steps' values, which are checked on the way."""
    with mmreplay.open(path, mode, **options) as buffer:
        assert_whole(buffer, kind_of(buffer))
        return {
            "total": buffer.total_added,
            "priorities": buffer.priorities(buffer.ids()).tolist(),
            "episodes": {key: column.tolist() for key, column in buffer.episodes.table().items()},
            "info": dict(buffer.info),
        }


def compact(say, path, compression):
    mmreplay.compact(path, compression)


@pytest.mark.parametrize("kind", SPACES)
def test_a_killed_compaction_loses_nothing(kill, tmp_path, no_syncs, disk_bytes, kind):
    path = tmp_path / "store"
    write(lambda *_: None, path, kind, {"capacity": 50}, steps=100)
    before, whole = contents(path), seconds_for(compact, path, "zstd")
    tidy, kills = disk_bytes(path), 0
    for attempt, compression in enumerate(itertools.cycle(["lz4", "none", "zstd"])):
        kills += kill(whole, compact, path, compression).exit == -signal.SIGKILL
        assert contents(path, "a" if attempt % 4 == 0 else "r") == before
        assert mmreplay.verify(path)["faults"] == []
        if kills == KILLS:
            break

    mmreplay.compact(path, "zstd")
    assert disk_bytes(path) < 1.1 * tidy, "the killed compactions left files behind"


def take_checkpoint(buffer):
    """It is named after its number of steps, which its info and its newest priority also tell."""
    total = buffer.total_added
    buffer.update_priorities([total - 1], [priority(total - 1)])
    buffer.info["total"] = total
    buffer.checkpoint(str(total))
    return str(total)


def assert_checkpoint_is_whole(path, name):
    found = contents(path, checkpoint=name)
    assert found["total"] == found["info"]["total"] == int(name)
    assert found["priorities"][-1] == priority(int(name) - 1)


def keep_checkpointing(say, path):
    buffer = mmreplay.open(path, "a")
    while True:
        add_steps(buffer, 5)
        say("added", buffer.total_added)
        say("made", take_checkpoint(buffer))
        for name in buffer.checkpoints[:-2]:
            say("deleting", name)
            buffer.delete_checkpoint(name)
            say("deleted", name)


def test_a_killed_checkpoint_is_whole_or_absent(kill, tmp_path, no_syncs, disk_bytes):
    path, names, total = tmp_path / "store", [], 0
    create(path, "frames", capacity=20).close()
    for kills in range(KILLS):
        victim = kill(0.06, keep_checkpointing, path, after="added" if kills % 3 else "made")
        assert victim.exit == -signal.SIGKILL
        promised = {*names, *victim.said("made")} - set(victim.said("deleting"))
        with mmreplay.open(path) as buffer:
            names, total = buffer.checkpoints, buffer.total_added
            assert total >= victim.said("added")[-1]
            assert_whole(buffer, "frames")
        assert promised <= set(names) and not set(names) & set(victim.said("deleted"))
        for name in names:
            assert_checkpoint_is_whole(path, name)
        assert mmreplay.verify(path)["faults"] == []

    with mmreplay.open(path, "a") as buffer:
        add_steps(buffer, 1)
        take_checkpoint(buffer)
        for name in buffer.checkpoints:
            buffer.delete_checkpoint(name)
    assert not list((path / "journal").rglob("c.*")), "the killed checkpoints left files behind"


def keep_restoring(say, path, names):
    buffer = mmreplay.open(path, "a")
    for name in itertools.cycle(names):
        say("restoring", name)
        buffer.restore(name)
        say("restored", name)


def test_a_killed_restore_happens_in_full_or_not_at_all(kill, tmp_path, no_syncs):
    path, rng = tmp_path / "store", np.random.default_rng(0)
    with create(path, "frames", capacity=20) as buffer:
        names = [add_steps(buffer, 17) or take_checkpoint(buffer) for _ in range(3)]
    saved = {name: contents(path, checkpoint=name) for name in names}
    now = names[-1]
    for kills in range(KILLS):
        victim = kill(0.06, keep_restoring, path, rng.permutation(names).tolist(), after="restoring")
        assert victim.exit == -signal.SIGKILL
        possible = [now, *victim.said("restored")][-1], victim.said("restoring")[-1]
        found = contents(path, "a" if kills % 4 == 0 else "r")
        now = str(found["total"])
        assert now in possible and found == saved[now]
        assert mmreplay.verify(path)["faults"] == []
    assert {name: contents(path, checkpoint=name) for name in names} == saved


def test_a_killed_writer_frees_its_locks_though_its_children_live(tmp_path, no_syncs):
    path, (wait, release), (answers, answer) = tmp_path / "store", os.pipe(), os.pipe()

    def write_and_fork(say):
        buffer = create(path, "frames")
        add_steps(buffer, 10)
        buffer.update_priorities([0], [2.0])
        if os.fork() == 0:
            os.close(release)
            os.read(wait, 1)
            os._exit(os.write(answer, str(len(buffer)).encode()))
        say("forked")
        signal.pause()

    with open(release, "wb") as releasing, open(answers) as answered:
        with Child(write_and_fork) as writer:
            os.close(wait), os.close(answer)
            writer.wait_for("forked")
            with mmreplay.open(path, "a") as buffer:
                with pytest.raises(mmreplay.LockedError):
                    add_steps(buffer, 1)
                with pytest.raises(mmreplay.LockedError):
                    buffer.update_priorities([0], [3.0])
        with mmreplay.open(path, "a") as buffer:
            add_steps(buffer, 5)
            buffer.update_priorities([0], [3.0])
            assert_whole(buffer, "frames")
        releasing.close()
        assert answered.read() == "15", "the orphan lived all along, and follows the new writer"
