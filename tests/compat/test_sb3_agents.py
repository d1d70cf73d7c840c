"""Stable-Baselines3's agents on the drop-in buffer."""

import gc

import ale_py
import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.wrappers import TransformObservation
from stable_baselines3 import DQN, SAC, TD3
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

import mmreplay
from mmreplay.compat.sb3 import ReplayBuffer


@pytest.fixture(autouse=True)
def collect_models(tmp_path, no_syncs):
    """Models are in reference cycles, and their stores must close while the folder is there."""
    gc.freeze()  # or each collection walks all of torch
    yield
    gc.collect()
    gc.unfreeze()


def as_dict(env):
    space = spaces.Dict(state=env.observation_space, side=spaces.Discrete(2))
    return TransformObservation(env, lambda obs: {"state": obs, "side": int(obs[0] > 0)}, space)


def new_env(kind=DQN, envs=1, is_dict=False, is_normalized=False):
    name, wrapper = "CartPole-v1" if kind is DQN else "Pendulum-v1", as_dict if is_dict else None
    env = make_vec_env(name, envs, seed=0, wrapper_class=wrapper, env_kwargs={"max_episode_steps": 9})
    keys = ["state"] if is_dict else None
    return VecNormalize(env, clip_reward=1.0, norm_obs_keys=keys) if is_normalized else env


def agent(kind, env, **options):
    policy = "MultiInputPolicy" if isinstance(env.observation_space, spaces.Dict) else "MlpPolicy"
    small = {"buffer_size": 60, "learning_starts": 20, "batch_size": 16, "train_freq": 4}
    return kind(policy, env, seed=0, device="cpu", policy_kwargs={"net_arch": [16]}, **small | options)


def on_disk(path, **options):
    return {"replay_buffer_class": ReplayBuffer, "replay_buffer_kwargs": {"path": path, **options}}


def weights(model):
    return torch.nn.utils.parameters_to_vector(model.policy.parameters())


@pytest.mark.parametrize(
    ("kind", "env", "n_steps"),
    [
        (DQN, {}, 1),
        (DQN, {"envs": 3, "is_normalized": True}, 3),
        (DQN, {"envs": 2, "is_dict": True, "is_normalized": True}, 1),
        (SAC, {"envs": 2, "is_normalized": True}, 3),
        (SAC, {"is_dict": True}, 1),
        (TD3, {"envs": 2}, 1),
    ],
)
def test_a_seeded_agent_learns_the_same_weights_as_on_its_own_buffer(tmp_path, kind, env, n_steps):
    ours = agent(kind, new_env(kind, **env), gamma=0.9, **on_disk(tmp_path / "s", n_steps=n_steps, gamma=0.9))
    before = weights(ours)
    ours.learn(150)
    theirs = agent(kind, new_env(kind, **env), gamma=0.9, n_steps=n_steps).learn(150)
    assert torch.equal(weights(ours), weights(theirs))
    assert not torch.equal(weights(ours), before)
    with mmreplay.open(tmp_path / "s") as store:
        assert "truncated" in store.episodes.table()["ending"]


def test_the_agents_own_n_steps_is_not_dropped_in_silence(tmp_path):
    with pytest.warns(UserWarning, match="n_steps=3.* is ignored"):
        agent(DQN, new_env(), n_steps=3, **on_disk(tmp_path / "s"))


def test_learning_twice_with_optimize_memory_usage_invents_no_terminal(tmp_path):
    model = agent(SAC, new_env(SAC), optimize_memory_usage=True, **on_disk(tmp_path / "s")).learn(8)
    with pytest.warns(UserWarning, match="last trajectory"):
        model.learn(8)
    assert model.replay_buffer.size() == 16
    assert not model.replay_buffer.sample(200).dones.any()


def test_a_loaded_model_goes_on_with_its_store_although_the_old_one_is_not_collected_yet(tmp_path):
    gc.disable()
    try:
        model = agent(DQN, new_env(envs=2), **on_disk(tmp_path / "s")).learn(24)
        model.save(tmp_path / "model")
        observations = model.replay_buffer.observations[:12]
        model = DQN.load(tmp_path / "model", new_env(envs=2))
        model.learn(16, reset_num_timesteps=False)
    finally:
        gc.enable()
    assert model.replay_buffer.pos == 20
    np.testing.assert_array_equal(model.replay_buffer.observations[:12], observations)
    with pytest.raises(mmreplay.SchemaError, match="2 environments, not 1") as refusal:
        DQN.load(tmp_path / "model", new_env())
    assert "replay_buffer_kwargs={}" in refusal.value.__notes__[0]
    assert DQN.load(tmp_path / "model", new_env(), replay_buffer_kwargs={}).replay_buffer.size() == 0


@pytest.mark.filterwarnings("ignore:.*goes back", "error:.*temporary copy")
@pytest.mark.parametrize("has_path", [True, False])
def test_a_run_resumed_from_saved_files_matches_one_on_the_agents_own_buffer(tmp_path, has_path):
    def resumed(**buffer):
        model = agent(DQN, new_env(), **buffer).learn(80)
        model.save(tmp_path / "model")
        model.save_replay_buffer(tmp_path / "buffer")
        model.learn(40, reset_num_timesteps=False)
        model = DQN.load(tmp_path / "model", new_env())
        model.load_replay_buffer(tmp_path / "buffer")
        return model.learn(40, reset_num_timesteps=False)

    ours = resumed(**on_disk(tmp_path / "s" if has_path else None))
    assert isinstance(ours.replay_buffer, ReplayBuffer)
    assert torch.equal(weights(ours), weights(resumed()))


