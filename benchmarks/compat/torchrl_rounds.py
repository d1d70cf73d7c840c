"""Rounds for `mmreplay.compat.torchrl`, beside LazyTensorStorage."""

import itertools
import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import data
import numpy as np
import torch
from case import Case
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer

from mmreplay.compat.torchrl import Storage

Play = Callable[[slice], TensorDict]


def tensordict(*step: np.ndarray) -> TensorDict:
    obs, action, reward, after, terminated, truncated = (torch.from_numpy(np.array(part)) for part in step)
    scalars = {
        "reward": reward,
        "terminated": terminated,
        "truncated": truncated,
        "done": terminated | truncated,
    }
    following = {"observation": after} | {key: value[:, None] for key, value in scalars.items()}
    return TensorDict({"observation": obs, "action": action, "next": following}, [len(obs)])


def vectors(count: int) -> Play:
    rng = np.random.default_rng(0)
    obs, action = rng.random((count + 1, 17), np.float32), rng.random((count, 6), np.float32)
    step = (obs[:-1], action, action[:, 0], obs[1:], np.zeros(count, bool), np.arange(count) % 1000 == 999)
    return lambda rows: tensordict(*(part[rows] for part in step))


def rounds(storage: Any, play: Play, batch: int) -> Callable[[], object]:
    buffer = TensorDictReplayBuffer(storage=storage, batch_size=batch)
    for start in range(0, storage.max_size, 1000):
        buffer.extend(play(slice(start, start + 1000)))
    steps = itertools.cycle([play(slice(n, n + 1)) for n in range(500)])
    return lambda: (buffer.extend(next(steps)), buffer.sample())


def cases(folder: Path) -> Iterator[Case]:
    logging.getLogger("torchrl").setLevel(logging.WARNING)  # it prints into the table
    atari = data.load("Seaquest")
    for workload, play, size, batch in (
        ("17 floats", vectors(100_000), 100_000, 256),
        ("Atari", lambda rows: tensordict(*atari.steps(rows)), 10_000, 32),
    ):
        ours = Storage(size, path=folder / workload)
        calls = (rounds(storage, play, batch) for storage in (ours, LazyTensorStorage(size)))
        yield Case("Storage", f"{workload}, batch {batch}", *calls)
        ours.close()
