"""Statistics, returns-to-go, mixing and hindsight goals, each against a slow and obvious twin."""

import pickle
import statistics as exact
import tracemalloc
from collections import Counter

import numpy as np
import pytest
from gymnasium import spaces

import mmreplay
from mmreplay import NotEnoughData, SchemaError
from mmreplay.offline import hindsight, mix, returns_to_go
from mmreplay.training.moments import Moments, statistics


def box(*shape, dtype=np.float64):
    return spaces.Box(-np.inf, np.inf, shape, dtype)


def store_rows(make, rows):
    buffer, no = (
        make(box(*rows.shape[1:], dtype=rows.dtype), None, reward_space=None),
        np.zeros(len(rows), bool),
    )
    buffer.extend(rows, None, None, None, no, no)
    return buffer


# Statistics


def test_statistics_equal_exact_arithmetic_on_awkward_columns(make, monkeypatch):
    monkeypatch.setattr("mmreplay.training.moments._PIECE_VALUES", 300)
    noise = np.random.default_rng(0).normal(size=(500, 8))
    rows = noise * [1, 1, 1e300, 1e-300, 0, 1, 1, 1] + [0, 1e9, 0, 0, 0.1, 0, 0, 0]
    rows[:, 5] *= np.logspace(-200, 200, 500)
    rows[:100, 6], rows[200, 6], rows[300, 6], rows[:, 7] = np.nan, np.inf, -np.inf, np.nan
    with np.errstate(over="raise", invalid="raise", divide="raise"):
        found = statistics(store_rows(make, rows))["obs"]
    for column in range(7):
        values = [value for value in rows[:, column].tolist() if np.isfinite(value)]
        assert found.mean[column] == pytest.approx(exact.mean(values), rel=1e-12, abs=0)
        assert found.std[column] == pytest.approx(exact.pstdev(values), rel=1e-7, abs=0)
        assert (found.min[column], found.max[column]) == (min(values), max(values))
    assert found.count.tolist() == [500] * 6 + [398, 0]
    assert found.non_finite.tolist() == [0] * 6 + [102, 500]
    assert np.isnan([found.mean[7], found.std[7], found.min[7], found.max[7]]).all()


def test_statistics_nest_like_a_batch_without_text_or_unknown_next_obs(make):
    space = spaces.Dict({"a/b": spaces.Tuple([spaces.Text(5), spaces.Discrete(9)]), "task": spaces.Text(5)})
    buffer = make(space, extras={"note": spaces.Text(3)}, capacity=3)
    assert statistics(buffer)["reward"].count == 0
    for i in range(1, 5):
        obs, next_obs = ({"a/b": ("x", value), "task": "go"} for value in (i, i + 1))
        buffer.add(obs, 1, i, next_obs, i == 4, False, has_next_obs=i < 4, extras={"note": ""})
    found = statistics(buffer)
    assert list(found) == ["obs", "action", "reward", "next_obs", "terminated", "truncated"]
    assert list(found["obs"]) == ["a/b"] and found["obs"]["a/b"][0] is None
    assert found["obs"]["a/b"][1].mean == 3 and found["terminated"].mean == pytest.approx(1 / 3)
    following = found["next_obs"]["a/b"][1]
    assert (following.min, following.count, following.non_finite) == (3, 2, 0)
    assert list(statistics(buffer, fields=["reward", "t"])) == ["reward", "t"]
    assert statistics(buffer, fields=["obs/task"]) == {}
    with pytest.raises(SchemaError, match="nonsense"):
        statistics(buffer, fields=["nonsense"])


