"""Looking at single steps inside kernels. After a stop these give NULL or -1, and the caller returns."""

from mmreplay.kernels.addresses import NULL, Address
from mmreplay.kernels.compiling import inline, inner
from mmreplay.kernels.native import get, load, load_i32, load_u8, load_u32, prefetch
from mmreplay.kernels.reading.live import PART_BYTES, PartState, ViewState, part_at
from mmreplay.kernels.tables import DAMAGED, locate, peek, rows_left, stop_for
from mmreplay.layout.rows import (
    EPISODE,
    FLAGS,
    NEXT,
    PARTITION_SHIFT,
    PREVIOUS,
    STEP_MASK,
    STEPS,
    TIME,
    WRITTEN,
)

_MOST_ASKED = 64  # of a window's steps


@inner
def _is_in_hole(part: PartState, step: int) -> bool:
    low, high = 0, 2 * part.hole_count
    while low < high:
        middle = (low + high) >> 1
        if get(part.holes, middle) <= step:
            low = middle + 1
        else:
            high = middle
    return bool(low & 1)


@inline
def is_live(view: ViewState, step: int) -> bool:
    partition = step >> PARTITION_SHIFT
    if partition < 0 or partition >= view.part_count:
        return False
    part = part_at(view.parts + partition * PART_BYTES)
    number = step & STEP_MASK
    return bool(part.first <= number < part.end) and not (part.hole_count and _is_in_hole(part, number))


@inline
def row_of(view: ViewState, step: int) -> Address:
    """The address of a live step's row in `steps`."""
    row = locate(view, STEPS, step)
    if row and not load_u8(row + FLAGS) & WRITTEN:
        stop_for(view, DAMAGED, STEPS, step)
        return NULL
    return row


@inner
def _after_splits(part: PartState, episode: int, step: int) -> int:
    low, high = 0, part.split_count
    while low < high:
        middle = (low + high) >> 1
        other = get(part.splits, 3 * middle)
        if other < episode or (other == episode and get(part.splits, 3 * middle + 1) <= step):
            low = middle + 1
        else:
            high = middle
    return get(part.splits, 3 * low - 1) if low and get(part.splits, 3 * low - 3) == episode else episode


@inline
def episode_of(view: ViewState, step: int, row: Address) -> int:
    """The id of a step's episode. Its row has the one from before any deletion cut that in two."""
    part, episode = (
        part_at(view.parts + (step >> PARTITION_SHIFT) * PART_BYTES),
        load(row + EPISODE) & STEP_MASK,
    )
    return step & ~STEP_MASK | (
        _after_splits(part, episode, step & STEP_MASK) if part.split_count else episode
    )


@inline
def usual_distance(row: Address) -> int:
    """How far on the stream's next step lies if streams take turns evenly, as they mostly do."""
    return max(1, load_u32(row + PREVIOUS))


@inner
def linked_successor(view: ViewState, step: int) -> tuple[int, Address]:
    """`successor`, for streams that take uneven turns."""
    link = locate(view, NEXT, step)
    distance = load_i32(link) if link else 0
    if distance > 0 and is_live(view, step + distance):
        row = row_of(view, step + distance)
        if row and load_u32(row + PREVIOUS) == distance:
            return step + distance, row
    return -1, NULL


@inline
def successor(view: ViewState, step: int, row: Address) -> tuple[int, Address]:
    """The next step of the stream and its row, or -1. A link counts only if its target links back.

    The link back suffices, so a good guess spares reading the `next` column.
    """
    distance = usual_distance(row)
    if is_live(view, step + distance):
        guess = row_of(view, step + distance)
        if guess and load_u32(guess + PREVIOUS) == distance:
            return step + distance, guess
    return linked_successor(view, step)


@inner
def ask_for_window(view: ViewState, column: int, step: int, first: int, end: int) -> None:
    """Asks for a column's rows of the steps that likely lie from `first` to `end` steps after a live one."""
    row = peek(view, STEPS, step)
    distance = usual_distance(row) if row else 1
    at = peek(view, column, step)
    left, size = rows_left(view, column, step)
    for position in range(first, min(end, _MOST_ASKED)):
        offset = position * distance
        prefetch(at + offset * size if offset <= left else peek(view, column, step + offset))


@inline
def count_adjacent(view: ViewState, step: int, row: Address, most: int) -> tuple[int, Address]:
    """How many of an episode's next steps, up to `most`, lie right after a live one, and the last's row."""
    part = part_at(view.parts + (step >> PARTITION_SHIFT) * PART_BYTES)
    left, size = rows_left(view, STEPS, step)
    count, most = 0, 0 if part.hole_count else min(min(most, left), part.end - 1 - (step & STEP_MASK))
    while count < most and load_u32(row + size + PREVIOUS) == 1 and load_u32(row + size + TIME):
        if not load_u8(row + size + FLAGS) & WRITTEN:
            break
        count, row = count + 1, row + size
    return count, row


@inline
def predecessor(view: ViewState, step: int, row: Address) -> int:
    """The step before in the stream, if it is live, or -1."""
    distance = load_u32(row + PREVIOUS)
    return step - distance if distance and is_live(view, step - distance) else -1
