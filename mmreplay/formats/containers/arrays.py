"""What every container gives: arrays whose rows are read once, in order."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from mmreplay.errors import DatasetError
from mmreplay.formats.reading import row_bytes, slices
from mmreplay.media.groups import holds_frames

_TEXT_BYTES = 4096  # a guess at the size of a value that has no fixed one


class OddValues(DatasetError):
    """An array is intact, but no space holds its values. `row` is the first that shows it, if known."""

    def __init__(self, message: str, row: int = 0) -> None:
        super().__init__(message)
        self.row = row


class Array:
    """Rows from blocks of any size. A container that can choose how many to read overrides `_some`.

    Args:
        rows: Their number, or -1 for a scalar.
        shape: That of one row.
        kind: "number", "text", "bytes" or "other". By default, the dtype tells.
    """

    is_regular = True  # its type alone shows that every value fits

    def __init__(
        self,
        name: str,
        rows: int,
        shape: tuple[int, ...],
        dtype: Any,
        blocks: Iterable[Any] = (),
        kind: str | None = None,
    ) -> None:
        self.name, self.rows, self.shape, self.dtype = name, rows, shape, np.dtype(dtype)
        is_number = self.dtype.kind in "biuf" and self.dtype.itemsize <= 8
        kind = kind or ("number" if is_number else "text" if self.dtype.kind == "U" else "other")
        self.kind = kind if all(shape) else "other"
        self._blocks, self._held = iter(blocks), np.empty(0)

    def take(self, count: int) -> np.ndarray:
        """The next `count` rows. Pictures may come as frames, which are still encoded."""
        if not count:
            return np.empty((0, *self.shape), self.dtype)
        parts, left = [], count
        while left:
            parts.append(self._some(left))
            left -= len(parts[-1])
        rows = parts[0] if len(parts) == 1 else np.concatenate(parts)
        return rows if holds_frames(rows) else rows.reshape(count, *self.shape)

    def _some(self, most: int) -> np.ndarray:
        """The next rows: at least one, and at most so many."""
        return np.array(self._sliced(most))  # a copy lets the block go while its rows wait to be stored

    def _sliced(self, most: int) -> Any:
        while not len(self._held):
            if (block := next(self._blocks, None)) is None:
                raise DatasetError(f"{self.name} has too few values")
            self._held = block
        rows, self._held = self._held[:most], self._held[most:]
        return rows

    def blocks(self) -> Iterator[np.ndarray]:
        """All rows, a piece at a time."""
        size = _TEXT_BYTES if self.dtype.hasobject else row_bytes(self.name, self.shape, self.dtype)
        return (self.take(rows.stop - rows.start) for rows in slices(self.rows, size))
