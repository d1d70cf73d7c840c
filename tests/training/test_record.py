"""Record stores exactly the steps that were played, whatever the kind of env and its autoreset mode."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from ale_py.vector_env import AtariVectorEnv
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper

import mmreplay

MODES = list(AutoresetMode)
ATARI_MODES = [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP]
KEYS = ("obs", "action", "reward", "next_obs", "terminated", "truncated")


class Counter(gym.Env):
    """Observes first + 100 * episode + t. Episodes are truncated and terminated by turns."""

    observation_space = spaces.Box(0, 10**6, (1,), np.int64)
    action_space = spaces.Discrete(1000)

    def __init__(self, length=3, first=0):
        self.length, self.first, self.episode = length, first, -1
        self.played = []  # the env's own account of every real step

    def observe(self, value):
        return np.array([value])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode, self.t = self.episode + 1, 0
        return self.observe(self.first + 100 * self.episode), {}

    def step(self, action):
        value = self.first + 100 * self.episode + self.t
        self.t += 1
        ended = self.t == self.length
        flags = ended and self.episode % 2 == 1, ended and self.episode % 2 == 0
        self.played.append((value, action, float(self.t), value + 1, *flags))
        return self.observe(value + 1), float(self.t), *flags, {}


class Nested(Counter):
    observation_space = spaces.Dict(
        {"pair": spaces.Tuple((spaces.Discrete(10**6), spaces.Box(0, 1e6, (2,)))), "text": spaces.Text(12)}
    )
    action_space = spaces.Dict({"say": spaces.Text(12), "go": spaces.Tuple((spaces.Discrete(5),))})

    def observe(self, value):
        return {"pair": (value, np.full(2, value, np.float32)), "text": f"at{value}"}


class InPlace(Counter):
    """Reuses one observation array, and overwrites the action that it is given."""

    action_space = spaces.Box(0, 1000, (1,))

    def __init__(self):
        super().__init__()
        self.shared = np.zeros(1, np.int64)

    def observe(self, value):
        self.shared[0] = value
        return self.shared

    def step(self, action):
        result = super().step(float(action[0]))
        action[0] = -1
        return result


@pytest.fixture
def store_for(tmp_path):
    buffers = []

    def create(env, **options):
        prefix = "single_" if isinstance(env, VectorEnv) else ""
        options.setdefault("action_space", getattr(env, f"{prefix}action_space"))
        options.setdefault("observation_space", getattr(env, f"{prefix}observation_space"))
        buffers.append(mmreplay.create(tmp_path / f"store{len(buffers)}", **options))
        return buffers[-1]

    yield create
    for buffer in buffers:
        buffer.close()


def read(buffer, stream=0):
    ids = buffer.ids()
    return buffer.get(ids[buffer.get(ids, fields=["stream"])["stream"] == stream])


def rows(buffer, stream=0):
    batch = read(buffer, stream)
    return list(zip(*(batch[key].ravel().tolist() for key in KEYS), strict=True))


def episodes(buffer):
    table = buffer.episodes.table()
    return list(zip(table["length"].tolist(), table["ending"].tolist(), strict=True))


def pair(mode, kind=SyncVectorEnv, env=Counter, **options):
    return kind([partial(env, 3), partial(env, 5, 10_000)], autoreset_mode=mode, **options)


def drive(envs, mode, count, act=lambda i: np.array([i, 500 + i])):
    envs.reset(seed=0)
    for i in range(count):
        _, _, terminated, truncated, _ = envs.step(act(i))
        if mode is AutoresetMode.DISABLED and (terminated | truncated).any():
            envs.reset(options={"reset_mask": terminated | truncated})


def test_the_final_observation_is_kept_and_the_reset_is_not_a_next_obs(store_for):
    buffer = store_for(Counter())
    env = mmreplay.Record(Counter(), buffer)
    env.reset()
    for action in (7, 8, 9):
        env.step(action)
    env.reset()
    env.step(4)
    assert rows(buffer) == [
        (0, 7, 1, 1, False, False),
        (1, 8, 2, 2, False, False),
        (2, 9, 3, 3, False, True),
        (100, 4, 1, 101, False, False),
    ]
    assert episodes(buffer) == [(3, "truncated"), (1, "open")]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("kind", "copy"), [(SyncVectorEnv, True), (SyncVectorEnv, False), (AsyncVectorEnv, False)]
)
def test_every_autoreset_mode_gives_the_same_episodes(store_for, mode, kind, copy):
    envs = pair(mode, kind, copy=copy)
    buffer = store_for(envs)
    recorder = mmreplay.Record(envs, buffer)  # Gymnasium 1.1 closes the envs of a wrapper that is dropped
    drive(recorder, mode, 18)
    played = envs.get_attr("played")
    envs.close()

    assert [rows(buffer, 0), rows(buffer, 1)] == list(played)
    whole = [buffer.get(episode.ids) for episode in buffer.episodes]
    seen = sorted([*batch["obs"][:, 0], batch["next_obs"][-1, 0]] for batch in whole)
    assert seen[:3] == [[0, 1, 2, 3], [100, 101, 102, 103], [200, 201, 202, 203]]
    assert [run for run in seen if run[0] >= 10_000][:3] == [
        list(range(first, first + 6)) for first in (10_000, 10_100, 10_200)
    ]
    assert "cut" not in buffer.episodes.table()["ending"]


@pytest.mark.parametrize("mode", MODES)
def test_dict_tuple_and_text_values_survive_every_mode(store_for, mode):
    envs = pair(mode, env=Nested, copy=False)
    buffer = store_for(envs)

    def act(i):
        return {"say": (f"a{i}", f"b{i}"), "go": (np.array([i % 5, 4]),)}

    drive(mmreplay.Record(envs, buffer), mode, 13, act)
    for stream, env in enumerate(envs.envs):
        batch = read(buffer, stream)
        before, actions, _, after, _, _ = zip(*env.played, strict=True)
        for key, values in (("obs", before), ("next_obs", after)):
            assert batch[key]["pair"][0].tolist() == list(values)
            assert batch[key]["pair"][1].tolist() == [[value, value] for value in values]
            assert batch[key]["text"].tolist() == [f"at{value}" for value in values]
        assert batch["action"]["say"].tolist() == [action["say"] for action in actions]
        assert batch["action"]["go"][0].tolist() == [action["go"][0] for action in actions]


def test_a_single_env_may_have_nested_values(store_for):
    buffer = store_for(Nested())
    env = mmreplay.Record(Nested(), buffer)
    env.reset()
    env.step({"say": "hi", "go": (2,)})
    batch = read(buffer)
    assert (batch["obs"]["text"][0], batch["next_obs"]["text"][0]) == ("at0", "at1")
    assert (batch["action"]["say"][0], batch["action"]["go"][0][0]) == ("hi", 2)


def test_the_caller_sees_an_ordinary_env_and_its_own_results(store_for):
    plain, wrapped = gym.make_vec("CartPole-v1", 3), gym.make_vec("CartPole-v1", 3)
    buffer = store_for(plain)
    wrapped = mmreplay.Record(wrapped, buffer)
    assert isinstance(wrapped, VectorEnv) and isinstance(wrapped, mmreplay.Record)
    assert isinstance(mmreplay.Record(gym.make("CartPole-v1"), buffer), gym.Env)
    np.testing.assert_equal(wrapped.reset(seed=1), plain.reset(seed=1))
    for _ in range(40):
        np.testing.assert_equal(wrapped.step(np.ones(3, int)), plain.step(np.ones(3, int)))
    wrapped.close()
    assert 100 < len(buffer) < 120
    assert (buffer.get(buffer.ids())["reward"] == 1).all()  # a reset step has reward 0


@pytest.mark.parametrize("vector", [False, True])
def test_arrays_changed_in_place_are_stored_as_they_were(store_for, vector):
    inner = InPlace()
    env = SyncVectorEnv([lambda: inner]) if vector else inner
    buffer = store_for(env)
    env = mmreplay.Record(env, buffer)
    obs, _ = env.reset()
    for i in range(3):
        obs[:] = -5
        obs, *_ = env.step(np.full((1, 1) if vector else 1, i, np.float32))
    assert rows(buffer) == inner.played


class Still(Counter):
    """Gives no sign of a reset in its observations."""

    def observe(self, value):
        return np.array([0])


def test_a_reset_in_mid_episode_cuts_it(store_for):
    buffer = store_for(Still())
    env = mmreplay.Record(Still(length=9), buffer)
    for count in (2, 0, 3):
        env.reset()
        for _ in range(count):
            env.step(0)
    assert episodes(buffer) == [(2, "cut"), (3, "open")]


@pytest.mark.parametrize("mode", MODES)
def test_a_masked_reset_cuts_only_the_envs_that_it_names(store_for, mode):
    envs = SyncVectorEnv([partial(Still, 9)] * 2, autoreset_mode=mode)
    buffer = store_for(envs)
    envs = mmreplay.Record(envs, buffer)
    drive(envs, mode, 2)
    envs.reset(options={"reset_mask": np.array([False, True])})
    envs.step(np.array([0, 0]))
    assert episodes(buffer) == [(3, "open"), (2, "cut"), (1, "open")]


@pytest.mark.parametrize("mask", [None, [True, False], [False, True]])
def test_a_reset_just_after_an_ending_loses_no_step_and_invents_none(store_for, mask):
    inner = pair(AutoresetMode.NEXT_STEP)
    buffer = store_for(inner)
    envs = mmreplay.Record(inner, buffer)
    drive(envs, AutoresetMode.NEXT_STEP, 3)
    envs.reset(options=mask and {"reset_mask": np.array(mask)})
    envs.step(np.array([1, 2]))
    envs.step(np.array([3, 4]))
    assert [rows(buffer, 0), rows(buffer, 1)] == [env.played for env in inner.envs]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("shared_memory", [False, True])
@pytest.mark.parametrize("mask", [None, [True, False], [False, True]])
def test_no_reset_of_an_async_env_is_stored_as_a_step(store_for, mode, shared_memory, mask):
    inner = pair(mode, AsyncVectorEnv, shared_memory=shared_memory)
    buffer = store_for(inner)
    envs = mmreplay.Record(inner, buffer)
    drive(envs, mode, 3)
    envs.reset(options=mask and {"reset_mask": np.array(mask)})
    envs.step(np.array([1, 2]))
    envs.step(np.array([3, 4]))
    assert [rows(buffer, 0), rows(buffer, 1)] == list(inner.get_attr("played"))
    envs.close()


def test_the_reset_step_of_a_wrapper_inside_an_async_env_is_not_stored(store_for):
    inner = AsyncVectorEnv([lambda: gym.wrappers.Autoreset(Counter())], autoreset_mode=AutoresetMode.DISABLED)
    buffer = store_for(inner)
    envs = mmreplay.Record(inner, buffer)
    drive(envs, None, 9, lambda i: np.array([i]))
    assert [rows(buffer)] == list(inner.get_attr("played"))
    envs.close()


@pytest.mark.parametrize("name", ["CartPole-v1", "phys2d/CartPole-v1"])
def test_no_reset_of_an_env_that_gymnasium_batches_by_hand_is_stored(store_for, name):
    if "/" in name:
        pytest.importorskip("flax")
    inner = gym.make_vec(name, 2, vectorization_mode="vector_entry_point", max_episode_steps=2)
    buffer = store_for(inner)
    envs = mmreplay.Record(inner, buffer)
    for _ in range(2):
        drive(envs, AutoresetMode.NEXT_STEP, 2, lambda i: np.ones(2, int))
    assert len(buffer) > 4 and (buffer.get(buffer.ids())["reward"] == 1).all()


def test_the_reset_step_of_an_autoreset_wrapper_is_not_stored(store_for):
    inner = Counter()
    buffer = store_for(inner)
    env = mmreplay.Record(gym.Wrapper(gym.wrappers.Autoreset(inner)), buffer)
    env.reset()
    for action in range(9):
        env.step(action)
    assert rows(buffer) == inner.played
    assert episodes(buffer) == [(3, "truncated"), (3, "terminated"), (1, "open")]


def test_several_recorders_share_a_buffer_through_their_streams(store_for):
    single, vector = Counter(first=777), pair(AutoresetMode.SAME_STEP)
    buffer = store_for(single)
    env, envs = mmreplay.Record(single, buffer, stream=5), mmreplay.Record(vector, buffer, stream=1)
    env.reset()
    env.step(1)
    drive(envs, AutoresetMode.SAME_STEP, 4)
    env.step(2)
    assert [rows(buffer, stream) for stream in (5, 1, 2)] == [each.played for each in (single, *vector.envs)]


@pytest.mark.parametrize("vector", [False, True])
def test_a_store_without_action_or_reward_leaves_them_out(store_for, vector):
    env = SyncVectorEnv([Counter]) if vector else Counter()
    buffer = store_for(env, action_space=None, reward_space=None)
    env = mmreplay.Record(env, buffer)
    env.reset()
    env.step(np.array([1]) if vector else 1)
    batch = read(buffer)
    assert batch["next_obs"].tolist() == [[1]]
    assert not {"action", "reward"} & batch.keys()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"observation_space": spaces.Box(0, 9, (2,), np.int64)}, r"obs: .*\(1,\).*\(2,\)"),
        ({"observation_space": spaces.Box(0, 9, (1,), np.uint8)}, "obs: .*int64.*uint8"),
        ({"observation_space": Nested.observation_space}, "obs: .*Dict"),
        ({"action_space": spaces.Discrete(3)}, r"action: .*Discrete\(1000\).*Discrete\(3\)"),
        ({"extras": {"logp": spaces.Box(-9, 0, ())}}, "logp"),
    ],
)
def test_an_env_that_does_not_fit_the_store_is_refused(store_for, options, cause):
    with pytest.raises(mmreplay.SchemaError, match=cause):
        mmreplay.Record(Counter(), store_for(Counter(), **options))


def test_what_is_no_env_is_refused(store_for):
    with pytest.raises(mmreplay.SchemaError, match="not str"):
        mmreplay.Record("CartPole-v1", store_for(Counter()))


@pytest.mark.parametrize("vector", [False, True])
def test_a_step_is_refused_until_reset_when_its_start_is_unknown(store_for, vector):
    env = SyncVectorEnv([partial(Still, 9)]) if vector else Still(9)
    buffer = store_for(env)
    env = mmreplay.Record(env, buffer)
    good, bad = ([1], [0.5]) if vector else (1, 0.5)
    with pytest.raises(gym.error.ResetNeeded):
        env.step(good)
    env.reset()
    env.step(good)
    with pytest.raises(mmreplay.SchemaError, match="action"):
        env.step(bad)  # the env moves on, and the store does not
    with pytest.raises(gym.error.ResetNeeded):
        env.step(good)
    env.reset()
    env.step(good)
    assert episodes(buffer) == [(1, "cut"), (1, "open")]


def test_a_step_is_refused_after_a_reset_that_was_interrupted(store_for):
    class Interrupted(VectorWrapper):
        def reset(self, *, seed=None, options=None):
            result = self.env.reset()
            if options:
                raise KeyboardInterrupt
            return result

    envs = Interrupted(pair(AutoresetMode.NEXT_STEP))
    envs = mmreplay.Record(envs, store_for(envs))
    envs.reset()
    with pytest.raises(KeyboardInterrupt):
        envs.reset(options={"interrupt": True})
    with pytest.raises(gym.error.ResetNeeded):
        envs.step(np.array([1, 1]))


def test_a_vector_env_of_unknown_mode_is_refused_even_after_ale_wrote_to_the_shared_metadata(store_for):
    class Silent(VectorEnv):
        num_envs = 2
        single_observation_space, single_action_space = Counter.observation_space, Counter.action_space

    AtariVectorEnv("breakout", 1).close()
    with pytest.raises(mmreplay.SchemaError, match="autoreset mode"):
        mmreplay.Record(Silent(), store_for(Silent()))


@pytest.mark.parametrize("info", [{}, [{}, {}], {"final_obs": np.zeros(2, int)}])
def test_a_same_step_ending_without_its_final_observation_is_refused(store_for, info):
    class ChangedInfo(VectorWrapper):
        def step(self, actions):
            return *self.env.step(actions)[:4], info

    envs = ChangedInfo(pair(AutoresetMode.SAME_STEP))
    buffer = store_for(envs)
    with pytest.raises(mmreplay.SchemaError, match="final_obs"):
        drive(mmreplay.Record(envs, buffer), AutoresetMode.SAME_STEP, 3)
    assert len(buffer) == 4


@pytest.mark.parametrize("padding", ["reset", "zero"])
def test_real_atari_stacks_equal_what_the_env_gave(store_for, padding):
    game = gym.make("ALE/Breakout-v5", frameskip=1, max_num_frames_per_episode=200)
    game = gym.wrappers.FrameStackObservation(gym.wrappers.AtariPreprocessing(game), 4, padding_type=padding)
    buffer = store_for(game)
    env = mmreplay.Record(game, buffer)
    played = []
    obs, _ = env.reset(seed=0)
    for action in np.random.default_rng(0).integers(4, size=120):
        next_obs, reward, terminated, truncated, _ = env.step(action)
        played.append((obs, action, reward, next_obs, terminated, truncated))
        obs = env.reset()[0] if terminated or truncated else next_obs
    assert_steps(read(buffer), played)
    assert len(buffer.episodes) == 3


def assert_steps(batch, played):
    for key, values in zip(KEYS, zip(*played, strict=True), strict=True):
        np.testing.assert_array_equal(batch[key], np.array(values), err_msg=key)


def replay_breakout(actions, seed, **options):
    """The true steps of one game, from an env of its own, with no use of final_obs or of frame counters."""
    env = AtariVectorEnv("breakout", 1, **options)
    obs, _ = env.reset(seed=seed)
    played = []
    for action in actions:
        next_obs, reward, terminated, truncated, info = env.step(np.array([action]))
        played.append((obs[0].copy(), action, reward[0], next_obs[0].copy(), terminated[0], truncated[0]))
        obs = next_obs
        plays_on = options.get("life_loss_info") and info["lives"][0] > 0
        if truncated[0] or (terminated[0] and not plays_on):
            obs, *_ = env.step(np.array([0]))
    return played


@pytest.mark.filterwarnings("ignore:episodes keep starting")  # after a lost life, they rightly do
@pytest.mark.parametrize("mode", ATARI_MODES)
@pytest.mark.parametrize("batch_size", [3, 2])
@pytest.mark.parametrize(
    "options",
    [{"max_num_frames_per_episode": 130}, {"life_loss_info": True}, {"episodic_life": True}],
    ids=str,
)
def test_ales_vector_env_is_recorded_exactly(store_for, mode, batch_size, options):
    inner = AtariVectorEnv(
        "breakout", 3, batch_size=batch_size, num_threads=1, autoreset_mode=mode, **options
    )
    # This one changes the mode that the first reports in its metadata.
    AtariVectorEnv("breakout", 1, autoreset_mode=next(other for other in ATARI_MODES if other is not mode))
    buffer = store_for(inner)
    envs = mmreplay.Record(inner, buffer)
    envs.reset(seed=10)
    rng = np.random.default_rng(0)
    steps, endings = (200, 6) if "life_loss_info" in options else (80, 2)  # Breakout has five lives
    for _ in range(steps * 3 // batch_size):
        envs.step(rng.choice(4, batch_size, p=[0.1, 0.7, 0.1, 0.1]))

    for game in range(3):
        batch = read(buffer, game)
        assert (batch["terminated"] | batch["truncated"]).sum() >= endings
        assert_steps(batch, replay_breakout(batch["action"], 10 + game, **options))
    assert "cut" not in buffer.episodes.table()["ending"]


@pytest.mark.parametrize("mode", ATARI_MODES)
def test_a_masked_reset_of_ales_vector_env_cuts_one_game(store_for, mode):
    inner = AtariVectorEnv("breakout", 2, autoreset_mode=mode)
    buffer = store_for(inner)
    envs = mmreplay.Record(inner, buffer)
    drive(envs, mode, 5, lambda i: np.array([1, 2]))
    obs, _ = envs.reset(options={"reset_mask": np.array([False, True])})
    envs.step(np.array([3, 1]))
    assert episodes(buffer) == [(6, "open"), (5, "cut"), (1, "open")]
    assert_steps(read(buffer, 0), replay_breakout([1, 1, 1, 1, 1, 3], seed=0))
    np.testing.assert_array_equal(read(buffer, 1)["obs"][-1], obs[1])


def test_a_second_reset_of_ales_asynchronous_env_is_refused(store_for):
    inner = AtariVectorEnv("breakout", 2, batch_size=1)
    envs = mmreplay.Record(inner, store_for(inner))
    envs.reset(seed=0)
    with pytest.raises(mmreplay.SchemaError, match="reset only once"):
        envs.reset()


def test_recording_goes_on_while_the_store_changes_and_takes_one_with_added_extras(make):
    env = gym.make("Pendulum-v1")
    buffer = make(env.observation_space, env.action_space, capacity=100)
    recorded = mmreplay.Record(env, buffer)
    seen = [recorded.reset(seed=0)[0]]
    changes = [("add_extras", {"value": env.action_space}), ("resize", 50), ("delete", [0]), ("flush",)]
    for name, *arguments in changes:
        seen.append(recorded.step(env.action_space.sample())[0])
        getattr(buffer, name)(*arguments)
    steps = buffer.get(buffer.ids())
    assert np.array_equal(steps["obs"], seen[1:-1]) and len(buffer.episodes) == 1
    recorded = mmreplay.Record(env, buffer)
    recorded.reset(), recorded.step(env.action_space.sample())
    assert buffer.get(4)["extras"]["value"] == 0
