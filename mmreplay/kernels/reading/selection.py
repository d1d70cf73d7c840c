"""The windows that were chosen for one batch."""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import numpy as np

from mmreplay.kernels.addresses import NO_FUNCTION, Address, Pointer, address, arrays_of, pointer
from mmreplay.kernels.compiling import kernel
from mmreplay.kernels.native import below, put, random_bits
from mmreplay.kernels.priorities.drawing import draw_fractions, find_steps, find_weights
from mmreplay.kernels.priorities.tree import SumTree
from mmreplay.kernels.reading.limits import Limits
from mmreplay.kernels.reading.live import LiveSteps, ViewState, id_at_rank, view_at
from mmreplay.kernels.reading.runs import Ranks
from mmreplay.kernels.reading.windows import (
    TRANSITION,
    Rule,
    WindowsState,
    follow_tile,
    select_sequences,
    select_transitions,
)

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
        put(ids, index, id_at_rank(view, below(random_bits(seed, index), view.total)))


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


class Selection:
    """The windows of one batch, in memory that is used again for the next."""

    def __init__(self, view: LiveSteps, limits: Limits) -> None:
        self._view, self._limits = view, limits
        self._ahead = np.empty(_AHEAD, np.int64)
        self._ahead_address = address(self._ahead)
        self.state = WindowsState()
        self.pointer, self._shape = pointer(self.state), cast(Any, None)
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
        if (rule, wanted, rows) != self._shape:
            self._lay_out(rule, wanted, rows)
        self.kept = self._words[0] = self.state.has_unfit = 0
        self.state.follow = NO_FUNCTION

    def _lay_out(self, rule: Rule, wanted: int, rows: int) -> None:
        self._shape, state, words = None, self.state, 1 + 2 * wanted * (1 + rows)
        if words > self._size or self._size > max(_KEPT_WORDS, 4 * words):
            self._allocate(words)
        self.rule, self._wanted, self.rows = rule, wanted, rows
        state.kind, state.length = rule.kind, rule.length
        state.starts = self._first_ids = self._address + 8
        state.counts, state.origins = state.starts + 8 * wanted, state.starts + 16 * wanted
        state.outcomes = state.origins + 8 * wanted * rows
        self._shape = rule, wanted, rows

    # Transitions may be taken on trust. The gather kernel then checks them, and may set `state.has_unfit`.

    def assume(self, ids: np.ndarray) -> None:
        """Takes all of the ids, which must be as many as it wants and within its limits."""
        self._scratch[1 : 1 + ids.size] = ids.ravel()
        self.kept, self.state.follow, self.state.seed = ids.size, follow_tile.address(), -1

    def assume_draws(self, urn: Urn, seed: int) -> None:
        """Takes all the ids that a first `offer_draws` would draw."""
        state = self.state
        if urn is not None:
            self._draw(urn, seed, self._first_ids, self._wanted, True)
        self.kept, state.follow, state.seed = self._wanted, follow_tile.address(), seed if urn is None else -1

    def offer(self, ids: np.ndarray) -> None:
        """Takes the eligible ones of C-ordered ids, in order, until it has enough."""
        if self._limits.are_narrow:
            ids = np.where(self._limits.are_within(ids), ids, -1)
        self._take(address(ids), ids.size)

    def offer_draws(self, urn: Urn, seed: int, count: int, is_stratified: bool) -> None:
        """Like `offer`, for `count` ids that it draws from an urn which keeps to its limits."""
        if count > self._most_drawn:
            self._reserve(count)
        self._draw(urn, seed, self._drawn_address, count, is_stratified)
        self._take(self._drawn_address, count)

    def _draw(self, urn: Urn, seed: int, ids: Address, count: int, is_stratified: bool) -> None:
        if isinstance(urn, Ranked):
            self._limits.draw(urn.ranks, urn.loose > 0, seed, ids, count)
        else:
            _propose(self._view, urn, seed, ids, count, is_stratified)

    def _take(self, candidates: Address, count: int) -> None:
        rule, output = self.rule, (self._ahead_address, self._address, self._wanted, self.rows)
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
        return self._scratch[1 + 2 * self._wanted :][: self.kept * self.rows]

    def weigh(self, tree: SumTree, beta: float, out: np.ndarray) -> None:
        """Writes each window's importance weight."""
        if self.kept > self._most_drawn:
            self._reserve(self.kept)
        arrays = (out,)
        find_weights(tree.pointer, self._first_ids, self.kept, beta, self._drawn_address, arrays_of(arrays))
