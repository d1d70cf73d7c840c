"""An npz export that has no description, as after `numpy.savez`. Its names still give the roles."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mmreplay.errors import DatasetError
from mmreplay.formats.containers import npy
from mmreplay.formats.named.roles import Texts
from mmreplay.formats.own import exported
from mmreplay.formats.own.exported_arrays import OPENERS, Arrays
from mmreplay.formats.reading import box
from mmreplay.formats.source import Source
from mmreplay.formats.tables.table_names import listing
from mmreplay.formats.writers.to_columns import FLAGS, nested_spaces, table_for
from mmreplay.schema import spaces
from mmreplay.schema.fields import GROUPS


def matches(path: Path) -> bool:
    return {"episode", "t", *FLAGS} <= npy.zip_keys(path)


@contextlib.contextmanager
def read(path: Path) -> Iterator[Source]:
    with OPENERS["npz"](path) as (_, arrays):
        nest = {group: _space(group, arrays) for group in GROUPS}
        if nest["obs"] is None:
            raise DatasetError("it has no array obs")
        about = {
            "spaces": {
                group: None if each is None else spaces.describe(each, group) for group, each in nest.items()
            },
            "columns": {column.name: column.path for column in table_for({**nest, "next_obs": nest["obs"]})},
            "frame_stack": None,
            "info": {},
        }
        if odd := sorted(arrays.keys() ^ about["columns"].keys()):  # type: ignore[attr-defined]
            raise DatasetError(f"it differs from an npz export in {listing(odd)}; name an extra extras/NAME")
        if not exported.fits(about, arrays):
            raise DatasetError(
                "its arrays differ in their rows, or in their types from those of an npz export"
            )
        if not exported.is_in_order(about, arrays):
            raise DatasetError("its rows must be in the order of episode and t, each once")
    with OPENERS["npz"](path) as (_, arrays):
        yield exported.source(about, arrays)


def _space(group: str, arrays: Arrays) -> Any:
    leaves = {}
    for name, array in arrays.items():
        if name.partition("/")[0] != group:
            continue
        if array.is_text:
            texts = Texts()
            for each in arrays.keys() & {name, f"next_{name}"}:
                for block in exported.blocks(each, arrays[each]):
                    texts.see(0, block.tolist())
        leaves[name] = texts.space() if array.is_text else box(name, array.shape[1:], array.dtype)
    return nested_spaces(group, leaves) if leaves else None
