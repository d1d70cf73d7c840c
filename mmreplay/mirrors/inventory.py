"""The files of a store and its checkpoints at one moment, wherever they lie.

Names are relative to the store's root, and always those of generation 0.
"""

import contextlib
import hashlib
import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from mmreplay.errors import CorruptError, LockedError, SchemaError
from mmreplay.layout.columns import Column
from mmreplay.mirrors.history import History
from mmreplay.storage import checkpoints
from mmreplay.storage.format import commits, sealed
from mmreplay.storage.format.commits import Commit
from mmreplay.storage.format.manifest import JOURNAL, METADATA, SPARE, Manifest
from mmreplay.system import temporary

CHECKPOINTS = f"{JOURNAL}/checkpoints/"
MANIFESTS = (METADATA, f"0/{JOURNAL}/{SPARE}")  # they name their generation, so each copy needs its own

_PART = r"\w[\w.-]*"
_OF_A_STORE = rf"(?:(?:{JOURNAL}/)?zarr\.json|\d+(?:\.\d+)?/(?:{_PART}/)?{_PART})"
NAME = re.compile(rf"(?:{CHECKPOINTS}(?P<checkpoint>{_PART})/)?{_OF_A_STORE}", re.ASCII)

_THREADS = 8
_Task = TypeVar("_Task")


class Changed(LockedError):
    """One end changed during a sync, which can begin again."""


@dataclass(frozen=True)
class Item:
    size: int
    digest: str
    stamp: str = ""  # of the local file that it was read from, if that can no longer change


def digest(data: bytes) -> str:
    """MD5, because S3 lists that for each object."""
    return hashlib.md5(data, usedforsecurity=False).hexdigest()


class Inventory(ABC):
    is_checked = True  # whether the digests are known to be those of the contents
    was_written = False  # whether a writer has been at work in this very copy

    def __init__(self, location: str) -> None:
        self.location, self.history = location, History()
        self.identity = location  # tells this copy of the store from the others
        self.restores = 0  # as in the manifest
        self.items: dict[str, Item] = {}
        self.stamps: dict[str, str] = {}  # the digests of the local files that the last sync to here read
        self.own_checkpoints: set[str] = set()  # made here, and so not a sync's to delete
        self._standings: dict[str | None, tuple[Manifest, list[Commit]]] = {}

    @abstractmethod
    def remember(self, marks: tuple[str, ...]) -> bool:
        """Enters them in the stored history, and returns whether they are there now."""

    @abstractmethod
    def read(self, name: str) -> bytes:
        """A file's content, checked against its item."""

    def checkpoints(self) -> list[str]:
        """Oldest first."""
        found = (NAME.fullmatch(name) for name in self.items)
        return list(dict.fromkeys(match["checkpoint"] for match in found if match and match["checkpoint"]))

    def part(self, checkpoint: str | None) -> dict[str, Item]:
        """The items of one checkpoint or of the store itself, by their names within it."""
        if checkpoint is None:
            return {name: item for name, item in self.items.items() if not name.startswith(CHECKPOINTS)}
        prefix = prefix_of(checkpoint)
        return {name[len(prefix) :]: item for name, item in self.items.items() if name.startswith(prefix)}

    def contents(self, checkpoint: str | None) -> dict[str, str]:
        """The digests of a part's files, which are the same in every copy of it."""
        items = self.part(checkpoint).items()
        return {
            name: item.digest for name, item in items if name not in (*MANIFESTS, f"{JOURNAL}/{METADATA}")
        }

    def fetch(self, name: str, path: Path) -> None:
        if name not in self.items:
            raise CorruptError(f"{self.location}/{name} is missing")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(self.read(name))

    def outline(self, folder: Path, checkpoint: str | None = None, journals: Iterable[str] = ()) -> Manifest:
        """Writes the manifest, the commits and those further journals to a folder."""
        prefix = prefix_of(checkpoint)
        self.fetch(prefix + METADATA, folder / METADATA)
        with self.named_for(folder):
            manifest = Manifest.read(folder)
        wanted = [(p, "commits") for p in manifest.partitions] + [(0, name) for name in journals]
        for partition, name in wanted:
            self.fetch(f"{prefix}{partition}/{JOURNAL}/{name}", manifest.journal(name, partition).path)
        with self.named_for(folder):
            if not all(commit.closed for commit in last_commits(manifest)):
                raise SchemaError(
                    f"{folder} is a copy of a store that was open; copy it with `mmreplay sync`"
                )
        return manifest

    def standing(self, checkpoint: str | None = None) -> tuple[Manifest, list[Commit]]:
        """The manifest, whose root exists only for a store in a folder, and each partition's commit."""
        if checkpoint not in self._standings:
            with scratch() as folder:
                manifest = self.outline(folder, checkpoint)
                self._standings[checkpoint] = manifest, last_commits(manifest)
        return self._standings[checkpoint]

    @contextlib.contextmanager
    def named_for(self, folder: Path) -> Iterator[None]:
        """Errors name the store, and not its outline."""
        try:
            yield
        except (CorruptError, SchemaError, FileNotFoundError) as error:
            raise type(error)(str(error).replace(str(folder), self.location)) from None


class Tally:
    """Counts what a sync sends, on any thread."""

    origin: Inventory

    def __init__(self, progress: Callable[[int, int], None] | None) -> None:
        self._progress, self._lock = progress, threading.Lock()
        self._files = self._bytes = self._expected = 0

    def expect(self, names: Iterable[str]) -> None:
        self._expected = self._bytes + sum(self.origin.items[name].size for name in names)

    def count(self, name: str) -> None:
        with self._lock:
            self._files, self._bytes = self._files + 1, self._bytes + self.origin.items[name].size
            if self._progress:
                self._progress(self._bytes, self._expected)

    def report(self) -> dict[str, int]:
        total = {"files": len(self.origin.items), "bytes": sum(i.size for i in self.origin.items.values())}
        return {**total, "files_sent": self._files, "bytes_sent": self._bytes}


@contextlib.contextmanager
def scratch() -> Iterator[Path]:
    folder = temporary.Folder()
    try:
        yield folder.path
    finally:
        folder.remove()


def chunk_name(partition: int, column: Column, chunk: int) -> str:
    return f"{partition}/{column.name}/{column.key(chunk)}"


def prefix_of(checkpoint: str | None) -> str:
    return "" if checkpoint is None else f"{CHECKPOINTS}{checkpoint}/"


def last_commits(manifest: Manifest) -> list[Commit]:
    return [commits.read(manifest.journal("commits", p), manifest.layout) for p in manifest.partitions]


def final_names(manifest: Manifest, last: list[Commit]) -> set[str]:
    """The chunk files that no writer will change."""
    return {
        chunk_name(partition, column, chunk)
        for partition, commit in enumerate(last)
        for number, (column, extent) in enumerate(zip(manifest.layout.columns, commit.extents, strict=True))
        for chunk in column.chunks(extent.first, extent.end)
        if column.is_compressed or checkpoints.is_final(commit, number, chunk, column.rows)
    }


def least_file_bytes(column: Column) -> int:
    return sealed.index_bytes(column) if column.is_compressed else column.file_bytes


def first_generation(manifest: Manifest) -> bytes:
    return replace(manifest, generation=0).encode()


def each(work: Callable[[_Task], object], tasks: Iterable[_Task]) -> None:
    """Does them on several threads, and stops at the first that fails."""
    pool = ThreadPoolExecutor(_THREADS, "mmreplay-sync")
    try:
        for _ in pool.map(work, tasks):
            pass
    finally:
        pool.shutdown(cancel_futures=True)
