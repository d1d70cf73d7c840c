"""The MushroomRL memory, against a slow model of the dev branch's documented behaviour."""

import copy
import pickle
import signal
import subprocess
import sys
import zipfile
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from mushroom_model import (
    COLUMNS,
    FORMS,
    POLICY,
    Dataset,
    Model,
    agent,
    assert_same,
    episode,
    mdp,
    random_rows,
    seeded,
)

import mmreplay
from mmreplay.compat.mushroom import HistoryManager, ReplayMemory

pytestmark = pytest.mark.usefixtures("no_syncs")


@pytest.mark.parametrize("seed", range(40))
def test_seeded_batches_are_those_of_the_model(tmp_path, monkeypatch, seed):
    monkeypatch.setattr("mmreplay.compat.mushroom._anchors._PIECE", 5)
    rng = np.random.default_rng(seed)
    backend, n = ("numpy", "torch")[seed % 2], (1, 2, 3, 5, 1)[seed % 5]
    slots, history, actions, far = (
        int(rng.choice(choices)) for choices in ([1, 4, 9, 9, 30, 30], [1, 2, 4], [0, 1, 3], [0, 0, 0, 5])
    )
    stateful, extra, ending = rng.random() < 0.5, rng.random() < 0.7, rng.choice([0.05, 0.3, 0.7])
    info = agent(backend, (3,))
    manager = HistoryManager.default_streams(mdp(), info, history, actions)
    if far:
        manager.add_stream("custom", far, (), float, offset=1)
    model = Model(slots, n, history, actions, max(history - 1, actions, far), 0.5)

    def new():
        return ReplayMemory(mdp(), info, 3, slots, manager, n, stateful, extra, path=tmp_path / "s")

    memory = new()
    for turn in range(70):
        choice = rng.random()
        if choice < 0.02:
            memory.reset()
            model.reset()
        elif choice < 0.05:
            memory.close()
            memory, model.is_resumed = new(), True
        else:
            rows = random_rows(rng, rng.choice([0, 1, 1, 1, 1, 2, 3, 7, slots, 2 * slots + 1]), ending)
            as_tuples = not stateful and rng.random() < 0.3
            memory.add([row[:6] for row in rows] if as_tuples else Dataset(rows, FORMS[turn % 4]))
            model.add(rows)
        assert (memory.size, memory._idx, memory._full) == (len(model.rows), model.idx, model.full)
        assert memory.initialized is (len(model.rows) >= 3)
        if rng.random() < 0.3:
            continue
        if not (eligible := model.eligible()):
            with pytest.raises(ValueError, match="can start a sample"):
                memory.get(1)
            continue
        draw, after = (
            (torch.randint, torch.rand) if backend == "torch" else (np.random.randint, np.random.rand)
        )
        picks = seeded(lambda: draw(0, len(eligible), (24,)), turn)  # noqa: B023
        next_number = after(1)
        expected = list(zip(*(model.sample(eligible[pick]) for pick in picks), strict=True))
        batch = seeded(lambda: memory.get(24), turn)  # noqa: B023
        assert after(1) == next_number
        assert type(batch) is tuple and len(batch) == 6 + 2 * stateful + extra
        for got, wanted in zip(batch[: 6 + 2 * stateful], expected, strict=False):
            assert_same(got, wanted, backend)
        if extra:
            assert list(batch[-1]) == ["action_history"] * (actions > 0)
        if extra and actions:
            assert_same(batch[-1]["action_history"], expected[-1], backend)
    stored = memory._dataset
    assert (len(stored), stored.is_stateful) == (len(model.rows), stateful)
    for name, column in zip(COLUMNS + POLICY * stateful, zip(*model.rows, strict=True), strict=False):
        np.testing.assert_allclose(getattr(stored, name)[:], np.array(column), 1e-7)
    memory.close()


