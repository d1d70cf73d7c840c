"""Spreads work that frees the GIL over the cores."""

import contextlib
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable
from typing import TypeVar

_Job = TypeVar("_Job")

_MOST_THREADS = 32
_BYTES_A_THREAD = 256 << 10  # of pixels; fewer are done before a thread has started


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def most_threads() -> int:
    return min(_MOST_THREADS, usable_cores())


def do_all(work: Callable[[_Job], None], jobs: Iterable[_Job], pixel_bytes: int) -> None:
    """Its threads last only as long as the call, so a fork or an exit finds none to look after."""
    left, errors, threads = deque(jobs), list[BaseException](), []

    def serve() -> None:
        while not errors:
            try:
                job = left.popleft()
            except IndexError:
                return
            try:
                work(job)
            except BaseException as error:
                errors.append(error)

    try:
        with contextlib.suppress(RuntimeError):  # no more threads, or the interpreter is exiting
            for _ in range(min(len(left), pixel_bytes // _BYTES_A_THREAD, most_threads()) - 1):
                threads.append(threading.Thread(target=serve, name="mmreplay-codec"))
                threads[-1].start()
        serve()
    finally:
        left.clear()
        for thread in threads:
            if thread.is_alive():
                thread.join()
    if errors:
        raise errors[0]
