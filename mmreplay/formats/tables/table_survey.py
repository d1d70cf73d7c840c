"""A log as blocks of rows, and the first pass over it, which finds the columns' types and the rows' order."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from mmreplay.errors import DatasetError
from mmreplay.formats.reading import option
from mmreplay.formats.tables.table_names import Choice

_FLAGS = {"0", "1", "0.0", "1.0", "false", "true"}
EXACT = 2**53  # float64 holds every integer up to here


class Cells(NamedTuple):
    """One column of a block, in the type that this block needs. Text is an object array."""

    values: np.ndarray
    is_empty: np.ndarray

    @classmethod
    def at(cls, rows: Any, found: np.ndarray, count: int) -> "Cells":
        """So many cells, of which only those in `rows` have values."""
        values = np.full((count, *found.shape[1:]), "" if found.dtype == object else 0, found.dtype)
        is_empty = np.ones(count, bool)
        values[rows], is_empty[rows] = found, False
        return cls(values, is_empty)


class Block(NamedTuple):
    positions: np.ndarray  # of the rows, for `Table.where`
    part: int  # rises with each file of a folder, and at each repeated header
    read: Callable[[str, bool], Cells]  # takes a name, and whether to leave text as it is; may refuse


class Table(Protocol):
    names: list[str]
    is_typed: bool  # whether the file declares dtypes
    notes: list[str]

    def blocks(self) -> Iterator[Block]: ...

    def where(self, position: int) -> str: ...


@dataclass
class Column:
    """What all blocks of a column have in common."""

    dtypes: set[np.dtype] = field(default_factory=set)
    shape: tuple[int, ...] = ()
    first: str = ""  # its first value, and the place
    length: int = 0
    characters: set[str] = field(default_factory=set)
    has_gaps: bool = False
    is_whole: bool = True
    least: Any = np.inf
    largest: int = 0  # of its integers, in size
    problem: str = ""

    @property
    def is_text(self) -> bool:
        return np.dtype(object) in self.dtypes

    def see(self, values: np.ndarray, place: str) -> None:
        """Takes the cells of a block that are not empty, and the place of the first."""
        first = f"{place} has " + (
            f"the shape {values.shape[1:]}" if values.ndim > 1 else f"{values.item(0)!r:.60}"
        )
        if self.first and (values.shape[1:], values.dtype == object) != (self.shape, self.is_text):
            raise DatasetError(f"{first}, but {self.first}; mend the cell, or delete the line")
        self.first, self.shape = self.first or first, values.shape[1:]
        self.dtypes.add(values.dtype)
        if self.is_text:
            self.length = max(self.length, *map(len, values))
            self.characters.update("".join(values))
            return
        self.least = min(self.least, values.min().item())
        if values.dtype.kind != "f":
            self.largest = max(self.largest, int(values.min()), int(values.max()), key=abs)
        elif self.is_whole:
            self.is_whole = bool(((values == np.trunc(values)) & (np.abs(values) < np.float64(EXACT))).all())


class Survey:
    """Memory grows with the number of episodes, not of rows."""

    def __init__(self, table: Table, chosen: dict[str, Choice]) -> None:
        self.table, self.chosen = table, chosen
        self.labels = self.names("stream") + self.names("episode")
        self.columns = {name: Column() for name in table.names}
        self.groups: dict[tuple[Any, ...], int] = {}  # rows with the same labels, in order of appearance
        self.sizes: list[int] = []
        self.is_interleaved = False
        self._ended: set[int] = set()
        self._latest, self._reused = -1, ""
        for block in table.blocks():
            self._see(block)
        if self.is_interleaved and "stream" not in chosen:
            self._check_ids()

    def names(self, field: str) -> list[str]:
        return self.chosen[field].names if field in self.chosen else []

    def runs(self, block: Block) -> Iterator[tuple[int, int, int]]:
        """The group, start and end of each run of rows with the same labels."""
        is_start, labels = np.arange(len(block.positions)) == 0, []
        for name in self.labels:
            values, is_empty = block.read(name, True)
            if values.ndim > 1:
                raise DatasetError(f"{name!r} holds lists, but a row must be one step with one id")
            if (is_empty := is_empty | (values != values)).any():
                place = self.table.where(block.positions[np.argmax(is_empty)])
                raise DatasetError(f"{place} has no {name!r}; fill it in")
            is_start[1:] |= values[1:] != values[:-1]
            labels.append(values)
        starts = np.flatnonzero(is_start).tolist()
        columns = [map(_label, values[starts].tolist()) for values in labels]
        # Unless a column can tell, no episode continues from one part to the next.
        part = 0 if {"episode", "t", "next_obs", "is_first"} & set(self.chosen) else block.part
        for start, end, *key in zip(starts, [*starts[1:], len(is_start)], *columns, strict=True):
            yield self.groups.setdefault((*key, part), len(self.groups)), start, end

    def _see(self, block: Block) -> None:
        count, cells = len(block.positions), {}
        for name, column in self.columns.items():
            try:
                cells[name] = values, is_empty = block.read(name, False)
                if not is_empty.all():
                    column.see(values[~is_empty], self.table.where(block.positions[np.argmin(is_empty)]))
            except DatasetError as error:  # which matters only if a field needs the column
                column.problem = column.problem or str(error)
                cells[name] = Cells(np.zeros(count), np.zeros(count, bool))
        is_final = is_end = lacks(cells, self.names("action"), count)
        for name, column in self.columns.items():
            column.has_gaps |= bool((cells[name].is_empty & ~is_final).any())
        for flag in ("is_last", "done") if "is_last" in self.chosen else ("terminated", "truncated", "done"):
            for name in self.names(flag):
                is_end = is_end | (cells[name].values.reshape(count, -1)[:, 0] != 0)
        for group, start, end in self.runs(block):
            if group == len(self.sizes):
                self.sizes.append(0)
            elif group != self._latest:
                is_open = is_final[start] or group not in self._ended
                # If ids first come back below a repeated header, another run may have been appended.
                if not is_open or block.part and not (self.table.is_typed or self.is_interleaved):
                    self._reused = self._reused or self.table.where(block.positions[start])
                self.is_interleaved |= bool(is_open)
            self.sizes[group] += end - start
            self._latest = group
            (self._ended.add if is_end[end - 1] else self._ended.discard)(group)

    def _check_ids(self) -> None:
        """Grouping by ids that do not name one episode each would scramble the rows."""
        if self.chosen["episode"].is_given and {str(key[0]).lower() for key in self.groups} <= _FLAGS:
            raise DatasetError(
                f"{self.labels[0]!r} looks like a flag, not an id; give {option('columns', 'is_first=NAME')} "
                "if it marks the first rows of episodes, done=NAME if the last, or stream=NAME if two runs"
            )
        if self._reused and not {"t", "next_obs"} & set(self.chosen):
            raise DatasetError(
                f"{self._reused} uses the id of an earlier episode, so rows cannot be told apart; "
                f"import each run alone, or name each row's run with {option('columns', 'stream=NAME')}"
            )


def lacks(cells: dict[str, Cells], names: Sequence[str], rows: int) -> np.ndarray:
    """The rows in which all of these cells are empty."""
    return np.logical_and.reduce([cells[name].is_empty for name in names] or [np.zeros(rows, bool)])


def _label(value: Any) -> Any:
    """An id is the same whether it was saved as 3 or as 3.0."""
    if isinstance(value, str) and (match := re.fullmatch(r"(0|-?[1-9][0-9]{0,30})([.,]0)?", value)):
        return int(match[1])
    return value
