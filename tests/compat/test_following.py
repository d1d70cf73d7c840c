"""Each drop-in class on a store that was changed from outside: it follows, or says why it cannot."""

import pickle
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from tensordict import TensorDict
from torchrl.data import ReplayBuffer

import mmreplay
from mmreplay.compat import evorl, mushroom, oakemu, sb3, torchrl, xuance

pytestmark = pytest.mark.usefixtures("no_syncs")

ONE, DRAWS = Box(-np.inf, np.inf, (1,), np.float32), 400


def row(n):
    return np.full((1, 1), n, np.float32)


def dropin(add, draw, close):
    """`add(n)` stores a step whose observation and reward are n, and `draw()` gives both of many steps."""
    return SimpleNamespace(add=add, draw=draw, close=close)


def of_sb3(path, size):
    buffer = sb3.ReplayBuffer(size, ONE, ONE, "cpu", path=path)

    def add(n):
        buffer.add(row(n), row(n + 1), row(0), n, False, [{}])

    return dropin(add, lambda: buffer.sample(DRAWS)[0:5:4], buffer.close)


def of_torchrl(path, size):
    buffer = ReplayBuffer(storage=torchrl.Storage(size, path=path))

    def add(n):
        buffer.extend(TensorDict({"note": row(n), "reward": row(n)}, [1]))

    return dropin(add, lambda: map(buffer.sample(DRAWS).get, ("note", "reward")), buffer.storage.close)


def of_xuance(path, size):
    buffer = xuance.DummyOffPolicyBuffer(ONE, ONE, None, 1, size, DRAWS, path=path)

    def add(n):
        buffer.store(n, 0, n, False, n + 1)

    return dropin(add, lambda: map(buffer.sample().get, ("obs", "rewards")), buffer.close)


def of_xuance_by_priority(path, size):
    buffer = xuance.PerOffPolicyBuffer(ONE, ONE, None, 1, size, DRAWS, path=path)

    def add(n):
        buffer.store(n, 0, n, False, n + 1)

    return dropin(add, lambda: map(buffer.sample(0.4).get, ("obs", "rewards")), buffer.close)


def of_xuance_sequences(path, size):
    buffer = xuance.SequentialReplayBuffer(ONE, ONE, None, 1, size, DRAWS, path=path)

    def add(n):
        buffer.store(n, 0, n, False, False, False)

    return dropin(add, lambda: map(buffer.sample(2).get, ("obs", "rews")), buffer.close)


def of_mushroom(path, size):
    info = SimpleNamespace(gamma=1.0, observation_space=ONE, action_space=ONE)
    memory = mushroom.ReplayMemory(info, None, 1, size, path=path)

    def add(n):
        memory.add([([n], [0], n, [n + 1], False, False)])

    return dropin(add, lambda: memory.get(DRAWS)[0:3:2], memory.close)


def of_oakemu(path, size):
    buffer = oakemu.PrioritizedExperienceReplayBuffer(size, (1,), np.float32, path=path, seed=0)
    batch = oakemu.HostBatchArrays.allocate(DRAWS, (1,), np.float32)

    def draw():
        indices, versions = buffer.sample_into(DRAWS, arrays_out=batch)
        assert buffer.update_priorities(indices, np.ones(DRAWS), versions) == 0
        return batch.states, batch.rewards

    return dropin(lambda n: buffer.add(row(n), [0], [n], row(n + 1), [False], [1]), draw, buffer.close)


def of_evorl(path, size):
    buffer = evorl.ReplayBuffer(capacity=size, sample_batch_size=DRAWS, path=path)
    states = [buffer.init({"note": row(0)[0], "reward": row(0)[0]})]

    def add(n):
        states.append(buffer.add(states.pop(), {"note": row(n), "reward": row(n)}))

    return dropin(add, lambda: buffer.sample(states[0], 0).values(), buffer.close)


def of_xuance_episodes(path, size):
    buffer = xuance.RecurrentOffPolicyBuffer(ONE, ONE, None, 1, size, DRAWS, 1, 1, path=path)

    def add(n):
        episode = xuance.EpisodeBuffer()
        episode.obs.append(row(n)[0])
        episode.put((row(-1)[0], row(0)[0], n, True))
        buffer.store(episode)

    def draw():
        batch = buffer.sample()
        return batch["obs"][:, 0], batch["rewards"]

    return dropin(add, draw, buffer.close)


WITH_EXTRAS = [of_torchrl, of_xuance, of_xuance_by_priority, of_xuance_sequences, of_oakemu, of_evorl]
RINGS = [of_sb3, of_mushroom, *WITH_EXTRAS]


@pytest.fixture
def path(tmp_path, make_dropin):
    """It has room for 10 steps, and holds 5 to 14."""
    np.random.seed(0), torch.manual_seed(0)
    buffer = make_dropin(tmp_path / "store", 10)
    for n in range(15):
        buffer.add(n)
    buffer.close()
    return tmp_path / "store"


def change(path, name, *arguments):
    with mmreplay.open(path, "a") as store:
        getattr(store, name)(*arguments)


def drawn(buffer):
    """The reward of each step that it draws."""
    return dict(zip(*(np.ravel(column).tolist() for column in buffer.draw()), strict=True))


