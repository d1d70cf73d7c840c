"""Streams the rows of .npy data, from zip members and gzip files. Nothing is unpickled."""

import contextlib
import io
import math
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np

from mmreplay.errors import DatasetError
from mmreplay.formats.containers import arrays
from mmreplay.formats.reading import check_size, row_bytes, slices

try:
    from isal import igzip as gzip  # twice as fast, where the extra `gzip` is installed
    from isal.isal_zlib import error as InflateError
except ImportError:
    import gzip  # type: ignore[no-redef]
    from zlib import error as InflateError  # type: ignore[assignment]

_MOST_HEADER_BYTES = 10_000  # numpy's own limit
_MOST_RATIO = 1_032  # of deflate


class Array(arrays.Array):
    """The array in an open file, which can hold at most `most_bytes`. Its last row tests the checksum."""

    def __init__(self, name: str, file: IO[bytes], most_bytes: int) -> None:
        self.name, self._file = name, file
        lead = self._bytes(8)
        if lead[:6] != b"\x93NUMPY" or lead[6] not in (1, 2, 3):
            raise DatasetError(f"{name} is not .npy data")
        size = int.from_bytes(self._bytes(2 if lead[6] == 1 else 4), "little")
        check_size(f"the header of {name}", size, _MOST_HEADER_BYTES)  # numpy would read it first
        header = io.BytesIO(size.to_bytes(4, "little") + self._bytes(size))
        try:
            shape, is_fortran, self._stored = np.lib.format.read_array_header_2_0(header)
        except Exception as error:  # numpy lets several of the parser's own errors through
            raise DatasetError(f"{name} has a damaged header: {error!s:.200}") from None
        super().__init__(name, shape[0] if shape else -1, shape[1:], self._stored.newbyteorder("="))
        self._left = shape[0] if shape else 1
        self._row_bytes = row_bytes(name, self.shape, self.dtype)
        if not self.dtype.hasobject:
            check_size(name, self._left * self._row_bytes, most_bytes)
        self._is_fortran = is_fortran and len(shape) > 1
        self._whole: np.ndarray | None = None

    def _some(self, most: int) -> np.ndarray:
        start = self.rows - self._left
        self._left -= most
        if not self._is_fortran:
            return self._values((most, *self.shape))
        if self._whole is None:  # each row is spread over all the data
            check_size(f"{self.name}, which is in Fortran order,", self.rows * self._row_bytes)
            self._whole = self._values((*self.shape[::-1], self.rows)).T
        return self._whole[start : start + most]

    def skip(self, count: int | None = None) -> None:
        """Passes over rows, by default over all that are left, to get to the checksum."""
        for rows in slices(self._left if count is None else count, self._row_bytes):
            self.take(rows.stop - rows.start)

    def _values(self, shape: tuple[int, ...]) -> np.ndarray:
        if self.dtype.hasobject:
            raise DatasetError(f"{self.name} holds pickled objects, which are never loaded")
        size = math.prod(shape) * self.dtype.itemsize
        check_size(self.name, size)
        values = np.frombuffer(self._bytes(size), self._stored).reshape(shape)
        with _naming(self.name):
            if not self._left and self._file.read(1):
                raise DatasetError(f"{self.name} holds more data than its header declares")
        return values.astype(self.dtype, copy=False)

    def _bytes(self, size: int) -> bytes:
        with _naming(self.name):
            if len(data := self._file.read(size)) < size:
                raise EOFError
        return data


@contextlib.contextmanager
def in_zip(path: Path) -> Iterator[dict[str, Array]]:
    """The arrays of an .npz file."""
    with contextlib.ExitStack() as stack:
        found = {}
        with _naming(path.name):
            archive = stack.enter_context(zipfile.ZipFile(path))
            for member in archive.infolist():
                if member.filename.endswith(".npy"):
                    key = member.filename.removesuffix(".npy")
                    name = f"{key} in {path.name}"
                    # zipfile unpacks the other methods without a bound.
                    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                        raise DatasetError(f"{name} has a compression that numpy does not write")
                    most_bytes = min(member.file_size, member.compress_size * _MOST_RATIO)
                    found[key] = Array(name, stack.enter_context(archive.open(member)), most_bytes)
        yield found


def zip_keys(path: Path) -> set[str]:
    """The arrays' names, or none if it is no .npz file."""
    try:
        with zipfile.ZipFile(path) as archive:
            return {name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")}
    except (zipfile.BadZipFile, IsADirectoryError, FileNotFoundError):
        return set()


@contextlib.contextmanager
def in_gzip(path: Path) -> Iterator[Array]:
    """The array in a gzipped .npy file."""
    with gzip.open(path) as file:
        yield Array(path.name, file, path.stat().st_size * _MOST_RATIO)


def gunzipped(path: Path, most_bytes: int) -> bytes:
    """The bytes of a small gzip file."""
    with _naming(path.name), gzip.open(path) as file:
        data = file.read(most_bytes + 1)
    check_size(path.name, len(data), most_bytes)
    return data


@contextlib.contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except EOFError:
        raise DatasetError(f"{name} is cut short") from None
    except (zipfile.BadZipFile, gzip.BadGzipFile, zlib.error, InflateError) as error:
        raise DatasetError(f"{name} is damaged: {error}") from None