def test_atari_frames_are_exact_and_stored_once(tmp_path, disk_bytes):
    gymnasium.register_envs(ale_py)
    steps, batches = 400, []
    for buffer in ({}, on_disk(tmp_path / "raw", compression="none"), on_disk(tmp_path / "lz4")):
        env = VecFrameStack(make_atari_env("SeaquestNoFrameskip-v4", 2, seed=0), 4)
        model = DQN("CnnPolicy", env, buffer_size=steps, learning_starts=steps, seed=0, **buffer).learn(steps)
        batches.append(model.replay_buffer.sample(300))
        env.close()
        if buffer:
            model.replay_buffer.close()
            assert all(map(torch.equal, batches[0][:5], batches[-1][:5]))
    assert batches[0].observations.shape == (300, 4, 84, 84)
    raw, compressed = (disk_bytes(tmp_path / name) / steps for name in ("raw", "lz4"))
    assert raw < 1.5 * 84 * 84
    assert compressed < 1000


def rows_at(path):
    with mmreplay.open(path) as store:
        return store.get(store.ids())["obs"].tolist(), store.checkpoints


@pytest.mark.parametrize("limit", [None, 2])
def test_a_loaded_buffer_goes_into_the_loading_models_own_store(tmp_path, limit):
    a = agent(DQN, new_env(envs=2), **on_disk(tmp_path / "a", max_checkpoints=limit)).learn(16)
    a.save_replay_buffer(tmp_path / "early")
    a.learn(16, reset_num_timesteps=False).replay_buffer.close()
    before, b = rows_at(tmp_path / "a"), agent(DQN, new_env(envs=2), **on_disk(tmp_path / "b"))
    b.load_replay_buffer(tmp_path / "early")
    b.learn(8)
    first = rows_at(tmp_path / "b")
    assert (len(first[0]), first[0][:16], first[1]) == (24, before[0][:16], [])
    for _ in range(2):
        b.load_replay_buffer(tmp_path / "early")
        with pytest.warns(UserWarning, match="kept as the checkpoint 'sb3-replaced'"):
            b.replay_buffer.flush()
    assert rows_at(tmp_path / "b") == (before[0][:16], ["sb3-replaced"])
    for other in (on_disk(None), on_disk(tmp_path / "c") | {"buffer_size": 80}):
        c = agent(DQN, new_env(envs=2), **other)
        c.load_replay_buffer(tmp_path / "early")
        with pytest.warns(UserWarning, match="temporary copy"):
            assert c.learn(8).replay_buffer.pos == 12
    assert rows_at(tmp_path / "a") == before


@pytest.mark.filterwarnings("error:.*replay buffer")
def test_saving_and_loading_in_place_keeps_no_checkpoint_and_ends_the_open_episode(tmp_path):
    model = agent(DQN, new_env(), **on_disk(tmp_path / "s", n_steps=3, gamma=1.0))
    for n in range(3):
        obs = np.zeros((1, 4))  # so that only the load can split the steps
        model.replay_buffer.add(obs, obs, np.array([0]), 10**n, False, [{}])
        model.save_replay_buffer(tmp_path / "saved")
        model.load_replay_buffer(tmp_path / "saved")
    assert model.replay_buffer._get_samples(np.arange(3)).rewards[:, 0].tolist() == [1, 10, 100]
    assert rows_at(tmp_path / "s")[1] == []


def test_a_loaded_model_finds_its_own_store_or_warns(tmp_path, monkeypatch):
    for name in ("first", "second"):
        (tmp_path / name).mkdir()
        monkeypatch.chdir(tmp_path / name)
        model = agent(DQN, new_env(), **on_disk("replay")).learn(8 if name == "first" else 4)
        model.save(tmp_path / f"{name}.zip")
        model.replay_buffer.close()
    saved = tmp_path / "first.zip"
    assert DQN.load(saved).replay_buffer.size() == 8
    (tmp_path / "first").rename(tmp_path / "moved")
    with pytest.warns(UserWarning, match="another run's"):
        assert DQN.load(saved, new_env()).learn(4).replay_buffer.size() == 4
    assert len(rows_at("replay")[0]) == 4
    monkeypatch.chdir(tmp_path / "moved")
    assert DQN.load(saved).replay_buffer.size() == 8
    monkeypatch.chdir(tmp_path)
    with pytest.warns(UserWarning, match="not found, so it starts empty at"):
        DQN.load(saved)


def test_n_steps_without_gamma_is_refused(tmp_path):
    with pytest.raises(mmreplay.SchemaError, match="needs gamma"):
        agent(DQN, new_env(), **on_disk(tmp_path / "s", n_steps=3))
    assert not (tmp_path / "s").exists()


@pytest.mark.filterwarnings("ignore:.*custom `replay_buffer_class`")
def test_the_models_own_n_steps_is_honoured_and_a_second_one_is_refused(tmp_path):
    options = {"n_steps": 3, "gamma": 0.9}
    theirs = agent(DQN, new_env(), **options).learn(60)
    assert torch.equal(weights(theirs), weights(agent(DQN, new_env(), **options, **on_disk(None)).learn(60)))
    with pytest.raises(mmreplay.SchemaError, match="n_steps is 3 in the model, but 2"):
        agent(DQN, new_env(), **options, **on_disk(None, n_steps=2, gamma=0.9))
