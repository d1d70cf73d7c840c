"""A deque of byte strings, as one append-only file of checksummed operations.

The file has a header, two marks, and entries. A mark says how much of the file has been synced: a bad entry
below it is damage, and one above it is a torn tail. They are written in turn, so that one always is whole.
When most of the file is dead, the live items go to a new one, which takes its place by rename.
"""

import contextlib
import hashlib
import os
import struct
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from zlib import crc32

from mmreplay.compat._home import Home, check_matches
from mmreplay.compat.mpcrl._index import APPEND, Index
from mmreplay.errors import ClosedError, CorruptError, MovedError, ReadOnlyError, SchemaError
from mmreplay.storage.format.journal import decoding
from mmreplay.system import disk, forking
from mmreplay.system.anchors import Anchor
from mmreplay.system.background import Background, off_background
from mmreplay.system.locks import Lock

SLACK_BYTES = 1 << 20  # dead bytes that are kept on top of as many as are live
_FLUSH_SECONDS = 5.0
_CACHE_BYTES = 4 << 20  # of a file whose items are kept in RAM once read: most memories are short

_LOG, _LOCK, _INITIAL = "items.log", "items.lock", "initial.sha256"
_MAGIC, _VERSION = b"mmrdeque", 1
_HEADER = struct.Struct("<8sIq")  # magic, version, maxlen or -1
_MARK = struct.Struct("<Q")
_ENTRY = struct.Struct("<BqQ")  # operation, its argument, bytes of the item
_CHECKSUM = struct.Struct("<I")
_MARKS_AT, _MARK_BYTES = _HEADER.size + _CHECKSUM.size, _MARK.size + _CHECKSUM.size
_ENTRIES_AT, _ITEM_AT = _MARKS_AT + 2 * _MARK_BYTES, _ENTRY.size + _CHECKSUM.size
_RESIDUE = crc32(_CHECKSUM.pack(crc32(b"")))  # the CRC of anything that ends in its own CRC
_PIECE = 1 << 20


def _checksummed(data: bytes) -> bytes:
    return data + _CHECKSUM.pack(crc32(data))


def _entry(operation: int, argument: int, item: bytes | memoryview) -> bytes:
    header = _checksummed(_ENTRY.pack(operation, argument, len(item)))
    return b"".join((header, item, _CHECKSUM.pack(crc32(item))))


