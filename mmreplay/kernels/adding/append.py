"""The kernel that adds steps. It writes them whole, beyond the head, and then moves the head."""

from mmreplay.kernels import control
from mmreplay.kernels.adding.state import (
    CUTS,
    MOST_PENDING,
    SKIPPED,
    StreamState,
    WriterState,
    pending_at,
    stream_at,
    writer_at,
)
from mmreplay.kernels.adding.values import ask_for_next_tile, sum_rows
from mmreplay.kernels.addresses import NULL, Address, Arrays, Pointer
from mmreplay.kernels.compiling import Routine, inline, kernel
from mmreplay.kernels.native import (
    call,
    get,
    get_f64,
    get_u8,
    get_u32,
    load_u32,
    put,
    put_32,
    put_f64,
    release,
    store,
    store_32,
    store_f64,
)
from mmreplay.kernels.tables import (
    COLUMN_BYTES,
    FIELD_BYTES,
    column_at,
    field_at,
    locate,
)
from mmreplay.layout.rows import (
    CUT,
    EPISODE,
    FLAGS,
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

# What `append_steps` returns in place of a step.
STOPPED, MOSTLY_CUT, STALE_STARTS = -1, -2, -3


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
        stream_at(writer.streams + (place - 1) * writer.stream_bytes).number = number
    return writer.streams + (place - 1) * writer.stream_bytes


@inline
def _link(writer: WriterState, stream: StreamState, step: int) -> int:
    """Points the stream's last step at the coming one, and returns their distance, or 0."""
    distance = step - stream.step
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
def _store_priority(writer: WriterState, priorities: Address, row: int, step: int) -> None:
    """Writes the new step's row of the priority column, and raises the head's top priority."""
    # A step without a priority stores the largest given so far, negated. The owner of the priorities learns
    # of it that way even if the step that was given it is evicted before the owner looks.
    top = get_f64(writer.head, control.TOP_PRIORITY)
    priority = abs(get_f64(priorities, row)) if priorities else -top
    store_f64(locate(writer, PRIORITY, step), priority)
    put_f64(writer.head, control.TOP_PRIORITY, max(top, priority))


@inline
def _begin_tile(
    writer: WriterState, flags: Address, streams: Address, count: int, room: int, width: int
) -> int:
    """Takes up to `room` of the next rows and links each to its stream. Returns how many."""
    row, pending = writer.done, 0
    steps = locate(writer, STEPS, writer.end) if room > 0 else NULL
    while row < count:
        if not get_u8(flags, row) & SKIPPED:
            address = _find_stream(writer, get(streams, row)) if pending < room else NULL
            if not address:
                break
            stream, step = stream_at(address), pending_at(writer.tile, pending)
            distance = _link(writer, stream, writer.end + pending)
            if writer.stop:
                break
            store_32(steps + pending * width + PREVIOUS, distance)
            ask_for_next_tile(steps + pending * width, width)
            step.row, step.stream, step.has_next_obs = row, address, get_u8(flags, row) & HAS_NEXT_OBS
            step.has_obs, step.is_same, step.has_moved = stream.has_obs, 1, 0
            stream.step, stream.has_obs = writer.end + pending, 1
            pending += 1
        row += 1
    writer.done = row
    return pending


@inline
def _end_tile(
    writer: WriterState, flags: Address, priorities: Address, count: int, steps: Address, width: int
) -> None:
    """Puts each step of the tile into its episode, now that its observation was compared."""
    has_priorities = get(writer.head, control.PRIORITIES_FROM) >= 0
    for index in range(count):
        step, row = pending_at(writer.tile, index), steps + index * width
        stream, given = stream_at(step.stream), get_u8(flags, step.row)
        _advance(writer, stream, step.is_same != 0, load_u32(row + PREVIOUS))
        store_32(row + FLAGS, stream.number << STREAM_SHIFT | given & ~CUTS | WRITTEN)
        store_32(row + TIME, stream.time)
        store(row + EPISODE, stream.episode)
        stream.has_next_obs, stream.has_moved = step.has_next_obs, step.has_moved
        stream.is_open = not given & IS_LAST
        if given & CUTS and stream.is_open:
            stream.is_open = stream.has_next_obs = 0
            if stream.step == writer.end + index:  # otherwise it is linked to a step that begins an episode
                store_32(locate(writer, NEXT, stream.step), CUT)
                writer.touched = min(writer.touched, stream.step)
        if has_priorities:
            _store_priority(writer, priorities, step.row, writer.end + index)
    sum_rows(writer, STEPS, writer.end, writer.end + count)
    if has_priorities:
        sum_rows(writer, PRIORITY, writer.end, writer.end + count)
    writer.end += count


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


@Routine
def append_steps(
    writer_address: Pointer[WriterState],
    arrays: Arrays,
    flags: Address,
    streams: Address,
    priorities: Address,
    count: int,
) -> int:
    """Adds the rows from `writer.done` to `count`, and returns the partition's new end.

    It reads each row of `arrays` (the fields, then those of `next_obs`), its uint8 in `flags`, its int64 in
    `streams` and, unless that is NULL, its float64 in `priorities`. It writes the mapped files, the streams'
    structs and the head words.

    A negative result asks Python to make room or to warn, and then to go on from `writer.done`.
    """
    writer = writer_at(writer_address)
    start = writer.end
    width = column_at(writer.columns + STEPS * COLUMN_BYTES).row_bytes
    while writer.done < count and not writer.stop:
        room = min(_room(writer), MOST_PENDING)
        pending = _begin_tile(writer, flags, streams, count, room, width)
        if not pending:
            break
        steps = locate(writer, STEPS, writer.end)
        for number in range(writer.field_count):
            write = field_at(writer.fields + number * FIELD_BYTES).write
            call(write, writer_address, arrays, number, pending, steps, width)
        _end_tile(writer, flags, priorities, pending, steps, width)
    writer.added += writer.end - start
    _publish(writer)
    if writer.done < count:
        return STOPPED
    warning = _suspicion(writer)
    return warning if warning else int(writer.end)


@kernel
def append_from(
    writer_address: Pointer[WriterState], arrays: Arrays, flags: Address, streams: Address,
    priorities: Address, done: int, count: int,
) -> int:  # fmt: skip
    """Calls `append_steps` for the rows from `done` on."""
    writer = writer_at(writer_address)
    writer.done = done
    return call(writer.append, writer_address, arrays, flags, streams, priorities, count)
