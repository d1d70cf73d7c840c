"""Writes the values of a tile of steps, a field at a time, and adds them to the running sum."""

from mmreplay.kernels.adding.state import (
    MOST_PENDING,
    PendingState,
    WriterState,
    pending_at,
    writer_at,
)
from mmreplay.kernels.addresses import NULL, Address, Arrays, Pointer
from mmreplay.kernels.compiling import Routine, inline, inner
from mmreplay.kernels.native import (
    copy_bytes,
    copy_value,
    equal,
    equal_value,
    fill,
    get,
    get_address,
    get_u8,
    get_u32,
    load,
    load_u32,
    prefetch,
    row_data,
    shift_down,
    store,
    store_32,
)
from mmreplay.kernels.stacks import extract_frame, is_shifted
from mmreplay.kernels.tables import (
    COLUMN_BYTES,
    FIELD_BYTES,
    FieldState,
    column_at,
    field_at,
    locate,
)
from mmreplay.layout.rows import (
    GROUP_INDEX,
    GROUP_REFERENCE,
    GROUP_ROWS,
)

_NEW, _SHIFTED, _SAME = range(3)  # how an observation relates to the one before


@inner
def _add_to_sum(writer: WriterState, at: Address, size: int) -> None:
    """Adds the bytes of a row that was written to the running sum, which `uncommitted` checks."""
    total = high = 0
    for pair in range(size >> 3):  # two words at a time, which is twice as fast
        total += get(at, pair)
        high += shift_down(get(at, pair), 32)
    total += high - (high << 32)
    if size & 4:
        total += get_u32(at, size >> 3 << 1)
    if size & 1:
        total += get_u8(at, size - 1)
    if size & 2:
        total += get_u8(at, size & ~3) + get_u8(at, (size & ~3) + 1)
    writer.running_sum += total


@inner
def sum_rows(writer: WriterState, column: int, first: int, end: int) -> None:
    """`_add_to_sum` for a run of rows. For small rows, one long loop is several times faster."""
    entry = column_at(writer.columns + column * COLUMN_BYTES)
    while first < end:
        count = 1 if entry.row_bytes & 3 else min(end, (first >> entry.shift) + 1 << entry.shift) - first
        _add_to_sum(writer, locate(writer, column, first), count * entry.row_bytes)
        first += count


@inline
def ask_for_next_tile(row: Address, size: int) -> None:
    """Asks for the row that lies a tile further on. Tiles are too short for the processor to foresee them."""
    prefetch(row + MOST_PENDING * size)
    prefetch(row + MOST_PENDING * size + (size >> 1))


@inner
def _relate(field: FieldState, before: Address, after: Address) -> int:
    """Whether the value at `after` is the same as that at `before`, shifted by a frame, or new."""
    if equal_value(before, after, field.size):
        return _SAME
    return _SHIFTED if field.stack > 1 and is_shifted(field, before, after) else _NEW


@inner
def _is_in_reach(writer: WriterState, field: FieldState, row: int, frames: int) -> bool:
    """Whether the frames that end at `row` are recent enough to share. Older ones would pin their files."""
    for _ in range(frames - 1):
        if row < field.floor:
            return False
        is_lease_start = row & ((1 << field.lease_shift) - 1) == 0
        row = load(locate(writer, field.link, row >> field.lease_shift)) if is_lease_start else row - 1
    return bool(row >= field.floor)


@inner
def _store_frames(
    writer: WriterState, field: FieldState, stream: Address, value: Address, relation: int
) -> int:
    """Stores the frames of `value` that the stream does not have, and returns the row of the newest."""
    row = load(stream + field.cursor)
    shared = field.stack if relation == _SAME else field.stack - 1 if relation == _SHIFTED else 0
    if row < field.floor or (shared > 1 and not _is_in_reach(writer, field, row, shared)):
        shared = 0
    for frame in range(shared, field.stack):
        if row >= field.floor and (row + 1) & ((1 << field.lease_shift) - 1):
            row += 1
        else:
            if field.link >= 0:
                link = locate(writer, field.link, field.end >> field.lease_shift)
                store(link, row)
                _add_to_sum(writer, link, 8)
            row = field.end
            field.end += 1 << field.lease_shift
        target = locate(writer, field.column, row)
        if field.unit:
            extract_frame(field, target, value, frame)
            source = target
        else:
            source = value + frame * field.frame_bytes
            copy_value(target, source, field.frame_bytes)
        _add_to_sum(writer, source, field.frame_bytes)
    store(stream + field.cursor, row)
    return row


@inner
def _store_group(
    writer: WriterState, field: FieldState, stream: Address, ticket: Address, reference: Address
) -> None:
    """Refers to a ticket's frame at `reference`, and stores its group unless the stream has just had it."""
    row, rows = load(stream + field.cursor), load_u32(ticket + GROUP_ROWS)
    if row < field.floor or not equal(ticket, stream + field.kept, GROUP_INDEX):
        row, source, left = field.end, get_address(ticket, 2), get(ticket, 3)
        while field.end < row + rows:  # it may go on in the next file
            count = min(row + rows, (field.end >> field.file_shift) + 1 << field.file_shift) - field.end
            target, size = locate(writer, field.column, field.end), min(left, count * field.frame_bytes)
            copy_bytes(target, source, size)
            fill(target + size, 0, count * field.frame_bytes - size)
            source, left = source + size, left - size
            field.end += count
        store(stream + field.cursor, row)
    copy_bytes(stream + field.kept, ticket, GROUP_REFERENCE)
    copy_bytes(reference, ticket, GROUP_REFERENCE)
    store(reference, row)


