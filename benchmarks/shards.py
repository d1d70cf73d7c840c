"""Steps a second through Ray shards, beside the local buffer and TorchRL's Ray buffer.

    .venv/bin/python tests/loopback.py benchmarks/shards.py

One caller drives each buffer in turn, on a cluster of two nodes on this machine. The time of adding includes
waiting until every step is stored. TorchRL keeps whole transitions in RAM, and has two transports; its
column shows the faster one for each row.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import os
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import numpy as np
import ray
import timing
import workloads
from report import BUILD, ROOT, figure
from workloads import Workload

import mmreplay
from mmreplay.ray import ShardedBuffer

sys.path += [str(ROOT / "tests"), str(ROOT / "tests" / "support"), str(ROOT / "tests" / "cluster")]
import loopback  # noqa: E402
from ray_nodes import ray_nodes  # noqa: E402

BATCH, SIZES, STREAMS = 64, (32, 256), 2
SAMPLE_SECONDS = 0.25
LOCAL, SHARDS, PEER = "Local", ("1 shard", "2 shards"), "TorchRL"


class Contender:
    """Streams take turns, each with its own half of the workload."""

    def __init__(self, work: Workload) -> None:
        self.work, self.added = work, 0
        self.starts = [stream * len(work) // STREAMS for stream in range(STREAMS)]
        self.positions = list(self.starts)

    def next_calls(self, size: int, count: int) -> list:
        calls = []
        for number in range(count):
            stream = number % STREAMS
            steps = self.work.take(np.arange(self.positions[stream], self.positions[stream] + size))
            self.positions[stream] += size
            calls.append(self.call(steps if size > 1 else {k: v[0] for k, v in steps.items()}, stream))
        self.added += size * count
        return calls

    def settle(self) -> None:
        pass

    def cpu_seconds(self) -> float:
        return 0.0

    def check(self, batch: object, size: int) -> None:
        self.work.check(self.plain(batch), (size,), keeps_final_obs=True)

    def check_newest(self) -> None:
        """The last turn's steps must have arrived, on every stream."""
        for end in self.positions:
            drawn = (self.plain(self.buffer.sample(self.sizes[-1]))["reward"] for _ in range(200))
            ages = ((end - 1 - rewards.astype(np.int64)) % workloads.EXACT_REWARDS for rewards in drawn)
            if not any(age.min() < BATCH for age in ages):
                raise RuntimeError("none of a stream's newest steps is ever drawn")


class Ours(Contender):
    sizes, adds = SIZES, (BATCH, 1)
    capacity = 32_768  # a smaller store has smaller files, which cost more for each step

    def __init__(self, work: Workload, path: Path, shards: int) -> None:
        super().__init__(work)
        make = functools.partial(ShardedBuffer, shards=shards) if shards else mmreplay.create
        self.shards = shards
        self.buffer = make(path, work.observation_space, work.action_space, capacity=self.capacity)

    def call(self, steps: dict, stream: int):
        method = self.buffer.extend if steps["done"].ndim else self.buffer.add
        values = [steps[key] for key in ("obs", "action", "reward", "next_obs", "done")]
        return functools.partial(method, *values, np.zeros_like(steps["done"])[()], stream=stream)

    def settle(self) -> None:
        len(self.buffer)  # it waits until the queued steps are acknowledged

    def cpu_seconds(self) -> float:
        """Of the shards' processes, with all their threads."""
        actors = self.buffer._shards.actors if self.shards else ()
        return sum(ray.get([actor.__ray_call__.remote(lambda _: time.process_time()) for actor in actors]))

    def plain(self, batch: dict) -> dict:
        return {**batch, "done": batch["terminated"]}


class TorchRL(Contender):
    """The plain `ReplayBuffer` over `LazyTensorStorage`, which does the least work of TorchRL's."""

    capacity = 4096  # filling it is slow, and a small one can only help it

    def __init__(self, work: Workload, transport: str, sizes: tuple[int, ...], adds: tuple[int, ...]) -> None:
        from torchrl.data import LazyTensorStorage, RayReplayBuffer

        super().__init__(work)
        self.sizes, self.adds = sizes, adds
        self.buffer = RayReplayBuffer(
            storage=functools.partial(LazyTensorStorage, self.capacity),
            transport=transport,
            remote_config={"num_cpus": 0},
        )

    def call(self, steps: dict, stream: int):
        import torch
        from tensordict import TensorDict

        batch = TensorDict({key: torch.as_tensor(value) for key, value in steps.items()}, steps["done"].shape)
        return functools.partial(self.buffer.extend if batch.ndim else self.buffer.add, batch)

    def plain(self, batch: object) -> dict:
        return {key: value.numpy() for key, value in batch.items()}


