"""A log as blocks of rows, and the first pass over it, which finds the columns' types and the rows' order."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from mmreplay.errors import DatasetError
from mmreplay.formats.reading import option
from mmreplay.formats.table_names import Choice

EXACT = 2**53  # float64 holds every integer up to here
PART = "\0part"  # a column that numbers the files of a folder


class Cells(NamedTuple):
    """One column of a block, in the type that this block needs. Text is an object array."""

    values: np.ndarray | None  # None if no cell has a usable value
    is_empty: np.ndarray


class Block(NamedTuple):
    positions: np.ndarray  # of the rows, for `Table.where`
    cells: dict[str, Cells]


class Table(Protocol):
    names: list[str]
    is_typed: bool  # whether the file declares dtypes
    has_parts: bool
    notes: list[str]
    doubts: dict[str, str]  # after a pass, why a column cannot be read as numbers

    def blocks(self, names: Sequence[str], texts: Collection[str]) -> Iterator[Block]:
        """All rows. The columns in `texts` are labels, which need not be read as numbers."""

    def where(self, position: int) -> str: ...


@dataclass
class Column:
    """What all blocks of a column have in common."""

    dtype: Any = None
    shape: tuple[int, ...] = ()
    is_text: bool = False
    length: int = 0
    characters: set[str] = field(default_factory=set)
    has_gaps: bool = False
    is_whole: bool = True
    inexact: str = ""  # the first integer that a float would round, and its place
    is_negative: bool = False
    fault: str = ""

    def see(self, cells: Cells, is_step: np.ndarray, table: Table, positions: np.ndarray) -> None:
        self.has_gaps |= bool((cells.is_empty & is_step).any())
        if (values := cells.values) is None:
            return
        if values.dtype == object:
            # Blocks with nothing but words such as "None" passed for empty, and went unmeasured.
            least = 0 if table.is_typed else len("None")
            self.is_text, self.length = True, max(self.length, least, *map(len, values))
            self.characters.update("".join(values))
            return
        if self.dtype is not None and values.shape[1:] != self.shape:
            place = table.where(positions[np.argmin(cells.is_empty)])
            self.fault = self.fault or f"{place} has the shape {values.shape[1:]} after {self.shape}"
        self.shape = values.shape[1:]
        self.is_negative |= values.dtype.kind == "i" and bool(values.min() < 0)
        self.dtype = values.dtype if self.dtype is None else promoted([self.dtype, values.dtype], [self])
        if values.dtype.kind == "f":
            if self.is_whole and not table.is_typed:
                self.is_whole = bool(((np.abs(values) < EXACT) & (values == np.trunc(values))).all())
        elif values.dtype.itemsize == 8 and not self.inexact:
            if len(large := np.argwhere((values > EXACT) | (values < -EXACT))):
                self.inexact = f"{table.where(positions[large[0][0]])} has {values[tuple(large[0])]}"


def promoted(dtypes: Sequence[Any], columns: Sequence[Column]) -> np.dtype:
    """The dtype for all. Numpy alone would make floats of int64 and uint64."""
    dtype = np.result_type(*dtypes)
    are_integers = all(each.kind != "f" for each in dtypes)
    if dtype.kind == "f" and are_integers and not any(column.is_negative for column in columns):
        return np.dtype(np.uint64)
    return dtype


class Survey:
    """Memory grows with the number of episodes, not of rows."""

    def __init__(self, table: Table, chosen: dict[str, Choice], names: Sequence[str]) -> None:
        self.table, self.chosen = table, chosen
        self.labels = self.names("stream") + self.names("episode")
        if table.has_parts and not {"episode", "t", "next_obs"} & set(chosen):
            self.labels.append(PART)  # nothing could tell whether one file continues another
        self.columns = {name: Column() for name in names}
        self.groups: dict[tuple[Any, ...], int] = {}  # rows with the same labels, in order of appearance
        self.sizes: list[int] = []
        self.is_interleaved = False
        self.first_t: Any = np.inf
        self._unit_strides = 0  # less the other strides
        self._last_t: dict[int, Any] = {}
        self._ended: set[int] = set()
        self._latest, self._reused = -1, ""
        for block in table.blocks([*dict.fromkeys([*names, *self.labels])], self.labels):
            self._see(block)
        if self.is_interleaved and self._reused and not {"stream", "t", "next_obs"} & set(chosen):
            raise DatasetError(
                f"{self._reused} uses the id of an episode that has ended, and episodes are interleaved, so "
                f"they cannot be told apart; name each row's run with {option('columns', 'stream=NAME')}"
            )

    @property
    def t_counts_steps(self) -> bool:
        return self._unit_strides > 0

    def names(self, field: str) -> list[str]:
        return self.chosen[field].names if field in self.chosen else []

    def lacks(self, block: Block, field: str) -> np.ndarray:
        """The rows in which all of a field's cells are empty."""
        empty = [block.cells[name].is_empty for name in self.names(field)]
        return np.logical_and.reduce(empty) if empty else np.zeros(len(block.positions), bool)

    def runs(self, block: Block) -> Iterator[tuple[int, int, int]]:
        """The group, start and end of each run of rows with the same labels."""
        is_start, labels = np.arange(len(block.positions)) == 0, []
        for name in self.labels:
            values, is_empty = block.cells[name]
            if values is not None and values.ndim > 1:
                raise DatasetError(f"{name!r} holds lists, but a row must be one step with one id")
            if values is None or (is_empty := is_empty | (values != values)).any():
                place = self.table.where(block.positions[np.argmax(is_empty)])
                raise DatasetError(self.table.doubts.get(name) or f"{place} has no {name!r}; fill it in")
            is_start[1:] |= values[1:] != values[:-1]
            labels.append(values)
        starts = np.flatnonzero(is_start).tolist()
        columns = [map(_label, values[starts].tolist()) for values in labels]
        for start, end, *key in zip(starts, [*starts[1:], len(is_start)], *columns, strict=True):
            yield self.groups.setdefault(tuple(key), len(self.groups)), start, end

    def _numbers(self, block: Block, field: str) -> np.ndarray | None:
        values = block.cells[self.names(field)[0]].values if field in self.chosen else None
        return values if values is not None and values.dtype != object and values.ndim == 1 else None

    def _see(self, block: Block) -> None:
        is_final = self.lacks(block, "action")
        for name, column in self.columns.items():
            column.see(block.cells[name], ~is_final, self.table, block.positions)
        is_end = is_final.copy()
        for name in ("is_last", "done") if "is_last" in self.chosen else ("terminated", "truncated", "done"):
            if (flags := self._numbers(block, name)) is not None:
                is_end |= flags != 0
        if (t := self._numbers(block, "t")) is not None and not is_final.all():
            self.first_t = min(self.first_t, t[~is_final].min())
        for group, start, end in self.runs(block):
            if group == len(self.sizes):
                self.sizes.append(0)
            elif group != self._latest:
                if is_final[start] or group not in self._ended:
                    self.is_interleaved = True
                elif not self._reused:
                    self._reused = self.table.where(block.positions[start])
            self.sizes[group] += end - start
            self._latest = group
            (self._ended.add if is_end[end - 1] else self._ended.discard)(group)
            if t is not None:
                self._count_strides(group, t[start:end].tolist())

    def _count_strides(self, group: int, t: list[Any]) -> None:
        before = [self._last_t.get(group, t[0]), *t[:-1]]
        self._unit_strides += sum(1 if b - a == 1 else -1 for a, b in zip(before, t, strict=True) if b > a)
        self._last_t[group] = t[-1]


def _label(value: Any) -> Any:
    """An id is the same whether it was saved as 3 or as 3.0."""
    if isinstance(value, str) and (match := re.fullmatch(r"(0|-?[1-9][0-9]{0,30})([.,]0)?", value)):
        return int(match[1])
    return value
