"""The fields of a batch that are worked out from the rows of `steps`, such as flags and episodes."""

from mmreplay.kernels.addresses import Address, Pointer
from mmreplay.kernels.compiling import Routine, inner
from mmreplay.kernels.native import (
    copy_bytes,
    get,
    get_address,
    load_i32,
    load_u8,
    load_u32,
    put,
    put_8,
)
from mmreplay.kernels.reading import items
from mmreplay.kernels.reading.frames import WorkspaceState, workspace_at
from mmreplay.kernels.reading.items import BLOCKS, MOST_TILE, ItemState, item_at
from mmreplay.kernels.reading.live import PART_BYTES, ViewState, part_at, view_at
from mmreplay.kernels.reading.steps import episode_of, is_live, row_of, successor
from mmreplay.kernels.tables import locate
from mmreplay.layout.rows import (
    FLAGS,
    HAS_NEXT_OBS,
    IS_LAST,
    NEXT,
    PARTITION_SHIFT,
    STEP_MASK,
    STREAM_SHIFT,
    TERMINATED,
    TIME,
)

USUAL = items.ID, items.FLAG, items.VALID, items.IS_FIRST


@inner
def _was_cut(view: ViewState, step: int) -> bool:
    """Whether the episode was cut after this step: a new one began, or what followed is lost."""
    link = locate(view, NEXT, step)
    distance = load_i32(link) if link else 0
    if distance > 0 and is_live(view, step + distance):
        following = row_of(view, step + distance)
        return load_u32(following + TIME) == 0 if following else False
    # The next step may also be in a hole.
    end = part_at(view.parts + (step >> PARTITION_SHIFT) * PART_BYTES).end
    return bool(distance != 0 and (step & STEP_MASK) + distance < end)


@inner
def _is_cut(view: ViewState, step: int, row: Address) -> bool:
    """Whether a copy of the episode must be cut here. Without `next_obs`, its newest step counts too."""
    flags = load_u8(row + FLAGS)
    if flags & IS_LAST:
        return False
    following = successor(view, step, row)[1]
    if following:
        return bool(load_u32(following + TIME) == 0)
    return bool(flags & HAS_NEXT_OBS == 0 or _was_cut(view, step))


@inner
def _is_last_row(view: ViewState, step: int, row: Address, is_final: bool) -> bool:
    """Whether an episode ends or is cut at this row of Dreamer's layout."""
    flags = load_u8(row + FLAGS)
    if not is_final and flags & (HAS_NEXT_OBS | TERMINATED):
        return False  # the row that this step leads to is still to come
    return bool(flags & IS_LAST != 0 or _was_cut(view, step))


@Routine
def derive_usual(
    workspace_address: Pointer[WorkspaceState], item_address: Pointer[ItemState], depth: int, _: Address,
    out: Address,
) -> int:  # fmt: skip
    """The gather kernel's routine for the items of USUAL, which get loops without choices."""
    if depth != BLOCKS:
        return 0
    workspace, item = workspace_at(workspace_address), item_at(item_address)
    rows, origins, outcomes, count = workspace.rows, workspace.origins, workspace.outcomes, workspace.count
    if item.kind == items.ID:
        copy_bytes(out, origins, 8 * count)
    elif item.kind == items.FLAG:
        bit = item.field
        for index in range(count):
            row = get_address(rows, MOST_TILE + index)
            put_8(out, index, load_u8(row + FLAGS) & bit != 0 if row else False)
    elif item.kind == items.VALID:
        for index in range(count):
            put_8(out, index, get(origins, index) & get(outcomes, index) >= 0)
    else:
        for index in range(count):
            row = get_address(rows, index)
            put_8(out, index, load_u32(row + TIME) == 0 if row else False)
    return 0


@Routine
def derive_other(
    workspace_address: Pointer[WorkspaceState], item_address: Pointer[ItemState], depth: int, _: Address,
    out: Address,
) -> int:  # fmt: skip
    """Likewise for the rest."""
    if depth != BLOCKS:
        return 0
    workspace, kind = workspace_at(workspace_address), item_at(item_address).kind
    rows, origins, outcomes, count = workspace.rows, workspace.origins, workspace.outcomes, workspace.count
    view = view_at(workspace.own_view)
    for index in range(count):
        is_final = get(origins, index) < 0
        step, row = (
            get(outcomes if is_final else origins, index),
            get_address(rows, is_final * MOST_TILE + index),
        )
        if not row:
            value = -1 if kind <= items.TIME else 0
        elif kind == items.HAS_OBS:
            value = int(not is_final or load_u8(row + FLAGS) & HAS_NEXT_OBS != 0)
        elif kind == items.IS_LAST_ROW:
            value = int(_is_last_row(view, step, row, is_final))
        elif kind == items.TIME:
            value = load_u32(row + TIME) + is_final
        elif kind == items.EPISODE:
            value = episode_of(view, step, row)
        elif kind == items.IS_CUT:
            value = int(_is_cut(view, step, row))
        elif kind == items.STREAM:
            value = load_u32(row + FLAGS) >> STREAM_SHIFT
        else:
            value = int(_was_cut(view, step))
        if kind <= items.TIME:
            put(out, index, value)
        else:
            put_8(out, index, value)
    return 0
