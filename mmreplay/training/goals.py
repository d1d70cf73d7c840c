"""`hindsight`: transitions with the goals that their episodes went on to reach."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from mmreplay.buffer import BufferView
from mmreplay.buffer.values import convert
from mmreplay.buffer.views import advance
from mmreplay.errors import SchemaError
from mmreplay.schema import trees
from mmreplay.schema.arguments import one_of, real
from mmreplay.schema.fields import FieldPath
from mmreplay.schema.trees import Batch, look_up
from mmreplay.training.returns import TO_THE_END, steps_after

_GoalFunction = Callable[[Any, Any, Batch], Any]
_FIELDS = ("obs", "next_obs", "terminated", "truncated", "id", "has_next_obs", "is_last")
_USUAL_KEYS = ("achieved_goal", "desired_goal")


def hindsight(
    buffer: BufferView,
    ids: Any,
    reward: _GoalFunction | None = None,
    *,
    terminated: _GoalFunction | str | None = None,
    strategy: str = "future",
    gamma: float | None = None,
    probability: float | None = None,
    achieved: str | int | None = "achieved_goal",
    desired: str | int | None = "desired_goal",
    rng: np.random.Generator | None = None,
) -> Batch:
    """The transitions of `buffer` at `ids`, with goals that were later reached: see `relabelled`.

    Where the observation holds no desired goal, as when it is one array, every row gets the key `goal`.
    `goal_distance` then has the steps from `obs` to it, and `reward` and `terminated` are optional.

    Args:
        buffer: A buffer or a view.
        reward: Called once as `(achieved goals, new goals, the rows with a new goal)`. Returns their rewards.
        terminated: A function like `reward`, or "stored" if endings do not depend on the goal.
        strategy: "future" takes the goal of any step from this one on, "final" that of the last, and
            "geometric" goes on to each further step with the chance `gamma`, up to the last.
        gamma: For "geometric" alone.
        probability: Each row's chance to be relabelled. By default 0.8, or 1 without a desired goal, where
            the other rows get the observation of any step.
        achieved: A key of the observation, or None for all of it.
        desired: Likewise, or None if the observation holds no desired goal.
        rng: By default fresh entropy.

    Raises:
        KeyError: A step is gone.
        SchemaError: The store lacks rewards or those keys, or a function's result does not fit.
    """
    if (one_of("strategy", strategy, ("future", "final", "geometric")) == "geometric") != (gamma is not None):
        raise SchemaError('the strategy "geometric" needs gamma, and no other takes it')
    if gamma is not None and (gamma := real("gamma", gamma, 0, 1)) == 1:
        strategy = "final"
    if rng is not None and not isinstance(rng, np.random.Generator):
        raise SchemaError(f"rng must be a numpy Generator, not {type(rng).__name__}")
    path, desired = _goal_keys(buffer, achieved, desired)
    is_plain = desired is None
    if not callable(reward) and not (is_plain and reward is None):
        raise SchemaError(f"reward must be a function of (achieved, desired, batch), not {reward!r}")
    is_stored = terminated == "stored" if isinstance(terminated, str) else is_plain and terminated is None
    if not callable(terminated) and not is_stored:
        raise SchemaError(f'terminated must be a function like reward, or "stored", not {terminated!r}')
    if buffer.reward_space is None and not is_plain:
        raise SchemaError(f"the store at {buffer.path} has no rewards to relabel")
    probability = (1 if is_plain else 0.8) if probability is None else real("probability", probability, 0, 1)
    rng, batch = np.random.default_rng(rng), buffer.get(ids, fields=_usual_fields(buffer))

    # What a step without its next_obs achieved is unknown, and so is its reward under another goal.
    ids, is_known = batch["id"], batch["has_next_obs"]
    chosen = np.array(is_known if probability == 1 else is_known & (rng.random(ids.shape) < probability))
    goals, distances = _future_goals(buffer, ids[chosen], path, strategy, gamma, rng)
    batch["relabelled"] = chosen
    if is_plain:
        batch |= _for_all_rows(buffer, batch, path, goals, distances, rng)
        if reward is not None and "reward" not in batch:
            batch["reward"] = np.zeros(ids.shape, np.float32)
    else:
        for key in ("obs", "next_obs"):
            _put("the new goal", batch[key][desired], chosen, goals)
    changed = is_known if is_plain else chosen
    if (reward is None and is_stored) or not changed.any():
        return batch
    places = np.flatnonzero(changed)  # by which numpy moves rows faster than by a mask
    rows = trees.map(lambda array: _rows(array, ids.ndim).take(places, 0), batch)
    arguments = look_up(rows["next_obs"], path), rows["goal"] if is_plain else rows["next_obs"][desired], rows
    if reward is not None:
        _put("the result of reward", batch["reward"], changed, reward(*arguments))
    if callable(terminated):
        was_terminated = batch["terminated"].copy()
        _put("the result of terminated", batch["terminated"], changed, terminated(*arguments))
        # The recording stops there all the same, but the new task does not.
        batch["truncated"] |= was_terminated & ~batch["terminated"] & batch["is_last"]
    return batch


def _usual_fields(buffer: BufferView) -> tuple[str, ...]:
    """Those of `sample`. Left to itself, `get` would also look for cuts."""
    optional = {"action": buffer.action_space, "reward": buffer.reward_space, "extras": buffer.extras or None}
    return (*_FIELDS, *(key for key, space in optional.items() if space is not None))


def _goal_keys(buffer: BufferView, achieved: Any, desired: Any) -> tuple[FieldPath, Any]:
    """The achieved goal's path in an observation, and the desired goal's key if there is one."""
    space = buffer.observation_space
    members: Any = getattr(space, "spaces", ())
    if not members and (achieved, desired) == _USUAL_KEYS:
        return (), None
    keys = list(members) if isinstance(members, Mapping) else list(range(len(members)))
    if desired is None and achieved == _USUAL_KEYS[0] and achieved not in keys:
        achieved = None
    for name, key in (("achieved", achieved), ("desired", desired)):
        if key is not None and key not in keys:
            hint = "; desired=None takes whole observations as goals" * (key in _USUAL_KEYS)
            raise SchemaError(f"{name} must be one of the observation's keys {keys}, not {key!r}{hint}")
    if desired is not None:
        given = (space if achieved is None else members[achieved], members[desired])
        shapes = [trees.map(lambda leaf: leaf.shape, each) for each in given]
        if shapes[0] != shapes[1]:
            raise SchemaError(f"the goal {achieved!r} has shape {shapes[0]}, but {desired!r} has {shapes[1]}")
    return () if achieved is None else (achieved,), desired


def _future_goals(
    buffer: BufferView, ids: np.ndarray, path: FieldPath, strategy: str, gamma: Any, rng: np.random.Generator
) -> tuple[Any, np.ndarray]:
    """For each id the known `next_obs` of a step from its own on, and how many steps lead there."""
    if strategy == "future":
        after = steps_after(buffer, ids)
        offsets = (rng.random(len(ids)) * (after + 1)).astype(np.int64)
    elif strategy == "final":
        offsets = np.full(len(ids), TO_THE_END)
    else:
        offsets = np.minimum(rng.geometric(1 - gamma, len(ids)) - 1, TO_THE_END)
    steps, offsets = advance(buffer, ids, offsets)
    fields = (("next_obs", *path), "has_next_obs")
    found = buffer.get(steps, fields=fields)
    if len(left := np.flatnonzero(~found["has_next_obs"])):
        while len(left):
            offsets[left] = rng.integers(after[left] + 1) if strategy == "future" else offsets[left] - 1
            steps[left] = buffer.shift(ids[left], offsets[left])[0]
            left = left[~buffer.get(steps[left], fields=("has_next_obs",))["has_next_obs"]]
        found = buffer.get(steps, fields=fields)
    return look_up(found["next_obs"], path), offsets + 1


def _for_all_rows(
    buffer: BufferView,
    batch: Batch,
    path: FieldPath,
    goals: Any,
    distances: np.ndarray,
    rng: np.random.Generator,
) -> Batch:
    """A step with no known future has its own observation as its goal. The other rows get any step's."""
    chosen, made = batch["relabelled"], {"goal": goals, "goal_distance": distances}
    if chosen.all():
        return dict(trees.map(lambda rows: rows.reshape(chosen.shape + rows.shape[1:]), made))
    own = trees.map(np.copy, look_up(batch["obs"], path))
    whole = {"goal": own, "goal_distance": np.zeros(chosen.shape, np.int64)}
    _put("the new goal", whole, chosen, made)
    if count := int(np.count_nonzero(others := batch["has_next_obs"] & ~chosen)):
        drawn = buffer.sample(count, fields=(("obs", *path),), rng=rng)["obs"]
        _put(
            "the new goal", whole, others, {"goal": look_up(drawn, path), "goal_distance": np.full(count, -1)}
        )
    return whole


def _rows(array: np.ndarray, axes: int) -> np.ndarray:
    """A view in which the leading axes are one."""
    return array if axes == 1 else array.reshape(-1, *array.shape[axes:])


def _put(name: str, target: Any, marks: np.ndarray, values: Any) -> None:
    """Checks values for the marked rows of a nest, and writes them there."""
    given, places = dict(trees.items(values)), np.flatnonzero(marks)
    for path, array in trees.items(target):
        label, shape = trees.name((name, *path)), (len(places), *array.shape[marks.ndim :])
        if path not in given:
            raise SchemaError(f"{label} is missing")
        checked = given[path] if array.dtype == object else convert(label, given[path], array.dtype, shape)
        rows = _rows(array, marks.ndim)
        if rows.ndim > 1 and array.dtype != object:  # numpy moves a row much faster if it is one item
            item = np.dtype((np.void, rows.strides[0]))
            rows, checked = (each.reshape(-1).view(item) for each in (rows, checked))
        rows[places] = checked
