"""The steps that every buffer is given, and the check of what it gives back.

A workload repeats for ever, and a step's reward is its position in that repetition. So any library's batch
says which steps it claims to hold. Where rewards are summed, the action carries the position instead.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import data
import numpy as np
from gymnasium import spaces

VECTOR_STEPS = 2**20
EXACT_REWARDS = 2**24  # float32 counts this far; VECTOR_STEPS divides it
WALKER_STEPS = 50_000
N_STEP, GAMMA = 3, 0.99


@dataclass(frozen=True)
class Workload:
    """Row `time * streams + stream` is one step. Observations are indices into a shared pool."""

    observation_space: spaces.Box
    action_space: spaces.Space
    streams: int
    pool: np.ndarray
    obs: np.ndarray
    next_obs: np.ndarray
    action: np.ndarray
    done: np.ndarray

    def __len__(self) -> int:
        return len(self.done)

    @property
    def stacked(self) -> bool:
        return self.obs.ndim == 2

    @property
    def step_bytes(self) -> int:
        return sum(column.nbytes for column in self.take(np.arange(1)).values())

    def take(self, positions: np.ndarray) -> dict[str, np.ndarray]:
        rows = positions % len(self)
        shape = (*rows.shape, *self.observation_space.shape)  # joins colour frames along their channels
        return {
            "obs": self.pool[self.obs[rows]].reshape(shape),
            "action": self.action[rows],
            "reward": (positions % EXACT_REWARDS).astype(np.float32),
            "next_obs": self.pool[self.next_obs[rows]].reshape(shape),
            "done": self.done[rows],
        }

    def tick(self, time: int) -> dict[str, np.ndarray]:
        """One step of every stream, with a leading axis of streams."""
        if not self.stacked:
            return self.take(np.arange(time * self.streams, (time + 1) * self.streams))
        row = time % len(self)
        return {
            "obs": self._stack(self.obs[row]),
            "action": self.action[row : row + 1],
            "reward": np.array([time], np.float32),
            "next_obs": self._stack(self.next_obs[row]),
            "done": self.done[row : row + 1],
        }

    def _stack(self, index: np.ndarray) -> np.ndarray:
        # Views keep a long turn's arguments small, and the older frames in cache as an environment does.
        first, last = index[0], index[-1]
        return self.pool[None, first : last + 1] if last - first == len(index) - 1 else self.pool[index[None]]

    def check(self, batch: dict[str, np.ndarray], shape: tuple[int, ...], *, keeps_final_obs: bool) -> None:
        """Raise unless the batch holds steps that were added, and its sequences are consecutive."""
        if batch["reward"].shape != shape:
            raise RuntimeError(f"the batch has shape {batch['reward'].shape}, not {shape}")
        positions = batch["reward"].astype(np.int64)
        if len(np.unique(positions)) < positions.size // 2:
            raise RuntimeError("the batch repeats the same few steps")
        if len(shape) == 2 and (np.diff(positions) % len(self) != self.streams).any():
            raise RuntimeError("a sequence is not consecutive")
        expected = self.take(positions)
        for key, want in expected.items():
            rows = ~expected["done"] if key == "next_obs" and not keeps_final_obs else ...
            if not np.array_equal(batch[key][rows], want[rows]):
                raise RuntimeError(f"{key} differs from what was added")


class Returns(Workload):
    """Steps for batches of N_STEP returns. An action's first number and its reward trade places."""

    def take(self, positions: np.ndarray) -> dict[str, np.ndarray]:
        steps = super().take(positions)
        steps["action"][:, 0], steps["reward"] = steps["reward"], steps["action"][:, 0].copy()
        return steps

    def check_returns(self, batch: dict[str, np.ndarray], size: int, added: int) -> None:
        """Raise unless each window starts at a live step, and stops only at an ending or the newest step."""
        first = batch["action"][:, 0].astype(np.int64)
        if len(first) != size or len(np.unique(first)) < size // 2:
            raise RuntimeError(f"the batch has {len(np.unique(first))} different steps, and {size} are asked")
        if first.max() >= added or first.max() < added - len(self) // 4:
            raise RuntimeError("the batch does not follow the steps that were added")
        expected, last = self.take(first), first.copy()
        discount = np.full(size, GAMMA)
        for _ in range(N_STEP - 1):
            goes_on = ~self.done[last % len(self)] & (last + self.streams < added)
            last[goes_on] += self.streams
            expected["reward"][goes_on] += discount[goes_on] * self.take(last[goes_on])["reward"]
            discount[goes_on] *= GAMMA
        final = self.take(last)
        expected |= {"next_obs": final["next_obs"], "done": final["done"]}
        expected["discount"] = discount * ~final["done"]
        for key, want in expected.items():
            same = partial(np.allclose, atol=1e-5) if key in ("reward", "discount") else np.array_equal
            if batch[key].shape != want.shape or not same(batch[key], want):
                raise RuntimeError(f"{key} differs from what was added")


def vector(streams: int = 1, kind: type[Workload] = Workload) -> Workload:
    """Noise in the shapes of HalfCheetah, with episodes of 1,000 steps on average."""
    rng = np.random.default_rng(0)
    done = rng.random(VECTOR_STEPS) < 1e-3
    done[-1] = True
    pool = rng.standard_normal((VECTOR_STEPS + done.sum(), 17), np.float32)
    obs = np.arange(VECTOR_STEPS)
    next_obs = np.roll(obs, -streams)
    next_obs[done] = np.arange(VECTOR_STEPS, len(pool))
    action = rng.random((VECTOR_STEPS, 6), np.float32)
    observation_space = spaces.Box(-np.inf, np.inf, (17,), np.float32)
    action_space = spaces.Box(-1, 1, (6,), np.float32)
    return kind(observation_space, action_space, streams, pool, obs, next_obs, action, done)


def atari(game: str) -> Workload:
    play = data.load(game)
    done = play.terminated | play.truncated
    done[-1] = True  # the repetition starts a new episode
    obs, next_obs = play.frame_index[:, :-1], play.frame_index[:, 1:]
    return Workload(
        play.observation_space, play.action_space, 1, play.frames, obs, next_obs, play.action, done
    )


def walker() -> Returns:
    """DrQ-v2's stacks of three colour frames, padded with the first. The rendered episodes repeat."""
    rendering = data.load_walker()
    episodes, length, actions = rendering.action.shape
    episode, t = np.divmod(np.arange(WALKER_STEPS) % (episodes * length), length)
    index = (episode * (length + 1))[:, None] + np.maximum(t[:, None] + np.arange(-2, 2), 0)
    return Returns(
        spaces.Box(0, 255, (9, 84, 84), np.uint8),
        spaces.Box(-1, 1, (actions,), np.float32),
        1,
        rendering.frames.reshape(-1, 3, 84, 84),
        index[:, :-1],
        index[:, 1:],
        rendering.action[episode, t],
        t == length - 1,
    )
