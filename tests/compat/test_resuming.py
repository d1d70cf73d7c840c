"""What the drop-ins promise of resumes, saves and loads. Those that need PyTorch have their own files."""

import contextlib
import copy
import itertools
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from gymnasium import spaces

import mmreplay
from mmreplay.compat import _loading, _saving, _snapshots, mpcrl, mushroom, oakemu, xuance
from mmreplay.compat._ring import Ring

pytestmark = pytest.mark.usefixtures("no_syncs")

ONE = spaces.Box(-np.inf, np.inf, (1,), np.float32)


def die(*_, **__):
    os.kill(os.getpid(), signal.SIGKILL)


def killed(victim, path):
    assert subprocess.run([sys.executable, __file__, victim.__name__, path]).returncode == -signal.SIGKILL


def memory_at(path, **options):
    info = SimpleNamespace(gamma=1.0, observation_space=ONE, action_space=ONE)
    history = mushroom.HistoryManager.default_streams(info, None, 2, 1)
    return mushroom.ReplayMemory(info, None, 1, 50, history, 3, return_extra=True, path=path, **options)


def rows(numbers):
    """They join up and never end, so only a resume can split them."""
    return [([n], [n], n, [n + 1], False, False) for n in numbers]


def rewards(memory):
    return memory._dataset.reward[:].tolist()


def rollout_at(path, slots=6, use_gae=True):
    return xuance.DummyOnPolicyBuffer(ONE, ONE, None, 2, slots, use_gae, False, 0.5, 1.0, path=path)


def sequences_at(path):
    return xuance.SequentialReplayBuffer(ONE, ONE, None, 2, 12, 4, path=path)


# No window, return or advantage crosses a resume


def die_in_mid_episode(folder):
    memory, sequences = memory_at(folder / "memory"), sequences_at(folder / "sequences")
    rollouts = [
        rollout_at(folder / f"{slots}-{gae}", slots, gae) for slots in (3, 6) for gae in (True, False)
    ]
    memory.add(rows(range(1, 6)))
    for n in range(3):
        sequences.store(n, 0, 0, 0, 0, n == 0)
        for rollout in rollouts:
            rollout.store(n, 0, 1, 4, [False, n == 2])
    die()


def test_a_kill_ends_the_episodes_that_it_interrupted(tmp_path):
    killed(die_in_mid_episode, tmp_path)
    memory = memory_at(tmp_path / "memory")
    memory.get(1)
    memory.add(rows(range(6, 10)))
    memory.close()
    memory = memory_at(tmp_path / "memory")
    for each in (memory, copy.deepcopy(memory)):
        np.random.seed(0)
        state, _, reward, next_state, _, last, extra = each.get(200)
        found = np.c_[state[..., 0], extra["action_history"], reward, next_state[..., 0], last]
        assert np.unique(found, axis=0).tolist() == [
            [0, 1, 0, 6, 3, 4, False],
            [0, 6, 0, 21, 8, 9, False],
            [1, 2, 1, 9, 4, 5, False],
            [2, 3, 2, 12, 5, 6, True],
            [6, 7, 6, 24, 9, 10, False],
        ]

    sequences = sequences_at(tmp_path / "sequences")
    for n in (3, 4):
        sequences.store(n, 0, 0, 0, 0, False)
    assert sequences.sample(5)["is_first"][:, :, 0, 0].tolist() == [[1, 0, 0, 1, 0]] * 2

    for slots, use_gae in itertools.product((3, 6), (True, False)):
        rollout, count = rollout_at(tmp_path / f"{slots}-{use_gae}", slots, use_gae), 1 if slots == 3 else 3
        for _ in range(count):
            rollout.store(9, 0, 100, 0, False)
        rollout.finish_path(0, 0), rollout.finish_path(0, 1)
        # The first environment's last step lends its value of 4. The second's is a terminal.
        old = np.array([[2.5, 3, 4], [1.75, 1.5, 1]])
        new = np.array([[175, 150, 100]] * 2)[:, -count:]
        expected = np.c_[new, old[:, 1:]] if slots == 3 else np.c_[old, new]
        np.testing.assert_array_equal(rollout.returns, expected)
        assert rollout.advantages[:, 2].tolist() == [0, -3]


