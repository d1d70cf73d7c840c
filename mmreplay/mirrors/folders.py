"""The inventory of a store in a folder."""

import contextlib
import hashlib
import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path

from mmreplay import temporary
from mmreplay.errors import CorruptError, LockedError
from mmreplay.mirrors.inventory import (
    MANIFESTS,
    NAME,
    Inventory,
    Item,
    digest,
    final_names,
    first_generation,
    last_commits,
    prefix_of,
)
from mmreplay.storage import checkpoints, disk, generation
from mmreplay.storage.locks import Lock
from mmreplay.storage.manifest import JOURNAL, METADATA, SHARED_JOURNALS, Manifest


class Changed(LockedError):
    """A file of the source changed while it was being sent."""


@dataclass
class Receipt:
    """What the last sync into a folder left there, or set out to."""

    digests: dict[str, str] = field(default_factory=dict)  # by stamp
    checkpoints: list[str] = field(default_factory=list)  # that came by sync, and so may go by it

    @staticmethod
    def path(root: Path) -> Path:
        return root / JOURNAL / "synced.json"

    @classmethod
    def read(cls, root: Path) -> "Receipt":
        try:
            body = json.loads(cls.path(root).read_bytes())
            return cls(dict(body["digests"]), list(body["checkpoints"]))
        except (OSError, LookupError, TypeError, ValueError):
            return cls()

    def write(self, root: Path) -> None:
        if self != self.read(root):
            generation.write(disk.unfinished(self.path(root)), json.dumps(asdict(self)).encode())
            disk.rename(disk.unfinished(self.path(root)), self.path(root))


def stamp_of(path: Path) -> str:
    status = path.stat()
    return f"{status.st_ino}-{status.st_size}-{status.st_mtime_ns}"


class Folder(Inventory):
    """`known` has digests by stamp, and spares reading those files. `frozen` is a snapshot to stand in."""

    def __init__(self, root: Path, known: dict[str, str], frozen: Path | None = None) -> None:
        self.location, self.items = str(root), {}
        self.paths: dict[str, Path] = {}
        self._manifests: dict[str, bytes] = {}
        self._known = dict(known)
        self.restores = Manifest.read(root).restores
        names = checkpoints.names(root)
        try:
            for checkpoint in names:
                self._take(root / prefix_of(checkpoint), checkpoint)
            self._take(frozen or root, None)  # last, so that `is_closed` is its own
        except (CorruptError, FileNotFoundError) as error:
            if isinstance(error, CorruptError) and names == checkpoints.names(root):
                raise
            raise Changed(f"{root} keeps changing: {error}") from error

    def _take(self, root: Path, checkpoint: str | None) -> None:
        manifest, prefix = Manifest.read(root), prefix_of(checkpoint)
        before = _journal_statuses(manifest)
        last = last_commits(manifest)
        final, self.is_closed = final_names(manifest, last), all(commit.closed for commit in last)
        paths = {
            f"{partition}/{path.relative_to(folder).as_posix()}": path
            for partition, folder in enumerate(map(manifest.folder, manifest.partitions))
            for path in folder.rglob("*")
            if path.is_file() and not path.name.endswith(disk.UNFINISHED)
        }
        paths[f"{JOURNAL}/{METADATA}"] = root / JOURNAL / METADATA
        for name, path in sorted(paths.items()):
            if NAME.fullmatch(name) and name not in MANIFESTS:
                self.items[prefix + name] = self._item(path, is_final=bool(checkpoint) or name in final)
                self.paths[prefix + name] = path
        for name in MANIFESTS:
            self._manifests[prefix + name] = data = first_generation(manifest)
            self.items[prefix + name] = Item(len(data), digest(data))
        if _journal_statuses(manifest) != before:
            raise Changed(f"{root} keeps changing")

    def _item(self, path: Path, *, is_final: bool) -> Item:
        stamp = stamp_of(path) if is_final else ""
        if not stamp or stamp not in self._known:
            with path.open("rb") as file:
                md5 = hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False))
            self._known[stamp] = md5.hexdigest()
        return Item(path.stat().st_size, self._known[stamp], stamp)

    def read(self, name: str) -> bytes:
        if name in self._manifests:
            return self._manifests[name]
        with contextlib.suppress(FileNotFoundError):
            if digest(data := self.paths[name].read_bytes()) == self.items[name].digest:
                return data
        raise Changed(f"{self.paths[name]} changed while it was being sent; `mmreplay verify` finds damage")


def _journal_statuses(manifest: Manifest) -> list[object]:
    journals = [manifest.journal("commits", p) for p in manifest.partitions]
    return [journal.status() for journal in (*journals, *map(manifest.journal, SHARED_JOURNALS))]


def _sending(root: Path) -> Lock:
    return Lock(root / JOURNAL / "sync.lock", f"another sync is sending {root}")


@contextlib.contextmanager
def at_rest(root: Path, known: dict[str, str], *, is_restless: bool) -> Iterator[Folder]:
    """A closed store is read in place. Of any other, or one that keeps changing, a snapshot is taken."""
    frozen, is_writable = root / JOURNAL / "outgoing", True
    if frozen.exists():  # a killed sync's snapshot keeps evicted files on the disk
        with contextlib.suppress(OSError), _sending(root):
            disk.remove_tree(frozen)
    if not is_restless and all(commit.closed for commit in last_commits(Manifest.read(root))):
        if (folder := Folder(root, known)).is_closed:  # a writer may have come since
            yield folder
            return
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(_sending(root))
        except LockedError:
            raise
        except OSError:
            scratch = temporary.Folder()
            stack.callback(scratch.remove)
            frozen, is_writable = scratch.path / "store", False
        disk.remove_tree(frozen)
        stack.callback(disk.remove_tree, frozen)
        checkpoints.snapshot(root, frozen, locks=is_writable)
        yield Folder(root, known, frozen)
