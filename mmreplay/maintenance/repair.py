"""`verify(repair=True)`: a new generation with every intact step under its old id, and holes for the rest."""

import contextlib
import itertools
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from mmreplay.errors import CorruptError
from mmreplay.layout.rows import CUT, NEXT, PARTITION_SHIFT, PREVIOUS, PRIORITY
from mmreplay.maintenance import lost_commits
from mmreplay.sampling.randomness import Randomness
from mmreplay.storage import generation, locking, revising
from mmreplay.storage.format import metadata, sealed
from mmreplay.storage.format.commits import Commit, Extent
from mmreplay.storage.format.control import Control
from mmreplay.storage.format.journal import Entry
from mmreplay.storage.format.manifest import JOURNAL, METADATA, SHARED_JOURNALS, Manifest
from mmreplay.storage.ranges import Ranges, merged, within
from mmreplay.storage.reading.files import Files, span_sums, step_rows
from mmreplay.storage.recovery.damage import Examination, Fault, check_shared_files
from mmreplay.storage.recovery.survey import survey
from mmreplay.storage.rewriting import Rewriter
from mmreplay.storage.updates.damage import find_faults
from mmreplay.storage.updates.overlay import Overlay
from mmreplay.storage.updates.saved import Saved
from mmreplay.storage.writing.partition import find_newest
from mmreplay.system import disk

_LOST_WITH = {
    "priorities": "Updates of priorities were lost",
    "notes": "Changes to info and to the infos of episodes were lost",
    "random": "The random state was lost",
}


@dataclass
class Repair:
    """What a repair found and did."""

    faults: list[tuple[int, Fault]] = field(default_factory=list)  # each with its partition
    lost: Ranges = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    set_aside: Path | None = None


def repair(root: Path, decodes: bool) -> Repair:
    done = Repair()
    try:
        manifest = Manifest.read(root)
        disk.make_folder(root / JOURNAL)
    except CorruptError as error:
        manifest = generation.spare_manifest(root)
        done.faults.append((0, Fault.of(root / METADATA, error)))
    with locking.exclusive(manifest, is_readable=not done.faults) as old:
        done.faults += [(0, fault) for fault in check_shared_files(old)]
        commits = [_examine(old, partition, done, decodes) for partition in old.partitions]
        saved = _examine_updates(old, commits, done) if old.updated else None
        if done.faults:
            done.set_aside = _set_aside(old.root, [fault.path for _, fault in done.faults])
            metadata.write(old.root / JOURNAL, metadata.JOURNAL_FOLDER)  # which also syncs that folder's name
            with generation.building(revising.folded(old)) as new:
                for partition, commit in enumerate(commits):
                    faults = [fault for number, fault in done.faults if number == partition]
                    _rebuild(old, new, partition, commit, faults)
                if saved is not None:
                    _fold(old, new, saved)
                for name in SHARED_JOURNALS:
                    _salvage_journal(old, new, name, done)
    return done


def _examine(manifest: Manifest, partition: int, done: Repair, decodes: bool) -> Commit:
    """Adds a partition's faults to `done`. Returns a commit of all its steps, with holes for the lost."""
    shared = Control(manifest, writable=False)
    try:
        standing = survey(manifest, shared, partition, checks_copies=False)
        commit, head = standing.commit, standing.head
        if not commit.closed:
            commit = replace(commit, rollbacks=(*commit.rollbacks, (head.end, head.episodes)))
    except CorruptError as error:
        done.faults.append((partition, Fault.of(manifest.journal("commits", partition).path, error)))
        commit, head, note = lost_commits.reconstruct(manifest, shared, partition)
        done.notes.append(note)
    known_end, commit = commit.head.end, lost_commits.extended(manifest, commit, head)
    examination = Examination(manifest, partition, commit)
    faults = examination.faults(beside_writer=False)
    faults += examination.video_faults(faults) if decodes else []
    done.faults += [(partition, fault) for fault in faults]
    if any(fault.column == PRIORITY and fault.rows for fault in faults):
        done.notes.append(
            "Some priorities that were given to add were lost; those steps count as given none."
        )
    commit = _giving_up(partition, commit, faults, done)
    files = Files(manifest, partition, pads=True)
    newest = find_newest(files, commit.newest, [(max(low, known_end), high) for low, high in commit.live])
    return replace(commit, newest=newest[within(newest[:, 1], commit.live)])


def _giving_up(partition: int, commit: Commit, faults: list[Fault], done: Repair) -> Commit:
    """The commit without the steps that the faults cost."""
    lost, base = merged([steps for fault in faults for steps in fault.steps]), partition << PARTITION_SHIFT
    done.lost = merged([*done.lost, *((base | low, base | high) for low, high in lost)])
    return replace(commit, lost=tuple(merged([*commit.lost, *lost])), resumes=commit.resumes and not lost)


