"""Replacing a store: the new one is built beside it, and two renames swap them."""

import itertools
import os
import re
from pathlib import Path

from mmreplay.storage import checkpoints
from mmreplay.storage.format.manifest import JOURNAL
from mmreplay.system import disk


def sibling(path: Path, role: str) -> Path:
    return path.with_name(f"{path.name}.mmreplay-{role}")


def swap(path: Path) -> None:
    """Puts the new sibling in the store's place. Both are closed, and `settle` comes next."""
    disk.rename(path, sibling(path, "old"))
    disk.rename(sibling(path, "new"), path)


def settle(path: Path) -> None:
    """Completes a swap if both its renames happened, and otherwise undoes it."""
    old, unwanted = sibling(path, "old"), sibling(path, "new")
    if not old.exists():
        return
    if not path.exists():
        disk.rename(old, path)
    else:
        for name in os.listdir(old):  # the caller's own files, such as a saved buffer
            if not re.fullmatch(r"\d+(\.\d+)?", name) and name != JOURNAL and not (path / name).exists():
                disk.rename(old / name, path / name)
        if checkpoints.names(old):  # the new store cannot go back to them, but each is a store of its own
            folder = checkpoints.find(old, checkpoints.names(old)[0]).parent
            free = (path / f"old-checkpoints-{number}" for number in itertools.count(1))
            disk.rename(folder, next(place for place in free if not place.exists()))
        disk.sync(path)
        disk.sync(path.parent)  # the swap must be durable before the old store goes
        disk.remove_tree(unwanted)
        disk.rename(old, unwanted)  # half a store must not stay under a name that is ever taken back
    disk.sync(path.parent)
    disk.remove_tree(unwanted)
