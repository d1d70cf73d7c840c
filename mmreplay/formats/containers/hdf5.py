"""Reads HDF5 files in bounded memory, decoding each chunk once and never leaving the file."""

import contextlib
import itertools
import math
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from mmreplay.errors import DatasetError
from mmreplay.formats.containers import hdf5_chunks
from mmreplay.formats.containers.arrays import Array as AnyArray
from mmreplay.formats.containers.arrays import OddValues
from mmreplay.formats.reading import as_json, check_size, row_bytes
from mmreplay.schema.fields import MAX_DEPTH, MAX_FIELDS
from mmreplay.system.optional import require

_MAGIC = b"\x89HDF\r\n\x1a\n"
_BAND_BYTES = 48 << 20  # rows that share chunks wait in memory up to this size, and on disk beyond it


def _h5py() -> Any:
    return require("h5py", "hdf5")


def _is_hdf5(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        # A block of the user's own may come first.
        for offset in (0, *(512 << power for power in range(12))):
            file.seek(offset)
            if file.read(len(_MAGIC)) == _MAGIC:
                return True
    return False


def single_file(path: Path) -> Path | None:
    """The HDF5 file that is meant: the path itself, or the only one in a folder."""
    files = [path]
    if path.is_dir():
        files = list(itertools.islice(itertools.chain(path.glob("*.hdf5"), path.glob("*.h5")), 2))
    return files[0] if len(files) == 1 and _is_hdf5(files[0]) else None


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Any]:
    if (found := single_file(path)) is None:
        raise DatasetError("give one HDF5 file" if path.is_dir() else f"{path.name} is not an HDF5 file")
    # Whole chunks are read, so a cache would only copy them.
    with _h5py().File(found, "r", rdcc_nbytes=0) as file:
        yield file


def has(group: Any, name: str) -> bool:
    """Unlike `in`, this follows no link."""
    return group.id.links.exists(name.encode())


def is_group(node: Any) -> bool:
    return isinstance(node, _h5py().Group)


def member(group: Any, name: str, depth: int = 0) -> Any:
    """Links are followed one at a time, since HDF5 would follow them into other files."""
    links = _h5py().h5l
    node = group.file if name.startswith("/") else group
    for key in (key for key in name.split("/") if key not in ("", ".")):
        if not is_group(node) or not has(node, key):
            raise DatasetError(f"it lacks {_joined(node, key)}")
        kind = node.id.links.get_info(key.encode()).type
        if kind == links.TYPE_HARD:
            node = node[key]
        elif kind != links.TYPE_SOFT:
            raise DatasetError(f"{_joined(node, key)} is an external link; other files are not read")
        elif depth > 8:
            raise DatasetError(f"{_joined(node, key)} is a link that leads in a circle")
        else:
            node = member(node, node.get(key, getlink=True).path, depth + 1)
    return node


def _joined(group: Any, key: str) -> str:
    return f"{group.name}/{key}".lstrip("/")


def arrays(node: Any) -> Any:
    """A dataset as an array, or a group as nested dicts of them."""
    visited = itertools.count()

    def walk(inner: Any, depth: int) -> Any:
        # Hard links can form circles, or unfold into billions.
        if depth > MAX_DEPTH or next(visited) > 4 * MAX_FIELDS:
            raise DatasetError(f"{node.name} has too many members, or is nested too deeply")
        if is_group(inner):
            return {key: walk(member(inner, key), depth + 1) for key in inner}
        return Array(inner) if isinstance(inner, _h5py().Dataset) else {}

    return walk(node, 0)


def attributes(node: Any) -> dict[str, Any]:
    empty = _h5py().Empty
    return {key: None if isinstance(value, empty) else as_json(value) for key, value in node.attrs.items()}


def numbered(names: Iterable[str], prefix: str) -> list[str]:
    """The names that are the prefix and a number, in order of that number."""
    found = (name for name in names if re.fullmatch(f"{prefix}[0-9]+", name))
    return sorted(found, key=lambda name: int(name[len(prefix) :]))


class Array(AnyArray):
    """A *band* is the rows that share their chunks. With h5py's automatic chunks it can be very long."""

    def __init__(self, dataset: Any) -> None:
        self.name, self._dataset = dataset.name.lstrip("/"), dataset
        # This comes first, since even the shape of a virtual dataset can come from other files.
        if dataset.is_virtual or dataset.external:
            raise DatasetError(f"{self.name} has external storage; other files are not read")
        lengths = dataset.shape or (-1,)
        super().__init__(self.name, lengths[0], lengths[1:], dataset.dtype, kind=_kind(dataset.dtype))
        self._position = self._band_start = self._band_end = 0
        self._band: Any = None
        self._values: Any = None

    def whole(self, limit: int) -> Any:
        """The value as JSON, or None if it is larger than the limit."""
        if self._dataset.shape is None or self._dataset.size * self.dtype.itemsize > limit:
            return None
        self._check()
        return as_json(self._dataset[()])

    def row(self, index: int) -> Any:
        self._check()
        return self._dataset[index]

    def _some(self, most: int) -> np.ndarray:
        if not self._position:
            self._check()
            self._values = hdf5_chunks.readable(self._dataset, self.name)
        try:
            values = self._next_rows(self._position + most)
            self._position += len(values)
            if self.kind != "text":
                return values
            return np.array([text.decode() for text in values.ravel().tolist()], object).reshape(values.shape)
        except UnicodeDecodeError:
            raise OddValues(f"the text of {self.name} is not UTF-8") from None
        except OSError as error:
            if error.errno:  # the system's, such as a full disk
                raise
            raise DatasetError(f"{self.name} is damaged, or needs a missing filter: {error}") from None

    def _check(self) -> None:
        dataset = self._dataset
        row_bytes(self.name, self.shape, self.dtype)
        if chunks := dataset.chunks:
            check_size(f"a chunk of {self.name}", math.prod(chunks) * self.dtype.itemsize)
            needed = math.prod(
                -(-length // chunk) for length, chunk in zip(dataset.shape, chunks, strict=True)
            )
            is_whole = dataset.id.get_num_chunks() >= needed
        else:
            is_whole = not dataset.size or dataset.id.get_storage_size() > 0
        if not is_whole:
            raise DatasetError(f"{self.name} declares the shape {dataset.shape}, but some was never written")

    def _next_rows(self, end: int) -> np.ndarray:
        """At least one row, and none from `end` on."""
        start = self._position
        if start >= self._band_end:
            height = (self._dataset.chunks or (1,))[0]
            aligned = end if end == self.rows else end - end % height
            if aligned > start:
                return self._values[start:aligned]
            self._band_start, self._band_end = start, min(start + height, self.rows)
            rows = slice(start, self._band_end)
            size = (self._band_end - start) * math.prod(self.shape) * self.dtype.itemsize
            is_small = size <= _BAND_BYTES or self.dtype.hasobject
            self._band = self._values[rows] if is_small else hdf5_chunks.Spilled(self._values, rows)
        end = min(end, self._band_end)
        # A copy lets the band go while the pieces made of it still wait to be stored.
        values = np.array(self._band[start - self._band_start : end - self._band_start])
        if end == self._band_end:
            self._band = None
        return values


def _kind(dtype: np.dtype) -> str | None:
    if _h5py().check_string_dtype(dtype):
        return "text"
    return "bytes" if _h5py().check_vlen_dtype(dtype) == np.uint8 else None
