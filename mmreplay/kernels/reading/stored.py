"""The routines that gather stored fields. `gather` says what they are given."""

from mmreplay.kernels.addresses import Address, Pointer
from mmreplay.kernels.compiling import Routine, inner
from mmreplay.kernels.native import copy_bytes, copy_value, fill, get, get_address, put, run_length
from mmreplay.kernels.reading.ahead import locate_all, send_advice
from mmreplay.kernels.reading.frames import (
    WorkspaceState,
    copy_stacks,
    newest_frame,
    touch_stack,
    workspace_at,
)
from mmreplay.kernels.reading.items import (
    BLOCKS,
    COPYING,
    FINDING,
    LEASES,
    MOST_TILE,
    NEXT_REFERENCED,
    OF_OUTCOME,
    REFERENCED,
    ItemState,
    item_at,
)
from mmreplay.kernels.reading.live import ViewState, view_at
from mmreplay.kernels.tables import FIELD_BYTES, FieldState, field_at


@inner
def _find_frames(
    view: ViewState, workspace: WorkspaceState, field: FieldState, is_next: bool, frames: Address
) -> None:
    """Writes to `frames` the row of the newest frame of each value of a tile, or -1."""
    origins, outcomes, rows, is_paired = (
        workspace.origins,
        workspace.outcomes,
        workspace.rows,
        field.paired != 0,
    )
    for index in range(workspace.count):
        # Dreamer's final row has no step of its own, and shows where the last one led.
        of_outcome = is_next or (is_paired and get(origins, index) < 0)
        step = get(outcomes if of_outcome else origins, index)
        row = get_address(rows, of_outcome * MOST_TILE + index)
        put(frames, index, newest_frame(view, field, step, row, of_outcome))


@inner
def _copy_rows(sources: Address, count: int, size: int, target: Address) -> None:
    """Copies a row from each address in `sources` to `target`. NULL gives zeros."""
    index = 0
    while index < count:
        source, end = get_address(sources, index), index + 1
        if source:
            end = index + run_length(sources + 8 * index, count - index, size)
            copy_value(target + index * size, source, (end - index) * size)
        else:
            fill(target + index * size, 0, size)
        index = end


@Routine
def gather_rows(
    workspace_address: Pointer[WorkspaceState], item_address: Pointer[ItemState], depth: int,
    sources: Address, out: Address,
) -> int:  # fmt: skip
    """For a field whose values are single rows. `sources` has their numbers, and then their addresses."""
    workspace, item = workspace_at(workspace_address), item_at(item_address)
    view, count = view_at(workspace.own_view), workspace.count
    field = field_at(view.fields + item.field * FIELD_BYTES)
    if depth == FINDING and item.kind >= REFERENCED:
        _find_frames(view, workspace, field, item.kind == NEXT_REFERENCED, sources)
    elif depth == FINDING:
        copy_bytes(sources, workspace.outcomes if item.kind == OF_OUTCOME else workspace.origins, 8 * count)
    elif depth == (LEASES if item.kind >= REFERENCED else BLOCKS):
        # Plain fields lead nowhere further, so they are asked for last, while the disk fetches frames.
        locate_all(view, field.column, sources, count, sources)
    elif depth == COPYING:
        _copy_rows(sources, count, item.size, out)
    return 0


@Routine
def gather_stacks(
    workspace_address: Pointer[WorkspaceState], item_address: Pointer[ItemState], depth: int, frames: Address,
    out: Address, next_out: Address,
) -> int:  # fmt: skip
    """For a field that is put together or decoded. `frames` has the newest of each value, for each array."""
    workspace, item = workspace_at(workspace_address), item_at(item_address)
    view, next_frames = view_at(workspace.own_view), frames + 8 * MOST_TILE
    field = field_at(view.fields + item.field * FIELD_BYTES)
    if depth == FINDING:
        if out:
            _find_frames(view, workspace, field, False, frames)
        if next_out:
            _find_frames(view, workspace, field, True, next_frames)
        return 0
    for index in range(workspace.count):
        frame, next_frame = get(frames, index) if out else -1, get(next_frames, index) if next_out else -1
        if depth == COPYING:
            offset = index * field.size
            target, next_target = out and out + offset, next_out and next_out + offset
            copy_stacks(view, workspace, field, frame, target, next_frame, next_target)
        else:
            touch_stack(view, field, frame, depth)
            touch_stack(view, field, next_frame, depth)
    if not view.stop:
        send_advice(view)
    return 0
