"""Exact histograms of more values than fit in memory: one pass finds the ranges, and a second one counts."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

BINS = 40
_LARGEST = 1e300  # matplotlib's arithmetic on an axis overflows not far above


@dataclass
class Histogram:
    edges: np.ndarray
    counts: np.ndarray
    style: str  # "values" has a bin around each value; the others are "linear" and "log"
    left_out: int = 0


def drawable(values: np.ndarray) -> np.ndarray:
    return np.abs(values) <= _LARGEST


def histograms(
    pieces: Callable[[], Iterable[Sequence[np.ndarray]]],
    expected: Sequence[tuple[float, float] | None],
    *,
    log: bool = False,
) -> list[Histogram]:
    """One for each column. Whole numbers that are `expected` get a bin, if only an empty one.

    With `log`, positive values that span more than two powers of ten get logarithmic bins.
    """
    lows, highs = np.full(len(expected), np.inf), np.full(len(expected), -np.inf)
    whole = np.ones(len(expected), bool)
    for piece in pieces():
        for i, column in enumerate(piece):
            values = _kept(column)
            lows[i], highs[i] = values.min(initial=lows[i]), values.max(initial=highs[i])
            whole[i] &= (values == np.floor(values)).all()
    results = [_bins(*facts, log) for facts in zip(lows, highs, whole, expected, strict=True)]
    for piece in pieces():
        for result, column in zip(results, piece, strict=True):
            values = _kept(column)
            # The outer bins are open, for what a writer has added since the first pass.
            bins = np.searchsorted(result.edges[1:-1], values, "right")
            result.counts += np.bincount(bins, minlength=len(result.counts))
            result.left_out += len(column) - len(values)
    return results


def _kept(column: np.ndarray) -> np.ndarray:
    values = column.astype(np.float64)
    return values[drawable(values)]


def _bins(low: float, high: float, whole: bool, expected: tuple[float, float] | None, log: bool) -> Histogram:
    if low > high:
        low = high = 0.0
    whole = whole and max(-low, high) < 1e12  # far above, a half is lost in rounding
    if whole and expected and max(high, expected[1]) - min(low, expected[0]) < BINS:
        low, high = min(low, expected[0]), max(high, expected[1])
    if log and 0 < 100 * low < high:
        edges, style = np.geomspace(low, high, BINS + 1), "log"
    elif whole:
        width = (high - low) // BINS + 1  # bins that held unequal numbers of integers would look like a comb
        edges = low - 0.5 + width * np.arange((high - low) // width + 2)
        style = "values" if width == 1 else "linear"
    elif high - low <= max(1e-12 * max(-low, high), 1 / _LARGEST):
        edges, style = low + max(0.5, abs(low) / 100) * np.array([-1, 1]), "values"
    else:
        edges, style = np.linspace(low, high, BINS + 1), "linear"
    return Histogram(edges, np.zeros(len(edges) - 1, np.int64), style)
