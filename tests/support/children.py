"""Steps whose values follow from their id, and forked children that write them.

The tests of kills, faults, damage and races share these. MMREPLAY_TORTURE=1 makes all four run longer.
"""

import faulthandler
import functools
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
from mmreplay.system.background import Background

TORTURE = os.environ.get("MMREPLAY_TORTURE") == "1"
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


def wait_for_sealing(buffer):
    """Until the next step is added, no thread then changes a file that a test copies or deletes."""
    writer = buffer._engine.committer.writer
    writer._sealer.stop()
    writer._seal()
    writer._sealer = Background("sealer", writer._seal)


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
