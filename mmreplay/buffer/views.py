"""The calls that read a store, which a buffer and its views share. Arguments are checked here."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from mmreplay.buffer.base import Buffer
from mmreplay.buffer.engine import Engine
from mmreplay.buffer.episodes import Episodes
from mmreplay.buffer.info_fields import InfoFields
from mmreplay.errors import ReadOnlyError, SchemaError
from mmreplay.kernels.reading.windows import LOOKUP, TRANSITION
from mmreplay.layout.rows import STEP_MASK
from mmreplay.sampling import requests
from mmreplay.sampling.draw import id_pieces
from mmreplay.sampling.epoch import in_batches, share_of_ids
from mmreplay.sampling.plan import Plan
from mmreplay.sampling.randomness import Randomness
from mmreplay.sampling.requests import MOST_ROWS, Fields, Request, Windows
from mmreplay.schema.arguments import integers, whole
from mmreplay.schema.trees import Batch
from mmreplay.storage.format.manifest import Manifest


class BufferView(Buffer):
    """Steps of an open store, to read. A `ReplayBuffer` is the view of them all, and can also change them."""

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine.manifest)
        self._engine, self._reader = engine, engine.reader
        self._info_fields = InfoFields(engine)

    # What it is

    @property
    def path(self) -> Any:
        """A Path, or the address of a store in S3 as a string."""
        return self._engine.location

    @property
    def capacity(self) -> int | None:
        """How many of the newest steps are kept. None keeps all."""
        return self._current().settings.capacity

    @property
    def writers(self) -> int:
        """How many handles may add at once."""
        return self._settings.writers

    def __len__(self) -> int:
        """The number of live steps."""
        return self._engine.read(self._reader.view.count)

    @property
    def total_added(self) -> int:
        """The steps ever added, evicted ones included."""
        return self._engine.read(self._reader.view.total_added)

    @property
    def info(self) -> dict[str, Any]:
        """JSON metadata of the caller's own, saved with commits. Set its keys, or assign a dict."""
        return self._engine.info()

    @info.setter
    def info(self, values: Mapping[str, Any]) -> None:
        self._engine.info().replace(values)

    def _add_rows(self, values: tuple[Any, ...], streams: Any, stream: int | None, mask: Any) -> np.ndarray:
        raise ReadOnlyError("a view only reads; add to the buffer that it was selected from")

    # Sampling

    def _current(self) -> Manifest:
        return self._engine.current()

    def _plan(self, keys: tuple[Any, ...]) -> Plan:
        return self._engine.plan(*keys, self._info_fields)

    def _draw(self, plan: Plan, request: Request, count: int, beta: float, out: Any, rng: Any) -> Batch:
        return self._engine.draw(plan, request.rule, request.gamma, count, beta, out, rng)

    def _update_priorities(self, ids: np.ndarray, priorities: np.ndarray) -> int:
        return self._engine.update_priorities(ids, priorities)

    def _id(self, name: str, value: Any, largest: int) -> int:
        if hasattr(value, "dtype"):
            self._ids(value)
        return whole(name, value, 0, largest)

    def _has_large_ids(self) -> bool:
        return self.writers > 1 or self.total_added > 1 << 31

    def priorities(self, ids: Any) -> np.ndarray:
        """The float64 priorities of `ids`, which may have any shape.

        Raises:
            KeyError: A step is gone.
        """
        return self._engine.read(self._reader.look_up_priorities, self._ids(ids))

    # Reading by id

    def ids(self) -> np.ndarray:
        """The live ids, oldest first. With several writers, they come a partition at a time."""
        pieces = self._engine.read(id_pieces, self._reader.view, STEP_MASK)
        return np.concatenate([np.zeros(0, np.int64), *pieces])

    def get(
        self,
        ids: Any,
        *,
        n_step: int = 1,
        gamma: float | None = None,
        fields: Fields = None,
        windows: Windows = None,
        out: Batch | None = None,
    ) -> Batch:
        """The transitions that start at given steps, with the keys of `sample`.

        Args:
            ids: Of any shape, which becomes the arrays' leading axes.
            n_step, gamma, fields, windows, out: As in `sample`.

        Raises:
            KeyError: A step is gone.
        """
        plan, (_, rule, gamma) = self._transitions(LOOKUP, n_step, gamma, fields, windows, False)
        return self._engine.read(self._reader.get, plan, rule, self._ids(ids), gamma, out)

    def get_sequences(
        self,
        starts: Any,
        length: int,
        *,
        boundary: str = "within",
        layout: str = "transitions",
        fields: Fields = None,
        out: Batch | None = None,
    ) -> Batch:
        """The sequences that start at given steps, with the keys of `sample_sequences`.

        Args:
            starts: Ids of any shape, which becomes the arrays' axes before `length`.
            length, boundary, layout, fields, out: As in `sample_sequences`.

        Raises:
            KeyError: A step is gone.
            NotEnoughData: `sample_sequences` would not start at a step, as when too few follow it yet.
        """
        plan, (_, rule, gamma) = self._sequences(length, boundary, 1, layout, fields)
        starts = self._ids(starts)
        whole("the number of starts", starts.size, 0, MOST_ROWS // rule.rows)
        return self._engine.read(self._reader.get, plan, rule, starts, gamma, out)

    def shift(self, ids: Any, offsets: Any) -> tuple[np.ndarray, np.ndarray]:
        """Moves ids along their episodes. Returns the new ids, and whether each went the whole way.

        Args:
            ids: Of any shape.
            offsets: Steps forward, or back if negative, broadcast with `ids`. A move stops at the
                episode's first or last live step.

        Raises:
            KeyError: A step is gone.
        """
        pair = self._ids(ids), integers("offsets", offsets)
        try:
            ids, offsets = (array.copy() for array in np.broadcast_arrays(*pair))
        except ValueError:
            raise SchemaError(
                f"ids of shape {pair[0].shape} and offsets of {pair[1].shape} do not broadcast"
            ) from None
        return self._engine.read(self._reader.shift, ids, offsets.clip(-STEP_MASK, STEP_MASK, out=offsets))

    def epoch(
        self,
        batch_size: int,
        *,
        shuffle: bool = True,
        seed: int | None = None,
        shard: tuple[int, ...] = (0, 1),
        n_step: int = 1,
        gamma: float | None = None,
        fields: Fields = None,
        windows: Windows = None,
        out: Batch | None = None,
        rng: np.random.Generator | None = None,
    ) -> Iterator[Batch]:
        """Yields each step that is live now once, passing over those that are evicted meanwhile.

        Args:
            batch_size: The steps in a batch. One can be short.
            shuffle: Whether the order is random.
            seed: Of the order. By default it comes from the buffer's random state.
            shard: `(i, n)` takes the i-th of n shares that do not overlap, and `(i, n, j, m)` the j-th of m
                shares of that.
            gamma: As in `sample`. With it, only the steps that `sample` can draw are yielded.
            n_step, fields, windows, out, rng: As in `sample`.
        """
        kind = LOOKUP if gamma is None else TRANSITION
        plan, (_, rule, discount) = self._transitions(kind, n_step, gamma, fields, windows, False)
        size, engine = whole("batch_size", batch_size, 1, MOST_ROWS), self._engine
        share = requests.share(shard)
        with engine.reading:
            order = (
                (engine.random if seed is None else Randomness.seeded(seed)).seed(rng) if shuffle else None
            )
            pieces = engine.read(share_of_ids, self._reader.view, order, share)
            if shuffle and seed is None and rng is None:
                engine.count_draw()
        if kind == TRANSITION:  # before they are cut into batches, so that those are full
            pieces = (engine.read(self._reader.eligible, rule, ids) for ids in pieces)
        batches = (
            self._engine.read(self._reader.get_live, plan, rule, ids, discount, out, size)
            for ids in in_batches(pieces, size)
        )
        return (batch for batch in batches if batch is not None)

    @property
    def episodes(self) -> Episodes:
        """A snapshot of the episodes, in order of id. Taking it reads every live step's flags and reward."""
        return Episodes(self, self._engine)

    def close(self) -> None:
        """Does nothing. A view closes with its buffer."""


def engine_of(buffer: BufferView) -> Engine:
    """The way in for the rest of the package. The engine closes once nothing refers to its buffer."""
    return buffer._engine
