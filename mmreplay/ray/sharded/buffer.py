"""The sharded buffer as its users see it."""

import atexit
import contextlib
import functools
import os
import weakref
from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np
import ray

from mmreplay.buffer import changes, opening
from mmreplay.buffer.base import Buffer
from mmreplay.buffer.intake import Intake
from mmreplay.errors import ClosedError, GoneError, NotAStoreError, SchemaError, StoreExistsError
from mmreplay.layout import choices
from mmreplay.layout.choices import Compression
from mmreplay.layout.rows import PARTITION_SHIFT, STEP_MASK
from mmreplay.ray.sharded import placing, race
from mmreplay.ray.sharded.calls import Shards
from mmreplay.ray.sharded.outbox import BATCH_BYTES, Outbox
from mmreplay.sampling.memory import BatchMemory
from mmreplay.sampling.plan import Plan
from mmreplay.sampling.randomness import Randomness
from mmreplay.sampling.requests import Request
from mmreplay.schema import arguments, trees
from mmreplay.schema.arguments import one_of, real, whole
from mmreplay.schema.fields import MAX_STREAMS, MAX_WRITERS
from mmreplay.schema.trees import Batch
from mmreplay.storage import checkpoints
from mmreplay.storage.format.manifest import Manifest, Settings
from mmreplay.system.markup import counted

_handles: "weakref.WeakSet[ShardedBuffer]" = weakref.WeakSet()


