"""A Minari dataset in HDF5: a group for each episode, with one more observation than it has steps."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from mmreplay.errors import DatasetError
from mmreplay.formats.columns import FLAG, OWN, Column, checked, columns
from mmreplay.formats.stored import Stored
from mmreplay.formats.writers import hdf5, minari_metadata
from mmreplay.formats.writers.common import description, need, segments
from mmreplay.formats.writing import Progress
from mmreplay.schema import trees
from mmreplay.schema.fields import FieldPath
from mmreplay.system.markup import worded
from mmreplay.system.optional import require

_NAMES = {
    "obs": "observations",
    "action": "actions",
    "reward": "rewards",
    "terminated": "terminations",
    "truncated": "truncations",
}


def write(stored: Stored, draft: Path, dest: Path, progress: Progress) -> None:
    need(stored, "reward", as_array=True)
    groups = [
        name for key in ("obs", "action") for name in _groups(need(stored, key, as_array=False), (key,))
    ]
    runs = stored.runs
    # No learner looks past a terminated step, so there a stand-in does no harm. Elsewhere it would.
    if lacking := np.count_nonzero(~runs["has_next_obs"] & ~runs["terminated"]):
        raise DatasetError(
            worded(
                lacking,
                "the format needs an observation after each step, and {} "
                "[episode that is|episodes that are] "
                "not terminated [lacks its|lack their] last one; "
                "d4rl, zarr, npz and parquet take such a store",
            )
        )
    chosen, finals = _columns(stored)
    is_marked = ~(runs["is_last"] | runs["terminated"] | runs["truncated"])
    # The flags that are false at an episode's last step, though the format makes them look true.
    marks = {"truncated": is_marked, "is_last": ~runs["is_last"], "has_next_obs": ~runs["has_next_obs"]}
    unfit = set[str]()
    (draft / "data").mkdir(parents=True)
    with require("h5py", "hdf5").File(draft / "data" / "main_data.hdf5", "x", track_order=True) as file:
        for number, start, batch, rows in segments(stored, stored.batches(progress=progress)):
            length, is_end = int(runs["length"][number]), batch["is_end"][rows.stop - 1]
            if not start:
                group = file.create_group(f"episode_{number}", track_order=True)  # allows large attributes
                unfit |= minari_metadata.set_attributes(group, stored.info(number), not runs["t"][number])
                group.attrs.update({f"{OWN}/{flag}": False for flag, at in marks.items() if at[number]})
                group.attrs.update(id=number, total_steps=length)
                for name in (*groups, "infos"):
                    group.create_group(name)
                datasets = [hdf5.create(group, column, length + (column in finals)) for column in chosen]
            batch["truncated"][rows.stop - 1] |= is_end and is_marked[number]
            for column, dataset in zip(chosen, datasets, strict=True):
                values = column.values(batch)[rows]
                if is_end and column in finals:
                    is_known = runs["has_next_obs"][number] or column.path[0] == "extras"
                    values = np.concatenate(
                        [values, (finals[column].values(batch)[rows] if is_known else values)[-1:]]
                    )
                hdf5.put(dataset, column, start, values)
    stored.note(
        marks["has_next_obs"].sum(),
        "{} terminated [episode lacks its|episodes lack their] final observation, "
        "and repeat[s|] the one before",
    )
    stored.note(is_marked.sum(), "marked {} [episode that breaks|episodes that break] off as truncated")
    stored.note(
        np.count_nonzero(runs["t"]),
        "{} [episode lacks its|episodes lack their] start, and say[s|] so in has_start",
    )
    stored.note(
        len(unfit), f"left out {{}} episode info[|s] that HDF5 cannot hold: {', '.join(sorted(unfit))}"
    )
    twins = [replace(twin, name=f"next_{column.name}") for column, twin in finals.items()]
    about = description(stored, [c for c in (*chosen, *twins) if c.path[0] in ("reward", "extras")])
    minari_metadata.write(stored, draft / "data", dest, about)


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
    extras = {column.path: column for column in hdf5.infos(stored, _name)}
    for column in [column for path, column in extras.items() if path[1] == "infos"]:
        twin = extras.get(("extras", "next_infos", *column.path[2:]))
        if (
            twin
            and (twin.shape, twin.dtype) == (column.shape, column.dtype)
            and _follows(stored, column, twin)
        ):
            finals[column] = extras.pop(twin.path)
    return checked([*chosen, *extras.values()]), finals


def _follows(stored: Stored, column: Column, twin: Column) -> bool:
    """Whether within episodes `twin` always has the next step's value of `column`."""
    held, was_end = None, np.ones(1, bool)
    for _, batch in stored.batches([column.path, twin.path]):
        values, following = column.values(batch), twin.values(batch)
        promised = np.concatenate([values[:1] if held is None else held, following[:-1]])
        is_within = ~np.concatenate([was_end, batch["is_end"][:-1]])
        if not np.array_equal(values[is_within], promised[is_within], equal_nan=values.dtype.kind == "f"):
            return False
        held, was_end = following[-1:], batch["is_end"][-1:]
    return True
