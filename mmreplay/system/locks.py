"""Locks between handles. The system frees them when their process dies, however it dies."""

import fcntl
import os
import threading
import time
import weakref
from pathlib import Path
from typing import Self

from mmreplay.errors import LockedError
from mmreplay.system import disk, interrupts

# A fork must not fall between opening a lock's file and listing it here, or the child would keep it.
listing = threading.RLock()
_open: "weakref.WeakSet[Lock]" = weakref.WeakSet()


class Lock:
    """Held from construction until `release`, or until it is garbage, as after an ill-timed Ctrl-C."""

    _descriptor: int | None = None

    def __init__(self, path: Path, refusal: str, patience: float = 0.0) -> None:
        """Waits up to `patience` seconds, and then raises LockedError with the message `refusal`."""
        with listing:
            self._owner = os.getpid()
            _open.add(self)
            self._descriptor = disk.open_file(path, os.O_RDWR | os.O_CREAT)
        try:
            deadline = time.monotonic() + patience
            while not _try(self._descriptor, fcntl.LOCK_EX):
                if time.monotonic() >= deadline:
                    raise LockedError(refusal)
                interrupts.allow()
                time.sleep(0.002)
        except BaseException:
            self.release()
            raise

    def is_at(self, path: Path) -> bool:
        """Whether the locked file still has this name."""
        try:
            return self._descriptor is not None and os.path.samestat(os.fstat(self._descriptor), path.stat())
        except (FileNotFoundError, NotADirectoryError):
            return False

    def release(self) -> None:
        with listing:
            if self._descriptor is not None:
                # Closing is not enough while a child between fork and exec has a copy.
                if self._owner == os.getpid():  # a forked child would unlock its parent
                    fcntl.flock(self._descriptor, fcntl.LOCK_UN)
                descriptor, self._descriptor = self._descriptor, None
                os.close(descriptor)

    __del__ = release

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


def _try(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def is_held(path: Path) -> bool:
    """Whether some handle holds the lock. Asking writes nothing, but blocks a taker for an instant."""
    with listing:
        try:
            descriptor = disk.open_file(path, os.O_RDONLY)
        except OSError:
            return False
        try:
            return not _try(descriptor, fcntl.LOCK_SH)
        finally:
            os.close(descriptor)


def close_inherited() -> None:
    """For a forked child, whose copies would keep the locks alive after its parent's death."""
    for lock in list(_open):
        lock.release()
