"""The files of a store and its checkpoints at one moment, wherever they lie.

Names are relative to the store's root, and always those of generation 0.
"""

import contextlib
import hashlib
import re
import tempfile
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from mmreplay.errors import CorruptError, SchemaError
from mmreplay.storage import checkpoints, commits, shards
from mmreplay.storage.commits import Commit
from mmreplay.storage.layout import Column
from mmreplay.storage.manifest import JOURNAL, METADATA, SHARED_JOURNALS, SPARE, Manifest

CHECKPOINTS = f"{JOURNAL}/checkpoints/"
MANIFESTS = (METADATA, f"0/{JOURNAL}/{SPARE}")  # they name their generation, so each copy needs its own

_PART = r"\w[\w.-]*"
_OF_A_STORE = rf"(?:(?:{JOURNAL}/)?zarr\.json|\d+(?:\.\d+)?/(?:{_PART}/)?{_PART})"
NAME = re.compile(rf"(?:{CHECKPOINTS}(?P<checkpoint>{_PART})/)?{_OF_A_STORE}", re.ASCII)

_THREADS = 8
_Task = TypeVar("_Task")


@dataclass(frozen=True)
class Item:
    size: int
    digest: str
    stamp: str = ""  # of the local file that it was read from, if that can no longer change


def digest(data: bytes) -> str:
    """MD5, because S3 lists that for each object."""
    return hashlib.md5(data, usedforsecurity=False).hexdigest()


class Inventory(ABC):
    location: str
    items: dict[str, Item]
    is_checked = True  # whether the digests are known to be those of the contents
    restores: int  # as in the manifest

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

    def outline(self, folder: Path, checkpoint: str | None = None, journals: Iterable[str] = ()) -> Manifest:
        """Writes the manifest, the commits and those further journals to a folder."""

        def fetch(name: str, path: Path) -> None:
            if prefix_of(checkpoint) + name not in self.items:
                raise CorruptError(f"{self.location}/{prefix_of(checkpoint)}{name} is missing")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(self.read(prefix_of(checkpoint) + name))

        fetch(METADATA, folder / METADATA)
        with self.named_for(folder):
            manifest = Manifest.read(folder)
        wanted = [(p, "commits") for p in manifest.partitions] + [(0, name) for name in journals]
        for partition, name in wanted:
            fetch(f"{partition}/{JOURNAL}/{name}", manifest.journal(name, partition).path)
        with self.named_for(folder):
            if not all(commit.closed for commit in last_commits(manifest)):
                raise SchemaError(
                    f"{folder} is a copy of a store that was open; copy it with `mmreplay sync`"
                )
        return manifest

    def standing(self, checkpoint: str | None = None) -> tuple[Manifest, list[Commit]]:
        """The manifest, whose root is gone, and each partition's commit."""
        with tempfile.TemporaryDirectory(prefix="mmreplay-") as folder:
            manifest = self.outline(Path(folder), checkpoint)
            return manifest, last_commits(manifest)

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


def prefix_of(checkpoint: str | None) -> str:
    return "" if checkpoint is None else f"{CHECKPOINTS}{checkpoint}/"


def last_commits(manifest: Manifest) -> list[Commit]:
    return [commits.read(manifest.journal("commits", p), manifest.layout) for p in manifest.partitions]


def final_names(manifest: Manifest, last: list[Commit]) -> set[str]:
    """The chunk files that no writer will change."""
    return {
        f"{partition}/{column.name}/{column.key(chunk)}"
        for partition, commit in enumerate(last)
        for number, (column, extent) in enumerate(zip(manifest.layout.columns, commit.extents, strict=True))
        for chunk in column.chunks(extent.first, extent.end)
        if column.is_compressed or checkpoints.is_final(commit, number, chunk, column.rows)
    }


def check_whole(inventory: Inventory, checkpoint: str | None, manifest: Manifest, last: list[Commit]) -> None:
    """A store that has lost a file must not replace a copy that still has it."""
    least_bytes = {f"0/{JOURNAL}/{name}": 1 for name in SHARED_JOURNALS}
    for partition, commit in enumerate(last):
        for column, extent in zip(manifest.layout.columns, commit.extents, strict=True):
            for chunk in column.chunks(extent.first, extent.end):
                least_bytes[f"{partition}/{column.name}/{column.key(chunk)}"] = least_file_bytes(column)
    items = inventory.part(checkpoint)
    for name, size in least_bytes.items():
        if name not in items or items[name].size < size:
            harm = "cut short" if name in items else "missing"
            raise CorruptError(f"{inventory.location}/{prefix_of(checkpoint)}{name} is {harm}")


def least_file_bytes(column: Column) -> int:
    return shards.index_bytes(column) if column.is_compressed else column.file_bytes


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
