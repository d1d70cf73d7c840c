"""An open buffer's writer, locks and unsaved changes, and the commits that make those durable."""

import contextlib
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mmreplay.buffer.info import Info
from mmreplay.errors import LockedError, SchemaError
from mmreplay.kernels.control import PRIORITIES
from mmreplay.kernels.reading.windows import LOOKUP, Rule
from mmreplay.layout.rows import STEP_MASK
from mmreplay.sampling.randomness import Randomness
from mmreplay.sampling.reader import Reader
from mmreplay.storage.format.control import Control
from mmreplay.storage.format.infos import Infos
from mmreplay.storage.format.manifest import Manifest
from mmreplay.storage.locking import exclusive, gate, notes_lock, priorities_lock, settle
from mmreplay.storage.updates.updater import Updater
from mmreplay.storage.writing.failure import Failure
from mmreplay.storage.writing.writer import Writer
from mmreplay.system import disk, interrupts
from mmreplay.system.background import Background, is_background_thread
from mmreplay.system.locks import Lock

_RETRY_SECONDS = 0.02
_RESUMED_AT_ONCE = 64


@dataclass
class Options:
    """What the drop-ins and Ray may set on a buffer, before it first writes."""

    flush_seconds: float | None
    checks_loop: bool = True  # whether to warn of steps that look like a mistake in the caller's loop
    before_commit: Callable[[], None] = lambda: None  # saves what must be durable before the new steps are


class Guards:
    """The locks between the threads that share a buffer. They are taken in this order."""

    def __init__(self) -> None:
        self.committing, self.adding, self.reading = threading.RLock(), threading.RLock(), threading.RLock()


def is_mine(lock: Any) -> bool:
    """Whether this thread holds an RLock. If it does as a call begins, the caller is a signal handler."""
    return bool(lock._is_owned())


