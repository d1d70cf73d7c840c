"""Tools for training on stored steps."""

from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from mmreplay.buffer import ReplayBuffer, engine_of
from mmreplay.buffer.values import convert
from mmreplay.errors import SchemaError
from mmreplay.schema import trees
from mmreplay.schema.arguments import integers, one_of, real, whole
from mmreplay.training.moments import Statistics, statistics

__all__ = ["Statistics", "hindsight", "mix", "returns_to_go", "statistics"]

_Batch = dict[str, Any]
_GoalFunction = Callable[[Any, Any, _Batch], Any]
_TO_THE_END = 1 << 40  # more steps than an episode can have
_PIECE_STEPS = 1 << 16


def returns_to_go(buffer: ReplayBuffer, ids: Any, *, gamma: float = 1.0) -> Any:
    """The float64 sum of each step's reward and the later ones, as far as an n-step window can reach."""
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
    lengths[is_final] = _steps_after(buffer, starts[is_final]) + 1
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


def _steps_after(buffer: ReplayBuffer, ids: np.ndarray) -> np.ndarray:
    times = buffer.get(np.stack([ids, buffer.shift(ids, _TO_THE_END)[0]]), fields=("t",))["t"]
    return times[1] - times[0]


def _sum_stretches(
    buffer: ReplayBuffer, starts: np.ndarray, lengths: np.ndarray, gamma: float
) -> tuple[np.ndarray, np.ndarray]:
    """Each stretch's discounted rewards as one flat row, and the discount of whatever follows it.

    It halves the stretches, because where streams take turns unevenly, `shift` walks all the way.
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


def mix(
    sources: Sequence[ReplayBuffer | Callable[..., _Batch]],
    batch_size: int,
    shares: Sequence[float] | None = None,
    **options: Any,
) -> _Batch:
    """One batch from several buffers or samplers, in given shares. The key `source` has each row's index."""
    if not isinstance(sources, Sequence) or not sources:
        raise SchemaError(f"sources must be a list of buffers or sampling functions, not {sources!r}")
    samplers = [source.sample if isinstance(source, ReplayBuffer) else source for source in sources]
    for number, sampler in enumerate(samplers):
        if not callable(sampler):
            raise SchemaError(f"source {number} must be a buffer or a sampling function, not {sampler!r}")
    if "out" in options:
        raise SchemaError("mix takes no out, since every source would fill the same arrays")
    due = _rows_due(whole("batch_size", batch_size, 1), shares, len(samplers))
    # One random offset rounds them all: each count is its due on average, and never a whole row from it.
    offset = Fraction(_chance(sources, options.get("rng"))) if any(rows % 1 for rows in due) else 0
    counts = [int(end) - int(start) for start, end in pairwise(accumulate(due, initial=offset))]
    # A source without a row this time is still asked for one, so that dtypes and errors never vary.
    asked = [max(count, 1) for count in counts]
    batches = {number: samplers[number](asked[number], **options) for number, rows in enumerate(due) if rows}
    _check_alike(batches, asked)
    # The sources take turns, so that the slices of a large batch have the same shares.
    turns = np.concatenate([(np.arange(count) + 0.5) / count for count in counts if count])
    order = np.argsort(turns, kind="stable")
    kept = (trees.take(batch, slice(counts[number])) for number, batch in batches.items())
    mixed = trees.map(lambda *parts: np.concatenate(parts)[order], *kept)
    return {**mixed, "source": np.repeat(np.arange(len(counts), dtype=np.int64), counts)[order]}


def _rows_due(total: int, shares: Any, sources: int) -> list[Fraction]:
    shares = [1] * sources if shares is None else shares
    if np.ndim(shares) != 1 or len(shares) != sources:
        raise SchemaError(f"shares must have a number for each of the {sources} sources, not {shares!r}")
    parts = [Fraction(real("a share", share, 0)) for share in shares]
    if not (whole_share := sum(parts)):
        raise SchemaError("shares must not all be 0")
    return [total * part / whole_share for part in parts]


def _chance(sources: Sequence[Any], rng: Any) -> float:
    """A uniform number from `rng`, or else from the first buffer's random state, so that a seed holds."""
    owners = (getattr(source, "__self__", source) for source in sources)
    buffer = next((owner for owner in owners if isinstance(owner, ReplayBuffer)), None)
    if not isinstance(rng, np.random.Generator):
        rng = np.random.default_rng(None if buffer is None else _next_seed(buffer))
    return float(rng.random())


def _next_seed(buffer: ReplayBuffer) -> int:
    seed = engine_of(buffer).next_seed()
    return seed


