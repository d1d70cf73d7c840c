"""The replay buffer as its users see it. Arguments are checked here; the work is done below."""

import functools
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

import numpy as np

from mmreplay import spaces
from mmreplay.adding import Adder
from mmreplay.arguments import as_array, integers, one_of, real, whole
from mmreplay.episodes import Episodes
from mmreplay.errors import NotAStoreError, SchemaError
from mmreplay.handle import Handle
from mmreplay.intake import convert
from mmreplay.sampling import priorities as priority_checks
from mmreplay.sampling.draw import id_pieces
from mmreplay.sampling.epoch import in_batches, shard_ids
from mmreplay.sampling.plan import Batch, Plan
from mmreplay.sampling.randomness import Randomness
from mmreplay.sampling.windows import CROSS, LOOKUP, PAD, TRANSITION, WITHIN, Rule
from mmreplay.schema import MAX_STREAMS
from mmreplay.storage.layout import PARTITION_SHIFT, STEP_MASK

Fields = Iterable[str | tuple[str | int, ...]] | None

_BOUNDARIES = {"within": WITHIN, "pad": PAD, "cross": CROSS}
_FLOAT64 = np.dtype(np.float64)
_MOST_ROWS = 1 << 31


class ReplayBuffer:
    """Steps on disk. `mmreplay.create` and `mmreplay.open` make one. Threads may share it."""

    def __init__(self, handle: Handle) -> None:
        self._handle, self._reader, self._adder = handle, handle.reader, Adder(handle)
        self._settings = handle.manifest.settings
        self._spaces = handle.manifest.layout.schema.spaces
        self._last_request: tuple[Any, Any] = None, None
        weakref.finalize(self, handle.close_unasked)  # which also runs at exit

    # What it is

    @property
    def path(self) -> Any:
        """A Path, or the address of a store in S3 as a string."""
        return self._handle.location

    @property
    def mode(self) -> str:
        return self._handle.mode

    @property
    def capacity(self) -> int | None:
        return self._settings.capacity

    @property
    def alpha(self) -> float:
        return self._settings.alpha

    @property
    def writers(self) -> int:
        return self._settings.writers

    @functools.cached_property
    def observation_space(self) -> Any:
        return spaces.build(self._spaces["obs"])

    @functools.cached_property
    def action_space(self) -> Any:
        return spaces.build(self._spaces["action"])

    @functools.cached_property
    def reward_space(self) -> Any:
        return spaces.build(self._spaces["reward"])

    @functools.cached_property
    def extras(self) -> dict[str, Any]:
        return dict(spaces.build(self._spaces["extras"]) or {})

    def __len__(self) -> int:
        return self._handle.read(self._reader.view.count)

    @property
    def total_added(self) -> int:
        """The steps ever added, evicted ones included."""
        return self._handle.read(lambda: int(self._reader.view.parts["end"].sum()))

    @property
    def info(self) -> dict[str, Any]:
        """JSON metadata of the caller's own, saved with commits."""
        return self._handle.info()

    @info.setter
    def info(self, values: Mapping[str, Any]) -> None:
        self._handle.info()._replace(values)

    def __repr__(self) -> str:
        state = "closed" if self._handle.is_closed else f"{len(self):,} steps, mode {self.mode!r}"
        return f"<ReplayBuffer at {str(self.path)!r}: {state}>"

    def _repr_html_(self) -> str:
        from mmreplay.reporting.summary import summary_html

        return summary_html(self)

    def __reduce__(self) -> tuple[Any, ...]:
        handle = self._handle
        place = (handle.cache.url, handle.cache.most_bytes) if handle.cache else (str(handle.root), 0)
        return _reopen, (*place, handle.manifest.store_id)

    # Adding

    def add(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any,
        *,
        extras: Any = None,
        stream: int = 0,
        priority: Any = None,
        is_last: Any = None,
        has_next_obs: Any = None,
    ) -> int:
        """Stores one step, and returns its id."""
        return self._adder.add(
            obs,
            action,
            reward,
            next_obs,
            terminated,
            truncated,
            extras,
            stream,
            priority,
            is_last,
            has_next_obs,
        )

    def add_vector(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any,
        *,
        extras: Any = None,
        streams: Any = None,
        mask: Any = None,
        priority: Any = None,
        is_last: Any = None,
        has_next_obs: Any = None,
    ) -> np.ndarray:
        """Stores a step for each of several streams. Returns their ids, with -1 where `mask` is false."""
        step = (obs, action, reward, next_obs, terminated, truncated)
        return self._adder.add_rows(
            *step, extras, priority, is_last, has_next_obs, streams=streams, mask=mask
        )

    def extend(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any,
        *,
        extras: Any = None,
        stream: int = 0,
        priority: Any = None,
        is_last: Any = None,
        has_next_obs: Any = None,
    ) -> np.ndarray:
        """Stores consecutive steps of one stream, and returns their ids."""
        step, stream = (obs, action, reward, next_obs, terminated, truncated), whole("stream", stream, 0)
        return self._adder.add_rows(*step, extras, priority, is_last, has_next_obs, stream=stream)

    def end_episode(self, stream: int = 0) -> None:
        """Cuts the stream's open episode, if it has one."""
        stream = whole("stream", stream, 0, MAX_STREAMS - 1)
        with self._handle.adding:
            self._handle.claim_writer().appender.cut(stream)

    def set_episode_info(self, episode_id: int, info: Any) -> None:
        self._handle.set_episode_info(self._id("episode_id", episode_id, 1 << 62), info)

    # Sampling

    def sample(
        self,
        batch_size: int,
        *,
        n_step: int = 1,
        gamma: float | None = None,
        prioritized: bool = False,
        beta: float = 0.4,
        fields: Fields = None,
        out: Batch | None = None,
        rng: np.random.Generator | None = None,
    ) -> Batch:
        """Draws transitions with replacement. `gamma` adds `discount`, and `prioritized` adds `weight`."""
        added = ("weight",) if prioritized else ()
        plan, rule, gamma = self._transitions(TRANSITION, n_step, gamma, fields, added)
        return self._draw(plan, rule, batch_size, gamma, beta, out, rng)

    def sample_sequences(
        self,
        batch_size: int,
        length: int,
        *,
        boundary: str = "within",
        stride: int = 1,
        layout: str = "transitions",
        prioritized: bool = False,
        beta: float = 0.4,
        fields: Fields = None,
        out: Batch | None = None,
        rng: np.random.Generator | None = None,
    ) -> Batch:
        """Draws arrays of shape [batch_size, length, ...], each row from one stream."""
        kind = _BOUNDARIES[one_of("boundary", boundary, tuple(_BOUNDARIES))]
        observations = one_of("layout", layout, ("transitions", "observations")) == "observations"
        rule = Rule(
            kind, whole("length", length, 1, _MOST_ROWS), whole("stride", stride, 1), int(observations)
        )
        added = ("is_first", "valid", "weight") if prioritized else ("is_first", "valid")
        plan = self._reader.plan(_field_names(fields), added, False, observations)
        return self._draw(plan, rule, batch_size, 1.0, beta, out, rng)

    def _transitions(
        self, kind: int, n_step: int, gamma: float | None, fields: Fields, added: tuple[str, ...] = ()
    ) -> tuple[Plan, Rule, float]:
        request, (last, resolved) = (kind, n_step, gamma, fields, added), self._last_request
        # A training loop asks the same again and again. Only what cannot change in place is remembered.
        is_plain = (
            (fields is None or type(fields) is tuple)
            and type(n_step) is int
            and (gamma is None or type(gamma) is float)
        )
        if is_plain and request == last:
            return resolved
        n_step = whole("n_step", n_step, 1)
        if gamma is not None:
            gamma, added = real("gamma", gamma, 0, 1), ("discount", *added)
        elif n_step > 1:
            raise SchemaError("gamma is required when n_step is above 1")
        plan = self._reader.plan(_field_names(fields), added, n_step > 1)
        resolved = plan, Rule(kind, n_step), gamma or 0.0
        if is_plain:
            self._last_request = request, resolved
        return resolved

    def _draw(
        self, plan: Plan, rule: Rule, count: int, gamma: float, beta: float, out: Batch | None, rng: Any
    ) -> Batch:
        handle, reader = self._handle, self._reader
        count, beta = whole("batch_size", count, 1, _MOST_ROWS // rule.rows), real("beta", beta, 0)
        with handle.reading:
            handle.check_open()
            seed = handle.random.seed(rng)
            batch = reader.view.read(reader.sample, plan, rule, count, seed, gamma, beta, out)
            if rng is None:
                handle.count_draw()
        return batch

    def update_priorities(self, ids: Any, priorities: Any) -> int:
        """Sets the priorities of steps, and returns how many ids were skipped because their step is gone."""
        ids, handle = self._ids(ids), self._handle
        values = convert("priorities", priorities, _FLOAT64, ids.shape)
        priority_checks.check("priorities", values, self._settings.alpha)
        with handle.reading:
            if handle.mode == "a":
                handle.claim_priorities()
            handle.check_open()
            return self._reader.view.read(self._reader.priorities.update, ids, values)

    def _id(self, name: str, value: Any, largest: int) -> int:
        if hasattr(value, "dtype"):
            self._ids(value)
        return whole(name, value, 0, largest)

    def _ids(self, ids: Any) -> np.ndarray:
        array = as_array("ids", ids)
        if array.dtype.itemsize < 8 and array.dtype.kind in "iu" and array.size:
            if self.writers > 1 or self.total_added > 1 << 31:
                raise SchemaError(
                    f"ids must stay int64: as {array.dtype}, those of this store lose their high bits"
                )
        return integers("ids", array)

    def priorities(self, ids: Any) -> np.ndarray:
        return self._handle.read(self._reader.look_up_priorities, self._ids(ids))

    # Reading by id

    def ids(self) -> np.ndarray:
        """The live ids, oldest first. With several writers, they come a partition at a time."""
        pieces = self._handle.read(id_pieces, self._reader.view, STEP_MASK)
        return np.concatenate([np.zeros(0, np.int64), *pieces])

    def get(
        self,
        ids: Any,
        *,
        n_step: int = 1,
        gamma: float | None = None,
        fields: Fields = None,
        out: Batch | None = None,
    ) -> Batch:
        """The transitions that start at ids of any shape. Raises KeyError if one is gone."""
        plan, rule, gamma = self._transitions(LOOKUP, n_step, gamma, fields)
        return self._handle.read(self._reader.get, plan, rule, self._ids(ids), gamma, out)

    def shift(self, ids: Any, offsets: Any) -> tuple[np.ndarray, np.ndarray]:
        """Moves ids within their episodes' live steps. Returns them, and whether each went the whole way."""
        pair = self._ids(ids), integers("offsets", offsets)
        try:
            ids, offsets = (array.copy() for array in np.broadcast_arrays(*pair))
        except ValueError:
            raise SchemaError(
                f"ids of shape {pair[0].shape} and offsets of {pair[1].shape} do not broadcast"
            ) from None
        return self._handle.read(self._reader.shift, ids, offsets.clip(-STEP_MASK, STEP_MASK, out=offsets))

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
        out: Batch | None = None,
        rng: np.random.Generator | None = None,
    ) -> Iterator[Batch]:
        """Yields each step that is live now once, passing over those that are evicted meanwhile.

        With `gamma` it yields only those that `sample` could draw, since a target needs to know the outcome.
        """
        kind = LOOKUP if gamma is None else TRANSITION
        plan, rule, discount = self._transitions(kind, n_step, gamma, fields)
        size, handle = whole("batch_size", batch_size, 1, _MOST_ROWS), self._handle
        if not isinstance(shard, tuple | list) or len(shard) not in (2, 4):
            raise SchemaError(f"shard must be a pair (index, count) or two such pairs in one, not {shard!r}")
        checked: tuple[int, ...] = ()
        for index, count in zip(shard[::2], shard[1::2], strict=True):
            count = whole("shard's count", count, 1, 1 << 24)
            checked += whole("shard's index", index, 0, count - 1), count
        with handle.reading:
            order = (
                (handle.random if seed is None else Randomness.seeded(seed)).seed(rng) if shuffle else None
            )
            pieces = handle.read(shard_ids, self._reader.view, order, checked)
            if shuffle and seed is None and rng is None:
                handle.count_draw()
        if kind == TRANSITION:  # before they are cut into batches, so that those are full
            pieces = (handle.read(self._reader.eligible, rule, ids) for ids in pieces)
        batches = (
            self._handle.read(self._reader.get_live, plan, rule, ids, discount, out, size)
            for ids in in_batches(pieces, size)
        )
        return (batch for batch in batches if batch is not None)

    @property
    def episodes(self) -> Episodes:
        """A snapshot. Taking it reads every live step's flags and reward."""
        return Episodes(self, self._handle)

    # Upkeep

    def flush(self) -> None:
        """Commits now: what was added or set so far will survive a power cut."""
        self._handle.flush()

    def clear(self) -> None:
        """Evicts every step. Ids go on counting, and new steps get the priority 1 again."""
        self._handle.evict(self._handle.manifest.partitions, lambda writer: writer.clear())

    def trim(self, before_id: int) -> None:
        """Evicts the steps below `before_id`, in that id's partition."""
        before_id = self._id("before_id", before_id, (self.writers << PARTITION_SHIFT) - 1)
        self._handle.evict([before_id >> PARTITION_SHIFT], lambda writer: writer.trim(before_id & STEP_MASK))

    def checkpoint(self, name: str) -> None:
        """Keeps the steps, priorities, random state and info as they are now. It copies almost nothing."""
        self._handle.checkpoint(name)

    def restore(self, name: str) -> None:
        """Goes back to a checkpoint. What was added since is lost, and its ids are issued again."""
        self._handle.restore(name)

    @property
    def checkpoints(self) -> list[str]:
        """Their names, oldest first."""
        return self._handle.checkpoint_names()

    def delete_checkpoint(self, name: str) -> None:
        self._handle.delete_checkpoint(name)

    def close(self) -> None:
        """Commits, seals the newest frames and gives up the locks. Closing twice is harmless."""
        self._handle.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _reopen(location: str, cache_bytes: int, store_id: str | None = None) -> ReplayBuffer:
    """Pickles name this function."""
    handle = Handle.at(location, "r", None, None, cache_bytes)
    if store_id not in (None, handle.manifest.store_id):
        handle.close()
        raise NotAStoreError(f"{location} was replaced by another store since this buffer was pickled")
    return ReplayBuffer(handle)


def _field_names(fields: Any) -> tuple[Any, ...] | None:
    if fields is None:
        return None
    try:
        names = (fields,) if isinstance(fields, str) else tuple(fields)
        hash(names)
    except TypeError:
        raise SchemaError(f"fields must be a list of names, not {fields!r}") from None
    return names
