"""A sharded buffer on a real cluster of two nodes: what it stores, and what it draws."""

import json
import shutil
import time

import gymnasium
import numpy as np
import pytest
import ray
from footage import pictures
from frequencies import assert_frequencies
from gymnasium.spaces import Box, Discrete
from ray_nodes import ray_nodes
from released import samples

import mmreplay
from mmreplay.ray import ShardedBuffer, ShardUnavailable

SPACES = Box(0, 1e9, (), np.float64), Discrete(2)


@pytest.fixture(scope="module")
def cluster():
    with ray_nodes() as cluster:
        yield cluster


@pytest.fixture(scope="module")
def shared(cluster, tmp_path_factory):
    with ShardedBuffer(tmp_path_factory.mktemp("shards"), *SPACES, shards=2, capacity=399, seed=0) as buffer:
        buffer.checkpoint("empty")
        yield buffer


@pytest.fixture
def buffer(shared):
    shared.restore("empty")
    return shared


def episode(buffer, length, stream, **options):
    t = np.arange(length)
    return buffer.extend(t, t % 2, t, t + 1, t == length - 1, t < 0, stream=stream, **options)


def test_shards_lie_on_different_nodes(buffer):
    def node(_):
        return ray.get_runtime_context().get_node_id()

    assert len({ray.get(actor.__ray_call__.remote(node)) for actor in buffer._shards.actors}) == 2


def test_update_reaches_the_shards_of_its_ids_and_the_other_changes_are_refused(buffer, monkeypatch):
    monkeypatch.setattr("mmreplay.ray.sharded.buffer.BATCH_BYTES", 30)
    gone, first, second = episode(buffer, 200, 0), episode(buffer, 200, 0), episode(buffer, 3, 1)
    ids = np.array([[first[0], second[1], -1, gone[5]], [second[1], 2 << 48, first[7], first[0]]])
    rewards = -np.arange(8.0).reshape(2, 4) - 1
    assert buffer.update(ids, {"reward": rewards, "action": np.ones((2, 4), int)}) == 2
    assert buffer.update([], {"reward": []}) == 0
    for values, message in ({"obs": rewards}, "obs cannot"), ({"reward": rewards[0]}, "reward has shape"):
        with pytest.raises(mmreplay.SchemaError, match=message):
            buffer.update(ids, values)
    for call, argument in ("delete", first), ("resize", 9), ("add_extras", {}), ("drop_extras", []):
        with pytest.raises(mmreplay.SchemaError, match=f"has no {call};"):
            getattr(buffer, call)(argument)
    for call in lambda: buffer.select(newest=1), lambda: buffer.split(0.5):
        with pytest.raises(mmreplay.SchemaError, match="has no s"):
            call()
    batch = buffer.sample(5000)
    is_new = batch["reward"] != batch["obs"]
    changed = dict(zip(batch["id"][is_new], batch["reward"][is_new], strict=True))
    assert changed == {first[0]: -8, second[1]: -5, first[7]: -7} and batch["action"][is_new].all()


def test_shards_store_jpeg(cluster, tmp_path):
    frames, t = pictures(11), np.arange(10)
    with ShardedBuffer(
        tmp_path, Box(0, 255, frames.shape[1:], np.uint8), SPACES[1], shards=1, compression="jpeg"
    ) as buffer:
        buffer.extend(frames[:-1], t % 2, t, frames[1:], t == 9, t < 0)
        buffer.flush()
        batch = buffer.sample(8)
    assert 0 < np.abs(batch["next_obs"].astype(int) - frames[batch["reward"].astype(int) + 1]).mean() < 5


def test_ids_and_episodes_name_their_shard_and_streams_come_back(buffer):
    t = np.arange(4)
    ids = buffer.add_vector(t, t % 2, t, t + 1, t < 0, t < 0, streams=[7, 2, 5, 4], mask=t < 3)
    assert ids.tolist() == [1 << 48, 0, 1 << 48 | 1, -1]
    batch = buffer.sample(64, fields=["obs", "id", "episode", "stream"])
    rows = batch["obs"].astype(int)
    assert set(rows) == {0, 1, 2}
    assert batch["id"].tolist() == batch["episode"].tolist() == ids[rows].tolist()
    assert batch["stream"].tolist() == np.array([7, 2, 5])[rows].tolist()
    assert all(array.flags.writeable and array.flags.owndata for array in batch.values())
    assert buffer.sample(64, fields=list(batch), out=batch) is batch


