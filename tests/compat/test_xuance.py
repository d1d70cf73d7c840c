"""XuanCe's buffers against plain arrays. tests/upstream compares them with XuanCe itself."""

import copy
import gc
import pickle
import random

import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal, assert_equal

import mmreplay
from mmreplay.compat import xuance

pytestmark = pytest.mark.usefixtures("no_syncs")

PAIR, CHOICE = spaces.Box(0, 255, (2,)), spaces.Discrete(4)
LAST_ARGUMENTS = {
    "DummyOffPolicyBuffer": (4,),
    "DummyOffPolicyBuffer_Atari": (4,),
    "PerOffPolicyBuffer": (4,),
    "SequentialReplayBuffer": (4,),
    "RecurrentOffPolicyBuffer": (4, 10, 3),
    "DummyOnPolicyBuffer": (),
    "DummyOnPolicyBuffer_Atari": (),
}
every_class = pytest.mark.parametrize("name", LAST_ARGUMENTS)


def new(name, path=None, slots=5, obs=PAIR):
    size = slots if "OnPolicy" in name else 2 * slots
    return getattr(xuance, name)(obs, CHOICE, {"logp": ()}, 2, size, *LAST_ARGUMENTS[name], path=path)


def episode_of(obs, actions, rewards):
    episode = xuance.EpisodeBuffer()
    episode.obs.append(obs[0])
    for t, transition in enumerate(zip(obs[1:], actions, rewards, strict=True)):
        episode.put([*transition, t == len(actions) - 1])
    return episode


def store(buffer, *numbers):
    """Each observation is (number, environment), and each reward the number."""
    for number in numbers:
        obs = np.array([[number, 0], [number, 1]])
        if isinstance(buffer, xuance.RecurrentOffPolicyBuffer):
            buffer.store(episode_of([np.array([number, t]) for t in range(5)], [1] * 4, [number] * 4))
        elif isinstance(buffer, xuance.SequentialReplayBuffer):
            buffer.store(obs, 1, number, 0, 0, 0)
        elif isinstance(buffer, xuance.DummyOnPolicyBuffer):
            buffer.store(obs, 1, number, 0, 0, {"logp": number})
        else:
            buffer.store(obs, 1, number, 0, obs + [1, 0])


def held(buffer):
    """The numbers of what it holds, oldest first."""
    if isinstance(buffer, xuance.RecurrentOffPolicyBuffer):
        return [episode.reward[0] for episode in buffer.memory]
    rewards = buffer.rews if buffer.rewards is None else buffer.rewards
    return np.roll(rewards[1, : buffer.size], -buffer.ptr).tolist()


def draw(buffer):
    np.random.seed(0)
    random.seed(0)
    if isinstance(buffer, xuance.DummyOnPolicyBuffer):
        return buffer.sample(np.arange(7))
    return buffer.sample(*[2] * isinstance(buffer, xuance.PerOffPolicyBuffer | xuance.SequentialReplayBuffer))


def test_importing_needs_neither_xuance_nor_torch(run_python):
    source = "import sys, mmreplay.compat.xuance; print({'xuance', 'torch', 'jax'} & set(sys.modules))"
    assert run_python(source).strip() == "set()"


@every_class
def test_contents_cursor_and_draws_come_back_after_close(tmp_path, name):
    buffer = new(name, tmp_path / "s")
    store(buffer, *range(1, 8))
    batch = draw(buffer)
    buffer.close()
    buffer.close()
    with pytest.raises(ValueError, match="closed"):
        store(buffer, 9)
    buffer = new(name, tmp_path / "s")
    assert (buffer.ptr, buffer.size, buffer.full, held(buffer)) == (2, 5, True, [3, 4, 5, 6, 7])
    assert_equal(draw(buffer), batch)


@every_class
def test_clear_resets_everything_for_good(tmp_path, name):
    buffer = new(name, tmp_path / "s")
    store(buffer, *range(1, 8))
    buffer.clear()
    assert (buffer.ptr, buffer.size, held(buffer)) == (0, 0, [])
    assert buffer.observations is None or not np.any(buffer.observations)
    with pytest.raises((ValueError, AssertionError), match="empty|too few|full"):
        draw(buffer)
    store(buffer, 8, 9)
    buffer.close()
    buffer = new(name, tmp_path / "s")
    assert (buffer.ptr, held(buffer)) == (2, [8, 9])


