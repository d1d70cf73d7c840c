"""Observations as RGB pictures, whatever their layout and dtype."""

import io
from typing import Any

import numpy as np

from mmreplay.buffer import ReplayBuffer
from mmreplay.errors import GoneError
from mmreplay.layout.leaves import Leaf
from mmreplay.reporting.histograms import drawable
from mmreplay.reporting.reading import fetch
from mmreplay.schema.trees import look_up
from mmreplay.system.optional import require

_LONGEST_SIDE = 512
_NOT_FINITE = (255, 0, 255)


def evenly(ids: np.ndarray, count: int) -> np.ndarray:
    """Up to `count` of them, from the first to the last."""
    return ids[np.linspace(0, len(ids) - 1, min(count, len(ids))).round().astype(np.int64)]


def pictures(buffer: ReplayBuffer, leaf: Leaf, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The steps' positions in their episode, and their newest frames as uint8 [step, row, column, RGB]."""
    pieces = [
        (batch["t"], _newest(look_up(batch, leaf.path), leaf.stack))
        for batch in fetch(buffer, ids, [leaf], leaf.path, "t")
    ]
    if not pieces:
        raise GoneError("the episode was evicted")
    times, planes = map(np.concatenate, zip(*pieces, strict=True))
    if planes.shape[1] == 4:
        # The shape cannot tell RGBA from a stack of four, but only an alpha plane is flat.
        planes = planes[:, :3] if (planes[:, 3] == planes[0, 3, 0, 0]).all() else planes[:, 3:]
    values = np.moveaxis(planes, 1, -1)
    shape = (*values.shape[:3], 3)
    if leaf.dtype == np.uint8 and np.max(leaf.bounds()[1]) == 255:
        return times, np.broadcast_to(values, shape).copy()
    return times, _stretched(values, np.empty(shape, np.uint8))


def _newest(values: np.ndarray, stack: int) -> np.ndarray:
    """As [step, plane, row, column], with 1, 3 or 4 planes."""
    while values.ndim > 3 and 1 in values.shape[1:]:
        values = values.squeeze(values.shape.index(1, 1))
    while values.ndim > 4:
        values = values[:, -1]
    if values.ndim == 3:
        values = values[:, None]
    elif values.shape[3] < values.shape[1]:
        values = np.moveaxis(values, 3, 1)
    planes = values.shape[1]
    kept = 4 if planes == 4 else 3 if planes % 3 == 0 and planes != stack else 1
    stride = -(-max(values.shape[2:]) // _LONGEST_SIDE)
    return values[:, -kept:, ::stride, ::stride].copy()


def _stretched(values: np.ndarray, out: np.ndarray) -> np.ndarray:
    """One scale for all the frames, so that they compare."""
    low, high = np.inf, -np.inf
    for frame in values:
        numbers = frame.astype(np.float64)
        numbers = numbers[drawable(numbers)]
        low, high = numbers.min(initial=low), numbers.max(initial=high)
    low, span = (low, high - low) if high > low else (0.0, 1.0)
    for frame, target in zip(values, out, strict=True):
        numbers = frame.astype(np.float64)
        kept = drawable(numbers)
        target[:] = ((np.where(kept, numbers, low) - low) / span * 255).clip(0, 255).round()
        target[~kept.all(axis=-1)] = _NOT_FINITE
    return out


def encoded(frames: np.ndarray, kind: str, **options: Any) -> bytes:
    """A file of Pillow's format `kind`. With several frames it is an animation."""
    first, *rest = map(require("PIL.Image", "plot").fromarray, frames)
    file = io.BytesIO()
    first.save(file, kind, save_all=bool(rest), append_images=rest, **options)
    return file.getvalue()
