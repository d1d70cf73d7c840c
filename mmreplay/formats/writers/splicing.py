"""Finds the packets that can be copied for a series of frames, and makes them fit to follow any others.

A *body* is a key frame and the frames that are shown from it to the next. Its *lead* is the frames that are
decoded after it but shown before it, which need the body before as well. Most videos have no leads.
"""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from mmreplay.media.groups import Frame, Group, Packet
from mmreplay.system.optional import require

_START = b"\0\0\1"  # before each unit of theirs. No unit holds it
_H264_RESTARTS = [_START + bytes([importance << 5 | 5]) for importance in (1, 2, 3)]
_USUAL_DELAYS = {"h264": 2, "hevc": 2, "mpeg4": 1}  # of encoders that may put frames out of order
_HEADER_STARTS = {
    "h264": [_START + bytes([importance << 5 | 7]) for importance in (1, 2, 3)],
    "hevc": [_START + bytes([33 << 1])],
    "mpeg4": [_START + b"\x20"],
}
_HEVC_HEADERS = (32, 33, 34)
_HEVC_CLEAN_ACCESS, _HEVC_BROKEN_LINK = (_START + bytes([kind << 1]) for kind in (21, 16))

# Packets to copy, with their orders from 0, or else frames to encode.
Piece = tuple[list[Packet], list[Frame]]


class _Part(NamedTuple):
    packets: list[Packet]  # from a key frame to the next, in the order of decoding
    is_lead: bool
    frames: int

    def lead(self) -> list[bytes]:
        """The bytes of the key frame and its lead, which two neighbouring groups may both have."""
        return [packet.data for packet in self.packets if packet.order <= self.packets[0].order]


class Splicer:
    """Takes frames one by one and gives them back in pieces. It copies only groups with its `settings`."""

    def __init__(self) -> None:
        self.settings: Any = None
        self.delay = 0  # the most that a packet may have
        self._group: Group | None = None
        self._parts: dict[int, _Part] = {}  # of that group, by their first frames
        self._part: Any = None
        self._waiting: list[Frame] = []  # the frames of that part so far
        self._lead: list[Frame] = []  # a whole one, which waits for its body
        self._lead_bytes: list[bytes] = []
        self._next: tuple[Group, int] | None = None  # the frame that would follow on from what was copied

    def takes(self, frame: Any) -> bool:
        """Whether it is of a group with its settings. Each key frame gets headers, so its own do no harm."""
        if not isinstance(frame, Frame) or self.settings is None:
            return False
        return bool(
            frame.group.settings._replace(has_own_parameters=self.settings.has_own_parameters)
            == self.settings
        )

    def goes_on(self, frame: Any) -> bool:
        """Whether frames that are copied together could lie on both sides of the start of this one."""
        if not isinstance(frame, Frame):
            return False
        if self._waiting:
            return frame.index == self._waiting[-1].index + 1 and frame.group == self._group
        return self._next == (frame.group, frame.index) or (bool(self._lead) and self.takes(frame))

    def add(self, frame: Frame) -> Iterator[Piece]:
        if self._waiting and not self.goes_on(frame):
            yield from self.flush()
        if not self._waiting:
            is_fit = self.takes(frame)
            if is_fit and frame.group != self._group:
                self._group, self._parts = frame.group, _parts(frame.group)
            part = self._parts.get(frame.index) if is_fit else None
            self._part = part if part and _delay(part.packets) <= self.delay else None
        self._waiting.append(frame)
        if self._part is None:
            yield from self.flush()
        elif len(self._waiting) == self._part.frames:
            yield from self._take(self._part, self._next == (frame.group, self._waiting[0].index))

    def _take(self, part: _Part, is_linked: bool) -> Iterator[Piece]:
        """Takes a part of which all frames have come."""
        key, last, codec = part.packets[0], self._waiting[-1], self.settings.codec
        # LeRobot writes leads of one frame, and cannot seek to the frames of longer ones.
        if part.is_lead and is_linked and part.frames == 1:
            self._lead, self._lead_bytes, self._waiting, self._next = self._waiting, part.lead(), [], None
            return
        packets = part.packets
        if part.is_lead or not (self._lead and self._lead_bytes == part.lead()):
            # H.264 and HEVC count their frames on through some key frames. Only HEVC can be told not to.
            is_stuck = (
                codec == "h264" and not is_linked and not any(each in key.data for each in _H264_RESTARTS)
            )
            if part.is_lead or is_stuck:
                yield from self.flush()
                return
            if codec == "hevc":
                key = key._replace(data=key.data.replace(_HEVC_CLEAN_ACCESS, _HEVC_BROKEN_LINK))
            packets = [key, *(packet for packet in packets if packet.order > key.order)]
            yield [], self._lead
        first = min(packet.order for packet in packets)
        self._lead, self._waiting, self._next = [], [], (last.group, last.index + 1)
        yield [packet._replace(order=packet.order - first) for packet in packets], []

    def flush(self) -> Iterator[Piece]:
        """Gives up on the frames that wait."""
        frames, self._lead, self._waiting, self._next = self._lead + self._waiting, [], [], None
        yield [], frames


