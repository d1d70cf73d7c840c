"""The kernel that copies rows into a batch, on the caller's thread and on its helpers'."""

import functools
from typing import Any

from mmreplay.sampling.frames import copy_stacks, forget_blocks, newest_frame, touch_stack, workspace_at
from mmreplay.sampling.steps import is_live, locate_all, row_of, send_advice
from mmreplay.storage import layout
from mmreplay.storage.chunks import FIELD_BYTES, field_at, locate, locate_rows
from mmreplay.storage.compiling import c_function, inner, kernel
from mmreplay.storage.layout import PARTITION_SHIFT, STEP_MASK
from mmreplay.storage.native import (
    accessor,
    array_data,
    call,
    copy,
    copy_value,
    fetch_add,
    fill,
    get,
    load,
    load_i32,
    load_u8,
    load_u32,
    put,
    put_8,
    record,
)
from mmreplay.storage.view import PART_BYTES, VIEW, part_at, view_at

MOST_TILE = 256

# One thing to fill. `out` and `next_out` are positions in the tuple of arrays, or -1.
ITEM = record("kind field out next_out")

# Stored fields. The first four have one row to copy; STACKED ones are put together or decoded.
OF_HEAD, OF_TAIL, REFERENCED, NEXT_REFERENCED, STACKED = range(5)
ID, EPISODE, STREAM, TIME = range(5, 9)  # int64
VALID, IS_FIRST, IS_CUT, HAS_OBS, IS_LAST_ROW, FLAG = range(9, 15)  # bool; for FLAG, `field` is the bit

# What the caller's thread and its helpers share. They sleep in `read` on a pipe, without ever taking the GIL.
JOB = record(
    "main_view items item_count arrays heads tails total tile cursor is_huge is_open active is_stopping"
    " fill_tiles read write sched_yield pipe_out pipe_in message"
)
_ITEM_BYTES, _VIEW_BYTES, _TILE_BYTES = ITEM.itemsize, VIEW.itemsize, 8 * MOST_TILE
_CURSOR, _IS_OPEN, _ACTIVE = (8 * (JOB.names or ()).index(name) for name in ("cursor", "is_open", "active"))
_item_at, _job_at = accessor(ITEM), accessor(JOB)


@inner
def _find_frames(
    view: Any, field: Any, is_next: bool, rows: int, heads: int, tails: int, count: int, frames: int
) -> None:
    for index in range(count):
        # Dreamer's final row has no step of its own, and shows where the last one led.
        of_tail = is_next or (field.paired != 0 and get(heads, index) < 0)
        step = get(tails if of_tail else heads, index)
        put(frames, index, newest_frame(view, field, step, get(rows, of_tail * MOST_TILE + index), of_tail))


@inner
def _copy_rows(sources: int, count: int, size: int, target: int) -> None:
    for index in range(count):
        if get(sources, index):
            copy_value(target + index * size, get(sources, index), size)
        else:
            fill(target + index * size, 0, size)


@inner
def _is_cut(view: Any, step: int) -> bool:
    link = locate(view, layout.NEXT, step)
    distance = load_i32(link) if link else 0
    if distance > 0 and is_live(view, step + distance):
        following = row_of(view, step + distance)
        return bool(following != 0 and load_u32(following + layout.TIME) == 0)
    # The next step may also be one that a repair gave up.
    end = part_at(view.parts + (step >> PARTITION_SHIFT) * PART_BYTES).end
    return bool(distance != 0 and (step & STEP_MASK) + distance < end)


@inner
def _is_last_row(view: Any, step: int, row: int, is_final: bool) -> bool:
    """Whether an episode ends or is cut at this row of Dreamer's layout."""
    flags = load_u8(row + layout.FLAGS)
    if not is_final and flags & (layout.HAS_NEXT_OBS | layout.TERMINATED):
        return False  # the row that this step leads to is still to come
    return bool(flags & layout.IS_LAST != 0 or _is_cut(view, step))


@inner
def _derive(
    view: Any, item: Any, rows: int, heads: int, tails: int, count: int, out: int, start: int
) -> None:
    kind, bit = item.kind, item.field
    if kind == ID:
        copy(out + 8 * start, heads, 8 * count)
        return
    if kind == FLAG:  # every usual batch has four, so they get a loop without choices
        for index in range(count):
            row = get(rows, MOST_TILE + index)
            put_8(out, start + index, load_u8(row + layout.FLAGS) & bit != 0 if row else False)
        return
    for index in range(count):
        is_final = get(heads, index) < 0
        step, row = get(tails if is_final else heads, index), get(rows, is_final * MOST_TILE + index)
        if not row:
            value = -1 if kind <= TIME else 0
        elif kind == HAS_OBS:
            value = int(not is_final or load_u8(row + layout.FLAGS) & layout.HAS_NEXT_OBS != 0)
        elif kind == IS_LAST_ROW:
            value = int(_is_last_row(view, step, row, is_final))
        elif kind == VALID:
            value = 1
        elif kind == IS_FIRST:
            value = int(load_u32(row + layout.TIME) + is_final == 0)
        elif kind == TIME:
            value = load_u32(row + layout.TIME) + is_final
        elif kind == EPISODE:
            value = step & ~STEP_MASK | load(row + layout.EPISODE) & STEP_MASK
        elif kind == STREAM:
            value = load_u32(row + layout.FLAGS) >> layout.STREAM_SHIFT
        else:
            value = int(_is_cut(view, step))
        if kind <= TIME:
            put(out, start + index, value)
        else:
            put_8(out, start + index, value)


