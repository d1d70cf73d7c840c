"""A Parquet file with a row for each step."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from mmreplay.formats.columns import OWN, Column, step_columns
from mmreplay.formats.stored import Stored
from mmreplay.formats.writers.common import description, note_infos
from mmreplay.formats.writing import Progress
from mmreplay.system.optional import require


def write(stored: Stored, draft: Path, dest: Path, progress: Progress) -> None:
    arrow, parquet = require("pyarrow", "arrow"), require("pyarrow.parquet", "arrow")
    chosen = step_columns(stored.spaces)
    schema = arrow.schema(
        (column.name, arrow_array(column, np.zeros((0, *column.shape), column.dtype)).type)
        for column in chosen
    ).with_metadata({OWN: json.dumps(description(stored, chosen))})
    with parquet.ParquetWriter(str(draft), schema, compression="zstd") as writer:
        for _, batch in stored.batches(progress=progress):
            arrays = [arrow_array(column, column.values(batch)) for column in chosen]
            writer.write_table(arrow.Table.from_arrays(arrays, schema=schema))
    note_infos(stored)


def arrow_array(column: Column, values: np.ndarray) -> Any:
    arrow = require("pyarrow", "arrow")
    if column.is_text:
        return arrow.array(values.tolist(), arrow.string())
    array = arrow.array(values.reshape(-1))
    for length in reversed(column.shape):
        array = arrow.FixedSizeListArray.from_arrays(array, length)
    return array
