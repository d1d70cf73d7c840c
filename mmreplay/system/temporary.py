"""Temporary folders for data that may be larger than RAM."""

import os
import re
import tempfile
import uuid
import weakref
from collections.abc import Callable
from pathlib import Path

from mmreplay.system.background import off_background
from mmreplay.system.workshops import Workshop

_SUFFIX = ".mmreplay-temporary"


class Folder:
    """Deleted by `remove`, by garbage collection or at exit, after its `closers` have run."""

    def __init__(self) -> None:
        workshop = Workshop(Path(_folder_on_disk(), uuid.uuid4().hex + _SUFFIX), _SUFFIX, "", 0o700)
        self.path = workshop.path / "data"
        self.path.mkdir()
        self.closers: list[Callable[[], None]] = []
        self.remove = weakref.finalize(self, _remove, workshop, os.getpid(), self.closers)


def _remove(workshop: Workshop, owner: int, closers: list[Callable[[], None]]) -> None:
    def remove() -> None:
        try:
            for close in closers:
                close()
        finally:
            workshop.remove()

    if os.getpid() == owner:  # a forked child inherits the finalizer, but not the folder
        off_background(remove)


def _folder_on_disk() -> str:
    """Many systems keep /tmp in RAM, which is what the caller came here to save."""
    usual = tempfile.gettempdir()
    if "TMPDIR" not in os.environ and _is_in_ram(usual) and os.access("/var/tmp", os.W_OK):
        return "/var/tmp"
    return usual


def _is_in_ram(folder: str) -> bool:
    try:
        mounts = Path("/proc/self/mounts").read_text(errors="replace")
    except OSError:
        return False
    return re.search(rf"^\S+ {re.escape(folder)} (tmpfs|ramfs) ", mounts, re.MULTILINE) is not None
