"""What the tests of `sync` share."""

import numpy as np
from gymnasium import spaces

import mmreplay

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


def contents(location, **options):
    """Everything that a reader can learn of a store, in a form that compares with ==."""
    with mmreplay.open(location, **options) as buffer:
        ids = buffer.ids()
        batch = buffer.get(ids, n_step=3, gamma=0.5)
        arrays = {**batch, "priorities": buffer.priorities(ids)}
        return {"info": dict(buffer.info), **{key: array.tobytes() for key, array in arrays.items()}}
