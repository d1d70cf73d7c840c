"""A sum tree over the priorities of the live steps.

Each node is the sum of eight below it, and is always summed afresh, so the tree cannot drift. The leaves
hold priorities rather than masses, so that a priority comes back exactly and takes no second copy. The
masses of eight leaves are worked out when needed, by a power function that LLVM vectorises.

A leaf holds its priority negated. So the sign tells a step from an empty leaf, and fresh memory is empty.
"""

import functools
import weakref
from typing import Any

import numpy as np

from mmreplay.kernels.addresses import Address, Pointer, Struct, address, pointer, struct
from mmreplay.kernels.compiling import inline, inner, kernel
from mmreplay.kernels.native import accessor, copy_bytes, get, get_f64, get_u8, put, put_f64
from mmreplay.kernels.priorities.powers import EPSILON, to_masses
from mmreplay.layout.rows import PARTITION_SHIFT, STEP_MASK

TILE = 64  # rows whose leaves are turned into masses at once


@struct
class TreeState(Struct):
    leaves: Address
    nodes: Address  # the levels, from the one above the leaves up
    offsets: Address  # where each level begins among the nodes
    levels: int
    ring: int
    bounds: Address
    changed: Address
    marks: Address  # a bit for each leaf that counts, or NULL if all do
    scratch: Address
    alpha: float
    top: float


tree_at = accessor(TreeState)


