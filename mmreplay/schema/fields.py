"""What a step consists of: its spaces, flattened into fields."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from mmreplay.errors import SchemaError

MAX_DEPTH = 32
MAX_FIELDS = 1024
MAX_STEP_BYTES = 1 << 30
MAX_STREAMS = 1 << 20
MAX_WRITERS = 4096

GROUPS = ("obs", "action", "reward", "extras")

# Text is stored as UTF-8, filled up with a byte that UTF-8 never uses, so that NUL stays a character.
TEXT_FILL = b"\xff"
_BYTES_A_CHARACTER = 4

Description = dict[str, Any]  # a space as JSON
FieldPath = tuple[str | int, ...]  # Dict keys and Tuple positions, the group first


@dataclass(frozen=True)
class Field:
    """One array of a step: a leaf of one of the spaces."""

    path: FieldPath
    dtype: np.dtype
    shape: tuple[int, ...]
    is_text: bool = False

    @property
    def name(self) -> str:
        return "/".join(map(str, self.path))

    @property
    def group(self) -> str:
        return str(self.path[0])

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def max_length(self) -> int:
        return self.size // _BYTES_A_CHARACTER

    @property
    def is_image(self) -> bool:
        return sum(length >= 16 for length in self.shape) >= 2

    @property
    def is_picture(self) -> bool:
        """Whether it is an 8-bit colour or grey image, with channels first or last, or a stack of them."""
        shape = self.shape[:-1] if self.shape[-1:] in ((1,), (3,)) else self.shape
        is_flat = self.is_image and min(shape[-2:]) >= 16 and all(length < 16 for length in shape[:-2])
        return is_flat and self.dtype == np.uint8 and max(shape) <= 65_500  # the limit of JPEG


class Schema:
    """The spaces of a store by group, and their fields in storage order."""

    def __init__(self, spaces: dict[str, Description | None], optional: tuple[str, ...] = ()) -> None:
        """`optional` names the extras that were added later, which a step may leave out."""
        self.spaces, self.optional = {group: spaces[group] for group in GROUPS}, optional
        self.fields = [
            field for group, space in self.spaces.items() if space for field in _leaves(space, (group,))
        ]
        if not any(field.group == "obs" for field in self.fields):
            raise SchemaError("observation_space must hold at least one field")
        if len(self.fields) > MAX_FIELDS:
            raise SchemaError(f"the spaces have {len(self.fields):,} fields; the limit is {MAX_FIELDS:,}")
        if sum(field.size for field in self.fields) > MAX_STEP_BYTES:
            raise SchemaError(f"a step takes more than the limit of {MAX_STEP_BYTES:,} bytes")
        if any(field.is_text and field.group == "reward" for field in self.fields):
            raise SchemaError("reward cannot be Text, because rewards are summed")


def stored_dtype(dtype: Any, name: str) -> np.dtype:
    native = np.dtype(dtype).newbyteorder("=")
    if native.kind not in "biuf" or native.itemsize > 8:
        raise SchemaError(
            f"{name}: cannot store dtype {native}; use bool, an integer or a float of up to 64 bits"
        )
    return np.dtype(native.name)


def _leaves(space: Description, path: FieldPath) -> Iterator[Field]:
    name = "/".join(map(str, path))
    if len(path) > MAX_DEPTH + 1:
        raise SchemaError(f"{path[0]} is nested deeper than the limit of {MAX_DEPTH}")
    if space["type"] in ("Dict", "Tuple"):
        for key, member in space["members"]:
            yield from _leaves(member, (*path, key))
        return
    if space["type"] == "Text":
        field = Field(path, np.dtype("uint8"), (_BYTES_A_CHARACTER * space["max_length"],), is_text=True)
    else:
        field = Field(path, stored_dtype(space["dtype"], name), tuple(space["shape"]))
    if not all(isinstance(length, int) and length > 0 for length in field.shape):
        raise SchemaError(f"{name}: cannot store the empty shape {field.shape}")
    yield field
