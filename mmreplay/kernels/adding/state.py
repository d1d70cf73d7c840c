"""The memory that the append kernel keeps from call to call."""

from collections.abc import Callable
from typing import Any, cast

from mmreplay.kernels.addresses import Address, CFunction, Pointer, Struct, struct
from mmreplay.kernels.compiling import inline
from mmreplay.kernels.native import (
    accessor,
)
from mmreplay.kernels.tables import (
    TableState,
)

SKIPPED = 64  # among the flags given to the kernel: the row is masked out
CUTS = 32  # likewise: its episode is cut after it
MOST_PENDING = 64  # the steps of a tile, whose rows then stay in the fastest cache


@struct
class StreamState(Struct):
    """One stream. In memory, a cursor for each framed field follows, and then its last observation."""

    number: int
    step: int  # its newest, or -1
    episode: int
    time: int
    is_open: int
    has_obs: int  # its last observation is kept
    has_next_obs: int
    has_moved: int  # the `next_obs` of its newest step differs from the `obs`


@struct
class PendingState(Struct):
    """A step of the tile in hand."""

    row: int  # in the caller's arrays
    stream: Address
    has_obs: int  # its stream has an observation from the step before
    has_next_obs: int
    is_same: int  # its `obs` is that observation
    has_moved: int  # its `next_obs` differs from its `obs`


@struct
class WriterState(TableState):
    """All that `append_steps` keeps from call to call."""

    append: CFunction  # its address
    head: Address  # the partition's words in the control file
    capacity: int
    end: int
    room: int  # the end of the steps whose files are mapped
    episodes: int
    touched: int  # the oldest step whose `next` has changed
    done: int  # the rows of the call in hand that were added
    running_sum: int
    places: Address  # from a stream's number to its place in `streams`, plus 1
    streams: Address
    stream_bytes: int
    stream_count: int
    stream_room: int
    tile: Pointer[PendingState]
    # These count the signs of a mistake in the caller's loop.
    added: int
    cuts: int
    starts: int
    stale_starts: int
    has_warned: int  # a bit for each warning that was given


writer_at = accessor(WriterState)
stream_at: Callable[[Address], StreamState] = cast(Any, accessor(StreamState))

_pending_at, _PENDING_BYTES = accessor(PendingState), PendingState.dtype.itemsize


@inline
def pending_at(tile: Pointer[PendingState], index: int) -> PendingState:
    return _pending_at(tile + index * _PENDING_BYTES)
