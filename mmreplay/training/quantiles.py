"""Quantiles of many columns of numbers, in one pass and bounded memory."""

import numpy as np

_HELD = 1 << 14  # values of one weight, at which a column halves them


class Counts:
    """For bytes: how often each value occurs, which is exact."""

    def __init__(self, columns: np.ndarray) -> None:
        """`columns` has the column of each number in a row."""
        self._offsets = 256 * columns
        self._counts = np.zeros((int(columns.max()) + 1, 256), np.int64)

    def add(self, rows: np.ndarray) -> None:
        size = max(1, (1 << 16) // rows.shape[1])
        for start in range(0, len(rows), size):
            np.add.at(self._counts.reshape(-1), (rows[start : start + size] + self._offsets).reshape(-1), 1)

    def quantiles(self, fractions: np.ndarray) -> np.ndarray:
        values = np.arange(256)
        return np.array([_interpolated(values, counts, fractions) for counts in self._counts]).T


class Sketch:
    """For other numbers. Whenever a column has many values of one weight, every other one in their order
    stays, and counts double.

    That moves a rank by at most the weight, and up and down in turns. So each level of weights costs about
    1 / (2 * _HELD) in rank, and 0.1% lasts for 25 levels, or 10**11 values. Below _HELD values it is exact.
    """

    def __init__(self, columns: np.ndarray) -> None:
        """As for `Counts`. All columns have equally many numbers of a row."""
        self._places = np.argsort(columns, kind="stable").reshape(int(columns.max()) + 1, -1)
        self._waiting: list[np.ndarray] = []  # a call for each column is worth it only for many rows
        self._rows = 0
        self._levels: list[list[np.ndarray]] = [[] for _ in self._places]
        self._turns = [0] * len(self._places)  # a bit for each level

    def add(self, rows: np.ndarray) -> None:
        self._waiting.append(rows.T.copy())
        self._rows += len(rows)
        if self._rows * self._places.shape[1] >= _HELD:
            self._settle()

    def _settle(self) -> None:
        for column, places in enumerate(self._places if self._waiting else ()):
            values = np.concatenate([numbers[places].reshape(-1) for numbers in self._waiting])
            self._keep(column, 0, values[np.isfinite(values)])
        self._waiting, self._rows = [], 0

    def _keep(self, column: int, level: int, values: np.ndarray) -> None:
        levels = self._levels[column]
        if level == len(levels):
            levels.append(values[:0])
        levels[level] = values = np.concatenate([levels[level], values])
        if len(values) >= _HELD:
            values.sort()
            odd, turn = len(values) % 2, self._turns[column] >> level & 1
            levels[level] = values[:odd].copy()
            self._turns[column] ^= 1 << level
            self._keep(column, level + 1, values[odd + turn :: 2])

    def quantiles(self, fractions: np.ndarray) -> np.ndarray:
        self._settle()
        found = []
        for levels in self._levels:
            values = np.concatenate(levels)
            order, weights = (
                np.argsort(values),
                np.repeat(1 << np.arange(len(levels)), list(map(len, levels))),
            )
            found.append(_interpolated(values[order], weights[order], fractions))
        return np.array(found).T


def column_bytes(dtype: np.dtype, count: int) -> int:
    """About the most memory that a column of so many values takes."""
    if is_bytes(dtype):
        return 256 * 8
    return dtype.itemsize * min(2 * count, _HELD * (4 + (count // _HELD).bit_length()) // 2)


def is_bytes(dtype: np.dtype) -> bool:
    return dtype in (np.uint8, np.bool_)


def _interpolated(values: np.ndarray, weights: np.ndarray, fractions: np.ndarray) -> np.ndarray:
    """`numpy.quantile` of rising values, each of which occurs as often as its weight says."""
    ends = weights.cumsum()
    if not len(ends) or not ends[-1]:
        return np.full(len(fractions), np.nan)
    ranks = fractions * (ends[-1] - 1)
    below, above = (
        values[ends.searchsorted(at, "right")].astype(float) for at in (np.floor(ranks), np.ceil(ranks))
    )
    return np.asarray(np.where(below == above, below, below * (1 - ranks % 1) + above * (ranks % 1)))
