"""A storage's `dumps` is a copy of its store, with frames compressed as they are there."""

import copy
import json
from pathlib import Path
from types import FrameType

from torchrl.data import ReplayBuffer

from mmreplay.compat import _snapshots
from mmreplay.compat._leaves import Table
from mmreplay.system import disk


def dump(table: Table, target: Path) -> None:
    """The previous dump goes only once the new one is whole."""
    fresh, stale = target.with_suffix(".new"), target.with_suffix(".old")
    disk.remove_tree(fresh)
    try:
        _snapshots.copy(table.ring.buffer, fresh)
        if target.exists():
            disk.remove_tree(stale)
            disk.rename(target, stale)
        disk.publish_tree(fresh, target)
    finally:
        disk.remove_tree(fresh)
    disk.remove_tree(stale)


def find_dump(target: Path) -> Path:
    """A kill between the two renames leaves only the previous one."""
    return target if target.exists() else target.with_suffix(".old")


def rehearse(caller: FrameType) -> None:
    """A buffer loads its storage first. If the rest is damaged, that must show before the rows change."""
    buffer, path, state = map(caller.f_locals.get, ("self", "path", "state_dict"))
    if not isinstance(buffer, ReplayBuffer):
        return
    for name in ("sampler", "writer"):
        part = copy.deepcopy(getattr(buffer, name))
        if isinstance(path, Path):
            part.loads(path / name)
        elif state is not None:
            part.load_state_dict(copy.deepcopy(state[f"_{name}"]))
    if isinstance(path, Path):
        json.loads((path / "buffer_metadata.json").read_bytes())
