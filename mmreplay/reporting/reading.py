"""Reads a buffer's fields in bounded memory, also beside a live writer."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from mmreplay.buffer import ReplayBuffer, engine_of
from mmreplay.buffer.episodes import surviving
from mmreplay.layout.leaves import Leaf, leaves_of
from mmreplay.schema.fields import FieldPath
from mmreplay.schema.trees import Batch, look_up

PIECE_BYTES = 1 << 22
_MOST_ROWS = 1 << 15


def leaves(buffer: ReplayBuffer, group: str | None = None) -> list[Leaf]:
    return [leaf for leaf in leaves_of(engine_of(buffer).manifest.layout) if group in (None, leaf.group)]


def numeric(buffer: ReplayBuffer, group: str | None = None) -> list[Leaf]:
    return [leaf for leaf in leaves(buffer, group) if not leaf.is_text]


def _rows(chosen: Sequence[Leaf]) -> int:
    return max(1, min(_MOST_ROWS, PIECE_BYTES // (1 + sum(leaf.size for leaf in chosen))))


def scan(buffer: ReplayBuffer, chosen: Sequence[Leaf], *others: str) -> Iterator[Batch]:
    """Every live step, in order."""
    return buffer.epoch(_rows(chosen), shuffle=False, fields=(*(leaf.path for leaf in chosen), *others))


def fetch(buffer: ReplayBuffer, ids: np.ndarray, chosen: Sequence[Leaf], *fields: Any) -> Iterator[Batch]:
    """The `fields` of those steps that are still live, in pieces that suit the size of `chosen`."""
    rows = _rows(chosen)
    for start in range(0, len(ids), rows):
        yield from surviving(lambda some: buffer.get(some, fields=fields), ids[start : start + rows])


class Variation:
    """For each number of each field, whether it differs between any two steps. A text counts as one."""

    def __init__(self, fields: Sequence[Leaf], batches: Iterable[Batch] = ()) -> None:
        self.found = {f.path: np.zeros(1 if f.is_text else math.prod(f.shape), bool) for f in fields}
        self._firsts: dict[FieldPath, np.ndarray] = {}
        for batch in batches:
            for path in self.found:
                self.add(path, look_up(batch, path))

    def add(self, path: FieldPath, values: np.ndarray) -> None:
        rows = values.reshape(len(values), -1)
        first = self._firsts.setdefault(path, rows[0].copy())
        if not self.found[path].all():
            differs = rows != first
            if rows.dtype.kind == "f":
                differs &= ~(np.isnan(rows) & np.isnan(first))
            self.found[path] |= differs.any(axis=0)
