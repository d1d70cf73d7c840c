"""Encodes and decodes the blocks of a sealed file. Its index has an offset and a size for each."""

import numpy as np

from mmreplay.kernels.addresses import NULL, Address, CFunction, Pointer, Struct, address, pointer, struct
from mmreplay.kernels.blocks.functions import Loaded
from mmreplay.kernels.blocks.lz4_frames import LARGEST_BLOCK, SCRATCH_BYTES, encode_frames
from mmreplay.kernels.checksums import crc32c
from mmreplay.kernels.compiling import inner, kernel
from mmreplay.kernels.native import (
    accessor,
    as_c_int,
    call,
    copy_bytes,
    equal,
    load,
    load_u8,
    load_u32,
    store,
    store_32,
)
from mmreplay.layout import codecs

# Zarr's standard way to LZ4 is Blosc. With one block and no shuffle, that is a header and plain LZ4.
_BLOSC_START = 2 | 1 << 8 | (1 << 5 | 1 << 4) << 16 | 1 << 24  # versions, LZ4 and unsplit, items of one byte
_BLOSC_STORED = 2  # a flag: the data did not compress, and follows a shorter header
_BLOSC_HEADER, _BLOSC_STORED_HEADER = 24, 16
_PROMISING = 6  # where a block shrinks less than this, a closer search would be slow and gain little
_GROWTH = 128  # neither codec adds more to a block than this many bytes and 1 byte in 128


@struct
class CoderState(Struct):
    in_blosc: int
    function: CFunction
    context: Address
    level: int
    least_gain: int  # a block that LZ4 shrinks by a smaller factor stays as it is
    frame_bytes: int  # or 0, if `encode_frames` is not to be tried
    scratch: Address
    checker: CFunction  # decodes what `encode_frames` made


_coder_at = accessor(CoderState)


class Coder:
    """What one thread needs to encode or to decode blocks of one codec."""

    def __init__(
        self, codec: str, *, encodes: bool, hard: bool = False, frame_bytes: int = 0, least_gain: int = 1
    ) -> None:
        """With `frame_bytes`, blocks are runs of frames that `encode_frames` can take."""
        known = codecs.TABLE[codec]
        function = known.decode if not encodes else known.encode_hard if hard else known.encode
        self._loaded = Loaded(function)
        self._scratch = np.empty(SCRATCH_BYTES if frame_bytes else 0, np.uint8)
        self._state = state = CoderState()
        state.in_blosc, state.least_gain = known.in_blosc, least_gain
        state.function, state.context = self._loaded.address, self._loaded.context
        state.level, state.frame_bytes, state.scratch = function.level, frame_bytes, address(self._scratch)
        if frame_bytes:
            state.checker = Loaded(known.decode).address
        self.pointer = pointer(state)


