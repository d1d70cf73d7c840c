"""Turns the arguments of Stable-Baselines3's `add` into those of `add_vector`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from mmreplay.buffer.values import convert
from mmreplay.errors import SchemaError

_BOOL, _FLOAT32 = np.dtype(bool), np.dtype(np.float32)


class Steps:
    def __init__(self, observation_space: Any, action_space: Any, envs: int) -> None:
        self._observation_space, self._action_space, self._rows = observation_space, action_space, (envs,)

    def observations(self, name: str, value: Any, space: Any = None) -> Any:
        space = self._observation_space if space is None else space
        if type(value) is np.ndarray and value.shape[1:] == space.shape and value.shape[:1] == self._rows:
            return value.astype(space.dtype, copy=False)
        if not isinstance(space, spaces.Dict):
            return _fit(
                name, value, space.dtype, self._rows + space.shape, isinstance(space, spaces.Discrete)
            )
        if not isinstance(value, Mapping) or not all(key in value for key in space.spaces):
            raise SchemaError(f"{name} must be a dict with the keys {list(space.spaces)}")
        return {key: self.observations(f"{name}/{key}", value[key], part) for key, part in space.items()}

    def actions(self, value: Any) -> np.ndarray:
        space = self._action_space
        return _fit("action", value, space.dtype, self._rows + space.shape, True)

    def rewards(self, value: Any) -> np.ndarray:
        return _fit("reward", value, _FLOAT32, self._rows)

    def dones(self, value: Any) -> np.ndarray:
        if type(value) is np.ndarray and value.dtype is _BOOL:
            return _fit("done", value, _BOOL, self._rows)
        return convert("done", _fit("done", value, _FLOAT32, self._rows), _BOOL, self._rows)

    def timeouts(self, infos: Any, is_required: bool) -> np.ndarray:
        """Callers that handle no timeouts may pass anything as `infos`, since upstream never looks at it."""
        try:
            flags = [bool(info.get("TimeLimit.truncated", False)) for info in infos]
            return _fit("infos", np.array(flags), _BOOL, self._rows)
        except (AttributeError, TypeError, ValueError):
            if is_required:
                raise SchemaError(f"infos must be a list of {self._rows[0]} dicts") from None
            return np.zeros(self._rows, bool)


def _fit(name: str, value: Any, dtype: np.dtype, shape: tuple[int, ...], reshape: bool = False) -> np.ndarray:
    """Casts and broadcasts as assigning to a row of upstream's arrays does."""
    if type(value) is np.ndarray and value.shape == shape and value.dtype is dtype:
        return value
    row = np.empty(shape, dtype)
    try:
        array = np.asarray(value)
        row[...] = array.reshape(shape) if reshape else array
    except (TypeError, ValueError) as error:
        raise SchemaError(f"{name} does not fit the shape {shape} and dtype {dtype}: {error}") from None
    return row
