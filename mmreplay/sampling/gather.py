"""The kernel that copies rows into a batch."""

from typing import Any

import numpy as np

from mmreplay.sampling.frames import (
    DECODED,
    WORKSPACE,
    copy_stacks,
    forget_blocks,
    newest_frame,
    touch_stack,
    workspace_at,
)
from mmreplay.sampling.steps import is_live, row_of, touch
from mmreplay.storage import layout
from mmreplay.storage.chunks import FIELD_BYTES, field_at, locate
from mmreplay.storage.layout import CODECS, PARTITION_SHIFT, STEP_MASK, Layout
from mmreplay.storage.native import (
    accessor,
    address,
    array_data,
    copy_value,
    fetch_add,
    fill,
    get,
    inner,
    kernel,
    load,
    load_i32,
    load_u32,
    put,
    put_8,
    record,
)
from mmreplay.storage.shards import Coder
from mmreplay.storage.view import PART_BYTES, part_at, view_at

MOST_TILE = 512

# One thing to fill. `out` and `next_out` are positions in the tuple of arrays, or -1.
ITEM = record("kind field out next_out")
_ITEM_BYTES = ITEM.itemsize
_item_at = accessor(ITEM)

OF_HEAD, OF_TAIL, FRAMED = range(3)  # stored fields
ID, EPISODE, STREAM, TIME = range(3, 7)  # int64
VALID, IS_FIRST, IS_CUT, FLAG = range(7, 11)  # bool; for FLAG, `field` is the bit


class Workspace:
    """One thread's memory for `gather`. Pages that it never needs are never touched."""

    def __init__(self, stored: Layout) -> None:
        compressed = [column for column in stored.columns if column.is_compressed]
        self._coders = {column.codec: Coder(column.codec, encodes=False) for column in compressed}
        block_bytes = max((column.block * column.row_bytes for column in compressed), default=0)
        stack_bytes = max((p.field.size for p in stored.framed if p.geometry.last_axis), default=0)
        self._blocks = np.empty((2, block_bytes), np.uint8)
        self._parts: dict[str, np.ndarray] = {
            "coders": np.array(
                [self._coders[c].address if c in self._coders else 0 for c in CODECS], np.int64
            ),
            "rows": np.empty(2 * MOST_TILE, np.int64),
            "stacks": np.empty(2 * stack_bytes, np.uint8),
            "decoded": np.array([(address(memory), -1, 0, 0) for memory in self._blocks], DECODED),
        }
        self._record = np.zeros(1, WORKSPACE)
        for name, part in self._parts.items():
            self._record[name] = address(part)
        self.address = address(self._record)


@inner
def _frames(view: Any, field: Any, item: Any, rows: int, head: int, tail: int, index: int) -> tuple[int, int]:
    """The newest frames of the two values that an item wants from a row."""
    frame = next_frame = -1
    if item.next_out >= 0 or (field.paired and head < 0):
        next_frame = newest_frame(view, field, tail, get(rows, MOST_TILE + index), True)
    if item.out >= 0:
        # Dreamer's final row has no step of its own, and shows where the last one led.
        frame = newest_frame(view, field, head, get(rows, index), False) if head >= 0 else next_frame
    return frame, next_frame


@inner
def _touch_item(view: Any, item: Any, rows: int, heads: int, tails: int, count: int, depth: int) -> None:
    field = field_at(view.fields + item.field * FIELD_BYTES)
    if item.kind != FRAMED:
        steps = heads if item.kind == OF_HEAD else tails
        for index in range(count if depth == 0 else 0):
            if get(steps, index) >= 0:
                touch(view, locate(view, field.column, get(steps, index)), field.size)
        return
    if (depth == 0 and field.stack == 1) or (depth == 2 and not field.codec):
        return
    for index in range(count):
        frame, next_frame = _frames(view, field, item, rows, get(heads, index), get(tails, index), index)
        if field.stack == 1 and not field.codec:
            touch(view, locate(view, field.column, frame) if frame >= 0 else 0, field.size)
            touch(view, locate(view, field.column, next_frame) if next_frame >= 0 else 0, field.size)
            continue
        if frame >= 0:
            touch_stack(view, field, frame, depth)
        if next_frame >= 0:
            touch_stack(view, field, next_frame, depth)


@inner
def _copy_row(view: Any, field: Any, row: int, target: int) -> None:
    source = locate(view, field.column, row) if row >= 0 else 0
    if source:
        copy_value(target, source, field.size)
    else:
        fill(target, 0, field.size)


