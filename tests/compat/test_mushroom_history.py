"""The windows that MushroomRL's policies see while they act."""

import numpy as np
import pytest
from mushroom_model import FORMS, Model, agent, assert_same, mdp, random_rows

import mmreplay
from mmreplay.compat.mushroom import HistoryManager


@pytest.mark.parametrize(
    "lengths, expected",
    [((None, None), (1, 0, False, 0)), ((4, 2), (4, 2, True, 3)), ((1, 2), (1, 2, True, 2))],
)
def test_a_manager_describes_its_streams(lengths, expected):
    m = HistoryManager.default_streams(mdp(), agent(), *lengths)
    assert (m.history_length, m.action_history_length, m.uses_action, m.max_reach) == expected


def test_a_manager_without_streams_passes_the_state_through():
    manager, state = HistoryManager(agent()), object()
    manager.record_action(3)
    assert manager(state) == (state, {})


@pytest.mark.parametrize("backend", ["numpy", "torch"])
@pytest.mark.parametrize("envs", [None, 3])
@pytest.mark.parametrize("actions", [1, 3])
def test_online_windows_are_those_that_the_model_rebuilds(backend, envs, actions):
    rng, form = np.random.default_rng(actions), FORMS[2 * (backend == "torch")]
    manager = HistoryManager.default_streams(mdp(), agent(backend), 3, actions)
    manager.add_stream("goal", 2, (3,), np.float64)
    models = [Model(99, 1, 3, actions, 0, 0.5) for _ in range(envs or 1)]
    starts, seen = [True] * len(models), []

    def joined(values):
        return np.array(values if envs else values[0])

    for _ in range(40):
        if envs:
            manager.reset_vectorized(form(starts))
        elif starts[0]:
            manager.reset()
        rows = random_rows(rng, len(models))
        state, action, goal = (form(joined([row[column] for row in rows])) for column in (0, 1, 6))
        seen.append(manager(state, goal=goal))
        manager.record_action(action)
        action[:] = 0  # the caller's array is its own again
        for model, row in zip(models, rows, strict=True):
            model.add([row])
        starts = [row[5] for row in rows]
    for t, (state, others) in enumerate(seen):
        assert list(others) == ["action_history", "goal"]
        assert_same(state, joined([model.sample(t)[0] for model in models]), backend)
        assert_same(others["action_history"], joined([model.sample(t)[-1] for model in models]), backend)
        assert_same(others["goal"], joined([model.window(6, t, 2, 0) for model in models]), backend)


def test_a_missing_value_is_zeros_and_a_refused_one_pushes_nothing(tmp_path):
    stream = {"length": 2, "shape": (), "dtype": int}
    manager = HistoryManager(agent(), {"obs_history": stream, "goal": stream})
    manager(1, goal=5)
    with pytest.raises(mmreplay.SchemaError, match="goal"):
        manager(2, goal=[1, 2])
    state, others = manager()
    assert (state.tolist(), others["goal"].tolist()) == ([1, 0], [5, 0])
    manager(3)
    manager.save(tmp_path / "manager.msh")
    assert HistoryManager.load(tmp_path / "manager.msh")(4)[0].tolist() == [0, 4]
