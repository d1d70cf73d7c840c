"""robomimic's HDF5 files and Isaac Lab's variant: a group for each demonstration."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from mmreplay.errors import DatasetError
from mmreplay.formats.choice import Choice
from mmreplay.formats.containers import hdf5
from mmreplay.formats.containers.arrays import Array
from mmreplay.formats.containers.documents import Document
from mmreplay.formats.named import episodic
from mmreplay.formats.named.episodic import Episode
from mmreplay.formats.named.roles import lone_done
from mmreplay.formats.reading import MOST_BYTES, Columns, listed, main_split, note_once, option
from mmreplay.formats.source import Source, with_endings
from mmreplay.schema import arguments, trees

_COLUMNS = ("obs", "action", "reward", "terminated", "truncated")


def matches(path: Path) -> bool:
    if not hdf5.single_file(path):
        return False
    with hdf5.opened(path) as file:
        data = hdf5.member(file, "data") if hdf5.has(file, "data") else None
        return hdf5.is_group(data) and any(name.startswith("demo_") for name in data or ())


@contextlib.contextmanager
def read(
    path: Path,
    *,
    choice: Choice,
    split: str | None = None,
    columns: Columns = None,
    ending: str | None = None,
) -> Iterator[Source]:
    chosen = {
        arguments.one_of("a key of columns", field, _COLUMNS): listed(names)
        for field, names in (columns or {}).items()
    }
    with hdf5.opened(path) as file:
        data, splits = hdf5.member(file, "data"), _splits(file)
        names = hdf5.numbered(data, "demo_")
        notes = [f"skipped data/{name}, which is no demonstration" for name in sorted(set(data) - set(names))]
        if split is not None:
            if split not in splits:
                raise DatasetError(f"it has no split {split!r}; it has {', '.join(splits) or 'none'}")
            if absent := splits[split] - set(names):
                raise DatasetError(f"the split {split!r} lists {min(absent)}, which is absent")
            names = [name for name in names if name in splits[split]]
        source = episodic.source(
            lambda: (_demo(data, name, splits, chosen, notes) for name in names), notes, choice=choice
        )
        if source.reward_space is None and not choice.changes_fields:
            notes.append("it has no rewards")
        info = hdf5.attributes(data)
        if split is None and choice.episodes is None and info.get("total", source.total) != source.total:
            notes.append(f"it declares {info['total']} steps, but holds {source.total}")
        with contextlib.suppress(KeyError, TypeError, ValueError):
            info["env_args"] = json.loads(info["env_args"])
        yield with_endings(replace(source, info={"robomimic": info, **_rate(info.get("env_args"))}), ending)


def _rate(env_args: Any) -> dict[str, float]:
    """robosuite states its controller's rate, and Isaac Lab how many steps of physics an action lasts."""
    with contextlib.suppress(DatasetError, ZeroDivisionError):
        about = Document(env_args, "env_args")
        if "sim_args" not in about.values:
            return {"fps": about.member("env_kwargs").get("control_freq", float)}
        physics = about.member("sim_args")
        return {"fps": round(1 / (physics.get("dt", float) * physics.get("decimation", int)), 9)}
    return {}


