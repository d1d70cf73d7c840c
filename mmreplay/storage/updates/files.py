"""The files of one updated field: a pointer for each step, and a pool of slots with the values."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from mmreplay.errors import CorruptError
from mmreplay.kernels.checksums import row_sums
from mmreplay.kernels.mapping import Mapping
from mmreplay.layout.columns import KINDS, Column, power_below
from mmreplay.layout.rows import SMALL_BYTES
from mmreplay.storage.format.manifest import JOURNAL, Manifest

_FILE_BYTES = 16 << 20
_MOST_MAPS = 2048


def folder_of(manifest: Manifest) -> Path:
    """It lies in a partition, so that it goes with its generation."""
    return manifest.folder(0) / JOURNAL / "values"


class UpdateFiles:
    """For one thread at a time."""

    def __init__(self, manifest: Manifest, field: int) -> None:
        self._folder, self._field, self._maps = folder_of(manifest), field, dict[int, np.ndarray]()
        size, steps = manifest.layout.placements[field].field.size, manifest.layout.step_rows
        self.pointers = Column("pointers", KINDS["values"], np.dtype("int64"), (), steps)
        rows = min(steps, power_below(_FILE_BYTES // size))
        self.slots = Column("slots", KINDS["values"], np.dtype("uint8"), (size,), rows)
        self.has_slots = size > SMALL_BYTES

    def pointers_path(self, partition: int, chunk: int) -> Path:
        return self._folder / f"pointers.{self._field}.{partition}.{chunk}"

    def slots_path(self, chunk: int) -> Path:
        return self._folder / f"slots.{self._field}.{chunk}"

    def map_slots(self, chunk: int, *, writable: bool = False) -> Mapping:
        try:
            return Mapping(self.slots_path(chunk), self.slots.file_bytes, writable=writable)
        except FileNotFoundError:
            raise CorruptError(f"{self.slots_path(chunk)} is missing") from None

    def _rows(self, chunk: int) -> np.ndarray:
        if chunk not in self._maps:
            if len(self._maps) >= _MOST_MAPS:
                self._maps.clear()
            data = self.map_slots(chunk).bytes()[: self.slots.file_bytes]
            self._maps[chunk] = data.reshape(self.slots.rows, -1)
        return self._maps[chunk]

    def by_chunk(self, slots: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """Each file that holds some of the slots, and where those are among them."""
        order = np.argsort(slots)
        chunks = slots[order] // self.slots.rows
        starts = np.flatnonzero(np.diff(chunks.astype(np.int64), prepend=-1))
        return zip(chunks[starts].tolist(), np.split(order, starts[1:]), strict=False)

    def values(self, slots: np.ndarray) -> np.ndarray:
        """The bytes in these slots, with a row for each. A small value stands in place of its slot."""
        if not self.has_slots:
            return slots.astype(np.uint32).view(np.uint8).reshape(-1, 4)[:, : self.slots.row_bytes]
        values = np.empty((len(slots), self.slots.row_bytes), np.uint8)
        for chunk, places in self.by_chunk(slots):
            values[places] = self._rows(chunk)[slots[places] % self.slots.rows]
        return values

    def sums(self, slots: np.ndarray) -> np.ndarray:
        """The checksum of each slot."""
        sums = np.empty(len(slots), np.uint32)
        for chunk, places in self.by_chunk(slots):
            sums[places] = row_sums(self._rows(chunk), slots[places] % self.slots.rows)
        return sums
