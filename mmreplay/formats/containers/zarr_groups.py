"""Other people's Zarr groups, of version 2 or 3, in a folder or a zip file.

zarr decodes the chunks. Left alone, it would also run any codec that is named, pickle included, and read a
missing chunk as zeros, so each array's metadata and chunks are looked at first.
"""

import contextlib
import itertools
import json
import math
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numcodecs.abc
import numpy as np

from mmreplay.errors import DatasetError
from mmreplay.formats.containers import documents, folders, images
from mmreplay.formats.containers.arrays import Array
from mmreplay.formats.containers.documents import Document
from mmreplay.formats.reading import blamed, check_size, option, row_bytes
from mmreplay.media import groups
from mmreplay.system.optional import require

_CODECS = (
    *("blosc", "zstd", "lz4", "zlib", "gzip", "bz2", "lzma"),
    *("delta", "shuffle", "quantize", "bitround", "fixedscaleoffset"),
    *("bytes", "transpose", "crc32c", "sharding_indexed", "vlen-utf8"),
)
_PICTURES = [f"imagecodecs_{name}" for name in ("jpeg", "jpeg2k", "jpegxl", "png", "webp", "avif")]


@contextlib.contextmanager
def in_folder(root: Path, fills: bool) -> Iterator["Group"]:
    """With `fills`, a missing chunk holds its array's fill value."""
    from zarr.storage import LocalStore, StorePath  # slow to import, and detection needs none of it

    with LocalStore(root, read_only=True) as store:
        yield Group(root, StorePath(store), fills)


@contextlib.contextmanager
def in_zip(path: Path, folder: Path, fills: bool) -> Iterator["Group"]:
    """Likewise, for a folder within a zip file."""
    import zarr

    prefix = "".join(f"{part}/" for part in folder.parts)
    with zipfile.ZipFile(path) as archive, zarr.storage.ZipStore(path, mode="r") as store:
        with blamed("its .zgroup, .zattrs or zarr.json cannot be read"):
            group = zarr.open_group(store, path=prefix, mode="r", use_consolidated=False)
        yield Group(zipfile.Path(archive, prefix), group.store_path, fills)


