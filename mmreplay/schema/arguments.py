"""Checks of plain arguments. Each returns the value in the type that the kernels take."""

import math
import numbers
import operator
import os
import re
import sys
from pathlib import Path
from typing import Any

import numpy as np

from mmreplay.errors import SchemaError

_LARGEST = 1 << 47  # far beyond any count, and far from overflowing when two are added
_INT64 = np.dtype(np.int64)
_LARGEST_FLOAT: Any = sys.float_info.max


def whole(name: str, value: Any, low: int, high: int = _LARGEST) -> int:
    """An int from `low` to `high`. The usual case comes first, since `sample` calls this for each batch."""
    if type(value) is int and low <= value <= high:
        return value
    if type(value) is not int:
        try:
            if isinstance(value, bool):
                raise TypeError
            # Counts are often written as 1e6.
            value = int(value) if isinstance(value, float) and value.is_integer() else operator.index(value)
        except TypeError:
            raise SchemaError(f"{name} must be a whole number, not {value!r}") from None
    if not low <= value <= high:
        bound = f"at least {low}" if value < low else f"at most {high:,} (the limit)"
        raise SchemaError(f"{name} must be {bound}, not {value}")
    return int(value)


def real(name: str, value: Any, low: float, high: float = math.inf) -> float:
    """A finite float from `low` to `high`."""
    if type(value) is float and low <= value < high:
        return value
    if not isinstance(value, numbers.Real):
        raise SchemaError(f"{name} must be a number, not {value!r}")
    if not (abs(value) <= _LARGEST_FLOAT and low <= float(value) <= high):
        bound = f"at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"
        raise SchemaError(f"{name} must be finite and {bound}, not {value}")
    return float(value)


def one_of(name: str, value: Any, choices: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise SchemaError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return value


def is_address(location: Any) -> bool:
    """Whether it names object storage. `Path` turns the two slashes into one, so both forms count."""
    return re.match(r"[a-z][a-z0-9]+://|s3:/", os.fspath(location)) is not None


def local_path(path: str | os.PathLike[str]) -> Path:
    """An absolute path, in which `~` is the home folder. Addresses are refused."""
    if is_address(path):
        raise SchemaError(f"{path} is not a local path; `mmreplay sync` copies a store to or from S3")
    return Path(os.path.expanduser(path)).absolute()


def as_array(name: str, value: Any) -> np.ndarray:
    try:
        return np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:  # torch raises RuntimeError for a gradient
        raise SchemaError(f"{name} is not an array: {error}") from None


def integers(name: str, value: Any) -> np.ndarray:
    """A fresh C-ordered int64 array. Floats are refused: an id may have been rounded in one."""
    array = as_array(name, value)
    if array.dtype is _INT64:
        return array.copy()
    if array.dtype.kind not in "iu" and array.size:
        raise SchemaError(f"{name} must be integers, not {array.dtype}")
    if array.dtype == np.uint64 and array.size and array.max() >> np.uint64(63):
        raise SchemaError(f"{name} must fit int64")
    return array.astype(np.int64, order="C")
