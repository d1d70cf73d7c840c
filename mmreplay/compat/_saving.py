"""Saves that are whole: of a store that keeps changing, and over an earlier save."""

import contextlib
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from mmreplay.buffer import ReplayBuffer, engine_of
from mmreplay.errors import NotAStoreError
from mmreplay.schema.arguments import local_path
from mmreplay.storage import checkpoints
from mmreplay.storage.format.manifest import JOURNAL
from mmreplay.system import disk, locks


@contextlib.contextmanager
def frozen(buffer: ReplayBuffer) -> Iterator[Path]:
    """A folder with the store as it is now. It is a checkpoint, whose lock tells that it is in use."""
    buffer.flush()
    root, name = engine_of(buffer).root, f"copy-{uuid.uuid4().hex}"
    if checkpoints.is_one(root):
        yield root
        return
    try:
        with locks.Lock(_lock_path(root, name), f"{root} is busy", patience=1.0):
            checkpoints.make(root, name)
            yield checkpoints.find(root, name)
    finally:
        disk.remove(_lock_path(root, name))
        sweep(root)


def sweep(root: Path) -> None:
    """Deletes the frozen copies that are no longer in use, such as those of killed processes."""
    for name in checkpoints.names(root):
        if re.fullmatch("copy-[0-9a-f]{32}", name) and not locks.is_held(_lock_path(root, name)):
            with contextlib.suppress(NotAStoreError):  # another sweep was faster
                checkpoints.delete(root, name)
            disk.remove(_lock_path(root, name))


def _lock_path(root: Path, name: str) -> Path:
    return root / JOURNAL / f"{name}.lock"


def copy(buffer: ReplayBuffer, target: Path) -> None:
    with frozen(buffer) as folder:
        shutil.copytree(folder, target)


def dump(buffer: ReplayBuffer, target: Path) -> None:
    """A durable copy. An earlier one goes only once the new one is whole."""
    fresh, stale = target.with_suffix(".new"), target.with_suffix(".old")
    disk.remove_tree(fresh)
    try:
        copy(buffer, fresh)
        if target.exists():
            disk.remove_tree(stale)
            disk.rename(target, stale)
        disk.publish_tree(fresh, target)
    finally:
        disk.remove_tree(fresh)
    disk.remove_tree(stale)


def find_dump(target: Path) -> Path:
    """A kill between the two renames of `dump` leaves only the earlier copy."""
    return target if target.exists() else target.with_suffix(".old")


@contextlib.contextmanager
def replacing(location: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A file to save to. An earlier one stays whole until the new one is."""
    path = local_path(location).resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with disk.unfinished(path).open("wb") as file:
            yield file
        disk.finish(path)
    finally:
        disk.remove(disk.unfinished(path))
