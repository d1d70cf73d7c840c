"""Batches of 64 with 2 states and 16 actions each, without images, against LeRobot's loader.

LeRobot writes the dataset, and the store is its import. `make bench-windows` sets up LeRobot and runs it.
"""

from __future__ import annotations

import argparse
import os
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

os.environ["HF_HUB_OFFLINE"] = "1"  # before the imports, which read it
sys.path.append(sys.path.pop(0))  # or datasets.py here would hide the library that LeRobot needs

import numpy as np
import timing
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from torch.utils.data import DataLoader

import mmreplay
from mmreplay.torch import Dataset

BATCH, JOINTS, FPS, STATE = 64, 14, 50, "observation.state"
STATES, ACTIONS = [-1, 0], range(-1, 15)  # Diffusion Policy's
# All that an item of LeRobot's holds: the task's text, the episode, and the timestamp and indices as extras.
OPTIONS: dict[str, Any] = {
    "fields": ["obs", "action", "info/task", "episode", "extras"],
    "windows": {"obs": STATES, "action": ACTIONS},
}
TURN_SECONDS = 0.4


def write(root: Path, states: np.ndarray, length: int) -> None:
    """An action is the negative of its state."""
    vector = {"dtype": "float32", "shape": (JOINTS,), "names": None}
    dataset = LeRobotDataset.create("local/windows", FPS, {STATE: vector, "action": vector}, root=root)
    for number, episode in enumerate(states.reshape(-1, length, JOINTS)):
        for state in episode:
            dataset.add_frame({STATE: state, "action": -state, "task": f"task {number % 5}"})
        dataset.save_episode()
    dataset.finalize()


def forever(loader: Iterable[Any]) -> Iterator[Any]:
    while True:
        yield from loader


def check(batch: dict[str, Any], states: np.ndarray, length: int) -> None:
    if "index" in batch:
        index, found = batch["index"], batch[STATE]
        masks = ~batch[f"{STATE}_is_pad"], ~batch["action_is_pad"]
    else:
        index, found, masks = batch["extras"]["index"], batch["obs"], batch["valid"].values()
    episodes, t = np.divmod(np.asarray(index).reshape(-1, 1), length)
    for values, offsets, valid in zip((found, -batch["action"]), (STATES, ACTIONS), masks, strict=True):
        clamped = (t + offsets).clip(0, length - 1)
        np.testing.assert_array_equal(values, states[episodes * length + clamped])
        np.testing.assert_array_equal(valid, clamped == t + offsets)


def measure(folder: Path, args: argparse.Namespace) -> None:
    states = np.random.default_rng(0).normal(size=(args.episodes * args.length, JOINTS)).astype(np.float32)
    write(folder / "lerobot", states, args.length)
    mmreplay.import_dataset(folder / "lerobot", folder / "store")
    deltas = {STATE: [step / FPS for step in STATES], "action": [step / FPS for step in ACTIONS]}
    theirs = LeRobotDataset("local/windows", root=folder / "lerobot", delta_timestamps=deltas)

    def turn(call: Callable[[], Any]) -> timing.Turn:
        check(call(), states, args.length)  # also compiles

        def run() -> float:
            seconds, batch = timing.repeat(call, TURN_SECONDS)
            check(batch, states, args.length)
            return seconds

        return run

    with mmreplay.open(folder / "store") as buffer:
        loaders = {
            "LeRobot's `DataLoader`": DataLoader(theirs, BATCH, shuffle=True),
            "`DataLoader(Dataset(...))`": DataLoader(Dataset(buffer, BATCH, **OPTIONS), batch_size=None),
        }
        calls = {name: forever(loader).__next__ for name, loader in loaders.items()}
        calls["`sample`"] = lambda: buffer.sample(BATCH, **OPTIONS)
        seconds = timing.in_turns({name: turn(call) for name, call in calls.items()}, args.rounds)
    print(f"{args.episodes} episodes of {args.length} steps with {JOINTS} joints, in one process\n")
    print("| A batch from | ms | Times as fast as LeRobot (range) |\n|---|---|---|")
    for name, own in seconds.items():
        ratios = np.divide(next(iter(seconds.values())), own)
        spread = f"{np.median(ratios):.0f} ({ratios.min():.0f} to {ratios.max():.0f})"
        print(f"| {name} | {1e3 * statistics.median(own):.3g} | {spread} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"episodes": 50, "length": 400, "rounds": 9}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help="default: %(default)s")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="mmreplay-windows-") as folder:
        measure(Path(folder), args)


if __name__ == "__main__":
    main()
