"""Opening a copy of a store that was being written.

A copying tool takes each file at another moment. So the journal may list rows that the copied files do not
hold yet, and files that were evicted before their turn came.
"""

import bisect
import warnings
from dataclasses import replace

from mmreplay.errors import CorruptError
from mmreplay.layout.rows import PRIORITY, STEPS
from mmreplay.storage.format import commits
from mmreplay.storage.format.commits import Commit, column_ranges
from mmreplay.storage.format.journal import Journal
from mmreplay.storage.format.manifest import Manifest
from mmreplay.storage.reading.files import Files, references
from mmreplay.storage.recovery.damage import Examination


def newest_whole_commit(manifest: Manifest, partition: int, journal: Journal) -> Commit:
    """The last commit whose rows the copy holds. Warns if the journal lists later ones.

    This reads all the data, once for a good copy and a few times for a torn one.
    """
    entries, layout = journal.read(), manifest.layout
    whole: dict[int, Commit] = {}

    def is_torn(count: int) -> bool:
        commit = commits.replay(journal, entries[:count], layout)
        try:
            commit = _without_evicted(manifest, partition, commit)
        except CorruptError:
            return True
        if Examination(manifest, partition, commit).faults(beside_writer=False):
            return True
        whole[count] = commit
        return False

    if is_torn(len(entries)):
        bisect.bisect_left(range(1, len(entries)), True, key=is_torn)
    listed = commits.replay(journal, entries, layout).head
    head = whole[max(whole)].head if whole else None
    if head is None or (head.first == head.end and listed.first < listed.end):
        raise CorruptError(
            f"{manifest.folder(partition)} is a copy of an open store, and holds none of its commits whole; "
            "`mmreplay verify --repair` keeps what is intact"
        )
    if head != listed:
        warnings.warn(
            f"{manifest.folder(partition)} was copied while it was written: it holds the steps from "
            f"{head.first:,} to {head.end:,}, where its journal lists {listed.first:,} to {listed.end:,}",
            stacklevel=2,
        )
    return whole[max(whole)]


def _without_evicted(manifest: Manifest, partition: int, commit: Commit) -> Commit:
    """The commit from the first step on that needs none of the missing oldest files."""
    layout, files = manifest.layout, Files(manifest, partition)
    present = []
    for number, (column, extent) in enumerate(zip(layout.columns, commit.extents, strict=True)):
        chunks = column.chunks(extent.first, extent.end)
        found = (c for c in chunks if files.path(number, c).exists() or files.plain_path(number, c).exists())
        present.append(min(extent.end, max(extent.first, next(found, chunks.stop) * column.rows)))
    if present == [extent.first for extent in commit.extents]:
        return commit
    frame_columns = {number for p in layout.framed for number in (p.column, p.link)}
    if present[PRIORITY] == commit.extents[PRIORITY].first:
        frame_columns.add(PRIORITY)  # it may begin later than the steps
    first = max(row for number, row in enumerate(present) if number not in frame_columns)
    first_frames = []
    for placement in layout.framed:
        rows, linked = placement.geometry.rows, present[placement.link] * placement.geometry.lease
        oldest = max(present[placement.column], linked if placement.link >= 0 else 0)
        first_frames.append(oldest)
        if oldest > commit.extents[placement.column].first:
            # No step refers more than `reach` files further back than an earlier step does.
            safe = (-(-oldest // rows) + manifest.reach) * rows
            pieces = files.pieces(STEPS, first, commit.head.end)
            later = (start + (references(steps, placement) >= safe).nonzero()[0] for start, steps in pieces)
            first = next((int(steps[0]) for steps in later if len(steps)), commit.head.end)
    head = replace(commit.head, first=first)
    ranges = zip(commit.extents, column_ranges(layout, head, first_frames), strict=True)
    extents = tuple(replace(extent, first=low) for extent, (low, _) in ranges)
    return replace(commit, head=head, extents=extents, newest=commit.newest[commit.newest[:, 1] >= first])
