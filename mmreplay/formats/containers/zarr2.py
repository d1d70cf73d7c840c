"""Other people's Zarr v2 arrays, in a folder or a zip file.

zarr-python would read a missing chunk as zeros, unpack a chunk to any size, and run any codec that is named,
pickle included.
"""

import bz2
import contextlib
import itertools
import lzma
import math
import os
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numcodecs
import numpy as np

from mmreplay.errors import DatasetError, Error
from mmreplay.formats.containers import documents, folders, images
from mmreplay.formats.containers.documents import Document
from mmreplay.formats.reading import MOST_BYTES, check_size, option, row_bytes
from mmreplay.system.optional import require

_STREAMS: dict[str, Callable[[], Any]] = {
    "zlib": zlib.decompressobj,
    "gzip": lambda: zlib.decompressobj(wbits=31),
    "bz2": bz2.BZ2Decompressor,
    "lzma": lambda: lzma.LZMADecompressor(memlimit=MOST_BYTES),
}
_PICTURES = tuple(f"imagecodecs_{name}" for name in ("jpeg", "jpeg2k", "png", "webp", "avif"))
_FILTERS = ("delta", "shuffle", "quantize", "bitround", "fixedscaleoffset")


class Files:
    """The files of a group, by their names within it."""

    def __init__(self, root: Path, archive: zipfile.ZipFile | None = None, prefix: str = "") -> None:
        self._root, self._archive, self._prefix = root, archive, prefix

    def arrays(self, group: str) -> list[str]:
        """The names of all arrays below a group."""
        if self._archive is not None:
            start, end = f"{self._prefix}{group}/", "/.zarray"
            names = [name[len(start) :] for name in self._archive.namelist() if name.startswith(start)]
            arrays = {name.removesuffix(end) for name in names if name.endswith(end)}
            for name in names:
                if arrays.isdisjoint(itertools.accumulate(name.split("/"), "{}/{}".format)):
                    _check_is_no_chunk(f"{group}/{name}")
            return sorted(arrays)
        found = []
        for folder, members, strays in os.walk(self._root / group):
            for stray in strays:
                _check_is_no_chunk(Path(folder, stray).relative_to(self._root).as_posix())
            for member in list(members):
                if (path := Path(folder, member)).joinpath(".zarray").exists():
                    found.append(path.relative_to(self._root / group).as_posix())
                    members.remove(member)
        return sorted(found)

    def read(self, name: str, limit: int = MOST_BYTES) -> bytes | None:
        if self._archive is None:
            if not (path := folders.inside(self._root, name)).exists():
                return None
            check_size(name, path.stat().st_size, limit)
            return path.read_bytes()
        try:
            member = self._archive.getinfo(self._prefix + name)
        except KeyError:
            return None
        check_size(name, member.file_size, limit)
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # others have no bound
            raise DatasetError(f"{name} is neither stored nor deflated; unzip the dataset first")
        with self._archive.open(member) as file:
            return file.read(member.file_size + 1)  # without a size, it first unpacks all that there is

    def document(self, name: str) -> Document:
        data = self.read(name)
        return Document({}, name) if data is None else documents.parse(data, name)


def _check_is_no_chunk(name: str) -> None:
    """For a file outside all arrays. Copying by `*` leaves hidden files behind, and so whole arrays."""
    if chunk := re.fullmatch(r"(.+?)(/[0-9]+(\.[0-9]+)*)+", name):
        raise DatasetError(f"{chunk[1]} has chunks, but its .zarray is missing")


