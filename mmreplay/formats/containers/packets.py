"""A video's packets, sorted into groups that decode alone."""

import itertools
import os
import re
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np

from mmreplay.errors import DatasetError
from mmreplay.formats.reading import MOST_BYTES
from mmreplay.layout import planning
from mmreplay.media import units
from mmreplay.media.groups import VIDEO_CODECS, Frame, Group, Packet, Settings, as_array

_ENTRY = np.dtype(
    [
        ("tick", np.int64),
        ("size", np.int64),
        ("position", np.int64),
        ("is_key", bool),
        ("is_shown", bool),
        ("has_changed", bool),
    ]
)
_NO_TICK = np.iinfo(np.int64).min
_FAR = 256  # packets ahead, beyond which seeking is cheaper than reading on
_MOST_REPEATED, _ENOUGH_BYTES = 0.02, 4 << 20
_HEVC_MESSAGES = (39, 40)


class Packets:
    """A tick is a frame's time in its stream's units. A packet's place is that in the order of decoding."""

    def __init__(self, file: BinaryIO, container: Any, stream: Any, name: str) -> None:
        self._file, self._is_mp4 = file, "mp4" in container.format.name
        self._container, self._stream, self._name = container, stream, name
        context = stream.codec_context
        entries = _described(self._demux(), context.codec.canonical_name, context.extradata or b"")
        self._all = every = np.fromiter(entries, _ENTRY)
        self.ticks = np.unique(every["tick"][every["is_shown"] & (every["tick"] != _NO_TICK)])
        self.mean_bytes = int(every["size"].sum()) // max(1, len(every))
        self.settings = _settings(stream.codec_context, bool((np.diff(every["tick"]) < 0).any()))
        # AVI has no times of showing, so those of frames that come out of order would be guesses.
        is_timed = not (container.format.name == "avi" and stream.codec_context.has_b_frames)
        is_plain = is_timed and not (self._is_mp4 and _has_several_extradata(file))
        self._spans = _spans(every) if self.settings.codec in VIDEO_CODECS and is_plain else []
        self.keys = every["tick"][every["is_key"] & every["is_shown"]].tolist()
        self._key_ticks = every["tick"][[start for start, _ in self._spans]]  # with which groups begin
        self._place, self._latest = len(every), (-1, Group(b""))

    def _demux(self) -> Iterator[Any]:
        for packet in self._container.demux(self._stream):
            if packet.is_corrupt:
                raise DatasetError(f"{self._name} is damaged: a packet is cut short")
            if packet.size:
                yield packet

    def can_be_kept(self, frame_bytes: int) -> bool:
        """Whether there are groups, and a store of such frames has room for each."""
        ends = np.r_[0, np.cumsum(self._all["size"] + 8)] if self._spans else []
        room = planning.most_group_bytes(frame_bytes) - len(self.settings.extradata) - 64
        return bool(self._spans) and all(ends[end] - ends[start] <= room for start, end in self._spans)

    def frames(self, ticks: Any) -> np.ndarray:
        frames, ticks = [], np.asarray(ticks)
        numbers = np.searchsorted(self._key_ticks, ticks, "right") - 1
        for number, tick in zip(numbers.tolist(), ticks.tolist(), strict=True):
            if number != self._latest[0]:
                self._latest = number, self._group(*self._spans[number])
            frames.append(Frame(self._latest[1], self._orders[tick]))
        return as_array(frames)

    def _group(self, start: int, end: int) -> Group:
        entries = self._all[start:end]
        ticks = entries["tick"].tolist()
        self._orders = {tick: order for order, tick in enumerate(sorted(ticks))}
        data = self._read(entries) if self._is_mp4 else self._demuxed(start, end)
        packets = list(map(Packet, data, map(self._orders.__getitem__, ticks), entries["is_key"].tolist()))
        group = Group.of(
            self.settings._replace(has_own_parameters=bool(self._all["has_changed"][start])), packets
        )
        group.origin = self._name
        return group

    def _read(self, entries: np.ndarray) -> list[bytes]:
        """In an MP4 file, a packet lies at its position just as it is."""
        data = [
            os.pread(self._file.fileno(), size, at) for size, at in entries[["size", "position"]].tolist()
        ]
        if sum(map(len, data)) != entries["size"].sum():
            raise DatasetError(f"{self._name} is damaged: a packet is cut short")
        return data

    def _demuxed(self, start: int, end: int) -> list[bytes]:
        if not self._place <= start <= self._place + _FAR:
            self._seek(start)
        packets = list(itertools.islice(self._reading, start - self._place, end - self._place))
        if [packet.pts for packet in packets] != self._all["tick"][start:end].tolist():
            raise DatasetError(f"{self._name} is damaged: its packets differ each time it is read")
        self._place = end
        return list(map(bytes, packets))

    def _seek(self, start: int) -> None:
        """Goes to that packet or an earlier one. An index of decoding times can lead to a later one."""
        ticks = self._all["tick"]
        for place in (start, max(0, start - _FAR), 0):
            self._container.seek(int(ticks[place]), stream=self._stream)
            reading = self._demux()
            first = next(reading, None)
            if first is not None and len(found := np.flatnonzero(ticks[: start + 1] == first.pts)):
                self._reading, self._place = itertools.chain([first], reading), int(found[0])
                return
        raise DatasetError(f"{self._name} is damaged: its index does not lead to its key frames")


