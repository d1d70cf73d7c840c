"""Whatever the space, what was added comes back bit for bit."""

from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple
from model import Model, assert_holds_the_steps, assert_same, play, stack

import mmreplay

DTYPES = "bool uint8 int8 uint16 int16 uint32 int32 uint64 int64 float16 float32 float64".split()
NAMES = [
    "a/b",
    "a",
    "A",
    "..",
    ".",
    "",
    "zarr.json",
    "journal",
    "__x",
    "c.0",
    "é",
    "e\u0301",
    "\0",
    "n" * 300,
]
SPACES = {
    "every dtype": Dict({dtype: Box(0, 1, (2, 3), np.dtype(dtype)) for dtype in DTYPES}),
    "scalar": Box(-np.inf, np.inf, ()),
    "uneven bounds": Box(np.float32([-np.inf, 0.1]), np.float32([0.3, np.inf])),
    "discrete": Discrete(5, start=-2),
    "multi-discrete": MultiDiscrete([[2, 3], [4, 5]], np.int32, start=[[0, 1], [-1, 0]]),
    "multi-binary": Tuple((MultiBinary(3), MultiBinary([2, 2]))),
    "text": Text(12, min_length=0, charset="abc é"),
    "nested": Tuple((Dict(b=Tuple((Discrete(2), Text(2))), a=Dict(c=MultiBinary(1))), Box(0, 1, (2,)))),
    "empty containers": Dict(dict=Dict(), tuple=Tuple(()), something=Discrete(2)),
    "awkward names": Dict([(name, Discrete(9)) for name in NAMES]),
    "a path that is also a name": Dict({"a/b": Discrete(9), "a": Dict(b=Discrete(9))}),
    "images": Dict(rgb=Box(0, 255, (17, 19, 3), np.uint8), depth=Box(0, 1, (16, 16))),
}


def assert_survives(buffer, model):
    assert_holds_the_steps(buffer, model)
    buffer.close()
    with mmreplay.open(buffer.path) as reader:
        assert_holds_the_steps(reader, model)


@pytest.mark.parametrize("name", SPACES)
def test_every_space_serves_as_observation_action_and_extra(make, name):
    space = SPACES[name]
    buffer, model = make(space, space, extras={"obs": space}), Model()
    play(buffer, model, 12, streams=2, irregular=0.1)
    assert_survives(buffer, model)
    with mmreplay.create(buffer.path, space, space, extras={"obs": space}, exist_ok=True) as resumed:
        assert resumed.observation_space == resumed.action_space == space
        assert resumed.extras == {"obs": space}


