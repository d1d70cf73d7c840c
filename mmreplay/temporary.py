"""Temporary folders for data that may be larger than RAM."""

import os
import re
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable
from pathlib import Path

from mmreplay.storage.background import is_background_thread


class Folder:
    """It goes on `remove`, on garbage collection and at exit, once its `closers` have run."""

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="mmreplay-", dir=_folder_on_disk()))
        self.closers: list[Callable[[], None]] = []
        self.remove = weakref.finalize(self, _remove, self.path, os.getpid(), self.closers)


def _remove(folder: Path, owner: int, closers: list[Callable[[], None]]) -> None:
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
