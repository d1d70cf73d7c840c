"""Puts the rows of Dopamine's ring checkpoints in the order of time, each row once."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mmreplay.errors import DatasetError
from mmreplay.formats.containers import npy
from mmreplay.formats.containers.pickled_set import integers
from mmreplay.formats.named import npz
from mmreplay.system.markup import worded

_NAME = re.compile(
    r"(?P<name>\$store\$_.+|add_count|invalid_range|episode_end_indices)_ckpt\.(?P<number>[0-9]+)\.gz"
)
_STORE = "$store$_"
_MOST_INDEX_BYTES = 32 << 20


@dataclass(frozen=True)
class Ring:
    """The files of one checkpoint."""

    number: int
    files: dict[str, Path]

    def file(self, name: str) -> Path:
        if name not in self.files:
            raise DatasetError(f"the file {name}_ckpt.{self.number}.gz is missing")
        return self.files[name]

    @contextlib.contextmanager
    def arrays(self) -> Iterator[dict[str, npy.Array]]:
        names = {_STORE + key for key in ("observation", "action", "reward", "terminal")}
        names |= {name for name in self.files if name.startswith(_STORE)}
        with contextlib.ExitStack() as stack:
            yield {
                name.removeprefix(_STORE): stack.enter_context(npy.in_gzip(self.file(name)))
                for name in sorted(names)
            }

    def add_count(self) -> int:
        with npy.in_gzip(self.file("add_count")) as array:
            if array.shape or abs(array.rows) != 1 or array.dtype.kind not in "iu":
                raise DatasetError(f"{array.name} is not one integer")
            if (count := int(array.take(1)[0])) < 0:
                raise DatasetError(f"{array.name} is negative")
            return count

    def episode_ends(self) -> np.ndarray:
        """Sorted slots. Only later versions of Dopamine save them."""
        if (file := self.files.get("episode_end_indices")) is None:
            return np.zeros(0, np.int64)
        return np.array(sorted(integers(npy.gunzipped(file, _MOST_INDEX_BYTES), file.name)), np.int64)


@dataclass(frozen=True)
class Span:
    """Rows of a ring that follow each other in time, and may wrap around its end."""

    ring: Ring
    capacity: int
    start: int
    count: int
    is_run_start: bool = False

    def actions(self) -> np.ndarray:
        """Those of its rows. They are few bytes beside the frames."""
        with npy.in_gzip(self.ring.file(f"{_STORE}action")) as array:
            return array.take(array.rows).take(self.start + np.arange(self.count), 0, mode="wrap")

    def rows(self, layout: npz.Layout, bytes_a_row: int) -> Iterator[tuple[npz.Rows, np.ndarray]]:
        """Pieces, each with the flags of the rows that end an episode."""
        marked = self.ring.episode_ends()
        to_end = min(self.count, self.capacity - self.start)
        for slot, count in ((self.start, to_end), (0, self.count - to_end)):
            if not count:
                continue
            with self.ring.arrays() as arrays:
                layout.skip(arrays, slot)
                for rows in layout.pieces(arrays, count, bytes_a_row):
                    ends = rows["terminal"] != 0
                    first, stop = np.searchsorted(marked, [slot, slot + len(ends)])
                    ends[marked[first:stop] - slot] = True
                    slot += len(ends)
                    yield rows, ends
                if self.start + self.count < self.capacity:  # else one pass has reached the checksums
                    layout.skip(arrays)


def find(path: Path) -> list[Ring]:
    """All checkpoints in a folder, or the one that a file belongs to."""
    if not path.is_dir():
        name = _NAME.fullmatch(path.name)
        return (
            [ring for ring in _in_folder(path.parent) if ring.number == int(name["number"])] if name else []
        )
    return _in_folder(path) or _in_folder(path / "replay_logs") or _in_folder(path / "checkpoints")


def _in_folder(folder: Path) -> list[Ring]:
    files: dict[int, dict[str, Path]] = {}
    for file in folder.glob("*.gz"):
        if name := _NAME.fullmatch(file.name):
            files.setdefault(int(name["number"]), {})[name["name"]] = file
    return [Ring(number, files[number]) for number in sorted(files)]


def stretches(rings: list[Ring], layout: npz.Layout) -> list[list[Span]]:
    """The spans, grouped where no row is missing between them."""
    found: list[list[Span]] = []
    previous, size, done, repeated = None, 0, 0, 0  # `done` counts the run's rows, as add_count does
    for ring in rings:
        with ring.arrays() as arrays:
            capacity = layout.count(arrays, f"checkpoint {ring.number}")
        if not capacity:
            raise DatasetError(f"checkpoint {ring.number} has no rows")
        added = ring.add_count()
        oldest = max(0, added - capacity)
        if previous is None:
            is_run_start = not oldest and not ring.number  # a later one may be the closing file
            found.append([Span(ring, capacity, oldest % capacity, added - oldest, is_run_start)])
        elif capacity != size:
            raise _unrelated(previous, ring)
        elif added < done:
            if ring is not rings[-1] or added >= capacity or (done + 1) % capacity:
                raise _unrelated(previous, ring)
            # The logger's closing file has its cursor for add_count. If what lies beyond is the ring as last
            # saved, only the last slot is newer: it was the next to be written.
            is_next = ring.number == previous.number + 1
            if is_next and _agree(previous, ring, np.arange(added, capacity - 1)):
                if added < capacity - 1:
                    found[-1].append(Span(ring, capacity, capacity - 1, added + 1))
            else:
                layout.notes.append(_gap(previous, ring))
                found.append([Span(ring, capacity, 0, added)])
        elif oldest > done:
            layout.notes.append(_gap(previous, ring))
            found.append([Span(ring, capacity, oldest % capacity, capacity)])
        else:
            if oldest < done and not _agree(previous, ring, oldest % capacity + np.arange(done - oldest)):
                raise _unrelated(previous, ring)
            repeated += done - oldest
            found[-1].append(Span(ring, capacity, done % capacity, added - done))
        previous, size, done = ring, capacity, added
    if repeated:
        layout.notes.append(worded(repeated, "skipped {} row[|s] that overlapping checkpoints repeat"))
    return found


def _agree(one: Ring, other: Ring, slots: np.ndarray) -> bool:
    """Whether those slots hold the same rows, judging by all but the frames, which are slow to get at."""
    with one.arrays() as these, other.arrays() as those:
        for key in ("action", "reward", "terminal"):
            a, b = (array.take(array.rows).take(slots, 0, mode="wrap") for array in (these[key], those[key]))
            if a.tobytes() != b.tobytes():
                return False
    return True


def _gap(one: Ring, other: Ring) -> str:
    return f"rows are missing between checkpoints {one.number} and {other.number}, so an episode may be cut"


def _unrelated(one: Ring, other: Ring) -> DatasetError:
    return DatasetError(
        f"checkpoints {one.number} and {other.number} are not of one run; to import one alone, give its "
        f"file, such as {other.file('add_count').name}"
    )
