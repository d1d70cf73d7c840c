"""Turns a log with a row for each step into a source. CSV and Parquet differ only in how they give cells."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from mmreplay import trees
from mmreplay.errors import DatasetError
from mmreplay.formats import reading, table_episodes
from mmreplay.formats.reading import option
from mmreplay.formats.source import Source
from mmreplay.formats.table_episodes import Rows
from mmreplay.formats.table_names import ARRAYS, FLAGS, Choice, Columns, choose, listing
from mmreplay.formats.table_survey import PART, Block, Cells, Column, Survey, Table, promoted

_MOST_CHARACTERS = 4096  # of a text extra, since every step has room for the longest
_MOST_EXTRAS = 256


class _Leaf:
    """One array of the store, and the columns that fill it."""

    def __init__(self, names: list[str], space: Any, is_stacked: bool = False) -> None:
        self.names, self.space, self.is_stacked = names, space, is_stacked
        self.is_text = hasattr(space, "max_length")
        self.size = reading.space_bytes(space)

    def values(self, block: Block, gap: float = 0) -> np.ndarray:
        """Empty cells become `gap`. Whoever leaves that at 0 has checked that they are never stored."""
        rows = len(block.positions)
        if self.is_text:
            texts = block.cells[self.names[0]].values
            return np.full(rows, "", object) if texts is None else texts
        array = np.zeros((rows, *self.space.shape), self.space.dtype)
        for i, name in enumerate(self.names):
            values, is_empty = block.cells[name]
            target = array[:, i] if self.is_stacked else array
            if values is not None:
                target[...] = values
            if array.dtype.kind == "f":
                target[is_empty] = gap
        return array


class _Plan(NamedTuple):
    fields: dict[str, Any]  # trees of leaves
    extras: dict[str, Any]


def source(table: Table, columns: Columns | None) -> Source:
    chosen = choose(table.names, columns)
    used = {name for choice in chosen.values() for name in choice.names}
    others = [name for name in table.names if name not in used]
    if "t" in chosen and chosen["t"].names != ["t"]:
        others += chosen["t"].names  # it may count the steps of the whole run, which the store does not keep
    valued = [name for field in (*ARRAYS, *FLAGS, "t") if field in chosen for name in chosen[field].names]
    survey = Survey(table, chosen, [*valued, *others])
    if not survey.sizes:
        raise DatasetError("it has the names of columns, but no rows")
    _drop_unusable_counter(survey, others)
    fields = _fields(survey)
    plan = _Plan(fields, _extras(survey, others))
    table.notes += _assumptions(survey, plan)
    spaces = {field: _spaces(tree) for field, tree in fields.items()}
    size = sum(leaf.size for leaf in trees.leaves({**fields, "extras": plan.extras}))
    reading.check_size("one row", size)
    return Source(
        spaces["obs"],
        spaces.get("action"),
        spaces.get("reward"),
        table_episodes.steps(_rows(survey, plan, size), survey),
        extras=dict(_spaces(plan.extras)) or None,
        total=sum(survey.sizes),
        info={"columns": {field: chosen[field].names for field in sorted(chosen)}},
        notes=table.notes,
    )


def _spaces(tree: Any) -> Any:
    return reading.as_space(trees.map(lambda leaf: leaf.space, tree))


def _drop_unusable_counter(survey: Survey, others: list[str]) -> None:
    """A `t` that holds dates or seconds is data, which the store's own `t` does not replace."""
    for name in survey.names("t"):
        column = survey.columns[name]
        is_number = not (column.dtype is None or column.is_text or column.shape or column.has_gaps)
        is_counter = is_number and (column.dtype.kind != "f" or survey.t_counts_steps)
        if name not in others and not is_counter:
            others.append(name)
        if not is_number:
            del survey.chosen["t"]


def _fields(survey: Survey) -> dict[str, Any]:
    chosen, table = survey.chosen, survey.table
    for field in (*ARRAYS, *FLAGS):
        for name in survey.names(field):
            column = survey.columns[name]
            if fault := table.doubts.get(name) or column.fault:
                raise DatasetError(f"{field} cannot be read from the column {name!r}: {fault}")
            if column.is_text and field in ("reward", *FLAGS) or column.shape and field in FLAGS:
                raise DatasetError(
                    f"{field} needs a number{', true or false' * (field in FLAGS)} in each row, which the "
                    f"column {name!r} does not have; mend it, or give {option('columns', f'{field}=NAME')}"
                )
    fields: dict[str, Any] = {
        field: _tree(field, survey) for field in ("obs", "action", "reward") if field in chosen
    }
    if "next_obs" in chosen:
        later = dict(zip(chosen["obs"].names, chosen["next_obs"].names, strict=True))
        fields["next_obs"] = trees.map(
            lambda leaf: _Leaf([later[name] for name in leaf.names], leaf.space, leaf.is_stacked),
            fields["obs"],
        )
    return fields


