"""The EvoRL buffer against evorl-jax's own, call by call and under its DQN workflow."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from evorl.algorithms.dqn import DQNWorkflow
from evorl.envs import Box, Discrete, Env, EnvState
from evorl.replay_buffers import ReplayBuffer as Original
from evorl.sample_batch import SampleBatch
from evorl.types import PyTreeDict
from omegaconf import OmegaConf

import mmreplay
from mmreplay.compat.evorl import ReplayBuffer


def batch(rng, *rows):
    def noise(dtype, *shape):
        return jnp.asarray(rng.normal(size=rows + shape).astype(np.float32) * 9, dtype)

    env_extras = PyTreeDict(ori_obs=noise("float32", 3), termination=noise("float32"), half=noise("bfloat16"))
    extras = PyTreeDict(policy_extras=PyTreeDict(), env_extras=env_extras)
    return SampleBatch(
        obs=noise("float32", 3), actions=noise("int32"), rewards=noise("float32"), extras=extras
    )


def assert_same(ours, theirs):
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        assert (type(a), a.dtype, a.shape) == (type(b), b.dtype, b.shape)
        assert np.array_equal(a, b)


@pytest.mark.parametrize("wrap", [lambda function: function, jax.jit], ids=["eager", "jit"])
def test_the_same_calls_give_the_same_results(wrap, tmp_path):
    def run(buffer):
        @wrap
        def turn(state, xs, mask, key):
            state = buffer.add(state, xs, mask)
            many = jax.vmap(lambda key: buffer.sample(state, key))(jax.random.split(key))
            counters = state.current_index, state.buffer_size, buffer.can_sample(state), buffer.is_full(state)
            return state, (counters, buffer.sample(state, key), many)

        rng, results = np.random.default_rng(0), []
        state = buffer.init(batch(rng))
        for number in range(12):
            mask = jnp.asarray(rng.random(5) < 0.6) if number % 2 else None
            state, result = turn(state, batch(rng, 5), mask, jax.random.PRNGKey(number))
            results.append(result)
        return results, jax.tree.map(lambda column: np.asarray(column), state.data)

    settings = {"capacity": 13, "sample_batch_size": 8, "min_sample_timesteps": 9}
    ours = ReplayBuffer(**settings, path=tmp_path)
    assert_same(run(ours), run(Original(**settings)))
    ours.close()
    stored = mmreplay.open(tmp_path).sample(2)
    assert (stored["next_obs"].shape, stored["action"].dtype) == ((2, 3), np.int32)


class Walk(Env):
    """A point that is paid for going right, and starts again after 25 steps."""

    obs_space = Box(low=jnp.full(2, -9.0), high=jnp.full(2, 9.0))
    action_space = Discrete(n=2)

    def __init__(self, _, parallel, **options):
        self.num_envs = parallel

    def reset(self, key):
        obs, zeros = jnp.zeros((self.num_envs, 2), "float32"), jnp.zeros(self.num_envs, "float32")
        info = PyTreeDict(ori_obs=obs, termination=zeros)
        return EnvState(env_state=None, obs=obs, reward=zeros, done=zeros, info=info)

    def step(self, state, action):
        reward = action.astype("float32") - 0.5
        after = state.obs + jnp.stack([reward, jnp.ones_like(reward)], -1)
        done = (after[:, 1] == 25).astype("float32")
        info = PyTreeDict(ori_obs=after, termination=done)
        return state.replace(obs=jnp.where(done[:, None], 0, after), reward=reward, done=done, info=info)


def test_dqn_learns_the_very_same_weights(tmp_path, monkeypatch):
    monkeypatch.setattr("evorl.algorithms.dqn.create_env", Walk)
    config = {
        "env": {"max_episode_steps": 25},
        "agent_network": {"q_hidden_layer_sizes": [16], "value_obs_key": ""},
        "exploration_epsilon": {"start": 1.0, "end": 0.1, "exploration_fraction": 0.5},
        "optimizer": {"lr": 1e-3, "grad_clip_norm": 10.0},
        "checkpoint": {"enable": False},
        **{"num_envs": 4, "num_eval_envs": 1, "rollout_length": 2, "fold_iters": 20, "total_timesteps": 1000},
        **{"random_timesteps": 32, "learning_start_timesteps": 64, "replay_buffer_capacity": 100},
        **{"batch_size": 16, "num_updates_per_iter": 2, "target_network_update_freq": 1, "tau": 0.1},
        **{"discount": 0.99, "target_type": "DDQN", "normalize_obs": False},
    }
    workflow = DQNWorkflow.build_from_config(OmegaConf.create(config), enable_jit=False)

    def train(buffer):
        workflow.replay_buffer = buffer
        first = workflow.init(jax.random.PRNGKey(0))
        last = jax.jit(lambda state: workflow._multi_steps(state))(first)[1]
        assert last.replay_buffer_state.buffer_size == 100
        return [jax.tree.leaves(state.agent_state.params) for state in (first, last)]

    _, expected = train(workflow.replay_buffer)
    before, after = train(ReplayBuffer(capacity=100, sample_batch_size=16, path=tmp_path, num_envs=4))
    workflow.replay_buffer.close()
    assert not all(map(np.array_equal, before, after))
    for ours, theirs in zip(after, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)
    with mmreplay.open(tmp_path) as store:
        assert store.total_added == 64 + 20 * 8 and len(store.episodes) < 25
