"""The words of the control file, which processes share. `storage.format.control` opens it."""

import numpy as np

from mmreplay.kernels.addresses import Address, address
from mmreplay.kernels.compiling import kernel
from mmreplay.kernels.native import compare_exchange, fetch_add

# The words of the header. The first three take a fresh random value when a writer came or went, when files
# were sealed or deleted, and when priorities were saved. GENERATION is set just before that generation is
# published, and SAMPLED is the count that `Pace` shares.
WRITERS, FILES, PRIORITIES, GENERATION, SAMPLED = range(5)
# The owner of the updates gives UPDATES a fresh value before it takes back slots or files that a read may be
# using. It signs UPDATE_HOST as a writer signs HOST, and counts its calls in UPDATE_COUNT.
UPDATES, UPDATE_HOST, UPDATE_COUNT = range(5, 8)
UNDER_WAY = -1  # in PRIORITIES: a save has begun, so only the journal itself can tell
HEADER_WORDS = 8

# The *head words* of a partition, of which its writer publishes END last.
# Each framed field then has two: its end, and its first row.
END, FLOOR, EPISODES, TOP_PRIORITY, PRIORITIES_FROM, SUM, HOST, SUM_BEFORE, FRAMES = range(9)

# SUM holds the sum of all that the writer wrote, plus END times this factor, so that it matches no other
# END. A writer may be killed between setting SUM and END, so SUM_BEFORE keeps the value for the older END.
END_FACTOR = 0x1E3779B97F4A7C15
SUM_MASK = (1 << 63) - 1


@kernel
def _add(word: Address, value: int) -> None:
    """Adds `value` to the word, atomically."""
    fetch_add(word, value)


@kernel
def _exchange(word: Address, seen: int, value: int) -> bool:
    """Writes `value` to the word if that holds `seen`, atomically. Returns whether it did."""
    return compare_exchange(word, seen, value)


def add_to_word(words: np.ndarray, value: int) -> None:
    """Adds to the first word, even while other processes do."""
    _add(address(words), value)


def replace_word(words: np.ndarray, seen: int, value: int) -> bool:
    """Sets the first word, unless it has changed from `seen`."""
    return _exchange(address(words), seen, value)
