"""Priorities in their journal.

An entry gives a range of steps for each partition, and its blob holds their priorities. Then come the ids
and the priorities of steps below those ranges that were updated. A tree holds them negated.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from mmreplay.kernels.priorities.tree import SumTree, largest_priority
from mmreplay.layout.rows import PARTITION_SHIFT, STEP_MASK
from mmreplay.storage.format.journal import Entry, Journal, SavedEntry, decoding
from mmreplay.storage.reading.view import View
from mmreplay.storage.recovery.survey import Standing

Stamp = dict[str, Any]


def stamp_of(standings: list[Standing]) -> Stamp:
    """How many rollbacks and clears there have been. Later ones void what an entry holds."""
    commits = [standing.commit for standing in standings]
    # "epochs" is the format's name for each partition's number of rollbacks.
    return {"epochs": [len(c.rollbacks) for c in commits], "clears": sum(c.clears for c in commits)}


def snapshot(tree: SumTree, stamp: Stamp) -> Entry:
    """An entry with every priority."""
    return _entry(tree, stamp, tree.bounds.tolist(), np.zeros(0, np.int64))


def changes(tree: SumTree, stamp: Stamp, saved_ends: list[int]) -> Entry | None:
    """What happened since the last save, or None if a snapshot would be smaller."""
    groups = np.flatnonzero(tree.changed)
    if 16 * len(groups) > 8 * np.diff(tree.bounds).sum():
        return None
    rows, bits = np.unpackbits(tree.changed[groups, None], axis=1, bitorder="little").nonzero()
    positions = 8 * groups[rows] + bits
    partitions = positions // tree.ring
    firsts, ends = tree.bounds[partitions, 0], np.array(saved_ends)[partitions]
    steps = firsts + (positions - firsts) % tree.ring
    ranges = [
        [max(first, saved), end] for (first, end), saved in zip(tree.bounds.tolist(), saved_ends, strict=True)
    ]
    return _entry(tree, stamp, ranges, (partitions << PARTITION_SHIFT | steps)[steps < ends])


def _entry(tree: SumTree, stamp: Stamp, ranges: list[list[int]], ids: np.ndarray) -> Entry:
    def blob() -> Iterator[np.ndarray]:
        for partition, (first, end) in enumerate(ranges):
            yield from (-leaves for _, leaves in tree.runs(partition, first, end))
        yield from (ids, -tree.leaves[tree.positions(ids)])

    size = 8 * sum(end - first for first, end in ranges) + 16 * len(ids)
    return Entry({"top": tree.top, **stamp, "ranges": ranges}, blob(), size)


def load(journal: Journal, view: View, ring: int) -> SumTree:
    """A tree with the saved priorities of the view's live steps. It has yet to catch up with newer ones."""
    entries, clears = [entry for entry in journal.read() if entry.body], stamp_of(view.standings)["clears"]
    alpha, firsts = view.manifest.settings.alpha, view.parts["first"].tolist()
    with decoding(journal.path):
        entries = [entry for entry in entries if entry.body.get("clears", 0) >= clears]
        top = float(entries[-1].body["top"]) if entries else 1.0
        if not 1 <= top <= largest_priority(alpha):
            raise ValueError(f"the largest priority is {top}")
        tree = SumTree(len(firsts), ring, alpha, top)
        ends = (
            np.minimum([end for _, end in entries[-1].body["ranges"]], _limits(entries[-1], view))
            if entries
            else firsts
        )
        tree.bounds[:, 0], tree.bounds[:, 1] = firsts, np.maximum(firsts, ends)
        # A rollback can bring back steps that were evicted before the save.
        for partition, (first, end) in enumerate(tree.bounds.tolist()):
            for _, leaves in tree.runs(partition, first, end):
                leaves[:] = -top
        for entry in entries:
            _apply(tree, entry, np.minimum(_limits(entry, view), tree.bounds[:, 1]))
    tree.sum_all()
    return tree


def _limits(entry: SavedEntry, view: View) -> list[int]:
    """For each partition, the step below which ids still mean what they meant to this entry."""
    return [
        min([end, *(step for step, _ in standing.commit.rollbacks[known:])])
        for standing, known, end in zip(
            view.standings, entry.body["epochs"], view.parts["end"].tolist(), strict=True
        )
    ]


def _apply(tree: SumTree, entry: SavedEntry, limits: np.ndarray) -> None:
    """Writes an entry's priorities to the leaves of the live steps below `limits`."""
    values, offset = entry.blob.view(np.float64), 0
    for partition, (first, end) in enumerate(entry.body["ranges"]):
        live = max(first, int(tree.bounds[partition, 0])), min(end, int(limits[partition]))
        for step, leaves in tree.runs(partition, *live):
            leaves[:] = _leaves(values[offset + step - first :][: len(leaves)], tree)
        offset += end - first
    ids, priorities = values[offset:].reshape(2, -1)
    partitions, steps = ids.view(np.int64) >> PARTITION_SHIFT, ids.view(np.int64) & STEP_MASK
    is_live = (steps >= tree.bounds[partitions, 0]) & (steps < limits[partitions])
    tree.leaves[tree.positions(ids.view(np.int64)[is_live])] = _leaves(priorities[is_live], tree)


def _leaves(priorities: np.ndarray, tree: SumTree) -> np.ndarray:
    if not ((priorities >= 0) & (priorities <= tree.top)).all():
        raise ValueError("it holds a value that is no priority")
    return -np.abs(priorities)