def _tree(field: str, survey: Survey) -> Any:
    choice: Choice = survey.chosen[field]
    later = survey.names("next_obs") if field == "obs" else []
    twins = dict(zip(choice.names, later, strict=False))

    def leaf(names: list[str], is_stacked: bool = False) -> _Leaf:
        every = names + [twins[name] for name in names if name in twins]
        return _Leaf(names, _space(field, every, (len(names),) * is_stacked, survey), is_stacked)

    columns = [survey.columns[name] for name in choice.names]
    if choice.form == "vector" and not any(column.shape or column.is_text for column in columns):
        return leaf(choice.names, True)
    if choice.form == "nest":
        return _nest({key: leaf([name]) for key, name in zip(choice.members, choice.names, strict=True)})
    if len(columns) == 1:
        return leaf(choice.names)
    return {key: leaf([name]) for key, name in zip(choice.members, choice.names, strict=True)}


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
    seen = {name: survey.columns[name] for name in names}
    if (first := seen[names[0]]).dtype is None and not first.is_text:
        raise DatasetError(f"the column {names[0]!r}, for {field}, is empty; fill it in or delete it")
    seen = {name: column for name, column in seen.items() if column.is_text or column.dtype is not None}
    columns = list(seen.values())
    for name, column in seen.items():
        if (column.shape, column.is_text) != (first.shape, first.is_text):
            raise DatasetError(f"the columns {names[0]!r} and {name!r} differ in their shape or type")
    if first.is_text:
        return _text(columns)
    dtype = promoted([column.dtype for column in columns], columns)
    inexact = [f"{column.inexact} in the column {name!r}" for name, column in seen.items() if column.inexact]
    if not survey.table.is_typed:
        # Spreadsheets save the reward 1.0 as 1, and pandas saves the action 1 as 1.0 if a cell is empty.
        if field == "reward" and not inexact:
            dtype = np.dtype(np.float64)
        elif field == "action" and dtype.kind == "f" and first.is_whole and not stack + first.shape:
            dtype = np.dtype(np.int64)
    if dtype.kind == "f" and inexact:
        raise DatasetError(f"{inexact[0]}, which would be rounded among the floats of {field}; keep it apart")
    return reading.box(field, stack + first.shape, dtype)


def _text(columns: Sequence[Column]) -> Any:
    characters = set().union(*(column.characters for column in columns))
    return reading.text_space(max(column.length for column in columns), characters)


def _extras(survey: Survey, names: list[str]) -> dict[str, Any]:
    table, gaps = survey.table, []
    leaves: dict[str, _Leaf] = {}
    for name in names if table.is_typed else sorted(names):
        column = survey.columns[name]
        dtype = column.dtype
        if column.has_gaps and dtype is not None and dtype.kind != "f":
            dtype = np.dtype(np.float64)
        fault = table.doubts.get(name) or column.fault
        if not fault and column.is_text:
            if column.length > _MOST_CHARACTERS and not name.startswith("extras/"):
                fault = f"it has texts of more than {_MOST_CHARACTERS:,} characters"
        elif not fault and dtype is None:
            fault = "it is empty"
        elif not fault and column.inexact and dtype.kind == "f":
            fault = f"{column.inexact}, which would be rounded among floats or gaps"
        if not fault and len(leaves) >= _MOST_EXTRAS and not name.startswith("extras/"):
            fault = f"there are {_MOST_EXTRAS} extras already"
        if fault:
            table.notes.append(f"skipped the column {name!r}: {fault}")
            continue
        leaves[name] = _Leaf(
            [name], _text([column]) if column.is_text else reading.box(name, column.shape, dtype)
        )
        gaps += [name] * (column.has_gaps and not column.is_text)
    if gaps:
        table.notes.append(f"empty cells are NaN in the extras {listing(gaps)}")
    plain = {name: leaf for name, leaf in leaves.items() if not name.startswith("extras/")}
    if plain:
        table.notes.append(f"kept as extras: {listing(list(plain))}")
    nested = _nest({name.partition("/")[2]: leaves[name] for name in leaves if name not in plain}, False)
    if twice := [name for name in plain if name in nested]:
        raise DatasetError(f"the columns {twice[0]!r} and 'extras/{twice[0]}' are the same extra; rename one")
    return {**nested, **plain}


