"""The Zarr replay buffers of diffusion_policy and UMI: arrays in data/, cut up by meta/episode_ends."""

import contextlib
import math
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from mmreplay.errors import DatasetError
from mmreplay.formats.containers import folders
from mmreplay.formats.containers.zarr2 import Array, Files
from mmreplay.formats.named.roles import Roles, Texts, choose, lone_done, taker, under
from mmreplay.formats.reading import MOST_INFO_VALUES, Columns, as_json, box, check_size, option, slices
from mmreplay.formats.source import Source, Steps, with_endings, with_next_obs
from mmreplay.schema import arguments

_SIGN = "meta/episode_ends/.zarray"


def matches(path: Path) -> bool:
    if not path.is_file():
        return bool(_roots(path))
    try:
        with zipfile.ZipFile(path) as archive:
            return bool(_prefixes(archive))
    except zipfile.BadZipFile:
        return path.name.endswith(".zarr.zip")  # so that the message is about the damage


@contextlib.contextmanager
def read(
    path: Path, *, columns: Columns = None, missing_chunks: str = "error", ending: str | None = None
) -> Iterator[Source]:
    fills = arguments.one_of("missing_chunks", missing_chunks, ("error", "fill")) == "fill"
    notes: list[str] = []
    with _opened(path) as files:
        if files.read(_SIGN) is None:
            raise DatasetError("it is a Zarr v3 group, and only v2, which diffusion_policy writes, is read")
        ends = _episode_ends(Array(files, "meta/episode_ends", fills))
        if empty := np.count_nonzero(np.diff(ends, prepend=0) == 0):
            notes.append(f"skipped {empty:,} episodes without rows")
        arrays, spaces = _step_arrays(files, int(ends[-1]), fills, notes)
        action = under("action", arrays) or under("actions", arrays)
        reward = under("reward", arrays) or under("rewards", arrays)
        flags = {flag: [flag] * (flag in arrays) for flag in ("terminated", "truncated")}
        obs = [name for name in arrays if name not in (*action, *reward, *flags, "done", "dones")]
        usual = {"obs": obs, "action": action, "reward": reward, **flags}
        chosen = choose(columns, usual, arrays)
        if not chosen["action"]:
            notes.append(f"it has no action array; {option('columns', 'action=NAME')} names one or several")
        roles = Roles(spaces, chosen)
        steps = _steps(
            arrays, roles, ends, _episode_arrays(files, len(ends), fills, notes), lone_done(spaces, chosen)
        )
        info = files.document(".zattrs").values
        source = roles.source(with_next_obs(steps), total=int(ends[-1]), info=info, notes=notes)
        yield with_endings(source, ending)


def _roots(path: Path) -> list[Path]:
    def is_dataset(folder: Path) -> bool:
        return (folder / _SIGN).is_file() or (folder / "meta/episode_ends/zarr.json").is_file()

    if path.name in ("data", "meta") and is_dataset(path.parent):
        return [path.parent]
    return folders.find(path, is_dataset, 1)


def _prefixes(archive: zipfile.ZipFile) -> list[Path]:
    """Zipping a group by hand puts it in a folder."""
    names = {name for name in archive.namelist() if f"/{name}".endswith(f"/{_SIGN}")}
    return sorted(Path(name.removesuffix(_SIGN)) for name in names)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Files]:
    if not path.is_file():
        yield Files(folders.only(_roots(path), "meta/episode_ends"))
        return
    with zipfile.ZipFile(path) as archive:
        prefix = folders.only(_prefixes(archive), "meta/episode_ends")
        yield Files(path, archive, "".join(f"{part}/" for part in prefix.parts))


def _episode_ends(array: Array) -> np.ndarray:
    if len(array.shape) != 1 or array.dtype.kind not in "iu":
        raise DatasetError(f"{array.name} must be a list of integers, not {array.dtype} of {array.shape}")
    check_size(array.name, 8 * array.shape[0])
    ends = np.concatenate([np.zeros(1, np.int64), *(block.astype(np.int64) for block in array.blocks())])
    if (ends[1:] < ends[:-1]).any():
        raise DatasetError(f"{array.name} must not decrease, or be negative")
    if not ends[-1]:
        raise DatasetError("it holds no step")
    return ends[1:]


def _step_arrays(
    files: Files, rows: int, fills: bool, notes: list[str]
) -> tuple[dict[str, Array], dict[str, Any]]:
    arrays, spaces = {}, {}
    for name in files.arrays("data"):
        array = Array(files, f"data/{name}", fills)
        if array.shape[:1] != (rows,):
            raise DatasetError(f"{array.name} has the shape {array.shape}, but episode_ends ends at {rows:,}")
        if array.dtype.kind in "biuf" and all(array.shape):
            arrays[name], spaces[name] = array, box(name, array.shape[1:], array.dtype.newbyteorder("="))
        elif array.dtype.kind == "U" and len(array.shape) == 1:
            texts = Texts()
            for block in array.blocks():
                texts.see(0, block.tolist())
            arrays[name], spaces[name] = array, texts.space()
        else:
            notes.append(f"skipped {array.name}: {array.dtype} of shape {array.shape} cannot be stored")
    return arrays, spaces


def _episode_arrays(files: Files, episodes: int, fills: bool, notes: list[str]) -> dict[str, Array]:
    arrays = {}
    for name in files.arrays("meta"):
        array = Array(files, f"meta/{name}", fills)
        is_small = math.prod(array.shape[1:]) <= MOST_INFO_VALUES
        if array.shape[:1] != (episodes,) or array.dtype.kind not in "biufSU" or not is_small:
            notes.append(f"skipped {array.name}: it is not a small, plain value for each episode")
        elif name != "episode_ends":
            arrays[name] = array
    return arrays


def _steps(
    arrays: dict[str, Array], roles: Roles, ends: np.ndarray, metadata: dict[str, Array], done: str | None
) -> Iterator[Steps]:
    readers = {name: taker(array.blocks(), array.name) for name, array in arrays.items()}
    infos = {name: taker(array.blocks(), array.name) for name, array in metadata.items()}
    episode = 0
    for part in slices(int(ends[-1]), roles.row_bytes):
        is_last, ended = np.zeros(part.stop - part.start, bool), {}
        while episode < len(ends) and ends[episode] <= part.stop:
            info = {name: as_json(take(1)[0]) for name, take in infos.items()}
            if ends[episode] > (ends[episode - 1] if episode else 0):
                ended[int(ends[episode]) - 1 - part.start] = info
            episode += 1
        is_last[list(ended)] = True
        values = {name: take(len(is_last)) for name, take in readers.items()}
        piece = roles.steps(values, is_last)
        piece.done = done and values[done].reshape(-1)
        piece.infos = ended if infos else {}
        yield piece
