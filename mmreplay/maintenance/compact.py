"""`mmreplay.compact`: writes the store again as a new generation, which replaces the old by one rename."""

import contextlib
import os
from dataclasses import replace
from typing import Any

import numpy as np

from mmreplay.layout import choices, planning
from mmreplay.layout.choices import Compression
from mmreplay.layout.rows import PARTITION_SHIFT
from mmreplay.maintenance import recoding
from mmreplay.maintenance.inspect import bytes_on_disk, unshared_bytes
from mmreplay.maintenance.verify import Counter, Progress
from mmreplay.sampling import saved_priorities
from mmreplay.sampling.priorities import Priorities
from mmreplay.sampling.reader import Reader
from mmreplay.schema.arguments import local_path
from mmreplay.storage import generation, locking, revising
from mmreplay.storage.format.commits import Commit
from mmreplay.storage.format.control import Control
from mmreplay.storage.format.infos import Infos
from mmreplay.storage.format.journal import Entry
from mmreplay.storage.format.manifest import Manifest
from mmreplay.storage.ranges import joined, within
from mmreplay.storage.reading.files import Files, episodes, needed_ranges, step_rows
from mmreplay.storage.reading.view import View
from mmreplay.storage.recovery.damage import Examination
from mmreplay.storage.rewriting import Rewriter, damaged
from mmreplay.storage.updates.overlay import Overlay
from mmreplay.storage.writing.takeover import close_abandoned

_LEAST_GAIN = 16  # bytes a partition; checksums and inode numbers differ in length by chance


class _NoGain(Exception):
    """Discards the new generation."""


def compact(
    path: str | os.PathLike[str], compression: Compression | None = None, *, progress: Progress | None = None
) -> dict[str, Any]:
    """Drops evicted frames and deleted steps' values, and compresses the rest harder. Ids stay.

    It is safe to kill. Unless `compression` changes, the store grows only where updates or deletions are
    written into files that a checkpoint shares.

    Args:
        path: The store's folder.
        compression: As in `create`. None keeps the store's, and a dict those of the fields that it
            does not name. "auto" leaves encoded pictures as they are.
        progress: Called as `progress(done, total)`.

    Returns:
        A dict with `bytes_before`, `bytes_after`, `bytes_saved` and `compression`.

    Raises:
        FileNotFoundError: There is no such store.
        LockedError: A handle has added steps, saved priorities or updated values, and is still open.
        CorruptError: The store is damaged. Repair it with `verify` first.
    """
    root = local_path(path)
    if compression is not None:
        choices.checked(compression)
    with locking.exclusive(Manifest.read(root)) as old:
        before = bytes_on_disk(old.root)
        for partition in old.partitions:
            close_abandoned(old, Control(old, writable=True), partition)
        view, last = View(old.root), revising.last_commits(old)
        had, settings = planning.compression_of(old.layout, old.compression), old.settings
        table = choices.carried_over(old.layout.schema.fields, had, compression)
        # An image that `add_extras` brought has a row for each step, so a codec for all passes it over.
        plain = {p.field.name for p in old.layout.placements if not p.geometry.framed}
        table |= dict.fromkeys(plain - choices.checked(compression or {}).keys(), "none")
        layout = planning.with_compression(
            old.layout, table, settings.partition_capacity, settings.frame_stack
        )
        wanted = replace(revising.folded(old), compression=table[""], layout=layout)
        is_same = planning.compression_of(layout, wanted.compression) == had
        reader, size = Reader(view), recoding.piece_steps(old.layout, layout)
        pieces = view.count() // size if recoding.changed(old.layout, layout) else 0
        view.check_reads()
        with contextlib.suppress(_NoGain), generation.building(wanted) as new, contextlib.closing(reader):
            examinations = [Examination(old, p, commit) for p, commit in enumerate(last)]
            counter = Counter(
                progress, pieces + 2 * sum(len(examination.chunks) for examination in examinations)
            )
            for examination in examinations:
                # Rows that are written again get new checksums, which would hide their damage for good.
                for fault in examination.faults(counter.advance):
                    raise damaged(fault.path, fault.problem)
            overlay = revising.checked_overlay(old, last)
            results = [_rewrite(reader, new, p, commit, overlay, counter) for p, commit in enumerate(last)]
            live = {episode for own, _ in results for episode in own}
            new.journal("notes").write(Infos().folded(old, live), whole=True)
            new.journal("priorities").write(_folded_priorities(view), whole=True)
            generation.copy_journal(old, new, "random")
            is_due = not is_same or old.updated or any(has_wiped for _, has_wiped in results)
            if not is_due and _growth(old, new) > -_LEAST_GAIN * len(old.partitions):
                raise _NoGain
        after = bytes_on_disk(old.root)
    return {
        "bytes_before": before,
        "bytes_after": after,
        "bytes_saved": before - after,
        "compression": planning.described(layout, wanted.compression),
    }


