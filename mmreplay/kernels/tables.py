"""The table through which kernels find mapped files. Finding a row takes a shift and a look-up."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from mmreplay.kernels.addresses import (
    NULL,
    Address,
    CFunction,
    Pointer,
    Struct,
    address,
    members,
    struct,
    structs,
)
from mmreplay.kernels.compiling import inline, inner
from mmreplay.kernels.mapping import Mapping
from mmreplay.kernels.native import accessor, get, prefetch, put_address, run_length
from mmreplay.layout import codecs
from mmreplay.layout.columns import Column, Placement
from mmreplay.layout.rows import GROUP_REFERENCE, GROUP_ROW_BYTES, PARTITION_SHIFT, STEP_MASK

UNMAPPED, DAMAGED = 1, 2  # why a kernel stopped
_MOST_ASKED = 8 << 10  # of a run's bytes. The processor finds the rest by itself


@struct
class FileState(Struct):
    """One mapped file."""

    chunk: int  # or -1
    address: Address
    sealed_bytes: int  # or 0 if its rows lie as they are
    is_changed: int  # `update` has written to it


@struct
class ColumnState(Struct):
    """The mapped files of one column of one partition."""

    files: Pointer[FileState]  # a ring, in which a chunk's place is `chunk & mask`
    mask: int
    shift: int  # from a row to its chunk
    row_bytes: int


@struct
class FieldState(Struct):
    """A field's `Placement` and `Geometry`."""

    column: int
    link: int
    reference: int
    paired: int  # whether `next_obs` has it too
    size: int
    number_kind: int  # numpy's letter
    number_bytes: int
    frame_bytes: int
    stack: int
    unit: int  # the bytes of a number if the frames of a stack are interleaved, or else 0
    lease_shift: int
    block_shift: int
    file_shift: int
    codec: int  # its place in `codecs.TABLE`, or -1
    margin: int
    is_encoded: int  # then its rows are those of groups, and `size` is what is compared of a ticket
    pointers: int  # the column of the pointers to its updated values, which that of their slots follows, or 0
    overlay: CFunction  # with `pointers`, the routine that puts those values into a batch
    # The rest is for adding.
    write: CFunction  # the routine that stores a tile's values
    cursor: int  # where in a stream's memory the row of its newest frame is
    kept: int  # and where its last value is
    end: int  # of the rows that were leased
    room: int  # the end of the mapped rows
    floor: int  # the first row that a new step may refer to


@struct
class TableState(Struct):
    """What the structs of readers and writers both begin with."""

    columns: Pointer[ColumnState]  # for each partition in turn
    column_count: int
    fields: Pointer[FieldState]
    field_count: int
    stop: int  # 0, UNMAPPED or DAMAGED
    stop_column: int
    stop_chunk: int


COLUMN_BYTES, _FILE_BYTES, FIELD_BYTES = (
    kind.dtype.itemsize for kind in (ColumnState, FileState, FieldState)
)
column_at, file_at, field_at = accessor(ColumnState), accessor(FileState), accessor(FieldState)
_NO_FILE: Pointer[FileState] = cast(Any, NULL)


@inline
def _column_number(table: TableState, column: int, row: int) -> int:
    return (row >> PARTITION_SHIFT) * table.column_count + column


@inline
def stop_for(table: TableState, reason: int, column: int, row: int) -> None:
    """Records in the table why the kernel must stop, and at which file. The first stop wins."""
    if not table.stop:
        table.stop, table.stop_column = reason, _column_number(table, column, row)
        table.stop_chunk = (row & STEP_MASK) >> column_at(table.columns + column * COLUMN_BYTES).shift


@inline
def _mapped_file(table: TableState, column: int, row: int) -> Pointer[FileState]:
    state = column_at(table.columns + _column_number(table, column, row) * COLUMN_BYTES)
    chunk = (row & STEP_MASK) >> state.shift
    file = state.files + (chunk & state.mask) * _FILE_BYTES
    return file if file_at(file).chunk == chunk else _NO_FILE


@inline
def find_file(table: TableState, column: int, row: int) -> Pointer[FileState]:
    """The file that holds a row, if it is mapped. Like an id, `row` has its partition in the high bits."""
    file = _mapped_file(table, column, row)
    if not file:
        stop_for(table, UNMAPPED, column, row)
    return file


@inline
def peek(table: TableState, column: int, row: int) -> Address:
    """A row in an uncompressed file, or NULL if that is not mapped. It never stops."""
    file = _mapped_file(table, column, row)
    state = column_at(table.columns + column * COLUMN_BYTES)
    return file_at(file).address + (row & ((1 << state.shift) - 1)) * state.row_bytes if file else NULL


@inline
def rows_left(table: TableState, column: int, row: int) -> tuple[int, int]:
    """How many rows follow this one in its file, and the bytes of each."""
    state = column_at(table.columns + column * COLUMN_BYTES)
    return ~row & ((1 << state.shift) - 1), state.row_bytes


@inline
def locate(table: TableState, column: int, row: int) -> Address:
    """Like `peek`, but NULL comes with a stop."""
    at = peek(table, column, row)
    if not at:
        stop_for(table, UNMAPPED, column, row)
    return at


