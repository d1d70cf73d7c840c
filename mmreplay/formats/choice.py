"""The options `episodes`, `drop` and `rename`, which `import_dataset`, `copy` and `export` share."""

import itertools
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from mmreplay.errors import NotEnoughData, SchemaError
from mmreplay.formats.columns import filled
from mmreplay.formats.reading import as_space, listed, option
from mmreplay.layout.planning import can_stack
from mmreplay.schema import arguments, spaces, trees
from mmreplay.schema.fields import GROUPS, FieldPath, Schema
from mmreplay.schema.trees import Batch, look_up

MOST_EPISODES = 10**7  # that can be listed
_NO_OBSERVATION = "no observation would be left, and a store needs one"


class Choice:
    """What one call keeps, and under which names.

    A name is that of a field or of several, as "obs/wrist" or "extras", and may lack its group. Since it
    need be in only one of a merge's sources, names are checked once all the fields have been seen.
    """

    def __init__(self, episodes: Any = None, drop: Any = None, rename: Any = None) -> None:
        self.episodes = None if episodes is None else _numbers(episodes)
        if not isinstance(drop, Iterable | None) or not isinstance(rename, Mapping | None):
            raise SchemaError("drop must be a name or a list of names, and rename a dict from old to new")
        self._drop, self._rename = listed(drop or ()), dict(rename or {})
        for name in (*self._drop, *self._rename, *self._rename.values()):
            if not isinstance(name, str) or "" in name.split("/"):
                raise SchemaError(f"{name!r} is no name of a field")
        self.changes_fields = bool(self._drop or self._rename)
        self._seen: dict[FieldPath, None] = {}

    def among(self, numbers: Collection[int]) -> set[int]:
        """The chosen ones of a source's episodes, which must have them all."""
        if self.episodes is None:
            return set(numbers)
        if unknown := self.episodes.difference(numbers):
            span = f", numbered from {min(numbers)} to {max(numbers)}" if numbers else ""
            raise SchemaError(f"there is no episode {min(unknown)}; the source has {len(numbers):,}{span}")
        return self.episodes

    def has(self, episode: int) -> bool:
        return self.episodes is None or episode in self.episodes

    def drops(self, path: FieldPath) -> bool:
        if is_dropped := any(_depth(name, path) for name in self._drop):
            self._seen[path] = None
        return is_dropped

    def pruned(self, nest: Mapping[str, Any]) -> Batch:
        """A nest by groups with None for what is dropped, as a reader may give its spaces and steps."""
        dropped = {path: None for path, _ in trees.items(nest) if self.drops(path)}
        if not dropped:
            return dict(nest)
        if not trees.leaves((left := filled(nest, dropped))["obs"]):
            raise SchemaError(_NO_OBSERVATION)
        return left

    def new_path(self, path: FieldPath) -> FieldPath | None:
        """Where a field goes, or None if it is dropped."""
        self._seen[path] = None
        if self.drops(path):
            return None
        depth, name = max(((_depth(old, path), new) for old, new in self._rename.items()), default=(0, ""))
        if not depth:
            return path
        keys = name.split("/")
        new = (*(() if keys[0] in GROUPS else path[:1]), *keys, *path[depth:])
        if new[0] == "obs" != path[0]:
            raise SchemaError(f"{trees.name(path)} cannot become an observation, since it has no next_obs")
        if new == ("extras",):
            raise SchemaError(f"{trees.name(path)} needs a name among the extras, as in extras/NAME")
        return new

    def check_names(self) -> None:
        for key, names in (("drop", self._drop), ("rename", self._rename)):
            for name in names:
                found = {trees.name(path[:depth]) for path in self._seen if (depth := _depth(name, path))}
                if len(found) != 1:
                    known = ", ".join(sorted(found) or map(trees.name, self._seen))
                    problem = f"could be {known}" if found else f"is no field; the fields are {known}"
                    raise SchemaError(f"{name!r} of {option(key)} {problem}")


