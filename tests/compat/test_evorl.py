"""The EvoRL buffer against a list of slots. tests/upstream has it against EvoRL itself."""

import collections
import copy
import dataclasses
import pickle
import signal
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mmreplay
from mmreplay.compat.evorl import AbstractReplayBuffer, ReplayBuffer, ReplayBufferState

KEY = jax.random.PRNGKey(0)
Pair = collections.namedtuple("Pair", "left right")


class Extras(dict):
    pass


@dataclasses.dataclass(frozen=True)
class Batch:
    obs: object
    rewards: object
    dones: object
    extras: object


def rows(numbers, xp=np):
    n = xp.asarray(numbers, "int32")
    obs = xp.stack([n, -n], -1).astype("float32")
    return {"obs": obs, "next_obs": obs + xp.array([1, -1], "float32"), "actions": n, "dones": n % 5 == 0}


def start(capacity=8, xp=np, **options):
    buffer = ReplayBuffer(capacity=capacity, sample_batch_size=16, **options)
    return buffer, buffer.init(rows(0, xp))


def assert_same_bits(ours, expected):
    assert jax.tree.structure(ours) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(expected), strict=True):
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        assert np.asarray(a).tobytes() == np.asarray(b).tobytes()


@pytest.mark.parametrize(("is_jit", "num_envs"), [(False, 1), (False, 3), (True, 1)])
def test_masked_adds_and_samples_match_a_list_of_slots(is_jit, num_envs):
    buffer, state = start(7, jnp if is_jit else np, num_envs=num_envs)
    add, sample = (jax.jit(f) if is_jit else f for f in (buffer.add, buffer.sample))
    rng, slots, total = np.random.default_rng(0), np.zeros(7, int), 0
    for turn in range(30):
        numbers = 100 * turn + np.arange(rng.choice([0, 4, 17]) if turn else 4)
        mask = rng.integers(0, 3, len(numbers)) if turn % 2 else None
        state = add(state, rows(numbers), mask)
        for number in numbers if mask is None else numbers[mask != 0]:
            slots[total % 7], total = number, total + 1
        assert_same_bits([state.current_index, state.buffer_size], list(np.int32([total % 7, min(total, 7)])))
        assert_same_bits(buffer.is_full(state), np.array(total >= 7))
        key = jax.random.key(turn)
        assert_same_bits(sample(state, key), rows(slots[jax.random.randint(key, (16,), 0, min(total, 7))]))
        assert np.array_equal(state.data["actions"], slots)


def test_scan_keeps_each_sample_before_the_next_add_even_under_vmap():
    buffer, state = start(2, jnp)

    def step(state, n):
        before = jax.vmap(jax.vmap(lambda key: buffer.sample(state, key)))(jax.random.split(KEY, (2, 3)))
        return buffer.add(state, rows([n, n], jnp)), before["actions"]

    state = buffer.add(state, rows([0, 0]))
    state, seen = jax.jit(lambda state: jax.lax.scan(step, state, jnp.arange(1, 20)))(state)
    assert np.array_equal(seen, np.broadcast_to(np.arange(19)[:, None, None, None], (19, 2, 3, 16)))
    assert [leaf.shape for leaf in jax.tree.leaves(state)] == [(), (), ()]
    assert set(buffer.sample(state, KEY)["actions"].tolist()) == {19}


def test_tracing_stores_nothing_even_if_all_arguments_are_constants():
    buffer, state = start()
    jax.make_jaxpr(lambda: buffer.add(state, rows([1])))()
    assert buffer.add(state, rows([2])).buffer_size == 1


