"""Reads our own exports by their description, so that no space, role or ending is guessed.

A file that was changed since goes to the usual reader of its format.
"""

import contextlib
import itertools
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from mmreplay.formats.own import exported_minari
from mmreplay.formats.own.exported_arrays import OPENERS, Array, Arrays
from mmreplay.formats.reading import check_size, row_bytes, slices
from mmreplay.formats.source import Source, Steps
from mmreplay.formats.writers.to_columns import FLAGS
from mmreplay.formats.writers.to_flat import summed
from mmreplay.schema import spaces, trees
from mmreplay.schema.fields import GROUPS, FieldPath, Schema
from mmreplay.schema.trees import Batch

About = dict[str, Any]  # as `to_columns.description` makes it


@contextlib.contextmanager
def read(format: str, path: Path, usual: Callable[..., Any], options: dict[str, Any]) -> Iterator[Source]:
    """`usual` is the format's reader. Options are meant for that, so with any it does the reading."""
    about: About = {}
    is_unchanged = False
    if format in OPENERS and not (options and format != "diffusion-policy"):
        with OPENERS[format](path) as (text, arrays):
            about = json.loads(text) if text else {}
            is_unchanged = bool(about) and not options and fits(about, arrays) and _has_sums(about, arrays)
            is_unchanged = is_unchanged and is_in_order(about, arrays)
    if is_unchanged:
        with OPENERS[format](path) as (_, arrays):
            yield source(about, arrays)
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
        if field is None:
            is_alike = len(array.shape) == 1 and array.dtype == (
                np.int64 if path[0] in ("episode", "t") else bool
            )
        else:
            is_alike = (
                array.is_text
                if field.is_text
                else (array.shape[1:], array.dtype) == (field.shape, field.dtype)
            )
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


def is_in_order(about: About, arrays: Arrays) -> bool:
    """Whether the rows rise by `episode`, and then by `t`."""
    names, before = _paths(about), np.array([[np.iinfo(np.int64).min], [0]])
    for rows in slices(arrays[names["t",]].shape[0], 0):
        keys = np.hstack(
            [before, [arrays[names[key,]].take(rows.stop - rows.start) for key in ("episode", "t")]]
        )
        is_above, is_equal = keys[:, 1:] > keys[:, :-1], keys[:, 1:] == keys[:, :-1]
        if not (is_above[0] | (is_equal[0] & is_above[1])).all():
            return False
        before = keys[:, -1:]
    return True


def source(about: About, arrays: Arrays) -> Source:
    check_size("one step", size := sum(field.size for field in Schema(about["spaces"]).fields))
    nest = {group: spaces.build(about["spaces"][group]) for group in GROUPS}
    obs, action, reward, extras = nest.values()
    total = arrays[_paths(about)["t",]].shape[0]
    steps = _steps(_batches(about, arrays, total, 2 * size), nest)
    return Source(obs, action, reward, steps, extras, total, about["frame_stack"], about["info"])


def _batches(about: About, arrays: Arrays, total: int, size: int) -> Iterator[dict[FieldPath, np.ndarray]]:
    """The values by their paths, with `next_obs` and `is_end`, which take a look at the following row."""
    names, finals = _paths(about), set(about.get("finals", ()))
    takers = {path: arrays[name].take for path, name in names.items() if name not in finals}
    ahead = {path: take(1) for path, take in takers.items() if total and path[0] in ("obs", "episode", "t")}
    for rows in slices(total, size):
        count, is_final = rows.stop - rows.start, rows.stop == total
        batch = {path: take(count) for path, take in takers.items() if path not in ahead}
        following = {}
        for path, first in ahead.items():
            more = [takers[path](count - is_final)] if count > is_final else []
            both = np.concatenate([first, *more, *[first] * is_final])
            batch[path], following[path], ahead[path] = both[:-1], both[1:], both[-1:]
        is_end = (following["episode",] != batch["episode",]) | (following["t",] != batch["t",] + 1)
        is_end[-1] |= is_final
        for path, values in following.items():
            if path[0] == "obs" and (later := ("next_obs", *path[1:])) not in batch:
                batch[later] = values.copy()
                if later in names and is_end.any():
                    batch[later][is_end] = arrays[names[later]].take(int(is_end.sum()))
        yield batch | {("is_end",): is_end}


def _steps(batches: Iterator[dict[FieldPath, np.ndarray]], nest: Batch) -> Iterator[Steps]:
    nest = {**nest, "next_obs": nest["obs"], **dict.fromkeys(FLAGS, True)}
    begins = np.ones(1, bool)
    for batch in batches:
        leaves = iter([batch[path] for path, _ in trees.items(nest)])
        values = trees.map(lambda _, leaves=leaves: next(leaves), nest)
        begins = np.concatenate([begins[-1:], batch["is_end",]])
        is_late, is_cut = begins[:-1] & (batch["t",] > 0), batch["is_end",] & ~batch["is_last",]
        for start, end in itertools.pairwise(
            sorted({0, len(is_cut), *(np.flatnonzero(is_cut) + 1).tolist()})
        ):
            yield Steps(
                **trees.take(values, slice(start, end)),
                is_cut=bool(is_cut[end - 1]),
                infos={row: {"has_start": False} for row in np.flatnonzero(is_late[start:end]).tolist()},
            )
