"""Two conversions on the way into a store, as kernels: on a few rows, numpy takes ten times as long."""

import numpy as np

from mmreplay.kernels.addresses import Arrays, arrays_of
from mmreplay.kernels.compiling import kernel
from mmreplay.kernels.native import array_data, get_f64, get_u8, put_8, store_f32
from mmreplay.layout.rows import IS_LAST, TERMINATED, TRUNCATED

LARGEST_FLOAT32 = float(np.finfo(np.float32).max)


def ending_flags(terminated: np.ndarray, truncated: np.ndarray, shared: int) -> np.ndarray:
    """Each row's flags, with `shared` among them. Takes flat, contiguous bool arrays of one length."""
    arrays = terminated, truncated, np.empty(len(terminated), np.uint8)
    _pack_endings(arrays_of(arrays), len(terminated), shared)
    return arrays[2]


def narrowed(values: np.ndarray) -> np.ndarray | None:
    """Contiguous float64 as float32, or None if a value is NaN or too large."""
    arrays = values, np.empty(values.shape, np.float32)
    return arrays[1] if _narrow(arrays_of(arrays), values.size) == values.size else None


@kernel
def _pack_endings(arrays: Arrays, count: int, shared: int) -> None:
    """Reads `terminated` and `truncated` from the first two arrays, and writes flags to the third."""
    for row in range(count):
        terminated = (TERMINATED | IS_LAST) * (get_u8(array_data(arrays, 0), row) != 0)
        truncated = (TRUNCATED | IS_LAST) * (get_u8(array_data(arrays, 1), row) != 0)
        put_8(array_data(arrays, 2), row, shared | terminated | truncated)


@kernel
def _narrow(arrays: Arrays, count: int) -> int:
    """Copies float64 from the first array to the second as float32. Returns how far it got."""
    source, target = array_data(arrays, 0), array_data(arrays, 1)
    for index in range(count):
        if not abs(get_f64(source, index)) <= LARGEST_FLOAT32:
            return index
        store_f32(target + 4 * index, get_f64(source, index))
    return count
