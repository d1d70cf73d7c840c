"""What the formats of named .npy arrays share: finding files, the arrays' roles, and reading abreast."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from mmreplay.errors import DatasetError
from mmreplay.formats.choice import Choice
from mmreplay.formats.containers.npy import Array
from mmreplay.formats.named.roles import Roles
from mmreplay.formats.reading import Columns, box, listed, natural, option, row_bytes, slices
from mmreplay.formats.source import Steps
from mmreplay.schema import trees
from mmreplay.system.markup import counted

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


class Layout(Roles):
    """The roles of the first file's arrays, which every file must have in the same shapes and dtypes.

    Args:
        chosen: The arrays of "obs", "action" and "reward".
        scalars: Flags and the like, whose rows may have the shape () or (1,), as the reward's may.
        extras: Arrays that are kept if they can be.
        others: Further arrays that are read.
        choice: What it drops is not read, but for scalars.
    """

    def __init__(
        self,
        arrays: Mapping[str, Array],
        chosen: Mapping[str, list[str]],
        scalars: Sequence[str],
        extras: Sequence[str],
        others: Sequence[str] = (),
        choice: Choice | None = None,
    ) -> None:
        obs, action = chosen["obs"], chosen["action"]
        if not obs or not action:
            raise DatasetError(f"it has no {'action' if obs else 'observation'} among {', '.join(arrays)}")
        self._scalars, self._known, self.notes = [*chosen["reward"], *scalars], set(arrays), list[str]()
        needed = [*obs, *action, *self._scalars, *others]
        for key in needed:
            if (array := arrays.get(key)) is None:
                raise DatasetError(f"it has no array {key}, only {', '.join(arrays)}")
            if array.dtype.hasobject:
                raise DatasetError(f"{array.name} holds pickled objects, which are never loaded")
            if array.kind != "number" or array.rows < 0:
                raise DatasetError(f"{array.name} holds {array.dtype} {array.shape}, not rows of numbers")
            if key in self._scalars and array.shape not in ((), (1,)):
                raise DatasetError(f"{array.name} has rows of shape {array.shape}, not one number a row")
        kept = [
            key for key in extras if (arrays[key].kind, arrays[key].rows) == ("number", arrays[obs[0]].rows)
        ]
        if skipped := [key for key in extras if key not in kept]:
            self.notes.append(f"skipped what is not numbers for each row: {', '.join(skipped)}")
        self._kinds = {key: (arrays[key].shape, arrays[key].dtype) for key in (*needed, *kept)}
        spaces = {
            key: box(key, () if key in self._scalars else arrays[key].shape, arrays[key].dtype)
            for key in (*obs, *action, *chosen["reward"], *kept)
        }
        super().__init__(spaces, chosen, choice=choice)
        read = {*self.needed, *self._scalars, *others}
        self._kinds = {key: kind for key, kind in self._kinds.items() if key in read}
        self.row_bytes = sum(row_bytes(key, *kind) for key, kind in self._kinds.items())

    @classmethod
    def _nest(cls, names: list[str]) -> Any:
        """Here a slash is part of a key."""
        return {name: name for name in sorted(names)} if len(names) > 1 else super()._nest(names)

    def between(self, rows: Rows, following: Rows | None, **flags: Any) -> Steps:
        """The steps from these rows to the observations of the following ones."""
        next_obs = following and trees.map(following.__getitem__, self._nests["obs"])
        return replace(self.steps(rows), next_obs=next_obs, **flags)

    def count(self, arrays: Mapping[str, Array], file: str) -> int:
        """The number of rows in a file, once it proves to fit."""
        for key, kind in self._kinds.items():
            if key not in arrays:
                raise DatasetError(f"{file} lacks the array {key}, which the first file has")
            array, first = arrays[key], arrays[next(iter(self._kinds))]
            if array.rows < 0 or (array.shape, array.dtype) != kind:
                raise DatasetError(
                    f"{array.name} has rows of {array.dtype} {array.shape}, "
                    f"but the first file has {kind[1]} {kind[0]}"
                )
            if array.rows != first.rows:
                raise DatasetError(
                    f"{array.name} has {counted(array.rows, 'row')}, but {first.name} has {first.rows:,}"
                )
        if new := sorted(arrays.keys() - self._known):
            self.notes.append(f"skipped what {file} has and the first file lacks: {', '.join(new)}")
            self._known.update(new)
        return first.rows

    def pieces(self, arrays: Mapping[str, Array], count: int, bytes_a_row: int = 0) -> Iterator[Rows]:
        """The next `count` rows."""
        for part in slices(count, bytes_a_row or self.row_bytes):
            rows = {key: arrays[key].take(part.stop - part.start) for key in self._kinds}
            yield rows | {key: rows[key].reshape(-1) for key in self._scalars}

    def skip(self, arrays: Mapping[str, Array], count: int | None = None) -> None:
        for key in self._kinds:
            arrays[key].skip(count)


def overlapping(pieces: Iterable[Rows]) -> Iterator[Rows]:
    """Each piece begins with the last row of the one before, so that every two neighbours meet once."""
    last = None
    for rows in pieces:
        if last is not None:
            rows = {key: np.concatenate([last[key], values]) for key, values in rows.items()}
        last = trees.take(rows, slice(-1, None))
        yield rows
