"""The released MushroomRL's own memory, DQN and agent files, with our memory."""

import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
from mushroom_rl.algorithms.value import DQN
from mushroom_rl.approximators.parametric import TorchApproximator
from mushroom_rl.core import Agent, Core, MDPInfo, Serializable
from mushroom_rl.environments import CartPole, GridWorld
from mushroom_rl.policy import EpsGreedy
from mushroom_rl.utils import replay_memory, spaces
from mushroom_rl.utils.frames import LazyFrames
from mushroom_rl.utils.parameters import Parameter

import mmreplay
from mmreplay.compat.mushroom import HistoryManager, ReplayMemory

pytestmark = [
    pytest.mark.usefixtures("no_syncs"),
    pytest.mark.filterwarnings("ignore:::mushroom_rl.utils.replay_memory", "ignore:.*NO_WEIGHTS_ONLY_LOAD"),
]

WARM_UP, SLOTS = 50, 300


class Network(torch.nn.Module):
    def __init__(self, input_shape, output_shape, cells=None, **_):
        super().__init__()
        self.cells = cells
        self.layer = torch.nn.Linear(cells or input_shape[0], output_shape[0])

    def forward(self, state, action=None):
        if self.cells:
            state = torch.nn.functional.one_hot(state[:, 0].long(), self.cells)
        values = self.layer(state.float())
        return values if action is None else values.gather(1, action.long())[:, 0]


def new_agent(env, memory):
    np.random.seed(0)
    torch.manual_seed(0)
    actions = env.info.action_space.n
    network = {
        "network": Network,
        "optimizer": {"class": torch.optim.Adam, "params": {"lr": 0.02}},
        "loss": torch.nn.functional.mse_loss,
        "input_shape": env.info.observation_space.shape,
        "output_shape": (actions,),
        "n_actions": actions,
        "cells": getattr(env.info.observation_space, "n", None),
    }
    return DQN(env.info, EpsGreedy(Parameter(1.0)), TorchApproximator, network, 32, 25, replay_memory=memory)


def our_memory(env, path=None, **options):
    return ReplayMemory(env.info, None, WARM_UP, SLOTS, path=path, **options)


def learn(agent, env, steps, per_fit=1):
    Core(agent, env).learn(n_steps=steps, n_steps_per_fit=per_fit, quiet=True)


def assert_same_batches(ours, theirs):
    np.random.seed(1)
    got = ours.get(64)
    np.random.seed(1)
    for part, wanted in zip(got, theirs.get(64), strict=True):
        np.testing.assert_array_equal(part, wanted, strict=True)


@pytest.fixture(autouse=True)
def whole_objects_load(monkeypatch):
    """The release saves networks whole, which later versions of torch load only when told to."""
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")


@pytest.mark.parametrize("per_fit", [1, 7])
def test_dqn_ends_with_the_weights_that_its_own_memory_gives(tmp_path, per_fit):
    env, weights = CartPole(), []
    # The release waits for one row more than its initial size.
    memories = our_memory(env, tmp_path / "s"), replay_memory.ReplayMemory(WARM_UP - 1, SLOTS)
    for memory in memories:
        agent = new_agent(env, memory)
        before = agent.approximator.get_weights().copy()
        learn(agent, env, 700, per_fit)
        weights.append(agent.approximator.get_weights())
    np.testing.assert_array_equal(*weights)
    assert (weights[0] != before).all()
    assert (memories[0]._idx, memories[0]._full) == (memories[1]._idx, True)
    with mmreplay.open(tmp_path / "s") as buffer:
        assert len(buffer) == SLOTS and "cut" not in buffer.episodes.table()["ending"]
    memories[0].close()


def test_dqn_learns_the_shortest_way_through_a_grid():
    env = GridWorld(3, 3, goal=(2, 2))
    agent = new_agent(env, our_memory(env))
    learn(agent, env, 1500)
    agent.policy.set_epsilon(Parameter(0.0))
    steps = Core(agent, env).evaluate(n_episodes=1, quiet=True)
    assert len(steps) == 4 and steps[-1][4]


