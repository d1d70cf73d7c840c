"""mmreplay.compat.xuance against XuanCe 1.4.4: the same calls, and XuanCe's own agents."""

import inspect
import random
from argparse import Namespace
from copy import deepcopy

import numpy as np
import pytest
import torch
import xuance
from gymnasium import spaces
from xuance.common import memory_tools as theirs
from xuance.torch.agents import REGISTRY_Agents

import mmreplay
from mmreplay.compat import xuance as ours

VECTOR, CHOICE = spaces.Box(-1, 1, (3,)), spaces.Discrete(4)
SPACES = [
    (VECTOR, CHOICE),
    ({"z": VECTOR, "a": CHOICE}, spaces.Box(-1, 1, (2,))),
    ((2, 2), spaces.MultiDiscrete([3, 3])),
]


def assert_same(got, wanted, tolerance=0):
    assert type(got) is type(wanted)
    if isinstance(wanted, dict):
        assert list(got) == list(wanted)
        for key in wanted:
            assert_same(got[key], wanted[key], tolerance)
    elif isinstance(wanted, np.ndarray):
        assert (got.shape, got.dtype, got.flags.writeable) == (wanted.shape, wanted.dtype, True)
        if tolerance and wanted.dtype != object:
            np.testing.assert_allclose(got, wanted, tolerance, tolerance)
        else:
            np.testing.assert_array_equal(got, wanted)
    else:
        assert got == wanted


def assert_same_attributes(mine, original, tolerance=0):
    for name, wanted in vars(original).items():
        if not name.startswith("_") and name != "memory":
            got = getattr(mine, name)
            if isinstance(wanted, np.ndarray):
                got = np.array(got)
            elif isinstance(wanted, dict) and not name.endswith(("space", "shape")):
                got = {key: np.array(column) for key, column in got.items()}
            assert_same(got, wanted, tolerance)
    assert mine.full == original.full


def seeded(seed, call, *arguments):
    """The result, and the generators' next numbers, which show that they were used alike."""
    np.random.seed(seed)
    random.seed(seed)
    return {"batch": call(*arguments), "next": (np.random.random(), random.random())}


def both(name, *arguments):
    return getattr(ours, name)(*arguments), getattr(theirs, name)(*arguments)


def values(rng, space, envs):
    """Mostly arrays of some dtype, but also all else that an assignment takes."""
    if isinstance(space, dict):
        return {key: values(rng, member, envs) for key, member in space.items() if rng.random() < 0.9}
    array = rng.random((envs, *getattr(space, "shape", space))) * 200
    forms = [array, array.astype(np.float32), array.astype(int), array > 100, array.tolist(), array[0], 0.5]
    return forms[rng.integers(len(forms))]


def step(rng, envs, *parts):
    return [values(rng, space, envs) if rng.random() < 0.9 else None for space in parts]


@pytest.mark.parametrize("name", ours.__all__)
def test_the_parameters_are_the_same(name):
    def parameters(function):
        listed = inspect.signature(function).parameters.values()
        return [(p.name, p.default) for p in listed if p.kind is p.POSITIONAL_OR_KEYWORD]

    mine, original = getattr(ours, name), getattr(theirs, name)
    assert parameters(mine) == parameters(original)
    for method, function in inspect.getmembers(original, inspect.isfunction):
        if method != "_sample_proportional":
            assert parameters(getattr(mine, method)) == parameters(function)


@pytest.mark.parametrize("shape", [None, (), (2, 3), {}, {"a": (2,), "b": None, "c": [1]}], ids=str)
def test_the_functions_agree(shape):
    def outcome(module):
        memory = module.create_memory(shape, 2, 3, np.int16)
        data = dict.fromkeys(list(shape)[1:], 7.5) if isinstance(shape, dict) else shape and 7.5
        module.store_element(7.5 if shape == () else data, memory, 1)
        return {"memory": memory, "batch": module.sample_batch(memory, ([0, 1], [1, 2]))}

    assert_same(outcome(ours), outcome(theirs))


