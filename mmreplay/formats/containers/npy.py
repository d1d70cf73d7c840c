"""Streams the rows of .npy data, from zip members and gzip files. Nothing is unpickled."""

import contextlib
import io
import math
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

from mmreplay.errors import DatasetError
from mmreplay.formats.reading import check_size, row_bytes

try:
    from isal import isal_zlib as inflater  # several times faster, where it is installed
except ImportError:
    inflater = zlib  # type: ignore[misc]

_MOST_HEADER_BYTES = 10_000  # numpy's own limit
_MOST_RATIO = 1_032  # of deflate
_BLOCK_BYTES = 1 << 18  # unpacked at a time, which stays in the processor's cache


class Array:
    """An array that is read once, in order. `take(n)` gives 1 to n bytes, or none at the end."""

    def __init__(self, name: str, take: Callable[[int], bytes], most_bytes: int) -> None:
        self.name, self._take = name, take
        lead = self._bytes(8).tobytes()
        if lead[:6] != b"\x93NUMPY" or lead[6] not in (1, 2, 3):
            raise DatasetError(f"{name} is not .npy data")
        size = int.from_bytes(self._bytes(2 if lead[6] == 1 else 4).tobytes(), "little")
        check_size(f"the header of {name}", size, _MOST_HEADER_BYTES)
        header = io.BytesIO(size.to_bytes(4, "little") + self._bytes(size).tobytes())
        try:
            self.shape, is_fortran, self.dtype = np.lib.format.read_array_header_2_0(header)
        except Exception as error:  # numpy lets several of the parser's own errors through
            raise DatasetError(f"{name} has a damaged header: {error!s:.200}") from None
        self._row_bytes = row_bytes(name, self.shape[1:], self.dtype)
        self._left = self.rows = self.shape[0] if self.shape else 1
        if not self.dtype.hasobject:
            check_size(name, self.rows * self._row_bytes, most_bytes)
        self._is_fortran = is_fortran and len(self.shape) > 1
        self._whole: np.ndarray | None = None

    def read(self, count: int) -> np.ndarray:
        """The next rows. Reading the last one tests the checksum."""
        start = self.rows - self._left
        self._left -= count
        if not self._is_fortran:
            return self._values((count, *self.shape[1:]))
        if self._whole is None:  # each row is spread over all the data
            check_size(f"{self.name}, which is in Fortran order,", self.rows * self._row_bytes)
            self._whole = self._values(self.shape[::-1]).T
        return self._whole[start : start + count]

    def skip(self, count: int | None = None) -> None:
        """Passes over rows, by default over all that are left, to get to the checksum."""
        count = self._left if count is None else count
        if self._is_fortran:
            self.read(count)
            return
        self._left -= count
        for _ in self._blocks(count * self._row_bytes):
            pass
        self._check_end()

    def _values(self, shape: tuple[int, ...]) -> np.ndarray:
        if self.dtype.hasobject:
            raise DatasetError(f"{self.name} holds pickled objects, which are never loaded")
        size = math.prod(shape) * self.dtype.itemsize
        check_size(self.name, size)
        values = self._bytes(size).view(self.dtype).reshape(shape)
        self._check_end()
        return values.astype(self.dtype.newbyteorder("="), copy=False)

    def _bytes(self, size: int) -> np.ndarray:
        data, done = np.empty(size, np.uint8), 0
        for block in self._blocks(size):
            data.data[done : done + len(block)] = block
            done += len(block)
        return data

    def _blocks(self, size: int) -> Iterator[bytes]:
        while size:
            if not (block := self._block(min(size, _BLOCK_BYTES))):
                raise DatasetError(f"{self.name} is cut short")
            size -= len(block)
            yield block

    def _block(self, size: int) -> bytes:
        with _naming(self.name):
            return self._take(size)

    def _check_end(self) -> None:
        if not self._left and self._block(1):
            raise DatasetError(f"{self.name} holds more data than its header declares")


@contextlib.contextmanager
def in_zip(path: Path) -> Iterator[dict[str, Array]]:
    """The arrays of an .npz file."""
    with contextlib.ExitStack() as stack:
        arrays = {}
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
                    arrays[key] = Array(name, stack.enter_context(archive.open(member)).read, most_bytes)
        yield arrays


def zip_keys(path: Path) -> set[str]:
    """The arrays' names, or none if it is no .npz file."""
    try:
        with zipfile.ZipFile(path) as archive:
            return {name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")}
    except (zipfile.BadZipFile, IsADirectoryError, FileNotFoundError):
        return set()


@contextlib.contextmanager
def in_gzip(path: Path) -> Iterator[Array]:
    with path.open("rb") as file:
        yield Array(path.name, _Gunzip(file).take, path.stat().st_size * _MOST_RATIO)


def gunzipped(path: Path, most_bytes: int) -> bytes:
    """All of a small gzip file."""
    data = bytearray()
    with path.open("rb") as file, _naming(path.name):
        gunzip = _Gunzip(file)
        while block := gunzip.take(_BLOCK_BYTES):
            data += block
            check_size(path.name, len(data), most_bytes)
    return bytes(data)


class _Gunzip:
    """Faster than the gzip module, which copies more and takes the interpreter's lock far more often."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._member = inflater.decompressobj(31)

    def take(self, size: int) -> bytes:
        while True:
            if self._member.eof:
                if not (packed := self._member.unused_data or self._file.read(1)):
                    return b""
                self._member = inflater.decompressobj(31)
            else:
                packed = self._member.unconsumed_tail or self._file.read(1 << 16)
            if block := self._member.decompress(packed, size):
                return block
            if not packed and not self._member.eof:
                raise EOFError


@contextlib.contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except EOFError:
        raise DatasetError(f"{name} is cut short") from None
    except (zipfile.BadZipFile, zlib.error, inflater.error) as error:
        raise DatasetError(f"{name} is damaged: {error}") from None
