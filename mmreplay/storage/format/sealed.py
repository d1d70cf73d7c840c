"""Sealed files, which Zarr calls shards: their blocks of rows are compressed and checksummed one by one."""

from pathlib import Path

import numpy as np

from mmreplay.errors import CorruptError
from mmreplay.kernels.blocks.coding import decode_blocks, encode_blocks
from mmreplay.kernels.checksums import checksum
from mmreplay.layout.columns import Column


def index_bytes(column: Column) -> int:
    return 16 * (column.rows // column.block) + 4


def encode(
    column: Column, rows: np.ndarray, wanted: np.ndarray, *, hard: bool = False, least_gain: int = 1
) -> np.ndarray:
    """The sealed form of a chunk's bytes, with the blocks that `wanted` marks.

    A block that LZ4 shrinks by less than the factor `least_gain` stays as it is.
    """
    if wanted.shape != (column.rows // column.block,):
        raise IndexError("each block must be marked")
    return encode_blocks(column.codec, rows, wanted, column.block, column.row_bytes, hard, least_gain)


def has_sound_index(column: Column, file: np.ndarray) -> bool:
    end = index_bytes(column) - 4
    return bool(checksum(file[:end]) == file[end : end + 4].view(np.uint32)[0])


def decode(column: Column, path: Path) -> tuple[np.ndarray, np.ndarray, bool]:
    """A file's bytes decoded, which of its blocks are intact, and whether it is just as it was written."""
    blocks, block_bytes = column.rows // column.block, column.block * column.row_bytes
    file, index_size = np.fromfile(path, np.uint8), index_bytes(column)
    if len(file) < index_size:
        raise CorruptError(f"{path} is cut short: it has {len(file):,} bytes")
    rows, intact = decode_blocks(column.codec, file, blocks, block_bytes)
    sizes = file[: index_size - 4].view(np.int64)[1::2]
    rows[~intact & (sizes != -1)] = 0
    sound = (
        has_sound_index(column, file)
        and (intact == (sizes != -1)).all()
        and index_size + sizes[intact].sum() == len(file)
    )
    return rows.ravel(), intact, bool(sound)
