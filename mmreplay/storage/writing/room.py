"""Keeps the files mapped that the append kernel writes into, and makes the next ones ahead of need."""

import contextlib
from collections.abc import Callable

import numpy as np

from mmreplay.errors import CorruptError
from mmreplay.kernels.adding.appender import Appender
from mmreplay.kernels.control import PRIORITIES_FROM
from mmreplay.kernels.mapping import Mapping
from mmreplay.kernels.tables import take_stop
from mmreplay.layout.columns import Layout, Placement, power_below
from mmreplay.layout.rows import NEXT, PRIORITY
from mmreplay.storage.reading.files import Files
from mmreplay.system import anchors, disk

_MOST_RAW_BYTES = 4 << 30  # of one field, that wait to be sealed


class Room:
    """For one thread at a time, apart from `prepare`."""

    def __init__(
        self,
        layout: Layout,
        files: Files,
        appender: Appender,
        head_words: np.ndarray,
        allow_reach: Callable[[int], int],
    ) -> None:
        """`allow_reach` is given the reach that the streams need, and returns the one that they may have."""
        self._allow_reach = allow_reach
        self._layout, self._files, self._appender, self._head_words = layout, files, appender, head_words
        self._state, self._table, self._framed = appender.state, appender.table, appender.framed
        self._plain = [
            n for n, column in enumerate(layout.columns) if column.kind.is_by_step and n != PRIORITY
        ]
        self._retired: list[Mapping] = []
        self._wanted: dict[int, int] = {}  # for some columns, the chunk to prepare
        self._prepared: dict[tuple[int, int], Mapping] = {}

    def make(self) -> None:
        """Provides whatever the kernel stopped for. After a full disk or Ctrl-C, it can be called again."""
        state = self._state
        reason, _, chunk = take_stop(state)
        if reason:  # a stream's last step lies in an older file
            self._map(NEXT, chunk, is_new=False)
            return
        if state.stream_count == state.stream_room:
            self._appender.grow_streams(2 * state.stream_room)
        if state.end >= state.room:
            self._map_steps()
        for number, field in enumerate(self._framed):
            if field.end + field.margin >= field.room:
                self._map_frames(number)

    def _map_steps(self) -> None:
        end, rooms = self._state.end, []
        for number in self._plain + [PRIORITY] * int(self._head_words[PRIORITIES_FROM] >= 0):
            rows = self._layout.columns[number].rows
            self._map(number, end // rows, is_new=end % rows == 0)
            self._retire(number, end // rows - (number == NEXT))
            rooms.append((end // rows + 1) * rows)
        self._state.room = min(rooms)

    def _map_frames(self, number: int) -> None:
        placement, field = self._layout.framed[number], self._framed[number]
        geometry, end = placement.geometry, field.end
        room = ((end + geometry.margin) // geometry.rows + 1) * geometry.rows
        floor = max(field.floor, room - (1 + self._reach(placement)) * geometry.rows)
        for column, scale in ((placement.column, 1), (placement.link, geometry.lease)):
            if column >= 0:
                rows = self._layout.columns[column].rows * scale
                for chunk in range(end // rows, -(-room // rows)):
                    self._map(column, chunk, is_new=chunk * rows >= end)
        field.floor, field.room = floor, room
        self._retire(placement.column, floor // geometry.rows)
        if placement.link >= 0:
            self._retire(placement.link, floor // geometry.lease // self._layout.columns[placement.link].rows)

    def _reach(self, placement: Placement) -> int:
        """How many files the leases fill that the streams at work need for their stacks."""
        geometry, column = placement.geometry, self._layout.columns[placement.column]
        rows = geometry.lease * (1 + -(-(geometry.stack - 1) // geometry.lease))
        if rows == 1 or rows * self._state.stream_count <= geometry.rows:
            return 1
        steps = self._appender.streams()["step"]
        files = -(-rows * np.count_nonzero(steps >= self._state.end - 2 * len(steps)) // geometry.rows)
        return self._allow_reach(
            min(power_below(2 * int(files) - 1), power_below(_MOST_RAW_BYTES // column.file_bytes))
        )

    def _map(self, number: int, chunk: int, *, is_new: bool) -> None:
        if (number, chunk) in self._table.held:
            return
        mapping = self._prepared.pop((number, chunk), None) or self._open(number, chunk, is_new)
        self._table.put(number, chunk, mapping)
        if is_new and (number, chunk - 1) in self._table.held:  # so a small store allocates nothing ahead
            self._wanted[number] = chunk + 1

    def _open(self, number: int, chunk: int, is_new: bool) -> Mapping:
        column, path = self._layout.columns[number], self._files.plain_path(number, chunk)
        anchors.check(path)
        if not is_new and (not path.exists() or path.stat().st_size < column.file_bytes):
            raise CorruptError(f"{path} is missing or cut short")
        disk.allocate(path, column.file_bytes)  # an old file too: a copy of it may have holes
        mapping = Mapping(path, column.file_bytes, writable=True)
        mapping.prefer_huge_pages()
        return mapping

    def prepare(self, *, has_time: bool) -> None:
        """For another thread: makes each column's next file. If it has time, it takes the page faults too."""
        self._retired.clear()  # unmapping takes a while too
        while self._wanted:
            number, chunk = key = self._wanted.popitem()
            self._prepared.pop((number, chunk - 1), None)  # `make` needed it before it was ready
            with contextlib.suppress(OSError):  # `make` will meet the same, and tell the caller
                self._prepared[key] = mapping = self._open(number, chunk, True)
                if has_time:
                    mapping.populate()

    def _retire(self, number: int, below: int) -> None:
        """Takes a column's older files from the kernel. `prepare` unmaps them."""
        for column, chunk in list(self._table.held):
            if column == number and chunk < below and (mapping := self._table.drop(column, chunk)):
                self._retired.append(mapping)

    def finished_files(self) -> list[int]:
        """For each framed field, how many of its files will take no more rows."""
        return [field.floor >> field.file_shift for field in self._framed]

    def start_priorities(self) -> None:
        """Begins the priority column, which exists only from the first step that is given one."""
        if self._head_words[PRIORITIES_FROM] < 0:
            self._map(PRIORITY, self._state.end // self._layout.step_rows, is_new=True)
            self._head_words[PRIORITIES_FROM] = self._state.end

    def links(self, chunk: int) -> np.ndarray:
        """A file of `next`, to write into."""
        self._map(NEXT, chunk, is_new=False)
        return self._table.held[NEXT, chunk].bytes().view(np.int32)

    def close(self) -> None:
        """Unmaps its files, which would otherwise keep their room on the disk after they are deleted."""
        self._state.room = 0
        self._table.drop_all()
        self._prepared, self._retired = {}, []
