"""Values as JPEG files, through libjpeg-turbo. A stack has a file for each of its pictures."""

import math
from typing import Any

import numpy as np

from mmreplay.media.groups import IMAGE, JPEG, Frame, Group, Packet, Settings
from mmreplay.system.optional import require


def library() -> Any:
    return require("simplejpeg", "images")


def _pictures(value: np.ndarray) -> np.ndarray:
    """A view of a C-ordered value as (picture, height, width, channel). See `Field.is_picture`."""
    if value.shape[-1] in (1, 3):
        return value.reshape(-1, *value.shape[-3:])
    channels = 3 if value.ndim > 2 and value.shape[-3] % 3 == 0 else 1
    return value.reshape(-1, channels, *value.shape[-2:]).transpose(0, 2, 3, 1)


def encode(value: np.ndarray, quality: int) -> Frame:
    pictures = _pictures(value)
    space = "RGB" if pictures.shape[-1] == 3 else "GRAY"
    # Three planes may be a stack of grey frames, which would blur if they were taken for colours.
    sampling = "Gray" if space == "GRAY" else "420" if value.shape[-1] == 3 else "444"
    files = [library().encode_jpeg(np.ascontiguousarray(p), quality, space, sampling) for p in pictures]
    return Frame(Group.of(Settings(JPEG, quality=quality), list(map(Packet, files))))


def decode(group: Group, out: np.ndarray) -> None:
    for packet, picture in zip(group.packets, _pictures(out), strict=True):
        decode_file(packet.data, picture)


def fits(data: bytes, shape: tuple[int, ...]) -> bool:
    """Whether a file is a JPEG that gives this (height, width, channels) with nothing lost."""
    if not data.startswith(b"\xff\xd8"):
        return False
    height, width, space, _ = library().decode_jpeg_header(data, strict=False)
    channels = {"Gray": (1, 3), "YCbCr": (3,), "RGB": (3,)}.get(space, ())
    return (height, width) == shape[:2] and shape[2] in channels


def decode_file(data: bytes, out: np.ndarray) -> None:
    """Raises ValueError if the file is damaged, or does not fill `out`."""
    if not fits(data, out.shape):
        raise ValueError(f"it is no JPEG of the shape {out.shape}")
    space = "RGB" if out.shape[2] == 3 else "GRAY"
    if out.flags.c_contiguous:
        library().decode_jpeg(data, space, buffer=out)
    else:
        out[...] = library().decode_jpeg(data, space)


def quality_of(group: Group) -> float:
    """A dataset's JPEG counts as of the default quality, so only a lower one encodes it again."""
    if group.settings.codec == IMAGE and group.packets[0].data.startswith(b"\xff\xd8"):
        return 90
    return group.settings.quality or math.inf
