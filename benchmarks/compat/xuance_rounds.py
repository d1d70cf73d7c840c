"""XuanCe's buffers. Run this with build/envs/xuance/bin/python, which `make test-upstream-xuance` sets up."""

import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import mock

import data
import numpy as np
from case import Case
from gymnasium import spaces
from xuance.common import memory_tools as original

from mmreplay.compat import xuance as ours

ENVS, HORIZON = 8, 128
VECTOR = spaces.Box(-np.inf, np.inf, (17,)), spaces.Box(-1, 1, (6,))
ATARI = spaces.Box(0, 255, (84, 84, 4), np.uint8), spaces.Discrete(6)


def vector_steps() -> list[tuple[np.ndarray, ...]]:
    rng = np.random.default_rng(0)
    obs, actions = rng.random((501, ENVS, 17), np.float32), rng.random((500, ENVS, 6), np.float32)
    return [(obs[t], actions[t], rng.random(ENVS), np.full(ENVS, t == 499), obs[t + 1]) for t in range(500)]


def atari_steps() -> list[tuple[np.ndarray, ...]]:
    """Each environment replays a stretch of Pong of its own, with the frames on the last axis."""
    play, steps = data.load("Pong", 250 * ENVS), []
    for t in range(250):
        obs, action, reward, next_obs, terminated, _ = play.steps(t + 250 * np.arange(ENVS))
        obs, next_obs = (np.moveaxis(stacks, 1, -1).copy() for stacks in (obs, next_obs))
        steps.append((obs, action, reward, terminated, next_obs))
    return steps


def replay(buffer, steps, sample=lambda buffer: buffer.sample()) -> Callable[[], object]:
    coming = itertools.cycle(steps)
    while not buffer.full:
        buffer.store(*next(coming))
    return lambda: (buffer.store(*next(coming)), sample(buffer))


def prioritized(buffer, steps) -> Callable[[], object]:
    errors = np.random.default_rng(0).exponential(size=buffer.batch_size)
    return replay(buffer, steps, lambda b: b.update_priorities(b.sample(0.4)["step_choices"], errors))


def sequential(buffer, steps) -> Callable[[], object]:
    return replay(buffer, [(*step[:4], step[3], step[3]) for step in steps], lambda b: b.sample(64))


def recurrent(buffer, steps) -> Callable[[], object]:
    episode = original.EpisodeBuffer()
    episode.obs.append(steps[0][0][0])
    for _, action, reward, done, next_obs in steps[:200]:
        episode.put([next_obs[0], action[0], reward[0], done[0]])
    return replay(buffer, [(episode,)])


def rollout(buffer, steps) -> Callable[[], object]:
    minibatches = np.split(np.random.default_rng(0).permutation(ENVS * HORIZON), 4)

    def one_round() -> None:
        for obs, action, reward, done, _ in steps[:HORIZON]:
            buffer.store(obs, action, reward, reward, done, {"old_logp": reward})
        for env in range(ENVS):
            buffer.finish_path(0.5, env)
        for indexes in minibatches * 4:
            buffer.sample(indexes)
        buffer.clear()

    return one_round


def cases(folder: Path) -> Iterator[Case]:
    def case(name, workload, rounds, steps, pair, *sizes) -> Case:
        arguments = (*pair, {"old_logp": ()} if rounds is rollout else None, ENVS, *sizes)
        base = original.Buffer.__init__
        # The original SequentialReplayBuffer leaves the last two of these arguments out.
        with mock.patch.object(
            original.Buffer, "__init__", lambda *given: base(*(*given, ENVS, sizes[0])[:6])
        ):
            theirs = getattr(original, name)(*arguments)
        mine = getattr(ours, name)(*arguments, path=folder / name)
        return Case(name, workload, rounds(mine, steps), rounds(theirs, steps))

    vector, atari = vector_steps(), atari_steps()
    whole = f"a rollout of {ENVS}x{HORIZON} and 4 epochs"
    yield case("DummyOffPolicyBuffer", "17 floats, 8 envs, batch 256", replay, vector, VECTOR, 200_000, 256)
    yield case("DummyOffPolicyBuffer_Atari", "Pong, 8 envs, batch 32", replay, atari, ATARI, 16_000, 32)
    yield case(
        "PerOffPolicyBuffer",
        "17 floats, 8 envs, batch 256, update",
        prioritized,
        vector,
        VECTOR,
        40_000,
        256,
    )
    yield case(
        "SequentialReplayBuffer",
        "17 floats, 8 envs, 16 runs of 64 each",
        sequential,
        vector,
        VECTOR,
        100_000,
        16,
    )
    yield case(
        "RecurrentOffPolicyBuffer",
        "17 floats, episodes of 200, 8 windows of 50",
        recurrent,
        vector,
        VECTOR,
        4000,
        8,
        200,
        50,
    )
    yield case("DummyOnPolicyBuffer", f"17 floats, {whole}", rollout, vector, VECTOR, HORIZON)
    yield case("DummyOnPolicyBuffer_Atari", f"Pong, {whole}", rollout, atari, ATARI, HORIZON)
