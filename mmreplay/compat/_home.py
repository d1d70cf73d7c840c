"""Where a drop-in class keeps its files: the caller's path, or a temporary folder."""

import os
import re
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable
from pathlib import Path

from mmreplay.storage.background import is_background_thread

Location = str | os.PathLike[str] | None

_PREFIX = "mmreplay-"


class Home:
    """`path` may not exist yet. A temporary one goes on `release`, on garbage collection and at exit."""

    def __init__(self, path: Location) -> None:
        self.is_temporary = path is None
        self.closers: list[Callable[[], None]] = []  # run before a temporary folder goes
        self._removal = None
        if path is None:
            folder = tempfile.mkdtemp(prefix=_PREFIX, dir=_folder_on_disk())
            self._removal = weakref.finalize(self, _remove, folder, os.getpid(), self.closers)
            path = Path(folder, "store")
        self.path = Path(path).absolute()

    def release(self) -> None:
        if self._removal is not None:
            self._removal()


def _remove(folder: str, owner: int, closers: list[Callable[[], None]]) -> None:
    if os.getpid() != owner:  # a forked child inherits the finalizer, but not the folder
        return
    if is_background_thread():  # the garbage collector runs anywhere, and a store waits for its threads
        return threading.Thread(target=_remove, args=(folder, owner, closers), daemon=False).start()
    try:
        for close in closers:
            close()
    finally:
        shutil.rmtree(folder, ignore_errors=True)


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
