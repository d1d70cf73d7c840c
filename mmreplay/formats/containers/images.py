"""A dataset's image files, as frames that a store keeps as they are."""

from typing import Any

import numpy as np

from mmreplay.formats.reading import row_bytes
from mmreplay.media import images
from mmreplay.media.groups import IMAGE, Frame, Group, Packet, Settings, as_array
from mmreplay.media.images import describe

__all__ = ["decode", "describe", "kept"]


def decode(data: bytes, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """The picture as an array of `shape`, which is (height, width) or (height, width, channels)."""
    row_bytes("an image", shape, dtype)
    images.decode(data, pixels := np.empty(shape, dtype))
    return pixels


def kept(data: bytes, shape: tuple[int, ...], dtype: Any, is_swapped: bool = False) -> np.ndarray:
    """A row of one frame. It is decoded once, so that damage stops the import and not the training."""
    decode(data, shape, dtype)
    return as_array([Frame(Group.of(Settings(IMAGE, is_swapped=is_swapped), [Packet(data)]))])
