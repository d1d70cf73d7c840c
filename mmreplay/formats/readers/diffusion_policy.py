"""The Zarr replay buffers of diffusion_policy and UMI: arrays in data/, cut up by meta/episode_ends."""

import contextlib
import math
import zipfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from mmreplay.errors import DatasetError
from mmreplay.formats.choice import Choice
from mmreplay.formats.containers import folders, zarr_groups
from mmreplay.formats.containers.arrays import Array
from mmreplay.formats.containers.zarr_groups import Group
from mmreplay.formats.named.roles import ENDINGS, Roles, Texts, choose, lone_done, under
from mmreplay.formats.reading import (
    MOST_INFO_VALUES,
    Columns,
    as_json,
    box,
    check_size,
    option,
    slices,
)
from mmreplay.formats.source import Source, Steps, with_endings, with_next_obs
from mmreplay.schema import arguments
from mmreplay.system.markup import counted, worded

_SIGNS = ("meta/episode_ends/.zarray", "meta/episode_ends/zarr.json")


def matches(path: Path) -> bool:
    try:
        return bool(_roots(path))
    except zipfile.BadZipFile:
        return path.name.endswith(".zarr.zip")  # so that the message is about the damage


@contextlib.contextmanager
def read(
    path: Path,
    *,
    choice: Choice,
    columns: Columns = None,
    missing_chunks: str = "error",
    ending: str | None = None,
) -> Iterator[Source]:
    fills = arguments.one_of("missing_chunks", missing_chunks, ("error", "fill")) == "fill"
    notes: list[str] = []
    with opened(path, fills) as group:
        metadata = group.arrays("meta")
        ends = _episode_ends(metadata.pop("episode_ends"))
        if empty := np.count_nonzero(np.diff(ends, prepend=0) == 0):
            notes.append(worded(empty, "skipped {} episode[|s] without rows"))
        spaces = _spaces(group.arrays("data"), int(ends[-1]), notes)
        action = under("action", spaces) or under("actions", spaces)
        reward = under("reward", spaces) or under("rewards", spaces)
        flags = {flag: [flag] * (flag in spaces) for flag in ENDINGS}
        obs = [name for name in spaces if name not in (*action, *reward, *flags, "done", "dones")]
        chosen = choose(columns, {"obs": obs, "action": action, "reward": reward, **flags}, spaces)
        if not chosen["action"]:
            notes.append(f"it has no action array; {option('columns', 'action=NAME')} names one or several")
        for name, array in list(metadata.items()):
            is_plain = array.kind != "other" or array.dtype.kind == "S"
            if array.rows != len(ends) or not is_plain or math.prod(array.shape) > MOST_INFO_VALUES:
                notes.append(f"skipped {array.name}: it is not a small, plain value for each episode")
                del metadata[name]
        roles = Roles(spaces, chosen, lone_done(spaces, chosen), choice)
        arrays = {
            name: array for name, array in group.arrays("data", keeps=True).items() if name in roles.needed
        }
        steps = with_next_obs(_steps(arrays, roles, ends, metadata))
        source = roles.source(steps, total=int(ends[-1]), info=group.attributes(), notes=notes)
        yield with_endings(source, ending)


def opened(path: Path, fills: bool = False) -> contextlib.AbstractContextManager[Group]:
    """The one dataset that a folder or a zip file holds."""
    root = folders.only(_roots(path), "meta/episode_ends")
    return zarr_groups.in_zip(path, root, fills) if path.is_file() else zarr_groups.in_folder(root, fills)


def _roots(path: Path) -> list[Path]:
    """The datasets' folders. Those in a zip file are relative to its top."""

    def is_dataset(folder: Path) -> bool:
        return any((folder / sign).is_file() for sign in _SIGNS)

    if path.is_file():
        with zipfile.ZipFile(path) as archive:
            names = [Path(name) for name in archive.namelist() if name.endswith(_SIGNS)]
        return sorted({name.parents[2] for name in names if name.parts[-3] == "meta"})
    if path.name in ("data", "meta") and is_dataset(path.parent):
        return [path.parent]
    return folders.find(path, is_dataset, 1)


def _episode_ends(array: Array) -> np.ndarray:
    if array.rows < 0 or array.shape or array.dtype.kind not in "iu":
        raise DatasetError(f"{array.name} must be a list of integers")
    check_size(array.name, 8 * array.rows)
    ends = np.concatenate([np.zeros(1, np.int64), *(block.astype(np.int64) for block in array.blocks())])
    if (ends[1:] < ends[:-1]).any():
        raise DatasetError(f"{array.name} must not decrease, or be negative")
    if not ends[-1]:
        raise DatasetError("it holds no step")
    return ends[1:]


def _spaces(arrays: dict[str, Array], rows: int, notes: list[str]) -> dict[str, object]:
    """Those of the arrays that can be stored. It reads the texts to measure them."""
    spaces = {}
    for name, array in arrays.items():
        if array.rows != rows:
            found = max(array.rows, 0)
            raise DatasetError(f"{array.name} has {counted(found, 'row')}, but episode_ends ends at {rows:,}")
        if array.kind == "number":
            spaces[name] = box(name, array.shape, array.dtype)
        elif array.kind == "text" and not array.shape:
            texts = Texts()
            for block in array.blocks():
                texts.see(0, block.tolist())
            spaces[name] = texts.space()
        else:
            notes.append(f"skipped {array.name}: rows of {array.dtype} {array.shape} cannot be stored")
    return spaces


def _steps(
    arrays: dict[str, Array], roles: Roles, ends: np.ndarray, metadata: dict[str, Array]
) -> Iterator[Steps]:
    episode = 0
    for part in slices(int(ends[-1]), roles.row_bytes):
        is_last, ended = np.zeros(part.stop - part.start, bool), {}
        while episode < len(ends) and ends[episode] <= part.stop:
            info = {name: as_json(array.take(1)[0]) for name, array in metadata.items()}
            if ends[episode] > (ends[episode - 1] if episode else 0):
                ended[int(ends[episode]) - 1 - part.start] = info
            episode += 1
        is_last[list(ended)] = True
        piece = roles.steps({name: array.take(len(is_last)) for name, array in arrays.items()}, is_last)
        piece.infos = ended if metadata else {}
        yield piece
