"""Operations on raw memory, which kernels are made of. Each is a few LLVM instructions."""

from collections.abc import Callable
from typing import Any, TypeVar

import numba
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from mmreplay.kernels.addresses import (
    ARRAY_DATA,
    ARRAY_STRIDES,
    TUPLE_ITEMS,
    Address,
    Arrays,
    CFunction,
    Pointer,
    Struct,
)
from mmreplay.kernels.compiling import inline

I8, I32, I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)
_F32, _F64 = ir.FloatType(), ir.DoubleType()
_NOT_VOLATILE = ir.IntType(1)(0)
_Struct = TypeVar("_Struct", bound=Struct)
_INT, _FLOAT = types.int64, types.float64


def operation(signature: Any, emit: Callable[..., Any]) -> Any:
    """A function for kernels whose LLVM code is `emit(builder, *arguments)`."""

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        result = emit(builder, *arguments)
        return None if signature.return_type == types.void else result

    # numba matches a call against the parameters of this function, so each count needs its own.
    typers = {
        1: lambda context, a: (signature, generate),
        2: lambda context, a, b: (signature, generate),
        3: lambda context, a, b, c: (signature, generate),
        7: lambda context, a, b, c, d, e, f, g: (signature, generate),
    }
    return intrinsic(typers[len(signature.args)])


def accessor(kind: type[_Struct]) -> Callable[[Pointer[_Struct]], _Struct]:
    """A function for kernels that gives the struct at a pointer."""
    target = ir.ArrayType(I8, kind.dtype.itemsize).as_pointer()
    return operation(numba.from_dtype(kind.dtype)(_INT), lambda builder, at: builder.inttoptr(at, target))


def _pointer(builder: Any, at: Any, kind: Any = I8) -> Any:
    return builder.inttoptr(at, kind.as_pointer())


def _loader(kind: Any, result: Any, widen: str | None = None) -> Any:
    def emit(builder: Any, at: Any) -> Any:
        value = builder.load(_pointer(builder, at, kind), align=1)
        return getattr(builder, widen)(value, _F64 if result == _FLOAT else I64) if widen else value

    return operation(result(_INT), emit)


def _storer(kind: Any, given: Any, narrow: str | None = None) -> Any:
    def emit(builder: Any, at: Any, value: Any) -> None:
        value = getattr(builder, narrow)(value, kind) if narrow else value
        builder.store(value, _pointer(builder, at, kind), align=1)

    return operation(types.void(_INT, given), emit)


load: Callable[[Address], int] = _loader(I64, _INT)
load_u8: Callable[[Address], int] = _loader(I8, _INT, "zext")
load_u32: Callable[[Address], int] = _loader(I32, _INT, "zext")
load_i32: Callable[[Address], int] = _loader(I32, _INT, "sext")
load_f32: Callable[[Address], float] = _loader(_F32, _FLOAT, "fpext")
load_f64: Callable[[Address], float] = _loader(_F64, _FLOAT)
store: Callable[[Address, int], None] = _storer(I64, _INT)
store_8: Callable[[Address, int], None] = _storer(I8, _INT, "trunc")
store_32: Callable[[Address, int], None] = _storer(I32, _INT, "trunc")
store_f32: Callable[[Address, float], None] = _storer(_F32, _FLOAT, "fptrunc")
store_f64: Callable[[Address, float], None] = _storer(_F64, _FLOAT)


def _indexed(kind: Any, value_type: Any) -> tuple[Any, Any]:
    def get(builder: Any, base: Any, index: Any) -> Any:
        value = builder.load(builder.gep(_pointer(builder, base, kind), [index]), align=1)
        return value if value_type == _FLOAT else builder.zext(value, I64)

    def put(builder: Any, base: Any, index: Any, value: Any) -> None:
        value = value if value_type == _FLOAT else builder.trunc(value, kind)
        builder.store(value, builder.gep(_pointer(builder, base, kind), [index]), align=1)

    return operation(value_type(_INT, _INT), get), operation(types.void(_INT, _INT, value_type), put)


# Items of an array, as `get(base, index)`. LLVM vectorises loops over these, but not over plain addresses.
get: Callable[[Address, int], int]
get_u8: Callable[[Address, int], int]
get_u32: Callable[[Address, int], int]
get_f64: Callable[[Address, int], float]
get_address: Callable[[Address, int], Address]
put: Callable[[Address, int, int], None]
put_8: Callable[[Address, int, int], None]
put_32: Callable[[Address, int, int], None]
put_f64: Callable[[Address, int, float], None]
put_address: Callable[[Address, int, Address], None]
get, put = _indexed(I64, _INT)
get_address, put_address = _indexed(I64, _INT)
get_u8, put_8 = _indexed(I8, _INT)
get_u32, put_32 = _indexed(I32, _INT)
get_f64, put_f64 = _indexed(_F64, _FLOAT)

