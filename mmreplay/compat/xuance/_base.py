"""XuanCe's base class and its three functions, and how it reads a space."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from mmreplay.errors import SchemaError
from mmreplay.schema.arguments import whole

Shape = tuple[int, ...] | dict[Any, tuple[int, ...]]


def create_memory(shape: Any, n_envs: int, n_size: int, dtype: Any = np.float32) -> Any:
    """Zeros of shape (n_envs, n_size, *shape) in RAM, or a dict of them. A dict's None holds objects."""
    leading = (n_envs, n_size)
    if isinstance(shape, dict):
        return {
            key: np.zeros(leading, object) if member is None else np.zeros((*leading, *member), dtype)
            for key, member in shape.items()
        }
    if isinstance(shape, tuple):
        return np.zeros(leading + shape, dtype)
    if shape is not None:
        raise NotImplementedError(f"a shape must be a tuple, a dict or None, not {type(shape).__name__}")
    return None


def store_element(data: Any, memory: Any, ptr: int) -> None:
    """Assigns `data` to slot `ptr` of all environments. What is None or absent stays as it was."""
    if isinstance(data, dict):
        for key in data:
            memory[key][:, ptr] = data[key]
    elif data is not None:
        memory[:, ptr] = data


def sample_batch(memory: Any, index: Any) -> Any:
    """`memory[index]`, for each key if it is a dict."""
    if isinstance(memory, dict):
        return {key: column[index] for key, column in memory.items()}
    return None if memory is None else memory[index]


def each(function: Callable[[Any], Any], value: Any) -> Any:
    """Applies a function to a value, or to each member of a dict."""
    if isinstance(value, dict):
        return {key: function(member) for key, member in value.items()}
    return function(value)


def shape_of(name: str, space: Any) -> Shape:
    if isinstance(space, Mapping):  # Gymnasium's Dict is one too
        return {key: _array_shape(f"{name}/{key}", member) for key, member in space.items()}
    return _array_shape(name, space)


def _array_shape(name: str, space: Any) -> tuple[int, ...]:
    shape = space if isinstance(space, tuple) else getattr(space, "shape", None)
    if shape is None:
        raise SchemaError(f"{name}: {type(space).__name__} has no shape; use array spaces, or a Dict of them")
    return tuple(whole(f"each axis of {name}", length, 0) for length in shape)


def require(condition: Any, message: str) -> None:
    """XuanCe's callers expect an AssertionError, and `assert` would vanish under -O."""
    if not condition:
        raise AssertionError(message)


class Buffer(ABC):
    """The base of all buffers. `size` counts the filled slots of one environment.

    The subclasses here take the keyword `path`. What is there is resumed, or refused with a SchemaError if it
    has other settings. By default they use a temporary folder.
    """

    # Class attributes, so that a subclass may either assign them or make them properties.
    observations: Any = None
    next_observations: Any = None
    actions: Any = None
    rewards: Any = None
    terminals: Any = None
    returns: Any = None
    values: Any = None
    advantages: Any = None
    auxiliary_infos: Any = None
    ptr: Any = 0
    size: Any = 0

    def __init__(
        self,
        observation_space: Any,
        action_space: Any,
        auxiliary_info_shape: Any,
        num_envs: int,
        buffer_size: int,
    ) -> None:
        self.n_envs = whole("the number of environments", num_envs, 1)
        self.buffer_size = whole("buffer_size", buffer_size, 1)
        self.n_size, rest = divmod(self.buffer_size, self.n_envs)
        require(not rest, f"buffer_size {buffer_size} is not divisible by the {num_envs} environments")
        self.observation_space, self.action_space = observation_space, action_space
        self.auxiliary_shape = auxiliary_info_shape

    @property
    def full(self) -> bool:
        return self.size >= self.n_size

    @abstractmethod
    def store(self, *args: Any, **named: Any) -> None:
        raise NotImplementedError

    @abstractmethod
    def clear(self, *args: Any, **named: Any) -> None:
        raise NotImplementedError

    @abstractmethod
    def sample(self, *args: Any, **named: Any) -> dict[str, Any]:
        raise NotImplementedError

    def finish_path(self, *args: Any, **named: Any) -> None:  # noqa: B027
        """Only the on-policy buffers have anything to do here."""

    def flush(self) -> None:  # noqa: B027
        """Makes what was stored so far survive a power cut."""

    def close(self) -> None:  # noqa: B027
        """Flushes and gives up the path. A temporary folder is deleted."""


class OnDisk(Buffer):
    """The base of the classes here, whose cursor is that of their storage."""

    _storage: Any  # with `rows`, the count of `store` calls since the last `clear`

    @property
    def ptr(self) -> int:
        return self._storage.rows % self.n_size

    @property
    def size(self) -> int:
        return min(self._storage.rows, self.n_size)

    def clear(self) -> None:
        """Unlike XuanCe's, it also resets `ptr` and `size`."""
        self._storage.clear()

    def flush(self) -> None:
        self._storage.flush()

    def close(self) -> None:
        self._storage.close()

    def _shapes(self) -> tuple[Shape, Shape]:
        obs, action = self.observation_space, self.action_space
        return shape_of("observation_space", obs), shape_of("action_space", action)
