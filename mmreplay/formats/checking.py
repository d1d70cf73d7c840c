"""Reading for a copy. Sampling trusts uncompressed files, but a copy would pass their damage on as sound."""

from typing import Any

import numpy as np

from mmreplay.buffer import ReplayBuffer
from mmreplay.errors import CorruptError
from mmreplay.storage import shards
from mmreplay.storage.checksums import checksum
from mmreplay.storage.commits import Extent
from mmreplay.storage.damage import span_sums
from mmreplay.storage.files import open_sum
from mmreplay.storage.layout import NEXT, Column
from mmreplay.storage.mapping import Mapping

_MAPPED_BYTES = 16 << 30  # of a local store; each file is needed for a short while only
_ADVICE = "`mmreplay verify` names the steps, and with --repair keeps all the others"


def check_reads(buffer: ReplayBuffer) -> None:
    """From here on, each file must pass its checksums before the buffer reads from it."""
    view = buffer._handle.reader.view
    if not isinstance(view._remote, _CheckedFiles):
        view.close()
        view._remote = _CheckedFiles(buffer)


class _CheckedFiles:
    """Stands between a view and its files, whether those are local or in S3."""

    def __init__(self, buffer: ReplayBuffer) -> None:
        self._view, self._cache = buffer._handle.reader.view, buffer._handle.cache
        self.url = str(buffer.path)
        self.most_bytes = self._cache.most_bytes if self._cache else _MAPPED_BYTES

    def map(self, partition: int, number: int, chunk: int) -> tuple[Mapping, bool]:
        view = self._view
        files = view.files(partition)
        mapping, is_sealed = (
            self._cache.map(partition, number, chunk) if self._cache else files.map(number, chunk)
        )
        column, extent = files.columns[number], view.standings[partition].commit.extents[number]
        data = mapping.bytes()
        if number == NEXT:  # it has no checksums, so `follow` tests each link that it takes
            return mapping, is_sealed
        if not (
            _has_sound_index(column, data) if is_sealed else _has_sound_rows(column, data, chunk, extent)
        ):
            path = files.path(number, chunk) if is_sealed else files.plain_path(number, chunk)
            raise CorruptError(f"{self.url}/{path.relative_to(view.root)} fails its checksums; {_ADVICE}")
        return mapping, is_sealed


def _has_sound_index(column: Column, shard: np.ndarray) -> bool:
    """Its blocks are tested whenever they are decoded."""
    end = shards.index_bytes(column) - 4
    return bool(checksum(shard[:end]) == shard[end : end + 4].view(np.uint32)[0])


def _has_sound_rows(column: Column, data: np.ndarray, chunk: int, extent: Extent) -> bool:
    """Rows that a live writer has not committed yet have no checksums."""
    if chunk not in column.chunks(extent.first, extent.end):
        return True
    start, unsettled = chunk * column.rows, dict(extent.open_sums).get(chunk)
    sums = span_sums(column, data, extent.settled - start)
    expected = extent.sums[max(0, start // column.span - extent.first_sum) :][: len(sums)]
    return np.array_equal(sums, expected) and (
        unsettled is None or unsettled == open_sum(column, data, chunk, extent)
    )


def follow(buffer: ReplayBuffer, first: Any, length: int, last: Any) -> np.ndarray:
    """The ids of `length` steps from `first` on, in an episode that is known to go on as far as `last`."""
    handle = buffer._handle
    ids = handle.read(handle.reader.follow, int(first), length)
    found = buffer.get(np.append(ids, last), fields=("episode", "t"))
    is_own = (found["episode"] == found["episode"][-1]).all() and (np.diff(found["t"][:-1]) == 1).all()
    if len(ids) < length or not is_own:
        raise CorruptError(f"{buffer.path} has a wrong link after step {first}; {_ADVICE}")
    return ids
