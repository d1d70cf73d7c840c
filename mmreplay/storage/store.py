"""A store as a whole: creating it, taking its locks, and finding out where each partition stands."""

import contextlib
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from mmreplay.errors import LockedError, StoreExistsError
from mmreplay.storage import anchors, commits, control, copies, disk, metadata, uncommitted
from mmreplay.storage.commits import Commit, Head
from mmreplay.storage.control import Control
from mmreplay.storage.journal import Entry, Journal
from mmreplay.storage.locks import Lock, is_held
from mmreplay.storage.manifest import JOURNAL, METADATA, SHARED_JOURNALS, Manifest, is_unfinished
from mmreplay.storage.partition import Partition, Progress

_GATE, _BARRIER = "gate.lock", "barrier.lock"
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


def _live_lock_path(root: Path, partition: int) -> Path:
    return root / JOURNAL / f"live-{partition}.lock"


def live_lock(root: Path, partition: int) -> Lock:
    """A writer holds it once it has recovered, and so tells readers that they may follow its head."""
    return Lock(_live_lock_path(root, partition), f"{root} is busy: a reader is stuck opening it", _PATIENCE)


def lock_any(root: Path, partitions: Iterable[int]) -> tuple[int, Lock]:
    """The first of these partitions that has no writer, and its lock. The caller holds the gate."""
    numbers = list(partitions)
    for number in numbers:
        with contextlib.suppress(LockedError):
            return number, Lock(_writer_lock_path(root, number), "")
    taken = "another writer" if len(numbers) == 1 else f"all its {len(numbers)} writers"
    raise LockedError(f"{root} is locked: it already has {taken}")


def check_not_barred(root: Path) -> None:
    """The caller holds the gate."""
    if is_held(root / JOURNAL / _BARRIER):
        raise LockedError(f"{root} is locked: another handle is rewriting it")


@contextlib.contextmanager
def barring_writers(root: Path, partitions: Iterable[int]) -> Iterator[None]:
    """Makes sure that these partitions have no writer, and keeps new writers out of all.

    One lock does that, since a lock for each of thousands of partitions would take too many descriptors.
    """
    with contextlib.ExitStack() as barrier:
        # The gate stays shut for no longer than this, so that others get their refusal at once.
        with gate(root):
            check_not_barred(root)
            barrier.enter_context(Lock(root / JOURNAL / _BARRIER, ""))
            for partition in partitions:
                lock_any(root, [partition])[1].release()
        yield


def anchor(root: Path) -> anchors.Anchor:
    try:
        return anchors.Anchor(root, JOURNAL)
    except (FileNotFoundError, NotADirectoryError):
        Manifest.read(root)  # which says best what is there instead
        return anchors.Anchor(root, ".")


@contextlib.contextmanager
def exclusive(
    manifest: Manifest, *, has_writer: int = -1, has_priorities: bool = False, is_readable: bool = True
) -> Iterator[Manifest]:
    """Takes every lock of a store that the caller does not have, and gives the manifest as it is then."""
    with contextlib.ExitStack() as locks:
        root = manifest.root
        if not anchors.is_anchored(root):
            root = locks.enter_context(anchor(root)).root
        locks.enter_context(barring_writers(root, set(manifest.partitions) - {has_writer}))
        if not has_priorities:
            locks.enter_context(priorities_lock(root))
        locks.enter_context(notes_lock(root))
        current = Manifest.read(root) if is_readable else replace(manifest, root=root)
        if current.store_id != manifest.store_id:
            raise LockedError(f"another process has just replaced {root}")
        settle(root)
        remove_other_generations(current)
        yield current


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
    """Where a partition stands."""

    journal: Journal
    commit: Commit
    head: Head  # at or beyond the commit's
    is_live: bool  # a writer on this host keeps moving the head in the control file


def survey(manifest: Manifest, shared: Control, partition: int, *, checks_copies: bool = True) -> Standing:
    journal = manifest.journal("commits", partition)
    while True:
        status = journal.status()
        commit = commits.read(journal, manifest.layout)
        if commit.closed:
            return Standing(journal, commit, commit.head, False)
        is_signed = shared.is_signed(manifest, partition)
        if is_signed and is_held(_live_lock_path(manifest.root, partition)):
            head = control.read_head(shared.slot(partition), manifest)
            is_live = True
        else:
            if checks_copies and is_copy(commit, journal):
                commit = copies.newest_whole_commit(manifest, partition, journal)
            head, is_live = commit.head, False
            if commit.running_sum is not None or is_signed:  # without a sum, only the signature vouches
                head = uncommitted.whole_head(manifest, partition, commit, shared.slot(partition).copy())
        # A writer that took over meanwhile may have committed the steps, and moved the slot on.
        if head != commit.head or is_live or journal.status() == status:
            return Standing(journal, commit, head, is_live)


def is_copy(commit: Commit, journal: Journal) -> bool:
    return commit.home != journal.path.parent.stat().st_ino


def take_over(
    manifest: Manifest, shared: Control, number: int, *, to_add: bool
) -> tuple[Partition, Progress]:
    """Recovers a partition whose lock the caller holds. It is the caller's to commit or close."""
    standing = survey(manifest, shared, number)
    commit, head = standing.commit, standing.head
    shared.revoke(number)
    shared.announce(control.WRITERS)
    if not commit.closed:
        # Even a whole head may be just an older one that reached the disk, and later ids may be in use.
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
            check_not_barred(root)
            manifest = Manifest.read(root)
            close_abandoned(manifest, Control(manifest, writable=True), number)
