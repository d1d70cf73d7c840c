"""Hindsight goals and the statistics of cameras, each against numpy on the same arrays in RAM."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import data
import numpy as np
from gymnasium import spaces
from timing import in_turns, repeat

import mmreplay
from mmreplay import offline

STEPS, BATCH, GAMMA, ROUNDS = 2_000_000, 1_024, 0.99, 15
LENGTHS = (1_000, 1_000_000)
STATE, ACTION, GOAL = 29, 8, 3  # as in OGBench's AntMaze, and Fetch's goals
FRAMES, FRACTIONS = 300, (0.01, 0.99)

rng = np.random.default_rng(0)


def box(size: int) -> spaces.Box:
    return spaces.Box(-np.inf, np.inf, (size,), np.float32)


def is_near(achieved: np.ndarray, desired: np.ndarray, batch: Any = None) -> np.ndarray:
    return np.linalg.norm(achieved - desired, axis=-1) < 0.05


class Arrays:
    """Episodes as OGBench keeps them: a row for each observation, with the final one's among them.

    An observation's first two numbers are its episode and its time, by which the goals are checked.
    """

    def __init__(self, length: int) -> None:
        self.length, rows = length, np.arange(STEPS // length * (length + 1))
        self.obs, self.action = (rng.random((len(rows), size), np.float32) for size in (STATE, ACTION))
        self.obs[:, 0], self.obs[:, 1] = np.divmod(rows, length + 1)
        self.finals = rows[length :: length + 1]
        self.starts = np.delete(rows, self.finals)
        self.achieved, self.desired = self.obs[:, :GOAL].copy(), np.zeros((len(rows), GOAL), np.float32)
        self.reward, self.ends = np.zeros(len(rows), np.float32), np.isin(rows + 1, self.finals)

    def nest(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        return {
            "observation": self.obs[rows],
            "achieved_goal": self.achieved[rows],
            "desired_goal": self.desired[rows],
        }

    def store(self, path: Path, has_goals: bool) -> mmreplay.ReplayBuffer:
        nested = spaces.Dict(observation=box(STATE), achieved_goal=box(GOAL), desired_goal=box(GOAL))
        take = self.nest if has_goals else self.obs.__getitem__
        options: dict[str, Any] = {} if has_goals else {"reward_space": None}
        with mmreplay.create(path, nested if has_goals else box(STATE), box(ACTION), **options) as buffer:
            for rows in np.array_split(self.starts, 20):
                reward, ends = self.reward[rows] if has_goals else None, self.ends[rows]
                buffer.extend(take(rows), self.action[rows], reward, take(rows + 1), ends & False, ends)
        return mmreplay.open(path)

    def plain(self, ids: np.ndarray, strategy: str) -> dict[str, Any]:
        rows = self.starts[ids]
        finals = self.finals[np.searchsorted(self.finals, rows)]
        if strategy == "geometric":
            goals = np.minimum(rows + rng.geometric(1 - GAMMA, len(rows)), finals)
        else:
            goals = rows + 1 + (rng.random(len(rows)) * (finals - rows)).astype(np.int64)
        batch = {"obs": self.obs[rows], "action": self.action[rows], "next_obs": self.obs[rows + 1]}
        return batch | {"truncated": self.ends[rows], "goal": self.obs[goals], "goal_distance": goals - rows}

    def relabelled(self, ids: np.ndarray) -> dict[str, Any]:
        rows = self.starts[ids]
        obs, next_obs, reward = self.nest(rows), self.nest(rows + 1), self.reward[rows]
        places = np.flatnonzero(is_chosen := rng.random(len(rows)) < 0.8)
        chosen = rows[places]
        finals = self.finals[np.searchsorted(self.finals, chosen)]
        goals = self.achieved[chosen + 1 + (rng.random(len(chosen)) * (finals - chosen)).astype(np.int64)]
        obs["desired_goal"][places] = next_obs["desired_goal"][places] = goals
        reward[places] = is_near(next_obs["achieved_goal"][places], goals)
        batch = {"obs": obs, "action": self.action[rows], "reward": reward, "next_obs": next_obs}
        return batch | {"truncated": self.ends[rows], "relabelled": is_chosen}


def check(batch: dict[str, Any]) -> None:
    if "goal" in batch:
        obs, goals = batch["obs"], batch["goal"]
    else:
        obs, goals = (batch["obs"][key][batch["relabelled"]] for key in ("achieved_goal", "desired_goal"))
    if len(goals) < 0.7 * BATCH or (goals[:, 0] != obs[:, 0]).any() or (goals[:, 1] <= obs[:, 1]).any():
        raise RuntimeError("a goal does not lie in the future of its step's episode")


def turn(call: Callable[[np.ndarray], dict[str, Any]]) -> Callable[[], float]:
    def draw() -> dict[str, Any]:
        return call(rng.integers(STEPS, size=BATCH))

    def run() -> float:
        repeat(draw, 0.01)
        seconds, batch = repeat(draw, 0.04)
        check(batch)  # type: ignore[arg-type]
        return seconds

    for _ in range(300):  # which compiles, and maps the pages
        draw()
    return run


def goal_turns(folder: Path, length: int) -> dict[tuple[str, str], Callable[[], float]]:
    arrays = Arrays(length)
    plain, nested = (arrays.store(folder / f"{length}-{has_goals}", has_goals) for has_goals in (False, True))
    calls: dict[str, tuple[Any, Any]] = {
        "Plain observations, uniform": (
            lambda ids: offline.hindsight(plain, ids, rng=rng),
            lambda ids: arrays.plain(ids, "future"),
        ),
        "Plain observations, geometric": (
            lambda ids: offline.hindsight(plain, ids, strategy="geometric", gamma=GAMMA, rng=rng),
            lambda ids: arrays.plain(ids, "geometric"),
        ),
        "Stored goals, with new rewards": (
            lambda ids: offline.hindsight(nested, ids, is_near, terminated="stored", rng=rng),
            arrays.relabelled,
        ),
    }
    return {
        (work, who): turn(call)
        for work, pair in calls.items()
        for who, call in zip(("ours", "numpy"), pair, strict=True)
    }


def goals(folder: Path) -> None:
    turns: Any = {
        (*key, length): run for length in LENGTHS for key, run in goal_turns(folder, length).items()
    }
    times: Any = {key: 1e6 * np.median(seconds) for key, seconds in in_turns(turns, ROUNDS).items()}
    print(
        f"| Hindsight goals for {BATCH:,} of {STEPS:,} steps | Steps an episode | mmreplay, µs "
        "| numpy in RAM, µs | Time against numpy | Against the short episodes |"
    )
    print("|---|---|---|---|---|---|")
    for work in dict.fromkeys(key[0] for key in times):
        for length in LENGTHS:
            ours, peer, short = (
                times[work, "ours", length],
                times[work, "numpy", length],
                times[work, "ours", LENGTHS[0]],
            )
            print(
                f"| {work} | {length:,} | {ours:.0f} | {peer:.0f} | {ours / peer:.2f} | {ours / short:.2f} |"
            )


def cameras(folder: Path) -> None:
    """Atari's frames, enlarged to 480x640x3, with a sensor's noise so that they compress as little."""
    grey = data.load("Seaquest", 2_000).frames[-FRAMES:]
    rows, columns = (np.arange(size) * 84 // size for size in (480, 640))
    frames = np.stack([grey[:, rows[:, None], columns] >> shift for shift in range(3)], -1).copy()
    frames ^= rng.integers(4, size=frames.shape, dtype=np.uint8)
    no = np.zeros(FRAMES, bool)
    with mmreplay.create(
        folder / "camera", spaces.Box(0, 255, frames.shape[1:], np.uint8), None, reward_space=None
    ) as buffer:
        buffer.extend(frames, None, None, None, no, no)
    planes = [frames[..., channel].ravel() for channel in range(3)]  # numpy is slow across a short last axis
    works: dict[str, tuple[dict[str, Any], Callable[[], Any]]] = {
        "Each pixel": ({}, lambda: [frames.mean(0), frames.std(0), frames.min(0), frames.max(0)]),
        "Each channel": (
            {"per_channel": True},
            lambda: np.array([[p.mean(), p.std(), p.min(), p.max()] for p in planes]).T,
        ),
        "Each channel, with two quantiles": (
            {"per_channel": True, "quantiles": FRACTIONS},
            lambda: (
                np.array(
                    [[p.mean(), p.std(), p.min(), p.max(), *np.quantile(p, FRACTIONS)] for p in planes]
                ).T
            ),
        ),
    }
    print(
        f"\n| Statistics of {FRAMES} frames of 480x640x3 | mmreplay from the store, s | numpy in RAM, s "
        "| Time against numpy |"
    )
    print("|---|---|---|---|")
    with mmreplay.open(folder / "camera") as buffer:
        for work, (options, peer) in works.items():
            times = []
            for _ in range(3):
                started = time.perf_counter()
                found = offline.statistics(buffer, fields=["obs"], **options)["obs"]
                between, expected = time.perf_counter(), peer()
                times.append((between - started, time.perf_counter() - between))
            figures = [
                found.mean,
                found.std,
                found.min,
                found.max,
                *(found.quantiles if "quantiles" in options else ()),
            ]
            np.testing.assert_allclose(np.ravel(figures), np.ravel(expected), rtol=1e-9, atol=1e-9)
            ours, theirs = np.median(times, 0)
            print(f"| {work} | {ours:.2f} | {theirs:.2f} | {ours / theirs:.2f} |")


if __name__ == "__main__":
    data.CACHE.parent.mkdir(exist_ok=True)
    for part in (goals, cameras):
        with tempfile.TemporaryDirectory(dir=data.CACHE.parent) as name:
            part(Path(name))
