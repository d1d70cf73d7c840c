"""Each step once, in a random order that takes no memory."""

import math
from collections.abc import Iterator

import numpy as np

from mmreplay.storage.compiling import kernel
from mmreplay.storage.layout import PARTITION_SHIFT
from mmreplay.storage.native import address, get, put, random_bits
from mmreplay.storage.view import View

_PIECE = 1 << 11  # numbers that are permuted together, within the first-level cache
_FEW_BITS = 12
_GOLDEN = 0x1E3779B97F4A7C15


@kernel
def _permute(seed: int, bits: int, total: int, start: int, ranks: int, count: int) -> int:
    """A Feistel network permutes the numbers below 2**bits. The images below `total` are kept.

    It goes from `start` until it has at least `count`, returns how many, and puts the next start behind them.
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


def shard_ids(view: View, seed: int | None, shard: tuple[int, ...]) -> Iterator[np.ndarray]:
    """The ids that are live now, in pieces, shuffled unless `seed` is None.

    A step's shard depends on its id alone, so shards never overlap, whatever their seeds and start times.
    """
    firsts, counts, bases, shards = [], [], [], math.prod(shard[1::2])
    for partition in view.manifest.partitions:
        for first, end in view.live_ranges(partition):
            low, high = first // shards, (end - 1) // shards
            oldest, newest = _dealt(np.array([low, high]), shard).tolist()
            rounds = range(low + (oldest < first), high + (newest < end))
            firsts.append(rounds.start)
            counts.append(len(rounds))
            bases.append(partition << PARTITION_SHIFT)
    before = np.cumsum([0, *counts])
    offsets, partitions = np.array(firsts, np.int64) - before[:-1], np.array(bases, np.int64)

    def pieces() -> Iterator[np.ndarray]:
        for ranks in _ranks(int(before[-1]), 4 * _PIECE, seed):
            runs = np.searchsorted(before, ranks, "right") - 1 if len(firsts) > 1 else 0
            yield _dealt(ranks + offsets[runs], shard) + partitions[runs]

    return pieces()


def in_batches(pieces: Iterator[np.ndarray], size: int) -> Iterator[np.ndarray]:
    """The same ids, `size` at a time. Only the last batch can be short."""
    held, count = [], 0
    for piece in pieces:
        held.append(piece)
        count += len(piece)
        if count >= size:
            ids, full = np.concatenate(held), count - count % size
            yield from ids[:full].reshape(-1, size)
            held, count = [ids[full:]], count - full
    if count:
        yield np.concatenate(held)


def _dealt(rounds: np.ndarray, shard: tuple[int, ...]) -> np.ndarray:
    """A shard's step in each round of dealing. In a fixed order, it might get only one stream."""
    for index, count in zip(shard[-2::-2], shard[::-2], strict=True):
        if count > 1:
            turns = (rounds * _GOLDEN >> 32) & 0x7FFFFFFF
            rounds = rounds * count + (turns + index) % count
    return rounds


def _ranks(total: int, count: int, seed: int | None) -> Iterator[np.ndarray]:
    """The numbers below `total`, `count` at a time. Each array is good until the next."""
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
