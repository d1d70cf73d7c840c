"""`mmreplay.compact`: writes the store again as a new generation, which replaces the old by one rename."""

import os
from dataclasses import replace
from typing import Any

import numpy as np

from mmreplay import arguments
from mmreplay.arguments import local_path
from mmreplay.errors import CorruptError
from mmreplay.maintenance.inspect import bytes_on_disk
from mmreplay.maintenance.verify import Counter, Progress
from mmreplay.sampling import saved_priorities
from mmreplay.sampling.priorities import Priorities
from mmreplay.storage import generation, shards, store
from mmreplay.storage.commits import Commit, Extent
from mmreplay.storage.control import Control
from mmreplay.storage.damage import Examination, frame_rows
from mmreplay.storage.files import Files, episodes, step_rows
from mmreplay.storage.journal import Entry
from mmreplay.storage.layout import COMPRESSIONS
from mmreplay.storage.manifest import Manifest
from mmreplay.storage.notes import Notes
from mmreplay.storage.view import View


def compact(
    path: str | os.PathLike[str], compression: str | None = None, *, progress: Progress | None = None
) -> dict[str, Any]:
    """Drops evicted frames, compresses the rest harder and folds the journals. Ids and priorities stay."""
    root = local_path(path)
    if compression is not None:
        arguments.one_of("compression", compression, COMPRESSIONS)
    with store.exclusive(Manifest.read(root)) as old:
        before = bytes_on_disk(root)
        for partition in old.partitions:
            store.close_abandoned(old, Control(old, writable=True), partition)
        view = View(root)
        compression = compression or old.compression
        layout = old.layout.with_compression(compression)
        with generation.building(replace(old, compression=compression, layout=layout)) as new:
            examinations = [Examination(old, p, view.standings[p].commit) for p in old.partitions]
            counter = Counter(progress, 2 * sum(len(examination.chunks) for examination in examinations))
            for examination in examinations:
                # Rows that are written again get new checksums, which would hide their damage for good.
                for fault in examination.faults(counter.advance):
                    raise CorruptError(f"{fault.path} {fault.problem}; run `mmreplay verify --repair` first")
            oldest = [_rewrite(old, new, p, view.standings[p].commit, counter) for p in old.partitions]
            new.journal("notes").write(Notes().folded(old, oldest), whole=True)
            new.journal("priorities").write(_folded_priorities(view), whole=True)
            generation.copy_journal(old, new, "random")
        after = bytes_on_disk(root)
    return {
        "bytes_before": before,
        "bytes_after": after,
        "bytes_saved": before - after,
        "compression": compression,
    }


def _folded_priorities(view: View) -> Entry:
    if not view.manifest.journal("priorities").read()[-1].body:
        return Entry({})
    epochs = [len(standing.commit.rollbacks) for standing in view.standings]
    return saved_priorities.snapshot(view.read(Priorities(view).current), epochs)


def _rewrite(old: Manifest, new: Manifest, partition: int, commit: Commit, counter: Counter) -> int:
    """Returns the partition's oldest live episode."""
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
                _encode_again(source, target, number, chunk, extent)
            else:
                generation.link_or_copy(source.path(number, chunk), target.path(number, chunk))
            counter.advance()
    generation.finish_partition(new, partition, replace(commit, extents=tuple(extents)), commit.head)
    return oldest_episode


def _oldest_in_use(manifest: Manifest, files: Files, commit: Commit) -> tuple[list[int], int]:
    first_frames, oldest_episode = list(commit.head.frame_ends), commit.head.episodes
    for _, steps in step_rows(files, commit.live):
        oldest_episode = min(oldest_episode, int(episodes(steps).min()))
        for position, placement in enumerate(manifest.layout.framed):
            links = commit.extents[placement.link]
            frames, _ = frame_rows(files, placement, steps, [(links.first, links.end)])
            first_frames[position] = min(first_frames[position], int(frames.min()))
    return first_frames, oldest_episode


def _encode_again(source: Files, target: Files, number: int, chunk: int, extent: Extent) -> None:
    column = target.columns[number]
    starts = np.arange(chunk * column.rows, (chunk + 1) * column.rows, column.block)
    wanted = (starts >= extent.first) & (starts < extent.end)
    if source.columns[number].is_compressed:
        rows, present, _ = shards.decode(source.columns[number], source.path(number, chunk))
        wanted &= present
    else:
        rows = source.plain_bytes(number, chunk).copy()
    rows.reshape(len(wanted), -1)[~wanted] = 0
    encoded = shards.encode(column, rows, wanted, hard=True) if column.is_compressed else rows
    generation.write(target.path(number, chunk), encoded)
