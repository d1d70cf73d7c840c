"""Chooses the layout of a new store. The store keeps the result, so the constants here can change freely."""

from dataclasses import replace

from mmreplay.errors import SchemaError
from mmreplay.layout.columns import Geometry, Layout, power_below
from mmreplay.schema.fields import Field, Schema

MAX_ROWS = 1 << 20  # in any file
BLOCK_FRAMES = 8  # more would compress better and read slower
_BLOCK_BYTES = 256 << 10
_VECTOR_BLOCK_BYTES = 4 << 10
_FILE_BYTES = 32 << 20


def plan(schema: Schema, capacity: int | None, frame_stack: int | None, compression: str) -> Layout:
    """The layout for a new store. `capacity` is that of one partition."""
    stacks = [_stack(field, frame_stack) for field in schema.fields]
    if frame_stack and frame_stack > 1 and not any(_can_split(f, frame_stack) for f in schema.fields):
        raise SchemaError(f"frame_stack={frame_stack} fits no axis of any observation field")
    # A file is freed whole, so it holds a small part of the capacity.
    most = min(MAX_ROWS, max(256, power_below(capacity // 8))) if capacity else MAX_ROWS
    # The last file of each column takes its full size, so it is smaller where frames are compressed.
    usual = 1 << 14 if any(field.is_image for field in schema.fields) else 1 << 16
    step_rows = min(most, max(usual, power_below((capacity or 0) // 256)))
    geometries = []
    for field, (stack, last_axis) in zip(schema.fields, stacks, strict=True):
        frame = field.size // stack
        rows = min(step_rows, power_below(_FILE_BYTES // frame))
        if field.group != "obs" and (field.group == "reward" or not _is_bulky(field)):
            geometries.append(Geometry(rows))
            continue
        lease = min(BLOCK_FRAMES, power_below(_BLOCK_BYTES // frame)) if field.is_image else 1
        geometry = Geometry(rows, True, stack, last_axis, lease, codec=_codec(field, compression))
        rows = max(rows, 2 * power_below(geometry.margin))
        block = lease if field.is_image else min(rows, power_below(_VECTOR_BLOCK_BYTES // frame))
        geometries.append(replace(geometry, rows=rows, block=block))
    return Layout(schema, step_rows, geometries)


def with_compression(layout: Layout, compression: str) -> Layout:
    """The same rows at the same addresses, in other codecs."""
    geometries = [
        replace(p.geometry, codec=_codec(p.field, compression)) if p.geometry.framed else p.geometry
        for p in layout.placements
    ]
    return Layout(layout.schema, layout.step_rows, geometries, layout.revision)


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
    """How many frames an image seems to hold. A wrong guess costs only space."""
    if not field.is_image or len(field.shape) < 3:
        return 1
    first, last = field.shape[0], field.shape[-1]
    if len(field.shape) > 3:
        return first if first < 16 else 1
    if first >= 16:
        return last if last == 4 else 1
    return first // 3 if first % 3 == 0 else first  # three planes are a colour image
