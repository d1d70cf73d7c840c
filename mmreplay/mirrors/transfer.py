"""Moves a sync's files on several threads, and counts them."""

import threading
from collections.abc import Callable, Iterable

from mmreplay.system.threads import share_out

_THREADS = 8


class Tally:
    """The files and bytes that were sent so far."""

    def __init__(self, progress: Callable[[int, int], None] | None) -> None:
        self._progress, self._lock = progress, threading.Lock()
        self.files = self.bytes = self._expected = 0

    def expect(self, size: int) -> None:
        self._expected = self.bytes + size

    def count(self, size: int) -> None:
        with self._lock:
            self.files, self.bytes = self.files + 1, self.bytes + size
            if self._progress:
                self._progress(self.bytes, self._expected)


def each(work: Callable[[str], object], names: Iterable[str]) -> None:
    share_out(work, names, _THREADS)
