"""A reader's picture of a store: the heads, and the files that it has mapped. It takes no lock on disk."""

import mmap
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol, TypeVar

import numpy as np

from mmreplay.errors import CorruptError, NotAStoreError
from mmreplay.storage import control, store
from mmreplay.storage.chunks import DAMAGED, TABLE_MEMBERS, ChunkTable
from mmreplay.storage.commits import Head
from mmreplay.storage.compiling import kernel
from mmreplay.storage.control import FILES, WRITERS, Control
from mmreplay.storage.files import Files
from mmreplay.storage.layout import STEP_MASK
from mmreplay.storage.manifest import METADATA, Manifest
from mmreplay.storage.mapping import Mapping, libc_function
from mmreplay.storage.native import accessor, acquire, address, get, record

MOST_MAPS = 48_000  # in a process; Linux allows 65,530 by default
FEWEST_MAPS = 2048  # that a view may keep, however many others have

VIEW = record(
    f"{TABLE_MEMBERS} parts part_count capacity total"
    " is_cold madvise page_mask wanted_start wanted_end touches advised"
)
PART = record("slot first end before priorities_from holes hole_count")
PART_BYTES = PART.itemsize
view_at, part_at = accessor(VIEW), accessor(PART)

_Result = TypeVar("_Result")


class Stale(Exception):
    """The store moved on under a read, which must start again."""


@kernel
def _read_heads(view_address: int) -> int:
    view = view_at(view_address)
    view.total = view.fault = 0
    for number in range(view.part_count):
        part = part_at(view.parts + number * PART_BYTES)
        part.end = acquire(part.slot + 8 * control.END)
        part.first = min(part.end, max(get(part.slot, control.FLOOR), part.end - view.capacity))
        part.priorities_from = get(part.slot, control.PRIORITIES_FROM)
        part.before = view.total
        view.total += part.end - part.first
    return int(view.total)


class Remote(Protocol):
    """Has the chunk files of a store whose folder has only its journals."""

    url: str
    most_bytes: int  # to keep mapped

    def map(self, partition: int, number: int, chunk: int) -> tuple[Mapping, bool]: ...


