"""Runs: steps that follow each other in one episode. A run names any number of steps in eight words."""

from typing import cast

import numpy as np

from mmreplay.kernels.addresses import NULL, Address, Pointer, Struct, address, pointer, struct
from mmreplay.kernels.compiling import inline, inner, kernel
from mmreplay.kernels.native import accessor, get, load_u8, load_u32, prefetch, put
from mmreplay.kernels.reading.ahead import send_advice, touch
from mmreplay.kernels.reading.live import PART_BYTES, LiveSteps, ViewState, part_at, view_at
from mmreplay.kernels.reading.steps import episode_of, is_live, linked_successor, predecessor, row_of
from mmreplay.kernels.tables import locate
from mmreplay.layout.rows import FLAGS, PARTITION_SHIFT, PREVIOUS, STEP_MASK, STEPS, STREAM_SHIFT, TIME

_STALL = 32  # a run of this many even steps ends where its stream falls as far behind, and so stays even
_ROWS_A_PAGE = 16  # of `steps`, at least, unless a step has dozens of fields
_NEAR = 2  # steps that are quicker to walk than to search


@struct
class RunState(Struct):
    first: int  # an id
    last: int
    count: int
    time: int  # the `t` of its first step
    stride: int  # from each id to the next, or 0 if that varies
    stream: int
    episode: int
    flags: int  # of its last step


@struct
class RanksState(Struct):
    """Numbers the steps of runs, one run after the other."""

    runs: Pointer[RunState]
    before: Address  # for each run its first rank, and then the total
    guide: Address  # for each `rank >> shift`, a run that is not beyond that rank's
    shift: int
    total: int
    every: int  # only steps whose `t` is a multiple of this have a rank


RUN, RUN_BYTES = RunState.dtype, RunState.dtype.itemsize
run_at, ranks_at = accessor(RunState), accessor(RanksState)


@inline
def stream_of(row: Address) -> int:
    return load_u32(row + FLAGS) >> STREAM_SHIFT


@inline
def oldest_id(view: ViewState, step: int) -> int:
    """The id below which all of this step's partition is evicted."""
    return step & ~STEP_MASK | part_at(view.parts + (step >> PARTITION_SHIFT) * PART_BYTES).first


@kernel
def _find_runs(
    view_address: Pointer[ViewState], start: int, numbers: Address, runs: Pointer[RunState], done: int,
    count: int,
) -> int:  # fmt: skip
    """Adds each live one of `count` ids from `start` on to a run, and returns how far it got.

    `numbers` holds how many runs there are, and then for each id its run, or -1.
    """
    view = view_at(view_address)
    if view.is_cold and not done:
        view.touches = view.advised = 0
        for step in range(start, start + count, _ROWS_A_PAGE):
            touch(view, locate(view, STEPS, step) if is_live(view, step) else NULL, 1)
        send_advice(view)
    for index in range(done, count):
        step = start + index
        if not is_live(view, step):
            continue
        row = row_of(view, step)
        if view.stop:
            return index
        time, distance, number = load_u32(row + TIME), load_u32(row + PREVIOUS), -1
        if time and 0 < distance <= step - start:
            number = get(numbers, 1 + step - distance - start)
        if number >= 0:
            run = run_at(runs + number * RUN_BYTES)
            if run.last != step - distance or run.time + run.count != time:
                number = -1
            elif run.count == 1:
                run.stride = distance
            elif run.stride and run.count >= _STALL and distance >= _STALL * run.stride:
                number = -1
            elif run.stride != distance:
                run.stride = 0
        if number < 0:
            number = get(numbers, 0)
            put(numbers, 0, number + 1)
            run = run_at(runs + number * RUN_BYTES)
            run.first, run.count, run.time, run.stride = step, 0, time, 1
            run.stream, run.episode = stream_of(row), episode_of(view, step, row)
        run = run_at(runs + number * RUN_BYTES)
        run.last, run.count, run.flags = step, run.count + 1, load_u8(row + FLAGS)
        put(numbers, 1 + step - start, number)
    return count


def find_runs(view: LiveSteps, start: int, end: int) -> tuple[np.ndarray, np.ndarray]:
    """The runs among the ids from `start` to `end`, and for each id its run, or -1 if it is not live."""
    numbers, runs = np.full(1 + end - start, -1), np.empty(end - start, RUN)
    numbers[0] = 0
    view.run(_find_runs, end - start, start, address(numbers), address(runs))
    return runs[: numbers[0]].copy(), numbers[1:]


@kernel
def _name_episodes(view_address: Pointer[ViewState], runs: Pointer[RunState], done: int, count: int) -> int:
    """Writes the episode of each run whose first step is live, and returns how far it got."""
    view = view_at(view_address)
    for index in range(done, count):
        run = run_at(runs + index * RUN_BYTES)
        row = row_of(view, run.first) if is_live(view, run.first) else NULL
        if view.stop:
            return index
        if row:
            run.episode = episode_of(view, run.first, row)
    return count


def with_current_episodes(view: LiveSteps, runs: np.ndarray) -> np.ndarray:
    """A copy of runs after a deletion elsewhere, which may have made them part of a new episode."""
    runs = runs.copy()
    view.run(_name_episodes, len(runs), address(runs))
    return runs


@inner
def nearest_of_stream(view: ViewState, stream: int, near: int, low: int, high: int) -> tuple[int, Address]:
    """The live step of a stream from `low` to `high` that is nearest to `near`, and its row, or -1."""
    for distance in range(max(near - low, high - near) + 1):
        for step in (near - distance, near + distance):
            if low <= step <= high and is_live(view, step):
                row = row_of(view, step)
                if not row:
                    return -1, NULL
                if stream_of(row) == stream:
                    return step, row
    return -1, NULL


