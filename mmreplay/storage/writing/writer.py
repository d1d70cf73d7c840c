"""The one handle that adds to a partition."""

import contextlib
import functools
import os
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from mmreplay.errors import LockedError
from mmreplay.kernels.adding.append import MOSTLY_CUT, STALE_STARTS, STOPPED
from mmreplay.kernels.adding.appender import Appender, Rows, Step
from mmreplay.kernels.adding.plain import UNFIT
from mmreplay.kernels.control import END, EPISODES, FILES, FLOOR, FRAMES, GENERATION, TOP_PRIORITY, WRITERS
from mmreplay.layout.rows import CUT, PARTITION_SHIFT, STEP_MASK
from mmreplay.schema.fields import Schema
from mmreplay.storage import generation
from mmreplay.storage.format.commits import Head
from mmreplay.storage.format.control import Control, read_head, write_head
from mmreplay.storage.format.deletions import Deletions
from mmreplay.storage.format.manifest import Manifest
from mmreplay.storage.locking import (
    check_not_barred,
    gate,
    live_lock,
    lock_any,
    remove_other_generations,
    settle,
)
from mmreplay.storage.ranges import Ranges, within
from mmreplay.storage.writing.encoder import Encoder
from mmreplay.storage.writing.failure import Failure
from mmreplay.storage.writing.partition import Progress
from mmreplay.storage.writing.room import Room
from mmreplay.storage.writing.takeover import take_over
from mmreplay.system import disk, interrupts
from mmreplay.system.background import Background

_MOST_LAG = 2  # files that wait to be sealed, before `add` waits too
_COMMIT_BYTES = 512 << 20  # evicted files go only at a commit, so a fast writer commits early

_WARNINGS = {
    MOSTLY_CUT: "most steps cut their episode, because `obs` is not the last `next_obs` of their stream; "
    "give each environment a `stream` of its own, and set `obs = next_obs` after each step",
    STALE_STARTS: "episodes keep starting on the previous final observation; either the environment is not "
    "reset, or the reset observation is passed as `next_obs` in place of the final one",
}


