"""Keeps one partition durable: recovers it, seals its files, commits, and deletes what was evicted."""

import os
import re
from dataclasses import dataclass, replace

import numpy as np

from mmreplay.errors import CorruptError
from mmreplay.kernels.blocks.coding import Coder
from mmreplay.kernels.checksums import continue_sums
from mmreplay.kernels.mapping import Mapping
from mmreplay.layout.rows import CUT, NEXT, PRIORITY, STEP_MASK, STEPS, STREAM_SHIFT, WRITTEN
from mmreplay.storage.format import commits, metadata, sealed
from mmreplay.storage.format.commits import Commit, Extent, Head, column_ranges
from mmreplay.storage.format.deletions import Deletions
from mmreplay.storage.format.journal import Journal
from mmreplay.storage.format.manifest import Manifest
from mmreplay.storage.ranges import Ranges
from mmreplay.storage.reading.files import Files, episodes, open_sum, step_rows
from mmreplay.system import disk

_CHUNK_NAME = re.compile(r"(?:c|raw)\.(\d+)")
# Frames that shrink less, as rendered or filmed ones do, take several times longer to decode than to copy.
_LEAST_GAIN = 4


@dataclass(frozen=True)
class Progress:
    """What a commit is to cover."""

    head: Head
    newest: np.ndarray
    unfilled: dict[int, Ranges]  # by column, the rows that streams have leased and may still fill
    touched: int = STEP_MASK  # the oldest step whose `next` changed since the last commit
    running_sum: int = 0  # see `uncommitted`
    clears: int = 0  # how often the partition was cleared, if that has gone up
    deletions: Deletions | None = None  # if there are new ones


