"""A store as a whole: creating it, taking its locks, and finding out where each partition stands."""

import contextlib
import re
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from mmreplay.errors import LockedError, StoreExistsError
from mmreplay.storage import commits, control, copies, disk, metadata
from mmreplay.storage.commits import Commit, Head
from mmreplay.storage.control import Control
from mmreplay.storage.journal import Entry, Journal
from mmreplay.storage.locks import Lock, is_held
from mmreplay.storage.manifest import JOURNAL, METADATA, SHARED_JOURNALS, Manifest, is_unfinished
from mmreplay.storage.partition import Partition, Progress

_GATE = "gate.lock"
_PATIENCE = 60.0  # for locks that are only ever held for one short task


def gate(root: Path) -> Lock:
    """Held while taking the other locks, so that a handle which only tidies up turns nobody away."""
    return Lock(root / JOURNAL / _GATE, f"{root} is busy: another process is stuck opening it", _PATIENCE)


def settle(root: Path) -> None:
    """Comes before writing to a generation: whoever published it may have died before its sync."""
    disk.sync(root)


def notes_lock(root: Path, *, wait: bool = True) -> Lock:
    return Lock(
        root / JOURNAL / "notes.lock", f"{root} is being rewritten by another process", _PATIENCE * wait
    )


def priorities_lock(root: Path) -> Lock:
    return Lock(root / JOURNAL / "priorities.lock", f"another handle already saves the priorities of {root}")


def _writer_lock_path(root: Path, partition: int) -> Path:
    return root / JOURNAL / f"writer-{partition}.lock"


def lock_any(root: Path, partitions: Iterable[int]) -> tuple[int, Lock]:
    """The first of these partitions that has no writer, and its lock."""
    numbers = list(partitions)
    for pause in (0, 0.02):  # a reader that asks about a lock holds it for an instant
        time.sleep(pause)
        for number in numbers:
            with contextlib.suppress(LockedError):
                return number, Lock(_writer_lock_path(root, number), "")
    taken = "another writer" if len(numbers) == 1 else f"all its {len(numbers)} writers"
    raise LockedError(f"{root} is locked: it already has {taken}")


@contextlib.contextmanager
def exclusive(
    manifest: Manifest, *, has_writer: int = -1, has_priorities: bool = False, is_readable: bool = True
) -> Iterator[Manifest]:
    """Takes every lock of a store that the caller does not have, and gives the manifest as it is then."""
    root = manifest.root
    with contextlib.ExitStack() as locks:
        # The gate stays shut for no longer than this, so that others get their refusal at once.
        with gate(root):
            for partition in manifest.partitions:
                if partition != has_writer:
                    locks.enter_context(lock_any(root, [partition])[1])
            if not has_priorities:
                locks.enter_context(priorities_lock(root))
        locks.enter_context(notes_lock(root))
        manifest = Manifest.read(root) if is_readable else manifest
        settle(root)
        remove_other_generations(manifest)
        yield manifest


def remove_other_generations(manifest: Manifest) -> None:
    """Clears what a rewrite replaced, or left when killed. The caller's lock rules out a running one."""
    current = {manifest.folder(partition).name for partition in manifest.partitions}
    others = [
        path
        for path in manifest.root.iterdir()
        if re.fullmatch(r"\d+(\.\d+)?", path.name) and path.name not in current
    ]
    for path in others:
        disk.remove_tree(path)


def make_partition_folders(manifest: Manifest, partition: int) -> None:
    folder = manifest.folder(partition)
    disk.make_folder(folder)
    documents = {folder / JOURNAL: metadata.JOURNAL_FOLDER}
    documents |= {folder / column.name: metadata.array(column, 0, 0) for column in manifest.layout.columns}
    for path, document in documents.items():
        disk.make_folder(path)
        metadata.write(path, document)
    metadata.write(folder, metadata.GROUP)  # last, as it also syncs the names of the folders above


def create(manifest: Manifest, random: Entry) -> bool:
    """Makes an empty store, unless one is there. The root's `zarr.json` appears last, by rename."""
    root = manifest.root
    if (root / METADATA).exists():
        return False
    make_root(root)
    with gate(root):
        if (root / METADATA).exists():
            return False
        draft = root / f"{METADATA}.new"
        disk.publish(draft, [manifest.encode()])  # from here on, what lies about is known to be ours
        remove_other_generations(replace(manifest, generation=1))
        metadata.write(root / JOURNAL, metadata.JOURNAL_FOLDER)
        for partition in manifest.partitions:
            make_partition_folders(manifest, partition)
            empty = commits.encode(Commit.empty(manifest.layout), manifest.layout)
            manifest.journal("commits", partition).write(empty, whole=True)
        for name in SHARED_JOURNALS:
            manifest.journal(name).write(random if name == "random" else Entry({}), whole=True)
        disk.publish(manifest.spare_path, [manifest.encode()])
        disk.remove(root / JOURNAL / "control")
        Control(manifest, writable=True)
        disk.sync(root)  # or the manifest could outlive the folders that it names
        disk.rename(draft, root / METADATA)
        disk.sync(root)  # now the store exists
    return True