def test_a_full_rollout_that_was_finished_keeps_its_returns_across_a_resume(tmp_path):
    with contextlib.closing(rollout_at(tmp_path, 3)) as rollout:
        for n in range(3):
            rollout.store(n, 0, 1, 0, False)
            if n:
                rollout.finish_path(8, 0), rollout.finish_path(8, 1)
    rollout = rollout_at(tmp_path, 3)
    rollout.store(9, 0, 100, 0, False)
    rollout.finish_path(0, 0)
    assert rollout.returns[0].tolist() == [100, 5, 5]


@pytest.mark.parametrize(
    ("duplicate", "first"), [(copy.deepcopy, 51), (lambda x: pickle.loads(pickle.dumps(x)), 4)]
)
def test_an_unpickled_rollout_is_resumed_and_a_copy_just_goes_on(duplicate, first):
    rollout = rollout_at(None)
    rollout.store(0, 0, 1, 4, False)
    twin = duplicate(rollout)
    twin.store(0, 0, 100, 0, False)
    twin.finish_path(0, 0)
    assert twin.returns[0, 0] == first


def test_a_rollout_that_lost_its_objects_begins_anew_and_is_never_sampled_without_them(tmp_path):
    def opened():
        return contextlib.closing(
            xuance.DummyOnPolicyBuffer(ONE, ONE, {"old_dist": None}, 1, 2, path=tmp_path)
        )

    with opened() as rollout:
        for _ in range(2):
            rollout.store(0, 0, 1, 0, False, {"old_dist": [print]})
        assert pickle.loads(pickle.dumps(rollout)).sample([1])["aux_batch"]["old_dist"].tolist() == [print]
    with opened() as rollout:
        with pytest.raises(AssertionError, match="did not survive"):
            rollout.sample([0, 1])
        with pytest.warns(UserWarning, match="begins anew"):
            rollout.store(0, 0, 2, 0, False, {"old_dist": [len]})
        assert rollout.size == 1
        rollout.store(0, 0, 3, 0, False, {"old_dist": [abs]})
        assert rollout.sample([0, 1])["aux_batch"]["old_dist"].tolist() == [len, abs]


# Loads


def ring_at(path, envs, numbers=(), slots=5):
    ring = Ring(path, ONE, None, slots=slots, envs=envs)
    for n in numbers:
        obs, no = np.full((envs, 1), n), np.zeros(envs, bool)
        ring.add(obs, None, 10 * n + np.arange(envs), obs + 1, no | (n % 4 == 3), no)
    return ring


def contents(ring):
    ids = ring.ids(np.arange(ring.size)[:, None], np.arange(ring.envs))
    batch = ring.buffer.get(ids, fields=("obs", "reward", "next_obs", "terminated", "stream"))
    is_linked = ring.buffer.shift(ids, 1)[1]
    return ring.cursor, [array.tolist() for array in (*batch.values(), is_linked, ring.is_interrupted(ids))]


@pytest.mark.parametrize("envs", [1, 3])
@pytest.mark.parametrize("count", [0, 3, 13])
def test_a_load_gives_the_same_slots_cursor_episodes_and_breaks(tmp_path, monkeypatch, envs, count):
    monkeypatch.setattr(_loading, "_BYTES_AT_ONCE", 150)
    ring_at(tmp_path / "source", envs, range(count)[:-2]).close()
    source, target = (
        ring_at(tmp_path / "source", envs, range(count)[-2:]),
        ring_at(tmp_path / "target", envs, [7]),
    )
    _loading.replace(target, source)
    assert contents(target) == contents(source)
    target.close()
    target = ring_at(tmp_path / "target", envs)
    assert (contents(target), target.buffer.checkpoints) == (contents(source), [])


