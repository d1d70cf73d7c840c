"""Copies the rows of a batch, a tile at a time.

Reading a frame means following links: from the step to the frame's row, from there to a lease or an index
entry, and from there to the bytes. Each may miss the cache or wait for the disk. So a tile takes several
passes over its items, of which all but the last only ask for what will be needed.

An item's routine makes one pass. It is given the workspace, the item, the pass, memory of its own for two
words a row, and the tile's part of the item's two arrays, or NULL.
"""

from mmreplay.kernels.addresses import NULL, Address, Arrays, CFunction, Pointer, Struct, offset_of, struct
from mmreplay.kernels.compiling import Routine
from mmreplay.kernels.native import accessor, array_data, call, copy_bytes, equal, fetch_add
from mmreplay.kernels.reading.frames import WorkspaceState, forget_blocks, workspace_at
from mmreplay.kernels.reading.items import COPYING, MOST_TILE, STACKED, ItemState, item_at
from mmreplay.kernels.reading.live import ViewState, view_at
from mmreplay.kernels.reading.windows import WindowsState, windows_at
from mmreplay.kernels.tables import FIELD_BYTES, field_at, locate_rows
from mmreplay.layout.rows import STEPS


@struct
class JobState(Struct):
    """What the caller's thread and its helpers share."""

    main_view: Pointer[ViewState]  # the caller's
    items: Pointer[ItemState]
    item_count: int
    arrays: Arrays
    windows: Pointer[WindowsState]
    total: int  # of rows
    tile: int
    cursor: int  # the first row that no thread has taken
    is_huge: int
    is_open: int  # helpers may join
    active: int  # how many have joined
    is_stopping: int
    fill_tiles: CFunction
    read: CFunction
    write: CFunction
    sched_yield: CFunction
    pipe_out: int
    pipe_in: int
    message: Address  # bytes of no meaning, to send through the pipe


_ITEM_BYTES, _TILE_BYTES, _CURSOR = ItemState.dtype.itemsize, 8 * MOST_TILE, offset_of(JobState, "cursor")
job_at = accessor(JobState)


@Routine
def fill_tiles(job_address: Pointer[JobState], workspace_address: Pointer[WorkspaceState], start: int) -> int:
    """Takes tiles of rows from the job's cursor until none is left, and returns -1.

    It reads the job's windows and the mapped files, and writes the job's arrays. After a stop it
    returns that tile's start. Given back as `start`, the tile is done again.
    """
    job, workspace = job_at(job_address), workspace_at(workspace_address)
    view, windows, rows = view_at(workspace.own_view), windows_at(job.windows), workspace.rows
    forget_blocks(workspace)
    workspace.is_huge, workspace.gamma = job.is_huge, windows.gamma
    while True:
        if start < 0:
            start, view.advised = fetch_add(job_address + _CURSOR, job.tile), 0
        if start >= job.total or windows.has_unfit:
            return -1
        count, view.touches = min(job.tile, job.total - start), 0
        origins, outcomes = windows.origins + 8 * start, windows.outcomes + 8 * start
        workspace.origins, workspace.outcomes, workspace.count = origins, outcomes, count
        workspace.counts, workspace.walk = windows.counts + 8 * start, 0
        if windows.follow:
            call(windows.follow, workspace_address, job.windows, start, 0, 0, 0)
        else:
            locate_rows(view, STEPS, origins, count, rows)
        if view.stop or windows.has_unfit:  # so not all the outcomes are known
            view.wanted_end = NULL
            return start if view.stop else -1
        if equal(origins, outcomes, 8 * count):
            copy_bytes(rows + _TILE_BYTES, rows, 8 * count)
        else:
            locate_rows(view, STEPS, outcomes, count, rows + _TILE_BYTES)
        for depth in range(COPYING + 1):
            for number in range(job.item_count):
                at, memory = job.items + number * _ITEM_BYTES, rows + 2 * (1 + number) * _TILE_BYTES
                item = item_at(at)
                out = array_data(job.arrays, item.out) + start * item.size if item.out >= 0 else NULL
                more = (
                    array_data(job.arrays, item.next_out) + start * item.size if item.next_out >= 0 else NULL
                )
                if not view.stop:
                    call(item.work, workspace_address, at, depth, memory, out, more)
                if item.kind <= STACKED and not view.stop:
                    overlay = field_at(view.fields + item.field * FIELD_BYTES).overlay
                    if overlay:
                        call(overlay, workspace_address, at, depth, memory, out, more)
        if view.stop:
            view.wanted_end = NULL  # its file may be unmapped before the tile is done again
            return start
        start = -1