@every_class
def test_a_path_with_other_settings_is_refused_and_kept(tmp_path, name):
    buffer = new(name, tmp_path / "s")
    store(buffer, 1)
    buffer.close()
    with pytest.raises(mmreplay.SchemaError, match=r"is (5|10) in the store, not (6|12)"):
        new(name, tmp_path / "s", slots=6)
    with pytest.raises(mmreplay.SchemaError, match="observation"):
        new(name, tmp_path / "s", obs=(3,))
    with pytest.raises((mmreplay.SchemaError, FileExistsError)):
        store(
            new(
                "DummyOffPolicyBuffer" if "Dummy" not in name or "On" in name else "DummyOnPolicyBuffer",
                tmp_path / "s",
                slots=4,
            ),
            2,
        )
    assert held(new(name, tmp_path / "s")) == [1]


@every_class
def test_a_second_buffer_on_a_path_may_write_only_once_the_first_is_closed(tmp_path, name):
    first, second = new(name, tmp_path / "s"), new(name, tmp_path / "s")
    store(first, 1, 2)
    assert held(second) == [1, 2]
    with pytest.raises(mmreplay.LockedError):
        store(second, 9)
    store(first, 3)
    first.close()
    store(second, 4)
    assert held(second) == [1, 2, 3, 4]


@every_class
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda buffer: pickle.loads(pickle.dumps(buffer))])
def test_a_copy_has_storage_of_its_own(tmp_path, name, duplicate):
    buffer = new(name, tmp_path / "s")
    store(buffer, *range(1, 8))
    twin = duplicate(buffer)
    assert_equal(draw(twin), draw(buffer))
    store(buffer, 70)
    store(twin, 71)
    assert (held(buffer), held(twin)) == ([4, 5, 6, 7, 70], [4, 5, 6, 7, 71])
    assert held(duplicate(twin)) == held(twin)


@every_class
def test_a_temporary_folder_goes_with_its_buffer(tmp_path, monkeypatch, name):
    monkeypatch.setattr("mmreplay.system.temporary._folder_on_disk", lambda: tmp_path)
    closed, dropped = new(name), new(name)
    store(closed, 1)
    store(dropped, 1)
    assert len(list(tmp_path.iterdir())) == 2
    closed.close()
    del dropped
    gc.collect()
    assert not list(tmp_path.iterdir())


@every_class
def test_tuple_spaces_are_refused(name):
    with pytest.raises(mmreplay.SchemaError, match="Tuple has no shape"):
        new(name, obs=spaces.Tuple([PAIR, PAIR]))


def test_the_environments_must_divide_the_size():
    with pytest.raises(AssertionError, match="divisible"):
        xuance.DummyOffPolicyBuffer(PAIR, CHOICE, None, 3, 10, 4)


def test_values_are_cast_and_skipped_as_by_an_assignment(tmp_path):
    space, rng = spaces.Dict(a=PAIR, b=CHOICE), np.random.default_rng(0)
    buffer = xuance.DummyOffPolicyBuffer(space, CHOICE, None, 2, 6, 50, path=tmp_path / "s")
    shapes = {"a": (2,), "b": ()}
    columns = [xuance.create_memory(shape, 2, 3) for shape in (shapes, (), (), (), shapes)]
    for number in range(20):
        obs = [{"a": rng.random((2, 2)), "b": 2**24 + 1}, {"b": [1, 2]}, None, {"a": [np.nan, np.inf]}]
        step = obs[number % 4], [number, None][number % 2], rng.random(2), [0.5, 0], obs[number % 3]
        buffer.store(*step)
        for data, column in zip(step, columns, strict=True):
            xuance.store_element(data, column, number % 3)
        np.random.seed(0)
        places = np.random.choice(2, 50), np.random.choice(buffer.size, 50)
        keys = "obs", "actions", "rewards", "terminals", "obs_next"
        wanted = {key: xuance.sample_batch(c, places) for key, c in zip(keys, columns, strict=True)}
        assert_equal(draw(buffer), wanted | {"batch_size": 50})
    assert mmreplay.open(tmp_path / "s").get([38, 39])["terminated"].tolist() == [True, False]
    with pytest.raises(KeyError, match="c"):
        buffer.store({"c": 1}, 0, 0, 0, None)
    with pytest.raises(mmreplay.SchemaError, match="rews"):
        buffer.store(None, 0, [1, 2, 3], 0, None)
    assert_array_equal(buffer.observations["a"], columns[0]["a"], strict=True)


