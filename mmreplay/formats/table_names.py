"""Which columns of a log hold which field: as the user says, or by their usual names."""

import fnmatch
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from mmreplay.errors import DatasetError, SchemaError
from mmreplay.formats.reading import listed, natural, option

Columns = Mapping[str, str | Sequence[str] | None]

_OBS = "(?:observations?|obs|states?|s)"
# Patterns for folded names. The order matters: `obs_next_0` must be taken before `obs` looks.
_USUAL = {
    "has_next_obs": "has_next_obs",
    "next_obs": f"(?:next|new)[_.]?{_OBS}|{_OBS}(?:_?next|_prime|_tp1|')",
    "obs": _OBS,
    "action": "actions?|acts?|a",
    "reward": r"(?:next\.)?rewards?|rews?|r",
    "terminated": r"(?:is_?|next\.)?(?:terminated|terminals?|terminations?)",
    "truncated": r"(?:is_?|next\.)?(?:truncated|truncations?|time_?outs?)|(?:.*[./])?time_?limit.truncated",
    "is_last": "is_?last",
    "done": r"(?:is_?|next\.)?dones?|episode_?(?:end|done)",
    "episode": "(?:episodes?|eps?|traj|trajectory|rollout)_?(?:id|idx|index|num|number|no)?",
    "stream": "(?:stream|env|environment|worker|actor|agent|run)_?(?:id|idx|index|num|number)?",
    "t": "t|(?:episode_?|ep_|time_?)?step(?:_id|_idx|_index)?|frame_index",
}
ARRAYS = ("obs", "next_obs", "action", "reward")
FLAGS = ("terminated", "truncated", "is_last", "done", "has_next_obs")
_NUMBERED = r"(?:[_.]?\d+|\[\d+(?:,_?\d+)*\]|\(\d+\))(?:[_.]\d+|\[\d+\])*"


@dataclass
class Choice:
    """A field's columns. `members` has the rest of each name after the field's, or else the whole name."""

    names: list[str]
    members: list[str]
    form: str  # "single"; "vector", of scalars where that is possible; or "nest", by the slashes in `members`
    is_given: bool = False


def fold(name: str) -> str:
    return "_".join(name.casefold().split())


def listing(names: Sequence[str], most: int = 60) -> str:
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(f"{name!r:.80}" for name in names[:most]) + rest


def recognised(names: Sequence[str], columns: Columns | None) -> int:
    """How many fields these names hold. It tells a header from a title."""
    names = [name for name in names if len(name) < 200]
    given = [part for value in (columns or {}).values() for part in _parts(value)]
    usual = sum(bool(_candidates(field, names)) for field in _USUAL)
    return usual + sum(bool(_matching(part, names)) for part in given)


def choose(names: Sequence[str], columns: Columns | None) -> dict[str, Choice]:
    """The fields that the log has."""
    columns = columns or {}
    if unknown := [field for field in columns if field not in _USUAL]:
        raise SchemaError(f"{option('columns')} takes the fields {', '.join(_USUAL)}, not {unknown[0]!r}")
    chosen = {field: _given(field, value, names) for field, value in columns.items() if _parts(value)}
    for field in _USUAL:
        taken = {name for choice in chosen.values() for name in choice.names}
        free = [name for name in names if name not in taken]
        if field not in columns and (choice := _usual(field, free, names)):
            chosen[field] = choice
    is_export = {"has_next_obs", "is_last", "t"} <= set(names)  # of a store, which may have no actions
    for field in ("obs", "action"):
        if field not in chosen and (field == "obs" or not (field in columns or is_export)):
            raise _unclear(f"cannot tell which columns hold {field}", field, names)
    for field in (*FLAGS, "t"):
        if field in chosen and len(chosen[field].names) > 1:
            raise _unclear(f"{field} must be one column, not {listing(chosen[field].names)}", field, names)
    if "next_obs" in chosen:
        _align(chosen["obs"], chosen["next_obs"], names)
    return chosen


def _unclear(problem: str, field: str, names: Sequence[str]) -> DatasetError:
    fix = option("columns", f"{field}=NAME")
    return DatasetError(f"{problem}; give {fix}. The columns are {listing(names)}")


def _parts(value: str | Sequence[str] | None) -> list[str]:
    return [part for part in listed(value or ()) if part]


