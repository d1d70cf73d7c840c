"""Record real Atari play, reopen it in a new process and sample it three ways. `make demo` runs this."""

from __future__ import annotations

import argparse
import multiprocessing
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import ale_py
import gymnasium as gym
import numpy as np

import mmreplay


def record(path: Path, game: str, steps: int) -> None:
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    env = gym.wrappers.AtariPreprocessing(gym.make(f"ALE/{game}-v5", frameskip=1))
    env = gym.wrappers.FrameStackObservation(env, 4)
    print(f"Recording {steps:,} steps of random {game} (the first run also compiles the kernels)", flush=True)
    with env, mmreplay.create(path, env.observation_space, env.action_space, capacity=1_000_000) as buffer:
        env = mmreplay.Record(env, buffer)
        env.action_space.seed(0)
        env.reset(seed=0)
        started = time.perf_counter()
        for _ in range(steps):
            _, _, terminated, truncated, _ = env.step(env.action_space.sample())
            if terminated or truncated:
                env.reset()
        seconds = time.perf_counter() - started
    print(f"  {steps / seconds:,.0f} steps a second, the emulator included")
    disk = mmreplay.inspect(path)["bytes"]
    print(f"  {disk['total'] / 1e6:,.2f} MB on disk, {disk['per_step']:,.0f} bytes a step")
    print(f"  {disk['ratio']:,.0f} times less than plain arrays ({disk['raw'] / 1e6:,.0f} MB)", flush=True)


def sample(path: Path, seconds: float) -> None:
    with mmreplay.open(path, seed=0) as buffer:
        print(f"Reopened in a new process: {len(buffer):,} steps in {len(buffer.episodes):,} episodes")

        def prioritized() -> dict:
            batch = buffer.sample(32, n_step=3, gamma=0.99, prioritized=True, beta=0.4)
            # A learner would pass its TD errors.
            buffer.update_priorities(batch["id"], np.abs(batch["reward"]) + 0.1)
            return batch

        measure("uniform", lambda: buffer.sample(32), seconds)
        reused = buffer.sample(32)
        measure("uniform, into a reused batch", lambda: buffer.sample(32, out=reused), seconds)
        measure("prioritized, 3-step, updated", prioritized, seconds)
        measure("sequences", lambda: buffer.sample_sequences(8, 16), seconds)


def measure(name: str, draw: Callable[[], dict], seconds: float) -> None:
    batch = draw()  # untimed, since it may compile
    started, count = time.perf_counter(), 0
    while count == 0 or time.perf_counter() - started < seconds:
        draw()
        count += 1
    each = (time.perf_counter() - started) / count
    shape, rate = "x".join(map(str, batch["obs"].shape)), batch["id"].size / each
    print(f"  {name:<29} obs {shape:<13} {each * 1e3:6.2f} ms a batch {rate:>9,.0f} steps a second")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--game", default="Pong")
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--seconds", type=float, default=1.0, help="how long to time each sampler")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="mmreplay-demo-") as folder:
        path = Path(folder) / "store"
        record(path, args.game, args.steps)
        reader = multiprocessing.get_context("spawn").Process(target=sample, args=(path, args.seconds))
        reader.start()
        reader.join()
    sys.exit(reader.exitcode)


if __name__ == "__main__":
    main()