def test_channel_last_atari_frames_are_compressed_and_come_back(tmp_path, atari_play, disk_bytes):
    steps = [(np.moveaxis(s[0], 0, -1), s[1], s[2], s[4], np.moveaxis(s[3], 0, -1)) for s in atari_play[2]]
    space = spaces.Box(0, 255, (84, 84, 4), np.uint8)
    buffer = xuance.DummyOffPolicyBuffer_Atari(space, atari_play[1], None, 2, 600, 32, path=tmp_path / "s")
    for pair in zip(steps[:300], steps[300:], strict=True):
        buffer.store(*map(np.stack, zip(*pair, strict=True)))
    for column, position in (buffer.observations, 0), (buffer.next_observations, 4):
        assert_array_equal(
            column.reshape(600, 84, 84, 4), np.stack([s[position] for s in steps]), strict=True
        )
    buffer.close()
    assert disk_bytes(tmp_path / "s") < 600 * 84 * 84 / 2
    assert mmreplay.verify(tmp_path / "s")["steps"] == 600


def test_each_frame_of_a_channel_last_stack_is_stored_once(tmp_path, disk_bytes):
    noise = np.random.default_rng(0).integers(256, size=(2, 84, 84, 204), dtype=np.uint8)  # incompressible
    buffer = xuance.DummyOffPolicyBuffer_Atari((84, 84, 4), CHOICE, None, 2, 400, 32, path=tmp_path / "s")
    for t in range(200):
        buffer.store(noise[..., t : t + 4], 0, 0, t % 20 == 0, noise[..., t + 1 : t + 5])  # lives are lost
    buffer.close()
    assert disk_bytes(tmp_path / "s") < 1.1 * noise.nbytes


