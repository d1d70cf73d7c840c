"""`statistics`: each field's mean, deviation and range, in one pass over a store."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from mmreplay.buffer import ReplayBuffer
from mmreplay.sampling.requests import Fields
from mmreplay.schema import trees

_PIECE_VALUES = 1 << 19


@dataclass(frozen=True, eq=False)
class Statistics:
    """Arrays of the field's shape. The first four cover the finite values, and are NaN without any."""

    mean: np.ndarray
    std: np.ndarray
    min: np.ndarray
    max: np.ndarray
    count: np.ndarray  # of the finite values
    non_finite: np.ndarray


class _Moments:
    """Sums of squares are kept around the mean, so that a large offset costs no digits."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._shape, self._rows, size = shape, 0, math.prod(shape)
        self._count = np.zeros(size, np.int64)
        self._low, self._high = np.full(size, np.inf), np.full(size, -np.inf)
        # These two count in a unit that follows the values, or the squares of huge ones would overflow.
        self._mean, self._squares, self._unit = np.zeros(size), np.zeros(size), np.ones(size)

    def add(self, rows: np.ndarray) -> None:
        if not len(rows):
            return
        rows = rows.reshape(len(rows), -1)
        self._rows += len(rows)
        low, high = rows.min(0).astype(np.float64), rows.max(0).astype(np.float64)
        values, count, gaps = rows.astype(np.float64), np.full(len(low), len(rows)), None
        if not (np.isfinite(low).all() and np.isfinite(high).all()):
            gaps = ~np.isfinite(values)
            count -= gaps.sum(0)
            low, high = (
                values.min(0, where=~gaps, initial=np.inf),
                values.max(0, where=~gaps, initial=-np.inf),
            )
        self._low, self._high = np.minimum(self._low, low), np.maximum(self._high, high)
        origin = np.where(count > 0, low, 0)  # measured from here, a constant has a deviation of exactly 0
        if gaps is not None:
            np.copyto(values, origin, where=gaps)
        if rows.dtype == np.float64:
            self._fit_unit()
            values /= self._unit
            origin /= self._unit
        values -= origin
        mean = values.sum(0) / np.maximum(count, 1)
        values -= mean
        if gaps is not None:
            values[gaps] = 0
        share, step = count / np.maximum(self._count + count, 1), origin + mean - self._mean
        self._squares += np.einsum("ij,ij->j", values, values) + step * step * share * self._count
        self._mean += step * share
        self._count += count

    def _fit_unit(self) -> None:
        largest = np.maximum(np.maximum(-self._low, self._high), np.finfo(np.float64).tiny)
        unit = np.ldexp(0.5, np.frexp(largest)[1])  # a power of two, which divides without rounding
        ratio = np.minimum(self._unit, unit) / unit
        self._mean, self._squares, self._unit = self._mean * ratio, self._squares * ratio * ratio, unit

    def result(self) -> Statistics:
        std = np.sqrt(self._squares / np.maximum(self._count, 1)) * self._unit
        figures = (self._mean * self._unit, std, self._low, self._high)
        known = (np.where(self._count > 0, figure, np.nan) for figure in figures)
        return Statistics(*(a.reshape(self._shape) for a in (*known, self._count, self._rows - self._count)))


def statistics(buffer: ReplayBuffer, *, fields: Fields = None) -> dict[str, Any]:
    """Reads `buffer` once, in bounded memory. Text and unknown `next_obs` are left out.

    Args:
        fields: The keys to cover. By default those of a batch, but for `id`, `has_next_obs` and `is_last`.

    Returns:
        A `Statistics` for each array of a batch, nested alike.
    """
    no_ids = np.zeros(0, np.int64)
    asked = buffer.get(no_ids, fields=fields)
    if fields is None:
        del asked["id"], asked["has_next_obs"], asked["is_last"]
    shapes = {path: array.shape[1:] for path, array in trees.items(asked) if array.dtype != object}
    if not shapes:
        return {}
    moments = trees.map(lambda array: _Moments(array.shape[1:]), buffer.get(no_ids, fields=list(shapes)))
    size = max(1, _PIECE_VALUES // (sum(map(math.prod, shapes.values())) + 8))  # a row has overhead too
    for batch in buffer.epoch(size, shuffle=False, fields=[*shapes, "has_next_obs"]):
        for path, leaf in trees.items(moments):
            rows = trees.look_up(batch, path)
            leaf.add(rows[batch["has_next_obs"]] if path[0] == "next_obs" else rows)
    return trees.map(_Moments.result, moments)
