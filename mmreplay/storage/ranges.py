"""Sets of rows, as lists of half-open ranges."""

from collections.abc import Sequence

import numpy as np

Ranges = list[tuple[int, int]]


def runs(mask: np.ndarray, start: int = 0, width: int = 1) -> Ranges:
    """The ranges in which a mask is true, where each item stands for `width` numbers."""
    edges = start + width * np.flatnonzero(np.diff(mask, prepend=False, append=False))
    return list(zip(edges[::2].tolist(), edges[1::2].tolist(), strict=True))


def merged(ranges: Sequence[tuple[int, int]]) -> Ranges:
    """The same numbers as sorted ranges that do not touch."""
    joined: Ranges = []
    for low, high in sorted(ranges):
        if joined and low <= joined[-1][1]:
            joined[-1] = (joined[-1][0], max(high, joined[-1][1]))
        elif low < high:
            joined.append((low, high))
    return joined


def within(numbers: np.ndarray, ranges: Sequence[tuple[int, int]]) -> np.ndarray:
    """For each number, whether one of the ranges holds it."""
    return np.searchsorted(np.array(merged(ranges), np.int64).ravel(), numbers, "right") % 2 == 1


def without(ranges: Sequence[tuple[int, int]], removed: Sequence[tuple[int, int]]) -> Ranges:
    """The parts of `ranges` that are not in `removed`."""
    edges = np.unique(np.array([*ranges, *removed], np.int64))
    kept = within(edges[:-1], ranges) & ~within(edges[:-1], removed)
    return merged(list(zip(edges[:-1][kept].tolist(), edges[1:][kept].tolist(), strict=True)))
