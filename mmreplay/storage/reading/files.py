"""A partition's chunk files, read whole and without kernels: for recovery and maintenance."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from mmreplay.errors import CorruptError
from mmreplay.storage import shards
from mmreplay.storage.checksums import checksum
from mmreplay.storage.commits import Extent
from mmreplay.storage.layout import EPISODE, STEPS, Column, Placement
from mmreplay.storage.manifest import Manifest
from mmreplay.storage.mapping import Mapping
from mmreplay.storage.ranges import Ranges, without


class Files:
    def __init__(self, manifest: Manifest, partition: int, *, pads: bool = False) -> None:
        """With `pads`, a file that is cut short reads as if it went on with zeros."""
        self._pads = pads
        self.columns = manifest.layout.columns
        self.folders = [manifest.column_folder(partition, number) for number in range(len(self.columns))]

    def path(self, number: int, chunk: int) -> Path:
        return self.folders[number] / self.columns[number].key(chunk)

    def plain_path(self, number: int, chunk: int) -> Path:
        return self.folders[number] / self.columns[number].plain_key(chunk)

    def map(self, number: int, chunk: int) -> tuple[Mapping, bool]:
        """A chunk's file, and whether it is sealed. Raises FileNotFoundError."""
        column = self.columns[number]
        if not column.is_compressed:
            return Mapping(self.path(number, chunk), column.file_bytes), False
        try:
            return Mapping(self.path(number, chunk), shards.index_bytes(column)), True
        except FileNotFoundError:
            pass
        try:
            return Mapping(self.plain_path(number, chunk), column.file_bytes), False
        except FileNotFoundError:  # sealed since the first look
            return Mapping(self.path(number, chunk), shards.index_bytes(column)), True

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
        column = self.columns[number]
        taken = np.empty((len(rows), *column.shape), column.dtype)
        for chunk, mask, positions in self.by_chunk(number, rows):
            taken[mask] = self.rows(number, chunk)[positions]
        return taken

    def reference(self, placement: Placement, step: int) -> int:
        return int(references(self.take(STEPS, np.array([step])), placement)[0])


def step_rows(files: Files, ranges: Ranges) -> Iterator[tuple[int, np.ndarray]]:
    return (piece for first, end in ranges for piece in files.pieces(STEPS, first, end))


def open_sum(column: Column, data: np.ndarray, chunk: int, extent: Extent) -> int:
    """The checksum of a file's filled rows above the settled ones."""
    start, so_far = chunk * column.rows, 0
    for low, high in without([(max(start, extent.settled), start + column.rows)], extent.unfilled):
        so_far = checksum(data[(low - start) * column.row_bytes : (high - start) * column.row_bytes], so_far)
    return so_far


def episodes(steps: np.ndarray) -> np.ndarray:
    return _int64_at(steps, EPISODE)


def _int64_at(steps: np.ndarray, offset: int) -> np.ndarray:
    return np.ascontiguousarray(steps[:, offset // 4 :][:, :2]).view(np.int64)[:, 0]


def references(steps: np.ndarray, placement: Placement) -> np.ndarray:
    """From rows of `steps`, the row of the newest frame of a field's value."""
    return _int64_at(steps, placement.reference)
