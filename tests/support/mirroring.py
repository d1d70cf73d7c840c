"""What the tests of `sync` share."""

import os

import numpy as np
from gymnasium import spaces

import mmreplay
from mmreplay.system.locks import Lock

FRAMES = spaces.Box(0, 255, (2, 16, 16), np.uint8)


def new_store(path, **options):
    return mmreplay.create(
        path, FRAMES, spaces.Discrete(1000), seed=0, flush_seconds=None, exist_ok=True, **options
    )


def play(buffer, count, salt=0):
    """Steps of two streams, with priorities, that reveal their id and `salt`."""
    for _ in range(count):
        number = buffer.total_added
        is_last, start = number % 14 > 11, number // 2 + number // 14 + salt
        frames = np.stack([np.full((16, 16), (start + k) % 251, np.uint8) for k in range(3)])
        buffer.add(frames[:2], salt, number, frames[1:], is_last, False, stream=number % 2)
        buffer.update_priorities([number], [number + salt + 0.5])
    buffer.info["played"] = buffer.total_added
    buffer.flush()


def go_on(path, count, salt=0, *, restore=None, checkpoint=None, **options):
    """One job's turn at a store."""
    with new_store(path, **options) as buffer:
        if restore:
            buffer.restore(restore)
        play(buffer, count, salt)
        if checkpoint:
            buffer.checkpoint(checkpoint)


def read_only(monkeypatch, root):
    """A sync takes a lock before each write to its source, so failing those stands for a read-only mount."""

    def lock(path, *rest):
        if path.is_relative_to(root):
            raise OSError(30, "Read-only file system")
        return Lock(path, *rest)

    for module in ("folders", "history"):
        monkeypatch.setattr(f"mmreplay.mirrors.{module}.Lock", lock)


def flip(path, offset=0):
    """Damages a file as a failing disk would: in place, and without a trace in its time."""
    status, data = path.stat(), bytearray(path.read_bytes())
    data[offset] ^= 4
    with path.open("r+b") as file:
        file.write(data)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def contents(location, **options):
    """Everything that a reader can learn of a store, in a form that compares with ==."""
    with mmreplay.open(location, **options) as buffer:
        ids = buffer.ids()
        batch = buffer.get(ids, n_step=3, gamma=0.5)
        arrays = {**batch, "priorities": buffer.priorities(ids)}
        return {"info": dict(buffer.info), **{key: array.tobytes() for key, array in arrays.items()}}
