"""For containers that hold each episode as named arrays: finds the common spaces, then streams the steps."""

import functools
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from mmreplay.errors import DatasetError
from mmreplay.formats.choice import Choice
from mmreplay.formats.containers.arrays import Array, OddValues
from mmreplay.formats.named.roles import Texts
from mmreplay.formats.reading import box, check_size, slices, space_bytes
from mmreplay.formats.source import Source, Steps
from mmreplay.schema import trees
from mmreplay.schema.fields import FieldPath
from mmreplay.system.markup import counted, worded


@dataclass
class Episode:
    """Nests of arrays. Without `next_obs`, `obs` may have one more row: the final observation."""

    name: str
    rows: int
    obs: Any
    action: Any
    reward: Array | None = None
    next_obs: Any = None
    terminated: Array | bool = False  # a bool is that of the last row
    truncated: Array | bool = False
    extras: dict[str, Any] = field(default_factory=dict)
    info: Any = None
    done: Array | None = None


@dataclass
class _Form:
    """What the arrays of one name have in common, over the episodes so far."""

    kind: str
    shape: tuple[int, ...]
    dtype: np.dtype
    surplus: int  # rows beyond the episode's steps
    episodes: int = 0
    texts: Texts = field(default_factory=Texts)

    def add(self, array: Array, read: bool) -> None:
        if (array.kind, array.shape) != (self.kind, self.shape):
            raise OddValues("its type or shape differs between episodes")
        if self.kind not in ("number", "text") or (self.kind == "text" and self.shape):
            raise OddValues("it holds neither numbers nor one text a step")
        self.dtype, self.episodes = np.promote_types(self.dtype, array.dtype), self.episodes + 1
        if read and (self.kind == "text" or not array.is_regular):
            for values in array.blocks():
                if self.kind == "text":
                    self.texts.see(0, values)

    def space(self, name: str, declared: Any, notes: list[str]) -> Any:
        from gymnasium import spaces

        if declared is None and self.kind == "text":
            return self.texts.space()
        if declared is None:
            return box(name, self.shape, self.dtype)
        if not isinstance(declared, spaces.Box) or declared.dtype == self.dtype:
            return declared
        notes.append(f"{name} keeps its stored dtype {self.dtype}, though its space says {declared.dtype}")
        if self.dtype.kind != "f":
            return box(name, self.shape, self.dtype)
        with np.errstate(over="ignore"):
            low, high = declared.low.astype(self.dtype), declared.high.astype(self.dtype)
        return spaces.Box(low, high, self.shape, self.dtype.type)


class _Survey:
    """A pass over all episodes' headers, since the first episode's dtypes and keys need not be the rule."""

    def __init__(self, declared: dict[FieldPath, Any], surpluses: tuple[int, ...]) -> None:
        self.declared, self.surpluses = declared, surpluses
        self.fields: dict[FieldPath, _Form] = {}
        self.extras: dict[FieldPath, _Form] = {}
        self.skipped: dict[FieldPath, str] = {}
        self.nest: Any = None
        self.episodes = self.steps = 0

    def add(self, episode: Episode) -> None:
        _check_rows(episode)
        fields = {"obs": episode.obs, "action": episode.action, "reward": episode.reward}
        nest = trees.map(lambda _: True, fields)
        if self.episodes and nest != self.nest:
            raise DatasetError(f"{episode.name} has other keys than the episodes before it")
        for path, array in trees.items(fields):
            try:
                form = self.fields.setdefault(path, _Form(array.kind, array.shape, array.dtype, 0))
                form.add(array, read=path not in self.declared)
            except OddValues as error:
                raise DatasetError(f"cannot import {array.name}: {error}") from None
        for path, array in trees.items(episode.extras):
            if path not in self.skipped:
                try:
                    self._add_extra(path, array, array.rows - episode.rows)
                except OddValues as error:
                    self.skipped[path] = str(error)
        self.nest, self.episodes, self.steps = nest, self.episodes + 1, self.steps + episode.rows

    def _add_extra(self, path: FieldPath, array: Array, surplus: int) -> None:
        form = self.extras.setdefault(path, _Form(array.kind, array.shape, array.dtype, surplus))
        if surplus not in self.surpluses:
            raise OddValues("it does not have a row for each step")
        if surplus != form.surplus:
            raise OddValues("only some episodes have a row for the final observation")
        form.add(array, read=True)

    def settle_extras(self, notes: list[str]) -> None:
        for path, form in self.extras.items():
            if form.episodes < self.episodes:
                self.skipped.setdefault(path, "some episodes lack it")
            elif form.surplus and _following(path) in self.extras:
                self.skipped[path] = f"the name {trees.name(_following(path))} is taken"
        self.extras = {path: form for path, form in self.extras.items() if path not in self.skipped}
        notes.extend(f"skipped {trees.name(path)}: {reason}" for path, reason in self.skipped.items())


