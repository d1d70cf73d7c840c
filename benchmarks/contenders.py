"""mmreplay and its peers behind one interface, each in its best ordinary configuration.

A peer is imported only when it is built, so that a run without it neither needs it nor waits for it.
"""

from __future__ import annotations

import logging
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pagecache
from workloads import GAMMA, N_STEP, Workload

import mmreplay

Batch = dict[str, np.ndarray]
Call = Callable[[], Any]
ALPHA, BETA = 0.6, 0.4


class Contender(ABC):
    """A full buffer. `add` and the calls that the samplers return are timed; conversions are not."""

    name: str
    keeps_final_obs = True  # false where an episode's last next_obs reads as the next episode's first obs
    # Each has those that its rows need.
    add: Callable[..., Any]
    arguments: Callable[[Batch], tuple]
    sampler: Callable[[int], Call]
    returns_sampler: Callable[[int], Call]

    def __init__(self, work: Workload, folder: Path) -> None:
        self.work, self.folder = work, folder
        self.time = len(work) // work.streams

    def next_arguments(self, count: int) -> list[tuple]:
        """The arguments of the next `count` calls of `add`, in the library's own types."""
        self.time += count
        return [self.arguments(self.work.tick(time)) for time in range(self.time - count, self.time)]

    def chunks(self) -> Iterator[Batch]:
        size = 500 if self.work.stacked else 2**16
        for start in range(0, len(self.work), size):
            yield self.work.take(np.arange(start, min(start + size, len(self.work))))

    @abstractmethod
    def plain(self, batch: Any) -> Batch:
        """The library's batch in the form that `Workload.check` takes."""

    def settle(self) -> None:
        """Finish background work, so that it does not fall into another contender's turn."""
        pagecache.sync(self.folder)

    def close(self) -> None:
        vars(self).clear()  # bound methods form cycles, and gigabytes cannot wait for the collector


class Ours(Contender):
    """The handle that added the steps also samples them, as in a training run."""

    name = "mmreplay"

    def __init__(self, work: Workload, folder: Path, **settings: Any) -> None:
        super().__init__(work, folder)
        self.buffer = mmreplay.create(
            folder, work.observation_space, work.action_space, capacity=len(work), **settings
        )
        self.add = self.buffer.add if work.streams == 1 else self.buffer.add_vector
        if work.streams == 1:
            for chunk in self.chunks():
                self.buffer.extend(*chunk.values(), np.zeros_like(chunk["done"]))
        else:
            for time in range(self.time):
                self.add(*self.arguments(work.tick(time)))

    def arguments(self, tick: Batch) -> tuple:
        obs, action, reward, next_obs, done = tick.values()
        if self.work.streams > 1:
            return obs, action, reward, next_obs, done, np.zeros_like(done)
        return obs[0], action[0], float(reward[0]), next_obs[0], bool(done[0]), False

    def sampler(self, size: int) -> Call:
        return partial(self.buffer.sample, size)

    def returns_sampler(self, size: int) -> Call:
        return partial(self.buffer.sample, size, n_step=N_STEP, gamma=GAMMA)

    def prioritized_sampler(self, priorities: np.ndarray) -> Call:
        def call() -> Any:
            batch = self.buffer.sample(len(priorities), prioritized=True, beta=BETA)
            self.buffer.update_priorities(batch["id"], priorities)
            return batch

        return call

    def sequence_sampler(self, size: int, length: int) -> Call:
        return partial(self.buffer.sample_sequences, size, length)

    def plain(self, batch: Any) -> Batch:
        return {**batch, "done": batch["terminated"] | batch["truncated"]}

    def settle(self) -> None:
        if self.buffer.mode == "a":
            self.buffer.flush()

    def chill(self) -> None:
        self.buffer.close()
        pagecache.evict(self.folder)
        self.buffer = mmreplay.open(self.folder)

    def close(self) -> None:
        self.buffer.close()
        super().close()


