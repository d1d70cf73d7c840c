"""The Stable-Baselines3 buffer against the three that it replaces."""

import copy
import itertools
import pickle
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common import buffers

import mmreplay
from mmreplay.compat.sb3 import ReplayBuffer

pytestmark = pytest.mark.usefixtures("no_syncs")

BOX, CHOICE = spaces.Box(-1, 1, (3,), np.float32), spaces.Discrete(4)
IMAGE = spaces.Box(0, 255, (4, 16, 16), np.uint8)
PAIRS = {
    "box": (BOX, CHOICE),
    "float64": (spaces.Box(-1, 1, (2, 2), np.float64), spaces.Box(-1, 1, (2, 3), np.float64)),
    "discrete": (spaces.Discrete(9, start=-2), spaces.MultiDiscrete([3, 4])),
    "multi": (spaces.MultiDiscrete([5, 6]), spaces.MultiBinary(3)),
    "image": (IMAGE, BOX),
    "dict": (spaces.Dict([("z/y", BOX), ("a", CHOICE), ("i", IMAGE), ("b", spaces.MultiBinary(2))]), CHOICE),
}
COLUMNS = ("observations", "next_observations", "actions", "rewards", "dones", "timeouts")


def stacked(values):
    if isinstance(values[0], dict):
        return {key: stacked([value[key] for value in values]) for key in values[0]}
    return np.stack(values)


def play(pair=PAIRS["box"], envs=1, seed=0):
    """Endless arguments of `add`. Some timeouts come without `done`, which upstream allows."""
    rng, (observations, actions) = np.random.default_rng(seed), copy.deepcopy(pair)
    observations.seed(seed), actions.seed(seed)
    now = [observations.sample() for _ in range(envs)]
    while True:
        after, done = [observations.sample() for _ in now], rng.random(envs) < 0.2
        infos = [{"TimeLimit.truncated": rng.random() < (0.5 if ends else 0.05)} for ends in done]
        action = stacked([actions.sample() for _ in now])
        yield stacked(now), stacked(after), action, rng.normal(size=envs), done, infos
        now = [observations.sample() if ends else obs for obs, ends in zip(after, done, strict=True)]


def feed(steps, count, *targets):
    for step in itertools.islice(steps, count):
        for buffer in targets:
            buffer.add(*copy.deepcopy(step))


def assert_equal(ours, theirs):
    if isinstance(theirs, dict):
        assert list(ours) == list(theirs)
        for key in theirs:
            assert_equal(ours[key], theirs[key])
    elif theirs is None:
        assert ours is None
    else:
        assert isinstance(ours, torch.Tensor) == isinstance(theirs, torch.Tensor)
        np.testing.assert_array_equal(np.asarray(ours), np.asarray(theirs), strict=True)


def draw(buffer, count=40):
    np.random.seed(buffer.pos)
    batch = buffer.sample(count)
    return {"type": type(batch).__name__, **batch._asdict(), "generator": np.random.random()}


def assert_same(ours, theirs):
    assert (ours.pos, ours.full, ours.size()) == (theirs.pos, theirs.full, theirs.size())
    assert_equal(draw(ours), draw(theirs))


def both(path, size=12, **options):
    return ReplayBuffer(size, BOX, CHOICE, path=path, **options), buffers.ReplayBuffer(size, BOX, CHOICE)


@pytest.mark.parametrize(("envs", "timeouts"), [(1, True), (3, True), (2, False)])
@pytest.mark.parametrize("name", PAIRS)
def test_batches_and_attributes_are_upstreams(name, envs, timeouts):
    original = buffers.DictReplayBuffer if name == "dict" else buffers.ReplayBuffer
    ours, theirs = (kind(20, *PAIRS[name], "cpu", envs, False, timeouts) for kind in (ReplayBuffer, original))
    steps = play(PAIRS[name], envs)
    for _ in range(9):
        feed(steps, 3, ours, theirs)
        assert_same(ours, theirs)
        for column in COLUMNS:
            assert_equal(getattr(ours, column), getattr(theirs, column))
    for attribute in vars(theirs).keys() - set(COLUMNS):
        assert getattr(ours, attribute) == getattr(theirs, attribute)
    ours.reset(), theirs.reset()
    feed(steps, 2, ours, theirs)
    assert_same(ours, theirs)


@pytest.mark.parametrize(("envs", "timeouts"), [(1, True), (3, True), (2, False)])
@pytest.mark.parametrize(("name", "n_steps"), [("box", 2), ("discrete", 3), ("image", 5), ("box", 11)])
def test_n_step_batches_are_upstreams_bit_for_bit(name, n_steps, envs, timeouts):
    ours, theirs = (
        kind(20, *PAIRS[name], "cpu", envs, False, timeouts, n_steps=n_steps, gamma=0.93)
        for kind in (ReplayBuffer, buffers.NStepReplayBuffer)
    )
    steps = play(PAIRS[name], envs)
    for _ in range(45):
        feed(steps, 1, ours, theirs)
        assert_same(ours, theirs)


