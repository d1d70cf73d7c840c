"""The memory that the `append` kernel works in: the streams, and writable maps of the newest files."""

import contextlib
import mmap
from collections.abc import Sequence

import numpy as np

from mmreplay.errors import CorruptError
from mmreplay.schema import MAX_STREAMS
from mmreplay.storage import anchors, control, disk
from mmreplay.storage.append import STREAM, WRITER
from mmreplay.storage.chunks import ChunkTable
from mmreplay.storage.layout import CUT, NEXT, PRIORITY, STEP_MASK, STEPS
from mmreplay.storage.mapping import Mapping
from mmreplay.storage.native import address
from mmreplay.storage.partition import Partition, Progress

_STREAM_WORDS = len(STREAM.names or ())


class Appender:
    """Its caller keeps other threads out."""

    def __init__(self, partition: Partition, slot: np.ndarray) -> None:
        self._partition, self._slot = partition, slot
        self._layout = layout = partition.manifest.layout
        self._table = ChunkTable(layout, 1)
        self._framed = [self._table.fields[layout.placements.index(placement)] for placement in layout.framed]
        self._plain = [STEPS, NEXT, *(p.column for p in layout.placements if not p.geometry.framed)]
        self._retired: list[Mapping] = []
        self._wanted: dict[int, int] = {}  # for some columns, the chunk to prepare
        self._prepared: dict[tuple[int, int], Mapping] = {}

        head, tails = partition.committed.head, partition.committed.tails
        size = STREAM.itemsize + 8 * len(self._framed)
        for number, field in enumerate(self._framed):
            field["cursor"], field["kept"] = STREAM.itemsize + 8 * number, size
            field["end"] = head.frame_ends[number]
            size += -(-int(field["size"] * field["paired"]) // 8) * 8

        self._record = np.zeros(1, WRITER)
        self._table.attach(self._record)
        self.address = address(self._record)
        self.state = state = self._record[0]
        self._places = np.zeros(
            MAX_STREAMS, np.uint32
        )  # from a stream's number to its row in `_streams`, plus 1
        state["slot"], state["places"], state["stream_bytes"] = address(slot), address(self._places), size
        state["capacity"] = partition.manifest.settings.partition_capacity or STEP_MASK
        state["end"], state["touched"], state["episodes"] = head.end, STEP_MASK, head.episodes
        state["running_sum"] = partition.committed.running_sum
        state["step_bytes"] = layout.columns[STEPS].row_bytes
        self._clears = partition.committed.clears
        self._touched = STEP_MASK  # like the record's, for steps that a commit has begun to cover
        self._streams = np.zeros((0, size // 8), np.int64)
        self._grow_streams(len(tails) + 1)
        self._places[tails[:, 0]] = np.arange(1, len(tails) + 1)
        self._streams[: len(tails), :2], state["stream_count"] = tails, len(tails)

    def _grow_streams(self, room: int) -> None:
        # Pages that no stream has reached stay untouched, and so take no memory.
        streams = np.zeros((room, self._streams.shape[1]), np.int64)
        streams[:, 1] = streams[:, _STREAM_WORDS : _STREAM_WORDS + len(self._framed)] = -1
        streams[: len(self._streams)] = self._streams
        self._outgrown = self._streams  # the kernel's pointer stays good if an interrupt strikes here
        self._streams, self.state["streams"] = streams, address(streams)
        self.state["stream_room"] = room

    def _stream(self, number: int) -> np.void | None:
        place = int(self._places[number])
        return self._streams[place - 1, :_STREAM_WORDS].view(STREAM)[0] if place else None

    def make_room(self) -> None:
        """Provides whatever the kernel stopped for. If the disk is full, it can be tried again."""
        state = self.state
        if state["fault"]:
            state["fault"] = 0
            self._map(NEXT, int(state["fault_chunk"]), is_new=False)
            return
        if state["stream_count"] == state["stream_room"]:
            self._grow_streams(2 * int(state["stream_room"]))
        if state["end"] >= state["room"]:
            self._map_steps()
        for number, field in enumerate(self._framed):
            if field["end"] + field["margin"] >= field["room"]:
                self._map_frames(number)

    def _map_steps(self) -> None:
        end, rooms = int(self.state["end"]), []
        for number in self._plain + [PRIORITY] * int(self._slot[control.PRIORITIES_FROM] >= 0):
            rows = self._layout.columns[number].rows
            self._map(number, end // rows, is_new=end % rows == 0)
            self._retire(number, end // rows - (number == NEXT))
            rooms.append((end // rows + 1) * rows)
        self.state["room"] = min(rooms)

    def _map_frames(self, number: int) -> None:
        placement, field = self._layout.framed[number], self._framed[number]
        geometry, end = placement.geometry, int(field["end"])
        room = ((end + geometry.margin) // geometry.rows + 1) * geometry.rows
        floor = max(0, room - 2 * geometry.rows)
        for column, scale in ((placement.column, 1), (placement.link, geometry.lease)):
            if column >= 0:
                rows = self._layout.columns[column].rows * scale
                for chunk in range(end // rows, -(-room // rows)):
                    self._map(column, chunk, is_new=chunk * rows >= end)
        field["floor"], field["room"] = floor, room
        self._retire(placement.column, floor // geometry.rows)
        if placement.link >= 0:
            self._retire(placement.link, floor // geometry.lease // self._layout.columns[placement.link].rows)

    def _map(self, number: int, chunk: int, *, is_new: bool) -> None:
        if (number, chunk) in self._table.held:
            return
        mapping = self._prepared.pop((number, chunk), None) or self._open(number, chunk, is_new)
        self._table.put(number, chunk, mapping)
        if is_new and (number, chunk - 1) in self._table.held:  # so a small store allocates nothing ahead
            self._wanted[number] = chunk + 1

    def _open(self, number: int, chunk: int, is_new: bool) -> Mapping:
        column, path = self._layout.columns[number], self._partition.files.plain_path(number, chunk)
        anchors.check(path)
        if not is_new and (not path.exists() or path.stat().st_size < column.file_bytes):
            raise CorruptError(f"{path} is missing or cut short")
        disk.allocate(path, column.file_bytes)  # an old file too: a copy of it may have holes
        mapping = Mapping(path, column.file_bytes, writable=True)
        if hasattr(mmap, "MADV_HUGEPAGE"):
            mapping.advise(mmap.MADV_HUGEPAGE)  # a fault for each 2 MiB, where the file system can
        return mapping

    def prepare(self) -> None:
        """For another thread: makes each column's next file, and takes its page faults for `add`."""
        self._retired.clear()  # unmapping takes a while too
        while self._wanted:
            number, chunk = key = self._wanted.popitem()
            self._prepared.pop((number, chunk - 1), None)  # it came too late
            with contextlib.suppress(OSError):  # `make_room` will meet the same, and tell the caller
                self._prepared[key] = mapping = self._open(number, chunk, True)
                mapping.populate()

    def _retire(self, number: int, below: int) -> None:
        for column, chunk in list(self._table.held):
            if column == number and chunk < below and (mapping := self._table.drop(column, chunk)):
                self._retired.append(mapping)

    def finished_shards(self) -> list[int]:
        """For each framed field, how many of its files will take no more rows."""
        return [int(field["floor"] >> field["file_shift"]) for field in self._framed]

    def start_priorities(self) -> None:
        """The priority column exists only from the first step that is given a priority."""
        if self._slot[control.PRIORITIES_FROM] < 0:
            self._map(PRIORITY, int(self.state["end"]) // self._layout.step_rows, is_new=True)
            self._slot[control.PRIORITIES_FROM] = self.state["end"]

    def start_afresh(self) -> None:
        """Cuts the open episodes, and forgets the largest priority."""
        streams = self._streams[: self.state["stream_count"], :_STREAM_WORDS].copy().view(STREAM)
        for number in streams["number"][streams["is_open"] != 0].tolist():
            self.cut(number)
        self._slot.view(np.float64)[control.TOP_PRIORITY] = 1.0
        self._clears += 1

    def cut(self, number: int) -> None:
        stream = self._stream(number)
        if stream is None or not stream["is_open"]:
            return
        step = int(stream["step"])
        if step >= control.read_head(self._slot, self._partition.manifest).first:
            chunk, row = divmod(step, self._layout.step_rows)
            self._map(NEXT, chunk, is_new=False)
            self.state["touched"] = min(self.state["touched"], step)
            self._table.held[NEXT, chunk].bytes().view(np.int32)[row] = CUT
        stream["is_open"] = stream["has_next_obs"] = 0

    def resume(self, number: int, episode: int, time: int, next_obs: Sequence[np.ndarray] | None) -> None:
        """Lets a stream continue the episode of its last step."""
        stream = self._stream(number)
        if stream is not None:
            memory = self._streams[self._places[number] - 1].view(np.uint8)
            for field, value in zip(self._framed, next_obs or (), strict=False):
                memory[field["kept"] :][: field["size"]] = np.frombuffer(value, np.uint8)
            stream["has_obs"] = stream["has_next_obs"] = next_obs is not None
            stream["episode"], stream["time"], stream["is_open"] = episode, time, 1

    def progress(self) -> Progress:
        """What a commit now would cover."""
        streams = self._streams[: self.state["stream_count"]]
        unfilled = {}
        for number, (placement, field) in enumerate(zip(self._layout.framed, self._framed, strict=True)):
            following, lease = streams[:, _STREAM_WORDS + number] + 1, placement.geometry.lease
            starts = np.sort(following[(following > field["floor"]) & (following % lease != 0)])
            unfilled[placement.column] = [(start, start + -start % lease) for start in starts.tolist()]
        head = control.read_head(self._slot, self._partition.manifest)
        self._touched, self.state["touched"] = min(self._touched, int(self.state["touched"])), STEP_MASK
        tails = streams[streams[:, 1] >= head.first, :2]
        return Progress(head, tails, unfilled, self._touched, int(self.state["running_sum"]), self._clears)

    def note_commit(self) -> None:
        """The last progress is durable."""
        self._touched = STEP_MASK

    def close(self) -> None:
        """Unmaps its files, which would otherwise keep their room on the disk after they are deleted."""
        for key in list(self._table.held):
            self._table.drop(*key)
        self.state["room"] = 0
        self._prepared, self._retired = {}, []
