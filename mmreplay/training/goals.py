"""`hindsight`: transitions with the goals that their episodes went on to reach."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from mmreplay.buffer import ReplayBuffer
from mmreplay.buffer.values import convert
from mmreplay.errors import SchemaError
from mmreplay.schema import trees
from mmreplay.schema.arguments import integers, one_of, real
from mmreplay.schema.trees import Batch
from mmreplay.training.returns import steps_after

_GoalFunction = Callable[[Any, Any, Batch], Any]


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
) -> Batch:
    """The transitions of `buffer` at `ids`, some with a goal that was later reached: see `relabelled`.

    Args:
        reward: Called once as `(achieved goals, new goals, the relabelled rows)`. Returns their rewards.
        terminated: A function like `reward`, or "stored" if endings do not depend on the goal.
        strategy: "future" takes the goal of any step from this one on, and "final" that of the last.
        probability: Each row's chance to be relabelled.
        achieved, desired: Keys of the observation.
        rng: By default fresh entropy.

    Raises:
        KeyError: A step is gone.
        SchemaError: The store lacks rewards or those keys, or a function's result does not fit.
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
    after = steps_after(buffer, ids)
    steps, left = ids.copy(), np.arange(len(ids))
    while len(left):
        distances = after[left] if rng is None else rng.integers(after[left] + 1)
        steps[left] = buffer.shift(ids[left], distances)[0]
        left = left[~buffer.get(steps[left], fields=("has_next_obs",))["has_next_obs"]]
        after[left] -= rng is None
    return steps
