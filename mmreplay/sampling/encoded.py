"""Reads the encoded fields of a batch: fetches each group once, checks it, and has it decoded."""

from collections.abc import Iterator

import numpy as np

from mmreplay.errors import CorruptError
from mmreplay.kernels.reading.gatherer import Gatherer
from mmreplay.kernels.reading.groups import copy_groups, find_frames
from mmreplay.kernels.reading.selection import Selection
from mmreplay.layout.rows import GROUP_ROW_BYTES, PARTITION_SHIFT, STEP_MASK
from mmreplay.media import decoding
from mmreplay.media.groups import Frame, Group, as_array
from mmreplay.sampling.plan import Positions
from mmreplay.storage.reading.files import ADVICE
from mmreplay.storage.reading.view import View

_MOST_ROWS = (32 << 20) // GROUP_ROW_BYTES  # that are fetched before any is decoded

Found = list[tuple[int, int, np.ndarray]]  # a field's number, an output's position, and `find_frames` for it


class Encoded:
    """Its methods work on the windows of a selection."""

    def __init__(self, view: View, gatherer: Gatherer) -> None:
        self._view, self._gatherer = view, gatherer

    def frames(self, windows: Selection, number: int, is_next: bool) -> np.ndarray:
        """A field's value in each row, still encoded."""
        found = find_frames(self._view, windows, number, is_next)
        frames = as_array([None] * len(found))
        for part in self._parts(number, found):
            for row, frame in part:
                frames[row] = frame
        return frames

    def find(self, windows: Selection, wanted: Positions) -> Found:
        """Where the frames of some outputs lie."""
        return [
            (number, position, find_frames(self._view, windows, number, is_next))
            for number, sides in wanted.items()
            for is_next, position in sides.items()
        ]

    def fill(self, outputs: Found, arrays: tuple[np.ndarray, ...]) -> None:
        """Takes all of a batch's at once, so that no group is decoded twice."""
        for number in dict.fromkeys(number for number, _, _ in outputs):
            field = self._view.manifest.layout.placements[number].field
            own = [(arrays[position], found) for each, position, found in outputs if each == number]
            found = np.concatenate([found for _, found in own])
            values = [value for array, _ in own for value in array.reshape(-1, *field.shape)]
            for value, rows in zip(values, found[:, 1].tolist(), strict=True):
                if not rows:
                    value[...] = 0
            for part in self._parts(number, found):
                try:
                    decoding.decode_into((frame, values[row]) for row, frame in part)
                except decoding.Undecodable as error:
                    step = next(found[row, 3] for row, frame in part if frame.group == error.group)
                    raise CorruptError(
                        f"{field.name} of step {step} in {self._view.root} was damaged before it was "
                        f"stored: {error}; {ADVICE}"
                    ) from error

    def _parts(self, number: int, found: np.ndarray) -> Iterator[list[tuple[int, Frame]]]:
        """The rows that have a value, each with its frame. Those of one group come together."""
        owners: dict[tuple[int, int], list[tuple[int, int]]] = {}
        for row, (first, rows, index, _) in enumerate(found.tolist()):
            if rows:
                owners.setdefault((first, rows), []).append((row, index))
        view, part, size = self._view, [], 0
        for count, group in enumerate(sorted(owners), 1):
            part.append(group)
            size += group[1]
            if size >= _MOST_ROWS or count == len(owners):
                data = copy_groups(view, self._gatherer.workspace(view.manifest.layout), number, part)
                groups = [
                    self._checked(number, first, own) for (first, _), own in zip(part, data, strict=True)
                ]
                each = zip(groups, map(owners.__getitem__, part), strict=True)
                yield [(row, Frame(checked, index)) for checked, own in each for row, index in own]
                part, size = [], 0

    def _checked(self, number: int, first: int, data: np.ndarray) -> Group:
        """Only sealed files have checksums that the kernel tests."""
        try:
            return Group.checked(data)
        except CorruptError as error:
            manifest = self._view.manifest
            folder = manifest.column_folder(
                first >> PARTITION_SHIFT, manifest.layout.placements[number].column
            )
            raise CorruptError(f"{folder} is damaged at row {first & STEP_MASK}: {error}; {ADVICE}") from None
