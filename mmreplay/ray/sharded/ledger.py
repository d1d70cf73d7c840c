"""What a shard must remember across a kill: where each client's last batch went, and the top priority.

The file has a line of JSON for each attempt at a batch, written before the rows are: the client, the batch's
number, the store's end and the count of rows. The rows that landed are those below the next line's start, or
below the store's end. A line with one number is the largest priority.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np

from mmreplay.system import disk

_MOST_CLIENTS = 1 << 16  # the one that has been silent longest is forgotten
_SPARE_LINES = 1 << 14


class Ledger:
    def __init__(self, path: Path, end: int) -> None:
        """Settles the batches against a store that now ends at `end`."""
        self._path, self.top = path, 1.0
        self._batches: dict[str, tuple[int, list[list[int]]]] = {}  # the number, and runs of [start, end]
        self._last_run = [0, 0]
        for line in path.read_bytes().splitlines() if path.exists() else ():
            try:
                self._take(*json.loads(line))
            except (TypeError, ValueError):
                break  # what follows a torn line was never synced, so no commit has its rows
        self.settle(end)

    def _take(self, *entry: Any) -> None:
        if len(entry) == 1:
            self.top = float(entry[0])
            return
        client, number, start, rows = entry
        self.stop_at(start)
        last, runs = self._batches.pop(client, (number, []))
        self._last_run = [start, start + rows]
        self._batches[client] = number, [*(runs if last == number else ()), self._last_run]
        if len(self._batches) > _MOST_CLIENTS:
            del self._batches[next(iter(self._batches))]

    def stop_at(self, end: int) -> None:
        """The last attempt got no further than this."""
        self._last_run[1] = min(self._last_run[1], end)

    def settle(self, end: int) -> None:
        """Forgets the rows from `end` on, whose ids will be issued again, and writes the file anew."""
        entries = []
        for client, (number, runs) in self._batches.items():
            for run in runs:
                run[1] = min(run[1], end)
            entries += [(client, number, start, stop - start) for start, stop in runs if start < stop]
        entries.sort(key=lambda entry: entry[2])
        self._size = disk.publish(self._path, [b"".join(map(_line, [(self.top,), *entries]))])
        self._lines = 0

    def landed(self, client: str, number: int) -> np.ndarray | None:
        """The steps that a batch has become so far. None if the client has gone on to a later one."""
        last, runs = self._batches.get(client, (-1, []))
        if number < last:
            return None
        return np.concatenate([np.arange(0), *(np.arange(*run) for run in runs if number == last)])

    def begin(self, client: str, number: int, start: int, rows: int) -> None:
        if self._lines > _SPARE_LINES + len(self._batches):
            self.settle(start)
        self._append(client, number, start, rows)

    def note_top(self, priority: float) -> None:
        self._append(priority)

    def _append(self, *entry: Any) -> None:
        self._size = disk.write_at(self._path, self._size, [_line(entry)])
        self._lines += 1
        self._take(*entry)


def _line(entry: tuple[Any, ...]) -> bytes:
    return json.dumps(entry).encode() + b"\n"
