"""DreamerV3's replay chunks: slices of each environment's stream, chained by their names.

A row has an observation, the reward and flags on arriving there, and the action chosen from it.
"""

import contextlib
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mmreplay.errors import DatasetError
from mmreplay.formats.choice import Choice
from mmreplay.formats.containers import npy
from mmreplay.formats.named import npz
from mmreplay.formats.reading import Columns, option
from mmreplay.formats.source import Source, Steps
from mmreplay.schema import trees
from mmreplay.system.markup import counted

_NAME = re.compile(r"\w+-(?P<uuid>\w+)-(?P<successor>\w*)-(?P<length>[0-9]+)\.npz")
_SCALARS = ("reward", "is_first", "is_last", "is_terminal")
_MODEL_STATE = re.compile(r"(dyn|enc|dec)/.*|stepid|id|deter|stoch|logit")
_LOGGED = re.compile(r"log[_/].*|reset")


@dataclass(frozen=True)
class _Chunk:
    file: Path
    uuid: str
    successor: str | None
    length: int | None


def matches(path: Path) -> bool:
    for file in _files(path)[:3]:
        keys = npy.zip_keys(file)
        if keys.issuperset(_SCALARS) and ("stepid" in keys or _NAME.fullmatch(file.name)):
            return True
    return False


@contextlib.contextmanager
def read(path: Path, *, choice: Choice, columns: Columns = None) -> Iterator[Source]:
    if not (chains := _chains(_files(path))):
        raise DatasetError("it holds no file named <time>-<uuid>-<successor>-<length>.npz")
    with npy.in_zip(chains[0][0].file) as arrays:
        layout = _layout(arrays, columns, choice)
    if unused := len(npz.files(path, "replay")) - sum(map(len, chains)):
        layout.notes.append(f"skipped {unused:,} .npz file(s) with no chunk's name, or saved again later")
    total = sum(chunk.length or 0 for chain in chains for chunk in chain)
    yield layout.source(_steps(chains, layout), total=total, notes=layout.notes)


def _files(path: Path) -> list[Path]:
    return npz.files(path, "replay", wanted=lambda file: _NAME.fullmatch(file.name))


def _chains(files: list[Path]) -> list[list[_Chunk]]:
    """Oldest first."""
    chunks: dict[str, _Chunk] = {}
    for file in files:
        if not (name := _NAME.fullmatch(file.name)):
            return [[_Chunk(file, "", None, None)]]  # a single file, renamed
        chunk = _Chunk(file, name["uuid"], name["successor"], int(name["length"]))
        # A chunk that was saved again as it grew is there twice.
        rivals = (chunk, chunks.get(chunk.uuid, chunk))
        chunks[chunk.uuid] = max(rivals, key=lambda rival: (rival.length, rival.successor))
    successors = [chunk.successor for chunk in chunks.values() if chunk.successor in chunks]
    followers = set(successors)
    if len(followers) < len(successors):
        raise DatasetError("two of its chunks name the same successor")
    chains = [[chunk] for chunk in chunks.values() if chunk.uuid not in followers]
    for chain in chains:
        while (successor := chain[-1].successor) in chunks:
            chain.append(chunks[successor])
    if sum(map(len, chains)) < len(chunks):
        raise DatasetError("its chunks name each other as successors in a circle")
    return chains


def _layout(arrays: Mapping[str, npy.Array], columns: Columns, choice: Choice) -> npz.Layout:
    roles = npz.chosen(columns, obs=[], action=["action"])
    rest = [key for key in arrays if key not in (*_SCALARS, *roles["action"], *roles["obs"])]
    state = [key for key in rest if _MODEL_STATE.fullmatch(key)]
    rest = [key for key in rest if key not in state]
    if "action" not in (columns or {}) and "action" not in arrays:
        hint = option("columns", "action=KEY,...")
        raise DatasetError(f"it does not say which of {', '.join(rest)} are actions; give {hint}")
    obs = roles["obs"] or [key for key in rest if not _LOGGED.fullmatch(key)]
    extras = [key for key in rest if key not in obs]
    layout = npz.Layout(
        arrays, roles | {"obs": obs, "reward": ["reward"]}, _SCALARS[1:], extras, choice=choice
    )
    if state:
        layout.notes.append(f"skipped the agent's own state: {', '.join(state)}")
    return layout


def _rows(chain: list[_Chunk], layout: npz.Layout) -> Iterator[npz.Rows]:
    for chunk in chain:
        with npy.in_zip(chunk.file) as arrays:
            count = layout.count(arrays, chunk.file.name)
            length = count if chunk.length is None else chunk.length
            if count < length:
                raise DatasetError(f"{chunk.file.name} has only {counted(count, 'row')}")
            if count > length:
                layout.notes.append(f"skipped the rows of {chunk.file.name} beyond the length in its name")
            yield from layout.pieces(arrays, length)
            layout.skip(arrays)


def _steps(chains: list[list[_Chunk]], layout: npz.Layout) -> Iterator[Steps]:
    unrewarded = 0
    for chain in chains:
        held = None  # whether its episode breaks off shows only in later rows
        is_open = ends_open = False
        for rows in npz.overlapping(_rows(chain, layout)):
            is_first, is_last = rows["is_first"] != 0, rows["is_last"] != 0
            breaks = np.flatnonzero(is_first[1:] & ~is_last[:-1]).tolist()
            unrewarded += len(breaks)
            for start, stop in zip(
                [0, *(row + 1 for row in breaks)], [*breaks, len(is_last) - 1], strict=True
            ):
                if held is not None and start:
                    held.is_cut, is_open = held.is_cut or is_open, False
                if len(index := start + np.flatnonzero(~is_last[start:stop])):
                    if held is not None:
                        yield held
                    held = _piece(layout, trees.take(rows, index), trees.take(rows, index + 1), is_open)
                    is_open = not held.is_last[-1]
            ends_open = not is_last[-1]
        if held is not None:
            held.is_cut |= is_open
            yield held
        unrewarded += ends_open
    if unrewarded:
        layout.notes.append(
            f"skipped the last action of {unrewarded:,} unfinished episode(s), whose reward was never saved"
        )


def _piece(layout: npz.Layout, before: npz.Rows, after: npz.Rows, is_open: bool) -> Steps:
    terminated, is_last = after["is_terminal"] != 0, after["is_last"] != 0
    begins = np.concatenate([[not is_open], is_last[:-1]])
    infos = {row: {"has_start": False} for row in np.flatnonzero(begins & (before["is_first"] == 0)).tolist()}
    flags = {"terminated": terminated, "truncated": is_last & ~terminated, "is_last": is_last}
    return layout.between(before | {"reward": after["reward"]}, after, **flags, infos=infos)
