"""The `metadata.json` and the episode attributes of an exported Minari dataset."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from mmreplay.formats.columns import OWN
from mmreplay.formats.stored import Stored

_VERSION = "0.5.4"  # the first that can be told not to expect JPEG
_ID = re.compile(r"(?:[-\w][-\w/]*[-\w]/)?[-\w]+-v\d+")
_STATISTICS = {f"rewards_{name}" for name in ("sum", "mean", "std", "min", "max")}


def write(stored: Stored, folder: Path, dest: Path, about: dict[str, Any]) -> None:
    kept = about["info"].pop("minari") if isinstance(about["info"].get("minari"), dict) else {}
    metadata = {
        "minari_version": _VERSION,
        **kept,
        "dataset_id": _dataset_id(stored, dest, str(kept.get("dataset_id"))),
        "data_format": "hdf5",
        "jpeg_encoding": False,
        "total_episodes": len(stored.runs),
        "total_steps": len(stored),
        "dataset_size": round(sum(file.stat().st_size for file in folder.iterdir()) / 1e6, 1),
        "observation_space": json.dumps(_describe(stored.spaces["obs"])),
        "action_space": json.dumps(_describe(stored.spaces["action"])),
        OWN: about,
    }
    (folder / "metadata.json").write_text(json.dumps(metadata))


def _dataset_id(stored: Stored, dest: Path, original: str) -> str:
    """Minari wants a dataset's id to be its path below the root."""
    root = Path(os.environ.get("MINARI_DATASETS_PATH") or os.path.expanduser("~/.minari/datasets")).resolve()
    dest = dest.resolve()
    if dest.is_relative_to(root):
        name = dest.relative_to(root).as_posix()
    else:
        name = original if dest.as_posix().endswith(f"/{original}") else dest.name
    if _ID.fullmatch(name):
        return name
    name = original if _ID.fullmatch(original) else re.sub(r"[^-\w]", "_", dest.name) + "-v0"
    stored.notes.append(f"its id is {name}; Minari lists it only in a folder of that name, below its root")
    return name


def _describe(space: Any) -> dict[str, Any]:
    if isinstance(space, spaces.Dict):
        return {"type": "Dict", "subspaces": {key: _describe(member) for key, member in space.items()}}
    if isinstance(space, spaces.Tuple):
        return {"type": "Tuple", "subspaces": [_describe(member) for member in space]}
    if isinstance(space, spaces.Text):
        lengths = {"max_length": space.max_length, "min_length": space.min_length}
        return {"type": "Text", **lengths, "charset": space.characters}
    kind, members = type(space).__name__, {"dtype": str(space.dtype)}
    keys = {
        "Box": ("shape", "low", "high"),
        "Discrete": ("start", "n"),
        "MultiDiscrete": ("nvec", "start"),
        "MultiBinary": ("n",),
    }[kind]
    return {"type": kind, **members, **{key: np.asarray(getattr(space, key)).tolist() for key in keys}}


def set_attributes(group: Any, info: Any, is_whole: bool) -> set[str]:
    """Returns the names of what HDF5 cannot hold."""
    unfit = set()
    for name, value in _flat(info if isinstance(info, dict) else {"info": info}, ""):
        if name in _STATISTICS and not is_whole:  # they count steps that are not there
            continue
        if (attribute := _attribute(name, value)) is None:
            unfit.add(name)
        else:
            group.attrs[name] = attribute
    return unfit


def _flat(info: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in info.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}/")
        else:
            yield prefix + key, value


def _attribute(name: str, value: Any) -> Any:
    """The value as HDF5 gives it back unchanged, or None."""
    if not name or not _is_plain(name):
        return None
    if name == "seed":  # Minari calls `int` on it, so one beyond 64 bits can be text
        return None if not isinstance(value, int) else value if -(1 << 63) <= value < 1 << 64 else str(value)
    members = np.array(value, object).ravel().tolist()
    if members and all(isinstance(member, str) and _is_plain(member) for member in members):
        return value
    if not all(isinstance(member, int | float) for member in members):
        return None
    array = np.array(value)
    is_exact = all(a == b or a != a for a, b in zip(array.ravel().tolist(), members, strict=True))
    return array if array.dtype.kind in "biuf" and is_exact else None


def _is_plain(text: str) -> bool:
    return not re.search("[\0\ud800-\udfff]", text)
