"""The .npz file of Stable-Baselines' `generate_expert_traj`, and the pictures that it names."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from mmreplay.errors import DatasetError
from mmreplay.formats.containers import folders, images, npy
from mmreplay.formats.containers.pictures import pictures
from mmreplay.formats.named import episodic, npz
from mmreplay.formats.reading import blamed, discrete_for
from mmreplay.formats.source import Source, Steps, with_endings, with_next_obs

_NEEDED = {"obs", "actions", "episode_starts"}


def matches(path: Path) -> bool:
    return npy.zip_keys(path) >= _NEEDED


@contextlib.contextmanager
def read(path: Path, *, ending: str | None = None) -> Iterator[Source]:
    with npy.in_zip(path) as opened, npy.in_zip(path) as ahead:
        arrays: dict[str, Any] = {key: each for key, each in opened.items() if key != "episode_returns"}
        if arrays["obs"].kind == "text" and arrays["obs"].rows > 0:
            arrays["obs"] = _pictures(path.parent, arrays["obs"], str(ahead["obs"].take(1)[0]))
        if arrays["actions"].dtype.kind in "iu":  # those of a Discrete are saved as a column
            for each in (arrays, ahead):
                episodic.scalar(each["actions"])
        roles = {"obs": ["obs"], "action": ["actions"], "reward": ["rewards"] * ("rewards" in arrays)}
        extras = [key for key in arrays if key not in (*_NEEDED, "rewards")]
        layout = npz.Layout(arrays, roles, ["episode_starts"], extras)
        total = layout.count(arrays, path.name)
        steps = with_next_obs(_steps(layout, arrays, ahead["episode_starts"], total))
        source = layout.source(steps, total=total, notes=layout.notes)
        action_space = discrete_for(ahead["actions"].blocks(), source.action_space)
        yield with_endings(replace(source, action_space=action_space), ending)


def _steps(layout: npz.Layout, arrays: dict[str, Any], starts: npy.Array, left: int) -> Iterator[Steps]:
    """A row ends its episode if the next row starts one. The writer stops only at an episode's end."""
    starts.skip(min(1, left))
    for rows in layout.pieces(arrays, left):
        left -= (count := len(rows["obs"]))
        is_last = np.append(episodic.flags(starts, count - (not left)), np.ones(int(not left), bool))
        yield layout.steps(rows, is_last)


def _pictures(folder: Path, names: npy.Array, first_name: str) -> Any:
    """The names lead from where the writer ran, to a folder beside the .npz file or below it."""
    parts = PurePosixPath(first_name.replace("\\", "/")).parts
    below = (PurePosixPath(*parts[-depth:]) for depth in range(2, len(parts) + 1))
    found = next((name for name in below if not name.is_absolute() and (folder / name).is_file()), None)
    if found is None:
        raise DatasetError(
            f"its observations are files such as {'/'.join(parts[-2:])}, which is not beside it"
        )

    def encoded() -> Iterator[bytes]:
        for name in (name for block in names.blocks() for name in block.tolist()):
            kept = PurePosixPath(name.replace("\\", "/")).parts[-len(found.parts) :]
            yield folders.read_bytes(folder, "/".join(kept))

    first = folders.read_bytes(folder, str(found))
    with blamed(str(found)):
        channels = images.describe(first)[0][2]
    # The writer turns RGB into OpenCV's order, but hands over a stack of four frames as it is.
    return pictures(names.name, names.rows, encoded(), first, is_swapped=channels == 4)