def test_statistics_of_real_frames_take_less_memory_than_the_frames(make, atari_play):
    observation_space, action_space, steps = atari_play
    buffer = make(observation_space, action_space)
    for step in steps:
        buffer.add(*step)
    frames = np.stack([step[0] for step in steps])
    statistics(buffer, fields=["reward"])  # loads the kernels
    tracemalloc.start()
    found = statistics(buffer, fields=["obs"])["obs"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < frames.nbytes
    np.testing.assert_allclose(found.mean, frames.mean(0), rtol=1e-12)
    np.testing.assert_allclose(found.std, frames.std(0), rtol=1e-10)
    np.testing.assert_array_equal(found.max, frames.max(0))


@pytest.mark.parametrize("dtype", [np.uint8, np.float32, np.int16, bool])
@pytest.mark.parametrize(
    ("shape", "axes"), [((40, 48, 3), (1, 2)), ((2, 3, 16, 20), (3, 4)), ((16, 20, 20), (2, 3)), ((5,), ())]
)
def test_per_channel_statistics_equal_numpys_over_all_pixels(make, dtype, shape, axes):
    rng, fractions = np.random.default_rng(0), [0, 0.01, 0.5, 1]
    rows = (rng.integers(0, 4, (8, *shape)) * rng.integers(0, 85, shape)).astype(dtype)
    rows[..., 0] = 7
    buffer = make(spaces.Box(0, 1, shape, dtype), None, reward_space=None)
    buffer.extend(rows, None, None, None, np.zeros(8, bool), np.zeros(8, bool))
    found = statistics(buffer, fields=["obs"], quantiles=fractions, per_channel=True)["obs"]
    for name in ("mean", "std", "min", "max"):
        expected = getattr(np, name)(rows.astype(float), (0, *axes), keepdims=True)[0]
        np.testing.assert_allclose(getattr(found, name), expected, rtol=1e-12, strict=True)
    expected = np.quantile(rows.astype(float), fractions, (0, *axes), keepdims=True)[:, 0]
    np.testing.assert_allclose(found.quantiles, expected, rtol=1e-12, strict=True)
    assert found.count.sum() == rows.size and not found.non_finite.any()


def test_pooled_pixels_leave_out_what_is_not_finite(make):
    rows = np.random.default_rng(0).normal(size=(4, 16, 16, 3)) * [1, 1e300, 1]
    rows[:, :3], rows[0, 5, 5], rows[..., 2] = np.nan, np.inf, np.nan
    with np.errstate(over="raise", invalid="raise", divide="raise"):
        found = statistics(store_rows(make, rows), quantiles=[0.5], per_channel=True)["obs"]
    for channel in range(2):
        values = rows[..., channel][np.isfinite(rows[..., channel])].tolist()
        figures = [figure.ravel()[channel] for figure in (found.mean, found.std, found.quantiles)]
        assert figures == pytest.approx([exact.mean(values), exact.pstdev(values), exact.median(values)])
    assert found.non_finite.ravel().tolist() == [193, 193, 1024] and np.isnan(found.quantiles[..., 2]).all()


@pytest.mark.parametrize("piece", [1_001, 70_000])
def test_quantiles_are_within_a_thousandth_in_rank_in_bounded_memory(piece):
    count, rng, fractions = 700_000, np.random.default_rng(0), np.linspace(0, 1, 201)
    rising = np.arange(count, dtype=float)
    rare = np.where(rng.random(count) < 0.03, rng.standard_cauchy(count), np.nan)
    rows = np.stack([rising, -rising, rng.permutation(rising), rising % 2**14 + rising / count, rare], 1)
    moments = Moments((5,), fractions)
    tracemalloc.start()
    for start in range(0, count, piece):
        moments.add(rows[start : start + piece])
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < rows.nbytes / 8
    for column, found in zip(rows.T, moments.result().quantiles.T, strict=True):
        values = np.sort(column[np.isfinite(column)])
        np.testing.assert_allclose(values.searchsorted(found) / len(values), fractions, atol=0.001)
        assert (found[0], found[-1]) == (values[0], values[-1])


def test_sums_of_many_bytes_do_not_overflow():
    moments, rows = Moments(()), np.r_[np.full(200_000, 255, np.uint8), np.uint8(254)]
    moments.add(rows)
    assert (moments.result().mean, moments.result().std) == pytest.approx(
        (rows.mean(), rows.std()), rel=1e-12
    )


def test_quantiles_that_are_wrong_or_too_many_are_refused(make):
    buffer = make(spaces.Box(0, 255, (480, 640, 3), np.uint8))
    for quantiles, cause in (
        ([0.5], "mostly for obs; give per_channel"),
        ([99], "from 0 to 1"),
        (0.5, "a list"),
    ):
        with pytest.raises(SchemaError, match=cause):
            statistics(buffer, quantiles=quantiles)
    found = statistics(buffer, quantiles=[0.5], per_channel=True)["obs"]
    assert found.quantiles.shape == (1, 1, 1, 3) and np.isnan(found.quantiles).all()


def test_statistics_that_were_pickled_without_quantiles_load(make):
    found = statistics(store_rows(make, np.arange(3.0)))["obs"]
    del vars(found)["quantiles"]
    loaded = pickle.loads(pickle.dumps(found))
    assert (loaded.mean, loaded.quantiles) == (1, None)


# Returns-to-go


def play_unevenly(buffers, rng, count):
    """Random streams take turns, with every kind of ending. An episode has (id, reward, terminated)s."""
    episodes, playing = [], {}
    for _ in range(count):
        key = writer, stream = int(rng.integers(len(buffers))), int(rng.integers(3))
        if key not in playing:
            episodes.append(playing.setdefault(key, []))
        reward, terminated, ending = float(np.float32(rng.normal())), rng.random() < 0.03, rng.random()
        is_last = ending < 0.02 or (terminated and ending < 0.5)  # AntMaze goes on after a terminal
        step = buffers[writer].add(
            0, 0, reward, None, terminated, is_last and not terminated, is_last=is_last, stream=stream
        )
        playing[key].append((step, reward, terminated))
        if is_last or ending > 0.99:
            buffers[writer].end_episode(stream)
            del playing[key]
    return episodes


@pytest.mark.parametrize("gamma", [1, 0.9, 0])
def test_returns_to_go_equal_a_backward_loop(make, monkeypatch, gamma):
    monkeypatch.setattr("mmreplay.training.returns._PIECE_STEPS", 50)
    rng, buffer, expected = np.random.default_rng(1), make(capacity=1000, writers=2), {}
    with mmreplay.open(buffer.path, "a") as other:
        episodes = play_unevenly([buffer, other], rng, 1500)
    for episode in episodes:
        later = 0
        for step, reward, terminated in reversed(episode):
            later = expected[step] = reward + (0 if terminated else gamma * later)
    live = buffer.ids()
    for ids in (live, rng.choice(live, (7, 40)), rng.choice(live, 5), live[3], live[:0], [int(live[-1])] * 2):
        found = returns_to_go(buffer, ids, gamma=gamma)
        assert found.shape == np.shape(ids) and found.dtype == np.float64
        np.testing.assert_allclose(found.ravel(), [expected[i] for i in np.ravel(ids)], atol=1e-12)
    windows = buffer.get(live, n_step=10_000, gamma=gamma)
    np.testing.assert_allclose(returns_to_go(buffer, live, gamma=gamma), windows["reward"], atol=1e-5)
    with pytest.raises(KeyError, match="evicted"):
        returns_to_go(buffer, [0])


def test_returns_to_go_nest_like_the_reward_and_keep_a_nan_behind_its_terminal(make):
    buffer = make(reward_space=spaces.Dict([("z", box(2)), ("a", spaces.Discrete(9))]))
    for i, value in enumerate([1, 2, 4, np.nan]):
        buffer.add(i, 0, {"z": [value, -value], "a": i}, i + 1, i == 1, False, is_last=False)
    for ids in ([0], [0, 2]):
        found = returns_to_go(buffer, ids, gamma=0.5)
        assert found["z"][0].tolist() == [2, -2] and found["a"][0] == 0.5
    assert np.isnan(found["z"][1]).all() and found["a"][1] == 3.5


@pytest.mark.parametrize("every", [1, 5_000])
def test_returns_to_go_read_each_reward_of_a_long_episode_once(make, fill, monkeypatch, every):
    buffer, work = make(), Counter()
    ids = fill(buffer, 100_000)[::every]
    get, shift = buffer.get, buffer.shift

    def counting_get(ids, fields):
        work.update(calls=1, rewards=np.size(ids) * ("reward" in fields))
        return get(ids, fields=fields)

    def counting_shift(ids, offsets):
        moved, valid = shift(ids, offsets)
        work.update(calls=1, distance=int((moved - ids).sum()))
        return moved, valid

    monkeypatch.setattr(buffer, "get", counting_get)
    monkeypatch.setattr(buffer, "shift", counting_shift)
    np.testing.assert_array_equal(
        returns_to_go(buffer, ids), np.arange(100_000)[::-1].cumsum()[::-1][::every]
    )
    assert work["rewards"] == 100_000 and work["distance"] < 1_000_000 and work["calls"] < 100


def test_returns_to_go_stop_where_a_repair_took_steps_out(make, fill, tiny_files):
    buffer = make()
    fill(buffer, 40)
    buffer.close()
    (buffer.path / "0/reward/c.3").write_bytes(b"")
    assert mmreplay.verify(buffer.path, repair=True)["lost"] == [[12, 16]]
    with mmreplay.open(buffer.path) as repaired:
        for ids in (repaired.ids(), [0, 30], [1, 18], [2]):
            windows = repaired.get(ids, n_step=100, gamma=1)
            np.testing.assert_array_equal(returns_to_go(repaired, ids), windows["reward"])


def test_returns_to_go_need_rewards_and_a_discount(make):
    with pytest.raises(SchemaError, match="no rewards"):
        returns_to_go(make(reward_space=None), [])
    with pytest.raises(SchemaError, match="gamma"):
        returns_to_go(make(), [], gamma=1.5)


# Mixing


@pytest.fixture
def stores(make, fill):
    """A step's reward is its id, and its extra is its store's number."""
    buffers = [make(extras={"store": spaces.Discrete(3)}) for _ in range(3)]
    for number, buffer in enumerate(buffers):
        count = 10 ** (number + 1)
        fill(buffer, count, 10, extras={"store": np.full(count, number)})
    return buffers


@pytest.mark.parametrize(
    ("size", "shares", "counts"),
    [(10, [0.1, 0.2, 0.7], [1, 2, 7]), (256, [1, 0, 1], [128, 0, 128]), (9, None, [3, 3, 3])],
)
def test_a_mix_has_exact_shares_and_names_each_rows_store(stores, size, shares, counts):
    batch = mix(stores, size, shares)
    assert np.bincount(batch["source"], minlength=3).tolist() == counts
    np.testing.assert_array_equal(batch["source"], batch["extras"]["store"])
    np.testing.assert_array_equal(batch["id"], batch["reward"])


@pytest.mark.parametrize(("size", "shares"), [(8, [1, 1, 1]), (8, [98, 1, 1]), (1, [1, 0, 3])])
def test_a_mix_has_its_shares_in_the_long_run_however_small(stores, size, shares):
    batches = [mix(stores, size, shares, fields=["extras"]) for _ in range(1000)]
    assert all((batch["source"] == batch["extras"]["store"]).all() for batch in batches)
    counts = np.array([np.bincount(batch["source"], minlength=3) for batch in batches])
    due = size * np.array(shares) / sum(shares)
    assert (counts.sum(1) == size).all() and (abs(counts - due) < 1).all()
    assert (abs(counts.mean(0) - due) <= 4 * np.sqrt(due % 1 * (1 - due % 1) / 1000)).all()


def test_the_counts_of_a_mix_follow_the_first_buffers_seed(stores):
    def sources(seed):
        with mmreplay.open(stores[0].path, seed=seed) as first:
            return [int(mix([first.sample, stores[1]], 1)["source"][0]) for _ in range(40)]

    assert sources(1) == sources(1) != sources(2)


def test_slices_of_a_mix_keep_its_shares_and_priorities_find_their_way_back(stores):
    batch = mix(stores[:2], 80, [1, 3], prioritized=True, n_step=2, gamma=0.5)
    assert (batch["source"].reshape(10, 8).sum(1) == 6).all() and batch["weight"].shape == (80,)
    for number, buffer in enumerate(stores[:2]):
        ids = batch["id"][batch["source"] == number]
        assert buffer.update_priorities(ids, np.full(len(ids), 5.0)) == 0


def test_a_mix_takes_any_sampler_and_follows_its_rng(stores):
    samplers = [buffer.sample_sequences for buffer in stores]
    first, second = (mix(samplers, 6, length=4, rng=np.random.default_rng(0)) for _ in range(2))
    assert first["obs"].shape == (6, 4) and (first["extras"]["store"] == first["source"][:, None]).all()
    np.testing.assert_array_equal(first["id"], second["id"])


def test_a_mix_widens_floats_but_refuses_stores_that_differ(make, fill, stores):
    wide, floats = make(reward_space=box()), make(box())
    wide.add(0, 0, 0.1, 1, False, False)
    fill(floats, 3)
    assert mix([stores[0], wide], 2, fields=["reward"])["reward"].tolist()[1] == 0.1
    assert mix([stores[0], wide], 2, [1, 1e-9], fields=["reward"])["reward"].dtype == np.float64
    with pytest.raises(SchemaError, match="extras/store.*fields="):
        mix([wide, stores[0]], 2)
    with pytest.raises(SchemaError, match="obs is int64.*float64"):
        mix([wide, floats], 2)
    with pytest.raises(NotEnoughData):
        mix([wide, make()], 2)
    with pytest.raises(SchemaError, match="source 1 gave obs of shape"):
        mix([wide, lambda count: wide.sample(count + 1)], 2)


@pytest.mark.parametrize(
    ("shares", "cause"),
    [([1, 1], "each of the 3"), ([0, 0, 0], "all be 0"), ([1, -1, 1], "share")],
)
def test_a_mix_refuses_shares_that_it_cannot_keep(stores, shares, cause):
    with pytest.raises(SchemaError, match=cause):
        mix(stores, 8, shares)


# Hindsight


def reached(achieved, desired, batch):
    return (achieved == desired).all(-1)


def goal_store(make, *, capacity=None, unknown=(), streams=1):
    """Two episodes of 10 steps for each stream. A position is (episode, t), and the goal is (-1, -1)."""
    space = spaces.Dict({"achieved_goal": box(2), "desired_goal": box(2, dtype=np.float32)})
    buffer = make(space, capacity=capacity)
    for turn, t, stream in np.ndindex(2, 10, streams):
        episode = turn * streams + stream
        obs, next_obs = ({"achieved_goal": [episode, at], "desired_goal": [-1, -1]} for at in (t, t + 1))
        buffer.add(obs, 0, -5, next_obs, t == 9, False, has_next_obs=t not in unknown, stream=stream)
    return buffer


@pytest.mark.parametrize("unknown", [(), (9,), (4, 8, 9)])
@pytest.mark.parametrize("streams", [1, 2])
def test_hindsight_goals_are_uniform_over_the_known_future_of_the_same_episode(make, unknown, streams):
    buffer = goal_store(make, capacity=15 * streams, unknown=unknown, streams=streams)
    ids = np.repeat(buffer.ids()[:, None], 2_000, 1)
    options = {"terminated": "stored", "probability": 1, "rng": np.random.default_rng(0)}
    future = hindsight(buffer, ids, reached, **options)
    final = hindsight(buffer, ids[:, 0], reached, strategy="final", **options)
    np.testing.assert_array_equal(future["terminated"], buffer.get(ids)["terminated"])
    for row, (episode, t) in enumerate(final["obs"]["achieved_goal"].astype(int)):
        goals = future["obs"]["desired_goal"][row]
        if t in unknown:
            assert (goals == -1).all() and (future["reward"][row] == -5).all()
            assert not future["relabelled"][row].any() and not final["relabelled"][row]
            continue
        known = [later + 1 for later in range(t, 10) if later not in unknown]
        times, counts = np.unique(goals[:, 1], return_counts=True)
        assert (goals[:, 0] == episode).all() and times.tolist() == known
        np.testing.assert_allclose(counts, 2_000 / len(known), rtol=0.3)
        np.testing.assert_array_equal(future["next_obs"]["desired_goal"][row], goals)
        np.testing.assert_array_equal(future["reward"][row], goals[:, 1] == t + 1)
        assert final["obs"]["desired_goal"][row].tolist() == [episode, known[-1]]


def test_hindsight_changes_only_its_share_of_rows_and_never_the_store(make):
    buffer = goal_store(make)
    ids = buffer.sample(4_000)["id"]
    batch = hindsight(buffer, ids, reached, terminated=reached, rng=np.random.default_rng(0))
    chosen, stored = batch["relabelled"], buffer.get(ids)
    assert chosen.mean() == pytest.approx(0.8, abs=0.03) and (stored["reward"] == -5).all()
    assert (batch["obs"]["desired_goal"][~chosen] == -1).all() and (batch["reward"][~chosen] == -5).all()
    np.testing.assert_array_equal(
        batch["terminated"], np.where(chosen, batch["reward"], stored["terminated"])
    )
    assert batch["reward"].dtype == batch["obs"]["desired_goal"].dtype == np.float32
    assert hindsight(buffer, 3, reached, terminated=reached, probability=1)["relabelled"].shape == ()
    assert not hindsight(buffer, ids, reached, terminated=reached, probability=0)["relabelled"].any()


def test_an_ending_that_the_new_goal_undoes_becomes_a_truncation(make):
    def never(achieved, desired, batch):
        return np.zeros(len(batch["id"]), bool)

    batch = hindsight(goal_store(make), [8, 9], reached, terminated=never, probability=1)
    assert batch["terminated"].tolist() == [False, False] and batch["truncated"].tolist() == [False, True]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"reward": lambda achieved, desired, batch: 0.0}, "result of reward"),
        ({"terminated": lambda achieved, desired, batch: achieved}, "result of terminated"),
        ({"terminated": None}, "stored"),
        ({"achieved": "position"}, "achieved_goal.*position"),
        ({"strategy": "episode"}, "future"),
        ({"strategy": "geometric"}, "needs gamma"),
        ({"gamma": 0.9}, "no other takes it"),
        ({"reward": None}, "must be a function"),
        ({"probability": 4}, "probability"),
        ({"rng": 0}, "Generator"),
    ],
)
def test_hindsight_names_what_is_wrong(make, change, cause):
    options = {"reward": reached, "terminated": "stored", "probability": 1, **change}
    with pytest.raises(SchemaError, match=cause):
        hindsight(goal_store(make), [1, 2, 3], **options)


