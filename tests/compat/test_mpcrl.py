"""The mpcrl memory against `collections.deque`, against mpcrl's own, and inside mpcrl's agents."""

import collections
import copy
import fractions
import gc
import itertools
import operator
import pickle
import random

import casadi
import gymnasium
import mpcrl
import numpy as np
import pytest
from csnlp import Nlp
from csnlp.wrappers import Mpc
from mpcrl.optim import GradientDescent, NewtonMethod

import mmreplay
from mmreplay.compat.mpcrl import ExperienceReplay

pytestmark = pytest.mark.usefixtures("no_syncs")

Pair = collections.namedtuple("Pair", "left right")


def outcome(call, target):
    try:
        result = call(target)
    except (IndexError, RuntimeError, TypeError, ValueError) as error:
        return type(error)
    return (list(result), result.maxlen) if hasattr(result, "maxlen") else result


def random_call(rng):
    value, index, stop = rng.randrange(9), rng.randrange(-9, 9), rng.randrange(-9, 9)
    values, times = [rng.randrange(9) for _ in range(rng.randrange(5))], rng.randrange(-1, 4)
    other = collections.deque(values)
    relation = rng.choice([operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge])
    method = operator.methodcaller
    common = [
        *(method(name, value) for name in ("append", "appendleft", "remove", "index", "count")),
        *(method(name, values) for name in ("extend", "extendleft")),
        *map(method, ("pop", "popleft", "reverse", "rotate")),
        method("insert", index, value),
        method("rotate", index),
        method("index", value, index, stop),
        lambda d: d[np.int64(index)],
        lambda d: operator.setitem(d, index, value << 99),
        lambda d: operator.delitem(d, index),
        lambda d: (value in d, len(d), bool(d), list(reversed(d))),
        lambda d: (relation(d, other), relation(other, d), relation(d, d), relation(d, collections.deque(d))),
        lambda d: operator.iadd(d, values) is d,
    ]
    rare = [
        method("clear"),
        method("copy"),
        method("pop", 0),
        method("rotate", 1.0),
        lambda d: d[1:2],
        lambda d: d[1.0],
        lambda d: d + other,
        lambda d: other + d,
        lambda d: d + values,
        lambda d: d == list(d),
        lambda d: d < list(d),
        lambda d: d * times,
        lambda d: times * d,
        lambda d: d * 1.0,
        lambda d: len(d) < 30 and operator.imul(d, times) is d,
        lambda d: len(d) < 30 and d.extend(d),
        lambda d: len(d) < 30 and d.extendleft(d),
        hash,
    ]
    return rng.choice(rare if rng.random() < 0.15 else common)


@pytest.mark.parametrize("maxlen", [None, 0, 1, 2, 7, 150])
def test_random_calls_do_what_a_deque_does_across_folds_and_reopenings(tmp_path, monkeypatch, maxlen):
    monkeypatch.setattr("mmreplay.compat.mpcrl._log.SLACK_BYTES", 2000)
    rng, theirs = random.Random(maxlen or 3), collections.deque([1, 2, 3], maxlen)
    ours = ExperienceReplay([1, 2, 3], maxlen, path=tmp_path)
    for turn in range(1500):
        call = random_call(rng)
        assert outcome(call, ours) == outcome(call, theirs)
        if turn % 50 == 0:
            ours.close()
            ours = ExperienceReplay([1, 2, 3], maxlen, path=tmp_path)
        assert list(ours) == list(theirs)


def test_long_runs_at_either_end_keep_the_order():
    ours, theirs = ExperienceReplay(), collections.deque()
    rng = random.Random(0)
    for _ in range(40):
        put, take = rng.choice(["append", "appendleft"]), rng.choice(["pop", "popleft"])
        steps, added, taken = rng.randrange(-400, 400), rng.randrange(300), rng.randrange(300)
        for target in (ours, theirs):
            for value in range(added):
                getattr(target, put)(value)
            target.rotate(steps)
            for _ in range(min(taken, len(target))):
                getattr(target, take)()
        assert ours == theirs


@pytest.mark.parametrize("walk", [iter, reversed])
@pytest.mark.parametrize("seen", [0, 1, 3])
@pytest.mark.parametrize(
    "change", [("append", 1), ("pop",), ("rotate", 0), ("__setitem__", 1, 7), ("clear",)]
)
def test_a_change_during_iteration_is_met_as_a_deque_meets_it(walk, seen, change):
    def call(target):
        items = walk(target)
        first = list(itertools.islice(items, seen))
        operator.methodcaller(*change)(target)
        return first + list(items)

    assert outcome(call, ExperienceReplay(range(3))) == outcome(call, collections.deque(range(3)))