@pytest.mark.parametrize("reward", ["f2", "f4", "f8", "i8", "u8", "?", "c8", jnp.bfloat16])
def test_containers_and_every_bit_pattern_come_back(reward):
    rng = np.random.default_rng(0)

    def noise(dtype, *shape):
        dtype = np.dtype(dtype)
        bits = rng.integers(0, 2 if dtype.kind == "b" else 256, (400, *shape, dtype.itemsize), np.uint8)
        array = bits.view(dtype)[..., 0]
        array[:2] = -0.0
        return array

    odd = [
        noise("c16", 2),
        noise("f4", 0, 3),
        noise(jnp.float8_e4m3fn, 3),
        noise("u8"),
        noise("f4", 2, 3).T.T,
    ]
    arrays = [noise("f4", 3), noise(reward, 1), noise("f4"), noise("f4", 3), *odd]

    def tree(obs, rewards, dones, after, *odd):
        members = {"a.b": Pair(odd[0], None), "a": {"b": (odd[1], [odd[2]])}, "": odd[3], 7: odd[4]}
        return Batch(obs, rewards, dones, Extras(members, env_extras=Extras(ori_obs=after), empty=Extras()))

    buffer = ReplayBuffer(capacity=400, sample_batch_size=2000)
    state = buffer.add(buffer.init(tree(*(array[0] for array in arrays))), tree(*arrays))
    batch, slots = buffer.sample(state, KEY), np.asarray(jax.random.randint(KEY, (2000,), 0, 400))
    extras = batch.extras
    assert (type(batch), type(extras), type(extras["empty"]), extras["a.b"].right) == (
        Batch,
        Extras,
        Extras,
        None,
    )
    found = [batch.obs, batch.rewards, batch.dones, extras["env_extras"]["ori_obs"], extras["a.b"].left]
    found += [extras["a"]["b"][0], extras["a"]["b"][1][0], extras[""], extras[7]]
    assert_same_bits(found, [array[slots] for array in arrays])
    assert all(array.flags.writeable for array in found)


ONE = np.float32(1)
CHAIN = {"obs": ONE, "next_obs": 2 * ONE, "next": {"next_obs": 3 * ONE}}


@pytest.mark.parametrize("spec", [ONE, {"nothing": np.zeros(0)}, {"dones": np.True_}, CHAIN])
def test_trees_with_no_clear_observation_come_back(spec, tmp_path):
    buffer = ReplayBuffer(capacity=4, sample_batch_size=2, path=tmp_path)
    xs = jax.tree.map(lambda x: np.stack([x + x, x + x]), spec)
    assert_same_bits(buffer.sample(buffer.add(buffer.init(spec), xs), 5), xs)
    assert mmreplay.open(tmp_path).sample(3)["id"].shape == (3,)
    buffer.close()


def test_a_superseded_state_raises_even_after_a_whole_lap():
    buffer, state = start(4)
    old = buffer.add(state, rows(range(4)))
    new = buffer.add(old, rows(range(4, 8)))
    for call in (lambda: buffer.add(old, rows([9])), lambda: buffer.sample(old, KEY)):
        with pytest.raises(mmreplay.SchemaError, match="superseded"):
            call()
    with pytest.raises(Exception, match="superseded"):
        jax.block_until_ready(jax.jit(buffer.add)(old, rows([9])))
    assert np.array_equal(buffer.add(new, rows([8])).data["actions"], [8, 5, 6, 7])
    added = jax.jit(buffer.add)(start(4)[1], rows([1]))
    assert added.buffer_size == 1


@pytest.mark.parametrize(
    ("xs", "mask", "message"),
    [
        (rows([1]) | {"actions": np.array([1], np.int64)}, None, "actions has dtype int64"),
        (rows([1]) | {"more": None}, None, "in the spec"),
        (rows([1]) | {"obs": np.zeros((1, 1), np.float32)}, None, "obs has shape"),
        (rows(1), None, "has shape"),
        (rows([1]), np.ones((1, 1), bool), "one axis"),
        (rows([1]), np.ones(2, bool), "2 rows"),
    ],
)
def test_rows_that_do_not_fit_are_refused_as_upstream_does(xs, mask, message):
    buffer, state = start()
    with pytest.raises(AssertionError, match=message):
        buffer.add(state, xs, mask)
    assert buffer.can_sample(state)
    with pytest.raises(ValueError, match="empty"):
        buffer.sample(state, KEY)