class SumTree:
    """Partition p has the leaves from `p * ring`, and its step s lies at `s % ring` among them."""

    def __init__(
        self, partitions: int, ring: int, alpha: float, top: float, leaves: np.ndarray | None = None
    ) -> None:
        """Given the `leaves` of another, it sums just those that are marked."""
        sizes = [-(-partitions * ring // 64) * 8]
        while sizes[-1] > 8:
            sizes.append(-(-sizes[-1] // 64) * 8)
        self.ring, self.alpha = ring, alpha
        self.leaves = _aligned_zeros(8 * sizes[0]) if leaves is None else leaves
        self._nodes = _aligned_zeros(sum(sizes))
        self.updates, self.marked = 0, weakref.WeakSet[Any]()  # the trees that share its leaves
        self.changed = np.zeros(sizes[0], np.uint8)  # a bit for each leaf that changed since the last save
        self.bounds = np.zeros((partitions, 2), np.int64)  # the first step and the end of each partition
        self._offsets, self._scratch = np.cumsum([0, *sizes]), np.zeros(10 * TILE)
        self._state = state = TreeState()
        state.leaves, state.nodes = address(self.leaves), address(self._nodes)
        state.bounds, state.changed = address(self.bounds), address(self.changed)
        state.offsets, state.scratch = address(self._offsets), address(self._scratch)
        if leaves is not None:  # such a tree is never saved, so those bits are free
            state.marks = state.changed
        state.levels, state.ring, state.alpha, state.top = len(sizes), ring, alpha, top
        self.pointer = pointer(state)

    @property
    def top(self) -> float:
        """The largest priority so far, which new steps get."""
        return self._state.top

    def raise_top(self, priority: float) -> None:
        self._state.top = max(priority, self._state.top)

    @property
    def total(self) -> float:
        return float(self._nodes[-8:].sum())

    def positions(self, ids: np.ndarray) -> np.ndarray:
        """Where the leaves of these ids lie."""
        return (ids >> PARTITION_SHIFT) * self.ring + (ids & STEP_MASK) % self.ring

    def priorities(self, ids: np.ndarray) -> np.ndarray:
        """The priorities of ids, which must be live."""
        return np.asarray(-self.leaves[self.positions(ids)])

    def masses(self, ids: np.ndarray) -> np.ndarray:
        return (EPSILON + self.priorities(ids)) ** self.alpha

    def runs(self, partition: int, first: int, end: int, most: int = 1 << 18) -> list[tuple[int, np.ndarray]]:
        """The leaves of a range of steps, as views that each come with their first step."""
        runs = []
        while first < end:
            offset = first % self.ring
            count = min(end - first, self.ring - offset, most)
            runs.append((first, self.leaves[partition * self.ring + offset :][:count]))
            first += count
        return runs

    def sum_all(self) -> None:
        """Sums every node again, as is needed after Python has written leaves."""
        for partition, (first, end) in enumerate(self.bounds.tolist()):
            _sum_steps(self.pointer, partition, first, end)


def _aligned_zeros(count: int) -> np.ndarray:
    """Zeros that begin at a cache line, so that the eight children of a node share one."""
    memory = np.zeros(count + 8)
    return memory[-(address(memory) & 63) % 64 // 8 :][:count]


@functools.cache
def largest_priority(alpha: float) -> float:
    """Beyond this, a sum of masses could overflow."""
    return 2.0 ** (900 / alpha) if alpha > 0.9 else float(np.finfo(float).max)


@inline
def sum_of_eight(values: Address, group: int) -> float:
    at = 8 * group
    low = (get_f64(values, at) + get_f64(values, at + 1)) + (
        get_f64(values, at + 2) + get_f64(values, at + 3)
    )
    high = (get_f64(values, at + 4) + get_f64(values, at + 5)) + (
        get_f64(values, at + 6) + get_f64(values, at + 7)
    )
    return float(low + high)


@inline
def level_of(tree: TreeState, level: int) -> Address:
    return tree.nodes + 8 * get(tree.offsets, level)


@inline
def leaf_of(tree: TreeState, step: int) -> int:
    return int((step >> PARTITION_SHIFT) * tree.ring + (step & STEP_MASK) % tree.ring)


@inline
def copy_leaves(tree: TreeState, row: int, group: int) -> None:
    """Copies a group of eight leaves to a row of the scratch memory. Those that do not count are empty."""
    copy_bytes(tree.scratch + 64 * row, tree.leaves + 64 * group, 64)
    if tree.marks:
        marks = get_u8(tree.marks, group)
        for leaf in range(8):
            put(tree.scratch, 8 * row + leaf, get(tree.scratch, 8 * row + leaf) & -(marks >> leaf & 1))


@inner
def sum_leaves(tree: TreeState, positions: Address, count: int) -> None:
    """Sums again every node above the leaves at `positions`, level by level so that misses overlap."""
    for start in range(0, count, TILE):
        rows = min(TILE, count - start)
        for row in range(rows):
            copy_leaves(tree, row, get(positions, start + row) >> 3)
        to_masses(tree.scratch, 8 * rows, tree.alpha)
        for row in range(rows):
            put_f64(tree.nodes, get(positions, start + row) >> 3, sum_of_eight(tree.scratch, row))
    for level in range(1, tree.levels):
        nodes, children = level_of(tree, level), level_of(tree, level - 1)
        for row in range(count):
            node = get(positions, row) >> 3 * level + 3
            put_f64(nodes, node, sum_of_eight(children, node))


@inner
def sum_steps(tree: TreeState, partition: int, first: int, end: int) -> None:
    """Like `sum_leaves`, for a range of steps."""
    while first < end:
        count = min(end - first, tree.ring - first % tree.ring, 8 * TILE - 8)
        position = partition * tree.ring + first % tree.ring
        low, high = position >> 3, (position + count - 1) >> 3
        for node in range(low, high + 1):
            copy_leaves(tree, node - low, node)
        to_masses(tree.scratch, 8 * (high + 1 - low), tree.alpha)
        for node in range(low, high + 1):
            put_f64(tree.nodes, node, sum_of_eight(tree.scratch, node - low))
        for level in range(1, tree.levels):
            for node in range(low >> 3 * level, (high >> 3 * level) + 1):
                put_f64(level_of(tree, level), node, sum_of_eight(level_of(tree, level - 1), node))
        first += count


@kernel
def _sum_steps(tree_address: Pointer[TreeState], partition: int, first: int, end: int) -> None:
    """Reads the leaves of a partition's steps from `first` to `end`, and writes the nodes above them."""
    sum_steps(tree_at(tree_address), partition, first, end)