def _check_alike(batches: dict[int, _Batch], counts: list[int]) -> None:
    first = min(batches)
    model = dict(trees.items(batches[first]))
    for number, batch in batches.items():
        arrays = dict(trees.items(batch))
        for path in {**model, **arrays}:
            name = trees.name(path)
            if path not in model or path not in arrays:
                raise SchemaError(
                    f"only one of the sources {first} and {number} has {name}; "
                    "name what they have in common with fields="
                )
            a, b = model[path], arrays[path]
            if b.shape[:1] != (counts[number],):
                raise SchemaError(f"source {number} gave {name} of shape {b.shape} for {counts[number]} rows")
            # Within a kind, the wider dtype holds the other's values exactly.
            if a.shape[1:] != b.shape[1:] or a.dtype.kind != b.dtype.kind:
                raise SchemaError(
                    f"{name} is {a.dtype} of shape {a.shape[1:]} in source {first}, "
                    f"but {b.dtype} of shape {b.shape[1:]} in source {number}"
                )


def hindsight(
    buffer: ReplayBuffer,
    ids: Any,
    reward: _GoalFunction,
    *,
    terminated: _GoalFunction | str,
    strategy: str = "future",
    probability: float = 0.8,
    achieved: str | int = "achieved_goal",
    desired: str | int = "desired_goal",
    rng: np.random.Generator | None = None,
) -> _Batch:
    """The transitions at `ids`, some with a goal that their episode went on to reach: see `relabelled`.

    `reward` and `terminated` are called as `(achieved goals, new goals, those rows of the batch)`.
    `terminated="stored"` keeps the flags, which is right only if they do not depend on the goal.
    """
    is_final = one_of("strategy", strategy, ("future", "final")) == "final"
    probability = real("probability", probability, 0, 1)
    if not callable(reward):
        raise SchemaError(f"reward must be a function of (achieved, desired, batch), not {reward!r}")
    if not callable(terminated) and not (isinstance(terminated, str) and terminated == "stored"):
        raise SchemaError(f'terminated must be a function like reward, or "stored", not {terminated!r}')
    if rng is not None and not isinstance(rng, np.random.Generator):
        raise SchemaError(f"rng must be a numpy Generator, not {type(rng).__name__}")
    if buffer.reward_space is None:
        raise SchemaError(f"the store at {buffer.path} has no rewards to relabel")
    _check_goals(buffer, achieved, desired)
    rng, batch, ids = np.random.default_rng(rng), buffer.get(ids), integers("ids", ids)

    # What a step without its next_obs achieved is unknown, and so is its reward under another goal.
    chosen = batch["relabelled"] = np.asarray(batch["has_next_obs"] & (rng.random(ids.shape) < probability))
    if not chosen.any():
        return batch
    sources = _goal_steps(buffer, ids[chosen], None if is_final else rng)
    goals = buffer.get(sources, fields=[("next_obs", achieved)])["next_obs"][achieved]

    def put(name: str, target: Any, values: Any) -> None:
        given = dict(trees.items(values))
        for path, array in trees.items(target):
            label, shape = trees.name((name, *path)), (len(sources), *array.shape[ids.ndim :])
            if path not in given:
                raise SchemaError(f"{label} is missing")
            is_text = array.dtype == object
            array[chosen] = given[path] if is_text else convert(label, given[path], array.dtype, shape)

    for key in ("obs", "next_obs"):
        put("the new goal", batch[key][desired], goals)
    rows = trees.take(batch, chosen)
    arguments = rows["next_obs"][achieved], rows["next_obs"][desired], rows
    put("the result of reward", batch["reward"], reward(*arguments))
    if callable(terminated):
        was_terminated = batch["terminated"].copy()
        put("the result of terminated", batch["terminated"], terminated(*arguments))
        # The recording stops there all the same, but the new task does not.
        batch["truncated"] |= was_terminated & ~batch["terminated"] & batch["is_last"]
    return batch


def _check_goals(buffer: ReplayBuffer, achieved: str | int, desired: str | int) -> None:
    members: Any = getattr(buffer.observation_space, "spaces", ())
    keys = list(members) if isinstance(members, Mapping) else list(range(len(members)))
    for name, key in (("achieved", achieved), ("desired", desired)):
        if key not in keys:
            raise SchemaError(f"{name} must be one of the observation's keys {keys}, not {key!r}")
    shapes = [trees.map(lambda space: space.shape, members[key]) for key in (achieved, desired)]
    if shapes[0] != shapes[1]:
        raise SchemaError(f"the goal {achieved!r} has shape {shapes[0]}, but {desired!r} has {shapes[1]}")


def _goal_steps(buffer: ReplayBuffer, ids: np.ndarray, rng: np.random.Generator | None) -> np.ndarray:
    """For each id a step with a known `next_obs`, from its own on: any one, or without `rng` the last."""
    after = _steps_after(buffer, ids)
    steps, left = ids.copy(), np.arange(len(ids))
    while len(left):
        distances = after[left] if rng is None else rng.integers(after[left] + 1)
        steps[left] = buffer.shift(ids[left], distances)[0]
        left = left[~buffer.get(steps[left], fields=("has_next_obs",))["has_next_obs"]]
        after[left] -= rng is None
    return steps