class Committer:
    """Saves one handle's changes. It takes a partition, each other lock and a thread only when needed."""

    def __init__(
        self, reader: Reader, guards: Guards, options: Options, random: Randomness, info: Info
    ) -> None:
        self._reader, self._guards, self._options = reader, guards, options
        self._root = reader.view.root
        self.failure = Failure(self._root)
        self.writer: Writer | None = None
        self._closed_writer: Writer | None = None
        self.priorities_lock: Lock | None = None
        self.updater: Updater | None = None
        self.thread: Background | None = None
        self.infos, self.info = Infos(), info
        self.random, self._saved_random = random, replace(random)

    def start(self) -> Background:
        """The thread that commits in the background, which the first call starts."""
        if self.thread is None:
            with self._guards.reading, interrupts.postponed():
                every = self._options.flush_seconds
                self.thread = self.thread or Background("commits", self._commit_in_background, every)
        return self.thread

    def claim_writer(self, resumes: int | None) -> Writer:
        """The writer, which the first call makes. The caller holds `adding`.

        It takes any partition, or else the one whose open episodes it `resumes`.
        """
        if self.writer is None:
            partitions = self._reader.view.manifest.partitions if resumes is None else [resumes]
            self.writer = writer = Writer(
                self._root, partitions, self.failure, to_add=True, resumes=resumes is not None
            )
            writer.ask_for_commit, writer.before_commit = self.start().wake, self._options.before_commit
            writer.appender.state.has_warned = 0 if self._options.checks_loop else -1
            for start in range(0, len(writer.resumable), _RESUMED_AT_ONCE):
                self._resume(writer, *writer.resumable[start : start + _RESUMED_AT_ONCE].T)
        return self.writer

    def _resume(self, writer: Writer, streams: np.ndarray, steps: np.ndarray) -> None:
        """Lets episodes go on that another writer began, as after a restore."""
        reader = self._reader
        with self._guards.reading:
            plan = reader.plan(("next_obs", "episode", "t", "has_next_obs", "is_last"), ("was_cut",))
            arrays = reader.view.read(reader.arrays, plan, Rule(LOOKUP), writer.first_id + steps)
            *next_obs, episodes, times, is_known, is_last, was_cut = arrays
            for number, placement in enumerate(plan.layout.placements[: len(next_obs)]):
                if placement.geometry.encoding:
                    path = ("next_obs", *placement.field.path[1:])
                    frames = reader.view.read(reader.frames, writer.first_id + steps, path)
                    data = [frame.group.data if frame else b"" for frame in frames]
                    indices = [frame.index if frame else 0 for frame in frames]
                    next_obs[number] = writer.appender.tickets(number, data, indices)
        episodes = writer.deletions.stored_episodes(episodes & STEP_MASK)
        for row in np.flatnonzero(~(is_last | was_cut)):
            values = [array[row : row + 1] for array in next_obs] if is_known[row] else None
            writer.appender.resume(streams[row], episodes[row], times[row], values)

    def claim_priorities(self) -> None:
        """Takes the lock on saving priorities. The caller holds `reading`."""
        if self.priorities_lock is None:
            self._shared = Control(self._reader.view.manifest, writable=True)
            with interrupts.postponed(), gate(self._root):
                self.priorities_lock = priorities_lock(self._root)

    @contextlib.contextmanager
    def alone(self) -> Iterator[Manifest]:
        """Commits, and holds every lock for a block that replaces the manifest. Afterwards it has none."""
        guards, reader = self._guards, self._reader
        with guards.committing, guards.adding, guards.reading, contextlib.ExitStack() as locks:
            self.commit()  # so that nothing is lost if it fails
            writer, owned, updater = self.writer, self.priorities_lock, self.updater
            current = locks.enter_context(
                exclusive(
                    reader.view.manifest,
                    has_writer=writer.number if writer else -1,
                    has_priorities=bool(owned),
                    has_updates=bool(updater),
                )
            )
            self.writer = self.priorities_lock = self.updater = None
            reader.priorities.has_updates = False
            for held in (owned, updater.lock if updater else None, writer.locks if writer else None):
                locks.enter_context(held or contextlib.nullcontext())
            if updater is not None:
                updater.finish()
            if writer is not None:
                writer.finish()
            reader.view.close()  # NFS could not remove what it maps
            yield current

    def load_random(self) -> None:
        self.random = Randomness.load(Manifest.read(self._root).journal("random"))
        self._saved_random = replace(self.random)

    def commit(self, *, closing: bool = False) -> None:
        """Saves the steps, then the updates, priorities and infos that speak of them.

        A commit that finds the disk full, or is interrupted, can simply be made again.
        """
        with self._guards.committing:
            self.failure.check()
            try:
                self._commit_steps()
                self._commit_updates()
                self._commit_priorities(closing)
                self._commit_infos(closing)
            except (LockedError, SchemaError):
                raise
            except Exception as error:
                if not disk.is_full(error):
                    self.failure.remember(error)
                raise
        reading = self._guards.reading
        if not is_mine(reading) and reading.acquire(blocking=False):
            try:
                self._reader.view.drop_dead_files()
            finally:
                reading.release()

    def commit_with(self, writer: Writer) -> None:
        """Commits a writer, which may be this handle's own or a borrowed one. The caller holds `adding`."""
        if writer is self.writer:
            self.commit()
        else:
            writer.commit(writer.progress())

    def _commit_updates(self) -> None:
        if self.updater is not None:
            with _holding(self._guards.reading):
                self.updater.stage()
            self.updater.save()

    def _commit_steps(self) -> None:
        if self.writer is not None:
            with _holding(self._guards.adding):
                progress = self.writer.progress()
            self.writer.commit(progress)

    def _commit_priorities(self, closing: bool) -> None:
        if self.priorities_lock is not None:
            with _holding(self._guards.reading):
                journal = self._reader.priorities.stage(self._shared, closing=closing)
            if journal is not None:
                settle(self._root)
                journal.sync()
                self._shared.announce(PRIORITIES)

    def _commit_infos(self, closing: bool) -> None:
        """Saves the infos and the random state, which share a lock."""
        # `info` hands over what the user changed inside it, and an error for any value that is not JSON.
        unfit_info, random = self.info.exchange(self.infos, None), replace(self.random)
        if random != self._saved_random or self.infos.needs_saving(closing=closing):
            with notes_lock(self._root, wait=not is_background_thread()):
                settle(self._root)
                manifest = Manifest.read(self._root)
                if self.infos.needs_saving(closing=closing):
                    self.infos.save(manifest, self._find_gone, closing=closing)
                if random != self._saved_random:
                    manifest.journal("random").write(random.entry(), whole=True)
                    self._saved_random = random
        if unfit_info:
            raise unfit_info

    def _find_gone(self, episodes: list[int]) -> list[int]:
        """Only a partition's writer knows which of its episodes are still open."""
        writer = self.writer or self._closed_writer
        return writer.find_gone(episodes) if writer else []

    def _commit_in_background(self) -> None:
        try:
            self.commit()
        except LockedError:
            time.sleep(_RETRY_SECONDS)
            self.start().wake()
        except Exception as error:  # the user's next call or `flush` raises whatever is still wrong
            if disk.is_full(error) and self.failure.error is None:
                with contextlib.suppress(Warning):  # as an error, it would end this thread
                    warnings.warn(f"{self._root} cannot commit until there is room: {error}", stacklevel=1)

    def close(self) -> None:
        """Saves everything and gives up the locks. Raises a failure that the caller has not seen yet."""
        writer, self.writer = self.writer, None
        try:
            with writer.locks if writer else contextlib.nullcontext():
                if writer is not None:
                    writer.finish()
                if not self.failure.is_known:
                    self._closed_writer = writer
                    self.commit(closing=True)
        finally:
            self._closed_writer = None
            if self.priorities_lock is not None:
                self.priorities_lock.release()
                self.priorities_lock = None
            if updater := self.updater:
                self.updater = None
                with updater.lock:
                    updater.finish()


@contextlib.contextmanager
def _holding(lock: "threading.RLock") -> Iterator[None]:
    """Holds a guard during a commit.

    The commit thread gives up after a while and tries again, since the guard's holder may be in a signal
    handler that waits for this very commit.
    """
    if not lock.acquire(timeout=5 * _RETRY_SECONDS if is_background_thread() else -1):
        raise LockedError("busy")
    try:
        yield
    finally:
        lock.release()
