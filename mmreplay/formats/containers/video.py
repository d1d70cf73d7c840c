"""The frames of a video file, by their time."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from mmreplay.errors import DatasetError
from mmreplay.formats.containers.packets import Packets
from mmreplay.formats.reading import row_bytes
from mmreplay.media import decoding, groups
from mmreplay.media.video import STRICT, Converter
from mmreplay.system.optional import require

_FAR = 5.0  # seconds ahead, beyond which seeking is cheaper than decoding


class Video:
    """Quick for times that rise. Frames are RGB, but deep greys and depth have one channel.

    They stay encoded if the packets fall into groups that decode alone. Otherwise they are decoded here.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    is_kept: bool
    _has_good_keys: bool
    _encoding: tuple[groups.Settings, str]

    def __init__(self, path: Path, name: str, is_depth: bool = False, like: "Video | None" = None) -> None:
        """`like` is another file of the same camera. If it was encoded alike, no frame need be tried."""
        av = require("av", "video")
        self.name, self._error = name, av.FFmpegError
        with self._blamed(), contextlib.ExitStack() as stack:
            file = stack.enter_context(path.open("rb"))
            # Left to guess, FFmpeg would also take playlists, and open the files and URLs that they name.
            kind = _container(file.read(12), name)
            file.seek(0)
            options = {"protocol_whitelist": "none", "enable_drefs": "0", "max_pixels": STRICT["max_pixels"]}
            self._container = stack.enter_context(av.open(file, "r", format=kind, options=options))
            if not self._container.streams.video or not self._container.streams.video[0].codec_context:
                raise DatasetError(f"{name} holds no video that can be decoded")
            self._stream = stream = self._container.streams.video[0]
            stream.codec_context.options = dict(STRICT)
            row_bytes(name, (stream.codec_context.height, stream.codec_context.width, 3), np.uint8)
            self._packets = packets = Packets(file, self._container, stream, name)
            self.times = packets.ticks * float(stream.time_base)  # of all frames
            self.end: float | None = None  # when the last frame stops being shown
            if stream.duration:
                self.end = float(((stream.start_time or 0) + stream.duration) * stream.time_base)
            elif self._container.duration:
                self.end = self._container.duration / av.time_base
            self._near: list[Any] = []  # the latest two frames
            self._converter, self._encoding = Converter(), (packets.settings, stream.codec_context.pix_fmt)
            if like and like._has_good_keys and like._encoding == self._encoding and len(self.times):
                self.shape, self.dtype, self._has_good_keys = like.shape, like.dtype, True
                self.is_kept = packets.can_be_kept(row_bytes(name, self.shape, self.dtype))
            else:
                self._try_frames(is_depth)
            self.close = stack.pop_all().close

    def _try_frames(self, is_depth: bool) -> None:
        self._seek(0.0)
        if not self._near:
            raise DatasetError(f"{self.name} is damaged: it has no frame")
        first = self._near[0]
        bits = first.format.components[0].bits
        if bits > 16:
            raise DatasetError(f"{self.name} has {first.format.name} pixels, and at most 16 bits can be read")
        is_plane = bits > 8 and not first.format.is_rgb and (is_depth or len(first.format.components) == 1)
        self.shape = (first.height, first.width, 1 if is_plane else 3)
        self.dtype = np.dtype(np.uint8 if bits <= 8 else np.uint16)
        pixels, self._near = self._pixels(first), []
        self.is_kept = self._packets.can_be_kept(pixels.nbytes) and self._decodes_alone(first.pts, pixels)
        self._has_good_keys = self.is_kept and len(self._packets.keys) > 1

    def _decodes_alone(self, tick: int, pixels: np.ndarray) -> bool:
        """Whether the first frame comes out as it does from the file, and later key frames are real ones.

        Some muxers mark every frame as one.
        """
        packets = self._packets
        try:
            found = decoding.decoded(packets.frames([tick]), self.shape, self.dtype)
        except decoding.Undecodable:
            return False
        keys = packets.frames(sorted({*packets.keys[1:2], *packets.keys[-1:]}))
        return np.array_equal(found[0], pixels) and all(map(decoding.is_intra, keys))

    @property
    def frame_bytes(self) -> int:
        """About how much memory one of `frames` takes."""
        return self._packets.mean_bytes if self.is_kept else row_bytes(self.name, self.shape, self.dtype)

    def frames(self, times: np.ndarray, tolerance: float) -> np.ndarray:
        """The frame that is nearest to each time."""
        with self._blamed():
            if not self.is_kept:
                return groups.as_array([self._decoded(time, tolerance) for time in times.tolist()])
            nearest = np.searchsorted((self.times[1:] + self.times[:-1]) / 2, times)
            for time in times[~(abs(self.times[nearest] - times) <= tolerance)]:
                raise DatasetError(f"{self.name} has no frame at {time:.3f} s")
            return self._packets.frames(self._packets.ticks[nearest])

    def _decoded(self, time: float, tolerance: float) -> groups.Frame:
        if not self._near or not self._near[0].time - tolerance <= time <= self._near[0].time + _FAR:
            self._seek(time - tolerance)
        while (not self._near or self._near[-1].time < time) and self._advance():
            pass
        frame = min(self._near, key=lambda frame: abs(frame.time - time), default=None)
        if frame is None or not abs(frame.time - time) <= tolerance:
            raise DatasetError(f"{self.name} has no frame at {time:.3f} s")
        return groups.of_pixels(self._pixels(frame))

    def _pixels(self, frame: Any) -> np.ndarray:
        try:
            self._converter.fill(frame, pixels := np.empty(self.shape, self.dtype))
        except ValueError:
            raise DatasetError(f"{self.name} changes its size or its bits at {frame.time:.3f} s") from None
        return pixels

    def _seek(self, time: float) -> None:
        # An index of decoding times can lead to a key frame that is shown after the time asked for.
        for start in (time, time - _FAR, 0.0):
            self._container.seek(int(max(0.0, start) / self._stream.time_base), stream=self._stream)
            self._frames, self._near = self._container.decode(self._stream), []
            with contextlib.suppress(*[self._error] * (start > 0)):  # not all key frames can begin a decoding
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
