"""CRC-32C, the checksum of Zarr's `crc32c` codec, inside kernels."""

import platform
from typing import Any

import numpy as np
from numba import types

from mmreplay.kernels.addresses import Address, address
from mmreplay.kernels.compiling import cpu_features, inner, kernel
from mmreplay.kernels.native import (
    I8,
    I32,
    I64,
    emit_call,
    get,
    load,
    load_u8,
    load_u32,
    operation,
    prefetch,
    store_32,
)

_POLYNOMIAL = 0x82F63B78
_LANE = 256  # bytes; longer lanes gain little, and leave more of a small block to the plain loop
_AHEAD = 4096  # bytes; lanes jump about, so the processor does not foresee what they will read


def _instruction() -> str | None:
    """Which processor's CRC instruction to use, or None to compute bit by bit."""
    features = cpu_features()
    if "+sse4.2" in features:
        return "x86"
    is_apple_silicon = (platform.system(), platform.machine()) == ("Darwin", "arm64")
    return "arm" if "+crc" in features or is_apple_silicon else None


def _emit_bitwise(builder: Any, state: Any, data: Any, bits: int) -> Any:
    state = builder.xor(state, data)
    for _ in range(bits):
        odd = builder.neg(builder.and_(state, I64(1)))
        state = builder.xor(builder.lshr(state, I64(1)), builder.and_(odd, I64(_POLYNOMIAL)))
    return state


def _emit_word(builder: Any, state: Any, word: Any) -> Any:
    if _instruction() == "x86":
        return emit_call(builder, "llvm.x86.sse42.crc32.64.64", I64, state, word)
    if _instruction() == "arm":
        return builder.zext(
            emit_call(builder, "llvm.aarch64.crc32cx", I32, builder.trunc(state, I32), word), I64
        )
    return _emit_bitwise(builder, state, word, 64)


def _emit_byte(builder: Any, state: Any, byte: Any) -> Any:
    if _instruction() is None:
        return _emit_bitwise(builder, state, byte, 8)
    if _instruction() == "x86":
        name, byte = "llvm.x86.sse42.crc32.32.8", builder.trunc(byte, I8)
    else:
        name, byte = "llvm.aarch64.crc32cb", builder.trunc(byte, I32)
    return builder.zext(emit_call(builder, name, I32, builder.trunc(state, I32), byte), I64)


def _emit_skip(builder: Any, state: Any) -> Any:
    """The state after a lane of zeros, which multiply it by x to the power of their bits."""
    factor = 1 << 31  # the polynomial 1, since the bits are reversed
    for _ in range(8 * _LANE - 33):  # reducing the product multiplies it by the remaining x^33
        factor = factor >> 1 ^ _POLYNOMIAL * (factor & 1)
    product = I64(0)
    for bit in range(32):
        if factor >> bit & 1:
            product = builder.xor(product, builder.shl(state, I64(bit)))
    return _emit_word(builder, I64(0), product)


_skip_lane = operation(types.int64(types.int64), _emit_skip)
_add_word = operation(types.int64(types.int64, types.int64), _emit_word)
_add_byte = operation(types.int64(types.int64, types.int64), _emit_byte)


@inner
def crc32c(at: Address, size: int, so_far: int) -> int:
    """Continues the checksum `so_far` over the `size` bytes from `at`."""
    state, done = so_far ^ 0xFFFFFFFF, 0
    # Each word must wait for the one before. So four lanes are summed side by side, and then joined.
    while size - done >= 4 * _LANE:
        second = third = fourth = 0
        for offset in range(0, _LANE, 8):
            prefetch(at + min(done + _AHEAD + 4 * offset, size - 1))
            word = at + done + offset
            state, second = _add_word(state, load(word)), _add_word(second, load(word + _LANE))
            third, fourth = (
                _add_word(third, load(word + 2 * _LANE)),
                _add_word(fourth, load(word + 3 * _LANE)),
            )
        state = _skip_lane(_skip_lane(_skip_lane(state) ^ second) ^ third) ^ fourth
        done += 4 * _LANE
    for offset in range(done, size & ~7, 8):
        state = _add_word(state, load(at + offset))
    for offset in range(size & ~7, size):
        state = _add_byte(state, load_u8(at + offset))
    return state ^ 0xFFFFFFFF


@kernel
def _continue_sums(at: Address, size: int, span: int, into_span: int, sums: Address) -> None:
    """Reads `size` bytes from `at`, and updates the uint32 in `sums` of each span that they reach."""
    done = 0
    while done < size:
        piece = min(span - into_span, size - done)
        store_32(sums, crc32c(at + done, piece, load_u32(sums)))
        done += piece
        into_span = 0
        sums += 4


def continue_sums(data: np.ndarray, span: int, into_span: int, sums: np.ndarray) -> None:
    """Continues a checksum in `sums` for each `span` bytes. The first already covers `into_span` bytes."""
    if len(sums) * span < into_span + data.nbytes:
        raise IndexError("too few checksums for the data")
    _continue_sums(address(data), data.nbytes, span, into_span, address(sums))


@kernel
def _sum_rows(data: Address, size: int, rows: Address, count: int, sums: Address) -> None:
    """Writes to `sums` the uint32 checksum of each of `rows` of `data`, whose rows have `size` bytes."""
    for index in range(count):
        store_32(sums + 4 * index, crc32c(data + get(rows, index) * size, size, 0))


def row_sums(data: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """The checksums of some rows of a C-ordered array."""
    rows, sums = rows.astype(np.int64), np.empty(len(rows), np.uint32)
    if not 0 <= rows.min(initial=0) <= rows.max(initial=0) < len(data):
        raise IndexError("there is no such row")
    _sum_rows(address(data), data.strides[0], address(rows), len(rows), address(sums))
    return sums


def checksum(data: Any, so_far: int = 0) -> int:
    """The checksum of a contiguous buffer."""
    raw, sums = np.frombuffer(data, np.uint8), np.array([so_far], np.uint32)
    continue_sums(raw, raw.size, 0, sums)
    return int(sums[0])
