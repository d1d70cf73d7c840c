"""The limits that keep a reader to some of the live steps, and uniform draws within them."""

import numpy as np

from mmreplay.kernels.addresses import NULL, Address, Pointer, Struct, address, pointer, struct
from mmreplay.kernels.compiling import inline, inner, kernel
from mmreplay.kernels.native import accessor, below, get, prefetch, put, put_8, random_bits
from mmreplay.kernels.reading.live import PART_BYTES, LiveSteps, ViewState, part_at, view_at
from mmreplay.kernels.reading.runs import (
    RUN_BYTES,
    Ranks,
    RanksState,
    ask_for,
    place_of,
    ranks_at,
    run_at,
    step_at,
    stream_of,
)
from mmreplay.kernels.reading.steps import episode_of, is_live, row_of
from mmreplay.kernels.tables import peek
from mmreplay.layout.rows import PARTITION_SHIFT, STEP_MASK, STEPS

_AHEAD = 128
_TRIES = 16  # for one draw, after which the caller gets -1


@struct
class LimitsState(Struct):
    floors: Address  # for each partition, the step below which none is admitted
    streams: Address  # in order, or NULL for any
    stream_count: int
    episodes: Address  # likewise
    episode_count: int
    ranked: Address  # for each partition, the first and the end of the steps that a draw's ranks cover
    loose: Address  # scratch memory: for the ranges on either side of those, the ranks up to their ends


limits_at = accessor(LimitsState)


@inline
def count_up_to(values: Address, count: int, value: int) -> int:
    """How many of the sorted int64 are at most `value`."""
    low = 0
    while low < count:
        middle = (low + count) >> 1
        if get(values, middle) <= value:
            low = middle + 1
        else:
            count = middle
    return low


@inline
def _holds(values: Address, count: int, value: int) -> bool:
    place = count_up_to(values, count, value)
    return place > 0 and get(values, place - 1) == value


@inline
def floor_of(limits: LimitsState, step: int) -> int:
    """The least id that is admitted in this step's partition."""
    return step & ~STEP_MASK | get(limits.floors, step >> PARTITION_SHIFT)


@inner
def admits(view: ViewState, limits: LimitsState, step: int, row: Address) -> bool:
    """Whether a live step is within the limits."""
    if step < floor_of(limits, step):
        return False
    if limits.streams and not _holds(limits.streams, limits.stream_count, stream_of(row)):
        return False
    return not limits.episodes or _holds(limits.episodes, limits.episode_count, episode_of(view, step, row))


@inner
def is_within(view: ViewState, limits: LimitsState, step: int) -> bool:
    """Whether any id names a live step within the limits. It may stop."""
    if not is_live(view, step):
        return False
    if not (limits.streams or limits.episodes):
        return step >= floor_of(limits, step)
    row = row_of(view, step)
    return admits(view, limits, step, row) if row else False


@inner
def _count_loose(view: ViewState, limits: LimitsState) -> int:
    """Numbers the ids that the ranks do not cover, whatever their streams and episodes."""
    total = 0
    for number in range(view.part_count):
        part = part_at(view.parts + number * PART_BYTES)
        total += max(0, get(limits.ranked, 2 * number) - max(part.first, get(limits.floors, number)))
        put(limits.loose, 2 * number, total)
        total += max(0, part.end - get(limits.ranked, 2 * number + 1))
        put(limits.loose, 2 * number + 1, total)
    return total


@inner
def _loose_id(view: ViewState, limits: LimitsState, rank: int) -> int:
    side = count_up_to(limits.loose, 2 * view.part_count, rank)
    beyond = rank - get(limits.loose, side - 1 if side & 1 else side)  # negative on the lower side
    return (side >> 1) << PARTITION_SHIFT | get(limits.ranked, side) + beyond


