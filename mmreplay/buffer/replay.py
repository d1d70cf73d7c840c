"""The replay buffer as its users see it. Arguments are checked here; the work is done below."""

import functools
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, Self

import numpy as np

from mmreplay.buffer import history
from mmreplay.buffer.engine import Engine
from mmreplay.buffer.episodes import Episodes
from mmreplay.buffer.values import convert
from mmreplay.errors import NotAStoreError, SchemaError
from mmreplay.kernels.adding.append import SKIPPED
from mmreplay.kernels.priorities.updates import check_priorities
from mmreplay.kernels.reading.windows import LOOKUP, TRANSITION, Rule
from mmreplay.layout.rows import PARTITION_SHIFT, STEP_MASK
from mmreplay.sampling import requests
from mmreplay.sampling.draw import id_pieces
from mmreplay.sampling.epoch import in_batches, share_of_ids
from mmreplay.sampling.plan import Plan
from mmreplay.sampling.randomness import Randomness
from mmreplay.sampling.requests import MOST_ROWS, Fields
from mmreplay.schema import spaces
from mmreplay.schema.arguments import as_array, integers, real, whole
from mmreplay.schema.fields import MAX_STREAMS
from mmreplay.schema.trees import Batch
from mmreplay.storage.writing.writer import Writer

_FLOAT64 = np.dtype(np.float64)