def assert_holds(buffer, first, end):
    assert drawn(buffer) == {n: n for n in range(first, end)}


@pytest.mark.parametrize("make_dropin", [*RINGS, of_xuance_episodes])
def test_updates_and_new_extras_are_followed(path, make_dropin):
    change(path, "add_extras", {"embedding": ONE})
    buffer = make_dropin(path, 10)
    change(path, "update", [7], {"reward": [-1]})
    for reopens in (False, True):
        if reopens:
            buffer.close()
            buffer = make_dropin(path, 10)
        buffer.add(15 + reopens)
        assert drawn(buffer) == {n: n for n in range(6 + reopens, 16 + reopens)} | {7: -1}
    buffer.close()


@pytest.mark.parametrize("make_dropin", RINGS)
@pytest.mark.parametrize("size", [4, 13])
def test_a_ring_follows_a_resize_once_it_is_given_the_new_size(path, make_dropin, size):
    change(path, "resize", size)
    with pytest.raises(mmreplay.SchemaError, match=f"is {size} in the store"):
        make_dropin(path, 10)
    buffer = make_dropin(path, size)
    for end in range(15, 21):
        assert_holds(buffer, max(5, end - size), end)
        buffer.add(end)
    buffer.close()


@pytest.mark.parametrize("make_dropin", RINGS)
@pytest.mark.parametrize("gap", [9, 14])
def test_a_ring_follows_the_loss_of_its_oldest_steps_but_refuses_a_gap(path, make_dropin, gap):
    change(path, "delete", [5, 6])
    buffer = make_dropin(path, 10)
    assert_holds(buffer, 7, 15)
    buffer.close()
    change(path, "delete", [gap])
    with pytest.raises(mmreplay.SchemaError, match=rf"steps were deleted.*trim\({gap + 1}\)"):
        make_dropin(path, 10)
    change(path, "trim", gap + 1)
    buffer = make_dropin(path, 10)
    buffer.add(15), buffer.add(16)
    assert_holds(buffer, gap + 1, 17)
    buffer.close()


@pytest.mark.parametrize("make_dropin", [ring for ring in RINGS if ring is not of_evorl])  # which locks it
@pytest.mark.parametrize(
    ("call", "message"),
    [(("resize", 20), "was resized to 20"), (("delete", [5]), "lost steps"), (("delete", [9]), "a gap")],
)
def test_an_open_ring_refuses_to_go_on_once_its_slots_have_moved(path, make_dropin, call, message):
    buffer = make_dropin(path, 10)
    change(path, *call)
    for use in (buffer.draw, lambda: buffer.add(15)) * 2:
        with pytest.raises(mmreplay.SchemaError, match=message):
            use()
    buffer.close()


@pytest.mark.parametrize("make_dropin", [*WITH_EXTRAS, of_xuance_episodes])
def test_a_store_that_lost_an_extra_of_the_class_is_refused(path, make_dropin):
    with mmreplay.open(path, "a") as store:
        name, space = next(iter(store.extras.items()))
        store.drop_extras([name])
        with pytest.raises(mmreplay.SchemaError, match=name):
            make_dropin(path, 10)
        store.add_extras({name: space})  # which would read as zeros
    with pytest.raises(mmreplay.SchemaError, match=name):
        make_dropin(path, 10)


@pytest.mark.parametrize("make_dropin", [of_xuance_episodes])
def test_the_recurrent_buffer_goes_on_without_deleted_episodes_but_takes_no_capacity(path, make_dropin):
    buffer = make_dropin(path, 10)
    change(path, "delete", [9, 14])
    assert set(drawn(buffer)) == {5, 6, 7, 8, 10, 11, 12, 13}
    change(path, "resize", 100)
    with pytest.raises(mmreplay.SchemaError, match="was resized to 100"):
        buffer.draw()
    buffer.close()


@pytest.mark.parametrize("make_dropin", [of_oakemu])
def test_oakemu_does_not_rebuild_a_store_without_the_extras_that_were_added(path):
    change(path, "add_extras", {"embedding": ONE})
    buffer = oakemu.PrioritizedExperienceReplayBuffer(10, (1,), np.float32, path=path)
    with pytest.raises(mmreplay.SchemaError, match="embedding"):
        buffer.add(row(0), [0], [0], row(0), [False], [1], {"wide": np.zeros((1, 20))})
    buffer.close()


@pytest.mark.parametrize("make_dropin", [of_sb3])
@pytest.mark.parametrize("is_folded", [False, True])
def test_a_save_after_an_update_has_the_new_values_and_an_earlier_one_the_old(path, is_folded):
    saves = []
    for reward in (7, -1, -2):
        with mmreplay.open(path, "a") as store:
            if reward < 0:
                store.update([7], {"reward": [reward]})
            store.close() if is_folded else store.flush()
            buffer = sb3.ReplayBuffer(10, ONE, ONE, "cpu", path=path, max_checkpoints=3)
            saves.append(pickle.dumps(buffer))
            buffer.close()
    assert [pickle.loads(save).rewards[7, 0] for save in saves] == [7, -1, -2]
