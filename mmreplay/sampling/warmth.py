"""Tells whether batches come from the disk. Only then does it pay to ask the system for pages ahead."""

import resource

from mmreplay.storage.reading.view import View

SLOW_SECONDS = 300e-6  # a faster batch cannot have waited for a disk, so nothing need be asked
_WARM_BATCHES = 4
_ROWS_A_PAGE = 64  # with fewer misses than this, the system calls cost more than the waits that they overlap
_WHO = getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)


def _pages_read() -> int:
    usage = resource.getrusage(_WHO)
    return max(usage.ru_inblock // 8, usage.ru_majflt)


class Warmth:
    """A view starts cold: guessing wrong that way costs microseconds, the other way tenths of a second."""

    def __init__(self, view: View) -> None:
        self._view = view
        self._pages, self._warm_batches = _pages_read(), 0
        view.set_cold(True)

    def count_batch(self, rows: int) -> None:
        """Marks the view as warm after a few batches that read next to nothing from the disk."""
        pages = _pages_read()
        has_waited, self._pages = (pages - self._pages) * _ROWS_A_PAGE > rows, pages
        self._warm_batches = 0 if has_waited else self._warm_batches + 1
        if self._view.is_cold != (self._warm_batches < _WARM_BATCHES):
            self._view.set_cold(not self._view.is_cold)
