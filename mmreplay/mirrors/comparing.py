"""Whether two copies of a store hold the same values under the same ids, however each was compressed."""

import functools
from collections.abc import Iterator

import numpy as np

from mmreplay.errors import CorruptError
from mmreplay.layout.rows import PRIORITY, STEPS
from mmreplay.mirrors import soundness
from mmreplay.mirrors.folders import Folder
from mmreplay.mirrors.inventory import Inventory, chunk_name, scratch
from mmreplay.storage.format import sealed
from mmreplay.storage.ranges import Ranges
from mmreplay.storage.reading.files import Files, frame_rows, step_rows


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
        if isinstance(self._inventory, Folder):
            is_listed = chunk in self.columns[number].chunks(0, self.commit.extents[number].end)
            return is_listed and soundness.is_damaged(
                self.manifest, self._partition, self.commit, number, chunk
            )
        try:
            self.plain_bytes(number, chunk)
        except CorruptError:
            return True
        return False

    def plain_bytes(self, number: int, chunk: int) -> np.ndarray:
        return self._recent(number, chunk)

    def _read(self, number: int, chunk: int) -> np.ndarray:
        column, name = self.columns[number], self._name(number, chunk)
        twin = self._other.items.get(name) if isinstance(self._other, Folder) else None
        data = (self._other if twin and twin.digest == self.digest(number, chunk) else self._inventory).read(
            name
        )
        if not name.endswith(column.plain_key(chunk)):
            with scratch() as folder:
                (folder / "shard").write_bytes(data)
                return sealed.decode(column, folder / "shard")[0]
        if len(data) != column.file_bytes:
            raise CorruptError(f"{self._inventory.location}/{name} has {len(data):,} bytes")
        return np.frombuffer(data, np.uint8)


def agree(dest: Inventory, origin: Inventory, partition: int, steps: Ranges) -> bool:
    """Both have these steps. A file that `dest` has lost counts as equal: replacing it costs nothing."""
    theirs, ours = _Copy(dest, origin, partition), _Copy(origin, dest, partition)
    for number, rows in _rows_in_use(ours, steps):
        for chunk, _, positions in ours.by_chunk(number, rows):
            if theirs.digest(number, chunk) != ours.digest(number, chunk) and not theirs.is_lost(
                number, chunk
            ):
                one, other = (copy.rows(number, chunk)[positions] for copy in (theirs, ours))
                if one.tobytes() != other.tobytes():
                    return False
    return True


def _rows_in_use(copy: _Copy, ranges: Ranges) -> Iterator[tuple[int, np.ndarray]]:
    """By column. Other rows may differ, since the frames of later steps fill the same files."""
    priorities_from = copy.commit.head.priorities_from
    for start, steps in step_rows(copy, ranges):
        ids = np.arange(start, start + len(steps))
        yield STEPS, ids
        yield PRIORITY, ids[(ids >= priorities_from) & (priorities_from >= 0)]
        for placement in copy.manifest.layout.placements:
            if not placement.geometry.framed:
                yield placement.column, ids
                continue
            extent = copy.commit.extents[placement.link]
            frames, links = frame_rows(copy, placement, steps, [(extent.first, extent.end)])
            yield placement.link, np.unique(links[links >= 0])
            yield placement.column, np.unique(frames)
