"""For formats of named arrays: which are the observation, the action and the reward, and where text goes."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from mmreplay.errors import DatasetError, SchemaError
from mmreplay.formats.choice import Choice
from mmreplay.formats.reading import Columns, box, check_size, listed, option, space_bytes, text_space
from mmreplay.formats.source import Source, Steps
from mmreplay.schema import trees
from mmreplay.system.markup import worded

ENDINGS = ("terminated", "truncated")


def choose(columns: Columns, usual: Mapping[str, list[str]], names: Iterable[str]) -> dict[str, list[str]]:
    """The arrays of each field: those that the user names, or else the usual ones that are still free."""
    names, chosen = list(names), dict[str, list[str]]()
    for field, given in (columns or {}).items():
        if field not in usual:
            raise SchemaError(f"{option('columns')} takes {', '.join(usual)} for this format, not {field!r}")
        chosen[field] = []
        for name in listed(given):
            if not (found := under(name, names)):
                raise DatasetError(f"it has no usable {name!r}, only {', '.join(names)}")
            chosen[field] += found
    taken = {name for found in chosen.values() for name in found}
    chosen = {field: [name for name in found if name not in taken] for field, found in usual.items()} | chosen
    if not chosen["obs"]:
        hint = option("columns", "obs=NAME")
        raise DatasetError(f"cannot tell its observations; give {hint}, from {', '.join(names)}")
    return chosen


def under(group: str, names: Iterable[str], separator: str = "/") -> list[str]:
    return [name for name in names if name == group or name.startswith(group + separator)]


def lone_done(arrays: Mapping[str, Any], chosen: Mapping[str, list[str]]) -> str | None:
    """The name of the array for `Steps.done`, unless it has another role or `terminated` is known."""
    taken = {name for names in chosen.values() for name in names}
    for name in () if chosen.get("terminated") else ("next.done", "done", "dones"):
        if name not in taken and getattr(arrays.get(name), "shape", None) in ((), (1,)):
            return name
    return None


class Roles:
    """Sorts a mapping of arrays into fields. Whatever has no role is an extra, `done` included.

    `needed` has the arrays that `steps` takes: all but those that `choice` drops.
    """

    def __init__(
        self,
        spaces: Mapping[str, Any],
        chosen: Mapping[str, list[str]],
        done: str | None = None,
        choice: Choice | None = None,
    ) -> None:
        self._spaces, self._done = dict(spaces), done
        self._nests = self.nests(spaces, chosen, choice or Choice())
        self._endings = {field: chosen[field] for field in ENDINGS if chosen.get(field)}
        for field, names in self._endings.items():
            if len(names) > 1 or spaces[names[0]].shape not in ((), (1,)):
                raise DatasetError(f"{field} must be one flag a step, which {', '.join(names)} is not")
        reward = self._nests["reward"]
        self._is_reward_a_column = isinstance(reward, str) and spaces[reward].shape == (1,)
        flags = [*filter(None, [done]), *(name for (name,) in self._endings.values())]
        self.needed = {*trees.leaves(self._nests), *flags}
        self.row_bytes = sum(space_bytes(spaces[name]) for name in self.needed)
        check_size("one step", self.row_bytes)

    @classmethod
    def nests(cls, names: Iterable[str], chosen: Mapping[str, list[str]], choice: Choice) -> dict[str, Any]:
        """The arrays' names in the places of their fields, by group."""
        nests = {field: cls._nest(chosen[field]) for field in ("obs", "action", "reward")}
        used = trees.leaves(nests)
        return choice.pruned(nests | {"extras": {name: name for name in names if name not in used} or None})

    def by_field(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """What is given by the names of arrays, under those of their fields."""
        return {trees.name(path): values[name] for path, name in trees.items(self._nests) if name in values}

    def source(self, steps: Iterable[Steps], **rest: Any) -> Source:
        spaces = trees.map(self._spaces.__getitem__, self._nests)
        reward = box("reward", (), spaces["reward"].dtype) if self._is_reward_a_column else spaces["reward"]
        return Source(spaces["obs"], spaces["action"], reward, steps, spaces["extras"], **rest)

    def steps(self, values: Mapping[str, np.ndarray], is_last: np.ndarray | None = None) -> Steps:
        piece = Steps(**trees.map(values.__getitem__, self._nests), is_last=is_last)
        if self._done:
            piece.done = values[self._done].reshape(-1)
        if self._is_reward_a_column:
            piece.reward = piece.reward[:, 0]
        for field, (name,) in self._endings.items():  # the format, not a flag, says where episodes end
            setattr(piece, field, (values[name].reshape(-1) != 0) & piece.flag("is_last"))
        return piece

    @classmethod
    def _nest(cls, names: list[str]) -> Any:
        """One array stands for itself. Several keep their names, less the groups that hold them all."""
        if len(names) < 2:
            return names[0] if names else None
        nest = trees.nested((name.split("/"), name) for name in names)
        while len(nest) == 1 and isinstance(member := next(iter(nest.values())), dict):
            nest = member
        return nest


class Texts:
    """Looks through a column of text ahead of the import, since a Text space has a fixed length."""

    def __init__(self) -> None:
        self.varies = False  # within some episode
        self._longest, self._characters = 1, set[str]()
        self._previous: tuple[Any, str] = (None, "")

    def see(self, episode: Any, texts: Iterable[str]) -> None:
        for text in texts:
            if (episode, text) != self._previous:
                self.varies |= episode == self._previous[0]
                self._previous, self._longest = (episode, text), max(self._longest, len(text))
                self._characters.update(text)

    def space(self) -> Any:
        return text_space(self._longest, self._characters)


def constant_texts(texts: Mapping[str, Texts], chosen: Mapping[str, list[str]]) -> list[str]:
    """Those that belong in the episodes' infos rather than in each step."""
    used = {name for names in chosen.values() for name in names}
    return [name for name, seen in texts.items() if not seen.varies and name not in used]


def episode_notes(counts: Mapping[str, int]) -> list[str]:
    """Notes that say to how many episodes each remark applies."""
    return [worded(count, "in {} episode[|s], ") + remark for remark, count in counts.items()]
