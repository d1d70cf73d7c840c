"""Steps on their way to a shard: checked by the local buffer's own code, and packed without repeats."""

import contextlib
import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from mmreplay.adding import Adder
from mmreplay.ray._wire import Stacks, cut, is_worth_pooling, join, pooled
from mmreplay.sampling.plan import _keep_heap
from mmreplay.storage.layout import Layout
from mmreplay.storage.manifest import Manifest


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
        word = ctypes.c_int64.from_address
        given = ctypes.c_double.from_address(priority).value if priority else None
        self._kept = Step(arrays, word(flags).value, word(stream).value, given)
        return 0

    def add_rows(self, *rows: Any) -> int:
        self._kept = Rows(*rows)
        return 0


def pack(rows: Rows, layout: Layout) -> list[bytes]:
    """A copy in which large observations have each frame once."""
    arrays, fields = list(rows.arrays), len(layout.placements)
    for number, placement in enumerate(layout.placements):
        if is_worth_pooling(placement):
            both = slice(number, None, fields)  # `obs`, and `next_obs` if it is given
            arrays[both] = pooled(placement, arrays[both], rows.streams)
    dense = tuple(a if isinstance(a, Stacks) else np.ascontiguousarray(a) for a in arrays)
    priorities = None if rows.priorities is None else rows.priorities.copy()
    return cut(Rows(dense, rows.flags.copy(), rows.streams.copy(), priorities))


def unpack(pieces: Sequence[bytes]) -> Rows:
    """Pooled fields come back as bytes, which is all that the writer sees of them."""
    rows: Rows = join(pieces)
    _keep_heap(sum(a.places.size * a.pool.frames.shape[1] for a in rows.arrays if isinstance(a, Stacks)))
    return rows._replace(arrays=tuple(a.as_bytes() if isinstance(a, Stacks) else a for a in rows.arrays))
