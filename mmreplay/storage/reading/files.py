"""A partition's chunk files, read whole and without kernels: for recovery and maintenance."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from mmreplay.errors import CorruptError
from mmreplay.kernels.checksums import checksum, continue_sums
from mmreplay.kernels.mapping import Mapping
from mmreplay.layout.columns import Column, Placement
from mmreplay.layout.rows import EPISODE, GROUP_REFERENCE, GROUP_ROWS, HAS_NEXT_OBS, STEPS
from mmreplay.storage.format import sealed
from mmreplay.storage.format.commits import Commit, Extent
from mmreplay.storage.format.manifest import Manifest
from mmreplay.storage.ranges import AnyRanges, Ranges, joined, numbers_in, within, without

ADVICE = "`mmreplay verify` names the steps, and with --repair keeps all the others"


class Files:
    """Columns go by their `number` in the layout."""

    def __init__(self, manifest: Manifest, partition: int, *, pads: bool = False) -> None:
        """With `pads`, a file that is cut short reads as if it went on with zeros."""
        self._pads = pads
        self.columns = manifest.layout.columns
        self.folders = [manifest.column_folder(partition, number) for number in range(len(self.columns))]

    def path(self, number: int, chunk: int) -> Path:
        """Where a chunk lies in the end."""
        return self.folders[number] / self.columns[number].key(chunk)

    def plain_path(self, number: int, chunk: int) -> Path:
        """Where a chunk lies uncompressed. That is `path`, unless its column gets sealed."""
        return self.folders[number] / self.columns[number].plain_key(chunk)

    def map(self, number: int, chunk: int) -> tuple[Mapping, bool]:
        """A chunk's file, and whether it is sealed. Raises FileNotFoundError."""
        column = self.columns[number]
        if not column.is_compressed:
            return Mapping(self.path(number, chunk), column.file_bytes), False
        try:
            return Mapping(self.path(number, chunk), sealed.index_bytes(column)), True
        except FileNotFoundError:
            pass
        try:
            return Mapping(self.plain_path(number, chunk), column.file_bytes), False
        except FileNotFoundError:  # sealed since the first look
            return Mapping(self.path(number, chunk), sealed.index_bytes(column)), True

    def plain_bytes(self, number: int, chunk: int) -> np.ndarray:
        path, size = self.plain_path(number, chunk), self.columns[number].file_bytes
        try:
            if self._pads and path.stat().st_size < size:
                return np.frombuffer(path.read_bytes().ljust(size, b"\0"), np.uint8)
            return Mapping(path, size).bytes()[:size]
        except FileNotFoundError:
            raise CorruptError(f"{path} is missing") from None

    def rows(self, number: int, chunk: int) -> np.ndarray:
        """All the rows of an uncompressed file."""
        column = self.columns[number]
        return self.plain_bytes(number, chunk).view(column.dtype).reshape(-1, *column.shape)

    def pieces(self, number: int, first: int, end: int) -> Iterator[tuple[int, np.ndarray]]:
        """The rows from `first` to `end`, a file at a time, each with the number of its first row."""
        size = self.columns[number].rows
        for chunk in self.columns[number].chunks(first, end) if first < end else ():
            start = max(first, chunk * size)
            yield start, self.rows(number, chunk)[start - chunk * size : end - chunk * size]

    def by_chunk(self, number: int, rows: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Each chunk that holds some of `rows`, a mask of those, and their positions in it."""
        chunks, positions = np.divmod(rows, self.columns[number].rows)
        for chunk in np.unique(chunks).tolist():
            mask = chunks == chunk
            yield chunk, mask, positions[mask]

    def take(self, number: int, rows: np.ndarray) -> np.ndarray:
        """Copies of the given rows of an uncompressed column."""
        column = self.columns[number]
        taken = np.empty((len(rows), *column.shape), column.dtype)
        for chunk, mask, positions in self.by_chunk(number, rows):
            taken[mask] = self.rows(number, chunk)[positions]
        return taken

    def reference(self, placement: Placement, step: int) -> int:
        """The row of the newest frame of one step's value."""
        return int(references(self.take(STEPS, np.array([step])), placement)[0])


def step_rows(files: Files, ranges: AnyRanges) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The numbers of the steps in some ranges, and their rows of `steps`, a file at a time."""
    ranges, size = joined(ranges), files.columns[STEPS].rows
    while len(ranges):
        chunk = int(ranges[0, 0]) // size
        end = (chunk + 1) * size
        ids = numbers_in(np.minimum(ranges[: np.searchsorted(ranges[:, 0], end)], end))
        yield ids, files.rows(STEPS, chunk)[ids % size]
        ranges = ranges[np.searchsorted(ranges[:, 1], end, "right") :]
        ranges[:1] = np.maximum(ranges[:1], end)


def open_sum(column: Column, data: np.ndarray, chunk: int, extent: Extent) -> int:
    """The checksum of a file's filled rows above the settled ones."""
    start, so_far = chunk * column.rows, 0
    for low, high in without([(max(start, extent.settled), start + column.rows)], extent.unfilled):
        so_far = checksum(data[(low - start) * column.row_bytes : (high - start) * column.row_bytes], so_far)
    return so_far


def episodes(steps: np.ndarray) -> np.ndarray:
    """From rows of `steps`, their episodes."""
    return _int64_at(steps, EPISODE)


def _int64_at(steps: np.ndarray, offset: int) -> np.ndarray:
    return np.ascontiguousarray(steps[:, offset // 4 :][:, :2]).view(np.int64)[:, 0]


def references(steps: np.ndarray, placement: Placement) -> np.ndarray:
    """From rows of `steps`, the row of the newest frame of a field's value."""
    return _int64_at(steps, placement.reference)


def span_sums(column: Column, data: np.ndarray, settled: int) -> np.ndarray:
    """The checksums of a file's first `settled` rows. `data` may lack some of them."""
    settled = min(column.rows, max(0, settled))
    sums = np.zeros(-(-settled // column.span), np.uint32)
    continue_sums(data[: settled * column.row_bytes], column.span * column.row_bytes, 0, sums)
    return sums


def frame_rows(
    files: Files, placement: Placement, steps: np.ndarray, links: Ranges
) -> tuple[np.ndarray, np.ndarray]:
    """The rows of each step's frames and of the links between them, or -1. Only `links` are followed.

    Of an encoded field, it gives just the first and the last row of each group.
    """
    if placement.geometry.encoding:
        edges = (group_ranges(placement, steps) - [0, 1]).reshape(len(steps), -1)
        return edges, np.full_like(edges, -1)
    newest = references(steps, placement)
    if placement.is_paired:
        newest = np.stack([newest, newest + steps[:, placement.reference // 4 + 2]], axis=1)
    frames, lease = [newest.reshape(len(steps), -1)], placement.geometry.lease
    followed = [np.full_like(frames[0], -1)]
    for _ in range(placement.geometry.stack - 1):
        link = np.where((frames[-1] % lease == 0) & (frames[-1] >= 0), frames[-1] // lease, -1)
        before, is_readable = np.where(link < 0, np.maximum(frames[-1] - 1, -1), -1), within(link, links)
        before[is_readable] = files.take(placement.link, link[is_readable])
        frames.append(before)
        followed.append(link)
    return np.concatenate(frames, axis=1), np.concatenate(followed, axis=1)


def group_ranges(placement: Placement, steps: np.ndarray) -> np.ndarray:
    """For each step of an encoded field, the first and the end row of the groups of its one or two values."""
    words = steps[:, placement.reference // 4 :][:, : placement.reference_bytes // 4]
    references = words.reshape(-1, GROUP_REFERENCE // 4)
    first = _int64_at(references, 0)
    ranges = np.stack([first, first + references[:, GROUP_ROWS // 4]], axis=1).reshape(len(steps), -1, 2)
    lacks_next_obs = steps[:, 0] & HAS_NEXT_OBS == 0
    ranges[lacks_next_obs, 1:] = ranges[lacks_next_obs, :1]
    return ranges


def needed_ranges(files: Files, placement: Placement, steps: np.ndarray, links: Ranges) -> np.ndarray:
    """All the rows of a framed field that some steps need, as `joined` gives them."""
    if placement.geometry.encoding:
        return joined(group_ranges(placement, steps))
    rows = np.unique(frame_rows(files, placement, steps, links)[0])
    return joined(np.stack([rows, rows + 1], axis=1))


def has_sound_rows(column: Column, data: np.ndarray, chunk: int, extent: Extent) -> bool:
    """Whether an uncompressed file matches a commit's checksums. Rows that were added since have none."""
    start, unsettled = chunk * column.rows, dict(extent.open_sums).get(chunk)
    if not column.kind.is_final or chunk not in column.chunks(extent.first, extent.end):
        return True
    sums = span_sums(column, data, extent.settled - start)
    expected = extent.sums[max(0, start // column.span - extent.first_sum) :][: len(sums)]
    return np.array_equal(sums, expected) and (
        unsettled is None or unsettled == open_sum(column, data, chunk, extent)
    )


def check_open_files(files: Files, commit: Commit) -> None:
    """Raises CorruptError if a file of frames that a writer has yet to finish fails its checksums.

    Finishing it gives its rows new checksums, and so would hide the damage.
    """
    for number, (column, extent) in enumerate(zip(files.columns, commit.extents, strict=True)):
        raw = column.chunks(extent.first_sum * column.span, extent.end) if column.is_compressed else ()
        for chunk in {*raw, *dict(extent.open_sums)} if not commit.closed else ():
            with contextlib.suppress(FileNotFoundError):  # a live writer has evicted it
                mapping, is_sealed = files.map(number, chunk)
                if not is_sealed and not has_sound_rows(column, mapping.bytes(), chunk, extent):
                    raise CorruptError(f"{files.plain_path(number, chunk)} fails its checksums; {ADVICE}")
