"""How a schema lies on disk: which columns there are, and how many rows go in a file and in a block.

The choices are made once, by `plan`, and are kept in the store. So the constants here can change freely.
"""

import math
import re
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from mmreplay.errors import SchemaError
from mmreplay.schema import Field, Schema
from mmreplay.storage import codecs

MAX_ROWS = 1 << 20  # in any file
BLOCK_FRAMES = 8  # more would compress better and read slower
_BLOCK_BYTES = 256 << 10
_VECTOR_BLOCK_BYTES = 4 << 10
_FILE_BYTES = 32 << 20
_SPAN_BYTES, _SPAN_ROWS = (
    64 << 10,
    1024,
)  # what one checksum covers at most, and so what one flipped bit costs

COMPRESSIONS = ("auto", *codecs.TABLE, "none")
CODECS = ("none", *codecs.TABLE)

# The first three columns of every partition.
STEPS, NEXT, PRIORITY = range(3)

# A row of `steps`, in bytes. References to frames follow.
FLAGS, PREVIOUS, TIME, EPISODE, _REFERENCES = 0, 4, 8, 12, 20
STREAM_SHIFT = 8  # the stream shares a word with the flags
TERMINATED, TRUNCATED, IS_LAST, HAS_NEXT_OBS, WRITTEN = 1, 2, 4, 8, 128
CUT = -1  # in `next`: the episode was cut here, and its stream has no later step yet
MAX_LINK = (1 << 31) - 1

PARTITION_SHIFT = 48
STEP_MASK = (1 << PARTITION_SHIFT) - 1


