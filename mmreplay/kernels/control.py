"""The words of the control file, which processes share. `storage.format.control` opens it."""

import numpy as np

from mmreplay.kernels.addresses import Address, address
from mmreplay.kernels.compiling import kernel
from mmreplay.kernels.native import acquire, fetch_add, release

# The words of the header. The first three take a fresh random value to say that something changed.
WRITERS, FILES, PRIORITIES, GENERATION, SAMPLED = range(5)
UNDER_WAY = -1  # in PRIORITIES: a save has begun, so only the journal itself can tell
HEADER_WORDS = 8

# The *head words* of a partition, of which its writer publishes END last.
# Each framed field then has two: its end, and its first row.
END, FLOOR, EPISODES, TOP_PRIORITY, PRIORITIES_FROM, SUM, HOST, SUM_BEFORE, FRAMES = range(9)

# SUM holds the writer's running sum plus END times this, so it fits no other end. A writer may be killed
# between setting the two, and therefore SUM_BEFORE keeps what SUM held until then.
END_FACTOR = 0x1E3779B97F4A7C15
SUM_MASK = (1 << 63) - 1


@kernel
def _add(word: Address, value: int) -> None:
    fetch_add(word, value)


@kernel
def _exchange(word: Address, seen: int, value: int) -> bool:
    if acquire(word) != seen:
        return False
    release(word, value)
    return True


def add_to_word(words: np.ndarray, value: int) -> None:
    """Adds to the first word, even while other processes do."""
    _add(address(words), value)


def replace_word(words: np.ndarray, seen: int, value: int) -> bool:
    """Sets the first word, unless it has changed from `seen`."""
    return _exchange(address(words), seen, value)
