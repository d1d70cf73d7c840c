"""`mmreplay.compact`: writes the store again as a new generation, which replaces the old by one rename."""

import contextlib
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from mmreplay.errors import CorruptError, SchemaError
from mmreplay.layout import choices, planning
from mmreplay.layout.choices import Compression
from mmreplay.maintenance.inspect import bytes_on_disk, unshared_bytes
from mmreplay.maintenance.verify import Counter, Progress
from mmreplay.sampling import saved_priorities
from mmreplay.sampling.priorities import Priorities
from mmreplay.schema.arguments import local_path
from mmreplay.storage import generation, locking
from mmreplay.storage.format import sealed
from mmreplay.storage.format.commits import Commit, Extent
from mmreplay.storage.format.control import Control
from mmreplay.storage.format.infos import Infos
from mmreplay.storage.format.journal import Entry
from mmreplay.storage.format.manifest import Manifest
from mmreplay.storage.reading.files import Files, episodes, frame_rows, has_sound_rows, step_rows
from mmreplay.storage.reading.view import View
from mmreplay.storage.recovery.damage import Examination
from mmreplay.storage.writing.takeover import close_abandoned

_LEAST_GAIN = 16  # bytes a partition; checksums and inode numbers differ in length by chance


class _NoGain(Exception):
    """Discards the new generation."""


def compact(
    path: str | os.PathLike[str], compression: Compression | None = None, *, progress: Progress | None = None
) -> dict[str, Any]:
    """Drops evicted frames, compresses the rest harder and folds the journals. Ids and priorities stay.

    It is safe to kill. Unless `compression` changes, the store never grows.

    Args:
        path: The store's folder.
        compression: As in `create`. None keeps the store's.
        progress: Called as `progress(done, total)`.

    Returns:
        A dict with `bytes_before`, `bytes_after`, `bytes_saved` and `compression`.

    Raises:
        FileNotFoundError: There is no such store.
        LockedError: A handle has added steps or saved priorities, and is still open.
        CorruptError: The store is damaged. Repair it with `verify` first.
    """
    root = local_path(path)
    if compression is not None:
        choices.checked(compression)
    with locking.exclusive(Manifest.read(root)) as old:
        before = bytes_on_disk(old.root)
        for partition in old.partitions:
            close_abandoned(old, Control(old, writable=True), partition)
        view = View(old.root)
        had, settings = planning.compression_of(old.layout, old.compression), old.settings
        table = choices.carried_over(old.layout.schema.fields, had, compression)
        layout = planning.with_compression(
            old.layout, table, settings.partition_capacity, settings.frame_stack
        )
        wanted = replace(old, compression=table[""], layout=layout)
        if [p.geometry.encoding for p in layout.framed] != [p.geometry.encoding for p in old.layout.framed]:
            raise SchemaError("only `copy` changes between encoded pictures and others")
        is_same = (wanted.compression, layout.columns) == (old.compression, old.layout.columns)
        with contextlib.suppress(_NoGain), generation.building(wanted) as new:
            examinations = [Examination(old, p, view.standings[p].commit) for p in old.partitions]
            counter = Counter(progress, 2 * sum(len(examination.chunks) for examination in examinations))
            for examination in examinations:
                # Rows that are written again get new checksums, which would hide their damage for good.
                for fault in examination.faults(counter.advance):
                    raise _damaged(fault.path, fault.problem)
            oldest = [_rewrite(old, new, p, view.standings[p].commit, counter) for p in old.partitions]
            new.journal("notes").write(Infos().folded(old, oldest), whole=True)
            new.journal("priorities").write(_folded_priorities(view), whole=True)
            view.close()  # NFS could not remove what it maps
            generation.copy_journal(old, new, "random")
            if is_same and _growth(old, new) > -_LEAST_GAIN * len(old.partitions):
                raise _NoGain
        after = bytes_on_disk(old.root)
    return {
        "bytes_before": before,
        "bytes_after": after,
        "bytes_saved": before - after,
        "compression": planning.described(layout, wanted.compression),
    }


def _damaged(path: Path, problem: str) -> CorruptError:
    return CorruptError(f"{path} {problem}; run `mmreplay verify --repair` first")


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


def _rewrite(old: Manifest, new: Manifest, partition: int, commit: Commit, counter: Counter) -> int:
    """Writes a partition into the new generation, and returns its oldest live episode."""
    source, target = Files(old, partition), Files(new, partition)
    first_frames, oldest_episode = _oldest_in_use(old, source, commit)
    extents = list(commit.extents)
    for placement, first in zip(new.layout.framed, first_frames, strict=True):
        first -= first % placement.geometry.block
        extents[placement.column] = Extent(first, extents[placement.column].end)
    framed = {placement.column for placement in new.layout.framed}
    for number, extent in enumerate(extents):
        for chunk in target.columns[number].chunks(extent.first, extent.end):
            if number in framed:
                _encode_again(source, target, number, chunk, commit.extents[number], extent)
            else:
                generation.link_or_copy(source.path(number, chunk), target.path(number, chunk))
            counter.advance()
    generation.finish_partition(new, partition, replace(commit, extents=tuple(extents)), commit.head)
    return oldest_episode


def _oldest_in_use(manifest: Manifest, files: Files, commit: Commit) -> tuple[list[int], int]:
    """The first frame of each framed field that a live step needs, and the oldest live episode."""
    first_frames, oldest_episode = list(commit.head.frame_ends), commit.head.episodes
    for _, steps in step_rows(files, commit.live):
        oldest_episode = min(oldest_episode, int(episodes(steps).min()))
        for position, placement in enumerate(manifest.layout.framed):
            links = commit.extents[placement.link]
            frames, _ = frame_rows(files, placement, steps, [(links.first, links.end)])
            first_frames[position] = min(first_frames[position], int(frames.min()))
    return first_frames, oldest_episode


def _encode_again(source: Files, target: Files, number: int, chunk: int, old: Extent, new: Extent) -> None:
    column, path = target.columns[number], source.path(number, chunk)
    rows, present = _read_checked(source, number, chunk, old)
    status, has_same_codec = path.stat(), column.codec == source.columns[number].codec
    # A file that a checkpoint shares stays on the disk anyway, so a smaller copy of it would only add.
    if not (has_same_codec and status.st_nlink > 1):
        starts = np.arange(chunk * column.rows, (chunk + 1) * column.rows, column.block)
        wanted = present & (starts >= new.first) & (starts < new.end)
        rows.reshape(len(wanted), -1)[~wanted] = 0
        encoded = sealed.encode(column, rows, wanted, hard=True) if column.is_compressed else rows
        # On some frames the encoder that sealed the file beats the thorough one.
        if not has_same_codec or encoded.nbytes <= status.st_size:
            generation.write(target.path(number, chunk), encoded)
            return
    generation.link_or_copy(path, target.path(number, chunk))


def _read_checked(files: Files, number: int, chunk: int, extent: Extent) -> tuple[np.ndarray, np.ndarray]:
    """A file's bytes, and which of its blocks they hold.

    The examination does not vouch for this read: it may lie hours back, and a disk may answer differently.
    """
    column, path = files.columns[number], files.path(number, chunk)
    if column.is_compressed:
        rows, present, is_sound = sealed.decode(column, path)
    else:
        rows, present = files.plain_bytes(number, chunk).copy(), np.ones(column.rows // column.block, bool)
        is_sound = has_sound_rows(column, rows, chunk, extent)
    if not is_sound:
        raise _damaged(path, "fails its checksums")
    return rows, present
