"""Reading a store in order to write another, which must take over neither damage nor gaps."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from mmreplay.buffer import BufferView, engine_of
from mmreplay.errors import CorruptError, DatasetError, GoneError
from mmreplay.sampling.requests import Fields
from mmreplay.schema.fields import FieldPath
from mmreplay.schema.trees import Batch
from mmreplay.storage.reading.files import ADVICE


class Checked:
    """Reads through the checksums, and only while ids mean what they meant when it was made."""

    def __init__(self, buffer: BufferView, on_eviction: str) -> None:
        """`on_eviction` is the message for steps that a writer takes away before they are read."""
        self._buffer, self._engine, self._on_eviction = buffer, engine_of(buffer), on_eviction
        self._engine.check_reads()
        self._history, self._deletions = self._engine.state().history, self._engine.deletions()

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Goes around any other read of the buffer. A writer may add steps meanwhile."""
        try:
            yield
        except (CorruptError, GoneError) as error:
            self._check_history()  # which would be the real cause
            # A link into steps that were deleted meanwhile only looks wrong.
            if isinstance(error, GoneError) or self._engine.deletions() != self._deletions:
                raise DatasetError(self._on_eviction) from None
            raise
        self._check_history()

    def _check_history(self) -> None:
        if self._engine.state().history != self._history:
            raise DatasetError(
                f"{self._buffer.path} was restored, repaired or compacted while it was read; try again"
            ) from None

    def get(self, ids: np.ndarray, fields: Fields) -> Batch:
        with self.reading():
            return self._buffer.get(ids, fields=fields)

    def frames(self, ids: np.ndarray, path: FieldPath) -> np.ndarray:
        with self.reading():
            return self._engine.frames(ids, path)

    def follow(self, first: Any, length: int, last: Any) -> np.ndarray:
        """The ids of `length` steps from `first` on, in an episode that is known to go on as far as `last`.

        The links between steps have no checksums, so each one that is taken is tested.
        """
        with self.reading():
            ids = self._engine.follow(int(first), length)
            found = self._buffer.get(np.append(ids, last), fields=("episode", "t"))
            is_own = (found["episode"] == found["episode"][-1]).all() and (
                np.diff(found["t"][:-1]) == 1
            ).all()
            if len(ids) < length or not is_own:
                raise CorruptError(f"{self._buffer.path} has a wrong link after step {first}; {ADVICE}")
        return ids