def load_until(failure, path):
    source, target = ring_at(None, 2, range(9)), ring_at(path, 2, range(20, 27))
    add, calls = target.buffer.add_vector, itertools.count()
    target.buffer.add_vector = lambda *a, **k: failure() if next(calls) == 2 else add(*a, **k)
    try:
        _loading.replace(target, source)
    finally:
        assert contents(target) == contents(ring_at(None, 2, range(20, 27)))
        target.close()


def die_in_a_load(path):
    load_until(die, path)


@pytest.mark.parametrize("is_killed", [False, True])
def test_a_load_that_is_interrupted_or_killed_leaves_the_old_steps(tmp_path, is_killed):
    if is_killed:
        killed(die_in_a_load, tmp_path)
    else:
        with pytest.raises(KeyboardInterrupt):
            load_until(lambda: signal.default_int_handler(signal.SIGINT, None), tmp_path)
    ring = ring_at(tmp_path, 2)
    assert (contents(ring), ring.buffer.checkpoints) == (contents(ring_at(None, 2, range(20, 27))), [])


@pytest.mark.parametrize("full_save", [False, True])
def test_a_loaded_memory_goes_on_in_its_store_from_any_working_folder(tmp_path, monkeypatch, full_save):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "other").mkdir()
    with contextlib.chdir(tmp_path), contextlib.closing(memory_at("s")) as memory:
        memory.add(rows([1, 2]))
        memory.save("~/saved", full_save)
    with contextlib.chdir(tmp_path / "other"):
        memory_at("s").close()  # another run's
        with contextlib.closing(mushroom.ReplayMemory.load("~/saved")) as loaded:
            loaded.add(rows([3]))
    assert (rewards(memory_at(tmp_path / "s")), rewards(memory_at(tmp_path / "other" / "s"))) == (
        [1, 2, 3],
        [],
    )


@pytest.mark.parametrize(
    ("full_save", "fate", "kept", "held"),
    [
        (True, "went on", [1, 2], [1, 9]),
        (True, "is open", [1], [1, 9]),
        (False, "is open", [1], [1, 9]),
        (True, "is another run's", [5], [1, 9]),
        (False, "is another run's", [5], [9]),
    ],
)
def test_a_loaded_memory_leaves_alone_a_store_that_is_not_its_own(tmp_path, full_save, fate, kept, held):
    memory = memory_at(tmp_path / "s")
    memory.add(rows([1]))
    memory.save(tmp_path / "saved", full_save)
    if fate == "is another run's":
        memory.close()
        shutil.rmtree(tmp_path / "s")
        memory = memory_at(tmp_path / "s")
    if fate != "is open":
        memory.add(rows(kept[-1:]))
        memory.close()
    with pytest.warns(UserWarning, match="temporary"):
        loaded = mushroom.ReplayMemory.load(tmp_path / "saved")
        loaded.add(rows([9]))
    assert (rewards(loaded), rewards(memory_at(tmp_path / "s"))) == (held, kept)


def oak_at(path, actions=()):
    buffer = oakemu.PrioritizedExperienceReplayBuffer(8, (1,), np.float32, path=path, seed=0)
    for action in actions:
        buffer.add([[action]], [action], [0], [[0]], [False], [1], {"bonus": action})
    return buffer


def test_oakemu_loads_into_its_own_folder_again_and_again_but_not_into_another_runs(tmp_path):
    for name, actions in (("a", [1]), ("b", [2, 3])):
        with contextlib.closing(oak_at(tmp_path / name, actions)) as buffer:
            buffer.save(tmp_path / f"{name}.npz")
    load = oakemu.PrioritizedExperienceReplayBuffer.load_from_path
    for name in "aacc":
        load(tmp_path / "a.npz", store_path=tmp_path / name).close()
    with pytest.raises(FileExistsError, match="another run's"):
        load(tmp_path / "a.npz", store_path=tmp_path / "b")
    assert [len(oak_at(tmp_path / name)) for name in "abc"] == [1, 2, 1]


