"""Diffusion policy's flat Zarr layout. That project pins zarr 2, so this is Zarr v2."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import numcodecs
import numpy as np
import zarr

from mmreplay.errors import DatasetError
from mmreplay.formats.columns import FLAG, OWN, Column, checked, columns
from mmreplay.formats.stored import Stored
from mmreplay.formats.writers import flat
from mmreplay.formats.writers.common import note_infos
from mmreplay.formats.writing import Progress
from mmreplay.schema.fields import FieldPath
from mmreplay.schema.spaces import unbounded


def write(stored: Stored, draft: Path, dest: Path, progress: Progress) -> None:
    if dest.suffix.lower() == ".zip":
        raise DatasetError(f"it makes a folder, which readers would take for a zip file if named {dest.name}")
    nest = {key: space for key, space in stored.spaces.items() if key != "next_obs"}
    nest |= {flag: FLAG for flag in ("terminated", "truncated") if stored.count(flag)}
    chosen = columns(nest, _short_name)
    if len({column.name for column in chosen}) < len(chosen):
        chosen = columns(nest, _full_name)
    chosen, runs = [replace(c, name=f"data/{c.name}") for c in checked(chosen)], stored.runs
    root = zarr.open_group(draft, mode="w-", zarr_format=2)
    for name in ("data", "meta", OWN):
        root.create_group(name)
    about = flat.write(stored, chosen, OWN, lambda column, rows: _create(root, column, rows), progress)
    column, ends = Column("meta/episode_ends", (), unbounded((), np.int64)), np.cumsum(runs["length"])
    _create(root, column, len(runs))(0, ends)
    about["checksums"][column.name] = flat.summed(ends)
    root[OWN].attrs[OWN] = json.dumps(about)
    stored.note(
        runs["has_next_obs"].sum(),
        "the final observation[|s] of {} [episode lies|episodes lie] aside, where only mmreplay looks",
    )
    stored.note(
        (~runs["is_last"]).sum(),
        "episode_ends also counts {} [episode that was|episodes that were] cut or open",
    )
    note_infos(stored)


def _short_name(path: FieldPath) -> str:
    """The layout's observations go by their own names, such as `img` and `state`."""
    is_named = path[0] in ("obs", "extras") and len(path) > 1 and isinstance(path[1], str)
    name = _full_name(path[1:]) if is_named else ""
    return name if name[:1].isalnum() else _full_name(path)  # Zarr's own files start with a dot


def _full_name(path: FieldPath) -> str:
    """Its reader takes no groups inside `data`."""
    return ".".join(map(str, path)).replace("/", ".").replace("\\", ".")


def _create(group: Any, column: Column, rows: int) -> flat.Put:
    array = group.create_array(
        column.name,
        shape=(rows, *column.shape),
        dtype=column.dtype,
        chunks=column.chunks(rows),
        compressors=numcodecs.Blosc("lz4"),
        config={"write_empty_chunks": True},  # or a lost file could not be told from zeros
    )

    def put(start: int, values: np.ndarray) -> None:
        array[start : start + len(values)] = column.fixed(values)

    return put
