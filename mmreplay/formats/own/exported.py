"""Reads our own exports by their description, so that no space, role or ending is guessed.

A file that was changed since goes to the usual reader of its format.
"""

import contextlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from mmreplay.formats.choice import Choice
from mmreplay.formats.columns import FLAGS, filled
from mmreplay.formats.own import exported_minari
from mmreplay.formats.own.exported_arrays import OPENERS, Array, Arrays
from mmreplay.formats.reading import check_size, row_bytes, slices
from mmreplay.formats.sorted_steps import Unsorted, as_steps, following, with_edges, without_start
from mmreplay.formats.source import Source, Steps
from mmreplay.formats.writers.flat import summed
from mmreplay.schema import spaces, trees
from mmreplay.schema.fields import GROUPS, FieldPath, Schema
from mmreplay.schema.trees import Batch

About = dict[str, Any]  # as `writers.common.description` makes it


@contextlib.contextmanager
def read(
    format: str, path: Path, usual: Callable[..., Any], options: dict[str, Any], choice: Choice
) -> Iterator[Source]:
    """`usual` is the format's reader. Options are meant for that, so with any it does the reading."""
    about: About = {}
    is_unchanged = False
    if format in OPENERS and not (options and format != "diffusion-policy"):
        with OPENERS[format](path) as (text, arrays):
            about = json.loads(text) if text else {}
            is_unchanged = bool(about) and not options and fits(about, arrays) and _has_sums(about, arrays)
            is_unchanged = is_unchanged and _is_sorted(about, arrays)
    if is_unchanged:
        with OPENERS[format](path) as (_, arrays):
            yield source(about, arrays, choice)
        return
    if about and format == "diffusion-policy":  # its reader would take the extras for observations
        obs = [name.removeprefix("data/") for name, at in about["columns"].items() if at[0] == "obs"]
        options = {**options, "columns": {"obs": obs, **(options.get("columns") or {})}}
    with usual(path, **options) as found:
        if about and not options.keys() - {"columns"}:
            found.notes.append(
                "read it as any file of its format, since it or its roles differ from its export"
            )
        yield exported_minari.restored(found) if format == "minari" else found


def _paths(about: About) -> dict[FieldPath, str]:
    return {tuple(path): name for name, path in about["columns"].items()}


def fits(about: About, arrays: Arrays) -> bool:
    if arrays.keys() != {*about["columns"], *about.get("checksums", ())}:
        return False
    names = _paths(about)
    rows = arrays[names["t",]].shape[:1]
    forms = {field.path: field for field in Schema(about["spaces"]).fields}
    for path, name in names.items():
        array, field = arrays[name], forms.get(("obs", *path[1:]) if path[0] == "next_obs" else path)
        form = (
            (field.shape, field.dtype) if field else ((), np.int64 if path[0] in ("episode", "t") else bool)
        )
        is_alike = array.is_text if field and field.is_text else (array.shape[1:], array.dtype) == form
        if not is_alike or (array.shape[:1] != rows and name not in about.get("finals", ())):
            return False
    return True


def blocks(name: str, array: Array) -> Iterator[np.ndarray]:
    for rows in slices(array.shape[0], row_bytes(name, array.shape[1:], array.dtype)):
        yield array.take(rows.stop - rows.start)


def _has_sums(about: About, arrays: Arrays) -> bool:
    for name, expected in about.get("checksums", {}).items():
        found = 0
        for block in blocks(name, arrays[name]):
            found = summed(block, found)
        if found != expected:
            return False
    return True


def _is_sorted(about: About, arrays: Arrays) -> bool:
    try:
        for _ in with_edges(_batches(about, arrays, {"episode": True, "t": True}, 0)):
            pass
    except Unsorted:
        return False
    return True


def source(about: About, arrays: Arrays, choice: Choice) -> Source:
    check_size("one step", size := sum(field.size for field in Schema(about["spaces"]).fields))
    nest = {group: spaces.build(about["spaces"][group]) for group in GROUPS}
    nest = choice.pruned(nest)
    obs, action, reward, extras = nest.values()
    total, steps = arrays[_paths(about)["t",]].shape[0], _steps(about, arrays, nest, 2 * size)
    return Source(
        obs, action, reward, steps, extras, total, about["frame_stack"], about["info"], is_export=True
    )


def _batches(about: About, arrays: Arrays, nest: Batch, size: int) -> Iterator[Batch]:
    names = _paths(about)
    for rows in slices(arrays[names["t",]].shape[0], size):
        values = {path: arrays[names[path]].take(rows.stop - rows.start) for path, _ in trees.items(nest)}
        yield filled(nest, values)


def _steps(about: About, arrays: Arrays, nest: Batch, size: int) -> Iterator[Steps]:
    """The flat layouts may lack `next_obs`. It is then the next `obs`, or at an end one of the `finals`."""
    names, finals = _paths(about), about.get("finals", ())
    nest = {**nest, **dict.fromkeys(("episode", "t", *FLAGS), True)}
    if not finals and any(path[0] == "next_obs" for path in names):
        nest["next_obs"] = nest["obs"]
    for batch, later in with_edges(_batches(about, arrays, nest, size)):
        if "next_obs" not in batch:
            batch["next_obs"] = trees.map(following, batch["obs"], later["obs"])
        if finals and (ends := np.count_nonzero(batch["is_end"])):
            for path, values in trees.items(batch["next_obs"], ("next_obs",)):
                values[batch["is_end"]] = arrays[names[path]].take(int(ends))
        late = np.flatnonzero(batch["is_start"] & (batch["t"] > 0)).tolist()
        yield from as_steps(batch, dict.fromkeys(late, without_start({})))
