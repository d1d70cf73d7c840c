"""Items as bytes, with their exact types and without pickle.

An item is a JSON outline of its types and shapes, then its values. The items of one memory mostly share an
outline, so each is turned into a reader only once.
"""

import functools
import json
import math
import pickle
import struct
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr

from mmreplay.errors import SchemaError

_Outline = tuple[Any, ...]
_Reader = Callable[[bytearray], Any]

_LENGTH, _FLOAT, _COMPLEX = struct.Struct("<Q"), struct.Struct("<d"), struct.Struct("<dd")
_ALIGNMENT = 16  # of every value within an item, which is enough for every dtype
_CACHED_BYTES, _CACHED_VALUES = 2048, 64  # of an outline; longer ones are rare, and would fill the memory

# For each type: its name, and how a value becomes bytes and comes back.
_PLAIN: dict[type, tuple[str, Callable[[Any], bytes], Callable[[bytearray], Any]]] = {
    type(None): ("none", lambda _: b"", lambda _: None),
    bool: ("bool", lambda value: bytes([value]), lambda data: bool(data[0])),
    int: (
        "int",
        lambda value: value.to_bytes(value.bit_length() // 64 * 8 + 8, "little", signed=True),
        lambda data: int.from_bytes(data, "little", signed=True),
    ),
    float: ("float", _FLOAT.pack, lambda data: _FLOAT.unpack(data)[0]),
    complex: (
        "complex",
        lambda value: _COMPLEX.pack(value.real, value.imag),
        lambda data: complex(*_COMPLEX.unpack(data)),
    ),
    str: (
        "str",
        lambda value: value.encode("utf-8", "surrogatepass"),
        lambda data: data.decode("utf-8", "surrogatepass"),
    ),
    bytes: ("bytes", bytes, bytes),
}
_PLAIN[np.str_] = ("numpy str", _PLAIN[str][1], lambda data: np.str_(_PLAIN[str][2](data)))
_PLAIN[np.bytes_] = (
    "numpy bytes",
    lambda value: bytes(memoryview(value)),
    lambda data: np.bytes_(bytes(data)),
)
_LOADERS = {name: load for name, _, load in _PLAIN.values()}


class UnfitItem(SchemaError, TypeError):
    """The item needs pickle, which the caller has not allowed or which cannot take it."""


def encode(item: Any, allow_pickle: bool) -> bytes:
    pieces: list[bytes] = []
    try:
        outline = _outline(item, pieces)
        text = (_cached_text if len(pieces) <= _CACHED_VALUES else _text)(outline)
    except (UnfitItem, RecursionError) as error:
        cause = "an item that is nested without end" if isinstance(error, RecursionError) else error
        if not allow_pickle:
            raise UnfitItem(f"cannot store {cause} without allow_pickle=True") from None
        try:
            pieces = [pickle.dumps(item, pickle.HIGHEST_PROTOCOL)]
        except (pickle.PicklingError, AttributeError, TypeError, RecursionError) as refusal:
            raise UnfitItem(f"cannot store {cause}, even with pickle: {refusal}") from refusal
        text = b'["pickle",%d]' % len(pieces[0])
    padded = [_LENGTH.pack(len(text)), text, bytes(-(_LENGTH.size + len(text)) % _ALIGNMENT)]
    for piece in pieces:
        padded += piece, bytes(-len(piece) % _ALIGNMENT)
    return b"".join(padded)


def _text(outline: _Outline) -> bytes:
    return json.dumps(outline, separators=(",", ":")).encode()


_cached_text = functools.lru_cache(256)(_text)


def _outline(value: Any, pieces: list[bytes]) -> _Outline:
    """Appends the values to `pieces`. Subclasses are refused, since they would come back as their base."""
    kind = type(value)
    if kind is np.ndarray:
        dtype, axes = _describe(value.dtype), None
        if not value.flags.c_contiguous:  # the order in memory decides how sums and products round
            axes = tuple(sorted(range(value.ndim), key=lambda axis: -abs(value.strides[axis])))
            value = value.transpose(axes)
        pieces.append(value.tobytes())
        return "array", dtype, value.shape, axes
    if kind is tuple or kind is list:
        return kind.__name__, *[_outline(member, pieces) for member in value]
    if kind is dict:
        return "dict", *[_outline(part, pieces) for pair in value.items() for part in pair]
    if kind in _PLAIN:
        name, dump, _ = _PLAIN[kind]
        pieces.append(dump(value))
        return name, len(pieces[-1])
    if isinstance(value, np.generic) and kind is value.dtype.type:
        return "scalar", _outline(np.array(value), pieces)
    raise UnfitItem(f"an object of type {kind.__qualname__}")


def _describe(dtype: np.dtype) -> Any:
    if not dtype.hasobject and dtype.metadata is None:
        if dtype.names is not None:
            description: Any = (encode(dtype_to_descr(dtype), False).hex(),)
        else:  # the two 64-bit integers of C have one `str`
            description = dtype.char if dtype.char in "qQ" and dtype.isnative else dtype.str
        if dtype.char in "?bBhHiIlLqQefdFD" or (
            _dtype(description) == dtype and _dtype(description).type is dtype.type
        ):
            return description
    raise UnfitItem(f"an array of dtype {dtype}")


def _dtype(description: Any) -> np.dtype:
    if isinstance(description, str):
        dtype = np.dtype(description)
    else:
        dtype = descr_to_dtype(decode(bytearray.fromhex(description[0]), False))
    if dtype.hasobject:
        raise ValueError("an array holds addresses")
    return dtype


def decode(data: bytearray, allow_pickle: bool) -> Any:
    """The item's arrays take over `data`, which may go on past the item's end."""
    (length,) = _LENGTH.unpack_from(data)
    text = bytes(data[_LENGTH.size : _LENGTH.size + length])
    return (_cached_reader if length <= _CACHED_BYTES else _item_reader)(text, allow_pickle)(data)


def _item_reader(text: bytes, allow_pickle: bool) -> _Reader:
    position = _LENGTH.size + len(text)

    def take(size: int) -> int:
        nonlocal position
        start = position + -position % _ALIGNMENT
        position = start + size
        return start

    def reader(kind: str, *rest: Any) -> _Reader:
        if kind == "array":
            dtype, shape, axes = _dtype(rest[0]), tuple(rest[1]), rest[2]
            start, ndarray = take(math.prod(shape) * dtype.itemsize), np.ndarray
            if axes is None:
                return lambda data: ndarray(shape, dtype, data, start)
            back = np.argsort(axes).tolist()
            return lambda data: ndarray(shape, dtype, data, start).transpose(back)
        if kind in ("tuple", "list", "dict", "scalar"):
            return _joined(kind, [reader(*member) for member in rest])
        if kind == "pickle" and not allow_pickle:
            raise UnfitItem("the item was pickled; if you trust the files, pass allow_pickle=True to read it")
        load, start = pickle.loads if kind == "pickle" else _LOADERS[kind], take(rest[0])
        return lambda data: load(data[start : start + rest[0]])

    return reader(*json.loads(text))


_cached_reader = functools.lru_cache(256)(_item_reader)


def _joined(kind: str, readers: list[_Reader]) -> _Reader:
    if kind == "scalar":
        return lambda data: readers[0](data)[()]
    if kind == "list":
        return lambda data: [read(data) for read in readers]
    if kind == "dict":
        pairs = list(zip(readers[::2], readers[1::2], strict=True))
        return lambda data: {key(data): value(data) for key, value in pairs}
    if len(readers) == 2:  # a gradient and a Hessian, without the cost of a loop
        first, second = readers
        return lambda data: (first(data), second(data))
    return lambda data: tuple([read(data) for read in readers])


def is_alike(one: Any, other: Any) -> bool:
    """`==`, but true wherever a deque would have matched by identity: for equal arrays, and for NaN."""
    if isinstance(one, np.ndarray) or isinstance(other, np.ndarray):
        try:
            one, other = np.asarray(one), np.asarray(other)
            is_comparable = one.shape == other.shape or one.size == other.size == 1
            return bool(is_comparable and np.all((one == other) | ((one != one) & (other != other))))
        except (TypeError, ValueError):  # a ragged list, or dtypes that have nothing in common
            return False
    if type(one) is type(other) and type(one) in (tuple, list):
        return len(one) == len(other) and all(map(is_alike, one, other))
    if type(one) is type(other) is dict:
        return one.keys() == other.keys() and all(is_alike(one[key], other[key]) for key in one)
    if isinstance(one, np.generic) != isinstance(other, np.generic):
        if isinstance(one, tuple | list) or isinstance(other, tuple | list):  # numpy would broadcast
            return False
    return bool(one == other or (one != one and other != other))
