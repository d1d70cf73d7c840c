"""The table through which kernels find mapped files: an address is a shift and a look-up.

A kernel that needs a file which is not mapped notes it as a fault and returns. Python maps the file and
calls again, so results never depend on what happened to be mapped.
"""

from typing import Any

import numpy as np

from mmreplay.storage.compiling import inline, inner
from mmreplay.storage.layout import CODECS, PARTITION_SHIFT, STEP_MASK, Layout
from mmreplay.storage.mapping import Mapping
from mmreplay.storage.native import accessor, address, get, prefetch, put, record

UNMAPPED, DAMAGED = 1, 2  # faults

# The members that a record needs for `locate` to work on it.
TABLE_MEMBERS = "columns column_count fields field_count fault fault_column fault_chunk"

_COLUMN = record("slots mask shift row_bytes")
_SLOT = record("chunk address sealed_bytes unused")
FIELD = record(
    "column link reference paired size frame_bytes stack unit lease_shift block_shift file_shift codec"
    " margin cursor kept end room floor relation"  # the last line is the writer's
)
_COLUMN_BYTES, _SLOT_BYTES, FIELD_BYTES = _COLUMN.itemsize, _SLOT.itemsize, FIELD.itemsize
_column_at, slot_at, field_at = accessor(_COLUMN), accessor(_SLOT), accessor(FIELD)


@inline
def _column_number(table: Any, column: int, row: int) -> int:
    return (row >> PARTITION_SHIFT) * table.column_count + column


@inline
def report(table: Any, fault: int, column: int, row: int) -> None:
    if not table.fault:
        table.fault, table.fault_column = fault, _column_number(table, column, row)
        table.fault_chunk = (row & STEP_MASK) >> _column_at(table.columns + column * _COLUMN_BYTES).shift


@inline
def find_slot(table: Any, column: int, row: int) -> int:
    """The slot of the file that holds a row, or 0. Like an id, `row` has its partition in the high bits."""
    entry = _column_at(table.columns + _column_number(table, column, row) * _COLUMN_BYTES)
    chunk = (row & STEP_MASK) >> entry.shift
    slot = entry.slots + (chunk & entry.mask) * _SLOT_BYTES
    if slot_at(slot).chunk != chunk:
        report(table, UNMAPPED, column, row)
        return 0
    return slot


@inline
def locate(table: Any, column: int, row: int) -> int:
    """The address of a row in an uncompressed file, or 0."""
    slot = find_slot(table, column, row)
    if not slot:
        return 0
    entry = _column_at(table.columns + column * _COLUMN_BYTES)
    return slot_at(slot).address + (row & ((1 << entry.shift) - 1)) * entry.row_bytes


@inner
def locate_rows(table: Any, column: int, rows: int, count: int, addresses: int) -> int:
    """`locate` for many rows, which also prefetches them. A negative row gives 0. Returns a row's size."""
    entry = _column_at(table.columns + column * _COLUMN_BYTES)
    shift, row_bytes, slots, mask, partition = entry.shift, entry.row_bytes, entry.slots, entry.mask, 0
    in_file, middle, last = (1 << shift) - 1, min(row_bytes, 192) >> 1, min(row_bytes, 192) - 1
    for index in range(count):
        row, at = get(rows, index), 0
        if row >= 0:
            if row >> PARTITION_SHIFT != partition:
                entry = _column_at(table.columns + _column_number(table, column, row) * _COLUMN_BYTES)
                slots, mask, partition = entry.slots, entry.mask, row >> PARTITION_SHIFT
            chunk = (row & STEP_MASK) >> shift
            slot = slot_at(slots + (chunk & mask) * _SLOT_BYTES)
            if slot.chunk == chunk:
                at = slot.address + (row & in_file) * row_bytes
                prefetch(at)
                if last > 7:
                    prefetch(at + middle)
                    prefetch(at + last)
            else:
                report(table, UNMAPPED, column, row)
        put(addresses, index, at)
    return row_bytes


def _shift(power: int) -> int:
    return power.bit_length() - 1


def _empty_slots(count: int) -> np.ndarray:
    slots = np.zeros(count, _SLOT)
    slots["chunk"] = -1
    return slots


class ChunkTable:
    """Columns are numbered through all partitions: `partition * len(layout.columns) + column`."""

    def __init__(self, layout: Layout, partitions: int) -> None:
        self._nothing = _empty_slots(1)
        entries = [(address(self._nothing), 0, _shift(c.rows), c.row_bytes) for c in layout.columns]
        self._columns = np.tile(np.array(entries, _COLUMN), partitions)
        self._slots: dict[int, np.ndarray] = {}
        self._column_count = len(layout.columns)
        self.held: dict[tuple[int, int], Mapping] = {}  # by column and chunk, oldest first
        self.fields = np.zeros(len(layout.placements), FIELD)
        for entry, placement in zip(self.fields, layout.placements, strict=True):
            field, geometry = placement.field, placement.geometry
            entry["column"], entry["link"] = placement.column, placement.link
            entry["reference"], entry["paired"] = placement.reference, placement.is_paired
            entry["size"], entry["frame_bytes"] = field.size, field.size // geometry.stack
            entry["stack"], entry["unit"] = geometry.stack, field.dtype.itemsize * geometry.last_axis
            entry["lease_shift"], entry["block_shift"] = _shift(geometry.lease), _shift(geometry.block)
            entry["file_shift"], entry["codec"] = _shift(geometry.rows), CODECS.index(geometry.codec)
            entry["margin"] = geometry.margin

    def attach(self, table: np.ndarray) -> None:
        """Fills the TABLE_MEMBERS of a record."""
        table["columns"], table["column_count"] = address(self._columns), self._column_count
        table["fields"], table["field_count"] = address(self.fields), len(self.fields)

    # Ctrl-C strikes at calls. So each change below works everything out first, and then only assigns.

    def put(self, column: int, chunk: int, mapping: Mapping, *, sealed: bool = False) -> None:
        self.drop(column, chunk)
        slots = self._slots.get(column)
        if slots is None or slots["chunk"][chunk % len(slots)] >= 0:
            slots = self._grow(column, chunk)
        position = chunk % len(slots)
        self.held[column, chunk], slots[position] = (
            mapping,
            (chunk, mapping.address, mapping.size * sealed, 0),
        )

    def _grow(self, column: int, chunk: int) -> np.ndarray:
        old = self._slots.get(column, self._nothing)
        used = old[old["chunk"] >= 0]
        chunks = [chunk, *used["chunk"].tolist()]
        slots = _empty_slots(2 << (max(chunks) - min(chunks)).bit_length())
        slots[used["chunk"] % len(slots)] = used
        entry = (address(slots), len(slots) - 1, *self._columns[column].item()[2:])
        self._slots[column], self._columns[column] = slots, entry
        return slots

    def drop(self, column: int, chunk: int) -> Mapping | None:
        mapping = self.held.get((column, chunk))
        if mapping is not None:
            slots = self._slots[column]
            slots["chunk"][chunk % len(slots)] = -1
            del self.held[column, chunk]
        return mapping
