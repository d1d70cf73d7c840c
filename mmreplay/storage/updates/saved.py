"""Committed pointers, in the journal `updates`.

An entry lists *patches*, and its blob holds for each a bit for every step of the chunk, and then the slots
and their checksums of the steps whose bit is set.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mmreplay.layout.rows import SMALL_BYTES, UPDATED
from mmreplay.storage.format.commits import Commit
from mmreplay.storage.format.journal import Entry, Journal, SavedEntry, decoding
from mmreplay.storage.format.manifest import Manifest


class Place(NamedTuple):
    """A file of pointers."""

    field: int
    partition: int
    chunk: int


class Patch(NamedTuple):
    """Some of the pointers of one place."""

    place: Place
    bits: np.ndarray  # packed
    slots: np.ndarray  # uint32
    sums: np.ndarray  # uint32. Small values have none, since they stand in place of their slots

    def positions(self) -> np.ndarray:
        return np.flatnonzero(np.unpackbits(self.bits))


def encode(manifest: Manifest, patches: list[Patch], commits: Sequence[Commit], floors: list[int]) -> Entry:
    """`floors` has for each partition the chunk below which all pointers are void."""
    body = {
        "epochs": [len(commit.rollbacks) for commit in commits],
        "floors": floors,
        "home": _home(manifest.journal("updates")),
        "patches": [[*patch.place, len(patch.slots)] for patch in patches],
    }
    blob = [array for patch in patches for array in patch[1:]]
    return Entry(body, blob, sum(array.nbytes for array in blob))


def _home(journal: Journal) -> int:
    return journal.path.parent.stat().st_ino


class Saved:
    """What the journal says. It stays mapped, and a place's pointers are worked out when they are needed."""

    def __init__(
        self,
        manifest: Manifest,
        commits: Sequence[Commit],
        ends: Sequence[int],
        *,
        despite_damage: bool = False,
    ) -> None:
        """`ends` are those of the partitions' heads. The ids from there on will be issued again."""
        self.journal, self._manifest = manifest.journal("updates"), manifest
        self._rows = manifest.layout.step_rows
        self._patches: dict[Place, list[tuple[Patch, int]]] = {}  # each with the step from which it is void
        entries = self.journal.read(despite_damage=despite_damage)
        with decoding(self.journal.path):
            self.floors = [int(entries[-1].body["floors"][partition]) for partition in manifest.partitions]
            self.is_copy = entries[-1].body["home"] != _home(self.journal)
            for entry in entries:
                known = zip(commits, entry.body["epochs"], ends, strict=True)
                self._take(entry, [min([end, *(s for s, _ in c.rollbacks[n:])]) for c, n, end in known])

    def _take(self, entry: SavedEntry, limits: list[int]) -> None:
        blob, layout = entry.blob, self._manifest.layout
        for *numbers, count in entry.body["patches"]:
            place = Place(*map(int, numbers))
            has_sums = layout.placements[place.field].field.size > SMALL_BYTES
            bits, slots, sums, blob = np.split(
                blob, np.cumsum([-(-self._rows // 8), 4 * count, 4 * count * has_sums])
            )
            if place.chunk >= self.floors[place.partition]:
                patch = Patch(place, bits, slots.view(np.uint32), sums.view(np.uint32))
                self.add(patch, limits[place.partition])

    def add(self, patch: Patch, limit: int) -> None:
        self._patches.setdefault(patch.place, []).append((patch, limit))

    @property
    def places(self) -> list[Place]:
        return list(self._patches)

    def merged(self, place: Place) -> Patch:
        """All the pointers of a place."""
        is_set, (slots, sums) = np.zeros(self._rows, bool), np.zeros((2, self._rows), np.uint32)
        with decoding(self.journal.path):
            for patch, limit in self._patches.get(place, ()):
                positions = patch.positions()
                kept = np.searchsorted(positions, limit - place.chunk * self._rows)
                positions = positions[:kept]
                is_set[positions], slots[positions] = True, patch.slots[:kept]
                if len(patch.sums):
                    sums[positions] = patch.sums[:kept]
        has_sums = self._manifest.layout.placements[place.field].field.size > SMALL_BYTES
        return Patch(place, np.packbits(is_set), slots[is_set], sums[is_set & has_sums])

    def has(self, place: Place) -> bool:
        return place in self._patches

    def fill(self, place: Place, words: np.ndarray) -> None:
        """Writes a place's pointers into zeros."""
        patch = self.merged(place)
        words[patch.positions()] = patch.slots.astype(np.int64) | UPDATED
