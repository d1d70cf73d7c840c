"""The priorities of a view's steps: catching up with the writers, updating, and weighing a batch."""

import numpy as np

from mmreplay.errors import SchemaError
from mmreplay.sampling import saved_priorities
from mmreplay.sampling.steps import is_live
from mmreplay.sampling.tree import (
    EPSILON,
    SumTree,
    find_weights,
    largest_priority,
    slot_of,
    sum_slots,
    sum_steps,
    tree_at,
)
from mmreplay.storage import control
from mmreplay.storage.chunks import locate
from mmreplay.storage.compiling import inner, kernel
from mmreplay.storage.control import Control
from mmreplay.storage.journal import Journal
from mmreplay.storage.layout import PARTITION_SHIFT, PRIORITY
from mmreplay.storage.native import (
    array_data,
    float_bits,
    get,
    get_f64,
    get_u8,
    load_f64,
    prefetch,
    put,
    put_8,
    put_f64,
    store_f32,
)
from mmreplay.storage.view import PART_BYTES, View, part_at, view_at

_CAUGHT_UP, _STOPPED = 0, -1


@inner
def _fitting_ring(view_address: int) -> int:
    """It depends on nothing but the live steps, so that a reopened buffer draws as the old one would have."""
    view, ring = view_at(view_address), 64
    for partition in range(view.part_count):
        part = part_at(view.parts + partition * PART_BYTES)
        while ring < part.end - part.first:
            ring *= 2
    return int(min(ring, (view.capacity + 7) & ~7))


@kernel
def _catch_up(view_address: int, tree_address: int) -> int:
    """Empties the leaves of evicted steps and fills those of new ones. Returns a ring if it needs another."""
    view, ring = view_at(view_address), _fitting_ring(view_address)
    if not tree_address or ring != tree_at(tree_address).ring:
        return ring
    tree = tree_at(tree_address)
    for partition in range(view.part_count):
        part, base = part_at(view.parts + partition * PART_BYTES), partition << PARTITION_SHIFT
        first, end = get(tree.bounds, 2 * partition), get(tree.bounds, 2 * partition + 1)
        for step in range(first, min(end, part.first)):
            put_f64(tree.leaves, slot_of(tree, base | step), 0.0)
        sum_steps(tree, partition, first, min(end, part.first))
        start = end = max(end, part.first)
        while end < part.end:
            priority = tree.top
            if 0 <= part.priorities_from <= end:
                given = locate(view, PRIORITY, base | end)
                if not given:
                    break
                tree.top = max(tree.top, abs(load_f64(given)))
                priority = tree.top if float_bits(load_f64(given)) < 0 else load_f64(given)
            put_f64(tree.leaves, slot_of(tree, base | end), -priority)
            end += 1
        sum_steps(tree, partition, start, end)
        put(tree.bounds, 2 * partition, part.first)
        put(tree.bounds, 2 * partition + 1, end)
        if view.fault:
            return _STOPPED
    return _CAUGHT_UP


@kernel
def _update(view_address: int, tree_address: int, arrays: int, count: int) -> int:
    """Takes ids, their priorities, and as much scratch memory. Returns how many ids were skipped."""
    view, tree = view_at(view_address), tree_at(tree_address)
    ids, priorities, slots = array_data(arrays, 0), array_data(arrays, 1), array_data(arrays, 2)
    applied = skipped = 0
    for index in range(count):
        step = get(ids, index)
        if is_live(view, step):
            slot = slot_of(tree, step)
            put_f64(tree.leaves, slot, -abs(get_f64(priorities, index)))
            put_8(tree.changed, slot >> 3, get_u8(tree.changed, slot >> 3) | 1 << (slot & 7))
            prefetch(tree.nodes + (slot & ~7))
            put(slots, applied, slot)
            applied += 1
        elif step != -1:
            skipped += 1
    for index in range(applied):
        tree.top = max(tree.top, -get_f64(tree.leaves, get(slots, index)))
    sum_slots(tree, slots, applied)
    return skipped


@kernel
def _first_unfit(arrays: int, count: int, largest: float) -> int:
    for index in range(count):
        if not 0.0 <= get_f64(array_data(arrays, 0), index) <= largest:
            return index
    return -1


@kernel
def _weigh(tree_address: int, ids: int, count: int, beta: float, scratch: int, arrays: int) -> None:
    find_weights(tree_at(tree_address), ids, count, beta, scratch)
    for index in range(count):
        store_f32(array_data(arrays, 0) + 4 * index, get_f64(scratch, index))