class Writer:
    """Its owner lets one thread at a time change the steps, and one at a time commit or close."""

    def __init__(
        self,
        root: Path,
        partitions: Iterable[int],
        failure: Failure,
        *,
        to_add: bool,
        has_barrier: bool = False,
        resumes: bool = False,
    ) -> None:
        """Takes and recovers the first of the partitions that is free.

        Unless it is `to_add`, it only evicts, and leaves open episodes as they are. With `has_barrier`, the
        caller is inside `barring_writers`. With `resumes`, open episodes go on, as after a restore.
        """
        self.ask_for_commit: Callable[[], None] = lambda: None
        self.before_commit: Callable[[], None] = lambda: None
        self.locks, self._failure = contextlib.ExitStack(), failure
        self._no_room: BaseException | None = None  # why the sealing thread is behind
        try:
            with gate(root):
                if not has_barrier:
                    check_not_barred(root)
                self.number, lock = lock_any(root, partitions)
                self.locks.enter_context(lock)
                self._manifest = Manifest.read(root)
                settle(root)
                remove_other_generations(self._manifest)
                self._take_over(to_add, resumes)
            self._start_appending()
        except BaseException:
            self.locks.close()
            raise

    def _take_over(self, to_add: bool, resumes: bool) -> None:
        manifest, number = self._manifest, self.number
        self._shared = shared = Control(manifest, writable=True)
        self._head_words = shared.head_words(number)
        self._partition, progress = take_over(manifest, shared, number, cuts=to_add and not resumes)
        # The newest step of each stream whose episode is to go on.
        newest, commit = progress.newest, self._partition.committed
        self.resumable = newest[
            ~within(newest[:, 1], commit.holes) & (to_add and (resumes or commit.resumes))
        ]
        if to_add:
            self._partition.committed = replace(self._partition.committed, resumes=False)
        # The sum starts at random, so that no sum of an earlier writer can match it.
        progress = replace(progress, running_sum=int.from_bytes(os.urandom(7)))
        # This starts a new journal, since what the last writer appended may be in the page cache alone.
        self._partition.commit(progress, whole=True)
        write_head(self._head_words, progress.head, self._partition.committed, manifest)
        self._announce_commit()
        shared.sign(manifest, number)
        self.locks.enter_context(live_lock(manifest.root, number))
        shared.words[GENERATION] = manifest.generation
        shared.announce(WRITERS)

    def _start_appending(self) -> None:
        layout, commit = self._manifest.layout, self._partition.committed
        self.first_id = self.number << PARTITION_SHIFT
        self.appender = Appender(layout, self._head_words, commit.newest)
        self._encoder = Encoder(layout, self.appender) if layout.encoded else None
        state = self.appender.state
        state.capacity = self._manifest.settings.partition_capacity or STEP_MASK
        state.end, state.episodes = commit.head.end, commit.head.episodes
        state.running_sum = commit.running_sum or 0
        for field, end in zip(self.appender.framed, commit.head.frame_ends, strict=True):
            field.end = end
        # The kernel's `touched` starts anew at each `progress`, and ours only once a commit has succeeded.
        state.touched = self._touched = STEP_MASK
        self._clears, self._open_episodes = commit.clears, np.zeros(0, np.int64)
        self._deletions: Deletions | None = None  # for the next commit
        self._room = Room(layout, self._partition.files, self.appender, self._head_words, self._allow_reach)
        self._row_bytes = sum(column.row_bytes for column in layout.columns if not column.is_compressed)
        self._finished = self._room.finished_files()
        self._sealer = Background("sealer", self._seal)

    # Changing the steps

    def add(self, step: Step) -> int:
        """Stores one checked step, and returns its id."""
        if self._failure.error:  # looked at here, since a call would slow every step
            self._failure.check()
        if self._encoder:
            step = self._encoder.step(step)
        if step[3] is not None:  # its priority
            self._room.start_priorities()
        end = self.appender.append_step(step, 0)
        if end < 0:
            end = self._go_on(end, 1, functools.partial(self.appender.append_step, step))
        return self.first_id + end - 1

    def add_plain(self, given: tuple[Any, ...], stream: int) -> int:
        """Takes `add`'s first six arguments. Returns the step's id, or -1 if it must be checked first."""
        end = UNFIT if self._failure.error else self.appender.append_plain(given, stream)
        if end < 0:
            if end not in _WARNINGS:
                return -1  # also if it needs room
            end = self._go_on(end, 1, lambda _: self.appender.state.end)
        return self.first_id + end - 1

    def add_rows(self, rows: Rows) -> int:
        """Stores checked steps, and returns the id after the last."""
        if self._failure.error:
            self._failure.check()
        if self._encoder:
            rows = self._encoder.rows(rows)
        if rows.priorities is not None:
            self._room.start_priorities()
        end = self.appender.append_rows(rows, 0)
        if end < 0:
            end = self._go_on(end, len(rows.flags), functools.partial(self.appender.append_rows, rows))
        return self.first_id + end

    def _go_on(self, result: int, count: int, append_from: Callable[[int], int]) -> int:
        """Does what the kernel stopped for, until it has added every row."""
        while result < 0:
            done = self.appender.state.done
            try:
                if result == STOPPED:
                    self._make_room()
                else:
                    warnings.warn(_WARNINGS[result], stacklevel=4)
            except BaseException as error:
                if done:
                    error.add_note(f"The first {done:,} of this call's {count:,} rows were stored.")
                raise
            result = append_from(done)
        return result

    def _make_room(self) -> None:
        """Maps the next files, and waits if sealing has fallen too far behind."""
        self._room.make()
        self._finished, self._no_room = self._room.finished_files(), None
        self._sealer.wake()
        while self._partition.sealing_lag(self._finished) > _MOST_LAG:
            self._failure.check()
            if self._no_room:
                raise self._no_room
            time.sleep(0.0002)
        steps = self.appender.state.end - self._partition.committed.head.end
        if steps * self._row_bytes + self._partition.sealed_bytes - self._committed_bytes > _COMMIT_BYTES:
            self.ask_for_commit()

    def _allow_reach(self, wanted: int) -> int:
        """The manifest must know first, or the next writer could evict frames that live steps need."""
        partition = self._partition
        if wanted > partition.manifest.reach:
            with contextlib.suppress(LockedError), interrupts.postponed():  # it asks again with the next file
                generation.amend(
                    self._manifest.root, lambda old: replace(old, reach=max(old.reach, wanted)), wait=False
                )
                partition.manifest = replace(partition.manifest, reach=wanted)
        return min(wanted, partition.manifest.reach)

    def cut(self, number: int) -> None:
        """Ends a stream's open episode."""
        stream, state = self.appender.stream(number), self.appender.state
        if stream is None or not stream.is_open:
            return
        if stream.step >= self.head().first:
            chunk, row = divmod(stream.step, self._manifest.layout.step_rows)
            state.touched = min(state.touched, stream.step)
            self._room.links(chunk)[row] = CUT
        stream.is_open = stream.has_next_obs = 0

    def trim(self, before: int) -> None:
        """Evicts the steps below `before`."""
        self._failure.check()
        self._head_words[FLOOR] = max(self._head_words[FLOOR], min(before, self._head_words[END]))

    def clear(self) -> None:
        """Evicts every step, cuts the open episodes, and forgets the largest priority."""
        self.trim(STEP_MASK)
        streams = self.appender.streams()
        for number in streams["number"][streams["is_open"] != 0].tolist():
            self.cut(number)
        self._head_words.view(np.float64)[TOP_PRIORITY] = 1.0
        self._clears += 1

    def new_episodes(self, count: int) -> np.ndarray:
        """Numbers that no other episode will get."""
        state = self.appender.state
        self._head_words[EPISODES] = state.episodes = state.episodes + count
        return np.arange(state.episodes - count, state.episodes)

    @contextlib.contextmanager
    def deleting(self, steps: Ranges, splits: np.ndarray) -> Iterator[None]:
        """A commit inside the block deletes the steps. A stream that loses its newest step is cut."""
        streams = self.appender.streams()
        for number in streams["number"][within(streams["step"], steps)].tolist():
            self.cut(number)
        journal, earlier = self._partition.journal, self._deletions
        status = journal.status()
        try:
            self._deletions = self.deletions.after(steps, splits)
            yield
        except BaseException:
            if journal.status() == status:
                self._deletions = earlier
            else:  # others may have seen the entry, so the next commit must not take it back
                self._shared.announce(WRITERS)
            raise

    @property
    def deletions(self) -> Deletions:
        return self._deletions or self._partition.committed.deletions

    @property
    def schema(self) -> Schema:
        return self._manifest.layout.schema

    def head(self) -> Head:
        return read_head(self._head_words, self._manifest)

    def progress(self) -> Progress:
        """What a commit now would cover. No step may be added meanwhile."""
        appender, state, unfilled = self.appender, self.appender.state, {}
        for number, placement in enumerate(self._manifest.layout.framed):
            following, lease = appender.newest_frames(number) + 1, placement.geometry.lease
            starts = np.sort(
                following[(following > appender.framed[number].floor) & (following % lease != 0)]
            )
            unfilled[placement.column] = [(start, start + -start % lease) for start in starts.tolist()]
        head, streams = self.head(), appender.streams()
        newest = np.stack([streams["number"], streams["step"]], axis=1)[streams["step"] >= head.first]
        self._open_episodes = streams["episode"][streams["is_open"] != 0]
        self._touched, state.touched = min(self._touched, state.touched), STEP_MASK
        return Progress(
            head, newest, unfilled, self._touched, state.running_sum, self._clears, self._deletions
        )

    # Making the steps durable. Another thread may add more meanwhile.

    def _seal(self) -> None:
        """The chore of the sealing thread. When it is behind, it leaves the page faults to `add`."""
        try:
            while True:
                lag = self._partition.sealing_lag(self._finished)
                self._room.prepare(has_time=lag < _MOST_LAG)
                if lag <= 0 or self._failure.error:
                    break
                self._partition.seal_one_each(self._finished)
                self._shared.announce(FILES)
        except BaseException as error:
            if disk.is_full(error):
                self._no_room = error.with_traceback(None)  # it tries again with the next file
            else:
                self._failure.remember(error)

    def commit(self, progress: Progress) -> None:
        """Makes durable what `progress` covers, unless that is nothing new."""
        self._failure.check()
        old = self._partition.committed
        has_removed = progress.clears != old.clears or progress.deletions is not None
        if has_removed or (progress.head, progress.touched) != (old.head, STEP_MASK):
            self.before_commit()
            self._partition.commit(progress)
            self._touched, self._deletions = STEP_MASK, None
            self._announce_commit()
        if has_removed:
            self._shared.announce(WRITERS)  # so that readers look at the commit

    def find_gone(self, episodes: list[int]) -> list[int]:
        """Those of the ids whose episodes were evicted as of the last commit, and had ended by then."""
        if not self._partition.committed.head.first:
            return []
        numbers = np.array(episodes, np.int64) - self.first_id
        stored = self.deletions.stored_episodes(numbers)
        is_gone = (
            (numbers >= 0)
            & (stored < self._partition.oldest_episode())
            & ~np.isin(stored, self._open_episodes)
        )
        return (numbers[is_gone] + self.first_id).tolist()

    def _announce_commit(self) -> None:
        """Tells readers which files are gone."""
        commit = self._partition.committed
        for number, placement in enumerate(self._manifest.layout.framed):
            self._head_words[FRAMES + 2 * number + 1] = commit.extents[placement.column].first
        self._committed_bytes = self._partition.sealed_bytes
        self._shared.announce(FILES)

    def finish(self) -> None:
        """Closes the partition, but keeps its locks. After a failure it leaves all to the next writer."""
        self._sealer.stop()
        try:
            if not self._failure.is_known:
                self._failure.check()
                self.before_commit()
                self._partition.close(self.progress())
                self._shared.announce(WRITERS)
        finally:
            self._room.close()

    def close(self) -> None:
        with self.locks:
            self.finish()
