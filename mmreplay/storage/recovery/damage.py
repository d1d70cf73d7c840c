"""Finds what is damaged in one partition, and which steps that costs."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from mmreplay.errors import CorruptError, NotAStoreError, SchemaError
from mmreplay.layout.codecs import KEPT
from mmreplay.layout.rows import CUT, FLAGS, NEXT, PREVIOUS, STEPS, WRITTEN
from mmreplay.storage.format import commits, metadata, sealed
from mmreplay.storage.format.commits import Commit
from mmreplay.storage.format.manifest import JOURNAL, METADATA, SHARED_JOURNALS, Manifest
from mmreplay.storage.ranges import Ranges, covering, joined, merged, runs, touching, within, without
from mmreplay.storage.reading.files import Files, frame_rows, open_sum, span_sums, step_rows
from mmreplay.storage.recovery.undecodable import undecodable

_MOST_MISSING = 100_000  # files; beyond this it is the list that is wrong, and too long to go through
_STRETCH = 1 << 14  # steps whose video is decoded at a time


@dataclass
class Fault:
    """Damage in one file."""

    path: Path
    problem: str
    column: int = -1
    chunk: int = -1
    rows: Ranges = field(default_factory=list)  # of its column, which cannot be trusted
    steps: Ranges = field(default_factory=list)  # the live ones that need those rows

    @classmethod
    def of(cls, path: Path, error: CorruptError) -> "Fault":
        return cls(path, str(error).removeprefix(f"{path} "))


def check_shared_files(manifest: Manifest) -> list[Fault]:
    """The faults in the files that belong to no partition."""
    faults = []
    for name in SHARED_JOURNALS:
        try:
            manifest.journal(name).read()
        except CorruptError as error:
            faults.append(Fault.of(manifest.journal(name).path, error))
    if not metadata.matches(manifest.root / JOURNAL, metadata.JOURNAL_FOLDER):
        faults.append(Fault(manifest.root / JOURNAL / METADATA, "is missing or damaged"))
    if not has_spare(manifest):
        faults.append(Fault(manifest.spare_path, "is missing or damaged"))
    return faults


def has_spare(manifest: Manifest) -> bool:
    """Whether the spare is sound. It is replaced first, so it may be a change ahead."""
    try:
        spare = Manifest.read(manifest.root, manifest.spare_path)
    except (CorruptError, NotAStoreError, SchemaError):
        return False
    is_ours = (spare.store_id, spare.generation) == (manifest.store_id, manifest.generation)
    return is_ours and manifest.spare_path.read_bytes() == spare.encode()


class Examination:
    """Checks what a commit lists. A writer may go on meanwhile."""

    def __init__(self, manifest: Manifest, partition: int, commit: Commit) -> None:
        self._manifest, self._partition, self._commit = manifest, partition, commit
        self._layout, self._files = manifest.layout, Files(manifest, partition, pads=True)
        self._live = commit.live
        chunks = [c.chunks(e.first, e.end) for c, e in zip(self._layout.columns, commit.extents, strict=True)]
        listed = sum(map(len, chunks))
        if listed > _MOST_MISSING and listed > _MOST_MISSING + len(
            list(manifest.folder(partition).glob("*/*"))
        ):
            path = manifest.journal("commits", partition).path
            raise CorruptError(f"{path} lists {listed:,} files, far more than there are")
        self.chunks = [(number, chunk) for number, own in enumerate(chunks) for chunk in own]
        self._kept = [placement for placement in self._layout.encoded if placement.geometry.encoding == KEPT]
        self.stretches = range(commit.head.first, commit.head.end if self._kept else 0, _STRETCH)

    def faults(
        self, advance: Callable[[], None] = lambda: None, *, beside_writer: bool = True
    ) -> list[Fault]:
        """Reads every file, and calls `advance` after each."""
        faults = []
        for number, chunk in self.chunks:
            faults += self._check_chunk(number, chunk)
            advance()
        if not beside_writer:
            return faults + self._trace(faults) + self._check_metadata()
        faults = self._still_listed(faults)
        while True:
            try:
                found = faults + self._trace(faults) + self._check_metadata()
                return self._still_listed(found)
            except CorruptError:
                first = self._newest().head.first  # a writer has deleted files that were there a moment ago
                if not self._live or first <= self._live[0][0]:
                    raise
                self._live = without(self._live, [(0, first)])

    def video_faults(self, known: list[Fault], advance: Callable[[], None] = lambda: None) -> list[Fault]:
        """Decodes the video of the steps that `known` faults spare. Calls `advance` after each stretch."""
        faults: dict[Path, Fault] = {}
        spared = without(self._live, [steps for fault in known for steps in fault.steps])
        for start in self.stretches:
            own = [(start, start + _STRETCH)]
            with contextlib.suppress(CorruptError):  # a writer has evicted them
                for ids, steps in step_rows(self._files, without(own, without(own, spared))):
                    for placement in self._kept:
                        for path, problem, lost in undecodable(self._files, placement, ids, steps):
                            faults.setdefault(path, Fault(path, problem)).steps += lost
            advance()
        return list(faults.values())

    def _newest(self) -> Commit:
        return commits.read(self._manifest.journal("commits", self._partition), self._layout)

    def _still_listed(self, faults: list[Fault]) -> list[Fault]:
        """Drops the faults that a writer's later commits explain, such as evicted files."""
        if not faults:
            return faults
        now = self._newest()
        has_moved = now.head != self._commit.head or now.closed != self._commit.closed
        has_moved |= now.deletions.count != self._commit.deletions.count
        return [
            fault
            for fault in faults
            if not has_moved
            or (
                fault.rows
                and fault.chunk >= now.extents[fault.column].first // self._layout.columns[fault.column].rows
            )
        ]

    def _check_chunk(self, number: int, chunk: int) -> list[Fault]:
        column = self._layout.columns[number]
        whole, path = [(chunk * column.rows, (chunk + 1) * column.rows)], self._files.path(number, chunk)
        # A raw file may be sealed at any moment, so the sealed one is looked for before and after it.
        for is_sealed in (True, False, True) if column.is_compressed else (False,):
            tried = path if is_sealed else self._files.plain_path(number, chunk)
            try:
                problem, rows = (
                    self._check_sealed(number, chunk) if is_sealed else self._check_plain(number, chunk)
                )
            except FileNotFoundError:
                continue
            except OSError as error:
                problem = "is cut short" if isinstance(error, CorruptError) else f"is unreadable: {error}"
                rows = whole
            return [Fault(tried, problem, number, chunk, rows)] if problem else []
        return [Fault(path, "is missing", number, chunk, whole)]

    def _check_sealed(self, number: int, chunk: int) -> tuple[str, Ranges]:
        column = self._layout.columns[number]
        _, intact, is_sound = sealed.decode(column, self._files.path(number, chunk))
        if is_sound:
            return "", []
        return "fails its checksums", runs(~intact, chunk * column.rows, column.block)

    def _check_plain(self, number: int, chunk: int) -> tuple[str, Ranges]:
        column, extent = self._layout.columns[number], self._commit.extents[number]
        data, start = np.fromfile(self._files.plain_path(number, chunk), np.uint8), chunk * column.rows
        present = min(column.rows, len(data) // column.row_bytes)
        sums = span_sums(column, data, extent.settled - start if column.kind.is_final else 0)
        expected = extent.sums[max(0, start // column.span - extent.first_sum) :][: len(sums)]
        is_bad = np.ones(len(sums), bool)
        is_bad[: len(expected)] = sums[: len(expected)] != expected
        bad, unsettled = runs(is_bad, start, column.span), dict(extent.open_sums).get(chunk)
        if len(data) != column.file_bytes:
            problem = f"has {len(data):,} bytes, not {column.file_bytes:,}"
            unchecked = start + present if unsettled is None else max(start, extent.settled)
            return problem, merged([*bad, (min(unchecked, start + present), start + column.rows)])
        if unsettled is not None and unsettled != open_sum(column, data, chunk, extent):
            bad.append((max(start, extent.settled), start + column.rows))
        if bad:
            return "fails its checksums", bad
        has_litter = self._commit.closed and data[(extent.end - start) * column.row_bytes :].any()
        return "has stray bytes after its last row" if has_litter else "", []

    def _trace(self, faults: list[Fault]) -> list[Fault]:
        """Fills in the steps that each fault costs. Returns faults in what the checksums do not cover."""

        def of(number: int) -> list[Fault]:
            return [fault for fault in faults if fault.column == number]

        def bad_rows(number: int) -> Ranges:
            return [rows for fault in of(number) for rows in fault.rows]

        for fault in faults:
            kind = self._layout.columns[fault.column].kind
            costs_steps = kind.is_by_step and kind.is_vital
            fault.steps = without(fault.rows, without(fault.rows, self._live)) if costs_steps else []
        readable, found = without(self._live, bad_rows(STEPS)), []
        for ids, steps in step_rows(self._files, readable):
            is_wrong = steps[:, FLAGS // 4] & WRITTEN == 0
            for placement in self._layout.framed:
                extents = [self._commit.extents[number] for number in (placement.column, placement.link)]
                links = without([(extents[1].first, extents[1].end)], bad_rows(placement.link))
                frames, followed = frame_rows(self._files, placement, steps, links)
                lasts = frames[:, 1::2] if placement.geometry.encoding else frames
                firsts = frames[:, ::2] if placement.geometry.encoding else frames
                for fault in of(placement.column):
                    fault.steps += covering(ids[touching(firsts, lasts, fault.rows).any(axis=1)])
                for fault in of(placement.link):
                    fault.steps += covering(ids[within(followed, fault.rows).any(axis=1)])
                is_outside = ((frames < extents[0].first) | (frames >= extents[0].end)).any(axis=1)
                is_wrong |= is_outside & ~within(followed, bad_rows(placement.link)).any(axis=1)
            if is_wrong.any():
                chunk, lost = int(ids[0]) // self._layout.step_rows, covering(ids[is_wrong])
                found.append(
                    Fault(self._files.path(STEPS, chunk), "refers to no frames", STEPS, chunk, lost, lost)
                )
        return found + self._check_links(joined(without(readable, bad_rows(NEXT))))

    def _check_links(self, readable: np.ndarray) -> list[Fault]:
        """`next` must be the exact inverse of each step's link to the one before."""
        wrong, head = [], self._commit.head
        for ids, steps in step_rows(self._files, readable):
            before = steps[:, PREVIOUS // 4].astype(np.int64)
            has_source = (before > 0) & within(ids - before, readable)
            sources = (ids - before)[has_source]
            wrong.append(sources[self._files.take(NEXT, sources) != before[has_source]])
            after = self._files.take(NEXT, ids).astype(np.int64)
            has_target = (after > 0) & within(ids + after, readable)
            back = self._files.take(STEPS, (ids + after)[has_target])[:, PREVIOUS // 4]
            wrong.append(ids[has_target][back != after[has_target]])
            wrong.append(ids[(after < CUT) | (self._commit.closed & (ids + after >= head.end))])
        steps = np.unique(np.concatenate([np.zeros(0, np.int64), *wrong]))
        return [
            Fault(self._files.path(NEXT, chunk), f"has a wrong link at step {steps[mask][0]}", NEXT, chunk)
            for chunk, mask, _ in self._files.by_chunk(NEXT, steps)
        ]

    def _check_metadata(self) -> list[Fault]:
        folder = self._manifest.folder(self._partition)
        documents = {folder: metadata.GROUP, folder / JOURNAL: metadata.JOURNAL_FOLDER}
        if self._commit.closed:
            for path, column, extent in zip(
                self._files.folders, self._layout.columns, self._commit.extents, strict=True
            ):
                documents[path] = metadata.array(column, extent.first, extent.end, self._commit.holes)
        wrong = [
            path / METADATA for path, document in documents.items() if not metadata.matches(path, document)
        ]
        return [
            Fault(path, "does not match the journal" if path.exists() else "is missing") for path in wrong
        ]
