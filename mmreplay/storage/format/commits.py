"""A commit: all that must be known to read a partition, and its form in the journal."""

import functools
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np

from mmreplay.kernels.checksums import checksum
from mmreplay.layout.columns import Layout
from mmreplay.layout.rows import PRIORITY, STEP_MASK
from mmreplay.schema.fields import MAX_STREAMS
from mmreplay.storage.format.deletions import Deletions
from mmreplay.storage.format.journal import Entry, Journal, SavedEntry, decoding
from mmreplay.storage.ranges import Ranges, joined, without


@dataclass(frozen=True)
class Head:
    """How far a partition has got."""

    first: int  # the live steps are first <= step < end
    end: int
    episodes: int  # begun so far
    top_priority: float  # the largest given to `add`, and at least 1
    priorities_from: int  # the step at which the priority column begins, or -1
    frame_ends: tuple[int, ...]  # the rows handed out, for each framed field


@dataclass(frozen=True)
class Extent:
    """The rows of one column. Those below `settled` never change again, and have checksums."""

    first: int = 0
    end: int = 0
    settled: int = 0
    first_sum: int = 0  # the span that `sums` begins with
    sums: np.ndarray = field(default_factory=lambda: np.zeros(0, np.uint32))
    # Above `settled`: the rows that were not filled yet, and by chunk a checksum of the others.
    unfilled: tuple[tuple[int, int], ...] = ()
    open_sums: tuple[tuple[int, int], ...] = ()


@dataclass(frozen=True)
class Commit:
    """A partition's durable state."""

    head: Head
    extents: tuple[Extent, ...]
    newest: np.ndarray  # rows of (stream, its newest step)
    closed: bool = True  # no writer is at work, and the Zarr metadata is up to date
    resumes: bool = False  # the next writer continues the open episodes
    rollbacks: tuple[tuple[int, int], ...] = ()  # from which step and episode on ids were issued again
    lost: tuple[tuple[int, int], ...] = ()  # ranges of steps that a repair gave up
    home: int = 0  # the inode of the journal's folder, which tells a copy from the original
    running_sum: int | None = 0  # of all bytes that its writer had written; None in older stores
    clears: int = 0  # how often it was cleared, each of which voids the priorities until then
    deletions: Deletions = field(default_factory=Deletions)

    @functools.cached_property
    def holes(self) -> np.ndarray:
        """The ranges of steps that were lost or deleted."""
        return joined(self.lost, self.deletions.steps)

    @property
    def live(self) -> Ranges:
        """The steps that can be read."""
        return without([(self.head.first, self.head.end)], self.holes)

    @classmethod
    def empty(cls, layout: Layout) -> "Commit":
        head = Head(0, 0, 0, 1.0, -1, (0,) * len(layout.framed))
        return cls(head, (Extent(),) * len(layout.columns), np.zeros((0, 2), np.int64))


def encode(commit: Commit, layout: Layout, since: Commit | None = None) -> Entry:
    """A commit as an entry. With `since`, it holds only the checksums that changed after that commit.

    Only an entry without `since` has the deletions.
    """
    extents, blob = [], [np.ascontiguousarray(commit.newest)]
    for number, (column, extent) in enumerate(zip(layout.columns, commit.extents, strict=True)):
        unchanged = since.extents[number].settled // column.span - extent.first_sum if since else 0
        sums = extent.sums[max(0, unchanged) :]
        extents.append(
            [extent.first, extent.end, extent.settled, extent.first_sum, len(extent.sums), len(sums)]
        )
        blob.append(sums)
    body = {
        **{part.name: getattr(commit.head, part.name) for part in fields(Head)},
        **{name: getattr(commit, name) for name in ("closed", "resumes", "rollbacks", "home")},
        "holes": commit.lost,
        "clears": commit.clears,
        "sum": commit.running_sum,
        "extents": extents,
        "open": [[extent.unfilled, extent.open_sums] for extent in commit.extents],
        "tails": len(commit.newest),  # the format's name for the streams' newest steps
    }
    if since is None and commit.deletions.count:
        body["deletions"] = commit.deletions.sizes()
        blob += [commit.deletions.steps, commit.deletions.splits]
    return Entry(body, blob, sum(piece.nbytes for piece in blob))


def read(journal: Journal, layout: Layout) -> Commit:
    """The last commit of a journal."""
    return replay(journal, journal.read(), layout)


def replay(journal: Journal, entries: list[SavedEntry], layout: Layout) -> Commit:
    """The commit that the last of these entries made."""
    with decoding(journal.path):
        sums = [(0, bytearray()) for _ in layout.columns]
        for entry in entries:
            offset = 16 * entry.body["tails"]
            for number, (*_, first_sum, count, given) in enumerate(entry.body["extents"]):
                before, known = sums[number]
                del known[: 4 * max(0, first_sum - before)]
                known[4 * (count - given) :] = entry.blob[offset : offset + 4 * given].tobytes()
                sums[number], offset = (first_sum, known), offset + 4 * given
        commit = _decode(entries[-1], [np.frombuffer(known, np.uint32) for _, known in sums])
        commit = _with_added_extras(commit, layout)
        if sizes := entries[0].body.get("deletions"):
            commit = replace(commit, deletions=Deletions.decode(sizes, entries[0].blob))
        _check(commit, layout)
        return replace(commit, newest=commit.newest[commit.newest[:, 1] >= commit.head.first])


