"""Record and `add_vector` take what batched simulators and MiniGrid give."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

import mmreplay

torch = pytest.importorskip("torch")
TensorDict = pytest.importorskip("tensordict").TensorDict


class Remote(torch.Tensor):
    """Like a tensor on a GPU, it gives numpy nothing until it is moved."""

    def __array__(self, *_, **__):
        raise TypeError("use Tensor.cpu() first")

    def cpu(self):
        return self.as_subclass(torch.Tensor)


PACKINGS = {
    "tensor": lambda values: values,
    "dict": lambda values: {"a": values, "b": {"c": values.bfloat16()}},
    "remote": lambda values: {"a": values.as_subclass(Remote), "b": {"c": values.clone().requires_grad_()}},
    "TensorDict": lambda values: TensorDict({"a": values, "b": {"c": values}}, batch_size=[3]),
}


class Arms:
    """Arm i observes 10 i + t, and its episodes have i + 1 steps. Every step is written to one tensor."""

    num_envs, metadata = 3, {"autoreset_mode": AutoresetMode.SAME_STEP}  # noqa: RUF012
    single_action_space, action_space = spaces.Box(-9, 9, ()), spaces.Box(-9, 9, (3,))

    def __init__(self, packing, gives_final_obs=True):
        self.pack, self.gives_final_obs, box = PACKINGS[packing], gives_final_obs, spaces.Box(0, 99, ())
        self.single_observation_space = (
            box if packing == "tensor" else spaces.Dict(a=box, b=spaces.Dict(c=box))
        )
        self.observation_space = batch_space(self.single_observation_space, 3)

    def reset(self, *, seed=None, options=None):
        self.values = torch.tensor([0.0, 10, 20])
        return self.pack(self.values), {}

    def step(self, action):
        self.values += 1
        ended = self.values == torch.tensor([1, 12, 23])
        info = {"final_obs": self.pack(self.values.clone())} if self.gives_final_obs else {}
        self.values[ended] -= self.values[ended] % 10
        results = torch.ones(3), torch.zeros(3, dtype=bool), ended
        return self.pack(self.values), *(result.as_subclass(Remote) for result in results), info


def recorded(make, base, *arguments):
    env = type("Simulator", (Arms, base), {})(*arguments)
    buffer = make(env.single_observation_space, env.single_action_space)
    env = mmreplay.Record(env, buffer)
    assert isinstance(env, base) and env.num_envs == 3
    env.reset()
    for action in range(3):
        obs, *_ = env.step(torch.ones(3, requires_grad=True) * action)
    assert isinstance(obs, type(env.unwrapped.pack(torch.zeros(3))))
    return buffer.get(buffer.ids())


@pytest.mark.parametrize("base", [gym.Env, VectorEnv])
@pytest.mark.parametrize("packing", PACKINGS)
def test_a_simulators_steps_are_stored_with_their_final_observations(make, base, packing):
    steps = recorded(make, base, packing)
    before = np.array([0, 10, 20, 0, 11, 21, 0, 10, 22])
    for key, values in (("obs", before), ("next_obs", before + 1)):
        np.testing.assert_equal(
            steps[key], values if packing == "tensor" else {"a": values, "b": {"c": values}}
        )
    assert steps["action"].tolist() == [0, 0, 0, 1, 1, 1, 2, 2, 2]
    assert np.flatnonzero(steps["truncated"]).tolist() == [0, 3, 4, 6, 8]


def test_final_observations_that_a_simulator_does_not_give_are_unknown(make):
    steps = recorded(make, gym.Env, "tensor", False)
    assert steps["next_obs"].tolist() == [0, 11, 21, 0, 0, 22, 0, 11, 0]
    assert (steps["has_next_obs"] == ~steps["truncated"]).all()


def test_add_vector_takes_tensors_for_every_argument(make):
    buffer, obs = make(Arms("dict").single_observation_space), PACKINGS["TensorDict"](torch.ones(3))
    numbers, no = torch.arange(3).as_subclass(Remote), torch.zeros(3, dtype=bool).as_subclass(Remote)
    ids = buffer.add_vector(
        obs, numbers, numbers, obs, no, no, streams=numbers + 4, priority=numbers, mask=~no
    )
    assert buffer.get(ids, fields=["stream"])["stream"].tolist() == [4, 5, 6]
    assert buffer.priorities(ids).tolist() == [0, 1, 2]
    obs["d"] = torch.ones(3)
    with pytest.raises(mmreplay.SchemaError, match="obs/d is not a field"):
        buffer.add_vector(obs, numbers, numbers, obs, no, no)


def test_a_single_env_may_be_given_an_action_with_a_gradient(make):
    class Detaching(gym.ActionWrapper):
        def action(self, action):
            return action.detach().numpy()

    env = Detaching(gym.make("Pendulum-v1"))
    env = mmreplay.Record(env, buffer := make(env.observation_space, env.action_space))
    env.reset()
    env.step(torch.ones(1, requires_grad=True) / 2)
    assert buffer.get(0)["action"].tolist() == [0.5]


@pytest.mark.parametrize("name", ["MiniGrid-Fetch-5x5-N2-v0", "BabyAI-BossLevel-v0"])
@pytest.mark.parametrize("mode", [None, AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_minigrids_missions_are_stored_as_text(make, name, mode):
    pytest.importorskip("minigrid")
    new, seen = partial(gym.make, name, max_episode_steps=2), []

    class Watched(gym.ObservationWrapper):
        def observation(self, obs):
            seen.append((obs["mission"], obs["direction"], obs["image"].tolist()))
            return obs

    spaces = new().observation_space, new().action_space
    buffer, inner = make(*spaces), Watched(new())
    inner = (
        gym.vector.SyncVectorEnv([lambda: inner], autoreset_mode=mode)
        if mode
        else gym.wrappers.Autoreset(inner)
    )
    env = mmreplay.Record(inner, buffer)
    env.reset(seed=0)
    while len(buffer) < 8:
        env.step(np.array([1]) if mode else 1)
    steps = buffer.get(buffer.ids())
    for key, start in (("obs", 0), ("next_obs", 1)):
        stored = zip(*(steps[key][part].tolist() for part in ("mission", "direction", "image")), strict=True)
        assert list(stored) == [seen[3 * episode + t + start] for episode in range(4) for t in range(2)]
    assert len(set(steps["obs"]["mission"])) > 1
    mmreplay.create(buffer.path, *spaces, exist_ok=True).close()
