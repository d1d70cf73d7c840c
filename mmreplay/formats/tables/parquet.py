"""Parquet logs with a row for each step: a file, or a folder of parts."""

import bisect
import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np

from mmreplay.errors import DatasetError
from mmreplay.formats import reading
from mmreplay.formats.containers import arrow
from mmreplay.formats.containers.arrays import OddValues
from mmreplay.formats.reading import Columns, natural
from mmreplay.formats.source import Source
from mmreplay.formats.tables import table
from mmreplay.formats.tables.table_names import listing
from mmreplay.formats.tables.table_survey import Block, Cells
from mmreplay.system.optional import require

_SUFFIXES = (".parquet", ".parq", ".pq")


def matches(path: Path) -> bool:
    if path.is_dir():
        return any(_parts(path))
    with path.open("rb") as file:
        return file.read(4) == b"PAR1" or path.suffix.lower() in _SUFFIXES


@contextlib.contextmanager
def read(path: Path, *, columns: Columns = None, ending: str | None = None) -> Iterator[Source]:
    log = _Parquet(path)
    for folder in path.absolute().parents[:3]:
        if (folder / "meta" / "info.json").is_file():
            log.notes.append(f"read it as a log, without the videos and tasks that importing {folder} gives")
    yield table.source(log, columns, ending)


def _parts(folder: Path) -> Iterator[Path]:
    """Spark and Dask keep their own files under names that start with a dot or an underscore."""
    for path in folder.rglob("*"):
        if path.suffix.lower() in _SUFFIXES and path.is_file():
            if not any(part.startswith((".", "_")) for part in path.relative_to(folder).parts):
                yield path


def _flattened(name: str, array: Any) -> Iterator[tuple[str, Any]]:
    if require("pyarrow", "arrow").types.is_struct(array.type):
        for member, values in zip(array.type, array.flatten(), strict=True):
            yield from _flattened(f"{name}/{member.name}", values)
    else:
        yield name, array


class _Parquet:
    is_typed = True

    def __init__(self, path: Path) -> None:
        self._arrow = require("pyarrow", "arrow")
        self._folder = path if path.is_dir() else None
        self._paths = sorted(_parts(path), key=lambda part: natural(str(part))) if self._folder else [path]
        if not self._paths:
            raise DatasetError("it holds no Parquet file")
        self.notes: list[str] = []
        self._starts = [0]
        for part in self._paths:
            with arrow.opened(part, part.name) as file:
                empty = [(each.name, self._arrow.nulls(0, each.type)) for each in file.schema_arrow]
                names = [name for column in empty for name, _ in _flattened(*column)]
                self._starts.append(self._starts[-1] + file.metadata.num_rows)
            if len(set(names)) < len(names):
                raise DatasetError(f"two columns have the same name, among {listing(names)}")
            names += [name for name in self._partition(part) if name not in names]
            if part is self._paths[0]:
                self.names = names
            elif different := sorted(set(names) ^ set(self.names)):
                raise DatasetError(
                    f"only one of {self._paths[0].name} and {part.name} has {listing(different)}"
                )
        self.names = [name for name in self.names if not name.startswith("__index_level_")]

    def where(self, position: int) -> str:
        part = bisect.bisect_right(self._starts, position) - 1
        within = f" of {self._paths[part].relative_to(self._folder)}" if self._folder else ""
        return f"row {position - self._starts[part]} (from 0){within}"

    def _partition(self, path: Path) -> dict[str, str]:
        """The columns that folders such as `episode=3` stand for."""
        folders = path.relative_to(self._folder).parts[:-1] if self._folder else ()
        pairs = (folder.split("=", 1) for folder in folders if "=" in folder)
        return {unquote(name): unquote(value) for name, value in pairs}

    def blocks(self) -> Iterator[Block]:
        for number, path in enumerate(self._paths):
            start = self._starts[number]
            constants = self._partition(path)
            with arrow.opened(path, path.name) as file:
                for batch in _batches(file):
                    rows = batch.num_rows
                    arrays = {name: self._arrow.repeat(value, rows) for name, value in constants.items()}
                    for name, array in zip(batch.schema.names, batch.columns, strict=True):
                        arrays.update(_flattened(name, array))
                    positions = np.arange(start, start + rows)
                    yield Block(positions, number, functools.partial(self._cells, arrays, positions))
                    start += rows
            if start != self._starts[number + 1]:
                raise DatasetError(f"{path.name} does not have the number of rows that it declares")

    def _cells(self, arrays: dict[str, Any], positions: np.ndarray, name: str, as_text: bool) -> Cells:
        is_empty = arrays[name].is_null().to_numpy(zero_copy_only=False)
        if is_empty.all():
            return Cells(np.zeros(len(positions)), is_empty)
        present = positions[~is_empty]
        try:
            values, shape = arrow.unnested(arrays[name].drop_null(), "it")
        except OddValues as error:
            raise DatasetError(self.where(present[error.row]) + str(error).removeprefix("it")) from None
        kind = arrow.kind_and_dtype(values)[0]
        if kind == "number" and all(shape):
            found = values.to_numpy(zero_copy_only=False).reshape(len(present), *shape)
        elif not shape and (as_text or kind == "text"):
            found = np.array(list(map(str, values.to_pylist())), object)
        else:
            held = "an empty list" if 0 in shape else f"{'a list of' if shape else 'the type'} {values.type}"
            raise DatasetError(f"{self.where(present[0])} has {held}, which a store cannot hold")
        return Cells.at(~is_empty, found, len(positions)) if is_empty.any() else Cells(found, is_empty)


def _batches(file: Any) -> Iterator[Any]:
    """A row group can be of any size, and a few bytes of it can stand for millions of values."""
    for number in range(file.num_row_groups):
        group = file.metadata.row_group(number)
        if not group.num_rows:
            continue
        chunks = [group.column(i) for i in range(group.num_columns)]
        size = (
            sum(max(8 * chunk.num_values, chunk.total_uncompressed_size) for chunk in chunks)
            // group.num_rows
        )
        reading.check_size("one row", size)
        rows = min(group.num_rows, reading.piece_rows(size))
        yield from file.iter_batches(rows, [number], use_threads=False)
