"""Chooses the layout of a new store. The store keeps the result, so the constants here can change freely."""

from dataclasses import replace

from mmreplay.errors import SchemaError
from mmreplay.layout import choices
from mmreplay.layout.choices import Compression, Table, is_bulky
from mmreplay.layout.codecs import COMPRESSIONS, KEPT, is_encoding
from mmreplay.layout.columns import Geometry, Layout, power_below
from mmreplay.layout.rows import GROUP_ROW_BYTES
from mmreplay.schema.fields import Field, Schema

MAX_ROWS = 1 << 20  # in any file
BLOCK_FRAMES = 8  # more would compress better and read slower
_BLOCK_BYTES = 256 << 10
_VECTOR_BLOCK_BYTES = 4 << 10
GROUP_BLOCK_BYTES = 16 << 10
WIDE_BYTES = 256  # of a row
_FILE_BYTES = 32 << 20


def plan(schema: Schema, capacity: int | None, frame_stack: int | None, compression: Compression) -> Layout:
    """The layout for a new store. `capacity` is that of one partition."""
    if not can_stack(schema, frame_stack):
        raise SchemaError(f"frame_stack={frame_stack} fits no axis of any observation field")
    chosen, usual = choices.by_field(schema.fields, compression), choices.usual(compression)
    has_groups = any(is_encoding(codec or "") for codec in chosen)
    step_rows = rows_of_steps(schema, capacity, has_groups)
    geometries = [
        _geometry(field, codec, usual, step_rows, capacity, frame_stack)
        for field, codec in zip(schema.fields, chosen, strict=True)
    ]
    if has_groups:
        geometries = [_narrowed(*pair, step_rows) for pair in zip(schema.fields, geometries, strict=True)]
    return Layout(schema, step_rows, geometries)


