"""Random play in Atari and MuJoCo for the benchmarks, recorded once and cached in build/bench-data.

Run this file to fill the cache ahead of time. Without a screen, MuJoCo needs OSMesa (Debian's libosmesa6), or
another renderer named in MUJOCO_GL.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import numpy as np
from gymnasium import spaces

from mmreplay_cli.envs import make_envs

CACHE = Path(__file__).resolve().parents[1] / "build" / "bench-data"
GAMES = ("Pong", "Seaquest", "MsPacman")
STEPS = 100_000
STACK = 4
WALKER_EPISODES = 10

Recording = TypeVar("Recording")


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


@dataclass(frozen=True)
class Rendering:
    """Episodes of equal length, as a camera saw them."""

    frames: np.ndarray  # [episodes, steps + 1, 3, 84, 84]
    action: np.ndarray  # [episodes, steps, 6]


def cached(name: str, kind: type[Recording], make: Callable[[], Recording]) -> Recording:
    file = CACHE / f"{name}.npz"
    if file.exists():
        with np.load(file) as arrays:
            return kind(**arrays)
    recording = make()
    CACHE.mkdir(parents=True, exist_ok=True)
    partial = file.with_suffix(f".{os.getpid()}.npz")  # an interrupted run must not leave a bad cache
    np.savez_compressed(partial, **vars(recording))
    partial.replace(file)
    return recording


def load(game: str, steps: int = STEPS, seed: int = 0) -> Play:
    """The play that `mmreplay record --env ALE/<game>-v5 --steps <steps> --seed <seed>` stores."""
    return cached(f"{game}-{steps}-{seed}", Play, lambda: record(game, steps, seed))


def load_walker(episodes: int = WALKER_EPISODES, seed: int = 0) -> Rendering:
    """dm_control's walker-walk as DrQ-v2 sees it: camera 0 at 84x84, and each action held for two steps."""
    return cached(f"walker-{episodes}-{seed}", Rendering, lambda: render_walker(episodes, seed))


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


def render_walker(episodes: int, seed: int) -> Rendering:
    if sys.platform == "linux" and "DISPLAY" not in os.environ:
        os.environ.setdefault("MUJOCO_GL", "osmesa")  # the import reads it
    from dm_control import suite

    env = suite.load("walker", "walk", task_kwargs={"random": seed})
    shape = (episodes, 500, *env.action_spec().shape)
    action = np.random.default_rng(seed).uniform(-1, 1, shape).astype(np.float32)
    frames = np.empty((episodes, shape[1] + 1, 3, 84, 84), np.uint8)

    def picture() -> np.ndarray:
        return env.physics.render(84, 84, camera_id=0).transpose(2, 0, 1)

    for pictures, actions in zip(frames, action, strict=True):
        env.reset()
        pictures[0] = picture()
        for step, held in enumerate(actions, 1):
            env.step(held)
            env.step(held)
            pictures[step] = picture()
        if np.array_equal(pictures[0], pictures[-1]):
            raise RuntimeError("the renderer draws nothing that moves")
    env.physics.free()
    return Rendering(frames, action)


if __name__ == "__main__":
    for name in GAMES:
        print(f"{name}: {len(load(name)):,} steps", flush=True)
    print(f"Walker: {load_walker().action[..., 0].size:,} steps")
