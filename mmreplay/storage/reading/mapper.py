"""Decides which of a generation's files a reader has mapped."""

import mmap
from typing import Protocol

import numpy as np

from mmreplay.errors import CorruptError
from mmreplay.kernels.control import FRAMES
from mmreplay.kernels.mapping import MOST_MAPS, Mapping, Zeros
from mmreplay.kernels.tables import FileTable
from mmreplay.kernels.updates.reading import overlay_updates
from mmreplay.storage.format import sealed
from mmreplay.storage.format.commits import Extent, column_ranges
from mmreplay.storage.format.control import read_head
from mmreplay.storage.format.manifest import Manifest
from mmreplay.storage.ranges import Ranges
from mmreplay.storage.reading.files import ADVICE, Files, has_sound_rows
from mmreplay.storage.updates.files import UpdateFiles
from mmreplay.storage.updates.overlay import Overlay
from mmreplay.storage.updates.saved import Place

FEWEST_MAPS = 2048  # that a reader may keep, however many others have
_CHECKED_BYTES = 16 << 30  # that stay mapped while copying, when each file is needed only for a while


class Remote(Protocol):
    """Has the chunk files of a store whose folder has only its journals."""

    url: str
    most_bytes: int  # to keep mapped

    def map(self, partition: int, number: int, chunk: int) -> tuple[Mapping, bool]: ...


class Mapper:
    """Opens the files that kernels stop for. A `column` is numbered through all partitions.

    After a partition's own columns come two for each updated field: its pointers and its slots.
    """

    def __init__(self, manifest: Manifest, remote: Remote | None, *, checks: bool) -> None:
        """With `checks`, a file must pass its checksums before it is read."""
        self._manifest, self._remote, self.checks = manifest, remote, checks
        self._most_bytes = remote.most_bytes if remote else _CHECKED_BYTES if checks else None
        layout = manifest.layout
        files = [UpdateFiles(manifest, field) for field in manifest.updated]
        self._columns = layout.columns + [column for own in files for column in (own.pointers, own.slots)]
        self.table = FileTable(self._columns, manifest.settings.writers, layout.placements)
        for position, field in enumerate(manifest.updated):
            self.table.fields[field].pointers = len(layout.columns) + 2 * position
            self.table.fields[field].overlay = overlay_updates.address()
        self._no_pointers = Zeros(files[0].pointers.file_bytes) if files else None
        self._overlaid: set[tuple[int, int]] = set()
        self._files: dict[int, Files] = {}
        self._passing: set[tuple[int, int]] = set()  # raw files, and zeros for pointers that do not exist yet
        self._oldest: dict[int, int] = {}  # for each column, a chunk below which none is mapped

    def _files_of(self, partition: int) -> Files:
        if partition not in self._files:
            self._files[partition] = Files(self._manifest, partition)
        return self._files[partition]

    def suits(self, manifest: Manifest, checks: bool) -> bool:
        """Whether it still serves for a later manifest."""
        own = self._manifest
        is_same = (own.updated, own.settings, self.checks) == (manifest.updated, manifest.settings, checks)
        return (
            is_same
            and own.generation == manifest.generation
            and own.layout.columns == manifest.layout.columns
        )

    def split(self, column: int) -> tuple[int, int]:
        """Its partition, and its number there."""
        return divmod(column, len(self._columns))

    def open_update(self, column: int, chunk: int, overlay: Overlay) -> Mapping | None:
        """A file of pointers or of slots, or None if the column is one of the partition's own."""
        partition, number = self.split(column)
        position, is_slots = divmod(number - len(self._manifest.layout.columns), 2)
        if position < 0:
            return None
        if self.checks:
            overlay.check()
        field = self._manifest.updated[position]
        self._overlaid.add((column, chunk))
        if is_slots:
            return overlay.files[field].map_slots(chunk)
        return overlay.pointers(Place(field, partition, chunk)) or self._no_pointers

    def drop_updates(self) -> None:
        for key in self._overlaid:
            self.table.drop(*key)
        self._overlaid.clear()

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
        number = self.split(column)[1]
        if mapping is self._no_pointers or (self._columns[number].is_compressed and not is_sealed):
            self._passing.add((column, chunk))
        if number < len(self._manifest.layout.columns):
            self._oldest[column] = min(chunk, self._oldest.get(column, chunk))
        self.table.put(column, chunk, mapping, sealed=is_sealed)

    def drop_dead_files(self, heads: list[np.ndarray]) -> None:
        """Unmaps what may have been deleted, since a map keeps a file's blocks on disk."""
        for key in self._passing:
            self.table.drop(*key)
        self._passing.clear()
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
