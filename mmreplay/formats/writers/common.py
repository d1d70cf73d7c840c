"""What the writers share: the description for an import, and the wording of what is refused or lost."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from gymnasium import spaces

from mmreplay.errors import DatasetError
from mmreplay.formats.columns import Column
from mmreplay.formats.stored import Stored


def description(stored: Stored, chosen: Iterable[Column]) -> dict[str, Any]:
    """What an import needs to make the same fields of the same columns."""
    return {
        "spaces": stored.moves.described(),
        "columns": {column.name: column.path for column in chosen},
        "frame_stack": stored.frame_stack,
        "info": dict(stored.store_info),
    }


def need(stored: Stored, key: str, *, as_array: bool) -> Any:
    """The space of a field that the format cannot do without."""
    space, others = stored.spaces.get(key), "zarr, npz and parquet take such a store"
    if space is None:
        raise DatasetError(f"the format needs each step's {key}, and the store has none; {others}")
    if as_array and isinstance(space, spaces.Dict | spaces.Tuple | spaces.Text):
        raise DatasetError(f"the format needs {key} to be one array, not a {type(space).__name__}; {others}")
    return space


def note_infos(stored: Stored) -> None:
    """For formats without a place for an episode's metadata."""
    infos = (stored.info(number) for number in np.flatnonzero(stored.has_info() & (stored.runs["t"] == 0)))
    stored.note(sum(info != {} for info in infos), "left out the infos of {} episodes")
    stored.note(np.count_nonzero(stored.runs["t"]), "{} episodes lack their start, which the store had lost")
