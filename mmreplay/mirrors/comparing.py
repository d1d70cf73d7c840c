"""Whether two copies of a store hold the same values under the same ids, however each was compressed."""

import functools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from mmreplay.errors import CorruptError
from mmreplay.layout.rows import PRIORITY, STEPS
from mmreplay.mirrors.folders import Folder
from mmreplay.mirrors.inventory import Changed, Inventory, chunk_name, scratch
from mmreplay.storage.format import sealed
from mmreplay.storage.ranges import Ranges, numbers_in
from mmreplay.storage.reading.files import Files, frame_rows, has_sound_rows, needed_ranges, step_rows


class _Copy(Files):
    """One partition's files, wherever they lie. A file that a folder has too is read from there."""

    def __init__(self, inventory: Inventory, other: Inventory, partition: int) -> None:
        self.manifest, last = inventory.standing()
        super().__init__(self.manifest, partition)
        self.commit, self._partition = last[partition], partition
        self._inventory, self._other = inventory, other
        self._recent = functools.lru_cache(4)(self._read)

    def _name(self, number: int, chunk: int) -> str:
        column = self.columns[number]
        name = chunk_name(self._partition, column, chunk)
        if name in self._inventory.items:
            return name
        return f"{self._partition}/{column.name}/{column.plain_key(chunk)}"

    def digest(self, number: int, chunk: int) -> str | None:
        item = self._inventory.items.get(self._name(number, chunk))
        return item.digest if item else None

    def is_lost(self, number: int, chunk: int) -> bool:
        if self.digest(number, chunk) is None:
            return True
        try:
            self.plain_bytes(number, chunk)
        except (Changed, CorruptError):  # nobody writes to a sync's destination, so a change is damage too
            return True
        return False

    def plain_bytes(self, number: int, chunk: int) -> np.ndarray:
        return self._recent(number, chunk)

    def _read(self, number: int, chunk: int) -> np.ndarray:
        column, name = self.columns[number], self._name(number, chunk)
        twin = self._other.items.get(name) if isinstance(self._other, Folder) else None
        holder = self._other if twin and twin.digest == self.digest(number, chunk) else self._inventory
        if name.endswith(column.plain_key(chunk)):
            data, extent = np.frombuffer(holder.read(name), np.uint8), self.commit.extents[number]
            is_sound = len(data) == column.file_bytes and has_sound_rows(column, data, chunk, extent)
        else:
            with scratch() as folder:
                holder.fetch(name, folder / "sealed")
                data, _, is_sound = sealed.decode(column, folder / "sealed")
        if not is_sound:
            raise CorruptError(f"{holder.location}/{name} fails its checksums")
        return data


def agree(dest: Inventory, origin: Inventory, partition: int, steps: Ranges) -> bool:
    """In steps that both have. A file that `dest` has lost counts as equal: replacing it costs nothing."""
    theirs, ours = _Copy(dest, origin, partition), _Copy(origin, dest, partition)
    if [replace(c, codec="") for c in theirs.columns] != [replace(c, codec="") for c in ours.columns]:
        return False  # their extras differ, or one was written anew for a larger capacity
    for number, rows in _rows_in_use(ours, steps):
        for chunk, _, positions in ours.by_chunk(number, rows):
            if theirs.digest(number, chunk) == ours.digest(number, chunk) or theirs.is_lost(number, chunk):
                continue
            one, other = (copy.rows(number, chunk)[positions] for copy in (theirs, ours))
            if one.tobytes() != other.tobytes():
                return False
    return True


def _rows_in_use(copy: _Copy, ranges: Ranges) -> Iterator[tuple[int, np.ndarray]]:
    """By column. Other rows may differ, since the frames of later steps fill the same files."""
    priorities_from = copy.commit.head.priorities_from
    for ids, steps in step_rows(copy, ranges):
        yield STEPS, ids
        yield PRIORITY, ids[(ids >= priorities_from) & (priorities_from >= 0)]
        for placement in copy.manifest.layout.placements:
            if not placement.geometry.framed:
                yield placement.column, ids
                continue
            extent = copy.commit.extents[placement.link]
            known = [(extent.first, extent.end)]
            links = frame_rows(copy, placement, steps, known)[1]
            yield placement.link, np.unique(links[links >= 0])
            yield placement.column, numbers_in(needed_ranges(copy, placement, steps, known))