class Array:
    def __init__(self, files: Files, name: str, fills: bool) -> None:
        self._files, self.name, self._fills = files, name, fills
        about = files.document(f"{name}/.zarray")
        self.shape, self._chunks = tuple(about.each("shape", int)), tuple(about.each("chunks", int))
        is_negative = min(self.shape, default=0) < 0 or min(self._chunks, default=1) < 1
        if len(self.shape) != len(self._chunks) or is_negative:
            raise DatasetError(f"{about.name} declares the shape {self.shape} in chunks of {self._chunks}")
        is_record = isinstance(about.values.get("dtype"), list)
        self.dtype = np.dtype(object) if is_record else about.get("dtype", np.dtype)
        self._codec = about.get("compressor", dict, None) and about.member("compressor").get("id", str)
        self._filters = about.members("filters", [])
        self._order = about.get("order", str, "C")
        if self._order not in ("C", "F"):
            raise DatasetError(f"order in {about.name} must be C or F, not {self._order!r}")
        self._separator = "/" if about.get("dimension_separator", str, ".") == "/" else "."
        self._fill = about.values.get("fill_value")

    def blocks(self) -> Iterator[np.ndarray]:
        """The rows, a chunk's worth at a time."""
        row = row_bytes(self.name, self.shape[1:], self.dtype)
        check_size(f"a chunk of {self.name}", math.prod(self._chunks) * self.dtype.itemsize)
        check_size(f"a row of chunks of {self.name}", min(self.shape[0], self._chunks[0]) * row)
        starts = [range(0, length, step) for length, step in zip(self.shape, self._chunks, strict=True)]
        for first in starts[0]:
            rows = min(self._chunks[0], self.shape[0] - first)
            block = np.empty((rows, *self.shape[1:]), self.dtype.newbyteorder("="))
            for corner in itertools.product([0], *starts[1:]):
                part = block[tuple(slice(at, at + n) for at, n in zip(corner, self._chunks, strict=True))]
                index = [at // n for at, n in zip((first, *corner[1:]), self._chunks, strict=True)]
                part[...] = self._chunk(index)[tuple(map(slice, part.shape))]
            yield block

    def _chunk(self, index: list[int]) -> np.ndarray:
        name = f"{self.name}/{self._separator.join(map(str, index))}"
        size = math.prod(self._chunks) * self.dtype.itemsize
        if (data := self._files.read(name, 2 * size + (1 << 20))) is None:
            if not self._fills or self._fill is None:
                hint = option("missing_chunks", "fill")
                raise DatasetError(
                    f"the chunk {name} is missing; if it held only the fill value, give {hint}"
                )
            return np.broadcast_to(np.array(self._fill, self.dtype), self._chunks)
        with _blamed_on(name):
            return self._decode(data, size)

    def _decode(self, data: Any, size: int) -> np.ndarray:
        codec, filters = self._codec, self._filters
        if codec and codec.startswith("imagecodecs_") and not filters:
            return _picture(codec, data, self._chunks, self.dtype)
        if filters:
            size = math.prod(self._chunks) * filters[-1].get("astype", np.dtype, self.dtype).itemsize
            check_size("it", size)
        if codec:
            data = _unpack(codec, data, size)
        if len(data) != size:
            raise DatasetError(f"it holds {len(data):,} bytes, where its shape needs {size:,}")
        for config in reversed(filters):
            kinds = {config.get(key, np.dtype).kind for key in ("dtype", "astype") if key in config.values}
            if config.get("id", str) not in _FILTERS or kinds - set("biuf"):
                raise DatasetError(f"the filter {config.get('id', str)} is not supported")
            data = numcodecs.get_codec(config.values).decode(data)
        return np.frombuffer(data, self.dtype).reshape(self._chunks, order=self._order)


@contextlib.contextmanager
def _blamed_on(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each codec has its own
        if isinstance(error, Error) and not isinstance(error, DatasetError):
            raise
        raise DatasetError(f"the chunk {name} cannot be decoded: {error}") from error


def _unpack(codec: str, data: bytes, size: int) -> Any:
    if codec in _STREAMS:
        stream = _STREAMS[codec]()
        unpacked = stream.decompress(data, size + 1)
        if not stream.eof:
            raise DatasetError(f"it is cut short, or unpacks to more than {size:,} bytes")
        return unpacked
    if codec not in ("blosc", "lz4", "zstd"):
        raise DatasetError(f"the codec {codec} is not supported; compressor in its .zarray names it")
    # These fill a buffer without saying how much of it, and Blosc trusts its header about the input's end.
    if codec == "blosc" and (len(data) < 16 or int.from_bytes(data[12:16], "little") != len(data)):
        raise DatasetError("it is not as long as its header says")
    declared = _declared_size(codec, data)
    if declared not in (None, size):
        raise DatasetError(f"it declares {declared:,} bytes, where its shape needs {size:,}")
    unpacked = np.empty(size, np.uint8)
    numcodecs.get_codec({"id": codec}).decode(data, unpacked)
    return unpacked


def _declared_size(codec: str, data: bytes) -> int | None:
    if codec != "zstd":
        return int.from_bytes(data[4:8] if codec == "blosc" else data[:4], "little")
    is_single = data[4] >> 5 & 1
    width, at = (is_single, 2, 4, 8)[data[4] >> 6], 6 - is_single + (0, 1, 2, 4)[data[4] & 3]
    return int.from_bytes(data[at : at + width], "little") + 256 * (width == 2) if width else None


def _picture(codec: str, data: bytes, chunks: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """A chunk is an ordinary image file. The stored options are the encoder's, so they do not matter."""
    shape = chunks[1:] if chunks[0] == 1 and len(chunks) > 2 else chunks
    if codec in _PICTURES:
        return images.decode(data, shape, dtype).reshape(chunks)
    if codec != "imagecodecs_jpegxl":
        raise DatasetError(f"the codec {codec} is not supported; compressor in its .zarray names it")
    frame = np.empty([length for length in shape if length != 1], dtype)  # any other size is refused
    return require("imagecodecs", "jpegxl").jpegxl_decode(data, out=frame).reshape(chunks)