def test_awkward_names_make_safe_and_distinct_folders(make, tmp_path):
    buffer, model = make(SPACES["awkward names"], extras=dict.fromkeys(NAMES, Discrete(9))), Model()
    play(buffer, model, 3)
    assert_survives(buffer, model)
    assert list(tmp_path.iterdir()) == [Path(buffer.path)]
    paths = [str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*")]
    assert len({path.lower() for path in paths}) == len(paths)
    assert all(path.isascii() and path.isprintable() and "/__" not in path for path in paths)
    with mmreplay.open(buffer.path) as reader:
        assert list(reader.observation_space) == NAMES


def test_spaces_far_beyond_real_use_are_within_the_limits(make):
    deep = Discrete(2)
    for _ in range(25):
        deep = Dict(a=deep)
    buffer, model = make(deep, Tuple([Discrete(2)] * 200)), Model()
    play(buffer, model, 2)
    assert_holds_the_steps(buffer, model)


@pytest.mark.parametrize("compression", ["auto", "lz4", "zstd", "none"])
@pytest.mark.parametrize(
    ("shape", "frame_stack", "frames"),
    [
        ((4, 32, 32), None, (4, 0)),
        ((32, 32, 4), 4, (4, -1)),
        ((9, 32, 32), 3, (3, 0)),
        ((2, 32, 32, 3), 2, (2, 0)),
        ((16, 512), 16, (16, 0)),
    ],
)
def test_stacked_frames_are_stored_once(make, monkeypatch, shape, frame_stack, frames, compression):
    monkeypatch.setattr("mmreplay.layout.planning.MAX_ROWS", 128)
    space = Box(0, 255, shape, np.uint8)
    buffer, model = make(space, frame_stack=frame_stack, compression=compression), Model()
    play(buffer, model, 300, streams=2, frames=frames, ending=0.01)
    assert_survives(buffer, model)
    stored = sum(path.stat().st_size for path in Path(buffer.path, "0", "obs").glob("c.*"))
    assert 0 < stored < 1.75 * 300 * np.prod(shape) / frames[0]


@pytest.mark.parametrize("frame_stack", [None, 1, 2, 4])
def test_a_wrong_guess_about_stacking_costs_no_correctness(make, frame_stack):
    buffer, model = make(Box(0, 255, (4, 16, 16), np.uint8), frame_stack=frame_stack), Model()
    play(buffer, model, 40, frames=(16, -1))
    assert_survives(buffer, model)


def test_real_atari_play_comes_back_exactly_from_a_hundredth_of_the_bytes(make, atari_play, disk_bytes):
    observation_space, action_space, steps = atari_play
    with make(observation_space, action_space) as buffer:
        for step in steps:
            buffer.add(*step)
    keys = ("obs", "action", "reward", "next_obs", "terminated", "truncated")
    expected = dict(zip(keys, stack(steps), strict=True))
    sizes = []
    for compression in ("auto", "zstd"):
        if compression != "auto":
            mmreplay.compact(buffer.path, compression)
        with mmreplay.open(buffer.path) as reader:
            assert_same(reader.get(reader.ids(), fields=keys), expected)
        sizes.append(disk_bytes(next(Path(buffer.path).glob("*/obs"))))
    assert sizes[1] < sizes[0] < 2 * expected["obs"].nbytes / 100


def test_observations_are_compared_by_their_bits(make):
    buffer = make(Box(-1, 1, (), np.float32))
    odd_nan = np.uint32(0x7FC12345).view(np.float32)
    for obs, next_obs in [(np.float32(1), odd_nan), (odd_nan, np.float32(0)), (np.float32(-0.0), odd_nan)]:
        buffer.add(obs, 0, 0, next_obs, False, False)
    assert_same(buffer.get([0, 1, 2])["obs"], np.array([1, odd_nan, -0.0], np.float32))
    assert buffer.episodes.table()["length"].tolist() == [2, 1]


class Tensor:
    """Like a CPU tensor, this offers nothing but the array protocol."""

    def __array__(self, dtype=None, copy=None):
        return np.arange(6, dtype=dtype or np.float32).reshape(2, 3)


@pytest.mark.parametrize(
    "value",
    [
        [[0, 1, 2], [3, 4, 5]],
        Tensor(),
        np.asfortranarray(Tensor()),
        np.asarray(Tensor()).repeat(2, axis=1)[:, ::2],
        np.asarray(Tensor(), ">f4"),
        np.asarray(Tensor(), np.float64) * (1 + 1e-12),
        np.frombuffer(np.asarray(Tensor()).tobytes(), np.float32).reshape(2, 3),
    ],
    ids=["lists", "tensor", "fortran", "strided", "big-endian", "rounded", "read-only"],
)
def test_anything_that_numpy_takes_is_accepted(make, value):
    buffer = make(Box(0, 1, (2, 3), np.float32))
    buffer.add(value, 3.0, np.inf, value, 0, 0)
    buffer.extend([value], [True], [-np.inf], [value], [1], [0])
    batch = buffer.get([0, 1])
    assert_same(batch["obs"], np.stack([Tensor()] * 2))
    assert_same(batch["next_obs"], batch["obs"])
    assert (batch["action"].tolist(), batch["reward"].tolist()) == ([3, 1], [np.inf, -np.inf])


def test_the_caller_may_reuse_its_arrays(make):
    buffer, array = make(Box(0, 99, (2,), np.int64)), np.zeros(2, np.int64)
    buffer.add(array, 0, 0, array, False, False)
    array += 1
    buffer.add(array, 0, 0, array, False, False)
    assert buffer.get([0, 1])["next_obs"].tolist() == [[0, 0], [1, 1]]
    assert len(buffer.episodes) == 2


@pytest.mark.parametrize("text", ["", "🙂🙂🙂🙂", "a\0\0", "\0", " \n ", "\ud800"], ids=ascii)
def test_any_text_comes_back(make, text):
    buffer = make(Text(4))
    buffer.add(text, 0, 0, text, False, False)
    buffer.extend([text], [0], [0], [text], [False], [False])
    assert buffer.get([0, 1])["obs"].tolist() == [text, text]


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, np.int8])
def test_n_step_sums_vector_rewards_without_losing_precision(make, dtype):
    buffer = make(reward_space=Box(-100, 100, (2,), dtype))
    rewards = np.array([[100, 1], [100, 0.1], [100, -3.3]]).astype(dtype)
    buffer.extend([0, 1, 2], [0] * 3, rewards, [1, 2, 3], [False] * 3, [False] * 3)
    total = (rewards.astype(np.float64) * [[1], [0.5], [0.25]]).sum(0, keepdims=True)
    expected = total if dtype is np.int8 else total.astype(dtype)
    assert_same(buffer.get([0], n_step=3, gamma=0.5)["reward"], expected)
    assert_same(buffer.get([0, 1, 2], gamma=0.5)["reward"], rewards)