def _check_rows(episode: Episode) -> None:
    observed = trees.leaves(episode.obs)
    if not observed:
        raise DatasetError(f"{episode.name} has no observations")
    has_final = episode.next_obs is None and observed[0].rows == episode.rows + 1
    others = (episode.action, episode.reward, episode.next_obs, episode.terminated, episode.truncated)
    expected = [(array, episode.rows + has_final) for array in observed]
    expected += [(array, episode.rows) for array in trees.leaves(others) if isinstance(array, Array)]
    for array, rows in expected:
        if array.rows != rows:
            raise DatasetError(
                f"{array.name} has {counted(max(array.rows, 0), 'row')}, where {rows:,} are expected"
            )
    if episode.next_obs is not None and shapes(episode.next_obs) != shapes(episode.obs):
        raise DatasetError(f"the next observations of {episode.name} are not shaped like its observations")


def shapes(nest: Any) -> Any:
    return trees.map(lambda array: array.shape, nest)


def steps_of(action: Any, name: str) -> int:
    """An episode has as many steps as actions."""
    arrays = trees.leaves(action)
    if not arrays or arrays[0].rows < 0:
        raise DatasetError(f"{name} has no array of actions")
    return arrays[0].rows


def scalar(array: Array) -> Array:
    """Rewards and flags are often stored as a column of width one."""
    if not isinstance(array, Array):
        raise DatasetError("rewards and flags must be arrays, not groups")
    if array.shape == (1,):
        array.shape = ()
    return array


def flags(array: Array, count: int) -> np.ndarray:
    if scalar(array).kind != "number" or array.shape:
        raise DatasetError(f"{array.name} must have one flag a step")
    values = array.take(count)
    if values.dtype != bool and (odd := (values != 0) & (values != 1)).any():
        raise DatasetError(f"{array.name} holds {values[odd][0]}, but flags are 0 or 1")
    return values != 0


def source(
    episodes: Callable[[], Iterable[Episode]],
    notes: list[str],
    *,
    declared: dict[str, Any] | None = None,
    final_extras: bool = False,
    choice: Choice | None = None,
) -> Source:
    """`episodes` is called twice. `declared` may have the spaces of "obs" and "action".

    With `final_extras`, an extra `x` that has a row for the final observation also gives `next_x`.
    With `choice`, only what that keeps is read. Episodes without a step have no number.
    """
    if choice is not None:
        episodes = functools.partial(_chosen, episodes, choice, final_extras)
    survey = _Survey(dict(trees.items(declared)), (0, 1) if final_extras else (0,))
    remarks: Counter[str] = Counter()
    for episode in episodes():
        if not episode.rows:
            remarks["skipped {} [episode that has|episodes that have] no step"] += 1
            continue
        survey.add(episode)
        if episode.next_obs is not None:
            pairs = trees.leaves(trees.map(lambda a, b: a.dtype != b.dtype, episode.obs, episode.next_obs))
            if any(pairs):
                remarks["the next observations were cast to the observations' dtype"] += 1
        elif final_extras and trees.leaves(episode.obs)[0].rows == episode.rows:
            remarks["{} [episode lacks its|episodes lack their] final observation"] += 1
    if not survey.steps:
        raise DatasetError("it holds no step")
    notes.extend(worded(count, remark) for remark, count in remarks.items())
    survey.settle_extras(notes)
    leaves = (
        survey.fields[path].space(trees.name(path), survey.declared.get(path), notes)
        for path, _ in trees.items(survey.nest)
    )
    fields = trees.map(lambda _: next(leaves), survey.nest)
    extras: dict[FieldPath, Any] = {}
    for path, form in survey.extras.items():
        space = form.space(trees.name(path), None, notes)
        extras |= dict.fromkeys([path, _following(path)][: 1 + form.surplus], space)
    size = sum(map(space_bytes, [*trees.leaves(fields), *trees.leaves(fields["obs"]), *extras.values()]))
    check_size("one step", size)
    steps = (piece for each in episodes() if each.rows for piece in _pieces(each, survey.extras, size))
    extra_spaces = trees.nested(extras.items()) or None
    found = Source(fields["obs"], fields["action"], fields["reward"], steps, extra_spaces, survey.steps)
    return replace(found, notes=notes, is_chosen=choice is not None)