def _numbers(episodes: Any) -> set[int]:
    if not isinstance(episodes, Iterable) or isinstance(episodes, str | bytes):
        raise SchemaError(f"episodes must be a list of numbers, not {episodes!r:.80}")
    numbers = arguments.integers("episodes", list(itertools.islice(episodes, MOST_EPISODES + 1)))
    if len(numbers) > MOST_EPISODES:
        raise SchemaError(f"episodes has more than the limit of {MOST_EPISODES:,}")
    if not numbers.size:
        raise NotEnoughData("episodes is empty, so nothing is chosen")
    return set(numbers.ravel().tolist())


def _depth(name: str, path: FieldPath) -> int:
    """How many of a path's keys the name stands for, or 0 if it does not lead there."""
    start = int(name.partition("/")[0] not in GROUPS)
    return next((end for end in range(start + 1, len(path) + 1) if trees.name(path[start:end]) == name), 0)


class Moves:
    """What a choice makes of one source's fields. `spaces` has the new ones by group."""

    def __init__(self, choice: Choice, given: Mapping[str, Any]) -> None:
        """`given` has the source's spaces by group."""
        given = {group: given.get(group) for group in GROUPS}
        given = trees.map(lambda space: space, given) if choice.changes_fields else given  # as plain nests
        self._is_idle = not choice.changes_fields
        self._old = {path: path for path, _ in trees.items(given)}
        if not self._is_idle:
            kept = [(new, old) for old in self._old if (new := choice.new_path(old)) is not None]
            _check(kept)
            # Numbers stand for the fields, since a path would be taken for a nest.
            self._nest = _with_tuples(trees.nested((new, number) for number, (new, _) in enumerate(kept)))
            self._origins = [old for _, old in kept]
            self._old = {new: self._origins[number] for new, number in trees.items(self._nest)}
        self.spaces = {group: as_space(nest) for group, nest in self.moved(given).items()}
        self.spaces["extras"] = dict(self.spaces["extras"] or {}) or None

    def moved(self, values: Mapping[str, Any]) -> Batch:
        """The groups of a batch, with `next_obs` if it has that, in their new form."""
        if self._is_idle:
            return dict(values)
        moved = {
            group: trees.map(lambda number: look_up(values, self._origins[number]), self._nest.get(group))
            for group in GROUPS
        }
        if values.get("next_obs") is not None:
            later = {"obs": values["next_obs"]}
            moved["next_obs"] = trees.map(lambda n: look_up(later, self._origins[n]), self._nest["obs"])
        return moved

    def origin(self, path: FieldPath) -> FieldPath:
        """Where the source's batches have what is now at a path."""
        if path[0] == "next_obs":
            return ("next_obs", *self._old[("obs", *path[1:])][1:])
        return self._old.get(path, path)

    def info(self, info: Mapping[str, Any]) -> dict[str, Any]:
        """The store's info, whose `names` and `depth` follow their fields."""
        pairs, moved = [(trees.name(new), trees.name(old)) for new, old in self._old.items()], dict(info)
        for key in () if self._is_idle else ("names", "depth"):
            if isinstance(by_field := info.get(key), dict):
                moved[key] = {new: by_field[old] for new, old in pairs if old in by_field}
        return moved

    def frame_stack(self, frames: int | None) -> int | None:
        """The setting goes with the last field that it fits."""
        return frames if self._is_idle or can_stack(Schema(self.described()), frames) else None

    def described(self) -> dict[str, Any]:
        return {g: None if space is None else spaces.describe(space, g) for g, space in self.spaces.items()}


def _check(kept: list[tuple[FieldPath, FieldPath]]) -> None:
    if not any(new[0] == "obs" for new, _ in kept):
        raise SchemaError(_NO_OBSERVATION)
    # Sorted, a field comes just before any that would lie inside it.
    named = sorted((tuple(map(str, new)), trees.name(old)) for new, old in kept)
    for (outer, first), (inner, second) in itertools.pairwise(named):
        if inner[: len(outer)] == outer:
            raise SchemaError(
                f"{first} and {second} would both be at {trees.name(outer)}; drop or rename one"
            )


def _with_tuples(nest: Any) -> Any:
    """The members that are left of a Tuple close up. Beside a name, a position becomes one too."""
    if not isinstance(nest, dict):
        return nest
    if all(isinstance(key, int) for key in nest):
        return tuple(map(_with_tuples, nest.values()))
    return {str(key): _with_tuples(member) for key, member in nest.items()}