@inner
def _encode_block(coder: CoderState, source: Address, size: int, target: Address, is_promising: bool) -> int:
    """Compresses `size` bytes from `source` to `target`, and returns the size of the result."""
    if not coder.in_blosc:
        return call(
            coder.function, coder.context, target, size + (size >> 7) + _GROWTH, source, size, coder.level
        )
    body, packed = target + _BLOSC_HEADER, 0
    if coder.frame_bytes and is_promising:
        packed = encode_frames(source, size, coder.frame_bytes, body, size // _PROMISING, coder.scratch)
        # The raw frames are about to be deleted, so our own encoder is not taken on trust.
        decoded = as_c_int(call(coder.checker, body, coder.scratch, packed, size, size, 0)) if packed else 0
        if decoded != size or not equal(source, coder.scratch, size):
            packed = 0
    if not packed:
        most = min(size - 9, size // coder.least_gain)  # it gives up there
        packed = as_c_int(call(coder.function, source, body, size, most, coder.level, 0))
    store_32(target + 4, size)
    store_32(target + 8, size)
    if size > 9 and packed > 0:
        store_32(target, _BLOSC_START)
        store_32(target + 16, _BLOSC_HEADER - 4)
        store_32(target + 20, packed)
        packed += _BLOSC_HEADER
    else:
        store_32(target, _BLOSC_START | _BLOSC_STORED << 16)
        copy_bytes(target + _BLOSC_STORED_HEADER, source, size)
        packed = _BLOSC_STORED_HEADER + size
    store_32(target + 12, packed)
    return packed


@kernel
def _encode(
    coder: Pointer[CoderState],
    source: Address,
    block_bytes: int,
    wanted: Address,
    blocks: int,
    target: Address,
) -> int:
    """Writes a whole sealed file to `target`. Returns its size, or -1 if the codec failed.

    It reads from `source` each block whose byte in `wanted` is set. The others get -1 in the index.
    """
    end, is_promising = 16 * blocks + 4, False
    for block in range(blocks):
        offset = size = -1
        if load_u8(wanted + block):
            offset = end
            size = _encode_block(
                _coder_at(coder), source + block * block_bytes, block_bytes, target + end, is_promising
            )
            if size <= 0:
                return -1
            is_promising = size * _PROMISING < block_bytes
            store_32(target + end + size, crc32c(target + end, size, 0))
            size += 4
            end += size
        store(target + 16 * block, offset)
        store(target + 16 * block + 8, size)
    store_32(target + 16 * blocks, crc32c(target, 16 * blocks, 0))
    return end


@inner
def find_block(file: Address, file_bytes: int, block: int) -> tuple[Address, int]:
    """A block's address and size, or NULL if the index points outside the file."""
    offset, size = load(file + 16 * block), load(file + 16 * block + 8)
    if offset < 0 or size <= 4 or offset > file_bytes or size > file_bytes - offset:
        return NULL, 0
    return file + offset, size


@inner
def decode_block(
    coder_address: Pointer[CoderState], source: Address, size: int, target: Address, wanted: int, whole: int
) -> tuple[Address, int]:
    """Gives at least `wanted` of a block's `whole` bytes: where they lie, and how many, or 0 for damage.

    They lie at `target`, or in the file if they were not compressed.
    """
    coder = _coder_at(coder_address)
    size -= 4
    if not source or crc32c(source, size, 0) != load_u32(source + size):
        return target, 0
    if not coder.in_blosc:
        done = call(coder.function, coder.context, target, whole, source, size, 0)
        return target, whole if done == whole else 0
    if size == _BLOSC_STORED_HEADER + whole and load_u8(source + 2) & _BLOSC_STORED:
        return source + _BLOSC_STORED_HEADER, whole
    if size <= _BLOSC_HEADER or size > _BLOSC_HEADER + whole:
        return target, 0
    done = as_c_int(
        call(coder.function, source + _BLOSC_HEADER, target, size - _BLOSC_HEADER, wanted, whole, 0)
    )
    return target, done if done >= wanted else 0


@kernel
def _decode(
    coder: Pointer[CoderState],
    file: Address,
    file_bytes: int,
    blocks: int,
    block_bytes: int,
    rows: Address,
    intact: Address,
) -> None:
    """Decodes each block of `file` into `rows`. Its int64 in `intact` gets 0 if it is absent or damaged."""
    for block in range(blocks):
        source, size = find_block(file, file_bytes, block)
        target = rows + block * block_bytes
        found, done = decode_block(coder, source, size, target, block_bytes, block_bytes)
        if found != target:
            copy_bytes(target, found, done)
        store(intact + 8 * block, done)


def encode_blocks(
    codec: str, rows: np.ndarray, wanted: np.ndarray, block: int, row_bytes: int, hard: bool, least_gain: int
) -> np.ndarray:
    """A sealed file: the index, and then those blocks of `block` rows that `wanted` marks."""
    blocks, block_bytes = len(wanted), block * row_bytes
    if rows.nbytes < blocks * block_bytes:
        raise IndexError("a sealed file needs all its rows")
    has_frames = (
        codecs.TABLE[codec].in_blosc and not hard and row_bytes >= 256 and block_bytes <= LARGEST_BLOCK
    )
    coder = Coder(codec, encodes=True, hard=hard, frame_bytes=row_bytes * has_frames, least_gain=least_gain)
    file = np.empty(blocks * (16 + block_bytes + (block_bytes >> 7) + _GROWTH + 4) + 4, np.uint8)
    size = _encode(coder.pointer, address(rows), block_bytes, address(wanted), blocks, address(file))
    if size < 0:
        raise OSError(f"{codec} failed to compress a block")
    return file[:size]


def decode_blocks(
    codec: str, file: np.ndarray, blocks: int, block_bytes: int
) -> tuple[np.ndarray, np.ndarray]:
    """The bytes of each block, and whether it is intact."""
    if len(file) < 16 * blocks:
        raise IndexError("a sealed file needs its index")
    rows, done = np.zeros((blocks, block_bytes), np.uint8), np.zeros(blocks, np.int64)
    coder = Coder(codec, encodes=False)
    _decode(coder.pointer, address(file), len(file), blocks, block_bytes, address(rows), address(done))
    return rows, done > 0
