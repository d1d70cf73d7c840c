"""Opening, sharing, saving, shrinking and closing a store."""

import json
import pickle
import shutil
import subprocess
import sys
import threading
import tracemalloc
import warnings
from pathlib import Path

import numpy as np
import pytest
from children import wait_for_sealing
from gymnasium.spaces import Box, Discrete
from model import Model, assert_holds_the_steps, assert_same, play

import mmreplay

FRAMES = Box(0, 255, (4, 16, 16), np.uint8)


def test_importing_loads_nothing_heavy(run_python):
    loaded = run_python("import sys, mmreplay; print(*sys.modules)").split()
    assert not {"numba", "numpy", "zarr", "numcodecs", "gymnasium", "torch"} & set(loaded)


def test_an_empty_store_takes_under_a_megabyte(make, disk_bytes):
    buffer = make(Box(0, 255, (4, 84, 84), np.uint8), capacity=10**9)
    assert disk_bytes(Path(buffer.path)) < 1e6
    buffer.close()
    assert disk_bytes(Path(buffer.path)) < 1e6
    with mmreplay.open(buffer.path) as reader:
        assert (len(reader), reader.ids().size, len(reader.episodes)) == (0, 0, 0)


def test_a_relative_path_survives_a_change_of_directory(tmp_path, monkeypatch, tiny_files):
    monkeypatch.chdir(tmp_path)
    model = Model()
    with mmreplay.create("runs/first", Discrete(9), Discrete(2)) as buffer:
        monkeypatch.chdir(tmp_path / "runs")
        play(buffer, model, 20)
    with mmreplay.open("first") as reader:
        assert_holds_the_steps(reader, model)


def test_settings_come_back_with_the_store(make):
    buffer = make(FRAMES, None, capacity=7, alpha=0.25, reward_space=Discrete(3))
    with mmreplay.open(buffer.path) as reader:
        assert (reader.mode, reader.capacity, reader.alpha, reader.writers) == ("r", 7, 0.25, 1)
        assert reader.observation_space == FRAMES
        assert (reader.action_space, reader.reward_space, reader.extras) == (None, Discrete(3), {})


def test_info_is_saved_with_commits_even_without_steps(make):
    with make() as buffer:
        assert buffer.info == {}
        buffer.info = {"env": "Pong", "seeds": [1]}
        buffer.flush()
        assert mmreplay.inspect(buffer.path)["info"] == {"env": "Pong", "seeds": [1]}
        buffer.info["seeds"].append(2**70)
    with mmreplay.open(buffer.path, "a") as buffer:
        del buffer.info["env"]
    with mmreplay.open(buffer.path) as reader:
        assert reader.info == {"seeds": [1, 2**70]}


def test_info_that_is_no_json_is_refused_and_costs_no_steps(make, fill):
    buffer = make()
    fill(buffer, 5)
    with pytest.raises(mmreplay.SchemaError, match="JSON"):
        buffer.info["model"] = object()
        buffer.close()
    with mmreplay.open(buffer.path) as reader:
        assert (len(reader), reader.info) == (5, {})


def test_a_stored_random_state_wins_over_creates_seed_but_not_over_opens(make, fill):
    stopped, running = make(seed=1), make(seed=1)
    for buffer in (stopped, running):
        fill(buffer, 1000)
        buffer.sample(10)
    stopped.close()
    spaces = stopped.observation_space, stopped.action_space
    with mmreplay.create(stopped.path, *spaces, seed=2, exist_ok=True) as resumed:
        assert_same(resumed.sample(10), running.sample(10))

    def first_draw(mode, seed):
        with mmreplay.open(stopped.path, mode, seed=seed) as buffer:
            return buffer.sample(10)["id"].tolist()

    assert first_draw("a", None) == running.sample(10)["id"].tolist()
    assert first_draw("a", 7) == first_draw("a", 7)
    assert first_draw("r", 7) == first_draw("r", 7)
    assert first_draw("r", None) != first_draw("r", None)


