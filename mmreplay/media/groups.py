"""A group: bytes that can be decoded alone. It is an image, or the packets from one key frame to the next."""

import functools
import struct
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from mmreplay.errors import CorruptError

# The codecs that are no video: a file as a dataset had it, a JPEG file for each picture in a value, and
# a value's own bytes.
IMAGE, JPEG, RAW = "image", "jpeg", "raw"
VIDEO_CODECS = ("av1", "ffv1", "h264", "hevc", "mjpeg", "mpeg4", "vp9")

_START = struct.Struct("<II")  # the CRC-32 of all that follows it, and the group's size
_HEADER = struct.Struct("<8sIIHH4B?B??")
_ENTRY = np.dtype([("size", "<u4"), ("order", "<u4")])
_KEY = 1 << 31


class Packet(NamedTuple):
    data: bytes
    order: int = 0  # its frame's place in the group, as they are shown
    is_key: bool = True


class Settings(NamedTuple):
    """What a decoder must know beside the packets."""

    codec: str
    extradata: bytes = b""
    width: int = 0
    height: int = 0
    colors: tuple[int, ...] = (0, 0, 0, 0)  # FFmpeg's numbers for the range, matrix, primaries and transfer
    is_reordered: bool = False  # the video shows frames in another order than it decodes them
    quality: int = 0  # of a JPEG that we made
    is_swapped: bool = False  # an image has its first and third channel the wrong way round
    has_own_parameters: bool = False  # they replace the extradata's, for good, in the decoder that sees them


class Group:
    """Two are equal if their bytes are."""

    origin = ""  # the dataset's file that it has just come from, for messages

    def __init__(self, data: bytes) -> None:
        self.data = data

    @classmethod
    def of(cls, settings: Settings, packets: Sequence[Packet]) -> "Group":
        """`packets` are in the order of decoding."""
        codec, extradata, width, height, colors, *rest = settings
        header = _HEADER.pack(codec.encode(), len(packets), len(extradata), width, height, *colors, *rest)
        table = np.array([(len(data), order | _KEY * is_key) for data, order, is_key in packets], _ENTRY)
        body = b"".join([header, table.tobytes(), extradata, *(packet.data for packet in packets)])
        size = _START.size + len(body)
        return cls(_START.pack(zlib.crc32(body, zlib.crc32(size.to_bytes(4, "little"))), size) + body)

    @classmethod
    def checked(cls, rows: np.ndarray) -> "Group":
        """The group that the bytes of some rows hold. Raises CorruptError."""
        checksum, size = _START.unpack_from(rows.data)
        if not _START.size + _HEADER.size <= size <= len(rows) or zlib.crc32(rows[4:size].data) != checksum:
            raise CorruptError("a group of frames fails its checksum")
        return cls(rows[:size].tobytes())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Group) and self.data == other.data

    def __hash__(self) -> int:
        return hash(self.data)

    @functools.cached_property
    def settings(self) -> Settings:
        codec, count, extra, width, height, *rest = _HEADER.unpack_from(self.data, _START.size)
        start = _START.size + _HEADER.size + count * _ENTRY.itemsize
        name = codec.rstrip(b"\0").decode("latin-1")
        return Settings(name, self.data[start : start + extra], width, height, tuple(rest[:4]), *rest[4:])

    @property
    def packets(self) -> list[Packet]:
        """In the order of decoding."""
        _, count, extra, *_ = _HEADER.unpack_from(self.data, _START.size)
        table = np.frombuffer(self.data, _ENTRY, count, _START.size + _HEADER.size)
        packets, start = [], _START.size + _HEADER.size + table.nbytes + extra
        for size, order in table.tolist():
            packets.append(Packet(self.data[start : start + size], order & ~_KEY, order >= _KEY))
            start += size
        return packets

    @property
    def is_video(self) -> bool:
        return self.settings.codec in VIDEO_CODECS

    @property
    def is_closed(self) -> bool:
        """Whether no frame needs an earlier key frame than the last. If one does, neighbours overlap."""
        latest = 0
        for packet in self.packets:
            latest = packet.order if packet.is_key else latest
            if packet.order < latest:
                return False
        return True


@dataclass(frozen=True, slots=True)
class Frame:
    """A value that is still encoded. It is no tuple, so that numpy and nests take it for one thing."""

    group: Group
    index: int = 0


def of_pixels(pixels: np.ndarray) -> Frame:
    """A value as it is. The blocks of its column compress it."""
    return Frame(Group.of(Settings(RAW), [Packet(pixels.tobytes())]))


def as_array(frames: Sequence[Frame | None]) -> np.ndarray:
    """Frames in the form that stands in for an array of values. None is a value that is not known."""
    return np.fromiter(frames, object, len(frames))


def holds_frames(values: Any) -> bool:
    is_objects = isinstance(values, np.ndarray) and values.dtype == object and values.size > 0
    return is_objects and isinstance(values.flat[0], Frame | None)
