"""One updated field, as the owner of the updates keeps it."""

import mmap
from collections import deque
from collections.abc import Callable

import numpy as np

from mmreplay.errors import SchemaError
from mmreplay.kernels.control import FILES
from mmreplay.kernels.mapping import MOST_MAPS, Mapping
from mmreplay.kernels.reading.live import LiveSteps
from mmreplay.kernels.tables import take_stop
from mmreplay.kernels.updates.writing import POINTERS, SLOTS, Slots
from mmreplay.layout.rows import SLOT_MASK, UNSAVED
from mmreplay.storage.format.control import Control
from mmreplay.storage.format.manifest import Manifest
from mmreplay.storage.updates.files import UpdateFiles
from mmreplay.storage.updates.saved import Patch, Place, Saved
from mmreplay.system import disk

_COLUMNS = 2  # in the table, for each partition
_NO_SLOTS = np.zeros(0, np.uint32)


class Pool:
    """For one thread at a time, apart from `files` and `released`, which belong to whoever commits."""

    def __init__(
        self, manifest: Manifest, shared: Control, field: int, saved: Saved, await_commit: Callable[[], bool]
    ) -> None:
        """Writes the committed pointers to new files. `await_commit` returns whether one was running."""
        self._shared, self._field, self._await_commit = shared, field, await_commit
        self.files = files = UpdateFiles(manifest, field)
        self.released: deque[np.ndarray] = deque()  # slots that no commit names any more
        places = [place for place in saved.places if place.field == field]
        used = np.concatenate([_NO_SLOTS, *(saved.merged(p).slots for p in places if files.has_slots)])
        self._slots = Slots([files.pointers, files.slots], manifest.settings.writers, used)
        self._state, self._table = self._slots.state, self._slots.table
        self._whole_files = -(-self._state.fresh // files.slots.rows)
        for place in places:
            saved.fill(place, self._add_pointers(place.partition, place.chunk).bytes().view(np.int64))

    def write(self, view: LiveSteps, ids: np.ndarray, values: np.ndarray) -> int:
        """Returns how many ids were skipped because their step is gone."""
        self._take_released()
        return self._slots.write(view, ids, values, self._make_room)

    def _take_released(self) -> None:
        while self.released:
            self._slots.set_free(self.released.popleft())

    def _make_room(self) -> None:
        state, rows = self._state, self.files.slots.rows
        reason, column, chunk = take_stop(state)
        if reason and column % _COLUMNS == POINTERS:
            self._add_pointers(column // _COLUMNS, chunk)
        elif reason:
            self._map_slots(chunk)
        # A step may have a committed value and a newer one. A third would only last until the commit ends.
        elif self.released or (state.room > 2 * state.used and self._await_commit()):
            self._take_released()
        elif state.room + rows > SLOT_MASK:
            raise SchemaError("too many steps were updated for one opening; close the store to fold them in")
        else:
            self._slots.widen(state.room + rows - state.room % rows)

    def _add_pointers(self, partition: int, chunk: int) -> Mapping:
        path, size = self.files.pointers_path(partition, chunk), self.files.pointers.file_bytes
        disk.allocate(path, size)
        mapping = Mapping(path, size, writable=True)
        mapping.prefer_huge_pages()
        self._shared.announce(FILES)  # readers have taken its absence for zeros
        self._table.put(partition * _COLUMNS + POINTERS, chunk, mapping)
        return mapping

    def _map_slots(self, chunk: int) -> None:
        if chunk < self._whole_files:
            self.files.map_slots(chunk)  # making a lost file anew would hide the damage
        disk.allocate(self.files.slots_path(chunk), self.files.slots.file_bytes)
        mapping = self.files.map_slots(chunk, writable=True)
        mapping.advise(mmap.MADV_RANDOM)
        if len(Mapping.alive) > MOST_MAPS:
            self._table.drop(*next((key for key in self._table.held if key[0] == SLOTS), (SLOTS, chunk)))
        self._table.put(SLOTS, chunk, mapping)

    def places(self) -> list[Place]:
        keys = self._table.held
        return [Place(self._field, c // _COLUMNS, chunk) for c, chunk in keys if c % _COLUMNS == POINTERS]

    def _words(self, place: Place) -> np.ndarray:
        return self._table.held[place.partition * _COLUMNS + POINTERS, place.chunk].bytes().view(np.int64)

    def freeze(self) -> tuple[list[Patch], np.ndarray]:
        """The pointers that changed since the last call, without checksums, and the slots that they left.

        From now on their new slots are kept too when they change again.
        """
        patches = []
        for column, chunk in self._table.take_changed():
            place = Place(self._field, column // _COLUMNS, chunk)
            words = self._words(place)
            positions = np.flatnonzero(is_unsaved := words & UNSAVED != 0)
            patches.append(
                Patch(place, np.packbits(is_unsaved), words[positions].astype(np.uint32), _NO_SLOTS)
            )
            words[positions] -= UNSAVED
        return patches, self._slots.take_retired()

    def forget(self, place: Place) -> np.ndarray:
        """Drops the pointers of evicted steps, and returns their slots."""
        words = self._words(place)
        slots = words[words != 0].astype(np.uint32) if self.files.has_slots else _NO_SLOTS
        self._table.drop(place.partition * _COLUMNS + POINTERS, place.chunk)
        self._state.used -= len(slots)
        return slots

    def close(self) -> None:
        self._table.drop_all()
