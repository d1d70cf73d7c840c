"""An MP4 file of frames at a fixed rate, of which some come as packets and others have to be encoded.

Every key frame carries the headers that decode it, so that packets of several encoders can follow each other.
"""

import os
import sys
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mmreplay.media.groups import Packet
from mmreplay.system.optional import require

# Each has a key frame in every two, as LeRobot does to read at random, and puts no frames out of order.
_X265 = "log-level=none:bframes=0:open-gop=0:repeat-headers=1:info=0"
ENCODERS = {
    "h264": ("libx264", {"crf": "18", "preset": "veryfast"}),
    "hevc": ("libx265", {"crf": "18", "preset": "veryfast", "x265-params": _X265}),
    "av1": ("libsvtav1", {"crf": "18", "preset": "10"}),
    "vp9": ("libvpx-vp9", {"crf": "18", "cpu-used": "5", "lag-in-frames": "0"}),
    "mpeg4": ("mpeg4", {"qmin": "2", "qmax": "2"}),
}
_LOSSLESS = {"preset": "veryfast", "x265-params": f"{_X265}:lossless=1"}
_UNSPECIFIED = 2


class Form(NamedTuple):
    """What all frames of a file have in common."""

    codec: str
    pixel_format: str
    colors: tuple[int, ...] = (
        0,
        _UNSPECIFIED,
        _UNSPECIFIED,
        _UNSPECIFIED,
    )  # range, matrix, primaries, transfer
    delay: int = 0  # by how many frames a packet may come after its frame's turn


def can_encode(form: Form) -> bool:
    av, name = require("av", "video"), ENCODERS[form.codec][0]
    formats = av.Codec(name, "w").video_formats if name in av.codecs_available else ()
    return form.pixel_format in [each.name for each in formats]


def open_encoder(context: Any) -> None:
    """Under root, SVT-AV1 gives the thread that opens it real-time priority for good.

    That thread and every process that it starts would then starve the rest of the machine.
    """
    if sys.platform != "linux" or context.name != "libsvtav1":
        return context.open()
    policy, priority = os.sched_getscheduler(0), os.sched_getparam(0)
    try:
        context.open()
    finally:
        if (os.sched_getscheduler(0), os.sched_getparam(0)) != (policy, priority):
            os.sched_setscheduler(0, policy, priority)


class Mp4:
    def __init__(self, path: Path, form: Form, shape: tuple[int, ...], rate: Fraction) -> None:
        """A `shape` with one channel is depth, whose values are kept exactly."""
        os.environ.setdefault("SVT_LOG", "1")  # that encoder has no other way to be told not to chat
        self._av = require("av", "video")
        self.form, self._shape, self._rate = form, shape, rate
        self.size = self._frames = self._packets = 0
        self._encoder: Any = None
        self._file = self._av.open(str(path), "w", format="mp4")
        self._stream = self._file.add_stream(ENCODERS[form.codec][0], rate)
        # This encoder gets no frame. Without headers of its own, the file takes those of the first packet.
        self._stream.codec_context.flags &= ~self._av.codec.context.Flags.global_header
        self._set_up(self._stream.codec_context)

    def _set_up(self, context: Any) -> None:
        context.height, context.width, channels = self._shape
        context.pix_fmt, context.time_base, context.framerate = (
            self.form.pixel_format,
            1 / self._rate,
            self._rate,
        )
        context.color_range, context.colorspace, context.color_primaries, context.color_trc = self.form.colors
        # An MPEG-4 decoder repeats a frame if the headers stop allowing for B-frames, so ours allow for them
        # too. With key frames alone, none is made.
        is_reordered = self.form.codec == "mpeg4" and self.form.delay > 0
        context.gop_size, context.max_b_frames = (1, 1) if is_reordered else (2, 0)
        context.options = dict(_LOSSLESS if channels == 1 else ENCODERS[self.form.codec][1])
        open_encoder(context)

    def encode(self, picture: Any) -> None:
        """Takes an array, or a decoder's frame of the file's form."""
        if self._encoder is None:
            self._encoder = self._av.CodecContext.create(ENCODERS[self.form.codec][0], "w")
            self._set_up(self._encoder)
        frame = self._frame(picture) if isinstance(picture, np.ndarray) else self._twin(picture)
        frame.pts, frame.time_base = self._frames, 1 / self._rate
        self._frames += 1
        for packet in self._encoder.encode(frame):
            self._mux(bytes(packet), packet.pts, packet.is_keyframe)

    def _twin(self, given: Any) -> Any:
        """The decoder still needs its own frame, whose type would also dictate that of the new one."""
        frame = self._av.VideoFrame(given.width, given.height, given.format.name)
        for planes in zip(given.planes, frame.planes, strict=True):
            old, new = (np.frombuffer(plane, np.uint8).reshape(plane.height, -1) for plane in planes)
            width = min(old.shape[1], new.shape[1])  # each pads its lines in its own way
            new[:, :width] = old[:, :width]
        return frame

    def _frame(self, pixels: np.ndarray) -> Any:
        height, width, channels = self._shape
        if channels == 3:
            kind = "rgb24" if pixels.dtype == np.uint8 else "rgb48le"
            frame = self._av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), kind)
            span, matrix = self.form.colors[:2]
            is_full = span == 2 or self.form.pixel_format.startswith("yuvj")
            return frame.reformat(
                format=self.form.pixel_format, dst_colorspace=matrix, dst_color_range=1 + is_full
            )
        frame = self._av.VideoFrame(width, height, self.form.pixel_format)
        np.frombuffer(frame.planes[0], "<u2").reshape(height, -1)[:, :width] = pixels[..., 0]
        return frame

    def settle(self) -> None:
        """Writes what the encoder holds back. The next frame that it gets is a key frame."""
        encoder, self._encoder = self._encoder, None
        for packet in encoder.encode(None) if encoder else ():
            self._mux(bytes(packet), packet.pts, packet.is_keyframe)

    def copy(self, packets: list[Packet]) -> None:
        """Takes packets that need no others."""
        self.settle()
        for data, order, is_key in packets:
            self._mux(data, self._frames + order, is_key)
        self._frames += len(packets)

    def _mux(self, data: bytes, frame: int, is_key: bool) -> None:
        packet = self._av.Packet(len(data))
        packet.update(data)
        packet.stream, packet.time_base, packet.is_keyframe = self._stream, 1 / self._rate, is_key
        packet.pts, packet.dts, packet.duration = frame, self._packets - self.form.delay, 1
        self._file.mux(packet)
        self._packets, self.size = self._packets + 1, self.size + len(data)

    def close(self) -> None:
        self._file.close()