def make_root(root: Path) -> None:
    """Makes the folder for a new store, as far as its locks need it."""
    _check_vacant(root)
    for folder in [*reversed(root.parents), root]:
        if not folder.exists():
            disk.make_folder(folder)
        with contextlib.suppress(OSError):  # folders above may be unreadable, or of a kind that cannot sync
            disk.sync(folder.parent)  # or a power cut could lose the whole store
    disk.make_folder(root / JOURNAL)


def _check_vacant(root: Path) -> None:
    if not root.exists() or is_unfinished(root):
        return
    if not root.is_dir():
        raise StoreExistsError(f"{root} is a file")
    ours = {JOURNAL, f"{JOURNAL}/{_GATE}", f"{METADATA}.new{disk.UNFINISHED}", "lost+found"}
    names = [path.name for path in root.iterdir()]
    if (root / JOURNAL).is_dir():
        names += [f"{JOURNAL}/{path.name}" for path in (root / JOURNAL).iterdir()]
    # Another process may have begun, or even finished, to create it meanwhile.
    if not ours.issuperset(names) and not is_unfinished(root) and not (root / METADATA).exists():
        raise StoreExistsError(f"{root} is neither empty nor a store: it has no {METADATA}")


@dataclass(frozen=True)
class Standing:
    """Where a partition stands: its last commit, and whether the control file's head may be believed."""

    journal: Journal
    commit: Commit
    head: Head
    is_live: bool


def survey(
    manifest: Manifest, shared: Control, partition: int, *, has_lock: bool = False, checks_copies: bool = True
) -> Standing:
    slot, journal = shared.slot(partition), manifest.journal("commits", partition)
    sequence_before = int(slot[control.SEQUENCE])
    commit = commits.read(journal, manifest.layout)
    head = control.read_head(slot, manifest)
    is_live = (
        not commit.closed
        and shared.is_signed(manifest, partition, any_mount=True)
        # A writer that is alive vouches for its page cache, even to a reader in another container.
        and (
            shared.is_signed(manifest, partition)
            or (not has_lock and is_held(_writer_lock_path(manifest.root, partition)))
        )
        and sequence_before <= journal.sequence <= int(slot[control.SEQUENCE]) + 1
        and head.end >= commit.head.end
        and head.first >= commit.head.first
    )
    if not is_live:
        if checks_copies and not commit.closed and is_copy(commit, journal):
            commit = copies.newest_whole_commit(manifest, partition, journal)
        return Standing(journal, commit, commit.head, False)
    frame_ends = tuple(map(max, head.frame_ends, commit.head.frame_ends))
    return Standing(journal, commit, replace(head, frame_ends=frame_ends), True)


def is_copy(commit: Commit, journal: Journal) -> bool:
    return commit.home != journal.path.parent.stat().st_ino


def take_over(
    manifest: Manifest, shared: Control, number: int, *, to_add: bool
) -> tuple[Partition, Progress]:
    """Recovers a partition whose lock the caller holds. It is the caller's to commit or close."""
    standing = survey(manifest, shared, number, has_lock=True)
    commit, head = standing.commit, standing.head
    if standing.is_live:
        shared.slot(number)[control.SEQUENCE] = standing.journal.sequence
    else:
        shared.revoke(number)
        shared.announce(control.WRITERS)
        if not commit.closed:
            commit = replace(commit, rollbacks=(*commit.rollbacks, (head.end, head.episodes)))
    partition = Partition(manifest, number, standing.journal, commit)
    return partition, partition.recover(head, cut=to_add and not commit.resumes)


def close_abandoned(manifest: Manifest, shared: Control, number: int) -> None:
    """Finishes what a dead writer left. The caller holds the partition's lock."""
    if not commits.read(manifest.journal("commits", number), manifest.layout).closed:
        partition, progress = take_over(manifest, shared, number, to_add=False)
        # Closing rewrites the arrays' metadata, so a power cut must not bring back an older, closed commit.
        partition.commit(progress, whole=True)
        partition.close(progress)
        shared.announce(control.WRITERS)


def tidy(root: Path, partitions: Iterable[int]) -> None:
    """Closes those of the partitions that have no writer."""
    for number in partitions:
        with gate(root), contextlib.suppress(LockedError), Lock(_writer_lock_path(root, number), ""):
            manifest = Manifest.read(root)
            close_abandoned(manifest, Control(manifest, writable=True), number)
