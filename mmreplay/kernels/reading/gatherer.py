"""Runs the gather kernel over a batch: maps the files that it stops for, and shares large batches out."""

import contextlib
import os
import threading

import numpy as np

from mmreplay.kernels.addresses import NO_FUNCTION, Pointer, address, arrays_of, pointer, structs
from mmreplay.kernels.blocks.coding import Coder
from mmreplay.kernels.compiling import Routine
from mmreplay.kernels.mapping import libc_function
from mmreplay.kernels.reading.derived import USUAL, derive_other, derive_usual
from mmreplay.kernels.reading.frames import DecodedState, WorkspaceState
from mmreplay.kernels.reading.gather import JobState, fill_tiles
from mmreplay.kernels.reading.helpers import resume_job, run_job, serve_jobs
from mmreplay.kernels.reading.items import DISCOUNT, MOST_ITEMS, MOST_TILE, RETURN, STACKED, Items
from mmreplay.kernels.reading.live import LiveSteps, ViewState
from mmreplay.kernels.reading.returns import gather_returns
from mmreplay.kernels.reading.selection import Selection
from mmreplay.kernels.reading.stored import gather_rows, gather_stacks
from mmreplay.layout import codecs
from mmreplay.layout.columns import Layout
from mmreplay.system import interrupts, threads

_BYTES_A_THREAD = 768 << 10  # a smaller share is done before a helper has woken up
_TILE_BYTES = 128 << 10
_HUGE_BYTES = 8 << 20  # a larger batch would not stay in the cache anyway


class _Workspace:
    """One thread's memory. Pages that it never needs are never touched."""

    def __init__(self, layout: Layout, view: ViewState) -> None:
        compressed = [column for column in layout.columns if column.is_compressed]
        coders = {column.codec: Coder(column.codec, encodes=False) for column in compressed}
        block_bytes = max((column.block * column.row_bytes for column in compressed), default=0)
        stack_bytes = max((p.field.size for p in layout.framed if p.geometry.last_axis), default=0)
        pointers = np.array(
            [coders[name].pointer if name in coders else 0 for name in codecs.TABLE], np.int64
        )
        rows = np.empty((2 + MOST_ITEMS, 2 * MOST_TILE), np.int64)
        stacks, blocks = np.empty(2 * stack_bytes, np.uint8), np.empty((2, block_bytes), np.uint8)
        sums = np.empty(
            max((p.field.size for p in layout.placements if p.field.group == "reward"), default=0)
        )
        self.state = state = WorkspaceState()
        decoded, state.decoded = structs(DecodedState, 2)
        decoded["memory"], decoded["column"] = [address(block) for block in blocks], -1
        state.own_view, state.coders, state.unfinished = pointer(view), address(pointers), -1
        state.rows, state.stacks, state.sums = address(rows), address(stacks), address(sums)
        state.walked = address(rows[-1])
        self._kept = view, coders, pointers, rows, stacks, blocks, decoded, sums
        self.pointer = pointer(state)


