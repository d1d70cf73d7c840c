"""The replay buffer as its users see it. Arguments are checked here; the work is done below."""

import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from mmreplay.buffer import history
from mmreplay.buffer.base import Buffer
from mmreplay.buffer.engine import Engine
from mmreplay.buffer.episodes import Episodes
from mmreplay.buffer.summary import summary_html
from mmreplay.errors import NotAStoreError, SchemaError
from mmreplay.kernels.adding.append import SKIPPED
from mmreplay.kernels.reading.windows import LOOKUP, TRANSITION
from mmreplay.layout.rows import PARTITION_SHIFT, STEP_MASK
from mmreplay.sampling import requests
from mmreplay.sampling.draw import id_pieces
from mmreplay.sampling.epoch import in_batches, share_of_ids
from mmreplay.sampling.plan import Plan
from mmreplay.sampling.randomness import Randomness
from mmreplay.sampling.requests import MOST_ROWS, Fields, Request
from mmreplay.schema.arguments import integers, whole
from mmreplay.schema.fields import MAX_STREAMS
from mmreplay.schema.trees import Batch
from mmreplay.storage.writing.writer import Writer


class ReplayBuffer(Buffer):
    """An open store of steps on disk. `mmreplay.create` and `mmreplay.open` make one.

    Threads may share it. Pickled or forked, it arrives read-only.

    Besides the errors that each method names, any may raise:
        SchemaError: A value or an argument does not fit.
        PermissionError: The call writes, and the mode is "r".
        ValueError: The buffer is closed.
        CorruptError: A file is damaged or missing.
        OSError: The disk is full or failed, or the store was moved, deleted or replaced.
    """

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine.manifest)
        self._engine, self._reader = engine, engine.reader
        weakref.finalize(self, engine.close_unasked)  # which also runs at exit

    # What it is

    @property
    def path(self) -> Any:
        """A Path, or the address of a store in S3 as a string."""
        return self._engine.location

    @property
    def mode(self) -> str:
        """Either "r", which only reads, or "a", which may add steps and save priorities."""
        return self._engine.mode

    @property
    def capacity(self) -> int | None:
        """How many of the newest steps are kept. None keeps all."""
        return self._settings.capacity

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

    def __repr__(self) -> str:
        state = "closed" if self._engine.is_closed else f"{len(self):,} steps, mode {self.mode!r}"
        return f"<ReplayBuffer at {str(self.path)!r}: {state}>"

    def _repr_html_(self) -> str:
        return summary_html(self._engine)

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
        """Stores one step, and returns its id.

        Args:
            obs: The observation. If it is not the stream's last `next_obs`, the episode is cut before it.
            action: None if the store has no actions.
            reward: None if the store has no rewards.
            next_obs: At an episode's end the final observation, not the reset's. None if it is unknown.
            terminated: Whether the task ended, so that no value follows.
            truncated: Whether the episode was stopped from outside, as by a time limit.
            extras: A dict with a value for each declared extra.
            stream: The number of the environment that the step comes from.
            priority: By default the largest so far.
            is_last: Whether the episode ends here. By default `terminated or truncated`.
            has_next_obs: False if `next_obs` is unknown. It then reads as zeros.

        Raises:
            SchemaError: A value does not fit its space. Nothing is stored.
            LockedError: The store already has as many writers as it allows.
            OSError: The disk is full. Add again once there is room.
        """
        engine = self._engine
        with engine.adding:
            step = engine.intake.step(
                obs, action, reward, next_obs, terminated, truncated,
                extras, stream, priority, is_last, has_next_obs,
            )  # fmt: skip
            return (engine.committer.writer or engine.claim_writer()).add(step)

    def _add_rows(self, values: tuple[Any, ...], streams: Any, stream: int | None, mask: Any) -> np.ndarray:
        with self._engine.adding:
            rows = self._engine.intake.rows(*values, streams=streams, stream=stream, mask=mask)
            end = self._engine.append(rows)
        if mask is None:
            return np.arange(end - len(rows.flags), end)
        ids, kept = np.full(len(rows.flags), -1), rows.flags & SKIPPED == 0
        ids[kept] = np.arange(end - np.count_nonzero(kept), end)
        return ids

    def end_episode(self, stream: int = 0) -> None:
        """Cuts the open episode of `stream`, if it has one, so that no window runs on into the next step.

        Raises:
            LockedError: The store already has as many writers as it allows.
        """
        stream = whole("stream", stream, 0, MAX_STREAMS - 1)
        with self._engine.adding:
            self._engine.claim_writer().cut(stream)

    def set_episode_info(self, episode_id: int, info: Any) -> None:
        """Sets an episode's `info`, which is saved with the next commit.

        Args:
            episode_id: As in a batch's key `episode`, or in `episodes`.
            info: Any JSON value.

        Raises:
            KeyError: There is no such episode.
        """
        self._engine.set_episode_info(self._id("episode_id", episode_id, 1 << 62), info)

    # Sampling

    def _plan(self, keys: tuple[Any, ...]) -> Plan:
        return self._engine.plan(*keys)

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
        out: Batch | None = None,
    ) -> Batch:
        """The transitions that start at given steps, with the keys of `sample`.

        Args:
            ids: Of any shape, which becomes the arrays' leading axes.
            n_step, gamma, fields, out: As in `sample`.

        Raises:
            KeyError: A step is gone.
        """
        plan, (_, rule, gamma) = self._transitions(LOOKUP, n_step, gamma, fields)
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
            n_step, fields, out, rng: As in `sample`.
        """
        kind = LOOKUP if gamma is None else TRANSITION
        plan, (_, rule, discount) = self._transitions(kind, n_step, gamma, fields)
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

    # Upkeep

    def flush(self) -> None:
        """Commits now: what was added or set so far will survive a power cut."""
        self._engine.flush()

    def clear(self) -> None:
        """Evicts every step. Ids go on counting, and new steps get the priority 1 again.

        Raises:
            LockedError: Another handle is adding steps.
        """
        history.evict(self._engine, self._engine.manifest.partitions, Writer.clear)

    def trim(self, before_id: int) -> None:
        """Evicts the steps below `before_id`, in that id's partition.

        Raises:
            LockedError: Another handle is adding steps to that partition.
        """
        before_id = self._id("before_id", before_id, (self.writers << PARTITION_SHIFT) - 1)
        history.evict(
            self._engine, [before_id >> PARTITION_SHIFT], lambda writer: writer.trim(before_id & STEP_MASK)
        )

    def checkpoint(self, name: str) -> None:
        """Keeps the steps, priorities, random state and infos as they are now. It copies almost nothing.

        Args:
            name: 1 to 100 ASCII letters, digits and `._-`, starting with a letter or digit.

        Raises:
            FileExistsError: The name is taken.
        """
        history.checkpoint(self._engine, name)

    def restore(self, name: str) -> None:
        """Goes back to the checkpoint `name`. What was added since is lost, and its ids are issued again.

        Raises:
            FileNotFoundError: There is no such checkpoint.
            LockedError: Another handle has added steps or saved priorities, and is still open.
        """
        history.restore(self._engine, name)

    @property
    def checkpoints(self) -> list[str]:
        """The names of the checkpoints, oldest first."""
        return history.checkpoint_names(self._engine)

    def delete_checkpoint(self, name: str) -> None:
        """Deletes the checkpoint `name`, and frees the files that nothing else uses.

        Raises:
            FileNotFoundError: There is no such checkpoint.
        """
        history.delete_checkpoint(self._engine, name)

    def close(self) -> None:
        """Commits and gives up the locks. Closing twice is harmless."""
        self._engine.close()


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
