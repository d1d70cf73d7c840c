"""Faults that users report in other replay buffers, each with its right answer."""

import errno
import json
import math
import os
import pickle
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from model import Model, assert_holds_the_steps, assert_same, play, stack

import mmreplay
from mmreplay.kernels.priorities.drawing import find_steps

FRAMES = Box(0, 255, (4, 16, 16), np.uint8)


def add_episode(buffer, observations, ending="terminated", rewards=None):
    for t in range(len(observations) - 1):
        last = t == len(observations) - 2
        flags = (last and ending == "terminated", last and ending == "truncated")
        buffer.add(observations[t], 0, rewards[t] if rewards else 0, observations[t + 1], *flags)


def stacks(values, k, padding):
    frames = [np.full((16, 16), value, np.uint8) for value in values]
    pad = {"zero": frames[0] * 0, "reset": frames[0], "custom": frames[0] * 0 + 77}[padding]
    frames = [pad] * (k - 1) + frames
    return [np.stack(frames[t : t + k]) for t in range(len(values))]


def sum_tree(buffer):
    buffer.sample(1, prioritized=True)  # This brings the tree up to date.
    return buffer._reader.priorities.current()


def peak_memory(action):
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_the_last_next_obs_is_the_final_observation_not_the_reset(make):
    buffer = make()
    add_episode(buffer, [0, 1, 2, 3], "truncated")
    add_episode(buffer, [100, 101], "open")
    batch = buffer.get(buffer.ids())
    assert batch["obs"].tolist() == [0, 1, 2, 100]
    assert batch["next_obs"].tolist() == [1, 2, 3, 101]
    assert batch["truncated"].tolist() == [False, False, True, False]
    assert not batch["terminated"].any()


@pytest.mark.parametrize("padding", ["zero", "reset", "custom"])
def test_a_stack_never_reaches_into_the_previous_episode(make, padding):
    buffer = make(Box(0, 255, (2, 16, 16), np.uint8), frame_stack=2)
    first, second = stacks([1, 9], 2, padding), stacks([2, 3, 8], 2, padding)
    add_episode(buffer, first)
    add_episode(buffer, second)
    buffer.close()
    with mmreplay.open(buffer.path) as reader:
        batch = reader.get([0, 1, 2])
    assert_same(batch["obs"], np.stack(first[:-1] + second[:-1]))
    assert_same(batch["next_obs"], np.stack(first[1:] + second[1:]))


def test_a_terminal_step_is_stored_once(make):
    buffer = make(FRAMES, frame_stack=4)
    add_episode(buffer, stacks(range(1, 10), 4, "zero"))
    assert buffer.get(buffer.ids())["terminated"].tolist() == [False] * 7 + [True]


@pytest.mark.parametrize(("ending", "discount"), [("truncated", 0.25), ("terminated", 0), ("open", 0.25)])
def test_n_step_stops_at_the_end_and_discounts_by_the_steps_taken(make, ending, discount):
    buffer = make()
    add_episode(buffer, [0, 1, 2], ending, rewards=[1, 2])
    add_episode(buffer, [50, 51], rewards=[100])
    batch = buffer.get([0], n_step=3, gamma=0.5)
    assert (batch["reward"][0], batch["discount"][0], batch["next_obs"][0]) == (2, discount, 2)


def test_n_step_never_joins_the_newest_step_to_the_oldest(make, fill):
    buffer = make(capacity=8)
    fill(buffer, 12)
    batch = buffer.sample(500, n_step=3, gamma=1.0)
    assert set(batch["id"]) == set(range(4, 12))
    assert batch["reward"].tolist() == [sum(range(id, min(id + 3, 12))) for id in batch["id"]]
    assert batch["next_obs"].tolist() == [min(id + 3, 12) for id in batch["id"]]


def test_a_half_evicted_episode_is_not_complete(make):
    buffer = make(capacity=4)
    add_episode(buffer, [1, 2, 3])
    add_episode(buffer, [11, 12, 13])
    add_episode(buffer, [21, 22], "open")
    table = buffer.episodes.table()
    assert table["length"].tolist() == [1, 2, 1]
    assert table["complete"].tolist() == [False, True, False]


def test_no_episode_spans_a_restart(make):
    with make() as buffer:
        add_episode(buffer, range(4), "open")
    with mmreplay.open(buffer.path, "a") as buffer:
        add_episode(buffer, range(3, 11))
        table = buffer.episodes.table()
    assert table["length"].tolist() == [3, 7]
    assert table["ending"].tolist() == ["cut", "terminated"]


