"""`windows=` gives what looking up each step by itself would."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Text, Tuple
from model import DERIVED, Model, Player, assert_same, map_leaves, play, stack

import mmreplay

SPACE = Dict(
    {
        "camera": Box(0, 255, (2, 32, 32), np.uint8),
        "goal": Box(0, 1, (3,)),
        "pair": Tuple((Discrete(3), Text(4))),
        "a/b": Discrete(3),
    }
)
WINDOWS = {
    "obs": [-1, 0],
    "next_obs": [-1, 0],
    "action": range(7),
    "reward": np.array([3, -40, 0, 0, 1 << 62, -2]),
    "has_next_obs": (-1, 0),
    "terminated": [0, 1],
    "extras": [2],
    "id": range(-12, 12, 5),
    "t": [1, -1],
}


def rng():
    return np.random.default_rng(3)


def slowly(model, ids, windows, n_step=1, gamma=None):
    """The batch, a step at a time. Windows are named by keys."""
    batch, valid = model.get(ids, n_step, gamma), {}
    for key, offsets in windows.items():
        is_later = key in ("next_obs", "has_next_obs")
        anchors = [model.window(id, n_step)[-1].id if is_later else id for id in ids]
        moves = [[model.shift(anchor, int(offset)) for offset in offsets] for anchor in anchors]
        batch[key] = stack([stack([model.transition(id)[key] for id, _ in row]) for row in moves])
        valid[key] = np.array([[is_exact for _, is_exact in row] for row in moves])
    keys = batch.keys() - set(DERIVED) | windows.keys()
    return {key: batch[key] for key in keys} | {"valid": valid}


@pytest.fixture
def played(make):
    buffer, model = make(SPACE, extras={"value": Box(0, 1, ())}, capacity=60), Model(60)
    play(buffer, model, 90, streams=3, frames=(2, 0), irregular=0.03, ending=0.1)
    return buffer, model


@pytest.mark.parametrize("n_step", [1, 3])
@pytest.mark.parametrize("streams", [1, 3])
@pytest.mark.parametrize("options", [{"compression": "none"}, {"compression": "lz4", "frame_stack": 2}])
def test_windows_match_the_twin(make, tiny_files, options, streams, n_step):
    space = SPACE if "frame_stack" not in options else Dict({"camera": SPACE["camera"], "text": Text(3)})
    buffer, model = make(space, extras={"value": Box(0, 1, ())}, capacity=60, **options), Model(60)
    play(buffer, model, 90, streams=streams, frames=(2, 0), irregular=0.03, ending=0.1)
    expected = slowly(model, model.ids(), WINDOWS, n_step, 0.5)
    assert expected["valid"]["action"].any(axis=0).all() and not expected["valid"]["obs"].all()
    with mmreplay.open(buffer.path) as reader:  # it has no file mapped yet, so every kernel stops
        assert_same(reader.get(model.ids(), n_step=n_step, gamma=0.5, windows=WINDOWS), expected)


@pytest.mark.parametrize("streams", [1, 2])
def test_windows_stop_at_deleted_steps_and_see_updates(make, streams):
    buffer, model = make(extras={"value": Box(0, 1, ())}), Model()
    player = Player(buffer.observation_space, buffer.action_space, buffer.reward_space, buffer.extras)
    for number in range(60):  # streams that take turns evenly let a move go straight to its target
        step = player.step(number % streams, ending=0.02) | {"stream": number % streams}
        assert buffer.add(**step) == model.add(**step)
    buffer.get(0, windows=WINDOWS)
    assert buffer.delete([0, 14, 15, 31, 59]) == model.delete([0, 14, 15, 31, 59])
    buffer.update([13, 33], {"action": [7, 8]})
    model.update([13, 33], [{"action": np.int64(7)}, {"action": np.int64(8)}])
    windows = WINDOWS | {"episode": [-3, 3]}
    expected = slowly(model, model.ids(), windows)
    assert_same(buffer.get(model.ids(), windows=windows), expected)
    moves = np.array([[model.shift(id, offset) for offset in (-3, 3)] for id in model.ids()])
    assert_same(buffer.shift(buffer.ids()[:, None], [-3, 3]), (moves[..., 0], moves[..., 1] == 1))


def test_sample_draws_the_same_steps_and_weights_with_windows(played):
    buffer, model = played
    buffer.update_priorities(buffer.ids(), np.arange(60.0))
    options = {"n_step": 2, "gamma": 0.5, "prioritized": True}
    plain, windows = buffer.sample(300, rng=rng(), **options), {"obs": [-2, 0], "action": range(4), "t": [0]}
    expected = slowly(model, plain["id"].tolist(), windows, 2, 0.5) | {"weight": plain["weight"]}
    assert_same(buffer.sample(300, rng=rng(), windows=windows, **options), expected)


def test_an_epoch_fills_out_and_cuts_its_last_batch(played):
    buffer, model = played
    out = buffer.sample(25, windows=WINDOWS)
    sizes = []
    for batch in buffer.epoch(25, shuffle=False, windows=WINDOWS, out=out):
        assert_same(batch, slowly(model, model.ids()[sum(sizes) :][:25], WINDOWS))
        assert np.shares_memory(batch["valid"]["obs"], out["valid"]["obs"])
        sizes.append(len(batch["id"]))
    assert sizes == [25, 25, 10]


@pytest.mark.parametrize("shape", [(), (0,), (2, 3)])
def test_the_axis_of_a_window_follows_those_of_the_ids(played, shape):
    buffer, model = played
    expected = map_leaves(
        lambda leaf: np.broadcast_to(leaf[0, ...], shape + leaf.shape[1:]), slowly(model, [70], WINDOWS)
    )
    assert_same(buffer.get(np.full(shape, 70), windows=WINDOWS), expected)


def test_the_innermost_path_counts_and_fields_limit_a_window(played):
    buffer, model = played
    ids = model.ids()
    near, far = slowly(model, ids, {"obs": [0, 1], "action": [1]}), slowly(model, ids, {"obs": [-3]})
    windows = {"obs": [0, 1], ("obs", "a/b"): [-3], "action": [1]}
    expected = {
        "obs": {"pair": (None, near["obs"]["pair"][1]), "a/b": far["obs"]["a/b"]},
        "next_obs": {"goal": model.get(ids)["next_obs"]["goal"]},
        "action": near["action"],
        "valid": near["valid"] | {("obs", "a/b"): far["valid"]["obs"]},
    }
    assert_same(buffer.get(ids, fields=["obs/pair/1", "next_obs/goal"], windows=windows), expected)


def test_a_change_to_the_same_dict_of_windows_is_followed(make, fill):
    buffer, windows = make(), {"obs": [0]}
    fill(buffer, 5)
    assert buffer.get(2, fields=(), windows=windows)["obs"].tolist() == [2]
    windows["obs"].append(1)
    assert buffer.get(2, fields=(), windows=windows)["obs"].tolist() == [2, 3]
    assert "valid" not in buffer.get(2, windows={})


def test_windows_stay_with_their_writer(make):
    first = make(writers=2)
    with mmreplay.open(first.path, "a") as second:
        for t in range(4):
            first.add(t, 0, 0, t + 1, False, False)
            second.add(10 + t, 0, 0, 11 + t, False, False)
        batch = first.get([3, 1 << 48], windows={"obs": [-2, 0, 2]})
    assert batch["obs"].tolist() == [[1, 3, 3], [10, 10, 12]]
    assert batch["valid"]["obs"].tolist() == [[True, True, False], [False, True, True]]


@pytest.mark.parametrize(
    ("windows", "message"),
    [
        ([-1, 0], "must be a dict"),
        ({"state": [0]}, "no field 'state'"),
        ({"discount": [0]}, "no field 'discount'"),
        ({"obs": 16}, "list of 1 to 65,536 offsets, not 16"),
        ({"obs": []}, "list of 1 to"),
        ({"obs": [[0, 1]]}, "must hold integers"),
        ({"obs": {0, 1}}, "list of 1 to"),
        ({"obs": range(10**30)}, "list of 1 to"),
        ({"obs": [-0.1, 0.0]}, "counts steps"),
        ({"obs": [True]}, "must hold integers"),
        ({"obs": [0], ("obs",): [1]}, "twice"),
    ],
)
def test_bad_windows_are_refused(make, fill, windows, message):
    buffer = make()
    fill(buffer, 5)
    with pytest.raises(mmreplay.SchemaError, match=message):
        buffer.sample(2, gamma=0.9, windows=windows)
