"""What the drop-in classes of each release kept or saved comes back."""

import pickle
import random

import drop_in_samples as samples
import numpy as np
import pytest
from drop_in_samples import SLOTS, STEPS
from samples import unpack

from mmreplay.compat import mushroom, oakemu

pytestmark = pytest.mark.usefixtures("no_syncs")


@pytest.fixture(scope="module", params=["format-1", "release-2"])
def path(request, tmp_path_factory):
    """The tests share it, since no two of them change the same files."""
    return unpack("drop_ins", tmp_path_factory.mktemp("drop_ins"), request.param)


def test_xuance(path):
    buffer = samples.open_prioritized(path)
    assert (buffer.ptr, buffer.actions[1].tolist()) == (3, SLOTS)
    random.seed(0)
    assert buffer.sample(0.4)["step_choices"].tolist() == [[0, 0], [1, 1]]
    buffer = samples.open_rollout(path)
    assert (buffer.size, buffer.values[1, 10], buffer.auxiliary_infos["old_logp"][0, 10]) == (STEPS, 5, -10)
    (episode,) = samples.open_recurrent(path).memory
    assert (episode.action, episode.obs[-1][0]) == (list(range(STEPS)), STEPS)


def test_mpcrl(path):
    assert [(rows[0, 0], info) for rows, info in samples.open_deque(path)] == [
        (n, {"n": n}) for n in range(3, 11)
    ]


def test_oakemu(path):
    saved = oakemu.PrioritizedExperienceReplayBuffer.load_from_path(path / "oakemu.npz")
    for buffer in (samples.open_oakemu(path), saved):
        batch, shaping = oakemu.HostBatchArrays.allocate(1, (3,), np.float32), {"bonus": np.zeros(1)}
        slots, versions = buffer.sample_into(1, arrays_out=batch, reward_shaping_metadata_out=shaping)
        assert (slots[0], versions[0], batch.actions[0], batch.n_steps[0], shaping["bonus"][0]) == (
            2,
            2,
            10,
            3,
            5,
        )


def test_mushroom(path):
    for memory in (samples.open_mushroom(path), mushroom.ReplayMemory.load(path / "mushroom.zip")):
        assert (memory._idx, memory._dataset.reward[:].tolist()) == (3, SLOTS)
        state, _, reward, *_ = memory.get(9)
        assert state[:, 0].tolist() == reward.tolist()


def test_evorl(path):
    _, state = samples.open_evorl(path)
    assert (state.current_index, state.data["obs"][:, 0].tolist()) == (3, SLOTS)


def test_sb3(path):
    for buffer in (samples.open_sb3(path), pickle.loads((path / "sb3.pkl").read_bytes())):
        assert (buffer.pos, buffer.rewards[:, 0].tolist()) == (3, SLOTS)
        batch = buffer.sample(9)
        assert batch.observations[:, 0].tolist() == batch.rewards[:, 0].tolist()


def test_torchrl(path):
    assert samples.open_torchrl(path)[:][:, 0].tolist() == SLOTS
