"""Memory for batches, which is used again once nothing refers to it.

The allocator hands large blocks back to the system, and the page faults of the next batch then cost several
times more than filling it.
"""

import functools
import math
import sys
from collections.abc import Callable

import numpy as np

LEAST_BATCH_BYTES = 128 << 10  # the allocator keeps the memory of a smaller batch by itself
_LEAST_BYTES = 16 << 10
_MOST_BYTES = 128 << 20  # in all
_MOST_BLOCKS = 256


def _count_references(blocks: list[np.ndarray], index: int) -> int:
    return sys.getrefcount(blocks[index])


# Every array in a block, and every view of such an array, has the block as its base and so counts.
_UNUSED = _count_references([np.empty(0)], 0)


class BatchMemory:
    """For one thread at a time."""

    def __init__(self) -> None:
        self._blocks: dict[int, list[np.ndarray]] = {}  # by size
        self._bytes = self._count = 0

    def maker(self, shape: tuple[int, ...], dtype: np.dtype) -> Callable[[], np.ndarray]:
        """A function that does what `np.empty(shape, dtype)` would."""
        size = math.prod(shape) * dtype.itemsize
        if not _LEAST_BYTES <= size <= _MOST_BYTES // 2:
            return functools.partial(np.empty, shape, dtype)
        size += -size % (1 << size.bit_length() - 4)  # so that batches of about the same size share blocks
        return functools.partial(self._take, size, shape, dtype)

    def _take(self, size: int, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        blocks = self._blocks.get(size, [])
        for index in range(len(blocks)):
            if _count_references(blocks, index) == _UNUSED:
                return np.ndarray(shape, dtype, blocks[index])
        if self._bytes + size > _MOST_BYTES or self._count >= _MOST_BLOCKS:
            self.close()
        block = np.empty(size, np.uint8)
        self._blocks.setdefault(size, []).append(block)
        self._bytes, self._count = self._bytes + size, self._count + 1
        return np.ndarray(shape, dtype, block)

    def close(self) -> None:
        """Forgets its blocks. Those that are in use live on as long as their arrays."""
        self._blocks, self._bytes, self._count = {}, 0, 0