@Routine
def _store_plain(writer_address: Pointer[WriterState], arrays: Arrays, number: int, count: int) -> int:
    writer = writer_at(writer_address)
    field = field_at(writer.fields + number * FIELD_BYTES)
    tile, size, target = writer.tile, field.size, locate(writer, field.column, writer.end)
    first, last = (
        row_data(arrays, number, pending_at(tile, 0).row),
        row_data(arrays, number, pending_at(tile, count - 1).row),
    )
    if (
        pending_at(tile, count - 1).row - pending_at(tile, 0).row == count - 1
        and last - first == (count - 1) * size
    ):
        copy_bytes(target, first, count * size)
        if count == MOST_PENDING and size <= 128:  # like `ask_for_next_tile`, but once for each cache line
            for line in range(count * size, 2 * count * size, 64):
                prefetch(first + line)
                prefetch(target + line)
    else:
        for index in range(count):
            copy_value(target + index * size, row_data(arrays, number, pending_at(tile, index).row), size)
    sum_rows(writer, field.column, writer.end, writer.end + count)
    return 0


@Routine
def _store_vectors(
    writer_address: Pointer[WriterState], arrays: Arrays, number: int, count: int, steps: Address, width: int
) -> int:
    """`_store_stacks` for observations of one frame without leases, whose new rows lie side by side."""
    writer = writer_at(writer_address)
    field = field_at(writer.fields + number * FIELD_BYTES)
    tile, size, cursor, kept, floor = writer.tile, field.size, field.cursor, field.kept, field.floor
    end, in_file, target = field.end, (1 << field.file_shift) - 1, NULL
    for index in range(count):
        step, reference = pending_at(tile, index), steps + index * width + field.reference
        stream, value = step.stream, row_data(arrays, number, step.row)
        row, is_same = load(stream + cursor), step.has_obs != 0 and equal_value(stream + kept, value, size)
        step.is_same &= is_same
        ask_for_next_tile(value, size)
        if not is_same or row < floor:
            target = target + size if target and end & in_file else locate(writer, field.column, end)
            copy_value(target, value, size)
            row, end = end, end + 1
        store(reference, row)
        newest = row
        if step.has_next_obs:
            before, value = value, row_data(arrays, writer.field_count + number, step.row)
            ask_for_next_tile(value, size)
            if not equal_value(before, value, size):
                target = target + size if target and end & in_file else locate(writer, field.column, end)
                ask_for_next_tile(target, size)
                copy_value(target, value, size)
                row, end, step.has_moved = end, end + 1, 1
        store_32(reference + 8, row - newest)
        store(stream + cursor, row)
        copy_value(stream + kept, value, size)
    sum_rows(writer, field.column, field.end, end)
    field.end = end
    return 0


@inline
def _compare(
    writer: WriterState, field: FieldState, arrays: Arrays, number: int, step: PendingState
) -> tuple[Address, int, Address, int]:
    """A step's value and its `next_obs` or NULL, each with how it relates to the one before."""
    value, relation, after, change = row_data(arrays, number, step.row), _NEW, NULL, _SAME
    if field.paired:
        relation = _relate(field, step.stream + field.kept, value) if step.has_obs else _NEW
        step.is_same &= relation == _SAME
        if step.has_next_obs:
            after = row_data(arrays, writer.field_count + number, step.row)
            change = _relate(field, value, after)
            step.has_moved |= change != _SAME
    return value, relation, after, change


@Routine
def _store_stacks(
    writer_address: Pointer[WriterState], arrays: Arrays, number: int, count: int, steps: Address, width: int
) -> int:
    """Stores the frames that each step's stream lacks, and refers to them in its row of `steps`."""
    writer = writer_at(writer_address)
    field = field_at(writer.fields + number * FIELD_BYTES)
    for index in range(count):
        step, reference = pending_at(writer.tile, index), steps + index * width + field.reference
        value, relation, after, change = _compare(writer, field, arrays, number, step)
        newest = _store_frames(writer, field, step.stream, value, relation)
        store(reference, newest)
        if field.paired:
            store_32(
                reference + 8,
                _store_frames(writer, field, step.stream, after, change) - newest if after else 0,
            )
            copy_value(step.stream + field.kept, after if after else value, field.size)
    return 0


@Routine
def _store_groups(
    writer_address: Pointer[WriterState], arrays: Arrays, number: int, count: int, steps: Address, width: int
) -> int:
    """Like `_store_stacks`, for the tickets of an encoded field."""
    writer = writer_at(writer_address)
    field = field_at(writer.fields + number * FIELD_BYTES)
    first = field.end
    for index in range(count):
        step, reference = pending_at(writer.tile, index), steps + index * width + field.reference
        value, _, after, _ = _compare(writer, field, arrays, number, step)
        _store_group(writer, field, step.stream, value, reference)
        if after:
            _store_group(writer, field, step.stream, after, reference + GROUP_REFERENCE)
    sum_rows(writer, field.column, first, field.end)
    return 0


def routine_for(field: FieldState) -> Routine:
    """What stores a field's values.

    It is given the writer, the call's arrays, the field's number, the tile's count of steps, their rows of
    `steps`, and the bytes of such a row.
    """
    if field.reference < 0:
        return _store_plain
    if field.is_encoded:
        return _store_groups
    return _store_vectors if field.paired and field.stack == 1 and not field.lease_shift else _store_stacks
