"""Each step once, in a random order that takes no memory."""

from collections.abc import Iterator

import numpy as np

from mmreplay.storage.compiling import kernel
from mmreplay.storage.layout import PARTITION_SHIFT
from mmreplay.storage.native import address, put, random_bits
from mmreplay.storage.view import View

_ROUNDS = 12  # tiny sets need many for all their orders to be about equally likely
_PIECE = 1 << 13


@kernel
def _permute(seed: int, total: int, start: int, count: int, ranks: int) -> None:
    """A Feistel network permutes the numbers below a power of two. Those beyond `total` go round again."""
    bits = 4
    while 1 << bits < total:
        bits += 1
    for index in range(count):
        value = start + index
        while True:
            low = bits >> 1
            for number in range(_ROUNDS):
                kept = value & ((1 << low) - 1)
                mixed = ((value >> low) ^ random_bits(seed, kept * _ROUNDS + number)) & (
                    (1 << bits - low) - 1
                )
                low = bits - low
                value = kept << low | mixed
            if value < total:
                break
        put(ranks, index, value)


def batches_of_ids(view: View, size: int, seed: int | None, shard: int, shards: int) -> Iterator[np.ndarray]:
    """The ids that are live now, shuffled unless `seed` is None.

    A step's shard depends on its id alone, so shards never overlap, whatever their seeds and start times.
    """
    firsts, counts = [], []
    for partition in view.manifest.partitions:
        for first, end in view.live_ranges(partition):
            steps = range(first + (shard - first) % shards, end, shards)
            firsts.append(partition << PARTITION_SHIFT | steps.start)
            counts.append(len(steps))
    return _batches(np.array(firsts, np.int64), np.cumsum([0, *counts]), shards, size, seed)


def _batches(
    firsts: np.ndarray, before: np.ndarray, stride: int, size: int, seed: int | None
) -> Iterator[np.ndarray]:
    total, piece = int(before[-1]), size * max(1, _PIECE // size)
    for start in range(0, total, piece):
        ranks = np.arange(start, min(total, start + piece))
        if seed is not None:
            _permute(seed, total, start, len(ranks), address(ranks))
        runs = np.searchsorted(before, ranks, "right") - 1
        ids = firsts[runs] + (ranks - before[runs]) * stride
        for offset in range(0, len(ids), size):
            yield ids[offset : offset + size]
