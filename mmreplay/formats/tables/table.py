"""Turns a log with a row for each step into a source. CSV and Parquet differ only in how they give cells."""

import operator
from collections.abc import Iterator
from typing import Any

import numpy as np

from mmreplay.errors import DatasetError
from mmreplay.formats import reading
from mmreplay.formats.reading import Columns, option
from mmreplay.formats.source import Source, with_endings
from mmreplay.formats.tables import table_episodes
from mmreplay.formats.tables.table_episodes import Rows
from mmreplay.formats.tables.table_names import FLAGS, Choice, choose, listing
from mmreplay.formats.tables.table_survey import EXACT, Cells, Survey, Table, lacks
from mmreplay.schema import trees
from mmreplay.schema.fields import GROUPS

_MOST_CHARACTERS = 4096  # of a text extra, since every step has room for the longest
_MOST_EXTRAS = 256


class _Leaf:
    """One array of the store, and the columns that fill it."""

    def __init__(self, names: list[str], space: Any, is_stacked: bool = False) -> None:
        self.names, self.space, self.is_stacked = names, space, is_stacked
        self.is_text = space.shape is None

    def values(self, cells: dict[str, Cells], rows: slice) -> np.ndarray:
        """Empty cells are NaN among floats. Only those of extras are ever stored."""
        shape, dtype = ((), object) if self.is_text else (self.space.shape, self.space.dtype)
        array = np.full((rows.stop - rows.start, *shape), "" if self.is_text else 0, dtype)
        for i, name in enumerate(self.names):
            values, is_empty = cells[name]
            target = array[:, i] if self.is_stacked else array
            if not is_empty.all():
                target[...] = values[rows]
            if array.dtype.kind == "f":
                target[is_empty[rows]] = np.nan
        return array


def source(table: Table, columns: Columns, ending: str | None) -> Source:
    chosen = choose(table.names, columns)
    survey = Survey(table, chosen)
    if not survey.sizes:
        raise DatasetError("it has the names of columns, but no rows")
    notes: list[str] = []
    used = {name for field in chosen for name in survey.names(field)}
    for name in survey.names("t"):  # the store's own `t` replaces only one that counts an episode's steps
        column = survey.columns[name]
        if not column.first or column.problem or column.is_text or column.shape or column.has_gaps:
            del chosen["t"]
        if name != "t" or "t" not in chosen or not column.is_whole:
            used.remove(name)
    plan = {field: _tree(field, survey) for field in chosen if field not in ("episode", "stream", "next_obs")}
    if "next_obs" in chosen:
        later = dict(zip(chosen["obs"].names, chosen["next_obs"].names, strict=True))
        plan["next_obs"] = trees.map(
            lambda leaf: _Leaf([later[name] for name in leaf.names], leaf.space, leaf.is_stacked), plan["obs"]
        )
    plan["extras"] = _extras(survey, [name for name in table.names if name not in used], notes) or None
    size = sum(reading.space_bytes(leaf.space) for leaf in trees.leaves(plan))
    reading.check_size("one row", size)
    head, rest = table_episodes.in_order(_rows(survey, plan, size), survey, size)
    if len(chosen["obs"].names) > 1 and not chosen["obs"].is_given and "next_obs" not in chosen:
        if pair := _repeat(head, trees.leaves(plan["obs"]), chosen["obs"]):
            table.notes.append(f"took {pair[1]!r} for next_obs, since it repeats the next row's {pair[0]!r}")
            return source(table, {**(columns or {}), "obs": pair[0], "next_obs": pair[1]}, ending)
    table.notes += [*notes, *_assumptions(survey, plan)]
    spaces = {key: reading.as_space(trees.map(lambda leaf: leaf.space, tree)) for key, tree in plan.items()}
    found = Source(
        spaces["obs"],
        spaces.get("action"),
        spaces.get("reward"),
        table_episodes.steps(head, rest, survey),
        extras=dict(spaces["extras"] or {}) or None,
        total=sum(survey.sizes),
        info={"columns": {field: chosen[field].names for field in sorted(chosen)}, **_names(plan)},
        notes=table.notes,
    )
    # A log that says of each step whether it terminated, as every export does, leaves nothing to assume.
    return with_endings(found, ending or ("unknown" if "terminated" in chosen else None))


def _names(plan: dict[str, Any]) -> dict[str, Any]:
    """The columns of a vector name its numbers."""
    leaves = trees.items({group: plan.get(group) for group in GROUPS})
    names = {trees.name(path): leaf.names for path, leaf in leaves if leaf.is_stacked}
    return {"names": names} if names else {}


