"""A dataset's metadata, read so that each refusal names the file and the key."""

import contextlib
import json
import math
from pathlib import Path
from typing import Any

import numpy as np

from mmreplay.errors import DatasetError
from mmreplay.formats.containers import folders
from mmreplay.formats.reading import blamed

_NEEDED: Any = object()
_KINDS = {
    int: "a whole number",
    float: "a number",
    str: "text",
    list: "a list",
    dict: "an object",
    np.dtype: "a dtype",
}


class Document:
    """A JSON object, or a row of a table. A null counts as absent."""

    def __init__(self, values: Any, name: str) -> None:
        self.values: dict[str, Any] = _checked(values, dict, name)
        self.name = name

    def get(self, key: str, kind: type, default: Any = _NEEDED) -> Any:
        if (value := self.values.get(key)) is not None:
            return _checked(value, kind, f"{key} in {self.name}")
        if default is _NEEDED:
            raise DatasetError(f"{self.name} lacks {key}")
        return default

    def each(self, key: str, kind: type, default: Any = _NEEDED) -> list[Any]:
        """The items of a list."""
        items = self.get(key, list, default)
        return [_checked(item, kind, f"an item of {key} in {self.name}") for item in items]

    def member(self, key: str) -> "Document":
        """An object, which Minari and TFDS may store as JSON text."""
        name, value = f"{key} in {self.name}", self.values.get(key)
        return parse(value, name) if isinstance(value, str) else Document(self.get(key, dict), name)

    def members(self, key: str, default: Any = _NEEDED) -> list["Document"]:
        """The objects in a list."""
        items = self.get(key, list, default)
        return [Document(item, f"{key}[{i}] in {self.name}") for i, item in enumerate(items)]


def parse(data: bytes | str, name: str) -> Document:
    with blamed(f"{name} is not JSON"):
        values = json.loads(data)
    return Document(values, name)


def read(root: Path, name: str) -> Document:
    return parse(folders.read_bytes(root, name), name)


def _checked(value: Any, kind: type, name: str) -> Any:
    if kind is np.dtype:
        with contextlib.suppress(TypeError, ValueError, SyntaxError):
            return np.dtype(value if isinstance(value, str) else "")
    elif kind not in (int, float):
        if isinstance(value, kind):
            return value
    elif type(value) in (int, float, str):
        # Tables turn 12 into 12.0, and protobuf's JSON quotes its integers.
        with contextlib.suppress(ValueError, OverflowError):
            if math.isfinite(number := float(value)) and (kind is float or number.is_integer()):
                return kind(value if isinstance(value, int) else number)
    raise DatasetError(f"{name} must be {_KINDS[kind]}, not {value!r:.80}")
