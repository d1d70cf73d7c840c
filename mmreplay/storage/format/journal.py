"""A file of checksummed entries, of which the first holds a whole state and the rest hold changes.

An entry is a header, a JSON object, a blob and a checksum. Each append is synced before the next, so only
the last entry can be torn. The first is published by rename and never is.
"""

import contextlib
import json
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from mmreplay.errors import CorruptError
from mmreplay.kernels.checksums import checksum
from mmreplay.kernels.mapping import Mapping
from mmreplay.system import disk

FOLD_BYTES = 128 << 10  # changes are folded once they exceed both this and the whole state

_MAGIC = b"mmrj"
_HEADER = struct.Struct("<4sIQQ")  # magic, bytes of JSON, bytes of blob, sequence number
_CHECKSUM = struct.Struct("<I")
_SEARCH_BYTES = 1 << 22


@dataclass
class Entry:
    """An entry to write. The blob comes in pieces, so that a large one is never in memory twice."""

    body: dict[str, Any]
    blob: Iterable[Any] = field(default_factory=list)
    blob_size: int = 0


@dataclass
class SavedEntry:
    sequence: int
    body: dict[str, Any]
    blob: np.ndarray
    end: int  # in the file


@contextlib.contextmanager
def decoding(path: Path) -> Iterator[None]:
    """Reports content that passed its checksum, yet makes no sense, as damage."""
    try:
        yield
    except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise CorruptError(f"{path} is damaged: {error!r:.200}") from None


class Journal:
    """One such file. Whoever writes to it holds the lock that guards it."""

    def __init__(self, path: Path, salt: int) -> None:
        self.path = path
        self.sequence = 0
        self.torn = False
        self._salt = salt  # of the store, so that another's journal fails its checksums
        self._size = self._whole_size = 0
        self._is_rewrite = False

    def read(self, *, despite_damage: bool = False) -> list[SavedEntry]:
        """The entries without a torn tail. With `despite_damage`, those before any damage."""
        return self._entries(self._map(), despite_damage)

    def intact_bytes(self, *, despite_damage: bool = False) -> np.ndarray:
        """The file without its torn tail."""
        try:
            data = self._map()
            return data[: self._entries(data, despite_damage)[-1].end]
        except CorruptError:
            if despite_damage:
                return np.zeros(0, np.uint8)
            raise

    def status(self) -> object:
        """A value that differs after any write. Getting it does not read the file."""
        try:
            status = self.path.stat()
        except OSError:
            return object()
        return self.path, status.st_ino, status.st_size, status.st_mtime_ns

    def _map(self) -> np.ndarray:
        try:
            return Mapping(self.path).bytes()
        except FileNotFoundError:
            raise CorruptError(f"{self.path} is missing") from None

    def _entries(self, data: np.ndarray, despite_damage: bool) -> list[SavedEntry]:
        entries: list[SavedEntry] = []
        offset = 0
        while entry := self._parse(data, offset):
            if entries and entry.sequence != entries[-1].sequence + 1:
                break
            entries.append(entry)
            offset = entry.end
        if not entries or (not despite_damage and self._has_entry_after(data, offset, entries[-1].sequence)):
            raise CorruptError(f"{self.path} is damaged at byte {offset:,}")
        self.sequence, self.torn = entries[-1].sequence, offset < len(data)
        self._size, self._whole_size = offset, entries[0].end
        return entries

    def _parse(self, data: np.ndarray, offset: int) -> SavedEntry | None:
        start = offset + _HEADER.size + _CHECKSUM.size
        if start > len(data) or not self._is_intact(data[offset:start]):
            return None
        magic, body_size, blob_size, sequence = _HEADER.unpack(data[offset : offset + _HEADER.size].data)
        end = start + body_size + blob_size + _CHECKSUM.size
        if magic != _MAGIC or end > len(data) or not self._is_intact(data[start:end], sequence):
            return None
        with decoding(self.path):
            body = dict(json.loads(data[start : start + body_size].tobytes()))
        return SavedEntry(sequence, body, data[start + body_size : end - _CHECKSUM.size], end)

    def _is_intact(self, data: np.ndarray, sequence: int = 0) -> bool:
        content, stored = data[: -_CHECKSUM.size], data[-_CHECKSUM.size :].tobytes()
        return _CHECKSUM.pack(checksum(content, self._seed(sequence))) == stored

    def _seed(self, sequence: int) -> int:
        return (self._salt ^ sequence) & 0xFFFFFFFF

    def _has_entry_after(self, data: np.ndarray, offset: int, sequence: int) -> bool:
        """A later entry proves that the bad one was synced once: it is damaged, not torn."""
        return any(entry.sequence > sequence + 1 for entry in self._search(data, offset))

    def _search(self, data: np.ndarray, offset: int) -> Iterator[SavedEntry]:
        for start in range(offset, len(data), _SEARCH_BYTES):
            piece = data[start : start + _SEARCH_BYTES + len(_MAGIC)].tobytes()
            found = -1
            while (found := piece.find(_MAGIC, found + 1)) >= 0:
                if entry := self._parse(data, start + found):
                    yield entry

    def newest_intact(self) -> SavedEntry | None:
        """The intact entry with the highest number, whatever damage lies before it."""
        try:
            return max(self._search(self._map(), 0), key=lambda entry: entry.sequence, default=None)
        except CorruptError:
            return None

    def _encode(self, entry: Entry) -> Iterator[Any]:
        body = json.dumps(entry.body, separators=(",", ":")).encode()
        header = _HEADER.pack(_MAGIC, len(body), entry.blob_size, self.sequence + 1)
        yield header + _CHECKSUM.pack(checksum(header, self._seed(0))) + body
        so_far = checksum(body, self._seed(self.sequence + 1))
        for piece in entry.blob:
            so_far = checksum(piece, so_far)
            yield piece
        yield _CHECKSUM.pack(so_far)

    @property
    def has_changes(self) -> bool:
        """Whether entries follow the whole state."""
        return self._size > self._whole_size

    def is_due(self, more: int = 0) -> bool:
        """Whether the next entry should be a whole state. That also drops a torn tail."""
        return self.torn or self._size + more - self._whole_size > max(FOLD_BYTES, self._whole_size)

    def stage(self, entry: Entry, *, whole: bool) -> None:
        """Writes an entry, which `sync` makes durable. A whole state replaces the file."""
        self._is_rewrite = whole
        self.torn = True  # until `sync` returns
        if whole:
            self._size = self._whole_size = disk.write_new(disk.unfinished(self.path), self._encode(entry))
        else:
            self._size = disk.write_at(self.path, self._size, self._encode(entry))
        self.sequence += 1

    def sync(self) -> None:
        if self._is_rewrite:
            disk.finish(self.path)
        else:
            disk.sync(self.path)  # this is the commit
        self.torn = False

    def write(self, entry: Entry, *, whole: bool) -> None:
        self.stage(entry, whole=whole)
        self.sync()
