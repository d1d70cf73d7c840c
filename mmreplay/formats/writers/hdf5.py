"""What the two HDF5 exporters share."""

from collections.abc import Callable
from typing import Any

import numpy as np

from mmreplay.errors import DatasetError
from mmreplay.formats.columns import Column, columns
from mmreplay.formats.stored import Stored
from mmreplay.schema import trees
from mmreplay.schema.fields import FieldPath
from mmreplay.system.optional import require

_BULKY_BYTES = 4096  # of a step; in smaller ones gzip costs much and saves little


def create(group: Any, column: Column, rows: int, *, packs: bool = False) -> Any:
    if column.is_text:
        return group.create_dataset(column.name, (rows,), require("h5py", "hdf5").string_dtype())
    options = (
        {"chunks": column.chunks(rows), "compression": 1} if packs or column.size >= _BULKY_BYTES else {}
    )
    return group.create_dataset(column.name, (rows, *column.shape), column.dtype, **options)


def put(dataset: Any, column: Column, start: int, values: np.ndarray) -> None:
    if column.is_text and any("\0" in text for text in values):
        raise DatasetError(f"{trees.name(column.path)} has text with NUL, which HDF5 strings cannot hold")
    if len(values):
        dataset[start : start + len(values)] = values


def infos(stored: Stored, name: Callable[[FieldPath], str] = trees.name) -> list[Column]:
    """The extras, in the group `infos`. Those that an import took from such a group go back in place."""

    def inside(path: FieldPath) -> str:
        is_inside = len(path) > 2 and path[1] == "infos" or str(path[1]).startswith("infos/")
        return name(path[1:] if is_inside else ("infos", *path[1:]))

    return columns({"extras": stored.spaces.get("extras")}, inside)
