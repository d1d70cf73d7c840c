"""Adds a step straight from the caller's objects, if they need no more than a look.

Checking them in Python takes longer than all the rest of `add`. Whatever this does not take goes that way.
"""

import ctypes
from collections.abc import Callable
from typing import Any, cast

import numpy as np

from mmreplay.kernels.adding.casts import LARGEST_FLOAT32
from mmreplay.kernels.adding.state import WriterState, writer_at
from mmreplay.kernels.addresses import (
    ARRAY_AXES,
    ARRAY_DATA,
    ARRAY_DTYPE,
    ARRAY_FLAGS,
    ARRAY_SHAPE,
    C_ORDERED,
    NULL,
    OBJECT_TYPE,
    SCALAR_VALUE,
    TUPLE_ITEMS,
    Address,
    Arrays,
    CFunction,
    Pointer,
    Struct,
    address,
    function_address,
    members,
    pointer,
    struct,
    structs,
)
from mmreplay.kernels.compiling import inline, kernel
from mmreplay.kernels.native import (
    accessor,
    call,
    equal,
    get_address,
    load,
    load_f64,
    load_i32,
    put_address,
    store,
    store_f32,
)
from mmreplay.layout.rows import HAS_NEXT_OBS, IS_LAST, TERMINATED, TRUNCATED
from mmreplay.schema.fields import Field, Schema

UNFIT = -4  # beside what `append_steps` returns
_GROUPS = "obs", "action", "reward", "obs"
_COUNT = len(_GROUPS)
_EXACT_FLOAT32 = 1 << 24


@struct
class ValueState(Struct):
    """What one argument may be. Types and dtypes are known by the addresses of their objects."""

    array_dtype: int
    axes: int
    shape: Address
    scalar_type: int  # numpy's for the dtype, if the value has no axes
    is_float32: int
    is_int64: int
    cell: Address  # for a Python number, once it is converted
    stand_in: Address  # as much of an array as `append_steps` looks at


@struct
class PlainState(Struct):
    writer: Pointer[WriterState]
    values: Pointer[ValueState]
    stand_ins: Arrays  # as much of a tuple of those arrays
    cells: Address  # the step's flags and its stream, and a C int
    array_type: int
    float_type: int
    float64_type: int
    int_type: int
    read_int: CFunction
    true: int
    false: int
    numpy_true: int
    numpy_false: int


_VALUE_BYTES = ValueState.dtype.itemsize
_value_at, _plain_at = accessor(ValueState), accessor(PlainState)
_get_object: Callable[[Address, int], int] = cast(Any, get_address)


@inline
def _bytes_of(plain: PlainState, wanted: ValueState, value: Address) -> Address:
    """Where a value lies in its field's dtype, or NULL if it is not that simple."""
    kind = load(value + OBJECT_TYPE)
    if kind == plain.array_type:
        if load(value + ARRAY_DTYPE) != wanted.array_dtype or load_i32(value + ARRAY_AXES) != wanted.axes:
            return NULL
        fits = not wanted.axes or equal(get_address(value + ARRAY_SHAPE, 0), wanted.shape, 8 * wanted.axes)
        return (
            get_address(value + ARRAY_DATA, 0) if fits and load_i32(value + ARRAY_FLAGS) & C_ORDERED else NULL
        )
    if kind == wanted.scalar_type:
        return value + SCALAR_VALUE
    if kind == plain.int_type:
        number = call(plain.read_int, value, plain.cells + 16, 0, 0, 0, 0)
        if load_i32(plain.cells + 16):  # it overflowed
            return NULL
        if wanted.is_int64:
            store(wanted.cell, number)
            return wanted.cell
        store_f32(wanted.cell, number)
        return wanted.cell if wanted.is_float32 and -_EXACT_FLOAT32 <= number <= _EXACT_FLOAT32 else NULL
    is_double = (kind == plain.float_type) | (kind == plain.float64_type)
    if is_double and wanted.is_float32 and abs(load_f64(value + SCALAR_VALUE)) <= LARGEST_FLOAT32:
        store_f32(wanted.cell, load_f64(value + SCALAR_VALUE))
        return wanted.cell
    return NULL


@kernel
def append_plain(plain_address: Pointer[PlainState], given: Arrays, stream: int) -> int:
    """Takes a tuple of `add`'s first six arguments. Returns what `append_steps` does, or else UNFIT."""
    plain, flags = _plain_at(plain_address), HAS_NEXT_OBS
    for number in range(_COUNT):
        wanted = _value_at(plain.values + number * _VALUE_BYTES)
        data = _bytes_of(plain, wanted, get_address(given + TUPLE_ITEMS, number))
        if not data:
            return UNFIT
        put_address(wanted.stand_in + ARRAY_DATA, 0, data)
    for number in range(2):
        ending = _get_object(given + TUPLE_ITEMS, _COUNT + number)
        if (ending == plain.true) | (ending == plain.numpy_true):
            flags |= IS_LAST | (TRUNCATED if number else TERMINATED)
        elif (ending != plain.false) & (ending != plain.numpy_false):
            return UNFIT
    store(plain.cells, flags)
    store(plain.cells + 8, stream)
    writer = writer_at(plain.writer)
    writer.done = 0
    return call(writer.append, plain.writer, plain.stand_ins, plain.cells, plain.cells + 8, NULL, 1)


def is_plain(schema: Schema) -> bool:
    """Whether a step is just one array or number for each of its observation, action and reward."""
    paths = [field.path for field in schema.fields if not field.is_text]
    return paths == [(group,) for group in _GROUPS[:3]] and len(schema.fields) == 3


class PlainSteps:
    """Owns the memory that `append_plain` works in."""

    def __init__(self, schema: Schema, writer: Pointer[WriterState]) -> None:
        fields = [*schema.fields, schema.fields[0]]
        self._state = state = PlainState()
        values, state.values = structs(ValueState, _COUNT)
        cells, stand_ins = np.zeros(3 + _COUNT, np.int64), np.zeros((1 + _COUNT, 16), np.int64)
        shapes = [np.array(field.shape, np.int64) for field in fields]
        for number, field in enumerate(fields):
            value = members(ValueState, values, number)
            _describe(value, field)
            value.shape, value.cell = address(shapes[number]), address(cells[3 + number :])
            stand_ins[0, TUPLE_ITEMS // 8 + number] = value.stand_in = address(stand_ins[1 + number])
        state.writer = writer
        state.stand_ins, state.cells = Arrays(address(stand_ins)), address(cells)
        state.array_type, state.float_type, state.float64_type = id(np.ndarray), id(float), id(np.float64)
        # It only reads an int, which cannot change, and so needs no GIL.
        state.int_type, state.read_int = (
            id(int),
            function_address(ctypes.pythonapi.PyLong_AsLongLongAndOverflow),
        )
        state.true, state.false, state.numpy_true, state.numpy_false = map(
            id, (True, False, np.True_, np.False_)
        )
        self._kept, self.pointer = (fields, values, cells, stand_ins, shapes), pointer(state)


def _describe(value: ValueState, field: Field) -> None:
    value.array_dtype, value.axes = id(field.dtype), len(field.shape)
    if not field.shape:
        value.scalar_type = id(field.dtype.type)
        value.is_float32, value.is_int64 = field.dtype == np.float32, field.dtype == np.int64
