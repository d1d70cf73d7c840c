"""Rounds of Stable-Baselines3's three replay buffers."""

import itertools
from collections.abc import Callable, Iterator
from pathlib import Path

import data
import numpy as np
from case import Case
from gymnasium import spaces
from stable_baselines3.common import buffers

from mmreplay.compat.sb3 import ReplayBuffer

VECTOR, TORQUES = spaces.Box(-np.inf, np.inf, (17,), np.float32), spaces.Box(-1, 1, (6,), np.float32)
GOALS = spaces.Dict(observation=VECTOR, goal=spaces.Box(-1, 1, (3,), np.float32))
EPISODE = 200


def episode(space: spaces.Space, envs: int) -> list[tuple]:
    rng = np.random.default_rng(0)

    def draw(space: spaces.Space) -> np.ndarray | dict:
        if isinstance(space, spaces.Dict):
            return {key: draw(member) for key, member in space.items()}
        return rng.random((envs, *space.shape), np.float32)

    steps = []
    for t, (obs, next_obs) in enumerate(itertools.pairwise(draw(space) for _ in range(EPISODE + 1)), 1):
        infos = [{"TimeLimit.truncated": t == EPISODE}] * envs
        steps.append(
            (obs, next_obs, draw(TORQUES), rng.random(envs, np.float32), np.full(envs, t == EPISODE), infos)
        )
    return steps


def atari_steps(play: data.Play, count: int) -> list[tuple]:
    steps = []
    for row in range(count):
        obs, action, reward, next_obs, terminated, truncated = play.steps(slice(row, row + 1))
        steps.append((obs, next_obs, action, reward, terminated | truncated, [{}]))
    return steps


def rounds(buffer: buffers.ReplayBuffer, steps: list[tuple], batch_size: int) -> Callable[[], object]:
    upcoming = itertools.cycle(steps)
    for _ in range(buffer.buffer_size):
        buffer.add(*next(upcoming))

    def one_round() -> object:
        buffer.add(*next(upcoming))
        return buffer.sample(batch_size)

    return one_round


def cases(folder: Path) -> Iterator[Case]:
    numbers = itertools.count()

    def case(original, workload, pair, steps, size, batch_size, **options) -> Case:
        ours = ReplayBuffer(size, *pair, "cpu", path=folder / str(next(numbers)), **options)
        both = (
            rounds(buffer, steps, batch_size) for buffer in (ours, original(size, *pair, "cpu", **options))
        )
        return Case(original.__name__, f"{workload}, batch {batch_size}", *both)

    pair, steps = (VECTOR, TORQUES), episode(VECTOR, 1)
    yield case(buffers.ReplayBuffer, "17 floats", pair, steps, 30_000, 256)
    yield case(buffers.ReplayBuffer, "17 floats, 8 envs", pair, episode(VECTOR, 8), 100_000, 256, n_envs=8)
    yield case(
        buffers.NStepReplayBuffer, "17 floats, 3 steps", pair, steps, 30_000, 256, n_steps=3, gamma=0.99
    )
    yield case(buffers.DictReplayBuffer, "17 + 3 floats", (GOALS, TORQUES), episode(GOALS, 1), 30_000, 256)
    play = data.load("Seaquest")
    pair = play.observation_space, play.action_space
    yield case(buffers.ReplayBuffer, "Seaquest", pair, atari_steps(play, 2000), 8_000, 32)
