"""Memory for batches, which is used again once nothing refers to it.

The allocator hands large blocks back to the system, and the page faults of the next batch then cost several
times more than filling it.
"""

import math
import weakref
from collections.abc import Callable

import numpy as np

LEAST_BATCH_BYTES = 128 << 10  # the allocator keeps the memory of a smaller batch by itself
_LEAST_BYTES = 16 << 10
_MOST_BYTES = 128 << 20  # in all
_MOST_BLOCKS = 256


class _Block:
    def __init__(self, size: int) -> None:
        self.bytes = np.empty(size, np.uint8).data
        self.user: Callable[[], object] = lambda: None  # a weak reference to the array that lies in it


class BatchMemory:
    """For one thread at a time."""

    def __init__(self) -> None:
        self._blocks: dict[int, list[_Block]] = {}  # by size
        self._bytes = self._count = 0

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        count = math.prod(shape)
        size = count * dtype.itemsize
        if not _LEAST_BYTES <= size <= _MOST_BYTES // 2:
            return np.empty(shape, dtype)
        size += -size % (1 << size.bit_length() - 4)  # so that batches of about the same size share blocks
        for block in self._blocks.get(size, ()):
            if block.user() is None:
                break
        else:
            block = self._new_block(size)
        # Its base is no array, so numpy makes it the base of all its views, and it lives as long as any.
        flat = np.frombuffer(block.bytes, dtype, count)
        block.user = weakref.ref(flat)
        return flat.reshape(shape)

    def _new_block(self, size: int) -> _Block:
        if self._bytes + size > _MOST_BYTES or self._count >= _MOST_BLOCKS:
            self.close()
        block = _Block(size)
        self._blocks.setdefault(size, []).append(block)
        self._bytes, self._count = self._bytes + size, self._count + 1
        return block

    def close(self) -> None:
        """Blocks that are in use go with their arrays."""
        self._blocks, self._bytes, self._count = {}, 0, 0
