"""A slow, obvious model of MushroomRL's dev branch, and stand-ins for the objects that it passes."""

from types import SimpleNamespace

import numpy as np
import torch

COLUMNS = ("state", "action", "reward", "next_state", "absorbing", "last")
POLICY = ("policy_state", "policy_next_state")


def mdp(shape=(2,), dtype=float, gamma=0.5):
    obs, action = SimpleNamespace(shape=shape, data_type=dtype), SimpleNamespace(shape=(1,), data_type=int)
    return SimpleNamespace(gamma=gamma, observation_space=obs, action_space=action)


def agent(backend="numpy", policy=None):
    return SimpleNamespace(backend=backend, policy_state_shape=policy)


class Dataset:
    def __init__(self, rows, form=np.array):
        self.rows, self.is_stateful = rows, all(len(row) == 8 for row in rows)
        for position, name in enumerate(COLUMNS + POLICY * self.is_stateful):
            setattr(self, name, form([row[position] for row in rows]))

    def __len__(self):
        return len(self.rows)


def random_rows(rng, count, ending=0.25):
    """States that do not join up, and flags in all four combinations."""
    return [
        (rng.random(2), rng.integers(1, 99, 1), rng.normal(), rng.random(2))
        + (rng.random() < 0.4, rng.random() < ending, rng.random(3), rng.random(3))
        for _ in range(count)
    ]


def episode(length, absorbing=False, last=True, first=1):
    steps = range(first, first + length)
    return [
        ([t, t], [t], 1.0, [t + 1, t + 1], absorbing and t == steps[-1], last and t == steps[-1])
        for t in steps
    ]


class Model:
    """Physical slots, and a loop for each rule."""

    def __init__(self, slots, n, history, actions, reach, gamma):
        self.slots, self.n, self.history, self.actions = slots, n, history, actions
        self.reach, self.gamma = reach, gamma
        self.reset()

    def reset(self):
        self.rows, self.idx, self.full = [], 0, False
        self.is_resumed = False

    def add(self, rows):
        if rows and self.is_resumed and self.rows:
            old = self.row(self.idx - 1)
            self.rows[self.idx - 1] = (*old[:5], True, *old[6:])
        self.is_resumed &= not rows
        for row in rows:
            self.rows[self.idx : self.idx + 1] = [row]
            self.idx = (self.idx + 1) % self.slots
            self.full |= self.idx == 0

    def row(self, slot):
        return self.rows[slot % self.slots]

    def steps(self, i):
        """How many more rows the return from slot i takes, or None if the slot is not eligible."""
        if self.full and (i - self.idx) % self.slots < self.reach:
            return None
        ahead = (self.idx - 1 - i) % self.slots
        for k in range(min(self.n - 2, ahead) + 1):
            if self.row(i + k)[5]:
                return k if self.row(i + k)[4] else None
        return self.n - 1 if ahead >= self.n - 1 else None

    def eligible(self):
        return [i for i in range(len(self.rows)) if self.steps(i) is not None]

    def window(self, column, i, length, offset):
        return [
            np.zeros_like(self.row(i)[column])
            if (p < 0 and not self.full) or any(self.row(q)[5] for q in range(p, i))
            else self.row(p)[column]
            for p in range(i - offset - length + 1, i - offset + 1)
        ]

    def sample(self, i):
        e = i + self.steps(i)
        first, final = self.row(i), self.row(e)
        state = self.window(0, i, self.history, 0)
        next_state = [*self.window(0, e, self.history, 0)[1:], final[3]]
        if self.history == 1:
            state, next_state = state[0], next_state[0]
        reward = sum(self.gamma**j * self.row(i + j)[2] for j in range(e - i + 1))
        actions = self.window(1, i, self.actions, 1)
        actions = actions[0] if self.actions == 1 else actions
        return state, first[1], reward, next_state, final[4], final[5], first[6], final[7], actions


def assert_same(got, expected, backend="numpy"):
    expected = np.array(expected)
    assert type(got) is (torch.Tensor if backend == "torch" else np.ndarray)
    if backend == "torch":
        got, expected = got.numpy(), expected.astype(np.float32) if expected.dtype == float else expected
    assert got.flags.writeable
    np.testing.assert_array_equal(got, expected, strict=True)


def seeded(call, seed=0):
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    return call()


FORMS = [
    np.array,
    list,
    lambda column: torch.from_numpy(np.array(column)),
    lambda column: [torch.from_numpy(np.array(item)) for item in column],
]
