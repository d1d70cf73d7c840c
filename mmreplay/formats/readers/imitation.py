"""The trajectories of `imitation`: an .npz file or, since its version 0.4, a folder of Arrow files.

Each has one more observation than it has actions. Its `terminal` says that it ended, but not why: it is
the `done` of a Stable-Baselines3 `VecEnv`, which puts the reason in the last step's info.
"""

import contextlib
import itertools
import json
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from mmreplay.errors import DatasetError
from mmreplay.formats.containers import arrow, documents, folders, npy
from mmreplay.formats.containers.arrays import Array
from mmreplay.formats.named import episodic
from mmreplay.formats.named.episodic import Episode
from mmreplay.formats.reading import blamed, check_size, discrete_for, note_once, option, row_bytes, slices
from mmreplay.formats.source import Source, Steps, with_endings
from mmreplay.system.markup import worded
from mmreplay.system.optional import require

_NEEDED = {"obs", "acts", "terminal"}


def matches(path: Path) -> bool:
    if (path / "state.json").is_file() and (path / "dataset_info.json").is_file():
        return documents.read(path, "dataset_info.json").get("features", dict, {}).keys() >= _NEEDED
    return npy.zip_keys(path) >= {*_NEEDED, "indices"}


@contextlib.contextmanager
def read(path: Path, *, ending: str | None = None) -> Iterator[Source]:
    episodes = _in_arrow if path.is_dir() else _in_npz
    source = episodic.source(lambda: episodes(path), ["skipped the steps' infos, which are pickled"])
    actions = (block for episode in episodes(path) for block in episode.action.blocks())
    source = replace(
        source, action_space=discrete_for(actions, source.action_space), steps=_ended(source.steps)
    )
    if ending is None:
        source = replace(source, steps=_noted(source.steps, source.notes))
    yield with_endings(source, ending)


def _episode(
    number: int, obs: Array, action: Array, reward: Array | None, terminal: Any, timed_out: bool | None = None
) -> Episode:
    """Its flags are the reasons that it may have ended for, so both are set if that is unknown."""
    name = f"trajectory {number}"
    if obs.rows != action.rows + 1:
        raise DatasetError(f"{name} has {obs.rows:,} observations for {action.rows:,} actions, not one more")
    terminated, truncated = (bool(terminal) and timed_out is not denial for denial in (True, False))
    return Episode(name, action.rows, obs, action, reward, terminated=terminated, truncated=truncated)


def _ended(pieces: Iterable[Steps]) -> Iterator[Steps]:
    """Keeps a reason only if it is the one possible. A trajectory with none is a fragment."""
    for piece in pieces:
        terminated, truncated = piece.terminated > piece.truncated, piece.truncated > piece.terminated
        is_last = piece.terminated | piece.truncated
        is_cut = piece.is_last[-1] > is_last[-1]
        yield replace(piece, terminated=terminated, truncated=truncated, is_last=is_last, is_cut=is_cut)


def _noted(pieces: Iterable[Steps], notes: list[str]) -> Iterator[Steps]:
    for piece in pieces:
        if (piece.is_last & ~piece.terminated & ~piece.truncated).any():
            note_once(
                notes,
                "episodes that do not say why they ended are neither terminated nor truncated; "
                f"if none met a time limit, give {option('ending', 'terminated')}",
            )
        yield piece


def _in_npz(path: Path) -> Iterator[Episode]:
    with npy.in_zip(path) as arrays:
        obs, actions, rewards = arrays["obs"], arrays["acts"], arrays.get("rews")
        count = arrays["terminal"].rows
        if count < 1 or arrays["indices"].rows != count - 1:
            raise DatasetError("terminal must have a flag for each trajectory, and indices one number fewer")
        check_size("indices", 8 * count)
        lengths = np.diff([0, *arrays["indices"].take(count - 1).tolist(), actions.rows])
        if (lengths < 1).any() or (lengths % 1).any():
            raise DatasetError(f"indices must be whole numbers that rise from 1 to below {actions.rows:,}")
        for array, rows in ((obs, actions.rows + count), (rewards or actions, actions.rows)):
            if array.dtype.hasobject:
                raise DatasetError(f"{array.name} holds pickled objects, which are never loaded")
            if array.rows != rows:
                raise DatasetError(
                    f"{array.name} has {worded(array.rows, '{} row[|s]')}, where {rows:,} are expected"
                )
        terminal = episodic.flags(arrays["terminal"], count)
        for number, rows in enumerate(map(int, lengths)):
            reward = rewards and _next(episodic.scalar(rewards), rows)
            yield _episode(number, _next(obs, rows + 1), _next(actions, rows), reward, terminal[number])


def _next(array: Array, rows: int) -> Array:
    """The array's next rows, which are read when they are asked for."""
    parts = slices(rows, row_bytes(array.name, array.shape, array.dtype))
    return Array(array.name, rows, array.shape, array.dtype, (array.take(p.stop - p.start) for p in parts))


def _in_arrow(path: Path) -> Iterator[Episode]:
    pyarrow, numbers = require("pyarrow", "arrow"), itertools.count()
    for part in documents.read(path, "state.json").members("_data_files"):
        file = folders.existing(path, name := part.get("filename", str))
        with blamed(f"{name} is damaged"):
            table = pyarrow.ipc.open_stream(pyarrow.memory_map(str(file))).read_all()
            table.validate(full=True)  # damaged offsets would point outside the file
        for row in (batch[at : at + 1] for batch in table.to_batches() for at in range(len(batch))):
            obs, action = _cell(row, "obs"), _cell(row, "acts")
            reward = _cell(row, "rews") if "rews" in table.column_names else None
            yield _episode(next(numbers), obs, action, reward, row["terminal"][0].as_py(), _timed_out(row))


def _timed_out(row: Any) -> bool | None:
    """What the last info says, if anything. It is read as plain JSON, so no object in it is built."""
    with contextlib.suppress(LookupError, RecursionError, TypeError, ValueError):
        flag = json.loads(row["infos"][0][-1].as_py())["TimeLimit.truncated"]
        return flag if isinstance(flag, bool) else None
    return None


def _cell(row: Any, name: str) -> Array:
    values, shape = arrow.unnested(row[name], name)
    block = values.to_numpy(zero_copy_only=False).reshape(shape or 1)
    return Array(name, len(block), block.shape[1:], block.dtype, [block])