class Cpprb(Contender):
    """`next_of` and `stack_compress` for frames; vectors are faster without them."""

    name = "cpprb"

    def __init__(self, work: Workload, folder: Path, prioritized: bool = False) -> None:
        import cpprb

        super().__init__(work, folder)
        example = self._stack_last(work.take(np.arange(1)))
        fields = {key: {"shape": rows.shape[1:] or 1, "dtype": rows.dtype} for key, rows in example.items()}
        options = {}
        if work.stacked:
            del fields["next_obs"]
            options = {"next_of": "obs", "stack_compress": "obs"}
        kind = partial(cpprb.PrioritizedReplayBuffer, alpha=ALPHA) if prioritized else cpprb.ReplayBuffer
        self.buffer = kind(len(work), fields, **options)
        for chunk in self.chunks():
            ends = np.flatnonzero(chunk["done"][:-1]) + 1 if work.stacked else []
            for start, stop in zip([0, *ends], [*ends, None], strict=True):
                self.add(*self.arguments({key: rows[start:stop] for key, rows in chunk.items()}))

    def _stack_last(self, steps: Batch) -> Batch:
        """cpprb stacks along the last axis. Views suit it best, as it keeps each frame contiguous."""
        if not self.work.stacked:
            return steps
        return {**steps, **{key: steps[key].transpose(0, 2, 3, 1) for key in ("obs", "next_obs")}}

    def arguments(self, tick: Batch) -> tuple:
        return self._stack_last(tick), self.work.stacked and bool(tick["done"][-1])

    def add(self, steps: Batch, ends: bool) -> None:
        self.buffer.add(**steps)
        if ends:
            self.buffer.on_episode_end()

    def sampler(self, size: int) -> Call:
        return partial(self.buffer.sample, size)

    def prioritized_sampler(self, priorities: np.ndarray) -> Call:
        def call() -> Any:
            batch = self.buffer.sample(len(priorities), BETA)
            self.buffer.update_priorities(batch["indexes"], priorities)
            return batch

        return call

    def plain(self, batch: Any) -> Batch:
        steps = {**batch, "reward": batch["reward"][:, 0], "done": batch["done"][:, 0]}
        if self.work.stacked:
            steps["action"] = batch["action"][:, 0]
            steps |= {key: batch[key].transpose(0, 3, 1, 2) for key in ("obs", "next_obs")}
        return steps


class Sb3(Contender):
    """`optimize_memory_usage` for frames, and no handling of timeouts, which would slow it."""

    name = "SB3"

    def __init__(self, work: Workload, folder: Path) -> None:
        from stable_baselines3.common.buffers import ReplayBuffer

        super().__init__(work, folder)
        self.keeps_final_obs = not work.stacked
        self.buffer = buffer = ReplayBuffer(
            len(work),
            work.observation_space,
            work.action_space,
            device="cpu",
            n_envs=work.streams,
            optimize_memory_usage=work.stacked,
            handle_timeout_termination=False,
        )
        self.add = buffer.add
        self.infos: list[dict] = [{}] * work.streams
        # It has no bulk add, and a million single ones would take most of the row's time.
        columns = {"obs": buffer.observations, "action": buffer.actions}
        columns |= {"reward": buffer.rewards, "done": buffer.dones}
        if not work.stacked:
            columns["next_obs"] = buffer.next_observations
        start = 0
        for chunk in self.chunks():
            stop = start + len(chunk["done"]) // work.streams
            for key, column in columns.items():
                column[start:stop] = chunk[key].reshape(column[start:stop].shape)
            start = stop
        buffer.full = True

    def arguments(self, tick: Batch) -> tuple:
        return tick["obs"], tick["next_obs"], tick["action"], tick["reward"], tick["done"], self.infos

    def sampler(self, size: int) -> Call:
        return partial(self.buffer.sample, size)

    def plain(self, batch: Any) -> Batch:
        return {
            "obs": batch.observations.numpy(),
            "action": batch.actions.numpy().reshape(-1, *self.work.action_space.shape),
            "reward": batch.rewards.numpy()[:, 0],
            "next_obs": batch.next_observations.numpy(),
            "done": batch.dones.numpy()[:, 0],
        }


