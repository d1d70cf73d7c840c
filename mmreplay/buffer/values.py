"""Checks a caller's values, and turns them into one array for each field, whose rows are C-ordered."""

import sys
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from mmreplay.errors import SchemaError
from mmreplay.kernels.adding import casts
from mmreplay.media.groups import holds_frames
from mmreplay.schema.arguments import as_array
from mmreplay.schema.fields import TEXT_FILL, Description, Field, FieldPath

_FLOAT32, _FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)

Leading = tuple[int, ...]  # the leading shape: () for one step, (n,) for several
Taker = Callable[[Any, Leading, list[np.ndarray]], None]  # appends a value's arrays to the list


def make_taker(
    space: Description | None,
    path: FieldPath,
    name: str,
    fields: dict[FieldPath, Field],
    encoded: Collection[FieldPath] = (),
    optional: tuple[str, ...] = (),
) -> Taker:
    """The function that checks a space's values. All choices are made here, once, to keep `add` fast.

    A Dict's `optional` members are zeros if they are left out. The `encoded` fields also take frames.
    """
    if space is None:
        return _nothing_taker(name)
    if "members" not in space:
        field = fields[path]
        if field.is_text:
            return lambda value, rows, arrays: arrays.append(encode_text(name, value, rows, field))
        return _array_taker(name, field, path in encoded) if field.shape else _scalar_taker(name, field)
    members = {
        key: make_taker(part, (*path, key), f"{name}/{key}", fields, encoded)
        for key, part in space["members"]
    }
    blanks = {
        key: [np.zeros(f.shape, f.dtype) for f in fields.values() if f.path[: len(path) + 1] == (*path, key)]
        for key in optional
    }
    return _dict_taker(name, members, blanks) if space["type"] == "Dict" else _tuple_taker(name, members)


def _nothing_taker(name: str) -> Taker:
    def take(value: Any, rows: Leading, arrays: list[np.ndarray]) -> None:
        if value is not None and not (isinstance(value, Mapping) and not value):
            raise SchemaError(f"{name} was given, but the store was created without it; pass None")

    return take


def _dict_taker(name: str, members: dict[Any, Taker], blanks: dict[str, list[np.ndarray]]) -> Taker:
    def take(value: Any, rows: Leading, arrays: list[np.ndarray]) -> None:
        if value is None and len(blanks) == len(members):
            value = {}
        if not isinstance(value, Mapping):
            raise SchemaError(
                f"{name} must be a dict with the keys {list(members)}, not {type(value).__name__}"
            )
        given = len(members)
        for key, member in members.items():
            if key in value:
                member(value[key], rows, arrays)
            elif key in blanks:
                arrays += [np.broadcast_to(zeros, rows + zeros.shape) for zeros in blanks[key]]
                given -= 1
            else:
                raise SchemaError(f"{name}/{key} is missing")
        if len(keys := value.keys()) != given:  # a TensorDict itself counts and yields its rows
            unknown = next(key for key in keys if key not in members)
            raise SchemaError(f"{name}/{unknown} is not a field of this store")

    return take


def _tuple_taker(name: str, members: dict[Any, Taker]) -> Taker:
    def take(value: Any, rows: Leading, arrays: list[np.ndarray]) -> None:
        # A batch given as a list would more likely hold rows than members.
        if not isinstance(value, tuple if rows else tuple | list) or len(value) != len(members):
            raise SchemaError(f"{name} must be a tuple of {len(members)} members")
        for position, member in members.items():
            member(value[position], rows, arrays)

    return take


def _array_taker(name: str, field: Field, is_encoded: bool) -> Taker:
    dtype, shape, ndarray = field.dtype, field.shape, np.ndarray

    def take(value: Any, rows: Leading, arrays: list[np.ndarray]) -> None:
        if type(value) is ndarray and value.dtype is dtype and value.shape == rows + shape:
            # Rows may lie apart or overlap, as in a sliding window over frames.
            is_usable = value.flags.c_contiguous or (rows and value[0].flags.c_contiguous)
            arrays.append(value if is_usable else value.copy())
        elif is_encoded and holds_frames(value) and value.shape == rows:
            arrays.append(value)
        else:
            arrays.append(convert(name, value, dtype, rows + shape))

    return take