def test_an_old_oakemu_buffer_never_replaces_a_new_store_at_its_path(tmp_path, fingerprint):
    old = oak_at(tmp_path / "s", [1])
    old.save(tmp_path / "saved")
    (tmp_path / "s").rename(tmp_path / "moved")
    oak_at(tmp_path / "s", [2, 3]).close()
    before = fingerprint(tmp_path / "s")
    with pytest.raises(OSError, match="moved, deleted or replaced"):
        old.load(tmp_path / "saved")
    with contextlib.suppress(OSError):
        old.close()
    assert fingerprint(tmp_path / "s") == before


# Saves


def test_a_pickle_passes_through_little_memory(tmp_path):
    buffer = oakemu.PrioritizedExperienceReplayBuffer(2000, (1000,), np.float64)
    states = np.random.default_rng(0).random((2001, 1000))
    states[-1] = 0
    buffer.add(
        states[:-1], np.arange(2000), np.zeros(2000), states[1:], np.zeros(2000, bool), np.ones(2000, int)
    )
    pickle.dumps(oak_at(None))  # which imports what it needs
    tracemalloc.start()
    with (tmp_path / "saved").open("wb") as file:
        pickle.dump(buffer, file)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4e6 < 14e6 < (tmp_path / "saved").stat().st_size
    loaded = pickle.loads((tmp_path / "saved").read_bytes())
    store = loaded._store.buffer
    np.testing.assert_array_equal(store.get(store.ids())["next_obs"], states[1:])


@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_any_pickle_protocol_will_do(protocol):
    ring = ring_at(None, 2, range(7))
    assert contents(pickle.loads(pickle.dumps(ring, protocol))) == contents(ring)


def test_a_save_names_no_file_outside_its_store(tmp_path):
    with pytest.raises(mmreplay.SchemaError, match="outside"):
        _snapshots.unpack({str(tmp_path / "stray"): b""})
    assert not os.listdir(tmp_path)


def die_in_a_copy(path):
    shutil.copytree = die
    _saving.copy(ring_at(path, 1, [1]).buffer, path / "never")


def test_the_checkpoint_of_a_killed_copy_goes_and_that_of_a_running_one_stays(tmp_path):
    killed(die_in_a_copy, tmp_path)
    assert len(mmreplay.open(tmp_path).checkpoints) == 1
    ring = ring_at(tmp_path, 1)
    assert ring.buffer.checkpoints == []
    with _saving.frozen(ring.buffer) as folder:
        assert ring_at(tmp_path, 1).buffer.checkpoints == [folder.name]
    assert not list(tmp_path.rglob("copy-*"))


def test_a_save_that_fails_leaves_the_earlier_file(tmp_path):
    memory = memory_at(None)
    memory.add(rows([1]))
    memory.save(tmp_path / "saved", True)
    memory.unsavable = (n for n in ())
    with pytest.raises(TypeError):
        memory.save(tmp_path / "saved", True)
    assert (os.listdir(tmp_path), rewards(mushroom.ReplayMemory.load(tmp_path / "saved"))) == (["saved"], [1])


# Arguments


@pytest.mark.parametrize(("alpha", "counts", "weight"), [(0, [500, 500], 1), (1, [100, 900], 1 / 3)])
def test_oakemu_draws_with_the_alpha_of_the_call(alpha, counts, weight):
    buffer, out = oak_at(None, [0, 1]), oakemu.HostBatchArrays.allocate(1000, (1,), np.float32)
    buffer.update_priorities([0, 1], [1e3, 9e3])
    shaping = {"bonus": np.zeros(1000)}
    slots, _ = buffer.sample_into(
        1000, arrays_out=out, reward_shaping_metadata_out=shaping, alpha=alpha, beta=0.5
    )
    assert np.bincount(slots).tolist() == counts
    assert slots.tolist() == out.actions.tolist() == shaping["bonus"].tolist()
    np.testing.assert_allclose(out.weights, np.where(slots, weight, 1), 1e-6)


