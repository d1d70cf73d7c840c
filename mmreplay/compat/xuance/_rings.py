"""XuanCe's buffers that are rings of steps: for transitions, and for Dreamer's sequences."""

import operator
from typing import Any

import numpy as np

from mmreplay.compat._column import Column
from mmreplay.compat._home import Location
from mmreplay.compat._ring import Ring
from mmreplay.compat.xuance._base import OnDisk, create_memory, each, require
from mmreplay.errors import NotEnoughData, SchemaError
from mmreplay.schema.arguments import whole
from mmreplay.schema.spaces import unbounded

_FLOAT32 = np.dtype(np.float32)


class _Field:
    """Casts a step of all environments as an assignment to XuanCe's column would."""

    def __init__(self, name: str, path: tuple[str, ...], shape: Any, envs: int, dtype: np.dtype) -> None:
        self.name, self.path, self.dtype = name, path, dtype
        self.members: dict[str, _Field] | None = None
        self.shape: tuple[int, ...] | None = None
        if isinstance(shape, dict):
            self.members = {
                key: _Field(f"{name}/{key}", (*path, key), member, envs, dtype)
                for key, member in shape.items()
            }
        else:
            self.shape = (envs, *shape)

    def cast(self, data: Any, ring: Ring) -> Any:
        if type(data) is np.ndarray and data.shape == self.shape:
            return data if data.dtype is self.dtype else data.astype(self.dtype)
        if self.members is not None:
            given = {} if data is None else data
            if not isinstance(given, dict):
                raise SchemaError(f"{self.name} must be a dict, not {type(data).__name__}")
            for key in given.keys() - self.members.keys():
                raise KeyError(key)
            return {key: member.cast(given.get(key), ring) for key, member in self.members.items()}
        array = np.zeros(self.shape or (), self.dtype)
        if data is None:  # the slot keeps what it had
            ids = _coming_ids(ring) - ring.capacity
            is_filled = ids >= ring.start
            array[is_filled] = ring.read(self.path, ids[is_filled])
            return array
        try:
            array[...] = data
        except ValueError as error:
            raise SchemaError(f"{self.name} does not fit the shape {self.shape}: {error}") from None
        return array

    def column(self, ring: Ring) -> Any:
        if self.members is not None:
            return each(lambda member: member.column(ring), self.members)
        return Column(ring, ("env", "slot"), lambda ids: ring.read(self.path, ids))


def _coming_ids(ring: Ring) -> np.ndarray:
    """The id that each environment's next step will get."""
    rows, envs = ring.rows, np.arange(ring.envs)  # `rows` comes first, since it brings the ring up to date
    return ring.start + (rows + (envs < ring.ahead)) * ring.envs + envs


def _column(number: int) -> Any:
    """The attribute for what `store` takes as that argument."""
    return property(lambda self: self._fields[number].column(self._ring))


class RingBuffer(OnDisk):
    _pixels: np.dtype = _FLOAT32  # the dtype of observations
    # XuanCe's flags are floats, which may hold any value. So they are extras, beside the store's true flags.
    _flags: tuple[str, ...]
    _storage = property(operator.attrgetter("_ring"))

    def __init__(
        self,
        observation_space: Any,
        action_space: Any,
        auxiliary_shape: Any,
        n_envs: int,
        buffer_size: int,
        batch_size: int,
        *,
        path: Location = None,
    ) -> None:
        super().__init__(observation_space, action_space, auxiliary_shape, n_envs, buffer_size)
        self.batch_size = batch_size
        self._open(path)

    def _open(self, path: Location, **options: Any) -> None:
        obs, action = self._shapes()
        self._fields = [
            self._field("obs", ("obs",), obs, self._pixels),
            self._field("acts", ("action",), action),
            self._field("rews", ("reward",)),
            *(self._field(name, ("extras", name)) for name in self._flags),
            self._field("next_obs", ("next_obs",), obs, self._pixels),
        ]
        self._ring = Ring(
            path,
            each(lambda shape: unbounded(shape, self._pixels), obs),
            each(lambda shape: unbounded(shape, _FLOAT32), action),
            slots=self.n_size,
            envs=self.n_envs,
            extras=dict.fromkeys(self._flags, unbounded((), _FLOAT32)),
            **options,
        )

    def _field(self, name: str, path: tuple[str, ...], shape: Any = (), dtype: np.dtype = _FLOAT32) -> _Field:
        return _Field(name, path, shape, self.n_envs, dtype)

    def _cast(self, *step: Any) -> list[Any]:
        ring = self._ring
        return [field.cast(data, ring) for field, data in zip(self._fields, step, strict=False)]