def _scalar_taker(name: str, field: Field) -> Taker:
    dtype, cell = field.dtype, np.zeros(1, field.dtype)
    # For each common type of scalar, the range that surely survives the cast. `convert` judges the rest.
    safe: dict[type, tuple[float, float]] = {}
    if dtype.kind == "f":
        largest, exact = float(np.finfo(dtype).max), 2 ** (np.finfo(dtype).nmant + 1)
        safe = dict.fromkeys((float, np.float64), (-largest, largest))
        safe |= dict.fromkeys((int, np.int32, np.int64), (-exact, exact))
    elif dtype.kind != "b":
        safe = {int: (np.iinfo(dtype).min, np.iinfo(dtype).max)}
    own = bool if dtype.kind == "b" else dtype.type

    def take(value: Any, rows: Leading, arrays: list[np.ndarray]) -> None:
        kind = type(value)
        if not rows and (kind is own or (kind in safe and safe[kind][0] <= value <= safe[kind][1])):
            cell[0] = value
            arrays.append(cell)
        else:
            arrays.append(convert(name, value, dtype, rows))

    return take


def on_host(name: str, value: Any) -> np.ndarray:
    """`value` as an array. A PyTorch tensor may be on any device, and may have a gradient."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        is_exotic = value.is_floating_point() and value.element_size() < 4  # numpy lacks bfloat16
        value = (value.float() if is_exotic else value).detach().cpu()
    return as_array(name, value)


def convert(name: str, value: Any, dtype: np.dtype, shape: tuple[int, ...]) -> np.ndarray:
    """`value` as a C-ordered array of just that shape. Floats may be rounded; nothing else may change."""
    if value is None:
        raise SchemaError(f"{name} is missing")
    array = value if type(value) is np.ndarray else on_host(name, value)
    if array.shape != shape:
        raise SchemaError(f"{name} has shape {array.shape}, but must have shape {shape}")
    if array.dtype == dtype:
        return array if array.flags.c_contiguous else array.copy()
    if array.dtype.kind == dtype.kind and array.dtype.itemsize < dtype.itemsize:
        return array.astype(dtype, order="C")
    if array.dtype is _FLOAT64 and dtype is _FLOAT32 and array.flags.c_contiguous:
        if (narrow := casts.narrowed(array)) is not None:
            return narrow
    if array.dtype.kind == "f" and dtype.kind in "iu" and isinstance(value, list | tuple):
        array = np.array(value, object)  # numpy takes a list such as [1, 2**63 + 1] for floats
    if array.dtype.kind == "O":
        return _cast_objects(name, array, dtype)
    if not np.can_cast(array.dtype, np.longdouble):
        raise SchemaError(f"{name} has dtype {array.dtype}, which cannot be stored as {dtype}")
    with np.errstate(all="ignore"):
        cast = array.astype(dtype, order="C")
        if dtype.kind == "f" and array.dtype.kind not in "biu":
            changed = np.isinf(cast)
            if changed.any():
                changed &= np.isfinite(array)
        else:
            changed = (cast.astype(array.dtype) != array) | ((cast < 0) != (array < 0)) | np.isinf(cast)
    if changed.any():
        raise SchemaError(f"{name} holds {array[changed][0]}, which {dtype} cannot hold")
    return cast


def _cast_objects(name: str, array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    cast = np.empty(array.shape, dtype)
    for index, item in np.ndenumerate(array):
        number = as_array(name, item)
        if number.dtype.kind == "O":
            raise SchemaError(f"{name} holds {item!r:.80}, which {dtype} cannot hold")
        cast[index] = convert(name, number, dtype, ())
    return cast


def encode_text(name: str, value: Any, rows: Leading, field: Field) -> np.ndarray:
    texts = np.array(value, object)
    if texts.shape != rows:
        size = " by ".join(map(str, rows))
        raise SchemaError(
            f"{name} has shape {texts.shape}, but must be {f'{size} strings' if rows else 'a string'}"
        )
    encoded = bytearray()
    for text in texts.flat:
        if not isinstance(text, str):
            raise SchemaError(f"{name} must be a string, not {type(text).__name__}")
        if len(text) > field.max_length:
            raise SchemaError(f"{name} has {len(text)} characters; its space allows {field.max_length}")
        encoded += text.encode("utf-8", "surrogatepass").ljust(field.size, TEXT_FILL)
    return np.frombuffer(encoded, np.uint8).reshape(*rows, field.size)
