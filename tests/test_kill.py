"""A writer killed at any moment loses no acknowledged step and leaves none torn.

Run as a program, this file is a server that loads mmreplay once, then forks and kills one victim
for each request. Every value follows from its step's id, so the tests know what must be there.
"""

import contextlib
import json
import os
import select
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from model import assert_same, stack

import mmreplay

SPACES = {"vector": Box(0, 255, (5,), np.float32), "frames": Box(0, 255, (4, 16, 16), np.uint8)}
# The streams of the calls that a writer repeats: add_vector, add and extend.
CALLS = [[0, 1, 2], [1], [0] * 6, [2], [2, 0], [1, 1], [0]]
ORDER = [stream for call in CALLS for stream in call]
EPISODE_LENGTHS = [23, 7, 4]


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


def compact(acknowledge, path, compression):
    mmreplay.compact(path, compression)
    acknowledge("compacted", 1)


def run_and_kill(job, delay, after_first_word, arguments):
    """Forks a victim, kills it after the delay, and returns the acknowledgements that it sent."""
    source, sink = os.pipe()
    victim = os.fork()
    if victim == 0:
        try:
            job(lambda word, number: os.write(sink, f"{word} {number}\n".encode()), **arguments)
            os._exit(0)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    os.close(sink)
    began = time.monotonic()
    if after_first_word:
        select.select([source], [], [], 60)
    if delay is not None:
        time.sleep(delay)
        os.kill(victim, signal.SIGKILL)
    with os.fdopen(source) as pipe:
        words = [(word, int(number)) for word, number in map(str.split, pipe)]
    exit_code = os.waitstatus_to_exitcode(os.waitpid(victim, 0)[1])
    return {"exit": exit_code, "words": words, "seconds": time.monotonic() - began}


def serve():
    from mmreplay.storage import layout

    layout.MAX_ROWS, layout.BLOCK_FRAMES = 4, 2
    with tempfile.TemporaryDirectory() as folder:
        for kind in SPACES:
            write(lambda *_: None, Path(folder, kind), kind, {"capacity": 30}, steps=60)
            mmreplay.compact(Path(folder, kind), "zstd")
    for line in sys.stdin:
        job, *request = json.loads(line)
        print(json.dumps(run_and_kill({"write": write, "compact": compact}[job], *request)), flush=True)


@pytest.fixture(scope="module")
def kill():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, __file__], text=True, **pipes) as server:

        def kill(job, delay, after_first_word=False, **arguments):
            request = json.dumps([job, delay, after_first_word, arguments], default=str)
            print(request, file=server.stdin, flush=True)
            reply = json.loads(server.stdout.readline())
            assert reply["exit"] in (0, -signal.SIGKILL), "the victim failed by itself"
            return reply

        yield kill


def assert_whole(buffer, kind):
    total = buffer.total_added
    ids = np.arange(max(total - (buffer.capacity or total), 0), total)
    assert_same(buffer.ids(), ids, "ids")
    if not len(ids):
        return
    assert_same(buffer.get(ids), stack([step(kind, id) | {"id": id} for id in ids]))

    streams, counts = np.array([place(id) for id in ids]).T
    assert_same(buffer.get(ids, fields=["stream"])["stream"], streams, "stream")
    episodes = [episode.ids - ids[0] for episode in buffer.episodes]
    assert sorted(np.concatenate(episodes)) == list(range(len(ids)))
    for rows in episodes:
        assert len(set(streams[rows])) == 1 and (np.diff(counts[rows]) == 1).all()
        assert len(set(counts[rows] // EPISODE_LENGTHS[streams[rows[0]]])) == 1

    # The links along each stream survive too, across every restart.
    if len(ids) >= len(ORDER):
        for first, second in buffer.sample_sequences(200, 2, boundary="cross", fields=["id"])["id"]:
            assert place(second) == (place(first)[0], place(first)[1] + 1)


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
def test_a_killed_writer_loses_no_acknowledged_step(kill, tmp_path, tiny_files, kind, options):
    path, rng = tmp_path / "store", np.random.default_rng(0)
    create(path, kind, **options).close()
    total, prioritized, kills = 0, set(), 0
    while kills < 25 or total < 3 * options["capacity"]:
        # One kill in three may fall within opening and recovery, before the first add.
        reply = kill("write", rng.uniform(0, 0.06), kills % 3 > 0, path=path, kind=kind, options=options)
        assert reply["exit"] == -signal.SIGKILL
        assert reply["words"] or kills % 3 == 0, "the writer hung"
        kills += 1
        acknowledged = max([total] + [number for word, number in reply["words"] if word == "added"])
        prioritized |= {number for word, number in reply["words"] if word == "prioritized"}

        # Mostly only look, which leaves recovery to the next victim.
        with mmreplay.open(path, "a" if kills % 7 == 0 else "r") as buffer:
            total = buffer.total_added
            assert acknowledged <= total <= acknowledged + max(map(len, CALLS))
            assert_whole(buffer, kind)
            for id, found in zip(buffer.ids(), buffer.priorities(buffer.ids()), strict=True):
                assert found == priority(id) or (found == 1 and id not in prioritized)
        assert mmreplay.verify(path)["faults"] == []
    assert prioritized


def test_a_creation_that_is_killed_can_be_repeated(kill, tmp_path, tiny_files):
    whole = kill("write", None, path=tmp_path / "trial", kind="frames", options={}, steps=0)["seconds"]
    for attempt, delay in enumerate(np.linspace(0, whole, 15)):
        path = tmp_path / f"store{attempt}"
        kill("write", delay, path=path, kind="frames", options={}, steps=0)
        with create(path, "frames") as buffer:
            assert buffer.add(**step("frames", 0)) == 0
            assert_whole(buffer, "frames")


@pytest.mark.parametrize("kind", SPACES)
def test_a_killed_compaction_loses_nothing(kill, tmp_path, tiny_files, disk_bytes, kind):
    path, rng = tmp_path / "store", np.random.default_rng(0)
    write(lambda *_: None, path, kind, {"capacity": 50}, steps=100)
    with mmreplay.open(path) as buffer:
        table, priorities = buffer.episodes.table(), buffer.priorities(buffer.ids())
        total = buffer.total_added
    whole = kill("compact", None, path=path, compression="zstd")["seconds"]
    tidy = disk_bytes(path)

    interrupted = 0
    for attempt in range(15):
        compression = ("lz4", "none", "zstd")[attempt % 3]
        interrupted += not kill("compact", rng.uniform(0, whole), path=path, compression=compression)["words"]
        with mmreplay.open(path, "a" if attempt % 4 == 0 else "r") as buffer:
            assert buffer.total_added == total
            assert_whole(buffer, kind)
            np.testing.assert_equal(buffer.episodes.table(), table)
            assert_same(buffer.priorities(buffer.ids()), priorities, "priorities")
        assert mmreplay.verify(path)["faults"] == []
    assert interrupted

    mmreplay.compact(path, "zstd")
    assert disk_bytes(path) < 1.1 * tidy, "the killed compactions left files behind"


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        serve()
