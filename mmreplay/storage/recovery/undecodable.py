"""Finds the video that passes its checksums but does not decode, since its dataset was damaged."""

import bisect
import contextlib
import functools
import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from mmreplay.errors import MissingLibraryError
from mmreplay.layout.columns import Placement
from mmreplay.layout.rows import GROUP_INDEX, GROUP_REFERENCE, GROUP_ROW_BYTES, HAS_NEXT_OBS
from mmreplay.media import decoding
from mmreplay.media.groups import Frame, Group
from mmreplay.storage.format import sealed
from mmreplay.storage.ranges import Ranges, covering
from mmreplay.storage.reading.files import Files, group_ranges
from mmreplay.system import threads

_MOST_BYTES = 32 << 20  # of groups that are fetched before any is decoded


def undecodable(
    files: Files, placement: Placement, ids: np.ndarray, steps: np.ndarray
) -> list[tuple[Path, str, Ranges]]:
    """For each such place in these steps' video: its file, the problem, and the steps that it costs.

    A damaged frame costs all from its key frame to the next. Without the library, none is found. Images need
    no look: each was decoded on import.
    """
    field, found, indices = placement.field, [], dict[tuple[int, int], set[int]]()
    ranges = group_ranges(placement, steps)
    words = (placement.reference + GROUP_INDEX + GROUP_REFERENCE * np.arange(ranges.shape[1])) // 4
    frames = np.where(steps[:, :1] & HAS_NEXT_OBS, steps[:, words], steps[:, words[:1]])
    for (first, end), index in zip(ranges.reshape(-1, 2).tolist(), frames.ravel().tolist(), strict=True):
        if 0 < end - first <= placement.geometry.margin:
            indices.setdefault((first, end), set()).add(index)

    def attempt(job: tuple[tuple[int, int], Group]) -> None:
        (rows, group), out = job, np.empty(field.shape, field.dtype)
        for shown, needed in _runs(group, indices[rows]):
            try:
                decoding.decode_into((Frame(group, index), out) for index in needed)
            except decoding.Undecodable as error:
                lost = covering(ids[((ranges[..., 0] == rows[0]) & np.isin(frames, shown)).any(axis=1)])
                place = placement.column, rows[0] // placement.geometry.rows
                path = files.path(*place) if files.path(*place).exists() else files.plain_path(*place)
                found.append((path, f"was damaged before it was stored: {error}", lost))

    with contextlib.suppress(MissingLibraryError):
        for part in _videos(files, placement.column, sorted(indices)):
            threads.do_all(attempt, part, len(part) * field.size)
    return sorted(found)


def _runs(group: Group, indices: set[int]) -> Iterator[tuple[list[int], set[int]]]:
    """The indices from each key frame to the next, and with them those of the frames that they may build on.

    A decoder may mark only the damaged frame, which can be shown after those that it has spoilt.
    """
    packets = group.packets
    keys, orders = [p.order for p in packets if p.is_key], [p.order for p in packets]
    places = {order: place for place, order in enumerate(orders)}
    for number, run in itertools.groupby(sorted(indices), functools.partial(bisect.bisect, keys)):
        shown, key = list(run), keys[max(0, number - 1)]
        before = orders[places[key] : max(places.get(index, 0) for index in shown)]
        yield shown, {*shown, *(order for order in before if order >= key)}


def _videos(
    files: Files, number: int, wanted: list[tuple[int, int]]
) -> Iterator[list[tuple[tuple[int, int], Group]]]:
    """The groups of video among those with these first and end rows, some at a time."""
    column, part, size = files.columns[number], [], 0

    @functools.lru_cache(1)
    def rows_of(chunk: int) -> np.ndarray:
        mapping, is_sealed = files.map(number, chunk)
        data = sealed.decode(column, files.path(number, chunk))[0] if is_sealed else mapping.bytes()
        return data[: column.file_bytes].reshape(-1, GROUP_ROW_BYTES)

    for first, end in wanted:
        try:
            starts = {chunk: chunk * column.rows for chunk in column.chunks(first, end)}
            pieces = [rows_of(chunk)[max(0, first - at) : end - at] for chunk, at in starts.items()]
            group = Group.checked(np.concatenate(pieces).ravel())
        except OSError:  # it was evicted meanwhile, or the checksums have named it
            continue
        if group.is_video:
            part.append(((first, end), group))
            size += len(group.data)
        if size >= _MOST_BYTES:
            yield part
            part, size = [], 0
    yield part
