"""Turns frames into pixels, in one pass for each group, on all cores."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from mmreplay.errors import CorruptError, MissingLibraryError
from mmreplay.media import images, jpeg, video
from mmreplay.media.groups import IMAGE, JPEG, RAW, Frame, Group
from mmreplay.system import threads
from mmreplay.system.optional import require

_INTRA = 1  # FFmpeg's number for that type of picture
_Targets = dict[int, list[np.ndarray]]  # by a frame's index, the arrays that are to hold it


class Undecodable(CorruptError):
    """A group is as it was stored, but gives no such frame. So the dataset that it came from was damaged."""

    def __init__(self, message: str, group: Group | None = None) -> None:
        super().__init__(message)
        self.group = group


def decode_into(pairs: Iterable[tuple[Frame | None, np.ndarray]]) -> None:
    """Fills each C-ordered array with its frame, or with zeros for None."""
    wanted: dict[tuple[Any, ...], _Targets] = {}
    size = 0
    for frame, out in pairs:
        if frame is None:
            out[...] = 0
        else:
            wanted.setdefault((frame.group, out.shape, out.dtype), {}).setdefault(frame.index, []).append(out)
            size += out.nbytes
    threads.do_all(lambda key: _decode(key[0], wanted[key]), wanted, size)


def decoded(frames: np.ndarray, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """The values of a row of frames."""
    values = np.empty((len(frames), *shape), dtype)
    decode_into(zip(frames, values, strict=True))
    return values


def is_intra(frame: Frame) -> bool:
    """Whether a frame of video decodes, and needs no other."""
    try:
        with video.decoder_for(frame.group, frame.index) as decoder:
            return bool(decoder.frame(frame.group, frame.index).pict_type == _INTRA)
    except (ValueError, require("av", "video").FFmpegError):
        return False


def _decode(group: Group, targets: _Targets) -> None:
    try:
        if group.is_video:
            with video.decoder_for(group, min(targets)) as decoder:
                for index in sorted(targets):
                    decoder.fill(group, index, targets[index][0])
        else:
            for first, *_ in targets.values():
                _decode_still(group, first)
    except (MissingLibraryError, MemoryError):
        raise
    except Exception as error:  # each library has errors of its own
        raise Undecodable(f"its {group.settings.codec} data cannot be decoded: {error}", group) from error
    for first, *others in targets.values():
        for other in others:
            other[...] = first


def _decode_still(group: Group, out: np.ndarray) -> None:
    codec = group.settings.codec
    if codec == JPEG:
        jpeg.decode(group, out)
    elif codec == RAW:
        out[...] = np.frombuffer(group.packets[0].data, out.dtype).reshape(out.shape)
    elif codec == IMAGE:
        images.decode(group.packets[0].data, out)
        if group.settings.is_swapped:
            out[..., 2::-2] = out[..., :3:2].copy()
    else:
        raise ValueError("there is no such codec")
