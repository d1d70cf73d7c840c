"""The chunks of an HDF5 dataset: inflated within their declared size, and parked on disk if too many."""

import itertools
import math
import tempfile
import weakref
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from mmreplay.errors import DatasetError
from mmreplay.system.optional import require


def readable(dataset: Any, name: str) -> Any:
    """The dataset, or a faster stand-in for it. Selections must be whole chunks."""
    h5py = require("h5py", "hdf5")
    if dataset.compression != "gzip" or dataset.dtype.kind not in "biuf":
        return dataset
    properties = dataset.id.get_create_plist()
    filters = [properties.get_filter(i)[0] for i in range(properties.get_nfilters())]
    is_known = filters in ([h5py.h5z.FILTER_DEFLATE], [h5py.h5z.FILTER_SHUFFLE, h5py.h5z.FILTER_DEFLATE])
    needs_no_conversion = dataset.id.get_type() == h5py.h5t.py_create(dataset.dtype, logical=True)
    return Inflating(dataset, name) if is_known and needs_no_conversion else dataset


def _places(starts: Sequence[int], ends: Sequence[int], chunks: Sequence[int]) -> Iterator[tuple[slice, ...]]:
    """The part of a box that each chunk covers."""
    cuts = (
        [slice(first, min(first + chunk, end)) for first in range(start, end, chunk)]
        for start, end, chunk in zip(starts, ends, chunks, strict=True)
    )
    return itertools.product(*cuts)


class Inflating:
    """HDF5 inflates a chunk to any size, and copies narrow ones an element at a time."""

    def __init__(self, dataset: Any, name: str) -> None:
        self._dataset, self._name, self._is_shuffled = dataset, name, dataset.shuffle
        self.shape, self.dtype, self.chunks = dataset.shape, dataset.dtype, dataset.chunks

    def __getitem__(self, selection: Any) -> np.ndarray:
        given = selection if isinstance(selection, tuple) else (selection,)
        box = [*given, *(slice(0, length) for length in self.shape[len(given) :])]
        starts, ends = [part.start for part in box], [part.stop for part in box]
        values = np.empty([part.stop - part.start for part in box], self.dtype)
        for place in _places(starts, ends, self.chunks):
            within = (slice(part.start - at, part.stop - at) for part, at in zip(place, starts, strict=True))
            values[tuple(within)] = self._chunk(place)
        return values

    def _chunk(self, place: tuple[slice, ...]) -> np.ndarray:
        skipped_filters, data = self._dataset.id.read_direct_chunk(tuple(part.start for part in place))
        if skipped_filters:
            return self._dataset[place]
        size, inflater = math.prod(self.chunks) * self.dtype.itemsize, zlib.decompressobj()
        try:
            flat = np.frombuffer(inflater.decompress(data, size + 1), np.uint8)
        except zlib.error as error:
            raise DatasetError(f"{self._name} is damaged: {error}") from None
        if len(flat) != size or not inflater.eof:
            raise DatasetError(f"{self._name} is damaged: a chunk does not have its declared {size:,} bytes")
        if self._is_shuffled:
            flat = flat.reshape(self.dtype.itemsize, -1).T.ravel()
        return flat.view(self.dtype).reshape(self.chunks)[tuple(slice(p.stop - p.start) for p in place)]


class Spilled:
    """Rows that share their chunks, decoded chunk by chunk into a temporary file."""

    def __init__(self, dataset: Any, rows: slice) -> None:
        self._shape, self._dtype, self._chunks = dataset.shape[1:], dataset.dtype, dataset.chunks[1:]
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._height = rows.stop - rows.start
        for place in self._places():
            self._file.write(dataset[(rows, *place)].tobytes())

    def _places(self) -> Iterator[tuple[slice, ...]]:
        return _places([0] * len(self._shape), self._shape, self._chunks)

    def __getitem__(self, rows: slice) -> np.ndarray:
        values, offset = np.empty((rows.stop - rows.start, *self._shape), self._dtype), 0
        for place in self._places():
            part = values[(slice(None), *place)]
            width = part.nbytes // len(part)
            self._file.seek(offset + rows.start * width)
            part[...] = np.frombuffer(self._file.read(part.nbytes), self._dtype).reshape(part.shape)
            offset += self._height * width
        return values
