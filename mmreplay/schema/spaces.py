"""Gymnasium spaces as JSON, and back. Gymnasium itself is imported only when a space object is at hand."""

import math
import string
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mmreplay.errors import SchemaError
from mmreplay.schema.fields import MAX_DEPTH, MAX_FIELDS, MAX_STEP_BYTES, Description, stored_dtype

_CUSTOM_TEXT_LENGTH = 512  # such a space states no limit; MiniGrid's longest missions have about 300


def is_custom_text(space: Any) -> bool:
    """Whether it is a space of single strings other than Text, as MiniGrid's missions are."""
    from gymnasium import spaces

    is_custom = isinstance(space, spaces.Space) and not isinstance(space, spaces.Text)
    return is_custom and np.dtype(space.dtype).kind == "U" and not space.shape


def describe(space: Any, name: str) -> Description:
    """The JSON form of a space. A plain mapping of spaces counts as a Dict."""
    return _Describer().describe(space, name, 0)


class _Describer:
    def __init__(self) -> None:
        self._visited = 0

    def describe(self, space: Any, name: str, depth: int) -> Description:
        from gymnasium import spaces

        # Spaces can share members, so a shallow one may still unfold into billions.
        self._visited += 1
        if self._visited > 4 * MAX_FIELDS:
            raise SchemaError(f"{name.split('/')[0]} has more than the limit of {MAX_FIELDS:,} fields")
        if depth > MAX_DEPTH:
            raise SchemaError(f"{name.split('/')[0]} is nested deeper than the limit of {MAX_DEPTH}")
        if isinstance(space, Mapping):
            for key in space:
                if not isinstance(key, str):
                    raise SchemaError(f"{name}: keys must be strings, not {key!r}")
            members = [[key, self.describe(part, f"{name}/{key}", depth + 1)] for key, part in space.items()]
            return {"type": "Dict", "members": members}
        if isinstance(space, spaces.Tuple):
            members = [[i, self.describe(part, f"{name}/{i}", depth + 1)] for i, part in enumerate(space)]
            return {"type": "Tuple", "members": members}
        return _describe_leaf(space, name)


def _describe_leaf(space: Any, name: str) -> Description:
    from gymnasium import spaces

    if is_custom_text(space):
        space = spaces.Text(_CUSTOM_TEXT_LENGTH, min_length=0, charset=string.printable)
    if isinstance(space, spaces.Text):
        return {
            "type": "Text",
            "min_length": int(space.min_length),
            "max_length": int(space.max_length),
            "charset": "".join(sorted(space.character_set)),
        }
    if not isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        raise SchemaError(
            f"{name}: cannot store {type(space).__name__}; the spaces are Gymnasium's Box, Discrete, "
            "MultiDiscrete, MultiBinary, Text, Dict and Tuple, and any space whose dtype is str"
        )
    dtype = stored_dtype(space.dtype, name)
    shape = [int(length) for length in space.shape or ()]
    if math.prod(shape) * dtype.itemsize > MAX_STEP_BYTES:
        raise SchemaError(f"{name} takes more than the limit of {MAX_STEP_BYTES:,} bytes a step")
    common = {"dtype": dtype.name, "shape": shape}
    if isinstance(space, spaces.Box):
        return {"type": "Box", **common, "low": _numbers(space.low), "high": _numbers(space.high)}
    if isinstance(space, spaces.Discrete):
        return {"type": "Discrete", **common, "n": int(space.n), "start": int(space.start)}
    if isinstance(space, spaces.MultiDiscrete):
        return {"type": "MultiDiscrete", **common, "n": _numbers(space.nvec), "start": _numbers(space.start)}
    return {"type": "MultiBinary", **common, "n": space.n if isinstance(space.n, int) else shape}


def _numbers(array: np.ndarray) -> list[Any]:
    """The values in order, or just one if all are equal. JSON has no infinity, so that is spelled out."""
    flat = array.ravel()
    if (flat == flat[:1]).all():
        flat = flat[:1]
    return [value if math.isfinite(value) else str(value) for value in flat.tolist()]


def _array(values: list[Any], description: Description) -> np.ndarray:
    flat = np.array([float(v) if isinstance(v, str) else v for v in values], description["dtype"])
    return np.full(description["shape"], flat[0]) if len(flat) == 1 else flat.reshape(description["shape"])


def build(description: Description | None) -> Any:
    """The Gymnasium space that `describe` was given."""
    from gymnasium import spaces

    if description is None:
        return None
    kind = description["type"]
    if kind == "Dict":
        return spaces.Dict([(key, build(member)) for key, member in description["members"]])
    if kind == "Tuple":
        return spaces.Tuple([build(member) for _, member in description["members"]])
    if kind == "Text":
        lengths = {key: description[key] for key in ("min_length", "max_length")}
        return spaces.Text(charset=description["charset"], **lengths)
    if kind == "MultiBinary":
        return spaces.MultiBinary(description["n"])
    dtype = description["dtype"]
    if kind == "Discrete":
        # Older Gymnasium has int64 alone, and no argument for it.
        options = {} if dtype == "int64" else {"dtype": dtype}
        return spaces.Discrete(description["n"], start=description["start"], **options)
    if kind == "MultiDiscrete":
        counts, start = _array(description["n"], description), _array(description["start"], description)
        return spaces.MultiDiscrete(counts, dtype=dtype, start=start)
    low, high = _array(description["low"], description), _array(description["high"], description)
    return spaces.Box(low, high, tuple(description["shape"]), dtype)


def unbounded(shape: Sequence[int], dtype: Any, name: str = "a field") -> Any:
    """The Box of all values of a dtype, for arrays that come without bounds."""
    from gymnasium.spaces import Box

    scalar: Any = stored_dtype(dtype, name).type
    kind, lengths = np.dtype(scalar).kind, tuple(map(int, shape))
    if kind in "iu":
        return Box(np.iinfo(scalar).min, np.iinfo(scalar).max, lengths, scalar)
    return Box(0, 1, lengths, scalar) if kind == "b" else Box(-np.inf, np.inf, lengths, scalar)


def difference(stored: Description | None, given: Description | None, name: str) -> str | None:
    """The first way in which two descriptions differ, in words. The order of keys is none."""
    kinds = [description["type"] if description else None for description in (stored, given)]
    if stored is None or given is None or kinds[0] != kinds[1]:
        return None if kinds[0] == kinds[1] else f"{name} is {kinds[0]} in the store, not {kinds[1]}"
    if "members" not in stored:
        changed = (key for key in stored if stored[key] != given[key])
        return next(
            (f"{name} has {k} {stored[k]!s:.80} in the store, not {given[k]!s:.80}" for k in changed), None
        )
    old, new = dict(stored["members"]), dict(given["members"])
    found = (difference(old.get(key), new.get(key), f"{name}/{key}") for key in {**old, **new})
    return next(filter(None, found), None)