def adding(contender: Contender, size: int, costs: list[float]) -> timing.Turn:
    if not isinstance(contender, Ours):  # it defers no work, so short turns show its steady state
        counts = 2, 12 if size > 1 else 64
    elif size > 1:
        counts = (32, 64) if contender.shards else (64, 128)
    else:
        counts = 1024, 2048

    def turn() -> float:
        # The untimed calls bring compression to its steady backlog.
        untimed, timed = (contender.next_calls(size, count) for count in counts)
        cpu = contender.cpu_seconds()
        for call in untimed:
            call()
        contender.settle()
        started = time.perf_counter()
        for call in timed:
            call()
        contender.settle()
        seconds = time.perf_counter() - started
        time.sleep(0.1)  # what is left of it must count as this contender's, and not slow the next
        costs.append((contender.cpu_seconds() - cpu) / (size * sum(counts)))
        return seconds / (size * len(timed))

    return turn


def sampling(contender: Contender, size: int, costs: list[float]) -> timing.Turn:
    call = functools.partial(contender.buffer.sample, size)
    contender.check(call(), size)

    def turn() -> float:
        timing.repeat(call, SAMPLE_SECONDS / 5)
        cpu, started = contender.cpu_seconds(), time.perf_counter()
        seconds, batch = timing.repeat(call, SAMPLE_SECONDS)
        calls = round((time.perf_counter() - started) / seconds)
        costs.append((contender.cpu_seconds() - cpu) / (size * calls))
        contender.check(batch, size)
        return seconds / size

    return turn


def measure(data: str, work: Workload, folder: Path, rounds: int) -> Iterator[str]:
    with contextlib.ExitStack() as stack:
        contenders: dict[str, Contender] = {}

        def enter(name: str, contender: Contender) -> None:
            stack.callback(contender.buffer.close)
            contenders[name] = contender
            for _ in range(contender.capacity // BATCH // 16):
                for call in contender.next_calls(BATCH, 16):
                    call()
            contender.settle()

        for shards, name in enumerate((LOCAL, *SHARDS)):
            enter(name, Ours(work, folder / f"{data}-{shards}", shards))
        enter("ray", TorchRL(work, "ray", SIZES, (BATCH, 1)))
        for size in SIZES:  # this transport binds a buffer to one size of sample, and one of add
            enter(f"distributed {size}", TorchRL(work, "distributed", (size,), (BATCH,) * (size == SIZES[0])))

        jobs = [(f"extend, {BATCH} steps", adding, BATCH), ("add, 1 step", adding, 1)]
        for title, make, size in [*jobs, *((f"sample {size}", sampling, size) for size in SIZES)]:
            costs = defaultdict(list)
            turns = {
                name: make(contender, size, costs[name])
                for name, contender in contenders.items()
                if size in (contender.adds if make is adding else contender.sizes)
            }
            rates = {name: 1 / median(times) for name, times in timing.in_turns(turns, rounds).items()}
            for name in turns if make is adding else ():
                contenders[name].check_newest()
            yield line(f"{data}, {title}", rates, costs)


def line(title: str, rates: dict[str, float], costs: dict[str, list[float]]) -> str:
    peer = max(rates.keys() - {LOCAL, *SHARDS}, key=rates.__getitem__)
    ratios = [rates[name] / rates[peer] for name in SHARDS]
    cells = [
        title,
        *(f"{rates[name]:,.0f}" for name in (LOCAL, *SHARDS)),
        f"{rates[peer]:,.0f} ({peer.split()[0]})",
        *(f"{ratio:.2f}" for ratio in ratios),
        *(figure(median(costs[name]) * 1e6) for name in SHARDS),
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=("Atari", "Vectors"))
    options = parser.parse_args()
    if not loopback.is_isolated():
        sys.exit("Run this through tests/loopback.py, so that Ray reaches no other host.")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    os.environ["RL_LOGGING_LEVEL"] = "WARNING"
    works = {"Atari": functools.partial(workloads.atari, "Seaquest"), "Vectors": workloads.vector}
    columns = [LOCAL, *SHARDS, f"{PEER} (transport)", *(f"{name} / {PEER}" for name in SHARDS)]
    columns += [f"Shard CPU µs a step, {name}" for name in SHARDS]
    BUILD.mkdir(exist_ok=True)
    show = functools.partial(print, file=sys.stdout, flush=True)
    with (
        contextlib.redirect_stdout(sys.stderr),  # Ray passes on what its actors print
        tempfile.TemporaryDirectory(dir=BUILD) as folder,
        ray_nodes(object_store_memory=1 << 30),
    ):
        show(f"| Steps a second | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
        for data in [options.only] if options.only else works:
            for row in measure(data, works[data](), Path(folder), options.rounds):
                show(row)


if __name__ == "__main__":
    main()
