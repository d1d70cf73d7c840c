"""Looking at single steps inside kernels. After a fault these give 0 or -1, and the caller stops."""

import mmap
from typing import Any

from mmreplay.storage.chunks import DAMAGED, locate, locate_rows, report
from mmreplay.storage.compiling import inline, inner
from mmreplay.storage.layout import FLAGS, NEXT, PARTITION_SHIFT, PREVIOUS, STEP_MASK, STEPS, WRITTEN
from mmreplay.storage.native import call, get, load_i32, load_u8, load_u32, prefetch
from mmreplay.storage.view import PART_BYTES, part_at

_WILL_NEED = mmap.MADV_WILLNEED
_MOST_ASKED = 128 << 10  # the system cuts a request off at its read-ahead size, which is at least this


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
def send_advice(view: Any) -> None:
    """Asks the system for the pages that `touch` has gathered."""
    if view.wanted_end:
        # After a fault the same pages are wanted again in the same order, and need no second call.
        view.touches += 1
        if view.touches > view.advised:
            view.advised = view.touches
            for start in range(view.wanted_start, view.wanted_end, _MOST_ASKED):
                call(view.madvise, start, min(_MOST_ASKED, view.wanted_end - start), _WILL_NEED, 0, 0, 0)
        view.wanted_end = 0


@inner
def _advise(view: Any, at: int, size: int) -> None:
    """Neighbouring bytes, such as those of `obs` and `next_obs`, become one request to the disk."""
    start, end = at & ~view.page_mask, (at + size - 1 | view.page_mask) + 1
    if start <= view.wanted_end and end >= view.wanted_start:
        view.wanted_start, view.wanted_end = min(start, view.wanted_start), max(end, view.wanted_end)
    else:
        send_advice(view)
        view.wanted_start, view.wanted_end = start, end


@inner
def touch(view: Any, at: int, size: int) -> None:
    """Asks for bytes that are needed soon, from the disk or from memory, so that the waits overlap."""
    if at and view.is_cold:
        _advise(view, at, size)
    elif at:
        for line in range(0, size if size <= 4096 else 128, 64):
            prefetch(at + line)


@inner
def locate_all(view: Any, column: int, rows: int, count: int, addresses: int) -> None:
    """Finds rows and asks for their bytes. `addresses` may be `rows`."""
    size = locate_rows(view, column, rows, count, addresses)
    if view.is_cold and not view.fault:
        for index in range(count):
            touch(view, get(addresses, index), size)
        send_advice(view)
