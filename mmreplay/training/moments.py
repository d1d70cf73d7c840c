"""`statistics`: each field's mean, deviation, range and quantiles, in one pass over a store."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from mmreplay.buffer import BufferView
from mmreplay.errors import SchemaError
from mmreplay.sampling.requests import Fields
from mmreplay.schema import trees
from mmreplay.schema.arguments import real
from mmreplay.schema.fields import FieldPath
from mmreplay.training.quantiles import Counts, Sketch, column_bytes, is_bytes

_PIECE_VALUES = 1 << 19
_PIECE_BYTES = 32 << 20
_PART = 1 << 12  # numbers of a row that are summed together, and so stay in the cache
_MOST_BYTES = 2 << 30  # for quantiles


@dataclass(frozen=True, eq=False)
class Statistics:
    """Arrays of the field's shape. The first four cover the finite values, and are NaN without any."""

    mean: np.ndarray
    std: np.ndarray
    min: np.ndarray
    max: np.ndarray
    count: np.ndarray  # of the finite values
    non_finite: np.ndarray
    quantiles: np.ndarray | None = None  # with a row for each that was asked for, of the finite values


class _Floats:
    """Sums of squares are kept around the mean, so that a large offset costs no digits."""

    def __init__(self, size: int) -> None:
        self._count = np.zeros(size, np.int64)
        self._low, self._high = np.full(size, np.inf), np.full(size, -np.inf)
        # These two count in a unit that follows the values, or the squares of huge ones would overflow.
        self._mean, self._squares, self._unit = np.zeros(size), np.zeros(size), np.ones(size)

    def add(self, rows: np.ndarray) -> None:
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
        unit = _unit_for(self._low, self._high)
        ratio = np.minimum(self._unit, unit) / unit
        self._mean, self._squares, self._unit = self._mean * ratio, self._squares * ratio * ratio, unit

    def figures(self) -> tuple[np.ndarray, ...]:
        std = np.sqrt(self._squares / np.maximum(self._count, 1)) * self._unit
        return self._mean * self._unit, std, self._low, self._high, self._count


