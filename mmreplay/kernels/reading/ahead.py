"""Asks for bytes before they are needed, from memory or from the disk, so that the waits overlap."""

import mmap

from mmreplay.kernels.addresses import NULL, Address
from mmreplay.kernels.compiling import inner
from mmreplay.kernels.native import call, get_address, prefetch
from mmreplay.kernels.reading.live import ViewState
from mmreplay.kernels.tables import locate_rows

_WILL_NEED = mmap.MADV_WILLNEED
_MOST_ASKED = 128 << 10  # the system cuts a request off at its read-ahead size, which is at least this


@inner
def send_advice(view: ViewState) -> None:
    """Asks the system to read the pages that `touch` has gathered."""
    if view.wanted_end:
        # After a stop the same pages are wanted again in the same order, and need no second call.
        view.touches += 1
        if view.touches > view.advised:
            view.advised = view.touches
            size = view.wanted_end - view.wanted_start
            for done in range(0, size, _MOST_ASKED):
                call(
                    view.madvise, view.wanted_start + done, min(_MOST_ASKED, size - done), _WILL_NEED, 0, 0, 0
                )
        view.wanted_end = NULL


@inner
def _advise(view: ViewState, at: Address, size: int) -> None:
    """Neighbouring bytes, such as those of `obs` and `next_obs`, become one request to the disk."""
    start, end = at - (at & view.page_mask), at + size + (-(at + size & view.page_mask) & view.page_mask)
    if start <= view.wanted_end and end >= view.wanted_start:
        view.wanted_start, view.wanted_end = min(start, view.wanted_start), max(end, view.wanted_end)
    else:
        send_advice(view)
        view.wanted_start, view.wanted_end = start, end


@inner
def touch(view: ViewState, at: Address, size: int) -> None:
    """Asks for bytes that will be needed soon: from the disk if the view is cold, else from memory."""
    if at and view.is_cold:
        _advise(view, at, size)
    elif at:
        for line in range(0, size if size <= 4096 else 128, 64):
            prefetch(at + line)


@inner
def locate_all(view: ViewState, column: int, rows: Address, count: int, addresses: Address) -> None:
    """Writes the address of each of `rows` to `addresses`, which may be `rows`, and asks for its bytes."""
    size = locate_rows(view, column, rows, count, addresses)
    if view.is_cold and not view.stop:
        for index in range(count):
            touch(view, get_address(addresses, index), size)
        send_advice(view)
