"""XuanCe's on-policy buffers. Agents rewrite their columns, so these are mapped arrays and not a store."""

import operator
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from mmreplay.compat._home import Location
from mmreplay.compat.xuance._base import OnDisk, create_memory, require, sample_batch, shape_of, store_element
from mmreplay.compat.xuance._rollout import Layout, Rollout

_NO_OBJECTS = "its auxiliary columns of objects were in RAM, and did not survive the restart"


class DummyOnPolicyBuffer(OnDisk):
    """One rollout of `horizon_size` steps for each environment, with its returns and advantages."""

    _pixels = "float32"  # the dtype of observations
    start_ids: np.ndarray  # where each environment's open path begins
    _has_old_lap = False  # whether the slots from `ptr` on hold a full rollout from before a resume
    _lacks_objects = False  # whether any steps that it found on disk had objects, which were in RAM
    _storage = property(operator.attrgetter("_rollout"))

    def __init__(
        self,
        observation_space: Any,
        action_space: Any,
        auxiliary_shape: Any,
        n_envs: int,
        horizon_size: int,
        use_gae: bool = True,
        use_advnorm: bool = True,
        gamma: float = 0.99,
        gae_lam: float = 0.95,
        *,
        path: Location = None,
    ) -> None:
        super().__init__(observation_space, action_space, auxiliary_shape, n_envs, n_envs * horizon_size)
        self.horizon_size, self.use_gae, self.use_advnorm = horizon_size, use_gae, use_advnorm
        self.gamma, self.gae_lam = gamma, gae_lam
        (obs, action), auxiliary = self._shapes(), _auxiliary_shapes(auxiliary_shape)
        self._column_shapes: dict[str, Any] = {
            "observations": obs,
            "actions": action,
            **dict.fromkeys(("rewards", "returns", "values", "terminals", "advantages"), ()),
            "auxiliary_infos": auxiliary,
        }
        layout: Layout = {}
        for name, shapes in self._column_shapes.items():
            dtype = self._pixels if name == "observations" else "float32"
            named = (
                {f"{name}/{k}": v for k, v in shapes.items()} if isinstance(shapes, dict) else {name: shapes}
            )
            layout |= {key: (shape, dtype) for key, shape in named.items() if shape is not None}
        self._rollout = Rollout(path, self.n_envs, self.n_size, layout)
        vars(self).update(self._columns())
        self._lacks_objects = isinstance(auxiliary, dict) and None in auxiliary.values()

    def _end_interrupted_paths(self) -> None:
        """After a resume the environments begin anew, so no return may run on into their steps.

        The value that follows an open path is unknown. Its last step therefore only lends its own value to
        the steps before it, and gets no advantage, unless it is a terminal.
        """
        self._rollout.claim()
        if self._lacks_objects and self.size:
            warnings.warn(f"the rollout begins anew: {_NO_OBJECTS}", stacklevel=3)
            self.clear()
        end = self.ptr or self.size
        for i in range(self.n_envs):
            start = self.start_ids[i]
            if self.full and start == self.ptr:  # either finished or a whole lap long, as the advantages tell
                start = np.flatnonzero(np.append(1, self.advantages[i, :end]))[-1]
            if start < end and self.terminals[i, end - 1]:
                self._finish(i, slice(start, end), 0.0)
            elif start < end:
                value = self.values[i, end - 1]
                self._finish(i, slice(start, end - 1), float(value))
                self.returns[i, end - 1], self.advantages[i, end - 1] = value, 0
            self.start_ids[i] = self.ptr
        self._has_old_lap, self._lacks_objects, self._rollout.is_resumed = self.full, False, False

    def _columns(self) -> dict[str, Any]:
        """The array attributes as they are before a caller replaces any. Those of objects are new."""
        mapped = self._rollout.columns
        columns: dict[str, Any] = {"start_ids": self._rollout.start_ids}
        for name, shapes in self._column_shapes.items():
            if isinstance(shapes, dict):
                columns[name] = {
                    key: np.zeros((self.n_envs, self.n_size), object)
                    if shape is None
                    else mapped[f"{name}/{key}"]
                    for key, shape in shapes.items()
                }
            else:
                columns[name] = mapped.get(name)
        return columns

    def store(self, obs: Any, acts: Any, rews: Any, value: Any, terminals: Any, aux_info: Any = None) -> None:
        def write(slot: int) -> None:
            store_element(obs, self.observations, slot)
            store_element(acts, self.actions, slot)
            store_element(rews, self.rewards, slot)
            store_element(value, self.values, slot)
            store_element(terminals, self.terminals, slot)
            store_element(aux_info, self.auxiliary_infos, slot)

        if self._rollout.is_resumed:
            self._end_interrupted_paths()
        self._rollout.add(write)

    def finish_path(self, val: Any, i: int) -> None:
        """Works out the returns and advantages of environment `i`'s open path, which ends at value `val`."""
        self._rollout.claim()
        end = (self._has_old_lap and self.ptr) or self.size
        self._finish(i, slice(self.start_ids[i], end), float(val))
        self.start_ids[i] = self.ptr  # last, so that a path that a kill interrupted is still open

    def _finish(self, i: int, slots: slice, last: float) -> None:
        path, gamma = (i, slots), float(self.gamma)
        rewards, values = self.rewards[path].astype(float), np.append(self.values[path].astype(float), last)
        if self.use_gae:
            discounts = gamma * (1 - self.terminals[path].astype(float))
            errors = rewards + discounts * values[1:] - values[:-1]
            advantages = _sums_to_end(errors, discounts * self.gae_lam, 0.0)
            returns = advantages + values[:-1]
        else:
            advantages = rewards + gamma * values[1:] - values[:-1]
            returns = _sums_to_end(rewards, np.full(len(rewards), gamma), last)
        self.returns[path], self.advantages[path] = returns, advantages

    def sample(self, indexes: Any) -> dict[str, Any]:
        """Index k is step k % horizon_size of environment k // horizon_size."""
        self._rollout.check_open()
        require(self.full, "an on-policy buffer can be sampled only when it is full")
        require(not self._lacks_objects, f"the resumed rollout cannot be sampled: {_NO_OBJECTS}")
        places = np.divmod(indexes, self.n_size)
        advantages = self.advantages[places]
        if self.use_advnorm:
            advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        return {
            "obs": sample_batch(self.observations, places),
            "actions": sample_batch(self.actions, places),
            "returns": self.returns[places],
            "values": self.values[places],
            "aux_batch": sample_batch(self.auxiliary_infos, places),
            "batch_size": len(indexes),
            "advantages": advantages,
        }

    def clear(self) -> None:
        self._rollout.clear()
        vars(self).update(self._columns(), _has_old_lap=False, _lacks_objects=False)

    def __getstate__(self) -> dict[str, Any]:
        """Mapped arrays become Ellipsis, for the copy to put its own in their place."""
        return _merged(lambda value, own: ... if value is own else value, vars(self), self._columns())

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        vars(self).update(_merged(lambda value, own: own if value is ... else value, state, self._columns()))


class DummyOnPolicyBuffer_Atari(DummyOnPolicyBuffer):
    """Observations are uint8."""

    _pixels = "uint8"


def _merged(choose: Callable[[Any, Any], Any], current: Any, own: Any) -> Any:
    """Chooses between each array that the buffer has now, which may be a caller's, and its own."""
    if isinstance(current, dict) and isinstance(own, dict):
        return {key: _merged(choose, value, own.get(key)) for key, value in current.items()}
    return choose(current, own)


def _auxiliary_shapes(shapes: Any) -> Any:
    create_memory(shapes, 0, 0)  # refuses what XuanCe refuses
    if isinstance(shapes, dict):
        return {key: None if shape is None else shape_of(key, tuple(shape)) for key, shape in shapes.items()}
    return None if shapes is None else shape_of("auxiliary_shape", shapes)


def _sums_to_end(terms: np.ndarray, discounts: np.ndarray, total: float) -> np.ndarray:
    """sums[t] = terms[t] + discounts[t] * sums[t + 1], where `total` follows the last."""
    sums = []
    for term, discount in zip(terms[::-1].tolist(), discounts[::-1].tolist(), strict=True):
        total = term + discount * total
        sums.append(total)
    return np.array(sums[::-1])
