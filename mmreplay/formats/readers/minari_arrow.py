"""One episode of a Minari dataset in Arrow or Parquet files, as arrays that are read in order."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from mmreplay.errors import DatasetError
from mmreplay.formats.containers import arrow
from mmreplay.formats.containers.arrays import Array, OddValues
from mmreplay.formats.reading import blamed, check_size, piece_rows
from mmreplay.system.optional import require


def arrays(files: list[Path]) -> dict[str, Any]:
    """The columns, with structs as nested dicts. All have the table's rows, padding included."""
    parts = [_Part(file) for file in files]

    def nest(fields: Any, path: tuple[str, ...]) -> dict[str, Any]:
        is_struct = require("pyarrow", "arrow").types.is_struct
        return {
            field.name: nest(field.type, (*path, field.name))
            if is_struct(field.type)
            else _Column(parts, field, (*path, field.name), files[0].parent.name)
            for field in fields
        }

    return nest(parts[0].schema, ())


class _Part:
    def __init__(self, file: Path) -> None:
        pyarrow = require("pyarrow", "arrow")
        self._name = f"{file.parent.name}/{file.name}"
        with blamed(f"{self._name} is damaged"):
            self._parquet = arrow.parquet_file(file) if file.suffix == ".parquet" else None
            if self._parquet:
                self.schema, self.rows = self._parquet.schema_arrow, self._parquet.metadata.num_rows
            else:
                self._table = pyarrow.ipc.open_file(pyarrow.memory_map(str(file))).read_all()
                self.schema, self.rows = self._table.schema, len(self._table)

    def batches(self, path: tuple[str, ...], rows: int) -> Iterator[Any]:
        """The values of a column, or of a member of its structs."""
        with blamed(f"{'/'.join(path)} in {self._name} is damaged"):
            if self._parquet:
                batches = arrow.batches(self._parquet, rows, [".".join(path)])
            else:
                batches = self._table.select(path[:1]).to_batches(rows)
            for values in (batch[path[0]] for batch in batches):
                values.validate(full=True)  # damaged offsets would point outside the file
                for key in path[1:]:  # unlike `field`, `flatten` hands a struct's nulls down
                    values = values.flatten()[values.type.get_field_index(key)]
                yield values


def _width(kind: Any) -> int:
    """About how many bytes a value takes while it is decoded."""
    types = require("pyarrow", "arrow").types
    if types.is_fixed_size_list(kind):
        return int(kind.list_size * _width(kind.value_type))
    return 4 + kind.bit_width // 8 if types.is_primitive(kind) and not types.is_null(kind) else 1 << 15


class _Column(Array):
    """Only the rows that are taken are converted, since the row of padding may hold nulls."""

    is_regular = False  # any value may be null

    def __init__(self, parts: list[_Part], field: Any, path: tuple[str, ...], episode: str) -> None:
        name = "/".join((episode, *path))
        check_size(f"one step of {name}", size := _width(field.type))
        flat, self._lengths = arrow.unnested(require("pyarrow", "arrow").nulls(0, field.type), name)
        if 0 in self._lengths:  # the type leaves a length open, so the first row tells
            with contextlib.suppress(OddValues, StopIteration):
                self._lengths = arrow.unnested(next(parts[0].batches(path, 1)), name)[1]
        shape = self._lengths
        if (declared := (field.metadata or {}).get(b"shape")) is not None:
            shape = tuple(int(length) for length in declared.split(b",") if length)
            if math.prod(shape) != math.prod(self._lengths):
                raise DatasetError(f"{name} declares the shape {shape}, which its values do not fill")
        kind, dtype = arrow.kind_and_dtype(flat)
        batches = (batch for part in parts for batch in part.batches(path, piece_rows(size)))
        super().__init__(name, sum(part.rows for part in parts), shape, dtype, batches, kind)

    def _some(self, most: int) -> np.ndarray:
        values, lengths = arrow.unnested(rows := self._sliced(most), self.name)
        if lengths != self._lengths:
            raise OddValues(f"{self.name} has lists of differing lengths, {self._lengths} and {lengths}")
        return np.array(values.to_numpy(zero_copy_only=False)).reshape(len(rows), -1)
