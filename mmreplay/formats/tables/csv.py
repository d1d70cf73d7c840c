"""CSV logs with a row for each step, as programs and spreadsheets save them."""

import contextlib
import csv
import fileinput
import functools
import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from mmreplay.errors import DatasetError, SchemaError
from mmreplay.formats import reading
from mmreplay.formats.reading import Columns, option
from mmreplay.formats.source import Source
from mmreplay.formats.tables import csv_cells, table
from mmreplay.formats.tables.table_names import fold, recognised
from mmreplay.formats.tables.table_survey import Block
from mmreplay.system.markup import counted

_SUFFIXES = (".csv", ".tsv", ".txt", ".log", ".dat")
_HEAD_LINES = 200  # in which the header and the decimal mark are looked for
_MOST_CHARACTERS = 8 << 20  # of a line, which takes many times that as Python objects
_TOTAL = re.compile(r"((grand |sub-?)?totals?( .*)?|sum|summe|gesamt|mean|average|avg):?", re.IGNORECASE)
_WORD = re.compile(r"[^\W\d]")  # at a cell's start


def matches(path: Path) -> bool:
    return path.is_file() and path.name.lower().removesuffix(".gz").endswith(_SUFFIXES)


@contextlib.contextmanager
def read(
    path: Path,
    *,
    columns: Columns = None,
    ending: str | None = None,
    delimiter: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
) -> Iterator[Source]:
    delimiter = "\t" if delimiter in ("tab", r"\t") else delimiter
    if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n'):
        raise SchemaError(f"{option('delimiter')} must be one character, or tab, not {delimiter!r}")
    if decimal not in (None, ".", ","):
        raise SchemaError(f"{option('decimal')} must be '.' or ',', not {decimal!r}")
    if path.is_dir():
        raise DatasetError("it is a folder; import each CSV file, and merge the stores with `copy`")
    yield table.source(_Csv(path, columns, delimiter, decimal, encoding or "utf-8-sig"), columns, ending)


def _lines(path: Path, encoding: str) -> Iterator[str]:
    try:
        with fileinput.hook_compressed(path, "r", encoding=encoding) as file:
            while line := file.readline(_MOST_CHARACTERS):
                if len(line) == _MOST_CHARACTERS:
                    raise DatasetError(f"a line has more than {_MOST_CHARACTERS:,} characters; use Parquet")
                yield line
    except LookupError:
        raise SchemaError(f"{option('encoding')} must name an encoding, not {encoding!r}") from None
    except UnicodeError as error:
        raise DatasetError(
            f"it is not {encoding.removesuffix('-sig')} text ({error}); save it as UTF-8, or give "
            f"{option('encoding')}, such as cp1252 or utf-16. A gzipped file's name must end in .gz"
        ) from None


def _names(cells: list[str], delimiter: str) -> list[str]:
    """Folded, so that a header in capitals gives the same store. `numpy.savetxt` writes # before it."""
    return [fold(cell.strip('#\ufeff" ')) for cell in cells[delimiter == " " and cells[:1] == ["#"] :]]


def _header(lines: Iterable[str], columns: Columns, marks: str) -> tuple[int, str, list[str]]:
    """The number, delimiter and names of the first line that names the most fields."""
    found: list[tuple[tuple[int, ...], int, str, list[str]]] = []
    for number, line in enumerate(lines, 1):
        if found and sum(map(str.isdigit, line)) > max(1000, sum(map(str.isalpha, line))):
            break  # the steps have begun, and such wide ones take long to judge
        for mark in marks:
            with contextlib.suppress(csv.Error):
                names = _names(next(csv.reader([line], delimiter=mark, skipinitialspace=True), []), mark)
                words = [name for name in names if columns or _WORD.match(name)]
                if (fields := recognised(words, columns)) or len(words) > 1 and mark != " ":
                    # Spaces also separate the words of a title, so any other delimiter goes first.
                    found.append(((fields > 1, mark != " ", fields, len(words)), number, mark, names))
    if not found:
        fixes = f"{option('delimiter')} or {option('encoding')}"
        raise DatasetError(f"found no header; add a first line that names the columns, or give {fixes}")
    return max(found, key=lambda each: each[0])[1:]