def test_resuming_does_not_load_the_data_again(make, fill):
    with make() as buffer:
        fill(buffer, 1000)
    for _ in range(5):
        with mmreplay.create(buffer.path, buffer.observation_space, Discrete(4), exist_ok=True) as buffer:
            assert (len(buffer), buffer.total_added) == (1000, 1000)


def test_a_restored_sampler_behaves_as_if_never_stopped(make, fill):
    def train(stretches):
        with make(capacity=300, seed=5) as buffer:
            fill(buffer, 400, episode_length=10)
        seen = []
        for stretch in stretches:
            with mmreplay.open(buffer.path, "a") as buffer:
                for _ in range(stretch):
                    batch = buffer.sample(16, prioritized=True)
                    buffer.update_priorities(batch["id"], (batch["id"] * 7 + len(seen)) % 13 / 3)
                    fill(buffer, 10, episode_length=10)
                    seen.append(batch)
        return stack(seen)

    assert_same(train([30, 30, 40]), train([100]))


def test_the_sum_tree_does_not_drift(make, fill):
    buffer, rng = make(alpha=1.0), np.random.default_rng(0)
    fill(buffer, 1000)
    for _ in range(1000):
        buffer.update_priorities(rng.integers(1000, size=1000), 10 ** rng.uniform(-8, 8, 1000))
        buffer.sample(1, prioritized=True, fields=["id"])
    total = math.fsum(buffer.priorities(buffer.ids()) + 1e-6)
    assert sum_tree(buffer).total == pytest.approx(total, rel=1e-12)

    # Rounding errors left over from sums near 1e10 would now outweigh whole steps.
    priorities = rng.uniform(0, 1e-6, 1000)
    buffer.update_priorities(buffer.ids(), priorities)
    counts = np.bincount(buffer.sample(200_000, prioritized=True, fields=["id"])["id"], minlength=1000)
    expected = 200_000 * (priorities + 1e-6) / math.fsum(priorities + 1e-6)
    assert np.abs(counts - expected).max() < 2


@pytest.mark.parametrize("evicted", [0, 37, 450])
def test_a_draw_at_either_end_of_the_mass_gives_a_live_id(make, fill, evicted):
    buffer = make(capacity=500)
    fill(buffer, 100 + evicted, priority=np.linspace(0.1, 7.7, 100 + evicted))
    buffer.trim(evicted)
    # No generator can be made to draw these, so ask the tree itself. It overwrites them with ids.
    fractions = np.array([0, np.nextafter(1, 0), 1])
    find_steps(sum_tree(buffer).pointer, fractions.ctypes.data, 3)
    ids = fractions.view(np.int64)
    assert np.isin(ids, buffer.ids()).all() and ids[0] != ids[1] == ids[2]


@pytest.mark.parametrize("bad", [np.nan, np.inf, -1])
def test_a_bad_priority_raises_at_once_and_changes_nothing(make, fill, bad):
    buffer = make()
    fill(buffer, 3)
    with pytest.raises(mmreplay.SchemaError, match="priorit"):
        buffer.update_priorities([0, 1, 2], [50, bad, 50])
    with pytest.raises(mmreplay.SchemaError, match="priorit"):
        fill(buffer, 3, priority=[50, bad, 50])
    with pytest.raises(mmreplay.SchemaError, match="priorit"):
        buffer.add(3, 0, 0, 4, False, False, priority=bad)
    fill(buffer, 1)
    assert buffer.priorities(buffer.ids()).tolist() == [1, 1, 1, 1]


def test_a_late_update_is_skipped_and_counted(make, fill):
    buffer = make(capacity=8)
    fill(buffer, 8)
    ids = buffer.sample(4, prioritized=True)["id"]
    fill(buffer, 8)
    assert buffer.update_priorities(ids, np.full(4, 99.0)) == 4
    fill(buffer, 1)
    assert buffer.priorities(buffer.ids()).tolist() == [1] * 8


@pytest.mark.parametrize("prioritized", [False, True])
def test_sampling_sequences_does_no_more_work_as_the_buffer_grows(make, fill, prioritized):
    def work(steps):
        buffer = make(flush_seconds=None)
        fill(buffer, steps, episode_length=50)

        def sample_between_adds():
            for _ in range(5):
                fill(buffer, 4, episode_length=50)
                buffer.sample_sequences(256, 4, prioritized=prioritized)

        sample_between_adds()
        # Any list of eligible starts, or scan of a column, takes memory in proportion.
        return peak_memory(sample_between_adds)

    assert work(600_000) < 2 * work(6_000)


