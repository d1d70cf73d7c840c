"""What happens to open buffers when a process forks."""

import os
import threading
import weakref
from typing import Any

from mmreplay.system import interrupts, locks

handles: "weakref.WeakSet[Any]" = weakref.WeakSet()  # each has the lock `reading`, and `become_child`
last_locks: list[Any] = []  # those that a thread may wait for while it holds a `reading`
_forking = threading.local()


def _before_fork() -> None:
    # The child keeps the readers, so no other thread may be halfway through one, or through loading a kernel.
    # All locks are taken here, in one order: a thread that reads may itself wait for any of the later ones.
    _forking.locks = []
    for lock in [*(handle.reading for handle in sorted(handles, key=id)), *last_locks, locks.listing]:
        lock.acquire()
        _forking.locks.append(lock)


def _after_fork_in_parent() -> None:
    while _forking.locks:
        _forking.locks.pop().release()


def _after_fork_in_child() -> None:
    locks.close_inherited()
    _after_fork_in_parent()
    interrupts.stop_postponing()
    for handle in handles:
        handle.become_child()


os.register_at_fork(
    before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child
)
