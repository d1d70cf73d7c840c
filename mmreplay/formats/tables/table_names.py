"""Which columns of a log hold which field: as the user says, or by their usual names."""

import fnmatch
import re
from collections.abc import Sequence
from typing import NamedTuple

from mmreplay.errors import DatasetError, SchemaError
from mmreplay.formats.reading import Columns, listed, natural, option

# Patterns for folded names. A name of next_obs is one of obs with a word of _LATER.
_USUAL = {
    "obs": "observations?|obs|states?|s",
    "action": "actions?|acts?|a",
    "reward": r"(?:next\.)?rewards?|rews?|r",
    "terminated": r"(?:is_?|next\.)?(?:terminated|terminals?|terminations?)",
    "truncated": r"(?:is_?|next\.)?(?:truncated|truncations?|time_?outs?)|(?:.*[./])?time_?limit.truncated",
    "done": r"(?:is_?|next\.)?dones?|episode_?(?:end|done)",
    "is_first": "(?:is_?)?first|(?:is_?|(?:is_?)?ep(?:isode)?_?)starts?|new_?episode",
    "is_last": "is_?last",
    "has_next_obs": "has_next_obs",
    "episode": "(?:episodes?|eps?|traj|trajectory|rollout)_?(?:id|idx|index|num|number|no)?",
    "stream": "(?:stream|env|environment|worker|actor|agent|run)_?(?:id|idx|index|num|number)?",
    "t": "t|(?:episode_?|ep_|time_?)?step(?:_id|_idx|_index)?|frame_index",
}
_FIELDS = (*_USUAL, "next_obs")
FLAGS = ("terminated", "truncated", "done", "is_first", "is_last", "has_next_obs")
_LATER = re.compile(r"^(?:next|new)[_.]?|[_.]?(?:next|after|prime|tp1)(?![a-z])|'")
_EARLIER = re.compile(r"^(?:prev|previous|old|last|current)[_.]|_before")
_STEMS = "|".join(f"(?P<{field}>{pattern})" for field, pattern in _USUAL.items())
_NUMBERED = r"(?:[_.]?\d+|\[\d+(?:,_?\d+)*\]|\(\d+\))(?:[_.]\d+|\[\d+\])*"
_NAME = re.compile(rf"(?:{_STEMS})(?:|(?P<nest>/.+)|(?P<numbered>{_NUMBERED})|(?P<named>[_.\[].+))")
_POLICY = re.compile(
    r"(.*_)?(log_?(p|pi|likelihood)|(log)?prob(s|ability)?|logits?|masks?|entropy|std)[_\d]*"
)


class Choice(NamedTuple):
    """A field's columns. `members` has the rest of each name after the field's, or else the whole name."""

    names: list[str]
    members: list[str]
    form: str  # "single"; "nest", by the slashes in `members`; or else a vector, if the columns are scalars
    is_given: bool = False


def fold(name: str) -> str:
    return "_".join(name.casefold().split())


def listing(names: Sequence[str], most: int = 60) -> str:
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(f"{name!r:.80}" for name in names[:most]) + rest


def recognised(names: Sequence[str], columns: Columns) -> int:
    """How many fields these names hold. It tells a header from a title."""
    given = [part for value in (columns or {}).values() for part in listed(value or ())]
    return len({_role(name)[0] for name in names} - {""}) + sum(
        bool(_matching(part, names)) for part in given
    )


def choose(names: Sequence[str], columns: Columns) -> dict[str, Choice]:
    """The fields that the log has."""
    columns = columns or {}
    if unknown := [field for field in columns if field not in _FIELDS]:
        raise SchemaError(f"{option('columns')} takes the fields {', '.join(_FIELDS)}, not {unknown[0]!r}")
    chosen = {field: _given(field, listed(value), names) for field, value in columns.items() if value}
    taken = {name for choice in chosen.values() for name in choice.names}
    usual: dict[str, dict[tuple[str, str], dict[str, str]]] = {}
    for name in names:
        field, form, stem, member = _role(name)
        if field and field not in columns and name not in taken:
            usual.setdefault(field, {}).setdefault((form, stem), {})[name] = member
    chosen |= {field: _usual(field, rivals, names) for field, rivals in usual.items()}
    is_export = {"has_next_obs", "is_last", "t"} <= set(names)  # of a store, which may have no actions
    for field in ("obs", "action"):
        if field not in chosen and (field == "obs" or not (field in columns or is_export)):
            raise _unclear(f"cannot tell which columns hold {field}", field, names)
    for field in (*FLAGS, "t"):
        if field in chosen and len(chosen[field].names) > 1:
            raise _unclear(f"{field} must be one column, not {listing(chosen[field].names)}", field, names)
    if not {"episode", *FLAGS} & {*chosen, *columns} and {"reset", "start"} & set(map(fold, names)):
        problem = "a reset or start may flag an episode's last row (done=NAME), no row (done=), or its first"
        raise _unclear(problem, "is_first", names)
    if "next_obs" in chosen:
        chosen["next_obs"] = _aligned(chosen["obs"], chosen["next_obs"], names)
    return chosen


