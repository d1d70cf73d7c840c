"""`returns_to_go`: the discounted rewards from each step to its episode's end."""

from typing import Any

import numpy as np

from mmreplay.buffer import BufferView
from mmreplay.buffer.views import advance
from mmreplay.errors import SchemaError
from mmreplay.schema import trees
from mmreplay.schema.arguments import real

TO_THE_END = 1 << 40  # more steps than an episode can have
_PIECE_STEPS = 1 << 16


def returns_to_go(buffer: BufferView, ids: Any, *, gamma: float = 1.0) -> Any:
    """The float64 sum of each step's reward and the later ones, as far as an n-step window can reach.

    Args:
        buffer: The store to read.
        ids: Of any shape. The result has that shape first, and nests like the reward.
        gamma: The discount, from 0 to 1.

    Raises:
        KeyError: A step is gone.
        SchemaError: The store has no rewards.
    """
    gamma = real("gamma", gamma, 0, 1)
    if buffer.reward_space is None:
        raise SchemaError(f"the store at {buffer.path} has no rewards to sum")
    asked = buffer.get(ids, fields=("id", "episode", "t"))
    episodes, times = asked["episode"].ravel(), asked["t"].ravel()
    order = np.lexsort((times, episodes))
    starts, episodes, times = asked["id"].ravel()[order], episodes[order], times[order]

    # Each id sums only the stretch up to the next id of its episode, so no reward is read twice.
    is_new = np.diff(starts, prepend=-1) != 0
    starts, episodes, times = starts[is_new], episodes[is_new], times[is_new]
    is_final = np.diff(episodes, append=-1) != 0
    lengths = np.diff(times, append=0)
    lengths[is_final] = steps_after(buffer, starts[is_final]) + 1
    sums, discounts = _sum_stretches(buffer, starts, lengths, gamma)

    # Then the stretches are joined, each round twice as many.
    discounts[is_final], reach = 0, 1
    while len(rows := np.flatnonzero(discounts)):
        sums[rows] += discounts[rows, None] * sums[rows + reach]
        discounts[rows] *= discounts[rows + reach]
        reach *= 2

    places, column = np.empty_like(order), 0
    places[order] = np.cumsum(is_new) - 1

    def take(space: Any) -> np.ndarray:
        nonlocal column
        first, column = column, column + int(np.prod(space.shape))
        return sums[places, first:column].reshape(asked["id"].shape + space.shape)

    return trees.map(take, buffer.reward_space)


def steps_after(buffer: BufferView, ids: np.ndarray) -> np.ndarray:
    """How many live steps follow each in its episode."""
    return advance(buffer, ids, np.full(len(ids), TO_THE_END))[1]


def _sum_stretches(
    buffer: BufferView, starts: np.ndarray, lengths: np.ndarray, gamma: float
) -> tuple[np.ndarray, np.ndarray]:
    """Each stretch's discounted rewards as one flat row, and the discount of whatever follows it.

    It halves the stretches again and again. Asking `shift` for each step's distance from the start would
    take quadratic time where streams take turns unevenly, since `shift` then goes step by step.
    """
    if len(starts) > 1 and lengths.sum() > _PIECE_STEPS:
        halves = zip(np.array_split(starts, 2), np.array_split(lengths, 2), strict=True)
        first, second = (_sum_stretches(buffer, *half, gamma) for half in halves)
        return np.concatenate([first[0], second[0]]), np.concatenate([first[1], second[1]])
    long = np.flatnonzero(lengths > 1)
    if not len(long):
        batch = buffer.get(starts, fields=("reward", "terminated"))
        rewards = [a.reshape(len(a), int(np.prod(a.shape[1:]))) for a in trees.leaves(batch["reward"])]
        return np.concatenate(rewards, 1, dtype=np.float64), np.where(batch["terminated"], 0.0, gamma)
    fronts, count = (lengths + 1) // 2, len(starts)
    middles, is_reached = buffer.shift(starts[long], fronts[long])  # not if a repair took steps out
    joined = long[is_reached]
    sums, discounts = _sum_stretches(
        buffer,
        np.concatenate([starts, middles[is_reached]]),
        np.concatenate([fronts, lengths[joined] // 2]),
        gamma,
    )
    discounts[long[~is_reached]] = 0
    backs = np.flatnonzero(discounts[joined])  # a NaN behind a terminal must stay there
    rows = joined[backs]
    sums[rows] += discounts[rows, None] * sums[count + backs]
    discounts[rows] *= discounts[count + backs]
    return sums[:count], discounts[:count]
