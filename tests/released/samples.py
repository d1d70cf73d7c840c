"""Writes sample stores, and says what they hold. `python tests/released/samples.py FOLDER` makes a new set.

The archives beside this file were written by a release, and must open in every later one. Never make them
again: when the format changes, add a folder for the new one.
"""

import lzma
import os
import signal
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
from gymnasium import spaces

import mmreplay

EPISODE = 7  # steps. Even episodes are terminated, and odd ones truncated
VECTOR = spaces.Box(-np.inf, np.inf, (3,), np.float32)
STACK = spaces.Box(0, 255, (4, 16, 20), np.uint8)
NESTED = spaces.Dict(
    {
        "arm/left": spaces.Tuple([spaces.Box(-np.inf, np.inf, (2,), np.float64), spaces.Discrete(1000)]),
        "switches": spaces.MultiBinary(3),
        "order": spaces.Text(12),
    }
)


def observation(space, place):
    if space is VECTOR:
        return np.float32([place, place / 3, -place])
    if space is NESTED:
        arm = np.array([place / 7, 1e300]), place % 1000
        return {"arm/left": arm, "switches": np.int8([place % 2, 1, 0]), "order": f"größe {place}"}
    frames = (np.arange(place, place + 4)[:, None, None] * 3 + np.arange(16)[:, None] * np.arange(20)) % 251
    return (frames if space.shape[0] == 4 else np.moveaxis(frames, 0, -1)).astype(np.uint8)


def step(space, number, stream=0):
    """The arguments of `add` for a stream's step."""
    episode, t = divmod(number, EPISODE)
    place, is_last = 500 * stream + 20 * episode + t, t == EPISODE - 1
    before, after = observation(space, place), observation(space, place + 1)
    return (
        before,
        number % 5,
        number + stream / 2,
        after,
        is_last and episode % 2 == 0,
        is_last and episode % 2 == 1,
    )


def _create(path, space, **options):
    return mmreplay.create(path, space, spaces.Discrete(5), seed=0, flush_seconds=None, **options)


def _play(buffer, space, numbers, streams=1):
    for number in numbers:
        for stream in range(streams):
            buffer.add(*step(space, number, stream), stream=stream)


def vector(path):
    with _create(path, VECTOR, capacity=100) as buffer:
        _play(buffer, VECTOR, range(150), streams=2)
        buffer.info["note"] = {"seed": 2**70, "text": "größe"}
        buffer.set_episode_info(40, {"task": "reach"})


def frames(path):
    with _create(path, STACK, capacity=120) as buffer:
        _play(buffer, STACK, range(100), streams=3)


CHANNELS_LAST = spaces.Box(0, 255, (16, 20, 4), np.uint8)


def compacted(path):
    with _create(path, CHANNELS_LAST) as buffer:
        _play(buffer, CHANNELS_LAST, range(40))
    mmreplay.compact(path, "zstd")


def nested(path):
    with _create(path, NESTED, extras={"logp": spaces.Box(-np.inf, 0, (), np.float16)}) as buffer:
        for number in range(20):
            buffer.add(*step(NESTED, number), extras={"logp": -number})


def priorities(path):
    with _create(path, VECTOR, alpha=0.7) as buffer:
        for number in range(30):
            buffer.add(*step(VECTOR, number), priority=number + 0.25)
        buffer.update_priorities([3, 4], [100.5, 0])


def writers(path):
    with _create(path, VECTOR, writers=2) as one, mmreplay.open(path, "a") as other:
        _play(one, VECTOR, range(10))
        _play(other, VECTOR, range(25))


def checkpoint(path):
    with _create(path, STACK) as buffer:
        _play(buffer, STACK, range(10))
        buffer.checkpoint("ten")
        _play(buffer, STACK, range(10, 30))


def killed(path):
    """Its journals have appended records, its newest frames are raw, and its last steps are not committed."""
    if child := os.fork():
        os.waitpid(child, 0)
        return
    buffer = _create(path, STACK)
    for first in (0, 10, 20):
        _play(buffer, STACK, range(first, first + 10))
        buffer.update_priorities([first], [first + 2.0])
        buffer.info["played"] = first + 10
        buffer.flush()
    _play(buffer, STACK, range(30, 35))
    os.kill(os.getpid(), signal.SIGKILL)


def archive(writers, folder, filters=None):
    folder.mkdir(parents=True, exist_ok=True)
    for write in writers:
        with tempfile.TemporaryDirectory() as scratch:
            write(Path(scratch, "store"))
            with (
                lzma.open(folder / f"{write.__name__}.tar.xz", "x", filters=filters) as file,
                tarfile.open(fileobj=file, mode="w") as tar,
            ):
                tar.add(Path(scratch, "store"), "store")


def unpack(name, folder, kind="format-1"):
    with tarfile.open(Path(__file__).parent / kind / f"{name}.tar.xz") as tar:
        tar.extractall(folder, filter="data")
    return folder / "store"


if __name__ == "__main__":
    archive([killed, vector, frames, compacted, nested, priorities, writers, checkpoint], Path(sys.argv[1]))
