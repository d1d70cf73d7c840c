"""Publishes a store again with its updates folded in, and with other extras or another capacity."""

import contextlib
from dataclasses import replace
from pathlib import Path

from mmreplay.errors import LockedError
from mmreplay.storage import generation, locking
from mmreplay.storage.format import commits
from mmreplay.storage.format.commits import Commit
from mmreplay.storage.format.control import Control
from mmreplay.storage.format.manifest import SHARED_JOURNALS, Manifest
from mmreplay.storage.rewriting import Rewriter, damaged
from mmreplay.storage.updates.overlay import Overlay
from mmreplay.storage.writing.takeover import close_abandoned
from mmreplay.system import disk


def folded(manifest: Manifest) -> Manifest:
    """As it will be once its updates are in the columns."""
    return replace(manifest, updated=(), folds=manifest.folds + bool(manifest.updated))


def last_commits(manifest: Manifest) -> list[Commit]:
    return [commits.read(manifest.journal("commits", p), manifest.layout) for p in manifest.partitions]


def is_closed(manifest: Manifest, last: list[Commit]) -> bool:
    """Whether the columns are all there is, and their metadata is up to date."""
    return all(commit.closed for commit in last) and not manifest.updated


def checked_overlay(manifest: Manifest, last: list[Commit]) -> Overlay:
    """The updates of the steps of these commits. Raises CorruptError if one is damaged."""
    overlay = Overlay(manifest, Control(manifest, writable=False), last, [commit.head.end for commit in last])
    overlay.check()
    return overlay


def revise(old: Manifest, wanted: Manifest) -> None:
    """Makes `wanted` the next generation. The caller holds every lock."""
    for partition in old.partitions:
        close_abandoned(old, Control(old, writable=True), partition)
    last = last_commits(old)
    overlay = checked_overlay(old, last)
    with generation.building(folded(wanted)) as new:
        try:
            for partition, commit in enumerate(last):
                Rewriter(old, new, partition, commit, overlay).run()
            for name in SHARED_JOURNALS:
                disk.sync(old.journal(name).path)  # its last entry may be that of a killed handle
                generation.link_or_copy(old.journal(name).path, new.journal(name).path)
        except FileNotFoundError as error:
            raise damaged(error.filename, "is missing") from None


def fold_if_unused(root: Path) -> None:
    """Writes the updates into the columns, unless another handle is still at work and so will."""
    if (manifest := Manifest.read(root)).updated:
        with contextlib.suppress(LockedError), locking.exclusive(manifest, keeps_gate=True) as current:
            if current.updated:
                revise(current, current)


def fold_copy(source: Manifest, copy: Manifest) -> None:
    """Writes a store's updates into a closed copy of it that is not published yet."""
    last = last_commits(copy)
    overlay = checked_overlay(source, last)
    for partition, commit in enumerate(last):
        Rewriter(copy, copy, partition, commit, overlay).run()


def check_none_evicted(source: Manifest, copy: Manifest) -> None:
    """For a `fold_copy` without the notes lock, which makes the owner keep evicted steps' updates."""
    rows = source.layout.step_rows
    for now, then in zip(last_commits(source), last_commits(copy), strict=True):
        if now.head.first // rows > then.head.first // rows:
            raise LockedError(f"the writer of {source.root} evicts faster than a copy can follow")