def test_a_hindsight_goal_comes_from_the_same_episodes_future(make, fill):
    buffer = make(capacity=15)
    fill(buffer, 20, episode_length=10)
    ids = buffer.ids()[:, None]
    goals, valid = buffer.shift(ids, np.arange(20))
    ends = np.where(ids < 10, 9, 19)
    assert_same(buffer.get(goals)["obs"], np.minimum(ids + np.arange(20), ends))
    assert_same(valid, ids + np.arange(20) <= ends)


def test_dtypes_never_change_silently(make):
    obs = {"byte": np.uint8(255), "half": np.float16(0.1), "flag": np.True_, "long": np.int64(2**53 + 1)}
    buffer = make(Dict({name: Box(0, 1, (), value.dtype) for name, value in obs.items()}))
    buffer.add(obs, 0, 0, obs | {"long": 2**53 + 1}, False, False)
    assert_same(buffer.get([0])["obs"], stack([obs]))
    assert_same(buffer.get([0])["next_obs"], stack([obs]))
    for bad in (0.5, 300):
        with pytest.raises(mmreplay.SchemaError, match="byte"):
            buffer.add(obs | {"byte": bad}, 0, 0, obs, False, False)


def test_hundreds_of_files_fit_in_128_descriptors(run_python, tmp_path):
    program = """
        import resource, sys
        import numpy as np
        from gymnasium.spaces import Box, Discrete
        import mmreplay
        from mmreplay.layout import planning

        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        planning.MAX_ROWS = 512
        ids = np.arange(40_000)
        with mmreplay.create(sys.argv[1], Box(0, 1e9, (), np.int64), Discrete(4)) as buffer:
            buffer.extend(2 * ids, ids % 4, ids, 2 * ids + 2 - ids % 2, ids % 2, ids * 0)
            assert (buffer.get(ids)["obs"] == 2 * ids).all()
        with mmreplay.open(sys.argv[1]) as buffer:
            assert sum(batch["action"].sum() for batch in buffer.epoch(1000)) == (ids % 4).sum()
            print(len(buffer.episodes), mmreplay.verify(sys.argv[1])["ok"])
    """
    assert run_python(program, tmp_path / "store").split() == ["20000", "True"]
    assert len(list((tmp_path / "store").rglob("c.*"))) > 300


