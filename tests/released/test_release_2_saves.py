"""What the second release added to pickles and to the drop-in buffers' saves comes back."""

import contextlib

import drop_in_samples
import numpy as np
import pytest
import release_2_pickle_samples as samples
from drop_in_samples import SLOTS, rows
from pickle_samples import load, open_torchrl
from samples import unpack

from mmreplay.compat import mushroom, oakemu

pytestmark = pytest.mark.filterwarnings("error::UserWarning")  # as when a save does not find its store


@pytest.fixture
def path(tmp_path, no_syncs):
    with contextlib.chdir(path := unpack("saves", tmp_path, "release-2")):
        yield path


def test_views(path):
    assert load(path, "episodes").ids().tolist() == [*range(0, 14, 2), *range(15, 28, 2)]
    assert load(path, "newest").get(load(path, "newest").ids())["reward"].tolist() == [11.5, 12.5, 13.5]
    halves = [[episode.id for episode in half.episodes] for half in load(path, "halves")]
    assert sorted(halves[0] + halves[1]) == [0, 1, 2, 3] and len(halves[0]) == 2
    assert halves == [[episode.id for episode in half.episodes] for half in load(path, "whole").split(0.5)]
    assert load(path, "quantiles")["reward"].quantiles.tolist() == [3]


def test_datasets_of_views(path):
    first, second = load(path, "windows")
    assert first["reward"].tolist() + second["reward"].tolist() == list(range(7))
    assert first["action"].tolist() == [[0, 1], [1, 2], [2, 3], [3, 4]]
    assert first["info"]["task"].tolist() == ["reach"] * 4
    batches = list(load(path, "mixture"))
    rewards = [[r for b in batches for r in b["reward"][b["source"] == n].tolist()] for n in (0, 1)]
    assert rewards == [[0, 1], [0.5, 1.5, 2.5, 3.5, 4.5, 5.5]]


def test_sb3_takes_no_return_across_a_resume(path):
    for open in (lambda: load(path, "sb3"), samples.open_sb3):
        with contextlib.closing(open()) as buffer:
            assert (buffer.pos, buffer.rewards[:, 0].tolist()) == (3, SLOTS)
            batch = buffer.sample(500)
        found = set(zip(batch.observations[:, 0].tolist(), batch.rewards[:, 0].tolist(), strict=True))
        assert found == {(n, n if n in (5, 10) else n + (n + 1) / 2) for n in SLOTS}


@pytest.mark.parametrize("name", ["mushroom_light.zip", "mushroom_full.zip"])
def test_a_mushroom_save_knows_its_break_and_its_store(name, path):
    with contextlib.closing(mushroom.ReplayMemory.load(path / name)) as memory:
        assert memory._dataset.reward[:].tolist() == SLOTS
        assert memory._dataset.last[:].tolist()[3:] == [n == 5 for n in SLOTS[3:]]
        if name == "mushroom_light.zip":  # a full one goes back only to a store that was not moved
            memory.add([(rows(11)[0], [11], 11, rows(12)[0], False, False)])
    with contextlib.closing(drop_in_samples.open_mushroom(path)) as memory:
        assert memory._dataset.reward[3] == (11 if name == "mushroom_light.zip" else 3)


def test_oakemu_knows_the_run_that_a_store_was_loaded_from(path):
    load_from_path = oakemu.PrioritizedExperienceReplayBuffer.load_from_path
    for store in ("oakemu", "oakemu_loaded"):
        with contextlib.closing(load_from_path("oakemu.npz", store_path=store)) as buffer:
            batch, shaping = oakemu.HostBatchArrays.allocate(1, (3,), np.float32), {"bonus": np.zeros(1)}
            buffer.sample_into(1, arrays_out=batch, reward_shaping_metadata_out=shaping)
            assert (len(buffer), batch.actions[0], batch.n_steps[0], shaping["bonus"][0]) == (1, 1, 3, 0.5)


def test_a_xuance_rollout_with_objects(path):
    with contextlib.closing(load(path, "objects")) as buffer:
        assert (buffer.size, buffer.auxiliary_infos["old_dist"][1, 0].mean) == (1, 1)
    with contextlib.closing(samples.open_objects(path)) as buffer:
        assert (buffer.size, buffer.observations[1, 0].tolist()) == (1, [1, 1, 1])


def test_mpcrl_knows_the_items_that_it_began_with(path):
    with contextlib.closing(samples.open_seeded(path)) as deque:
        assert list(deque) == [1, 2, 3]
    with pytest.raises(ValueError, match="items"):
        samples.open_seeded(path, [7])


def test_a_torchrl_storage_that_was_edited(path):
    dumped = open_torchrl(None)
    dumped.loads(path / "torchrl_dump")
    for buffer in (dumped, load(path, "torchrl"), open_torchrl(path / "torchrl")):
        assert buffer[:]["value"].tolist() == [0, 9, 2]
        buffer.storage.close()