def test_the_classes_are_frozen_keyword_only_pytrees():
    buffer, state = start(min_sample_timesteps=3)
    assert not jax.jit(lambda buffer, state: buffer.can_sample(state))(buffer, state)
    assert buffer.replace(min_sample_timesteps=0).can_sample(state)
    assert jax.tree.map(lambda x: x + 1, ReplayBufferState(data={"a": 1})).data == {"a": 2}
    with pytest.raises(dataclasses.FrozenInstanceError):
        state.buffer_size = 1
    for make in (lambda: ReplayBuffer(4, 2), AbstractReplayBuffer):
        with pytest.raises(TypeError):
            make()
    with pytest.raises(mmreplay.SchemaError, match="capacity"):
        buffer.replace(capacity=9).add(state, rows([1]))
    with pytest.raises(mmreplay.SchemaError, match="narrow"):
        jax.jit(buffer.sample)(buffer.init(np.float64(0)), KEY)


def test_no_two_inits_or_copies_share_storage(tmp_path):
    buffer, first = start()
    first = buffer.add(first, rows([1]))
    for other in (buffer.init(rows(0)), copy.deepcopy(first), pickle.loads(pickle.dumps(first))):
        assert 2 in np.asarray(buffer.add(other, rows([2])).data["actions"])
    assert set(copy.deepcopy(buffer).sample(first, KEY)["actions"]) == {1}
    buffer, state = start(path=tmp_path)
    with pytest.raises(mmreplay.LockedError, match="another init"):
        buffer.init(rows(0))
    buffer.add(state, rows([3]))
    buffer.close()
    with pytest.raises(mmreplay.SchemaError, match="actions is int32 of shape .* in the store, not absent"):
        buffer.init({"obs": np.zeros(2, np.float32)})
    assert buffer.init(rows(0)).buffer_size == 1


def test_rows_added_without_jax_survive_a_kill(tmp_path):
    script = """
import os, sys
sys.modules["jax"] = None
import numpy as np
from mmreplay.compat.evorl import ReplayBuffer
buffer = ReplayBuffer(capacity=8, sample_batch_size=64, path=sys.argv[1])
state = buffer.add(buffer.init({"n": np.int32(0)}), {"n": np.arange(11, dtype=np.int32)})
assert set(buffer.sample(state, np.uint32([0, 1]))["n"]) == set(range(3, 11))
os.kill(os.getpid(), 9)
"""
    assert subprocess.run([sys.executable, "-c", script, tmp_path]).returncode == -signal.SIGKILL
    state = ReplayBuffer(capacity=8, sample_batch_size=4, path=tmp_path).init({"n": jnp.int32(0)})
    assert (state.current_index, state.buffer_size) == (3, 8)
    assert np.array_equal(state.data["n"], [8, 9, 10, 3, 4, 5, 6, 7])


def test_interleaved_atari_games_make_an_ordinary_store_with_whole_episodes(atari_play, tmp_path):
    steps = [step for pair in zip(atari_play[2][:100], atari_play[2][300:400], strict=True) for step in pair]
    obs, action, reward, after, terminated, _ = map(np.array, zip(*steps, strict=True))
    env_extras = {"ori_obs": after, "termination": terminated.astype(np.float32)}
    xs = {
        "obs": obs,
        "actions": action.astype(np.int32),
        "rewards": reward,
        "extras": {"env_extras": env_extras},
    }
    buffer = ReplayBuffer(capacity=200, sample_batch_size=32, path=tmp_path, num_envs=2)
    state = jax.jit(buffer.add)(buffer.init(jax.tree.map(lambda x: x[0], xs)), xs)
    slots = np.asarray(jax.random.randint(KEY, (32,), 0, 200))
    assert_same_bits(jax.jit(buffer.sample)(state, KEY), jax.tree.map(lambda x: x[slots], xs))
    buffer.close()
    with mmreplay.open(tmp_path) as store:
        batch = store.sample(32)
        assert np.array_equal(batch["next_obs"], after[batch["id"]])
        assert np.array_equal(batch["action"], action[batch["id"]])
        assert len(store.episodes) == 2