class Gatherer:
    """Copies the rows of a view's batches, with helper threads for large ones. For one caller at a time."""

    def __init__(self, view: LiveSteps) -> None:
        self._view = view
        self._layout: Layout | None = None
        self._most_helpers = threads.most_threads() - 1
        self._helpers: list[tuple[threading.Thread, _Workspace]] = []
        self._pipe: tuple[int, int] | None = None

    def _adopt(self, layout: Layout) -> None:
        # Every reload gives a new layout, but only a change of codecs calls for other memory.
        if self._layout is None or layout.columns != self._layout.columns:
            self._prepare(layout)
        self._layout = layout

    @interrupts.postponed()  # it may import a codec
    def _prepare(self, layout: Layout) -> None:
        self.close()
        self._workspace = _Workspace(layout, self._view.state)
        self._job, self._message = job, message = JobState(), np.zeros(16, np.uint8)
        job.main_view, job.message = self._view.pointer, address(message)
        job.fill_tiles = fill_tiles.address()
        job.read, job.write, job.sched_yield = map(libc_function, ("read", "write", "sched_yield"))
        self._job_pointer = pointer(job)

    def gather(
        self, layout: Layout, items: Items, row_bytes: int, windows: Selection, arrays: tuple[np.ndarray, ...]
    ) -> None:
        """Fills arrays that have a row for each row of the windows."""
        total, helpers = windows.kept * windows.rows, 0
        tile = MOST_TILE * windows.rows // windows.rule.length or 1  # a row of n steps may need n files
        if layout is not self._layout:
            self._adopt(layout)
        if not items.has_routines:
            items.array["work"] = [_routine(kind).address() for kind in items.array["kind"].tolist()]
            items.has_routines = True
        if row_bytes * MOST_TILE > _TILE_BYTES or total * row_bytes >= 2 * _BYTES_A_THREAD:
            helpers = min(self._most_helpers, max(0, total * row_bytes // _BYTES_A_THREAD - 1))
            # From a cold disk, all that counts is to ask for much at once.
            tile = min(tile, 1 + (total // (helpers + 1) if self._view.is_cold else _TILE_BYTES // row_bytes))
            for _ in range(helpers - len(self._helpers)):
                self._start_helper(layout)
        job, workspace = self._job_pointer, self._workspace.pointer
        for first, count in items.runs:
            for _, helper in self._helpers:
                helper.state.unfinished = -1
            start = run_job(
                job, workspace, first, count, arrays_of(arrays), windows.pointer,
                total, tile, helpers, total * row_bytes > _HUGE_BYTES,
            )  # fmt: skip
            if start >= 0:
                self._finish(start)
            for _, helper in self._helpers:
                if helper.state.unfinished >= 0:
                    self._finish(resume_job(job, workspace, helper.state.unfinished))
            # The other items must get the same windows, though a stop may bring newer steps into view.
            windows.state.follow = NO_FUNCTION

    def workspace(self, layout: Layout) -> Pointer[WorkspaceState]:
        """The memory of the caller's thread, for another kernel that decodes blocks."""
        self._adopt(layout)
        return self._workspace.pointer

    def _finish(self, start: int) -> None:
        """Maps what a tile stopped for and goes on, until no tile is left."""
        while start >= 0:
            self._view.resolve(start)
            start = resume_job(self._job_pointer, self._workspace.pointer, start)

    @interrupts.postponed()
    def _start_helper(self, layout: Layout) -> None:
        if self._pipe is None:
            self._pipe = self._job.pipe_out, self._job.pipe_in = os.pipe()
            os.set_blocking(self._pipe[1], False)
        workspace = _Workspace(layout, ViewState())
        memory = (self._job, self._message, workspace)
        thread = threading.Thread(target=_serve, args=memory, name="mmreplay-gather", daemon=True)
        with contextlib.suppress(RuntimeError):  # no more threads, or the interpreter is exiting
            self._helpers.append((thread, workspace))
            thread.start()

    @interrupts.postponed()
    def close(self) -> None:
        """Stops the helpers."""
        self._layout, pipe = None, self._pipe
        if pipe is not None and self._helpers:
            self._job.is_stopping = 1
            with contextlib.suppress(BlockingIOError):
                os.write(pipe[1], bytes(len(self._helpers)))
            for thread, _ in self._helpers:
                if thread.is_alive():
                    thread.join()
        self._helpers, self._pipe = [], None
        for descriptor in pipe or ():
            os.close(descriptor)

    def work_alone(self) -> None:
        """For a forked child: its helpers stayed behind, and its siblings need the other cores."""
        self._helpers, self._most_helpers = [], 0
        self.close()


def _routine(kind: int) -> Routine:
    if kind <= STACKED:
        return gather_stacks if kind == STACKED else gather_rows
    if kind in (RETURN, DISCOUNT):
        return gather_returns
    return derive_usual if kind in USUAL else derive_other


def _serve(job: JobState, message: np.ndarray, workspace: _Workspace) -> None:
    serve_jobs(pointer(job), workspace.pointer)  # the arguments keep its memory alive
