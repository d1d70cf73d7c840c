"""What the exporters share: a store's fields as named arrays, and the wording of what is lost."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from mmreplay.buffer import engine_of
from mmreplay.errors import DatasetError
from mmreplay.formats.stored import Stored
from mmreplay.schema import trees
from mmreplay.schema.fields import FieldPath
from mmreplay.schema.spaces import unbounded
from mmreplay.schema.trees import Batch, look_up

_CHUNK_BYTES = 1 << 20
FLAG = unbounded((), bool)
FLAGS = ("has_next_obs", "terminated", "truncated", "is_last")
OWN = "mmreplay"  # the name under which an export keeps what only `import_dataset` reads


@dataclass(frozen=True, eq=False)
class Column:
    name: str  # in the result
    path: FieldPath  # in a batch
    space: Any

    @property
    def is_text(self) -> bool:
        return isinstance(self.space, spaces.Text)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.space.shape or ())

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(f"U{self.space.max_length}" if self.is_text else self.space.dtype)

    @property
    def size(self) -> int:
        return int(np.prod(self.shape)) * self.dtype.itemsize

    def chunks(self, rows: int) -> tuple[int, ...]:
        return (max(1, min(rows, _CHUNK_BYTES // self.size)), *self.shape)

    def values(self, batch: Batch) -> np.ndarray:
        return np.asarray(look_up(batch, self.path))

    def fixed(self, values: np.ndarray) -> np.ndarray:
        """The values with text in numpy's fixed width."""
        if self.is_text and any(text.endswith("\0") for text in values):
            raise DatasetError(f"{trees.name(self.path)} has text that ends in NUL, which numpy would drop")
        return values.astype(self.dtype, copy=False)


def columns(nest: Mapping[str, Any], name: Callable[[FieldPath], str] = trees.name) -> list[Column]:
    return [Column(name(path), path, space) for path, space in trees.items(nest)]


def table(stored: Stored) -> list[Column]:
    return table_for(stored.spaces)


def table_for(fields: Mapping[str, Any]) -> list[Column]:
    """Everything about a step, under the names that batches have. It takes the spaces by those names."""
    number, nest = unbounded((), np.int64), dict(fields)
    extras = nest.pop("extras", None)
    flags = dict.fromkeys(FLAGS, FLAG)
    return checked(columns({"episode": number, "t": number, **nest, **flags, "extras": extras}))


def nested_spaces(name: str, leaves: dict[str, Any]) -> Any:
    """Slashes nest, and members that are numbered from 0 make a Tuple."""
    if name in leaves:
        return leaves[name]
    groups: dict[str, dict[str, Any]] = {}
    for column, space in leaves.items():
        groups.setdefault(column[len(name) + 1 :].partition("/")[0], {})[column] = space
    members = {key: nested_spaces(f"{name}/{key}", group) for key, group in groups.items()}
    positions = [str(position) for position in range(len(members))]
    if set(members) == set(positions) and name != "extras":
        return spaces.Tuple([members[key] for key in positions])
    return spaces.Dict(list(members.items()))


def description(stored: Stored, chosen: Iterable[Column]) -> dict[str, Any]:
    """What an import needs to make the same fields of the same columns."""
    return {
        "spaces": engine_of(stored.buffer).manifest.layout.schema.spaces,
        "columns": {column.name: column.path for column in chosen},
        "frame_stack": stored.frame_stack,
        "info": dict(stored.buffer.info),
    }


def checked(chosen: Iterable[Column]) -> list[Column]:
    """Names become paths in files and folders, so none may lead elsewhere or onto another."""
    named: dict[str, Column] = {}
    for column in chosen:
        if {"", ".", ".."} & set(column.name.split("/")) or "\0" in column.name:
            raise DatasetError(f"the field {column.path!r} cannot have the name {column.name!r} there")
        if named.setdefault(column.name, column) is not column:
            raise DatasetError(
                f"the fields {named[column.name].path!r} and {column.path!r} would both be {column.name!r}"
            )
    for name, column in named.items():
        while name := name.rpartition("/")[0]:
            if name in named:
                raise DatasetError(f"the field {column.path!r} would lie inside {named[name].path!r}")
    return list(named.values())


def need(stored: Stored, key: str, *, as_array: bool) -> Any:
    """The space of a field that the format cannot do without."""
    space, others = stored.spaces.get(key), "zarr, npz and parquet take such a store"
    if space is None:
        raise DatasetError(f"the format needs each step's {key}, and the store has none; {others}")
    if as_array and isinstance(space, spaces.Dict | spaces.Tuple | spaces.Text):
        raise DatasetError(f"the format needs {key} to be one array, not a {type(space).__name__}; {others}")
    return space


def note_infos(stored: Stored) -> None:
    """For formats without a place for an episode's metadata."""
    infos = (stored.info(number) for number in np.flatnonzero(stored.has_info() & (stored.runs["t"] == 0)))
    stored.note(sum(info != {} for info in infos), "left out the infos of {} episodes")
    stored.note(np.count_nonzero(stored.runs["t"]), "{} episodes lack their start, which the store had lost")
