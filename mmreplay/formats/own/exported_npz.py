"""An npz export that has no description, as after `numpy.savez`. Its names still give the roles."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mmreplay.errors import DatasetError
from mmreplay.formats.choice import Choice
from mmreplay.formats.columns import FLAGS, spaces_by_name, step_columns
from mmreplay.formats.containers import npy
from mmreplay.formats.named.roles import Texts
from mmreplay.formats.own import exported
from mmreplay.formats.own.exported_arrays import OPENERS, Arrays
from mmreplay.formats.reading import box
from mmreplay.formats.source import Source
from mmreplay.formats.tables.table_names import listing
from mmreplay.schema import spaces


def matches(path: Path) -> bool:
    return {"episode", "t", *FLAGS} <= npy.zip_keys(path)


@contextlib.contextmanager
def read(path: Path, *, choice: Choice) -> Iterator[Source]:
    with OPENERS["npz"](path) as (_, arrays):
        nest = spaces_by_name(arrays, lambda name: _space(name, arrays))
        if nest["obs"] is None:
            raise DatasetError("it has no array obs")
        about = {
            "spaces": {
                group: None if each is None else spaces.describe(each, group) for group, each in nest.items()
            },
            "columns": {
                column.name: column.path for column in step_columns({**nest, "next_obs": nest["obs"]})
            },
            "frame_stack": None,
            "info": {},
        }
        if odd := sorted(arrays.keys() ^ about["columns"].keys()):  # type: ignore[attr-defined]
            raise DatasetError(f"it differs from an npz export in {listing(odd)}; name an extra extras/NAME")
        if not exported.fits(about, arrays):
            raise DatasetError(
                "its arrays differ in their rows, or in their types from those of an npz export"
            )
    with OPENERS["npz"](path) as (_, arrays):
        yield exported.source(about, arrays, choice)


def _space(name: str, arrays: Arrays) -> Any:
    if not arrays[name].is_text:
        return box(name, arrays[name].shape[1:], arrays[name].dtype)
    texts = Texts()
    for each in arrays.keys() & {name, f"next_{name}"}:
        for block in exported.blocks(each, arrays[each]):
            texts.see(0, block.tolist())
    return texts.space()
