"""The argument `compression`: which codec it chooses for each field."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from mmreplay.errors import SchemaError
from mmreplay.layout.codecs import COMPRESSIONS, KEPT, is_encoding
from mmreplay.schema import trees
from mmreplay.schema.fields import Field

Compression = str | Mapping[Any, str]  # a codec, or one for each of some paths
Table = dict[str, str]  # by a field's name or the start of it; "" is the start of all

_LEAST_BYTES = 64  # a smaller field loses by being compressed, since each step then needs a reference to it


def checked(compression: Any) -> Table:
    """Raises SchemaError."""
    table = {}
    for path, codec in compression.items() if isinstance(compression, Mapping) else [("", compression)]:
        is_known = isinstance(codec, str) and (codec in COMPRESSIONS or codec == "jpeg" or is_encoding(codec))
        if not is_known or not isinstance(path, str | tuple):
            raise SchemaError(
                f"compression must be one of {', '.join(map(repr, COMPRESSIONS))}, 'jpeg' and 'jpeg:1' to "
                f"'jpeg:100', or a dict from the fields' paths to those, not {compression!r:.200}"
            )
        table[path if isinstance(path, str) else trees.name(path)] = re.sub("^jpeg$", "jpeg:90", codec)
    return table


def usual(compression: Any) -> str:
    """The codec of the fields that get none of their own. It is what a manifest calls the compression."""
    codec = checked(compression).get("", "auto")
    return "auto" if is_encoding(codec) else codec


def is_bulky(field: Field) -> bool:
    return field.is_image or (field.is_text and field.size >= 256)


def _applies(name: str, codec: str, field: Field) -> bool:
    if field.group == "reward" or not (name in ("", field.name) or field.name.startswith(f"{name}/")):
        return False
    if is_encoding(codec):
        return field.is_image if codec == KEPT else field.is_picture and field.group != "action"
    is_wanted = name == field.name or (name != "" and field.size >= _LEAST_BYTES)
    return field.group == "obs" or is_bulky(field) or (is_wanted and codec not in ("auto", "none"))


def by_field(fields: Sequence[Field], compression: Any) -> list[str | None]:
    """Each field's codec, or None if none reaches it. The longest path that does counts."""
    chosen: list[str | None] = [None] * len(fields)
    for name, codec in sorted(checked(compression).items()):
        named = [f for f in fields if not name or f"{f.name}/".startswith(f"{name}/")]
        reached = [number for number, field in enumerate(fields) if _applies(name, codec, field)]
        if not named:
            names = ", ".join(field.name for field in fields)
            raise SchemaError(f"compression names {name!r}, but the fields are {names:.400}")
        if name and not reached and codec not in ("auto", "none"):
            why = "8-bit colour and grey images" if is_encoding(codec) else "larger fields, and to no reward"
            raise SchemaError(f"compression cannot be {codec!r} for {name}: that applies only to {why}")
        for number in reached:
            chosen[number] = codec
    return chosen


def carried_over(fields: Sequence[Field], had: Table, compression: Any) -> Table:
    """For values that come with codecs of their own, which stay unless `compression` chooses others.

    "auto" leaves encoded pictures as they are.
    """
    wanted = checked({} if compression is None else compression)
    table = {"": usual(wanted) if "" in wanted and not is_encoding(wanted[""]) else had.get("", "auto")}
    for field, codec in zip(fields, by_field(fields, wanted), strict=True):
        own = had.get(field.name)
        codec = own if codec is None or (codec == "auto" and is_encoding(own or "")) else codec
        if codec is not None and _applies(field.name, codec, field):
            table[field.name] = codec
    return table
