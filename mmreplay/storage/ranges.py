"""Sets of rows, as half-open ranges. Deleting from streams that take turns can leave millions of them."""

from collections.abc import Sequence

import numpy as np

Ranges = list[tuple[int, int]]
AnyRanges = Sequence[tuple[int, int]] | np.ndarray  # an array has a row for each range


def _listed(ranges: np.ndarray) -> Ranges:
    return list(zip(ranges[:, 0].tolist(), ranges[:, 1].tolist(), strict=True))


def runs(mask: np.ndarray, start: int = 0, width: int = 1) -> Ranges:
    """The ranges in which a mask is true, where each item stands for `width` numbers."""
    edges = start + width * np.flatnonzero(np.diff(mask, prepend=False, append=False))
    return _listed(edges.reshape(-1, 2))


def joined(*sets: AnyRanges) -> np.ndarray:
    """The numbers of all the sets, as an array of sorted ranges that do not touch."""
    ranges = np.concatenate([np.asarray(own, np.int64).reshape(-1, 2) for own in sets])
    ranges = ranges[ranges[:, 0] < ranges[:, 1]]
    lows, highs = np.sort(ranges[:, 0], kind="stable"), np.sort(ranges[:, 1], kind="stable")
    is_break = np.ones(len(ranges) + 1, bool)
    is_break[1:-1] = lows[1:] > highs[:-1]
    return np.stack([lows[is_break[:-1]], highs[is_break[1:]]], axis=1)


def merged(ranges: AnyRanges) -> Ranges:
    """`joined`, as a list."""
    return _listed(joined(ranges))


def covering(numbers: np.ndarray) -> Ranges:
    """The ranges that hold just these numbers."""
    return merged(np.stack([numbers, numbers + 1], axis=1))


def numbers_in(ranges: AnyRanges) -> np.ndarray:
    """Each number of the ranges, in order."""
    lows, highs = joined(ranges).T
    return np.repeat(highs - np.cumsum(highs - lows), highs - lows) + np.arange((highs - lows).sum())


def within(numbers: np.ndarray, ranges: AnyRanges) -> np.ndarray:
    """For each number, whether one of the ranges holds it."""
    return np.searchsorted(joined(ranges).ravel(), numbers, "right") % 2 == 1


def touching(firsts: np.ndarray, lasts: np.ndarray, ranges: AnyRanges) -> np.ndarray:
    """For each run of numbers, whether any of them lies in the ranges."""
    low, high = (np.searchsorted(joined(ranges).ravel(), ends, "right") for ends in (firsts, lasts))
    return (low % 2 == 1) | (low != high)


def without(ranges: AnyRanges, removed: AnyRanges) -> Ranges:
    """The parts of `ranges` that are not in `removed`."""
    ranges, removed = joined(ranges), joined(removed)
    edges = np.sort(np.concatenate([ranges.ravel(), removed.ravel()]), kind="stable")
    kept = within(edges[:-1], ranges) & ~within(edges[:-1], removed)
    return merged(np.stack([edges[:-1][kept], edges[1:][kept]], axis=1))
