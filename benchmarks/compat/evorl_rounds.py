"""Rounds for `mmreplay.compat.evorl`. Run them with the Python of build/envs/evorl."""

import contextlib
import itertools
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from case import Case

from mmreplay.compat.evorl import ReplayBuffer

with contextlib.redirect_stdout(sys.stderr):  # its dependencies print into the table
    from evorl.replay_buffers import ReplayBuffer as Original
    from evorl.sample_batch import SampleBatch
    from evorl.types import PyTreeDict

CAPACITY, BATCH, OBS, ACTION = 100_000, 256, 17, 6


def play(count: int) -> SampleBatch:
    rng = np.random.default_rng(0)
    obs, actions = rng.random((count + 1, OBS), np.float32), rng.random((count, ACTION), np.float32)
    env_extras = PyTreeDict(ori_obs=obs[1:], termination=np.zeros(count, np.float32))
    extras = PyTreeDict(policy_extras=PyTreeDict(), env_extras=env_extras)
    return SampleBatch(obs=obs[:-1], actions=actions, rewards=actions[:, 0], extras=extras)


def rounds(buffer: Any, is_compiled: bool) -> Callable[[], object]:
    rows, key = play(CAPACITY), jax.random.PRNGKey(0)

    def part(index: int | slice) -> SampleBatch:
        return jax.device_put(jax.tree.map(lambda column: column[index], rows))

    def step(state: Any, xs: SampleBatch, key: jax.Array) -> tuple[Any, ...]:
        state = buffer.add(state, xs)
        return state, buffer.sample(state, key)

    # Without donation the original would copy all its rows at each call, which it does not inside a scan.
    call = jax.jit(step, donate_argnums=0) if is_compiled else step
    state = buffer.add(buffer.init(part(0)), part(slice(None)))
    inputs = itertools.cycle([(part(slice(n, n + 1)), k) for n, k in enumerate(jax.random.split(key, 200))])

    def run() -> None:
        nonlocal state
        state, _ = jax.block_until_ready(call(state, *next(inputs)))

    return run


def cases(folder: Path) -> Iterator[Case]:
    settings = {"capacity": CAPACITY, "sample_batch_size": BATCH}
    for mode in ("eager", "jit"):
        ours = ReplayBuffer(**settings, path=folder / mode)
        calls = (rounds(buffer, mode == "jit") for buffer in (ours, Original(**settings)))
        yield Case("ReplayBuffer", f"{OBS} floats, batch {BATCH}, {mode}", *calls)
        ours.close()