def _growth(old: Manifest, new: Manifest) -> int:
    """In bytes, once `new` has replaced `old`. Its manifest and the spare copy are still to be written."""
    files = sum(unshared_bytes(new.folder(p)) - unshared_bytes(old.folder(p)) for p in old.partitions)
    return files + 2 * len(new.encode()) - len(old.encode())


def _folded_priorities(view: View) -> Entry:
    if not view.manifest.journal("priorities").read()[-1].body:
        return Entry({})
    return saved_priorities.snapshot(
        view.read(Priorities(view).current), saved_priorities.stamp_of(view.standings)
    )


def _rewrite(
    reader: Reader, new: Manifest, partition: int, commit: Commit, overlay: Overlay, counter: Counter
) -> tuple[list[int], bool]:
    """Writes a partition anew. Returns its live episodes, and whether deleted values were wiped."""
    old, given = reader.view.manifest, recoding.recode(reader, new, partition, commit, counter.advance)
    found, stored = _in_use(old, Files(old, partition), commit)
    commit = replace(commit, deletions=commit.deletions.of_episodes(stored))
    frames, firsts, columns = {}, {}, new.layout.columns
    for was, now in zip(old.layout.framed, new.layout.framed, strict=True):
        frames[now.column] = ranges = found[was.column]
        first = int(ranges[0, 0]) if len(ranges) else commit.extents[was.column].end
        firsts[now.column] = first - first % columns[now.column].block
    plain = [p.column for p in new.layout.placements if not p.geometry.framed and len(commit.holes)]
    in_use = frames | dict.fromkeys(plain, joined(commit.live))

    def needed(number: int, chunk: int) -> np.ndarray | None:
        rows = np.arange(chunk * columns[number].rows, (chunk + 1) * columns[number].rows)
        return within(rows, in_use[number]) if number in in_use else None

    rewriter = Rewriter(old, new, partition, commit, overlay)
    rewriter.run(needed, firsts, counter.advance, given)
    live = np.append(stored, commit.deletions.splits[:, 2]) + (partition << PARTITION_SHIFT)
    return live.tolist(), rewriter.has_wiped


def _in_use(manifest: Manifest, files: Files, commit: Commit) -> tuple[dict[int, np.ndarray], np.ndarray]:
    """By column the ranges of frames that the live steps need, and the episodes that their rows name."""
    frames: dict[int, list[np.ndarray]] = {placement.column: [] for placement in manifest.layout.framed}
    stored = [np.zeros(0, np.int64)]
    for _, steps in step_rows(files, commit.live):
        stored.append(np.unique(episodes(steps)))
        for placement in manifest.layout.framed:
            links = commit.extents[placement.link]
            frames[placement.column].append(
                needed_ranges(files, placement, steps, [(links.first, links.end)])
            )
    return {number: joined([], *own) for number, own in frames.items()}, np.unique(np.concatenate(stored))
