"""A random order of any number of ranks, which takes no memory."""

from collections.abc import Iterator

import numpy as np

from mmreplay.kernels.addresses import Address, address
from mmreplay.kernels.compiling import kernel
from mmreplay.kernels.native import get, put, random_bits

_PIECE = 1 << 11  # numbers that are permuted together, within the first-level cache
_FEW_BITS = 12


@kernel
def _permute(seed: int, bits: int, total: int, start: int, ranks: Address, count: int) -> int:
    """Writes the next `count` or more shuffled numbers below `total` to `ranks`, and returns how many.

    A Feistel network permutes the numbers below 2**bits, from `start` on, and the results below `total` are
    kept. The `start` for the next call is written behind them.
    """
    kept, size = 0, min(_PIECE, 1 << bits)
    while kept < count and start < 1 << bits:
        piece, low = ranks + 8 * kept, bits >> 1
        for index in range(size):
            put(piece, index, start + index)
        # Tiny sets need many rounds for all their orders to be about equally likely.
        for number in range(12 if bits <= _FEW_BITS else 5):
            key, high = random_bits(seed, number), bits - low
            for index in range(size):  # the inner loop, so that it becomes vector instructions
                half = get(piece, index) & ((1 << low) - 1)
                mixed = (get(piece, index) >> low) ^ random_bits(key, half)
                put(piece, index, half << high | mixed & ((1 << high) - 1))
            low = high
        for index in range(size):
            value = get(piece, index)
            put(ranks, kept, value)
            kept += value < total
        start += size
    put(ranks, kept, start)
    return kept


def ranks_in_order(total: int, seed: int | None) -> Iterator[np.ndarray]:
    """The numbers below `total`, shuffled unless `seed` is None. Each piece overwrites the last."""
    count = 4 * _PIECE
    if seed is None:
        yield from (np.arange(start, min(total, start + count)) for start in range(0, total, count))
        return
    bits, count = max(4, (total - 1).bit_length()), min(count, total)
    ranks, held, start = np.empty(count + _PIECE + 1, np.int64), 0, 0
    for done in range(0, total, count or 1):
        held += _permute(seed, bits, total, start, address(ranks) + 8 * held, count - held)
        start, taken = int(ranks[held]), min(count, total - done)
        yield ranks[:taken]
        ranks[: held - taken], held = ranks[taken:held], held - taken


@kernel
def _scramble(seed: int, numbers: Address, count: int) -> None:
    """Writes over each of `numbers` the generator's output at that place."""
    for index in range(count):
        put(numbers, index, random_bits(seed, get(numbers, index)))


def random_words(seed: int, numbers: np.ndarray) -> np.ndarray:
    """A random int64 for each number, which depends on the seed and on it alone. No two numbers share one."""
    words = np.array(numbers, np.int64, order="C")
    _scramble(seed, address(words), words.size)
    return words