@pytest.mark.parametrize("slots", [1, 5, 32, 33, 1100])
def test_prioritized_draws_and_weights_follow_the_masses_across_reopening(tmp_path, slots):
    rng, buffer = np.random.default_rng(slots), new("PerOffPolicyBuffer", tmp_path / "s", slots)
    priorities, maxima, count = np.zeros((2, slots)), np.ones(2), 0
    for turn in range(30):
        for _ in range(1 + slots // 20):
            store(buffer, count)
            priorities[:, count % slots], count = maxima, count + 1
        random.seed(turn)
        batch, masses = buffer.sample(0.4), priorities[:, : buffer.size] ** 0.6
        random.seed(turn)
        for env, sums in enumerate(masses.cumsum(1)):
            wanted = np.searchsorted(sums, [(j + random.random()) * sums[-1] / 2 for j in (0, 1)], "right")
            assert_array_equal(batch["step_choices"][env], wanted)
            assert_allclose(batch["weights"][env], (masses[env, wanted] / masses[env].min()) ** -0.4)
            assert_array_equal(batch["obs"][2 * env : 2 * env + 2] % slots, np.c_[wanted, [env % slots] * 2])
        values = rng.exponential(3, (2, 2)) * (rng.random((2, 2)) < 0.8)
        buffer.update_priorities(batch["step_choices"], values.ravel())
        for env, j in np.ndindex(2, 2):
            priorities[env, batch["step_choices"][env, j]] = values[env, j] or 1e-8
        maxima = np.maximum(maxima, values.max(1))
        if turn % 10 == 9:
            buffer.close()
            buffer = new("PerOffPolicyBuffer", tmp_path / "s", slots)


def test_the_largest_draw_stays_within_the_filled_slots(monkeypatch):
    buffer = new("PerOffPolicyBuffer", slots=2000)
    store(buffer, *range(33))
    monkeypatch.setattr("random.random", lambda: 1 - 2**-53)
    assert buffer.sample(1)["step_choices"][:, 1].tolist() == [32, 32]


def test_bad_priorities_change_nothing_and_clear_forgets_the_maxima(tmp_path):
    buffer = new("PerOffPolicyBuffer", tmp_path / "s")
    store(buffer, 0, 1)
    for bad in -1, np.nan, np.inf:
        with pytest.raises(ValueError, match="finite and not negative"):
            buffer.update_priorities([[0, 1], [0, 1]], np.array([9, 9, 9, bad]))
    for bad in -1, 2:
        with pytest.raises(AssertionError, match="from 0 to 1"):
            buffer.update_priorities([[0, 1], [0, bad]], np.full(4, 9))
    with pytest.raises(AssertionError, match="beta"):
        buffer.sample(0)
    buffer.update_priorities([[0, 0], [1, 1]], np.array([7, 2, 0, 0.5]))
    store(buffer, 2)
    buffer.flush()
    assert mmreplay.open(tmp_path / "s").priorities(range(6)).tolist() == [2, 1, 1, 0.5, 7, 1]
    buffer.clear()
    store(buffer, 3)
    buffer.close()
    store(buffer := new("PerOffPolicyBuffer", tmp_path / "s"), 4)
    assert mmreplay.open(tmp_path / "s").priorities(range(6, 10)).tolist() == [1, 1, 1, 1]


def add_to_first_environment_only(path, number):
    """What a full disk can leave of a `store`."""
    with mmreplay.open(path, "a") as plain:
        extras = dict.fromkeys(plain.extras, 0)
        plain.add([number, 0], 1, number, [number + 1, 0], False, False, extras=extras)


@pytest.mark.parametrize("count", range(3, 12))
@pytest.mark.parametrize("is_torn", [False, True])
def test_sequences_start_wherever_they_fit_and_never_cross_the_cursor(tmp_path, count, is_torn):
    store(buffer := new("SequentialReplayBuffer", tmp_path / "s"), *range(count))
    buffer.close()
    if is_torn:
        add_to_first_environment_only(tmp_path / "s", count)
    buffer = new("SequentialReplayBuffer", tmp_path / "s")
    buffer.batch_size = 200
    np.random.seed(0)
    for length in range(1, buffer.size + 1):
        batch = buffer.sample(length)
        assert batch["rews"].shape == batch["is_first"].shape == (2, length, 200, 1)
        for env, obs in enumerate(batch["obs"]):
            end = count + (is_torn and env == 0 and buffer.full)
            assert set(obs[0, :, 0]) == set(range(end - buffer.size, end - length + 1))
            assert (np.diff(obs[..., 0], axis=0) == 1).all() and (obs[..., 1] == env).all()
    with pytest.raises(AssertionError, match="too few"):
        buffer.sample(buffer.size + 1)


def test_a_torn_row_gives_no_prioritized_draw_that_cannot_be_updated(tmp_path):
    store(buffer := new("PerOffPolicyBuffer", tmp_path / "s"), 0)
    buffer.close()
    add_to_first_environment_only(tmp_path / "s", 1)
    buffer = new("PerOffPolicyBuffer", tmp_path / "s")
    assert buffer.sample(1)["step_choices"].tolist() == [[0, 0], [0, 0]]
    store(buffer, 2)
    assert buffer.sample(1)["rewards"].tolist() == [0, 1, 0, 2]


@pytest.mark.parametrize(
    ("use_gae", "returns", "advantages"),
    [(True, [2.25, 2, 8], [1.25, -1, 6]), (False, [4, 6, 8], [1.5, 0, 6])],
)
def test_returns_and_advantages_match_a_worked_example(use_gae, returns, advantages):
    buffer = xuance.DummyOnPolicyBuffer(PAIR, CHOICE, None, 2, 3, use_gae, True, 0.5, 0.5)
    buffer.finish_path(1.0, 0)
    for reward, value, terminal in (1, 1, 0), (2, 3, 1), (3, 2, 0):
        buffer.store(0, 0, reward, value, terminal)
    buffer.finish_path(10, 1)
    assert (buffer.returns.tolist(), buffer.advantages.tolist()) == (
        [[0] * 3, returns],
        [[0] * 3, advantages],
    )
    assert_allclose(buffer.sample(np.array([5, 4]))["advantages"], [1, -1])


def test_auxiliary_columns_hold_objects_and_can_be_replaced():
    buffer = xuance.DummyOnPolicyBuffer(spaces.Dict(a=PAIR), CHOICE, {"dist": None, "../x": (2,)}, 1, 2)
    for thing in print, len:
        buffer.store({"a": 1}, 0, 0, 0, 0, {"dist": [thing], "../x": 3})
    buffer.auxiliary_infos.update({"../x": np.array([[7, 8]])})
    for batch in buffer.sample(np.array([1, 0])), copy.deepcopy(buffer).sample(np.array([1, 0])):
        assert_equal(batch["aux_batch"], {"dist": [len, print], "../x": [8, 7]})
        batch["obs"]["a"][:] = 9
    assert (buffer.observations["a"] == 1).all()
    buffer.clear()
    assert_equal(buffer.auxiliary_infos, {"dist": [[0, 0]], "../x": np.zeros((1, 2, 2))})


@pytest.mark.parametrize("count", [2, 7])
def test_a_refused_on_policy_step_changes_nothing(count):
    store(buffer := new("DummyOnPolicyBuffer"), *range(count))
    before = buffer.observations.copy()
    with pytest.raises(KeyError):
        buffer.store(99, 0, 0, 0, 0, {"unknown": 1})
    assert buffer.ptr == 2
    assert_array_equal(buffer.observations, before)


def test_a_rollout_file_that_is_cut_short_or_missing_is_reported(tmp_path):
    new("DummyOnPolicyBuffer", tmp_path / "s").close()
    file = tmp_path / "s" / "observations.npy"
    assert np.load(file).shape == (2, 5, 2)
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(mmreplay.CorruptError, match="cut short"):
        new("DummyOnPolicyBuffer", tmp_path / "s")
    file.unlink()
    with pytest.raises(mmreplay.CorruptError, match="missing"):
        new("DummyOnPolicyBuffer", tmp_path / "s")


def test_recurrent_windows_are_slices_of_the_newest_episodes(tmp_path, monkeypatch):
    monkeypatch.setattr("mmreplay.compat.xuance._episodes._LEAST_TRIM", 20)
    rng, buffer, episodes = np.random.default_rng(0), new("RecurrentOffPolicyBuffer", tmp_path / "s"), []
    for number in range(40):
        length = rng.integers(1, 15)
        rewards = rng.normal(0, 9, length).astype([int, np.float32, float][number // 14])
        episodes.append(episode_of(rng.random((length + 1, 2)), rng.integers(4, size=length), rewards))
        episodes[-1].done[length // 2] = True  # as when a life is lost
        buffer.store(episodes[-1])
        np.random.seed(0)
        picks = [episodes[-5:][index] for index in np.random.choice(buffer.size, 4)]
        width = min(3, *map(len, picks))
        windows = [pick.sample(width, np.random.randint(0, len(pick) - width + 1)) for pick in picks]
        for got, key in zip(draw(buffer).values(), windows[0], strict=False):
            assert_array_equal(got, np.array([window[key] for window in windows]), strict=True)
    assert len(mmreplay.open(tmp_path / "s")) < sum(map(len, episodes[-5:])) + 20
    buffer.flush()
    assert [len(e) for e in mmreplay.open(tmp_path / "s").episodes] == [len(e) for e in episodes[-5:]]


def test_episodes_may_be_empty_or_hold_dicts(tmp_path):
    obs = [{"b": np.int8(t), "a": np.full(2, t / 3)} for t in range(3)]
    buffer = new("RecurrentOffPolicyBuffer", tmp_path / "s", obs={"b": CHOICE, "a": PAIR})
    buffer.store(episode_of(obs[2:], [], []))
    assert_equal(draw(buffer)["obs"]["b"], [[2]] * 4)
    assert draw(buffer)["actions"].shape == (4, 0)
    buffer.store(episode_of(obs, [1, 2], [0.1, 0.2]))
    buffer.close()
    empty, second = new("RecurrentOffPolicyBuffer", tmp_path / "s", obs={"b": CHOICE, "a": PAIR}).memory
    assert_equal([empty.obs, empty.action, second.obs, second.action], [obs[2:], [], obs, [1, 2]])
    assert (second.obs[0]["b"].dtype, second.action[0].dtype) == (np.int8, np.int64)


def test_an_episode_that_would_not_come_back_exactly_is_refused():
    buffer = new("RecurrentOffPolicyBuffer")
    buffer.store(episode_of(np.ones((2, 2), np.float32), [1], [7]))
    with pytest.raises(mmreplay.SchemaError, match="float32 cannot hold"):
        buffer.store(episode_of(np.full((2, 2), 0.1), [1], [0]))
    with pytest.raises(mmreplay.SchemaError, match="action holds 0.5"):
        buffer.store(episode_of(np.ones((2, 2)), [0.5], [0]))
    episode = xuance.EpisodeBuffer()
    episode.put([np.ones(2), 1, 0, True])
    with pytest.raises(mmreplay.SchemaError, match="needs 2 of obs, not 1"):
        buffer.store(episode)
    with pytest.raises(TypeError):
        episode.sample(idx=0)
    assert held(buffer) == [7]
