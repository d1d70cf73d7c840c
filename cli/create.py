"""`mmreplay create`."""

from __future__ import annotations

import math
import re
from typing import TYPE_CHECKING, Any

import click

import mmreplay

from .options import COMPRESSION, COUNT, SEED, capacity_option, path_argument
from .output import counted, say

if TYPE_CHECKING:
    from gymnasium import spaces

INTEGERS = [f"{sign}int{bits}" for sign in ("u", "") for bits in (8, 16, 32, 64)]
DTYPE = click.Choice(["bool", *INTEGERS, "float16", "float32", "float64"])
# The store's limit on a step. Gymnasium would fill arrays of that size before the store could refuse them.
MAX_BYTES = 2**30


class Shape(click.ParamType):
    name = "shape"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if value == "scalar":
            return ()
        if not re.fullmatch(r"[1-9]\d{0,18}( *[,x] *[1-9]\d{0,18}){0,15}", value):
            self.fail(f"{value!r} is not a shape such as 17, 4,84,84, 4x84x84 or scalar", param, ctx)
        return tuple(map(int, re.split("[,x]", value)))


@click.command()
@path_argument
@click.option("--env", "env_id", metavar="ID", help="Take the spaces from this Gymnasium environment.")
@click.option("--obs-shape", type=Shape(), help="The shape of an observation, such as 4,84,84.")
@click.option("--obs-dtype", type=DTYPE, metavar="DTYPE", help="Its dtype.  [default: float32]")
@click.option("--actions", type=COUNT, help="The number of discrete actions.")
@click.option("--action-shape", type=Shape(), help="The shape of an action that is an array.")
@click.option("--action-dtype", type=DTYPE, metavar="DTYPE", help="Its dtype.  [default: float32]")
@capacity_option
@click.option("--frame-stack", type=COUNT, help="Frames in an observation.  [default: guessed]")
@click.option("--compression", type=COMPRESSION, default="auto", show_default=True, help="The codec.")
@click.option("--alpha", type=float, default=0.6, show_default=True, help="The exponent of priorities.")
@click.option("--writers", type=COUNT, default=1, show_default=True, help="Processes that may add at once.")
@click.option("--seed", type=SEED, help="Seed the store's sampler.")
@click.option("--exist-ok", is_flag=True, help="Accept a store that is already there, if it matches.")
def create(
    path: str,
    env_id: str | None,
    obs_shape: tuple[int, ...] | None,
    obs_dtype: str | None,
    actions: int | None,
    action_shape: tuple[int, ...] | None,
    action_dtype: str | None,
    **settings: Any,
) -> None:
    """Create an empty store.

    Give either --env, or --obs-shape with one of --actions and --action-shape.
    """
    if env_id is not None:
        if any(value is not None for value in (obs_shape, obs_dtype, actions, action_shape, action_dtype)):
            raise click.UsageError("--env already gives the shapes and dtypes")
        observation_space, action_space = _spaces_of(env_id)
    elif obs_shape is None:
        raise click.UsageError("give --env or --obs-shape")
    else:
        action_space = _action_space(actions, action_shape, action_dtype)
        observation_space = _box("--obs-shape", obs_shape, obs_dtype)
    with mmreplay.create(path, observation_space, action_space, **settings) as buffer:
        limit = "no limit" if buffer.capacity is None else f"capacity {buffer.capacity:,}"
        summary = f"{path}: {counted(len(buffer), 'step')}, {limit}"
    say(summary)


def _spaces_of(env_id: str) -> tuple[spaces.Space, spaces.Space]:
    from .envs import make_envs

    (env,) = make_envs(env_id)
    env.close()
    return env.observation_space, env.action_space


def _action_space(count: int | None, shape: tuple[int, ...] | None, dtype: str | None) -> spaces.Space:
    from gymnasium import spaces

    if shape is not None and count is None:
        return _box("--action-shape", shape, dtype)
    if shape is None and count is not None and dtype is None:
        return spaces.Discrete(count)
    raise click.UsageError("give either --actions, or --action-shape with an optional --action-dtype")


def _box(option: str, shape: tuple[int, ...], dtype_name: str | None) -> spaces.Box:
    """A Box that holds every value of its dtype."""
    import numpy as np
    from gymnasium import spaces

    dtype = np.dtype(dtype_name or "float32")
    if math.prod(shape) * dtype.itemsize > MAX_BYTES:
        raise click.BadParameter("a step may take at most 1 GiB", param_hint=option)
    if dtype.kind == "f":
        return spaces.Box(-np.inf, np.inf, shape, dtype.type)
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return spaces.Box(low, high, shape, dtype.type)
