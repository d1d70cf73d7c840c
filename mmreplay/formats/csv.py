"""CSV logs with a row for each step, as programs and spreadsheets save them."""

import codecs
import contextlib
import csv
import gzip
import io
import itertools
import re
import zlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from mmreplay.errors import DatasetError, SchemaError
from mmreplay.formats import reading, table
from mmreplay.formats.csv_cells import CellReader
from mmreplay.formats.reading import option
from mmreplay.formats.source import Source
from mmreplay.formats.table_names import Columns, fold, recognised
from mmreplay.formats.table_survey import Block

_DELIMITERS = ",;\t|"
_HEADER_LINES = 200  # how far down the header may be
_MOST_CHARACTERS = 8 << 20  # of a row, which takes many times that as Python objects
_UNDECODED = re.compile("[\udc80-\udcff]")


def matches(path: Path) -> bool:
    if not path.is_file():
        return False
    if path.name.lower().removesuffix(".gz").endswith((".csv", ".tsv")):
        return True
    try:
        with _open(path, None) as file:
            head = file.read(1 << 14)
    except (OSError, EOFError, UnicodeError, zlib.error):
        return False
    is_text = "\0" not in head and not head.lstrip().startswith(("{", "[", "<"))
    return is_text and any(sum(mark in line for line in head.splitlines()) > 1 for mark in _DELIMITERS)


@contextlib.contextmanager
def read(
    path: Path,
    *,
    columns: Columns | None = None,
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
    csv.field_size_limit(max(csv.field_size_limit(), _MOST_CHARACTERS))  # a cell may hold an image
    yield table.source(_Csv(path, columns, delimiter, decimal, encoding), columns)


def _open(path: Path, encoding: str | None) -> TextIO:
    with path.open("rb") as file:
        opener: Any = gzip.open if file.read(2) == b"\x1f\x8b" else open
    with opener(path, "rb") as file:
        has_mark = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    encoding = encoding or ("utf-16" if has_mark else "utf-8")
    try:
        io.TextIOWrapper(io.BytesIO(), encoding)
    except LookupError:
        raise SchemaError(f"{option('encoding')} must name an encoding, not {encoding!r}") from None
    return opener(path, "rt", encoding=encoding, errors="surrogateescape", newline="")


def _lines(file: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(_MOST_CHARACTERS), ""), 1):
        if len(line) == _MOST_CHARACTERS:
            raise DatasetError(f"line {number} is longer than {_MOST_CHARACTERS:,} characters; use Parquet")
        if not line.isascii():
            if match := _UNDECODED.search(line):
                raise DatasetError(
                    f"line {number} has the byte {ord(match[0]) - 0xDC00:#x}, which is not {file.encoding}; "
                    f"save it as UTF-8, or give its encoding, such as {option('encoding', 'cp1252')}"
                )
            line = line.removeprefix("\ufeff")
        yield line


def _reader(lines: Iterable[str], delimiter: str, strict: bool) -> Any:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def _names(cells: list[str]) -> list[str]:
    """Folded, so that a header in capitals gives the same store. `numpy.savetxt` writes # before it."""
    return [fold(cell.lstrip("# ") if i == 0 else cell) for i, cell in enumerate(cells)]


