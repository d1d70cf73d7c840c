"""Exact histograms of more values than fit in memory: one pass finds the ranges, and a second one counts."""

from collections.abc import Iterable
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

    def add(self, values: np.ndarray) -> None:
        numbers, ends, bins = values.astype(np.float64), self.edges[[0, -1]], len(self.counts)
        if not drawable(np.array([numbers.min(initial=0), numbers.max(initial=0)])).all():
            numbers = numbers[drawable(numbers)]
        # The outer bins are open, for what a writer has added since the first pass.
        numbers.clip(*ends, out=numbers)
        if self.style == "log":
            numbers, ends = np.log(numbers), np.log(ends)
        numbers -= ends[0]
        numbers *= bins / (ends[1] - ends[0])
        counts = np.bincount(numbers.astype(np.intp), minlength=bins + 1)
        self.counts += counts[:bins]
        self.counts[-1] += counts[bins]  # those on the last edge
        self.left_out += len(values) - len(numbers)


def drawable(values: np.ndarray) -> np.ndarray:
    return np.abs(values) <= _LARGEST


class Extent:
    """The range of each of `size` numbers, from pieces as [number, step]. It has what can be drawn."""

    def __init__(self, size: int, pieces: Iterable[np.ndarray] = ()) -> None:
        self.lows, self.highs = np.full(size, np.inf), np.full(size, -np.inf)
        self._is_whole = np.ones(size, bool)
        for columns in pieces:
            self.add(columns)

    def add(self, columns: np.ndarray) -> None:
        if not columns.size:
            return
        lows, highs = columns.min(1).astype(np.float64), columns.max(1).astype(np.float64)
        if not (drawable(lows) & drawable(highs)).all():
            columns = np.where(drawable(numbers := columns.astype(np.float64)), numbers, np.nan)
            lows, highs = np.fmin.reduce(columns, 1), np.fmax.reduce(columns, 1)
        self.lows, self.highs = np.fmin(self.lows, lows), np.fmax(self.highs, highs)
        if columns.dtype.kind == "f" and self._is_whole.any():
            self._is_whole &= ~(columns > np.floor(columns)).any(axis=1)

    def histogram(
        self, index: int, expected: tuple[float, float] | None = None, log: bool = False
    ) -> Histogram:
        """An empty one for that number. Whole numbers that are `expected` get a bin, even without values.

        With `log`, positive values that span more than two powers of ten get logarithmic bins.
        """
        return _bins(self.lows[index], self.highs[index], self._is_whole[index], expected, log)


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
