"""Which rows of a MushroomRL memory may start a sample, kept up as rows arrive."""

import numpy as np

from mmreplay.compat._ring import Ring
from mmreplay.compat.mushroom._backend import Backend
from mmreplay.compat.mushroom._dataset import read
from mmreplay.errors import NotEnoughData

_PIECE = 1 << 16  # rows whose flags are read at a time


class Anchors:
    """A row is settled for good once n - 1 more rows or an episode's end have followed it.

    So the settled rows are a prefix, and only those that a truncation spoiled need to be listed. The others
    are numbered in order of age, by their *rank*, and a binary search of the list turns ranks into ids.
    """

    _breaks: list[int] | None = None  # the ring's. A new one ends an episode whose rows were seen already

    def __init__(self, n_steps: int, reach: int) -> None:
        self._n_steps, self._reach = n_steps, reach
        self._forget(0)

    def _forget(self, start: int) -> None:
        self._start = self._settled = self._seen = start
        self._table = np.zeros((2, 0), np.int64)  # the spoiled ids, and the rank of the next sound row
        self._listed = 0

    def draw(self, ring: Ring, backend: Backend, count: int) -> np.ndarray:
        """The ids that a uniform draw from the eligible slots, listed in ascending order, would give."""
        size = ring.size
        oldest = ring.end - size
        self._settle(ring, oldest)
        first = min(oldest + self._reach * (size == ring.slots), self._settled)
        in_slot_0 = min(max(ring.end - (ring.end - ring.start) % ring.slots, first), self._settled)
        low, pivot, high = self._ranks(first, in_slot_0, self._settled)
        if low == high:
            raise NotEnoughData(
                f"none of the memory's {size:,} rows can start a sample, with {self._n_steps}-step returns "
                f"and windows that reach {self._reach} rows back"
            )
        ranks = backend.draw(high - low, count)
        if low < pivot < high:
            ranks = (ranks + (pivot - low)) % (high - low)
        ranks += low
        if self._listed:
            ranks += self._table[1, : self._listed].searchsorted(ranks, "right")
        return ranks

    def _ranks(self, *ids: int) -> list[int]:
        if not self._listed:
            return list(ids)
        return (ids - self._table[0, : self._listed].searchsorted(ids)).tolist()

    def _settle(self, ring: Ring, oldest: int) -> None:
        """Reading the flags back from the store also covers a resumed one, and an `add` that failed."""
        if self._n_steps == 1:
            self._settled = ring.end
            return
        if ring.start != self._start or ring.end < self._seen or ring.breaks != self._breaks:
            self._forget(ring.start)
            self._breaks = ring.breaks
        self._settled, self._seen = max(self._settled, oldest), max(self._seen, oldest)
        self._start = -1  # if the loop is interrupted, the next call starts afresh
        while self._seen < ring.end:
            ids = np.arange(self._seen, min(self._seen + _PIECE, ring.end))
            flags = read(ring, ids, ("terminated", "is_last"))
            if (ends := ids[flags["is_last"]]).size:
                starts = np.maximum(np.append(self._settled, ends[:-1] + 1), ends - (self._n_steps - 2))
                lengths = (ends + 1 - starts) * ~flags["terminated"][flags["is_last"]]
                before = lengths.cumsum() - lengths
                self._list(np.repeat(starts - before, lengths) + np.arange(lengths.sum()), oldest)
                self._settled = int(ends[-1]) + 1
            self._seen += len(ids)
            self._settled = max(self._settled, self._seen - (self._n_steps - 1))
        self._start = ring.start

    def _list(self, spoiled: np.ndarray, oldest: int) -> None:
        if self._listed + len(spoiled) > self._table.shape[1]:
            ids = self._table[0, : self._listed]
            spoiled = np.append(ids[ids >= oldest], spoiled)
            self._table, self._listed = np.zeros((2, 2 * len(spoiled)), np.int64), 0
        places = np.arange(self._listed, self._listed + len(spoiled))
        self._table[:, places] = spoiled, spoiled - places
        self._listed += len(spoiled)