class Log:
    """`initial` fills a log that does not exist yet, whole or not at all. Callers hold `reading`.

    A log that exists takes no initial items, or just those that it began with.
    """

    def __init__(self, home: Home, maxlen: int | None, initial: Iterable[bytes]) -> None:
        folder, is_durable, self.maxlen = home.path, not home.is_temporary, maxlen
        self.reading, self._syncing = threading.RLock(), threading.RLock()
        self._is_durable, self._is_child = is_durable, False
        self._descriptor = -1
        self._failure: OSError | None = None
        self._flusher: Background | None = None
        self._fold_after, self._is_folding = 0, False
        home.make_folder(_LOG, "ExperienceReplay", _LOCK, _INITIAL)
        refusal = f"{folder} is locked: another ExperienceReplay has it open"
        self._lock = Lock(folder / _LOCK, refusal) if is_durable else None
        self._anchor = Anchor(folder, _LOCK if is_durable else ".")
        self.path, self._initial_path = self._anchor.root / _LOG, self._anchor.root / _INITIAL
        try:
            disk.remove(disk.unfinished(self.path))
            if not self.path.exists():
                self._rewrite(self._noting(initial))
            else:
                self._check_began_with(initial)
            self._load()
        except BaseException:
            self._let_go()
            raise
        if is_durable:
            self._flusher = Background("deque", self._flush_if_open, _FLUSH_SECONDS)
        forking.handles.add(self)

    def _noting(self, initial: Iterable[bytes]) -> Iterator[bytes]:
        digest = hashlib.sha256()
        for item in initial:
            digest.update(item)
            yield item
        if self._is_durable:
            disk.write_new(self._initial_path, [digest.digest()])
            disk.sync(self._initial_path)  # or a power cut could leave the log beside an empty one

    def _check_began_with(self, initial: Iterable[bytes]) -> None:
        digest = hashlib.sha256()
        for item in initial:
            digest.update(item)
        is_given = digest.digest() != hashlib.sha256().digest()
        if is_given and self._initial_path.exists() and self._initial_path.read_bytes() != digest.digest():
            raise SchemaError(
                f"{self.path.parent} holds a memory that began with other items than iterable's; "
                "leave iterable out, and add them with extend"
            )

    # Reading

    def _load(self) -> None:
        """Replays the file, and cuts off a torn tail."""
        self._adopt()
        index, offset = Index(self.maxlen), _ENTRIES_AT
        self._read_start(os.pread(self._descriptor, _ENTRIES_AT, 0))
        with open(self._descriptor, "rb", _PIECE, closefd=False) as file, decoding(self.path):
            file.seek(offset)
            while len(header := file.read(_ITEM_AT)) == _ITEM_AT and crc32(header) == _RESIDUE:
                operation, argument, length = _ENTRY.unpack_from(header)
                size = _ITEM_AT + length + _CHECKSUM.size
                if len(item := file.read(size - _ITEM_AT)) < size - _ITEM_AT or crc32(item) != _RESIDUE:
                    break
                index.apply(operation, argument, offset, size)
                offset += size
        if offset < self._synced:
            raise CorruptError(f"{self.path} is damaged at byte {offset:,}")
        self.index, self._end = index, offset
        if os.fstat(self._descriptor).st_size > offset:
            os.ftruncate(self._descriptor, offset)
            self._sync(self.path)  # or a power cut could join new entries to old ones behind the tear
        self._sync(self.path.parent)  # whoever renamed the file may have died before this

    def _read_start(self, start: bytes) -> None:
        """Checks the header, and notes the marks."""
        if len(start) < _ENTRIES_AT or not start.startswith(_MAGIC) or crc32(start[:_MARKS_AT]) != _RESIDUE:
            raise CorruptError(f"{self.path} has a damaged header")
        _, version, maxlen = _HEADER.unpack_from(start)
        if version != _VERSION:
            raise SchemaError(f"{self.path} has format {version}, but this release reads format {_VERSION}")
        check_matches(self.path.parent, {"maxlen": None if maxlen < 0 else maxlen}, {"maxlen": self.maxlen})
        marks = start[_MARKS_AT:-_MARK_BYTES], start[-_MARK_BYTES:]
        ends = [_MARK.unpack_from(mark)[0] if crc32(mark) == _RESIDUE else -1 for mark in marks]
        if max(ends) < 0:
            raise CorruptError(f"{self.path} has a damaged header")
        self._synced, self._next_mark = max(ends), ends.index(min(ends))

    def _adopt(self) -> None:
        self._checked: dict[int, bytes] = {}  # items that were read, by their offset in this file
        old, self._descriptor = self._descriptor, disk.open_file(self.path, os.O_RDWR)
        if old >= 0:
            os.close(old)

    @property
    def is_closed(self) -> bool:
        return self._descriptor < 0

    def check_open(self) -> None:
        if self._descriptor < 0:
            raise ClosedError(f"the memory at {self.path.parent} is closed")

    def read(self, position: int) -> bytearray:
        """An item, followed by its checksum."""
        if self._descriptor < 0:
            self.check_open()
        offset, size = self.index.place(position)
        offset, size = offset + _ITEM_AT, size - _ITEM_AT
        if known := self._checked.get(offset):
            return bytearray(known)
        data = bytearray(os.pread(self._descriptor, size, offset))
        while len(data) < size and (more := os.pread(self._descriptor, size - len(data), offset + len(data))):
            data += more
        if crc32(data) != _RESIDUE or len(data) != size:
            raise CorruptError(f"{self.path} is damaged at byte {offset:,}")
        if self._end < _CACHE_BYTES:
            self._checked[offset] = bytes(data)
        return data

    def items(self) -> Iterator[memoryview]:
        return (memoryview(self.read(position))[: -_CHECKSUM.size] for position in range(self.index.count))

    # Writing

    def change(self, operation: int, argument: int = 0, item: bytes | memoryview = b"") -> None:
        self._check_writable()
        entry, offset = _entry(operation, argument, item), self._end
        try:
            if (written := os.pwrite(self._descriptor, entry, offset)) < len(entry):
                disk.write_at(self.path, offset + written, [entry[written:]])
            self.index.apply(operation, argument, offset, len(entry))
            self._end = offset + len(entry)
        except BaseException:
            self._recover()
            raise
        if self._end > 2 * self.index.live_bytes + SLACK_BYTES and self._end > self._fold_after:
            self._fold()

    def _check_writable(self) -> None:
        self.check_open()
        if self._is_child:
            raise ReadOnlyError(f"{self.path.parent} belongs to the parent process; change a copy() of it")
        if self._failure:  # a second sync could falsely succeed
            raise OSError(f"{self.path} could not be synced, so open it again") from self._failure

    def _recover(self) -> None:
        """After an error or an interrupt, the file says what happened."""
        with self._syncing:
            if self._descriptor >= 0:
                try:
                    self._load()
                except BaseException:
                    self._let_go()
                    raise

    def _fold(self) -> None:
        with self._syncing:
            try:
                self._is_folding = True
                index, end = self._rewrite(self.items())
                self.check_open()
                self._adopt()
                self.index, self._end, self._synced, self._fold_after = index, end, end, 0
                self._sync(self.path.parent)
            except BaseException as error:
                self._recover()
                if not disk.is_full(error):
                    raise
                # The change itself is made, and a fold can wait for room.
                self._fold_after = self._end + self.index.live_bytes + SLACK_BYTES
            finally:
                self._is_folding = False

    def _rewrite(self, items: Iterable[bytes | memoryview]) -> tuple[Index, int]:
        """Puts a file of just these items in place."""
        index, end, twin = Index(self.maxlen), _ENTRIES_AT, disk.unfinished(self.path)

        def pieces() -> Iterator[bytearray]:
            nonlocal end
            piece = bytearray(_ENTRIES_AT)
            for item in items:
                entry = _entry(APPEND, 0, item)
                index.apply(APPEND, 0, end, len(entry))
                piece += entry
                end += len(entry)
                if len(piece) >= _PIECE:
                    yield piece
                    piece = bytearray()
            yield piece

        try:
            disk.write_new(twin, pieces())
            header = _HEADER.pack(_MAGIC, _VERSION, -1 if self.maxlen is None else self.maxlen)
            disk.write_at(twin, 0, [_checksummed(header) + 2 * _checksummed(_MARK.pack(end))])
            if self._is_durable:
                disk.sync(twin)  # or a power cut could leave the name on an empty file
            disk.rename(twin, self.path)
        finally:
            disk.remove(twin)
        return index, end

    def _sync(self, path: Path) -> None:
        if self._is_durable:
            try:
                disk.sync(path)
            except OSError as error:
                self._failure = error
                raise

    def flush(self) -> None:
        with self._syncing:
            self.check_open()
            if self._is_durable and not self._is_child:
                self._check_writable()
                if self._is_folding:  # a signal handler has interrupted it, and `_end` may be another file's
                    self._sync(self.path)
                    self._sync(self.path.parent)
                elif (end := self._end) > self._synced:
                    self._sync(self.path)  # before the mark, which would otherwise call a tear damage
                    at = _MARKS_AT + self._next_mark * _MARK_BYTES
                    disk.write_at(self.path, at, [_checksummed(_MARK.pack(end))])
                    self._sync(self.path)
                    self._synced, self._next_mark = end, 1 - self._next_mark

    def close(self) -> None:
        off_background(self._close)  # the garbage collector may call this from the flusher

    def _flush_if_open(self) -> None:
        with contextlib.suppress(ClosedError):
            self.flush()

    def _close(self) -> None:
        try:
            with self.reading, self._syncing:
                try:
                    with contextlib.suppress(FileNotFoundError, MovedError):  # nothing is left to keep
                        self._flush_if_open()
                finally:
                    self._let_go()
        finally:
            # A signal handler may be closing amid a sync, for which the flusher would be waiting.
            if self._flusher is not None and not self._syncing._is_owned():  # type: ignore[attr-defined]
                self._flusher.stop()

    def _let_go(self) -> None:
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)
        if self._lock is not None:
            self._lock.release()
        self._anchor.close()

    def become_child(self) -> None:
        """Entries are never overwritten, so the child goes on reading the items as they were."""
        self._is_child, self._flusher, self._syncing = True, None, threading.RLock()
