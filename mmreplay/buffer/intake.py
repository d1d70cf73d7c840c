"""Checks a whole call that adds steps, before anything is stored."""

from collections.abc import Collection
from typing import Any

import numpy as np

from mmreplay.buffer.values import Leading, Taker, convert, make_taker, on_host
from mmreplay.errors import SchemaError
from mmreplay.kernels.adding import casts
from mmreplay.kernels.adding.appender import Rows, Step
from mmreplay.kernels.adding.state import CUTS, SKIPPED
from mmreplay.kernels.priorities.updates import check_priorities
from mmreplay.layout.rows import HAS_NEXT_OBS, IS_LAST, TERMINATED, TRUNCATED
from mmreplay.schema import arguments
from mmreplay.schema.fields import MAX_STREAMS, FieldPath, Schema
from mmreplay.schema.trees import look_up

_BOOL, _FLOAT = np.dtype(bool), np.dtype(np.float64)
_ENDINGS = {
    (terminated, truncated): TERMINATED * terminated
    | TRUNCATED * truncated
    | IS_LAST * (terminated or truncated)
    for terminated in (False, True)
    for truncated in (False, True)
}


class Intake:
    """Checks calls against a schema. For one thread at a time, since scalars pass through reused cells."""

    def __init__(self, schema: Schema, alpha: float, encoded: Collection[FieldPath] = ()) -> None:
        fields = {field.path: field for field in schema.fields}

        def taker(group: str, name: str) -> Taker:
            return make_taker(schema.spaces[group], (group,), name, fields, encoded)

        self._obs, self._next_obs = taker("obs", "obs"), taker("obs", "next_obs")
        self._action, self._reward = taker("action", "action"), taker("reward", "reward")
        self._extras = make_taker(
            schema.spaces["extras"], ("extras",), "extras", fields, encoded, schema.optional
        )
        self._has_extras = schema.spaces["extras"] is not None
        self.schema, self._first_field, self._alpha = schema, schema.fields[0], alpha
        self._usual_streams = np.arange(0)

    def step(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any,
        extras: Any,
        stream: Any,
        priority: Any,
        is_last: Any,
        has_next_obs: Any,
        is_cut: Any = None,
    ) -> Step:
        """Checks one step, with short cuts for plain flags. Its arrays are valid until the next call."""
        arrays = self._arrays((), obs, action, reward, next_obs, extras)
        try:
            flags = _ENDINGS[terminated, truncated] | (next_obs is not None) * HAS_NEXT_OBS
            is_plain = is_last is None and has_next_obs is None and is_cut is None
        except (KeyError, TypeError):
            is_plain = False
        if not is_plain:
            flags = int(_flags((), terminated, truncated, is_last, has_next_obs, is_cut, next_obs))
        if type(stream) is not int or not 0 <= stream < MAX_STREAMS:
            stream = arguments.whole("stream", stream, 0, MAX_STREAMS - 1)
        return (
            arrays,
            flags,
            stream,
            None if priority is None else float(self._priorities(priority, (), None)),
        )

    def rows(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any,
        extras: Any,
        priority: Any,
        is_last: Any,
        has_next_obs: Any,
        is_cut: Any,
        *,
        streams: Any = None,
        stream: Any = None,
        mask: Any = None,
    ) -> Rows:
        """Checks several steps. All go to `stream` if that is given, and otherwise each to its own."""
        rows = obs.shape[:1] if type(obs) is np.ndarray and obs.ndim else self._count_rows(obs)
        flags = _flags(rows, terminated, truncated, is_last, has_next_obs, is_cut, next_obs)
        kept = None if mask is None else convert("mask", mask, _BOOL, rows)
        if kept is not None:
            flags |= ~kept * np.uint8(SKIPPED)
        if stream is not None:
            streams = np.full(rows, arguments.whole("stream", stream, 0, MAX_STREAMS - 1))
        elif streams is not None:
            streams = _distinct_streams(streams, rows, kept)
        elif len(streams := self._usual_streams) != rows[0]:
            streams = self._usual_streams = _distinct_streams(None, rows, kept)
        given = None if priority is None else self._priorities(priority, rows, kept)
        return Rows(self._arrays(rows, obs, action, reward, next_obs, extras), flags, streams, given)

    def _arrays(
        self, rows: Leading, obs: Any, action: Any, reward: Any, next_obs: Any, extras: Any
    ) -> tuple[np.ndarray, ...]:
        """The schema's fields in order, then those of `next_obs` if it is given."""
        arrays: list[np.ndarray] = []
        self._obs(obs, rows, arrays)
        self._action(action, rows, arrays)
        self._reward(reward, rows, arrays)
        if extras is not None or self._has_extras:
            self._extras(extras, rows, arrays)
        if next_obs is not None:
            self._next_obs(next_obs, rows, arrays)
        return tuple(arrays)

    def _count_rows(self, obs: Any) -> tuple[int]:
        field = self._first_field
        try:
            value = look_up(obs, field.path[1:])
        except (LookupError, TypeError):
            raise SchemaError(f"{field.name} is missing") from None
        if isinstance(value, str) or not hasattr(value, "__len__") or getattr(value, "ndim", 1) == 0:
            raise SchemaError(f"{field.name} must have a row for each step")
        return (len(value),)

    def _priorities(self, priority: Any, rows: tuple[int, ...], kept: np.ndarray | None) -> np.ndarray:
        array = on_host("priority", priority)
        given = convert("priority", np.broadcast_to(array, rows) if array.ndim == 0 else array, _FLOAT, rows)
        check_priorities("priority", given if kept is None else given[kept], self._alpha)
        return given


