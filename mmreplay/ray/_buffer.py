"""The sharded buffer as its users see it. Arguments are checked here, as the local buffer checks them."""

import atexit
import contextlib
import functools
import os
import warnings
import weakref
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import ray

from mmreplay.buffer import opening
from mmreplay.buffer.intake import Intake
from mmreplay.buffer.values import convert
from mmreplay.errors import (
    ClosedError,
    GoneError,
    NotAStoreError,
    SchemaError,
    StoreExistsError,
)
from mmreplay.kernels.priorities.updates import check_priorities
from mmreplay.kernels.reading.windows import TRANSITION
from mmreplay.layout.rows import PARTITION_SHIFT, STEP_MASK
from mmreplay.ray import _placing, _race
from mmreplay.ray._calls import Shards
from mmreplay.ray._collector import Collector
from mmreplay.ray._outbox import Outbox, Step
from mmreplay.ray._shard import Shard
from mmreplay.sampling import requests as checks
from mmreplay.sampling.memory import BatchMemory
from mmreplay.sampling.plan import Plan
from mmreplay.sampling.randomness import Randomness
from mmreplay.sampling.requests import MOST_ROWS, Fields
from mmreplay.schema import arguments, spaces
from mmreplay.schema.arguments import one_of, real, whole
from mmreplay.schema.fields import MAX_STREAMS, MAX_WRITERS
from mmreplay.schema.trees import Batch
from mmreplay.storage import checkpoints
from mmreplay.storage.format.manifest import Manifest, Settings

_handles: "weakref.WeakSet[ShardedBuffer]" = weakref.WeakSet()