@inner
def _copy_item(
    view: Any, workspace: Any, item: Any, arrays: int, heads: int, tails: int, start: int, count: int
) -> None:
    field = field_at(view.fields + item.field * FIELD_BYTES)
    out = array_data(arrays, item.out) + start * field.size if item.out >= 0 else 0
    if item.kind != FRAMED:
        steps = heads if item.kind == OF_HEAD else tails
        for index in range(count):
            _copy_row(view, field, get(steps, index), out + index * field.size)
        return
    next_out = array_data(arrays, item.next_out) + start * field.size if item.next_out >= 0 else 0
    for index in range(count):
        frame, next_frame = _frames(
            view, field, item, workspace.rows, get(heads, index), get(tails, index), index
        )
        target = out + index * field.size if out else 0
        next_target = next_out + index * field.size if next_out else 0
        if field.stack > 1 or field.codec:
            copy_stacks(view, workspace, field, frame, target, next_frame, next_target)
            continue
        if target:
            _copy_row(view, field, frame, target)
        if next_target:
            _copy_row(view, field, next_frame, next_target)


@inner
def _derive(view: Any, kind: int, head: int, head_row: int, tail: int, tail_row: int) -> int:
    step, row = (head, head_row) if head_row else (tail, tail_row)
    if not row:
        return -1 if kind <= TIME else 0
    if kind == EPISODE:
        return int(step & ~STEP_MASK | load(row + layout.EPISODE))
    if kind == STREAM:
        return int(load_u32(row + layout.FLAGS) >> layout.STREAM_SHIFT)
    time = load_u32(row + layout.TIME) + (0 if head_row else 1)
    if kind == TIME:
        return int(time)
    if kind == IS_FIRST:
        return int(time == 0)
    if kind == IS_CUT:
        link = locate(view, layout.NEXT, step)
        distance = load_i32(link) if link else 0
        if distance > 0 and is_live(view, step + distance):
            following = row_of(view, step + distance)
            return int(following != 0 and load_u32(following + layout.TIME) == 0)
        # The next step may also be one that a repair gave up.
        end = part_at(view.parts + (step >> PARTITION_SHIFT) * PART_BYTES).end
        return int(distance != 0 and (step & STEP_MASK) + distance < end)
    return 1


@inner
def _derive_item(
    view: Any, item: Any, rows: int, out: int, heads: int, tails: int, start: int, count: int
) -> None:
    if item.kind == ID:
        for index in range(count):
            put(out, start + index, get(heads, index))
    elif item.kind == FLAG:
        for index in range(count):
            row = get(rows, MOST_TILE + index)
            put_8(out, start + index, row != 0 and load_u32(row + layout.FLAGS) & item.field != 0)
    else:
        for index in range(count):
            head_row, tail_row = get(rows, index), get(rows, MOST_TILE + index)
            value = _derive(view, item.kind, get(heads, index), head_row, get(tails, index), tail_row)
            if item.kind <= TIME:
                put(out, start + index, value)
            else:
                put_8(out, start + index, value)


@kernel
def gather(
    view_address: int, workspace_address: int, items: int, item_count: int, arrays: int,
    all_heads: int, all_tails: int, total: int, tile: int, cursor: int, start: int,
) -> int:  # fmt: skip
    """Fills tiles of rows, taking them from a cursor that threads may share, until none is left.

    Returns -1, or the start of a tile that met a fault. Given back as `start`, that tile is done again.
    """
    view, workspace = view_at(view_address), workspace_at(workspace_address)
    forget_blocks(workspace)
    rows = workspace.rows
    while True:
        if start < 0:
            start, view.advised = fetch_add(cursor, tile), 0
        if start >= total:
            return -1
        count, heads, tails, view.touches = (
            min(tile, total - start),
            all_heads + 8 * start,
            all_tails + 8 * start,
            0,
        )
        for index in range(count):
            head, tail = get(heads, index), get(tails, index)
            row = row_of(view, head) if head >= 0 else 0
            put(rows, index, row)
            put(rows, MOST_TILE + index, row if tail == head else row_of(view, tail) if tail >= 0 else 0)
        # Three passes ask for what the fourth copies, each for what the one before made known.
        for depth in range(4):
            for number in range(item_count):
                item = _item_at(items + number * _ITEM_BYTES)
                if view.fault:
                    return start
                if item.kind > FRAMED:
                    if depth == 3:
                        _derive_item(
                            view, item, rows, array_data(arrays, item.out), heads, tails, start, count
                        )
                elif depth == 3:
                    _copy_item(view, workspace, item, arrays, heads, tails, start, count)
                else:
                    _touch_item(view, item, rows, heads, tails, count, depth)
        if view.fault:
            return start
        start = -1