def test_samples_and_generator_states_equal_those_of_mpcrl():
    sizes, shares = (
        [-1, 0, 1, 5, 200, 0.0, 0.29, 1.0, np.float64(0.5), np.float32(2), True],
        [0, 2, 99, 0.5, -1.0],
    )
    for length in (0, 1, 10, 130):
        ours = ExperienceReplay[int](range(length), 100, seed=1)
        theirs = mpcrl.ExperienceReplay[int](range(length), 100, seed=1)
        for size, latest in itertools.product(sizes, shares):
            for memory in (ours, theirs):
                memory.sample_size, memory.include_latest = size, latest
            assert outcome(lambda m: list(m.sample()), ours) == outcome(lambda m: list(m.sample()), theirs)
            assert ours.np_random.bit_generator.state == theirs.np_random.bit_generator.state


def test_a_sample_is_drawn_when_first_asked_for_and_reset_only_seeds():
    memory = ExperienceReplay(range(9), sample_size=5, include_latest=2)
    sample = memory.sample()
    memory.append(9)
    memory.reset(1)
    assert list(sample) == [3, 2, 6, 8, 9]
    assert repr(ExperienceReplay([1, "a"], 3)) == repr(mpcrl.ExperienceReplay([1, "a"], 3))


@pytest.mark.parametrize(
    "options", [{"sample_size": 0.0}, {"maxlen": -1}, {"maxlen": 2.0}, {"iterable": 3}, {"seed": -1}]
)
def test_the_constructor_refuses_what_mpcrl_refuses(tmp_path, options):
    expected = outcome(lambda kind: kind(**options), mpcrl.ExperienceReplay)
    with pytest.raises(expected):
        ExperienceReplay(**options, path=tmp_path / "memory")
    assert not (tmp_path / "memory").exists()


def assert_identical(got, wanted):
    assert type(got) is type(wanted)
    if isinstance(wanted, np.ndarray | np.generic):
        assert (got.dtype, got.dtype.type, got.shape) == (wanted.dtype, wanted.dtype.type, wanted.shape)
        assert repr(got.tolist()) == repr(wanted.tolist())
        if isinstance(wanted, np.ndarray):
            assert got.flags.writeable and got.flags.aligned
    elif isinstance(wanted, tuple | list | dict):
        members = (list(whole.items()) if isinstance(whole, dict) else whole for whole in (got, wanted))
        for pair in zip(*members, strict=True):
            assert_identical(*pair)
    else:
        assert repr(got) == repr(wanted)


def test_items_come_back_with_their_exact_types(tmp_path):
    cube = np.arange(24.0).reshape(2, 3, 4)
    dtypes = [*"?bBhHiIlLqQefdgFD", ">i4", ">f8", "M8[ns]", "m8[D]", "U3", "S2"]
    items = [
        *(
            None,
            True,
            0,
            -1,
            2**63,
            -(2**63),
            -(7**99),
            -0.0,
            float("nan"),
            1 - 2j,
            "",
            "é\ud800\0",
            b"\0a\0",
        ),
        *((), [], {}, (1, [2, (3,)]), {1: "a", "1": None, (2, 3.5): [True], None: {}, np.int8(4): b""}),
        *(np.arange(3).astype(dtype) for dtype in dtypes),
        *(np.ones(1).astype(int).astype(dtype)[0] for dtype in dtypes),
        *(np.str_(""), np.bytes_(b""), np.array(1.5), np.zeros((0, 3)), (np.int8(1), cube, "x", cube[0])),
        *(cube.T, cube.transpose(1, 2, 0), cube[::-1, ::2], np.broadcast_to(cube[0, 0], (5, 4))),
        np.ones(2, [("a", "i1"), ("b", "f8")]),
        np.ones(2, np.dtype([("a", "i1"), ("b", "f8")], align=True))[0],
        list(range(2000)),
    ]
    ExperienceReplay(items, path=tmp_path).close()
    assert_identical(list(ExperienceReplay(path=tmp_path)), items)
    for array in (cube.T, cube.transpose(1, 2, 0)):
        assert ExperienceReplay([array])[0].strides == array.strides


def test_items_are_values_and_searches_match_them_by_value():
    gradient = np.array([1.0, np.nan])
    memory = ExperienceReplay([(np.zeros(3), 1), (gradient, np.eye(2)), float("nan")])
    assert memory.index((gradient, np.eye(2))) == 1 and memory.count(float("nan")) == 1
    assert (gradient, np.eye(3)) not in memory and np.float64(2) not in memory and memory == memory.copy()
    gradient[0] = memory[1][0][0] = 5
    assert memory[1][0][0] == 1


def endless():
    item = []
    item.append(item)
    return item


