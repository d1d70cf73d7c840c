"""An .npz file for each episode, as ExORL, DrQ-v2 and dreamerv3-torch write them.

Row 0 is the reset. Each later row has an observation with the action, reward and discount that led to it.
"""

import contextlib
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from mmreplay.errors import DatasetError
from mmreplay.formats.choice import Choice
from mmreplay.formats.containers import npy
from mmreplay.formats.named import npz
from mmreplay.formats.reading import Columns, option
from mmreplay.formats.source import Source, Steps
from mmreplay.schema import trees

_NAME = re.compile(r".*_(?P<index>[0-9]+)_[0-9]+\.npz")
_FLAGS = ("is_first", "is_last", "is_terminal")
_ON_ARRIVAL = ("discount", "logprob")  # the extras that are in the row of their step's action


def matches(path: Path) -> bool:
    found = [keys for file in _files(path)[:3] if _is_episode(keys := npy.zip_keys(file))]
    if any("is_last" in keys and "discount" not in keys for keys in found):
        raise DatasetError(
            "its arrays are DreamerV3's, but its file names are not, so it is unclear whether an action "
            f"follows its row's observation or led to it; give {option('format')} as dreamerv3 for the "
            "former, or as exorl for the latter"
        )
    return bool(found)


def _is_episode(keys: set[str]) -> bool:
    has_rest = {"observation", "discount"} <= keys or {"is_first", "is_terminal"} <= keys
    return has_rest and {"action", "reward"} <= keys and "stepid" not in keys


@contextlib.contextmanager
def read(path: Path, *, choice: Choice, columns: Columns = None) -> Iterator[Source]:
    if not (files := _files(path)):
        raise DatasetError("it holds no .npz file")
    with npy.in_zip(files[0]) as arrays:
        roles = npz.chosen(columns, obs=[], action=["action"]) | {"reward": ["reward"]}
        layout = _layout(arrays, roles, choice)
        ending = "is_terminal" if "is_terminal" in arrays else "discount"
    steps = (piece for file in files for piece in _episode(file, layout, ending, roles["action"]))
    source = layout.source(steps, notes=layout.notes)
    if lost := [str(key) for (key,), _ in trees.items(source.extras) if key not in _ON_ARRIVAL]:
        layout.notes.append(f"skipped each episode's last row of {', '.join(lost)}, which begins no step")
    shape: tuple[int, ...] = getattr(source.observation_space, "shape", ())
    if len(shape) == 3 and shape[0] == 9:  # DrQ-v2 joins three RGB frames
        source.frame_stack = 3
    lengths = (re.search(r"[-_]([0-9]{1,9})\.npz$", file.name) for file in files)
    source.total = sum(int(length[1]) for length in lengths if length)
    yield source


def _files(path: Path) -> list[Path]:
    files = npz.files(path, "buffer", "train_eps")
    return sorted(files, key=lambda file: int(name["index"]) if (name := _NAME.fullmatch(file.name)) else -1)


def _layout(arrays: Mapping[str, npy.Array], roles: dict[str, list[str]], choice: Choice) -> npz.Layout:
    rest = [key for key in arrays if key not in (*roles["action"], "reward", *_FLAGS)]
    seen = [key for key in rest if key not in _ON_ARRIVAL and not key.startswith("log_")]
    obs = roles["obs"] or (["observation"] if "observation" in arrays and "is_first" not in arrays else seen)
    endings = [key for key in ("discount", "is_terminal") if key in arrays] or ["discount"]
    extras = [key for key in rest if key not in obs]
    scalars = [*endings, *(key for key in ("is_first",) if key in arrays)]
    return npz.Layout(arrays, roles | {"obs": obs}, scalars, extras, choice=choice)


def _episode(file: Path, layout: npz.Layout, ending: str, action: list[str]) -> Iterator[Steps]:
    with npy.in_zip(file) as arrays:
        left = layout.count(arrays, file.name) - 1
        if left < 1:
            layout.notes.append(f"skipped {file.name}, which holds no step")
            return
        for rows in npz.overlapping(layout.pieces(arrays, left + 1)):
            before, after = trees.take(rows, slice(-1)), trees.take(rows, slice(1, None))
            if "is_first" in after and after["is_first"].any():
                raise DatasetError(
                    f"{file.name} has is_first after its first row, so it is not one episode; "
                    f"if it is a chunk of DreamerV3, give {option('format', 'dreamerv3')}"
                )
            left -= (count := len(after["reward"]))
            is_last = np.arange(count) == (-1 if left else count - 1)
            # dreamerv3-torch can have a discount of 0 at a time limit, so its flag decides.
            terminated = after[ending] != 0 if ending == "is_terminal" else is_last & (after[ending] == 0)
            arrived = {key: after[key] for key in (*action, "reward", *_ON_ARRIVAL) if key in after}
            flags = {"terminated": terminated, "truncated": is_last & ~terminated, "is_last": is_last}
            yield layout.between(
                before | arrived, after, **flags, infos={} if left else {0: {"name": file.stem}}
            )