@inner
def _ask_ahead(view: ViewState, ranks: RanksState, total: int, seed: int, start: int, end: int) -> None:
    """Asks for what some draws will read, one link after the other, so that their cache misses overlap."""
    for depth in range(3 if ranks.total else 0):
        for index in range(start, end):
            rank = below(random_bits(seed, index * _TRIES), total)
            if rank >= ranks.total:
                continue
            if depth == 0:
                prefetch(ranks.guide + 8 * (rank >> ranks.shift))
            elif depth == 1:
                number = get(ranks.guide, rank >> ranks.shift)
                prefetch(ranks.before + 8 * (number + 1))
                prefetch(ranks.runs + RUN_BYTES * number)
                prefetch(ranks.runs + RUN_BYTES * (number + 1))
            else:
                at, time = place_of(ranks, rank)
                ask_for(view, run_at(at), time)


@kernel
def _draw(
    view_address: Pointer[ViewState], limits_address: Pointer[LimitsState],
    ranks_address: Pointer[RanksState], has_loose: bool, seed: int, ids: Address, done: int, count: int,
) -> int:  # fmt: skip
    """Writes ids to `ids` that are drawn uniformly from within the limits, or -1. Returns how far it got."""
    view, limits, ranks = view_at(view_address), limits_at(limits_address), ranks_at(ranks_address)
    total = ranks.total + (_count_loose(view, limits) if has_loose else 0)
    for index in range(done, count):
        if (index - done) % _AHEAD == 0:
            _ask_ahead(view, ranks, total, seed, index, min(count, index + _AHEAD))
        step = -1
        for attempt in range(_TRIES if total else 0):
            rank = below(random_bits(seed, index * _TRIES + attempt), total)
            if rank < ranks.total:
                at, time = place_of(ranks, rank)
                step = step_at(view, run_at(at), run_at(at).first, run_at(at).time, time)
                break
            loose = _loose_id(view, limits, rank - ranks.total)
            if is_within(view, limits, loose):
                step = loose
                break
        if view.stop:
            return index
        put(ids, index, step)
    return count


@kernel
def _mark_within(
    view_address: Pointer[ViewState], limits_address: Pointer[LimitsState], ids: Address, marks: Address,
    done: int, count: int,
) -> int:  # fmt: skip
    """Writes to `marks` whether each of `ids` is live and within the limits. Returns how far it got."""
    view = view_at(view_address)
    for index in range(done, count):
        later = get(ids, min(index + 16, count - 1))
        if is_live(view, later):
            prefetch(peek(view, STEPS, later))
        put_8(marks, index, is_within(view, limits_at(limits_address), get(ids, index)))
        if view.stop:
            return index
    return count


class Limits:
    """Owns a `LimitsState`. At first it admits every step."""

    def __init__(self, view: LiveSteps, *, are_narrow: bool) -> None:
        """Only limits that `are_narrow` may ever leave out a live step."""
        self._view, count, self.are_narrow = view, len(view.parts), are_narrow
        self.floors, self.ranked = np.zeros(count, np.int64), np.zeros((count, 2), np.int64)
        self._loose = np.zeros((count, 2), np.int64)
        self._state = state = LimitsState()
        state.floors, state.ranked, state.loose = map(address, (self.floors, self.ranked, self._loose))
        self.pointer = pointer(state)

    def keep_to(self, streams: np.ndarray | None, episodes: np.ndarray | None) -> None:
        """Takes sorted int64 in C order, or None for any."""
        state, chosen = self._state, (streams, episodes)
        where, counts = zip(*((NULL, 0) if a is None else (address(a), len(a)) for a in chosen), strict=True)
        self._chosen, (state.streams, state.episodes), (state.stream_count, state.episode_count) = (
            chosen, where, counts,
        )  # fmt: skip

    def draw(self, ranks: Ranks, has_loose: bool, seed: int, ids: Address, count: int) -> None:
        """Draws from the ranks, and with `has_loose` also from the steps that lie outside `ranked`."""
        self._view.run(_draw, count, self.pointer, ranks.pointer, has_loose, seed, ids)

    def are_within(self, ids: np.ndarray) -> np.ndarray:
        """For each of C-ordered int64 ids, whether it is live and within the limits."""
        marks = np.empty(ids.shape, bool)
        self._view.run(_mark_within, ids.size, self.pointer, address(ids), address(marks))
        return marks
