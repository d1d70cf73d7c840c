"""A dataset's columns, from numpy to Arrow and back."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from ray.data.extensions import ArrowTensorArray, ArrowVariableShapedTensorArray

from mmreplay.errors import DatasetError
from mmreplay.formats.containers.arrow import is_list

INFO = "episode_info"  # JSON text, since infos need not share their keys or types
OF_EPISODE = ("episode", "stream", "length", INFO)  # in a row for an episode, these are single values


def to_arrow(name: str, values: np.ndarray) -> Any:
    """Ray gives its own tensor type back as arrays, with their dtype and shape."""
    if values.dtype.kind not in "OU":
        return pa.array(values) if values.ndim == 1 else ArrowTensorArray.from_numpy(values)
    try:
        return pa.array(values.tolist(), pa.string())
    except UnicodeEncodeError as error:
        raise DatasetError(f"{name} has text that Arrow cannot hold: {error}") from None


def to_ragged(name: str, values: np.ndarray, ends: np.ndarray) -> Any:
    """A row for each episode. The type is the same whether or not a block's episodes are equally long."""
    if values.dtype.kind == "O":
        return pa.ListArray.from_arrays(pa.array([0, *ends.tolist()], pa.int32()), to_arrow(name, values))
    return ArrowVariableShapedTensorArray.from_numpy(np.split(values, ends[:-1]))


def is_nested(column: Any) -> bool:
    return is_list(column.type) or isinstance(column.type, pa.BaseExtensionType)


def to_rows(name: str, column: Any) -> Sequence[Any]:
    """Each row's value, whichever type a map has left it in. Rows may differ in length."""
    if isinstance(column, pa.ChunkedArray):
        chunks = [to_rows(name, chunk) for chunk in column.chunks if len(chunk)]
        return chunks[0] if len(chunks) == 1 else [row for chunk in chunks for row in chunk]
    if column.null_count:
        raise DatasetError(f"the column {name} has missing values")
    if pa.types.is_dictionary(column.type):
        return to_rows(name, column.dictionary_decode())
    if isinstance(column.type, pa.FixedShapeTensorType):
        return to_numpy(name, column.storage).reshape(-1, *column.type.shape)  # type: ignore[return-value]
    if is_list(column.type):
        lengths, values = column.value_lengths().to_numpy(), to_numpy(name, column.flatten())
        if (lengths == lengths[:1]).all() and len(values):
            return values.reshape(len(lengths), -1, *values.shape[1:])  # type: ignore[return-value]
        return np.split(values, np.cumsum(lengths)[:-1])
    return column.to_numpy(zero_copy_only=False)


def to_numpy(name: str, column: Any) -> np.ndarray:
    if isinstance(column, pa.ChunkedArray):
        return joined(name, [to_numpy(name, chunk) for chunk in column.chunks if len(chunk)])
    rows = to_rows(name, column)
    if isinstance(rows, np.ndarray) and not (rows.dtype == object and is_nested(column)):
        return rows
    return joined(name, [np.asarray(row)[None] for row in rows])


def joined(name: str, parts: Sequence[np.ndarray]) -> np.ndarray:
    if len(shapes := {part.shape[1:] for part in parts}) > 1:
        raise DatasetError(f"the steps of {name} differ in shape: {sorted(shapes)[:2]}")
    return parts[0] if len(parts) == 1 else np.concatenate(parts)