def test_n_steps_work_for_dicts():
    ours = ReplayBuffer(20, spaces.Dict(x=BOX), CHOICE, n_steps=3, gamma=0.99)
    theirs = buffers.NStepReplayBuffer(20, BOX, CHOICE, n_steps=3)
    for obs, next_obs, *rest in itertools.islice(play(), 30):
        ours.add({"x": obs}, {"x": next_obs}, *rest)
        theirs.add(obs, next_obs, *rest)
    batch, expected = draw(ours), draw(theirs)
    assert_equal(batch["next_observations"], {"x": expected["next_observations"]})
    assert_equal(batch["rewards"], expected["rewards"])


def test_an_n_step_window_stops_at_a_reset_that_had_no_done():
    buffer = ReplayBuffer(8, spaces.Discrete(200), CHOICE, n_steps=3, gamma=0.5)
    for obs, reward in [(0, 1), (1, 2), (100, np.inf)]:
        buffer.add(np.array([obs]), np.array([obs + 1]), np.array([0]), reward, False, [{}])
    batch = buffer._get_samples(np.array([0]))
    assert [value.item() for value in batch] == [0, 0, 2, 0, 2, 0.25]


def test_optimize_memory_usage_draws_the_same_steps_but_keeps_final_observations():
    ours, theirs = (
        kind(20, BOX, CHOICE, "cpu", 2, True, False) for kind in (ReplayBuffer, buffers.ReplayBuffer)
    )
    steps, finals = play(envs=2), {}
    for step in itertools.islice(steps, 25):
        feed([step], 1, ours, theirs)
        finals |= {obs.tobytes(): next_obs for obs, next_obs in zip(*step[:2], strict=True)}
        batch, expected = draw(ours), draw(theirs)
        expected["next_observations"] = torch.tensor(
            np.array([finals[obs.tobytes()] for obs in expected["observations"].numpy()])
        )
        assert_equal(batch, expected)


def test_values_are_cast_and_broadcast_as_upstream_does():
    space = spaces.Box(0, 255, (2,), np.uint8)
    ours, theirs = (kind(4, space, CHOICE, n_envs=2) for kind in (ReplayBuffer, buffers.ReplayBuffer))
    for buffer in (ours, theirs):
        buffer.add(np.array([1.5, 2]), np.full((2, 2), 300), np.array([[1.9], [2]]), 0.1, [1.0, 0], [{}])
    assert_same(ours, theirs)


@pytest.mark.parametrize("infos", [None, {}, {"final_info": 1}, []], ids=str)
def test_infos_may_be_anything_unless_timeouts_are_handled(infos):
    step = next(play())[:5]
    buffer = ReplayBuffer(4, BOX, CHOICE, handle_timeout_termination=False)
    buffer.add(*step, infos)
    assert buffer.size() == 1
    with pytest.raises(mmreplay.SchemaError, match="infos"):
        ReplayBuffer(4, BOX, CHOICE).add(*step, infos)


@pytest.mark.parametrize(
    ("place", "value", "name"),
    [
        (0, np.zeros((1, 4)), "obs"),
        (1, {}, "next_obs"),
        (2, [1, 2], "action"),
        (3, "x", "reward"),
        (4, 0.5, "done"),
    ],
)
def test_a_refused_step_names_its_fault_and_stores_nothing(place, value, name):
    buffer, step = ReplayBuffer(4, BOX, CHOICE), list(next(play()))
    step[place] = value
    with pytest.raises(mmreplay.SchemaError, match=f"^{name} "):
        buffer.add(*step)
    with pytest.raises(mmreplay.NotEnoughData):
        buffer.sample(1)


def test_stored_steps_cannot_be_changed(tmp_path):
    ours, theirs = both(tmp_path / "s")
    feed(play(), 5, ours, theirs)
    for tensor in ours.sample(20)[:5]:
        tensor.zero_()
    for column in (ours.dones, ours.rewards):
        with pytest.raises(PermissionError):
            column[0] = True
    assert_same(ours, theirs)


@pytest.mark.parametrize("timeouts", [True, False])
def test_the_store_is_ordinary_and_has_time_limits_as_truncations(tmp_path, timeouts):
    buffer = ReplayBuffer(8, CHOICE, CHOICE, handle_timeout_termination=timeouts, path=tmp_path / "s")
    for obs, done, timeout in [(0, False, False), (1, True, True), (0, True, False)]:
        buffer.add(
            np.array([obs]), np.array([obs + 1]), np.array([3]), 1, done, [{"TimeLimit.truncated": timeout}]
        )
    buffer.close()
    with mmreplay.open(tmp_path / "s") as store:
        assert store.episodes.table()["ending"].tolist() == ["truncated", "terminated"]
        assert store.get(store.ids())["next_obs"].tolist() == [1, 2, 1]
    assert mmreplay.verify(tmp_path / "s")["ok"]


def test_a_store_with_other_settings_is_refused_and_kept(tmp_path):
    ours, theirs = both(tmp_path / "s")
    feed(play(), 5, ours, theirs)
    ours.close()
    with pytest.raises(mmreplay.SchemaError, match="1 environments, not 2"):
        both(tmp_path / "s", n_envs=2)
    with pytest.raises(mmreplay.SchemaError, match="capacity"):
        both(tmp_path / "s", size=13)
    assert_same(both(tmp_path / "s")[0], theirs)