def _narrowed(field: Field, geometry: Geometry, step_rows: int) -> Geometry:
    """Beside encoded pictures, the unused end of a wide column's last file would be much of the store."""
    if geometry.codec != "none" or field.is_image:
        return geometry
    fewest = max(2 * power_below(geometry.margin), geometry.block)
    rows = max(fewest, power_below(step_rows * WIDE_BYTES // field.size))
    return replace(geometry, rows=min(geometry.rows, rows))


def rows_of_steps(schema: Schema, capacity: int | None, has_groups: bool) -> int:
    """The last file of each column takes its full size, so it is smaller where frames are compressed."""
    usual = 1 << 12 if has_groups else 1 << 14 if any(field.is_image for field in schema.fields) else 1 << 16
    return min(_most_steps(capacity), max(usual, power_below((capacity or 0) // 256)))


def file_rows(step_rows: int, row_bytes: int) -> int:
    return min(step_rows, power_below(_FILE_BYTES // row_bytes))


def _most_steps(capacity: int | None) -> int:
    """A file is freed whole, so it holds a small part of the capacity."""
    return min(MAX_ROWS, max(256, power_below(capacity // 8))) if capacity else MAX_ROWS


def _geometry(
    field: Field, codec: str | None, usual: str, step_rows: int, capacity: int | None, frame_stack: int | None
) -> Geometry:
    if codec and is_encoding(codec):
        return for_groups(field.size, codec, capacity)
    stack, last_axis = _stack(field, frame_stack)
    frame = field.size // stack
    rows = file_rows(step_rows, frame)
    if codec is None and field.group != "obs" and (field.group == "reward" or not is_bulky(field)):
        return Geometry(rows)
    lease = min(BLOCK_FRAMES, power_below(_BLOCK_BYTES // frame)) if field.is_image else 1
    geometry = _with_codec(Geometry(rows, True, stack, last_axis, lease), field, codec, usual)
    rows = max(rows, 2 * power_below(geometry.margin))
    block = lease if field.is_image else min(rows, power_below(_VECTOR_BLOCK_BYTES // frame))
    return replace(geometry, rows=rows, block=block)


def for_groups(size: int, encoding: str, capacity: int | None) -> Geometry:
    """A group may take a quarter of a file, which must suffice for a value that does not compress at all.

    LZ4 only squeezes headers and padding. What counts is that a sealed file has no empty blocks.
    """
    usual = min(_FILE_BYTES, _most_steps(capacity) * size // 8)
    rows = power_below(max(usual, 16 * size, 8 * GROUP_BLOCK_BYTES) // GROUP_ROW_BYTES)
    block = GROUP_BLOCK_BYTES // GROUP_ROW_BYTES
    return Geometry(rows, True, block=block, codec="lz4", encoding=encoding)


def most_group_bytes(size: int) -> int:
    """The largest group that a store without a capacity can keep, for values of this size."""
    return for_groups(size, KEPT, None).margin // 2 * GROUP_ROW_BYTES


def compression_of(layout: Layout, usual: str) -> Table:
    """The codecs that a store's fields have. `usual` is its manifest's."""
    return {"": usual} | {p.field.name: p.choice(usual) for p in layout.framed}


def described(layout: Layout, usual: str) -> Compression:
    """The shortest `compression` that gives a store its codecs. What an import kept needs no mention."""
    fields, own = layout.schema.fields, compression_of(layout, usual)
    kept = {name: codec for name, codec in own.items() if codec == KEPT}

    def differing(table: Table) -> Table:
        given = choices.carried_over(fields, kept, table)
        return {
            p.field.name: p.geometry.compression
            for p in layout.framed
            if _resolved(p.field, given.get(p.field.name), usual)
            != (p.geometry.compression, p.geometry.named)
        }

    for codec in (usual, *sorted(set(own.values()) - {KEPT, *COMPRESSIONS})):
        if not differing({"": codec}):
            return codec.removesuffix(":90")
    table = ({} if usual == "auto" else {"": usual}) | differing({"": usual})
    return {name: codec.removesuffix(":90") for name, codec in table.items()}


def with_compression(layout: Layout, table: Table, capacity: int | None, frame_stack: int | None) -> Layout:
    """The layout in other codecs. Rows keep their addresses, unless a field's encoding changes."""
    geometries = []
    for placement, codec in zip(
        layout.placements, choices.by_field(layout.schema.fields, table), strict=True
    ):
        field, geometry = placement.field, placement.geometry
        if not geometry.framed:
            if codec not in (None, "auto", "none"):
                raise SchemaError(f"{field.name} has a row for each step, so only `copy` can compress it")
        elif geometry.encoding != (codec if codec and is_encoding(codec) else ""):
            geometry = _geometry(field, codec, table[""], layout.step_rows, capacity, frame_stack)
        elif not geometry.encoding:
            geometry = _with_codec(geometry, field, codec, table[""])
        geometries.append(geometry)
    revision = layout.revision
    if revision and [own.encoding for own in geometries] != [p.geometry.encoding for p in layout.placements]:
        revision = replace(revision, unused=())  # `steps` is written anew, with other references
    return Layout(layout.schema, layout.step_rows, geometries, revision)


def _resolved(field: Field, codec: str | None, usual: str) -> tuple[str, bool]:
    """The codec that a choice comes to, and whether the store must remember that it was named."""
    if codec is None or codec == "auto":
        return "lz4" if is_bulky(field) else "none", False
    return codec, codec == "lz4" and usual == "auto" and field.is_image


def _with_codec(geometry: Geometry, field: Field, codec: str | None, usual: str) -> Geometry:
    codec, named = _resolved(field, codec, usual)
    return replace(geometry, codec=codec, named=named)


def can_stack(schema: Schema, frame_stack: int | None) -> bool:
    return not frame_stack or frame_stack == 1 or any(_can_split(f, frame_stack) for f in schema.fields)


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
    """How many frames an image seems to hold. A wrong guess costs only space."""
    if not field.is_image or len(field.shape) < 3:
        return 1
    first, last = field.shape[0], field.shape[-1]
    if len(field.shape) > 3:
        return first if first < 16 else 1
    if first >= 16:
        return last if last == 4 else 1
    return first // 3 if first % 3 == 0 else first  # three planes are a colour image
