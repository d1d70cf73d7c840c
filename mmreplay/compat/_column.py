"""What stands in for the big arrays that other libraries' buffers have as attributes."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from mmreplay.compat._ring import Ring
from mmreplay.errors import ReadOnlyError

Reader = Callable[[np.ndarray], np.ndarray]


class Column(NDArrayOperatorsMixin):
    """A read-only array over a ring's slots. Indexing reads just the slots that it names; empty ones are 0.

    `axes` orders the leading axes, as ("env", "slot"), ("slot", "env") or ("slot",). `read` turns a flat
    array of ids into their rows. With `slots`, it has only the first so many.
    """

    def __init__(self, ring: Ring, axes: tuple[str, ...], read: Reader, slots: int | None = None) -> None:
        self._ring, self._axes, self._read = ring, axes, read
        nothing, slots = read(np.zeros(0, np.int64)), ring.slots if slots is None else slots
        leading = tuple(slots if axis == "slot" else ring.envs for axis in axes)
        self.shape, self.dtype = leading + nothing.shape[1:], nothing.dtype
        self.ndim, self.size = len(self.shape), int(np.prod(self.shape))
        self.nbytes = self.size * self.dtype.itemsize

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, key: Any) -> Any:
        keys, leading = key if isinstance(key, tuple) else (key,), len(self._axes)
        if keys and _is_mask(keys[0], self.shape[:leading]):
            keys = *np.nonzero(keys[0]), *keys[1:]
        outer, inner = keys[:leading], keys[leading:]
        if not all(map(_takes_one_axis, outer)) or not all(isinstance(part, slice) for part in inner):
            return self._index_a_copy(list(keys))
        grids = np.broadcast_arrays(*np.ogrid[tuple(slice(length) for length in self.shape[:leading])])
        chosen = {axis: np.asarray(grid[outer]) for axis, grid in zip(self._axes, grids, strict=True)}
        slots, envs = chosen["slot"], chosen.get("env", np.zeros_like(chosen["slot"]))
        is_filled = slots < self._ring.size
        rows = np.zeros(slots.shape + self.shape[leading:], self.dtype)
        rows[is_filled] = self._read(self._ring.ids(slots[is_filled], envs[is_filled]))
        return rows[(slice(None),) * slots.ndim + inner]

    def _index_a_copy(self, keys: list[Any]) -> Any:
        """Copies the slots and environments that `keys` name, and leaves the rest of the work to numpy."""
        wanted = [np.arange(length) for length in self.shape[: len(self._axes)]]
        places = (place for place, part in enumerate(keys) if part is not None)
        for axis, place in zip(range(len(wanted)), places, strict=False):
            if not _takes_one_axis(part := keys[place]):
                break
            named = wanted[axis][part,]
            if isinstance(part, slice):
                wanted[axis], keys[place] = named, slice(None)
            else:
                wanted[axis] = np.unique(named)
                keys[place] = wanted[axis].searchsorted(named)
        return self[np.ix_(*wanted)][tuple(keys)]

    def __contains__(self, value: Any) -> bool:
        return value in np.asarray(self)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle is an array with the values of that moment."""
        return np.asarray, (np.asarray(self),)

    def __setitem__(self, key: Any, value: Any) -> None:
        raise ReadOnlyError("stored steps cannot be changed; np.array(column) gives a copy that can")

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[()], dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        if any(isinstance(target, Column) for target in options.get("out", ())):
            self[()] = None
        arrays = (np.asarray(value) if isinstance(value, Column) else value for value in inputs)
        return getattr(ufunc, method)(*arrays, **options)

    def __getattr__(self, name: str) -> Any:
        """`mean`, `reshape` and the like work on a copy, which cannot be written by mistake."""
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"a column has no attribute {name!r}")
        array = np.asarray(self)
        array.flags.writeable = False
        return getattr(array, name)

    def __repr__(self) -> str:
        return f"<column of shape {self.shape} and dtype {self.dtype}, on disk>"


def _is_mask(key: Any, shape: tuple[int, ...]) -> bool:
    return np.shape(key) == shape and np.asarray(key).dtype == bool


def _takes_one_axis(key: Any) -> bool:
    if key is None or key is Ellipsis:
        return False
    return isinstance(key, slice) or np.asarray(key).dtype != bool or np.ndim(key) == 1