@pytest.mark.parametrize("name", ["DummyOffPolicyBuffer", "DummyOffPolicyBuffer_Atari"])
@pytest.mark.parametrize("envs", [1, 3])
@pytest.mark.parametrize(("obs", "action"), SPACES)
def test_off_policy_buffers_agree(name, envs, obs, action):
    rng, (mine, original) = np.random.default_rng(envs), both(name, obs, action, {"x": ()}, envs, 7 * envs, 5)
    for number in range(30):
        given = step(rng, envs, obs, action, (), (), obs)
        assert mine.store(*given) is original.store(*given)
        assert_same_attributes(mine, original)
        size = [None, 9][number % 2]
        assert_same(seeded(number, mine.sample, size), seeded(number, original.sample, size))


@pytest.mark.parametrize("name", ["DummyOnPolicyBuffer", "DummyOnPolicyBuffer_Atari"])
@pytest.mark.parametrize(("use_gae", "use_advnorm"), [(True, True), (False, False)])
@pytest.mark.parametrize("auxiliary", [None, {}, {"old_logp": (), "old_dist": None}], ids=str)
@pytest.mark.parametrize(("obs", "action"), SPACES)
def test_on_policy_buffers_agree(name, use_gae, use_advnorm, auxiliary, obs, action):
    rng = np.random.default_rng(0)
    mine, original = pair = both(name, obs, action, auxiliary, 3, 8, use_gae, use_advnorm, 0.9, 0.8)
    for number in range(60):
        given = [*step(rng, 3, obs, action), *rng.normal(size=(2, 3)), rng.random(3) < 0.2]
        extra = auxiliary and {"old_logp": rng.random(3), "old_dist": [object(), "b", 3]}
        ending, value, indexes = rng.integers(3), rng.normal(), rng.permutation(24)[:10]
        for buffer in pair:
            buffer.store(*given, extra)
            if number % 3 == 0:
                buffer.finish_path(value, ending)
        assert_same_attributes(mine, original, 1e-5)
        if original.full:
            assert_same(mine.sample(indexes), original.sample(indexes), 1e-5)
        if number % 20 == 19:  # so it has wrapped
            for buffer in pair:
                buffer.clear()
                buffer.start_ids[:] = 0  # the original forgets this
                buffer.finish_path(value, 0)


def correct_the_total(monkeypatch):
    """The original leaves its newest slot out of the total mass."""
    monkeypatch.setattr(theirs.SumSegmentTree, "sum", lambda tree, *bounds: tree._value[1])


