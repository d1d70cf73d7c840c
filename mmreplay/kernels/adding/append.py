"""The kernel that adds steps. It writes each step whole, beyond the head, and then moves the head."""

from collections.abc import Callable
from typing import Any, cast

from mmreplay.kernels import control
from mmreplay.kernels.addresses import NULL, Address, Arrays, Pointer, Struct, struct
from mmreplay.kernels.compiling import inline, inner, kernel
from mmreplay.kernels.native import (
    accessor,
    copy_bytes,
    copy_value,
    equal,
    fill,
    get,
    get_address,
    get_f64,
    get_u8,
    get_u32,
    load,
    load_u32,
    put,
    put_32,
    put_f64,
    release,
    row_data,
    shift_down,
    store,
    store_32,
    store_f64,
)
from mmreplay.kernels.stacks import extract_frame, is_shifted
from mmreplay.kernels.tables import (
    COLUMN_BYTES,
    FIELD_BYTES,
    FieldState,
    TableState,
    column_at,
    field_at,
    locate,
)
from mmreplay.layout.rows import (
    EPISODE,
    FLAGS,
    GROUP_INDEX,
    GROUP_REFERENCE,
    GROUP_ROWS,
    HAS_NEXT_OBS,
    IS_LAST,
    MAX_LINK,
    NEXT,
    PREVIOUS,
    PRIORITY,
    STEPS,
    STREAM_SHIFT,
    TIME,
    WRITTEN,
)

SKIPPED = 64  # among the flags given to the kernel: the row is masked out


@struct
class StreamState(Struct):
    """One stream. In memory, a cursor for each framed field follows, and then its last observation."""

    number: int
    step: int  # its newest, or -1
    episode: int
    time: int
    is_open: int
    has_obs: int  # its last observation is kept
    has_next_obs: int
    has_moved: int  # the `next_obs` of its newest step differs from the `obs`


@struct
class WriterState(TableState):
    """All that `append_steps` keeps from call to call."""

    head: Address  # the partition's words in the control file
    capacity: int
    end: int
    room: int  # the end of the steps whose files are mapped
    episodes: int
    touched: int  # the oldest step whose `next` has changed
    done: int  # the rows of the call in hand that were added
    running_sum: int
    summed: int  # the end of the steps that it counts
    places: Address  # from a stream's number to its place in `streams`, plus 1
    streams: Address
    stream_bytes: int
    stream_count: int
    stream_room: int
    # These count the signs of a mistake in the caller's loop.
    added: int
    cuts: int
    starts: int
    stale_starts: int
    has_warned: int  # a bit for each warning that was given


_writer_at = accessor(WriterState)
_stream_at: Callable[[Address], StreamState] = cast(Any, accessor(StreamState))

# What `append_steps` returns in place of a step.
STOPPED, MOSTLY_CUT, STALE_STARTS = -1, -2, -3

_SUMMED_AT_ONCE = 64  # steps, whose rows are then still in the fastest cache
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
def _sum_rows(writer: WriterState, column: int, first: int, end: int) -> None:
    """`_add_to_sum` for a run of rows. For small rows, one long loop is several times faster."""
    entry = column_at(writer.columns + column * COLUMN_BYTES)
    while first < end:
        count = 1 if entry.row_bytes & 3 else min(end, (first >> entry.shift) + 1 << entry.shift) - first
        _add_to_sum(writer, locate(writer, column, first), count * entry.row_bytes)
        first += count


@inline
def _is_summed_in_runs(field: FieldState) -> bool:
    """Leases leave gaps between frames, and a large frame is best summed while it is in the cache."""
    return field.lease_shift == 0 and field.frame_bytes <= 1024


@inline
def _relate(field: FieldState, before: Address, after: Address) -> int:
    """Whether the value at `after` is the same as that at `before`, shifted by a frame, or new."""
    if (field.size < 8 or load(before) == load(after)) and equal(before, after, field.size):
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


@inline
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
        if not _is_summed_in_runs(field):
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


