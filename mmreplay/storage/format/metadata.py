"""The `zarr.json` files below the root. They are for Zarr's readers: mmreplay itself goes by the journal."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from mmreplay.layout import codecs
from mmreplay.layout.columns import KINDS, Column
from mmreplay.storage.format.manifest import METADATA
from mmreplay.storage.ranges import AnyRanges
from mmreplay.system import disk

GROUP = {"zarr_format": 3, "node_type": "group", "attributes": {}}
_BYTES = {"name": "bytes", "configuration": {"endian": "little"}}
_CRC32C = {"name": "crc32c"}


def array(column: Column, first: int, end: int, holes: AnyRanges = ()) -> dict[str, Any]:
    """The metadata of a column that has the rows from `first` to `end`."""
    lost = {"holes": np.asarray(holes).tolist()} if len(holes) and column.name == "steps" else {}
    return {
        "zarr_format": 3,
        "node_type": "array",
        "shape": [end, *column.shape],
        "data_type": column.dtype.name,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [column.rows, *column.shape]}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
        "fill_value": column.dtype.type(0).item(),
        "codecs": [_sharding(column) if column.is_compressed else _BYTES],
        "attributes": {"first": first, "end": end, **lost},
    }


def _sharding(column: Column) -> dict[str, Any]:
    configuration = {
        "chunk_shape": [column.block, *column.shape],
        "codecs": [_BYTES, codecs.TABLE[column.codec].zarr, _CRC32C],
        "index_codecs": [_BYTES, _CRC32C],
        "index_location": "start",  # a file that is cut short then loses only its last blocks
    }
    return {"name": "sharding_indexed", "configuration": configuration}


# Zarr warns about every file in a group that is no node, but never looks into an array's folder.
JOURNAL_FOLDER = array(Column("journal", KINDS["values"], np.dtype("uint8"), (), 1), 0, 0)


def matches(folder: Path, document: dict[str, Any]) -> bool:
    try:
        return bool(json.loads((folder / METADATA).read_bytes()) == document)
    except (FileNotFoundError, RecursionError, ValueError):
        return False


def write(folder: Path, document: dict[str, Any]) -> None:
    """Makes a folder's `zarr.json` durably equal to the document."""
    if matches(folder, document):
        disk.sync(folder)  # whoever wrote it may have died before its name was durable
    else:
        disk.publish(folder / METADATA, [json.dumps(document).encode()])