def _matching(part: str, names: Sequence[str]) -> list[str]:
    """A name is tried as it stands before it is taken for a pattern, since `obs[0]` could be either."""
    if part in names:
        return [part]
    wanted = fold(part)
    if found := [name for name in names if fold(name) == wanted or fold(name).startswith(f"{wanted}/")]:
        return found
    for pattern in (wanted.replace("[", "[[]"), wanted):
        if found := [name for name in names if fnmatch.fnmatchcase(fold(name), pattern)]:
            return sorted(found, key=lambda name: natural(fold(name)))
    return []


def _given(field: str, value: str | Sequence[str] | None, names: Sequence[str]) -> Choice:
    parts, found = _parts(value), []
    for part in parts:
        if not (matching := _matching(part, names)):
            raise _unclear(f"there is no column {part!r} for {field}", field, names)
        found += matching
    found = list(dict.fromkeys(found))
    if len(parts) == 1 and all(fold(name).startswith(f"{fold(parts[0])}/") for name in found):
        depth = parts[0].count("/") + 1
        return Choice(found, [name.split("/", depth)[-1] for name in found], "nest", True)
    is_single = [fold(name) for name in found] == [fold(parts[0])]
    return Choice(found, found, "single" if is_single else "vector", True)


def _candidates(field: str, names: Iterable[str]) -> dict[tuple[str, str], dict[str, str]]:
    """The names that could hold a field, each with its member, by their kind and stem."""
    found: dict[tuple[str, str], dict[str, str]] = {}
    stem = f"({_USUAL[field]})"
    kinds = {"single": f"{stem}()"}
    if field in ARRAYS:
        kinds |= {"nest": f"{stem}/(.+)", "numbered": f"{stem}({_NUMBERED})"}
    if field == "next_obs":
        kinds["numbered "] = f"({_OBS})({_NUMBERED})_next"
    if field in ARRAYS and field != "reward":
        kinds["named"] = rf"{stem}[_.\[](.+?)\]?"
    for name in names:
        for kind, pattern in kinds.items():
            if (match := re.fullmatch(pattern, fold(name))) and (kind != "named" or len(match[1]) > 1):
                member = name.partition("/")[2] if kind == "nest" else match[2].strip("_.[]()")
                found.setdefault((kind.strip(), match[1]), {})[name] = member
                break
    return found


def _usual(field: str, free: Sequence[str], names: Sequence[str]) -> Choice | None:
    found = _candidates(field, free)
    if field in ("stream", "episode") and found:  # rows belong together only if all of these agree
        every = [name for members in found.values() for name in members]
        return Choice(sorted(every), sorted(every), "vector")
    # `action_prob` is no part of `action`, and `a` is no rival of it; nor is `step` one of `t`.
    found = {key: part for key, part in found.items() if (len(key[1]) > 1) != (field == "t")} or found
    found = {key: part for key, part in found.items() if key[0] != "named"} or found
    if not found:
        return None
    if len(found) > 1 and field != "t":
        rivals = " or ".join(listing(list(members), 3) for members in found.values())
        raise _unclear(f"{field} could be {rivals}", field, names)
    (kind, _), members = next(iter(found.items()))
    order = sorted(members, key=lambda name: natural(members[name])) if kind == "numbered" else list(members)
    if kind == "single" and len(order) > 1:
        raise _unclear(f"{field} could be any of {listing(order)}", field, names)
    return Choice(order, [members[name] for name in order], kind if kind in ("single", "nest") else "vector")


def _align(obs: Choice, next_obs: Choice, names: Sequence[str]) -> None:
    """Puts the columns of next_obs in the order of those of obs."""
    problem = f"next_obs ({listing(next_obs.names, 8)}) does not match obs ({listing(obs.names, 8)})"
    if len(obs.names) != len(next_obs.names):
        raise _unclear(problem, "next_obs", names)
    if next_obs.is_given and next_obs.form != "nest":
        return
    members = obs.members
    if obs.is_given and obs.form != "nest":
        usual = {
            name: part for group in _candidates("obs", obs.names).values() for name, part in group.items()
        }
        members = [usual.get(name, fold(name)) for name in obs.names]
    if sorted(members) == sorted(next_obs.members):
        by_member = dict(zip(next_obs.members, next_obs.names, strict=True))
        next_obs.names = [by_member[member] for member in members]
    elif len(members) > 1:
        raise _unclear(problem, "next_obs", names)
