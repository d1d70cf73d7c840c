"""The columns of a store, and where in them each field lies."""

import math
import re
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from mmreplay.errors import SchemaError
from mmreplay.layout import codecs
from mmreplay.layout.rows import GROUP_REFERENCE, GROUP_ROW_BYTES, PRIORITY, REFERENCES
from mmreplay.schema.fields import Description, Field, Schema

# What one checksum covers at most, and so what one flipped bit costs.
_SPAN_BYTES, _SPAN_ROWS = 64 << 10, 1024
_UNWRITTEN = {"encoding": "", "named": False}  # what a field has where its entry in the manifest is silent


@dataclass(frozen=True)
class Kind:
    """The part that a column plays. Commits, recovery, checks and checkpoints go by these properties."""

    name: str
    is_by_step: bool = True  # a row's number is its step's
    is_final: bool = True  # a row never changes once it is written, so it gets a checksum
    is_vital: bool = True  # a step is lost with its rows; the other kinds can be made anew
    feature: str | None = None  # what a release must know to open a store with such a column


KINDS = {
    kind.name: kind
    for kind in (
        Kind("steps"),
        Kind("next", is_final=False, is_vital=False),
        Kind("priority", is_vital=False),
        Kind("values"),
        Kind("frames", is_by_step=False),
        Kind("links", is_by_step=False),
        Kind("groups", is_by_step=False, feature="groups"),
    )
}

# The features that a store comes to need after it was created.
CHANGED_EXTRAS, DELETIONS, UPDATES, REACH = "changed-extras", "deletions", "updates", "reach"


def known_features() -> set[str]:
    features = [kind.feature for kind in KINDS.values()] + [codec.feature for codec in codecs.TABLE.values()]
    return {CHANGED_EXTRAS, DELETIONS, UPDATES, REACH, *filter(None, features)}


