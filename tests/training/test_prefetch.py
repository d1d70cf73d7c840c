"""`prefetch` keeps order, passes errors on, and leaves no thread behind."""

import itertools
import queue
import threading
import time

import numpy as np
import pytest

import mmreplay

PATIENCE = 60  # only a failing test waits this long


def test_batches_are_those_of_plain_calls(make, fill):
    buffer, twin = make(), make()
    fill(buffer, 100), fill(twin, 100)
    with mmreplay.prefetch(lambda: buffer.sample(8)) as batches:
        for batch in itertools.islice(batches, 200):
            np.testing.assert_equal(batch, twin.sample(8))


@pytest.mark.parametrize("depth", [1, 2, 5])
@pytest.mark.parametrize("pause", [0, 0.05], ids=["napping", "asleep"])
def test_it_keeps_exactly_depth_batches_ahead(depth, pause):
    calls = queue.SimpleQueue()
    with mmreplay.prefetch(lambda: calls.put(None), depth) as batches:
        for _ in range(depth):
            calls.get(timeout=PATIENCE)
        for _ in range(3):
            time.sleep(pause)
            assert calls.empty()
            next(batches)
            calls.get(timeout=PATIENCE)
    assert calls.empty()


@pytest.mark.parametrize("error", [KeyError("gone"), SystemExit(3)])
def test_an_error_arrives_once_after_the_earlier_batches(error):
    def source():
        yield from (1, 2)
        raise error

    batches = mmreplay.prefetch(source().__next__, depth=5)
    assert [next(batches), next(batches)] == [1, 2]
    with pytest.raises(type(error)) as caught:
        next(batches)
    assert caught.value is error and list(batches) == []


def test_an_epoch_ends_it(make, fill):
    buffer = make()
    fill(buffer, 50)
    batches = mmreplay.prefetch(buffer.epoch(8).__next__)
    assert sorted(np.concatenate([batch["id"] for batch in batches])) == list(range(50))


def test_closing_stops_the_thread():
    with mmreplay.prefetch(threading.current_thread) as batches:
        thread = next(batches)
        assert thread.is_alive() and thread is not threading.current_thread()
    assert not thread.is_alive() and list(batches) == []
    batches.close()


def test_dropping_stops_the_thread():
    thread = next(mmreplay.prefetch(threading.current_thread))
    thread.join(PATIENCE)
    assert not thread.is_alive()


def test_consumers_that_share_it_get_each_batch_once():
    batches, taken = mmreplay.prefetch(iter(range(3000)).__next__), [[], [], []]
    threads = [threading.Thread(target=mine.extend, args=(batches,)) for mine in taken]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(itertools.chain(*taken)) == list(range(3000))


def test_a_forked_child_makes_its_own_batches_and_both_exit_unclosed(run_python):
    output = run_python("""
        import os, time, mmreplay
        batches = mmreplay.prefetch(os.getpid)
        next(batches)
        time.sleep(0.05)
        if os.fork():
            assert os.wait()[1] == 0
        print({next(batches) for _ in range(10)} == {os.getpid()})
    """)
    assert output.split() == ["True", "True"]


@pytest.mark.parametrize(
    ("arguments", "cause"), [(({},), "sample_fn"), ((int, 0), "depth"), ((int, 1.5), "depth")]
)
def test_bad_arguments_are_named(arguments, cause):
    with pytest.raises(mmreplay.SchemaError, match=cause):
        mmreplay.prefetch(*arguments)


def test_batches_follow_a_store_that_changes_under_the_thread(make, fill):
    buffer = make()
    ids = fill(buffer, 40)
    with mmreplay.prefetch(lambda: buffer.sample(200), depth=2) as batches:
        buffer.add_extras({"value": buffer.reward_space})
        buffer.resize(20), buffer.delete(ids[30:]), buffer.update(ids, {"reward": -ids})
        batch = [next(batches) for _ in range(3)][-1]  # up to `depth` were drawn before
    assert set(batch["id"]) == set(range(20, 30)) and (batch["reward"] == -batch["id"]).all()
    assert not batch["extras"]["value"].any()
