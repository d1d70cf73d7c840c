"""Tells whether the steps that a dead writer added after its last commit are all there.

After a kill they are, in the page cache. After a power cut or a lost volume, any part of them may be gone,
while the control file that counts them survives. So the writer keeps a sum of all that it writes, and this
adds the same bytes up again. Files start out as zeros, so whatever is lost makes the sum smaller.
"""

from dataclasses import replace

import numpy as np

from mmreplay.errors import CorruptError
from mmreplay.layout.columns import Placement
from mmreplay.layout.rows import CUT, NEXT, PREVIOUS, STEPS, WRITTEN
from mmreplay.storage.format import control, sealed
from mmreplay.storage.format.commits import Commit, Head, column_ranges
from mmreplay.storage.format.manifest import Manifest
from mmreplay.storage.ranges import joined, numbers_in, within
from mmreplay.storage.reading.files import Files, episodes, needed_ranges


class _NotWhole(Exception):
    pass


def whole_head(manifest: Manifest, partition: int, commit: Commit, words: np.ndarray) -> Head:
    """The head in `words` if its steps are whole, and otherwise the commit's. Takes a copy of the words."""
    head = control.read_head(words, manifest)
    if head.end <= commit.head.end or head.first < commit.head.first:
        return commit.head
    head = replace(head, frame_ends=tuple(map(max, head.frame_ends, commit.head.frame_ends)))
    try:
        added = _sum_since(manifest, Files(manifest, partition), commit, head)
    except (_NotWhole, CorruptError, FileNotFoundError):
        return commit.head
    is_whole = commit.running_sum is None or control.has_sum(words, commit.running_sum + added, head.end)
    return head if is_whole else commit.head


def _sum_since(manifest: Manifest, files: Files, commit: Commit, head: Head) -> int:
    """The sum of all that was written from the commit to the head."""
    layout, start, total = manifest.layout, commit.head.end, 0
    for number, (first, end) in enumerate(
        column_ranges(layout, replace(head, first=start), [0] * len(layout.framed))
    ):
        if (kind := layout.columns[number].kind).is_by_step and kind.is_final:
            total += sum(_sum(rows) for _, rows in files.pieces(number, first, end))
    for first, steps in files.pieces(STEPS, start, head.end):
        _check_steps(files, first, steps, head)
    for placement, end in zip(layout.framed, head.frame_ends, strict=True):
        frames = _new_frames(files, placement, commit, head.end, end)
        total += _sum_rows(files, placement.column, frames)
        if placement.link >= 0:
            lease = placement.geometry.lease
            total += _sum_rows(files, placement.link, frames[frames % lease == 0] // lease)
    return total


def _check_steps(files: Files, first: int, steps: np.ndarray, head: Head) -> None:
    """Checks what the sum cannot: it leaves out `next`, which changes after a step is written."""
    if not (steps[:, 0] & WRITTEN).all() or episodes(steps).max() >= head.episodes:
        raise _NotWhole
    ids, distances = np.arange(first, first + len(steps)), steps[:, PREVIOUS // 4].astype(np.int64)
    is_linked = (distances > 0) & (ids - distances >= head.first)
    links = files.take(NEXT, (ids - distances)[is_linked])
    if (links != distances[is_linked]).any() or (files.take(NEXT, ids) < CUT).any():
        raise _NotWhole


def _new_frames(files: Files, placement: Placement, commit: Commit, step_end: int, end: int) -> np.ndarray:
    """The rows that the new steps filled. A call that was killed halfway may have filled others too."""
    extent, lease = commit.extents[placement.column], placement.geometry.lease
    links = [(extent.first // lease, end // lease)]
    pieces = files.pieces(STEPS, commit.head.end, step_end)
    needed = joined(*(needed_ranges(files, placement, steps, links) for _, steps in pieces))
    if not len(needed) or needed[-1, 1] > end:
        raise _NotWhole
    rows = numbers_in(np.maximum(needed, min(extent.settled, extent.end)))
    for number, scale in ((placement.column, 1), (placement.link, lease)):
        for chunk in files.columns[number].chunks(extent.end // scale, end // scale) if number >= 0 else ():
            files.map(number, chunk)  # the next commit lists it, even if no step needs it
    return rows[(rows >= extent.end) | within(rows, extent.unfilled)]


def _sum_rows(files: Files, number: int, rows: np.ndarray) -> int:
    """The sum of some rows of a column, which are given in order."""
    column, total = files.columns[number], 0
    for part in np.split(rows, np.flatnonzero(np.diff(rows // column.rows)) + 1) if len(rows) else ():
        chunk = int(part[0]) // column.rows
        mapping, is_sealed = files.map(number, chunk)
        data = sealed.decode(column, files.path(number, chunk))[0] if is_sealed else mapping.bytes()
        total += _sum(data[: column.file_bytes].reshape(column.rows, -1)[part % column.rows])
    return total


def _sum(rows: np.ndarray) -> int:
    """Adds rows up as the append kernel does: in words of four bytes, and then the bytes left over."""
    data = rows.reshape(len(rows), -1).view(np.uint8)
    split = data.shape[1] & ~3
    words = data[:, :split].view(np.uint32)
    return int(words.sum(dtype=np.uint64)) + int(data[:, split:].sum(dtype=np.uint64))