class ReplayBuffer:
    """Steps on disk. `mmreplay.create` and `mmreplay.open` make one. Threads may share it."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._reader = engine, engine.reader
        self._settings = engine.manifest.settings
        self._spaces = engine.manifest.layout.schema.spaces
        self._last_request: tuple[Any, Any] = None, None
        weakref.finalize(self, engine.close_unasked)  # which also runs at exit

    # What it is

    @property
    def path(self) -> Any:
        """A Path, or the address of a store in S3 as a string."""
        return self._engine.location

    @property
    def mode(self) -> str:
        return self._engine.mode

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
        return self._engine.read(self._reader.view.count)

    @property
    def total_added(self) -> int:
        """The steps ever added, evicted ones included."""
        return self._engine.read(self._reader.view.total_added)

    @property
    def info(self) -> dict[str, Any]:
        """JSON metadata of the caller's own, saved with commits."""
        return self._engine.info()

    @info.setter
    def info(self, values: Mapping[str, Any]) -> None:
        self._engine.info().replace(values)

    def __repr__(self) -> str:
        state = "closed" if self._engine.is_closed else f"{len(self):,} steps, mode {self.mode!r}"
        return f"<ReplayBuffer at {str(self.path)!r}: {state}>"

    def _repr_html_(self) -> str:
        from mmreplay.reporting.summary import summary_html

        return summary_html(self)

    def __reduce__(self) -> tuple[Any, ...]:
        engine = self._engine
        place = (engine.cache.url, engine.cache.most_bytes) if engine.cache else (str(engine.root), 0)
        return _reopen, (*place, engine.manifest.store_id)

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
        engine = self._engine
        with engine.adding:
            step = engine.intake.step(
                obs, action, reward, next_obs, terminated, truncated,
                extras, stream, priority, is_last, has_next_obs,
            )  # fmt: skip
            return (engine.committer.writer or engine.claim_writer()).add(*step)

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
        with self._engine.adding:
            rows = self._engine.intake.rows(
                *step, extras, priority, is_last, has_next_obs, streams=streams, mask=mask
            )
            end = self._engine.append(rows)
        if mask is None:
            return np.arange(end - len(rows.flags), end)
        ids, kept = np.full(len(rows.flags), -1), rows.flags & SKIPPED == 0
        ids[kept] = np.arange(end - np.count_nonzero(kept), end)
        return ids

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
        with self._engine.adding:
            rows = self._engine.intake.rows(*step, extras, priority, is_last, has_next_obs, stream=stream)
            end = self._engine.append(rows)
        return np.arange(end - len(rows.flags), end)

    def end_episode(self, stream: int = 0) -> None:
        """Cuts the stream's open episode, if it has one."""
        stream = whole("stream", stream, 0, MAX_STREAMS - 1)
        with self._engine.adding:
            self._engine.claim_writer().cut(stream)

    def set_episode_info(self, episode_id: int, info: Any) -> None:
        self._engine.set_episode_info(self._id("episode_id", episode_id, 1 << 62), info)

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
        plan, rule, gamma = self._transitions(TRANSITION, n_step, gamma, fields, prioritized)
        count = whole("batch_size", batch_size, 1, MOST_ROWS)
        return self._engine.draw(plan, rule, gamma, count, real("beta", beta, 0), out, rng)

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
        keys, rule, gamma = requests.sequences(length, boundary, stride, layout, fields, prioritized)
        plan, count = self._engine.plan(*keys), whole("batch_size", batch_size, 1, MOST_ROWS // rule.rows)
        return self._engine.draw(plan, rule, gamma, count, real("beta", beta, 0), out, rng)

    def _transitions(
        self, kind: int, n_step: int, gamma: float | None, fields: Fields, prioritized: bool = False
    ) -> tuple[Plan, Rule, float]:
        given, (last, resolved) = (kind, n_step, gamma, fields, prioritized), self._last_request
        # A training loop asks the same again and again. Only what cannot change in place is remembered.
        is_plain = (
            (fields is None or type(fields) is tuple)
            and type(n_step) is int
            and (gamma is None or type(gamma) is float)
        )
        if is_plain and given == last:
            return resolved
        keys, rule, discount = requests.transitions(*given)
        resolved = self._engine.plan(*keys), rule, discount
        if is_plain:
            self._last_request = given, resolved
        return resolved

    def update_priorities(self, ids: Any, priorities: Any) -> int:
        """Sets the priorities of steps, and returns how many ids were skipped because their step is gone."""
        ids = self._ids(ids)
        values = convert("priorities", priorities, _FLOAT64, ids.shape)
        check_priorities("priorities", values, self._settings.alpha)
        return self._engine.update_priorities(ids, values)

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
        out: Batch | None = None,
    ) -> Batch:
        """The transitions that start at ids of any shape. Raises KeyError if one is gone."""
        plan, rule, gamma = self._transitions(LOOKUP, n_step, gamma, fields)
        return self._engine.read(self._reader.get, plan, rule, self._ids(ids), gamma, out)

    def shift(self, ids: Any, offsets: Any) -> tuple[np.ndarray, np.ndarray]:
        """Moves ids within their episodes' live steps. Returns them, and whether each went the whole way."""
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
        out: Batch | None = None,
        rng: np.random.Generator | None = None,
    ) -> Iterator[Batch]:
        """Yields each step that is live now once, passing over those that are evicted meanwhile.

        With `gamma` it yields only those that `sample` could draw, since a target needs to know the outcome.
        """
        kind = LOOKUP if gamma is None else TRANSITION
        plan, rule, discount = self._transitions(kind, n_step, gamma, fields)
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
        """A snapshot. Taking it reads every live step's flags and reward."""
        return Episodes(self, self._engine)

    # Upkeep

    def flush(self) -> None:
        """Commits now: what was added or set so far will survive a power cut."""
        self._engine.flush()

    def clear(self) -> None:
        """Evicts every step. Ids go on counting, and new steps get the priority 1 again."""
        history.evict(self._engine, self._engine.manifest.partitions, Writer.clear)

    def trim(self, before_id: int) -> None:
        """Evicts the steps below `before_id`, in that id's partition."""
        before_id = self._id("before_id", before_id, (self.writers << PARTITION_SHIFT) - 1)
        history.evict(
            self._engine, [before_id >> PARTITION_SHIFT], lambda writer: writer.trim(before_id & STEP_MASK)
        )

    def checkpoint(self, name: str) -> None:
        """Keeps the steps, priorities, random state and info as they are now. It copies almost nothing."""
        history.checkpoint(self._engine, name)

    def restore(self, name: str) -> None:
        """Goes back to a checkpoint. What was added since is lost, and its ids are issued again."""
        history.restore(self._engine, name)

    @property
    def checkpoints(self) -> list[str]:
        """Their names, oldest first."""
        return history.checkpoint_names(self._engine)

    def delete_checkpoint(self, name: str) -> None:
        history.delete_checkpoint(self._engine, name)

    def close(self) -> None:
        """Commits, seals the newest frames and gives up the locks. Closing twice is harmless."""
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def engine_of(buffer: ReplayBuffer) -> Engine:
    """The way in for the rest of the package. The engine closes once nothing refers to its buffer."""
    return buffer._engine


def _reopen(location: str, cache_bytes: int, store_id: str | None = None) -> ReplayBuffer:
    """Pickles name this function, as `mmreplay.buffer._reopen`."""
    engine = Engine.at(location, "r", None, None, cache_bytes)
    if store_id not in (None, engine.manifest.store_id):
        engine.close()
        raise NotAStoreError(f"{location} was replaced by another store since this buffer was pickled")
    return ReplayBuffer(engine)


_reopen.__module__ = "mmreplay.buffer"