def _described(packets: Iterator[Any], codec: str, extradata: bytes) -> Iterator[tuple[Any, ...]]:
    """An entry for each packet. Decoding cannot begin at every one that is marked as a key frame."""
    has_changed = False  # the parameters in force are not those of the extradata
    for packet in packets:
        is_key = packet.is_keyframe
        if is_key and codec in ("h264", "hevc"):
            parts = units.split(bytes(packet))
            if own := units.parameters(codec, parts):
                has_changed = any(unit not in extradata for unit in own)
            # H.264 also marks where a gradual refresh begins.
            is_key = (bool(own) or not has_changed) and (codec != "h264" or units.is_intra(parts))
        tick = _NO_TICK if packet.pts is None else packet.pts
        yield tick, packet.size, packet.pos or 0, is_key, not packet.is_discard, has_changed


def _has_several_extradata(file: BinaryIO) -> bool:
    """An MP4 file that was joined from two encodings may describe each, and the demuxer switches unseen."""
    at = 0
    while len(start := os.pread(file.fileno(), 16, at)) == 16:
        size = int.from_bytes(start[8:] if start[:4] == b"\0\0\0\1" else start[:4])
        if start[4:8] == b"moov":
            index = os.pread(file.fileno(), min(size or MOST_BYTES, MOST_BYTES), at)
            return re.search(b"stsd\0{7}[^\0\1]", index) is not None
        if not 8 <= size < 1 << 60:
            break
        at += size
    return False


def _spans(packets: np.ndarray) -> list[tuple[int, int]]:
    """The first and the end place of each group, or nothing if the packets do not fall into groups.

    Frames that follow a key frame but are shown before it need the frames before it too. So their group goes
    on past that key frame, which the next one repeats. Such groups are made long, lest that waste much room.
    """
    ticks, keys = packets["tick"], np.flatnonzero(packets["is_key"])
    if not len(keys) or keys[0] or ticks.min() == _NO_TICK or len(np.unique(ticks)) < len(ticks):
        return []
    latest = np.cumsum(packets["is_key"]) - 1
    is_leading = ticks < ticks[keys][latest]
    is_in_order = (np.maximum.accumulate(ticks)[keys] == ticks[keys]).all() and (
        ticks[latest > 0] > ticks[keys][latest[latest > 0] - 1]
    ).all()
    if not is_in_order or (is_leading & packets["is_shown"] & (latest == 0)).any():
        return []
    reaches = keys.copy()  # for each key frame, where the group before it would end
    reaches[latest[is_leading]] = np.flatnonzero(is_leading) + 1
    sums, spans, start = np.r_[0, np.cumsum(packets["size"])].tolist(), [], 0
    for key, reach in zip(keys[1:].tolist(), reaches[1:].tolist(), strict=True):
        size = sums[key] - sums[start]
        if sums[reach] - sums[key] <= _MOST_REPEATED * size or size >= _ENOUGH_BYTES:
            spans.append((start, reach))
            start = key
    return [*spans, (start, len(packets))]


def _settings(context: Any, is_reordered: bool) -> Settings:
    codec, extradata = context.codec.canonical_name, context.extradata or b""
    colors = (context.color_range, context.colorspace, context.color_primaries, context.color_trc)
    extradata = _without_messages(extradata) if codec == "hevc" else extradata
    return Settings(codec, extradata, context.width, context.height, tuple(map(int, colors)), is_reordered)


def _without_messages(record: bytes) -> bytes:
    """x265 puts kilobytes of text about itself among the parameters, which each group would repeat."""
    if len(record) < 23 or record[0] != 1:
        return record
    arrays, end = [], 23
    for _ in range(record[22]):
        start, end = end, end + 3
        for _ in range(int.from_bytes(record[start + 1 : end])):
            end += 2 + int.from_bytes(record[end : end + 2])
        if end > len(record):
            return record
        if record[start] & 63 not in _HEVC_MESSAGES:
            arrays.append(record[start:end])
    return b"".join([record[:22], bytes([len(arrays)]), *arrays])
