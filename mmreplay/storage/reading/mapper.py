"""Decides which of a generation's files a reader has mapped."""

import mmap
from typing import Protocol

import numpy as np

from mmreplay.errors import CorruptError
from mmreplay.kernels.control import FRAMES
from mmreplay.kernels.mapping import Mapping
from mmreplay.kernels.tables import FileTable
from mmreplay.storage.format import sealed
from mmreplay.storage.format.commits import Extent, column_ranges
from mmreplay.storage.format.control import read_head
from mmreplay.storage.format.manifest import Manifest
from mmreplay.storage.ranges import Ranges
from mmreplay.storage.reading.files import ADVICE, Files, has_sound_rows

MOST_MAPS = 48_000  # in a process; Linux allows 65,530 by default
FEWEST_MAPS = 2048  # that a reader may keep, however many others have
_CHECKED_BYTES = 16 << 30  # that stay mapped while copying, when each file is needed only for a while


class Remote(Protocol):
    """Has the chunk files of a store whose folder has only its journals."""

    url: str
    most_bytes: int  # to keep mapped

    def map(self, partition: int, number: int, chunk: int) -> tuple[Mapping, bool]: ...


class Mapper:
    """Opens the files that kernels stop for. A `column` is numbered through all partitions."""

    def __init__(self, manifest: Manifest, remote: Remote | None, *, checks: bool) -> None:
        """With `checks`, a file must pass its checksums before it is read."""
        self._manifest, self._remote, self.checks = manifest, remote, checks
        self._most_bytes = remote.most_bytes if remote else _CHECKED_BYTES if checks else None
        self._columns = manifest.layout.columns
        self.table = FileTable(manifest.layout, manifest.settings.writers)
        self._files: dict[int, Files] = {}
        self._raw: set[tuple[int, int]] = set()  # files that will be deleted once they are sealed
        self._oldest: dict[int, int] = {}  # for each column, a chunk below which none is mapped

    def _files_of(self, partition: int) -> Files:
        if partition not in self._files:
            self._files[partition] = Files(self._manifest, partition)
        return self._files[partition]

    def name(self, column: int, chunk: int, *, is_sealed: bool = True) -> str:
        """A file's path or address, for messages."""
        partition, number = divmod(column, len(self._columns))
        files = self._files_of(partition)
        path = files.path(number, chunk) if is_sealed else files.plain_path(number, chunk)
        return f"{self._remote.url}/{path.relative_to(self._manifest.root)}" if self._remote else str(path)

    def open(self, column: int, chunk: int, extent: Extent) -> tuple[Mapping, bool]:
        """A file, and whether it is sealed. Raises FileNotFoundError."""
        partition, number = divmod(column, len(self._columns))
        if self._remote:
            mapping, is_sealed = self._remote.map(partition, number, chunk)
        else:
            mapping, is_sealed = self._files_of(partition).map(number, chunk)
        if self.checks and not (
            sealed.has_sound_index(self._columns[number], mapping.bytes())  # blocks are checked when decoded
            if is_sealed
            else has_sound_rows(self._columns[number], mapping.bytes(), chunk, extent)
        ):
            raise CorruptError(
                f"{self.name(column, chunk, is_sealed=is_sealed)} fails its checksums; {ADVICE}"
            )
        return mapping, is_sealed

    def keep(self, column: int, chunk: int, mapping: Mapping, is_sealed: bool, needed: int) -> None:
        """Gives a file to the kernels. Older ones may go to make room, but not the newest `needed`."""
        mapping.advise(mmap.MADV_RANDOM)  # read-ahead would fetch megabytes for each row
        held = self.table.held
        while len(Mapping.alive) > MOST_MAPS and len(held) > max(FEWEST_MAPS, needed):
            self.table.drop(*next(iter(held)))
        if self._most_bytes is not None:
            excess = sum(other.size for other in held.values()) + mapping.size - self._most_bytes
            while excess > 0 and len(held) > needed:
                key, oldest = next(iter(held.items()))
                excess -= oldest.size
                self.table.drop(*key)
        if self._columns[column % len(self._columns)].is_compressed and not is_sealed:
            self._raw.add((column, chunk))
        self._oldest[column] = min(chunk, self._oldest.get(column, chunk))
        self.table.put(column, chunk, mapping, sealed=is_sealed)

    def drop_dead_files(self, heads: list[np.ndarray]) -> None:
        """Unmaps what may have been deleted, since a map keeps a file's blocks on disk."""
        for key in self._raw:
            self.table.drop(*key)
        self._raw.clear()
        ranges: dict[int, Ranges] = {}
        for column, oldest in self._oldest.items():
            partition, number = divmod(column, len(self._columns))
            if partition not in ranges:
                words, layout = heads[partition], self._manifest.layout
                first_frames = words[FRAMES + 1 :: 2][: len(layout.framed)].tolist()
                ranges[partition] = column_ranges(layout, read_head(words, self._manifest), first_frames)
            live = ranges[partition][number][0] // self._columns[number].rows
            for chunk in range(oldest, live):
                self.table.drop(column, chunk)
            self._oldest[column] = max(oldest, live)
