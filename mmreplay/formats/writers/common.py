"""What the writers share: the description for an import, and the wording of what is refused or lost."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from mmreplay.errors import DatasetError
from mmreplay.formats.columns import Column
from mmreplay.formats.stored import Stored
from mmreplay.schema.trees import Batch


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
    stored.note(sum(info != {} for info in infos), "left out the info[|s] of {} episode[|s]")
    stored.note(
        np.count_nonzero(stored.runs["t"]),
        "{} [episode lacks its|episodes lack their] start, which the store had lost",
    )


def segments(
    stored: Stored, batches: Iterable[tuple[slice, Batch]]
) -> Iterator[tuple[int, int, Batch, slice]]:
    """Each run's rows in each batch, after the run's number and how many of its steps came before."""
    for _, batch in batches:
        numbers = batch["episode"]
        edges = [*np.flatnonzero(np.diff(numbers, prepend=-1)).tolist(), len(numbers)]
        for first, end in itertools.pairwise(edges):
            number = int(numbers[first])
            yield number, int(batch["t"][first] - stored.runs["t"][number]), batch, slice(first, end)
