"""Rows of a tree of arrays, kept as the steps of a ring.

The leaves' names decide which field each goes to. That affects the size on disk and what other readers of
the store see, but never what comes back here.
"""

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from mmreplay.buffer import opening
from mmreplay.compat._home import Home, Location, check_matches
from mmreplay.compat._ring import Ring
from mmreplay.errors import NotAStoreError, ReadOnlyError, SchemaError
from mmreplay.schema.spaces import unbounded

Keys = tuple[str | int, ...]
_Place = tuple[str, str | None]  # a key of a batch, and the member within it

_KEY = "tree"  # in the store's info
_ENV = ("extras", "env_extras")
_OBSERVATIONS: dict[Keys, list[Keys]] = {  # where an observation may be, and then its successor
    ("obs",): [("next_obs",), (*_ENV, "ori_obs")],
    ("observation",): [("next_observation",)],
    ("observations",): [("next_observations",)],
    ("state",): [("next_state",)],
}
_DONES = [("next", "done"), ("dones",), ("done",)]
_SCALARS: dict[str, list[Keys]] = {  # the first that is there counts
    "reward": [("next", "reward"), ("rewards",), ("reward",)],
    "terminated": [("next", "terminated"), (*_ENV, "termination"), ("terminated",), *_DONES],
    "truncated": [("next", "truncated"), (*_ENV, "truncation"), ("truncated",)],
}
_FLAGS = ("terminated", "truncated")
_CHANGEABLE = ("action", "reward", "extras")
_NOT_OBSERVED = ("done", "reward", "action", *_FLAGS)


class Leaf(NamedTuple):
    """`held` is the numpy dtype in which values come and go: `dtype`, or integers that hold its bits."""

    keys: Keys
    dtype: str
    held: str
    shape: tuple[int, ...]

    @property
    def name(self) -> str:
        return name_of(self.keys)

    def __str__(self) -> str:
        return f"{self.dtype} of shape {self.shape}"


def name_of(keys: Keys) -> str:
    return ".".join(map(str, keys)) or "data"


def check_leaves(where: object, stored: Sequence[Leaf], given: Sequence[Leaf]) -> None:
    old, new = ({leaf.keys: leaf for leaf in leaves} for leaves in (stored, given))
    check_matches(where, old, new, label=name_of)


def _stored_tree(path: Location) -> dict[str, Any] | None:
    """What a table noted in the store at `path`. None if it has not got that far."""
    if path is None:
        return None
    try:
        with opening.open(path) as buffer:
            if _KEY not in buffer.info and buffer.total_added:
                raise SchemaError(f"{buffer.path} holds steps that were not added as trees")
            return buffer.info.get(_KEY)
    except NotAStoreError:
        return None


def _leaves_of(tree: dict[str, Any]) -> list[Leaf]:
    return [Leaf(tuple(keys), dtype, held, tuple(shape)) for keys, dtype, held, shape in tree["leaves"]]


