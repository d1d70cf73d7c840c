"""Reading stacks of frames inside kernels, from plain files and from compressed blocks."""

from collections.abc import Callable
from typing import Any, cast

from mmreplay.kernels.addresses import NULL, Address, Pointer, Struct, struct
from mmreplay.kernels.blocks.coding import CoderState, decode_block, find_block
from mmreplay.kernels.compiling import inline, inner
from mmreplay.kernels.native import accessor, copy_bytes, copy_past_cache, fill, get, load, load_u8, load_u32
from mmreplay.kernels.reading.ahead import touch
from mmreplay.kernels.reading.items import FILES, LEASES
from mmreplay.kernels.reading.live import ViewState
from mmreplay.kernels.stacks import interleave
from mmreplay.kernels.tables import DAMAGED, FieldState, file_at, find_file, locate, stop_for
from mmreplay.layout.rows import FLAGS, HAS_NEXT_OBS, STEP_MASK, STEPS


@struct
class DecodedState(Struct):
    """A block that was decoded."""

    memory: Address
    rows: Address  # in that memory, or in its file
    column: int  # or -1
    block: int
    size: int  # the bytes that were decoded so far


@struct
class WorkspaceState(Struct):
    """One thread's working memory."""

    unfinished: int  # the start of a tile that a helper had to leave to the caller, or -1
    own_view: Pointer[ViewState]  # a helper has a copy, so that it can have a stop of its own
    coders: Address  # a pointer for each codec of `codecs.TABLE`
    rows: Address  # the addresses of the origins' and the outcomes' rows of `steps`, then each item's memory
    stacks: Address  # two stacks, before they are interleaved
    decoded: Pointer[DecodedState]  # two, since a stack mostly lies in one block or two
    recent: int  # which of those was used last
    is_huge: int  # the batch would not fit the cache
    sums: Address  # a float64 for each number of a reward
    gamma: float
    origins: Address  # the ids of the tile in hand
    outcomes: Address
    counts: Address  # the steps of each of its transitions
    count: int  # its rows
    walked: Address  # the ids of those steps, in two words for each of MOST_TILE
    walk: int  # how many of them each transition has there, or 0 if they are not known


_DECODED_BYTES = DecodedState.dtype.itemsize
_decoded_at, workspace_at = accessor(DecodedState), accessor(WorkspaceState)
_get_coder: Callable[[Address, int], Pointer[CoderState]] = cast(Any, get)


@inline
def newest_frame(view: ViewState, field: FieldState, step: int, row: Address, is_next: bool) -> int:
    """The row of the newest frame of a step's value, or of its `next_obs`. It is -1 if there is none."""
    if not row or (is_next and not load_u8(row + FLAGS) & HAS_NEXT_OBS):
        return -1
    frame = load(row + field.reference)
    if frame < 0 or frame > STEP_MASK >> 1:
        stop_for(view, DAMAGED, STEPS, step)
        return -1
    return int(step & ~STEP_MASK | frame + (load_u32(row + field.reference + 8) if is_next else 0))


@inline
def _link_row(field: FieldState, frame: int) -> int:
    return int(frame & ~STEP_MASK | (frame & STEP_MASK) >> field.lease_shift)


@inner
def _frame_before(view: ViewState, field: FieldState, frame: int) -> int:
    """The row of the stream's frame before this one, or -1 after a stop."""
    if frame & ((1 << field.lease_shift) - 1):
        return frame - 1
    link = locate(view, field.link, _link_row(field, frame))
    if not link:
        return -1
    if not 0 <= load(link) < frame & STEP_MASK:
        stop_for(view, DAMAGED, field.link, _link_row(field, frame))
        return -1
    return int(frame & ~STEP_MASK | load(link))


@inline
def _in_file(field: FieldState, frame: int) -> int:
    return int(frame & ((1 << field.file_shift) - 1))


@inner
def touch_stack(view: ViewState, field: FieldState, frame: int, depth: int) -> None:
    """Asks for what a stack needs: its link, then its frames or their index, and then its blocks."""
    if depth == LEASES:
        if frame >= 0 and frame & ((1 << field.lease_shift) - 1) < field.stack - 1:
            touch(view, locate(view, field.link, _link_row(field, frame)), 8)
        return
    left = field.stack
    while frame >= 0:
        run = min(left, (frame & ((1 << field.lease_shift) - 1)) + 1)
        file_address = find_file(view, field.column, frame)
        if not file_address:
            return
        file, block = file_at(file_address), _in_file(field, frame) >> field.block_shift
        if file.sealed_bytes and depth == FILES:
            touch(view, file.address + 16 * block, 16)
        elif file.sealed_bytes:
            source, size = find_block(file.address, file.sealed_bytes, block)
            touch(view, source, size)
        elif depth == FILES:
            touch(
                view,
                file.address + (_in_file(field, frame) - run + 1) * field.frame_bytes,
                run * field.frame_bytes,
            )
        left -= run
        frame = _frame_before(view, field, frame - run + 1) if left else -1


