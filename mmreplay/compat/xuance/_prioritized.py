"""XuanCe's prioritized buffer. The store has the priorities; the trees over them are rebuilt from it."""

import random
from typing import Any

import numpy as np

from mmreplay.compat._home import Location
from mmreplay.compat.xuance._base import require
from mmreplay.compat.xuance._rings import TransitionBuffer
from mmreplay.errors import SchemaError
from mmreplay.schema.arguments import integers

_KEY = "xuance_maxima"  # in the store's info
_FAN = 32  # wide, because a level costs a few numpy calls whatever its width
_PIECE = 1 << 14  # steps loaded at a time, to bound the scratch memory
_LEAST_MASS = np.finfo(np.float64).tiny


class _Trees:
    """For each environment, a tree of the sums and minima of its slots' masses. Empty slots have none.

    A level has the shape (envs, groups, _FAN), and a group is the children of one node of the next.
    """

    def __init__(self, envs: int, slots: int) -> None:
        self._sums: list[np.ndarray] = []
        while not self._sums or slots > 1:
            slots = -(-slots // _FAN)
            self._sums.append(np.zeros((envs, slots, _FAN)))
        self._minima = [np.full(level.shape, np.inf) for level in self._sums]

    def set(self, envs: np.ndarray, nodes: np.ndarray, masses: np.ndarray) -> None:
        sums = minima = masses
        for sum_level, minimum_level in zip(self._sums, self._minima, strict=True):
            nodes, places = np.divmod(nodes, _FAN)
            sum_level[envs, nodes, places], minimum_level[envs, nodes, places] = sums, minima
            if sum_level is not self._sums[-1]:  # summed afresh, so that rounding errors cannot pile up
                sums, minima = sum_level[envs, nodes].sum(-1), minimum_level[envs, nodes].min(-1)

    def draw(self, fractions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A slot from each stratum of each environment, and the least mass there over that slot's."""
        strata = fractions.shape[1]
        width = self._sums[-1].sum(-1) / strata
        rest = (fractions * width + np.arange(strata) * width).ravel()
        rows = np.arange(rest.size)
        envs, nodes, bounds = rows // strata, np.zeros_like(rows), np.zeros((rest.size, _FAN + 1))
        for level in reversed(self._sums):
            masses = level[envs, nodes]
            np.cumsum(masses, 1, out=bounds[:, 1:])
            rest = np.minimum(rest, np.nextafter(bounds[:, -1], 0))  # or rounding could reach an empty slot
            places = (bounds[:, 1:] > rest[:, None]).argmax(1)
            rest, nodes = rest - bounds[rows, places], nodes * _FAN + places
        ratios = self._minima[-1].min(-1) / masses[rows, places].reshape(fractions.shape)
        return nodes.reshape(fractions.shape), ratios


class PerOffPolicyBuffer(TransitionBuffer):
    """Transitions, drawn by priority within each environment with the global generator of `random`."""

    def __init__(
        self,
        observation_space: Any,
        action_space: Any,
        auxiliary_shape: Any,
        n_envs: int,
        buffer_size: int,
        batch_size: int,
        alpha: float = 0.6,
        *,
        path: Location = None,
    ) -> None:
        self._alpha = alpha
        super().__init__(
            observation_space, action_space, auxiliary_shape, n_envs, buffer_size, batch_size, path=path
        )
        self._envs = np.arange(self.n_envs)[:, None]
        self._maxima = np.ones(self.n_envs)  # the largest priority that each environment has had
        self._start = -1  # the ring's, when the trees were built
        self._has_written = False

    def _open(self, path: Location, **options: Any) -> None:
        super()._open(path, alpha=self._alpha)

    def store(self, obs: Any, acts: Any, rews: Any, terminals: Any, next_obs: Any) -> None:
        self._prepare_to_write()
        self._add((obs, acts, rews, terminals, next_obs), self._maxima)
        self._has_written = True

    def sample(self, beta: float) -> dict[str, Any]:
        require(beta > 0, f"beta must be above 0, not {beta}")
        shape = self._batch_shape()
        self._filled_slots()
        self._catch_up()
        fractions = np.array([random.random() for _ in range(shape[0] * shape[1])]).reshape(shape)
        slots, ratios = self._trees.draw(fractions)
        batch = self._transitions(self._ring.ids(slots, self._envs).ravel())
        return batch | {"weights": ratios**beta, "step_choices": slots, "batch_size": self.batch_size}

    def update_priorities(self, idxes: Any, priorities: Any) -> None:
        """`idxes` are the `step_choices` of a batch."""
        ring, shape, size = self._ring, self._batch_shape(), self.size
        slots, values = integers("idxes", idxes).reshape(shape), np.array(priorities, float).reshape(shape)
        require(slots.min() >= 0 and slots.max() < size, f"idxes must be from 0 to {size - 1}")
        values[values == 0] = 1e-8
        self._prepare_to_write()
        ids = ring.ids(slots, self._envs)
        ring.buffer.update_priorities(ids, values)
        self._has_written = True
        self._load(ids.ravel())
        if ((largest := values.max(1)) > self._maxima).any():
            self._maxima = np.maximum(self._maxima, largest)
            ring.buffer.info[_KEY] = {"start": ring.start, "values": self._maxima.tolist()}

    def _batch_shape(self) -> tuple[int, int]:
        if self.batch_size < self.n_envs:
            raise SchemaError(f"batch_size {self.batch_size} leaves no row for each of {self.n_envs} envs")
        return self.n_envs, self.batch_size // self.n_envs

    def _prepare_to_write(self) -> None:
        if not self._has_written:  # till now, another buffer on this path may have changed priorities
            self._start = -1
        if self._start != self._ring.start:
            self._catch_up()

    def _catch_up(self) -> None:
        """Puts the steps that were stored since the last call into the trees."""
        ring = self._ring
        # A row that an error cut short counts only where it has replaced steps.
        end = ring.end - ring.ahead if ring.size < ring.slots else ring.end
        is_new = self._start != ring.start
        if is_new:
            self._trees, self._end = _Trees(self.n_envs, self.n_size), ring.oldest
            saved = ring.buffer.info.get(_KEY, {})  # it is stale if the ring was cleared since
            self._maxima = (
                np.array(saved["values"]) if saved.get("start") == ring.start else np.ones(ring.envs)
            )
        for low in range(max(ring.oldest, self._end), end, _PIECE):
            envs, priorities = self._load(np.arange(low, min(end, low + _PIECE)))
            if is_new:  # a step can survive a kill that the newest maxima did not
                np.maximum.at(self._maxima, envs, priorities)
        self._start, self._end = ring.start, end

    def _load(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        buffer = self._ring.buffer
        slots, envs = np.divmod(self._ring.places(ids), self.n_envs)
        priorities = buffer.priorities(ids)
        self._trees.set(envs, slots, np.maximum(priorities**buffer.alpha, _LEAST_MASS))
        return envs, priorities