class _Bytes:
    """Their sums are exact as integers, which are several times as fast as floats."""

    def __init__(self, size: int) -> None:
        self._rows, self._sums, self._squares = 0, np.zeros(size, np.int64), np.zeros(size, np.int64)
        self._low, self._high = np.full(size, 255, np.uint8), np.zeros(size, np.uint8)

    def add(self, rows: np.ndarray) -> None:
        self._rows += len(rows)
        np.minimum(self._low, rows.min(0), out=self._low)
        np.maximum(self._high, rows.max(0), out=self._high)
        for start in range(0, len(rows), 1 << 16):  # so many squares fit 32 bits
            values = rows[start : start + (1 << 16)].astype(np.uint32)
            self._sums += values.sum(0, np.uint32)
            self._squares += np.einsum("ij,ij->j", values, values)

    def figures(self) -> tuple[np.ndarray, ...]:
        rows, sums = self._rows, self._sums
        origin = (sums + rows // 2) // rows  # the sums around it are small, and still exact
        squares, rest = self._squares - origin * (2 * sums - rows * origin), sums - rows * origin
        std = np.sqrt(squares / rows - (rest / rows) ** 2)
        return sums / rows, std, self._low.astype(float), self._high.astype(float), np.full(len(sums), rows)


class Moments:
    """The `Statistics` of rows that come in pieces, all of one dtype. The options are as in `statistics`."""

    def __init__(self, shape: tuple[int, ...], quantiles: Any = (), per_channel: bool = False) -> None:
        self._shape, self._fractions, self._rows = shape, np.array(quantiles, float), 0
        self._axes = _pixel_axes(shape) if per_channel else ()
        self.shape = tuple(1 if axis in self._axes else length for axis, length in enumerate(shape))
        self._parts: list[_Floats | _Bytes] = []
        self._ranks: Counts | Sketch | None = None

    def _begin(self, dtype: np.dtype) -> None:
        size, kind = math.prod(self._shape), _Bytes if is_bytes(dtype) else _Floats
        self._parts = [kind(min(_PART, size - start)) for start in range(0, size, _PART)]
        if len(self._fractions):
            columns = np.broadcast_to(np.arange(math.prod(self.shape)).reshape(self.shape), self._shape)
            self._ranks = (Counts if is_bytes(dtype) else Sketch)(columns.reshape(-1))

    def add(self, rows: np.ndarray) -> None:
        if not len(rows):
            return
        if not self._parts:
            self._begin(rows.dtype)
        rows = rows.reshape(len(rows), -1)
        self._rows += len(rows)
        for number, part in enumerate(self._parts):
            part.add(rows[:, number * _PART : (number + 1) * _PART])
        if self._ranks:
            self._ranks.add(rows)

    def result(self) -> Statistics:
        parts = [part.figures() for part in self._parts or [_Floats(math.prod(self._shape))]]
        figures = [np.concatenate(arrays).reshape(self._shape) for arrays in zip(*parts, strict=True)]
        *figures, count = pooled(self._axes, *figures) if self._axes else figures
        mean, std, low, high = (np.where(count > 0, figure, np.nan) for figure in figures)
        quantiles = None
        if len(fractions := self._fractions):
            quantiles = np.full((len(fractions), *self.shape), np.nan)
            if self._ranks:
                quantiles[...] = self._ranks.quantiles(fractions).reshape(quantiles.shape)
            quantiles[fractions == 0], quantiles[fractions == 1] = low, high
        total = self._rows * math.prod(self._shape[axis] for axis in self._axes)
        return Statistics(mean, std, low, high, count, np.asarray(total - count), quantiles)


def _pixel_axes(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The two neighbouring axes that are an image's height and width, or none."""
    pairs = [(axis, axis + 1) for axis in range(len(shape) - 1) if min(shape[axis : axis + 2]) >= 16]
    return max(pairs, key=lambda pair: shape[pair[0]] * shape[pair[1]], default=())


def pooled(axes: tuple[int, ...], *figures: np.ndarray) -> list[np.ndarray]:
    """Pools the mean, std, min, max and count along axes, as of an image's pixels."""
    mean, std, low, high, counts = figures
    low, high, count = (
        low.min(axes, keepdims=True),
        high.max(axes, keepdims=True),
        counts.sum(axes, keepdims=True),
    )
    origin, shares = np.where(count > 0, low, 0), counts / np.maximum(count, 1)
    unit = _unit_for(origin, high)
    offsets = np.where(counts > 0, mean, origin) / unit - origin / unit
    offset = (shares * offsets).sum(axes, keepdims=True)
    variance = (shares * ((std / unit) ** 2 + (offsets - offset) ** 2)).sum(axes, keepdims=True)
    return [(origin / unit + offset) * unit, np.sqrt(variance) * unit, low, high, count]


def _unit_for(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """A power of two near the largest value, which divides without rounding."""
    largest = np.maximum(np.maximum(-low, high), np.finfo(np.float64).tiny)
    return np.asarray(np.ldexp(0.5, np.frexp(largest)[1]))


def statistics(
    buffer: BufferView, *, fields: Fields = None, quantiles: Iterable[float] = (), per_channel: bool = False
) -> dict[str, Any]:
    """Reads a store once, in bounded memory. Text, unknown `next_obs` and lacking infos are left out.

    Args:
        buffer: A buffer or a view.
        fields: The keys to cover. By default those of a batch, but for `id`, `has_next_obs` and `is_last`.
        quantiles: Fractions from 0 to 1, such as [0.01, 0.99]. Each is found within 0.1% in rank.
        per_channel: Pools the pixels of each image, whose height and width are then 1 in the result.

    Returns:
        A `Statistics` for each array of a batch, nested alike.

    Raises:
        SchemaError: A fraction is wrong, or the quantiles of so many numbers would take more than 2 GiB.
    """
    if not isinstance(quantiles, Iterable):
        raise SchemaError(f"quantiles must be a list of fractions, such as [0.01, 0.99], not {quantiles!r}")
    fractions = [real("a quantile", fraction, 0, 1) for fraction in quantiles]
    no_ids = np.zeros(0, np.int64)
    asked = buffer.get(no_ids, fields=fields)
    if fields is None:
        del asked["id"], asked["has_next_obs"], asked["is_last"], asked["is_cut"]
    arrays = {path: array for path, array in trees.items(asked) if array.dtype != object}
    if not arrays:
        return {}
    nest = buffer.get(no_ids, fields=list(arrays))
    moments = trees.map(lambda array: Moments(array.shape[1:], fractions, per_channel), nest)
    sizes = {path: math.prod(array.shape[1:]) for path, array in arrays.items()}
    if fractions:
        columns = {path: math.prod(leaf.shape) for path, leaf in trees.items(moments)}
        needs = {
            p: n * column_bytes(arrays[p].dtype, len(buffer) * sizes[p] // n) for p, n in columns.items()
        }
        if sum(needs.values()) > _MOST_BYTES:
            raise SchemaError(
                f"the quantiles would take more than the limit of 2 GiB, mostly for "
                f"{trees.name(max(needs, key=needs.__getitem__))}; give per_channel=True, or fewer fields"
            )
    # Updating a part costs as much as adding several rows to it, so even large rows come several at a time.
    row_bytes = sum(size * arrays[path].itemsize for path, size in sizes.items())
    size = max(1, _PIECE_VALUES // (sum(sizes.values()) + 8), min(64, _PIECE_BYTES // row_bytes))
    masks: dict[FieldPath, FieldPath] = {path: ("has_next_obs",) for path in arrays if path[0] == "next_obs"}
    masks |= {path: ("has_info", *path[1:]) for path in arrays if path[0] == "info"}
    for batch in buffer.epoch(size, shuffle=False, fields=[*arrays, *masks.values()]):
        for path, leaf in trees.items(moments):
            rows = trees.look_up(batch, path)
            if path in masks and not (is_known := trees.look_up(batch, masks[path])).all():
                rows = rows[is_known]
            leaf.add(rows)
    return trees.map(Moments.result, moments)