def _splits(file: Any) -> dict[str, set[str]]:
    masks = hdf5.arrays(hdf5.member(file, "mask")) if hdf5.has(file, "mask") else {}
    return {trees.name(path): set(array.whole(MOST_BYTES // 16) or ()) for path, array in trees.items(masks)}


def _demo(
    data: Any, name: str, splits: dict[str, set[str]], chosen: dict[str, list[str]], notes: list[str]
) -> Episode:
    group = hdf5.member(data, name)
    rest, attributes = hdf5.arrays(group), hdf5.attributes(group)
    following = rest.pop("next_obs", {})
    if "initial_state" in rest and isinstance(rest.get("states"), dict):
        _align_states(rest, hdf5.arrays(hdf5.member(group, "states")))
    done = lone_done(rest, chosen)
    fields = {
        field: _single(_pop_all(rest, keys, name) or None) for field, keys in chosen.items() if field != "obs"
    }
    for field, key in (("action", "actions"), ("reward", "rewards")):
        if field not in fields:
            fields[field] = rest.pop(key, None)
    rows = episodic.steps_of(fields["action"], name)
    if Document(attributes, f"the attributes of {name}").get("num_samples", int, 0) > rows:
        raise DatasetError(f"{name} declares {attributes['num_samples']} steps, but has {rows} actions")
    if "obs" in chosen:
        obs = _pop_all(rest, chosen["obs"], name)
        if unchosen := rest.pop("obs", None):
            note_once(notes, f"skipped the observations that were not chosen: {', '.join(unchosen)}")
    elif not (obs := rest.pop("obs", None)) and rows:
        if "states" not in rest:
            raise DatasetError(f"{name} has neither obs nor states; give {option('columns', 'obs=NAME')}")
        note_once(notes, "it has no observations, so the simulator's states stand for them")
        obs, following = rest.pop("states"), rest.pop("next_states", following)
    if isinstance(obs, dict) and rows:
        for key in [key for key, member in obs.items() if not _is_per_step(member, rows)]:
            note_once(notes, f"skipped the observation {key}: it does not have a row of values for each step")
            del obs[key]
        if isinstance(following, dict) and obs.keys() <= following.keys():
            following = {key: following[key] for key in obs}
    if following and episodic.shapes(following) != episodic.shapes(obs):
        note_once(notes, "skipped next_obs, which does not match the observations")
        following = None
    info = {"name": name, **attributes}
    if splits:
        info["splits"] = [split for split, members in splits.items() if name in members]
        info["split"] = main_split(info["splits"])
    return Episode(
        name,
        rows,
        _single(obs),
        fields["action"],
        fields["reward"] and episodic.scalar(fields["reward"]),
        _single(following or None),
        terminated=bool(fields.get("terminated")) and episodic.scalar(fields["terminated"]),
        truncated=bool(fields.get("truncated")) and episodic.scalar(fields["truncated"]),
        extras=rest,
        info=info,
        done=hdf5.arrays(hdf5.member(group, done)) if done and _is_per_step(rest[done], rows) else None,
    )


def _align_states(rest: dict[str, Any], after: Any) -> None:
    """Isaac Lab records a state after its action. The one before the first action is `initial_state`."""
    states, first = rest.pop("states"), rest["initial_state"]
    rest["next_states"] = after
    if episodic.shapes(first) == episodic.shapes(states) and _is_per_step(first, 1):
        rest["states"] = trees.map(_delayed, states, rest.pop("initial_state"))


def _delayed(array: Array, first: Array) -> Array:
    """An array's rows, each one step later, after a given first row."""
    dtype = np.promote_types(array.dtype, first.dtype)
    blocks = (block.astype(dtype, copy=False) for each in (first, array) for block in each.blocks())
    return Array(array.name, array.rows, array.shape, dtype, blocks, array.kind)


def _is_per_step(nest: Any, rows: int) -> bool:
    return all(array.rows == rows and array.kind in ("number", "text") for array in trees.leaves(nest))


def _single(nest: Any) -> Any:
    return next(iter(nest.values())) if isinstance(nest, dict) and len(nest) == 1 else nest


def _pop_all(rest: dict[str, Any], keys: list[str], demo: str) -> dict[str, Any]:
    """Keys are paths in the demonstration. Those of observations need no `obs/`, and lose it."""
    found = {}
    for key in keys:
        *parents, last = (key if key.split("/")[0] in rest else f"obs/{key}").split("/")
        group: Any = rest
        for parent in parents:
            group = group.get(parent) if isinstance(group, dict) else None
        if not isinstance(group, dict) or last not in group:
            known = ", ".join(trees.name(path) for path, _ in trees.items(rest))
            raise DatasetError(f"{demo} has no {key!r}; it has {known}")
        found[key.removeprefix("obs/")] = group.pop(last)
    return found
