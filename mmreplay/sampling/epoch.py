"""Each step once, in a random order that takes no memory."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from mmreplay.errors import NotEnoughData
from mmreplay.kernels.reading.shuffling import ranks_in_order
from mmreplay.layout.rows import PARTITION_SHIFT, STEP_MASK
from mmreplay.sampling.scope import Scope

_GOLDEN = 0x1E3779B97F4A7C15


def share_of_ids(
    scope: Scope, read: Callable[..., np.ndarray], seed: int | None, share: tuple[int, ...]
) -> Iterator[np.ndarray]:
    """The ids that a scope has now, in pieces, shuffled unless `seed` is None. Pieces may need `read`.

    A step's share depends on its id alone, so shares never overlap, whatever their seeds and start times.
    """
    scope.follow()
    if not scope.is_whole and not scope.count():
        return _refusal()
    if scope.is_filtered:
        return (ids[_are_dealt(ids, share)] for ids in scope.ids_in_order(read, seed))
    firsts, counts, bases, shares = [], [], [], math.prod(share[1::2])
    for partition in range(len(scope.bounds)):
        for first, end in scope.ranges(partition):
            low, high = first // shares, (end - 1) // shares
            oldest, newest = _dealt(np.array([low, high]), share).tolist()
            rounds = range(low + (oldest < first), high + (newest < end))
            firsts.append(rounds.start)
            counts.append(len(rounds))
            bases.append(partition << PARTITION_SHIFT)
    before = np.cumsum([0, *counts])
    offsets, partitions = np.array(firsts, np.int64) - before[:-1], np.array(bases, np.int64)

    def pieces() -> Iterator[np.ndarray]:
        for ranks in ranks_in_order(int(before[-1]), seed):
            runs = np.searchsorted(before, ranks, "right") - 1 if len(firsts) > 1 else 0
            yield _dealt(ranks + offsets[runs], share) + partitions[runs]

    return pieces()


def _refusal() -> Iterator[np.ndarray]:
    """Raises only once it is read, since a dataset may be set up before its view has steps."""
    raise NotEnoughData("the view has no live step")
    yield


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


def _are_dealt(ids: np.ndarray, share: tuple[int, ...]) -> np.ndarray:
    """Whether each id is in the share."""
    steps = ids & STEP_MASK
    return np.asarray(_dealt(steps // math.prod(share[1::2]), share) == steps)


def _dealt(rounds: np.ndarray, share: tuple[int, ...]) -> np.ndarray:
    """Steps are dealt like cards, one to each share in a round. This gives a share's step in each round.

    The order changes from round to round. Otherwise streams that take turns would each go to one share.
    """
    for index, count in zip(share[-2::-2], share[::-2], strict=True):
        if count > 1:
            turns = (rounds * _GOLDEN >> 32) & 0x7FFFFFFF
            rounds = rounds * count + (turns + index) % count
    return rounds
