"""Several processes add to one store, each to a partition of its own."""

import multiprocessing
from contextlib import ExitStack

import numpy as np
import pytest
from actors import EPISODE_LENGTH, SPAN, Actor, add, assert_exact, look_on, step
from frequencies import assert_frequencies, draws
from gymnasium import spaces
from model import assert_same

import mmreplay

SHIFT = 48
COUNTS = (5, 0, 47, 130)  # added to four partitions that keep 100 each


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def uneven(make, tiny_files):
    """A store whose partitions are short, empty, half full and wrapped. No writer is left."""
    buffer = make(writers=4, capacity=400, alpha=1.0)
    with ExitStack() as stack:
        for number, count in enumerate(COUNTS):
            writer = stack.enter_context(mmreplay.open(buffer.path, "a"))
            writer.end_episode()  # which claims a partition
            add(writer, number, count)
    return buffer


def live_ids():
    return np.concatenate([number << SHIFT | np.arange(count)[-100:] for number, count in enumerate(COUNTS)])


def learn(buffer):
    """One round. Returns the actors whose steps it drew."""
    batch = buffer.sample(64, prioritized=True)
    assert_exact(batch)
    buffer.update_priorities(batch["id"], 2 + batch["action"])
    windows = buffer.sample(64, n_step=3, gamma=1.0, prioritized=True)
    length = abs(windows["next_obs"]) - windows["obs"]
    assert ((length >= 1) & (windows["obs"] % EPISODE_LENGTH + length <= EPISODE_LENGTH)).all()
    return set(batch["obs"] // SPAN)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_actors_add_while_a_learner_updates_and_others_look_on(make, stack, monkeypatch, method):
    monkeypatch.setattr("mmreplay.layout.planning.MAX_ROWS", 64)
    learner = make(writers=3, capacity=300, flush_seconds=0.02)
    actors = [stack.enter_context(Actor(learner.path, number, method)) for number in range(3)]
    assert {actor.advance(5).last_id >> SHIFT for actor in actors} == {0, 1, 2}
    look_on(stack.enter_context(mmreplay.open(learner.path)), 1)
    onlooker = multiprocessing.get_context(method).Process(target=look_on, args=(learner, 200), daemon=True)
    onlooker.start()
    seen = learn(learner)
    while onlooker.is_alive():
        seen |= learn(learner)
    assert (onlooker.exitcode, seen) == (0, {0, 1, 2})

    for actor in actors:
        actor.advance(100).stop()
    learn(learner)
    assert learner.total_added == sum(actor.last_id % (1 << SHIFT) + 1 for actor in actors)
    ids = learner.ids()
    priorities = learner.priorities(ids)
    assert len(ids) == 300 and len(set(priorities)) > 1
    learner.close()
    with mmreplay.open(learner.path) as reader:
        assert_same(reader.priorities(ids), priorities)
    assert mmreplay.verify(learner.path)["ok"]


def test_a_killed_actor_disturbs_nobody_and_its_replacement_takes_over(make, stack):
    learner = make(writers=2, flush_seconds=0.02)
    steady = stack.enter_context(Actor(learner.path, 0)).advance()
    victim = stack.enter_context(Actor(learner.path, 1))
    for number in range(2, 7):
        victim.advance(20)
        learn(learner)
        victim.kill()
        steady.advance(20)
        learn(learner)
        ids = learner.ids()
        newest = ids[-1]
        assert newest - victim.last_id in (0, 1)  # the kill may fall between an add and its acknowledgement
        learner.update_priorities([newest], [0.125])

        victim = stack.enter_context(Actor(learner.path, number)).advance()
        seam = learner.get([newest, newest + 1], n_step=2, gamma=1.0, fields=["obs", "next_obs", "t"])
        assert (seam["obs"][1], seam["t"][1]) == (number * SPAN, 0)
        assert abs(seam["next_obs"][0]) == seam["obs"][0] + 1
        assert learner.priorities([newest]) == 0.125
    steady.stop(), victim.stop()
    batch = learner.get(learner.ids())
    assert_exact(batch)
    assert (batch["obs"][: steady.last_id + 1] == np.arange(steady.last_id + 1)).all()
    assert mmreplay.verify(learner.path)["ok"]


def test_one_writer_too_many_is_refused_until_a_partition_is_free(make, stack):
    buffer = make(writers=2)
    _, second = (stack.enter_context(Actor(buffer.path, number)).advance() for number in range(2))
    with pytest.raises(mmreplay.LockedError, match="all its 2 writers"):
        buffer.add(*step(2, 0))
    second.stop()
    assert buffer.add(*step(2, 0)) == second.last_id + 1


def create_and_add(path, number, barrier):
    barrier.wait(60)
    box = spaces.Box(-(2**62), 2**62, (), np.int64)
    with mmreplay.create(path, box, spaces.Discrete(4), writers=barrier.parties, exist_ok=True) as buffer:
        add(buffer, number, 20)
        barrier.wait(60)  # so that nobody takes over a partition


def test_processes_that_race_to_create_a_store_share_one(make, tmp_path):
    add(make(), 0, 1)  # loads the kernels once for all
    fork = multiprocessing.get_context("fork")
    for attempt in range(5):
        path, barrier = tmp_path / str(attempt) / "runs" / "store", fork.Barrier(4)
        racers = [fork.Process(target=create_and_add, args=(path, n, barrier), daemon=True) for n in range(4)]
        for racer in racers:
            racer.start()
        for racer in racers:
            racer.join()
        assert [racer.exitcode for racer in racers] == [0] * 4
        with mmreplay.open(path) as buffer:
            obs = buffer.get(buffer.ids())["obs"].reshape(4, 20)
        assert sorted(obs.tolist()) == (np.arange(4)[:, None] * SPAN + np.arange(20)).tolist()
        assert mmreplay.verify(path)["ok"]


def test_each_partition_keeps_its_own_share_rounded_up(make, stack):
    busy = make(writers=3, capacity=10)
    idle = stack.enter_context(mmreplay.open(busy.path, "a"))
    add(busy, 0, 1), add(idle, 1, 3), add(busy, 0, 99, start=1)
    assert busy.ids().tolist() == [96, 97, 98, 99, *((1 << SHIFT) + np.arange(3))]
    assert (len(idle), idle.total_added, idle.capacity) == (7, 103, 10)


def test_uniform_draws_favour_no_partition(uneven):
    assert_same(uneven.ids(), live_ids())
    assert_frequencies(draws(uneven.sample, 256), live_ids())


def test_prioritized_draws_and_weights_span_the_partitions(uneven):
    ids = live_ids()
    priorities = np.random.default_rng(0).uniform(1, 3, len(ids)) * (4 - (ids >> SHIFT))
    uneven.update_priorities(ids, priorities)
    assert_frequencies(draws(uneven.sample, 256, prioritized=True), ids, priorities)
    batch = uneven.sample(256, prioritized=True, beta=1.0)
    drawn = priorities[np.searchsorted(ids, batch["id"])]
    np.testing.assert_allclose(batch["weight"], drawn.min() / drawn, rtol=1e-5)


def test_sequences_stay_in_their_partition_and_start_anywhere(uneven):
    ids = live_ids()
    sequences = draws(uneven.sample_sequences, 256, 4, boundary="cross", rounds=100)
    assert (np.diff(sequences) == 1).all()
    assert_frequencies(sequences[..., 0], ids[np.isin(ids + 3, ids)])


@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.int16])
def test_narrowed_ids_are_refused_where_they_would_lose_their_partition(uneven, make, fill, dtype):
    narrowed = np.array([2 << SHIFT | 1]).astype(dtype)  # as JAX makes them; this would be step 1 of another
    calls = [
        lambda buffer: buffer.update_priorities(narrowed, [7.0]),
        lambda buffer: buffer.priorities(narrowed),
        lambda buffer: buffer.get(narrowed),
        lambda buffer: buffer.shift(narrowed, 1),
        lambda buffer: buffer.trim(narrowed[0]),
        lambda buffer: buffer.set_episode_info(narrowed[0] - dtype(1), {}),
    ]
    alone = make()
    fill(alone, 3)
    for call in calls:
        with pytest.raises(mmreplay.SchemaError, match="64"):
            call(uneven)
        call(alone)
    assert uneven.priorities([0, 1]).tolist() == [1, 1]
    assert uneven.shift([2 << SHIFT], np.ones(1, dtype))[0] == 2 << SHIFT | 1  # offsets are no ids


