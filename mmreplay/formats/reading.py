"""What the readers share: checks of declared sizes, spaces for bare arrays, options, and notes."""

import contextlib
import inspect
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from mmreplay.errors import DatasetError, MissingLibraryError
from mmreplay.schema.fields import stored_dtype
from mmreplay.schema.spaces import unbounded

PIECE_BYTES = 8 << 20  # of one piece of steps; a few are in memory at a time
MOST_BYTES = 256 << 20  # of anything that must be read whole: a row, a record, a chunk or a document
MOST_INFO_VALUES = 1 << 16  # of one array in an episode's info

Columns = Mapping[str, str | Sequence[str]] | None  # the option that names each field's arrays


def check_size(what: str, size: int, limit: int = MOST_BYTES) -> None:
    """Comes before allocating a size that a file declares."""
    if not 0 <= size <= limit:
        raise DatasetError(f"{what} declares {size:,} bytes, where at most {limit:,} are possible")


@contextlib.contextmanager
def blamed(problem: str) -> Iterator[None]:
    """For a call into a library that decodes, whose errors are its own and name no file."""
    try:
        yield
    except (MissingLibraryError, PermissionError):
        raise
    except Exception as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise DatasetError(f"{problem}: {cause}") from error


def row_bytes(name: str, shape: Sequence[int], dtype: Any) -> int:
    """The checked size of one step's value."""
    if any(length < 0 for length in shape):
        raise DatasetError(f"{name} declares the shape {tuple(shape)}")
    size = math.prod(int(length) for length in shape) * np.dtype(dtype).itemsize
    check_size(f"one step of {name}", size)
    return size


def space_bytes(space: Any) -> int:
    """The size of one step's value. Text has room for its longest."""
    return int(4 * space.max_length if space.shape is None else math.prod(space.shape) * space.dtype.itemsize)


def piece_rows(bytes_a_row: int) -> int:
    """How many rows make about PIECE_BYTES."""
    return max(1, PIECE_BYTES // max(64, bytes_a_row))  # a step costs that much in flags and ids anyway


def slices(rows: int, bytes_a_row: int) -> Iterator[slice]:
    """Cuts rows into pieces of about PIECE_BYTES."""
    size = piece_rows(bytes_a_row)
    return (slice(start, min(rows, start + size)) for start in range(0, rows, size))


def box(name: str, shape: Sequence[int], dtype: Any) -> Any:
    """The space of an array that has none declared. Its bounds are the dtype's, since others are unknown."""
    row_bytes(name, shape, stored_dtype(dtype, name))
    return unbounded(shape, dtype, name)


def discrete(n: int, dtype: np.dtype, start: int = 0) -> Any:
    from gymnasium.spaces import Discrete

    # Before Gymnasium 1.2.2, a Discrete is always int64.
    takes_dtype = "dtype" in inspect.signature(Discrete).parameters
    return Discrete(n, start=start, dtype=dtype.type) if takes_dtype else Discrete(n, start=start)


def discrete_for(actions: Iterable[np.ndarray], space: Any) -> Any:
    """A Discrete up to the largest of the actions, or else `space`, if they are no numbers from 0 up."""
    if space.shape != () or space.dtype.kind not in "iu":
        return space
    bounds = [int(bound) for block in actions for bound in (block.min(), block.max())]
    is_countable = bounds and min(bounds) >= 0 and max(bounds) < np.iinfo(space.dtype).max
    return discrete(max(bounds) + 1, space.dtype) if is_countable else space


def text_space(longest: int, characters: Iterable[str]) -> Any:
    """The space of texts that have been looked through. Its charset is never empty."""
    from gymnasium.spaces import Text

    return Text(max(1, longest), min_length=0, charset="".join(sorted(characters)) or " ")


def as_space(nest: Any) -> Any:
    """Spaces in dicts and tuples as one space, with the keys in their order."""
    from gymnasium.spaces import Dict, Tuple

    if isinstance(nest, dict):
        return Dict([(key, as_space(member)) for key, member in nest.items()])
    return Tuple(map(as_space, nest)) if isinstance(nest, tuple) else nest


def as_json(value: Any) -> Any:
    """Metadata as JSON can hold it."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, bytes):
        return value.decode("utf-8", "backslashreplace")
    if isinstance(value, dict):
        return {str(as_json(key)): as_json(member) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(member) for member in value]
    return value if value is None or isinstance(value, str | int | float) else str(value)


def option(name: str, value: str = "") -> str:
    """An option as a message names it, for the command line and for Python."""
    flag = "--column" if name == "columns" else f"--{name.replace('_', '-')}"
    return f"{flag} {value}".strip() + f" (`{name}=` in Python)"


def listed(names: str | Iterable[str]) -> list[str]:
    """An option's value that is one name or several."""
    return [names] if isinstance(names, str) else list(names)


def main_split(splits: Sequence[str]) -> str:
    """An episode's `split`, of all that list it. Subsets such as "20_percent_train" come last."""
    usual = [name for name in ("test", "validation", "valid", "val", "train") if name in splits]
    return next(iter([*usual, *splits]), "")


def natural(name: str) -> list[Any]:
    """Sorts obs_2 before obs_10."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split("([0-9]+)", name))]


def note_once(notes: list[str], note: str) -> None:
    if note not in notes:
        notes.append(note)
