"""The one handle that updates a store's values."""

import contextlib
import threading
import time
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from mmreplay.errors import LockedError
from mmreplay.kernels.control import UPDATE_COUNT, UPDATE_HOST, UPDATES, WRITERS
from mmreplay.storage import generation, locking
from mmreplay.storage.format import commits
from mmreplay.storage.format.control import Control
from mmreplay.storage.reading.view import View
from mmreplay.storage.updates import saved
from mmreplay.storage.updates.files import folder_of
from mmreplay.storage.updates.overlay import Overlay
from mmreplay.storage.updates.pool import Pool
from mmreplay.storage.updates.saved import Patch, Saved
from mmreplay.system import disk


class Updater:
    """Whoever uses the view calls its methods, apart from `save`, which another thread may run meanwhile."""

    def __init__(self, view: View) -> None:
        """Takes the lock, and goes back to the last commit of any earlier owner."""
        self._view, self._pools = view, dict[int, Pool]()
        self._patches: list[Patch] = []  # that are frozen, and not yet durable
        self._leaving: list[tuple[Pool, np.ndarray]] = []  # slots that are free once those are
        self._saver: int | None = None  # the thread that is between `stage` and the end of `save`
        with contextlib.ExitStack() as locks:
            with locking.gate(view.root):
                self.lock = locks.enter_context(locking.updates_lock(view.root))
            with locking.notes_lock(view.root):  # a checkpoint may be reading the last owner's files
                locking.settle(view.root)
                self._take_over()
                self._live = locks.enter_context(locking.live_lock(view.root, "updates"))
                self._announce()
            locks.pop_all()

    def _take_over(self) -> None:
        self._view.read(self._look)
        self.manifest = manifest = self._view.manifest
        self._shared, folder = Control(manifest, writable=True), folder_of(manifest)
        self._announce()
        if manifest.updated:
            found = Overlay(manifest, self._shared, self._commits, self._ends).saved
            patches, self._floors = [found.merged(place) for place in found.places], found.floors
        else:
            disk.remove_tree(folder)
            patches, self._floors = [], [0] * len(manifest.partitions)
        disk.make_folder(folder)
        self._remove_pointers(folder)
        # The last owner's last entry may be in the page cache alone, and the slots it freed are used again.
        self._journal = manifest.journal("updates")
        self._journal.write(saved.encode(manifest, patches, self._commits, self._floors), whole=True)
        self._is_due = False
        self._add_pools(manifest.updated)
        self._shared.words[UPDATE_HOST] = self._shared.signature(manifest)

    def _look(self) -> None:
        """Notes which steps the ids named at the last read, and so at the last update."""
        view = self._view
        self._commits, self._ends = [own.commit for own in view.standings], view.parts["end"].tolist()

    def _announce(self) -> None:
        """Makes every read that is under way start again, with the pointers as they are now."""
        self._shared.announce(UPDATES)
        self._shared.announce(WRITERS)

    @staticmethod
    def _remove_pointers(folder: Path) -> None:
        for path in list(folder.glob("pointers.*")):
            disk.remove(path)

    def _add_pools(self, fields: Iterable[int]) -> None:
        found = Saved(self.manifest, self._commits, self._ends)
        for field in fields:
            self._pools[field] = Pool(self.manifest, self._shared, field, found, self._await_commit)

    def has(self, fields: Iterable[int]) -> bool:
        return all(field in self._pools for field in fields)

    def admit(self, fields: Iterable[int]) -> None:
        """Makes the manifest name these fields as updated, before any of their values is."""
        new = set(fields) - self._pools.keys()
        generation.amend(
            self._view.root, lambda old: replace(old, updated=tuple(sorted({*old.updated, *new})))
        )
        self._add_pools(new)

    def write(self, ids: np.ndarray, values: dict[int, np.ndarray]) -> int:
        """For `View.read`. Returns how many ids were skipped because their step is gone."""
        try:
            return max(self._pools[field].write(self._view, ids, rows) for field, rows in values.items())
        finally:
            self._shared.words[UPDATE_COUNT] += 1

    def _await_commit(self) -> bool:
        has_waited = False
        while self._saver not in (None, threading.get_ident()):
            has_waited = True
            time.sleep(0.001)
        return has_waited

    def stage(self) -> None:
        """Settles what the next `save` makes durable, which must follow on this thread."""
        self._look()
        for pool in self._pools.values():
            patches, retired = pool.freeze()
            self._patches += patches
            self._leaving.append((pool, retired))
        self._forget_evicted()
        self._saver = threading.get_ident()

    def _forget_evicted(self) -> None:
        rows, firsts = self.manifest.layout.step_rows, self._view.parts["first"].tolist()
        places = [(pool, place) for pool in self._pools.values() for place in pool.places()]
        evicting = {place.partition for _, place in places if place.chunk < firsts[place.partition] // rows}
        if not evicting:
            return
        with contextlib.suppress(LockedError), locking.notes_lock(self._view.root, wait=False):
            for partition in evicting:
                journal = self.manifest.journal("commits", partition)
                floor = commits.read(journal, self.manifest.layout).head.first // rows
                # Its writer may not have synced it yet, and then a power cut would bring the steps back.
                disk.sync(journal.path)
                disk.sync(journal.path.parent)
                self._floors[partition] = max(floor, self._floors[partition])
            dead = [(pool, place) for pool, place in places if place.chunk < self._floors[place.partition]]
            if dead:
                self._announce()
            for pool, place in dead:
                self._leaving.append((pool, pool.forget(place)))
                self._is_due = True
                disk.remove(pool.files.pointers_path(place.partition, place.chunk))

    def save(self) -> None:
        """Syncs the slots, then the entry that names them, and only then frees those that it replaces."""
        try:
            if self._patches or self._is_due:
                self._write_entry(self._synced(self._patches))
            self._patches, self._is_due = [], False
            while self._leaving:
                pool, slots = self._leaving.pop()
                if len(slots):
                    pool.released.append(slots)
        finally:
            self._saver = None

    def _synced(self, patches: list[Patch]) -> list[Patch]:
        """The patches with their checksums, once their slots are durable."""
        summed, paths = [], set[Path]()
        for patch in patches:
            files = self._pools[patch.place.field].files
            if files.has_slots:
                patch = patch._replace(sums=files.sums(patch.slots))
                paths.update(map(files.slots_path, np.unique(patch.slots // files.slots.rows).tolist()))
            summed.append(patch)
        for path in sorted(paths):
            disk.sync(path)  # or the entry would name lost values
        if paths:
            disk.sync(folder_of(self.manifest))  # or a new file could lose its name
        return summed

    def _write_entry(self, patches: list[Patch]) -> None:
        entry = saved.encode(self.manifest, patches, self._commits, self._floors)
        if whole := self._journal.is_due(entry.blob_size):
            found = Saved(self.manifest, self._commits, self._ends)
            for patch in patches:
                found.add(patch, self._ends[patch.place.partition])
            kept = [found.merged(p) for p in found.places if p.chunk >= self._floors[p.partition]]
            entry = saved.encode(self.manifest, kept, self._commits, self._floors)
        self._journal.write(entry, whole=whole)

    def finish(self) -> None:
        """Leaves readers with the last commit, but keeps `lock`."""
        self._live.release()
        self._announce()
        for pool in self._pools.values():
            pool.close()
        with contextlib.suppress(OSError):  # the next owner clears them anyway
            self._remove_pointers(folder_of(self.manifest))
