"""Random Atari play for the benchmarks, recorded once and cached in build/bench-data.

Run this file to fill the cache ahead of time.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from gymnasium import spaces

from mmreplay_cli.envs import make_envs

CACHE = Path(__file__).resolve().parents[1] / "build" / "bench-data"
GAMES = ("Pong", "Seaquest", "MsPacman")
STEPS = 100_000
STACK = 4


@dataclass(frozen=True)
class Play:
    """Consecutive steps of one environment, with each frame held once."""

    frames: np.ndarray
    frame_index: np.ndarray  # [steps, STACK + 1]: obs is all but the last, next_obs all but the first
    action: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    action_count: np.ndarray

    def __len__(self) -> int:
        return len(self.action)

    @property
    def observation_space(self) -> spaces.Box:
        return spaces.Box(0, 255, (STACK, *self.frames.shape[1:]), np.uint8)

    @property
    def action_space(self) -> spaces.Discrete:
        return spaces.Discrete(int(self.action_count))

    def steps(self, rows: int | slice | np.ndarray) -> tuple[np.ndarray, ...]:
        """The arguments of `add` for one row, or of `extend` for several."""
        index = self.frame_index[rows]
        obs, next_obs = self.frames[index[..., :-1]], self.frames[index[..., 1:]]
        return (
            obs,
            self.action[rows],
            self.reward[rows],
            next_obs,
            self.terminated[rows],
            self.truncated[rows],
        )

    def batches(self, size: int = 256) -> Iterator[tuple[np.ndarray, ...]]:
        for start in range(0, len(self), size):
            yield self.steps(slice(start, start + size))


def load(game: str, steps: int = STEPS, seed: int = 0) -> Play:
    """The play that `mmreplay record --env ALE/<game>-v5 --steps <steps> --seed <seed>` stores."""
    file = CACHE / f"{game}-{steps}-{seed}.npz"
    if file.exists():
        with np.load(file) as arrays:
            return Play(**arrays)
    play = record(game, steps, seed)
    CACHE.mkdir(parents=True, exist_ok=True)
    partial = file.with_suffix(f".{os.getpid()}.npz")  # an interrupted run must not leave a bad cache
    np.savez_compressed(partial, **vars(play))
    partial.replace(file)
    return play


def record(game: str, steps: int, seed: int) -> Play:
    (env,) = make_envs(f"ALE/{game}-v5")
    env.action_space.seed(seed)
    frames: list[np.ndarray] = []
    rows = []
    stack: list[int] = []
    for step in range(steps):
        if not stack:
            obs, _ = env.reset(seed=None if step else seed)
            stack = [len(frames)] * STACK  # the wrapper pads with the first frame
            frames.append(obs[-1].copy())
        action = env.action_space.sample()
        next_obs, reward, terminated, truncated, _ = env.step(action)
        index = [*stack, len(frames)]
        frames.append(next_obs[-1].copy())
        rebuilt = np.stack([frames[i] for i in index])
        if not (np.array_equal(rebuilt[:-1], obs) and np.array_equal(rebuilt[1:], next_obs)):
            raise RuntimeError(f"step {step} of {game} cannot be rebuilt from single frames")
        rows.append((index, action, np.float32(reward), terminated, truncated))
        obs, stack = next_obs, [] if terminated or truncated else index[1:]
    env.close()
    columns = [np.array(column) for column in zip(*rows, strict=True)]
    return Play(np.stack(frames), *columns, np.array(env.action_space.n))


if __name__ == "__main__":
    for name in GAMES:
        print(f"{name}: {len(load(name)):,} steps", flush=True)