@pytest.mark.parametrize(
    "item", [fractions.Fraction(1, 3), [Pair(1, 2)], {"a": {1}}, np.array([1, "a"], object), endless()]
)
def test_other_objects_need_pickle_to_be_written_and_to_be_read(tmp_path, item):
    memory = ExperienceReplay([0], 2, path=tmp_path)
    with pytest.raises(mmreplay.SchemaError, match="allow_pickle=True"):
        memory.append(item)
    memory.close()
    memory = ExperienceReplay(maxlen=2, path=tmp_path, allow_pickle=True)
    memory.append(item)
    with pytest.raises(TypeError, match="even with pickle"):
        memory.append(lambda: 0)
    assert repr(list(memory)) == repr([0, item])
    memory.close()
    memory = ExperienceReplay(maxlen=2, path=tmp_path)
    with pytest.raises(mmreplay.SchemaError, match="allow_pickle=True"):
        memory.pop()
    assert len(memory) == 2 and memory[0] == 0


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda memory: pickle.loads(pickle.dumps(memory))]
)
def test_a_copy_keeps_items_settings_and_generator_in_storage_of_its_own(tmp_path, clone):
    memory = ExperienceReplay[int](range(30), 20, 0.5, 2, seed=3, path=tmp_path)
    memory.label = ["mine"]
    next(memory.sample())
    twin = clone(memory)
    assert (twin.maxlen, twin.sample_size, twin.include_latest, twin.label) == (20, 0.5, 2, ["mine"])
    assert list(twin.sample()) == list(memory.sample())
    twin.append(30)
    memory.clear()
    assert list(twin) == list(range(11, 31))
    folder = twin._home.path
    del twin
    gc.collect(0)
    assert not folder.exists()


class Drift(gymnasium.Env):
    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.left = self.np_random.uniform(0.5, 1, 1), self.np_random.integers(6, 10)
        return self.state, {}

    def step(self, action):
        push = np.asarray(action).item()
        cost = float(self.state[0] ** 2 + 0.3 * push**2)
        self.state, self.left = 0.9 * self.state + 0.5 * push + self.np_random.normal(0, 0.02), self.left - 1
        return self.state, cost, False, self.left == 0, {}


def make_agent(kind, memory):
    mpc = Mpc(Nlp(sym_type="SX"), 3)
    start = {"a": 0.7, "b": 0.4, "offset": 0.1}
    a, b, offset = map(mpc.parameter, start)
    state, push = mpc.state("x", 1)[0], mpc.action("u", 1)[0]
    mpc.set_nonlinear_dynamics(lambda x, u: a * x + b * u)
    mpc.minimize(offset + casadi.sumsqr(state) + 0.3 * casadi.sumsqr(push))
    mpc.init_solver({"print_time": False, "ipopt": {"print_level": 0, "sb": "yes"}}, "ipopt")
    learnable = mpcrl.LearnableParametersDict(mpcrl.LearnableParameter(k, 1, v) for k, v in start.items())
    common = {"discount_factor": 0.9, "learnable_parameters": learnable, "experience": memory}
    if kind == "DPG":
        noise = mpcrl.exploration.GreedyExploration(0.1, mode="additive", seed=0)
        return mpcrl.LstdDpgAgent(mpc, 1, optimizer=GradientDescent(1e-2), exploration=noise, **common)
    optimizer = NewtonMethod(1e-2) if kind == "Newton" else GradientDescent(1e-2)
    return mpcrl.LstdQLearningAgent(mpc, 2, optimizer=optimizer, **common)


@pytest.mark.parametrize("kind", ["gradient", "Newton", "DPG"])
def test_agents_learn_exactly_the_parameters_that_they_learn_on_their_own_memory(tmp_path, monkeypatch, kind):
    # mpcrl's DPG kernels take longer to compile than everything else here, and are plain numpy.
    for name, function in vars(mpcrl.agents.lstd_dpg).items():
        if hasattr(function, "py_func"):
            monkeypatch.setattr(mpcrl.agents.lstd_dpg, name, function.py_func)
    monkeypatch.setattr("numba.typed.List", list)
    settings = {"maxlen": 4 if kind == "DPG" else 12, "sample_size": 0.5, "include_latest": 1}
    ours = make_agent(kind, ExperienceReplay(**settings, path=tmp_path))
    theirs = make_agent(kind, mpcrl.ExperienceReplay(**settings))
    untrained = ours.learnable_parameters.value.copy()
    for agent in (ours, theirs):
        agent.train(Drift(), 5, seed=0)
    assert np.abs(ours.learnable_parameters.value - untrained).max() > 1e-4
    assert np.array_equal(ours.learnable_parameters.value, theirs.learnable_parameters.value)
    ours.experience.close()
    assert_identical(list(ExperienceReplay(**settings, path=tmp_path)), list(theirs.experience))