def test_a_history_manager_refuses_what_it_would_ignore():
    manager = mushroom.HistoryManager(None)
    with pytest.raises(mmreplay.SchemaError, match="padding"):
        manager.add_stream("goal", 2, (), float, padding="edge")
    with pytest.raises(mmreplay.SchemaError, match="goal"):
        manager(1, goal=2)


def test_a_resumed_deque_takes_only_the_initial_items_that_it_began_with(tmp_path):
    for items in ([1, 2], [1, 2], []):
        with contextlib.closing(mpcrl.ExperienceReplay(items, path=tmp_path)) as memory:
            memory.append(0)
    with pytest.raises(mmreplay.SchemaError, match="other items"):
        mpcrl.ExperienceReplay([3], path=tmp_path)
    assert list(mpcrl.ExperienceReplay(path=tmp_path)) == [1, 2, 0, 0, 0]


# Folders that are no stores


@pytest.mark.parametrize("call", ["flush", "fold", "close"])
def test_an_old_deque_never_writes_to_a_new_one_at_its_path(tmp_path, fingerprint, call):
    old = mpcrl.ExperienceReplay(maxlen=1, path=tmp_path / "s")
    (tmp_path / "s").rename(tmp_path / "moved")
    mpcrl.ExperienceReplay([7], 1, path=tmp_path / "s").close()
    before = fingerprint(tmp_path / "s")
    old.append(bytes(2 << 20))
    if call != "close":
        with pytest.raises(OSError, match="moved, deleted or replaced"):
            old.flush() if call == "flush" else old.append(1)
    with contextlib.suppress(OSError):
        old.close()
    assert fingerprint(tmp_path / "s") == before


def test_an_old_rollout_neither_locks_nor_flushes_a_new_one_at_its_path(tmp_path):
    writer, reader = rollout_at(tmp_path / "s"), rollout_at(tmp_path / "s")
    shutil.rmtree(tmp_path / "s")
    rollout_at(tmp_path / "s").close()
    for call in (writer.flush, reader.clear):
        with pytest.raises(OSError, match="moved, deleted or replaced"):
            call()
    writer.close()


@pytest.mark.parametrize("call", ["store", "clear"])
def test_a_rollout_is_whole_after_an_interrupt_at_any_line(call):
    def interrupt(frame, event, _):
        if event == "line" and "xuance" in frame.f_code.co_filename and next(lines) == line:
            raise KeyboardInterrupt
        return interrupt

    rollout = rollout_at(None, 3)
    for line in itertools.count():  # noqa: B007
        rollout.clear()
        for n in range(1, 5):
            rollout.store(n, n, n, n, False)
        rollout.finish_path(0, 0)
        lines, tracer, is_done = itertools.count(), sys.gettrace(), False
        with contextlib.suppress(KeyboardInterrupt):
            sys.settrace(interrupt)
            rollout.clear() if call == "clear" else rollout.store(5, 5, 5, 5, False)
            is_done = True
        sys.settrace(tracer)
        rollout.store(6, None, 6, None, False)  # what is None keeps the slot's old value
        found = rollout.rewards[0].tolist(), rollout.actions[0, :, 0].tolist(), rollout.start_ids[0]
        done = ([6, 0, 0], [0, 0, 0], 0) if call == "clear" else ([4, 5, 6], [4, 5, 3], 1)
        assert found in (([4, 6, 3], [4, 2, 3], 1), done)
        if is_done:
            break
    assert line > 10


if __name__ == "__main__":
    os.fsync = lambda descriptor: None  # a kill, unlike a power cut, cannot tell
    globals()[sys.argv[1]](Path(sys.argv[2]))