def _repeat(head: Rows, leaves: list[_Leaf], obs: Choice) -> tuple[str, str] | None:
    """Looks for a column of obs that holds what another does a row later: the next state, or a history."""
    names = [name for leaf in leaves for name in leaf.names]
    codes = np.column_stack(
        [
            array if leaf.is_stacked else [float(hash(tuple(np.ravel(cell).tolist()))) for cell in array]
            for leaf, array in zip(leaves, trees.leaves(head["obs"]), strict=True)
        ]
    )
    rows = np.flatnonzero(table_episodes.links(head))
    rows = rows[:: 1 + len(rows) // max(8, min(1000, 10**8 // len(names) ** 2))]  # all pairs are compared
    now, later = codes[rows], codes[rows + 1]
    is_pair = obs.members == ["1", "2"] and (len(leaves) == 2 or names[0][:-1].isalpha())  # obs1 and obs2
    least = 1 if is_pair or obs.form == "named" else 3  # a few rows of obs_0 and obs_1 may agree by chance
    for i, name in enumerate(names):
        is_same = now == later[:, [i]]
        hits, misses = is_same[now[:, i] != later[:, i]].sum(axis=0), (~is_same).sum(axis=0)
        for j in np.flatnonzero((hits >= least) & (hits > 2 * misses)):  # a reset without a sign is a miss
            if is_pair:
                return name, names[j]
            raise DatasetError(
                f"the column {names[j]!r} repeats the next row's {name!r}. If it is the next state, give "
                f"{option('columns', 'obs=NAME,...')} and next_obs=NAME,...; if not, give obs alone"
            )
    return None


def _tree(field: str, survey: Survey) -> Any:
    """A field's leaves. Those of obs have room for the values of next_obs too."""
    choice = survey.chosen[field]
    twins = dict(zip(choice.names, survey.names("next_obs") * (field == "obs"), strict=False))

    def leaf(names: list[str], is_stacked: bool = False) -> _Leaf:
        every = names + [twins[name] for name in names if name in twins]
        try:
            return _Leaf(names, _space(field, every, (len(names),) * is_stacked, survey), is_stacked)
        except DatasetError as error:
            raise DatasetError(f"{field} cannot be read from {listing(every, 4)}: {error}") from None

    columns = [survey.columns[name] for name in choice.names]
    if choice.form in ("numbered", "named") and not any(column.shape or column.is_text for column in columns):
        return leaf(choice.names, True)
    leaves = {key: leaf([name]) for key, name in zip(choice.members, choice.names, strict=True)}
    if choice.form == "nest":
        return _nest(leaves)
    return leaves if len(leaves) > 1 else leaves[choice.members[0]]


def _nest(leaves: dict[str, _Leaf], may_be_tuple: bool = True) -> Any:
    """Splits keys at their slashes. The members 0, 1 and so on make a tuple."""
    groups: dict[str, dict[str, _Leaf]] = {}
    for key, leaf in leaves.items():
        head, _, rest = key.partition("/")
        is_whole = not rest or head in leaves
        groups.setdefault(key if is_whole else head, {})["" if is_whole else rest] = leaf
    nest = {key: group[""] if "" in group else _nest(group) for key, group in groups.items()}
    if may_be_tuple and set(nest) == set(map(str, range(len(nest)))):
        return tuple(nest[str(i)] for i in range(len(nest)))
    return nest


def _space(field: str, names: list[str], stack: tuple[int, ...], survey: Survey) -> Any:
    """The space that holds these columns exactly."""
    columns, is_typed = [survey.columns[name] for name in names], survey.table.is_typed
    first = columns[0]
    for column in columns:
        if column.problem or not first.first:
            raise DatasetError(column.problem or "it is empty")
        if column.first and (column.shape, column.is_text) != (first.shape, first.is_text):
            raise DatasetError(f"{first.first} in one, but {column.first} in another")
    if first.is_text and field in ("reward", *FLAGS) or field in FLAGS and first.shape not in ((), (1,)):
        raise DatasetError(f"{first.first}; write numbers, or give {option('columns', f'{field}=NAME')}")
    if first.is_text:
        # Blocks with nothing but words such as "None" passed for empty, and went unmeasured.
        length = max(0 if is_typed else len("None"), *(column.length for column in columns))
        return reading.text_space(length, set().union(*(column.characters for column in columns)))
    dtypes = {dtype for column in columns for dtype in column.dtypes}
    dtype, large = np.result_type(*dtypes), max((column.largest for column in columns), key=abs)
    is_float = any(each.kind == "f" for each in dtypes)
    if dtype.kind == "f" and not is_float and all(column.least >= 0 for column in columns):
        dtype = np.dtype(np.uint64)  # numpy makes floats of int64 and uint64
    if not is_typed and abs(large) <= EXACT:
        # Spreadsheets save the reward 1.0 as 1, and pandas saves the action 1 as 1.0 if a cell is empty.
        if field == "reward" or field == "action" and is_float and first.is_whole and not stack + first.shape:
            dtype = np.dtype(np.float64 if field == "reward" else np.int64)
    if field == "extras" and first.has_gaps and not is_float:
        dtype = np.dtype(np.float64)
    if dtype.kind == "f" and abs(large) > EXACT:
        raise DatasetError(f"{large} would be rounded among floats or gaps; keep it apart")
    return reading.box(names[0], stack + first.shape, dtype)


def _extras(survey: Survey, names: list[str], notes: list[str]) -> dict[str, Any]:
    leaves: dict[str, _Leaf] = {}
    for name in names if survey.table.is_typed else sorted(names):
        try:
            if not name.startswith("extras/"):  # those are an export's, and fitted a store before
                if survey.columns[name].length > _MOST_CHARACTERS:
                    raise DatasetError(f"it has texts of more than {_MOST_CHARACTERS:,} characters")
                if len(leaves) >= _MOST_EXTRAS:
                    raise DatasetError(f"there are {_MOST_EXTRAS} extras already")
            leaves[name] = _Leaf([name], _space("extras", [name], (), survey))
        except DatasetError as error:
            notes.append(f"skipped the column {name!r}: {error}")
    if gaps := [name for name, leaf in leaves.items() if survey.columns[name].has_gaps and not leaf.is_text]:
        notes.append(f"empty cells are NaN in the extras {listing(gaps)}")
    if plain := {name: leaf for name, leaf in leaves.items() if not name.startswith("extras/")}:
        notes.append(f"kept as extras: {listing(list(plain))}")
    nested = _nest({name.partition("/")[2]: leaves[name] for name in leaves if name not in plain}, False)
    if twice := [name for name in plain if name in nested]:
        raise DatasetError(f"the columns {twice[0]!r} and 'extras/{twice[0]}' are the same extra; rename one")
    return {**nested, **plain}


def _assumptions(survey: Survey, plan: dict[str, Any]) -> Iterator[str]:
    chosen = survey.chosen
    for field in ("obs", "action"):
        if choice := chosen.get(field):
            if choice.form == "named" and not choice.is_given:
                yield f"took the columns {listing(choice.names)} for {field}, in that order"
            if not survey.table.is_typed and any(leaf.is_text for leaf in trees.leaves(plan[field])):
                yield f"{field} holds words, and is stored as text"
    if "reward" not in chosen:
        yield f"there are no rewards; if a column holds them, give {option('columns', 'reward=NAME')}"
    if not {"episode", *FLAGS} & set(chosen):
        fix = option("columns", "episode=NAME")
        yield f"no column marks episodes; give {fix} for ids, is_first=NAME for starts, or done=NAME for ends"
    if any(key[-1] for key in survey.groups):
        yield "no episode continues in the next file or below a repeated header, since no column says so"
    if survey.is_interleaved:
        yield f"grouped the interleaved rows by {listing(survey.labels)}"


def _rows(survey: Survey, plan: dict[str, Any], size: int) -> Iterator[Rows]:
    """The second pass: checked rows in their final types."""
    count = 0
    for block in survey.table.blocks():
        if (count := count + len(block.positions)) > sum(survey.sizes):
            break
        cells = {name: block.read(name, leaf.is_text) for leaf in trees.leaves(plan) for name in leaf.names}
        marks = _marks(survey, cells, block.positions)
        for group, start, end in survey.runs(block):
            marks["group"][start:end] = group
        # Text is padded to the longest, so the rows can be far larger in the store than in the file.
        for part in reading.slices(len(block.positions), size):
            values = operator.methodcaller("values", cells, part)
            yield trees.map(values, plan) | trees.take(marks, part)
    if count != sum(survey.sizes):
        raise DatasetError("it changed while it was read; import a copy of it")


def _marks(survey: Survey, cells: dict[str, Cells], positions: np.ndarray) -> Rows:
    """The rows' flags. It refuses rows that lack a value which would be stored."""

    def refuse(wrong: np.ndarray, problem: str) -> None:
        if wrong.any():
            raise DatasetError(f"{survey.table.where(positions[np.argmax(wrong)])} has {problem}")

    count = len(positions)
    is_final = lacks(cells, survey.names("action"), count)
    marks: Rows = {"position": positions, "is_final": is_final, "group": np.zeros(count, np.int64)}
    for field in FLAGS:
        for name in survey.names(field):
            values = cells[name].values.reshape(count)
            refuse((values != 0) & (values != 1), f"neither true, false, 1 nor 0 in the column {name!r}")
            marks[field] = values == 1
    marks["has_next_obs"] = marks.get("has_next_obs", True) & ~lacks(cells, survey.names("next_obs"), count)
    marks["lacks_reward"] = lacks(cells, survey.names("reward"), count) | ("reward" not in survey.chosen)
    needed = {"obs": np.ones(count, bool), "next_obs": ~is_final & marks["has_next_obs"]}
    for field in (*FLAGS, "obs", "next_obs", "action", "reward"):
        for name in survey.names(field):
            if survey.table.is_typed or not survey.columns[name].is_text:  # an empty text is a text
                is_lost = cells[name].is_empty & needed.get(field, ~is_final)
                refuse(is_lost, f"no value in the column {name!r}; fill it in")
    return marks