class _Csv:
    is_typed = has_parts = False

    def __init__(
        self,
        path: Path,
        columns: Columns | None,
        delimiter: str | None,
        decimal: str | None,
        encoding: str | None,
    ) -> None:
        self._path, self._decimal, self._encoding = path, decimal, encoding
        self._header_line, self._delimiter, self._header = self._find_header(columns, delimiter)
        self.names = [name for name in self._header if name]
        if len(set(self.names)) < len(self.names):
            twice = next(name for name in self.names if self.names.count(name) > 1)
            raise DatasetError(f"line {self._header_line} names two columns {twice!r}; rename one")
        self.doubts: dict[str, str] = {}
        self.notes: list[str] = []
        if self._header_line > 1:
            self.notes.append(f"skipped what is above the header in line {self._header_line}")

    def where(self, position: int) -> str:
        return f"line {position}"

    def _find_header(self, columns: Columns | None, delimiter: str | None) -> tuple[int, str, list[str]]:
        """The line that names the most fields; among equals, the first of the widest."""
        best: tuple[tuple[int, int], int, str, list[str]] = ((0, 0), 0, "", [])
        with _open(self._path, self._encoding) as file:
            for number, line in enumerate(itertools.islice(_lines(file), _HEADER_LINES), 1):
                if number == 1 and line[:8].count("\0") > 2:
                    fix = option("encoding", "utf-16-le")
                    raise DatasetError(f"line 1 is not UTF-8 text; give its encoding, such as {fix}")
                for mark in delimiter or _DELIMITERS:
                    names = _names(next(_reader([line], mark, False), []))
                    words = [name for name in names if name and not re.match(r"[-+\[(]*[.,]?\d", name)]
                    is_row = len(words) < sum(map(bool, names)) / 2
                    if best[0][0] > 1 and is_row and mark == best[2]:
                        return best[1:]
                    fields = recognised(names if columns else words, columns) if len(names) > 1 else 0
                    if (score := (fields, len(words))) > best[0]:
                        best = (score, number, mark, names)
        if not best[1]:
            raise DatasetError("it has no header; add a first line with the names of the columns")
        if len(best[3]) == 1 and not columns:
            raise DatasetError(
                f"line {best[1]} has one column, {best[3][0]!r:.80}; give {option('delimiter')}"
            )
        return best[1:]

    def _records(self) -> Iterator[tuple[int, list[str]]]:
        """The rows below the header that are not empty, each with its first line."""
        with _open(self._path, self._encoding) as file:
            reader = _reader(itertools.islice(_lines(file), self._header_line, None), self._delimiter, True)
            line, width = self._header_line + 1, len(self._header)
            try:
                for cells in reader:
                    if any(map(str.strip, cells)):
                        yield line, cells if len(cells) == width else self._fitted(cells, line)
                    line = self._header_line + reader.line_num + 1
            except csv.Error as error:
                raise DatasetError(f"line {line} is no CSV ({error}); mend its quotes") from None

    def _fitted(self, cells: list[str], line: int) -> list[str]:
        """A trailing separator does no harm. Any other difference may have shifted the values."""
        width = len(self._header)
        if any(map(str.strip, cells[width:])) or any(self._header[len(cells) :]):
            fix = "put quotes around values that hold the separator" if len(cells) > width else "complete it"
            raise DatasetError(
                f"line {line}, {self._delimiter.join(cells)[:60]!r}, has {len(cells)} cells where the header "
                f"has {width}; {fix}, or delete the line"
            )
        return (cells + [""] * width)[:width]

    def blocks(self, names: Sequence[str], texts: Collection[str]) -> Iterator[Block]:
        reader, records = CellReader(self._decimal), self._records()
        places = {name: i for i, name in enumerate(self._header)}
        while batch := list(_batch(records)):
            lines = np.array([line for line, _ in batch])
            columns = list(zip(*(cells for _, cells in batch), strict=True))
            self._check_unnamed(columns)
            yield Block(
                lines,
                {name: reader.read(name, columns[places[name]], lines, name in texts) for name in names},
            )
        self.doubts = reader.doubts()

    def _check_unnamed(self, columns: list[tuple[str, ...]]) -> None:
        for i, name in enumerate(self._header):
            if not name and any(map(str.strip, columns[i])):
                reading.note_once(self.notes, f"skipped column {i + 1}, which has no name")


def _batch(records: Iterator[tuple[int, list[str]]]) -> Iterator[tuple[int, list[str]]]:
    size = 0
    for record in records:
        yield record
        size += 64 * len(record[1]) + 16 * sum(map(len, record[1]))  # about, once split into numbers
        if size >= reading.PIECE_BYTES:
            return
