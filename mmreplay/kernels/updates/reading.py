"""Reading updated values while their owner, in any process, goes on replacing them.

A slot is used again as soon as no pointer names it. So a reader looks at the pointer again after it has
read, and starts over if that has changed.
"""

from mmreplay.kernels.addresses import Address, Pointer
from mmreplay.kernels.compiling import Routine, inline, inner
from mmreplay.kernels.native import acquire, copy_value, fence, get_address, put
from mmreplay.kernels.reading.ahead import locate_all, send_advice, touch
from mmreplay.kernels.reading.frames import WorkspaceState, workspace_at
from mmreplay.kernels.reading.items import COPYING, FINDING, MOST_TILE, OF_OUTCOME, ItemState, item_at
from mmreplay.kernels.reading.live import ViewState, view_at
from mmreplay.kernels.tables import FIELD_BYTES, FieldState, field_at, locate
from mmreplay.layout.rows import SLOT_MASK, SMALL_BYTES


@inline
def value_address(view: ViewState, field: FieldState, pointer: Address, word: int) -> Address:
    """Where the value lies that a pointer's word names. NULL after a stop."""
    return pointer if field.size <= SMALL_BYTES else locate(view, field.pointers + 1, word & SLOT_MASK)


@inline
def is_unchanged(pointer: Address, word: int) -> bool:
    """Whether all that was read since the pointer held this word belongs to one value."""
    fence(False)
    return acquire(pointer) == word


@inner
def _find_updated(
    view: ViewState, field: FieldState, ids: Address, count: int, pointers: Address, sources: Address
) -> None:
    """Writes to `pointers` the address of each updated step's pointer, and NULL for the other steps.

    The updated steps get -1 in `sources`, so that their old values are not read.
    """
    locate_all(view, field.pointers, ids, count, pointers)
    for index in range(count):
        pointer = get_address(pointers, index)
        word = acquire(pointer) if pointer else 0
        if word:
            put(sources, index, -1)
            if field.size > SMALL_BYTES:
                touch(view, value_address(view, field, pointer, word), field.size)
        else:
            put(pointers, index, 0)
    send_advice(view)


@inner
def _copy_updated(view: ViewState, field: FieldState, pointers: Address, count: int, target: Address) -> None:
    """Copies a value to its row of `target` for each of `pointers` that is not NULL."""
    for index in range(count):
        pointer = get_address(pointers, index)
        while pointer:
            word = acquire(pointer)
            source = value_address(view, field, pointer, word)
            if not source:
                return
            copy_value(target + index * field.size, source, field.size)
            if is_unchanged(pointer, word):
                break


@Routine
def overlay_updates(
    workspace_address: Pointer[WorkspaceState], item_address: Pointer[ItemState], depth: int,
    sources: Address, out: Address,
) -> int:  # fmt: skip
    """Follows each pass of the gather kernel over an updated field, and is given what its routine is."""
    workspace, item = workspace_at(workspace_address), item_at(item_address)
    view = view_at(workspace.own_view)
    field = field_at(view.fields + item.field * FIELD_BYTES)
    pointers = sources + 8 * MOST_TILE  # no observation is updated, so the memory for `next_obs` is free
    if depth == FINDING:
        steps = workspace.outcomes if item.kind == OF_OUTCOME else workspace.origins
        _find_updated(view, field, steps, workspace.count, pointers, sources)
    elif depth == COPYING:
        _copy_updated(view, field, pointers, workspace.count, out)
    return 0