float_bits: Callable[[float], int] = operation(
    _INT(_FLOAT), lambda builder, value: builder.bitcast(value, I64)
)
bits_float: Callable[[int], float] = operation(
    _FLOAT(_INT), lambda builder, value: builder.bitcast(value, _F64)
)
shift_down: Callable[[int, int], int] = operation(
    _INT(_INT, _INT), lambda builder, value, bits: builder.lshr(value, bits)
)

multiply_add: Callable[[float, float, float], float] = operation(
    _FLOAT(_FLOAT, _FLOAT, _FLOAT), lambda b, *terms: emit_call(b, "llvm.fmuladd.f64", _F64, *terms)
)

# Whoever sees a value through `acquire` also sees all that was written before its `release`.
acquire: Callable[[Address], int] = operation(
    _INT(_INT), lambda b, at: b.load_atomic(_pointer(b, at, I64), "acquire", 8)
)
release: Callable[[Address, int], None] = operation(
    types.void(_INT, _INT), lambda b, at, value: b.store_atomic(value, _pointer(b, at, I64), "release", 8)
)
_order_reads = operation(types.void(_INT), lambda builder, _: builder.fence("acquire"))
_order_writes = operation(types.void(_INT), lambda builder, _: builder.fence("release"))
fetch_add: Callable[[Address, int], int] = operation(
    _INT(_INT, _INT), lambda b, at, value: b.atomic_rmw("add", _pointer(b, at, I64), value, "seq_cst")
)
compare_exchange: Callable[[Address, int, int], bool] = operation(
    types.boolean(_INT, _INT, _INT),
    lambda b, at, seen, value: b.extract_value(b.cmpxchg(_pointer(b, at, I64), seen, value, "seq_cst"), 1),
)


def emit_call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    """Emits a call of a C function or an LLVM intrinsic, which is declared on first use."""
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(
        builder.module.globals.get(name) or ir.Function(builder.module, kind, name), arguments
    )


def _emit_copy(builder: Any, target: Any, source: Any, size: Any) -> None:
    memcpy = builder.module.declare_intrinsic("llvm.memcpy", [I8.as_pointer(), I8.as_pointer(), I64])
    builder.call(memcpy, [_pointer(builder, target), _pointer(builder, source), size, _NOT_VOLATILE])


def _emit_fill(builder: Any, at: Any, byte: Any, size: Any) -> None:
    memset = builder.module.declare_intrinsic("llvm.memset", [I8.as_pointer(), I64])
    builder.call(memset, [_pointer(builder, at), builder.trunc(byte, I8), size, _NOT_VOLATILE])


def _emit_equal(builder: Any, one: Any, other: Any, size: Any) -> Any:
    order = emit_call(builder, "memcmp", I32, _pointer(builder, one), _pointer(builder, other), size)
    return builder.icmp_signed("==", order, I32(0))


def _emit_prefetch(builder: Any, at: Any) -> None:
    """Into the second cache, which takes more requests at once than the first, and holds a whole tile."""
    emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), _pointer(builder, at), I32(0), I32(2), I32(1))


def _emit_indirect_call(builder: Any, function: Any, *arguments: Any) -> Any:
    return builder.call(_pointer(builder, function, ir.FunctionType(I64, [I64] * 6)), arguments)


def _emit_random(builder: Any, seed: Any, index: Any) -> Any:
    value = builder.add(seed, builder.mul(index, I64(0x9E3779B97F4A7C15)))
    for bits, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        value = builder.mul(builder.xor(value, builder.lshr(value, I64(bits))), I64(factor))
    return value


def _emit_below(builder: Any, bits: Any, bound: Any) -> Any:
    wide = ir.IntType(128)
    product = builder.mul(builder.zext(bits, wide), builder.zext(bound, wide))
    return builder.trunc(builder.lshr(product, wide(64)), I64)


copy_bytes: Callable[[Address, Address, int], None] = operation(types.void(_INT, _INT, _INT), _emit_copy)
fill: Callable[[Address, int, int], None] = operation(types.void(_INT, _INT, _INT), _emit_fill)
equal: Callable[[Address, Address, int], bool] = operation(types.boolean(_INT, _INT, _INT), _emit_equal)
prefetch: Callable[[Address], None] = operation(types.void(_INT), _emit_prefetch)

_Word = int | Address
# A C function of up to six integers or pointers. Surplus arguments lie in registers that it ignores.
call: Callable[[CFunction, _Word, _Word, _Word, _Word, _Word, _Word], int] = operation(
    _INT(*[_INT] * 7), _emit_indirect_call
)
as_c_int: Callable[[int], int] = operation(
    _INT(_INT), lambda builder, value: builder.sext(builder.trunc(value, I32), I64)
)