def _chosen(
    episodes: Callable[[], Iterable[Episode]], choice: Choice, final_extras: bool
) -> Iterator[Episode]:
    count, last = 0, max(choice.episodes or [math.inf])
    for episode in episodes():
        if not episode.rows:
            yield from [episode] * (choice.episodes is None)
            continue
        if choice.has(count):
            kept = choice.pruned({group: getattr(episode, group) for group in ("obs", "action", "reward")})
            kept["extras"] = trees.nested(
                (path, array)
                for path, array in trees.items(episode.extras)
                if not choice.drops(("extras", *path))
                # It gives a second field, which may have to stay.
                or (
                    final_extras
                    and array.rows > episode.rows
                    and not choice.drops(("extras", *_following(path)))
                )
            )
            if episode.next_obs is not None and shapes(episode.next_obs) == shapes(episode.obs):
                kept["next_obs"] = trees.map(lambda _, later: later, kept["obs"], episode.next_obs)
            yield replace(episode, **kept)
        if (count := count + 1) > last:
            break
    choice.among(range(count))


def _following(path: FieldPath) -> FieldPath:
    return (f"next_{path[0]}", *path[1:])


class _Overlapping:
    """Gives `count + 1` rows at a time, each time starting at the last one given. The last row repeats."""

    def __init__(self, array: Array) -> None:
        self._array, self._left, self._held = array, array.rows, list[np.ndarray]()

    def take(self, count: int) -> np.ndarray:
        wanted = count + (not self._held)
        got = min(wanted, self._left)
        parts = [*self._held, self._array.take(got)] if got else [*self._held]
        if got < wanted:
            parts.append(parts[-1][-1:])
        rows = np.concatenate(parts) if len(parts) > 1 else parts[0]
        self._left, self._held = self._left - got, [rows[-1:].copy()]
        return rows


def _pieces(episode: Episode, forms: dict[FieldPath, _Form], size: int) -> Iterator[Steps]:
    is_paired = episode.next_obs is not None
    has_final = is_paired or trees.leaves(episode.obs)[0].rows > episode.rows
    observed = episode.obs if is_paired else trees.map(_Overlapping, episode.obs)
    arrays = dict(trees.items(episode.extras))
    kept = {
        path: _Overlapping(arrays[path]) if form.surplus else arrays[path] for path, form in forms.items()
    }
    nest = (observed, episode.action, episode.reward, episode.next_obs, kept)
    for rows in slices(episode.rows, size):
        count = rows.stop - rows.start
        is_last = np.arange(rows.start, rows.stop) == episode.rows - 1
        obs, action, reward, next_obs, extras = trees.map(operator.methodcaller("take", count), nest)
        if not is_paired:
            obs, next_obs = trees.take(obs, slice(-1)), trees.take(obs, slice(1, None))
        for path, form in forms.items():
            if form.surplus:
                extras[path], extras[_following(path)] = extras[path][:-1], extras[path][1:]
        terminated, truncated = (
            flags(given, count) if isinstance(given, Array) else is_last & given
            for given in (episode.terminated, episode.truncated)
        )
        piece = Steps(obs, action, reward, next_obs, terminated, truncated, is_last, ~is_last | has_final)
        piece.extras = trees.nested(extras.items()) or None
        piece.done = episode.done and flags(episode.done, count)
        if episode.info and not rows.start:
            piece.infos = {0: episode.info}
        yield piece
