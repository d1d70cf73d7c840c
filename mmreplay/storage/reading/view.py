"""A reader's picture of a store. It follows the writers through the control file, without a lock."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from mmreplay.errors import CorruptError, NotAStoreError
from mmreplay.kernels.control import FILES, GENERATION, UPDATE_COUNT, UPDATES, WRITERS
from mmreplay.kernels.mapping import Mapping
from mmreplay.kernels.reading.live import LiveSteps
from mmreplay.kernels.tables import DAMAGED, take_stop
from mmreplay.layout.rows import STEP_MASK
from mmreplay.storage.format.commits import Extent, Head
from mmreplay.storage.format.control import Control, read_head, write_head
from mmreplay.storage.format.manifest import METADATA, Manifest
from mmreplay.storage.reading.mapper import Mapper, Remote
from mmreplay.storage.recovery.survey import Standing, is_copy, survey
from mmreplay.storage.updates.overlay import Overlay

_Result = TypeVar("_Result")


class _Stale(Exception):
    """The store moved on under a read, which must start again."""


class View(LiveSteps):
    """The live steps and mapped files of one handle. For one thread at a time."""

    mapper: Mapper
    overlay: Overlay

    def __init__(self, root: Path, remote: Remote | None = None) -> None:
        super().__init__()
        self.root, self._remote = root, remote
        self.history = 0  # goes up when ids may have changed their meaning
        self.standings: list[Standing] = []
        self.deletions = 0  # goes up when steps were deleted
        self._checks = False
        self._manifest_status: tuple[int, int] | None = None
        self._seen_writers = self._seen_files = self._seen_updates = -1
        self._progress = self._needed = -1  # where a kernel last stopped, and how many files it needs there
        self._vanished: tuple[int, int] | None = None  # the column and chunk last found missing
        self.manifest = Manifest.read(root)
        self._reload()

    def read(self, operation: Callable[..., _Result], *arguments: Any) -> _Result:
        """Runs an operation on the newest steps, and again if they were evicted or replaced meanwhile."""
        while True:
            words = self.words
            if words[WRITERS] != self._seen_writers or words[FILES] != self._seen_files or self._is_in_doubt:
                self._follow()
            self.read_heads()
            self._progress = -1
            try:
                result = operation(*arguments)
            except _Stale:
                continue
            if self.words[WRITERS] == self._seen_writers or not self._reload():
                return result

    def head(self, partition: int) -> Head:
        return read_head(self.heads[partition], self.manifest)

    def updates(self) -> tuple[int, int]:
        """Changes whenever a value is updated, in any process."""
        return self.words[UPDATES], self.words[UPDATE_COUNT]

    def check_reads(self) -> None:
        """From now on each file must pass its checksums. Otherwise uncompressed ones are trusted."""
        if not self._checks:
            self._seen_writers, self._checks = -1, True
            self._reload()

    def drop_dead_files(self) -> None:
        self.mapper.drop_dead_files(self.heads)

    def close(self) -> None:
        """Unmaps every file. A later read maps what it needs again."""
        self.mapper.table.drop_all()
        self.overlay, self._seen_writers = self.overlay.renewed(), -1  # it holds maps too

    def _follow(self) -> None:
        """Catches up with what the control file has announced."""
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
            seen = shared.words[[WRITERS, FILES, UPDATES]].tolist()
            if self._stat_manifest() != status:
                continue  # the words may already announce a manifest that was not read, with updated fields
            try:
                standings = [survey(manifest, shared, number) for number in manifest.partitions]
                break
            except CorruptError:
                if self._stat_manifest() == status:  # else that generation has just been replaced
                    raise
        is_void = self._voids(manifest, standings)
        self.history += is_void
        if is_void := is_void or not self.mapper.suits(manifest, self._checks):  # kernels know its numbers
            self.mapper = Mapper(manifest, self._remote, checks=self._checks)
        commits = [standing.commit for standing in standings]
        self.mapper.drop_updates()
        ends = [STEP_MASK if standing.is_live else standing.head.end for standing in standings]
        self.overlay = Overlay(manifest, shared, commits, ends)
        is_void |= seen[2] != self._seen_updates
        self.deletions = sum(commit.deletions.count for commit in commits)
        heads = [_head_words(manifest, shared, number, own) for number, own in enumerate(standings)]
        holes, splits = [commit.holes for commit in commits], [commit.deletions.splits for commit in commits]
        self.attach(
            self.mapper.table, heads, holes, splits, manifest.settings.partition_capacity or STEP_MASK
        )
        self.shared, self.words = shared, shared.words.data
        self.manifest, self.standings, self._manifest_status = manifest, standings, status
        # In these two cases no word will announce the next manifest, so each read must look for it.
        self._is_in_doubt = not shared.is_shared or bool(shared.words[GENERATION] > manifest.generation)
        self.drop_dead_files()
        self._seen_writers, self._seen_files, self._seen_updates = seen
        return is_void

    def _voids(self, manifest: Manifest, standings: list[Standing]) -> bool:
        """Whether ids that this view has seen may name other steps or priorities now."""
        if not self.standings or not (
            manifest.generation == self.manifest.generation or self._is_fold(manifest, standings)
        ):
            return True
        for old, new, seen_end in zip(self.standings, standings, self.parts["end"], strict=True):
            reissued = [step for step, _ in set(new.commit.rollbacks) - set(old.commit.rollbacks)]
            if min([new.head.end, *reissued]) < seen_end or new.commit.clears != old.commit.clears:
                return True
        return False

    def _is_fold(self, manifest: Manifest, standings: list[Standing]) -> bool:
        """Whether the new generation only has the updates written in, as it does once their owner closes."""
        old = self.manifest
        is_next = bool(old.updated) and (manifest.generation, manifest.folds) == (
            old.generation + 1,
            old.folds + 1,
        )
        is_alike = (manifest.restores, manifest.layout.columns) == (old.restores, old.layout.columns)
        return is_next and is_alike and not any(is_copy(own.commit, own.journal) for own in standings)

    def resolve(self, progress: int) -> None:
        """Maps the file that a kernel stopped for, or raises.

        The files that were mapped since `progress` last changed are kept, so that a kernel gets past any one
        piece of work, however many files that needs.
        """
        reason, column, chunk = take_stop(self.state)
        if reason == DAMAGED:
            if self._reload():
                raise _Stale
            raise CorruptError(
                f"{self.mapper.name(column, chunk)} is damaged; `mmreplay verify` names the steps"
            )
        try:
            mapping, is_sealed = self._open(column, chunk)
        except FileNotFoundError:
            if self._reload() or self._was_evicted(column, chunk):
                raise _Stale from None
            raise CorruptError(f"{self.mapper.name(column, chunk)} is missing") from None
        if self._has_new_manifest():
            self._reload()  # even one that voids nothing may take steps from windows that were chosen
            raise _Stale
        self._needed, self._progress = self._needed + 1 if progress == self._progress else 0, progress
        self.mapper.keep(column, chunk, mapping, is_sealed, self._needed)

    def _open(self, column: int, chunk: int) -> tuple[Mapping, bool]:
        try:
            mapping = self.mapper.open_update(column, chunk, self.overlay)
        except (CorruptError, FileNotFoundError) as error:
            if self._reload():
                raise _Stale from None
            raise CorruptError(str(error)) from None
        return (mapping, False) if mapping else self.mapper.open(column, chunk, self._extent(column))

    def _extent(self, column: int) -> Extent:
        partition, number = self.mapper.split(column)
        return self.standings[partition].commit.extents[number]

    def _was_evicted(self, column: int, chunk: int) -> bool:
        # If a second try wants the same file, a live step refers to it after all.
        is_new, self._vanished = (column, chunk) != self._vanished, (column, chunk)
        columns = self.manifest.layout.columns
        return is_new and chunk < self._extent(column).first // columns[self.mapper.split(column)[1]].rows


def _head_words(manifest: Manifest, shared: Control, partition: int, standing: Standing) -> np.ndarray:
    """The words in the control file while a writer moves them, and otherwise a private copy."""
    words = shared.head_words(partition)
    if not standing.is_live:
        words = np.zeros_like(words)
        write_head(words, standing.head, standing.commit, manifest)
    return words