@inner
def _work_on(view: Any, workspace: Any, job: Any, number: int, depth: int, start: int, count: int) -> None:
    """One pass over one item of a tile. Three ask for what the fourth copies, each a link further on."""
    item, rows = _item_at(job.items + number * _ITEM_BYTES), workspace.rows
    heads, tails = job.heads + 8 * start, job.tails + 8 * start
    out = array_data(job.arrays, item.out) if item.out >= 0 else 0
    if item.kind > STACKED:
        if depth == 2:
            _derive(view, item, rows, heads, tails, count, out, start)
        return
    field, sources = field_at(view.fields + item.field * FIELD_BYTES), rows + 2 * (1 + number) * _TILE_BYTES
    if depth == 0 and item.kind >= REFERENCED:
        _find_frames(view, field, item.kind == NEXT_REFERENCED, rows, heads, tails, count, sources)
    if item.kind < STACKED:
        # Plain fields lead nowhere further, so they are asked for last, while the disk fetches frames.
        if depth == (0 if item.kind >= REFERENCED else 2):
            wanted = heads if item.kind == OF_HEAD else tails if item.kind == OF_TAIL else sources
            locate_all(view, field.column, wanted, count, sources)
        elif depth == 3:
            _copy_rows(sources, count, field.size, out + start * field.size)
        return
    next_out, nexts = (
        array_data(job.arrays, item.next_out) if item.next_out >= 0 else 0,
        sources + _TILE_BYTES,
    )
    if depth == 0 and next_out:
        _find_frames(view, field, True, rows, heads, tails, count, nexts)
    for index in range(count):
        frame, next_frame = get(sources, index) if out else -1, get(nexts, index) if next_out else -1
        if depth == 3:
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
    if view.fault:
        view.wanted_end = 0  # its file may be unmapped before the tile is done again
    send_advice(view)


def _fill_tiles(job_address: int, workspace_address: int, start: int) -> int:
    """Takes tiles of rows from the job's cursor until none is left, and returns -1.

    After a fault it returns that tile's start. Given back as `start`, the tile is done again.
    """
    job, workspace = _job_at(job_address), workspace_at(workspace_address)
    view = view_at(workspace.own_view)
    forget_blocks(workspace)
    workspace.is_huge = job.is_huge
    while True:
        if start < 0:
            start, view.advised = fetch_add(job_address + _CURSOR, job.tile), 0
        if start >= job.total:
            return -1
        count, view.touches = min(job.tile, job.total - start), 0
        locate_rows(view, layout.STEPS, job.heads + 8 * start, count, workspace.rows)
        locate_rows(view, layout.STEPS, job.tails + 8 * start, count, workspace.rows + _TILE_BYTES)
        for depth in range(4):
            for number in range(job.item_count):
                if not view.fault:
                    _work_on(view, workspace, job, number, depth, start, count)
        if view.fault:
            return start
        start = -1


@functools.cache
def tile_function() -> Any:
    """`_fill_tiles` as a C function, so that it is compiled once for the caller and the helpers."""
    return c_function(_fill_tiles)


@kernel
def gather(
    job_address: int, workspace: int, items: int, item_count: int, arrays: int,
    heads: int, tails: int, total: int, tile: int, helpers: int, is_huge: bool,
) -> int:  # fmt: skip
    """Does a job, with so many helpers if they come in time. Returns as `_fill_tiles` does."""
    job = _job_at(job_address)
    job.items, job.item_count, job.arrays, job.heads, job.tails = items, item_count, arrays, heads, tails
    job.total, job.tile, job.cursor, job.is_huge = total, tile, 0, is_huge
    if helpers:
        fetch_add(job_address + _IS_OPEN, 1)
        call(job.write, job.pipe_in, job.message, helpers, 0, 0, 0)
    start = call(job.fill_tiles, job_address, workspace, -1, 0, 0, 0)
    if helpers:
        # A helper counts itself active before it looks whether the job is open, so none outstays this.
        fetch_add(job_address + _IS_OPEN, -1)
        while fetch_add(job_address + _ACTIVE, 0):
            call(job.sched_yield, 0, 0, 0, 0, 0, 0)
    return start


@kernel
def resume(job_address: int, workspace: int, start: int) -> int:
    return call(_job_at(job_address).fill_tiles, job_address, workspace, start, 0, 0, 0)


@kernel
def serve(job_address: int, workspace_address: int) -> None:
    """A helper's life. It leaves a tile that met a fault in `unfinished`, for the caller."""
    job, workspace = _job_at(job_address), workspace_at(workspace_address)
    while call(job.read, job.pipe_out, job.message + 8, 1, 0, 0, 0) and not job.is_stopping:
        fetch_add(job_address + _ACTIVE, 1)
        if fetch_add(job_address + _IS_OPEN, 0) and workspace.unfinished < 0:
            copy(workspace.own_view, job.main_view, _VIEW_BYTES)
            view_at(workspace.own_view).fault = 0
            workspace.unfinished = call(job.fill_tiles, job_address, workspace_address, -1, 0, 0, 0)
        fetch_add(job_address + _ACTIVE, -1)
