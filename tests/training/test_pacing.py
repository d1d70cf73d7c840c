"""`Pace` holds learners and actors together, and never hangs. A timeout of 0 asks without waiting."""

import multiprocessing
import pickle
import shutil
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest
from actors import Actor, assert_exact, wait_until

import mmreplay
from mmreplay import Pace

RATIO = {"min_steps": 10, "samples_per_insert": 2, "tolerance": 20}


def may(wait, count=1):
    try:
        wait(count, timeout=0)
    except TimeoutError:
        return False
    return True


def draw_all(pace):
    """How many samples the learner may draw before it must wait."""
    return next(count for count in range(10_000) if not may(pace.wait_to_sample))


@pytest.fixture
def add_all(fill):
    """How many steps an actor may add before it must wait."""

    def add_all(pace, buffer):
        for count in range(10_000):
            if not may(pace.wait_to_add):
                return count
            fill(buffer, 1)

    return add_all


def test_a_read_only_learner_waits_for_enough_steps_and_writes_nothing(make, fill, fingerprint):
    buffer = make(flush_seconds=None)
    with mmreplay.open(buffer.path) as reader:
        pace = Pace(reader, min_steps=5)
        fill(buffer, 4)
        with pytest.raises(TimeoutError, match="hold 5 steps, and it has 4") as caught:
            pace.wait_to_sample(32, timeout=0.01)
        assert isinstance(caught.value, mmreplay.Error)
        fill(buffer, 1)
        buffer.close()
        before = fingerprint(buffer.path)
        assert may(pace.wait_to_sample, 10**9) and may(pace.wait_to_add, 10**9)
        assert fingerprint(buffer.path) == before


def test_the_balance_outlasts_changes_and_a_capacity_below_min_steps_is_refused(make, fill):
    buffer = make(capacity=100)
    pace = mmreplay.Pace(buffer, min_steps=10, samples_per_insert=1, tolerance=20, timeout=0)
    fill(buffer, 30)
    pace.wait_to_sample(20)
    buffer.delete([3, 4]), buffer.resize(50), buffer.add_extras({"value": buffer.reward_space})
    pace.wait_to_sample(20)
    with pytest.raises(TimeoutError, match="add 1 more step;"):
        pace.wait_to_sample(1)
    buffer.resize(9)
    with pytest.raises(mmreplay.SchemaError, match="above the capacity of 9"):
        pace.wait_to_sample(1)


def test_a_wait_ends_when_another_process_has_added_enough(make):
    buffer = make()
    with Actor(buffer.path, 0):
        Pace(buffer, min_steps=300).wait_to_sample(1)
        assert len(buffer) >= 300


def test_each_side_may_be_ahead_by_exactly_the_tolerance(make, add_all):
    buffer = make(capacity=15)
    pace = Pace(buffer, **RATIO)
    assert draw_all(pace) == 0
    assert add_all(pace, buffer) == 10 + 10
    for _ in range(3):
        assert (draw_all(pace), add_all(pace, buffer)) == (40, 20)


@pytest.mark.parametrize("ratio", [0.1, 0.7, 1, 3.3, 16])
def test_the_largest_calls_allowed_never_block_both_sides(make, fill, ratio):
    buffer, rng = make(capacity=7), np.random.default_rng(0)
    pace, sampled = Pace(buffer, min_steps=7, samples_per_insert=ratio, tolerance=16), 0
    most = int(16 / ratio)
    for _ in range(300):
        steps, samples = rng.choice([1, most]), rng.choice([1, 16])
        if may(pace.wait_to_add, steps):
            fill(buffer, steps)
        else:
            pace.wait_to_sample(samples, timeout=0)
            sampled += samples
        assert len(buffer) < 7 or abs((buffer.total_added - 7) * ratio - sampled) <= 16.001
    assert sampled > 300


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_actors_and_a_learner_in_other_processes_keep_the_ratio(make, method):
    buffer, settings = make(writers=2), {"min_steps": 50, "samples_per_insert": 4, "tolerance": 64}
    pace = Pace(buffer, **settings)
    with ExitStack() as stack:
        for number in range(2):
            stack.enter_context(Actor(buffer.path, number, method, settings))
        for sampled in range(16, 8001, 16):
            pace.wait_to_sample(16)
            assert_exact(buffer.sample(16))
            # Both actors may pass at the same moment, so one step can be beyond the tolerance.
            assert -64 <= (buffer.total_added - 50) * 4 - sampled <= 64 + 4


def count_samples(path, calls):
    with mmreplay.open(path, "a") as buffer:
        pace = Pace(buffer, samples_per_insert=1, tolerance=40_000)
        for _ in range(calls):
            pace.wait_to_sample(1)


def test_learners_in_several_processes_lose_no_count(make, fill):
    buffer = make()
    fill(buffer, 1)
    pace = Pace(buffer, samples_per_insert=1, tolerance=40_000)
    pace.wait_to_sample(1)
    with ProcessPoolExecutor(3, multiprocessing.get_context("fork")) as pool:
        list(pool.map(count_samples, [buffer.path] * 3, [13_000] * 3))
    assert draw_all(pace) == 999


def test_a_killed_actor_gives_a_timeout_and_its_replacement_ends_the_wait(make):
    buffer = make()
    pace = Pace(buffer, **RATIO)
    with Actor(buffer.path, 0, pace=RATIO):
        wait_until(lambda: len(buffer) == 20)
    assert draw_all(pace) == 40
    with pytest.raises(TimeoutError, match="waited 0.05 s for actors to add 4 more steps"):
        pace.wait_to_sample(7, timeout=0.05)
    with Actor(buffer.path, 1, pace=RATIO):
        pace.wait_to_sample(20)
        wait_until(lambda: len(buffer) == 50)


