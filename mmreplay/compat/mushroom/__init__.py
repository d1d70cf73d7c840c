"""MushroomRL's `ReplayMemory` and `HistoryManager`, as its dev branch has them."""

import functools
import warnings
from typing import Any

import numpy as np

from mmreplay.compat import _loading
from mmreplay.compat._home import Home, Location
from mmreplay.compat._ring import Ring
from mmreplay.compat.mushroom._anchors import Anchors
from mmreplay.compat.mushroom._backend import Backend, layout
from mmreplay.compat.mushroom._dataset import POLICY, Stored, read, store
from mmreplay.compat.mushroom._history import ACTION, HistoryManager
from mmreplay.compat.mushroom._saving import Saveable
from mmreplay.errors import LockedError
from mmreplay.schema.arguments import real, whole
from mmreplay.schema.spaces import unbounded

__all__ = ["HistoryManager", "ReplayMemory"]

_FLOAT64 = np.dtype(np.float64)


class ReplayMemory(Saveable):
    """One-step rows in a ring on disk, from which `get` builds n-step returns and history windows.

    Args:
        agent_info: None stands for the released MushroomRL, which has none.
        path: The store, which is resumed if it exists. By default it is a temporary folder.

    Raises:
        SchemaError: The store at `path` has another `max_size`, other spaces or another policy state.
    """

    # Only `last` and a resume split episodes here, whereas the store also cuts them where the observations do
    # not join up. So windows are built from ids and flags, and not by the store's own n-step reader.

    _origin: _loading.Origin | None = None  # of a loaded memory that had a path, until it is first changed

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
        store(self._writable(), dataset, self._shapes)

    def get(self, n_samples: int) -> tuple[Any, ...]:
        """(state, action, reward, next_state, absorbing, last), then the policy's states and the extras."""
        anchors = self._anchors.draw(self._ring, self._backend, whole("n_samples", n_samples, 0))
        get, length = functools.partial(read, self._ring), self._history_length
        extras = ("extras",) if POLICY[0] in self._shapes else ()
        at_anchor = ("action", *extras) if length > 1 else ("obs", "action", *extras)
        at_end = ("next_obs", "terminated", "is_last")
        if self._n_steps_return == 1:
            first = final = get(anchors, (*at_anchor, "reward", *at_end))
            ends, reward = anchors, first["reward"]
        else:
            ends, reward = self._returns(anchors)
            first, final = get(anchors, at_anchor), get(ends, (*at_end, *extras))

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
        rows = read(self._ring, ids, ("reward", "is_last"))
        rows["is_last"][:, -1] = True
        taken = rows["is_last"].argmax(1)
        with np.errstate(invalid="ignore", over="ignore"):  # rows past the end may hold anything
            sums = (rows["reward"] * self._gamma**steps).cumsum(1)
        return anchors + taken, sums[np.arange(len(anchors)), taken]

    def _window(self, field: str, ids: np.ndarray, length: int, offset: int) -> np.ndarray:
        """For each id, the `length` rows that end `offset` (0 or 1) before it; zeros before its episode."""
        wanted = ids[:, None] + np.arange(1 - offset - length, 1 - offset)
        rows = read(self._ring, np.maximum(wanted, self._ring.start), (field, "is_last"))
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
        self._writable().clear()

    def flush(self) -> None:
        """Commits now: what was added so far will survive a power cut."""
        self._ring.flush()

    def close(self) -> None:
        """Commits and gives up the path. A temporary folder is removed."""
        self._ring.close()

    def __getstate__(self) -> dict[str, Any]:
        """Only a save leads back to the store. A copy has one of its own."""
        return vars(self) | {"_origin": None}

    def _to_save(self, full_save: bool) -> dict[str, Any]:
        is_copy = self._ring.home.is_temporary
        state = vars(self) | {"_origin": self._origin if is_copy else _loading.origin_of(self._ring)}
        return state if full_save else state | {"_ring": None, "_anchors": None}

    def _post_load(self) -> None:
        super()._post_load()
        if self._ring is not None:
            return
        path = _loading.find(self._origin) if self._origin else None
        if self._origin and not path:
            warnings.warn(
                f"the loaded replay memory's store is no longer at {self._origin['path']}, so it starts "
                "empty in a temporary folder",
                stacklevel=3,
            )
            self._origin = None
        self._open(path)

    def _writable(self) -> Ring:
        if self._origin is not None:
            self._ring.flush()  # refuses a closed memory
            self._ring, self._origin = _go_on(self._ring, self._origin), None
        return self._ring


def _go_on(loaded: Ring, origin: _loading.Origin) -> Ring:
    """A memory that was saved with its rows goes on in its store only if that still has just those."""
    own = loaded
    if loaded.home.is_temporary:
        if not (path := _loading.find(origin)):
            return _loading.detached(loaded, f"its store is no longer at {origin['path']}")
        own = Ring.open(Home(path))
    try:
        own.claim()
    except LockedError as error:
        reason = str(error)
    else:
        if own is loaded or _loading.is_unchanged(own, origin):
            return own
        reason = f"{own.home.path} has changed since the save"
    try:
        return _loading.detached(loaded, reason)
    finally:
        own.close()
