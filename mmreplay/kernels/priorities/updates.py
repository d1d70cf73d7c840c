"""Keeps a tree in step with the live steps, and changes their priorities."""

from typing import Any, cast

import numpy as np

from mmreplay.errors import SchemaError
from mmreplay.kernels.addresses import NULL, Arrays, Pointer, arrays_of
from mmreplay.kernels.compiling import inner, kernel
from mmreplay.kernels.native import (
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
)
from mmreplay.kernels.priorities.tree import (
    SumTree,
    TreeState,
    largest_priority,
    leaf_of,
    sum_leaves,
    sum_steps,
    tree_at,
)
from mmreplay.kernels.reading.live import PART_BYTES, LiveSteps, ViewState, part_at, view_at
from mmreplay.kernels.reading.steps import is_live
from mmreplay.kernels.tables import locate
from mmreplay.layout.rows import PARTITION_SHIFT, PRIORITY

_CAUGHT_UP, _STOPPED = 0, -1
_NO_TREE: Pointer[TreeState] = cast(Any, NULL)


@inner
def _fitting_ring(view_address: Pointer[ViewState]) -> int:
    """How many leaves each partition needs. Only live steps count, so reopening changes no draw."""
    view, ring = view_at(view_address), 64
    for partition in range(view.part_count):
        part = part_at(view.parts + partition * PART_BYTES)
        while ring < part.end - part.first:
            ring *= 2
    return int(min(ring, (view.capacity + 7) & ~7))


@kernel
def _catch_up(view_address: Pointer[ViewState], tree_address: Pointer[TreeState]) -> int:
    """Empties the leaves of evicted steps, and fills those of new ones from the priority column.

    It writes the tree's leaves, nodes, bounds and top. It returns _CAUGHT_UP or _STOPPED, or else the ring
    that the live steps need if there is no tree or it has another ring.
    """
    view, ring = view_at(view_address), _fitting_ring(view_address)
    if not tree_address or ring != tree_at(tree_address).ring:
        return ring
    tree = tree_at(tree_address)
    for partition in range(view.part_count):
        part, base = part_at(view.parts + partition * PART_BYTES), partition << PARTITION_SHIFT
        first, end = get(tree.bounds, 2 * partition), get(tree.bounds, 2 * partition + 1)
        for step in range(first, min(end, part.first)):
            put_f64(tree.leaves, leaf_of(tree, base | step), 0.0)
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
            put_f64(tree.leaves, leaf_of(tree, base | end), -priority)
            end += 1
        sum_steps(tree, partition, start, end)
        put(tree.bounds, 2 * partition, part.first)
        put(tree.bounds, 2 * partition + 1, end)
        if view.stop:
            return _STOPPED
    return _CAUGHT_UP


@kernel
def _update(
    view_address: Pointer[ViewState], tree_address: Pointer[TreeState], arrays: Arrays, count: int
) -> int:
    """Writes new priorities to the tree, marks them as changed, and returns how many ids were gone.

    `arrays` holds the int64 ids, their float64 priorities, and a word of scratch memory for each. The id -1
    is padding, and does not count as gone.
    """
    view, tree = view_at(view_address), tree_at(tree_address)
    ids, priorities, positions = array_data(arrays, 0), array_data(arrays, 1), array_data(arrays, 2)
    applied = skipped = 0
    for index in range(count):
        step = get(ids, index)
        if is_live(view, step):
            position = leaf_of(tree, step)
            put_f64(tree.leaves, position, -abs(get_f64(priorities, index)))
            put_8(tree.changed, position >> 3, get_u8(tree.changed, position >> 3) | 1 << (position & 7))
            prefetch(tree.nodes + (position & ~7))
            put(positions, applied, position)
            applied += 1
        elif step != -1:
            skipped += 1
    for index in range(applied):
        tree.top = max(tree.top, -get_f64(tree.leaves, get(positions, index)))
    sum_leaves(tree, positions, applied)
    return skipped


@kernel
def _first_unfit(arrays: Arrays, count: int, largest: float) -> int:
    """The index of the first float64 of the array that is not from 0 to `largest`, or -1."""
    for index in range(count):
        if not 0.0 <= get_f64(array_data(arrays, 0), index) <= largest:
            return index
    return -1


def check_priorities(name: str, priorities: np.ndarray, alpha: float) -> None:
    """Raises SchemaError unless every value of a C-ordered float64 array can be a priority."""
    arrays = (priorities,)
    if (unfit := _first_unfit(arrays_of(arrays), priorities.size, largest_priority(alpha))) >= 0:
        value = priorities.flat[unfit]
        limit = f" and at most {largest_priority(alpha):.3g}" if 0 < value < np.inf else ""
        raise SchemaError(f"{name} must be finite and not negative{limit}, not {value}")


def catch_up(view: LiveSteps, tree: SumTree | None) -> int:
    """Returns 0 once the tree has just the live steps, or else the ring that a tree for them must have."""
    if tree is None:
        return _catch_up(view.pointer, _NO_TREE)
    while (ring := _catch_up(view.pointer, tree.pointer)) == _STOPPED:
        view.resolve(int(tree.bounds.sum()))
    return ring


def update_leaves(view: LiveSteps, tree: SumTree, ids: np.ndarray, priorities: np.ndarray) -> int:
    """Takes C-ordered int64 and float64. Returns how many ids were skipped because their step is gone."""
    arrays = (ids, priorities, np.empty(ids.size, np.int64))
    tree.updates += 1  # first, so that a marked tree which an interrupt makes miss it can tell
    skipped = _update(view.pointer, tree.pointer, arrays_of(arrays), ids.size)
    for marked in tree.marked if tree.marked else ():
        marked.sum_above(arrays[2], np.count_nonzero(ids != -1) - skipped)
    return skipped
