"""The features that TensorFlow Datasets declares in features.json, and their values in a record."""

import math
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from mmreplay.errors import DatasetError
from mmreplay.formats.containers import images
from mmreplay.formats.containers.arrays import Array
from mmreplay.formats.containers.documents import Document
from mmreplay.formats.containers.tfrecord import BYTES, FLOATS, INTEGERS, Example
from mmreplay.formats.reading import MOST_BYTES, blamed, check_size, row_bytes

Shape = tuple[int, ...]
_OLD_KINDS = {"Dataset": "sequence", "Scalar": "tensor", "FeaturesDict": "featuresDict"}
_ENCODINGS = ("none", "bytes", "zlib", "image", "text")


@dataclass(frozen=True)
class Feature:
    key: str
    encoding: str  # one of _ENCODINGS, or else the name of what cannot be read
    lengths: Shape  # of the sequences around it, outermost first; -1 is unknown, here and in `shape`
    shape: Shape = ()
    dtype: np.dtype = np.dtype(object)  # noqa: RUF009
    classes: int = 0  # of a class label

    @property
    def is_readable(self) -> bool:
        return self.encoding in _ENCODINGS

    @property
    def is_fixed(self) -> bool:
        """Whether a step's shape is known without looking at the records."""
        return len(self.lengths) < 2 and -1 not in self.shape

    def count(self, example: Example) -> int:
        """The length of the outermost sequence."""
        if len(self.lengths) > 1:
            return example.count(f"{self.key}/ragged_row_lengths_0", INTEGERS)
        if self.encoding != "text" and self._kind == BYTES:
            return example.count(self._values, BYTES)
        size = math.prod(length for length in self.shape if length != -1)
        rows, over = divmod(example.count(self._values, self._kind), size)
        if over:
            raise DatasetError(f"the values of {self.key} do not fill its shape {self.shape}")
        return rows

    def shapes(self, example: Example, rows: int) -> set[Shape | None]:
        """Those of its rows in this record. None stands for differing ones."""
        inner: list[int] = []
        for level in range(len(self.lengths) - 1):
            blocks = example.numbers(f"{self.key}/ragged_row_lengths_{level}", INTEGERS)
            lengths = {length for block in blocks for length in np.unique(block).tolist()}
            if len(lengths) != 1:
                return {None}
            inner += lengths
        if 0 in inner:
            return {None}
        with blamed(f"{self.key} in {example.name}"):
            return {(*inner, *shape) for shape in self._item_shapes(example, rows * math.prod(inner))}

    def reader(
        self, example: Example, rows: int, shape: Shape, keeps: bool = False
    ) -> Callable[[int], np.ndarray]:
        """A function that gives the next so many of the record's `rows` rows, each of `shape`.

        With `keeps`, it gives images as frames.
        """
        inner = max(0, len(self.lengths) - 1)
        is_whole = self._kind == BYTES and self.encoding != "text"  # one string for a whole tensor
        each = math.prod(shape[:inner] if is_whole else shape)
        if (found := example.count(self._values, self._kind)) != rows * each:
            raise DatasetError(
                f"{self.key} has {found:,} values in {example.name}, "
                f"but by features.json {rows:,} rows need {rows * each:,}"
            )
        keeps = keeps and self.encoding == "image" and self.dtype != np.float32 and not inner
        if keeps:
            blocks = (
                images.kept(bytes(item), shape, self.dtype) for item in example.items(self._values, BYTES)
            )
        elif self._kind == BYTES:
            blocks = (self._decode(item, shape[inner:])[None] for item in example.items(self._values, BYTES))
        else:
            blocks = (self._cast(block) for block in example.numbers(self._values, self._kind))
        take = Array(self.key, found, shape[inner:] if is_whole else (), self.dtype, blocks).take

        def rows_of(count: int) -> np.ndarray:
            with blamed(f"{self.key} in {example.name}"):
                return take(count) if keeps else take(count * each).reshape(count, *shape)

        return rows_of

    @property
    def _kind(self) -> int:
        return BYTES if self.encoding != "none" else FLOATS if self.dtype.kind == "f" else INTEGERS

    @property
    def _values(self) -> str:
        return self._key("value" if self._has_own_shapes else "")

    @property
    def _has_own_shapes(self) -> bool:
        return self.encoding in ("bytes", "zlib") and self.shape.count(-1) > 1

    def _key(self, part: str) -> str:
        return "/".join(filter(None, [self.key, part, "ragged_flat_values" * (len(self.lengths) > 1)]))

    def _item_shapes(self, example: Example, items: int) -> set[Shape]:
        if -1 not in self.shape:
            return {self.shape}
        if self._has_own_shapes:
            blocks = example.numbers(self._key("shape"), INTEGERS)
            take = Array(self.key, items * len(self.shape), (), np.int64, blocks).take
            return {tuple(take(len(self.shape)).tolist()) for _ in range(items)}
        strings = example.items(self._values, BYTES) if self._kind == BYTES else iter(())
        if self.encoding == "image":
            found = {images.describe(bytes(item))[0] for item in strings}
            return {
                tuple(b if a == -1 else a for a, b in zip(self.shape, one, strict=False)) for one in found
            }
        if self.encoding in ("bytes", "zlib"):
            sizes = {len(self._unpacked(item, MOST_BYTES)) // self.dtype.itemsize for item in strings}
        else:
            sizes = {example.count(self._values, self._kind) // items}
        known = -math.prod(self.shape)
        return {tuple(size // known if length == -1 else length for length in self.shape) for size in sizes}

    def _unpacked(self, item: memoryview, limit: int) -> Any:
        if self.encoding != "zlib":
            return item
        stream = zlib.decompressobj()
        data = stream.decompress(item, limit + 1)
        if not stream.eof:
            raise DatasetError(f"a value of {self.key} is cut short, or unpacks to over {limit:,} bytes")
        return data

    def _decode(self, item: memoryview, shape: Shape) -> np.ndarray:
        check_size(f"a value of {self.key}", len(item))
        if self.encoding == "text":  # TensorFlow's strings are any bytes; this keeps them all
            return np.array(str(item, "utf-8", "surrogateescape"), object)
        if self.encoding == "image" and self.dtype == np.float32:  # its four bytes pose as RGBA
            return images.decode(bytes(item), (*shape[:2], 4), np.uint8).view("<f4").reshape(shape)
        if self.encoding == "image":
            return images.decode(bytes(item), shape, self.dtype)
        size = row_bytes(self.key, shape, self.dtype)
        if len(data := self._unpacked(item, size)) != size:
            raise DatasetError(f"a value of {self.key} has {len(data):,} bytes, where {shape} needs {size:,}")
        return np.frombuffer(data, self.dtype).reshape(shape)

    def _cast(self, block: np.ndarray) -> np.ndarray:
        values = block.astype(self.dtype, copy=False)
        # uint64 travels as the int64 of the same bits.
        if self.dtype.kind != "f" and self.dtype != np.uint64 and (values != block).any():
            raise DatasetError(f"{self.key} has values that its {self.dtype} cannot hold")
        return values


def features(node: Document, key: str = "", lengths: Shape = ()) -> Iterator[Feature]:
    """The leaves of features.json."""
    node = Document(node.values, f"{key} in features.json" if key else "features.json")
    kind, content = _kind_and_content(node)
    if kind == "featuresDict":
        # The oldest schema has the members at once, and one of them may be named "features".
        is_wrapped = "features" in content.values and not isinstance(node.values.get("content"), dict)
        members = content.member("features") if is_wrapped else content
        for name in sorted(members.values):
            yield from features(members.member(name), f"{key}/{name}" if key else name, lengths)
    elif kind == "sequence":
        yield from features(
            content.member("feature"), key, (*lengths, max(-1, content.get("length", int, -1)))
        )
    elif kind == "text":
        yield Feature(key, "text", lengths)
    elif kind == "classLabel":
        classes = content.get("numClasses", int, content.get("num_classes", int, 0))
        yield Feature(key, "none", lengths, (), np.dtype(np.int64), max(0, classes))
    elif kind in ("tensor", "image"):
        yield _array(key, kind, content, lengths)
    else:
        yield Feature(key, kind, lengths)


def _kind_and_content(node: Document) -> tuple[str, Document]:
    """TFDS before 4.6 names a Python class, where later versions have a key for each kind."""
    if "content" in node.values:
        name, content = node.get("type", str), node.member("content")
    elif "jsonFeature" in node.values:
        name, content = node.get("pythonClassName", str), node.member("jsonFeature").member("json")
    else:
        kind = next((key for key, value in node.values.items() if isinstance(value, dict)), None)
        if kind is None:
            raise DatasetError(f"{node.name} does not say what kind of feature it is")
        return kind, node.member(kind)
    name = name.rpartition(".")[2]
    return _OLD_KINDS.get(name, name[:1].lower() + name[1:]), content


def _array(key: str, kind: str, content: Document, lengths: Shape) -> Feature:
    shape, dtype = _shape(content), content.get("dtype", str, "uint8" if kind == "image" else None)
    if dtype is None:
        raise DatasetError(f"{content.name} lacks dtype")
    encoding = content.get("encoding", str, "none").lower()
    if encoding not in ("none", "bytes", "zlib"):
        raise DatasetError(f"encoding in {content.name} must be none, bytes or zlib, not {encoding!r}")
    if 0 in shape:
        return Feature(key, "empty tensor", lengths)
    # A plain list of values cannot tell how they divide between two unknown lengths.
    is_vague = kind == "tensor" and encoding == "none" and shape.count(-1) + bool(lengths) > 1
    if is_vague or content.values.get("optional"):
        return Feature(key, "tensor without a fixed shape", lengths)
    if dtype in ("string", "str", "object"):
        return Feature(key, "text" if encoding == "none" else f"{encoding} text", lengths, shape)
    if dtype == "bfloat16" or content.get("dtype", np.dtype, np.dtype(np.uint8)).kind not in "biuf":
        return Feature(key, f"{dtype} tensor", lengths)
    row_bytes(content.name, [abs(length) for length in shape], dtype)
    return Feature(key, "image" if kind == "image" else encoding, lengths, shape, np.dtype(dtype))


def _shape(content: Document) -> Shape:
    if isinstance(content.values.get("shape"), dict):
        declared = content.member("shape").get("dimensions", list, [])
    else:
        declared = content.get("shape", list, [])
    return tuple(max(-1, Document({"shape": each}, content.name).get("shape", int, -1)) for each in declared)
