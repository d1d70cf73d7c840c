"""Looking at single steps inside kernels. After a fault these give 0 or -1, and the caller stops."""

import mmap
from typing import Any

from mmreplay.storage.chunks import DAMAGED, locate, report
from mmreplay.storage.layout import FLAGS, NEXT, PARTITION_SHIFT, PREVIOUS, STEP_MASK, STEPS, WRITTEN
from mmreplay.storage.native import call, get, inline, inner, load_i32, load_u8, load_u32, prefetch
from mmreplay.storage.view import PART_BYTES, part_at

_WILL_NEED = mmap.MADV_WILLNEED


@inner
def _is_in_hole(part: Any, step: int) -> bool:
    low, high = 0, 2 * part.hole_count
    while low < high:
        middle = (low + high) >> 1
        if get(part.holes, middle) <= step:
            low = middle + 1
        else:
            high = middle
    return bool(low & 1)


@inline
def is_live(view: Any, step: int) -> bool:
    partition = step >> PARTITION_SHIFT
    if partition < 0 or partition >= view.part_count:
        return False
    part = part_at(view.parts + partition * PART_BYTES)
    number = step & STEP_MASK
    return bool(part.first <= number < part.end) and not (part.hole_count and _is_in_hole(part, number))


@inline
def row_of(view: Any, step: int) -> int:
    """The address of a live step's row in `steps`."""
    row = locate(view, STEPS, step)
    if row and not load_u8(row + FLAGS) & WRITTEN:
        report(view, DAMAGED, STEPS, step)
        return 0
    return row


@inner
def successor(view: Any, step: int) -> tuple[int, int]:
    """The next step of the stream and its row, or -1. A link counts only if its target links back."""
    if is_live(view, step + 1):  # with one stream, this spares reading the `next` column
        row = row_of(view, step + 1)
        if row and load_u32(row + PREVIOUS) == 1:
            return step + 1, row
    link = locate(view, NEXT, step)
    distance = load_i32(link) if link else 0
    if distance > 1 and is_live(view, step + distance):
        row = row_of(view, step + distance)
        if row and load_u32(row + PREVIOUS) == distance:
            return step + distance, row
    return -1, 0


@inline
def predecessor(view: Any, step: int, row: int) -> int:
    distance = load_u32(row + PREVIOUS)
    return step - distance if distance and is_live(view, step - distance) else -1


@inner
def _advise(view: Any, at: int, size: int) -> None:
    # After a fault the same bytes are touched again in the same order, and need no second system call.
    view.touches += 1
    if view.touches > view.advised:
        view.advised = view.touches
        skew = at & view.page_mask
        call(view.madvise, at - skew, size + skew, _WILL_NEED, 0, 0, 0)


@inline
def touch(view: Any, at: int, size: int) -> None:
    """Asks for bytes that are needed soon, from the disk or from memory, so that the waits overlap."""
    if not at:
        return
    if view.is_cold:
        _advise(view, at, size)
    else:
        prefetch(at)
        prefetch(at + min(size, 128) - 1)
