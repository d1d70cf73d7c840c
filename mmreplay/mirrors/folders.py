"""The inventory of a store in a folder, and the files that syncs keep there."""

import contextlib
import hashlib
import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from mmreplay.errors import CorruptError, LockedError
from mmreplay.mirrors import history
from mmreplay.mirrors.history import History
from mmreplay.mirrors.inventory import (
    CHECKPOINTS,
    MANIFESTS,
    NAME,
    Changed,
    Inventory,
    Item,
    digest,
    prefix_of,
    scratch,
)
from mmreplay.storage import checkpoints, generation, locking
from mmreplay.storage.format.commits import Commit
from mmreplay.storage.format.control import Control
from mmreplay.storage.format.manifest import JOURNAL, METADATA, SHARED_JOURNALS, Manifest
from mmreplay.storage.recovery.survey import is_copy, survey
from mmreplay.storage.revising import is_closed, last_commits
from mmreplay.system import anchors, disk
from mmreplay.system.locks import Lock

INCOMING, _OUTGOING = f"{JOURNAL}/incoming", f"{JOURNAL}/outgoing"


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
        receipt = Receipt.read(root)
        super().__init__(str(root))
        self.paths: dict[str, Path] = {}
        self._manifests: dict[str, bytes] = {}
        self._statuses: dict[str | None, list[object]] = {}
        self._known = dict(known)
        self._home = root.parents[2] if checkpoints.is_one(root) else root  # a checkpoint shares its history
        self.restores, self.history = Manifest.read(root).restores, History.read(self._home)
        with contextlib.suppress(FileNotFoundError):
            self.identity = stamp_of(self._home / JOURNAL / METADATA)
        names = checkpoints.names(root)
        self.stamps, self.own_checkpoints = receipt.digests, set(names) - set(receipt.checkpoints)
        try:
            for checkpoint in names:
                self._take(root / prefix_of(checkpoint), checkpoint)
            self._take(frozen or root, None)
        except (CorruptError, FileNotFoundError) as error:
            if isinstance(error, CorruptError) and names == checkpoints.names(root):
                raise
            raise Changed(f"{root} keeps changing: {error}") from error
        finally:
            anchors.check(root)  # or these could be the files of two stores
        manifest, last = self.standing()
        self.is_closed = is_closed(manifest, last)
        journals = (manifest.journal("commits", partition) for partition in manifest.partitions)
        self.was_written = not all(map(is_copy, last, journals))

    def _take(self, root: Path, checkpoint: str | None) -> None:
        manifest, prefix = Manifest.read(root), prefix_of(checkpoint)
        self._statuses[checkpoint] = _journal_statuses(manifest)
        self._standings[checkpoint] = manifest, last_commits(manifest)
        final = self.final_names(checkpoint)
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
            self._manifests[prefix + name] = data = replace(manifest, generation=0).encode()
            self.items[prefix + name] = Item(len(data), digest(data))
        self.check_unchanged(checkpoint)

    def check_unchanged(self, checkpoint: str | None) -> None:
        if _journal_statuses(self.standing(checkpoint)[0]) != self._statuses[checkpoint]:
            raise Changed(f"{self.location} keeps changing")

    def reached(self) -> list[Commit]:
        manifest = self.standing()[0]
        shared = Control(manifest, writable=False)
        surveys = (survey(manifest, shared, p, checks_copies=False) for p in manifest.partitions)
        return [replace(found.commit, head=found.head) for found in surveys]

    def remember(self, marks: tuple[str, ...]) -> bool:
        try:
            history.update(self._home, lambda old: old.after(marks))
        except OSError:  # the store is read-only here, or its disk is full
            return False
        return True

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


def sweep_outgoing(root: Path) -> None:
    if (root / _OUTGOING).exists():
        with contextlib.suppress(OSError), _sending(root):
            disk.remove_tree(root / _OUTGOING)


def sweep(root: Path) -> None:
    """Deletes what killed syncs left, which keeps evicted files on the disk. Running ones lose nothing."""
    sweep_outgoing(root)
    if (root / INCOMING).exists():
        with contextlib.suppress(OSError), locking.notes_lock(root, wait=False):
            disk.sync_folders(root / CHECKPOINTS)  # which this folder would have told the next sync to do
            disk.remove_tree(root / INCOMING)


@contextlib.contextmanager
def at_rest(root: Path, known: dict[str, str], *, always_freeze: bool) -> Iterator[Folder]:
    """A closed store is read in place. Of any other, a snapshot is taken."""
    frozen, is_writable = root / _OUTGOING, True
    sweep_outgoing(root)
    if not always_freeze and is_closed(manifest := Manifest.read(root), last_commits(manifest)):
        if (folder := Folder(root, known)).is_closed:  # a writer may have come since
            yield folder
            return
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(_sending(root))
        except LockedError:
            raise
        except OSError:  # the store is read-only here
            frozen, is_writable = stack.enter_context(scratch()) / "store", False
        disk.remove_tree(frozen)
        stack.callback(disk.remove_tree, frozen)
        checkpoints.snapshot(root, frozen, locks=is_writable)
        yield Folder(root, known, frozen)