def plain_store(make, *, streams=1, unknown=()):
    """As OGBench's, without rewards: two episodes of 10 steps for each stream. An obs is (episode, t)."""
    buffer = make(box(2), reward_space=None)
    for turn, t, stream in np.ndindex(2, 10, streams):
        obs = np.array([turn * streams + stream, t])
        buffer.add(obs, 0, None, obs + [0, 1], False, t == 9, has_next_obs=t not in unknown, stream=stream)
    return buffer


@pytest.mark.parametrize("streams", [1, 3])
@pytest.mark.parametrize(
    ("options", "chances"),
    [
        ({}, [0.25] * 4),
        ({"strategy": "final"}, [0, 0, 0, 1]),
        ({"strategy": "geometric", "gamma": 0.6}, [0.4, 0.24, 0.144, 0.216]),
        ({"strategy": "geometric", "gamma": 0}, [1, 0, 0, 0]),
        ({"strategy": "geometric", "gamma": 1}, [0, 0, 0, 1]),
    ],
)
def test_plain_observations_are_goals_at_the_distances_of_the_strategy(make, streams, options, chances):
    buffer = plain_store(make, streams=streams)
    ids = np.tile([episode.ids[6] for episode in buffer.episodes], (10_000 // streams, 1))
    batch = hindsight(buffer, ids, rng=np.random.default_rng(0), **options)
    distances = batch["goal_distance"]
    np.testing.assert_array_equal(batch["goal"], batch["obs"] + distances[..., None] * [0, 1])
    np.testing.assert_allclose(
        np.bincount(distances.ravel(), minlength=5) / ids.size, [0, *chances], atol=0.012
    )
    assert batch["relabelled"].all() and "reward" not in batch
    assert hindsight(buffer, 3, **options)["goal"].shape == (2,)
    assert hindsight(buffer, [], **options)["goal"].shape == (0, 2)


def test_plain_goals_are_never_unknown_and_the_other_rows_get_any_observation(make):
    buffer, rng = plain_store(make, unknown=(7, 9)), np.random.default_rng(0)
    ids = np.repeat([5, 9], 2_000)
    batch = hindsight(
        buffer, ids, reached, terminated=reached, strategy="geometric", gamma=0.7, probability=0.5, rng=rng
    )
    goals, distances, is_future = batch["goal"], batch["goal_distance"], batch["relabelled"]
    assert set(map(tuple, goals[is_future])) == {(0, 6), (0, 7), (0, 9)}
    np.testing.assert_array_equal(distances[is_future], goals[is_future, 1] - 5)
    others = ~is_future & (ids == 5)
    assert others.sum() == pytest.approx(1_000, rel=0.1) and (distances[others] == -1).all()
    assert len(set(map(tuple, goals[others]))) == 16
    assert (goals[ids == 9] == [0, 9]).all() and not distances[ids == 9].any()
    for key in ("reward", "terminated"):
        np.testing.assert_array_equal(batch[key], (goals == [0, 6]).all(1))


def test_a_dict_without_a_desired_goal_gives_itself_or_a_member(make):
    buffer = make(spaces.Dict({"place": box(2), "say": spaces.Text(3)}))
    for t in range(3):
        obs, next_obs = ({"place": [0, at], "say": f"n{at}"} for at in (t, t + 1))
        buffer.add(obs, 0, -1, next_obs, False, t == 2)
    whole = hindsight(buffer, [0, 1], strategy="final", desired=None)
    assert whole["goal"]["say"].tolist() == ["n3"] * 2 and whole["reward"].tolist() == [-1] * 2
    assert hindsight(buffer, [0], strategy="final", achieved="place", desired=None)["goal"].tolist() == [
        [0, 3]
    ]
    with pytest.raises(SchemaError, match="desired=None takes whole observations"):
        hindsight(buffer, [0])


def test_the_goals_and_statistics_of_a_view_come_from_its_live_steps(make):
    buffer = plain_store(make, streams=2)
    buffer.delete(buffer.episodes[1].ids[[4, 9]])
    view = buffer.select(streams=[1])
    batch = hindsight(view, np.repeat(view.ids(), 200), probability=0.5, rng=np.random.default_rng(0))
    assert set(batch["goal"][:, 0]) == {1, 3}
    early = batch["relabelled"] & (batch["obs"] <= [1, 3]).all(1)
    assert set(batch["goal"][early, 1]) == {1, 2, 3, 4}
    found, rows = statistics(view, quantiles=[0.5])["obs"], buffer.get(view.ids())["obs"]
    np.testing.assert_allclose([found.mean, found.quantiles[0]], [rows.mean(0), np.median(rows, 0)])
    assert found.count.tolist() == [18, 18]
