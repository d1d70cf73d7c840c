"""One episode of a Minari dataset in Arrow or Parquet files, as arrays that are read in order."""

import math
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from mmreplay.errors import DatasetError
from mmreplay.formats import reading
from mmreplay.formats.containers.arrow import is_list, is_number, parquet_file
from mmreplay.formats.named import episodic
from mmreplay.system.optional import require


def arrays(files: list[Path]) -> dict[str, Any]:
    """The columns, with structs as nested dicts. All have the table's rows, padding included."""
    parts = [_Parquet(file) if file.suffix == ".parquet" else _Arrow(file) for file in files]
    name = files[0].parent.name
    return {field.name: _nest(_Column(parts, field.name), field, (), name) for field in parts[0].schema}


class _Arrow:
    def __init__(self, file: Path) -> None:
        pyarrow = require("pyarrow", "arrow")
        reader = pyarrow.ipc.open_file(pyarrow.memory_map(str(file)))
        self.schema, self._reader = reader.schema, reader
        self.rows = sum(reader.get_batch(i).num_rows for i in range(reader.num_record_batches))

    def batches(self, name: str) -> Iterator[Any]:
        for i in range(self._reader.num_record_batches):
            values = self._reader.get_batch(i).column(name)
            values.validate(full=True)  # damaged offsets would point outside the file
            yield values


class _Parquet:
    def __init__(self, file: Path) -> None:
        self._file = parquet_file(file)
        self.schema, self.rows = self._file.schema_arrow, self._file.metadata.num_rows

    def batches(self, name: str) -> Iterator[Any]:
        size = _width(self.schema.field(name).type)
        reading.check_size(f"one step of {name}", size)
        for batch in self._file.iter_batches(reading.piece_rows(size), columns=[name], use_threads=False):
            yield batch.column(name)


def _width(kind: Any) -> int:
    """About how many bytes a value takes while it is decoded."""
    types = require("pyarrow", "arrow").types
    if types.is_struct(kind):
        return sum(_width(field.type) for field in kind)
    if types.is_fixed_size_list(kind):
        return kind.list_size * _width(kind.value_type)
    return 4 + kind.bit_width // 8 if types.is_primitive(kind) and not types.is_null(kind) else 1 << 15


class _Column:
    """Holds the batches that its arrays are at. They are at most one row apart, or start anew."""

    def __init__(self, parts: list[Any], name: str) -> None:
        self._parts, self._name, self.rows = parts, name, sum(part.rows for part in parts)
        self._rewind()

    def _rewind(self) -> None:
        name = self._name
        self._batches = (batch for part in self._parts for batch in part.batches(name))
        self._held: deque[Any] = deque()
        self._start = self._end = 0

    def slices(self, start: int, end: int) -> Iterator[Any]:
        if start < self._start:
            self._rewind()
        while self._held and self._start + len(self._held[0]) < start:
            self._start += len(self._held.popleft())
        while self._end < end:
            if (batch := next(self._batches, None)) is None:
                raise DatasetError(f"{self._name} has fewer rows than its file declares")
            self._held.append(batch)
            self._end += len(batch)
        first = self._start
        for batch in self._held:
            if max(start, first) < min(end, first + len(batch)):
                yield batch[max(start - first, 0) : end - first]
            first += len(batch)


def _nest(column: _Column, field: Any, path: tuple[str, ...], parent: str) -> Any:
    name = f"{parent}/{field.name}"
    if require("pyarrow", "arrow").types.is_struct(field.type):
        return {inner.name: _nest(column, inner, (*path, inner.name), name) for inner in field.type}
    return Array(column, field, path, name)


class Array(episodic.Array):
    is_regular = False  # any value may be null

    def __init__(self, column: _Column, field: Any, path: tuple[str, ...], name: str) -> None:
        types = require("pyarrow", "arrow").types
        self._column, self._path, self._position = column, path, 0
        self.name, self.rows = name, column.rows
        kind, self._lengths = field.type, list[int]()
        while is_list(kind):
            self._lengths.append(getattr(kind, "list_size", None) or self._first_length(len(self._lengths)))
            kind = kind.value_type
        self.shape = tuple(self._lengths)
        if (declared := (field.metadata or {}).get(b"shape")) is not None:
            self.shape = tuple(int(length) for length in declared.split(b",") if length)
            if math.prod(self.shape) != math.prod(self._lengths):
                raise DatasetError(f"{name} declares the shape {self.shape}, which its values do not fill")
        self.kind, self.dtype = "other", np.dtype(object)
        if types.is_string(kind) or types.is_large_string(kind):
            self.kind = "text"
        elif types.is_binary(kind) or types.is_large_binary(kind):
            self.kind = "bytes"
        elif all(self.shape) and is_number(kind):
            self.kind, self.dtype = "number", np.dtype(kind.to_pandas_dtype())

    def _first_length(self, depth: int) -> int:
        for values in self._values(0, min(1, self.rows)):
            for _ in range(depth):
                values = values.flatten()[:1]
            return len(values.flatten())
        return 0

    def _values(self, start: int, end: int) -> Iterator[Any]:
        for values in self._column.slices(start, end):
            for key in self._path:
                # Unlike `field`, `flatten` hands a struct's nulls down.
                values = values.flatten()[values.type.get_field_index(key)]
            yield values

    def take(self, count: int) -> np.ndarray:
        start, self._position = self._position, self._position + count
        parts = [self._flat(values) for values in self._values(start, self._position)]
        return np.concatenate(parts).reshape(count, *self.shape)

    def _flat(self, values: Any) -> np.ndarray:
        for length in self._lengths:
            is_fixed = hasattr(values.type, "list_size")
            if values.null_count or not (is_fixed or (np.diff(values.offsets.to_numpy()) == length).all()):
                raise episodic.OddValues(f"the rows of {self.name} differ in length")
            values = values.flatten()
        if values.null_count:
            raise episodic.OddValues(f"{self.name} has missing values")
        return values.to_numpy(zero_copy_only=False)