class Group:
    """`root` is for looking at the files, and `store` is the same place for zarr."""

    def __init__(self, root: Path | zipfile.Path, store: Any, fills: bool) -> None:
        self._root, self._store, self._fills = root, store, fills

    def attributes(self, name: str = ".") -> dict[str, Any]:
        """Those of this group, or of one below it."""
        if about := self._document(Path(name, "zarr.json").as_posix()):
            return dict(about.get("attributes", dict, {}))
        return about.values if (about := self._document(Path(name, ".zattrs").as_posix())) else {}

    def arrays(self, name: str, keeps: bool = False) -> dict[str, Array]:
        """All arrays below a group, by their paths from there. With `keeps`, pictures come as frames."""
        return {each.name.removeprefix(f"{name}/"): each for each in self._walk(name, keeps)}

    def _walk(self, name: str, keeps: bool) -> Iterator[Array]:
        about = self._document(f"{name}/.zarray") or self._document(f"{name}/zarr.json")
        if about and about.values.get("node_type") != "group":
            yield self._array(name, about, keeps)
        elif (folder := self._root / name).is_dir():
            for member in sorted(entry.name for entry in folder.iterdir()):
                if (folder / member).is_dir():
                    yield from self._walk(f"{name}/{member}", keeps)
                elif re.fullmatch(r"[0-9]+(\.[0-9]+)*", member):  # copying by `*` leaves hidden files behind
                    owner = re.sub(r"(/c)?(/[0-9]+)*$", "", name)
                    raise DatasetError(f"{owner} has chunks, but its .zarray is missing, or its zarr.json")

    def _array(self, name: str, about: Document, keeps: bool) -> Array:
        import zarr

        shape = about.each("shape", int)
        rows, row = (shape or [-1])[0], tuple(shape[1:])
        if about.name.endswith("zarr.json"):
            metadata, codec = _version_3(about), _checked_codecs(about)
        elif isinstance(about.values.get("dtype"), list) or about.get("dtype", np.dtype).hasobject:
            return Array(name, rows, row, object)  # records, or Python objects, which are never decoded
        else:
            metadata, codec = _version_2(about)
        with blamed(f"{about.name} is malformed"):
            array = zarr.Array.from_dict(self._store / name, metadata)
        dtype = np.dtype(object) if array.dtype.kind == "T" else array.dtype.newbyteorder("=")
        is_plain = about.values.get("order", "C") == "C" and not about.values.get("filters")
        if keeps and codec in _PICTURES and is_plain and array.chunks == (1, *row) and len(row) in (2, 3):
            return Array(name, rows, row, dtype, self._frames(name, array, dtype))
        blocks = (block.astype(dtype, copy=False) for block in self._blocks(name, array, codec))
        return Array(name, rows, row, dtype, blocks, "text" if array.dtype.kind == "T" else None)

    def _blocks(self, name: str, array: Any, codec: str | None) -> Iterator[np.ndarray]:
        """The rows, a chunk's worth at a time."""
        rows, height, per_file = array.shape[0], array.chunks[0], array.shards or array.chunks
        row = row_bytes(name, array.shape[1:], array.dtype)
        check_size(f"a chunk of {name}", math.prod(array.chunks) * array.dtype.itemsize)
        check_size(f"a row of chunks of {name}", min(rows, height) * row)
        across = [range(-(-length // step)) for length, step in zip(array.shape, per_file, strict=True)][1:]
        for first in range(0, rows, height):
            places = itertools.product([first // per_file[0]], *across)
            files = [f"{name}/{array.metadata.encode_chunk_key(place)}" for place in places]
            for file in files:
                self._check_chunk(file, codec)
            with blamed(f"the chunk {files[0]}{', or one beside it,' * (len(files) > 1)} cannot be decoded"):
                block = array[first : first + height]
            yield block

    def _frames(self, name: str, array: Any, dtype: np.dtype) -> Iterator[np.ndarray]:
        for row in range(array.shape[0]):
            file = f"{name}/{array.metadata.encode_chunk_key((row, *[0] * (array.ndim - 1)))}"
            self._check_chunk(file, None)
            with blamed(f"the chunk {file} cannot be decoded"):
                if self._size(file) is None:
                    frame = groups.as_array([groups.of_pixels(array[row].astype(dtype))])
                else:
                    frame = images.kept((self._root / file).read_bytes(), array.shape[1:], dtype)
            yield frame

    def _check_chunk(self, name: str, codec: str | None) -> None:
        if (size := self._size(name)) is None:
            if not self._fills:
                hint = f"if it held only the fill value, give {option('missing_chunks', 'fill')}"
                raise DatasetError(f"the chunk {name} is missing; {hint}")
            return
        if codec != "sharding_indexed":  # a shard is read in parts
            check_size(name, size)
        if codec == "blosc":  # it trusts its header, and would read past the end of a short file
            with (self._root / name).open("rb") as file:
                if size < 16 or int.from_bytes(file.read(16)[12:], "little") != size:
                    raise DatasetError(f"the chunk {name} is not as long as its header says")

    def _size(self, name: str) -> int | None:
        if isinstance(self._root, Path):
            return path.stat().st_size if (path := folders.inside(self._root, name)).exists() else None
        try:
            return self._root.root.getinfo(self._root.at + name).file_size
        except KeyError:
            return None

    def _document(self, name: str) -> Document | None:
        if (size := self._size(name)) is None:
            return None
        check_size(name, size)
        return documents.parse((self._root / name).read_bytes(), name)


def _checked_codec(config: Document, key: str) -> str:
    name = str(config.get(key, str)).removeprefix("numcodecs.")
    settings = config.member("configuration") if config.values.get("configuration") else config
    dtypes = [settings.get(each, np.dtype) for each in ("dtype", "astype") if each in settings.values]
    if name not in _CODECS or any(dtype.kind not in "biuf" for dtype in dtypes):
        raise DatasetError(f"the codec {name} is not supported; {config.name} names it")
    if name == "sharding_indexed":
        _checked_codecs(settings)
        _checked_codecs(settings, "index_codecs")
    return name


def _checked_codecs(about: Document, key: str = "codecs") -> str | None:
    """Checks a list of version 3, and gives the last codec's name."""
    return [None, *(_checked_codec(config, "name") for config in about.members(key))][-1]


def _version_3(about: Document) -> dict[str, Any]:
    """The metadata for zarr, which takes no 12.0 for 12."""

    def number(text: str) -> float:
        return int(float(text)) if float(text).is_integer() else float(text)

    codecs = json.loads(json.dumps(about.get("codecs", list)), parse_float=number)
    grid = about.member("chunk_grid")
    chunks = {"chunk_shape": grid.member("configuration").each("chunk_shape", int)}
    metadata = {"zarr_format": 3, "shape": about.each("shape", int), "codecs": codecs}
    return about.values | metadata | {"chunk_grid": {"name": grid.get("name", str), "configuration": chunks}}


def _version_2(about: Document) -> tuple[dict[str, Any], str | None]:
    """The metadata for zarr, and the compressor's name."""
    shape, chunks = about.each("shape", int), about.each("chunks", int)
    if len(shape) != len(chunks) or min(shape, default=0) < 0 or min(chunks, default=1) < 1:
        raise DatasetError(f"{about.name} declares the shape {shape} in chunks of {chunks}")
    metadata = {"order": "C", "fill_value": None, **about.values}
    metadata |= {"zarr_format": 2, "shape": shape, "chunks": chunks}
    for config in about.members("filters", []):
        _checked_codec(config, "id")
    if not about.get("compressor", dict, None):
        return metadata, None
    if (name := about.member("compressor").get("id", str)) in _PICTURES:
        return metadata | {"compressor": _Picture(name, chunks, about.get("dtype", np.dtype))}, name
    return metadata, _checked_codec(about.member("compressor"), "id")


class _Picture(numcodecs.abc.Codec):  # type: ignore[misc]
    """A chunk is an ordinary image file. The stored options are the encoder's, so they do not matter."""

    codec_id = "picture"

    def __init__(self, name: str, chunks: list[int], dtype: np.dtype) -> None:
        self._name, self._dtype = name, dtype
        self._shape = tuple(chunks[1:] if chunks[0] == 1 and len(chunks) > 2 else chunks)

    def encode(self, buf: Any) -> Any:
        raise NotImplementedError("sources are only read")

    def decode(self, buf: Any, out: Any = None) -> Any:
        if self._name != "imagecodecs_jpegxl":
            return images.decode(bytes(buf), self._shape, self._dtype)
        frame = np.empty([n for n in self._shape if n != 1], self._dtype)  # any other size is refused
        return require("imagecodecs", "jpegxl").jpegxl_decode(bytes(buf), out=frame)