class View:
    """For one thread at a time."""

    def __init__(self, root: Path, remote: Remote | None = None) -> None:
        self._remote = remote
        self.root = root
        self.history = 0  # goes up when ids may have changed their meaning or their files
        self.is_cold = False
        self.total = 0  # of live ids, counting holes
        self.record = np.zeros(1, VIEW)
        self.address = address(self.record)
        self.standings: list[store.Standing] = []
        self._manifest_status: tuple[int, int] | None = None
        self._seen_writers = self._seen_files = self._progress = self._needed = -1
        self._unsealed: set[tuple[int, int]]
        self._vanished: tuple[int, int] | None = None
        self.manifest = Manifest.read(root)
        self._reload()
        self.refresh()

    def refresh(self) -> None:
        """Catches up with the writers."""
        words = self.words
        if words[WRITERS] != self._seen_writers or words[FILES] != self._seen_files or self._is_in_doubt:
            self._follow()
        self.total, self._progress = _read_heads(self.address), -1

    def read(self, operation: Callable[..., _Result], *arguments: Any) -> _Result:
        """Runs an operation on the newest steps, again if they were taken from under it."""
        while True:
            self.refresh()
            try:
                result = operation(*arguments)
            except Stale:
                continue
            if self.words[WRITERS] == self._seen_writers or not self._reload():
                return result

    def _follow(self) -> None:
        has_new_files = self.words[FILES] != self._seen_files
        if (
            self.words[WRITERS] != self._seen_writers
            or (has_new_files and any(not (s.is_live or s.commit.closed) for s in self.standings))
            or (self._is_in_doubt and self._has_new_manifest())
            or (not self.shared.is_shared and self.shared.has_appeared())
        ):
            self._reload()
        elif has_new_files:
            self._seen_files = self.words[FILES]
            self.drop_dead_files()

    def _stat_manifest(self) -> tuple[int, int] | None:
        try:
            status = os.stat(f"{self.root}/{METADATA}")
        except OSError:
            return None
        return status.st_ino, status.st_mtime_ns

    def _has_new_manifest(self) -> bool:
        return self._stat_manifest() != self._manifest_status

    def _reload(self) -> bool:
        """Reads the journals again. Returns whether what was read before may be void."""
        self._seen_writers = -1  # so that an interrupted reload is done again
        while True:
            status = self._stat_manifest()
            manifest = Manifest.read(self.root)
            if manifest.store_id != self.manifest.store_id:
                raise NotAStoreError(f"{self.root} was replaced by another store; open it again")
            shared = Control(manifest, writable=False)
            seen = shared.words[[WRITERS, FILES]].tolist()
            try:
                standings = [store.survey(manifest, shared, number) for number in manifest.partitions]
                break
            except CorruptError:
                if self._stat_manifest() == status:  # else that generation has just been replaced
                    raise
        is_void = self._voids(manifest, standings)
        if is_void:
            self.history += 1
            self.table, self._unsealed = ChunkTable(manifest.layout, len(standings)), set()
            self._files: dict[int, Files] = {}
            self._oldest: dict[int, int] = {}  # for each column, no chunk below this is mapped
        self._attach(manifest, shared, standings)
        self.manifest, self.standings, self._manifest_status = manifest, standings, status
        self._is_in_doubt = not shared.is_shared or bool(
            shared.words[control.GENERATION] > manifest.generation
        )
        self.drop_dead_files()
        self._seen_writers, self._seen_files = seen
        return is_void

    def _voids(self, manifest: Manifest, standings: list[store.Standing]) -> bool:
        if not self.standings or manifest.generation != self.manifest.generation:
            return True
        for old, new, end in zip(self.standings, standings, self.parts["end"], strict=True):
            reissued = set(new.commit.rollbacks) - set(old.commit.rollbacks)
            if (
                min([new.head.end, *(step for step, _ in reissued)]) < end
                or new.commit.clears != old.commit.clears
            ):
                return True
        return False

    def _attach(self, manifest: Manifest, shared: Control, standings: list[store.Standing]) -> None:
        slots, holes, parts = [], [], np.zeros(len(standings), PART)
        for number, (standing, part) in enumerate(zip(standings, parts, strict=True)):
            slot = shared.slot(number)
            if not standing.is_live:
                slot = np.zeros_like(slot)
                control.write_head(slot, standing.head, standing.commit, manifest)
            own = np.array(standing.commit.holes, np.int64)
            part["slot"], part["holes"], part["hole_count"] = address(slot), address(own), len(own)
            part["end"] = standing.head.end
            slots.append(slot)
            holes.append(own)
        self.shared, self.words, self.has_holes = shared, shared.words.data, any(map(len, holes))
        self._slots, self._holes, self.parts = slots, holes, parts
        view = self.record
        self.table.attach(view)
        view["parts"], view["part_count"] = address(self.parts), len(standings)
        view["capacity"] = manifest.settings.partition_capacity or STEP_MASK
        view["madvise"], view["page_mask"] = libc_function("madvise"), mmap.PAGESIZE - 1
        self.total = _read_heads(self.address)

    def live_ranges(self, partition: int) -> list[tuple[int, int]]:
        """The live steps of a partition, as of the last refresh."""
        first, end = int(self.parts["first"][partition]), int(self.parts["end"][partition])
        edges = [first, *np.clip(self._holes[partition].ravel(), first, end).tolist(), end]
        return [(low, high) for low, high in zip(edges[::2], edges[1::2], strict=True) if low < high]

    def set_cold(self, is_cold: bool) -> None:
        self.is_cold = self.record["is_cold"] = is_cold

    def head(self, partition: int) -> Head:
        return control.read_head(self._slots[partition], self.manifest)

    def close(self) -> None:
        for key in list(self.table.held):
            self.table.drop(*key)

    def count(self) -> int:
        if not self.has_holes:
            return self.total
        return sum(
            high - low for number in self.manifest.partitions for low, high in self.live_ranges(number)
        )

    def files(self, partition: int) -> Files:
        if partition not in self._files:
            self._files[partition] = Files(self.manifest, partition)
        return self._files[partition]

    def run(self, resumable: Callable[..., int], count: int, *arguments: Any) -> None:
        """Calls `resumable(view, *arguments, done, count)` until it returns `count` as its progress."""
        done = 0
        while (done := resumable(self.address, *arguments, done, count)) < count:
            self.resolve(done)

    def resolve(self, progress: int) -> None:
        """Maps the file that a kernel stopped for, or raises. No kernel may be running on this view.

        What was mapped since `progress` last changed stays, so that a kernel gets past any one piece of work.
        """
        state = self.record[0]
        fault, key = state["fault"], (int(state["fault_column"]), int(state["fault_chunk"]))
        state["fault"] = 0
        partition, number = divmod(key[0], len(self.manifest.layout.columns))
        files = self.files(partition)
        if fault == DAMAGED:
            if self._reload():
                raise Stale
            path = files.path(number, key[1])
            name = f"{self._remote.url}/{path.relative_to(self.root)}" if self._remote else path
            raise CorruptError(f"{name} is damaged; `mmreplay verify` names the steps")
        try:
            if self._remote:
                mapping, is_sealed = self._remote.map(partition, number, key[1])
            else:
                mapping, is_sealed = files.map(number, key[1])
        except FileNotFoundError:
            if self._reload() or self._was_evicted(partition, number, key):
                raise Stale from None
            raise CorruptError(f"{files.path(number, key[1])} is missing") from None
        if self._has_new_manifest() and self._reload():
            raise Stale
        mapping.advise(mmap.MADV_RANDOM)  # read-ahead would fetch megabytes for each row
        self._needed, self._progress = self._needed + 1 if progress == self._progress else 0, progress
        while len(Mapping.alive) > MOST_MAPS and len(self.table.held) > max(FEWEST_MAPS, self._needed):
            self.table.drop(*next(iter(self.table.held)))
        if self._remote:
            self._shrink_to(self._remote.most_bytes - mapping.size)
        if files.columns[number].is_compressed and not is_sealed:
            self._unsealed.add(key)
        self._oldest[key[0]] = min(key[1], self._oldest.get(key[0], key[1]))
        self.table.put(*key, mapping, sealed=is_sealed)

    def _shrink_to(self, most_bytes: int) -> None:
        held = self.table.held
        excess = sum(mapping.size for mapping in held.values()) - most_bytes
        while excess > 0 and len(held) > self._needed:
            key, oldest = next(iter(held.items()))
            excess -= oldest.size
            self.table.drop(*key)

    def _was_evicted(self, partition: int, number: int, key: tuple[int, int]) -> bool:
        # If a second try wants the same file, a live step refers to it after all.
        is_new, self._vanished = key != self._vanished, key
        first = self.standings[partition].commit.extents[number].first
        return is_new and key[1] < first // self.manifest.layout.columns[number].rows

    def drop_dead_files(self) -> None:
        """Unmaps what may have been deleted, since a map keeps a file's blocks on disk."""
        for key in self._unsealed:
            self.table.drop(*key)
        self._unsealed.clear()
        layout = self.manifest.layout
        for column, oldest in self._oldest.items():
            partition, number = divmod(column, len(layout.columns))
            slot = self._slots[partition]
            first = self.head(partition).first
            for position, placement in enumerate(layout.framed):
                if number in (placement.column, placement.link):
                    first = int(slot[control.FRAMES + 2 * position + 1])
                    first //= placement.geometry.lease if number == placement.link else 1
            live = first // layout.columns[number].rows
            for chunk in range(oldest, live):
                self.table.drop(column, chunk)
            self._oldest[column] = max(oldest, live)