class TransitionBuffer(RingBuffer):
    _flags = ("terminals",)
    observations, actions, rewards, terminals, next_observations = map(_column, range(5))

    def _add(self, step: tuple[Any, ...], priority: np.ndarray | None = None) -> None:
        obs, action, reward, terminals, next_obs = self._cast(*step)
        ends = terminals.astype(bool), np.zeros(self.n_envs, bool)
        self._ring.add(
            obs, action, reward, next_obs, *ends, extras={"terminals": terminals}, priority=priority
        )

    def _filled_slots(self) -> int:
        if not (size := self._ring.size):
            raise NotEnoughData("the buffer is empty")
        return size

    def _transitions(self, ids: np.ndarray) -> dict[str, Any]:
        batch = self._ring.buffer.get(ids)
        return {
            "obs": batch["obs"],
            "actions": batch["action"],
            "obs_next": batch["next_obs"],
            "rewards": batch["reward"],
            "terminals": batch["extras"]["terminals"],
        }


class DummyOffPolicyBuffer(TransitionBuffer):
    """Transitions, drawn uniformly with numpy's global generator."""

    def _open(self, path: Location, **options: Any) -> None:
        self.auxiliary_infos = create_memory(self.auxiliary_shape, self.n_envs, self.n_size)
        super()._open(path, **options)

    def store(self, obs: Any, acts: Any, rews: Any, terminals: Any, next_obs: Any) -> None:
        self._add((obs, acts, rews, terminals, next_obs))

    def sample(self, batch_size: int | None = None) -> dict[str, Any]:
        count, size = self.batch_size if batch_size is None else batch_size, self._filled_slots()
        # `choice(n)` is `randint(n)` after some slow checks, and draws nothing if n is 1.
        envs = np.random.randint(0, self.n_envs, count) if self.n_envs > 1 else 0
        batch = self._transitions(self._ring.ids(np.random.randint(0, size, count), envs))
        batch["batch_size"] = count
        return batch

    def clear(self) -> None:
        super().clear()
        self.auxiliary_infos = create_memory(self.auxiliary_shape, self.n_envs, self.n_size)


class DummyOffPolicyBuffer_Atari(DummyOffPolicyBuffer):
    """Observations are uint8. Stacked frames are stored once, and compressed."""

    _pixels = np.dtype(np.uint8)


class SequentialReplayBuffer(RingBuffer):
    """Runs of consecutive steps, which pass over the ends of episodes."""

    _flags = ("terms", "truncs", "is_first")
    obs, acts, rews, terms, truncs, is_first = map(_column, range(6))

    def store(self, obs: Any, acts: Any, rews: Any, terms: Any, truncs: Any, is_first: Any) -> None:
        obs, acts, rews, terms, truncs, is_first = self._cast(obs, acts, rews, terms, truncs, is_first)
        extras = {"terms": terms, "truncs": truncs, "is_first": is_first}
        self._ring.add(obs, acts, rews, None, terms.astype(bool), truncs.astype(bool), extras=extras)

    def sample(self, seq_len: int) -> dict[str, Any]:
        """Arrays of shape (n_envs, seq_len, batch_size, ...)."""
        ring, length = self._ring, whole("seq_len", seq_len, 1)
        size, envs = ring.size, np.arange(self.n_envs)[:, None, None]
        require(size >= length, f"the buffer holds {size} steps an environment, too few for {length}")
        # The starts are numbered in the order of their slots, without those that would cross the cursor.
        numbers = np.random.randint(0, size - length + 1, (self.n_envs, 1, self.batch_size))
        if size == self.n_size:
            cursors = (ring.cursor + (envs < ring.ahead)) % size
            before = np.maximum(cursors - length + 1, 0)
            numbers += (numbers >= before) * (cursors - before)
        ids = ring.ids((numbers + np.arange(length)[:, None]) % self.n_size, envs)
        batch = ring.buffer.get(ids, fields=("obs", "action", "reward", "extras"))
        if ring.breaks:  # after a resume, an episode begins whether or not the caller said so
            batch["extras"]["is_first"][ring.is_interrupted(ids - ring.envs)] = 1
        return {
            "obs": batch["obs"],
            "acts": batch["action"],
            "rews": batch["reward"][..., None],
            **{name: batch["extras"][name][..., None] for name in self._flags},
        }
