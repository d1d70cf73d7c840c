"""Sealed frames: Zarr shards whose inner chunks, the blocks, are compressed and checksummed one by one."""

from pathlib import Path
from typing import Any

import numpy as np

from mmreplay.errors import CorruptError
from mmreplay.storage import codecs
from mmreplay.storage.checksums import checksum, crc32c
from mmreplay.storage.compiling import inner, kernel
from mmreplay.storage.layout import Column
from mmreplay.storage.lz4_frames import LARGEST_BLOCK, SCRATCH_BYTES, encode_frames
from mmreplay.storage.native import (
    accessor,
    address,
    as_c_int,
    call,
    copy,
    equal,
    load,
    load_u8,
    load_u32,
    record,
    store,
    store_32,
)

# Zarr's standard way to LZ4 is Blosc. With one block and no shuffle, that is a header and plain LZ4.
_BLOSC_START = 2 | 1 << 8 | (1 << 5 | 1 << 4) << 16 | 1 << 24  # versions, LZ4 and unsplit, items of one byte
_BLOSC_STORED = 2  # a flag: the data did not compress, and follows a shorter header
_BLOSC_HEADER, _BLOSC_STORED_HEADER = 24, 16
_PROMISING = 6  # where a block shrinks less than this, a closer search would be slow and gain little
_GROWTH = 128  # with 1 byte in 128, the most that either codec adds to a block

_CODER = record("in_blosc function context level frame_bytes scratch checker")
_coder_at = accessor(_CODER)


class Coder:
    """What one thread needs to encode or to decode blocks of one codec."""

    def __init__(self, codec: str, *, encodes: bool, hard: bool = False, frame_bytes: int = 0) -> None:
        """With `frame_bytes`, blocks are runs of frames that `encode_frames` can take."""
        entry = codecs.TABLE[codec]
        function = entry.decode if not encodes else entry.encode_hard if hard else entry.encode
        self._loaded = codecs.Loaded(function)
        self._scratch = np.empty(SCRATCH_BYTES if frame_bytes else 0, np.uint8)
        values = (entry.in_blosc, self._loaded.address, self._loaded.context, function.level)
        checker = codecs.Loaded(entry.decode).address if entry.in_blosc else 0
        self._record = np.array([(*values, frame_bytes, address(self._scratch), checker)], _CODER)
        self.address = address(self._record)


def index_bytes(column: Column) -> int:
    return 16 * (column.rows // column.block) + 4


@inner
def _encode_block(coder: Any, source: int, size: int, target: int, is_promising: bool) -> int:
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
        packed = as_c_int(call(coder.function, source, body, size, size - 9, coder.level, 0))
    store_32(target + 4, size)
    store_32(target + 8, size)
    if size > 9 and packed > 0:
        store_32(target, _BLOSC_START)
        store_32(target + 16, _BLOSC_HEADER - 4)
        store_32(target + 20, packed)
        packed += _BLOSC_HEADER
    else:
        store_32(target, _BLOSC_START | _BLOSC_STORED << 16)
        copy(target + _BLOSC_STORED_HEADER, source, size)
        packed = _BLOSC_STORED_HEADER + size
    store_32(target + 12, packed)
    return packed


@kernel
def _encode(coder: int, source: int, block_bytes: int, wanted: int, blocks: int, target: int) -> int:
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


def encode(column: Column, rows: np.ndarray, wanted: np.ndarray, *, hard: bool = False) -> np.ndarray:
    """The shard for a whole file's bytes, with the blocks that `wanted` marks."""
    blocks, block_bytes = column.rows // column.block, column.block * column.row_bytes
    if rows.nbytes < column.file_bytes or wanted.shape != (blocks,):
        raise IndexError("a shard needs all its rows")
    is_lz4 = codecs.TABLE[column.codec].in_blosc
    has_frames = is_lz4 and not hard and column.row_bytes >= 256 and block_bytes <= LARGEST_BLOCK
    coder = Coder(column.codec, encodes=True, hard=hard, frame_bytes=column.row_bytes * has_frames)
    shard = np.empty(
        index_bytes(column) + blocks * (block_bytes + (block_bytes >> 7) + _GROWTH + 4), np.uint8
    )
    size = _encode(coder.address, address(rows), block_bytes, address(wanted), blocks, address(shard))
    if size < 0:
        raise OSError(f"{column.codec} failed to compress a block")
    return shard[:size]


@inner
def find_block(shard: int, shard_bytes: int, block: int) -> tuple[int, int]:
    """A block's address and size, or zeros if the index points outside the file."""
    offset, size = load(shard + 16 * block), load(shard + 16 * block + 8)
    if offset < 0 or size <= 4 or offset > shard_bytes or size > shard_bytes - offset:
        return 0, 0
    return shard + offset, size


@inner
def decode_block(coder_address: int, source: int, size: int, target: int, wanted: int, whole: int) -> int:
    """Decodes at least `wanted` of a block's `whole` bytes. Returns how many, or 0 if it is damaged."""
    coder = _coder_at(coder_address)
    size -= 4
    if source == 0 or crc32c(source, size, 0) != load_u32(source + size):
        return 0
    if not coder.in_blosc:
        return whole if call(coder.function, coder.context, target, whole, source, size, 0) == whole else 0
    if size == _BLOSC_STORED_HEADER + whole and load_u8(source + 2) & _BLOSC_STORED:
        copy(target, source + _BLOSC_STORED_HEADER, wanted)
        return wanted
    if size <= _BLOSC_HEADER or size > _BLOSC_HEADER + whole:
        return 0
    done = as_c_int(
        call(coder.function, source + _BLOSC_HEADER, target, size - _BLOSC_HEADER, wanted, whole, 0)
    )
    return done if done >= wanted else 0


@kernel
def _decode(
    coder: int, shard: int, shard_bytes: int, blocks: int, block_bytes: int, outputs: tuple[int, int]
) -> None:
    rows, intact = outputs
    for block in range(blocks):
        source, size = find_block(shard, shard_bytes, block)
        done = decode_block(coder, source, size, rows + block * block_bytes, block_bytes, block_bytes)
        store(intact + 8 * block, done)


def decode(column: Column, path: Path) -> tuple[np.ndarray, np.ndarray, bool]:
    """A shard's bytes, which of its blocks they hold, and whether the file is as it was written."""
    blocks, block_bytes = column.rows // column.block, column.block * column.row_bytes
    shard, index_size = np.fromfile(path, np.uint8), index_bytes(column)
    if len(shard) < index_size:
        raise CorruptError(f"{path} is cut short: it has {len(shard):,} bytes")
    rows, done = np.zeros((blocks, block_bytes), np.uint8), np.zeros(blocks, np.int64)
    coder = Coder(column.codec, encodes=False)
    _decode(coder.address, address(shard), len(shard), blocks, block_bytes, (address(rows), address(done)))
    intact, sizes = done > 0, shard[: index_size - 4].view(np.int64)[1::2]
    rows[~intact & (sizes != -1)] = 0
    sound = (
        checksum(shard[: index_size - 4]) == shard[index_size - 4 : index_size].view(np.uint32)[0]
        and (intact == (sizes != -1)).all()
        and index_size + sizes[intact].sum() == len(shard)
    )
    return rows.ravel(), intact, bool(sound)