@inline
def forget_blocks(workspace: WorkspaceState) -> None:
    """Empties the cache of decoded blocks, whose files may have changed since the last call."""
    _decoded_at(workspace.decoded).column = _decoded_at(workspace.decoded + _DECODED_BYTES).column = -1


@inner
def _frame_address(view: ViewState, workspace: WorkspaceState, field: FieldState, frame: int) -> Address:
    """Where a frame can be read: in its file, or in a block that this decodes. NULL after a stop."""
    file_address = find_file(view, field.column, frame)
    if not file_address:
        return NULL
    file = file_at(file_address)
    if not file.sealed_bytes:
        return file.address + _in_file(field, frame) * field.frame_bytes
    block, whole = frame >> field.block_shift, field.frame_bytes << field.block_shift
    offset = (frame & ((1 << field.block_shift) - 1)) * field.frame_bytes
    wanted = offset + field.frame_bytes  # LZ4 can stop early, and a stack is read from its newest frame down
    decoded = _decoded_at(workspace.decoded + workspace.recent * _DECODED_BYTES)
    if decoded.column != field.column or decoded.block != block:
        workspace.recent ^= 1
        decoded = _decoded_at(workspace.decoded + workspace.recent * _DECODED_BYTES)
    if decoded.column == field.column and decoded.block == block:
        if decoded.size >= wanted:
            return decoded.rows + offset
        wanted = whole  # a sequence, which will want the rest too
    source, size = find_block(file.address, file.sealed_bytes, _in_file(field, frame) >> field.block_shift)
    decoded.column, decoded.block = field.column, block
    decoded.rows, decoded.size = decode_block(
        _get_coder(workspace.coders, field.codec), source, size, decoded.memory, wanted, whole
    )
    if not decoded.size:
        stop_for(view, DAMAGED, field.column, frame)
        return NULL
    return decoded.rows + offset


@inner
def _copy_run(
    view: ViewState, workspace: WorkspaceState, field: FieldState, frame: int, target: Address, left: int
) -> tuple[int, int]:
    """Copies the newest of the `left` frames that a stack lacks, as many as lie together.

    Returns the row of the frame before them, and how many are left then.
    """
    source = _frame_address(view, workspace, field, frame) if frame >= 0 else NULL
    if not source:
        fill(target, 0, left * field.frame_bytes)
        return -1, 0
    run = min(left, (frame & ((1 << field.lease_shift) - 1)) + 1)
    left -= run
    target, source = target + left * field.frame_bytes, source - (run - 1) * field.frame_bytes
    if workspace.is_huge and not field.unit:
        copy_past_cache(target, source, run * field.frame_bytes)
    else:
        copy_bytes(target, source, run * field.frame_bytes)
    return _frame_before(view, field, frame - run + 1) if left else -1, left


@inner
def copy_rows(
    view: ViewState, workspace: WorkspaceState, field: FieldState, row: int, end: int, target: Address
) -> None:
    """Copies the rows from `row` to `end`, a block at a time."""
    while row < end:
        last = min(end - 1, row | (1 << field.block_shift) - 1)
        source = _frame_address(view, workspace, field, last)
        if not source:
            return
        size = (last + 1 - row) * field.frame_bytes
        copy_bytes(target, source + field.frame_bytes - size, size)
        row, target = last + 1, target + size


@inner
def copy_stacks(
    view: ViewState,
    workspace: WorkspaceState,
    field: FieldState,
    frame: int,
    target: Address,
    next_frame: int,
    next_target: Address,
) -> None:
    """Writes the stack that ends at `frame` to `target`, and that at `next_frame` to `next_target`.

    Either target may be NULL, and a frame of -1 gives zeros. The newest frames go first, so that each block
    is decoded once.
    """
    frames = workspace.stacks if field.unit else target
    next_frames = workspace.stacks + field.size if field.unit else next_target
    left, next_left = field.stack if target else 0, field.stack if next_target else 0
    while left or next_left:
        if not left or (next_left and next_frame > frame):
            next_frame, next_left = _copy_run(view, workspace, field, next_frame, next_frames, next_left)
        else:
            frame, left = _copy_run(view, workspace, field, frame, frames, left)
    if field.unit and target:
        interleave(field, target, frames)
    if field.unit and next_target:
        interleave(field, next_target, next_frames)
