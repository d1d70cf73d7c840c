"""A replay buffer for Stable-Baselines3's `replay_buffer_class=`."""

import copy
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

from mmreplay.system.optional import require

require("stable_baselines3", "sb3")

# ruff: noqa: E402
import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common import buffers
from stable_baselines3.common.preprocessing import get_action_dim, get_obs_shape
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.utils import get_device
from stable_baselines3.common.vec_env import VecNormalize

from mmreplay.compat import _loading
from mmreplay.compat._column import Column
from mmreplay.compat._home import Location
from mmreplay.compat._ring import Ring
from mmreplay.compat.sb3 import _saves
from mmreplay.compat.sb3._steps import Steps
from mmreplay.errors import NotEnoughData, SchemaError
from mmreplay.schema.arguments import whole

__all__ = ["ReplayBuffer"]

_SETTLED = {"_is_loaded": False, "_saved": None, "_origin": None, "_own": None}


class ReplayBuffer(buffers.ReplayBuffer):
    """Stands in for `ReplayBuffer`, for `DictReplayBuffer` and, with `n_steps`, for `NStepReplayBuffer`.

    Args:
        n_steps: The length of returns. A model that does not pass it here gets its own.
        gamma: Their discount. It must be given along with an `n_steps` above 1.
        path: The store, which is resumed if it exists. By default it is a temporary folder.
        max_checkpoints: With it, a save holds no steps but names one of so many checkpoints of the store.
        frame_stack, compression: As in `mmreplay.create`.

    Raises:
        SchemaError: The store at `path` has other settings, or `n_steps` differs from the model's.
    """

    # A loaded buffer reads the saved steps until it is first changed. Until then it has these too:
    _is_loaded = False
    _saved: tuple[Path, str] | None = None  # the store and the checkpoint that hold them, if any do
    _origin: _loading.Origin | None = None
    _own: Ring | None = None  # the ring of the model that loaded it

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        device: torch.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        *,
        n_steps: int = 1,
        gamma: float | None = None,
        path: Location = None,
        max_checkpoints: int | None = None,
        frame_stack: int | None = None,
        compression: str = "auto",
    ) -> None:
        # The parent's constructor would allocate the arrays.
        self.n_envs = whole("n_envs", n_envs, 1)
        self.buffer_size = max(whole("buffer_size", buffer_size, 0) // self.n_envs, 1)
        self.observation_space, self.action_space = observation_space, action_space
        self.obs_shape = get_obs_shape(observation_space)  # type: ignore[assignment]
        self.action_dim = get_action_dim(action_space)
        self.device = get_device(device)
        self.optimize_memory_usage = optimize_memory_usage
        self.handle_timeout_termination = handle_timeout_termination
        model = _saves.calling_model("_setup_model")
        self.n_steps, self.gamma = _saves.n_step_settings(model, n_steps, gamma)
        self._limit = None if max_checkpoints is None else whole("max_checkpoints", max_checkpoints, 1)
        self._steps = Steps(observation_space, action_space, self.n_envs)
        self._action_dtype = self._maybe_cast_dtype(action_space.dtype)
        try:
            self._ring = Ring(
                path if model is None or path is None else _saves.path_for(model, path),
                observation_space,
                action_space,
                slots=self.buffer_size,
                envs=self.n_envs,
                frame_stack=frame_stack,
                compression=compression,
            )
        except (SchemaError, OSError) as error:
            if path is not None:
                error.add_note("To load a model without its store, pass replay_buffer_kwargs={} to load.")
            raise
        if model is not None and path is not None and (origin := _loading.origin_of(self._ring)):
            setattr(model, _saves.ORIGIN, origin | {"given": os.fspath(path)})

    # Changing it

    def add(
        self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: list[dict[str, Any]]
    ) -> None:
        steps = self._steps
        done, timeout = steps.dones(done), steps.timeouts(infos, self.handle_timeout_termination)
        obs, next_obs = steps.observations("obs", obs), steps.observations("next_obs", next_obs)
        step = obs, steps.actions(action), steps.rewards(reward), next_obs, done > timeout, timeout
        self._writable().add(*step, is_last=done)

    def reset(self) -> None:
        self._writable().clear()

    def _writable(self) -> Ring:
        if self._is_loaded:
            self._ring.flush()  # refuses a closed buffer
            vars(self).update(_SETTLED, _ring=_saves.go_on(self._ring, self._origin, self._own))
        return self._ring

    def flush(self) -> None:
        """Commits now: what was added or loaded so far will survive a power cut."""
        (self._ring if self._own is None else self._writable()).flush()

    def close(self) -> None:
        """Commits and gives up the path. A temporary folder is removed."""
        self._ring.close()
        if self._own is not None:
            self._own.close()

    # Sampling

    def size(self) -> int:
        return self._ring.size

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Any:
        size = self._ring.size
        if not size:
            raise NotEnoughData("the replay buffer is empty")
        if self.optimize_memory_usage and size == self.buffer_size > 1:
            slots = (np.random.randint(1, size, size=batch_size) + self.pos) % size
        else:
            slots = np.random.randint(0, size, size=batch_size)
        return self._get_samples(slots, env)

    def _get_samples(self, batch_inds: np.ndarray, env: VecNormalize | None = None) -> Any:
        # A draw among one takes nothing from the generator, so leaving it out changes no seeded run.
        envs = np.random.randint(0, self.n_envs, size=len(batch_inds)) if self.n_envs > 1 else 0
        ids, get = self._ring.ids(batch_inds, envs), self._ring.buffer.get
        flag = "terminated" if self.handle_timeout_termination else "is_last"
        discounts: list[np.ndarray] = []  # a field that one-step batches leave at its default
        if self.n_steps == 1:
            first = last = get(ids, fields=("obs", "action", "reward", "next_obs", flag))
            rewards = self._normalize_reward(first["reward"][:, None], env)
        else:
            last_ids, rewards, *discounts = self._windows(ids, env)
            first, last = get(ids, fields=("obs", "action")), get(last_ids, fields=("next_obs", flag))
        samples: Any = DictReplayBufferSamples if isinstance(self.obs_shape, dict) else ReplayBufferSamples
        return samples(
            self._tensors(self._normalize_obs(_shaped(first["obs"], self.obs_shape), env)),
            self._tensors(self._flat_actions(first["action"])),
            self._tensors(self._normalize_obs(_shaped(last["next_obs"], self.obs_shape), env)),
            self._tensors(last[flag].astype(np.float32)[:, None]),
            self._tensors(rewards),
            *map(self._tensors, discounts),
        )

    def _windows(self, ids: np.ndarray, env: VecNormalize | None) -> tuple[np.ndarray, ...]:
        """The last step, the return and the discount of each n-step window.

        The store's own sums do not serve: each reward is clipped by `env` first, and all is in float32.
        """
        offsets = np.arange(self.n_steps)
        windows, is_inside = self._ring.buffer.shift(ids[:, None], offsets)
        steps = self._ring.buffer.get(windows, fields=("reward", "truncated"))
        if self.handle_timeout_termination:  # a timeout stops a window even without `done`
            is_inside[:, 1:] &= ~np.logical_or.accumulate(steps["truncated"][:, :-1], axis=1)
        lengths = is_inside.sum(axis=1)
        rewards = np.where(is_inside, self._normalize_reward(steps["reward"], env), np.float32(0))
        returns = (rewards * self.gamma ** offsets.astype(np.float32)).sum(axis=1, keepdims=True)
        discounts = self.gamma ** lengths.astype(np.float32)[:, None]
        return windows[np.arange(len(ids)), lengths - 1], returns, discounts

    def _flat_actions(self, actions: np.ndarray) -> np.ndarray:
        return actions.reshape(len(actions), self.action_dim).astype(self._action_dtype, copy=False)

    def _tensors(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._tensors(member) for key, member in value.items()}
        return self.to_torch(value, copy=False)  # the array is fresh already

    # Upstream's attributes

    @property
    def pos(self) -> int:  # type: ignore[override]
        return self._ring.cursor

    @property
    def full(self) -> bool:  # type: ignore[override]
        return self._ring.size == self.buffer_size

    @property
    def observations(self) -> Any:  # type: ignore[override]
        return self._observations(("obs",), self.obs_shape)

    @property
    def next_observations(self) -> Any:  # type: ignore[override]
        return self._observations(("next_obs",), self.obs_shape)

    @property
    def actions(self) -> Any:  # type: ignore[override]
        return self._column(("action",), self._flat_actions)

    @property
    def rewards(self) -> Any:  # type: ignore[override]
        return self._column(("reward",), np.asarray)

    @property
    def dones(self) -> Any:  # type: ignore[override]
        return self._column(("is_last",), lambda flags: flags.astype(np.float32), _Dones)

    @property
    def timeouts(self) -> Any:  # type: ignore[override]
        is_handled = bool(self.handle_timeout_termination)
        return self._column(("truncated",), lambda flags: (flags & is_handled).astype(np.float32))

    def _observations(self, field: tuple[str, ...], shape: Any) -> Any:
        if isinstance(shape, dict):
            return {key: self._observations((*field, key), member) for key, member in shape.items()}
        return self._column(field, lambda rows: _shaped(rows, shape))

    def _column(
        self, field: tuple[str, ...], finish: Callable[[np.ndarray], np.ndarray], kind: type[Column] = Column
    ) -> Column:
        ring = self._ring
        return kind(ring, ("slot", "env"), lambda ids: finish(ring.read(field, ids)))

    # Copies

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(vars(self) | _SETTLED, memo))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        ring, saved = self._ring, self._saved
        origin = self._origin if self._is_loaded else _loading.origin_of(ring)
        if origin and self._limit and not self._is_loaded:
            saved = ring.home.path, _saves.checkpoint(ring, origin, self._limit)
        return vars(self) | _SETTLED | {"_ring": None if saved else ring, "_saved": saved, "_origin": origin}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _is_loaded=True)
        if self._saved is not None:
            self._ring = _saves.read(*self._saved)
        current = getattr(_saves.calling_model("load_replay_buffer"), "replay_buffer", None)
        if isinstance(current, ReplayBuffer):
            own = current._own if current._is_loaded else current._ring
            if own is not None and not own.home.is_temporary:
                _loading.check_whole(self._ring)
                self._own, self._limit = own, current._limit


class _Dones(Column):
    def __setitem__(self, key: Any, value: Any) -> None:
        """With `optimize_memory_usage`, `learn` sets the newest flags to hide a lost next observation.

        None is lost here, so those steps stay what they were.
        """
        if not (value is True and isinstance(key, int) and key == (self._ring.cursor - 1) % len(self)):
            super().__setitem__(key, value)


def _shaped(observations: Any, shape: Any) -> Any:
    """Upstream gives a Discrete an axis of length 1."""
    if isinstance(shape, dict):
        return {key: _shaped(observations[key], member) for key, member in shape.items()}
    return observations if observations.ndim > 1 else observations.reshape(len(observations), *shape)
