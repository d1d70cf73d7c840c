"""Runs the gather kernel over a batch: maps the files that it stops for, and shares large batches out."""

import contextlib
import os
import threading

import numpy as np

from mmreplay.sampling.frames import DECODED, WORKSPACE
from mmreplay.sampling.gather import JOB, MOST_TILE, gather, resume, serve, tile_function
from mmreplay.sampling.plan import Plan
from mmreplay.storage import interrupts
from mmreplay.storage.layout import CODECS, Layout
from mmreplay.storage.mapping import libc_function
from mmreplay.storage.native import address
from mmreplay.storage.shards import Coder
from mmreplay.storage.view import VIEW, View

_MOST_HELPERS = 3  # beyond that, memory is the limit
_BYTES_A_THREAD = 768 << 10  # a smaller share is done before a helper has woken up
_TILE_BYTES = 128 << 10
_HUGE_BYTES = 8 << 20  # a larger batch would not stay in the cache anyway
_DERIVED_ITEMS = 16


class _Workspace:
    """One thread's memory. Pages that it never needs are never touched."""

    def __init__(self, stored: Layout, view: np.ndarray) -> None:
        compressed = [column for column in stored.columns if column.is_compressed]
        self._coders = {column.codec: Coder(column.codec, encodes=False) for column in compressed}
        block_bytes = max((column.block * column.row_bytes for column in compressed), default=0)
        stack_bytes = max((p.field.size for p in stored.framed if p.geometry.last_axis), default=0)
        self._blocks = np.empty((2, block_bytes), np.uint8)
        self._parts: dict[str, np.ndarray] = {
            "own_view": view,
            "coders": np.array(
                [self._coders[c].address if c in self._coders else 0 for c in CODECS], np.int64
            ),
            "rows": np.empty((2 * len(stored.placements) + _DERIVED_ITEMS, 2 * MOST_TILE), np.int64),
            "stacks": np.empty(2 * stack_bytes, np.uint8),
            "decoded": np.array([(address(memory), -1, 0, 0) for memory in self._blocks], DECODED),
        }
        self._record = np.zeros(1, WORKSPACE)
        for name, part in self._parts.items():
            self._record[name] = address(part)
        self.address, self.unfinished = address(self._record), self._record.view(np.int64)[:1].data
        self.unfinished[0] = -1


def _spare_cores() -> int:
    return (len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1) - 1


class Gatherer:
    def __init__(self, view: View) -> None:
        self._view = view
        self._history = -1
        self._most_helpers = min(_MOST_HELPERS, _spare_cores())
        self._helpers: list[tuple[threading.Thread, _Workspace]] = []
        self._pipe: tuple[int, int] | None = None

    def _prepare(self) -> None:
        self.close()
        self._workspace = _Workspace(self._view.manifest.layout, self._view.record)
        self._job, self._message = np.zeros(1, JOB), np.zeros(16, np.uint8)
        self._job["main_view"], self._job["message"] = self._view.address, address(self._message)
        self._job["fill_tiles"] = tile_function().address
        for name in ("read", "write", "sched_yield"):
            self._job[name] = libc_function(name)
        self._job_address, self._history = address(self._job), self._view.history

    def gather(self, plan: Plan, arrays: tuple[np.ndarray, ...], heads: int, tails: int, total: int) -> None:
        view, tile, helpers = self._view, MOST_TILE, 0
        if self._history != view.history:  # the codecs may have changed
            self._prepare()
        if plan.row_bytes * MOST_TILE > _TILE_BYTES:
            helpers = min(self._most_helpers, max(0, total * plan.row_bytes // _BYTES_A_THREAD - 1))
            # From a cold disk, all that counts is to ask for much at once.
            tile = total // (helpers + 1) if view.is_cold else _TILE_BYTES // plan.row_bytes
            tile = min(MOST_TILE, tile + 1)
            if helpers > len(self._helpers):
                self._start_helper()
        job, workspace = self._job_address, self._workspace.address
        for _, helper in self._helpers:
            helper.unfinished[0] = -1
        start = gather(
            job,
            workspace,
            plan.items,
            plan.item_count,
            id(arrays),
            heads,
            tails,
            total,
            tile,
            helpers,
            total * plan.row_bytes > _HUGE_BYTES,
        )
        if start >= 0:
            self._finish(start)
        for _, helper in self._helpers:
            if helper.unfinished[0] >= 0:
                self._finish(resume(job, workspace, helper.unfinished[0]))

    def _finish(self, start: int) -> None:
        while start >= 0:
            self._view.resolve(start)
            start = resume(self._job_address, self._workspace.address, start)

    @interrupts.postponed()
    def _start_helper(self) -> None:
        if self._pipe is None:
            self._pipe = self._job["pipe_out"], self._job["pipe_in"] = os.pipe()
            os.set_blocking(self._pipe[1], False)
        workspace = _Workspace(self._view.manifest.layout, np.zeros(1, VIEW))
        memory = (self._job, self._message, workspace)
        thread = threading.Thread(target=_serve, args=memory, name="mmreplay-gather", daemon=True)
        with contextlib.suppress(RuntimeError):  # no more threads, or the interpreter is exiting
            self._helpers.append((thread, workspace))
            thread.start()

    @interrupts.postponed()
    def close(self) -> None:
        """Stops the helpers."""
        self._history, pipe = -1, self._pipe
        if pipe is not None and self._helpers:
            self._job["is_stopping"] = 1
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


def _serve(job: np.ndarray, message: np.ndarray, workspace: _Workspace) -> None:
    serve(address(job), workspace.address)  # the arguments keep its memory alive