def read_alone(journal: Journal, entry: SavedEntry, layout: Layout, earlier: Commit) -> Commit:
    """The commit of an entry whose forerunners are lost. It has the sums and deletions of `earlier`."""
    with decoding(journal.path):
        commit = _with_added_extras(_decode(entry, [extent.sums for extent in earlier.extents]), layout)
        pairs = zip(commit.extents, earlier.extents, strict=True)
        extents = tuple(
            Extent(new.first, new.end, old.settled, old.first_sum, old.sums) for new, old in pairs
        )
        commit = replace(commit, extents=extents, deletions=earlier.deletions)
        _check(commit, layout)
        return commit


def _decode(entry: SavedEntry, sums: list[np.ndarray]) -> Commit:
    body = entry.body

    def pairs(values: Any) -> tuple[tuple[int, int], ...]:
        return tuple((_count(one), _count(other)) for one, other in values)

    head = Head(
        _count(body["first"]),
        _count(body["end"]),
        _count(body["episodes"]),
        float(body["top_priority"]),
        _count(body["priorities_from"] + 1) - 1,
        tuple(map(_count, body["frame_ends"])),
    )
    extents = tuple(
        Extent(
            _count(row[0]),
            _count(row[1]),
            _count(row[2]),
            _count(row[3]),
            known,
            pairs(rest[0]),
            pairs(rest[1]),
        )
        for row, known, rest in zip(body["extents"], sums[: len(body["open"])], body["open"], strict=True)
    )
    newest = np.frombuffer(entry.blob[: 16 * _count(body["tails"])].tobytes(), np.int64).reshape(-1, 2)
    closed, resumes = bool(body["closed"]), bool(body["resumes"])
    return Commit(
        head,
        extents,
        newest,
        closed,
        resumes,
        pairs(body["rollbacks"]),
        pairs(body["holes"]),
        int(body["home"]),
        None if body.get("sum") is None else int(body["sum"]),
        _count(body.get("clears", 0)),
    )


def _with_added_extras(commit: Commit, layout: Layout) -> Commit:
    """A closed commit lacks the extras that were added since. Their columns come last, and are zeros."""
    first, end, extents = commit.head.first, commit.head.end, list(commit.extents)
    for placement in layout.placements:
        path, column = placement.field.path, layout.columns[placement.column]
        if (
            placement.column == len(extents)
            and commit.closed
            and path[0] == "extras"
            and path[1] in layout.schema.optional
        ):
            first_sum = first // column.rows * column.rows // column.span
            sums = np.full(
                -(-end // column.span) - first_sum, checksum(bytes(column.span * column.row_bytes)), np.uint32
            )
            sums[end // column.span - first_sum :] = checksum(bytes(end % column.span * column.row_bytes))
            extents.append(Extent(first, end, end, first_sum, sums))
    return replace(commit, extents=tuple(extents))


def _count(value: Any) -> int:
    if type(value) is not int or not 0 <= value <= STEP_MASK:
        raise ValueError(f"{value!r} is no count")
    return value


def _check(commit: Commit, layout: Layout) -> None:
    head, streams, steps = commit.head, commit.newest[:, 0], commit.newest[:, 1]
    edges = [edge for hole in commit.lost for edge in hole]
    sound = (
        len(commit.extents) == len(layout.columns)
        and head.first <= head.end == commit.extents[0].end
        and head.priorities_from <= head.end
        and 1 <= head.top_priority < np.inf
        and head.frame_ends == tuple(commit.extents[placement.column].end for placement in layout.framed)
        and all(end % p.geometry.lease == 0 for end, p in zip(head.frame_ends, layout.framed, strict=True))
        and all(extent.first <= extent.end >= extent.settled for extent in commit.extents)
        and ((streams >= 0) & (streams < MAX_STREAMS) & (steps >= 0) & (steps < head.end)).all()
        and edges == sorted(edges)
    )
    if not sound:
        raise ValueError("its pointers contradict each other")


def column_ranges(layout: Layout, head: Head, first_frames: list[int]) -> Ranges:
    """The rows that each column has at a head."""
    ranges = [(head.first, head.end)] * len(layout.columns)
    ranges[PRIORITY] = (
        (max(head.first, head.priorities_from), head.end) if head.priorities_from >= 0 else (0, 0)
    )
    for placement, first, end in zip(layout.framed, first_frames, head.frame_ends, strict=True):
        ranges[placement.column] = (first, end)
        if placement.link >= 0:
            ranges[placement.link] = (first // placement.geometry.lease, end // placement.geometry.lease)
    return ranges