def test_a_copy_that_lacks_the_newest_steps_goes_back_to_the_last_commit(make, tmp_path):
    buffer, model = make(FRAMES, flush_seconds=None), Model()
    play(buffer, model, 30, streams=2, frames=(4, 0))
    buffer.update_priorities([0], [0.5])
    buffer.flush()
    wait_for_sealing(buffer)
    shutil.copytree(buffer.path, tmp_path / "copy")
    buffer.add(FRAMES.low, 0, 0, None, False, False, priority=8)
    buffer.update_priorities([0], [0.25])
    shutil.copy(buffer.path / "journal/control", tmp_path / "copy/journal")
    with mmreplay.open(tmp_path / "copy", "a") as copy:
        assert_holds_the_steps(copy, model)
        model.reopen()
        play(copy, model, 30, streams=2, frames=(4, 0), seed=1)
        assert_holds_the_steps(copy, model)
        assert copy.priorities([0, 30]).tolist() == [0.5, 1]


def test_a_buffer_pickles_as_its_location_and_arrives_read_only(make, fill):
    buffer = make()
    fill(buffer, 5000)
    pickled = pickle.dumps(buffer)
    assert len(pickled) < 1000
    with pickle.loads(pickled) as copy:
        fill(buffer, 1)
        assert (copy.mode, copy.get([5000])["obs"].tolist()) == ("r", [5000])
        with pytest.raises(PermissionError):
            fill(copy, 1)


def test_a_forked_child_only_reads_draws_its_own_samples_and_holds_no_lock(run_python, tmp_path):
    program = """
        import os, sys
        import numpy as np
        from gymnasium.spaces import Discrete
        import mmreplay

        def refused(buffer, error):
            try:
                buffer.add(0, 0, 0, 1, False, False)
            except error:
                return True
            return False

        buffer = mmreplay.create(sys.argv[1], Discrete(2000), Discrete(2), seed=0)
        ids = np.arange(1000)
        buffer.extend(ids, ids % 2, ids, ids + 1, ids * 0, ids * 0)
        buffer.update_priorities([0], [2.0])
        buffer.sample(1)
        for _ in range(2):
            if os.fork() == 0:
                print(buffer.mode, refused(buffer, PermissionError), *buffer.sample(8)["obs"], flush=True)
                buffer.update_priorities([0], [3.0])
                buffer.close()
                os._exit(0)
            os.wait()
        with mmreplay.open(sys.argv[1], "a") as rival:
            print(buffer.mode, refused(rival, mmreplay.LockedError), *buffer.sample(8)["obs"], flush=True)

        # This child outlives the parent's handle.
        source, sink = os.pipe()
        ready, says_ready = os.pipe()
        if os.fork() == 0:
            os.close(sink)
            os.write(says_ready, b".")
            os.read(source, 1)
            os._exit(0)
        os.read(ready, 1)
        buffer.close()
        with mmreplay.open(sys.argv[1], "a") as heir:
            assert heir.add(0, 0, 0, 1, False, False) == 1000
            heir.update_priorities([1], [4.0])
            assert heir.priorities([0, 1]).tolist() == [2, 4]
    """
    lines = [line.split() for line in run_python(program, tmp_path / "store").splitlines()]
    assert [line[:2] for line in lines] == [["r", "True"], ["r", "True"], ["a", "True"]]
    assert len({tuple(line[2:]) for line in lines}) == 3


@pytest.mark.parametrize("closed", [False, True])
def test_reading_writes_no_byte(make, fingerprint, closed):
    buffer, model = make(FRAMES, flush_seconds=None), Model()
    play(buffer, model, 30, frames=(4, 0))
    buffer.close() if closed else buffer.flush()
    path = Path(buffer.path)
    before = fingerprint(path), [file.stat().st_mtime_ns for file in sorted(path.rglob("*"))]
    with mmreplay.open(path) as reader:
        assert_holds_the_steps(reader, model)
        reader.update_priorities([4], [1e12])
        assert reader.sample(3, prioritized=True)["id"].tolist() == [4, 4, 4]
    assert mmreplay.inspect(path)["closed"] == closed
    assert mmreplay.verify(path)["ok"]
    assert (fingerprint(path), [file.stat().st_mtime_ns for file in sorted(path.rglob("*"))]) == before


