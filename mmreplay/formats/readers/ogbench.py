"""OGBench's .npz files, where `terminals` marks the row of each episode's final observation."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from mmreplay.errors import DatasetError
from mmreplay.formats.containers import npy
from mmreplay.formats.named import npz
from mmreplay.formats.reading import option
from mmreplay.formats.source import Source, Steps
from mmreplay.schema import arguments, trees

_NEEDED = {"observations", "actions", "terminals"}


def matches(path: Path) -> bool:
    return any(_is_dataset(npy.zip_keys(file)) for file in npz.files(path)[:3])


def _is_dataset(keys: set[str]) -> bool:
    # D4RL's arrays have the same names and other rules. OGBench's loader adds rewards only with masks.
    return keys >= _NEEDED and "timeouts" not in keys and ("rewards" not in keys or "masks" in keys)


@contextlib.contextmanager
def read(path: Path, *, split: str | None = None) -> Iterator[Source]:
    files, notes = _files(path, split)
    with npy.in_zip(files[0]) as arrays:
        if "timeouts" in arrays:
            raise DatasetError("it has timeouts, so its terminals are D4RL's; save the arrays as HDF5")
        reward, valids, others = (
            [key] * (key in arrays) for key in ("rewards", "valids", "next_observations")
        )
        extras = [key for key in arrays if key not in (*_NEEDED, *reward, *valids, *others)]
        roles = {"obs": ["observations"], "action": ["actions"], "reward": reward}
        layout = npz.Layout(arrays, roles, ["terminals", *valids], extras, others)
        total = layout.count(arrays, files[0].name) * len(files)
    layout.notes += notes
    if not others:
        lost = ", ".join(key for key in ("actions", "rewards", *extras) if key in arrays)
        layout.notes.append(f"skipped {lost} in the rows of final observations, which begin no step")
    steps = _transitions if others else _trajectories
    pieces = (_in_split(piece, _split(file)) for file in files for piece in steps(file, layout))
    yield layout.source(pieces, total=total, notes=layout.notes)


def _split(file: Path) -> str:
    return "val" if file.stem.endswith("-val") else "train"


def _in_split(piece: Steps, split: str) -> Steps:
    ends = np.flatnonzero(piece.flag("is_last")).tolist() + [len(piece) - 1] * piece.is_cut
    return replace(piece, infos=dict.fromkeys(ends, {"split": split}))


def _files(path: Path, split: str | None) -> tuple[list[Path], list[str]]:
    """The split's files, and a note on the other split."""
    if split is not None:
        arguments.one_of("split", split, ("train", "val", "all"))
    files = npz.files(path)
    if not path.is_dir():
        stem = path.stem.removesuffix("-val")
        twin = path.with_stem(f"{stem}-val" if stem == path.stem else stem)
        files += [twin] if twin.exists() else []
    if not files:
        raise DatasetError("it holds no .npz file")
    # The shards of one dataset differ only in a number at the end.
    names = sorted({re.sub(r"([-_]?(?<![v0-9])[0-9]+)?(-val)?$", "", file.stem) for file in files})
    if len(names) > 1:
        raise DatasetError(f"it holds several datasets, such as {names[0]} and {names[1]}; give one file")
    if split == "all":
        return sorted(files, key=_split), []
    splits = {file: _split(file) for file in files}
    split = split or (min(splits.values()) if path.is_dir() else splits[path])
    if split not in splits.values():
        raise DatasetError(f"it has no file of the split {split}")
    others = set(splits.values()) - {split}
    notes = [f"skipped the split {other}, which {option('split', other)} imports" for other in others]
    return [file for file in files if splits[file] == split], notes


def _trajectories(file: Path, layout: npz.Layout) -> Iterator[Steps]:
    with npy.in_zip(file) as arrays:
        rows = None
        for rows in npz.overlapping(layout.pieces(arrays, layout.count(arrays, file.name))):
            is_final = _is_final(rows)
            starts = np.flatnonzero(~is_final[:-1])
            following = {"observations": rows["observations"][starts + 1]}
            yield layout.between(trees.take(rows, starts), following, truncated=is_final[starts + 1])
        if rows is not None and not _is_final(rows)[-1]:
            yield layout.between(trees.take(rows, slice(-1, None)), None, is_cut=True)


def _is_final(rows: npz.Rows) -> np.ndarray:
    """The loader's compact form sets `terminals` on two rows, and tells the final one by `valids`."""
    return np.asarray(rows["valids"] == 0 if "valids" in rows else rows["terminals"] != 0)


def _transitions(file: Path, layout: npz.Layout) -> Iterator[Steps]:
    """The loader's other form: each row is a step, and `terminals` marks the last of an episode."""
    with npy.in_zip(file) as arrays:
        left = layout.count(arrays, file.name)
        for rows in layout.pieces(arrays, left):
            ends, following = rows["terminals"] != 0, {"observations": rows["next_observations"]}
            left -= len(ends)
            yield layout.between(rows, following, truncated=ends, is_cut=not left and not ends[-1])
