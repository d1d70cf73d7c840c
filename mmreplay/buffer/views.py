"""The calls that read a store, which a buffer and its views share. Arguments are checked here."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from mmreplay.buffer.base import Buffer
from mmreplay.buffer.engine import Engine
from mmreplay.buffer.episodes import Episode, Episodes, chosen_by_id, id_of, split_in_two
from mmreplay.buffer.info_fields import InfoFields
from mmreplay.errors import ClosedError, GoneError, ReadOnlyError, SchemaError
from mmreplay.kernels.reading.windows import LOOKUP, TRANSITION
from mmreplay.layout.rows import STEP_MASK
from mmreplay.sampling import requests
from mmreplay.sampling.epoch import in_batches, share_of_ids
from mmreplay.sampling.plan import Plan
from mmreplay.sampling.randomness import Randomness
from mmreplay.sampling.reader import Reader
from mmreplay.sampling.requests import MOST_ROWS, Fields, Request, Windows
from mmreplay.sampling.scope import ChosenEpisodes, Criteria
from mmreplay.schema.arguments import integers, real, whole
from mmreplay.schema.fields import MAX_STREAMS
from mmreplay.schema.trees import Batch
from mmreplay.storage.format.manifest import Manifest
from mmreplay.system.markup import counted


class BufferView(Buffer):
    """Steps of an open store, to read. A `ReplayBuffer` is the view of them all, and can also change them."""

    def __init__(
        self, engine: Engine, parent: "BufferView | None" = None, criteria: Criteria | None = None
    ) -> None:
        super().__init__(engine.manifest)
        self._engine, self._parent = engine, parent  # the buffer would close if nothing referred to it
        self._reader: Reader = (
            parent._reader.narrowed(criteria) if parent is not None and criteria else engine.reader
        )
        self._splits = 0  # how many it came through
        self._info_fields: InfoFields = InfoFields(engine) if parent is None else parent._info_fields

    # What it is

    @property
    def path(self) -> Any:
        """A Path, or the address of a store in S3 as a string."""
        return self._engine.location

    @property
    def mode(self) -> str:
        """Either "r", which only reads, or "a", which may also change the store. A view has "r"."""
        return self._engine.mode if self._parent is None else "r"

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
        return self._engine.read(self._reader.count)

    @property
    def total_added(self) -> int:
        """The steps ever added, evicted ones included."""
        return self._engine.read(self._reader.view.total_added)

    @property
    def info(self) -> dict[str, Any]:
        """JSON metadata of the caller's own, saved with commits. Set its keys, or assign a dict.

        A view gives a copy that cannot be set.
        """
        info = self._engine.info()
        return info if self._parent is None else info.read_only(_refuse_info)

    @info.setter
    def info(self, values: Mapping[str, Any]) -> None:
        if self._parent is not None:
            _refuse_info()
        self._engine.info().replace(values)

    def _add_rows(self, values: tuple[Any, ...], streams: Any, stream: int | None, mask: Any) -> np.ndarray:
        raise ReadOnlyError("a view only reads; add to the buffer that it was selected from")

    # Sampling

    def _current(self) -> Manifest:
        return self._engine.current()

    def _plan(self, keys: tuple[Any, ...]) -> Plan:
        return self._engine.plan(*keys, self._info_fields)

    def _draw(self, plan: Plan, request: Request, count: int, beta: float, out: Any, rng: Any) -> Batch:
        return self._engine.draw(plan, request.rule, request.gamma, count, beta, out, rng, self._reader)

    def _update_priorities(self, ids: np.ndarray, priorities: np.ndarray) -> int:
        engine, scope = self._engine, self._reader.scope
        if scope.is_whole:
            return engine.update_priorities(ids, priorities)
        # They are skipped, not refused: a view of the newest may have moved on since they were drawn.
        is_outside = ~engine.read(scope.holds, ids) & (ids != -1)
        return int(is_outside.sum()) + engine.update_priorities(np.where(is_outside, -1, ids), priorities)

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
        return self._engine.read(self._reader.ids)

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

        Without `gamma`, `fields` and `windows` they also have `is_cut`, so that `extend` can take them.

        Args:
            ids: Of any shape, which becomes the arrays' leading axes.
            n_step, gamma, fields, windows, out: As in `sample`.

        Raises:
            KeyError: A step is gone.
        """
        plan, (_, rule, gamma) = self._transitions(
            LOOKUP, n_step, gamma, fields, windows, _cuts(gamma, fields, windows, out)
        )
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

        Raises:
            NotEnoughData: It is a view without a step. This comes in place of the first batch.
        """
        kind = LOOKUP if gamma is None else TRANSITION
        added = () if shuffle else _cuts(gamma, fields, windows, out)
        plan, (_, rule, discount) = self._transitions(kind, n_step, gamma, fields, windows, added)
        size, engine = whole("batch_size", batch_size, 1, MOST_ROWS), self._engine
        share = requests.share(shard)
        with engine.reading:
            order = (
                (engine.random if seed is None else Randomness.seeded(seed)).seed(rng) if shuffle else None
            )
            pieces = engine.read(share_of_ids, self._reader.scope, engine.read, order, share)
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
        """A snapshot of the episodes, in order of id."""
        return Episodes(self, self._engine, self._reader)

    # Views

    def select(self, *, episodes: Any = None, streams: Any = None, newest: int | None = None) -> "BufferView":
        """A view of the steps that meet all that is given. It has the reading calls, with the same ids.

        It copies nothing, follows the store, and closes with its buffer.

        Args:
            episodes: Their ids, or members of `episodes`.
            streams: Their numbers. They need not have steps yet.
            newest: A count of steps, of all that are here. Select again for the newest of a selection.

        Raises:
            KeyError: An episode has no step here.
            SchemaError: The selection can never have a step.
        """
        self._engine.check_open()
        allowed, chosen = self._reader.scope.streams, None
        newest = None if newest is None else whole("newest", newest, 1)
        if streams is not None:
            streams = np.unique(_listed("streams", streams))
            for stream in streams[[0, -1]].tolist():
                whole("a stream", stream, 0, MAX_STREAMS - 1)
            if allowed is not None and not np.isin(streams, allowed).any():
                raise SchemaError("the selection is empty: this view has none of those streams")
        if episodes is not None:
            chosen = chosen_by_id(self.episodes, self._episode_ids(episodes))
        among = chosen or self._reader.scope.chosen
        if among and streams is not None and not np.isin(among.streams, streams).any():
            raise SchemaError("the selection is empty: none of its episodes is in those streams")
        return self._narrowed(Criteria(chosen, streams, newest), self._splits)

    def _episode_ids(self, episodes: Any) -> np.ndarray:
        if isinstance(episodes, np.ndarray):
            return _listed("episodes", self._ids(episodes) if episodes.dtype.kind in "iu" else episodes)
        members = list(episodes) if isinstance(episodes, Iterable) else [episodes]
        ids = [id_of(own, self._engine) if isinstance(own, Episode) else own for own in members]
        return _listed("episodes", ids)

    def split(self, fraction: float, *, seed: int = 0) -> tuple["BufferView", "BufferView"]:
        """Two views that share out the episodes which are here now. Each gets at least one.

        An episode's side follows from its id, so it stays when others come or go. The exception is a split
        of so few episodes that a side would be empty.

        Args:
            fraction: About the second view's share of the episodes, above 0 and below 1.
            seed: The same seed and fraction give the same split, in any process.

        Raises:
            NotEnoughData: There are fewer than two episodes.
        """
        if real("fraction", fraction, 0, 1) in (0, 1):
            raise SchemaError(f"fraction must be above 0 and below 1, or one view is empty; it is {fraction}")
        seed, depth = whole("seed", seed, 0, 1 << 128), self._splits
        first, second = split_in_two(self.episodes, float(fraction), seed, depth)
        return self._narrowed(Criteria(first), depth + 1), self._narrowed(Criteria(second), depth + 1)

    def _narrowed(self, criteria: Criteria, splits: int) -> "BufferView":
        view = BufferView(self._engine, self, criteria)
        view._splits = splits
        return view

    def __repr__(self) -> str:
        try:
            state = counted(len(self), "step")
        except (ClosedError, GoneError) as error:
            state = "closed" if isinstance(error, ClosedError) else "outdated"
        return f"<view of {str(self.path)!r}: {state}>"

    def __reduce__(self) -> tuple[Any, ...]:
        chosen, streams, newest = self._reader.scope.criteria
        return _select_again, (self._parent, chosen and tuple(chosen), streams, newest, self._splits)

    def close(self) -> None:
        """Does nothing. A view closes with its buffer."""


def _refuse_info() -> None:
    raise ReadOnlyError("a view only reads; set the info of the buffer that it was selected from")


def _cuts(gamma: float | None, fields: Fields, windows: Windows, out: Batch | None) -> tuple[str, ...]:
    """Whole steps may be on their way to another store, where nothing else would keep episodes apart."""
    is_whole = gamma is None and fields is None and windows is None
    return ("is_cut",) if is_whole and (out is None or (isinstance(out, Mapping) and "is_cut" in out)) else ()


def engine_of(buffer: BufferView) -> Engine:
    """The way in for the rest of the package. The engine closes once nothing refers to its buffer."""
    return buffer._engine


def advance(view: BufferView, ids: np.ndarray, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For the rest of the package: `Reader.advance`, which takes C-ordered int64 arrays of one shape."""
    return view._engine.read(view._reader.advance, ids, offsets)


def _listed(name: str, values: Any) -> np.ndarray:
    """One or more integers as a flat array."""
    is_lazy = isinstance(values, Iterable) and not hasattr(values, "dtype")
    array = integers(name, list(values) if is_lazy else values).ravel()
    if not array.size:
        raise SchemaError(f"the selection is empty, since {name} is")
    return array


def _select_again(
    parent: BufferView, chosen: Any, streams: np.ndarray | None, newest: int | None, splits: int
) -> BufferView:
    """Pickles name this function."""
    return parent._narrowed(Criteria(chosen and ChosenEpisodes(*chosen), streams, newest), splits)
