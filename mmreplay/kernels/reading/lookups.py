"""Questions about given ids: whether they are live, and which step lies so many further on."""

import numpy as np

from mmreplay.kernels.addresses import NULL, Address, Pointer, address
from mmreplay.kernels.compiling import inner, kernel
from mmreplay.kernels.native import get, load, load_u32, put, put_8
from mmreplay.kernels.reading.live import PART_BYTES, LiveSteps, ViewState, part_at, view_at
from mmreplay.kernels.reading.steps import is_live, predecessor, row_of, successor
from mmreplay.layout.rows import EPISODE, PARTITION_SHIFT, PREVIOUS, STEP_MASK, TIME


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
def move(view: ViewState, step: int, row: Address, offset: int) -> tuple[int, bool]:
    """The step `offset` steps on, or the last before the episode's end or a gap, and whether it is exact."""
    episode, time = load(row + EPISODE), load_u32(row + TIME)
    if abs(offset) < 1 << 30:
        # Streams mostly take turns evenly, which gives the target without a walk.
        guess = step + offset * max(1, load_u32(row + PREVIOUS))
        found = (
            row_of(view, guess) if is_live(view, guess) and (guess ^ step) >> PARTITION_SHIFT == 0 else NULL
        )
        fits = found != NULL and load(found + EPISODE) == episode and load_u32(found + TIME) == time + offset
        if fits and _is_unbroken(view, min(step, guess), max(step, guess)):
            return guess, True
    while offset > 0:
        following, row = successor(view, step)
        if following < 0 or load_u32(row + TIME) == 0:
            break
        step, offset = following, offset - 1
    while offset < 0 and row and load_u32(row + TIME) and predecessor(view, step, row) >= 0:
        step, offset = predecessor(view, step, row), offset + 1
        row = row_of(view, step)
    return step, offset == 0


@kernel
def _shift_all(
    view_address: Pointer[ViewState], ids: Address, offsets: Address, valid: Address, done: int, count: int
) -> int:
    """Moves each of `ids` in place by its int64 in `offsets`, and sets its bool in `valid` if exactly.

    It goes from `done` to `count`, and returns how far it got.
    """
    view = view_at(view_address)
    for index in range(done, count):
        row = row_of(view, get(ids, index))
        target, is_exact = move(view, get(ids, index), row, get(offsets, index)) if row else (-1, False)
        if view.stop:
            return index
        put(ids, index, target)
        put_8(valid, index, is_exact)
    return count


def shift(view: LiveSteps, ids: np.ndarray, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The ids moved, and whether each went the whole way. Takes C-ordered live ids, and their offsets."""
    targets, valid = ids.copy(), np.empty(ids.shape, bool)
    view.run(_shift_all, ids.size, address(targets), address(offsets), address(valid))
    return targets, valid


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