# Output `index` of the SplitMix64 generator that starts at `seed`, and 64 such bits scaled to [0, bound).
random_bits: Callable[[int, int], int] = operation(_INT(_INT, _INT), _emit_random)
below: Callable[[int, int], int] = operation(_INT(_INT, _INT), _emit_below)


def _emit_array_data(builder: Any, arrays: Any, index: Any) -> Any:
    item = builder.gep(_pointer(builder, builder.add(arrays, I64(TUPLE_ITEMS)), I64), [index])
    return builder.load(_pointer(builder, builder.add(builder.load(item), I64(ARRAY_DATA)), I64))


array_data: Callable[[Arrays, int], Address] = operation(_INT(_INT, _INT), _emit_array_data)


@inline
def fence(of_writes: bool) -> None:
    """Keeps the writes before it ahead of those after it, or else the reads."""
    if of_writes:
        _order_writes(0)
    else:
        _order_reads(0)


@inline
def row_data(arrays: Arrays, index: int, row: int) -> Address:
    """The address of one row of an array. Row 0 is also that of an array without axes."""
    stride = load(get_address(get_address(arrays + TUPLE_ITEMS, index) + ARRAY_STRIDES, 0)) if row else 0
    return array_data(arrays, index) + row * stride


@inline
def copy_value(target: Address, source: Address, size: int) -> None:
    """Like `copy_bytes`. Small sizes take a few overlapping copies of fixed size, which need no call."""
    if size == 4:
        copy_bytes(target, source, 4)
    elif 8 <= size <= 16:
        copy_bytes(target, source, 8)
        copy_bytes(target + size - 8, source + size - 8, 8)
    elif 16 < size <= 32:
        copy_bytes(target, source, 16)
        copy_bytes(target + size - 16, source + size - 16, 16)
    elif 32 < size <= 96:
        middle = (size >> 1) - 16
        copy_bytes(target, source, 32)
        copy_bytes(target + middle, source + middle, 32)
        copy_bytes(target + size - 32, source + size - 32, 32)
    else:
        copy_bytes(target, source, size)


@inline
def equal_value(one: Address, other: Address, size: int) -> bool:
    """Like `equal`, without a call for small sizes, or if the first bytes differ."""
    if size >= 8 and load(one) != load(other):
        return False
    if 8 <= size <= 16:
        return load(one + size - 8) == load(other + size - 8)
    if 16 < size <= 128:
        is_equal = equal(one + size - 16, other + size - 16, 16)
        for offset in range(0, size - 16, 16):
            is_equal &= equal(one + offset, other + offset, 16)
        return is_equal
    return equal(one, other, size)


def _emit_rising(builder: Any, at: Any, rise: Any) -> Any:
    lanes = ir.VectorType(I64, 8)
    one, other = (builder.load(_pointer(builder, a, lanes), align=1) for a in (at, builder.add(at, I64(8))))
    first = builder.insert_element(lanes(None), rise, I32(0))
    rises = builder.shuffle_vector(first, first, ir.VectorType(I32, 8)(None))
    differences = builder.bitcast(builder.icmp_unsigned("!=", builder.sub(other, one), rises), I8)
    return builder.zext(builder.cttz(differences, ir.IntType(1)(0)), I64)


_rising = operation(_INT(_INT, _INT), _emit_rising)  # how many of the next eight words each add so much


@inline
def run_length(words: Address, most: int, rise: int) -> int:
    """How many of up to `most` int64 form a run, in which each exceeds the one before by `rise`."""
    length = 1
    while length < most and get(words, length) - get(words, length - 1) == rise:
        length += _rising(words + 8 * (length - 1), rise) if length + 8 <= most else 1
    return length


def _emit_stream_line(builder: Any, target: Any, source: Any) -> None:
    line = ir.VectorType(I64, 8)
    value = builder.load(_pointer(builder, source, line), align=1)
    written = builder.store(value, _pointer(builder, target, line), align=64)
    written.set_metadata("nontemporal", builder.module.add_metadata([I32(1)]))


_stream_line = operation(types.void(_INT, _INT), _emit_stream_line)


@inline
def copy_past_cache(target: Address, source: Address, size: int) -> None:
    """Copies without loading the target into the cache. Other threads see it after a `fetch_add`."""
    start = min(size, -(target & 63) & 63)
    end = start + ((size - start) & ~63)
    copy_bytes(target, source, start)
    for offset in range(start, end, 64):
        _stream_line(target + offset, source + offset)
    copy_bytes(target + end, source + end, size - end)