@pytest.mark.parametrize("absorbing", [False, True])
def test_a_terminal_shortens_a_return_and_a_truncation_disqualifies_it(absorbing):
    memory = ReplayMemory(mdp(), agent(), 1, 10, n_steps_return=3)
    memory.add(episode(5, absorbing))
    state, _, reward, next_state, *_ = seeded(lambda: memory.get(200))
    shortened = {(4, 1.5, 6), (5, 1.0, 6)} if absorbing else set()
    found = set(zip(state[:, 0], reward, next_state[:, 0], strict=True))
    assert found == {(1, 1.75, 4), (2, 1.75, 5), (3, 1.75, 6)} | shortened


@pytest.mark.filterwarnings("error")
def test_rewards_of_the_next_episode_never_reach_a_return():
    memory = ReplayMemory(mdp(), agent(), 1, 10, n_steps_return=4)
    memory.add(episode(1, True) + [([0, 0], [0], odd, [0, 0], False, False) for odd in (np.inf, -np.inf)])
    assert memory.get(5)[2].tolist() == [1.0] * 5


def test_the_next_window_keeps_an_episodes_first_observation():
    memory = ReplayMemory(mdp(), agent(), 1, 10, HistoryManager.default_streams(mdp(), agent(), 3))
    memory.add(episode(1))
    state, _, _, next_state, _, _ = memory.get(1)
    assert (state[0, :, 0].tolist(), next_state[0, :, 0].tolist()) == ([0, 0, 1], [0, 1, 2])


def test_a_batch_reads_as_many_rows_from_a_large_memory_as_from_a_small_one(monkeypatch):
    get, read, totals = mmreplay.ReplayBuffer.get, [], []
    monkeypatch.setattr(
        mmreplay.ReplayBuffer,
        "get",
        lambda self, ids, **more: read.append(ids.size) or get(self, ids, **more),
    )
    for slots in (50, 5000):
        memory = ReplayMemory(mdp(), agent(), 1, slots, HistoryManager.default_streams(mdp(), agent(), 3), 3)
        memory.add(episode(5) * slots)
        memory.get(8)
        read.clear()
        memory.add(episode(5))
        memory.get(8)
        totals.append(sum(read))
    assert 0 < totals[0] == totals[1]


def test_the_list_of_spoiled_rows_does_not_outgrow_the_memory():
    memory = ReplayMemory(mdp(), agent(), 1, 12, n_steps_return=3)
    for _ in range(200):
        memory.add(episode(3))
        memory.get(1)
    assert memory._anchors._table.shape[1] <= 24