def _examine_updates(manifest: Manifest, commits: list[Commit], done: Repair) -> Saved | None:
    """What is left of the journal. A damaged value costs its step, whose old value would be wrong."""
    ends, saved = [commit.head.end for commit in commits], None
    try:
        saved = Saved(manifest, commits, ends)
    except CorruptError as error:
        done.faults.append((0, Fault.of(manifest.journal("updates").path, error)))
        with contextlib.suppress(CorruptError):
            saved = Saved(manifest, commits, ends, despite_damage=True)
        since = "an earlier commit" if saved else "when it was last closed"
        done.notes.append(f"Updates of values were lost, back to {since}.")
    faults = find_faults(manifest, commits, lambda: saved) if saved else []
    done.faults += faults
    for partition, commit in enumerate(commits):
        commits[partition] = _giving_up(partition, commit, [f for p, f in faults if p == partition], done)
    return saved


def _fold(old: Manifest, new: Manifest, saved: Saved) -> None:
    last = revising.last_commits(new)
    overlay = Overlay(old, Control(old, writable=False), last, [commit.head.end for commit in last])
    overlay.saved = saved
    for partition, commit in enumerate(last):
        Rewriter(new, new, partition, commit, overlay).run()


def _set_aside(root: Path, paths: list[Path]) -> Path:
    """Gives the damaged files a second name, which outlives their generation."""
    folder = next(path for n in itertools.count(1) if not (path := root / JOURNAL / f"damaged-{n}").exists())
    disk.make_folder(folder)
    for path in set(paths):
        with contextlib.suppress(FileNotFoundError, CorruptError):  # it is missing, or empty
            generation.link_or_copy(path, folder / "_".join(path.relative_to(root).parts))
    disk.sync(folder)  # their old names are about to be deleted
    return folder


def _rebuild(old: Manifest, new: Manifest, partition: int, commit: Commit, faults: list[Fault]) -> None:
    """Links a partition's sound files into the new generation, and rewrites the damaged ones."""
    source, target = Files(old, partition, pads=True), Files(new, partition)
    extents = [replace(extent, sums=extent.sums.copy()) for extent in commit.extents]
    for number, (column, extent) in enumerate(zip(source.columns, extents, strict=True)):
        for chunk in column.chunks(extent.first, extent.end):
            own = [fault for fault in faults if (fault.column, fault.chunk) == (number, chunk)]
            is_sealed = column.is_compressed and not source.plain_path(number, chunk).exists()
            is_sealed |= column.is_compressed and source.path(number, chunk).exists()
            old_path, path = (
                f.path(number, chunk) if is_sealed else f.plain_path(number, chunk) for f in (source, target)
            )
            if not own:
                generation.link_or_copy(old_path, path)
                continue
            if is_sealed:
                data = _intact_blocks(source, number, chunk)
            elif number == NEXT:
                data = _links(source, chunk, commit)
            else:
                data = _intact_rows(source, number, chunk, extent, [rows for f in own for rows in f.rows])
            generation.write(path, data)
    generation.finish_partition(new, partition, replace(commit, extents=tuple(extents)), commit.head)


def _intact_blocks(files: Files, number: int, chunk: int) -> np.ndarray:
    column = files.columns[number]
    try:
        rows, intact, _ = sealed.decode(column, files.path(number, chunk))
    except OSError:
        rows, intact = np.zeros(column.file_bytes, np.uint8), np.zeros(column.rows // column.block, bool)
    return sealed.encode(column, rows, intact)


def _intact_rows(files: Files, number: int, chunk: int, extent: Extent, bad: Ranges) -> np.ndarray:
    """The file with its bad rows blank. The extent's checksums are set to match."""
    column = files.columns[number]
    try:
        data = files.plain_bytes(number, chunk).copy()
    except OSError:
        data = np.zeros(column.file_bytes, np.uint8)
    rows = data.view(column.dtype).reshape(column.rows, -1)
    numbers = chunk * column.rows + np.arange(column.rows)
    rows[within(numbers, bad)] = -1 if number == PRIORITY else 0
    rows[numbers >= extent.end] = 0
    sums = span_sums(column, data, extent.settled - numbers[0])
    start = numbers[0] // column.span - extent.first_sum
    if start >= 0:
        extent.sums[start : start + len(sums)] = sums[: max(0, len(extent.sums) - start)]
    return data


def _links(files: Files, chunk: int, commit: Commit) -> np.ndarray:
    """A file of `next`, made anew from the links that point back."""
    size = files.columns[NEXT].rows
    links = np.zeros(size, np.int32)
    links[: commit.head.end - chunk * size] = CUT
    for ids, steps in step_rows(files, commit.live):
        distances = steps[:, PREVIOUS // 4].astype(np.int64)
        sources = ids - distances - chunk * size
        is_here = (distances > 0) & (sources >= 0) & (sources < size)
        links[sources[is_here]] = distances[is_here]
    return links


def _salvage_journal(old: Manifest, new: Manifest, name: str, done: Repair) -> None:
    journal = old.journal(name)
    if all(fault.path != journal.path for _, fault in done.faults):
        return generation.copy_journal(old, new, name)
    if len(intact := journal.intact_bytes(despite_damage=True)):
        generation.write(new.journal(name).path, intact)
        done.notes.append(f"{_LOST_WITH[name]}, back to an earlier commit.")
    else:
        new.journal(name).write(
            Randomness.seeded(None).entry() if name == "random" else Entry({}), whole=True
        )
        done.notes.append(f"{_LOST_WITH[name]}.")
