"""Spreads work that frees the GIL over the cores."""

import contextlib
import functools
import math
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

from mmreplay.errors import SchemaError

_Job = TypeVar("_Job")

_MOST_THREADS = 32
_BYTES_A_THREAD = 256 << 10  # of pixels; fewer are done before a thread has started


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([cores, *_quotas(Path("/"))])


@functools.cache
def _quotas(root: Path) -> list[int]:
    """The cores' worth of time that a container allows: the process's control groups, and their parents."""
    quotas, top = [], root / "sys/fs/cgroup"
    with contextlib.suppress(OSError):
        groups = [line.split(":", 2) for line in (root / "proc/self/cgroup").read_text().splitlines()]
        for _, controllers, path in groups:
            names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            for group in (Path(path[1:]), *Path(path[1:]).parents):
                with contextlib.suppress(OSError, ValueError):  # it has no limit
                    texts = [(top / controllers / group / name).read_text() for name in names]
                    quota, period = map(int, " ".join(texts).split())
                    quotas += [math.ceil(quota / period)] if quota > 0 else []
    return quotas


def most_threads() -> int:
    """How many may work on one call, the caller's included."""
    setting = os.environ.get("MMREPLAY_THREADS", "").strip()
    if setting and not (setting.isdecimal() and int(setting) > 0):
        raise SchemaError(f"MMREPLAY_THREADS must be a whole number from 1 up, not {setting!r}")
    return min(int(setting or _MOST_THREADS), usable_cores())


def do_all(work: Callable[[_Job], None], jobs: Iterable[_Job], pixel_bytes: int) -> None:
    """For decoding and encoding, on as many cores as pay off."""
    jobs = list(jobs)
    useful = min(len(jobs), pixel_bytes // _BYTES_A_THREAD)
    share_out(work, jobs, min(useful, most_threads()) if useful > 1 else 1)


def share_out(work: Callable[[_Job], object], jobs: Iterable[_Job], most: int) -> None:
    """Does the jobs on up to `most` threads, the caller's included, and begins none after one has failed.

    The threads last only as long as the call, so a fork or an exit finds none to look after. Unlike a
    `ThreadPoolExecutor`, it also works while the program exits.
    """
    left, errors, threads, ends = deque(jobs), list[BaseException](), [], []

    def serve() -> None:
        while not errors:
            try:
                job = left.popleft()
            except IndexError:
                return
            work(job)

    def assist(end: threading.Event) -> None:
        try:
            serve()
        except BaseException as error:
            errors.append(error)
        finally:
            end.set()

    try:
        with contextlib.suppress(RuntimeError):  # no more threads, or the interpreter is exiting
            for _ in range(min(len(left), most) - 1):
                end = threading.Event()
                threads.append(threading.Thread(target=assist, args=(end,), name="mmreplay-worker"))
                threads[-1].start()
                ends.append(end)
        serve()
        for end in ends:  # Ctrl-C comes here rather than in `join`, so no job outlasts the caller's locks
            end.wait()
    finally:
        left.clear()
        for thread in threads:
            if thread.is_alive():
                thread.join()
    if errors:
        raise errors[0]
