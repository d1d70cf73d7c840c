"""Carries a closed partition into another generation: links the files that stay, and writes the others."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from mmreplay.errors import CorruptError
from mmreplay.layout.columns import Column, Layout
from mmreplay.layout.rows import PRIORITY, STEPS
from mmreplay.storage import generation
from mmreplay.storage.format import sealed
from mmreplay.storage.format.commits import Commit, Extent
from mmreplay.storage.format.manifest import Manifest
from mmreplay.storage.ranges import within
from mmreplay.storage.reading.files import Files, has_sound_rows, references, span_sums
from mmreplay.storage.updates.overlay import Overlay
from mmreplay.storage.updates.saved import Place
from mmreplay.system import interrupts

# For a column's number and a chunk: which of its rows some live step needs, or None to keep the file.
Needed = Callable[[int, int], np.ndarray | None]


def damaged(path: object, problem: str) -> CorruptError:
    return CorruptError(f"{path} {problem}; run `mmreplay verify --repair` first")


class Rewriter:
    """`target` may have fewer extras than `source`, and other codecs and sizes of file.

    The two may be the same, if it is not published yet. Columns go by their number in `target`.
    """

    def __init__(
        self, source: Manifest, target: Manifest, partition: int, commit: Commit, overlay: Overlay | None
    ) -> None:
        """The values of `overlay`, whose fields are numbered as in `source`, replace those in the files."""
        self._source, self._target, self._partition, self._commit = source, target, partition, commit
        self._old, self._new = Files(source, partition), Files(target, partition)
        self._origins, self._overlay = _origins(source.layout, target.layout), overlay
        self._fields = {
            source.layout.placements[field].column: field for field in (overlay.files if overlay else ())
        }
        self._places: dict[int, dict[int, list[Place]]] = {}
        self.has_wiped = False

    def run(
        self,
        needed: Needed | None = None,
        firsts: dict[int, int] | None = None,
        advance: Callable[[], None] = lambda: None,
        given: dict[int, Extent] | None = None,
    ) -> None:
        """With `needed`, it wipes the other rows and compresses harder. `firsts` shortens some columns.

        The files of the `given` columns are in place already.
        """
        head, extents = self._commit.head, []
        for number, column in enumerate(self._new.columns):
            if given and number in given:
                extents.append(given[number])
                continue
            origin = self._origins[number]
            old = self._commit.extents[origin]
            extent = _fitted(column, old, self._old.columns[origin], (firsts or {}).get(number, old.first))
            for chunk in column.chunks(extent.first, extent.end):
                interrupts.allow()
                self._carry(number, chunk, extent, needed(number, chunk) if needed else None)
                advance()
            extents.append(extent)
        head = replace(head, frame_ends=tuple(extents[p.column].end for p in self._target.layout.framed))
        commit = replace(self._commit, head=head, extents=tuple(extents))
        generation.finish_partition(self._target, self._partition, commit, head)

    def _carry(self, number: int, chunk: int, extent: Extent, needed: np.ndarray | None) -> None:
        origin, column = self._origins[number], self._new.columns[number]
        old_path, path = self._old.path(origin, chunk), self._new.path(number, chunk)
        updates = self._updates(origin, column, chunk)
        if not updates and replace(self._old.columns[origin], name=column.name) == column:
            # A file that a checkpoint shares stays on the disk anyway, so a smaller copy would only add.
            if (
                needed is None
                or old_path.stat().st_nlink > 1
                or not self._tidy(number, chunk, extent, needed)
            ):
                if old_path != path:
                    generation.link_or_copy(old_path, path)
            return
        rows, present = self._read(origin, column, chunk)
        for positions, values in updates:
            rows[positions] = values
        if needed is not None:
            present &= self._wipe(rows, needed, column)
        self._write(number, chunk, extent, _encoded(column, rows, present, hard=needed is not None), needed)

    def _tidy(self, number: int, chunk: int, extent: Extent, needed: np.ndarray) -> bool:
        """Writes a file anew if it has rows to wipe or would be smaller, and returns whether it did."""
        origin, column = self._origins[number], self._new.columns[number]
        if needed.all() and not column.is_compressed:
            return False
        rows, present = self._read(origin, column, chunk)
        has_litter = bool(rows[~needed].any())
        data = _encoded(column, rows, present & self._wipe(rows, needed, column), hard=True)
        # On some frames the encoder that sealed the file beats the thorough one.
        is_smaller = data.nbytes < self._old.path(origin, chunk).stat().st_size
        if is_written := is_smaller or (has_litter and self._commit.deletions.count > 0):
            self._write(number, chunk, extent, data, needed)
        return is_written

    def _wipe(self, rows: np.ndarray, needed: np.ndarray, column: Column) -> np.ndarray:
        """Returns which blocks are still needed."""
        self.has_wiped |= self._commit.deletions.count > 0 and bool(rows[~needed].any())
        rows[~needed] = 0
        return np.asarray(needed.reshape(-1, column.block).any(axis=1))

    def _write(
        self, number: int, chunk: int, extent: Extent, data: np.ndarray, needed: np.ndarray | None
    ) -> None:
        column = self._new.columns[number]
        generation.write(self._new.path(number, chunk), data, None if column.is_compressed else needed)
        if column.kind.is_final and not column.is_compressed:
            sums = span_sums(column, data, extent.end - chunk * column.rows)
            extent.sums[chunk * column.rows // column.span - extent.first_sum :][: len(sums)] = sums

    def _read(self, origin: int, column: Column, chunk: int) -> tuple[np.ndarray, np.ndarray]:
        """The bytes of a chunk of `column` by row, and which of its blocks they hold.

        They get new checksums, which would hide any damage for good. So each file is checked as it is read.
        """
        old, extent = self._old.columns[origin], self._commit.extents[origin]
        rows, present = (
            np.zeros((column.rows, column.row_bytes), np.uint8),
            np.zeros(column.rows // column.block, bool),
        )
        start = chunk * column.rows
        for part in old.chunks(max(start, extent.first), min(start + column.rows, extent.end)):
            path, has_blocks = self._old.path(origin, part), np.ones(old.rows // old.block, bool)
            if not path.exists():
                raise damaged(path, "is missing")
            if old.is_compressed:
                data, has_blocks, is_sound = sealed.decode(old, path)
            else:
                data = np.fromfile(path, np.uint8)
                is_sound = len(data) == old.file_bytes and has_sound_rows(old, data, part, extent)
            if not is_sound:
                raise damaged(path, "fails its checksums")
            offset = part * old.rows - start
            rows[offset:][: old.rows] = data.reshape(old.rows, -1)
            present[offset // old.block :][: len(has_blocks)] = has_blocks
        return rows, present

    def _updates(self, origin: int, column: Column, chunk: int) -> list[tuple[np.ndarray, np.ndarray]]:
        """The updated rows of a chunk: their positions and their bytes."""
        if self._overlay is None or origin not in self._fields:
            return []
        field, found = self._fields[origin], []
        while True:
            for place in self._places_of(field, column).get(chunk, ()):
                if (pointers := self._overlay.pointers(place)) is not None:
                    words = pointers.bytes().view(np.int64)
                    positions, rows = self._rows_of(place, np.flatnonzero(words))
                    if (is_here := rows // column.rows == chunk).any():
                        values = self._overlay.values(field, words, positions[is_here])
                        found.append((rows[is_here] % column.rows, values))
            if not self._overlay.is_outdated():
                return found
            self._overlay, found = self._overlay.renewed(), []

    def _rows_of(self, place: Place, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Those of a place's positions whose steps are live, and the rows of their values."""
        head, layout = self._commit.head, self._source.layout
        steps = place.chunk * layout.step_rows + positions
        is_live = (steps >= head.first) & (steps < head.end) & ~within(steps, self._commit.holes)
        placement, steps = layout.placements[place.field], steps[is_live]
        rows = references(self._old.take(STEPS, steps), placement) if placement.geometry.framed else steps
        return positions[is_live], rows

    def _places_of(self, field: int, column: Column) -> dict[int, list[Place]]:
        """For each chunk of a field's column, the places whose steps have rows in it."""
        if field not in self._places:
            found = self._places[field] = dict[int, list[Place]]()
            for place, rows in self._spans(field):
                for chunk in column.chunks(int(rows.min()), int(rows.max()) + 1) if len(rows) else ():
                    found.setdefault(chunk, []).append(place)
        return self._places[field]

    def _spans(self, field: int) -> Iterator[tuple[Place, np.ndarray]]:
        steps, head = self._old.columns[STEPS], self._commit.head
        for chunk in steps.chunks(head.first, head.end):
            place = Place(field, self._partition, chunk)
            yield place, self._rows_of(place, np.arange(steps.rows))[1]


def _origins(old: Layout, new: Layout) -> dict[int, int]:
    """For each column of `new` that `old` has too, its number there."""
    before = {placement.field.path: placement for placement in old.placements}
    origins = {number: number for number in range(PRIORITY + 1)}
    for placement in new.placements:
        if was := before.get(placement.field.path):
            origins |= {placement.column: was.column, placement.link: was.link}
    return origins


def _fitted(column: Column, old: Extent, was: Column, first: int) -> Extent:
    """A closed column's extent from `first` on, with room for its checksums, and those that still hold."""
    if column.is_compressed or not column.kind.is_final:
        return Extent(first, old.end, old.end)
    first_sum = first // column.rows * column.rows // column.span
    sums = np.zeros(max(0, -(-old.end // column.span) - first_sum), np.uint32)
    if (was.rows, was.codec) == (column.rows, column.codec):
        kept = old.sums[first_sum - old.first_sum :][: len(sums)]
        sums[: len(kept)] = kept
    return Extent(first, old.end, old.end, first_sum, sums)


def _encoded(column: Column, rows: np.ndarray, present: np.ndarray, *, hard: bool) -> np.ndarray:
    return sealed.encode(column, rows.ravel(), present, hard=hard) if column.is_compressed else rows.ravel()
