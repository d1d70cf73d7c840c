"""A Minari dataset in HDF5: a group for each episode, with one more observation than it has steps."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from mmreplay import trees
from mmreplay.errors import DatasetError
from mmreplay.formats import to_hdf5, to_minari_metadata
from mmreplay.formats.stored import Stored
from mmreplay.formats.to_columns import FLAG, Column, checked, columns, need
from mmreplay.formats.writing import Progress
from mmreplay.optional import require
from mmreplay.sampling.plan import Batch
from mmreplay.schema import FieldPath

_NAMES = {
    "obs": "observations",
    "action": "actions",
    "reward": "rewards",
    "terminated": "terminations",
    "truncated": "truncations",
}


def write(stored: Stored, draft: Path, dest: Path, progress: Progress) -> tuple[int, int]:
    need(stored, "reward", as_array=True)
    groups = [
        name for key in ("obs", "action") for name in _groups(need(stored, key, as_array=False), (key,))
    ]
    chosen, finals = _columns(stored)
    runs = stored.runs
    # Without a final observation, the last step's own has to serve as that.
    lengths = runs["length"] - ~runs["has_next_obs"]
    if not lengths.any():
        raise DatasetError("the format needs an observation after each step, and no step has one")
    breaks_off = ~(runs["is_last"] & runs["has_next_obs"])
    episodes, unfit, differing = 0, set[str](), set[str]()
    (draft / "data").mkdir(parents=True)
    with require("h5py", "hdf5").File(draft / "data" / "main_data.hdf5", "x", track_order=True) as file:
        for number, start, batch, rows in _segments(stored, progress):
            length, is_end = int(lengths[number]), batch["is_end"][rows.stop - 1]
            if not length:
                continue
            if not start:
                group = file.create_group(f"episode_{episodes}", track_order=True)  # allows large attributes
                is_whole = length == runs["length"][number] and not runs["t"][number]
                unfit |= to_minari_metadata.set_attributes(group, stored.info(number), is_whole)
                group.attrs.update(id=episodes, total_steps=length)
                for name in (*groups, "infos"):
                    group.create_group(name)
                datasets = [to_hdf5.create(group, column, length + (column in finals)) for column in chosen]
                episodes, promised = episodes + 1, dict[str, np.ndarray]()
            if breaks_off[number] and start < length <= start + rows.stop - rows.start:
                last = rows.start + length - 1 - start
                batch["truncated"][last] |= ~batch["terminated"][last]
            for column, dataset in zip(chosen, datasets, strict=True):
                values = column.values(batch)[rows]
                if column not in finals:
                    to_hdf5.put(dataset, column, start, values[: length - start])
                    continue
                following = finals[column].values(batch)[rows]
                if column.path[0] == "extras":  # the store itself cuts where observations do not follow on
                    expected = np.concatenate([promised.get(column.name, values[:1]), following[:-1]])
                    if not np.array_equal(values, expected, equal_nan=values.dtype.kind == "f"):
                        differing.add(trees.name(finals[column].path))
                    promised[column.name] = following[-1:]
                if is_end and runs["has_next_obs"][number]:
                    values = np.concatenate([values, following[-1:]])
                to_hdf5.put(dataset, column, start, values)
    stored.note(
        (~runs["has_next_obs"]).sum(),
        "left out the last step of {} episodes, with its reward and flags, since its next_obs is unknown",
    )
    stored.note(len(runs) - episodes, "left out {} episodes that had no other step")
    stored.note(breaks_off[lengths > 0].sum(), "marked {} episodes that break off as truncated")
    stored.note(
        np.count_nonzero(runs["t"][lengths > 0]), "{} episodes lack their start, and say so in has_start"
    )
    stored.note(len(unfit), f"left out {{}} episode infos that HDF5 cannot hold: {', '.join(sorted(unfit))}")
    stored.notes += [f"left out {name} where it is not the next step's value" for name in sorted(differing)]
    to_minari_metadata.write(stored, draft / "data", dest, int(lengths.sum()), episodes)
    return int(lengths.sum()), episodes


def _name(path: FieldPath) -> str:
    keys = (f"_index_{key}" if isinstance(key, int) else key for key in path[1:])
    return "/".join((_NAMES.get(str(path[0]), str(path[0])), *keys))


def _groups(space: Any, path: FieldPath) -> Iterator[str]:
    """Minari looks for a group even where a Dict or Tuple is empty."""
    if isinstance(path[-1], str) and (path[-1] in ("", ".", "..") or {"/", "\0"} & set(path[-1])):
        raise DatasetError(f"Minari cannot read the key {path[-1]!r} of {trees.name(path[:-1])}")
    if isinstance(space, spaces.Dict | spaces.Tuple):
        yield _name(path)
        for key, member in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from _groups(member, (*path, key))


def _columns(stored: Stored) -> tuple[list[Column], dict[Column, Column]]:
    """The datasets of an episode, and for those with T+1 rows the field that has the last one."""
    chosen = columns({key: stored.spaces.get(key, FLAG) for key in _NAMES}, _name)
    finals = {c: replace(c, path=("next_obs", *c.path[1:])) for c in chosen if c.path[0] == "obs"}
    extras = {column.path: column for column in to_hdf5.infos(stored, _name)}
    for column in [column for path, column in extras.items() if path[1] == "infos"]:
        twin = extras.get(("extras", "next_infos", *column.path[2:]))
        if twin and (twin.shape, twin.dtype) == (column.shape, column.dtype):
            finals[column] = extras.pop(twin.path)
    return checked([*chosen, *extras.values()]), finals


def _segments(stored: Stored, progress: Progress) -> Iterator[tuple[int, int, Batch, slice]]:
    """Each run's rows in each batch, after the run's number and how many of its steps came before."""
    for _, batch in stored.batches(progress=progress):
        numbers = batch["episode"]
        edges = [*np.flatnonzero(np.diff(numbers, prepend=-1)).tolist(), len(numbers)]
        for first, end in itertools.pairwise(edges):
            number = int(numbers[first])
            yield number, int(batch["t"][first] - stored.runs["t"][number]), batch, slice(first, end)
