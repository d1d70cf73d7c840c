"""Reading an imported dataset: windows against Minari's own API, and a shuffled epoch against `sample`.

The datasets are random numbers in the shapes of two of Minari's, written by Minari. All files are cached.
Minari opens its file once a batch and reads each episode that the batch needs once. For scale, the last
column cuts the same windows from episodes that were all loaded into RAM beforehand.
"""

from __future__ import annotations

import argparse
import os
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import minari
import numpy as np
from gymnasium.spaces import Box
from minari.data_collector import EpisodeBuffer

import mmreplay

WINDOW = 64
FIELDS = ("obs", "action", "reward", "next_obs", "terminated", "truncated")
# Episodes, their steps, and the sizes of an observation and an action.
SHAPES = {"door-human": (25, 269, 39, 28), "hopper": (1_000, 1_000, 11, 3)}


def write_minari(name: str) -> minari.MinariDataset:
    """A reward is its step's number, so that any window can be checked."""
    episodes, steps, obs_size, action_size = SHAPES[name]
    rng = np.random.default_rng(0)
    buffers = [
        EpisodeBuffer(
            observations=rng.normal(size=(steps + 1, obs_size)),
            actions=rng.uniform(-1, 1, (steps, action_size)).astype(np.float32),
            rewards=episode * steps + np.arange(steps, dtype=np.float64),
            terminations=np.zeros(steps, bool),
            truncations=np.arange(steps) == steps - 1,
        )
        for episode in range(episodes)
    ]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about the author and other absent metadata
        return minari.create_dataset_from_buffers(
            f"{name}-v0",
            buffers,
            observation_space=Box(-np.inf, np.inf, (obs_size,), np.float64),
            action_space=Box(-1, 1, (action_size,)),
        )


def cut(load: Callable, episodes: np.ndarray, starts: np.ndarray) -> dict[str, np.ndarray]:
    needed = np.unique(episodes).tolist()
    loaded, rows = dict(zip(needed, load(needed), strict=True)), []
    for number, start in zip(episodes.tolist(), starts.tolist(), strict=True):
        episode, steps = loaded[number], slice(start, start + WINDOW)
        obs = episode.observations
        arrays = obs, episode.actions, episode.rewards, obs[1:], episode.terminations, episode.truncations
        rows.append([array[steps] for array in arrays])
    return dict(zip(FIELDS, map(np.array, zip(*rows, strict=True)), strict=True))


def medians(calls: list[Callable], rounds: int, seconds: float = 0.15) -> list[float]:
    """The seconds that each call takes. They take turns, so that drift touches all alike."""
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(rounds + 1):
        for call, taken in zip(calls, times, strict=True):
            count, started = 0, time.perf_counter()
            while (elapsed := time.perf_counter() - started) < seconds or not count:
                call()
                count += 1
            taken.append(elapsed / count)
    return [statistics.median(taken[1:]) for taken in times]  # the first round warms up


def time_windows(
    name: str, dataset: minari.MinariDataset, buffer: mmreplay.ReplayBuffer, rounds: int
) -> None:
    (episodes, steps, *_), rng = SHAPES[name], np.random.default_rng(0)
    in_ram = list(dataset.iterate_episodes())

    def draw(load: Callable, size: int) -> dict[str, np.ndarray]:
        return cut(load, rng.integers(episodes, size=size), rng.integers(steps - WINDOW + 1, size=size))

    for size in (1, 32, 256):
        ours = partial(buffer.sample_sequences, size, WINDOW, fields=FIELDS)
        batch = ours()
        expected = cut(dataset.iterate_episodes, *np.divmod(batch["reward"][:, 0].astype(int), steps))
        if not all(np.array_equal(batch[key], expected[key]) for key in FIELDS):
            raise RuntimeError(f"{name}: the windows differ from Minari's")
        loads = dataset.iterate_episodes, partial(map, in_ram.__getitem__)
        mine, theirs, ram = medians([ours, *(partial(draw, load, size) for load in loads)], rounds)
        times = f"{mine * 1e3:.3f} | {theirs * 1e3:.2f} | {theirs / mine:.1f} | {ram * 1e3:.3f}"
        print(f"| {name} | {size} | {times} |", flush=True)


def time_epochs(name: str, buffer: mmreplay.ReplayBuffer, rounds: int) -> None:
    def epoch(size: int) -> None:
        for _ in buffer.epoch(size):
            pass

    def samples(size: int) -> None:
        for _ in range(0, len(buffer), size):
            _batch = buffer.sample(size)  # held during the next draw, as the loop over an epoch does

    for size in (32, 256, 4096):
        if not np.array_equal(np.sort(np.concatenate([b["id"] for b in buffer.epoch(size)])), buffer.ids()):
            raise RuntimeError(f"{name}: an epoch does not have each step once")
        seconds = medians([partial(epoch, size), partial(samples, size)], rounds)
        shuffled, sampled = len(buffer) / seconds[0], len(range(0, len(buffer), size)) * size / seconds[1]
        print(
            f"| {name} | {size} | {shuffled:,.0f} | {sampled:,.0f} | {shuffled / sampled:.2f} |", flush=True
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, help="where the temporary files go")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        os.environ["MINARI_DATASETS_PATH"], buffers = folder, {}
        print(f"| Dataset | Windows of {WINDOW} | mmreplay, ms | Minari, ms | Times faster | From RAM, ms |")
        print("|---" * 6 + "|")
        for name in SHAPES:
            dataset = write_minari(name)
            mmreplay.import_dataset(Path(folder, f"{name}-v0"), Path(folder, name), format="minari")
            buffers[name] = mmreplay.open(Path(folder, name), seed=0)
            time_windows(name, dataset, buffers[name], args.rounds)
        print("\n| Dataset | Batch | `epoch`, steps/s | `sample`, steps/s | Ratio |\n" + "|---" * 5 + "|")
        for name, buffer in buffers.items():
            with buffer:
                time_epochs(name, buffer, args.rounds)


if __name__ == "__main__":
    main()
