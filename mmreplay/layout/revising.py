"""The layout of a store after its extras or its capacity have changed."""

from dataclasses import replace

from mmreplay.errors import SchemaError
from mmreplay.layout import planning
from mmreplay.layout.columns import Geometry, Layout, Revision
from mmreplay.schema import spaces
from mmreplay.schema.fields import Description, Schema

_FEWEST_ROWS = 1 << 16  # files with as many suit any capacity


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
    geometries = [
        replace(
            p.geometry,
            rows=max(p.geometry.rows, planning.file_rows(step_rows, layout.columns[p.column].row_bytes)),
        )
        for p in layout.placements
    ]
    return Layout(layout.schema, step_rows, geometries, layout.revision)
