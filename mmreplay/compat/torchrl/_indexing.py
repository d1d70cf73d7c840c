"""TorchRL's indices as the slots and environments of a ring."""

import math
from typing import Any

import numpy as np
import torch

from mmreplay.compat._ring import Ring


def ids_at(ring: Ring, env_shape: tuple[int, ...], index: Any) -> np.ndarray | None:
    """The steps that `index` names among the filled slots. None if it reaches into the rows themselves."""
    shape = (ring.size, *env_shape)
    parts = tuple(map(_plain, index if isinstance(index, tuple) else (index,)))
    if any(part is None for part in parts) or len(parts) > len(shape):
        return None
    if len(parts) == len(shape) and all(_is_integers(part) for part in parts):
        # Samplers come this way, which costs nothing for the rows that they pass over.
        slots, *envs = (_in_range(part, length) for part, length in zip(parts, shape, strict=True))
        return np.asarray(ring.ids(slots, np.ravel_multi_index(tuple(envs), env_shape) if envs else 0))
    if not env_shape and parts and isinstance(parts[0], slice):
        return ring.ids(np.arange(*parts[0].indices(shape[0])))
    places = np.arange(math.prod(shape)).reshape(shape)[parts]
    return np.asarray(ring.ids(places // ring.envs, places % ring.envs))


def slots_of(cursor: Any, slots: int) -> np.ndarray | None:
    """The slots that a write names, if it names whole ones."""
    part = None if isinstance(cursor, tuple) else _plain(cursor)
    if isinstance(part, slice):
        return np.arange(*part.indices(slots))
    return part if part is not None and _is_integers(part) and part.ndim <= 1 else None


def _plain(part: Any) -> Any:
    if isinstance(part, slice):
        return part
    array = part.numpy(force=True) if isinstance(part, torch.Tensor) else np.asarray(part)
    if isinstance(part, list | range) and not array.size:
        return array.astype(np.int64)
    return array if array.dtype.kind in "iu" or (array.dtype == bool and array.ndim == 1) else None


def _is_integers(part: Any) -> bool:
    return isinstance(part, np.ndarray) and part.dtype.kind in "iu"


def _in_range(indices: np.ndarray, length: int) -> np.ndarray:
    if not indices.size:
        return indices
    low, high = int(indices.min()), int(indices.max())
    if low < -length or high >= length:
        raise IndexError(f"index {high if high >= length else low} is out of bounds for {length} stored rows")
    return indices.astype(np.int64) % length if low < 0 else indices