def test_a_killed_process_leaves_every_step_and_its_cursor(tmp_path):
    program = f"""
import sys
sys.path.insert(0, {str(Path(__file__).parent)!r})
from test_sb3 import BOX, CHOICE, ReplayBuffer, play
buffer = ReplayBuffer(70, BOX, CHOICE, n_steps=3, gamma=0.99, path=sys.argv[1])
for count, step in enumerate(play(), 1):
    buffer.add(*step)
    print(count, flush=True)
"""
    with subprocess.Popen([sys.executable, "-c", program, tmp_path / "s"], stdout=subprocess.PIPE) as child:
        counts = list(itertools.islice(child.stdout, 200))
        child.kill()
        returned = int((counts + list(child.stdout))[-1])
    assert child.returncode == -signal.SIGKILL
    with mmreplay.open(tmp_path / "s") as store:
        stored = store.total_added
    assert stored in (returned, returned + 1)
    theirs = buffers.NStepReplayBuffer(70, BOX, CHOICE, n_steps=3)
    feed(play(), stored, theirs)
    assert_same(ReplayBuffer(70, BOX, CHOICE, n_steps=3, gamma=0.99, path=tmp_path / "s"), theirs)


# Pickles


def checkpoints(path):
    with mmreplay.open(path) as store:
        return store.checkpoints


@pytest.mark.parametrize("limit", [None, 3])
def test_a_pickle_gives_the_steps_of_its_time_and_never_changes_its_store(tmp_path, tiny_files, limit):
    path, steps = tmp_path / "s", play()
    ours, theirs = both(path, max_checkpoints=limit)
    feed(steps, 15, ours, theirs)
    saved, then = pickle.dumps(ours), copy.deepcopy(theirs)
    pickle.dumps(ours)
    assert len(checkpoints(path)) == bool(limit)
    feed(steps, 30, ours, theirs)
    ours.close()
    loaded = pickle.loads(saved)
    assert_same(loaded, then)
    assert_same(pickle.loads(pickle.dumps(loaded)), then)
    with pytest.warns(UserWarning, match="temporary copy"):
        feed(steps, 4, loaded, then)
    assert_same(loaded, then)
    assert_same(both(path)[0], theirs)


def test_a_loaded_buffer_leaves_a_live_writer_alone(tmp_path):
    ours, theirs = both(tmp_path / "s")
    feed(play(), 5, ours, theirs)
    loaded, twin = pickle.loads(pickle.dumps(ours)), copy.deepcopy(theirs)
    with pytest.warns(UserWarning, match="temporary copy"):
        feed(play(seed=1), 3, loaded, twin)
    feed(play(seed=2), 4, ours, theirs)
    assert_same(loaded, twin)
    assert_same(ours, theirs)


def test_max_checkpoints_deletes_the_oldest_saves_and_none_of_the_users(tmp_path):
    ours, theirs = both(tmp_path / "s", max_checkpoints=2)
    with mmreplay.open(tmp_path / "s", "a") as store:
        store.checkpoint("mine")
    steps, saves = play(), []
    for _ in range(4):
        feed(steps, 2, ours, theirs)
        saves.append(pickle.dumps(ours))
    assert [name[:11] for name in checkpoints(tmp_path / "s")] == ["mine", "sb3-saved-6", "sb3-saved-8"]
    assert_same(pickle.loads(saves[-1]), theirs)
    with pytest.raises(FileNotFoundError, match="has no checkpoint 'sb3-saved-2"):
        pickle.loads(saves[0])


def test_a_pickle_whose_checkpoint_is_gone_with_its_store_says_so(tmp_path):
    ours = both(tmp_path / "s", max_checkpoints=1)[0]
    saved = pickle.dumps(ours)
    ours.close()
    shutil.rmtree(tmp_path / "s")
    with pytest.raises(FileNotFoundError, match="saved replay buffer"):
        pickle.loads(saved)
    assert not (tmp_path / "s").exists()
    pickle.dumps(both(tmp_path / "s", max_checkpoints=1)[0])
    with pytest.raises(FileNotFoundError, match="has no checkpoint"):
        pickle.loads(saved)


@pytest.mark.parametrize("source", ["no path", "path", "pickle"])
def test_a_deep_copy_and_its_pickle_need_no_store(tmp_path, source):
    ours, theirs = both(None if source == "no path" else tmp_path / "s")
    feed(play(), 15, ours, theirs)
    twin = copy.deepcopy(pickle.loads(pickle.dumps(ours)) if source == "pickle" else ours)
    ours.close()
    shutil.rmtree(tmp_path / "s", ignore_errors=True)
    feed(play(seed=1), 2, twin, theirs)
    saved = pickle.dumps(twin)
    twin.close()
    loaded = pickle.loads(saved)
    feed(play(seed=2), 2, loaded, theirs)
    assert_same(loaded, theirs)
