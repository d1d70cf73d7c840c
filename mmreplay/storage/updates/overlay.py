"""The updated values that a reader sees over the columns."""

import contextlib
import functools
from collections.abc import Sequence

import numpy as np

from mmreplay.errors import CorruptError
from mmreplay.kernels.control import UPDATE_HOST, UPDATES
from mmreplay.kernels.mapping import Mapping, Zeros
from mmreplay.layout.rows import SLOT_MASK
from mmreplay.storage.format.commits import Commit
from mmreplay.storage.format.control import Control
from mmreplay.storage.format.manifest import Manifest
from mmreplay.storage.locking import live_lock_path
from mmreplay.storage.updates import damage
from mmreplay.storage.updates.files import UpdateFiles
from mmreplay.storage.updates.saved import Place, Saved
from mmreplay.system.locks import is_held


class Overlay:
    """It follows the owner's pointers while that lives on this host, and otherwise the committed ones.

    What was read through it counts only if it is not outdated afterwards.
    """

    def __init__(
        self, manifest: Manifest, shared: Control, commits: Sequence[Commit], ends: Sequence[int]
    ) -> None:
        self._manifest, self._shared, self._commits, self._ends = manifest, shared, commits, ends
        self._seen = int(shared.words[UPDATES])
        self.files = {field: UpdateFiles(manifest, field) for field in manifest.updated}
        is_signed = manifest.updated and shared.words[UPDATE_HOST] == shared.signature(manifest)
        self._is_live = bool(is_signed) and is_held(live_lock_path(manifest.root, "updates"))
        self._is_checked = False

    def is_outdated(self) -> bool:
        """Whether slots or files that its pointers name may have been given up."""
        return bool(self._shared.words[UPDATES] != self._seen)

    def renewed(self) -> "Overlay":
        return Overlay(self._manifest, self._shared, self._commits, self._ends)

    def load(self) -> Saved:
        return Saved(self._manifest, self._commits, self._ends)

    def check(self) -> None:
        """Raises CorruptError if a committed value is damaged."""
        if self.files and not self._is_checked:
            damage.check(self._manifest, self._commits, self.load)
            self._is_checked = True

    @functools.cached_property
    def saved(self) -> Saved:
        saved = self.load()
        if saved.is_copy:  # its slots may have been copied at another time than its journal
            self.check()
        return saved

    def pointers(self, place: Place) -> Mapping | None:
        """None if no step there was updated."""
        files = self.files[place.field]
        if self._is_live:
            # A file that is still short has no pointer yet, and will be announced.
            with contextlib.suppress(FileNotFoundError, CorruptError):
                return Mapping(files.pointers_path(place.partition, place.chunk), files.pointers.file_bytes)
        elif self.saved.has(place):
            memory = Zeros(files.pointers.file_bytes)
            self.saved.fill(place, memory.bytes().view(np.int64))
            return memory
        return None

    def values(self, field: int, words: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """The bytes of the values at some positions of a place's pointers, each of them whole."""
        files, before = self.files[field], words[positions]
        values = files.values(before & SLOT_MASK)
        while len(changed := np.flatnonzero((now := words[positions]) != before)):
            values[changed], before = files.values(now[changed] & SLOT_MASK), now
        return values
