"""Folds a store's updates in, and gives it other extras or another capacity."""

import contextlib
from dataclasses import replace
from pathlib import Path

import numpy as np

from mmreplay.errors import LockedError
from mmreplay.layout.columns import Column
from mmreplay.storage import generation, locking
from mmreplay.storage.format import commits, metadata
from mmreplay.storage.format.commits import Commit, Head
from mmreplay.storage.format.control import Control
from mmreplay.storage.format.manifest import SHARED_JOURNALS, Manifest
from mmreplay.storage.recovery.damage import has_spare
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
    """Makes `wanted` the store's manifest. The caller holds every lock."""
    _close_all(old)
    if _strays(old):  # the spare manifest may name them, and a new column may need one's place
        _take_back(old)
    kept = len(old.layout.columns)
    if wanted.layout.columns[:kept] != old.layout.columns:
        return _rewrite(old, wanted)
    # The files stay as they are, so this costs little whatever the store's size.
    try:
        for partition, commit in enumerate(last_commits(old)):
            for number in range(kept, len(wanted.layout.columns)):
                _write_zeros(
                    wanted.column_folder(partition, number), wanted.layout.columns[number], commit.head
                )
            if len(wanted.layout.columns) > kept:
                disk.sync(wanted.folder(partition))  # or the manifest could outlive the folders that it names
    except OSError:
        for path in _strays(old):
            disk.remove_tree(path)
        raise
    generation.replace_manifest(wanted)
    _close_all(wanted)


def _close_all(manifest: Manifest) -> None:
    shared = Control(manifest, writable=True)
    for partition in manifest.partitions:
        close_abandoned(manifest, shared, partition)


def _write_zeros(folder: Path, column: Column, head: Head) -> None:
    """A new column. Its full files never change, so they are all one file."""
    disk.make_folder(folder)
    chunks, zeros = column.chunks(head.first, head.end), np.zeros(column.file_bytes, np.uint8)
    source = folder / column.key(chunks.start)
    for chunk in chunks:
        path, rows = folder / column.key(chunk), head.end - chunk * column.rows
        if chunk > chunks.start and rows >= column.rows:
            generation.link_or_copy(source, path)
        else:
            generation.write(path, zeros, np.arange(column.rows) < rows)
    metadata.write(folder, metadata.array(column, head.first, head.end))


def tidy(manifest: Manifest) -> None:
    """Takes back what a killed process had done towards a manifest that it never published."""
    if _strays(manifest) or _has_other_spare(manifest):
        with contextlib.suppress(LockedError), locking.notes_lock(manifest.root, wait=False):
            locking.settle(manifest.root)
            _take_back(Manifest.read(manifest.root))


def _take_back(manifest: Manifest) -> None:
    """The caller holds the notes lock."""
    if _has_other_spare(manifest):
        disk.publish(manifest.spare_path, [manifest.encode()])
    else:  # whoever put it back may have died before syncing it, and the one before names the strays
        disk.sync(manifest.spare_path.parent)
    for path in _strays(manifest):
        disk.remove_tree(path)


def _has_other_spare(manifest: Manifest) -> bool:
    return (
        has_spare(manifest)
        and Manifest.read(manifest.root, manifest.spare_path).encode() != manifest.encode()
    )


def _strays(manifest: Manifest) -> list[Path]:
    names = {column.name for column in manifest.layout.columns}
    return [
        path
        for p in manifest.partitions
        for path in manifest.folder(p).glob("extras-*")
        if path.name not in names
    ]


def _rewrite(old: Manifest, wanted: Manifest) -> None:
    """Makes `wanted` the next generation of a closed store."""
    last = last_commits(old)
    overlay = checked_overlay(old, last)
    with generation.building(folded(wanted)) as new:
        try:
            for partition, commit in enumerate(last):
                Rewriter(old, new, partition, commit, overlay).run()
            for name in SHARED_JOURNALS:
                generation.link_or_copy(old.journal(name).path, new.journal(name).path)
        except FileNotFoundError as error:
            raise damaged(error.filename, "is missing") from None


def fold_if_unused(root: Path) -> None:
    """Writes the updates into the columns, unless another handle is still at work and so will."""
    if (manifest := Manifest.read(root)).updated:
        with contextlib.suppress(LockedError), locking.exclusive(manifest, keeps_gate=True) as current:
            if current.updated:
                _close_all(current)
                _rewrite(current, current)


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
