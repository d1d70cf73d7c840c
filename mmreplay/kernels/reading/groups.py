"""Finds the groups that the rows of a batch need, and copies their bytes out for the decoders."""

import itertools

import numpy as np

from mmreplay.kernels.addresses import NULL, Address, Pointer, address
from mmreplay.kernels.compiling import kernel
from mmreplay.kernels.native import get, load, load_u8, load_u32, put
from mmreplay.kernels.reading.ahead import send_advice
from mmreplay.kernels.reading.frames import (
    WorkspaceState,
    copy_rows,
    forget_blocks,
    touch_stack,
    workspace_at,
)
from mmreplay.kernels.reading.live import LiveSteps, ViewState, view_at
from mmreplay.kernels.reading.selection import Selection
from mmreplay.kernels.reading.steps import row_of
from mmreplay.kernels.tables import DAMAGED, FIELD_BYTES, field_at, stop_for
from mmreplay.layout.rows import (
    FLAGS,
    GROUP_INDEX,
    GROUP_REFERENCE,
    GROUP_ROW_BYTES,
    GROUP_ROWS,
    HAS_NEXT_OBS,
    STEP_MASK,
    STEPS,
)


@kernel
def _find(
    view_address: Pointer[ViewState],
    number: int,
    is_next: bool,
    origins: Address,
    outcomes: Address,
    found: Address,
    done: int,
    count: int,
) -> int:
    """Writes four int64 to `found` for each row that has a value. Returns how far it got."""
    view = view_at(view_address)
    field = field_at(view.fields + number * FIELD_BYTES)
    for index in range(done, count):
        # Dreamer's final row has no step of its own, and shows where the last one led.
        of_outcome = is_next or (field.paired != 0 and get(origins, index) < 0)
        step = get(outcomes if of_outcome else origins, index)
        row = row_of(view, step) if step >= 0 else NULL
        if row and (not of_outcome or load_u8(row + FLAGS) & HAS_NEXT_OBS):
            reference = row + field.reference + GROUP_REFERENCE * of_outcome
            first, rows = load(reference), load_u32(reference + GROUP_ROWS)
            if not (0 <= first <= STEP_MASK >> 1 and 0 < rows <= field.margin >> 1):
                stop_for(view, DAMAGED, STEPS, step)
            put(found, 4 * index, step & ~STEP_MASK | first)
            put(found, 4 * index + 1, rows)
            put(found, 4 * index + 2, load_u32(reference + GROUP_INDEX))
            put(found, 4 * index + 3, step)
        if view.stop:
            return index
    return count


def find_frames(view: LiveSteps, windows: Selection, number: int, is_next: bool) -> np.ndarray:
    """For each row of the windows: its group's first row, that group's rows, the frame's index, and the step.

    All are 0 where the field with this number has no value.
    """
    found = np.zeros((windows.kept * windows.rows, 4), np.int64)
    view.run(
        _find, len(found), number, is_next, windows.state.origins, windows.state.outcomes, address(found)
    )
    return found


@kernel
def _copy(
    view_address: Pointer[ViewState],
    workspace_address: Pointer[WorkspaceState],
    number: int,
    groups: Address,
    target: Address,
    depth: int,
    done: int,
    count: int,
) -> int:
    """Each group is three int64: its first row, its rows, and its place in `target`. Returns how far it got.

    At depths 1 and 2 it only asks the disk for what it will need, as `touch_stack` does.
    """
    view, workspace = view_at(view_address), workspace_at(workspace_address)
    field = field_at(view.fields + number * FIELD_BYTES)
    forget_blocks(workspace)
    view.touches = view.advised = 0
    for index in range(done, count):
        first, end = get(groups, 3 * index), get(groups, 3 * index) + get(groups, 3 * index + 1)
        if depth > 2:
            copy_rows(view, workspace, field, first, end, target + get(groups, 3 * index + 2))
        else:
            for block in range(first >> field.block_shift, (end - 1 >> field.block_shift) + 1):
                touch_stack(view, field, max(first, block << field.block_shift), depth)
            send_advice(view)
        if view.stop:
            return index
    return count


def copy_groups(
    view: LiveSteps, workspace: Pointer[WorkspaceState], number: int, wanted: list[tuple[int, int]]
) -> list[np.ndarray]:
    """The bytes of groups, each given by its first row and its rows."""
    edges = [0, *itertools.accumulate(rows * GROUP_ROW_BYTES for _, rows in wanted)]
    groups = np.array([(*group, start) for group, start in zip(wanted, edges, strict=False)], np.int64)
    data = np.empty(edges[-1], np.uint8)
    for depth in (1, 2, 3) if view.is_cold else (3,):
        view.run(_copy, len(groups), workspace, number, address(groups), address(data), depth)
    return [data[start:end] for start, end in itertools.pairwise(edges)]