def test_windows_clamp_to_the_episode_on_its_shard(buffer):
    episode(buffer, 5, 0), episode(buffer, 5, 1)
    offsets = np.array([-1, 0, 3])
    batch = buffer.sample(64, fields=["t", "stream"], windows={"obs": offsets, "id": offsets})
    wanted = batch["t"][:, None] + offsets
    assert batch["obs"].tolist() == wanted.clip(0, 4).tolist()
    assert batch["id"].tolist() == (batch["stream"][:, None] << 48 | wanted.clip(0, 4)).tolist()
    assert batch["valid"]["obs"].tolist() == (wanted == wanted.clip(0, 4)).tolist()


def test_each_shard_keeps_its_share_of_the_capacity(buffer):
    gone = episode(buffer, 250, 1)[:50]
    assert (len(buffer), buffer.total_added) == (200, 250)
    assert buffer.update_priorities([*gone, -1, -5, 2 << 48, 1 << 48 | 60], np.ones(54)) == 52


def test_add_checks_at_once_and_keeps_a_copy(buffer):
    with pytest.raises(mmreplay.SchemaError, match="obs has shape"):
        buffer.add([1, 2], 0, 0, 1, False, False)
    obs = np.zeros(())
    for t in range(5):
        obs[...] = t
        buffer.add(obs, 0, t, None if t == 4 else t + 1, False, False, priority=0.5 if t == 2 else None)
    assert len(buffer) == 5
    batch = buffer.sample(100)
    assert set(batch["id"]) == {0, 1, 2, 3}
    assert batch["obs"].tolist() == batch["id"].tolist() == (batch["next_obs"] - 1).tolist()
    assert buffer.priorities(np.arange(5)).tolist() == [1, 1, 0.5, 1, 1]


def test_draws_are_exact_over_uneven_shards(buffer):
    ids = np.concatenate([episode(buffer, 60, 0), *(episode(buffer, n, 1) for n in (2, 2, 2, 2, 6))])
    assert_frequencies([buffer.sample(256)["id"] for _ in range(20)], ids)
    for factor in (20, 0.2):  # the masses that the handle remembers are then far off
        priorities = np.random.default_rng(0).uniform(1, 3, 74) * np.where(ids >> 48, factor, 1)
        buffer.update_priorities(ids, priorities)
        batch, masses = buffer.sample(5000, prioritized=True, beta=1), (priorities + 1e-6) ** 0.6
        assert_frequencies(batch["id"], ids, masses)
        weights = 1 / masses[ids.searchsorted(batch["id"])]
        np.testing.assert_allclose(batch["weight"], weights / weights.max(), rtol=1e-6)
    starts = [*ids[:58], *ids[68:72]]
    assert_frequencies([buffer.sample_sequences(256, 3)["id"][:, 0] for _ in range(20)], starts)


def test_a_new_step_gets_the_largest_priority_of_any_shard(buffer):
    first, before = episode(buffer, 1, 0), episode(buffer, 1, 1)
    buffer.update_priorities(first, [7.0])
    after = episode(buffer, 1, 1)
    buffer.add(0, 0, 0, 1, True, False, stream=1, priority=9.0)
    last = episode(buffer, 1, 0)
    assert buffer.priorities(np.concatenate([before, after, last])).tolist() == [1, 7, 9]
    buffer.restore("empty")
    assert buffer.priorities(episode(buffer, 1, 1)).tolist() == [1]


def test_a_restore_repeats_the_same_batches(buffer):
    ids = np.append(episode(buffer, 30, 0), episode(buffer, 9, 1))
    buffer.update_priorities(ids, np.arange(39.0))
    buffer.checkpoint("kept")
    expected = buffer.sample(32, n_step=3, gamma=0.5, prioritized=True)
    with pytest.raises(FileExistsError):
        buffer.checkpoint("kept")
    episode(buffer, 50, 1, priority=100)
    buffer.restore("kept")
    np.testing.assert_equal(buffer.sample(32, n_step=3, gamma=0.5, prioritized=True), expected)
    buffer.delete_checkpoint("kept")
    assert buffer.checkpoints == ["empty"]


def test_tasks_write_without_a_flush_and_draw_their_own_batches(buffer):
    @ray.remote
    def play(buffer, stream):
        drawn = buffer.sample(32)["id"].tolist()
        for t in range(20):
            buffer.add(t, 0, 0, t + 1, False, False, stream=stream)
        if stream == 2:
            buffer.close()
        return tuple(drawn)

    episode(buffer, 100, 0)
    assert len(set(ray.get([play.remote(buffer, stream) for stream in (1, 2, 3)]))) == 3
    assert len(buffer) == 160


def test_queued_steps_arrive_from_an_idle_handle(buffer):
    buffer.add(0, 0, 0, 1, False, False, stream=1)
    with mmreplay.open(buffer.path / "1") as store:
        while not len(store):
            time.sleep(0.01)
        assert store.get([0])["next_obs"].tolist() == [1]