def _is_total(label: str, above: str, line: int) -> bool:
    """Judges by a row's first cell, and the cell of the first step above it."""
    is_total = _TOTAL.fullmatch(label) and not _TOTAL.fullmatch(above)
    is_stray = above.isdecimal() and label.isalpha() and label.lower() not in ("na", "nan", "none", "null")
    if _WORD.match(above) if is_total else is_stray:  # among words, `sum` could be the name of a task
        raise DatasetError(f"line {line} begins with {label!r:.60}; delete it, or put another column first")
    return bool(is_total)


class _Csv:
    is_typed = False

    def __init__(
        self, path: Path, columns: Columns, delimiter: str | None, decimal: str | None, encoding: str
    ) -> None:
        self._lines = functools.partial(_lines, path, encoding)
        head = itertools.islice(self._lines(), _HEAD_LINES)
        self._start, self._delimiter, self._header = _header(head, columns, delimiter or ",;\t| ")
        self.names = [name for name in self._header if name]
        if len(set(self.names)) < len(self.names):
            twice = next(name for name in self.names if self.names.count(name) > 1)
            raise DatasetError(f"line {self._start} names two columns {twice!r}; rename one")
        self.notes = [f"skipped what is above the header in line {self._start}"] * (self._start > 1)
        rows = itertools.islice(self._steps(), _HEAD_LINES)
        self._decimal = decimal or csv_cells.decimal_mark(cell for *_, cells in rows for cell in cells)

    def where(self, position: int) -> str:
        return f"line {position}"

    def _steps(self) -> Iterator[tuple[int, int, list[str]]]:
        """The rows that are steps, each with the number of repeated headers above it and its first line."""
        lines = itertools.islice(self._lines(), self._start, None)
        reader = csv.reader(lines, delimiter=self._delimiter, skipinitialspace=True, strict=True)
        width, part, line, first = len(self._header), 0, self._start + 1, list[str]()
        try:
            for cells in ([cell.strip() for cell in row] for row in reader):
                column, label = next(((i, cell) for i, cell in enumerate(cells) if cell), (0, ""))
                if (
                    label
                    and not label[0].isdigit()
                    and set(self.names) <= set(names := _names(cells, self._delimiter))
                ):
                    if [*filter(None, names)] != self.names:
                        raise DatasetError(
                            f"line {line} is a header with other columns; split the file there"
                        )
                    reading.note_once(self.notes, "skipped the repetitions of the header")
                    part += 1
                elif label and first[column:] and _is_total(label, first[column], line):
                    reading.note_once(self.notes, f"skipped the rows that begin with {label!r}")
                elif label:
                    # A trailing separator is harmless.
                    if any(cells[width:]) or any(self._header[len(cells) :]):
                        raise DatasetError(
                            f"line {line} has {counted(len(cells), 'cell')} where the header has {width}; "
                            "put quotes around values that hold the separator, or delete the line"
                        )
                    first = first or cells
                    yield part, line, (cells + [""] * width)[:width]
                line = self._start + reader.line_num + 1
        except csv.Error as error:
            raise DatasetError(f"line {line} is no CSV ({error}); mend its quotes, or use Parquet") from None

    def blocks(self) -> Iterator[Block]:
        size = 0

        def block(row: tuple[int, int, list[str]]) -> tuple[int, int]:
            nonlocal size
            size += 64 * len(row[2]) + 16 * sum(map(len, row[2]))  # about, once split into numbers
            return row[0], size // reading.PIECE_BYTES

        for (part, _), batch in itertools.groupby(self._steps(), block):
            _, lines, rows = zip(*batch, strict=True)
            columns = list(zip(self._header, zip(*rows, strict=True), strict=True))
            if any(any(cells) for name, cells in columns if not name):
                reading.note_once(self.notes, "skipped the columns that have no name")
            yield Block(
                np.array(lines), part, functools.partial(csv_cells.read, dict(columns), lines, self._decimal)
            )
