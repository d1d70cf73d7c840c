"""How long the caller waits: the slowest calls of `add`, and `next` of a prefetcher."""

from __future__ import annotations

import argparse
import functools
import tempfile
import time
from array import array
from collections.abc import Callable
from pathlib import Path

import numpy as np
from gymnasium import spaces
from scale import Loop, check, need_disk

import mmreplay

Steps = Callable[[np.ndarray], tuple[np.ndarray, ...]]
WORK_SECONDS = 0.002


def vector_steps(period: int) -> Steps:
    rng = np.random.default_rng(0)
    obs, actions = rng.random((period + 1, 17), np.float32), rng.random((period, 6), np.float32)
    rewards, is_last = rng.random(period, np.float32), np.arange(period) == period - 1
    columns = obs[:-1], actions, rewards, obs[1:], is_last, np.zeros(period, bool)
    return lambda ids: tuple(column[ids % period] for column in columns)


def durations(call: Callable[..., object], rows: list[tuple], seconds: float) -> str:
    nanoseconds, clock = array("q"), time.perf_counter_ns
    deadline = clock() + seconds * 1e9
    while clock() < deadline:
        taken = []
        for row in rows:
            started = clock()
            call(*row)
            taken.append(clock() - started)
        nanoseconds.extend(taken)
    times = np.asarray(nanoseconds) / 1e3
    figures = " | ".join(f"{figure:,.1f}" for figure in np.percentile(times, [50, 99, 99.9, 100]))
    return f"{len(times):,} | {figures} | {np.count_nonzero(times > 1000):,}"


def adds(folder: Path, loop: Loop, seconds: float) -> None:
    print(f"| `add` flat out for {seconds:g} s, µs | Calls | Median | 99% | 99.9% | Worst | Over 1 ms |")
    print("|---|---|---|---|---|---|---|")
    kinds = {
        "Vector": (spaces.Box(0, 1, (17,)), spaces.Box(0, 1, (6,)), vector_steps(1000), 1000),
        "Atari": (loop.play.observation_space, loop.play.action_space, loop.steps, loop.period),
    }
    for name, (observation_space, action_space, steps, period) in kinds.items():
        rows = list(zip(*steps(np.arange(period)), strict=True))
        with mmreplay.create(folder / name, observation_space, action_space, capacity=1_000_000) as buffer:
            for row in rows:  # loads the kernels, those of sealing and commits too
                buffer.add(*row)
            buffer.flush()
            print(f"| {name} | {durations(buffer.add, rows, seconds)} |", flush=True)
            batch = buffer.sample(256)
            check(batch, steps(batch["id"]))
    noise = durations(sum, [(range(300),)] * 1000, seconds)
    print(f"| No buffer: the machine's own stalls | {noise} |\n")


def prefetching(folder: Path, loop: Loop, args: argparse.Namespace) -> None:
    import torch

    torch.set_num_threads(args.threads)
    matrix = torch.rand(256, 256)

    def wait(take: Callable[[], dict]) -> list[float]:
        waits = []
        for _ in range(args.batches):
            deadline = time.perf_counter() + WORK_SECONDS
            while time.perf_counter() < deadline:
                torch.mm(matrix, matrix)
            started = time.perf_counter()
            batch = take()
            waits.append(time.perf_counter() - started)
        check(batch, loop.steps(batch["id"]))
        return waits

    loop.store(folder / "prefetch", args.steps)
    plain, ahead = [], []
    with mmreplay.open(folder / "prefetch") as buffer:
        sample = functools.partial(buffer.sample, 32)
        wait(sample)  # warms up
        for _ in range(args.rounds):
            plain += wait(sample)
            with mmreplay.prefetch(sample) as batches:
                ahead += wait(batches.__next__)
    print(f"Waiting for 32 Atari steps, between {WORK_SECONDS * 1e3:g} ms of torch work:")
    for name, figure in (("mean", np.mean), ("median", np.median)):
        ours, reference = figure(ahead) * 1e6, figure(plain) * 1e6
        print(f"  {name} {ours:.1f} µs with prefetch, {reference:.1f} plain, ratio {ours / reference:.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("add", "prefetch"))
    parser.add_argument("--seconds", type=float, default=22, help="for each row; a commit comes every 5")
    parser.add_argument("--steps", type=int, default=100_000, help="in the store that prefetch reads")
    parser.add_argument("--batches", type=int, default=400, help="in each round of prefetch")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=1, help="of torch; prefetch needs a free core")
    parser.add_argument("--folder", help="where the stores go; by default the temporary folder")
    args = parser.parse_args()
    loop = Loop(5_000)
    with tempfile.TemporaryDirectory(prefix="mmreplay-stalls-", dir=args.folder) as folder:
        need_disk(Path(folder), 2e9)
        if args.only != "prefetch":
            adds(Path(folder), loop, args.seconds)
        if args.only != "add":
            prefetching(Path(folder), loop, args)


if __name__ == "__main__":
    main()