def check(name: str, priorities: np.ndarray, alpha: float) -> None:
    """Takes C-ordered float64."""
    arrays = (priorities,)
    if (unfit := _first_unfit(id(arrays), priorities.size, largest_priority(alpha))) >= 0:
        value = priorities.flat[unfit]
        limit = f" and at most {largest_priority(alpha):.3g}" if 0 < value < np.inf else ""
        raise SchemaError(f"{name} must be finite and not negative{limit}, not {value}")


class Priorities:
    """Loaded on first use. Until its first update, it follows what the owner saves."""

    def __init__(self, view: View) -> None:
        self._view = view
        self.tree: SumTree | None = None
        self.has_updates = False  # of its own, so that it must not load another's
        self.is_unsaved = False
        self._history = -1
        self._seen: object = None
        self._saved_ends: list[int] | None = None  # None calls for a snapshot
        self._journal: Journal | None = None

    def current(self) -> SumTree:
        """The tree, as of the view's last refresh."""
        view, tree = self._view, self.tree
        is_outdated = not self.has_updates and self._last_save() != self._seen
        if tree is None or self._history != view.history or is_outdated:
            return self._load()
        self._standings = view.standings
        return self._caught_up(tree)

    def _last_save(self) -> object:
        """Changes whenever the journal does."""
        word = self._view.words[control.PRIORITIES]
        return word if word != control.UNDER_WAY else self._view.manifest.journal("priorities").status()

    def _caught_up(self, tree: SumTree) -> SumTree:
        while need := _catch_up(self._view.address, tree.address):
            if need == _STOPPED:
                self._view.resolve(int(tree.bounds.sum()))
            else:
                self._saved_ends = None
                self.tree = tree = self._resized(tree, need)
        return tree

    def _load(self) -> SumTree:
        view = self._view
        self.tree, self._saved_ends, seen = None, None, self._last_save()
        self._journal = view.manifest.journal("priorities")
        self._standings = view.standings
        tree = self._caught_up(saved_priorities.load(self._journal, view, _catch_up(view.address, 0)))
        if view.has_holes:
            for partition, standing in enumerate(view.standings):
                first, end = tree.bounds[partition].tolist()
                for low, high in standing.commit.holes:
                    for _, leaves in tree.runs(partition, max(first, low), min(end, high)):
                        leaves[:] = 0
            tree.sum_all()
        self._history, self._seen, self.tree = view.history, seen, tree
        return tree

    def _resized(self, old: SumTree, ring: int) -> SumTree:
        new = SumTree(len(old.bounds), ring, self._view.manifest.settings.alpha, old.top)
        for partition, first in enumerate(self._view.parts["first"].tolist()):
            end = max(first, int(old.bounds[partition, 1]))
            new.bounds[partition] = first, end
            for start, leaves in old.runs(partition, first, end):
                for step, target in new.runs(partition, start, start + len(leaves)):
                    target[:] = leaves[step - start :][: len(target)]
        new.sum_all()
        return new

    def update(self, ids: np.ndarray, priorities: np.ndarray) -> int:
        tree, arrays = self.current(), (ids, priorities, np.empty(ids.size))
        self.has_updates = self.is_unsaved = True
        return _update(self._view.address, tree.address, id(arrays), ids.size)

    def look_up(self, ids: np.ndarray) -> np.ndarray:
        """The ids must be live."""
        tree = self.current()
        return np.asarray(-tree.leaves[tree.slots(ids)])

    def stage(self, shared: Control, *, closing: bool) -> Journal | None:
        """Writes what changed to the journal, which the caller then syncs without holding up the samplers."""
        journal, tree = self._journal, self.tree
        if journal is None or tree is None:
            return None
        if not (self.is_unsaved or journal.torn or (closing and journal.has_changes)):
            return None
        stamp = saved_priorities.stamp_of(self._standings)
        shared.words[control.PRIORITIES] = control.UNDER_WAY  # its owner may die before it can announce
        ends, self._saved_ends = self._saved_ends, None
        changes = None if ends is None or closing else saved_priorities.changes(tree, stamp, ends)
        whole = changes is None or journal.is_due(changes.blob_size)
        journal.stage(
            saved_priorities.snapshot(tree, stamp) if changes is None or whole else changes,
            whole=whole,
        )
        tree.changed[tree.changed.nonzero()] = 0
        self._saved_ends, self.is_unsaved = tree.bounds[:, 1].tolist(), False
        return journal


def masses(tree: SumTree, ids: np.ndarray) -> np.ndarray:
    """The ids must be live."""
    return (EPSILON - tree.leaves[tree.slots(ids)]) ** tree.alpha


def weigh(tree: SumTree, ids: int, count: int, beta: float, scratch: int, out: np.ndarray) -> None:
    arrays = (out,)
    _weigh(tree.address, ids, count, beta, scratch, id(arrays))