@pytest.mark.parametrize(("envs", "slots", "alpha"), [(1, 5, 0.6), (3, 40, 1.0), (2, 1100, 0.3)])
def test_prioritized_buffers_agree_but_for_the_corrections(monkeypatch, envs, slots, alpha):
    correct_the_total(monkeypatch)
    rng = np.random.default_rng(slots)
    mine, original = pair = both("PerOffPolicyBuffer", VECTOR, CHOICE, None, envs, envs * slots, 16, alpha)
    for number in range(60):
        for _ in range(1 + slots // 30):
            given = step(rng, envs, VECTOR, CHOICE, (), (), VECTOR)
            for buffer in pair:
                buffer.store(*given)
        got, wanted = seeded(number, mine.sample, 0.4), seeded(number, original.sample, 0.4)
        assert list(got["batch"]) == list(wanted["batch"])
        assert_same(got["batch"].pop("weights"), wanted["batch"].pop("weights") ** -0.4, 1e-9)
        assert_same(got, wanted)
        slots_drawn = got["batch"]["step_choices"]
        priorities = rng.exponential(2, slots_drawn.size) * (rng.random(slots_drawn.size) < 0.9)
        for buffer in pair:
            buffer.update_priorities(slots_drawn, priorities)
    assert_same_attributes(mine, original)


@pytest.mark.parametrize("module", [ours, theirs])
@pytest.mark.parametrize(("episode_length", "lookup_length"), [(50, 4), (3, 6), (50, 50)])
def test_recurrent_buffers_agree(module, episode_length, lookup_length):
    rng = np.random.default_rng(0)
    mine, original = both(
        "RecurrentOffPolicyBuffer", VECTOR, CHOICE, None, 2, 12, 3, episode_length, lookup_length
    )
    for number in range(30):
        episode, reward = module.EpisodeBuffer(), [int, float, np.float32][number // 10]
        episode.obs.append(rng.random(3, np.float32))
        length = rng.integers(1, 12)
        for t in range(length):
            episode.put(
                [rng.random(3, np.float32), rng.integers(4), reward(rng.normal() * 5), t == length - 1]
            )
        mine.store(episode)
        original.store(episode)
        assert_same_attributes(mine, original)
        assert mine.can_sample() == original.can_sample()
        assert_same(seeded(number, mine.sample), seeded(number, original.sample))
        for got, wanted in zip(mine.memory, original.memory, strict=True):
            assert_same(got.sample(5, 1), theirs.EpisodeBuffer.sample(wanted, 5, 1))


@pytest.mark.parametrize("envs", [1, 3])
def test_sequential_buffers_agree_where_the_original_is_right(monkeypatch, envs):
    base = theirs.Buffer.__init__  # the original's constructor leaves two of its arguments out
    monkeypatch.setattr(theirs.Buffer, "__init__", lambda *given: base(*given, envs, 10 * envs))
    mine, original = both("SequentialReplayBuffer", VECTOR, CHOICE, None, envs, 10 * envs, 6)
    rng = np.random.default_rng(0)
    for number in range(35):
        given = step(rng, envs, VECTOR, CHOICE, (), (), (), ())
        mine.store(*given)
        original.store(*given)
        assert_same_attributes(mine, original)
        for length in range(1, original.ptr + 1):
            assert_same(seeded(number, mine.sample, length), seeded(number, original.sample, length))


def train(algorithm, steps, path=None, **settings):
    """Trains XuanCe's agent on CartPole, with our buffer if there is a path. Returns it and the weights."""
    settings = Namespace(device="cpu", parallels=4, start_training=100, **settings)
    config = xuance.get_arguments(algorithm, "classic_control", "CartPole-v1", parser_args=settings)
    torch.set_num_threads(1)  # on a busy machine, more spend their time waiting for each other
    torch.manual_seed(0)
    np.random.seed(0)
    random.seed(0)
    agent = REGISTRY_Agents[config.agent](config, xuance.make_envs(config))
    if path:
        kind = type(agent.memory)
        given = {
            name: vars(agent.memory).get(name, config.__dict__.get("PER_alpha"))
            for name in inspect.signature(kind).parameters
        }
        agent.memory = getattr(ours, kind.__name__)(**given, path=path)
    before = torch.nn.utils.parameters_to_vector(agent.policy.parameters()).detach()
    agent.train(steps)
    agent.finish()
    after = torch.nn.utils.parameters_to_vector(agent.policy.parameters()).detach()
    assert (after - before).abs().max() > 1e-3
    return agent.memory, after.numpy()


@pytest.mark.parametrize("algorithm", ["dqn", "perdqn", "drqn"])
def test_off_policy_agents_learn_the_very_same_weights(tmp_path, monkeypatch, algorithm):
    monkeypatch.chdir(tmp_path)
    correct_the_total(monkeypatch)
    # The original keeps references, and the DRQN agent then overwrites an episode's last observation.
    keep = theirs.RecurrentOffPolicyBuffer.store
    monkeypatch.setattr(
        theirs.RecurrentOffPolicyBuffer, "store", lambda b, episode: keep(b, deepcopy(episode))
    )
    settings = {"buffer_size": 400, "batch_size": 16, "training_frequency": 4}
    original, wanted = train(algorithm, 200, **settings)
    mine, got = train(algorithm, 200, tmp_path / "s", **settings)
    np.testing.assert_array_equal(got, wanted)
    assert (mine.ptr, mine.size) == (original.ptr, original.size)
    assert mmreplay.open(tmp_path / "s").sample(5)["obs"].shape == (5, 4)


@pytest.mark.parametrize("algorithm", ["ppo", "ppg"])
def test_on_policy_agents_learn_the_same_weights_up_to_rounding(tmp_path, monkeypatch, algorithm):
    monkeypatch.chdir(tmp_path)
    settings = {"horizon_size": 32, "n_epochs": 2, "n_minibatch": 2}
    original, wanted = train(algorithm, 110, **settings)
    mine, got = train(algorithm, 110, tmp_path / "s", **settings)
    np.testing.assert_allclose(got, wanted, atol=1e-4)
    assert mine.size == original.size == 110 % 32
    np.testing.assert_allclose(mine.observations, original.observations, atol=1e-5)
