"""The frames of a video file, by their time."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from mmreplay.errors import DatasetError
from mmreplay.formats.reading import MOST_BYTES, row_bytes
from mmreplay.system.optional import require

_FAR = 5.0  # seconds ahead, beyond which seeking is cheaper than decoding


class Video:
    """Quick for times that rise. Frames are RGB, but deep greys and depth have one channel."""

    def __init__(self, path: Path, name: str, is_depth: bool = False) -> None:
        av = require("av", "video")
        self.name, self._error = name, av.FFmpegError
        with self._blamed(), contextlib.ExitStack() as stack:
            file = stack.enter_context(path.open("rb"))
            # Left to guess, FFmpeg would also take playlists, and open the files and URLs that they name.
            kind = _container(file.read(12), name)
            file.seek(0)
            limits = {"max_pixels": str(MOST_BYTES // 3)}
            options = {"protocol_whitelist": "none", "enable_drefs": "0", **limits}
            self._container = stack.enter_context(av.open(file, "r", format=kind, options=options))
            if not self._container.streams.video or not self._container.streams.video[0].codec_context:
                raise DatasetError(f"{name} holds no video that can be decoded")
            self._stream = stream = self._container.streams.video[0]
            stream.codec_context.options = {"err_detect": "crccheck+explode", **limits}
            row_bytes(name, (stream.codec_context.height, stream.codec_context.width, 3), np.uint8)
            shown = (packet for packet in self._container.demux(stream) if not packet.is_discard)
            ticks = [packet.pts for packet in shown if packet.pts is not None]
            self.times = np.unique(ticks) * float(stream.time_base)  # of all frames
            self.end: float | None = None  # when the last frame stops being shown
            if stream.duration:
                self.end = float(((stream.start_time or 0) + stream.duration) * stream.time_base)
            elif self._container.duration:
                self.end = self._container.duration / av.time_base
            self._near: list[Any] = []  # the latest two frames
            self._seek(0.0)
            if not self._near:
                raise DatasetError(f"{name} is damaged: it has no frame")
            first = self._near[0]
            self._bits = bits = first.format.components[0].bits
            self._is_plane = (
                bits > 8 and not first.format.is_rgb and (is_depth or len(first.format.components) == 1)
            )
            self.shape = (first.height, first.width, 1 if self._is_plane else 3)
            self.dtype = np.dtype(np.uint8 if bits <= 8 else np.uint16)
            if bits > 16:
                raise DatasetError(f"{name} has {first.format.name} pixels, and at most 16 bits can be read")
            self.close = stack.pop_all().close

    def frames(self, times: np.ndarray, tolerance: float) -> np.ndarray:
        """The frame that is nearest to each time."""
        result = np.empty((len(times), *self.shape), self.dtype)
        with self._blamed():
            for row, time in enumerate(times.tolist()):
                frame = self._nearest(time, tolerance)
                if frame is None or not abs(frame.time - time) <= tolerance:
                    raise DatasetError(f"{self.name} has no frame at {time:.3f} s")
                is_as_deep = frame.format.components[0].bits == self._bits
                if (frame.height, frame.width) != self.shape[:2] or not is_as_deep:
                    raise DatasetError(f"{self.name} changes its size or its bits at {time:.3f} s")
                result[row] = self._pixels(frame)
        return result

    def _pixels(self, frame: Any) -> Any:
        if not self._is_plane:
            return frame.to_ndarray(format="rgb24" if self.dtype == np.uint8 else "rgb48le")
        # Converting would scale the values, which are measurements.
        plane = frame.planes[0]
        values = np.frombuffer(plane, ">u2" if frame.format.is_big_endian else "<u2")
        return values.reshape(-1, plane.line_size // 2, 1)[: frame.height, : frame.width]

    def _nearest(self, time: float, tolerance: float) -> Any:
        position = self._near[0].time if self._near else 0.0
        if time < position - tolerance or time > position + _FAR:
            self._seek(time - tolerance)
        while (not self._near or self._near[-1].time < time) and self._advance():
            pass
        return min(self._near, key=lambda frame: abs(frame.time - time), default=None)

    def _seek(self, time: float) -> None:
        # An index of decoding times can lead to a key frame that is shown after the time asked for.
        for start in (time, time - _FAR, 0.0):
            self._container.seek(int(max(0.0, start) / self._stream.time_base), stream=self._stream)
            self._frames, self._near = self._container.decode(self._stream), []
            if self._advance() and self._near[0].time <= time:
                return

    def _advance(self) -> bool:
        if (frame := next(self._frames, None)) is None:
            return False
        if frame.is_corrupt or frame.time is None:
            raise DatasetError(f"{self.name} has a damaged frame")
        self._near = [*self._near[-1:], frame]
        return True

    @contextlib.contextmanager
    def _blamed(self) -> Iterator[None]:
        try:
            yield
        except self._error as error:
            raise DatasetError(f"{self.name} is damaged: {error.strerror}") from error


def _container(start: bytes, name: str) -> str:
    if start[4:8] in (b"ftyp", b"moov", b"mdat", b"wide", b"free"):
        return "mp4"
    if start[:4] == b"\x1a\x45\xdf\xa3":
        return "matroska"
    if (start[:4], start[8:]) == (b"RIFF", b"AVI "):
        return "avi"
    raise DatasetError(f"{name} is not an MP4, Matroska or AVI video")
