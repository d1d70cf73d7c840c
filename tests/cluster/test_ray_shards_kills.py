"""Shards get SIGKILL, on a real cluster of two nodes."""

import copy
import os
import signal
import time

import numpy as np
import pytest
import ray
from gymnasium.spaces import Box
from ray_nodes import ray_nodes

import mmreplay
from mmreplay.buffer import engine_of
from mmreplay.ray import ShardedBuffer, ShardUnavailable

SPACES = Box(0, 1e9, (), np.float64), None


@pytest.fixture(scope="module")
def cluster():
    with ray_nodes() as cluster:
        yield cluster


@pytest.fixture(scope="module")
def shared(cluster, tmp_path_factory):
    path = tmp_path_factory.mktemp("shards")
    with ShardedBuffer(path, *SPACES, shards=2, flush_seconds=None) as buffer:
        buffer.checkpoint("empty")
        yield buffer


@pytest.fixture
def buffer(shared):
    shared.restore("empty")
    return shared


def inside(buffer, shard, function):
    return ray.get(buffer._shards.actors[shard].__ray_call__.remote(function))


def where(buffer, shard):
    len(buffer)  # which waits for a restart
    return inside(buffer, shard, lambda _: (os.getpid(), ray.get_runtime_context().get_node_id()))


def extend(buffer, first, end, stream):
    t = np.arange(first, end)
    return buffer.extend(t, None, t, t + 1, t < 0, t < 0, stream=stream)


def stored(buffer, stream):
    """The ids and observations of a stream, read from its shard's store."""
    with mmreplay.open(buffer.path / str(stream % 2)) as store:
        batch = store.get(store.ids(), fields=["id", "obs", "stream"])
    mine = batch["stream"] == stream
    return (batch["id"][mine] | stream % 2 << 48).tolist(), batch["obs"][mine].tolist()


def impatient(buffer, *, skips=False):
    other = copy.copy(buffer)
    other._shards.timeout, other._skips = 2, skips
    return other


@pytest.mark.parametrize(("landed", "rolls_back"), [(4, False), (10, False), (7, True)])
def test_a_batch_cut_short_by_a_kill_is_stored_once_whatever_others_add(buffer, landed, rolls_back):
    def arm(shard):
        engine = engine_of(shard._buffer)
        append = engine.append

        def die(rows):
            append(rows.part(slice(3)))
            shard._buffer.flush()
            append(rows.part(slice(3, landed)))
            if rolls_back:  # as after a power cut, nothing then vouches for the rows since the commit
                (shard._path / "journal" / "control").unlink()
            os.kill(os.getpid(), signal.SIGKILL)

        engine.append = die

    (pid, node), writer = where(buffer, 1), copy.copy(buffer)
    inside(buffer, 1, arm)
    with writer._outbox.lock:  # so that its own thread does not retry yet
        writer._shards.timeout = 0.3
        with pytest.raises(ShardUnavailable, match="shard 1"):
            extend(writer, 0, 10, 1)
        other_ids = extend(buffer, 100, 105, 3)
        writer._shards.timeout = 60
        ids = extend(writer, 0, 10, 1)
    assert stored(buffer, 1) == (ids.tolist(), list(range(10)))
    assert stored(buffer, 3) == (other_ids.tolist(), list(range(100, 105)))
    assert other_ids[0] == 1 << 48 | (3 if rolls_back else landed)
    assert where(buffer, 1)[0] != pid and where(buffer, 1)[1] == node


def test_a_killed_shard_has_its_committed_values_and_takes_the_update_that_was_under_way(buffer):
    ids = extend(buffer, 0, 4, 1)
    buffer.update(ids[:2], {"reward": [-1, -1]})
    buffer.flush()
    buffer.update(ids[1:3], {"reward": [-2, -2]})
    pid, _ = where(buffer, 1)
    inside(buffer, 1, lambda shard: setattr(shard._engine, "update", lambda *_: os.kill(pid, signal.SIGKILL)))
    assert buffer.update(ids[3:], {"reward": [-3]}) == 0 and where(buffer, 1)[0] != pid
    batch = buffer.sample(200)
    assert dict(zip(batch["obs"], batch["reward"], strict=True)) == {0: -1, 1: -1, 2: 2, 3: -3}


def test_writers_lose_and_repeat_nothing_while_shards_are_killed(buffer, tmp_path):
    @ray.remote
    def write(buffer, stream):
        count, ids = 0, {}
        while not (tmp_path / "stop").exists():
            for t in range(count, count + 30):
                buffer.add(t, None, t, t + 1, False, False, stream=stream)
            t = np.arange(count + 30, count + 50)
            ids[count + 30] = buffer.extend(t, None, t, t + 1, t < 0, t < 0, stream=stream)[0]
            count += 50
        return count, ids

    def wait_for_all():
        before = [len(stored(buffer, stream)[0]) for stream in range(3)]
        while any(len(stored(buffer, stream)[0]) < count + 100 for stream, count in enumerate(before)):
            assert not ray.get(ray.wait(tasks, timeout=0.2)[0])  # which shows a writer's error

    tasks = [write.remote(buffer, stream) for stream in range(3)]
    for shard in (0, 1):
        wait_for_all()
        os.kill(where(buffer, shard)[0], signal.SIGKILL)
        batch = buffer.sample(64)
        assert (batch["next_obs"] == batch["obs"] + 1).all()
    wait_for_all()
    (tmp_path / "stop").touch()
    for stream, (count, returned) in enumerate(ray.get(tasks)):
        ids, observations = stored(buffer, stream)
        assert observations == list(range(count))
        assert all(ids[t] == given for t, given in returned.items())


def test_a_stalled_shard_is_named_or_skipped_and_its_steps_wait(buffer):
    extend(buffer, 0, 10, 0), extend(buffer, 0, 30, 1)
    buffer.sample(4, prioritized=True)  # a first draw loads kernels, which could pass for a stall
    strict, lenient, pid = impatient(buffer), impatient(buffer, skips=True), where(buffer, 1)[0]
    os.kill(pid, signal.SIGSTOP)
    try:
        with pytest.raises(ShardUnavailable, match="shard 1") as caught:
            strict.sample(4)
        assert caught.value.shard == 1
        lenient.add(30, None, 0, 31, False, False, stream=1)
        assert len(lenient) == 10
        assert set(lenient.sample(200, prioritized=True)["id"]) == set(range(10))
        lenient.update_priorities([0], [5.0])
        with pytest.raises(ShardUnavailable):
            lenient.flush()
    finally:
        os.kill(pid, signal.SIGCONT)
    while len(lenient) < 41:
        time.sleep(0.05)
    assert stored(buffer, 1)[1] == list(range(31))
    assert buffer.priorities(extend(buffer, 31, 32, 1)).tolist() == [5]


def test_a_lost_node_is_an_error_that_counts_the_steps_it_strands(cluster, buffer):
    extend(buffer, 0, 10, 0), extend(buffer, 0, 30, 1)
    strict, buffer._skips = copy.copy(buffer), True
    cluster.remove_node(next(iter(cluster.worker_nodes)), allow_graceful=True)
    assert len(buffer) == 10
    strict._shards.timeout = buffer._shards.timeout = 2
    strict.add(30, None, 0, 31, False, False, stream=1)
    with pytest.raises(ShardUnavailable, match="shard 1") as caught:
        strict.close()
    assert "1 steps were not acknowledged" in caught.value.__notes__[-1]
