"""Values as Ray moves them fastest.

Ray puts an argument or a result above 100 KiB into its object store, and fetching that from another node
costs several round trips. Smaller ones travel inside the call. So a value of middling size is cut up.
Stacked observations repeat most of their frames, so each frame travels once, in a pool.
"""

import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numcodecs import lz4

from mmreplay.kernels.adding.appender import Rows
from mmreplay.layout.columns import Layout, Placement
from mmreplay.sampling.memory import BatchMemory

_PIECE = 98_000
_MOST_PIECES = 32  # beyond that, the object store is faster
_ACCELERATION = 4


def pieces_for(size: float) -> int:
    count = int(size // _PIECE) + 1
    return count if count <= _MOST_PIECES else 1


def cut(value: Any, count: int | None = None) -> list[bytes]:
    """Into `count` pieces of about the same size, by default as many as suit it."""
    data = pickle.dumps(value, 5)
    count = count or pieces_for(len(data))
    size = -(-len(data) // count)
    return [data[index * size : (index + 1) * size] for index in range(count)]


def join(pieces: Sequence[bytes]) -> Any:
    """They come from the buffer's own handles and shards, whose calls Ray unpickles anyway."""
    return pickle.loads(b"".join(pieces))


class Pool:
    """Frames as rows of bytes. Those of a field that its store compresses travel compressed."""

    def __init__(self, frames: np.ndarray, compresses: bool) -> None:
        self.frames, self._compresses = frames, compresses and frames.nbytes < 1 << 30

    def __getstate__(self) -> tuple[Any, ...]:
        data = lz4.compress(self.frames, _ACCELERATION) if self._compresses else self.frames
        return data, self.frames.shape, self._compresses

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        data, shape, self._compresses = state
        self.frames = (
            np.frombuffer(lz4.decompress(data), np.uint8).reshape(shape) if self._compresses else data
        )


class Stacks(NamedTuple):
    """An array of stacked frames, as their places in a pool that `obs` and `next_obs` share."""

    pool: Pool
    places: np.ndarray

    def as_bytes(self, memory: BatchMemory) -> np.ndarray:
        frames = self.pool.frames
        out = memory.maker((*self.places.shape, frames.shape[1]), frames.dtype)()
        return frames.take(self.places, axis=0, out=out, mode="clip").reshape(len(self.places), -1)

    def scatter(self, target: np.ndarray, rows: np.ndarray) -> None:
        """Writes the first values to these rows of a batch, each byte once."""
        frames = self.pool.frames
        stacks = target.reshape(len(target), -1).view(np.uint8).reshape(len(target), -1, frames.shape[1])
        for row, places in zip(rows.tolist(), self.places.reshape(-1, stacks.shape[1]), strict=False):
            frames.take(places, axis=0, out=stacks[row], mode="clip")  # the default mode would buffer


def is_worth_pooling(placement: Placement) -> bool:
    return placement.field.group == "obs" and placement.field.size >= 1024


def pooled(placement: Placement, arrays: Sequence[np.ndarray], streams: np.ndarray) -> list[Stacks]:
    """Takes a field's `obs` and `next_obs`. A value shares frames with the one before it in its stream."""
    stack, count = 1 if placement.geometry.last_axis else placement.geometry.stack, len(streams)
    # Bytes are compared rather than values, which would mix up 0.0 with -0.0.
    sources = [array.reshape(count, -1).view(np.uint8).reshape(count, stack, -1) for array in arrays]
    pieces: list[np.ndarray] = []
    places: list[list[list[int]]] = [[] for _ in arrays]
    newest: dict[int, tuple[bytes, list[int]]] = {}  # of each stream: its last value, and that one's places
    size, frame_bytes = 0, sources[0].shape[2]
    for row, stream in enumerate(streams.tolist()):
        before, known = newest.get(stream, (b"", []))
        for source, chosen in zip(sources, places, strict=True):
            value = source[row].tobytes()
            if value != before:
                shared = stack - 1 if before and value.startswith(memoryview(before)[frame_bytes:]) else 0
                pieces.append(source[row, shared:])
                known = known[stack - shared :] + list(range(size, size + stack - shared))
                before, size = value, size + stack - shared
            chosen.append(known)
        newest[stream] = before, known
    pool = Pool(np.concatenate(pieces), placement.geometry.codec != "none")
    return [Stacks(pool, np.array(chosen, np.int32)) for chosen in places]


def pack(rows: Rows, layout: Layout) -> list[bytes]:
    """A copy of steps for a shard, in which large observations have each frame once."""
    arrays, fields = list(rows.arrays), len(layout.placements)
    for number, placement in enumerate(layout.placements):
        if is_worth_pooling(placement):
            both = slice(number, None, fields)  # `obs`, and `next_obs` if it is given
            arrays[both] = pooled(placement, arrays[both], rows.streams)
    dense = tuple(a if isinstance(a, Stacks) else np.ascontiguousarray(a) for a in arrays)
    priorities = None if rows.priorities is None else rows.priorities.copy()
    return cut(Rows(dense, rows.flags.copy(), rows.streams.copy(), priorities))


def unpack(pieces: Sequence[bytes], memory: BatchMemory) -> Rows:
    """Pooled fields come back as bytes, which is all that the writer sees of them."""
    rows: Rows = join(pieces)
    return Rows(tuple(a.as_bytes(memory) if isinstance(a, Stacks) else a for a in rows.arrays), *rows[1:])
