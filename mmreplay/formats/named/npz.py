"""What the formats of named .npy arrays share: finding files, the arrays' roles, and reading abreast."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mmreplay.errors import DatasetError
from mmreplay.formats.containers.npy import Array
from mmreplay.formats.reading import Columns, box, listed, natural, option, row_bytes, slices
from mmreplay.schema import trees

Rows = dict[str, np.ndarray]


def files(path: Path, *subfolders: str, wanted: Callable[[Path], Any] = lambda file: True) -> list[Path]:
    """The file itself, or the .npz files in the folder or else in the first subfolder that has some."""
    if not path.is_dir():
        return [path]
    for folder in (path, *(path / name for name in subfolders)):
        # macOS leaves a hidden twin beside each file that it copies.
        if found := [file for file in folder.glob("[!.]*.npz") if wanted(file)]:
            return sorted(found, key=lambda file: natural(file.name))
    return []


def chosen(columns: Columns, **defaults: list[str]) -> dict[str, list[str]]:
    """The arrays' names for each field that `columns` may set."""
    given = {field: listed(keys) for field, keys in (columns or {}).items()}
    if unknown := given.keys() - defaults.keys():
        raise DatasetError(
            f"{option('columns')} takes only {' and '.join(defaults)} here, not {min(unknown)}"
        )
    return defaults | given


class Layout:
    """Which arrays make which field. Every file must have them as the first does."""

    def __init__(
        self,
        arrays: Mapping[str, Array],
        *,
        obs: Sequence[str],
        action: Sequence[str],
        scalars: Sequence[str],
        extras: Sequence[str],
        others: Sequence[str] = (),
    ) -> None:
        """`scalars` are the reward and the flags, whose rows may have the shape () or (1,)."""
        if not obs or not action:
            raise DatasetError(f"it has no {'action' if obs else 'observation'} among {', '.join(arrays)}")
        self._obs, self._action, self._scalars = obs, action, scalars
        self.notes: list[str] = []
        needed = [*obs, *action, *scalars, *others]
        if missing := [key for key in needed if key not in arrays]:
            raise DatasetError(f"it has no array {missing[0]}, only {', '.join(arrays)}")
        for array in (arrays[key] for key in needed):
            if array.dtype.hasobject:
                raise DatasetError(f"{array.name} holds pickled objects, which are never loaded")
            if not _is_storable(array):
                raise DatasetError(f"{array.name} holds {array.dtype} {array.shape}, not rows of numbers")
        for array in (arrays[key] for key in scalars):
            if array.shape not in ((), (1,)):
                raise DatasetError(f"{array.name} has rows of shape {array.shape}, not one number a row")
        rows = arrays[obs[0]].rows
        self._extras = [key for key in extras if _is_storable(arrays[key]) and arrays[key].rows == rows]
        if skipped := [key for key in extras if key not in self._extras]:
            self.notes.append(f"skipped what is not numbers for each row: {', '.join(skipped)}")
        self._kinds = {key: (arrays[key].shape, arrays[key].dtype) for key in (*needed, *self._extras)}
        self._known = set(arrays)
        self.bytes_a_row = sum(row_bytes(key, *kind) for key, kind in self._kinds.items())

    def spaces(self, reward: str) -> dict[str, Any]:
        """As arguments of `Source`."""
        from gymnasium.spaces import Dict

        boxes = {
            key: box(key, () if key in self._scalars else shape, dtype)
            for key, (shape, dtype) in self._kinds.items()
        }
        return {
            "observation_space": _one_or_all(boxes, self._obs, Dict),
            "action_space": _one_or_all(boxes, self._action, Dict),
            "reward_space": boxes.get(reward),
            "extras": self.extras(boxes),
        }

    def obs(self, rows: Rows) -> Any:
        return _one_or_all(rows, self._obs, dict)

    def action(self, rows: Rows) -> Any:
        return _one_or_all(rows, self._action, dict)

    def extras(self, rows: Mapping[str, Any]) -> dict[str, Any] | None:
        return {key: rows[key] for key in self._extras} or None

    def count(self, arrays: Mapping[str, Array], file: str) -> int:
        """The number of rows in a file, once it proves to fit."""
        for key, kind in self._kinds.items():
            if key not in arrays:
                raise DatasetError(f"{file} lacks the array {key}, which the first file has")
            array, first = arrays[key], arrays[self._obs[0]]
            if array.rows < 0 or (array.shape, array.dtype) != kind:
                raise DatasetError(
                    f"{array.name} has rows of {array.dtype} {array.shape}, "
                    f"but the first file has {kind[1]} {kind[0]}"
                )
            if array.rows != first.rows:
                raise DatasetError(
                    f"{array.name} has {array.rows:,} rows, but {first.name} has {first.rows:,}"
                )
        if new := sorted(arrays.keys() - self._known):
            self.notes.append(f"skipped what {file} has and the first file lacks: {', '.join(new)}")
            self._known.update(new)
        return first.rows

    def pieces(self, arrays: Mapping[str, Array], count: int, bytes_a_row: int = 0) -> Iterator[Rows]:
        """The next `count` rows."""
        for part in slices(count, bytes_a_row or self.bytes_a_row):
            rows = {key: arrays[key].take(part.stop - part.start) for key in self._kinds}
            yield rows | {key: rows[key].reshape(-1) for key in self._scalars}

    def skip(self, arrays: Mapping[str, Array], count: int | None = None) -> None:
        for key in self._kinds:
            arrays[key].skip(count)


def _is_storable(array: Array) -> bool:
    return array.kind == "number" and array.rows >= 0


def _one_or_all(values: Mapping[str, Any], keys: Sequence[str], nest: Callable[[Any], Any]) -> Any:
    return values[keys[0]] if len(keys) == 1 else nest({key: values[key] for key in keys})


def overlapping(pieces: Iterable[Rows]) -> Iterator[Rows]:
    """Each piece begins with the last row of the one before, so that every two neighbours meet once."""
    last = None
    for rows in pieces:
        if last is not None:
            rows = {key: np.concatenate([last[key], values]) for key, values in rows.items()}
        last = trees.take(rows, slice(-1, None))
        yield rows
