"""Parquet files in bounded memory, and Arrow columns as numpy arrays."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from mmreplay.errors import DatasetError
from mmreplay.formats.containers.arrays import OddValues
from mmreplay.system.optional import require

_KINDS = dict.fromkeys(("string", "large_string", "string_view"), "text")
_KINDS |= dict.fromkeys(("binary", "large_binary"), "bytes")


def parquet_file(source: Any, buffer_bytes: int = 1 << 20) -> Any:
    """It reads a column in pieces of that size rather than whole, and tests the pages' checksums."""
    return require("pyarrow.parquet", "arrow").ParquetFile(
        source, buffer_size=buffer_bytes, pre_buffer=False, page_checksum_verification=True
    )


@contextlib.contextmanager
def opened(path: Path, name: str) -> Iterator[Any]:
    """A Parquet file. Whatever pyarrow raises while it is open is blamed on `name`."""
    arrow = require("pyarrow", "arrow")
    try:
        with arrow.OSFile(str(path)) as file:
            yield parquet_file(file, 1 << 16)
    except PermissionError:
        raise
    except (arrow.ArrowException, OSError) as error:
        raise DatasetError(f"{name} is damaged or no Parquet file: {error}") from error


def batches(file: Any, rows: int, names: list[str]) -> Iterator[Any]:
    """Some columns of a Parquet file, at most so many rows at a time."""
    for group in range(file.num_row_groups):  # asked for all at once, pyarrow keeps what it has read
        yield from file.iter_batches(rows, [group], names, use_threads=False)


def is_list(kind: Any) -> bool:
    types = require("pyarrow", "arrow").types
    return bool(types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind))


def unnested(values: Any, name: str, has_nulls: bool = False) -> tuple[Any, tuple[int, ...]]:
    """The values within a column's lists, and the shape of a row.

    Raises:
        OddValues: Lists differ in length, or a list is null, or a value is though `has_nulls` is false.
    """
    arrow, rows, shape, tensor = require("pyarrow", "arrow"), len(values), list[int](), None

    def refuse(wrong: Any, problem: str) -> OddValues:
        return OddValues(f"{name} has {problem}", int(np.argmax(wrong)) * rows // len(wrong))

    while True:
        kind = values.type
        if values.null_count and (is_list(kind) or not has_nulls):
            raise refuse(values.is_null().to_numpy(False), "missing values")
        if isinstance(kind, arrow.BaseExtensionType):
            if isinstance(kind, arrow.FixedShapeTensorType):
                if kind.permutation and kind.permutation != sorted(kind.permutation):
                    raise OddValues(f"{name} has a tensor with permuted axes")
                tensor = [*shape, *kind.shape]
            values = values.storage
        elif arrow.types.is_dictionary(kind):
            values = values.dictionary_decode()
        elif is_list(kind):
            lengths = require("pyarrow.compute", "arrow").list_value_length(values).to_numpy()
            shape.append(int(lengths[0]) if len(lengths) else getattr(kind, "list_size", 0))
            if (wrong := lengths != shape[-1]).any():
                raise refuse(wrong, f"lists of differing lengths, {shape[-1]} and {lengths[wrong][0]}")
            values = values.flatten()
        else:
            return values, tuple(tensor or shape)


def kind_and_dtype(values: Any) -> tuple[str, np.dtype]:
    """Those of an `Array`, for unnested values."""
    types, kind = require("pyarrow", "arrow").types, values.type
    if types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind):
        return "number", values[:0].to_numpy(zero_copy_only=False).dtype
    return _KINDS.get(str(kind), "other"), np.dtype(object)