@pytest.mark.skipif(not hasattr(os, "posix_fallocate"), reason="needs posix_fallocate")
@pytest.mark.parametrize("calls_left", [0, 1, 2, 5, 9])
def test_a_full_disk_raises_and_leaves_the_store_whole(make, tiny_files, monkeypatch, calls_left):
    buffer, model = make(FRAMES, capacity=20), Model(20)
    play(buffer, model, 30, streams=2, frames=(4, 0))
    allocate, calls = os.posix_fallocate, iter(range(calls_left))

    def allocate_until_full(*arguments):
        if next(calls, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        allocate(*arguments)

    with monkeypatch.context() as full_disk:
        full_disk.setattr(os, "posix_fallocate", allocate_until_full)
        with pytest.raises(OSError, match="No space"):
            play(buffer, model, 100, streams=2, frames=(4, 0), seed=1)
    buffer.close()
    with mmreplay.open(buffer.path, "a") as buffer:
        assert_holds_the_steps(buffer, model)
        model.reopen()
        play(buffer, model, 10, frames=(4, 0), seed=2)
        assert_holds_the_steps(buffer, model)
    assert mmreplay.verify(buffer.path)["faults"] == []


def test_a_file_that_cannot_grow_raises_and_leaves_the_store_whole(run_python, tmp_path):
    program = """
        import resource, sys
        from gymnasium.spaces import Discrete
        import mmreplay
        from mmreplay.layout import planning

        planning.MAX_ROWS = 1024
        buffer = mmreplay.create(sys.argv[1], Discrete(10**6), Discrete(4))
        buffer.add(0, 0, 0, 1, False, False)
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (2048, limits[1]))
        try:
            for id in range(1, 5000):
                buffer.add(id, 0, 0, id + 1, False, False)
        except OSError as error:
            print(id, error.errno)
    """
    added, code = map(int, run_python(program, tmp_path / "store").split())
    assert code == errno.EFBIG
    with mmreplay.open(tmp_path / "store", "a") as buffer:
        assert buffer.get(buffer.ids())["next_obs"].tolist() == list(range(1, added + 1))
        assert buffer.add(0, 0, 0, 1, False, False) == added
    assert mmreplay.verify(tmp_path / "store")["faults"] == []


@pytest.mark.parametrize("damage", ["truncate", "flip", "delete"])
@pytest.mark.parametrize("column", ["reward", "obs"])
def test_verify_names_a_damaged_file_and_its_steps(make, tiny_files, column, damage):
    buffer, model = make(FRAMES), Model()
    play(buffer, model, 80, frames=(4, 0))
    buffer.close()
    (victim,) = Path(buffer.path, "0", column).glob("c.2" if column == "reward" else "c.2.*")
    data = bytearray(victim.read_bytes())
    data[len(data) // 3] ^= 1
    victim.unlink()
    if damage != "delete":
        victim.write_bytes(data if damage == "flip" else data[: len(data) // 3])

    report = mmreplay.verify(buffer.path)
    assert not report["ok"]
    assert {fault["file"] for fault in report["faults"]} == {str(victim.relative_to(buffer.path))}
    named = {id for fault in report["faults"] for id in range(*fault["steps"])}
    assert 0 < len(named) < 40

    # The steps that it does not name can be saved, and the others never read as zeros.
    rest = sorted(set(model.ids()) - named)
    with mmreplay.open(buffer.path) as reader:
        expected = model.get(rest)
        assert_same(reader.get(rest, fields=list(expected)), expected)
        if damage != "flip" or column == "obs":
            with pytest.raises(mmreplay.CorruptError, match=victim.name):
                reader.get(sorted(named))


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_loader_workers_share_out_each_epoch(make, fill, run_python, method):
    program = """
        import json, multiprocessing, sys
        import mmreplay

        def work(buffer, shard, queue):
            epochs = [buffer.epoch(16, seed=seed, shard=(shard, 4)) for seed in (0, 1)]
            orders = [[int(id) for batch in epoch for id in batch["obs"]] for epoch in epochs]
            queue.put((orders, buffer.sample(32)["id"].tolist()))

        if __name__ == "__main__":
            buffer = mmreplay.open(sys.argv[1], seed=0)
            buffer.sample(1)
            context = multiprocessing.get_context(sys.argv[2])
            queue = context.Queue()
            for shard in range(4):
                context.Process(target=work, args=(buffer, shard, queue)).start()
            print(json.dumps([queue.get(timeout=120) for _ in range(4)]))
    """
    buffer = make(capacity=203)
    fill(buffer, 250)
    orders, samples = zip(*json.loads(run_python(program, buffer.path, method)), strict=True)
    for epoch in (0, 1):
        assert sorted(id for worker in orders for id in worker[epoch]) == list(range(47, 250))
    assert all(first != second for first, second in orders)
    assert len(set(map(tuple, samples))) == 4


@pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="needs Linux's counts of reads and writes")
def test_a_commit_costs_the_same_in_a_small_and_a_large_store(make, fill, monkeypatch):
    monkeypatch.setattr("mmreplay.layout.planning.MAX_ROWS", 4096)
    syncs = []
    for name in ("fsync", "fdatasync"):
        real = getattr(os, name)
        monkeypatch.setattr(os, name, lambda file, real=real: syncs.append(real(file)))

    def bytes_moved():
        counts = dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())
        return int(counts["rchar"]) + int(counts["wchar"])

    def cost(steps):
        buffer = make(flush_seconds=None)
        fill(buffer, steps, episode_length=4096)
        costs = []
        for _ in range(5):
            buffer.update_priorities(fill(buffer, 100, episode_length=4096), np.full(100, 0.5))
            before = (len(syncs), bytes_moved())
            memory = peak_memory(buffer.flush)
            costs.append((len(syncs) - before[0], bytes_moved() - before[1], memory))
        return np.median(costs, axis=0)

    small, large = cost(4096), cost(40 * 4096)
    assert small.all()
    assert (large < 2 * small).all(), f"syncs, bytes and memory: {small} against {large}"


def test_a_moved_store_opens_read_only_and_unpickles_nothing(make, tmp_path, monkeypatch):
    buffer, model = make(FRAMES), Model()
    play(buffer, model, 20, frames=(4, 0))
    buffer.update_priorities([3], [2.5])
    buffer.info["device"] = "cuda:7"
    buffer.close()
    # numba unpickles its own cache, so load the kernels first.
    with mmreplay.open(buffer.path) as reader:
        assert_holds_the_steps(reader, model)
        assert reader.priorities([3]) == 2.5
    moved = Path(buffer.path).rename(tmp_path / "else where é")
    for path in moved.rglob("*"):
        if path.is_file():
            path.chmod(0o444)
    for name in ("load", "loads", "Unpickler"):
        monkeypatch.setattr(pickle, name, None)
    with mmreplay.open(moved) as reader:
        assert_holds_the_steps(reader, model)
        assert reader.priorities([3]) == 2.5
        assert reader.info == {"device": "cuda:7"}