class Table:
    """Takes and gives a list with an array for each of `leaves`. `notes` is JSON of the owner's."""

    def __init__(
        self, path: Location, leaves: Sequence[Leaf], *, slots: int, envs: int = 1, notes: Any = None
    ) -> None:
        if stored := _stored_tree(path):
            check_leaves(path, _leaves_of(stored), leaves)
        self._arrange(leaves)
        obs, action, reward, extras = map(self._spaces().get, ("obs", "action", "reward", "extras"))
        self.ring = Ring(path, obs, action, slots=slots, envs=envs, reward_space=reward, extras=extras)
        if stored is None:
            self.ring.buffer.info[_KEY] = {"leaves": self.leaves, "notes": notes}
            self.ring.flush()
        self.notes = self.ring.buffer.info[_KEY]["notes"]

    @classmethod
    def open(cls, path: Location, mode: str = "a") -> Self | None:
        if (stored := _stored_tree(path)) is None:
            return None
        table = cls.__new__(cls)
        table._arrange(_leaves_of(stored))
        table.ring, table.notes = Ring.open(Home(path), mode), stored["notes"]
        return table

    # Which leaf goes where

    @functools.cached_property
    def numbers(self) -> dict[Keys, int]:
        return {leaf.keys: number for number, leaf in enumerate(self.leaves)}

    def _arrange(self, leaves: Sequence[Leaf]) -> None:
        self.leaves = list(leaves)
        if len(self.numbers) < len(leaves):
            raise SchemaError("two leaves of the tree have keys that are written alike")
        # A field has no empty axis, so such leaves get no place, and are made up when read.
        free = {leaf.keys: leaf for leaf in sorted(leaves, key=repr) if 0 not in leaf.shape}
        places: dict[Keys, _Place] = {}
        copied: dict[str, Keys] = {}
        for group, candidates in _SCALARS.items():
            found = (keys for keys in candidates if keys in free and _is_one_number(free[keys]))
            if (keys := next(found, None)) is None:
                continue
            if group in _FLAGS and free[keys].dtype != "bool":
                copied[group] = keys  # a flag could not give the number back
            else:
                places[free.pop(keys).keys] = group, None
        pairs = _pairs(free)
        for keys, name in _names(list(pairs), is_alone=len(pairs) == 1).items():
            places[keys], places[pairs[keys]] = ("obs", name), ("next_obs", name)
        actions = [keys for keys in free if keys[:1] in (("action",), ("actions",)) and keys not in places]
        places |= {keys: ("action", name) for keys, name in _names(actions, len(actions) == 1).items()}
        rest = [keys for keys in free if keys not in places]
        places |= {keys: ("extras", name) for keys, name in _names(rest, False).items()}

        self._has_observation = bool(pairs)
        self._places = [places.get(leaf.keys) for leaf in leaves]
        self._copied_flags = {flag: self.numbers[keys] for flag, keys in copied.items()}
        self._forms = [_form(leaf, place) for leaf, place in zip(leaves, self._places, strict=True)]

    def _spaces(self) -> dict[str, Any]:
        # A store needs an observation. A constant one lets its samplers draw every row.
        spaces: dict[str, Any] = {} if self._has_observation else {"obs": unbounded((), bool)}
        for leaf, place, form in zip(self.leaves, self._places, self._forms, strict=True):
            if place:
                _put(spaces, place, unbounded(*(form or (leaf.held, leaf.shape))[::-1]))
        return spaces

    # Rows

    def add(self, arrays: Sequence[np.ndarray], streams: int = 1) -> None:
        """Rows come in the ring's order. With one environment, they may take turns among `streams`."""
        ring, count = self.ring, len(arrays[0])
        if ring.envs == streams == 1:
            step, extras = self._step(arrays)
            return ring.extend(*step, extras=extras)
        turn, first = max(ring.envs, streams), ring.rows
        for start in range(0, count, turn):
            step, extras = self._step([array[start : start + turn] for array in arrays])
            if streams == 1:
                ring.add(*step, extras=extras)
            else:
                chosen = (first + start + np.arange(len(step[4]))) % streams
                ring.extend(*step, extras=extras, streams=chosen)

    def _step(self, arrays: Sequence[np.ndarray]) -> tuple[tuple[Any, ...], Any]:
        count = len(arrays[0])
        step: dict[str, Any] = {flag: arrays[n].reshape(count) != 0 for flag, n in self._copied_flags.items()}
        step |= self._fields(enumerate(arrays))
        no = np.zeros(count, bool)
        obs, next_obs, *flags = (step.get(key, no) for key in ("obs", "next_obs", *_FLAGS))
        return (obs, step.get("action"), step.get("reward"), next_obs, *flags), step.get("extras")

    def _fields(self, arrays: Iterable[tuple[int, np.ndarray]]) -> dict[str, Any]:
        """The arrays of numbered leaves, nested and shaped as the store has them."""
        fields: dict[str, Any] = {}
        for number, array in arrays:
            if form := self._forms[number]:
                array = np.ascontiguousarray(array).view(form[0]).reshape(len(array), *form[1])
            if place := self._places[number]:
                _put(fields, place, array)
        return fields

    def update(self, ids: np.ndarray, arrays: Mapping[int, np.ndarray]) -> None:
        """Replaces leaves, by their numbers. Observations and flags may come along if they are unchanged."""
        changes = []
        for number, array in arrays.items():
            leaf, place = self.leaves[number], self._places[number]
            if number not in self._copied_flags.values() and (not place or place[0] in _CHANGEABLE):
                changes.append((number, array.reshape(ids.size, *leaf.shape)))
            elif array.tobytes() != self.read_leaf(number, ids).tobytes():
                raise ReadOnlyError(
                    f"{leaf.name} cannot be changed: observations and the flags that end episodes are fixed"
                )
        if fields := self._fields(changes):
            self.ring.buffer.update(ids.reshape(-1), fields)

    def read(self, ids: np.ndarray) -> list[np.ndarray]:
        """Fresh arrays, whose leading axes are those of `ids`."""
        batch = self.ring.buffer.get(ids.reshape(-1))
        return [self._take(batch, number, ids.shape) for number in range(len(self.leaves))]

    def read_leaf(self, number: int, ids: np.ndarray) -> np.ndarray:
        place = self._places[number]
        fields = [tuple(part for part in place if part is not None)] if place else ["terminated"]
        return self._take(self.ring.buffer.get(ids.reshape(-1), fields=fields), number, ids.shape)

    def _take(self, batch: dict[str, Any], number: int, leading: tuple[int, ...]) -> np.ndarray:
        leaf, place = self.leaves[number], self._places[number]
        if place is None:
            return np.zeros(leading + leaf.shape, leaf.held)
        array = batch[place[0]] if place[1] is None else batch[place[0]][place[1]]
        if self._forms[number]:
            return array.view(leaf.held).reshape(leading + leaf.shape)
        return array if len(leading) == 1 else array.reshape(leading + leaf.shape)


