"""Owns the memory that `append_steps` works in."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mmreplay.kernels.adding.append import append_from, append_steps
from mmreplay.kernels.adding.plain import UNFIT, PlainSteps, append_plain, is_plain
from mmreplay.kernels.adding.state import MOST_PENDING, PendingState, StreamState, WriterState
from mmreplay.kernels.adding.values import routine_for
from mmreplay.kernels.addresses import NULL, Address, address, arrays_of, members, pointer, structs
from mmreplay.kernels.tables import FileTable
from mmreplay.layout.columns import Layout
from mmreplay.layout.rows import GROUP_ROW_BYTES
from mmreplay.schema.fields import MAX_STREAMS

# The arrays, flags, stream and priority of one step. A named tuple would slow `add` by a tenth.
Step = tuple[tuple[np.ndarray, ...], int, int, float | None]


class Rows(NamedTuple):
    """Steps that were checked, with a row for each in every array."""

    arrays: tuple[Any, ...]  # the schema's fields, then those of `next_obs` if it is given
    flags: np.ndarray
    streams: np.ndarray
    priorities: np.ndarray | None

    def part(self, index: slice | np.ndarray) -> "Rows":
        priorities = None if self.priorities is None else self.priorities[index]
        return Rows(tuple(a[index] for a in self.arrays), self.flags[index], self.streams[index], priorities)


_STREAM_WORDS = StreamState.dtype.itemsize // 8


class Appender:
    """For one thread at a time. `newest` has a row of (stream, its newest step) for each known stream."""

    def __init__(self, layout: Layout, head_words: np.ndarray, newest: np.ndarray) -> None:
        self.table, self._head_words = FileTable(layout.columns, 1, layout.placements), head_words
        for field in self.table.fields:
            field.write = routine_for(field).address()
        self.framed = [field for field in self.table.fields if field.reference >= 0]
        size = 8 * (_STREAM_WORDS + len(self.framed))
        for number, field in enumerate(self.framed):
            field.cursor, field.kept = 8 * (_STREAM_WORDS + number), size
            size += -(-field.size * (field.paired | field.is_encoded) // 8) * 8

        self.state = state = WriterState()
        self.table.attach(state)
        state.append = append_steps.address()
        self._places = np.zeros(MAX_STREAMS, np.uint32)
        state.head, state.places = address(head_words), address(self._places)
        state.stream_bytes, (self._tile, state.tile) = size, structs(PendingState, MOST_PENDING)
        self._streams = np.zeros((0, size // 8), np.int64)
        self.grow_streams(len(newest) + 1)
        self._places[newest[:, 0]] = np.arange(1, len(newest) + 1)
        self._streams[: len(newest), :2], state.stream_count = newest, len(newest)
        # For each encoded field, the groups that a ticket or a stream may name, with their addresses.
        self._groups: dict[int, dict[bytes, Address]] = {}

        # A single step passes its flags, stream and priority through these, which spares making arrays.
        cells = np.zeros(3, np.int64)
        self._integers, self._floats = cells.data, cells.view(np.float64).data
        self._pointer, self._cells = pointer(state), address(cells)
        is_simple = is_plain(layout.schema) and not layout.encoded
        self._plain = PlainSteps(layout.schema, self._pointer) if is_simple else None

    def append_plain(self, given: tuple[Any, ...], stream: int) -> int:
        """Adds one step that nobody has checked, or returns UNFIT. See `plain.append_plain`."""
        return append_plain(self._plain.pointer, arrays_of(given), stream) if self._plain else UNFIT

    def append_step(self, step: Step, done: int) -> int:
        """Adds one step, unless `done` is 1. Returns what `append_steps` does."""
        arrays, self._integers[0], self._integers[1], priority = step
        cells, given = self._cells, NULL
        if priority is not None:
            self._floats[2], given = priority, cells + 16  # type: ignore[call-overload]
        return append_from(self._pointer, arrays_of(arrays), cells, cells + 8, given, done, 1)

    def append_rows(self, rows: Rows, done: int) -> int:
        """Adds the rows from `done` on. Returns what `append_steps` does."""
        arrays, flags, streams, priorities = rows
        given = NULL if priorities is None else address(priorities)
        return append_from(
            self._pointer, arrays_of(arrays), address(flags), address(streams), given, done, len(flags)
        )

    def tickets(self, number: int, groups: list[bytes], indices: list[int]) -> np.ndarray:
        """What the kernel takes in place of a field's encoded values. They last until its next tickets.

        The first two of a ticket's words are like a reference in `steps`, with the group's address for the
        row, and tell values apart. Groups of the same bytes get the same address. A stream's newest group is
        kept alive, so no other can get its address.
        """
        known, count = self._groups.setdefault(number, {}), self.state.stream_count
        if len(known) > 2 * count:
            newest = set(self._streams[:count, self.table.fields[number].kept // 8].tolist())
            known = self._groups[number] = {group: at for group, at in known.items() if at in newest}
        places = {group: place for place, group in enumerate(dict.fromkeys(groups))}
        words = []
        for group in places:
            at = known.setdefault(group, address(np.frombuffer(group, np.uint8)))
            words.append((at, -(-len(group) // GROUP_ROW_BYTES), at, len(group)))
        result = np.array(words, np.int64).reshape(-1, 4)[[places[group] for group in groups]]
        result[:, 1] |= np.array(indices, np.int64) << 32
        return result

    def grow_streams(self, room: int) -> None:
        """Makes room for the structs of this many streams."""
        # Pages that no stream has reached stay untouched, and so take no memory.
        streams = np.zeros((room, self._streams.shape[1]), np.int64)
        streams[:, 1] = streams[:, _STREAM_WORDS : _STREAM_WORDS + len(self.framed)] = -1
        streams[: len(self._streams)] = self._streams
        self._streams, self.state.streams, self.state.stream_room = streams, address(streams), room

    def stream(self, number: int) -> StreamState | None:
        """A stream's struct, if it is known. It is valid only until the next step is added."""
        place = int(self._places[number])
        return members(StreamState, self._streams, place - 1) if place else None

    def streams(self) -> np.ndarray:
        """A copy of every stream's struct."""
        return self._streams[: self.state.stream_count, :_STREAM_WORDS].copy().view(StreamState.dtype)[:, 0]

    def newest_frames(self, field: int) -> np.ndarray:
        """For each stream, the row of its newest frame of one of the framed fields, or -1."""
        return self._streams[: self.state.stream_count, _STREAM_WORDS + field]

    def resume(self, number: int, episode: int, time: int, next_obs: Sequence[np.ndarray] | None) -> None:
        """Lets a stream continue the episode of its last step."""
        stream = self.stream(number)
        if stream is not None:
            memory = self._streams[self._places[number] - 1].view(np.uint8)
            for field, value in zip(self.framed, next_obs or (), strict=False):
                memory[field.kept :][: field.size] = np.frombuffer(value, np.uint8)[: field.size]
            stream.has_obs = stream.has_next_obs = next_obs is not None
            stream.episode, stream.time, stream.is_open = episode, time, 1