class ShardedBuffer:
    """Steps in several stores, each owned by a Ray actor. It may be passed to tasks and actors."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        observation_space: Any,
        action_space: Any,
        *,
        shards: int,
        capacity: int | None = None,
        reward_space: Any = opening._FLOAT32_SCALAR,
        extras: Mapping[str, Any] | None = None,
        frame_stack: int | None = None,
        compression: str = "auto",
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
        opening._schema(observation_space, action_space, reward_space, extras)
        Randomness.seeded(seed)
        options: dict[str, Any] = {"capacity": settings.partition_capacity, "extras": extras}
        options |= {"compression": compression, "alpha": alpha, "frame_stack": frame_stack}
        options |= {"flush_seconds": flush_seconds, "seed": seed}
        if reward_space is not opening._FLOAT32_SCALAR:
            options["reward_space"] = reward_space

        if not ray.is_initialized():
            ray.init()
        nodes, mark = _placing.place(root, shards, exist_ok)
        kind: Any = ray.remote(max_restarts=-1)(Shard)
        actors = [
            kind.options(**_placing.pinned(node)).remote(root, number, settings.flush_seconds)
            for number, node in enumerate(nodes)
        ]
        try:
            starting = Shards(actors, max(timeout, 600.0))  # a first start compiles the kernels
            manifest, random = starting.ask(
                "create", starting.each((observation_space, action_space), options)
            )[0]
            starting.ask("mark", starting.each(mark))
            starting.level()
        except BaseException:
            _end(actors)
            raise
        self._attach(actors, manifest, settings.capacity, timeout, skips)
        self._random, self._is_creator = random, True

    def _attach(
        self, actors: list[Any], manifest: Manifest, capacity: int | None, timeout: float, skips: bool
    ) -> None:
        self._manifest, self._capacity, self._skips = manifest, capacity, skips
        self._shards, self._intake = (
            Shards(actors, timeout),
            Intake(manifest.layout.schema, manifest.settings.alpha),
        )
        self._outbox = Outbox(self._shards, manifest.layout)
        self._random, self._is_creator, self._is_closed = Randomness.seeded(None), False, False
        self._plan = functools.lru_cache(256)(functools.partial(Plan, manifest.layout, BatchMemory()))
        self._collector = Collector(self._shards)
        # A task drops its arguments before it reports its end, so its steps have arrived by then.
        weakref.finalize(self, _deliver_unasked, self._shards, self._outbox)
        _handles.add(self)

    def __getstate__(self) -> tuple[Any, ...]:
        self._check_open()
        return self._shards.actors, self._manifest, self._capacity, self._shards.timeout, self._skips

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._attach(*state)

    # What it is

    @property
    def path(self) -> Any:
        return self._manifest.root.parent

    @property
    def shards(self) -> int:
        return len(self._shards.actors)

    @property
    def capacity(self) -> int | None:
        return self._capacity

    @property
    def alpha(self) -> float:
        return self._manifest.settings.alpha

    @functools.cached_property
    def observation_space(self) -> Any:
        return spaces.build(self._manifest.layout.schema.spaces["obs"])

    @functools.cached_property
    def action_space(self) -> Any:
        return spaces.build(self._manifest.layout.schema.spaces["action"])

    @functools.cached_property
    def reward_space(self) -> Any:
        return spaces.build(self._manifest.layout.schema.spaces["reward"])

    @functools.cached_property
    def extras(self) -> dict[str, Any]:
        return dict(spaces.build(self._manifest.layout.schema.spaces["extras"]) or {})

    def __len__(self) -> int:
        return sum(live for live, _ in self._ask_all("count", skips=self._skips).values())

    @property
    def total_added(self) -> int:
        return sum(added for _, added in self._ask_all("count").values())

    def __repr__(self) -> str:
        state = "closed" if self._is_closed else f"{self.shards} shards"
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
    ) -> None:
        """Queues a copy of one step. It is acknowledged once `flush`, or any call that reads, returns."""
        step = (obs, action, reward, next_obs, terminated, truncated)
        with self._outbox.lock:
            if self._is_closed or not ray.is_initialized():
                self._check_open()
            self._outbox.add(Step(*self._intake.step(*step, extras, stream, priority, is_last, has_next_obs)))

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
        return self._add_rows(*step, extras, priority, is_last, has_next_obs, streams=streams, mask=mask)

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
        return self._add_rows(*step, extras, priority, is_last, has_next_obs, stream=stream)

    def _add_rows(self, *arguments: Any, **options: Any) -> np.ndarray:
        with self._outbox.lock:
            self._check_open()
            return self._outbox.add_rows(self._intake.rows(*arguments, **options))

    def end_episode(self, stream: int = 0) -> None:
        """Cuts the stream's open episode, if it has one."""
        stream = whole("stream", stream, 0, MAX_STREAMS - 1)
        self._drain()
        self._shards.ask("end_episode", {stream % self.shards: (stream,)})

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
        request = checks.transitions(TRANSITION, n_step, gamma, fields, bool(prioritized))
        return self._draw(request, batch_size, beta, out, rng)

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
        request = checks.sequences(length, boundary, stride, layout, fields, bool(prioritized))
        return self._draw(request, batch_size, beta, out, rng)

    def _draw(self, checked: checks.Request, count: int, beta: float, out: Any, rng: Any) -> Batch:
        keys, rule, gamma = checked
        count, beta = whole("batch_size", count, 1, MOST_ROWS // rule.rows), real("beta", beta, 0)
        with self._outbox.lock:
            plan, seed = self._plan(*keys), self._random.seed(rng)
            self._random.draws += rng is None
        self._drain(skips=self._skips)
        request = _race.Request(keys, rule, count, gamma)
        parts = self._collector.collect(request, seed, skips=self._skips)
        with self._outbox.lock:  # a plan is for one thread at a time
            return _race.merge(parts, plan, request, self.alpha, beta, out)

    def update_priorities(self, ids: Any, priorities: Any) -> int:
        """Sets the priorities of steps, and returns how many ids were skipped because their step is gone."""
        ids, rows = self._ids(ids)
        values = convert("priorities", priorities, np.dtype(np.float64), ids.shape)
        check_priorities("priorities", values, self.alpha)
        self._drain(skips=self._skips)
        requests = {shard: (ids[chosen] & STEP_MASK, values[chosen]) for shard, chosen in rows.items()}
        answers = self._shards.ask("update_priorities", requests)
        self._shards.note_tops({shard: top for shard, (_, top) in answers.items()})
        strays = np.count_nonzero(ids != -1) - sum(len(steps) for steps, _ in requests.values())
        return int(strays + sum(skipped for skipped, _ in answers.values()))

    def priorities(self, ids: Any) -> np.ndarray:
        ids, rows = self._ids(ids)
        if (strays := ids[(ids < 0) | (ids >> PARTITION_SHIFT >= self.shards)]).size:
            raise GoneError(f"step {strays[0]} is not in the buffer: it names no shard")
        self._drain(skips=self._skips)
        values, requests = np.empty(ids.shape), {s: (ids[chosen] & STEP_MASK,) for s, chosen in rows.items()}
        for shard, answer in self._shards.ask("priorities", requests).items():
            values[rows[shard]] = answer
        return values

    def _ids(self, ids: Any) -> tuple[np.ndarray, dict[int, np.ndarray]]:
        """The ids, and a mask over them for each shard that they name."""
        array = arguments.as_array("ids", ids)
        if array.dtype.itemsize < 8 and array.dtype.kind in "iu" and array.size and self.shards > 1:
            raise SchemaError(f"ids must stay int64: as {array.dtype}, they have lost their shard")
        array = arguments.integers("ids", array)
        homes = array >> PARTITION_SHIFT
        return array, {
            shard: homes == shard for shard in np.unique(homes).tolist() if 0 <= shard < self.shards
        }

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
        """Keeps every acknowledged step, the priorities and this handle's random state."""
        checkpoints._path(self.path, name)
        if name in self.checkpoints:
            raise StoreExistsError(f"{self.path} already has a checkpoint {name!r}; delete it first")
        self._ask_all("delete_checkpoint", name)  # what an interrupted one left on some shards
        self._ask_all("checkpoint", name, self._random)

    def restore(self, name: str) -> None:
        """Goes back to a checkpoint. If this fails on some shard, call it again."""
        self._require_checkpoint(name)
        self._random = self._ask_all("restore", name)[0]
        self._shards.level()

    def delete_checkpoint(self, name: str) -> None:
        self._require_checkpoint(name)
        self._ask_all("delete_checkpoint", name)

    def _require_checkpoint(self, name: str) -> None:
        checkpoints._path(self.path, name)
        if name not in (names := self.checkpoints):
            raise NotAStoreError(f"{self.path} has no checkpoint {name!r}; it has {names or 'none'}")

    def close(self) -> None:
        """Delivers the queued steps. The creator's also closes the stores and ends the shards."""
        with self._outbox.lock, contextlib.ExitStack() as afterwards:
            was_closed, self._is_closed = self._is_closed, True
            if was_closed or not self._shards.is_connected():
                return
            if self._is_creator:
                afterwards.callback(_end, self._shards.actors)
                afterwards.callback(self._shards.close, self._random, skips=self._skips)
            afterwards.callback(self._outbox.discard)
            try:
                self._outbox.drain()
            except Exception as error:
                error.add_note(f"{len(self._outbox):,} steps were not acknowledged, and may be lost.")
                raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _end(actors: list[Any]) -> None:
    for actor in actors:
        ray.kill(actor)


def _deliver_unasked(shards: Shards, outbox: Outbox) -> None:
    with outbox.lock:
        try:
            if len(outbox) and shards.is_connected():
                outbox.drain()
        except Exception as error:
            cause = str(error)
        else:
            cause = "Ray was shut down"
        if count := len(outbox):
            outbox.discard()
            warnings.warn(f"{count:,} steps of a ShardedBuffer may be lost: {cause}", stacklevel=1)


@atexit.register  # after Ray's own, and so it runs first
def _close_all() -> None:
    with contextlib.ExitStack() as closing:
        for buffer in sorted(_handles, key=lambda buffer: not buffer._is_creator):  # the creators end up last
            closing.callback(buffer.close)
