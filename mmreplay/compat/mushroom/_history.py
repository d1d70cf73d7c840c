"""The windows that a MushroomRL policy sees while it acts."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from mmreplay.compat.mushroom._backend import Backend, Shape, layout, numpy_dtype, take
from mmreplay.compat.mushroom._saving import Saveable
from mmreplay.errors import SchemaError
from mmreplay.schema.arguments import whole

OBS, ACTION = "obs_history", "action_history"


@dataclass(frozen=True)
class _Stream:
    length: int
    shape: Shape
    dtype: np.dtype
    offset: int

    @property
    def reach(self) -> int:
        return self.offset + self.length - 1


class HistoryManager(Saveable):
    """Named streams, each a window of the last `length` values that were pushed, oldest first.

    `offset` tells how many steps old a stream's values are when they are pushed, as the last action is one.
    """

    def __init__(self, agent_info: Any, streams: Mapping[str, Mapping[str, Any]] | None = None) -> None:
        self._backend = Backend(agent_info)
        self._streams: dict[str, _Stream] = {}
        self.reset()
        for name, arguments in (streams or {}).items():
            self.add_stream(name, **arguments)

    @classmethod
    def default_streams(
        cls,
        mdp_info: Any,
        agent_info: Any,
        history_length: int | None = None,
        action_history_length: int | None = None,
    ) -> Self:
        manager = cls(agent_info)
        if history_length is not None and whole("history_length", history_length, 1) > 1:
            manager.add_stream(OBS, history_length, *layout(mdp_info.observation_space))
        if action_history_length is not None and whole("action_history_length", action_history_length, 0):
            manager.add_stream(ACTION, action_history_length, *layout(mdp_info.action_space), offset=1)
        return manager

    def add_stream(
        self, name: str, length: int, shape: Any, dtype: Any, offset: int = 0, **options: Any
    ) -> None:
        if options:
            raise SchemaError(f"this manager has no stream options, so it cannot honour {list(options)}")
        length, offset = whole("length", length, 1), whole("offset", offset, 0)
        self._streams[name] = _Stream(length, tuple(shape), numpy_dtype(dtype), offset)
        self._recent.pop(name, None)

    @property
    def history_length(self) -> int:
        return self._streams[OBS].length if OBS in self._streams else 1

    @property
    def action_history_length(self) -> int:
        return self._streams[ACTION].length if self.uses_action else 0

    @property
    def uses_action(self) -> bool:
        return ACTION in self._streams

    @property
    def max_reach(self) -> int:
        """How many steps back the oldest value of any window lies."""
        return max((stream.reach for stream in self._streams.values()), default=0)

    def reset(self) -> None:
        self._envs: Shape = ()
        self._recent: dict[str, np.ndarray] = {}  # by step and then environment; a missing stream is zeros
        self._last_action: np.ndarray | None = None

    def reset_vectorized(self, start_mask: Any) -> None:
        """Resets the chosen environments, or all if their number has changed."""
        mask = take("start_mask", start_mask, (len(start_mask),)).astype(bool)
        if mask.shape != self._envs:
            self.reset()
            self._envs = mask.shape
        for recent in self._recent.values():
            recent[:, mask] = 0
        if self._last_action is not None:
            self._last_action[mask] = 0

    def record_action(self, action: Any) -> None:
        if self.uses_action:
            self._last_action = self._fitted(ACTION, action)

    def __call__(self, state: Any = None, **extra: Any) -> tuple[Any, dict[str, Any]]:
        """Pushes a step. Returns the state or its window, and the windows of the other streams."""
        if unknown := sorted(extra.keys() - (self._streams.keys() - {OBS, ACTION})):
            raise SchemaError(f"{unknown} name no stream that takes its values by keyword")
        values = {**extra, OBS: state, ACTION: self._last_action}
        rows = {name: self._fitted(name, values.get(name)) for name in self._streams}  # may refuse
        windows = {name: self._push(name, row) for name, row in rows.items()}
        return windows.pop(OBS, state), windows

    def _fitted(self, name: str, value: Any) -> np.ndarray:
        stream = self._streams[name]
        row = np.zeros(self._envs + stream.shape, stream.dtype)
        if value is not None:
            try:
                row[...] = take(name, value, row.shape)
            except (TypeError, ValueError) as error:
                raise SchemaError(f"stream {name!r} cannot take that value: {error}") from None
        return row

    def _push(self, name: str, row: np.ndarray) -> Any:
        stream = self._streams[name]
        if name not in self._recent:
            self._recent[name] = np.zeros((stream.length, *row.shape), row.dtype)
        recent = self._recent[name]
        recent[:-1], recent[-1] = recent[1:], row
        window = recent[0] if stream.length == 1 else recent.swapaxes(0, len(self._envs))
        return self._backend.give(np.array(window, order="C"))

    def _to_save(self, full_save: bool) -> dict[str, Any]:
        """A loaded agent starts a new episode."""
        return {**vars(self), "_envs": (), "_recent": {}, "_last_action": None}
