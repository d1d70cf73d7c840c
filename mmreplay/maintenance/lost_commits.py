"""Working out where a partition stands when its journal of commits is damaged."""

import contextlib
import json
from dataclasses import replace

import numpy as np

from mmreplay.errors import CorruptError
from mmreplay.kernels.control import END, FRAMES
from mmreplay.layout.rows import PRIORITY, STEPS
from mmreplay.schema import arguments
from mmreplay.storage.format import commits, control
from mmreplay.storage.format.commits import Commit, Extent, Head, column_ranges
from mmreplay.storage.format.control import Control
from mmreplay.storage.format.journal import decoding
from mmreplay.storage.format.manifest import METADATA, Manifest
from mmreplay.storage.ranges import merged
from mmreplay.storage.reading.files import Files, episodes


def extended(manifest: Manifest, commit: Commit, head: Head) -> Commit:
    """The commit as far as a later head. The rows between have no checksums."""
    first_frames = [commit.extents[placement.column].first for placement in manifest.layout.framed]
    ranges = zip(commit.extents, column_ranges(manifest.layout, head, first_frames), strict=True)
    return replace(
        commit, head=head, extents=tuple(replace(e, first=low, end=high) for e, (low, high) in ranges)
    )


def reconstruct(manifest: Manifest, shared: Control, partition: int) -> tuple[Commit, Head, str]:
    """A commit, the head that it reaches, and a sentence on what that cost."""
    journal, folder = manifest.journal("commits", partition), manifest.folder(partition).name
    earlier = Commit.empty(manifest.layout)
    with contextlib.suppress(CorruptError):
        earlier = commits.replay(journal, journal.read(despite_damage=True), manifest.layout)
    try:
        if (entry := journal.newest_intact()) is None:
            raise CorruptError
        commit = commits.read_alone(journal, entry, manifest.layout, earlier)
        head, source = commit.head, "its newest intact commit"
    except CorruptError:
        commit, head = _from_metadata(manifest, partition)
        source = "the metadata of its last close"
    revived = ""
    if manifest.has_deletions and not commit.deletions.count:
        with contextlib.suppress(CorruptError):
            commit = replace(
                commit, lost=tuple(merged([*commit.lost, *_from_metadata(manifest, partition)[0].lost]))
            )
        revived = (
            " Any that were deleted since it was last closed are back, and the parts of an episode that a "
            "deletion had cut in two have one id again."
        )
    words = shared.head_words(partition)
    if shared.is_signed(manifest, partition) and words[END] > head.end:
        head = control.read_head(words, manifest)
        extents = list(commit.extents)
        for position, placement in enumerate(manifest.layout.framed):
            first = int(words[FRAMES + 2 * position + 1])
            extents[placement.column] = replace(extents[placement.column], first=first)
        commit = replace(commit, extents=tuple(extents))
    # Steps beyond the head may have existed, and their ids will be issued again.
    commit = replace(commit, closed=False, rollbacks=(*commit.rollbacks, (head.end, head.episodes)))
    return (
        commit,
        head,
        f"Partition {folder} was rebuilt from {source}, so some uncompressed rows went unchecked. "
        f"Any steps from {head.end:,} on are lost.{revived}",
    )


def _from_metadata(manifest: Manifest, partition: int) -> tuple[Commit, Head]:
    layout, files = manifest.layout, Files(manifest, partition)

    def attributes(number: int) -> tuple[int, int, tuple[tuple[int, int], ...]]:
        path = files.folders[number] / METADATA
        try:
            text = path.read_bytes()
        except OSError:
            raise CorruptError(f"{path} is gone as well as the journal, so nothing can be repaired") from None
        with decoding(path):
            found = json.loads(text)["attributes"]
            end = arguments.whole("end", found["end"], 0)
            holes = tuple((int(low), int(high)) for low, high in found.get("holes", ()))
            return arguments.whole("first", found["first"], 0, end), end, holes

    first, end, holes = attributes(STEPS)
    priorities_from, priorities_end, _ = attributes(PRIORITY)
    extents, count, top = list(Commit.empty(layout).extents), 0, 1.0
    for placement in layout.framed:
        extents[placement.column] = Extent(*attributes(placement.column)[:2])
    for chunk in layout.columns[STEPS].chunks(first, end):
        with contextlib.suppress(CorruptError):  # the examination reports it
            count = max(count, min(end, int(episodes(files.rows(STEPS, chunk)).max()) + 1))
            top = max(top, float(np.abs(files.rows(PRIORITY, chunk)).max()))
    frame_ends = tuple(extents[placement.column].end for placement in layout.framed)
    head = Head(first, end, count, top, priorities_from if priorities_end else -1, frame_ends)
    return replace(Commit.empty(layout), extents=tuple(extents), lost=holes), head