def test_a_reader_that_the_writer_keeps_lapping_never_gets_mixed_rows(make, tiny_files):
    buffer = make(FRAMES, Discrete(10**6), capacity=12, flush_seconds=0.001)

    def observations(ids):
        return np.broadcast_to((ids[:, None] + np.arange(4))[..., None, None] % 256, (len(ids), 4, 16, 16))

    def write(ids):
        for id in ids:
            buffer.add(*observations(id[None]), id, 0, *observations(id[None] + 1), False, False)

    write(np.arange(12))
    writer = threading.Thread(target=write, args=[np.arange(12, 500)])
    with mmreplay.open(buffer.path) as reader:
        writer.start()
        try:
            while writer.is_alive():
                batch = reader.sample(8, n_step=2, gamma=0.5)
                steps = np.where(batch["discount"] == 0.5, 1, 2)
                assert_same(batch["action"], batch["id"])
                assert (batch["obs"] == observations(batch["id"])).all()
                assert (batch["next_obs"] == observations(batch["id"] + steps)).all()
        finally:
            writer.join()
        assert reader.total_added == 500


@pytest.mark.parametrize("compression", ["lz4", "none"])
def test_eviction_frees_disk_even_behind_a_stalled_stream(make, monkeypatch, compression):
    monkeypatch.setattr("mmreplay.layout.planning.MAX_ROWS", 32)
    buffer, model = make(FRAMES, capacity=100, compression=compression), Model(100)
    for either in (buffer, model):
        either.add(FRAMES.low, 0, 0, FRAMES.high, False, False, stream=9)
    sizes = []
    for seed, count in enumerate([300, 1500]):
        play(buffer, model, count, frames=(4, 0), seed=seed)
        buffer.flush()
        sizes.append(sum(path.stat().st_size for path in Path(buffer.path).rglob("c.*")))
    assert sizes[1] < 2 * sizes[0]

    id = buffer.add(FRAMES.high, 0, 0, FRAMES.low, False, False, stream=9)
    batch = buffer.get([id], fields=["obs", "episode", "t"])
    assert (batch["episode"], batch["t"]) == (0, 1) and (batch["obs"] == 255).all()
    buffer.clear()
    buffer.close()
    assert sum(path.stat().st_size for path in Path(buffer.path).rglob("c.*")) < 0.7 * sizes[1]


def test_opening_and_sampling_take_no_memory_for_the_payload(make):
    with make(Box(0, 255, (10_000,), np.uint8)) as buffer:
        rows, zeros = np.random.default_rng(0).integers(0, 256, (101, 10_000), np.uint8), np.zeros(100, int)
        for _ in range(20):
            buffer.extend(rows[:-1], zeros, zeros, rows[1:], zeros, zeros)
        buffer.sample(4)
        next(buffer.epoch(4))
    tracemalloc.start()
    try:
        with mmreplay.open(buffer.path) as reader:
            reader.sample(4)
            next(reader.epoch(4))
        assert tracemalloc.get_traced_memory()[1] < 1e6
    finally:
        tracemalloc.stop()


def test_compact_reports_the_bytes_saved_and_its_progress(make, disk_bytes):
    buffer, model = make(FRAMES, capacity=50, compression="none"), Model(50)
    play(buffer, model, 200, frames=(4, 0))
    buffer.close()
    path, calls = Path(buffer.path), []
    before = disk_bytes(path)
    report = mmreplay.compact(path, "zstd", progress=lambda *call: calls.append(call))
    after = disk_bytes(path)
    sizes = {"bytes_before": before, "bytes_after": after, "bytes_saved": before - after}
    assert report == sizes | {"compression": "zstd"}
    assert after < before
    assert calls == sorted(calls) and calls[-1][0] == calls[-1][1]
    for compression in ("none", "zstd"):
        options = {"capacity": 50, "compression": compression, "exist_ok": True}
        with mmreplay.create(path, FRAMES, Discrete(4), **options) as resumed:
            assert_holds_the_steps(resumed, model)


