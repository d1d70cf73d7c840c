"""Checks the arguments of the calls that read batches."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from mmreplay.errors import SchemaError
from mmreplay.kernels.reading.windows import CROSS, PAD, WITHIN, Rule
from mmreplay.layout.rows import STEP_MASK
from mmreplay.schema.arguments import one_of, real, whole

Fields = Iterable[str | tuple[str | int, ...]] | None
Windows = Mapping[Any, Iterable[int]] | None

MOST_ROWS = 1 << 31
_MOST_OFFSETS = 1 << 16
_BOUNDARIES = {"within": WITHIN, "pad": PAD, "cross": CROSS}


class Request(NamedTuple):
    keys: tuple[Any, ...]  # the arguments of `Reader.plan`
    rule: Rule
    gamma: float


def transitions(
    kind: int, n_step: int, gamma: float | None, fields: Fields, windows: Windows, added: tuple[str, ...]
) -> Request:
    n_step = whole("n_step", n_step, 1)
    if gamma is None and n_step > 1:
        raise SchemaError("gamma is required when n_step is above 1")
    added = ("discount",) * (gamma is not None) + added
    keys = field_names(fields), added, n_step > 1, False, () if windows is None else _windows(windows)
    return Request(keys, Rule(kind, n_step), 0.0 if gamma is None else real("gamma", gamma, 0, 1))


def sequences(
    length: int, boundary: str, stride: int, layout: str, fields: Fields, prioritized: bool
) -> Request:
    kind = _BOUNDARIES[one_of("boundary", boundary, tuple(_BOUNDARIES))]
    observations = one_of("layout", layout, ("transitions", "observations")) == "observations"
    rule = Rule(kind, whole("length", length, 1, MOST_ROWS), whole("stride", stride, 1), int(observations))
    added = ("is_first", "valid", "weight") if prioritized else ("is_first", "valid")
    return Request((field_names(fields), added, False, observations, ()), rule, 1.0)


def _windows(windows: Any) -> tuple[tuple[Any, tuple[int, ...]], ...]:
    if not isinstance(windows, Mapping):
        raise SchemaError(f"windows must be a dict such as {{'obs': [-1, 0]}}, not {windows!r:.80}")
    return tuple([(name, _offsets(name, given)) for name, given in windows.items()])


def _offsets(name: Any, given: Any) -> tuple[int, ...]:
    listed = given.tolist() if hasattr(given, "tolist") else given
    offsets = listed[: _MOST_OFFSETS + 1] if isinstance(listed, list | tuple | range) else ()
    if not 1 <= len(offsets) <= _MOST_OFFSETS:
        raise SchemaError(
            f"the window of {name!r} must be a list of 1 to {_MOST_OFFSETS:,} offsets, not {given!r:.80}"
        )
    # Floats are refused even if they are whole, since they may be seconds.
    if not all(kind is int or issubclass(kind, np.integer) for kind in set(map(type, offsets))):
        raise SchemaError(f"the window of {name!r} counts steps, so it must hold integers, not {given!r:.80}")
    if min(offsets) < -STEP_MASK or max(offsets) > STEP_MASK:
        offsets = [min(max(int(offset), -STEP_MASK), STEP_MASK) for offset in offsets]
    return tuple(offsets)


def share(shard: Any) -> tuple[int, ...]:
    """Checks the argument `shard` of `epoch`."""
    if not isinstance(shard, tuple | list) or len(shard) not in (2, 4):
        raise SchemaError(f"shard must be a pair (index, count) or two such pairs in one, not {shard!r}")
    checked: tuple[int, ...] = ()
    for index, count in zip(shard[::2], shard[1::2], strict=True):
        count = whole("shard's count", count, 1, 1 << 24)
        checked += whole("shard's index", index, 0, count - 1), count
    return checked


def field_names(fields: Any) -> tuple[Any, ...] | None:
    if fields is None:
        return None
    try:
        names = (fields,) if isinstance(fields, str) else tuple(fields)
        hash(names)
    except TypeError:
        raise SchemaError(f"fields must be a list of names, not {fields!r}") from None
    return names
