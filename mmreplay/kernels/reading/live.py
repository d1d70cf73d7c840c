"""Which steps are live, as the reading kernels see it."""

import bisect
import mmap
from collections.abc import Callable
from typing import Any

import numpy as np

from mmreplay.kernels.addresses import Address, CFunction, Pointer, Struct, address, pointer, struct, structs
from mmreplay.kernels.compiling import inline, kernel
from mmreplay.kernels.control import END, FLOOR, PRIORITIES_FROM
from mmreplay.kernels.mapping import libc_function
from mmreplay.kernels.native import accessor, acquire, get
from mmreplay.kernels.tables import FileTable, TableState
from mmreplay.layout.rows import PARTITION_SHIFT


@struct
class PartState(Struct):
    """One partition."""

    head: Address  # its words in the control file, or a copy of them
    first: int
    end: int
    before: int  # the steps in the partitions before it
    priorities_from: int
    holes: Address  # their edges, in order
    hole_count: int
    splits: Address  # the rows of `Deletions.splits`
    split_count: int


@struct
class ViewState(TableState):
    """What every reading kernel is given: the mapped files, and the live steps of each partition."""

    parts: Pointer[PartState]
    part_count: int
    capacity: int  # of a partition
    total: int
    # The rest is for asking a cold disk for pages ahead of need.
    is_cold: int
    madvise: CFunction
    page_mask: int
    wanted_start: Address  # the pages that are still to be asked for
    wanted_end: Address
    touches: int  # how often the disk was to be asked, since the kernel last began its tile
    advised: int  # how many of those requests were made before a stop, and need no repeating


PART_BYTES = PartState.dtype.itemsize
view_at, part_at = accessor(ViewState), accessor(PartState)


@inline
def id_at_rank(view: ViewState, rank: int) -> int:
    """The id that has so many before it in the partitions' ranges, holes included."""
    low, high = 0, view.part_count - 1
    while low < high:
        middle = (low + high + 1) >> 1
        if part_at(view.parts + middle * PART_BYTES).before <= rank:
            low = middle
        else:
            high = middle - 1
    part = part_at(view.parts + low * PART_BYTES)
    return low << PARTITION_SHIFT | part.first + rank - part.before


@kernel
def _read_heads(view_address: Pointer[ViewState]) -> int:
    """Reads each partition's head words into its `PartState`, and returns the number of live ids."""
    view = view_at(view_address)
    view.total = view.stop = 0
    for number in range(view.part_count):
        part = part_at(view.parts + number * PART_BYTES)
        part.end = acquire(part.head + 8 * END)
        part.first = min(part.end, max(get(part.head, FLOOR), part.end - view.capacity))
        part.priorities_from = get(part.head, PRIORITIES_FROM)
        part.before = view.total
        view.total += part.end - part.first
    return view.total


class LiveSteps:
    """Owns the memory that the reading kernels share. A subclass maps their files, in `resolve`."""

    def __init__(self) -> None:
        self.state = state = ViewState()
        state.madvise, state.page_mask = libc_function("madvise"), mmap.PAGESIZE - 1
        self.pointer = pointer(state)
        self.is_cold = self.has_holes = False
        self.total = 0  # of live ids, counting holes

    def attach(
        self,
        table: FileTable,
        heads: list[np.ndarray],
        holes: list[np.ndarray],
        splits: list[np.ndarray],
        capacity: int,
    ) -> None:
        """Points the kernels at a table of files, and at each partition's head words, holes and splits."""
        parts, first_part = structs(PartState, len(heads))
        parts["head"], parts["end"] = [address(words) for words in heads], [words[END] for words in heads]
        parts["holes"], parts["hole_count"] = [address(own) for own in holes], [len(own) for own in holes]
        parts["splits"], parts["split_count"] = [address(own) for own in splits], [len(own) for own in splits]
        self._lost_before = [np.cumsum(np.append(0, np.diff(own))) for own in holes]
        state, count, self.has_holes = self.state, len(heads), any(map(len, holes))
        table.attach(state)
        # No call comes between these, so Ctrl-C cannot part a pointer from its memory.
        self._table, self.heads, self._holes, self._splits, self.parts = table, heads, holes, splits, parts
        state.parts, state.part_count, state.capacity = first_part, count, capacity
        self.read_heads()

    def read_heads(self) -> None:
        """Catches up with the writers. Until the next call, kernels see just these steps."""
        self.total = _read_heads(self.pointer)

    def live_ranges(self, partition: int) -> list[tuple[int, int]]:
        """The live steps of a partition, as of `read_heads`."""
        first, end = int(self.parts["first"][partition]), int(self.parts["end"][partition])
        edges = [first, *np.clip(self._holes[partition].ravel(), first, end).tolist(), end]
        return [(low, high) for low, high in zip(edges[::2], edges[1::2], strict=True) if low < high]

    def count(self) -> int:
        if not self.has_holes:
            return self.total
        bounds = enumerate(self.parts[["first", "end"]].tolist())
        return sum(self.rank(p, end) - self.rank(p, first) for p, (first, end) in bounds)

    def rank(self, partition: int, step: int) -> int:
        """How many steps below this one lie in no hole."""
        if not self.has_holes:
            return step
        edges = self._holes[partition].ravel()
        whole, is_inside = divmod(int(edges.searchsorted(step)), 2)
        return int((edges[2 * whole] if is_inside else step) - self._lost_before[partition][whole])

    def step_of(self, partition: int, rank: int) -> int:
        """The step in no hole that has this rank."""
        holes, lost = self._holes[partition], self._lost_before[partition]
        passed = bisect.bisect_right(range(len(holes)), rank, key=lambda hole: holes[hole, 0] - lost[hole])
        return rank + int(lost[passed])

    def total_added(self) -> int:
        return sum(self.parts["end"].tolist())

    def set_cold(self, is_cold: bool) -> None:
        self.is_cold = self.state.is_cold = is_cold

    def run(self, resumable: Callable[..., int], count: int, *arguments: Any) -> None:
        """Calls `resumable(view, *arguments, done, count)` until it returns `count` as its progress."""
        done = 0
        while (done := resumable(self.pointer, *arguments, done, count)) < count:
            self.resolve(done)

    def resolve(self, progress: int) -> None:
        """Maps the file that a kernel stopped for, or raises. No kernel may be running on this view."""
        raise NotImplementedError
