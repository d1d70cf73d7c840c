"""Decodes groups of video packets, with FFmpeg's decoders, which are kept from one batch to the next."""

import contextlib
import os
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from mmreplay.errors import MissingLibraryError
from mmreplay.media import units
from mmreplay.media.groups import Group, Packet, Settings
from mmreplay.system import threads
from mmreplay.system.optional import require

STRICT = {"err_detect": "crccheck+explode", "max_pixels": str((256 << 20) // 3)}
_DECODERS = {"av1": "libdav1d"}  # FFmpeg's own needs a graphics card
_FEW_PACKETS = 4
_SPARE_DECODERS = 8  # beyond one for each thread, so that several cameras each keep theirs


class Converter:
    """Turns decoded frames into arrays: RGB, or the first plane as it is where `out` has one channel."""

    def __init__(self) -> None:
        av = require("av", "video")
        self._reformatter = av.video.reformatter.VideoReformatter()
        # From 17 on it starts threads unless told not to, and a forked child would wait for them for ever.
        self._options = {"threads": 1} if int(av.__version__.partition(".")[0]) >= 17 else {}

    def fill(self, frame: Any, out: np.ndarray) -> None:
        """Raises ValueError if the frame does not fit."""
        is_deep = frame.format.components[0].bits > 8
        if (frame.height, frame.width) != out.shape[:2] or is_deep != (out.itemsize > 1):
            raise ValueError("the video changes its size or its bits")
        if out.shape[2] == 3:  # converting depth would scale its values, which are measurements
            frame = self._reformatter.reformat(
                frame, format="rgb48le" if is_deep else "rgb24", **self._options
            )
        plane, dtype = frame.planes[0], out.dtype.newbyteorder(">" if frame.format.is_big_endian else "<")
        lines = np.frombuffer(plane, dtype).reshape(-1, plane.line_size // out.itemsize)
        out.reshape(len(out), -1)[...] = lines[: len(out), : out[0].size]


class Decoder:
    """For one thread at a time. It stays where it got to, so reading on in a group repeats no work."""

    def __init__(self, settings: Settings, is_lenient: bool) -> None:
        self._av = av = require("av", "video")
        self.settings, self.is_lenient, self._converter = settings, is_lenient, Converter()
        name = _DECODERS.get(settings.codec, settings.codec)
        if name not in av.codecs_available:  # which says nothing against the packets
            raise MissingLibraryError(
                f"this build of PyAV lacks the decoder {name}; PyPI's has it", name="av"
            )
        self._context = context = av.CodecContext.create(name, "r")
        context.width, context.height, context.thread_count = settings.width, settings.height, 1
        context.color_range, context.colorspace, context.color_primaries, context.color_trc = settings.colors
        context.extradata, options = settings.extradata or None, dict(STRICT)
        if settings.codec == "h264":  # unless it is strict, it guesses the frames' order, and may drop one
            options["strict"] = str(int(settings.is_reordered))
        if is_lenient:
            options["err_detect"] = "crccheck"
        context.options = options
        self._group: Group | None = None
        self._packets: list[Packet] = []
        self._latest: Any = None
        self._frames: Iterator[Any] = iter(())
        self._wanted, self._skipped = 0, set[int]()

    @property
    def has_little_to_lose(self) -> bool:
        return self._latest is None or len(self._packets) <= _FEW_PACKETS

    def is_on_the_way(self, group: Group, index: int) -> bool:
        return self._latest is not None and self._latest.pts <= index and group == self._group

    def frame(self, group: Group, index: int) -> Any:
        """Raises ValueError or one of FFmpeg's errors if the packets do not give it."""
        if group != self._group:
            self._group, self._packets, self._latest = group, group.packets, None
        keys = [n for n, packet in enumerate(self._packets) if packet.is_key and packet.order <= index]
        start = max(keys, default=0)
        first = self._packets[start].order
        self._wanted = index
        if self._latest is None or not first - 1 <= self._latest.pts <= index:
            self._frames, self._latest, self._skipped = self._decoded(self._packets[start:]), None, set()
        while self._latest is None or self._latest.pts < index:
            expected = first if self._latest is None else self._latest.pts + 1
            self._latest = frame = next((f for f in self._frames if f.pts is None or f.pts >= expected), None)
            is_sound = frame is not None and frame.pts is not None and not frame.is_corrupt
            if not is_sound or not self._skipped.issuperset(range(expected, self._latest.pts)):
                raise ValueError("a frame is missing or damaged")
        if self._latest.pts != index:
            raise ValueError("a frame is missing")
        return self._latest

    def fill(self, group: Group, index: int, out: np.ndarray) -> None:
        self._converter.fill(self.frame(group, index), out)

    def close(self) -> None:
        """Its pass refers to it, so its frames would otherwise wait for the collector of cycles."""
        self._frames = iter(())

    def _decoded(self, packets: list[Packet]) -> Iterator[Any]:
        """It passes over the frames before the wanted one that no other needs."""
        self._context.flush_buffers()
        for data, order, is_key in packets:
            if (
                order < self._wanted
                and self.settings.codec == "h264"
                and units.is_dispensable(units.split(data))
            ):
                self._skipped.add(order)
                continue
            packet = self._av.Packet(len(data))  # FFmpeg's memory has the padding that decoders read into
            packet.update(data)
            packet.pts, packet.is_keyframe = order, is_key
            yield from self._context.decode(packet)
        yield from self._context.decode(None)


class _Idle:
    """The decoders that no thread is using, oldest first. All of a process's stores share them."""

    def __init__(self) -> None:
        self.lock, self.decoders = threading.Lock(), list[Decoder]()


_idle = _Idle()
os.register_at_fork(after_in_child=_idle.__init__)  # type: ignore[misc]


def _needs_lenience(group: Group) -> bool:
    """H.264's decoder misses earlier frames at a key frame that is no restart, though nothing needs them.

    A lenient one still marks a damaged frame, but not those that build on it and are shown before it.
    """
    if group.settings.codec != "h264":
        return False
    return not all(units.is_restart(units.split(packet.data)) for packet in group.packets if packet.is_key)


@contextlib.contextmanager
def decoder_for(group: Group, index: int) -> Iterator[Decoder]:
    """Lends the decoder that has least to do to reach a frame. After an error it is not used again."""
    room = threads.most_threads() + _SPARE_DECODERS
    kind = group.settings, _needs_lenience(group)
    with _idle.lock:
        fitting = [decoder for decoder in _idle.decoders if (decoder.settings, decoder.is_lenient) == kind]
        near = [decoder for decoder in fitting if decoder.is_on_the_way(group, index)]
        # While there is room, one that is halfway through another camera's group is left to it.
        free = [decoder for decoder in fitting if decoder.has_little_to_lose]
        found = near[-1:] or free[-1:] or fitting[: len(_idle.decoders) >= room]
        for decoder in found:
            _idle.decoders.remove(decoder)
    decoder = found[0] if found else Decoder(*kind)
    try:
        yield decoder
    except BaseException:
        decoder.close()
        raise
    with _idle.lock:
        _idle.decoders.append(decoder)
        for old in _idle.decoders[:-room]:
            old.close()
        del _idle.decoders[:-room]


def pixel_format(group: Group) -> str:
    """FFmpeg's name for the pixels that a group's video holds."""
    index = group.packets[0].order
    with decoder_for(group, index) as decoder:
        return str(decoder.frame(group, index).format.name)
