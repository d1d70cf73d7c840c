"""The one handle that adds to a partition."""

import contextlib
import errno
import os
import time
import warnings
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from mmreplay.errors import MovedError
from mmreplay.storage import control, disk, store
from mmreplay.storage.append import MOSTLY_CUT, STALE_STARTS, STOPPED, append
from mmreplay.storage.appender import Appender
from mmreplay.storage.background import Background, is_background_thread
from mmreplay.storage.control import Control
from mmreplay.storage.layout import PARTITION_SHIFT, STEP_MASK
from mmreplay.storage.manifest import Manifest
from mmreplay.storage.native import address
from mmreplay.storage.partition import Progress

_MOST_LAG = 2  # shards that wait to be sealed, before `add` waits too
_COMMIT_BYTES = 512 << 20  # evicted files go only at a commit, so a fast writer commits early

_WARNINGS = {
    MOSTLY_CUT: "most steps cut their episode, because `obs` is not the last `next_obs` of their stream; "
    "give each environment a `stream` of its own, and set `obs = next_obs` after each step",
    STALE_STARTS: "episodes keep starting on the previous final observation; either the environment is not "
    "reset, or the reset observation is passed as `next_obs` in place of the final one",
}


class Writer:
    """Its owner lets one thread at a time add or trim, and one at a time commit or close."""

    def __init__(
        self, root: Path, partitions: Iterable[int], *, to_add: bool, has_barrier: bool = False
    ) -> None:
        self.failure: BaseException | None = None
        self.is_failure_known = False
        self.ask_for_commit: Callable[[], None] = lambda: None
        self._no_room: BaseException | None = None  # why the sealing thread is behind
        self.locks = contextlib.ExitStack()
        try:
            with store.gate(root):
                if not has_barrier:
                    store.check_not_barred(root)
                self.number, lock = store.lock_any(root, partitions)
                self.locks.enter_context(lock)
                manifest = Manifest.read(root)
                store.settle(root)
                store.remove_other_generations(manifest)
                self._recover(manifest, to_add)
            self.first_id = self.number << PARTITION_SHIFT
            self._row_bytes = sum(c.row_bytes for c in manifest.layout.columns if not c.is_compressed)
            self._finished = self.appender.finished_shards()
            self._sealer = Background("sealer", self._seal)
        except BaseException:
            self.locks.close()
            raise

    def _recover(self, manifest: Manifest, to_add: bool) -> None:
        self._shared = shared = Control(manifest, writable=True)
        self._slot = shared.slot(self.number)
        self._partition, progress = store.take_over(manifest, shared, self.number, to_add=to_add)
        self.resumes = to_add and self._partition.committed.resumes
        if to_add:
            self._partition.committed = replace(self._partition.committed, resumes=False)
        # The sum starts at random, so that nothing which an earlier writer left in the slot can match it.
        progress = replace(progress, running_sum=int.from_bytes(os.urandom(7)))
        # A new file, since what the last writer appended to the old one may be in the page cache alone.
        self._partition.commit(progress, whole=True)
        self.tails = progress.tails
        control.write_head(self._slot, progress.head, self._partition.committed, manifest)
        self._note_commit()
        shared.sign(manifest, self.number)
        self.locks.enter_context(store.live_lock(manifest.root, self.number))
        shared.words[control.GENERATION] = manifest.generation
        shared.announce(control.WRITERS)
        self.appender = Appender(self._partition, self._slot)

    def _note_commit(self) -> None:
        manifest, commit = self._partition.manifest, self._partition.committed
        for number, placement in enumerate(manifest.layout.framed):
            self._slot[control.FRAMES + 2 * number + 1] = commit.extents[placement.column].first
        self._committed_bytes = self._partition.sealed_bytes
        self._shared.announce(control.FILES)

    def add(
        self, arrays: tuple[np.ndarray, ...], flags: int, streams: int, priorities: int, count: int
    ) -> int:
        """Takes the addresses of the flags, streams and priorities. Returns the id after the last row."""
        if self.failure:
            self.check()
        if priorities:
            self.appender.start_priorities()
        end = append(self.appender.address, id(arrays), flags, streams, priorities, 0, count)
        while end < 0:
            done = int(self.appender.state["done"])
            try:
                if end == STOPPED:
                    self._make_room()
                else:
                    warnings.warn(_WARNINGS[end], stacklevel=4)
            except BaseException as error:
                if done:
                    error.add_note(f"The first {done:,} of this call's {count:,} rows were stored.")
                raise
            end = append(self.appender.address, id(arrays), flags, streams, priorities, done, count)
        return self.first_id + end

    def add_rows(
        self,
        arrays: tuple[np.ndarray, ...],
        flags: np.ndarray,
        streams: np.ndarray,
        priorities: np.ndarray | None,
    ) -> int:
        given = 0 if priorities is None else address(priorities)
        return self.add(arrays, address(flags), address(streams), given, len(flags))

    def _make_room(self) -> None:
        self.appender.make_room()
        self._finished = self.appender.finished_shards()
        self._no_room = None
        self._sealer.wake()
        while self._partition.sealing_lag(self._finished) > _MOST_LAG:
            self.check()
            if self._no_room:
                raise self._no_room
            time.sleep(0.0002)
        steps = self._slot[control.END] - self._partition.committed.head.end
        if steps * self._row_bytes + self._partition.sealed_bytes - self._committed_bytes > _COMMIT_BYTES:
            self.ask_for_commit()

    def _seal(self) -> None:
        try:
            self.appender.prepare()
            while self._partition.sealing_lag(self._finished) > 0 and not self.failure:
                self._partition.seal_one_each(self._finished)
                self._shared.announce(control.FILES)
                self.appender.prepare()
        except BaseException as error:
            if disk.is_full(error):
                self._no_room = error.with_traceback(None)  # it tries again with the next file
            else:
                self.failure = self.failure or error

    def check(self) -> None:
        """A failed sync must never be tried again: the second try can succeed without the data."""
        if self.failure:
            self.is_failure_known |= not is_background_thread()
            raise ended(self.failure, self._partition.manifest.root)

    def trim(self, before: int) -> None:
        self.check()
        self._slot[control.FLOOR] = max(self._slot[control.FLOOR], min(before, self._slot[control.END]))

    def clear(self) -> None:
        self.trim(STEP_MASK)
        self.appender.start_afresh()

    def commit(self, progress: Progress) -> None:
        self.check()
        old = self._partition.committed
        if (progress.head, progress.touched, progress.clears) != (old.head, STEP_MASK, old.clears):
            self._partition.commit(progress)
            self.appender.note_commit()
            self._note_commit()
        if progress.clears != old.clears:
            self._shared.announce(control.WRITERS)  # so that readers look at the commit

    def finish(self) -> None:
        """Closes the partition, but keeps its lock. After a failure it leaves all to the next writer."""
        self._sealer.stop()
        try:
            if not self.is_failure_known:
                self.check()
                self._partition.close(self.appender.progress())
                self._shared.announce(control.WRITERS)
        finally:
            self.appender.close()

    def close(self) -> None:
        with self.locks:
            self.finish()


def ended(failure: BaseException, root: Path) -> OSError:
    if isinstance(failure, MovedError):
        return MovedError(failure.errno, failure.strerror, failure.filename)
    code = getattr(failure, "errno", None) or errno.EIO
    cause = os.strerror(code) if getattr(failure, "errno", None) else repr(failure)
    error = OSError(
        code, f"saving failed ({cause}), so this handle writes no more; open the store again", str(root)
    )
    error.__cause__ = failure
    return error