def test_episodes_of_different_partitions_stay_apart(uneven):
    episodes = uneven.episodes
    table = episodes.table()
    assert table["id"].tolist() == [0, *(2 << SHIFT | np.arange(5)), *(3 << SHIFT | np.arange(3, 13))]
    assert table["length"].tolist() == [5, 10, 10, 10, 10, 7, *[10] * 10]
    assert_same(np.concatenate([episode.ids for episode in episodes]), live_ids())
    uneven.set_episode_info(2 << SHIFT, {"actor": 2})
    assert [episode.info for episode in episodes[:3]] == [{}, {"actor": 2}, {}]


@pytest.mark.parametrize("shuffle", [False, True])
def test_the_shards_of_an_epoch_hold_each_step_once(uneven, shuffle):
    batches = [batch for index in range(3) for batch in uneven.epoch(16, shuffle=shuffle, shard=(index, 3))]
    for batch in batches:
        assert_exact(batch)
    assert_same(np.sort(np.concatenate([batch["id"] for batch in batches])), live_ids())


def test_trim_touches_one_partition_and_clear_all(uneven):
    uneven.trim(2 << SHIFT | 40)
    assert np.bincount(uneven.ids() >> SHIFT).tolist() == [5, 0, 7, 100]
    uneven.clear()
    assert (len(uneven), uneven.total_added) == (0, sum(COUNTS))
    assert uneven.add(*step(0, 5)) == 5
    assert set(uneven.sample(32, prioritized=True)["id"]) == {5}


def test_clear_and_compact_refuse_beside_another_writer_and_change_nothing(uneven, stack):
    first, second = (stack.enter_context(mmreplay.open(uneven.path, "a")) for _ in range(2))
    first.end_episode(), second.end_episode(), first.close()
    for call in (uneven.clear, lambda: mmreplay.compact(uneven.path)):
        with pytest.raises(mmreplay.LockedError):
            call()
    assert_same(uneven.ids(), live_ids())


def test_compact_keeps_every_partitions_ids_priorities_and_infos(uneven):
    ids = live_ids()
    uneven.update_priorities(ids, np.arange(len(ids)))
    uneven.set_episode_info(3 << SHIFT | 12, "newest")
    before = uneven.get(ids, n_step=3, gamma=0.5)
    uneven.close()
    mmreplay.compact(uneven.path, "zstd")
    with mmreplay.open(uneven.path, "a") as buffer:
        assert_same(buffer.get(buffer.ids(), n_step=3, gamma=0.5), before)
        assert buffer.priorities(ids).tolist() == list(range(len(ids)))
        assert buffer.episodes[-1].info == "newest"
        assert buffer.add(*step(0, 5)) == 5
    assert mmreplay.verify(uneven.path)["ok"]