class Flashbax(Contender):
    """The trajectory buffer, which its flat buffer wraps: jitted, with the state donated.

    It stores no `next_obs`, so it draws one row more, and splitting the two apart is not timed.
    """

    name = "Flashbax"
    keeps_final_obs = False

    def __init__(self, work: Workload, folder: Path, prioritized: bool = False) -> None:
        import flashbax
        import jax

        super().__init__(work, folder)
        self.jax = jax
        kind = flashbax.make_trajectory_buffer
        if prioritized:
            kind = partial(flashbax.make_prioritised_trajectory_buffer, priority_exponent=ALPHA, device="cpu")
        self.make = lambda size, rows: kind(
            add_batch_size=work.streams,
            sample_batch_size=size,
            sample_sequence_length=rows,
            period=1,
            min_length_time_axis=rows,
            max_length_time_axis=len(work) // work.streams,
        )
        buffer = self.make(1, 2)
        (example,) = self.arguments(work.tick(0))
        self.state = jax.jit(buffer.init)(jax.tree.map(lambda rows: rows[0, 0], example))
        self.key = jax.random.key(0)
        self.jitted_add = jax.jit(buffer.add, donate_argnums=0)
        for chunk in self.chunks():
            self.add(*self.arguments(chunk))

    def arguments(self, tick: Batch) -> tuple:
        by_stream = {
            key: rows.reshape(-1, self.work.streams, *rows.shape[1:]).swapaxes(0, 1)
            for key, rows in tick.items()
            if key != "next_obs"
        }
        return (self.jax.block_until_ready(self.jax.device_put(by_stream)),)

    def add(self, steps: Any) -> None:
        self.state = self.jitted_add(self.state, steps)
        self.state.current_index.block_until_ready()  # one execution gives all the outputs

    def sampler(self, size: int) -> Call:
        return self.sequence_sampler(size, 1)

    def sequence_sampler(self, size: int, length: int) -> Call:
        buffer = self.make(size, length + 1)

        @self.jax.jit
        def draw(state: Any, key: Any) -> tuple:
            key, used = self.jax.random.split(key)
            return key, buffer.sample(state, used).experience

        def call() -> Any:
            self.key, batch = draw(self.state, self.key)
            batch["obs"].block_until_ready()
            return batch

        return call

    def prioritized_sampler(self, priorities: np.ndarray) -> Call:
        buffer = self.make(len(priorities), 2)
        values = self.jax.device_put(priorities)

        @partial(self.jax.jit, donate_argnums=0)
        def draw(state: Any, key: Any, values: Any) -> tuple:
            key, used = self.jax.random.split(key)
            batch = buffer.sample(state, used)
            weight = batch.probabilities**-BETA
            state = buffer.set_priorities(state, batch.indices, values)
            return state, key, batch.experience, weight / weight.max()

        def call() -> Any:
            self.state, self.key, batch, _ = draw(self.state, self.key, values)
            batch["obs"].block_until_ready()
            return batch

        return call

    def plain(self, batch: Any) -> Batch:
        steps = {key: np.asarray(rows)[:, :-1] for key, rows in batch.items()}
        steps["next_obs"] = np.asarray(batch["obs"])[:, 1:]
        return {key: rows[:, 0] if rows.shape[1] == 1 else rows for key, rows in steps.items()}


class TorchRl(Contender):
    """`LazyMemmapStorage` in the plain `ReplayBuffer`, which does less than `TensorDictReplayBuffer`."""

    name = "TorchRL"

    def __init__(self, work: Workload, folder: Path) -> None:
        import torch
        from torchrl.data import LazyMemmapStorage, ReplayBuffer

        super().__init__(work, folder)
        logging.getLogger("torchrl").setLevel(logging.WARNING)  # it would print into the table
        # Threads share out the copying of frames, but waking them costs more than a batch of vectors.
        torch.set_num_threads(os.cpu_count() if work.stacked else 1)
        self.storage = LazyMemmapStorage(len(work), scratch_dir=folder)
        self.buffer = ReplayBuffer(storage=self.storage)
        self.add = self.buffer.add if work.streams == 1 else self.buffer.extend
        for chunk in self.chunks():
            self.buffer.extend(self._tensors(chunk))

    def _tensors(self, steps: Batch) -> Any:
        import torch
        from tensordict import TensorDict

        return TensorDict({key: torch.from_numpy(rows) for key, rows in steps.items()}, [len(steps["done"])])

    def arguments(self, tick: Batch) -> tuple:
        steps = self._tensors(tick)
        return (steps[0] if self.work.streams == 1 else steps,)

    def sampler(self, size: int) -> Call:
        return partial(self.buffer.sample, size)

    def sequence_sampler(self, size: int, length: int) -> Call:
        from torchrl.data import ReplayBuffer, SliceSampler

        slices = SliceSampler(slice_len=length, end_key="done", truncated_key=None, cache_values=True)
        buffer = ReplayBuffer(storage=self.storage, sampler=slices)
        return lambda: buffer.sample(size * length).reshape(size, length)

    def plain(self, batch: Any) -> Batch:
        return {key: rows.numpy() for key, rows in batch.items()}

    def chill(self) -> None:
        pagecache.evict(self.folder)

    def close(self) -> None:
        import torch

        torch.set_num_threads(os.cpu_count())  # for the peers of later rows
        super().close()


