"""`add` straight from the caller's objects, beside the same calls when Python checks them."""

import itertools

import numpy as np
import pytest
from gymnasium import spaces

from mmreplay import SchemaError
from mmreplay.kernels.adding.appender import Appender
from mmreplay.kernels.adding.plain import UNFIT

pytestmark = pytest.mark.filterwarnings("ignore:most steps cut", "ignore:episodes keep starting")

GRID = np.arange(24, dtype=np.float32).reshape(4, 6)
ARRAYS = [
    *(
        GRID[:2, :3].copy(),
        GRID[:2, :3],
        GRID[:3, :2].copy().T,
        GRID[:3, :2].copy(),
        GRID[0],
        GRID[:2, :3].tolist(),
    ),
    *(GRID[:2, :3].astype(dtype) for dtype in (">f4", "f8", "i4")),
    *(GRID[:2, :3, None].copy(), np.broadcast_to(GRID[0, :3], (2, 3)), np.ma.array(GRID[:2, :3]), 1.0, None),
]
NUMBERS = [
    *(0, -1, 3, 2**24, 2**24 + 1, -(2**24) - 1, 2**63 - 1, -(2**63), 2**63, 10**30, True, "1", None),
    *(0.1, -0.0, 2.0, 1e-50, 3.4e38, 3.5e38, np.inf, np.nan, np.float64(0.1), np.float64(1e300)),
    *(np.float32(0.3), np.float16(2), np.int64(-5), np.int32(7), np.uint8(200), np.True_),
    *(np.array(2, "f4"), np.array(2), np.array([2]), np.ones(1, "f4")),
]
ENDINGS = [False, True, np.False_, np.True_, 0, 1, 2, 0.0, None, np.array(True), np.array([True])]


def outcomes(buffer, steps):
    """What each call returned or raised, and the bytes that were stored."""
    results = []
    for number, step in enumerate(steps):
        try:
            results.append(buffer.add(*step, stream=number % 3))
        except SchemaError as error:
            results.append(str(error))
    stored = buffer.get(buffer.ids(), fields=[*buffer.sample(1), "stream", "t", "episode"])
    return results, {key: values.tobytes() for key, values in stored.items()}


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i4", "i8", "u1", "?"])
def test_it_stores_and_refuses_just_what_the_checks_do(make, monkeypatch, dtype):
    usual = ARRAYS[0], 1, np.ones((), dtype)[()], ARRAYS[0] + 1, False, False
    choices = ARRAYS, NUMBERS, NUMBERS, ARRAYS, ENDINGS, ENDINGS
    steps = [usual] + [
        (*usual[:place], value, *usual[place + 1 :])
        for place, values in enumerate(choices)
        for value in values
    ]
    steps += [(*usual[:4], *both) for both in itertools.product(ENDINGS[:4], repeat=2)]
    given = spaces.Box(0, 1, (2, 3)), spaces.Discrete(4)
    buffers = [make(*given, reward_space=spaces.Box(0, 1, (), dtype)) for _ in range(2)]
    append_plain, ends = Appender.append_plain, []
    monkeypatch.setattr(
        Appender, "append_plain", lambda *given: ends.append(append_plain(*given)) or ends[-1]
    )
    quick = outcomes(buffers[0], steps)
    monkeypatch.setattr(Appender, "append_plain", lambda *given: UNFIT)
    assert quick == outcomes(buffers[1], steps)
    assert 30 < ends.count(UNFIT) < len(ends) - 30
