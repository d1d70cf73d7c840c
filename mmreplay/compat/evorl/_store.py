"""What lies behind the states of one `init`. It runs on the host, called directly or back from JAX."""

import functools
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from mmreplay.compat._column import Column
from mmreplay.compat._home import Location
from mmreplay.compat._leaves import Keys, Leaf, Table, name_of
from mmreplay.compat.evorl import _trees as trees
from mmreplay.errors import LockedError, NotEnoughData, SchemaError

# A state must still be the newest when its rows go in or come out. Convert JAX's arrays before taking this:
# they may be waiting for a callback that needs it.
_turns = threading.RLock()


class Mismatch(SchemaError, AssertionError):
    """EvoRL asserts that rows fit."""


class Store:
    """Counters are an int32 array: `current_index`, `buffer_size`, and the rows ever added modulo 2^31."""

    def __init__(self, path: Location, spec: Any, capacity: int, streams: int) -> None:
        examples: list[Any] = []
        self.structure, self._streams = trees.flatten(spec, examples), streams
        if not examples:
            raise SchemaError("the spec holds no array")
        jax = trees.find_jax()
        self.gives_jax = bool(jax) and any(isinstance(x, jax.Array | jax.ShapeDtypeStruct) for x in examples)
        examples = [as_array(example) for example in examples]
        leaves = [_leaf(keys, x) for keys, x in zip(trees.paths(self.structure), examples, strict=True)]
        self.dtypes = [example.dtype for example in examples]
        self.table = Table(path, leaves, slots=capacity)
        try:
            self.table.ring.claim()  # so that no other init gets in
        except LockedError as error:
            self.table.ring.close()
            raise LockedError(
                f"{path} serves the states of another init: close that buffer, or give this one its own path"
            ) from error

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "columns"}

    @functools.cached_property
    def columns(self) -> Any:
        table = self.table
        readers = (functools.partial(_read_leaf, table, *pair) for pair in enumerate(self.dtypes))
        return trees.unflatten(self.structure, (Column(table.ring, ("slot",), read) for read in readers))

    def counters(self) -> np.ndarray:
        rows, slots = self.table.ring.rows, self.table.ring.slots
        return np.array([rows % slots, min(rows, slots), rows % (1 << 31)], np.int32)

    def checked_rows(self, xs: Any, mask: Any) -> list[Any]:
        """The leaves of `xs`. It looks only at shapes and dtypes, so it works while JAX traces."""
        found: list[Any] = []
        if difference := trees.difference(self.structure, trees.flatten(xs, found)):
            raise Mismatch(difference)
        arrays = [as_array(value) for value in found]
        if mask is not None and mask.ndim != 1:
            raise Mismatch(f"the mask must have one axis, not the shape {mask.shape}")
        rows = (arrays[0] if mask is None else mask).shape[:1]
        for array, leaf, dtype in zip(arrays, self.table.leaves, self.dtypes, strict=True):
            if array.dtype != dtype:
                raise Mismatch(f"{leaf.name} has dtype {array.dtype}, but the spec has {dtype}")
            if not rows or array.shape != rows + leaf.shape:
                wanted = f"{rows[0] if rows else 'a batch of'} rows of shape {leaf.shape}"
                raise Mismatch(f"{leaf.name} has shape {array.shape}, but must hold {wanted}")
        return arrays

    def add(self, counters: Any, arrays: Sequence[Any], mask: Any) -> np.ndarray:
        rows = [np.asarray(x).view(leaf.held) for x, leaf in zip(arrays, self.table.leaves, strict=True)]
        if mask is not None:
            kept = np.asarray(mask) != 0
            rows = [array[kept] for array in rows]
        counters = np.asarray(counters)
        with _turns:
            self._check_newest(counters)
            if len(rows[0]):
                self.table.add(rows, self._streams)
            return self.counters()

    def read(self, counters: Any, slots: Any) -> list[np.ndarray]:
        counters, slots = np.asarray(counters), np.asarray(slots)
        with _turns:
            if not self._check_newest(counters)[1]:
                raise NotEnoughData("the buffer is empty")
            arrays = self.table.read(self.table.ring.ids(slots))
        return [array.view(dtype) for array, dtype in zip(arrays, self.dtypes, strict=True)]

    def _check_newest(self, counters: np.ndarray) -> list[int]:
        given, newest = counters.tolist(), self.counters().tolist()
        if given != newest:
            raise SchemaError(
                "this state is superseded: the rows are on disk, so only the state from the newest add is "
                f"valid. Its index, size and rows added are {newest}, and this one's are {given}"
            )
        return newest


def as_array(value: Any) -> Any:
    """Leaves JAX's arrays and tracers as they are."""
    return value if hasattr(value, "dtype") and hasattr(value, "shape") else np.asarray(value)


def _leaf(keys: Keys, example: Any) -> Leaf:
    dtype = example.dtype
    if isinstance(dtype, np.dtype) and dtype.type.__module__.startswith("ml_dtypes"):  # bfloat16 and its kin
        held = np.dtype(f"u{dtype.itemsize}")
    elif isinstance(dtype, np.dtype) and dtype.kind in "biufc" and dtype.isnative and dtype.char not in "gG":
        held = dtype
    else:
        raise SchemaError(f"{name_of(keys)}: cannot store dtype {dtype}; leaves must be arrays of numbers")
    return Leaf(keys, dtype.name, held.name, tuple(example.shape))


def _read_leaf(table: Table, number: int, dtype: np.dtype, ids: np.ndarray) -> np.ndarray:
    return table.read_leaf(number, ids).view(dtype)
