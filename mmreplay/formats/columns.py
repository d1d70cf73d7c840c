"""A store's fields as named arrays, for the exports and for Ray Data."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from mmreplay.buffer import BufferView
from mmreplay.errors import DatasetError
from mmreplay.schema import trees
from mmreplay.schema.fields import GROUPS, FieldPath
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


def spaces_of(buffer: BufferView) -> dict[str, Any]:
    """Its spaces under the names that batches have, without those that it lacks."""
    obs = buffer.observation_space
    nest = {"obs": obs, "action": buffer.action_space, "reward": buffer.reward_space, "next_obs": obs}
    nest["extras"] = buffer.extras or None
    return {key: space for key, space in nest.items() if space is not None}


def step_columns(fields: Mapping[str, Any]) -> list[Column]:
    """Everything about a step, under the names that batches have. `fields` is as from `spaces_of`."""
    number, nest = unbounded((), np.int64), dict(fields)
    extras = nest.pop("extras", None)
    flags = dict.fromkeys(FLAGS, FLAG)
    return checked(columns({"episode": number, "t": number, **nest, **flags, "extras": extras}))


def filled(nest: Mapping[str, Any], leaves: Mapping[FieldPath, Any]) -> Batch:
    """The same nest, with these leaves in place of its own arrays or spaces at those paths."""
    paths = (path for path, _ in trees.items(nest))
    return dict(trees.map(lambda own: leaves.get(next(paths), own), nest))


def spaces_by_name(names: Collection[str], space_of: Callable[[str], Any]) -> dict[str, Any]:
    """For columns that come without a description: the space of each group, or None if it has no column."""
    found = {g: {name: space_of(name) for name in names if name.partition("/")[0] == g} for g in GROUPS}
    return {group: _nested(group, leaves) if leaves else None for group, leaves in found.items()}


def _nested(name: str, leaves: dict[str, Any]) -> Any:
    """Slashes nest, and members that are numbered from 0 make a Tuple."""
    if name in leaves:
        return leaves[name]
    groups: dict[str, dict[str, Any]] = {}
    for column, space in leaves.items():
        groups.setdefault(column[len(name) + 1 :].partition("/")[0], {})[column] = space
    members = {key: _nested(f"{name}/{key}", group) for key, group in groups.items()}
    positions = [str(position) for position in range(len(members))]
    if set(members) == set(positions) and name != "extras":
        return spaces.Tuple([members[key] for key in positions])
    return spaces.Dict(list(members.items()))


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
