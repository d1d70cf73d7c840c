"""MushroomRL's `ReplayMemory` and `HistoryManager`, as its dev branch has them."""

from typing import Any

import numpy as np

from mmreplay.arguments import real, whole
from mmreplay.compat._home import Location
from mmreplay.compat._ring import Ring
from mmreplay.compat.mushroom._anchors import Anchors
from mmreplay.compat.mushroom._backend import Backend, layout
from mmreplay.compat.mushroom._dataset import POLICY, Stored, store
from mmreplay.compat.mushroom._history import ACTION, HistoryManager
from mmreplay.compat.mushroom._saving import Saveable
from mmreplay.sampling.plan import Batch
from mmreplay.spaces import unbounded

__all__ = ["HistoryManager", "ReplayMemory"]

_FLOAT64 = np.dtype(np.float64)


class ReplayMemory(Saveable):
    """One-step rows in a ring on disk, from which `get` builds n-step returns and history windows.

    Only `last` splits episodes here, whereas the store also cuts them where the observations do not join up
    and on reopening. So windows are built from ids and flags, and not by the store's own n-step reader.
    """

    def __init__(
        self,
        mdp_info: Any,
        agent_info: Any,
        initial_size: int,
        max_size: int,
        history_manager: Any = None,
        n_steps_return: int = 1,
        store_policy_state: bool = False,
        return_extra: bool = False,
        *,
        path: Location = None,
    ) -> None:
        self._backend = Backend(agent_info)
        self._initial_size, self._max_size = initial_size, whole("max_size", max_size, 1)
        self._n_steps_return = whole("n_steps_return", n_steps_return, 1)
        self._gamma, self._return_extra = real("gamma", mdp_info.gamma, 0), return_extra

        manager = HistoryManager(agent_info) if history_manager is None else history_manager
        self._history_length = whole("history_length", manager.history_length, 1)
        self._action_history_length = manager.action_history_length if manager.uses_action else 0
        reach = max(manager.max_reach, self._history_length - 1, self._action_history_length)
        self._reach = whole("max_reach", reach, 0)

        self._layouts = layout(mdp_info.observation_space), layout(mdp_info.action_space)
        (obs, _), (action, _) = self._layouts
        self._shapes = dict(state=obs, action=action, reward=(), next_state=obs, absorbing=(), last=())
        if store_policy_state and (shape := getattr(agent_info, "policy_state_shape", None)) is not None:
            self._shapes |= dict.fromkeys(POLICY, tuple(shape))
        self._open(path)

    def _open(self, path: Location) -> None:
        extras = {name: unbounded(self._shapes[name], _FLOAT64) for name in POLICY if name in self._shapes}
        obs, action = (unbounded(*pair) for pair in self._layouts)
        reward = unbounded((), _FLOAT64)
        self._ring = Ring(path, obs, action, slots=self._max_size, reward_space=reward, extras=extras)
        self._anchors = Anchors(self._n_steps_return, self._reach)

    @property
    def size(self) -> int:
        return self._ring.size

    @property
    def initialized(self) -> bool:
        return self.size >= self._initial_size

    @property
    def _idx(self) -> int:
        return self._ring.cursor

    @property
    def _full(self) -> bool:
        return self.size == self._max_size

    @property
    def _dataset(self) -> Stored:
        return Stored(self._ring, self._backend)

    def add(self, dataset: Any) -> None:
        """Takes a dataset of columns, or the released MushroomRL's list of 6-tuples."""
        store(self._ring, dataset, self._shapes)

    def get(self, n_samples: int) -> tuple[Any, ...]:
        """(state, action, reward, next_state, absorbing, last), then the policy's states and the extras."""
        anchors = self._anchors.draw(self._ring, self._backend, whole("n_samples", n_samples, 0))
        read, length = self._ring.buffer.get, self._history_length
        extras = ("extras",) if POLICY[0] in self._shapes else ()
        at_anchor = ("action", *extras) if length > 1 else ("obs", "action", *extras)
        at_end = ("next_obs", "terminated", "is_last")
        if self._n_steps_return == 1:
            first = final = read(anchors, fields=(*at_anchor, "reward", *at_end))
            ends, reward = anchors, first["reward"]
        else:
            ends, reward = self._returns(anchors)
            first, final = read(anchors, fields=at_anchor), read(ends, fields=(*at_end, *extras))

        if length == 1:
            state, next_state = first["obs"], final["next_obs"]
        else:
            state = self._window("obs", anchors, length, 0)
            kept = state[:, 1:] if ends is anchors else self._window("obs", ends, length - 1, 0)
            next_state = np.concatenate([kept, final["next_obs"][:, None]], 1)

        arrays = [state, first["action"], reward, next_state, final["terminated"], final["is_last"]]
        if extras:
            arrays += first["extras"][POLICY[0]], final["extras"][POLICY[1]]
        batch = tuple(map(self._backend.give, arrays))
        return (*batch, self._extra(anchors)) if self._return_extra else batch

    def _returns(self, anchors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The row at which each anchor's return ends, and the return."""
        steps = np.arange(self._n_steps_return)
        ids = np.minimum(anchors[:, None] + steps, self._ring.end - 1)
        rows: Batch = self._ring.buffer.get(ids, fields=("reward", "is_last"))
        rows["is_last"][:, -1] = True
        taken = rows["is_last"].argmax(1)
        with np.errstate(invalid="ignore", over="ignore"):  # rows past the end may hold anything
            sums = (rows["reward"] * self._gamma**steps).cumsum(1)
        return anchors + taken, sums[np.arange(len(anchors)), taken]

    def _window(self, field: str, ids: np.ndarray, length: int, offset: int) -> np.ndarray:
        """For each id, the `length` rows that end `offset` (0 or 1) before it; zeros before its episode."""
        wanted = ids[:, None] + np.arange(1 - offset - length, 1 - offset)
        rows = self._ring.buffer.get(np.maximum(wanted, self._ring.start), fields=(field, "is_last"))
        is_outside = rows["is_last"] | (wanted < self._ring.start)
        if not offset:
            is_outside[:, -1] = False  # the row itself may end its episode
        rows[field][np.logical_or.accumulate(is_outside[:, ::-1], 1)[:, ::-1]] = 0
        return rows[field]

    def _extra(self, anchors: np.ndarray) -> dict[str, Any]:
        if not (length := self._action_history_length):
            return {}
        window = self._window("action", anchors, length, 1)
        return {ACTION: self._backend.give(window[:, 0] if length == 1 else window)}

    def reset(self) -> None:
        self._ring.clear()

    def flush(self) -> None:
        """Commits now: what was added so far will survive a power cut."""
        self._ring.flush()

    def close(self) -> None:
        self._ring.close()

    def _to_save(self, full_save: bool) -> dict[str, Any]:
        return {**vars(self)} if full_save else {**vars(self), "_ring": None, "_anchors": None}

    def _post_load(self) -> None:
        super()._post_load()
        if self._ring is None:
            self._open(None)
