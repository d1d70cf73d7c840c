"""TFRecord files of `tf.train.Example` messages, without TensorFlow.

The protobuf library would copy a whole record, which is an episode with all its pictures, into memory.
"""

import mmap
import struct
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from mmreplay.errors import DatasetError
from mmreplay.formats.reading import blamed
from mmreplay.kernels.checksums import checksum

BYTES, FLOATS, INTEGERS = 1, 2, 3  # the fields of a Feature message
_BLOCK = 1 << 16
_LONGEST_VARINT = 10


def examples(path: Path) -> Iterator["Example"]:
    """They are views of the mapped file, so that an episode of any size takes no private memory."""
    if not path.stat().st_size:
        return
    with path.open("rb") as file:
        data = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))  # unmapped with its last view
    at = 0
    while at < len(data):
        where = f"the record at byte {at:,} of {path.name}"
        if len(data) - at < 16:
            raise DatasetError(f"{where} is cut short")
        (size,) = struct.unpack("<Q", _checked(data[at : at + 12], f"the length of {where}"))
        if size > len(data) - at - 16:
            raise DatasetError(f"{where} is cut short: it declares {size:,} bytes")
        yield Example(_checked(data[at + 12 : at + 16 + size], where), where)
        at += 16 + size


def _checked(data: memoryview, what: str) -> memoryview:
    crc = checksum(data[:-4]) if len(data) > 4 else 0
    if ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF != int.from_bytes(data[-4:], "little"):
        raise DatasetError(f"{what} fails its CRC checksum")
    return data[:-4]


class Example:
    """The lists of one record, by key. Nothing is decoded until it is asked for."""

    def __init__(self, record: memoryview, name: str) -> None:
        self.name, self._lists = name, dict[str, dict[int, memoryview]]()
        with blamed(name):
            for pair in (pair for features in _numbered(record, 1) for pair in _numbered(features, 1)):
                parts = dict(_fields(pair))
                self._lists[str(parts.get(1, b""), "utf-8")] = dict(_fields(parts.get(2, memoryview(b""))))

    def items(self, key: str, kind: int) -> Iterator[memoryview]:
        """Byte strings, or runs of numbers as they are stored."""
        if key not in self._lists:
            raise DatasetError(f"{self.name} lacks {key}")
        if self._lists[key].keys() - {kind}:
            raise DatasetError(f"{key} in {self.name} holds another type than features.json declares")
        return _numbered(self._lists[key].get(kind, memoryview(b"")), 1)

    def count(self, key: str, kind: int) -> int:
        if kind == BYTES:
            return sum(1 for _ in self.items(key, kind))
        if kind == FLOATS:
            return sum(map(len, self.numbers(key, kind)))
        runs = (np.frombuffer(run, np.uint8) for run in self.items(key, kind))
        blocks = (run[at : at + _BLOCK] for run in runs for at in range(0, len(run), _BLOCK))
        return sum(int(np.count_nonzero(block < 0x80)) for block in blocks)

    def numbers(self, key: str, kind: int) -> Iterator[np.ndarray]:
        """Blocks of float32 or int64."""
        for run in self.items(key, kind):
            yield from [np.frombuffer(run, "<f4")] if kind == FLOATS else _varints(run)


def _numbered(message: memoryview, wanted: int) -> Iterator[memoryview]:
    return (value for number, value in _fields(message) if number == wanted)


def _fields(message: memoryview) -> Iterator[tuple[int, memoryview]]:
    """A lone number is given as its bytes, which makes it a packed run of one."""
    at = 0
    while at < len(message):
        tag, at = _varint(message, at)
        if tag & 7 == 0:
            size = _varint(message, at)[1] - at
        elif tag & 7 == 2:
            size, at = _varint(message, at)
        else:
            size = {1: 8, 5: 4}.get(tag & 7, -1)
        if not 0 <= size <= len(message) - at:
            raise DatasetError("a record is no tf.train.Example: a field is unknown, or runs past its end")
        yield tag >> 3, message[at : at + size]
        at += size


def _varint(message: memoryview, at: int) -> tuple[int, int]:
    value = 0
    for place, byte in enumerate(message[at : at + _LONGEST_VARINT]):
        value |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            return value, at + place + 1
    raise DatasetError("a record is no tf.train.Example: a number has no end")


def _varints(run: memoryview) -> Iterator[np.ndarray]:
    rest = np.frombuffer(run, np.uint8)
    while len(rest):
        ends = np.flatnonzero(rest[:_BLOCK] < 0x80) + 1
        sizes = np.diff(ends, prepend=0)
        if not len(ends) or sizes.max() > _LONGEST_VARINT:
            raise DatasetError("a record is no tf.train.Example: a number has no end")
        block, rest, starts = rest[: ends[-1]], rest[ends[-1] :], ends - sizes
        shifts = 7 * (np.arange(len(block)) - np.repeat(starts, sizes))
        digits = (block & 0x7F).astype(np.uint64) << shifts.astype(np.uint64)
        yield np.bitwise_or.reduceat(digits, starts).view(np.int64)
