"""A column of LeRobot's frames, as arrays of numbers, texts or frames."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from mmreplay.errors import DatasetError
from mmreplay.formats.containers import arrow, folders, images
from mmreplay.formats.reading import box
from mmreplay.system.optional import require


class Column:
    """Takes its type and shape from the first frame, since info.json is often wrong about them.

    `kind` is "number", "text", "image" or "other". Only numbers and images have a `space`.
    """

    def __init__(self, root: Path, name: str, first: Any, declared: list[int]) -> None:
        self._root, self._name = root, name
        values, shape = arrow.unnested(first, name, has_nulls=True)
        kind, dtype = arrow.kind_and_dtype(values)
        self.kind, self.space, self._lengths = "other", None, shape
        if kind == "number" and all(shape):
            is_flattened = (
                len(shape) == 1 and min(declared, default=0) > 0 and math.prod(declared) == shape[0]
            )
            self.kind, self.space = kind, box(name, declared if is_flattened else shape, dtype)
        elif kind == "text" and not shape:
            self.kind = kind
        elif not shape and require("pyarrow", "arrow").types.is_struct(values.type):
            if {field.name for field in values.type} == {"bytes", "path"}:
                self.kind, self.space = "image", box(name, *images.describe(self._picture(values[0])))

    def read(self, column: Any) -> np.ndarray:
        """The values of some rows."""
        values, lengths = arrow.unnested(column, self._name)
        if lengths != self._lengths:
            raise DatasetError(f"{self._name} changes its shape from {self._lengths} to {lengths}")
        if self.space is None:
            return np.array(values.to_pylist(), object)
        shape, dtype = self.space.shape, self.space.dtype
        if self.kind == "image":
            return np.concatenate([images.kept(self._picture(value), shape, dtype) for value in values])
        array = values.to_numpy(zero_copy_only=False)
        is_number = arrow.kind_and_dtype(values)[0] == "number"
        if array.dtype != dtype and not (is_number and np.array_equal(array.astype(dtype), array, True)):
            raise DatasetError(f"{self._name} changes its type from {dtype} to {values.type}")
        return array.astype(dtype, copy=False).reshape(len(column), *shape)

    def _picture(self, value: Any) -> bytes:
        picture = value.as_py() or {}
        if not (picture.get("bytes") or picture.get("path")):
            raise DatasetError(f"{self._name} has missing values")
        return picture["bytes"] or folders.read_bytes(self._root, picture["path"])