def test_lazy_frames_come_back_as_from_the_released_memory():
    info = MDPInfo(spaces.Box(0.0, 255.0, (4, 16, 16)), spaces.Discrete(3), 0.9, 100)
    info.observation_space.data_type = np.uint8
    frames = list(np.random.default_rng(0).integers(0, 256, (30, 16, 16), np.uint8))
    stacks = [LazyFrames(frames[t : t + 4], 4) for t in range(26)]
    rows = [(stacks[t], np.array([t % 3]), t / 3, stacks[t + 1], t == 9, t in (9, 19)) for t in range(25)]
    memories = ReplayMemory(info, None, 1, 16), replay_memory.ReplayMemory(1, 16)
    for part in rows[:1], rows[1:5], rows[5:]:
        for memory in memories:
            memory.add(part)
        assert_same_batches(*memories)


@pytest.mark.filterwarnings("ignore:.*temporary copy")
@pytest.mark.parametrize("full_save", [False, True])
def test_a_saved_agent_loads_and_goes_on_learning(tmp_path, full_save):
    env = CartPole()
    agent = new_agent(env, our_memory(env, tmp_path / "s", n_steps_return=2))
    learn(agent, env, 320, 4)
    agent.save(tmp_path / "agent.msh", full_save=full_save)
    loaded = Agent.load(tmp_path / "agent.msh")
    memory = loaded._replay_memory
    assert type(memory) is ReplayMemory
    assert (memory.size, memory._idx) == (SLOTS, 20)
    assert (memory._initial_size, memory._max_size, memory._n_steps_return) == (WARM_UP, SLOTS, 2)
    assert_same_batches(memory, agent._replay_memory)
    learn(loaded, env, 60, 4)
    assert (loaded.approximator.get_weights() != agent.approximator.get_weights()).any()
    assert (memory._idx, agent._replay_memory._idx) == (80, 20)
    loaded.save(tmp_path / "again.msh", full_save=True)
    assert_same_batches(Agent.load(tmp_path / "again.msh").copy()._replay_memory, memory)
    agent._replay_memory.close()


def test_mushrooms_loader_reads_a_saved_manager(tmp_path):
    HistoryManager.default_streams(CartPole().info, None, 3, 1).save(tmp_path / "manager.msh")
    state, others = Serializable.load(tmp_path / "manager.msh")(np.ones(2))
    assert (state[:, 0].tolist(), others["action_history"].tolist()) == ([0, 0, 1], [0])


def test_an_agent_killed_while_it_learns_finds_its_memory_again(tmp_path):
    with subprocess.Popen([sys.executable, __file__, tmp_path / "s"], stdout=subprocess.PIPE) as child:
        lines = [child.stdout.readline() for _ in range(SLOTS + 30)]
        child.kill()
        returned = b"".join([*lines, child.stdout.read()]).count(b"step\n")
    assert child.returncode == -signal.SIGKILL
    with mmreplay.open(tmp_path / "s") as buffer:
        total = buffer.total_added
    assert returned <= total <= returned + 1

    env, theirs = CartPole(), replay_memory.ReplayMemory(WARM_UP - 1, SLOTS)
    learn(new_agent(env, theirs), env, total)  # the same seeded run, as far as the child got
    ours = our_memory(env, tmp_path / "s")
    assert (ours._idx, ours.size) == (theirs._idx, SLOTS)
    assert_same_batches(ours, theirs)
    learn(new_agent(env, ours), env, 10)
    assert ours._idx == (total + 10) % SLOTS
    ours.close()


if __name__ == "__main__":
    env = CartPole()
    report = [lambda _: print("step", flush=True)]
    core = Core(new_agent(env, our_memory(env, sys.argv[1])), env, callbacks_fit=report)
    core.learn(n_steps=10**6, n_steps_per_fit=1, quiet=True)