class Partition:
    """Whoever has one holds the partition's lock. One thread may seal while another commits."""

    def __init__(self, manifest: Manifest, number: int, journal: Journal, committed: Commit) -> None:
        self.manifest, self.number, self.journal, self.committed = manifest, number, journal, committed
        self.files = Files(manifest, number)
        self._layout = manifest.layout
        self._compressed = {
            position: placement.column
            for position, placement in enumerate(manifest.layout.framed)
            if placement.geometry.codec != "none"
        }
        self._sealed = dict.fromkeys(self._compressed.values(), 0)  # how many files are durably sealed
        self.sealed_bytes = 0
        self._weighed = {  # the columns that are compressed only where it pays
            p.column for p in manifest.layout.framed if p.choice(manifest.compression) == "auto"
        }
        for column in self._compressed.values():
            # Imports the codec now. A fork while the sealing thread imports would leave the child stuck.
            Coder(self._layout.columns[column].codec, encodes=True)

    def recover(self, head: Head, *, cut: bool) -> Progress:
        """Makes the files fit `head`, which is the last commit's or a later one, ready for a commit.

        With `cut`, it also cuts each stream's open episode.
        """
        old = self.committed
        ranges = column_ranges(
            self._layout, head, [old.extents[placement.column].first for placement in self._layout.framed]
        )
        for number, (_, end) in enumerate(ranges):
            # Evicted files stay until the next commit, since the one that evicted them may not be durable.
            self._remove_strays(number, 0, end)
            if not old.closed and not self._layout.columns[number].is_compressed:
                oldest = ranges[number][0] - ranges[number][0] % self._layout.columns[number].rows
                self._rewrite(number, max(old.extents[number].settled, oldest), end)
        newest = find_newest(self.files, old.newest, [(max(old.head.end, head.first), head.end)])
        newest = newest[newest[:, 1] >= head.first]
        # Two sets of links need work. The steps that were newest at the commit were linked after it, so
        # their links must be synced. The steps that are newest now may link to steps that are lost.
        changed = np.union1d(newest[:, 1], old.newest[old.newest[:, 1] >= head.first, 1])
        for chunk, mask, positions in self.files.by_chunk(NEXT, changed):
            links = self.files.rows(NEXT, chunk).copy()
            ends = positions[np.isin(changed[mask], newest[:, 1])]
            links[ends if cut else ends[links[ends] > 0]] = CUT
            disk.write_at(self.files.path(NEXT, chunk), 0, [links])
        frame_ends = list(head.frame_ends)
        for position, number in self._compressed.items():
            rows = self._layout.columns[number].rows
            self._seal_leftovers(number, old.extents[number].first, frame_ends[position])
            frame_ends[position] += -frame_ends[position] % rows  # a sealed file takes no more
        head = replace(head, frame_ends=tuple(frame_ends))
        return Progress(head, newest, {}, int(np.append(changed, old.newest[:, 1]).min(initial=STEP_MASK)))

    def _remove_strays(self, number: int, first: int, end: int) -> None:
        """Deletes unfinished files, and those without rows from `first` to `end`."""
        chunks = self._layout.columns[number].chunks(first, end)
        try:
            names = os.listdir(self.files.folders[number])
        except FileNotFoundError:
            raise CorruptError(f"{self.files.folders[number]} is missing") from None
        for name in names:
            found = _CHUNK_NAME.match(name)
            if name.endswith(disk.UNFINISHED) or (found and int(found[1]) not in chunks):
                disk.remove(self.files.folders[number] / name)

    def _rewrite(self, number: int, start: int, end: int) -> None:
        """Writes the uncommitted rows again, and clears what lies beyond them.

        After a failed sync, the page cache calls pages clean that never reached the disk.
        """
        column = self._layout.columns[number]
        for chunk in column.chunks(start, end):
            data, path = self.files.plain_bytes(number, chunk), self.files.path(number, chunk)
            disk.allocate(path, column.file_bytes)  # on tmpfs, even reading a freed page needs room
            low, high = (max(0, row - chunk * column.rows) * column.row_bytes for row in (start, end))
            disk.write_at(path, low, [data[low:high].copy()])
            if data[high:].any():
                disk.write_at(path, high, disk.zeros(len(data) - high))

    def _seal_leftovers(self, number: int, first: int, end: int) -> None:
        """Seals the raw files that the last writer left."""
        names = {path.name for path in self.files.folders[number].iterdir()}
        column = self._layout.columns[number]
        for chunk in column.chunks(first, end):
            if column.plain_key(chunk) not in names:
                continue
            if column.key(chunk) in names:
                disk.sync(self.files.folders[number])  # its writer may have died before the name was durable
                disk.remove(self.files.plain_path(number, chunk))
            else:
                self._seal(number, chunk, end)
        self._sealed[number] = column.chunks(first, end).stop

    def _seal(self, number: int, chunk: int, end: int) -> None:
        column = self._layout.columns[number]
        wanted = np.arange(chunk * column.rows, (chunk + 1) * column.rows, column.block) < end
        gain = _LEAST_GAIN if number in self._weighed else 1
        encoded = sealed.encode(column, self.files.plain_bytes(number, chunk), wanted, least_gain=gain)
        self.sealed_bytes += disk.publish(self.files.path(number, chunk), [encoded])
        self._sealed[number] = chunk + 1
        disk.remove(self.files.plain_path(number, chunk))

    def sealing_lag(self, finished: list[int]) -> int:
        """The most files of one field that are finished and not yet sealed."""
        return max((finished[i] - self._sealed[number] for i, number in self._compressed.items()), default=0)

    def seal_one_each(self, finished: list[int]) -> None:
        """Seals the next file of each field. `finished` counts each framed field's full files."""
        for position, number in self._compressed.items():
            if self._sealed[number] < finished[position]:
                self._seal(number, self._sealed[number], STEP_MASK)

    def close(self, progress: Progress) -> None:
        """Seals what is left, commits the partition as closed, and frees the room beyond its last rows."""
        for position, number in self._compressed.items():
            end = progress.head.frame_ends[position]
            for chunk in range(self._sealed[number], self._layout.columns[number].chunks(0, end).stop):
                self._seal(number, chunk, end)
        self.commit(replace(progress, unfilled={}), closed=True, whole=True)
        for number, (column, extent) in enumerate(
            zip(self._layout.columns, self.committed.extents, strict=True)
        ):
            chunk, rows = divmod(extent.end, column.rows)
            if rows and column.kind.is_final and not column.is_compressed:
                Mapping(self.files.path(number, chunk), writable=True).free_zeros(rows * column.row_bytes)

    def commit(self, progress: Progress, *, closed: bool = False, whole: bool = False) -> None:
        """Syncs the data, then the entry that lists it, and only then deletes what that entry drops.

        `whole` starts a new journal and clears strays. No other thread may be at work on the files then.
        Unless a sync has failed, a commit that stopped anywhere can be made again.
        """
        old, head = self.committed, progress.head
        ranges = column_ranges(self._layout, head, self._first_frames(head))
        folds, deletions = (
            whole or self.journal.is_due() or bool(progress.deletions),
            progress.deletions or old.deletions,
        )
        lost = tuple(hole for hole in old.lost if hole[1] > head.first)
        new, extents = (
            replace(old, lost=lost, deletions=deletions.since(head.first) if folds else deletions),
            [],
        )
        for number, (first, end) in enumerate(ranges):
            is_final = self._layout.columns[number].kind.is_final
            changed = min(old.extents[number].settled, STEP_MASK if is_final else progress.touched)
            self._sync(number, max(first, changed), end)
            extents.append(self._extend(number, first, end, progress.unfilled.get(number, [])))
            if closed:
                self._remove_strays(number, 0, end)
                metadata.write(
                    self.files.folders[number],
                    metadata.array(self.files.columns[number], first, end, new.holes),
                )
        home = self.journal.path.parent.stat().st_ino
        new = replace(
            new,
            head=head,
            extents=tuple(extents),
            newest=progress.newest,
            closed=closed,
            home=home,
            running_sum=progress.running_sum,
            clears=max(old.clears, progress.clears),
        )
        self.journal.write(commits.encode(new, self._layout, None if folds else old), whole=folds)
        self.committed = new
        for number, column in enumerate(self._layout.columns):
            if whole:
                self._remove_strays(number, *ranges[number])
                continue
            oldest = max(old.extents[number].first, head.priorities_from if number == PRIORITY else 0)
            for chunk in range(oldest // column.rows, new.extents[number].first // column.rows):
                disk.remove(self.files.path(number, chunk))

    def _first_frames(self, head: Head) -> list[int]:
        """For each framed field, a row below which no live or future step refers."""
        firsts = []
        for placement, end in zip(self._layout.framed, head.frame_ends, strict=True):
            # A step refers at most `reach` files back from where the column ended when it was added.
            rows = placement.geometry.rows
            newest = min(end, self.files.reference(placement, head.first)) if head.first < head.end else end
            chunk = min(newest // rows - self.manifest.reach, self._sealed.get(placement.column, STEP_MASK))
            firsts.append(max(chunk * rows, self.committed.extents[placement.column].first))
        return firsts

    def oldest_episode(self) -> int:
        """The lowest number among the episodes of the committed steps, or else the next to be given."""
        commit = self.committed
        oldest, unseen = commit.head.episodes, commit.newest[:, 0]
        for _, steps in step_rows(self.files, commit.live):
            oldest = min(oldest, int(episodes(steps).min()))
            if not len(unseen := np.setdiff1d(unseen, steps[:, 0] >> STREAM_SHIFT)):
                break  # a stream's later episodes have higher numbers
        return oldest

    def _sync(self, number: int, start: int, end: int) -> None:
        """Syncs the unsealed files that hold the rows from `start` to `end`."""
        column = self._layout.columns[number]
        chunks = column.chunks(start, end)
        for chunk in chunks:
            try:
                if chunk >= self._sealed.get(number, 0):
                    disk.sync(self.files.plain_path(number, chunk))  # or the commit would list lost rows
            except FileNotFoundError:
                if chunk >= self._sealed.get(number, 0):
                    raise CorruptError(f"{self.files.plain_path(number, chunk)} is missing") from None
        if chunks.stop > column.chunks(0, self.committed.extents[number].end).stop:
            disk.sync(self.files.folders[number])  # or a new file could lose its name

    def _extend(self, number: int, first: int, end: int, unfilled: Ranges) -> Extent:
        """The column's new extent, with checksums for the rows that were filled since the last commit."""
        settled = min((low for low, _ in unfilled), default=end)
        column, old = self._layout.columns[number], self.committed.extents[number]
        if not column.kind.is_final:
            return Extent(first, end, settled)
        first_sum = max(first // column.rows, self._sealed.get(number, 0)) * column.rows // column.span
        sums = np.zeros(max(0, -(-settled // column.span) - first_sum), np.uint32)
        kept = old.sums[first_sum - old.first_sum :][: len(sums)]
        sums[: len(kept)] = kept
        start, size = max(old.settled, first_sum * column.span), column.row_bytes
        extent = Extent(
            first, end, settled, first_sum, sums, (*unfilled, (end, STEP_MASK)) if unfilled else ()
        )
        try:
            for row, rows in self.files.pieces(number, start, settled):
                span, into_span = divmod(row, column.span)
                continue_sums(rows, column.span * size, into_span * size, sums[span - first_sum :])
            chunks = column.chunks(max(settled, first_sum * column.span), end) if unfilled else ()
            found = tuple((c, open_sum(column, self.files.plain_bytes(number, c), c, extent)) for c in chunks)
        except CorruptError:
            if self._sealed.get(number, 0) * column.rows <= first_sum * column.span:
                raise
            return self._extend(number, first, end, unfilled)  # sealed meanwhile; its blocks have checksums
        return replace(extent, open_sums=found)


def find_newest(files: Files, known: np.ndarray, later: Ranges) -> np.ndarray:
    """Each stream's newest step, from those known and the steps that came later."""
    newest = dict(known.tolist())
    for ids, steps in step_rows(files, later):
        if not (steps[:, 0] & WRITTEN).all():
            raise CorruptError(f"{files.path(STEPS, ids[0] // files.columns[STEPS].rows)} lacks steps")
        streams, from_end = np.unique(steps[::-1, 0] >> STREAM_SHIFT, return_index=True)
        newest.update(zip(streams.tolist(), ids[-1 - from_end].tolist(), strict=True))
    return np.array(list(newest.items()), np.int64).reshape(-1, 2)