@inner
def locate_rows(table: TableState, column: int, rows: Address, count: int, addresses: Address) -> int:
    """Writes the address of each of `rows` to `addresses`, and prefetches it. Returns a row's size.

    A negative row gives NULL. This repeats `locate` so that the column is looked up once, not for each row.
    """
    state = column_at(table.columns + column * COLUMN_BYTES)
    shift, row_bytes, files, mask, partition = state.shift, state.row_bytes, state.files, state.mask, 0
    in_file, middle, last = (1 << shift) - 1, min(row_bytes, 192) >> 1, min(row_bytes, 192) - 1
    index = 0
    while index < count:
        row, at, run = get(rows, index), NULL, 1
        if row >= 0:
            if row >> PARTITION_SHIFT != partition:
                state = column_at(table.columns + _column_number(table, column, row) * COLUMN_BYTES)
                files, mask, partition = state.files, state.mask, row >> PARTITION_SHIFT
            chunk = (row & STEP_MASK) >> shift
            file = file_at(files + (chunk & mask) * _FILE_BYTES)
            if file.chunk == chunk:
                at = file.address + (row & in_file) * row_bytes
                prefetch(at)
                if last > 7:
                    prefetch(at + middle)
                    prefetch(at + last)
                run = run_length(rows + 8 * index, min(count - index, (~row & in_file) + 1), 1)
            else:
                stop_for(table, UNMAPPED, column, row)
        put_address(addresses, index, at)
        if run > 1:  # as in a sequence
            for line in range(last, min(run * row_bytes, _MOST_ASKED) + 63, 64):
                prefetch(at + line)
            for later in range(1, run):
                put_address(addresses, index + later, at + later * row_bytes)
        index += run
    return row_bytes


def _shift(power: int) -> int:
    return power.bit_length() - 1


def _no_files(count: int) -> np.ndarray:
    files, _ = structs(FileState, count)
    files["chunk"] = -1
    return files


class FileTable:
    """Keeps the mapped files. Columns are numbered through all partitions, one partition after the other."""

    def __init__(self, columns: list[Column], partitions: int, placements: Sequence[Placement] = ()) -> None:
        self._nothing, self._column_count = _no_files(1), len(columns)
        self._columns, self._first_column = structs(ColumnState, partitions * len(columns))
        self._columns[:] = partitions * [
            (address(self._nothing), 0, _shift(column.rows), column.row_bytes) for column in columns
        ]
        self._files: dict[int, np.ndarray] = {}
        self.held: dict[tuple[int, int], Mapping] = {}  # by column and chunk, oldest first
        self._fields, self._first_field = structs(FieldState, len(placements))
        self.fields = [members(FieldState, self._fields, row) for row in range(len(placements))]
        for state, placement in zip(self.fields, placements, strict=True):
            field, geometry = placement.field, placement.geometry
            state.column, state.link = placement.column, placement.link
            state.reference, state.paired = placement.reference, placement.is_paired
            state.size, state.frame_bytes = field.size, field.size // geometry.stack
            state.number_kind, state.number_bytes = ord(field.dtype.kind), field.dtype.itemsize
            state.stack, state.unit = geometry.stack, field.dtype.itemsize * geometry.last_axis
            state.lease_shift, state.block_shift = _shift(geometry.lease), _shift(geometry.block)
            state.file_shift, state.margin = _shift(geometry.rows), geometry.margin
            state.codec = ["none", *codecs.TABLE].index(geometry.codec) - 1
            if geometry.encoding:
                state.is_encoded, state.size, state.frame_bytes = 1, GROUP_REFERENCE, GROUP_ROW_BYTES

    def attach(self, table: TableState) -> None:
        """Points a kernel's struct at this table. Whoever has the struct must keep this object too."""
        table.columns, table.column_count = self._first_column, self._column_count
        table.fields, table.field_count = self._first_field, len(self._fields)

    # Python raises KeyboardInterrupt only at calls and loops. So each change below first works everything
    # out, and then sets a pointer and its memory in one assignment.

    def put(self, column: int, chunk: int, mapping: Mapping, *, sealed: bool = False) -> None:
        self.drop(column, chunk)
        files = self._files.get(column)
        if files is None or files["chunk"][chunk % len(files)] >= 0:
            files = self._grow(column, chunk)
        position = chunk % len(files)
        self.held[column, chunk], files[position] = (
            mapping,
            (chunk, mapping.address, mapping.size * sealed, 0),
        )

    def _grow(self, column: int, chunk: int) -> np.ndarray:
        """Gives a column a ring in which `chunk` and all its mapped chunks have places of their own."""
        old = self._files.get(column, self._nothing)
        used = old[old["chunk"] >= 0]
        chunks = [chunk, *used["chunk"].tolist()]
        files = _no_files(2 << (max(chunks) - min(chunks)).bit_length())
        files[used["chunk"] % len(files)] = used
        described = (address(files), len(files) - 1, *self._columns[column].item()[2:])
        self._files[column], self._columns[column] = files, described
        return files

    def drop(self, column: int, chunk: int) -> Mapping | None:
        mapping = self.held.get((column, chunk))
        if mapping is not None:
            files = self._files[column]
            files["chunk"][chunk % len(files)] = -1
            del self.held[column, chunk]
        return mapping

    def take_changed(self) -> list[tuple[int, int]]:
        """The column and chunk of each file that was marked as changed since the last call."""
        changed = []
        for column, files in self._files.items():
            changed += [(column, c) for c in files["chunk"][files["is_changed"] != 0].tolist() if c >= 0]
            files["is_changed"] = 0
        return changed

    def drop_all(self) -> None:
        for key in list(self.held):
            self.drop(*key)


def take_stop(table: TableState) -> tuple[int, int, int]:
    """Clears a table's stop. Returns its reason, or 0 if there was none, and its column and chunk."""
    reason, table.stop = table.stop, 0
    return reason, table.stop_column, table.stop_chunk
