"""The locks between the processes that share a store. Readers take none."""

import contextlib
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from mmreplay.errors import LockedError
from mmreplay.storage.format.manifest import JOURNAL, Manifest
from mmreplay.system import anchors, disk
from mmreplay.system.locks import Lock, is_held

GATE, _BARRIER = "gate.lock", "barrier.lock"
_PATIENCE = 60.0  # for locks that are only ever held for one short task


def gate(root: Path) -> Lock:
    """Held while taking the other locks, so that a handle which holds one only briefly refuses nobody."""
    return Lock(root / JOURNAL / GATE, f"{root} is busy: another process is stuck opening it", _PATIENCE)


def settle(root: Path) -> None:
    """Syncs the manifest before a write that rests on it: its publisher may have died before doing so."""
    disk.sync(root)


def notes_lock(root: Path, *, wait: bool = True) -> Lock:
    """Guards the journals that any handle may write, the checkpoints, and the choice of generation.

    It is named after `notes`, the journal of the infos.
    """
    return Lock(
        root / JOURNAL / "notes.lock", f"{root} is being rewritten by another process", _PATIENCE * wait
    )


def priorities_lock(root: Path) -> Lock:
    return Lock(root / JOURNAL / "priorities.lock", f"another handle already saves the priorities of {root}")


def updates_lock(root: Path) -> Lock:
    return Lock(root / JOURNAL / "updates.lock", f"another handle already updates the values of {root}")


def index_lock(root: Path) -> Lock:
    return Lock(root / JOURNAL / "episodes.lock", f"another handle is saving the index of {root}")


def writer_lock_path(root: Path, partition: int) -> Path:
    return root / JOURNAL / f"writer-{partition}.lock"


def live_lock_path(root: Path, subject: int | str) -> Path:
    return root / JOURNAL / f"live-{subject}.lock"


def live_lock(root: Path, subject: int | str) -> Lock:
    """The owner of a partition or of the updates takes it once it has recovered, for readers to follow."""
    return Lock(live_lock_path(root, subject), f"{root} is busy: a reader is stuck opening it", _PATIENCE)


def lock_any(root: Path, partitions: Iterable[int]) -> tuple[int, Lock]:
    """The first of these partitions that has no writer, and its lock. The caller holds the gate."""
    numbers = list(partitions)
    for number in numbers:
        with contextlib.suppress(LockedError):
            return number, Lock(writer_lock_path(root, number), "")
    taken = "another writer" if len(numbers) == 1 else f"all its {len(numbers)} writers"
    raise LockedError(f"{root} is locked: it already has {taken}")


def check_not_barred(root: Path) -> None:
    """Raises LockedError during `barring_writers`. The caller holds the gate."""
    if is_held(root / JOURNAL / _BARRIER):
        raise LockedError(f"{root} is locked: another handle is rewriting it")


@contextlib.contextmanager
def barring_writers(root: Path, partitions: Iterable[int], *, has_gate: bool = False) -> Iterator[None]:
    """Makes sure that these partitions have no writer, and keeps new writers out of all.

    One lock does that, since a lock for each of thousands of partitions would take too many descriptors.
    """
    with contextlib.ExitStack() as barrier:
        # The gate is held only briefly, so that others are refused at once rather than kept waiting.
        with contextlib.nullcontext() if has_gate else gate(root):
            check_not_barred(root)
            barrier.enter_context(Lock(root / JOURNAL / _BARRIER, ""))
            for partition in partitions:
                lock_any(root, [partition])[1].release()
        yield


def anchor(root: Path) -> anchors.Anchor:
    """Ties paths to the store that is at `root` now. Raises NotAStoreError if there is none."""
    try:
        return anchors.Anchor(root, JOURNAL)
    except (FileNotFoundError, NotADirectoryError):
        Manifest.read(root)  # raises the error that best describes what is there instead
        return anchors.Anchor(root, ".")


@contextlib.contextmanager
def exclusive(
    manifest: Manifest,
    *,
    has_writer: int = -1,
    has_priorities: bool = False,
    has_updates: bool = False,
    is_readable: bool = True,
    keeps_gate: bool = False,
) -> Iterator[Manifest]:
    """Takes every lock of a store, and gives the manifest as it is then, with an anchored root.

    The caller may already hold the lock of the partition `has_writer`, and those of the priorities and
    the updates. Unless `is_readable`, the root's manifest is damaged, and the given one stands in for it.
    With `keeps_gate`, whoever wants a lock meanwhile waits instead of being refused.
    """
    with contextlib.ExitStack() as locks:
        root = manifest.root
        if not anchors.is_anchored(root):
            root = locks.enter_context(anchor(root)).root
        if keeps_gate:
            locks.enter_context(gate(root))
        locks.enter_context(
            barring_writers(root, set(manifest.partitions) - {has_writer}, has_gate=keeps_gate)
        )
        if not has_updates:
            locks.enter_context(updates_lock(root))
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