class ShardedBuffer(Buffer):
    """Steps in several stores, each owned by a Ray actor. It may be passed to tasks and actors.

    It takes the arguments of `mmreplay.create`, and calls `ray.init()` if Ray is not running. Stream s lives
    on shard `s % shards`. Any call raises `ShardUnavailable` if a shard that it needs stays away.

    Args:
        path: A folder on each node, in which shard i has the store `i`.
        shards: How many stores there are. Each keeps an equal part of `capacity`.
        observation_space, action_space, reward_space, extras, frame_stack: As in `mmreplay.create`.
        compression, alpha, flush_seconds, seed: Likewise.
        writers: Must be 1.
        timeout: The seconds that a call waits for a shard.
        on_unavailable: With "skip", draws and `len` make do with the shards that answer.

    Raises:
        StoreExistsError: `path` holds shards and `exist_ok` is false, or it is an ordinary store.
        SchemaError: An argument is wrong, or does not match the shards that exist.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        observation_space: Any,
        action_space: Any,
        *,
        shards: int,
        capacity: int | None = None,
        reward_space: Any = opening.FLOAT32_SCALAR,
        extras: Mapping[str, Any] | None = None,
        frame_stack: int | None = None,
        compression: Compression = "auto",
        alpha: float = 0.6,
        writers: int = 1,
        flush_seconds: float | None = 5.0,
        seed: int | None = None,
        exist_ok: bool = False,
        timeout: float = 60.0,
        on_unavailable: str = "raise",
    ) -> None:
        root, shards = arguments.local_path(path), whole("shards", shards, 1, MAX_WRITERS)
        if writers != 1:
            raise SchemaError("writers must be 1: each shard writes its own store, for any number of handles")
        settings = Settings.checked(capacity, alpha, shards, frame_stack, compression, flush_seconds)
        timeout = real("timeout", timeout, 1e-3, 1e9)
        skips = one_of("on_unavailable", on_unavailable, ("raise", "skip")) == "skip"
        # Bad arguments are refused here, before any actor starts.
        choices.by_field(
            opening.schema_of(observation_space, action_space, reward_space, extras).fields, compression
        )
        Randomness.seeded(seed)
        options: dict[str, Any] = {"capacity": settings.partition_capacity, "extras": extras}
        options |= {"compression": compression, "alpha": alpha, "frame_stack": frame_stack}
        options |= {"flush_seconds": settings.flush_seconds, "seed": seed}
        if reward_space is not opening.FLOAT32_SCALAR:
            options["reward_space"] = reward_space
        spaces = observation_space, action_space
        actors, manifest, random = placing.start(root, shards, exist_ok, timeout, spaces, options)
        self._attach(actors, manifest, settings.capacity, timeout, skips)
        self._random, self._is_creator = random, True

    def _attach(
        self, actors: list[Any], manifest: Manifest, capacity: int | None, timeout: float, skips: bool
    ) -> None:
        super().__init__(manifest)
        self._manifest, self._capacity, self._skips = manifest, capacity, skips
        self._shards, self._intake = Shards(actors, timeout), Intake(manifest.layout.schema, self.alpha)
        self._outbox = Outbox(self._shards, manifest.layout)
        self._random, self._is_creator, self._is_closed = Randomness.seeded(None), False, False
        self._plans = functools.lru_cache(256)(functools.partial(Plan, manifest.layout, BatchMemory()))
        self._collector = race.Collector(self._shards)
        # A task drops its arguments before it reports its end, so its steps have arrived by then.
        weakref.finalize(self, self._outbox.drain_unasked)
        _handles.add(self)

    def __getstate__(self) -> tuple[Any, ...]:
        self._check_open()
        return self._shards.actors, self._manifest, self._capacity, self._shards.timeout, self._skips

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._attach(*state)

    # What it is

    @property
    def path(self) -> Any:
        """The folder that holds the shards' stores on their nodes."""
        return self._manifest.root.parent

    @property
    def shards(self) -> int:
        """How many there are."""
        return len(self._shards.actors)

    @property
    def capacity(self) -> int | None:
        """The most steps that all shards keep together, or None for no limit."""
        return self._capacity

    def __len__(self) -> int:
        return sum(live for live, _ in self._ask_all("count", skips=self._skips).values())

    @property
    def total_added(self) -> int:
        """The steps ever added, evicted ones included."""
        return sum(added for _, added in self._ask_all("count").values())

    def __repr__(self) -> str:
        state = "closed" if self._is_closed else counted(self.shards, "shard")
        return f"<ShardedBuffer at {str(self.path)!r}: {state}>"

    def _check_open(self) -> None:
        if self._is_closed or not self._shards.is_connected():
            cause = "" if self._is_closed else ": Ray was shut down"
            raise ClosedError(f"the buffer at {self.path} is closed{cause}")

    def _drain(self, *, skips: bool = False) -> None:
        with self._outbox.lock:
            self._check_open()
            self._outbox.drain(skips=skips)

    def _ask_all(self, method: str, *arguments: Any, skips: bool = False) -> dict[int, Any]:
        self._drain(skips=skips)
        return self._shards.ask(method, self._shards.each(*arguments), skips=skips)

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
        is_cut: Any = None,
    ) -> None:
        """As `ReplayBuffer.add`, but it queues a copy of the step and returns no id.

        The step is acknowledged once `flush`, or any call that reads, returns.

        Args:
            obs, action, reward, next_obs, terminated, truncated: As in `ReplayBuffer.add`.
            extras, stream, priority, is_last, has_next_obs, is_cut: Likewise.
        """
        step = (obs, action, reward, next_obs, terminated, truncated)
        with self._outbox.lock:
            if self._is_closed or not ray.is_initialized():
                self._check_open()
            self._outbox.add(
                self._intake.step(*step, extras, stream, priority, is_last, has_next_obs, is_cut)
            )

    def _add_rows(self, values: tuple[Any, ...], streams: Any, stream: int | None, mask: Any) -> np.ndarray:
        with self._outbox.lock:
            self._check_open()
            return self._outbox.add_rows(
                self._intake.rows(*values, streams=streams, stream=stream, mask=mask)
            )

    def end_episode(self, stream: int = 0) -> None:
        """Cuts the open episode of `stream`, if it has one."""
        stream = whole("stream", stream, 0, MAX_STREAMS - 1)
        self._drain()
        self._shards.ask("end_episode", {stream % self.shards: (stream,)})

    # Sampling

    def _plan(self, keys: tuple[Any, ...]) -> Plan:
        return self._plans(*keys)

    def _draw(self, plan: Plan, request: Request, count: int, beta: float, out: Any, rng: Any) -> Batch:
        with self._outbox.lock:
            seed = self._random.seed(rng)
            self._random.draws += rng is None
        self._drain(skips=self._skips)
        parts = self._collector.collect(request, count, seed, skips=self._skips)
        with self._outbox.lock:  # a plan is for one thread at a time
            return race.merge(parts, plan, request.rule.shape(count), self.alpha * beta, out)

    def _update_priorities(self, ids: np.ndarray, priorities: np.ndarray) -> int:
        self._drain(skips=self._skips)
        requests = {s: (ids[mask] & STEP_MASK, priorities[mask]) for s, mask in self._homes(ids).items()}
        answers = self._shards.ask("update_priorities", requests)
        self._shards.note_tops({shard: top for shard, (_, top) in answers.items()})
        return self._strays(ids) + sum(skipped for skipped, _ in answers.values())

    def priorities(self, ids: Any) -> np.ndarray:
        """The priorities of the steps `ids`. Raises KeyError if one is gone."""
        rows = self._homes(ids := self._ids(ids))
        if (strays := ids[(ids < 0) | (ids >> PARTITION_SHIFT >= self.shards)]).size:
            raise GoneError(f"step {strays[0]} is not in the buffer: it names no shard")
        self._drain(skips=self._skips)
        values, requests = np.empty(ids.shape), {s: (ids[chosen] & STEP_MASK,) for s, chosen in rows.items()}
        for shard, answer in self._shards.ask("priorities", requests).items():
            values[rows[shard]] = answer
        return values

    def _homes(self, ids: np.ndarray) -> dict[int, np.ndarray]:
        """A mask over the ids for each shard that they name."""
        homes = ids >> PARTITION_SHIFT
        return {shard: homes == shard for shard in np.unique(homes).tolist() if 0 <= shard < self.shards}

    def _strays(self, ids: np.ndarray) -> int:
        """How many ids name no shard, apart from the -1 of padding."""
        return int(np.count_nonzero((ids < -1) | (ids >> PARTITION_SHIFT >= self.shards)))

    def _has_large_ids(self) -> bool:
        return self.shards > 1

    # Changing

    def update(self, ids: Any, values: Any) -> int:
        """As `ReplayBuffer.update`, from any handle. If it fails on some shard, call it again.

        Args:
            ids, values: As in `ReplayBuffer.update`.
        """
        ids = self._ids(ids)
        arrays = changes.checked_values(self._manifest.layout, ids.shape, values)
        rows = {number: array.reshape(ids.size, *array.shape[ids.ndim :]) for number, array in arrays.items()}
        self._drain(skips=self._skips)
        size = 1 + BATCH_BYTES * ids.size // max(1, sum(array.nbytes for array in rows.values()))
        skipped = self._strays(ids := ids.ravel())
        for start in range(0, len(ids), size):  # in order, so that the last of duplicates wins
            homes = self._homes(ids[start : start + size])
            chosen = {shard: start + np.flatnonzero(mask) for shard, mask in homes.items()}
            requests = {s: (ids[index] & STEP_MASK, trees.take(rows, index)) for s, index in chosen.items()}
            skipped += sum(self._shards.ask("update", requests).values())
        return skipped

    def add_extras(self, spaces: Any) -> NoReturn:
        """Raises SchemaError, whatever the `spaces`: a sharded buffer's extras are fixed."""
        raise _only_local("add_extras")

    def drop_extras(self, names: Any) -> NoReturn:
        """Raises SchemaError, whatever the `names`: a sharded buffer's extras are fixed."""
        raise _only_local("drop_extras")

    def delete(self, ids: Any) -> NoReturn:
        """Raises SchemaError, whatever the `ids`: a sharded buffer's steps leave only by eviction."""
        raise _only_local("delete")

    def resize(self, capacity: Any) -> NoReturn:
        """Raises SchemaError, whatever the `capacity`: that of a sharded buffer is fixed."""
        raise _only_local("resize")

    def select(self, *, episodes: Any = None, streams: Any = None, newest: Any = None) -> NoReturn:
        """Raises SchemaError, whatever the `episodes`, `streams` and `newest`: it has no views."""
        raise _only_local("select")

    def split(self, fraction: Any, *, seed: Any = 0) -> NoReturn:
        """Raises SchemaError, whatever the `fraction` and `seed`: it has no views."""
        raise _only_local("split")

    # Upkeep

    def flush(self) -> None:
        """Waits for this handle's queued steps, and commits: all so far will survive a power cut."""
        self._ask_all("flush", self._random if self._is_creator else None)

    @property
    def checkpoints(self) -> list[str]:
        """The names that every shard has, oldest first."""
        first, *others = self._ask_all("checkpoints").values()
        return [name for name in first if all(name in names for names in others)]

    def checkpoint(self, name: str) -> None:
        """Keeps every acknowledged step, the priorities and this handle's random state, as `name`.

        Raises:
            StoreExistsError: The name is taken.
        """
        checkpoints.path_of(self.path, name)
        if name in self.checkpoints:
            raise StoreExistsError(f"{self.path} already has a checkpoint {name!r}; delete it first")
        self._ask_all("delete_checkpoint", name)  # what an interrupted one left on some shards
        self._ask_all("checkpoint", name, self._random)

    def restore(self, name: str) -> None:
        """Goes back to the checkpoint `name`. If this fails on some shard, call it again.

        Raises:
            NotAStoreError: There is no such checkpoint.
        """
        self._require_checkpoint(name)
        self._random = self._ask_all("restore", name)[0]
        self._shards.level()

    def delete_checkpoint(self, name: str) -> None:
        """Frees what only the checkpoint `name` holds. Raises FileNotFoundError if there is none."""
        self._require_checkpoint(name)
        self._ask_all("delete_checkpoint", name)

    def _require_checkpoint(self, name: str) -> None:
        checkpoints.path_of(self.path, name)
        if name not in (names := self.checkpoints):
            raise NotAStoreError(f"{self.path} has no checkpoint {name!r}; it has {names or 'none'}")

    def close(self) -> None:
        """Delivers the queued steps. The creator's also closes the stores and ends the shards."""
        with self._outbox.lock, contextlib.ExitStack() as afterwards:
            was_closed, self._is_closed = self._is_closed, True
            if was_closed or not self._shards.is_connected():
                return
            if self._is_creator:
                afterwards.callback(self._shards.kill)
                afterwards.callback(self._shards.close, self._random, skips=self._skips)
            afterwards.callback(self._outbox.discard)
            try:
                self._outbox.drain()
            except Exception as error:
                error.add_note(f"{len(self._outbox):,} steps were not acknowledged, and may be lost.")
                raise


def _only_local(call: str) -> SchemaError:
    return SchemaError(f"a ShardedBuffer has no {call}; only a ReplayBuffer has")


@atexit.register  # after Ray's own, and so it runs first
def _close_all() -> None:
    with contextlib.ExitStack() as closing:
        for buffer in sorted(_handles, key=lambda buffer: not buffer._is_creator):  # the creators end up last
            closing.callback(buffer.close)