def test_atari_steps_come_back_after_a_resume_and_a_lost_store_is_noticed(cluster, tmp_path, atari_play):
    *spaces, steps = atari_play
    with ShardedBuffer(tmp_path, *spaces, shards=2) as buffer:
        for step in steps:
            buffer.add(*step, stream=0)
        buffer.extend(*(np.array(column) for column in zip(*steps, strict=True)), stream=1)
    with pytest.raises(ValueError, match="closed"):
        len(buffer)
    with pytest.raises(FileExistsError):
        ShardedBuffer(tmp_path, *spaces, shards=2)
    with pytest.raises(mmreplay.SchemaError, match="shards is 2"):
        ShardedBuffer(tmp_path, *spaces, shards=3, exist_ok=True)
    with ShardedBuffer(tmp_path, *spaces, shards=2, exist_ok=True) as buffer:
        assert len(buffer) == 1200
        for size in (32, 32, 256, 256):
            batch = buffer.sample(size)
            for position, key in enumerate(
                ["obs", "action", "reward", "next_obs", "terminated", "truncated"]
            ):
                assert np.array_equal(batch[key], [steps[t][position] for t in batch["id"] % (1 << 48)])
    with mmreplay.open(tmp_path / "1", "a") as store:
        store.add_extras({"value": SPACES[0]})
    with pytest.raises(mmreplay.SchemaError, match="differ in their extras"):
        ShardedBuffer(tmp_path, *spaces, shards=2, exist_ok=True)
    shutil.rmtree(tmp_path / "1")
    with pytest.raises(ShardUnavailable, match="shard 1 .* no node"):
        ShardedBuffer(tmp_path, *spaces, shards=2, exist_ok=True)


def test_the_shards_of_the_first_release_resume(cluster, tmp_path):
    def steps(stream, numbers):
        rows = [samples.step(samples.STACK, number, stream) for number in numbers]
        return [np.array(column) for column in zip(*rows, strict=True)]

    path, second = samples.unpack("sharded", tmp_path), 1 << 48
    mark = (path / "0.json").read_text()
    with pytest.raises(mmreplay.SchemaError, match="shards is 2"):
        ShardedBuffer(path, samples.STACK, Discrete(5), shards=3, exist_ok=True)
    with ShardedBuffer(path, samples.STACK, Discrete(5), shards=2, exist_ok=True) as buffer:
        assert json.loads((path / "1.json").read_text())["buffer"] == json.loads(mark)["buffer"]
        # The writer of the sample repeats its last batch, which only `1.adds` can tell from a new one.
        buffer._outbox._client, buffer._outbox._batches_made = "sample", 3
        assert (buffer.extend(*steps(1, range(7, 20)), stream=1) - second).tolist() == [*range(7, 20)]
        assert buffer.extend(*steps(1, [20]), stream=1).tolist() == [second + 20]
        assert buffer.priorities([2, 3, second + 19, second + 20]).tolist() == [1, 9.5, 1, 9.5]
        batch = buffer.sample(1000)
        ids = np.unique(batch["id"])
        assert ids.tolist() == [*range(10), *range(second, second + 21)]
        keys = "obs", "action", "reward", "next_obs", "terminated", "truncated"
        for key, *columns in zip(keys, steps(0, range(10)), steps(1, range(21)), strict=True):
            np.testing.assert_array_equal(batch[key], np.concatenate(columns)[ids.searchsorted(batch["id"])])
        buffer.restore("seven")
        assert len(buffer) == 14


def test_actors_play_cartpole_as_in_the_manual(cluster, tmp_path):
    @ray.remote
    def play(buffer, stream):
        env = gymnasium.make("CartPole-v1")
        obs, _ = env.reset()
        for _ in range(500):
            action = env.action_space.sample()
            next_obs, reward, terminated, truncated, _ = env.step(action)
            buffer.add(obs, action, reward, next_obs, terminated, truncated, stream=stream)
            obs = env.reset()[0] if terminated or truncated else next_obs
        buffer.flush()

    env = gymnasium.make("CartPole-v1")
    with ShardedBuffer(tmp_path, env.observation_space, env.action_space, shards=2) as buffer:
        ray.get([play.remote(buffer, stream) for stream in range(2)])
        batch = buffer.sample(256, prioritized=True)
        assert (len(buffer), buffer.update_priorities(batch["id"], abs(batch["reward"]))) == (1000, 0)
    for shard in "01":
        with mmreplay.open(tmp_path / shard) as store:
            assert "cut" not in store.episodes.table()["ending"][:-1]