def _assumptions(survey: Survey, plan: _Plan) -> Iterator[str]:
    chosen = survey.chosen
    for field in ("obs", "action"):
        if choice := chosen.get(field):
            if choice.form == "vector" and not choice.is_given and not choice.members[0][0].isdigit():
                yield f"took the columns {listing(choice.names)} for {field}, in that order"
            if not survey.table.is_typed and any(leaf.is_text for leaf in trees.leaves(plan.fields[field])):
                yield f"{field} holds words, and is stored as text"
    if "reward" not in chosen:
        yield f"there are no rewards; if a column holds them, give {option('columns', 'reward=NAME')}"
    if "done" in chosen and "terminated" not in chosen:
        done = chosen["done"].names[0]
        if "truncated" in chosen:
            yield f"a step that is {done!r} and not {chosen['truncated'].names[0]!r} counts as terminated"
        else:
            fix = option("columns", f"terminated={done}")
            yield f"{done!r} ends episodes, but does not say whether they terminated; if they did, give {fix}"
    if not {"episode", "terminated", "truncated", "is_last", "done"} & set(chosen):
        yield f"no column marks the ends of episodes; if one does, give {option('columns', 'episode=NAME')}"
    if PART in survey.labels:
        yield "no episode continues from one file to the next, since no column says that it does"
    if survey.is_interleaved:
        yield f"grouped the interleaved rows by {listing([name for name in survey.labels if name != PART])}"


def _rows(survey: Survey, plan: _Plan, size: int) -> Iterator[Rows]:
    """The second pass: checked rows in their final types."""
    leaves = trees.leaves({**plan.fields, "extras": plan.extras})
    names = [name for leaf in leaves for name in leaf.names] + survey.labels
    names += [name for field in (*FLAGS, "t") for name in survey.names(field)]
    texts = {*survey.labels, *(leaf.names[0] for leaf in leaves if leaf.is_text)}
    count = 0
    for block in survey.table.blocks([*dict.fromkeys(names)], texts):
        count += len(block.positions)
        if count > sum(survey.sizes):
            break
        # Text is padded to the longest, so the rows can be far larger in the store than in the file.
        for part in reading.slices(len(block.positions), size):
            cells = {
                name: Cells(None if values is None else values[part], is_empty[part])
                for name, (values, is_empty) in block.cells.items()
            }
            yield _checked(Block(block.positions[part], cells), survey, plan)
    if count != sum(survey.sizes):
        raise DatasetError("it changed while it was read; import a copy of it")


def _checked(block: Block, survey: Survey, plan: _Plan) -> Rows:
    is_final = survey.lacks(block, "action")
    rows: Rows = {
        "position": block.positions,
        "is_final": is_final,
        "group": np.zeros(len(is_final), np.int64),
    }
    for group, start, end in survey.runs(block):
        rows["group"][start:end] = group
    for field in FLAGS:
        for name in survey.names(field):
            _require(block, [name], ~is_final, survey.table)
            rows[field] = _flag(block, name, survey.table)
    rows["has_next_obs"] = rows.get("has_next_obs", True) & ~survey.lacks(block, "next_obs")
    rows["lacks_reward"] = survey.lacks(block, "reward") | ("reward" not in survey.chosen)
    needed = {"obs": np.ones_like(is_final), "next_obs": ~is_final & rows["has_next_obs"]}
    for field, tree in plan.fields.items():
        for leaf in trees.leaves(tree):
            if survey.table.is_typed or not leaf.is_text:  # an empty text is a text
                _require(block, leaf.names, needed.get(field, ~is_final), survey.table)
        rows[field] = trees.map(lambda leaf: leaf.values(block), tree)
    if plan.extras:
        rows["extras"] = trees.map(lambda leaf: leaf.values(block, np.nan), plan.extras)
    for name in survey.names("t"):
        rows["t"] = _Leaf([name], reading.box(name, (), survey.columns[name].dtype)).values(block)
    return rows


def _require(block: Block, names: Sequence[str], needed: np.ndarray, table: Table) -> None:
    for name in names:
        if (wrong := block.cells[name].is_empty & needed).any():
            place = table.where(block.positions[np.argmax(wrong)])
            raise DatasetError(f"{place} has no value in the column {name!r}; fill it in")


def _flag(block: Block, name: str, table: Table) -> np.ndarray:
    if (values := block.cells[name].values) is None:
        return np.zeros(len(block.positions), bool)
    if (wrong := (values != 0) & (values != 1)).any():
        row = np.argmax(wrong)
        place = table.where(block.positions[row])
        raise DatasetError(
            f"{place} has {values[row]} in the column {name!r}; write true or false, or 1 or 0"
        )
    return values == 1