def sample_for_ever(path):
    with mmreplay.open(path, "a") as buffer:
        pace = Pace(buffer, **RATIO)
        while True:
            pace.wait_to_sample(4)


def test_a_killed_learner_gives_a_timeout(make, fill, add_all):
    buffer = make()
    pace = Pace(buffer, **RATIO, timeout=0.05)
    learner = multiprocessing.get_context("fork").Process(target=sample_for_ever, args=(buffer.path,))
    learner.start()
    try:
        for _ in range(200):
            pace.wait_to_add(timeout=60)
            fill(buffer, 1)
    finally:
        learner.kill()
        learner.join()
    assert add_all(pace, buffer) <= 20
    with pytest.raises(mmreplay.Error, match="waited 0.05 s for a learner to draw 6 more samples"):
        pace.wait_to_add(3)


def test_an_old_store_starts_in_balance(make, fill, add_all):
    buffer = make()
    fill(buffer, 5000)
    pace = Pace(buffer, **RATIO)
    assert (add_all(pace, buffer), draw_all(pace)) == (10, 40)


def test_a_resumed_run_keeps_its_balance_and_other_settings_start_afresh(make, fill):
    buffer = make()
    fill(buffer, 1000)
    assert draw_all(Pace(buffer, **RATIO)) == 20
    buffer.close()
    with mmreplay.open(buffer.path, "a") as resumed:
        assert draw_all(Pace(resumed, **RATIO)) == 0
        assert draw_all(Pace(resumed, **RATIO | {"samples_per_insert": 0.5})) == 20


def test_a_store_that_lost_its_control_file_starts_in_balance(make, fill, tmp_path):
    buffer = make()
    fill(buffer, 1000)
    draw_all(Pace(buffer, **RATIO))
    buffer.close()
    shutil.copytree(buffer.path, tmp_path / "copy", ignore=shutil.ignore_patterns("control"))
    with mmreplay.open(tmp_path / "copy", "a") as copy:
        assert draw_all(Pace(copy, **RATIO)) == 20


def test_after_clear_the_buffer_fills_as_a_new_one_does(make, add_all):
    buffer = make()
    pace = Pace(buffer, **RATIO)
    for _ in range(3):
        assert draw_all(pace) == 0
        assert (add_all(pace, buffer), draw_all(pace), add_all(pace, buffer)) == (20, 40, 20)
        buffer.clear()


def test_a_restore_in_either_direction_blocks_neither_side(make, add_all):
    buffer = make()
    with mmreplay.open(buffer.path, "a") as other:
        actor, learner = Pace(buffer, **RATIO), Pace(other, **RATIO)
        for name in ("early", "late"):
            for _ in range(5):
                add_all(actor, buffer), draw_all(learner)
            buffer.checkpoint(name)
        buffer.restore("early")
        assert (draw_all(learner), add_all(actor, buffer)) == (20, 20)
        buffer.restore("late")
        assert (add_all(actor, buffer), draw_all(learner)) == (10, 40)


def test_steps_added_without_waiting_are_owed_their_samples(make, fill, add_all):
    buffer = make()
    pace = Pace(buffer, **RATIO)
    add_all(pace, buffer)
    fill(buffer, 100)
    assert draw_all(pace) == 240


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"min_steps": 101}, "capacity of 100"),
        ({"min_steps": 0}, "min_steps"),
        ({"samples_per_insert": 0}, "samples_per_insert"),
        ({"samples_per_insert": float("nan")}, "samples_per_insert"),
        ({"samples_per_insert": 8, "tolerance": 7}, "for ever"),
        ({"samples_per_insert": 0.1, "tolerance": 0.5}, "tolerance"),
        ({"tolerance": 100}, "without samples_per_insert"),
        ({"timeout": float("inf")}, "timeout"),
        ({"timeout": None}, "timeout"),
    ],
)
def test_settings_that_could_hang_are_refused(make, settings, cause):
    with pytest.raises(mmreplay.SchemaError, match=cause):
        Pace(make(capacity=100), **settings)


def test_a_call_beyond_the_tolerance_is_refused_and_not_counted(make, fill):
    buffer = make()
    fill(buffer, 10)
    pace = Pace(buffer, **RATIO)
    for wait, count in ((pace.wait_to_sample, 21), (pace.wait_to_add, 11), (pace.wait_to_sample, -1)):
        with pytest.raises(mmreplay.SchemaError, match="tolerance|count"):
            wait(count)
    assert draw_all(pace) == 20


@pytest.mark.parametrize("ratio", [0.01, 1000])
def test_the_default_tolerance_takes_usual_calls(make, fill, ratio):
    buffer = make()
    fill(buffer, 1)
    pace = Pace(buffer, samples_per_insert=ratio)
    assert may(pace.wait_to_add, 256) and may(pace.wait_to_sample, 1024)


def test_a_ratio_needs_a_handle_that_may_write(make):
    buffer = make()
    with mmreplay.open(buffer.path) as reader, pytest.raises(PermissionError, match='mode "a"'):
        Pace(reader, **RATIO)
    with pytest.raises(PermissionError, match='mode "a"'):
        pickle.loads(pickle.dumps(Pace(buffer, **RATIO))).wait_to_add()


def test_closing_the_buffer_ends_another_threads_wait(make, monkeypatch):
    buffer, is_waiting = make(), threading.Event()
    monkeypatch.setattr("mmreplay.training.pacing.time.sleep", lambda seconds: is_waiting.set())
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(Pace(buffer, **RATIO).wait_to_sample, 1)
        assert is_waiting.wait(60)
        buffer.close()
        with pytest.raises(ValueError, match="closed"):
            waiting.result()
