"""`Record`: a Gymnasium wrapper that stores every step passing through it."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, VectorEnv, VectorWrapper

from mmreplay.buffer import ReplayBuffer, engine_of
from mmreplay.buffer.values import on_host
from mmreplay.errors import SchemaError
from mmreplay.schema import trees
from mmreplay.schema.spaces import is_custom_text

Step = tuple[Any, Any, Any, Any, dict[str, Any]]
_BATCH_ATTRIBUTES = ("num_envs", "single_observation_space", "single_action_space")


class Record:
    """Wrap a Gymnasium env or vector env, and add each of its steps to `buffer`.

    The result is an env of the same kind that returns exactly what `env` returns. Autoreset steps are not
    stored, and a `reset` in mid-episode cuts that episode. After a call that raised, call `reset`.

    Args:
        env: A plain env that has `num_envs` and batched spaces, as in Isaac Lab, counts as a vector env.
        buffer: If it has no action or no reward, that is left out. Closing the env leaves it open.
        stream: That of a single env. Sub-environment i of a vector env writes to `stream + i`.

    Raises:
        SchemaError: The spaces are not the store's, its steps need extras, or the autoreset mode is unknown.
    """

    def __new__(cls, env: Any = None, *args: Any, **kwargs: Any) -> Record:
        # One public name for several classes, because Gymnasium tells envs from vector envs by their type.
        if cls is not Record:
            return object.__new__(cls)
        if isinstance(env, gym.Env):
            return object.__new__(_SimulatorRecord) if _is_batched(env) else object.__new__(_SingleRecord)
        if isinstance(env, VectorEnv):
            return object.__new__(_AtariRecord if hasattr(env.unwrapped, "ale") else _VectorRecord)
        raise SchemaError(f"Record needs a gymnasium.Env or VectorEnv, not {type(env).__name__}")

    def __init__(self, env: gym.Env | VectorEnv, buffer: ReplayBuffer, *, stream: int = 0) -> None:
        if isinstance(env, VectorEnv):
            observation_space, action_space = env.single_observation_space, env.single_action_space
        elif _is_batched(env):
            observation_space = env.get_wrapper_attr("single_observation_space")
            action_space = env.get_wrapper_attr("single_action_space")
        else:
            observation_space, action_space = env.observation_space, env.action_space
        _check_fit("obs", observation_space, buffer.observation_space)
        if buffer.action_space is not None:
            _check_fit("action", action_space, buffer.action_space)
        optional = (
            engine_of(buffer).manifest.layout.schema.optional if isinstance(buffer, ReplayBuffer) else ()
        )
        if needed := [name for name in buffer.extras if name not in optional]:
            raise SchemaError(f"Record has no values for the extras {needed}; call add yourself")
        super().__init__(env)  # type: ignore[call-arg]  # the subclass's Gymnasium wrapper
        self.buffer = buffer
        self._stream = stream
        self._obs: Any = None  # what the next step starts from
        self._ready = False
        self._prepare()

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...  # everything that the wrapped kind of env has

    def _prepare(self) -> None:
        """Set up what one kind of env needs."""

    def _require_reset(self) -> None:
        if not self._ready:
            raise gym.error.ResetNeeded("Record needs a full reset() first, and after a step that raised")


class _SingleRecord(Record, gym.Wrapper):
    def _prepare(self) -> None:
        inner = self.env
        while isinstance(inner, gym.Wrapper) and not isinstance(inner, gym.wrappers.Autoreset):
            inner = inner.env
        self._autoresets = isinstance(inner, gym.wrappers.Autoreset)
        self._resetting = False

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, Any]:
        self._ready = False
        self.buffer.end_episode(self._stream)
        obs, info = self.env.reset(seed=seed, options=options)
        self._obs, self._resetting, self._ready = _copy(obs), False, True
        return obs, info

    def step(self, action: Any) -> Step:
        self._require_reset()
        # Copies, since the env and the caller may both change their arrays in place.
        taken = None if self.buffer.action_space is None else _copy(action)
        self._ready = False  # if anything below raises, the env may have moved on without us
        obs, reward, terminated, truncated, info = self.env.step(action)
        if not self._resetting:
            earned = None if self.buffer.reward_space is None else reward
            self.buffer.add(self._obs, taken, earned, obs, terminated, truncated, stream=self._stream)
        self._resetting = self._autoresets and bool(terminated or truncated)
        self._obs, self._ready = _copy(obs), True
        return obs, reward, terminated, truncated, info


class _BatchRecord(Record):
    """For any env that steps several environments at once."""

    def _prepare(self) -> None:
        self._mode = _autoreset_mode(self.env)
        self._streams = self._stream + np.arange(self.num_envs)
        self._ended = np.zeros(self.num_envs, bool)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, Any]:
        mask = (options or {}).get("reset_mask")  # read now: the env removes it
        mask = np.ones(self.num_envs, bool) if mask is None else on_host("reset_mask", mask)
        if not mask.all():
            self._require_reset()
        self._ready = False  # if it raises, some of the environments may have been reset
        obs, info = self.env.reset(seed=seed, options=options)
        for stream in self._streams[mask].tolist():
            self.buffer.end_episode(stream)
        self._ended = self._still_to_reset(mask)
        self._start(obs, info)
        self._ready = True
        return obs, info

    def _still_to_reset(self, was_reset: np.ndarray) -> np.ndarray:
        """After a `reset`, the environments whose next step is an autoreset all the same."""
        inner = self.env.unwrapped
        if self._mode is AutoresetMode.NEXT_STEP:
            if isinstance(inner, AsyncVectorEnv) and not inner.shared_memory:
                return self._ended  # its workers do not forget an ending when they are reset
            if type(inner).__module__.startswith("gymnasium.") and hasattr(inner, "prev_done"):
                return np.array(inner.prev_done, bool)  # nor may the envs that Gymnasium batches by hand
        return self._ended & ~was_reset

    def step(self, actions: Any) -> Step:
        self._require_reset()
        space = self.buffer.action_space
        taken = None if space is None else _copy_batch("action", space, actions)
        self._ready = False  # if anything below raises, the env may have moved on without us
        result = self.env.step(actions)
        obs, reward, terminated, truncated, info = result
        earned = None if self.buffer.reward_space is None else reward
        flags = on_host("terminated", terminated), on_host("truncated", truncated)
        self._store(taken, earned, obs, *flags, info)
        self._ready = True
        return result

    def _start(self, obs: Any, info: Any) -> None:
        self._obs = _copy_batch("obs", self.buffer.observation_space, obs)

    def _store(self, action: Any, reward: Any, obs: Any, terminated: Any, truncated: Any, info: Any) -> None:
        space, ended = self.buffer.observation_space, np.logical_or(terminated, truncated)
        mask = ~self._ended if self._resets_in_next_step() else None
        self._ended = ended  # also if the rest raises: the env has seen these endings
        next_obs = current = _copy_batch("obs", space, obs)
        known = None
        if self._mode is AutoresetMode.SAME_STEP and ended.any():
            if self._withholds_final_obs(info):
                known = ~ended
            else:
                next_obs = _with_final_obs(space, current, ended, info)
        step = self._obs, action, reward, next_obs, terminated, truncated
        self.buffer.add_vector(*step, streams=self._streams, mask=mask, has_next_obs=known)
        self._obs = current

    def _resets_in_next_step(self) -> bool:
        # An AsyncVectorEnv steps an environment that nobody reset, and a wrapper inside may then do it.
        is_lax = self._mode is AutoresetMode.DISABLED and isinstance(self.env.unwrapped, AsyncVectorEnv)
        return is_lax or self._mode is AutoresetMode.NEXT_STEP

    def _withholds_final_obs(self, info: Any) -> bool:
        return False  # Gymnasium's vector envs owe it


class _VectorRecord(_BatchRecord, VectorWrapper):
    pass


class _SimulatorRecord(_BatchRecord, gym.Wrapper):
    def _prepare(self) -> None:
        for name in _BATCH_ATTRIBUTES:
            setattr(self, name, self.env.get_wrapper_attr(name))
        super()._prepare()

    def _withholds_final_obs(self, info: Any) -> bool:
        return isinstance(info, Mapping) and info.get("final_obs") is None  # a simulator may never compute it


class _AtariRecord(_VectorRecord):
    """ale-py's own vector env, which departs from Gymnasium's rules in two ways.

    With `batch_size < num_envs`, each call returns whichever games are ready. And with `life_loss_info`,
    `terminated` does not imply a reset: the next step is real, and `final_obs` is uninitialised memory.
    The env does not expose that option, so the emulator's frame counters tell us what happened.
    """

    def _prepare(self) -> None:
        super()._prepare()
        self._asynchronous = getattr(self.env.unwrapped, "batch_size", self.num_envs) < self.num_envs
        self._seen = np.zeros(self.num_envs, bool)
        self._counters = np.zeros((self.num_envs, 2), np.int64)
        self._games = np.arange(self.num_envs)  # the game of each row that was last returned
        self._actions: Any = None  # the one that each game was last sent

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, Any]:
        if self._asynchronous and self._seen.any():
            raise SchemaError(
                "an Atari vector env with batch_size < num_envs can be reset only once: after that it mixes "
                "old steps with new ones, which cannot be recorded exactly. Make a new env"
            )
        return super().reset(seed=seed, options=options)

    def _start(self, obs: Any, info: Any) -> None:
        if not isinstance(self.single_observation_space, spaces.Box):
            raise SchemaError("Record needs an Atari vector env's observations to be one array")
        self._remember(obs, info)

    def _store(self, action: Any, reward: Any, obs: Any, terminated: Any, truncated: Any, info: Any) -> None:
        games, counters = _atari_info(info)
        if action is not None:
            if self._actions is None:
                self._actions = np.zeros((self.num_envs, *action.shape[1:]), action.dtype)
            self._actions[self._games] = action
            action = self._actions[games]
        # Within one game, the two counters rise together.
        total, in_episode = (counters - self._counters[games]).T
        restarted = (in_episode != total) | (in_episode <= 0)
        ended = np.logical_or(terminated, truncated)
        mask = self._seen[games]  # a game's first row is its reset, however late it comes
        next_obs = obs
        if self._mode is AutoresetMode.NEXT_STEP:
            mask &= ~(self._ended[games] & restarted)
        elif (ended & restarted).any():
            next_obs = _with_final_obs(self.buffer.observation_space, obs, ended & restarted, info)
        streams = self._streams[games]
        self.buffer.add_vector(
            self._obs[games], action, reward, next_obs, terminated, truncated, streams=streams, mask=mask
        )
        self._ended[games] = ended
        self._remember(obs, info)

    def _remember(self, obs: Any, info: Any) -> None:
        obs = np.asarray(obs)
        if self._obs is None:
            self._obs = np.zeros((self.num_envs, *obs.shape[1:]), obs.dtype)
        self._games, counters = _atari_info(info)
        self._obs[self._games] = obs
        self._counters[self._games] = counters
        self._seen[self._games] = True


def _is_batched(env: gym.Env) -> bool:
    if not all(hasattr(env.unwrapped, name) for name in _BATCH_ATTRIBUTES):
        return False
    # A wrapper may have taken the batch's axis away.
    return bool(env.observation_space != env.get_wrapper_attr("single_observation_space"))


def _autoreset_mode(env: gym.Env | VectorEnv) -> AutoresetMode:
    # The attribute comes first: ale-py writes its mode into the metadata of the VectorEnv class itself,
    # where it speaks for every env that has no metadata of its own.
    mode = getattr(env.unwrapped, "autoreset_mode", None)
    if mode is None and env.metadata is not VectorEnv.metadata:
        mode = env.metadata.get("autoreset_mode")
    try:
        return AutoresetMode(mode)
    except ValueError:
        raise SchemaError(
            f"cannot tell steps from resets: the vector env's autoreset mode is {mode!r}. "
            "Set env.unwrapped.autoreset_mode to a gymnasium.vector.AutoresetMode"
        ) from None


def _with_final_obs(space: spaces.Space, obs: Any, ended: np.ndarray, info: Any) -> Any:
    """A copy of `obs` in which the rows that ended have their final observation."""
    final = info.get("final_obs") if isinstance(info, Mapping) else None
    # Gymnasium gives an object for each environment, and simulators give a batch like `obs`.
    is_by_row = isinstance(final, list) or (isinstance(final, np.ndarray) and final.dtype == object)
    if final is not None and not is_by_row:
        final = _copy_batch("info['final_obs']", space, final)
        if any(leaf.shape[:1] != ended.shape for leaf in trees.leaves(final)):
            raise SchemaError(f"info['final_obs'] must have a row for each of the {len(ended)} environments")
    next_obs = _copy_batch("obs", space, obs)
    for row in np.flatnonzero(ended).tolist():
        value = _copy(final[row]) if is_by_row else trees.take(final, row)  # type: ignore[index]
        if value is None:
            raise SchemaError(
                f"sub-environment {row} was reset in the same step, but info['final_obs'] lacks its final "
                "observation. Put Record inside any wrapper that changes info"
            )
        for path, leaf in trees.items(next_obs):
            if (shape := np.shape(part := trees.look_up(value, path))) != leaf.shape[1:]:  # or it broadcasts
                raise SchemaError(
                    f"info['final_obs'] has shape {shape}, but the observations have {leaf.shape[1:]}. "
                    "Put Record inside the wrapper that changes them"
                )
            leaf[row] = part
    return next_obs


def _atari_info(info: Any) -> tuple[np.ndarray, np.ndarray]:
    """Each row's game, and its two frame counters."""
    keys = ("env_id", "frame_number", "episode_frame_number")
    if not isinstance(info, dict) or any(key not in info for key in keys):
        raise SchemaError(
            f"an Atari env's info needs {keys}. Put Record inside any wrapper that changes info"
        )
    games, *counters = (np.array(info[key], np.int64) for key in keys)
    return games, np.stack(counters, axis=1)


