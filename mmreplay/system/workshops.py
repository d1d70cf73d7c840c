"""Folders that one process works in for a while.

Making one first deletes those beside it that killed processes left.
"""

import contextlib
import os
from pathlib import Path

from mmreplay.system import disk
from mmreplay.system.locks import Lock

_LOCK = "lock"
_PATIENCE = 0.2  # another process may be asking whether it is abandoned


class Workshop:
    """A folder whose name ends in `suffix`. It belongs to its maker while the lock inside is held."""

    def __init__(self, path: Path, suffix: str, refusal: str, mode: int = 0o777) -> None:
        _sweep(path.parent, suffix)
        self.path = path
        while True:  # a sweep may take the folder away until it is locked
            path.mkdir(mode, parents=True, exist_ok=True)
            with contextlib.suppress(FileNotFoundError):
                self._lock = Lock(path / _LOCK, refusal, _PATIENCE)
                if self.is_in_place():
                    return

    def is_in_place(self) -> bool:
        """False if someone moved or deleted it. Whatever has its name then belongs to someone else."""
        return self._lock.is_at(self.path / _LOCK)

    def remove(self) -> None:
        _remove(self.path, self._lock)


def _sweep(parent: Path, suffix: str) -> None:
    """Deletes this user's workshops in `parent` whose lock is free."""
    for path in parent.glob(f"*{suffix}"):
        with contextlib.suppress(OSError):  # it is in use, or has just gone
            if not path.is_symlink() and path.stat().st_uid == os.getuid():
                _remove(path, Lock(path / _LOCK, ""))


def _remove(path: Path, lock: Lock) -> None:
    with contextlib.suppress(OSError):  # what stays is for a later sweep
        with lock:
            if not lock.is_at(path / _LOCK):
                return
            for child in sorted(path.iterdir(), key=lambda child: child.name == _LOCK):
                disk.remove_tree(child)
        path.rmdir()  # once the lock is closed, or NFS would still keep its file