def _unclear(problem: str, field: str, names: Sequence[str]) -> DatasetError:
    fix = option("columns", f"{field}=NAME")
    return DatasetError(f"{problem}; give {fix}. The columns are {listing(names)}")


def _matching(part: str, names: Sequence[str]) -> list[str]:
    """A name is tried as it stands before it is taken for a pattern, since `obs[0]` could be either."""
    if part in names:
        return [part]
    wanted = fold(part)
    if found := [name for name in names if f"{fold(name)}/".startswith(f"{wanted}/")]:
        return found
    for pattern in (wanted.replace("[", "[[]"), wanted):
        if found := [name for name in names if fnmatch.fnmatchcase(fold(name), pattern)]:
            break
    return sorted(found, key=lambda name: natural(fold(name)))


def _given(field: str, parts: list[str], names: Sequence[str]) -> Choice:
    if missing := [part for part in parts if not _matching(part, names)]:
        raise _unclear(f"there is no column {missing[0]!r} for {field}", field, names)
    found = list(dict.fromkeys(name for part in parts for name in _matching(part, names)))
    if len(parts) == 1 and all(fold(name).startswith(f"{fold(parts[0])}/") for name in found):
        return Choice(found, [name.split("/", parts[0].count("/") + 1)[-1] for name in found], "nest", True)
    return Choice(found, found, "single" if [*map(fold, found)] == [fold(parts[0])] else "named", True)


def _role(name: str) -> tuple[str, str, str, str]:
    """The field that a name suggests, or none; its form; its stem; and the rest, as 0 is of `obs_0`."""
    head, slash, rest = fold(name[:200]).partition("/")
    bare, is_later = _LATER.subn("", _EARLIER.sub("", head), 1)
    if not ((match := _NAME.fullmatch(bare + slash + rest)) and match["obs"]):
        match, is_later = _NAME.fullmatch(head + slash + rest), False
    if match:
        (field, stem), *suffix = ((key, text) for key, text in match.groupdict().items() if text)
        form, member = suffix[0] if suffix else ("single", "")
        member = name.partition("/")[2] if form == "nest" else member.strip("_.[]()")
        has_members = field in ("obs", "action") or field == "reward" and form != "named"
        # What a policy says of its action, as in `action_logprob`, is no part of it.
        is_stray = form == "named" and (len(stem) == 1 or field == "action" and _POLICY.fullmatch(member))
        if form == "single" or has_members and not is_stray:
            return "next_obs" if is_later else field, form, stem, member
    return "", "", "", ""


def _usual(field: str, rivals: dict[tuple[str, str], dict[str, str]], names: Sequence[str]) -> Choice:
    """`rivals` has the names that could hold the field, each with its member, by their form and stem."""
    if field in ("stream", "episode"):  # rows belong together only if all of these agree
        every = sorted(name for members in rivals.values() for name in members)
        return Choice(every, every, "named")
    # `action_name` is no part of `action`, and `a` is no rival of it; nor is `step` one of `t`.
    rivals = {key: part for key, part in rivals.items() if (len(key[1]) > 1) != (field == "t")} or rivals
    rivals = {key: part for key, part in rivals.items() if key[0] != "named"} or rivals
    (form, _), members = next(iter(rivals.items()))
    is_doubtful = field == "action" and form == "named" and {"value", "mean", "noise"} & set(members.values())
    if len(rivals) > 1 and field != "t" or len(set(members.values())) < len(members) or is_doubtful:
        those = " or ".join(listing(list(members), 8) for members in rivals.values())
        raise _unclear(f"cannot tell which of {those} hold {field}", field, names)
    order = sorted(members, key=lambda name: natural(members[name])) if form == "numbered" else list(members)
    return Choice(order, [members[name] for name in order], form)


def _aligned(obs: Choice, later: Choice, names: Sequence[str]) -> Choice:
    """The columns of next_obs in the order of those of obs."""
    if len(obs.names) == len(later.names):
        if len(obs.names) == 1 or later.is_given and later.form != "nest":
            return later
        members = obs.members if obs.form == "nest" else [_role(name)[3] or fold(name) for name in obs.names]
        if sorted(members) == sorted(later.members):
            by_member = dict(zip(later.members, later.names, strict=True))
            return later._replace(names=[by_member[member] for member in members])
    problem = f"next_obs ({listing(later.names, 8)}) does not match obs ({listing(obs.names, 8)})"
    raise _unclear(problem, "next_obs", names)