def delay_of(group: Group) -> int:
    """By how many frames a packet of this group's video may come after its frame's turn.

    LeRobot joins files only if they agree on it, so what the headers allow counts, whether or not it is used.
    """
    packets, declared = _with_headers(group), 0
    if group.settings.codec in _USUAL_DELAYS:
        av = require("av", "video")
        decoder = av.CodecContext.create(group.settings.codec, "r")
        decoder.thread_count, key = 1, av.Packet(len(packets[0].data))
        key.update(packets[0].data)
        decoder.decode(key)
        declared = (decoder.has_b_frames or group.settings.is_reordered) * _USUAL_DELAYS[group.settings.codec]
    return max(declared, _delay(packets))


def _delay(packets: list[Packet]) -> int:
    first = min(packet.order for packet in packets)
    return max(first + number - packet.order for number, packet in enumerate(packets))


def _parts(group: Group) -> dict[int, _Part]:
    packets, parts = _with_headers(group), {}
    starts = [number for number, packet in enumerate(packets) if packet.is_key]
    for start, end in itertools.pairwise([*starts, len(packets)]):
        run = packets[start:end]
        first, key = min(packet.order for packet in run), run[0].order
        if max(packet.order for packet in run) - first == len(run) - 1:
            parts[first] = _Part(run, True, key - first)
            parts[key] = _Part(run, False, len(run) - (key - first))
    return parts


def _with_headers(group: Group) -> list[Packet]:
    """The last header that a decoder saw is the one that counts, so each key frame gets its own.

    Those of AV1 and VP9 have them already. H.264 and HEVC get start codes, as their encoders give them.
    """
    codec, headers = group.settings.codec, group.settings.extradata
    if codec in ("av1", "vp9"):
        return group.packets
    width = 0  # of the length before each unit, where the container had no start codes
    if codec != "mpeg4" and headers[:1] == b"\1":
        width = 1 + (headers[4 if codec == "h264" else 21] & 3)
        headers = b"".join(_START + unit for unit in _headers(codec, headers))
    packets = []
    for data, order, is_key in group.packets:
        if width:
            data = b"".join(_START + unit for unit in _units(data, 0, width, len(data)))
        # Other headers before a key frame's own would make a decoder forget the frames that its lead needs.
        is_bare = is_key and not any(start in data for start in _HEADER_STARTS[codec])
        packets.append(Packet(headers + data if is_bare else data, order, is_key))
    return packets


def _units(data: bytes, at: int, width: int, count: int) -> Iterator[bytes]:
    """At most so many of the units from `at` on, each of which follows its length."""
    for _ in range(count):
        if (start := at + width) >= len(data):
            return
        at = start + int.from_bytes(data[at:start])
        yield data[start:at]


def _headers(codec: str, record: bytes) -> Iterator[bytes]:
    """The parameter sets in a configuration record of ISO 14496-15, which has a list for each type."""
    at, lists = (5, 2) if codec == "h264" else (23, record[22])
    for number in range(lists):
        if codec == "h264":
            is_header, count, at = True, record[at] & (0xFF if number else 0x1F), at + 1
        else:
            is_header, count, at = (
                record[at] & 0x3F in _HEVC_HEADERS,
                int.from_bytes(record[at + 1 : at + 3]),
                at + 3,
            )
        for unit in _units(record, at, 2, count):
            at += 2 + len(unit)
            if is_header:
                yield unit