def _flags(
    rows: tuple[int, ...],
    terminated: Any,
    truncated: Any,
    is_last: Any,
    has_next_obs: Any,
    is_cut: Any,
    next_obs: Any,
) -> np.ndarray:
    if is_last is None and has_next_obs is None and is_cut is None and rows:
        given = convert("terminated", terminated, _BOOL, rows), convert("truncated", truncated, _BOOL, rows)
        return casts.ending_flags(*given, (next_obs is not None) * HAS_NEXT_OBS)

    def bit(name: str, value: Any, flag: int) -> np.ndarray:
        return convert(name, value, _BOOL, rows) * np.uint8(flag)

    ends = IS_LAST if is_last is None else 0
    flags = bit("terminated", terminated, TERMINATED | ends) | bit("truncated", truncated, TRUNCATED | ends)
    if is_last is not None:
        flags |= bit("is_last", is_last, IS_LAST)
    if is_cut is not None:
        flags |= bit("is_cut", is_cut, CUTS)
    if has_next_obs is None:
        return flags if next_obs is None else flags | np.uint8(HAS_NEXT_OBS)
    known = bit("has_next_obs", has_next_obs, HAS_NEXT_OBS)
    if next_obs is None and known.any():
        raise SchemaError("next_obs is missing, though has_next_obs is true")
    return flags | known


def _distinct_streams(streams: Any, rows: tuple[int], kept: np.ndarray | None) -> np.ndarray:
    if streams is None:
        if rows[0] > MAX_STREAMS:
            raise SchemaError(f"{rows[0]:,} streams are more than the limit of {MAX_STREAMS:,}")
        return np.arange(rows[0])
    numbers = arguments.integers("streams", on_host("streams", streams))
    if numbers.shape != rows:
        raise SchemaError(f"streams has shape {numbers.shape}, but must have shape {rows}")
    used = np.sort(numbers if kept is None else numbers[kept])
    if len(used) and not (used[0] >= 0 and used[-1] < MAX_STREAMS):
        raise SchemaError(f"streams must be from 0 to the limit of {MAX_STREAMS - 1:,}")
    if (repeated := used[1:][used[1:] == used[:-1]]).size:
        raise SchemaError(
            f"streams names stream {repeated[0]} twice; `extend` adds several steps of one stream"
        )
    return numbers
