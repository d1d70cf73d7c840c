"""Copies the rows of a batch, a tile at a time.

Reading a frame means following links: from the step to the frame's row, from there to a lease or an index
entry, and from there to the bytes. Each may miss the cache or wait for the disk. So a tile takes four passes
over its items. The first three each ask for all that is one link further on, and the last one copies.
"""

import functools
from typing import Any

from mmreplay.kernels.addresses import NULL, Address, Arrays, CFunction, Pointer, Struct, offset_of, struct
from mmreplay.kernels.compiling import c_function, inner
from mmreplay.kernels.native import (
    accessor,
    array_data,
    copy_bytes,
    copy_value,
    fetch_add,
    fill,
    get,
    get_address,
    put,
)
from mmreplay.kernels.reading.ahead import locate_all, send_advice
from mmreplay.kernels.reading.derived import derive
from mmreplay.kernels.reading.frames import (
    WorkspaceState,
    copy_stacks,
    forget_blocks,
    newest_frame,
    touch_stack,
    workspace_at,
)
from mmreplay.kernels.reading.items import (
    MOST_TILE,
    NEXT_REFERENCED,
    OF_ORIGIN,
    OF_OUTCOME,
    REFERENCED,
    STACKED,
    ItemState,
)
from mmreplay.kernels.reading.live import ViewState, view_at
from mmreplay.kernels.tables import FIELD_BYTES, FieldState, field_at, locate_rows
from mmreplay.kernels.updates.reading import copy_updated, find_updated
from mmreplay.layout.rows import STEPS

_COPYING = 3  # the last pass


@struct
class JobState(Struct):
    """What the caller's thread and its helpers share."""

    main_view: Pointer[ViewState]  # the caller's
    items: Pointer[ItemState]
    item_count: int
    arrays: Arrays
    origins: Address
    outcomes: Address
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
_item_at, job_at = accessor(ItemState), accessor(JobState)


@inner
def _find_frames(
    view: ViewState,
    field: FieldState,
    is_next: bool,
    rows: Address,
    origins: Address,
    outcomes: Address,
    count: int,
    frames: Address,
) -> None:
    """Writes to `frames` the row of the newest frame of each value of a tile, or -1."""
    for index in range(count):
        # Dreamer's final row has no step of its own, and shows where the last one led.
        of_outcome = is_next or (field.paired != 0 and get(origins, index) < 0)
        step = get(outcomes if of_outcome else origins, index)
        put(
            frames,
            index,
            newest_frame(view, field, step, get_address(rows, of_outcome * MOST_TILE + index), of_outcome),
        )


@inner
def _copy_rows(sources: Address, count: int, size: int, target: Address) -> None:
    """Copies a row from each address in `sources` to `target`. NULL gives zeros."""
    for index in range(count):
        if get_address(sources, index):
            copy_value(target + index * size, get_address(sources, index), size)
        else:
            fill(target + index * size, 0, size)


@inner
def _work_on(
    view: ViewState, workspace: WorkspaceState, job: JobState, number: int, depth: int, start: int, count: int
) -> None:
    """Makes pass `depth` over item `number`, for the `count` rows of the tile at `start`."""
    item, rows = _item_at(job.items + number * _ITEM_BYTES), workspace.rows
    origins, outcomes = job.origins + 8 * start, job.outcomes + 8 * start
    out = array_data(job.arrays, item.out) if item.out >= 0 else NULL
    if item.kind > STACKED:
        if depth == 2:
            derive(view, item, rows, origins, outcomes, count, out, start)
        return
    field, sources = field_at(view.fields + item.field * FIELD_BYTES), rows + 2 * (1 + number) * _TILE_BYTES
    if depth == 0 and item.kind >= REFERENCED:
        _find_frames(view, field, item.kind == NEXT_REFERENCED, rows, origins, outcomes, count, sources)
    wanted = origins if item.kind == OF_ORIGIN else outcomes if item.kind == OF_OUTCOME else sources
    if field.pointers:  # no observation is updated, so the memory for `next_obs` is free for the pointers
        if depth == 0:
            if item.kind < REFERENCED:
                copy_bytes(sources, wanted, 8 * count)
            steps = outcomes if item.kind == OF_OUTCOME else origins
            find_updated(view, field, steps, count, sources + _TILE_BYTES, sources)
        wanted = sources
    if item.kind < STACKED:
        # Plain fields lead nowhere further, so they are asked for last, while the disk fetches frames.
        if depth == (0 if item.kind >= REFERENCED else 2):
            locate_all(view, field.column, wanted, count, sources)
        elif depth == _COPYING:
            _copy_rows(sources, count, field.size, out + start * field.size)
    else:
        next_out = array_data(job.arrays, item.next_out) if item.next_out >= 0 else NULL
        if depth == 0 and next_out:
            _find_frames(view, field, True, rows, origins, outcomes, count, sources + _TILE_BYTES)
        _work_on_stacks(view, workspace, field, depth, sources, out, next_out, start, count)
    if field.pointers and depth == _COPYING:
        copy_updated(view, field, sources + _TILE_BYTES, count, out + start * field.size)
    if view.stop:
        view.wanted_end = NULL  # its file may be unmapped before the tile is done again


@inner
def _work_on_stacks(
    view: ViewState, workspace: WorkspaceState, field: FieldState, depth: int, sources: Address,
    out: Address, next_out: Address, start: int, count: int,
) -> None:  # fmt: skip
    """Makes a pass over a field that is put together or decoded, from the frames in `sources`."""
    nexts = sources + _TILE_BYTES
    for index in range(count):
        frame, next_frame = get(sources, index) if out else -1, get(nexts, index) if next_out else -1
        if depth == _COPYING:
            offset = (start + index) * field.size
            copy_stacks(
                view,
                workspace,
                field,
                frame,
                out and out + offset,
                next_frame,
                next_out and next_out + offset,
            )
        else:
            touch_stack(view, field, frame, depth)
            touch_stack(view, field, next_frame, depth)
    if not view.stop:
        send_advice(view)


def _fill_tiles(
    job_address: Pointer[JobState], workspace_address: Pointer[WorkspaceState], start: int
) -> int:
    """Takes tiles of rows from the job's cursor until none is left, and returns -1.

    It reads the job's origins and outcomes and the mapped files, and writes the job's arrays. After a stop it
    returns that tile's start. Given back as `start`, the tile is done again.
    """
    job, workspace = job_at(job_address), workspace_at(workspace_address)
    view = view_at(workspace.own_view)
    forget_blocks(workspace)
    workspace.is_huge = job.is_huge
    while True:
        if start < 0:
            start, view.advised = fetch_add(job_address + _CURSOR, job.tile), 0
        if start >= job.total:
            return -1
        count, view.touches = min(job.tile, job.total - start), 0
        locate_rows(view, STEPS, job.origins + 8 * start, count, workspace.rows)
        locate_rows(view, STEPS, job.outcomes + 8 * start, count, workspace.rows + _TILE_BYTES)
        for depth in range(_COPYING + 1):
            for number in range(job.item_count):
                if not view.stop:
                    _work_on(view, workspace, job, number, depth, start, count)
        if view.stop:
            return start
        start = -1


@functools.cache
def tile_function() -> Any:
    """`_fill_tiles` as a C function, so that it is compiled once for the caller and the helpers."""
    return c_function(_fill_tiles)
