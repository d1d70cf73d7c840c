"""The flat exports, each seen as named arrays and the description that `export` left in it."""

import contextlib
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mmreplay.errors import DatasetError
from mmreplay.formats.columns import OWN
from mmreplay.formats.containers import arrays as streamed
from mmreplay.formats.containers import hdf5, npy
from mmreplay.formats.containers.arrow import parquet_file
from mmreplay.formats.readers import diffusion_policy
from mmreplay.formats.reading import piece_rows, row_bytes
from mmreplay.schema import trees
from mmreplay.system.optional import require


@dataclass
class Array:
    """Rows that are read once, in order."""

    shape: tuple[int, ...]
    dtype: np.dtype
    take: Callable[[int], np.ndarray]

    @property
    def is_text(self) -> bool:
        return self.dtype.kind in "OU" and len(self.shape) == 1


Arrays = dict[str, Array]
_Opened = Iterator[tuple[str | bytes | None, Arrays]]


@contextlib.contextmanager
def _npz(path: Path) -> _Opened:
    with npy.in_zip(path) as arrays, zipfile.ZipFile(path) as archive:
        yield (
            archive.comment,
            {name: Array((each.rows, *each.shape), each.dtype, each.take) for name, each in arrays.items()},
        )


@contextlib.contextmanager
def _d4rl(path: Path) -> _Opened:
    with hdf5.opened(path) as file:
        try:
            text = hdf5.member(file, f"metadata/{OWN}").attrs.get(OWN)
        except DatasetError:
            text = None
        found = trees.items(hdf5.arrays(file) if text else None)
        yield text, {trees.name(at): Array((a.rows, *a.shape), a.dtype, a.take) for at, a in found}


@contextlib.contextmanager
def _zarr(path: Path) -> _Opened:
    with diffusion_policy.opened(path) as group:
        text = group.attributes(OWN).get(OWN)
        found = [each for name in ("data", "meta", OWN) if text for each in group.arrays(name).values()]
        yield text, {a.name: Array((a.rows, *a.shape), a.dtype, a.take) for a in found}


@contextlib.contextmanager
def _parquet(path: Path) -> _Opened:
    with contextlib.ExitStack() as stack:
        text = None
        # The reader of logs takes folders, and names what is wrong with a damaged file.
        with contextlib.suppress(OSError, require("pyarrow", "arrow").ArrowException):
            file = stack.enter_context(parquet_file(path, 1 << 16))
            text = (file.schema_arrow.metadata or {}).get(OWN.encode())
        yield text, {field.name: _column(file, field) for field in file.schema_arrow} if text else {}


def _column(file: Any, field: Any) -> Array:
    arrow, kind, shape = require("pyarrow", "arrow"), field.type, list[int]()
    while arrow.types.is_fixed_size_list(kind):
        shape.append(kind.list_size)
        kind = kind.value_type

    def blocks() -> Iterator[np.ndarray]:
        rows = piece_rows(row_bytes(field.name, shape, np.int64))
        for batch in file.iter_batches(min(rows, 1 << 14), columns=[field.name], use_threads=False):
            values = batch[field.name]
            while not values.null_count and arrow.types.is_fixed_size_list(values.type):
                values = values.flatten()
            if values.null_count:
                raise DatasetError(f"the column {field.name} has missing values")
            yield values.to_numpy(zero_copy_only=False).reshape(-1, *shape)

    dtype = arrow.array([], kind).to_numpy(zero_copy_only=False).dtype
    column = streamed.Array(field.name, file.metadata.num_rows, tuple(shape), dtype, blocks())
    return Array((column.rows, *shape), dtype, column.take)


# By the names that `import_dataset` has for the formats.
OPENERS = {"npz": _npz, "d4rl": _d4rl, "diffusion-policy": _zarr, "parquet": _parquet}
