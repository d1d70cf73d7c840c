"""The windows that were chosen for one batch."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mmreplay.kernels.addresses import Address, Pointer, address, arrays_of
from mmreplay.kernels.compiling import kernel
from mmreplay.kernels.native import below, put, random_bits
from mmreplay.kernels.priorities.drawing import draw_fractions, find_steps, find_weights
from mmreplay.kernels.priorities.tree import SumTree
from mmreplay.kernels.reading.limits import Limits
from mmreplay.kernels.reading.live import PART_BYTES, LiveSteps, ViewState, part_at, view_at
from mmreplay.kernels.reading.returns import find_discounts, find_returns
from mmreplay.kernels.reading.runs import Ranks
from mmreplay.kernels.reading.windows import TRANSITION, Rule, select_sequences, select_transitions
from mmreplay.layout.columns import Placement
from mmreplay.layout.rows import PARTITION_SHIFT

_AHEAD = 512  # steps whose rows are asked for at once
_KEPT_WORDS = 1 << 18  # scratch memory beyond this is given back


class Ranked(NamedTuple):
    """Steps for uniform draws: those that have a rank, and those of so many loose ids that limits admit."""

    ranks: Ranks
    loose: int


Urn = SumTree | Ranked | None  # what ids are drawn from. None stands for all live steps


@kernel
def _draw_uniform(view_address: Pointer[ViewState], seed: int, ids: Address, count: int) -> None:
    """Writes `count` ids to `ids`, drawn uniformly from the partitions' ranges, holes included."""
    view = view_at(view_address)
    for index in range(count):
        rank = below(random_bits(seed, index), view.total)
        low, high = 0, view.part_count - 1
        while low < high:
            middle = (low + high + 1) >> 1
            if part_at(view.parts + middle * PART_BYTES).before <= rank:
                low = middle
            else:
                high = middle - 1
        part = part_at(view.parts + low * PART_BYTES)
        put(ids, index, low << PARTITION_SHIFT | part.first + rank - part.before)


def _propose(
    view: LiveSteps, tree: SumTree | None, seed: int, ids: Address, count: int, is_stratified: bool
) -> None:
    if tree is None:
        _draw_uniform(view.pointer, seed, ids, count)
    else:
        draw_fractions(seed, ids, count, is_stratified)
        find_steps(tree.pointer, ids, count)


def propose(view: LiveSteps, tree: SumTree | None, seed: int, count: int) -> np.ndarray:
    """Independent draws of ids, by priority if there is a tree. Not all need be eligible."""
    ids = np.empty(count, np.int64)
    _propose(view, tree, seed, address(ids), count, False)
    return ids


def _sum_rewards(
    view: LiveSteps, placement: Placement, gamma: float, origins: Address, counts: Address, count: int
) -> np.ndarray:
    dtype, width = placement.field.dtype, math.prod(placement.field.shape)
    sums, source = np.empty((count, width)), (placement.column, ord(dtype.kind), dtype.itemsize, width, gamma)
    view.run(find_returns, count, *source, origins, counts, address(sums))
    return sums


def rewards_of(view: LiveSteps, placement: Placement, ids: np.ndarray) -> np.ndarray:
    """A row of float64 for each of C-ordered live ids, from one field of the reward."""
    counts = np.ones(len(ids), np.int64)
    return _sum_rewards(view, placement, 1.0, address(ids), address(counts), len(ids))


class Selection:
    """The windows of one batch, in memory that is used again for the next."""

    def __init__(self, view: LiveSteps, limits: Limits) -> None:
        self._view, self._limits = view, limits
        self._ahead = np.empty(_AHEAD, np.int64)
        self._ahead_address = address(self._ahead)
        self._allocate(_KEPT_WORDS >> 6)
        self._reserve(4096)

    def _allocate(self, words: int) -> None:
        scratch = np.empty(words, np.int64)
        self._scratch, self._words, self._address, self._size = scratch, scratch.data, address(scratch), words

    def _reserve(self, count: int) -> None:
        drawn = np.empty(count, np.int64)
        self._drawn, self._drawn_address, self._most_drawn = drawn, address(drawn), count

    def begin(self, rule: Rule, wanted: int, rows: int) -> None:
        """Starts on `wanted` windows. `rows` is the rule's, or 0 to learn only which are eligible."""
        words = 1 + 2 * wanted * (1 + rows)
        if words > self._size or self._size > max(_KEPT_WORDS, 4 * words):
            self._allocate(words)
        self.rule, self._wanted, self._rows = rule, wanted, rows
        self.kept = self._words[0] = 0
        self._starts = self._address + 8
        self._counts, self.origins = self._starts + 8 * wanted, self._starts + 16 * wanted
        self.outcomes = self.origins + 8 * wanted * rows

    def offer(self, ids: np.ndarray) -> None:
        """Takes the eligible ones of C-ordered ids, in order, until it has enough."""
        if self._limits.are_narrow:
            ids = np.where(self._limits.are_within(ids), ids, -1)
        self._take(address(ids), ids.size)

    def offer_draws(self, urn: Urn, seed: int, count: int, is_stratified: bool) -> None:
        """Like `offer`, for `count` ids that it draws from an urn which keeps to its limits."""
        if count > self._most_drawn:
            self._reserve(count)
        if isinstance(urn, Ranked):
            self._limits.draw(urn.ranks, urn.loose > 0, seed, self._drawn_address, count)
        else:
            _propose(self._view, urn, seed, self._drawn_address, count, is_stratified)
        self._take(self._drawn_address, count)

    def _take(self, candidates: Address, count: int) -> None:
        rule, output = self.rule, (self._ahead_address, self._address, self._wanted, self._rows)
        select: Callable[..., int] = select_transitions if rule.kind <= TRANSITION else select_sequences
        asked = rule[:2] if rule.kind <= TRANSITION else (self._limits.pointer, *rule)
        for start in range(0, count, _AHEAD):
            self._view.run(select, min(_AHEAD, count - start), *asked, candidates + 8 * start, *output)
            self.kept = self._words[0]
            if self.kept == self._wanted:
                break

    def start_ids(self) -> np.ndarray:
        """The first id of each window that was kept."""
        return self._scratch[1 : 1 + self.kept]

    def origin_ids(self) -> np.ndarray:
        """The origin of each row of each window that was kept."""
        return self._scratch[1 + 2 * self._wanted :][: self.kept * self._rows]

    # Each of these fills an array that has a row for each window.

    def weigh(self, tree: SumTree, beta: float, out: np.ndarray) -> None:
        if self.kept > self._most_drawn:
            self._reserve(self.kept)
        arrays = (out,)
        find_weights(tree.pointer, self._starts, self.kept, beta, self._drawn_address, arrays_of(arrays))

    def sum_rewards(self, placement: Placement, gamma: float, out: np.ndarray) -> None:
        out[...] = _sum_rewards(self._view, placement, gamma, self.origins, self._counts, self.kept).reshape(
            out.shape
        )

    def discount(self, gamma: float, out: np.ndarray) -> None:
        arrays = (out,)
        self._view.run(find_discounts, self.kept, gamma, self.outcomes, self._counts, arrays_of(arrays))