@dataclass(frozen=True)
class Column:
    """One Zarr array of a partition."""

    name: str
    dtype: np.dtype
    shape: tuple[int, ...]  # of a row
    rows: int  # in a file
    codec: str = "none"
    block: int = 1  # rows that are compressed together

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def file_bytes(self) -> int:
        return self.rows * self.row_bytes

    @property
    def span(self) -> int:
        """The rows that one checksum in the journal covers."""
        return min(self.rows, _SPAN_ROWS, _power_below(_SPAN_BYTES // self.row_bytes))

    @property
    def is_compressed(self) -> bool:
        return self.codec != "none"

    def key(self, chunk: int) -> str:
        return f"c.{chunk}" + ".0" * len(self.shape)

    def plain_key(self, chunk: int) -> str:
        """The file that takes a chunk's rows as they come. If it is sealed later, Zarr must not see it."""
        return f"raw.{chunk}" if self.is_compressed else self.key(chunk)

    def chunks(self, first: int, end: int) -> range:
        return range(first // self.rows, -(-end // self.rows))


@dataclass(frozen=True)
class Geometry:
    """The choices for one field."""

    rows: int
    framed: bool = False  # steps refer to its rows; otherwise row and step are the same number
    stack: int = 1  # frames in a value
    last_axis: bool = False  # the frames of a stack are interleaved
    lease: int = 1  # rows that a stream takes at once, so that a block holds one stream's frames
    block: int = 1
    codec: str = "none"

    @property
    def margin(self) -> int:
        """The most rows that one step can take."""
        return 2 * -(-self.stack // self.lease) * self.lease


@dataclass(frozen=True)
class Placement:
    """Where a field's values are found."""

    field: Field
    geometry: Geometry
    column: int
    link: int  # the column that chains leases into stacks, or -1
    reference: int  # its offset in a row of `steps`, or -1

    @property
    def is_paired(self) -> bool:
        return self.field.group == "obs"


class Layout:
    def __init__(self, schema: Schema, step_rows: int, geometries: list[Geometry]) -> None:
        self.schema, self.step_rows = schema, step_rows
        self.placements: list[Placement] = []
        payload: list[Column] = []
        offset = _REFERENCES
        for number, (field, geometry) in enumerate(zip(schema.fields, geometries, strict=True)):
            _check(field, geometry, step_rows)
            name, column, link = _folder_name(field, number), PRIORITY + 1 + len(payload), -1
            shape = _frame_shape(field, geometry)
            payload.append(Column(name, field.dtype, shape, geometry.rows, geometry.codec, geometry.block))
            if geometry.stack > 1:
                link, rows = column + 1, max(step_rows // 2, geometry.rows // geometry.lease)
                payload.append(Column(f"{name}-link", np.dtype("int64"), (), rows))
            self.placements.append(
                Placement(field, geometry, column, link, offset if geometry.framed else -1)
            )
            if geometry.framed:
                offset += 12 if field.group == "obs" else 8
        self.framed = [placement for placement in self.placements if placement.geometry.framed]
        self.columns = [
            Column("steps", np.dtype("uint32"), (offset // 4,), step_rows),
            Column("next", np.dtype("int32"), (), step_rows),
            Column("priority", np.dtype("float64"), (), step_rows),
            *payload,
        ]

    def to_json(self) -> dict[str, Any]:
        fields = [
            {"path": list(p.field.path), "array": self.columns[p.column].name, **asdict(p.geometry)}
            for p in self.placements
        ]
        return {"spaces": self.schema.spaces, "step_rows": self.step_rows, "fields": fields}

    @classmethod
    def from_json(cls, document: dict[str, Any]) -> "Layout":
        names = Geometry.__dataclass_fields__
        geometries = [Geometry(**{name: field[name] for name in names}) for field in document["fields"]]
        return cls(Schema(document["spaces"]), document["step_rows"], geometries)

    def with_compression(self, compression: str) -> "Layout":
        """The same rows at the same addresses, in other codecs."""
        geometries = [
            replace(p.geometry, codec=_codec(p.field, compression)) if p.geometry.framed else p.geometry
            for p in self.placements
        ]
        return Layout(self.schema, self.step_rows, geometries)


def plan(schema: Schema, capacity: int | None, frame_stack: int | None, compression: str) -> Layout:
    """`capacity` is that of one partition."""
    stacks = [_stack(field, frame_stack) for field in schema.fields]
    if frame_stack and frame_stack > 1 and not any(_can_split(f, frame_stack) for f in schema.fields):
        raise SchemaError(f"frame_stack={frame_stack} fits no axis of any observation field")
    # A file is freed whole, so it holds a small part of the capacity.
    most = min(MAX_ROWS, max(256, _power_below(capacity // 8))) if capacity else MAX_ROWS
    # The last file of each column is stored at full size. Beside compressed frames that would show.
    usual = 1 << 14 if any(field.is_image for field in schema.fields) else 1 << 16
    step_rows = min(most, max(usual, _power_below((capacity or 0) // 256)))
    geometries = []
    for field, (stack, last_axis) in zip(schema.fields, stacks, strict=True):
        frame = field.size // stack
        rows = min(step_rows, _power_below(_FILE_BYTES // frame))
        if field.group != "obs" and (field.group == "reward" or not _is_bulky(field)):
            geometries.append(Geometry(rows))
            continue
        lease = min(BLOCK_FRAMES, _power_below(_BLOCK_BYTES // frame)) if field.is_image else 1
        geometry = Geometry(rows, True, stack, last_axis, lease, codec=_codec(field, compression))
        rows = max(rows, 2 * _power_below(geometry.margin))
        block = lease if field.is_image else min(rows, _power_below(_VECTOR_BLOCK_BYTES // frame))
        geometries.append(replace(geometry, rows=rows, block=block))
    return Layout(schema, step_rows, geometries)


def _is_bulky(field: Field) -> bool:
    return field.is_image or (field.is_text and field.size >= 256)


def _codec(field: Field, compression: str) -> str:
    return compression if compression != "auto" else "lz4" if _is_bulky(field) else "none"


def _can_split(field: Field, stack: int) -> bool:
    if field.group != "obs" or field.is_text or not field.shape:
        return False
    return field.shape[0] % stack == 0 or field.shape[-1] == stack


def _stack(field: Field, frame_stack: int | None) -> tuple[int, bool]:
    """How many frames a value has, and whether they lie along its last axis."""
    stack = frame_stack or _guess_stack(field)
    if stack == 1 or not _can_split(field, stack):
        return 1, False
    if len(field.shape) == 1 and field.size // stack < 16:  # the links would outweigh the saving
        return 1, False
    return stack, field.shape[0] != stack and field.shape[-1] == stack


def _guess_stack(field: Field) -> int:
    if not field.is_image or len(field.shape) < 3:
        return 1
    first, last = field.shape[0], field.shape[-1]
    if len(field.shape) > 3:
        return first if first < 16 else 1
    if first >= 16:
        return last if last == 4 else 1
    return first // 3 if first % 3 == 0 else first  # three planes are a colour image


def _frame_shape(field: Field, geometry: Geometry) -> tuple[int, ...]:
    if geometry.stack == 1:
        return field.shape
    if geometry.last_axis:
        return field.shape[:-1]
    planes = field.shape[0] // geometry.stack
    return field.shape[1:] if planes == 1 else (planes, *field.shape[1:])


def _folder_name(field: Field, number: int) -> str:
    """The number keeps names apart whatever the keys hold; the rest is for people."""
    if len(field.path) == 1:
        return field.group
    words = re.sub("[^a-z0-9]+", "_", "_".join(map(str, field.path[1:])).lower())
    return f"{field.group}-{number}-{words[:40]}"


def _check(field: Field, geometry: Geometry, step_rows: int) -> None:
    """Kernels compute addresses from these numbers, so none is taken from a file on trust."""
    powers = (step_rows, geometry.rows, geometry.lease, geometry.block)
    sound = (
        all(type(power) is int and 0 < power <= 1 << 24 and power == _power_below(power) for power in powers)
        and type(geometry.stack) is int
        and geometry.stack > 0
        and type(geometry.framed) is type(geometry.last_axis) is bool
        and geometry.codec in CODECS
        and geometry.lease <= geometry.block <= geometry.rows
        and (geometry.stack == 1 or field.group == "obs")
        and math.prod(_frame_shape(field, geometry)) * geometry.stack == math.prod(field.shape)
        and field.size // geometry.stack * geometry.block <= max(field.size, 1 << 24)
        and field.size // geometry.stack * geometry.rows <= max(32 * field.size, 1 << 28)
        and (geometry.rows > geometry.margin if geometry.framed else geometry == Geometry(geometry.rows))
        and (geometry.framed or field.group != "obs")
        and not (geometry.framed and field.group == "reward")
    )
    if not sound:
        raise SchemaError(f"{field.name} cannot be laid out as {geometry}")


def _power_below(number: int) -> int:
    """The largest power of two that does not exceed `number`, and at least 1."""
    return 1 << max(0, number.bit_length() - 1)
