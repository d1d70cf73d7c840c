"""An HDF5 file for each episode, as ALOHA, Mobile ALOHA and ACT record them."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from mmreplay.errors import DatasetError
from mmreplay.formats.choice import Choice
from mmreplay.formats.containers import folders, hdf5
from mmreplay.formats.containers.pictures import pictures
from mmreplay.formats.named import episodic
from mmreplay.formats.named.episodic import Episode
from mmreplay.formats.reading import blamed, natural, note_once
from mmreplay.formats.source import Source, with_endings
from mmreplay.schema import trees

_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG")


def matches(path: Path) -> bool:
    for file in filter(hdf5.single_file, _files(path)[:3]):
        with hdf5.opened(file) as root:
            if hdf5.has(root, "action") and hdf5.has(root, "observations"):
                return hdf5.is_group(hdf5.member(root, "observations"))
    return False


@contextlib.contextmanager
def read(path: Path, *, choice: Choice, ending: str | None = None) -> Iterator[Source]:
    if not (files := _files(path)):
        raise DatasetError("it holds no file named like episode_0.hdf5")
    notes, rates = list[str](), set[Any]()

    def episodes() -> Iterator[Episode]:
        for file in files:
            folders.check_fetched(file, file.name)
            with contextlib.ExitStack() as stack:
                with blamed(file.name):
                    episode = _episode(stack.enter_context(hdf5.opened(file)), file, notes, choice)
                rate = episode.info.get("fps", episode.info.get("frame_rate"))
                rates.add(rate if type(rate) in (int, float) and 0 < rate < np.inf else None)
                yield episode

    source = episodic.source(episodes, notes, choice=choice)
    if len(rates) == 1 and None not in rates:
        source.info["fps"] = min(rates)
    yield with_endings(source, ending)


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    # macOS leaves a hidden twin beside each file that it copies.
    found = (file for file in path.glob("*episode*[0-9].h*5") if not file.name.startswith("."))
    return sorted(found, key=lambda file: natural(file.name))


def _episode(root: Any, file: Path, notes: list[str], choice: Choice) -> Episode:
    rest = hdf5.arrays(root)
    for array in trees.leaves(rest):
        array.name += f" in {file.name}"
    # Its rows are in an order of the cameras that no file records. A decoder finds a picture's end by itself.
    rest.pop("compress_len", None)
    obs, action = rest.pop("observations"), rest.pop("action")
    if "base_action" in rest:
        action = {"action": action, "base_action": rest.pop("base_action")}
    rows = episodic.steps_of(action, file.name)
    if rows:
        obs = trees.map(lambda array: _decoded(array, notes), choice.pruned({"obs": obs})["obs"])
    info = {"name": file.stem, **hdf5.attributes(root)}
    return Episode(file.name, rows, obs, action, extras=rest, info=info)


def _decoded(array: Any, notes: list[str]) -> Any:
    """The recorder pads each picture with zeros. Its offshoots also use strings, or rows of any length."""
    is_padded = array.dtype == np.uint8 and len(array.shape) == 1
    is_string = not array.shape and (array.dtype.kind == "S" or array.kind == "bytes")
    if array.rows < 1 or not (is_padded or is_string):
        return array
    if not (first := bytes(array.row(0))).startswith(_SIGNATURES):
        return array
    note_once(notes, "its compressed images are read as OpenCV decodes them, which undoes ALOHA's encoding")
    # Neither a JPEG nor a PNG ends in a zero.
    encoded = (bytes(array.row(row)).rstrip(b"\0") for row in range(array.rows))
    return pictures(array.name, array.rows, encoded, first, is_swapped=True)