@dataclass(frozen=True)
class Column:
    """One Zarr array of a partition."""

    name: str
    kind: Kind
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
        return min(self.rows, _SPAN_ROWS, power_below(_SPAN_BYTES // self.row_bytes))

    @property
    def is_compressed(self) -> bool:
        return self.codec != "none"

    def key(self, chunk: int) -> str:
        """The name that Zarr expects of a chunk's file."""
        return f"c.{chunk}" + ".0" * len(self.shape)

    def plain_key(self, chunk: int) -> str:
        """The file that takes a chunk's rows as they come. If it is sealed later, Zarr must not see it."""
        return f"raw.{chunk}" if self.is_compressed else self.key(chunk)

    def chunks(self, first: int, end: int) -> range:
        """The chunks that hold the rows from `first` to `end`."""
        return range(first // self.rows, -(-end // self.rows))


@dataclass(frozen=True)
class Geometry:
    """How one field is stored, as `planning` chose it."""

    rows: int
    framed: bool = False  # its rows are frames that steps refer to; otherwise each step has one row
    stack: int = 1  # frames in a value
    last_axis: bool = False  # the frames of a stack are interleaved
    lease: int = 1  # rows that a stream takes at once, so that a block holds one stream's frames
    block: int = 1
    codec: str = "none"
    encoding: str = ""  # if there is one, the rows are bytes of groups; see `codecs.is_encoding`
    named: bool = False  # pictures for which LZ4 was asked by name, though the store has "auto"

    @property
    def margin(self) -> int:
        """The most rows that one step can take: whole leases or groups for both `obs` and `next_obs`."""
        return self.rows // 2 if self.encoding else 2 * -(-self.stack // self.lease) * self.lease

    @property
    def compression(self) -> str:
        """As users name it."""
        return self.encoding or self.codec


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
        """Whether `next_obs` has this field too."""
        return self.field.group == "obs"

    def choice(self, usual: str) -> str:
        """Its codec, or "auto" for pictures that get LZ4 only where it pays. `usual` is the manifest's."""
        codec = self.geometry.compression
        is_open = usual == "auto" and self.field.is_image and codec == "lz4" and not self.geometry.named
        return "auto" if is_open else codec

    @property
    def reference_bytes(self) -> int:
        """What it takes of a row of `steps`."""
        if self.geometry.encoding:
            return GROUP_REFERENCE * (1 + self.is_paired)
        return 8 + 4 * self.is_paired if self.geometry.framed else 0


@dataclass(frozen=True)
class Revision:
    """What a store must remember once extras were added or dropped."""

    created: Description | None  # its extras at first, with which `create` still resumes it
    unused: tuple[int, ...] = ()  # where the rows of `steps` referred to the frames of dropped extras


class Layout:
    """The columns that each partition has, and a placement for each field."""

    def __init__(
        self, schema: Schema, step_rows: int, geometries: list[Geometry], revision: Revision | None = None
    ) -> None:
        self.schema, self.step_rows, self.revision = schema, step_rows, revision
        self.placements: list[Placement] = []
        payload: list[Column] = []
        offset = REFERENCES
        for number, (field, geometry) in enumerate(zip(schema.fields, geometries, strict=True)):
            _check(field, geometry, step_rows)
            name, column, link = _folder_name(field, number), PRIORITY + 1 + len(payload), -1
            payload.append(_column(name, field, geometry))
            if geometry.stack > 1:
                link, rows = column + 1, max(step_rows // 2, geometry.rows // geometry.lease)
                payload.append(Column(f"{name}-link", KINDS["links"], np.dtype("int64"), (), rows))
            self.placements.append(
                Placement(field, geometry, column, link, offset if geometry.framed else -1)
            )
            offset += self.placements[-1].reference_bytes
            while revision and offset in revision.unused:
                offset += 8
        self.framed = [placement for placement in self.placements if placement.geometry.framed]
        self.encoded = [placement for placement in self.framed if placement.geometry.encoding]
        self.columns = [
            Column("steps", KINDS["steps"], np.dtype("uint32"), (offset // 4,), step_rows),
            Column("next", KINDS["next"], np.dtype("int32"), (), step_rows),
            Column("priority", KINDS["priority"], np.dtype("float64"), (), step_rows),
            *payload,
        ]

    @property
    def features(self) -> list[str]:
        """What a release must know to open this store. One that uses nothing new needs none."""
        used = [codecs.TABLE[column.codec] for column in self.columns if column.is_compressed]
        features = [column.kind.feature for column in self.columns] + [codec.feature for codec in used]
        return sorted(set(filter(None, [*features, CHANGED_EXTRAS if self.revision else None])))

    def to_json(self) -> dict[str, Any]:
        fields = [
            {"path": list(p.field.path), "array": self.columns[p.column].name, **_entries(p.geometry)}
            for p in self.placements
        ]
        document = {"spaces": self.schema.spaces, "step_rows": self.step_rows, "fields": fields}
        if self.revision:
            document["revision"] = {**asdict(self.revision), "optional": self.schema.optional}
        return document

    @classmethod
    def from_json(cls, document: dict[str, Any]) -> "Layout":
        names = Geometry.__dataclass_fields__
        geometries = [Geometry(**{n: (_UNWRITTEN | field)[n] for n in names}) for field in document["fields"]]
        changed = document.get("revision")
        schema = Schema(document["spaces"], tuple(changed["optional"]) if changed else ())
        revision = Revision(changed["created"], tuple(changed["unused"])) if changed else None
        return cls(schema, document["step_rows"], geometries, revision)


def _entries(geometry: Geometry) -> dict[str, Any]:
    return {
        name: value for name, value in asdict(geometry).items() if (name, value) not in _UNWRITTEN.items()
    }


def _column(name: str, field: Field, geometry: Geometry) -> Column:
    sizes = geometry.rows, geometry.codec, geometry.block
    if geometry.encoding:
        return Column(name, KINDS["groups"], np.dtype("uint8"), (GROUP_ROW_BYTES,), *sizes)
    kind = KINDS["frames" if geometry.framed else "values"]
    return Column(name, kind, field.dtype, _frame_shape(field, geometry), *sizes)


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
        all(type(power) is int and 0 < power <= 1 << 24 and power == power_below(power) for power in powers)
        and type(geometry.stack) is int
        and geometry.stack > 0
        and type(geometry.framed) is type(geometry.last_axis) is type(geometry.named) is bool
        and geometry.codec in ("none", *codecs.TABLE)
        and geometry.lease <= geometry.block <= geometry.rows
        and (geometry.stack == 1 or field.group == "obs")
        and math.prod(_frame_shape(field, geometry)) * geometry.stack == math.prod(field.shape)
        and _column("", field, geometry).row_bytes * geometry.block <= max(field.size, 1 << 24)
        and _column("", field, geometry).file_bytes <= max(32 * field.size, 1 << 28)
        and (geometry.encoding == "" or _can_hold_groups(field, geometry))
        and (geometry.rows > geometry.margin if geometry.framed else geometry == Geometry(geometry.rows))
        and (geometry.framed or field.group != "obs")
        and not (geometry.framed and field.group == "reward")
    )
    if not sound:
        raise SchemaError(f"{field.name} cannot be laid out as {geometry}")


def _can_hold_groups(field: Field, geometry: Geometry) -> bool:
    return (
        isinstance(geometry.encoding, str)
        and codecs.is_encoding(geometry.encoding)
        and (field.is_picture or geometry.encoding == codecs.KEPT)
        and geometry.stack == geometry.lease == 1
        and geometry.codec != "none"
    )


def power_below(number: int) -> int:
    """The largest power of two that does not exceed `number`, and at least 1."""
    return 1 << max(0, number.bit_length() - 1)
