"""Questions about given ids: whether they are live, and which step lies so many further on."""

from typing import Any, cast

import numpy as np

from mmreplay.kernels.addresses import NULL, Address, Pointer, address
from mmreplay.kernels.compiling import inline, inner, kernel
from mmreplay.kernels.native import get, load, load_u32, prefetch, put, store
from mmreplay.kernels.reading.limits import Limits, LimitsState, floor_of, limits_at
from mmreplay.kernels.reading.live import PART_BYTES, LiveSteps, ViewState, part_at, view_at
from mmreplay.kernels.reading.runs import (
    RUN_BYTES,
    RunState,
    nearest_of_stream,
    oldest_id,
    pointer_to,
    run_at,
    step_at,
)
from mmreplay.kernels.reading.steps import episode_of, is_live, predecessor, row_of, successor, usual_distance
from mmreplay.kernels.tables import locate
from mmreplay.layout.rows import EPISODE, IS_LAST, PARTITION_SHIFT, STEP_MASK, STEPS, TIME

_NO_RUN: Pointer[RunState] = cast(Any, NULL)
_AHEAD = 8  # steps whose rows are asked for before their turn


@inner
def _is_unbroken(view: ViewState, low: int, high: int) -> bool:
    """Whether no hole lies between two live steps of a partition."""
    part = part_at(view.parts + (low >> PARTITION_SHIFT) * PART_BYTES)
    first, end = 0, part.hole_count
    while first < end:
        middle = (first + end) >> 1
        start = get(part.holes, 2 * middle)
        if start < low & STEP_MASK:
            first = middle + 1
        elif start > high & STEP_MASK:
            end = middle
        else:
            return False
    return True


@inner
def _guess(view: ViewState, step: int, row: Address, offset: int, floor: int) -> int:
    """The step `offset` steps on if streams take turns evenly, as they mostly do, and otherwise -1."""
    guess = step + offset * usual_distance(row)
    if (
        abs(offset) >= 1 << 30
        or guess < floor
        or (guess ^ step) >> PARTITION_SHIFT
        or not is_live(view, guess)
    ):
        return -1
    found = row_of(view, guess)
    if not found or load(found + EPISODE) != load(row + EPISODE):
        return -1
    fits = load_u32(found + TIME) == load_u32(row + TIME) + offset
    return guess if fits and _is_unbroken(view, min(step, guess), max(step, guess)) else -1


@inner
def _walk(view: ViewState, step: int, row: Address, offset: int, floor: int) -> tuple[int, int]:
    """Follows the links as far as they go. Returns the step, and what is left of the offset."""
    while offset > 0:
        following, row = successor(view, step, row)
        if following < 0 or load_u32(row + TIME) == 0:
            break
        step, offset = following, offset - 1
    while offset < 0 and row and load_u32(row + TIME) and predecessor(view, step, row) >= floor:
        step, offset = predecessor(view, step, row), offset + 1
        row = row_of(view, step)
    return step, offset


@inner
def move(view: ViewState, step: int, row: Address, offset: int, floor: int) -> tuple[int, bool]:
    """The step `offset` steps on, and whether it is exact. An episode's end, a gap or `floor` stops it."""
    guess = _guess(view, step, row, offset, floor)
    if guess >= 0:
        return guess, True
    step, offset = _walk(view, step, row, offset, floor)
    return step, offset == 0


@inline
def _run_of(runs: Pointer[RunState], count: int, episode: int, step: int) -> Pointer[RunState]:
    """The last of an episode's runs that begins at or before a step. They are in order of episode and id."""
    low, high = 0, count
    near = episode - run_at(runs).episode  # ids mostly count up without a gap
    if 0 <= near < count - 1 and run_at(runs + (near + 1) * RUN_BYTES).episode > episode:
        high = near + 1
        low = near if run_at(runs + near * RUN_BYTES).episode == episode else 0
        low = low if run_at(runs + low * RUN_BYTES).first <= step else 0
    while low < high:
        middle = (low + high) >> 1
        run = run_at(runs + middle * RUN_BYTES)
        if run.episode < episode or (run.episode == episode and run.first <= step):
            low = middle + 1
        else:
            high = middle
    at = runs + (low - 1) * RUN_BYTES
    return at if low and run_at(at).episode == episode else _NO_RUN


