"""The pickles and saves of each release load, and give the values that they held."""

import contextlib
import random

import numpy as np
import pytest
from drop_in_samples import SLOTS, STEPS, rows
from pickle_samples import load, open_torchrl
from samples import unpack

import mmreplay
from mmreplay.compat import mushroom, oakemu

pytestmark = pytest.mark.usefixtures("no_syncs")


@pytest.fixture(scope="module", params=["format-1", "release-2"])
def path(request, tmp_path_factory):
    """The tests share it, since no two of them change the same files."""
    return unpack("pickles", tmp_path_factory.mktemp("pickles"), request.param)


def test_a_buffer_and_what_is_made_from_one(path):
    buffer = load(path, "buffer")
    assert (buffer.mode, buffer.get(buffer.ids())["reward"].tolist()) == ("r", list(range(10)))
    assert load(path, "info") == {"note": 1}
    with pytest.raises(TimeoutError, match="hold 11 steps, and it has 10"):
        load(path, "pace").wait_to_sample(1)
    statistics = load(path, "statistics")["obs"]
    assert isinstance(statistics, mmreplay.offline.Statistics)
    assert (statistics.max[0], statistics.count[0]) == (22, 10)
    assert type(load(path, "error")) is mmreplay.SchemaError


def test_a_dataset(path):
    batches = list(load(path, "dataset"))
    assert [len(batch["reward"]) for batch in batches] == [4, 4, 2]
    assert batches[0]["reward"].tolist() == [0.5, 2, 3.5, 5]


@pytest.mark.parametrize(
    ("name", "action", "steps"), [("record", 0, 1), ("vector_record", np.zeros(2, int), 2)]
)
def test_a_recording_env(path, name, action, steps):
    env = load(path, name)
    assert isinstance(env, mmreplay.Record)
    assert len(env.buffer) == steps
    with mmreplay.open(path / name, "a") as env.buffer:
        env.step(action)
        batch = env.buffer.get(env.buffer.ids())
    np.testing.assert_array_equal(batch["obs"][steps:], batch["next_obs"][:steps], strict=True)


@pytest.mark.parametrize("name", ["uniform", "atari", "prioritized"])
def test_xuance_transitions(path, name):
    buffer = load(path, name)
    assert (buffer.ptr, buffer.actions[1].tolist()) == (3, SLOTS)
    if name == "prioritized":
        random.seed(0)
        assert buffer.sample(0.4)["step_choices"].tolist() == [[0, 0], [1, 1]]
    buffer.store(rows(11, 2), 11, 11, False, rows(12, 2))
    assert buffer.next_observations[0, :4, 0].tolist() == [9, 10, 11, 12]


def test_xuance_sequences_and_episodes(path):
    buffer = load(path, "sequential")
    assert buffer.sample(8)["rews"][1, :, 0, 0].tolist() == list(range(3, 11))
    buffer.store(rows(11, 2), 11, 11, False, False, False)
    assert (buffer.rews[0, 3], buffer.is_first[:].any()) == (11, False)
    recurrent = load(path, "recurrent")
    for episode in (*recurrent.memory, load(path, "episode")):
        assert (episode.action, episode.obs[-1][0]) == (list(range(STEPS)), STEPS)
    assert load(path, "column")[0].tolist() == SLOTS


@pytest.mark.parametrize("name", ["rollout", "rollout_atari"])
def test_xuance_rollouts(path, name):
    buffer = load(path, name)
    assert (buffer.size, buffer.values[1, 10], buffer.observations[0, 9, 0]) == (STEPS, 5, 9)
    buffer.store(rows(11, 2), 11, 11, 0, False)
    buffer.finish_path(0, 0)
    assert buffer.returns[0, 11] == 11


def test_mpcrl(path):
    assert [(rows[0, 0], info) for rows, info in load(path, "deque")] == [(n, {"n": n}) for n in range(3, 11)]


def test_oakemu(path):
    batch, shaping = oakemu.HostBatchArrays.allocate(1, (3,), np.float32), {"bonus": np.zeros(1)}
    slots, versions = load(path, "oakemu").sample_into(
        1, arrays_out=batch, reward_shaping_metadata_out=shaping
    )
    assert (slots[0], versions[0], batch.actions[0], shaping["bonus"][0]) == (2, 2, 10, 5)


@pytest.mark.filterwarnings("ignore:.*store is no longer at")  # since the sample has been moved
def test_mushroom(path):
    memory = load(path, "mushroom")
    assert (memory._idx, memory._dataset.reward[:].tolist()) == (3, SLOTS)
    state, _, reward, *_ = memory.get(9)
    assert (state[:, 0, 0] + 1).tolist() == state[:, 1, 0].tolist()
    assert reward.tolist() == (1.5 * state[:, 1, 0] + 0.5).tolist()
    light = mushroom.ReplayMemory.load(path / "mushroom_light.zip")
    light.add([(rows(n)[0], [n], 1, rows(n + 1)[0], False, False) for n in range(2)])
    assert (light.size, light.get(1)[2].tolist()) == (2, [1.5])
    assert load(path, "history")(rows(8)[0])[0][:, 0].tolist() == [7, 8]
    assert mushroom.HistoryManager.load(path / "history.zip")(rows(8)[0])[0][:, 0].tolist() == [0, 8]


def test_evorl(path):
    buffer, state = load(path, "evorl")
    assert (state.current_index, state.data["obs"][:, 0].tolist()) == (3, SLOTS)
    batch = buffer.sample(state, 0)
    np.testing.assert_array_equal(batch["extras"]["more"][0], -batch["obs"], strict=True)
    assert buffer.add(state, batch).current_index == 5


@pytest.mark.filterwarnings("ignore:.*replay buffer")
def test_sb3(path):
    from stable_baselines3 import DQN

    with contextlib.closing(load(path, "sb3")) as buffer:
        assert (buffer.pos, buffer.rewards[:, 0].tolist()) == (3, SLOTS)
        buffer.add(rows(50), rows(51), np.array([50]), np.array([50]), np.array([False]), [{}])
        assert buffer.rewards[:, 0].tolist() == [8, 9, 10, 50, 4, 5, 6, 7]
    with contextlib.chdir(path), contextlib.closing(DQN.load("model.zip").replay_buffer) as buffer:
        assert buffer.size() == 20


def test_torchrl(path):
    dumped, stated = open_torchrl(None), open_torchrl(None)
    dumped.loads(path / "torchrl_dump")
    stated.load_state_dict(load(path, "torchrl_state"))
    for buffer in (dumped, stated, load(path, "torchrl")):
        assert buffer[:]["obs"][:, 0].tolist() == SLOTS
        assert buffer.extend(buffer[:1].exclude("index")).tolist() == [3]
