"""Steps on their way to a shard: checked by the local buffer's own code, and packed without repeats."""

import contextlib
import ctypes
from typing import Any, NamedTuple, cast

import numpy as np

from mmreplay.adding import Adder
from mmreplay.storage.layout import Layout
from mmreplay.storage.manifest import Manifest

_WORTH_PACKING = 1024  # bytes in a value


class Rows(NamedTuple):
    """What a store's writer takes."""

    arrays: tuple[Any, ...]  # the schema's fields, then those of `next_obs` if it is given
    flags: np.ndarray
    streams: np.ndarray
    priorities: np.ndarray | None

    def part(self, index: slice | np.ndarray) -> "Rows":
        priorities = None if self.priorities is None else self.priorities[index]
        return Rows(tuple(a[index] for a in self.arrays), self.flags[index], self.streams[index], priorities)


class Step(NamedTuple):
    arrays: tuple[np.ndarray, ...]
    flags: int
    stream: int
    priority: float | None


class Checker:
    """Stands in for the handle and the writer of an `Adder`, and keeps what they would have stored."""

    adding = contextlib.nullcontext()

    def __init__(self, manifest: Manifest) -> None:
        self.manifest, self.writer = manifest, self
        self._adder = Adder(cast(Any, self))
        self._kept: Any = None

    def step(self, *arguments: Any) -> Step:
        """Its arrays are good until the next call."""
        self._adder.add(*arguments)
        step, self._kept = self._kept, None
        return step

    def rows(self, *arguments: Any, **options: Any) -> Rows:
        self._adder.add_rows(*arguments, **options)
        rows, self._kept = self._kept, None
        return rows

    def add(self, arrays: tuple[np.ndarray, ...], flags: int, stream: int, priority: int, _: int) -> int:
        word, given = ctypes.c_int64.from_address, priority and ctypes.c_double.from_address(priority)
        priority_value = given.value if isinstance(given, ctypes.c_double) else None
        self._kept = Step(arrays, word(flags).value, word(stream).value, priority_value)
        return 0

    def add_rows(self, *rows: Any) -> int:
        self._kept = Rows(*rows)
        return 0


class Frames(NamedTuple):
    """An array of stacks, as the places of their frames in a pool that `obs` and `next_obs` share."""

    pool: np.ndarray
    places: np.ndarray


def pack(rows: Rows, layout: Layout) -> Rows:
    """A copy in which large observations have each frame once."""
    arrays, fields = list(rows.arrays), len(layout.placements)
    for number, placement in enumerate(layout.placements[: len(arrays) - fields]):
        if placement.field.size >= _WORTH_PACKING:
            stack = 1 if placement.geometry.last_axis else placement.geometry.stack
            pair = arrays[number], arrays[fields + number]
            arrays[number], arrays[fields + number] = _pooled(*pair, rows.streams, stack)
    copies = tuple(array if isinstance(array, Frames) else array.copy() for array in arrays)
    priorities = None if rows.priorities is None else rows.priorities.copy()
    return Rows(copies, rows.flags.copy(), rows.streams.copy(), priorities)


def unpack(rows: Rows) -> Rows:
    """Packed fields come back as bytes, which is all that the writer sees of them."""
    arrays = (
        a.pool.take(a.places, axis=0).reshape(len(a.places), -1) if isinstance(a, Frames) else a
        for a in rows.arrays
    )
    return rows._replace(arrays=tuple(arrays))


def _pooled(obs: np.ndarray, next_obs: np.ndarray, streams: np.ndarray, stack: int) -> tuple[Frames, Frames]:
    # Bytes are compared rather than values, which would mix up 0.0 with -0.0.
    pair = [a.reshape(len(a), -1).view(np.uint8).reshape(len(a), stack, -1) for a in (obs, next_obs)]
    pieces: list[np.ndarray] = []
    places: tuple[list[list[int]], ...] = [], []
    newest: dict[int, tuple[bytes, list[int]]] = {}  # of each stream: its last stack, and that one's places
    size, frame_bytes = 0, pair[0].shape[2]
    for row, stream in enumerate(streams.tolist()):
        before, known = newest.get(stream, (b"", []))
        for stacks, chosen in zip(pair, places, strict=True):
            value = stacks[row].tobytes()
            if value != before:
                is_shifted = bool(before) and value.startswith(memoryview(before)[frame_bytes:])
                shared = stack - 1 if is_shifted else 0
                pieces.append(stacks[row, shared:])
                known = known[stack - shared :] + list(range(size, size + stack - shared))
                before, size = value, size + stack - shared
            chosen.append(known)
        newest[stream] = before, known
    pool = np.concatenate(pieces)
    return Frames(pool, np.array(places[0], np.int32)), Frames(pool, np.array(places[1], np.int32))
