"""LeRobot's Parquet files: the metadata, and the columns of frames as arrays."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from mmreplay.errors import DatasetError
from mmreplay.formats.containers import documents, folders, images
from mmreplay.formats.containers.arrow import is_list, is_number, parquet_file
from mmreplay.formats.containers.documents import Document
from mmreplay.formats.reading import box, check_size
from mmreplay.system.optional import require


@contextlib.contextmanager
def opened(root: Path, name: str | Path) -> Iterator[Any]:
    arrow = require("pyarrow", "arrow")
    path = folders.existing(root, name)
    try:
        with arrow.OSFile(str(path)) as file:
            yield parquet_file(file)
    except (arrow.ArrowException, OSError) as error:
        raise DatasetError(f"{name} is damaged: {error}") from error


def batches(file: Any, names: list[str], rows: int, name: str) -> Iterator[Any]:
    if missing := [column for column in names if column not in file.schema_arrow.names]:
        raise DatasetError(f"{name} lacks the column {missing[0]}")
    for group in range(file.num_row_groups):  # asked for all at once, pyarrow keeps what it has read
        yield from file.iter_batches(rows, [group], names, use_threads=False)


def metadata_rows(root: Path, name: str) -> list[Document]:
    """The rows of a JSON Lines or Parquet file, without their statistics."""
    if name.endswith(".jsonl"):
        lines = enumerate(folders.read_bytes(root, name).splitlines(), 1)
        return [documents.parse(line, f"line {number} of {name}") for number, line in lines if line.strip()]
    rows, size = [], 0
    with opened(root, name) as file:
        names = [column for column in file.schema_arrow.names if not column.startswith("stats/")]
        for batch in batches(file, names, 256, name):
            size += batch.nbytes
            check_size(name, size)
            rows += batch.to_pylist()
    return [Document(row, f"row {number} of {name}") for number, row in enumerate(rows)]


class Column:
    """Takes its type and shape from the first frame, since info.json is often wrong about them."""

    def __init__(self, root: Path, name: str, first: Any, declared: list[int]) -> None:
        self._root, self._name, self._types = root, name, require("pyarrow", "arrow").types
        self.kind, self.space = "other", None
        values, self._lengths = self._flat(first)
        types, kind = self._types, values.type
        if is_number(kind):
            shape = self._lengths
            if len(shape) == 1 and declared and min(declared) > 0:
                shape = tuple(declared) if math.prod(declared) == shape[0] else shape
            if all(shape):
                dtype = values.slice(0, 0).to_numpy(zero_copy_only=False).dtype
                self.kind, self.space = "numbers", box(name, shape, dtype)
        elif self._lengths:
            return
        elif types.is_string(kind) or types.is_large_string(kind):
            self.kind = "text"
        elif types.is_struct(kind) and {field.name for field in kind} == {"bytes", "path"}:
            self.kind, self.space = "image", box(name, *images.describe(self._picture(values[0])))

    def read(self, column: Any, file: str) -> np.ndarray:
        try:
            return self._read(column)
        except DatasetError as error:
            raise DatasetError(f"in {file}, {error}") from None

    def _read(self, column: Any) -> np.ndarray:
        values, lengths = self._flat(column)
        if values.null_count:
            raise DatasetError(f"{self._name} has missing values")
        if lengths != self._lengths:
            raise DatasetError(f"{self._name} changes its shape from {self._lengths} to {lengths}")
        if self.space is None:
            return np.array(values.to_pylist(), object)
        shape, dtype = self.space.shape, self.space.dtype
        if self.kind == "image":
            return np.stack([images.decode(self._picture(value), shape, dtype) for value in values])
        if not is_number(values.type):
            raise DatasetError(f"{self._name} changes its type from {dtype} to {values.type}")
        array = values.to_numpy(zero_copy_only=False)
        if array.dtype != dtype and not np.array_equal(array.astype(dtype), array, equal_nan=True):
            raise DatasetError(f"{self._name} changes its type from {dtype} to {array.dtype}")
        return array.astype(dtype, copy=False).reshape(len(column), *shape)

    def _flat(self, values: Any) -> tuple[Any, tuple[int, ...]]:
        types, lengths = self._types, list[int]()
        while True:
            values = getattr(values, "storage", values)  # of an extension type
            if types.is_dictionary(values.type):
                values = values.dictionary_decode()
            if not is_list(values.type):
                return values, tuple(lengths)
            if values.null_count:
                raise DatasetError(f"{self._name} has missing values")
            found = require("pyarrow.compute", "arrow").list_value_length(values).unique().to_pylist()
            if len(found) > 1:
                raise DatasetError(f"{self._name} has lists of differing lengths, {found[0]} and {found[1]}")
            lengths.append(found[0] if found else 0)
            values = values.flatten()

    def _picture(self, value: Any) -> bytes:
        picture = value.as_py() or {}
        if not (picture.get("bytes") or picture.get("path")):
            raise DatasetError(f"{self._name} has missing values")
        return picture["bytes"] or folders.read_bytes(self._root, picture["path"])