@inline
def _between(low: int, high: int, steps: int, done: int) -> int:
    """Where a stream that keeps its pace from `low` to `high` is after so many of the steps."""
    return low + int((high - low) * (done / steps) + 0.5)


@inline
def ask_for(view: ViewState, run: RunState, time: int) -> None:
    """Asks for the rows around which `step_at` will begin to search."""
    if not run.stride:
        near = _between(run.first, run.last, run.count - 1, time - run.time)
        row = locate(view, STEPS, near) if is_live(view, near) else NULL
        for line in range(-2, 3 if row else -2):
            prefetch(row + 64 * line)


@inline
def _look_around(
    view: ViewState, stream: int, pace: float, near: int, low: int, high: int
) -> tuple[int, Address]:
    """Like `nearest_of_stream`, but quicker if streams take turns in the order of their numbers."""
    for _ in range(4):
        near = min(max(near, low), high)
        row = row_of(view, near) if near >= low and is_live(view, near) else NULL
        if not row:
            break
        apart = stream - stream_of(row)
        if not apart:
            return near, row
        if abs(apart) > 2 * pace:
            break
        near += apart + int(pace + 0.5) * ((2 * apart < -pace) - (2 * apart > pace))  # in the nearer turn
    return nearest_of_stream(view, stream, near, low, high)


@inner
def _search(view: ViewState, run: RunState, low: int, low_time: int, time: int) -> int:
    """The step of an uneven run at `time`, from `low` on, or -1 if it is gone."""
    high, high_time, oldest = run.last, run.time + run.count - 1, oldest_id(view, low)
    walks = time - low_time <= _NEAR  # a link lies in another file, so later a search is quicker
    while low_time < time < high_time:
        step, row = -1, NULL
        if walks and is_live(view, low):
            step, row = linked_successor(view, low)
        elif high_time - time <= _NEAR and is_live(view, high):
            row = row_of(view, high)
            step = predecessor(view, high, row) if row else -1
            row = row_of(view, step) if step >= 0 else NULL
        if not row and not view.stop:  # also where a walk has met a step that was deleted since
            near, least = _between(low, high, high_time - low_time, time - low_time), max(low + 1, oldest)
            pace = (high - low) / (high_time - low_time)
            step, row = _look_around(view, run.stream, pace, near, least, high - 1)
        if not row or view.stop or not low_time < load_u32(row + TIME) < high_time:
            return -1
        if load_u32(row + TIME) <= time:
            low, low_time = step, load_u32(row + TIME)
        else:
            high, high_time = step, load_u32(row + TIME)
    return low if time == low_time else high


@inline
def step_at(view: ViewState, run: RunState, known: int, known_time: int, time: int) -> int:
    """The id of a run's step at `time`, given that of one at or before it. It may be gone, or -1 if so."""
    if run.stride:
        return run.first + (time - run.time) * run.stride
    return _search(view, run, known, known_time, time)


@inline
def place_of(ranks: RanksState, rank: int) -> tuple[Pointer[RunState], int]:
    """The run that holds a rank, and the `t` of its step."""
    number = get(ranks.guide, rank >> ranks.shift)
    while get(ranks.before, number + 1) <= rank:
        number += 1
    at, skipped = ranks.runs + number * RUN_BYTES, rank - get(ranks.before, number)
    if ranks.every == 1:
        return at, run_at(at).time + skipped
    return at, (skipped - -run_at(at).time // ranks.every) * ranks.every


@kernel
def _find_ids(
    view_address: Pointer[ViewState], ranks_address: Pointer[RanksState], ids: Address, done: int, count: int
) -> int:
    """Writes over each rank in `ids` its step's id, and returns how far it got."""
    view, ranks = view_at(view_address), ranks_at(ranks_address)
    last, step, step_time = ranks.runs, -1, 0
    for index in range(done, count):
        at, time = place_of(ranks, get(ids, index))
        run = run_at(at)
        if at != last or step < 0 or step_time > time:
            step, step_time = run.first, run.time
        step, step_time, last = step_at(view, run, step, step_time, time), time, at
        if view.stop:
            return index
        put(ids, index, step)
    return count


class Ranks:
    """Numbers the steps of runs whose `t` is a multiple of `every`, except for each run's last `spared`."""

    def __init__(self, runs: np.ndarray, every: int = 1, spared: int = 0) -> None:
        counts = np.maximum(runs["count"] - spared, 0)
        if every > 1:
            counts = -runs["time"] // every - -(runs["time"] + counts) // every
        self.runs = runs = np.ascontiguousarray(runs if counts.all() else runs.compress(counts > 0))
        self.before = before = np.concatenate([[0], counts[counts > 0].cumsum()])
        self.total = total = int(before[-1])
        shift = max(0, (total // max(1, len(runs))).bit_length() - 1)
        self._guide = np.repeat(np.arange(len(runs)), -np.diff(-before >> shift))
        self._state = state = RanksState()
        state.runs, state.before, state.guide = pointer_to(runs), address(before), address(self._guide)
        state.shift, state.total, state.every = shift, total, every
        self.pointer = pointer(state)

    def ids(self, view: LiveSteps, ranks: np.ndarray) -> np.ndarray:
        """The steps that have these ranks. One that is gone may come as -1."""
        ids = np.array(ranks, np.int64)
        if len(ids) and not 0 <= ids.min() <= ids.max() < self.total:
            raise IndexError("no step has such a rank")
        view.run(_find_ids, len(ids), self.pointer, address(ids))
        return ids


def pointer_to(runs: np.ndarray) -> Pointer[RunState]:
    """Where a C-ordered array of runs lies, for as long as it is kept."""
    return cast(Pointer[RunState], address(runs))