@inline
def _room(writer: WriterState) -> int:
    """How many steps surely fit into the mapped files."""
    steps = writer.room - writer.end
    for number in range(writer.field_count):
        field = field_at(writer.fields + number * FIELD_BYTES)
        if field.reference >= 0:
            steps = min(steps, (field.room - field.end - 1) // field.margin)
    return int(steps)


@inline
def _find_stream(writer: WriterState, number: int) -> Address:
    """A stream's struct, which is set up on first use. NULL if there is no room for another."""
    place = get_u32(writer.places, number)
    if not place:
        if writer.stream_count == writer.stream_room:
            return NULL
        writer.stream_count += 1
        place = writer.stream_count
        put_32(writer.places, number, place)
        _stream_at(writer.streams + (place - 1) * writer.stream_bytes).number = number
    return writer.streams + (place - 1) * writer.stream_bytes


@inline
def _link(writer: WriterState, stream: StreamState) -> int:
    """Points the stream's last step at the coming one, and returns their distance, or 0."""
    distance = writer.end - stream.step
    if stream.step < 0 or distance > MAX_LINK:
        return 0
    # An evicted step needs no link, and its file may be gone.
    if distance <= writer.capacity and stream.step >= get(writer.head, control.FLOOR):
        link = locate(writer, NEXT, stream.step)
        if link:
            store_32(link, distance)
            writer.touched = min(writer.touched, stream.step)
    return int(distance)


@inline
def _compare(writer: WriterState, stream_address: Address, arrays: Arrays, row: int) -> bool:
    """Sets each field's `relation` to the stream's last observation. Returns whether all are equal."""
    is_same = True
    for number in range(writer.field_count):
        field = field_at(writer.fields + number * FIELD_BYTES)
        if not field.paired:
            break  # the observation's fields come first
        field.relation = _NEW
        if _stream_at(stream_address).has_obs:
            field.relation = _relate(field, stream_address + field.kept, row_data(arrays, number, row))
        is_same &= field.relation == _SAME
    return is_same


@inline
def _advance(writer: WriterState, stream: StreamState, is_same: bool, distance: int) -> None:
    """Continues the stream's episode, or begins another."""
    is_cut = stream.is_open and stream.has_next_obs and not is_same
    if stream.is_open and distance and not is_cut:
        stream.time += 1
        return
    if is_cut:
        writer.cuts += 1
    elif stream.has_next_obs:
        writer.starts += 1
        if is_same and stream.has_moved:
            writer.stale_starts += 1
    stream.episode, stream.time = writer.episodes, 0
    writer.episodes += 1


@inline
def _store_fields(
    writer: WriterState, stream: Address, step: Address, arrays: Arrays, row: int, has_next_obs: bool
) -> bool:
    """Writes each field of one row, and refers to its frames in `step`, the new row of `steps`.

    Returns whether `next_obs` differs from `obs`.
    """
    has_moved = False
    for number in range(writer.field_count):
        field = field_at(writer.fields + number * FIELD_BYTES)
        value = row_data(arrays, number, row)
        if field.reference < 0:
            copy_value(locate(writer, field.column, writer.end), value, field.size)
            continue
        if field.is_encoded:
            _store_group(writer, field, stream, value, step + field.reference)
            if field.paired and has_next_obs:
                before, value = value, row_data(arrays, writer.field_count + number, row)
                has_moved |= not equal(before, value, GROUP_REFERENCE)
                _store_group(writer, field, stream, value, step + field.reference + GROUP_REFERENCE)
            continue
        newest = after = _store_frames(writer, field, stream, value, field.relation)
        store(step + field.reference, newest)
        if field.paired:
            if has_next_obs:
                before, value = value, row_data(arrays, writer.field_count + number, row)
                relation = _relate(field, before, value)
                has_moved |= relation != _SAME
                after = _store_frames(writer, field, stream, value, relation)
            store_32(step + field.reference + 8, after - newest)
            copy_value(stream + field.kept, value, field.size)
    return has_moved


@inline
def _store_priority(writer: WriterState, priorities: Address, row: int) -> None:
    """Writes the new step's row of the priority column, and raises the head's top priority."""
    # A step without a priority stores the largest given so far, negated. The owner of the priorities learns
    # of it that way even if the step that was given it is evicted before the owner looks.
    top = get_f64(writer.head, control.TOP_PRIORITY)
    priority = abs(get_f64(priorities, row)) if priorities else -top
    store_f64(locate(writer, PRIORITY, writer.end), priority)
    put_f64(writer.head, control.TOP_PRIORITY, max(top, priority))


@inner
def _sum_new_rows(writer: WriterState) -> None:
    """Counts all that was written since the last call, and that was not counted at once."""
    _sum_rows(writer, STEPS, writer.summed, writer.end)
    if get(writer.head, control.PRIORITIES_FROM) >= 0:
        _sum_rows(writer, PRIORITY, writer.summed, writer.end)
    for number in range(writer.field_count):
        field = field_at(writer.fields + number * FIELD_BYTES)
        if field.reference < 0:
            _sum_rows(writer, field.column, writer.summed, writer.end)
        elif _is_summed_in_runs(field):
            _sum_rows(writer, field.column, field.summed, field.end)
            field.summed = field.end
    writer.summed = writer.end


@inline
def _publish(writer: WriterState) -> None:
    """Moves the head words. END goes last, so whoever sees it also sees the steps below it."""
    word = control.FRAMES
    for number in range(writer.field_count):
        field = field_at(writer.fields + number * FIELD_BYTES)
        if field.reference >= 0:
            put(writer.head, word, field.end)
            word += 2
    put(writer.head, control.EPISODES, writer.episodes)
    release(writer.head + 8 * control.SUM_BEFORE, get(writer.head, control.SUM))
    release(
        writer.head + 8 * control.SUM, writer.running_sum + writer.end * control.END_FACTOR & control.SUM_MASK
    )
    release(writer.head + 8 * control.END, writer.end)


@inline
def _suspicion(writer: WriterState) -> int:
    """The warning that is due about the caller's loop, or 0. Each is given only once."""
    if writer.cuts >= 32 and 2 * writer.cuts > writer.added and not writer.has_warned & 1:
        writer.has_warned |= 1
        return MOSTLY_CUT
    if (
        writer.stale_starts >= 5
        and 10 * writer.stale_starts >= 9 * writer.starts
        and not writer.has_warned & 2
    ):
        writer.has_warned |= 2
        return STALE_STARTS
    return 0


@kernel
def append_steps(
    writer_address: Pointer[WriterState],
    arrays: Arrays,
    flags: Address,
    streams: Address,
    priorities: Address,
    done: int,
    count: int,
) -> int:
    """Adds the rows from `done` to `count`, and returns the partition's new end.

    It reads each row of `arrays` (the fields, then those of `next_obs`), its uint8 in `flags`, its int64 in
    `streams` and, unless that is NULL, its float64 in `priorities`. It writes the mapped files, the streams'
    structs and the head words.

    A negative result asks Python to make room or to warn, and then to go on from `writer.done`.
    """
    writer = _writer_at(writer_address)
    start, room = writer.end, 0
    while done < count:
        given = get_u8(flags, done)
        if not given & SKIPPED:
            stream_address = _find_stream(writer, get(streams, done))
            room = room if room > 0 else _room(writer)
            if not stream_address or room <= 0:
                break
            room -= 1
            stream = _stream_at(stream_address)
            distance = _link(writer, stream)
            if writer.stop:
                break
            _advance(writer, stream, _compare(writer, stream_address, arrays, done), distance)
            step = locate(writer, STEPS, writer.end)
            has_next_obs = given & HAS_NEXT_OBS != 0
            stream.has_moved = _store_fields(writer, stream_address, step, arrays, done, has_next_obs)
            store_32(step + FLAGS, stream.number << STREAM_SHIFT | given | WRITTEN)
            store_32(step + PREVIOUS, distance)
            store_32(step + TIME, stream.time)
            store(step + EPISODE, stream.episode)
            if get(writer.head, control.PRIORITIES_FROM) >= 0:
                _store_priority(writer, priorities, done)
            stream.step, stream.has_obs, stream.has_next_obs = writer.end, 1, has_next_obs
            stream.is_open = not given & IS_LAST
            writer.end += 1
            if writer.end - writer.summed == _SUMMED_AT_ONCE:
                _sum_new_rows(writer)
        done += 1
    writer.added += writer.end - start
    writer.done = done
    _sum_new_rows(writer)
    _publish(writer)
    if done < count:
        return STOPPED
    warning = _suspicion(writer)
    return warning if warning else int(writer.end)
