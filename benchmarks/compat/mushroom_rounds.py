"""MushroomRL's memory. The original is the released one, which samples neither history nor n steps."""

import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import data
import numpy as np
from case import Case
from mushroom_rl.core import MDPInfo
from mushroom_rl.utils import replay_memory, spaces
from mushroom_rl.utils.frames import LazyFrames

from mmreplay.compat.mushroom import HistoryManager, ReplayMemory

VECTOR_ROWS, ATARI_ROWS, EPISODE = 100_000, 10_000, 500


class Stack(LazyFrames):
    """Without `copy`, numpy 2 warns on each conversion, which would slow the original unfairly."""

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return super().__array__(dtype)


def rounds(memory: Any, rows: list[tuple], batch_size: int) -> Callable[[], object]:
    for start in range(0, len(rows), 1000):
        memory.add(rows[start : start + 1000])
    coming = itertools.cycle(rows)

    def one_round() -> object:
        memory.add([next(coming)])
        return memory.get(batch_size)

    return one_round


def vector_cases(folder: Path) -> Iterator[Case]:
    info = MDPInfo(spaces.Box(-1.0, 1.0, (17,)), spaces.Box(-1.0, 1.0, (6,)), 0.99, EPISODE)
    rng = np.random.default_rng(0)
    states, actions = list(rng.random((VECTOR_ROWS + 1, 17))), list(rng.random((VECTOR_ROWS, 6)))
    rows = [
        (states[t], actions[t], 1.0, states[t + 1], False, (t + 1) % EPISODE == 0) for t in range(VECTOR_ROWS)
    ]
    for batch_size, n_steps in (32, 1), (256, 1), (256, 3):
        path = folder / f"vectors-{batch_size}-{n_steps}"
        ours = ReplayMemory(info, None, 1, VECTOR_ROWS, n_steps_return=n_steps, path=path)
        original = replay_memory.ReplayMemory(1, VECTOR_ROWS)
        workload = f"17 floats, batch {batch_size}" + f", {n_steps}-step against 1-step" * (n_steps > 1)
        yield Case("ReplayMemory", workload, *(rounds(each, rows, batch_size) for each in (ours, original)))


def atari_cases(folder: Path) -> Iterator[Case]:
    play = data.load("Seaquest")
    frames, stacked, single = list(play.frames), [], []
    for t, index in enumerate(play.frame_index[:ATARI_ROWS]):
        window, action, reward = [frames[i] for i in index], play.action[t : t + 1], float(play.reward[t])
        flags = bool(play.terminated[t]), bool(play.terminated[t] or play.truncated[t])
        stacked.append((Stack(window[:-1], 4), action, reward, Stack(window[1:], 4), *flags))
        single.append((window[-2], action, reward, window[-1], *flags))
    original = rounds(replay_memory.ReplayMemory(1, ATARI_ROWS), stacked, 32)
    for name, rows, history in ("stacks", stacked, 1), ("frames with a history of 4", single, 4):
        obs = spaces.Box(0.0, 255.0, rows[0][0].shape)
        obs.data_type = np.uint8
        info = MDPInfo(obs, spaces.Discrete(int(play.action_count)), 0.99, np.inf)
        manager = HistoryManager.default_streams(info, None, history)
        ours = ReplayMemory(info, None, 1, ATARI_ROWS, manager, path=folder / f"atari-{history}")
        yield Case("ReplayMemory", f"Atari {name}, batch 32", rounds(ours, rows, 32), original)


def cases(folder: Path) -> Iterator[Case]:
    yield from vector_cases(folder)
    yield from atari_cases(folder)