@inner
def _jump(view: ViewState, run: RunState, step: int, time: int, offset: int, floor: int) -> tuple[int, int]:
    """Moves within a run, which may have grown and lost steps since it was found. Returns like `_walk`.

    What is left is still to be walked, unless the step comes as its complement.
    """
    last_time, wanted = run.time + run.count - 1, time + offset
    if wanted > last_time:
        if step > run.last or offset < 0:
            return step, offset
        return ~run.last if run.flags & IS_LAST else run.last, wanted - last_time
    oldest = max(floor, oldest_id(view, step))
    if wanted >= run.time:
        known, known_time = (step, time) if offset > 0 else (run.first, run.time)
        target = step_at(view, run, known, known_time, wanted)
        if target >= oldest:
            return ~target, 0
        if offset > 0:  # only damage does this, and the walk will report it
            return step, offset
    if run.first >= oldest:
        return ~run.first, -1
    if run.stride and run.last >= oldest:
        return ~(oldest + (run.first - oldest) % run.stride), -1
    return ~max(0, nearest_of_stream(view, run.stream, oldest, oldest, step)[0]), -1


@kernel
def _shift_all(
    view_address: Pointer[ViewState], limits_address: Pointer[LimitsState], runs: Pointer[RunState],
    run_count: int, ids: Address, offsets: Address, rests: Address, credit: Address, done: int, count: int,
) -> int:  # fmt: skip
    """Moves each of `ids` in place by its int64 in `offsets`, and writes what is left to `rests`.

    Backwards that only says whether anything is. It goes from `done` to `count`, and returns how far it got.
    The steps that it walks are taken off the word `credit`, and it also stops once that is negative.
    """
    view = view_at(view_address)
    for index in range(done, count):
        step, offset = get(ids, index), get(offsets, index)
        prefetch(locate(view, STEPS, get(ids, min(index + _AHEAD, count - 1))))
        row = row_of(view, step)
        if not row or load(credit) < 0:
            return index
        floor = floor_of(limits_at(limits_address), step)
        run = _run_of(runs, run_count, episode_of(view, step, row), step) if run_count else _NO_RUN
        if run:
            step, offset = _jump(view, run_at(run), step, load_u32(row + TIME), offset, floor)
        row = row_of(view, step) if step >= 0 else NULL
        guess = _guess(view, step, row, offset, floor) if row else -1
        if guess >= 0:
            step, offset = guess, 0
        elif row:
            step, left = _walk(view, step, row, offset, floor)
            store(credit, load(credit) - abs(offset - left))
            offset = left
        if view.stop:
            return index
        put(ids, index, step if step >= 0 else ~step)
        put(rests, index, offset)
    return count


class Shift:
    """Moves C-ordered live ids by their offsets. `rests` has 0 for each of `ids` that went the whole way."""

    def __init__(self, view: LiveSteps, limits: Limits, ids: np.ndarray, offsets: np.ndarray) -> None:
        self._view, self._limits, self._offsets, self._done = view, limits, offsets, 0
        self.ids, self.rests = ids.copy(), np.empty(ids.shape, np.int64)

    def run(self, runs: np.ndarray, credit: np.ndarray) -> bool:
        """Goes on while the int64 `credit` lasts, and returns whether it has finished.

        `runs`, in order of episode and id, spare it walking. They may be older than the steps.
        """
        view, count = self._view, self.ids.size
        memory = address(self.ids), address(self._offsets), address(self.rests), address(credit)
        arguments = view.pointer, self._limits.pointer, pointer_to(runs), len(runs), *memory
        while (done := _shift_all(*arguments, self._done, count)) < count and view.state.stop:
            self._done = done
            view.resolve(done)
        self._done = done
        return done == count


@kernel
def _count_leading_live(view_address: Pointer[ViewState], ids: Address, count: int) -> int:
    """Reads `ids`, and returns the index of the first that is not live, or `count`."""
    for index in range(count):
        if not is_live(view_at(view_address), get(ids, index)):
            return index
    return count


def first_gone(view: LiveSteps, ids: np.ndarray) -> int | None:
    """The first of C-ordered int64 ids that is not live, if any."""
    live = _count_leading_live(view.pointer, address(ids), ids.size)
    return int(ids.flat[live]) if live < ids.size else None