def test_compact_does_not_bless_damaged_data(make, fill, tiny_files):
    with make() as buffer:
        fill(buffer, 20)
    Path(buffer.path, "0", "reward", "c.2").write_bytes(bytes(16))
    with pytest.raises(mmreplay.CorruptError, match="reward"):
        mmreplay.compact(buffer.path)
    assert [fault["steps"] for fault in mmreplay.verify(buffer.path)["faults"]] == [[8, 12]]


def test_verify_notices_a_flipped_bit_in_any_chunk_file(make, tiny_files):
    with make(FRAMES, extras={"value": Discrete(2)}) as buffer:
        play(buffer, Model(), 40, frames=(4, 0), ending=0.4)
        buffer.add(FRAMES.low, 0, 0, None, False, False, extras={"value": 0}, priority=3)
    path = Path(buffer.path)
    victims = [max(folder.glob("c.*")) for folder in {file.parent for file in path.rglob("c.*")}]
    assert len(victims) >= 4
    for victim in victims:
        data = victim.read_bytes()
        victim.write_bytes(bytes([data[0] ^ 1]) + data[1:])
        report = mmreplay.verify(path)
        assert str(victim.relative_to(path)) in [fault["file"] for fault in report["faults"]]
        victim.write_bytes(data)
    assert mmreplay.verify(path)["ok"]


def test_inspect_describes_the_live_steps(make, fill, disk_bytes):
    with make(capacity=10) as buffer:
        fill(buffer, 13, episode_length=4)
        assert mmreplay.inspect(buffer.path)["priorities"] is None
        buffer.update_priorities([3, 4], [0.5, 3.5])
    report = json.loads(json.dumps(mmreplay.inspect(buffer.path), allow_nan=False))
    assert (report["closed"], report["steps"], report["total_added"], report["capacity"]) == (
        True,
        10,
        13,
        10,
    )
    assert (report["episodes"]["count"], report["episodes"]["complete"]) == (4, 2)
    assert {k: n for k, n in report["episodes"]["endings"].items() if n} == {"terminated": 3, "open": 1}
    assert report["priorities"] == {"min": 0.5, "mean": 1.2, "max": 3.5}
    assert report["bytes"]["total"] == disk_bytes(Path(buffer.path))
    assert {field["name"]: field["dtype"] for field in report["fields"]}["reward"] == "float32"


def warnings_from(loop):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        loop()
    return [warning for warning in caught if warning.category is UserWarning]


def test_forgetting_to_advance_obs_warns_once(make):
    buffer = make()
    (warning,) = warnings_from(lambda: [buffer.add(0, 0, 0, t + 1, False, False) for t in range(200)])
    assert "cut" in str(warning.message)
    assert warning.filename == __file__


def test_starting_episodes_on_the_final_observation_warns_once(make):
    buffer = make()
    (warning,) = warnings_from(lambda: [buffer.add(t, 0, 0, t + 1, t % 5 == 4, False) for t in range(200)])
    assert "final observation" in str(warning.message)


def test_right_loops_do_not_warn(make, fill):
    usual, bandit, unknown = make(), make(), make()
    assert not warnings_from(lambda: fill(usual, 500, episode_length=5))
    assert not warnings_from(lambda: [bandit.add(0, 0, 0, 0, True, False) for _ in range(200)])
    assert not warnings_from(lambda: [unknown.add(t, 0, 0, None, False, False) for t in range(200)])


def test_a_buffer_whose_store_was_deleted_goes_quietly_at_exit(tmp_path):
    program = f"""
import gymnasium, mmreplay, shutil
buffer = mmreplay.create({str(tmp_path / "store")!r}, gymnasium.spaces.Discrete(3), None, capacity=5)
buffer.add(0, None, 0.0, 1, False, False)
shutil.rmtree(buffer.path)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert done.stderr == ""