def _copy(value: Any) -> Any:
    """Tensors become arrays, since one that has a gradient refuses a deep copy."""
    return trees.map(
        lambda leaf: on_host("a tensor", leaf).copy() if hasattr(leaf, "detach") else copy.deepcopy(leaf),
        value,
    )


def _copy_batch(name: str, space: spaces.Space, batch: Any) -> Any:
    """A private copy, since an env made with `copy=False` writes every step into the same arrays."""

    def copy_leaf(leaf: spaces.Space, values: Any) -> np.ndarray:
        # Gymnasium batches text as a tuple of str, and numpy's own strings would lose trailing NULs.
        return np.array(values, object) if isinstance(leaf, spaces.Text) else on_host(name, values).copy()

    try:
        return trees.map(copy_leaf, space, batch)
    except (LookupError, TypeError):
        members = [trees.name(path) for path, _ in trees.items(space)]
        raise SchemaError(f"{name} must have the members {members}") from None


def _check_fit(name: str, given: Any, stored: Any) -> None:
    """Refuse an env whose values do not belong in the store."""
    ours, theirs = (dict(trees.items(space, (name,))) for space in (stored, given))
    if ours.keys() != theirs.keys():
        raise SchemaError(f"{name}: the env has {_describe(given)}, but the store has {_describe(stored)}")
    for path in ours:
        if not _fits(theirs[path], ours[path]):
            has = f"the env has {_describe(theirs[path])}, but the store has {_describe(ours[path])}"
            raise SchemaError(f"{trees.name(path)}: {has}")


def _fits(given: Any, stored: Any) -> bool:
    if isinstance(given, spaces.Box) and isinstance(stored, spaces.Box):  # their bounds do not matter
        return given.shape == stored.shape and np.can_cast(given.low.dtype, stored.low.dtype, "same_kind")
    if isinstance(given, spaces.Text) and isinstance(stored, spaces.Text):
        return given.max_length <= stored.max_length
    return isinstance(stored, spaces.Text) if is_custom_text(given) else bool(given == stored)


def _describe(space: Any) -> str:
    # A Box prints its bounds, which can fill a page.
    return f"Box({space.shape}, {space.dtype})" if isinstance(space, spaces.Box) else str(space)
