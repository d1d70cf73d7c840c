"""Observations as RGB pictures, whatever their layout and dtype."""

import io
from typing import Any

import numpy as np

from mmreplay.buffer import BufferView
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


def pictures(buffer: BufferView, leaf: Leaf, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The steps' positions in their episode, and their newest frames as uint8 [step, row, column, RGB]."""
    pieces = [
        (batch["t"], thinned(newest(look_up(batch, leaf.path), leaf), _LONGEST_SIDE))
        for batch in fetch(buffer, ids, [leaf], leaf.path, "t")
    ]
    if not pieces:
        raise GoneError("the episode was evicted")
    times, frames = map(np.concatenate, zip(*pieces, strict=True))
    return times, in_colour(frames, leaf)


def has_rows(leaf: Leaf) -> bool:
    return sum(length > 1 for length in leaf.shape) >= 2


def is_photo(leaf: Leaf) -> bool:
    """Whether its values are shown as they are."""
    return leaf.dtype == np.uint8 and np.max(leaf.bounds()[1]) == 255


def newest(values: np.ndarray, leaf: Leaf) -> np.ndarray:
    """Each step's newest frame as [step, row, column, plane], with 1, 3 or 4 planes. It copies nothing."""
    while values.ndim > 3 and 1 in values.shape[1:]:
        values = values.squeeze(values.shape.index(1, 1))
    while values.ndim > 4:
        values = values[:, -1]
    if values.ndim == 3:
        values = values[..., None]
    elif values.shape[3] >= values.shape[1]:
        values = np.moveaxis(values, 1, 3)
    planes = values.shape[3]
    kept = 1 if planes == leaf.stack else 4 if planes == 4 else 3 if planes % 3 == 0 else 1
    return values[..., -kept:]


def without_alpha(frames: np.ndarray) -> np.ndarray:
    """The shape cannot tell RGBA from a stack of four, but only an alpha plane is flat."""
    if frames.shape[3] < 4:
        return frames
    return frames[..., :3] if (frames[..., 3] == frames[0, 0, 0, 3]).all() else frames[..., 3:]


def thinned(frames: np.ndarray, longest: int) -> np.ndarray:
    stride = -(-max(frames.shape[1:3]) // longest)
    return frames[:, ::stride, ::stride].copy()


def in_colour(frames: np.ndarray, leaf: Leaf) -> np.ndarray:
    """The result of `newest` as uint8 RGB."""
    frames = without_alpha(frames)
    shape = (*frames.shape[:3], 3)
    if is_photo(leaf):
        return np.broadcast_to(frames, shape).copy()
    return _stretched(frames, np.empty(shape, np.uint8))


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