class TorchRing(Contender):
    """The work of FastTD3's buffer: tensors of [streams, time, ...], and as many draws from each stream."""

    name = "Plain ring"

    def __init__(self, work: Workload, folder: Path) -> None:
        import torch

        super().__init__(work, folder)
        self.torch, self.length, self.added = torch, self.time, 0
        torch.set_num_threads(os.cpu_count())
        (example,) = self.arguments(work.tick(0))
        self.columns = {
            key: rows.new_zeros(work.streams, self.length, *rows.shape[1:]) for key, rows in example.items()
        }
        for time in range(self.length):
            self.add(*self.arguments(work.tick(time)))

    def arguments(self, tick: Batch) -> tuple:
        steps = {**tick, "truncated": np.zeros_like(tick["done"])}
        return ({key: self.torch.from_numpy(rows) for key, rows in steps.items()},)

    def add(self, steps: dict[str, Any]) -> None:
        for key, rows in steps.items():
            self.columns[key][:, self.added % self.length] = rows
        self.added += 1

    def returns_sampler(self, size: int) -> Call:
        torch, streams = self.torch, self.work.streams
        flat = {key: column.flatten(0, 1) for key, column in self.columns.items()}
        base = torch.arange(streams).repeat_interleave(size // streams) * self.length

        def read(key: str, rows: Any) -> Any:
            return flat[key].index_select(0, rows)  # faster than `gather` and than indexing

        def call() -> Any:
            slot, newest = torch.randint(self.length, (size,)), (self.added - 1) % self.length
            rows = base + slot
            batch = {key: read(key, rows) for key in ("obs", "action", "reward")}
            discount = torch.full((size,), GAMMA)
            for _ in range(N_STEP - 1):
                goes_on = ~(read("done", rows) | read("truncated", rows)) & (slot != newest)
                slot = (slot + goes_on) % self.length
                rows = base + slot
                batch["reward"] += goes_on * discount * read("reward", rows)
                discount = torch.where(goes_on, discount * GAMMA, discount)
            batch |= {key: read(key, rows) for key in ("next_obs", "done", "truncated")}
            return batch | {"discount": discount * ~batch["done"]}

        return call

    def plain(self, batch: Any) -> Batch:
        return {key: rows.numpy() for key, rows in batch.items()}


class NumpyStacks(Contender):
    """Every stack whole and once, with a further one at each episode's end, as DrQ-v2 holds them.

    DrQ-v2 reads a step at a time. This gathers a batch at once.
    """

    name = "Plain ring"

    def __init__(self, work: Workload, folder: Path) -> None:
        super().__init__(work, folder)
        self.place = np.arange(len(work)) + np.cumsum(work.done) - work.done
        self.stacks = np.empty((self.place[-1] + 2, *work.observation_space.shape), np.uint8)
        columns: dict[str, list[np.ndarray]] = {"action": [], "reward": [], "done": []}
        start = 0
        for chunk in self.chunks():
            places, ends = self.place[start : start + len(chunk["done"])], chunk["done"]
            self.stacks[places], self.stacks[places[ends] + 1] = chunk["obs"], chunk["next_obs"][ends]
            for key, parts in columns.items():
                parts.append(chunk[key])
            start += len(places)
        self.action, self.reward, self.done = map(np.concatenate, columns.values())

    def returns_sampler(self, size: int) -> Call:
        rng = np.random.default_rng(0)

        def call() -> Any:
            last = first = rng.integers(len(self.done), size=size)
            reward, discount = self.reward[first], np.full(size, GAMMA, np.float32)
            for _ in range(N_STEP - 1):
                goes_on = ~self.done[last]
                last = last + goes_on
                reward += goes_on * discount * self.reward[last]
                discount[goes_on] *= GAMMA
            return {
                "obs": self.stacks.take(self.place[first], 0),
                "action": self.action[first],
                "reward": reward,
                "next_obs": self.stacks.take(self.place[last] + 1, 0),
                "done": self.done[last],
                "discount": discount * ~self.done[last],
            }

        return call

    def plain(self, batch: Any) -> Batch:
        return batch


LIBRARIES = (Cpprb, Sb3, Flashbax, TorchRl)
PEERS = (*LIBRARIES, TorchRing, NumpyStacks)
PEER_NAMES = tuple(dict.fromkeys(peer.name for peer in PEERS))  # those written here share a column
