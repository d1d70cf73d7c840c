"""The layout of a store with other extras, or for another capacity."""

from dataclasses import replace

from mmreplay.errors import SchemaError
from mmreplay.layout import planning
from mmreplay.layout.columns import Geometry, Layout, Revision, power_below
from mmreplay.schema import spaces
from mmreplay.schema.fields import Description, Schema

_FEWEST_ROWS = 1 << 16  # files with as many suit any capacity
_MOST_FILES = 32_000  # two thirds of a process's MOST_MAPS, which leaves room for updates and other stores
_MOST_SCALE = 8


def with_extras(layout: Layout, added: Description) -> Layout:
    """With the members of a Dict. An equal one may be there already, so that a script can run again."""
    members = _members(layout)
    for name, space in added["members"]:
        if name in members and (difference := spaces.difference(members[name], space, f"extras/{name}")):
            raise SchemaError(f"{difference}; drop it first")
    new = {name: space for name, space in added["members"] if name not in members}
    return _revised(layout, members | new, (*layout.schema.optional, *new)) if new else layout


def without_extras(layout: Layout, names: list[str]) -> Layout:
    members = _members(layout)
    for name in names:
        if name not in members:
            raise SchemaError(f"there is no extra {name!r}; there are {list(members) or 'none'!s:.400}")
    kept = {name: space for name, space in members.items() if name not in names}
    return _revised(layout, kept, tuple(n for n in layout.schema.optional if n in kept)) if names else layout


def _members(layout: Layout) -> dict[str, Description]:
    extras = layout.schema.spaces["extras"]
    return dict(extras["members"]) if extras else {}


def _revised(layout: Layout, members: dict[str, Description], optional: tuple[str, ...]) -> Layout:
    """The rows of `steps` stay as they are. So they have no room to refer to a new field's frames."""
    extras = {"type": "Dict", "members": [list(member) for member in members.items()]} if members else None
    schema = Schema({**layout.schema.spaces, "extras": extras}, optional)
    old = {placement.field.path: placement for placement in layout.placements}
    geometries = [
        old.pop(field.path).geometry
        if field.path in old
        else Geometry(planning.file_rows(layout.step_rows, field.size))
        for field in schema.fields
    ]
    revision = layout.revision or Revision(layout.schema.spaces["extras"])
    unused = [
        o
        for p in old.values()
        if p.geometry.framed
        for o in range(p.reference, p.reference + p.reference_bytes, 8)
    ]
    return Layout(schema, layout.step_rows, geometries, replace(revision, unused=(*revision.unused, *unused)))


def for_capacity(layout: Layout, capacity: int | None) -> Layout:
    """With larger files if a partition of this capacity would have far too many. The store is small then."""
    step_rows = planning.rows_of_steps(layout.schema, capacity, bool(layout.encoded))
    if layout.step_rows >= _FEWEST_ROWS or step_rows < 4 * layout.step_rows:
        return layout
    return _with_larger_files(layout, step_rows, 1, capacity)


def with_few_files(layout: Layout, capacity: int | None, partitions: int) -> Layout:
    """For a new store: with files large enough that a reader can have them all mapped, if that can be."""
    step_rows, scale = layout.step_rows, 1
    while capacity and scale < _MOST_SCALE:
        if partitions * sum(capacity // column.rows + 2 for column in layout.columns) <= _MOST_FILES:
            break
        scale *= 2
        layout = _with_larger_files(
            layout,
            max(step_rows, min(step_rows * scale, power_below(capacity), planning.MAX_ROWS)),
            scale,
            capacity,
        )
    return layout


def _with_larger_files(layout: Layout, step_rows: int, scale: int, capacity: int | None) -> Layout:
    """A file may have `scale` times the usual bytes."""
    geometries = []
    for placement in layout.placements:
        geometry, row_bytes = placement.geometry, layout.columns[placement.column].row_bytes
        rows = min(step_rows, scale * planning.file_rows(step_rows, row_bytes))
        if geometry.encoding:
            rows = planning.for_groups(placement.field.size, geometry.encoding, capacity).rows
        geometries.append(replace(geometry, rows=max(geometry.rows, rows)))
    return Layout(layout.schema, step_rows, geometries, layout.revision)
