"""Types for what kernels pass around. At run time each is a plain integer, but mypy tells them apart."""

import ctypes
import inspect
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NewType, Self, TypeVar, cast, overload

import numpy as np

if sys.byteorder != "little" or sys.maxsize < 1 << 62:
    raise ImportError("mmreplay needs a 64-bit little-endian machine")


class Address:
    """Where a byte lies. As a condition it is false for NULL."""

    if TYPE_CHECKING:

        def __add__(self, offset: int) -> Self: ...
        @overload
        def __sub__(self, offset: int) -> Self: ...
        @overload
        def __sub__(self, other: "Address") -> int: ...
        def __sub__(self, other: Any) -> Any: ...
        def __and__(self, mask: int) -> int: ...
        def __lt__(self, other: "Address") -> bool: ...
        def __le__(self, other: "Address") -> bool: ...
        def __index__(self) -> int: ...


NULL = cast(Address, 0)
CFunction = NewType("CFunction", int)
NO_FUNCTION = CFunction(0)

# Asking numpy for an array's address takes time. So a kernel may be given a whole tuple of arrays instead,
# and follows the two pointers itself, as the C macros PyTuple_GET_ITEM and PyArray_DATA do.
Arrays = NewType("Arrays", Address)
arrays_of = cast(Callable[[tuple[np.ndarray, ...]], Arrays], id)
TUPLE_ITEMS, ARRAY_DATA = tuple.__basicsize__, object.__basicsize__
ARRAY_AXES, ARRAY_SHAPE, ARRAY_STRIDES, ARRAY_DTYPE, ARRAY_FLAGS = (
    ARRAY_DATA + 8 * n for n in (1, 2, 3, 5, 6)
)
C_ORDERED = 1  # among those flags
OBJECT_TYPE, SCALAR_VALUE = object.__basicsize__ - 8, object.__basicsize__  # of floats and numpy's scalars
_word_at = ctypes.c_int64.from_address

# ctypes' own type would let mypy accept any member name.
if TYPE_CHECKING:
    _Structure = object
else:
    _Structure = ctypes.Structure


class Struct(_Structure):
    """Memory that Python and kernels share. Each annotated member is a float64 or else an int64."""

    dtype: ClassVar[np.dtype]  # for arrays of it


_Struct = TypeVar("_Struct", bound=Struct)
_Class = TypeVar("_Class", bound=type[Struct])


class Pointer(Address, Generic[_Struct]):
    """The address of a struct, or of an array of them."""


def struct(kind: _Class) -> _Class:
    """Lays a class's annotated members out in memory, after those of its base."""
    own = inspect.get_annotations(kind).items()
    cast(Any, kind)._fields_ = [
        (name, ctypes.c_double if hint is float else ctypes.c_int64) for name, hint in own
    ]
    members = [member for base in reversed(kind.__mro__) for member in vars(base).get("_fields_", ())]
    kind.dtype = np.dtype(members, align=True)
    return kind


def offset_of(kind: type[Struct], member: str) -> int:
    """How many bytes into a struct a member lies, for atomic operations on it."""
    return 8 * (kind.dtype.names or ()).index(member)


def pointer(value: _Struct) -> Pointer[_Struct]:
    """Where a struct lies, for as long as it is kept."""
    return cast(Pointer[_Struct], ctypes.addressof(cast(Any, value)))


def structs(kind: type[_Struct], count: int) -> tuple[np.ndarray, Pointer[_Struct]]:
    """An array of structs, all zeros, and where it lies for as long as it is kept."""
    array = np.zeros(count, kind.dtype)
    return array, cast(Pointer[_Struct], address(array))


def members(kind: type[_Struct], array: np.ndarray, row: int) -> _Struct:
    """The struct with which a row of an array begins. It shares the array's memory, and keeps it alive."""
    return cast(Any, kind).from_buffer(array, row * array.strides[0])


def address(array: np.ndarray) -> Address:
    """Where an array's data lies. `array.ctypes.data` says the same, but takes five times as long."""
    if not isinstance(array, np.ndarray):
        raise TypeError(f"{type(array).__name__} is no array")
    data: Any = _word_at(id(array) + ARRAY_DATA).value
    return data


def function_address(function: Any) -> CFunction:
    """The address of a C function that ctypes has loaded."""
    return CFunction(ctypes.cast(function, ctypes.c_void_p).value or 0)


def _check_object_layout() -> None:
    """Fails the import if these offsets would lead kernels to the wrong bytes."""
    array, number, scalar = arrays = np.zeros((3, 5)), 0.5, np.int64(7)
    words = {
        id(arrays) + TUPLE_ITEMS: id(array),
        id(array) + OBJECT_TYPE: id(np.ndarray),
        id(array) + ARRAY_DATA: array.ctypes.data,
        id(array) + ARRAY_DTYPE: id(array.dtype),
        id(number) + SCALAR_VALUE: np.float64(number).view(np.int64),
        id(scalar) + SCALAR_VALUE: 7,
    }
    halves = {id(array) + ARRAY_AXES: 2, id(array) + ARRAY_FLAGS: array.flags.num}
    if any(_word_at(at).value != word for at, word in words.items()) or any(
        _word_at(at).value & 0xFFFFFFFF != half for at, half in halves.items()
    ):
        raise ImportError("mmreplay needs the object layout of CPython and numpy")


_check_object_layout()
