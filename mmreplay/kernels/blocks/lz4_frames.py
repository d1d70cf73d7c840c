"""An LZ4 encoder for blocks of frames that resemble each other. Any LZ4 decoder reads its output.

liblz4's fast encoder takes the first match that it finds, and its thorough one is ten times too slow to
keep up with a writer. This one first tries the same place in the frame before, then a few earlier places
with the same bytes. On Atari that comes close to the thorough encoder: fewer matches, which decode faster.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types

from mmreplay.kernels.addresses import Address
from mmreplay.kernels.compiling import inline, inner
from mmreplay.kernels.native import (
    I8,
    I32,
    I64,
    copy_bytes,
    fill,
    get,
    load,
    load_u8,
    load_u32,
    operation,
    put,
    shift_down,
    store_8,
    store_32,
)

LARGEST_BLOCK = 1 << 16  # so that every match is within LZ4's reach
SCRATCH_BYTES = LARGEST_BLOCK
_HASH_BITS, _SCATTER = 11, 0x2545F4914F6CDD1D

_PLACES = 4  # that are kept for each hash, in one word
_LOOKAHEAD = 3  # positions tried before a short match is taken
_SHORTEST, _LONG_ENOUGH, _BEYOND_BETTERING = 4, 64, 256
_LAST_LITERALS, _LAST_MATCH_START = 5, 12  # the format's rules for the end of a block


def _emit_same_bytes(builder: Any, one: Any, other: Any) -> Any:
    vector = ir.VectorType(I8, 32).as_pointer()
    one, other = (builder.load(builder.inttoptr(at, vector), align=1) for at in (one, other))
    differences = builder.bitcast(builder.icmp_unsigned("!=", one, other), I32)
    return builder.zext(builder.cttz(differences, ir.IntType(1)(0)), I64)


# How many of 32 bytes are equal before the first that differs.
_same_bytes: Callable[[Address, Address], int] = operation(
    types.int64(types.int64, types.int64), _emit_same_bytes
)


@inline
def _match_length(at: Address, earlier: Address, end: Address) -> int:
    """How many bytes from `at` on, short of `end`, equal those from `earlier` on."""
    length = 0
    while at + length + 32 <= end:
        same = _same_bytes(at + length, earlier + length)
        length += same
        if same < 32:
            return length
    while at + length < end and load_u8(at + length) == load_u8(earlier + length):
        length += 1
    return length


@inline
def _may_match(base: Address, tried: int, earlier: int, places: int) -> bool:
    """Whether the four bytes at `tried` are also at `earlier`, or at any of the places."""
    word = load_u32(base + tried)
    is_found = load_u32(base + earlier) == word
    for number in range(_PLACES):
        is_found |= load_u32(base + (places >> 16 * number & 0xFFFF)) == word
    return is_found


@inline
def _longest_match(source: Address, tried: int, earlier: int, places: int, end: Address) -> tuple[int, int]:
    """Its length and its place. They share a word here, so that choosing takes no branch."""
    best = _match_length(source + tried, source + earlier, end) << 16 | earlier
    if best >> 16 < _BEYOND_BETTERING:
        for number in range(_PLACES):
            earlier = places >> 16 * number & 0xFFFF
            best = max(best, _match_length(source + tried, source + earlier, end) << 16 | earlier)
    return best >> 16, best & 0xFFFF


@inline
def _put_length(out: Address, length: int) -> Address:
    """Writes the part of a length that a token's four bits cannot hold, and returns where it ended."""
    if length < 15:
        return out
    full = (length - 15) // 255
    fill(out, 255, full)
    store_8(out + full, (length - 15) % 255)
    return out + full + 1


@inner
def encode_frames(
    source: Address, size: int, frame_bytes: int, target: Address, most: int, scratch: Address
) -> int:
    """Compresses `size` bytes from `source` to `target`, with `scratch` for its table of hashes.

    Returns the size of the result, or 0 if that would exceed `most`.
    """
    fill(scratch, 0, 8 << _HASH_BITS)  # for each hash of six bytes, the last four places that had it
    out, done, position, end = target, 0, 1, source + size - _LAST_LITERALS
    while True:
        length = distance = 0
        start = position
        for tried in range(position, min(position + _LOOKAHEAD, size - _LAST_MATCH_START)):
            key = shift_down((load(source + tried) << 16) * _SCATTER, 64 - _HASH_BITS)
            places = get(scratch, key)
            put(scratch, key, places << 16 | tried)
            earlier = tried - frame_bytes if tried >= frame_bytes else 0
            least = max(_SHORTEST, length + 2 * (tried - start) + 1)
            if _may_match(source + min(least, size - tried) - 4, tried, earlier, places):
                found, earlier = _longest_match(source, tried, earlier, places, end)
                if found >= least:
                    length, distance, start = found, tried - earlier, tried
            if not length or length > _LONG_ENOUGH:
                break
        if position >= size - _LAST_MATCH_START:
            start = size
        while length and start > max(done, distance):
            if load_u8(source + start - 1) != load_u8(source + start - 1 - distance):
                break
            start, length = start - 1, length + 1
        literals = start - done
        if out - target + literals + ((literals + length) >> 7) + 8 > most:
            return 0
        if not length and start < size:
            position += 1
            continue
        store_8(out, min(literals, 15) << 4 | (min(length - _SHORTEST, 15) if length else 0))
        out = _put_length(out + 1, literals)
        copy_bytes(out, source + done, literals)
        out += literals
        if not length:
            return out - target
        store_32(out, distance)
        out = _put_length(out + 2, length - _SHORTEST)
        done = position = start + length
