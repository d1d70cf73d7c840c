"""The files of a store and its checkpoints at one moment, wherever they lie.

Names are relative to the store's root, and always those of generation 0. A *part* is one checkpoint, given
by its name, or the store itself, given as None.
"""

import contextlib
import functools
import hashlib
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from mmreplay.errors import CorruptError, LockedError, SchemaError
from mmreplay.layout.columns import Column
from mmreplay.mirrors.history import History
from mmreplay.storage import checkpoints
from mmreplay.storage.format import sealed
from mmreplay.storage.format.commits import Commit
from mmreplay.storage.format.manifest import JOURNAL, METADATA, SPARE, Manifest
from mmreplay.storage.revising import is_closed, last_commits
from mmreplay.system import temporary

CHECKPOINTS = f"{JOURNAL}/checkpoints/"
MANIFESTS = (METADATA, f"0/{JOURNAL}/{SPARE}")  # they name their generation, so each copy needs its own

_WORD = r"\w[\w.-]*"
_OF_A_STORE = rf"(?:(?:{JOURNAL}/)?zarr\.json|\d+(?:\.\d+)?/(?:{_WORD}/)?{_WORD})"
NAME = re.compile(rf"(?:{CHECKPOINTS}(?P<checkpoint>{_WORD})/)?{_OF_A_STORE}", re.ASCII)


class Changed(LockedError):
    """One end changed during a sync, which can begin again."""


@dataclass(frozen=True)
class Item:
    size: int
    digest: str
    stamp: str = ""  # the inode, size and time of the local file that it was read from, if that is final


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

    @functools.cached_property
    def parts(self) -> dict[str | None, dict[str, Item]]:
        """The items of each part, by their names within it. The store comes first."""
        parts: dict[str | None, dict[str, Item]] = {None: {}}
        for name, item in self.items.items():
            part = name.split("/")[2] if name.startswith(CHECKPOINTS) else None
            parts.setdefault(part, {})[name.removeprefix(prefix_of(part))] = item
        return parts

    @property
    def checkpoints(self) -> list[str]:
        """Oldest first."""
        return [part for part in self.parts if part]

    def size(self, names: Iterable[str]) -> int:
        return sum(self.items[name].size for name in names)

    def contents(self, part: str | None) -> dict[str, str]:
        """The digests of those of a part's files that are the same in every copy of it."""
        items, own = self.parts.get(part, {}), (*MANIFESTS, f"{JOURNAL}/{METADATA}")
        return {name: item.digest for name, item in items.items() if name not in own}

    def chunk_files(self, part: str | None) -> Iterator[tuple[str, Column, bool]]:
        """Each file that a part's commits list, its column, and whether no writer will change it."""
        manifest, last = self.standing(part)
        for partition, commit in enumerate(last):
            for number, column in enumerate(manifest.layout.columns):
                for chunk in column.chunks(commit.extents[number].first, commit.extents[number].end):
                    is_final = column.is_compressed or checkpoints.is_final(
                        commit, number, chunk, column.rows
                    )
                    yield chunk_name(partition, column, chunk), column, is_final

    def final_names(self, part: str | None) -> set[str]:
        return {name for name, _, is_final in self.chunk_files(part) if is_final}

    def standing(self, part: str | None = None) -> tuple[Manifest, list[Commit]]:
        """The manifest, whose root exists only for a store in a folder, and each partition's commit."""
        if part not in self._standings:
            with scratch() as folder:
                self._standings[part] = self.outline(folder, part)
        return self._standings[part]

    def reached(self) -> list[Commit]:
        """The store's commits, with the steps that a killed writer added after them."""
        return self.standing()[1]

    def fetch(self, name: str, path: Path) -> None:
        if name not in self.items:
            raise CorruptError(f"{self.location}/{name} is missing")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(self.read(name))

    def outline(self, folder: Path, part: str | None = None) -> tuple[Manifest, list[Commit]]:
        """Writes a part's manifest and commits to a folder, and reads them there."""
        with self.naming_itself_for(folder):
            self.fetch(prefix_of(part) + METADATA, folder / METADATA)
            manifest = Manifest.read(folder)
            for partition in manifest.partitions:
                path = manifest.journal("commits", partition).path
                self.fetch(f"{prefix_of(part)}{partition}/{JOURNAL}/commits", path)
            last = last_commits(manifest)
        if not is_closed(manifest, last):
            raise SchemaError(
                f"{self.location} is a copy of a store that was open; copy it with `mmreplay sync`"
            )
        return manifest, last

    @contextlib.contextmanager
    def naming_itself_for(self, folder: Path) -> Iterator[None]:
        """Makes errors name the store, and not the folder that some of its files were fetched to."""
        try:
            yield
        except (CorruptError, SchemaError, FileNotFoundError) as error:
            raise type(error)(str(error).replace(str(folder), self.location)) from None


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


def least_file_bytes(column: Column) -> int:
    return sealed.index_bytes(column) if column.is_compressed else column.file_bytes
