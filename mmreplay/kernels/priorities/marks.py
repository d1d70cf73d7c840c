"""Draws by priority from among some steps: a second sum over a tree's leaves, of those that are marked."""

from collections.abc import Iterable, Sequence

import numpy as np

from mmreplay.kernels.addresses import NULL, Address, Pointer, address
from mmreplay.kernels.compiling import inline, inner, kernel
from mmreplay.kernels.native import get, get_u8, load_u8, load_u32, put, put_8
from mmreplay.kernels.priorities.tree import TILE, SumTree, TreeState, leaf_of, sum_leaves, sum_steps, tree_at
from mmreplay.kernels.reading.limits import Limits, LimitsState, is_within, limits_at
from mmreplay.kernels.reading.live import LiveSteps, ViewState, view_at
from mmreplay.kernels.reading.steps import predecessor, row_of
from mmreplay.layout.rows import FLAGS, IS_LAST, PARTITION_SHIFT, STEP_MASK, TIME

_AT_ONCE = 1 << 16


@inline
def _set_mark(tree: TreeState, leaf: int, is_marked: bool) -> None:
    others = get_u8(tree.marks, leaf >> 3) & ~(1 << (leaf & 7))
    put_8(tree.marks, leaf >> 3, others | is_marked << (leaf & 7))


@inner
def _spare(view: ViewState, tree: TreeState, step: int, row: Address, count: int, summed: int) -> None:
    """Unmarks an episode's last steps. The nodes above those below the id `summed` are summed again."""
    first, position = get(tree.bounds, 2 * (step >> PARTITION_SHIFT)), tree.scratch + 64 * TILE
    for _ in range(count):
        if not row or step & STEP_MASK < first:
            return
        _set_mark(tree, leaf_of(tree, step), False)
        if step < summed:
            put(position, 0, leaf_of(tree, step))
            sum_leaves(tree, position, 1)
        step = predecessor(view, step, row) if load_u32(row + TIME) else -1
        row = row_of(view, step) if step >= 0 else NULL


@kernel
def _mark(
    view_address: Pointer[ViewState], limits_address: Pointer[LimitsState], tree_address: Pointer[TreeState],
    every: int, spared: int, summed: int, ids: Address, done: int, count: int,
) -> int:  # fmt: skip
    """Marks those of the ascending `ids` that may be drawn, and returns how far it got."""
    view, limits, tree = view_at(view_address), limits_at(limits_address), tree_at(tree_address)
    for index in range(done, count):
        step = get(ids, index)
        row = row_of(view, step) if is_within(view, limits, step) else NULL
        if row:
            time = load_u32(row + TIME)
            _set_mark(tree, leaf_of(tree, step), every == 1 or time % every == 0)
            if spared and load_u8(row + FLAGS) & IS_LAST:
                _spare(view, tree, step, row, spared, summed)
            before = predecessor(view, step, row) if spared and not time else -1
            if before >= 0:
                row = row_of(view, before)
                if row and not load_u8(row + FLAGS) & IS_LAST:  # a cut
                    _spare(view, tree, before, row, spared, summed)
        if view.stop:
            return index
    return count


@kernel
def _sum_range(tree_address: Pointer[TreeState], partition: int, first: int, end: int, unmarks: bool) -> None:
    """Writes the nodes above a partition's steps from `first` to `end`, which it may first unmark."""
    tree = tree_at(tree_address)
    for step in range(first, end if unmarks else first):
        _set_mark(tree, leaf_of(tree, partition << PARTITION_SHIFT | step), False)
    sum_steps(tree, partition, first, end)


@kernel
def _sum_above(tree_address: Pointer[TreeState], leaves: Address, count: int) -> None:
    """Writes the nodes above the leaves at the positions in `leaves`."""
    sum_leaves(tree_at(tree_address), leaves, count)


class MarkedTree(SumTree):
    """Marks the steps within `limits` at each `every`-th `t`, except each ended episode's last `spared`."""

    def __init__(self, view: LiveSteps, limits: Limits, tree: SumTree, every: int, spared: int) -> None:
        super().__init__(len(tree.bounds), tree.ring, tree.alpha, tree.top, tree.leaves)
        self._view, self._limits, self._rule, self._updates = view, limits, (every, spared), tree.updates
        tree.marked.add(self)

    def fill(self, pieces: Iterable[np.ndarray], bounds: Sequence[Sequence[int]]) -> None:
        """Marks from among ascending ids, and sums the nodes."""
        self.bounds[:] = bounds
        for ids in pieces:
            first, end = self.bounds[ids[0] >> PARTITION_SHIFT] if len(ids) else (0, 0)
            self._mark(ids[(ids & STEP_MASK >= first) & (ids & STEP_MASK < end)], 0)
        self.sum_all()

    def _mark(self, ids: np.ndarray, summed: int) -> None:
        self._view.run(_mark, len(ids), self._limits.pointer, self.pointer, *self._rule, summed, address(ids))

    def follow(self, tree: SumTree, bounds: Sequence[Sequence[int]]) -> bool:
        """Moves on to new bounds. Returns False if it must be made anew."""
        if tree.leaves is not self.leaves or tree.updates != self._updates:
            return False
        for partition, ((low, high), (first, end)) in enumerate(
            zip(self.bounds.tolist(), bounds, strict=True)
        ):
            if first < low or end < high:
                return False
            if (first, end) != (low, high):
                _sum_range(self.pointer, partition, low, min(high, first), True)
                self.bounds[partition] = first, end
                base = partition << PARTITION_SHIFT
                for start in range(max(high, first), end, _AT_ONCE):
                    stop = min(end, start + _AT_ONCE)
                    self._mark(np.arange(base + start, base + stop), base + start)
                    _sum_range(self.pointer, partition, start, stop, False)
        return True

    def sum_above(self, leaves: np.ndarray, count: int) -> None:
        """Takes in one update of the tree, which changed the first `count` of the int64 `leaves`."""
        _sum_above(self.pointer, address(leaves), count)
        self._updates += 1