def test_an_interrupted_get_leaves_the_draws_right(monkeypatch):
    memory = ReplayMemory(mdp(), agent(), 1, 20, n_steps_return=3)
    memory.add(episode(4) + episode(4, first=5))
    note = memory._anchors._list

    def interrupted(*arguments):
        note(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(memory._anchors, "_list", interrupted)
        memory.get(1)
    assert set(seeded(lambda: memory.get(100))[0][:, 0]) == {1, 2, 5, 6}


def test_only_the_properties_of_a_foreign_manager_are_read():
    manager = SimpleNamespace(history_length=2, action_history_length=1, uses_action=True, max_reach=3)
    memory = ReplayMemory(mdp(), agent(), 1, 4, history_manager=manager, return_extra=True)
    memory.add(episode(4))
    batch = memory.get(1)
    assert (batch[0].tolist(), batch[6]["action_history"].tolist()) == ([[[3, 3], [4, 4]]], [[3]])


def test_either_backend_attribute_will_do_and_other_backends_are_refused():
    memory = ReplayMemory(mdp(), SimpleNamespace(backend_name="torch", device="meta"), 1, 4)
    memory.add(episode(1))
    assert {part.device.type for part in memory.get(2)} == {"meta"}
    with pytest.raises(AssertionError, match="not 'list'"):
        ReplayMemory(mdp(), agent("list"), 1, 4)


@pytest.mark.parametrize("dtype", [np.uint8, np.float16, np.float32, bool, np.int64, torch.int16])
def test_states_have_the_data_type_of_their_space(dtype):
    memory = ReplayMemory(mdp(dtype=dtype), agent(), 1, 4)
    memory.add([([1, 0], 3, np.array([2]), [0, 1], 0.0, 1)])
    state = np.array([[1, 0]], np.int16 if dtype is torch.int16 else dtype)
    for got, wanted in zip(
        memory.get(1), (state, [[3]], [2.0], state[:, ::-1], [False], [True]), strict=True
    ):
        assert_same(got, wanted)


def test_policy_state_is_stored_only_if_it_is_asked_for_and_has_a_shape():
    rows = random_rows(np.random.default_rng(0), 2)
    memory = ReplayMemory(mdp(), agent(), 1, 4, store_policy_state=True)
    memory.add(Dataset(rows))
    assert len(memory.get(1)) == 6 and not hasattr(memory._dataset, "policy_state")
    memory = ReplayMemory(mdp(), agent(policy=(3,)), 1, 4, store_policy_state=True)
    for stateless in (Dataset(episode(2)), episode(2)):
        with pytest.raises(AssertionError, match="dataset has none"):
            memory.add(stateless)
    dataset = Dataset(rows)
    dataset.policy_state = torch.ones(2, 3, requires_grad=True)
    memory.add(dataset)
    assert_same(memory.get(1)[6], np.ones((1, 3)))


@pytest.mark.parametrize("before", [0, 2])
@pytest.mark.parametrize(
    "row, cause",
    [
        (([1, 2, 3], [1], 0.0, [1, 2], False, False), "state"),
        (([1, 2], [1.5], 0.0, [1, 2], False, False), "action holds 1.5"),
        (([1, 2], [1], None, [1, 2], False, False), "reward"),
        (([1, 2], [1], 0.0, [1, 2], False, 2), "last holds 2"),
        (([1, 2], [1], 0.0, [1, 2], False), "each row"),
        (7, "each row"),
    ],
)
def test_a_bad_row_is_named_and_nothing_of_its_dataset_is_stored(before, row, cause):
    memory = ReplayMemory(mdp(), agent(), 1, 4)
    with pytest.raises(mmreplay.SchemaError, match=cause):
        memory.add([*episode(before), row])
    assert memory.size == 0


def test_a_store_with_other_settings_is_refused_and_kept(tmp_path):
    memory = ReplayMemory(mdp(), agent(), 1, 4, path=tmp_path / "s")
    memory.add(episode(3))
    memory.close()
    for cause, arguments in {
        "capacity": (mdp(), agent(), 1, 5),
        "shape": (mdp((3,)), agent(), 1, 4),
        "extras": (mdp(), agent(policy=(3,)), 1, 4, None, 1, True),
    }.items():
        with pytest.raises(mmreplay.SchemaError, match=cause):
            ReplayMemory(*arguments, path=tmp_path / "s")
    assert ReplayMemory(mdp(), agent("torch"), 1, 4, n_steps_return=2, path=tmp_path / "s").size == 3


def test_atari_frames_make_an_ordinary_compressed_store_and_exact_stacks(tmp_path, atari_play, disk_bytes):
    rows = [(s[-1], [a], r, n[-1], over, over or cut) for s, a, r, n, over, cut in atari_play[2]]
    info = mdp((84, 84), np.uint8)
    manager = HistoryManager.default_streams(info, agent(), 4)
    memory = ReplayMemory(info, agent(), 1, 1000, manager, path=tmp_path / "s")
    memory.add(rows)
    state, _, _, next_state, _, _ = seeded(lambda: memory.get(64))
    for position, i in enumerate(seeded(lambda: np.random.randint(0, len(rows), 64))):
        stack, _, _, next_stack, _, _ = atari_play[2][i]
        if i >= 3 and not any(row[5] for row in rows[i - 3 : i]):
            assert_same(state[position], stack)
            assert_same(next_state[position], next_stack)
    memory.close()
    assert disk_bytes(tmp_path / "s") < len(rows) * 84 * 84
    with mmreplay.open(tmp_path / "s") as buffer:
        assert len(buffer.episodes) == sum(row[5] for row in rows[:-1]) + 1
        assert buffer.get(buffer.ids())["truncated"].tolist() == [step[5] for step in atari_play[2]]


def saved_and_loaded(memory, folder, full_save=True):
    memory.save(folder / "new" / "memory.msh", full_save)
    return ReplayMemory.load(folder / "new" / "memory.msh")


@pytest.mark.parametrize(
    "duplicate",
    [saved_and_loaded, lambda m, _: m.copy(), lambda m, _: pickle.loads(pickle.dumps(copy.deepcopy(m)))],
)
def test_a_copy_gives_the_same_batches_from_storage_of_its_own(tmp_path, duplicate):
    manager = HistoryManager.default_streams(mdp(), agent(), 2)
    memory = ReplayMemory(mdp(), agent(policy=(3,)), 1, 20, manager, 3, True, path=tmp_path / "s")
    memory.add(Dataset(random_rows(np.random.default_rng(0), 27)))
    batch = seeded(lambda: memory.get(30))
    twin = duplicate(memory, tmp_path)
    memory.reset()
    assert (twin.size, twin._idx) == (20, 7)
    for got, wanted in zip(seeded(lambda: twin.get(30)), batch, strict=True):
        assert_same(got, wanted)


def test_without_full_save_or_a_path_a_memory_loads_empty_with_its_settings(tmp_path):
    memory = ReplayMemory(mdp(), agent(), 2, 9, n_steps_return=3, return_extra=True)
    memory.add(episode(4) * 2)
    memory.get(1)
    twin = saved_and_loaded(memory, tmp_path, False)
    assert (twin.size, twin._initial_size, twin._max_size, memory.size) == (0, 2, 9, 8)
    twin.add(episode(3))
    assert twin.get(1)[2::4] == (1.75, {})
    with zipfile.ZipFile(tmp_path / "new" / "memory.msh") as file:
        config = pickle.loads(file.read("config"))
    assert len(config) == 3 and config["logger_attributes"] == {}  # the release's loader, and the dev one
    with pytest.raises(ValueError, match="not a HistoryManager"):
        HistoryManager.load(tmp_path / "new" / "memory.msh")


ADD_UNTIL_KILLED = """
import itertools, sys
from types import SimpleNamespace as Info
from mmreplay.compat.mushroom import ReplayMemory
assert not {"torch", "mushroom_rl"} & set(sys.modules)
obs, action = Info(shape=(2,), data_type=float), Info(shape=(1,), data_type=int)
info = Info(gamma=0.5, observation_space=obs, action_space=action)
memory = ReplayMemory(info, None, 1, 50, path=sys.argv[1])
t = int(memory._dataset.state[memory._idx - 1][0]) + 1 if memory.size else 0
for count in itertools.cycle([1, 4]):
    memory.add([([i, i], [i], i, [i + 1, i + 1], i % 14 == 6, i % 7 == 6) for i in range(t, t + count)])
    t += count
    print(t, flush=True)
"""


def test_a_killed_memory_comes_back_with_its_rows_and_cursor(tmp_path):
    manager = HistoryManager.default_streams(mdp(), agent(), 2)
    totals = []
    for calls in (7, 60):
        command = [sys.executable, "-c", ADD_UNTIL_KILLED, tmp_path / "s"]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as child:
            lines = [child.stdout.readline() for _ in range(calls)]
            child.kill()
            returned = int(b"".join([*lines, child.stdout.read()]).split(b"\n")[-2])
        assert child.returncode == -signal.SIGKILL
        memory = ReplayMemory(mdp(), agent(), 1, 50, manager, 3, path=tmp_path / "s")
        total = int(memory._dataset.state.max()) + 1
        assert returned <= total <= returned + 4
        model = Model(50, 3, 2, 0, 1, 0.5)
        totals.append(total)
        for i in range(total):
            model.is_resumed = i in totals
            model.add([(np.full(2, i * 1.0), [i], i, np.full(2, i + 1.0), i % 14 == 6, i % 7 == 6, 0, 0)])
        assert (memory.size, memory._idx) == (len(model.rows), model.idx)
        slots = seeded(lambda: np.random.choice(model.eligible(), 100))  # noqa: B023
        expected = zip(*map(model.sample, slots), strict=True)
        for got, wanted in zip(seeded(lambda: memory.get(100)), expected, strict=False):  # noqa: B023
            assert_same(got, wanted)
        memory.close()
