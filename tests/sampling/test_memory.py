"""A batch's memory is used again, but never while anything can still see it."""

import numpy as np
import pytest
from gymnasium.spaces import Box

HOLDERS = {
    "the array": lambda array: array,
    "a view of a view": lambda array: array[1:].view(np.uint8).T[2],
    "a memoryview": memoryview,
    "through DLPack": np.from_dlpack,
}


@pytest.fixture
def buffer(make):
    buffer, rows, no = (
        make(Box(0, 1, (1000,))),
        np.random.default_rng(0).random((301, 1000), "f"),
        [False] * 300,
    )
    buffer.extend(rows[:-1], [0] * 300, [0] * 300, rows[1:], no, no)
    return buffer


@pytest.mark.parametrize("hold", HOLDERS.values(), ids=HOLDERS)
def test_what_is_held_of_a_batch_never_changes(buffer, hold):
    held = hold(buffer.sample(64)["obs"])
    before = np.array(held)
    for _ in range(5):
        buffer.sample(64)
    buffer.close()
    np.testing.assert_array_equal(held, before)


def test_a_training_loop_goes_round_in_the_memory_of_two_batches(buffer):
    places = set()
    for _ in range(20):
        batch = buffer.sample(64)
        places |= {batch[key].ctypes.data for key in ("obs", "next_obs")}
    assert len(places) == 4 and batch["obs"].flags.writeable