def _is_one_number(leaf: Leaf) -> bool:
    return math.prod(leaf.shape) == 1 and leaf.dtype == leaf.held and np.dtype(leaf.held).kind != "c"


def _pairs(free: dict[Keys, Leaf]) -> dict[Keys, Keys]:
    """Each observation's successor. TorchRL puts those under "next", beside flags that do not carry over."""
    pairs: dict[Keys, Keys] = {}
    for keys, leaf in free.items():
        if not keys or keys[0] == "next" or keys[-1] in _NOT_OBSERVED or keys in pairs.values():
            continue
        for prefix in (("next", keys[0]), *_OBSERVATIONS.get(keys[:1], ())):
            successor = free.get(prefix + keys[1:])
            if successor and successor[1:] == leaf[1:] and successor.keys not in pairs:
                pairs[keys] = successor.keys
                break
    return pairs


def _names(members: list[Keys], is_alone: bool) -> dict[Keys, str | None]:
    names: dict[Keys, str | None] = {}
    for keys in members:
        name = name_of(keys)
        while name in names.values():  # ("a.b",) and ("a", "b")
            name += "_"
        names[keys] = None if is_alone else name
    return names


def _form(leaf: Leaf, place: _Place | None) -> tuple[np.dtype, tuple[int, ...]] | None:
    """The dtype and shape of the leaf's field, where they are not its own."""
    dtype = np.dtype(leaf.held)
    if place and dtype.kind == "c":
        return np.dtype(f"f{dtype.itemsize // 2}"), (*leaf.shape, 2)
    return (dtype, ()) if place and place[0] in _SCALARS and leaf.shape else None


def _put(groups: dict[str, Any], place: _Place, value: Any) -> None:
    if place[1] is None:
        groups[place[0]] = value
    else:
        groups.setdefault(place[0], {})[place[1]] = value
