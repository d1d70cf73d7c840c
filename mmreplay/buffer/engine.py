"""All that one open buffer holds: its reader, and the locks and threads that it took to write.

Locks between threads are taken in this order: `_saving`, `adding`, `reading`.
"""

import contextlib
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from mmreplay import arguments, forking
from mmreplay.errors import ClosedError, GoneError, LockedError, MovedError, ReadOnlyError, SchemaError
from mmreplay.info import Info
from mmreplay.mirrors.cache import Cache
from mmreplay.sampling.randomness import Randomness
from mmreplay.sampling.reader import Reader
from mmreplay.storage import anchors, checkpoints, control, disk, interrupts, store
from mmreplay.storage.background import Background, is_background_thread
from mmreplay.storage.control import Control
from mmreplay.storage.layout import PARTITION_SHIFT, STEP_MASK
from mmreplay.storage.locks import Lock
from mmreplay.storage.manifest import Manifest
from mmreplay.storage.notes import Notes, to_json
from mmreplay.storage.view import View
from mmreplay.storage.writer import Writer, ended

_Result = TypeVar("_Result")
_RETRY_SECONDS = 0.02
_RESUMED_AT_ONCE = 64


def _is_mine(lock: Any) -> bool:
    return bool(lock._is_owned())


class Handle:
    def __init__(self, root: Path, mode: str, seed: int | None, cache: Cache | None = None) -> None:
        self.mode, self.cache = mode, cache
        self.location = cache.url if cache else root
        self._anchor = store.anchor(root)
        try:
            self._open(seed)
        except BaseException:
            self._anchor.close()
            raise

    def _open(self, seed: int | None) -> None:
        self.root = root = self._anchor.root
        mode = self.mode
        self.reader = Reader(View(root, self.cache))
        self.manifest = self.reader.view.manifest  # as opened: its codecs and folders may change
        self.flush_seconds = self.manifest.settings.flush_seconds
        self.is_closed = False
        self.checks_loop = True  # whether to warn of steps that look like a mistake in the caller's loop
        self._reset_writing()
        is_stored = mode == "a" and seed is None
        self.random = (
            Randomness.load(self.manifest.journal("random")) if is_stored else Randomness.seeded(seed)
        )
        self._saved_draws = self.random.draws
        if mode == "a":
            standings = self.reader.view.standings
            with interrupts.postponed():
                store.tidy(root, [n for n, s in enumerate(standings) if not (s.commit.closed or s.is_live)])
                checkpoints.tidy(root)
        forking.handles.add(self)

    @classmethod
    def at(cls, path: Any, mode: str, checkpoint: str | None, seed: int | None, cache_bytes: int) -> "Handle":
        """Takes the arguments of `mmreplay.open`."""
        if arguments.one_of("mode", mode, ("r", "a")) == "r" and arguments.is_address(path):
            cache = Cache(str(path), checkpoint, arguments.whole("cache_bytes", cache_bytes, 0, 1 << 62))
            return cls(cache.root, mode, seed, cache)
        root = arguments.local_path(path)
        if checkpoint is not None:
            root = checkpoints.find(root, checkpoint)
        if mode != "r" and checkpoints.is_one(root):
            raise SchemaError(
                f'{root} is a checkpoint, which opens only with mode "r"; `restore` goes back to it'
            )
        return cls(root, mode, seed)

    def _reset_writing(self) -> None:
        self._saving, self.adding, self.reading = threading.RLock(), threading.RLock(), threading.RLock()
        self.writer: Writer | None = None
        self._priorities_lock: Lock | None = None
        self.committer: Background | None = None
        self._failure: BaseException | None = None
        self._is_failure_known = False
        self._notes, self._info = Notes(), Info(self.prepare_to_save)

    def read(self, operation: Callable[..., _Result], *arguments: Any) -> _Result:
        with self.reading:
            self.check_open()
            return self.reader.view.read(operation, *arguments)

    def check_open(self) -> None:
        if self.is_closed:
            raise ClosedError(f"the buffer at {self.location} is closed")

    def prepare_to_save(self) -> None:
        """Called before anything changes that a commit must save."""
        self.check_open()
        if self.mode != "a":
            raise ReadOnlyError(
                f'{self.location} is read-only here; open it with mode "a" in this process to write'
            )
        if self._failure:
            self._is_failure_known = True
            if self.writer is not None:
                self.writer.is_failure_known = True
            raise ended(self._failure, self.root)
        self._keep_committing()

    def count_draw(self) -> None:
        self.random.draws += 1
        if self.committer is None and self.mode == "a":
            self._keep_committing()

    def _keep_committing(self) -> Background:
        if self.committer is None:
            with self.reading, interrupts.postponed():
                self.committer = self.committer or Background(
                    "commits", self._commit_unasked, self.flush_seconds
                )
        return self.committer

    @interrupts.postponed()
    def claim_writer(self) -> Writer:
        """The caller holds `adding`."""
        self.prepare_to_save()
        if self.writer is None:
            self.writer = writer = Writer(self.root, self.manifest.partitions, to_add=True)
            writer.ask_for_commit = self._keep_committing().wake
            writer.appender.state["has_warned"] = 0 if self.checks_loop else -1
            for start in range(0, len(writer.tails) * writer.resumes, _RESUMED_AT_ONCE):
                self._resume(writer, writer.tails[start : start + _RESUMED_AT_ONCE])
        return self.writer

    def _resume(self, writer: Writer, tails: np.ndarray) -> None:
        """After a restore, episodes go on as they would have from the checkpoint."""
        plan = self.reader.plan(("next_obs", "episode", "t", "has_next_obs", "is_last"), ("is_cut",))
        *next_obs, episodes, times, is_known, is_last, is_cut = self.read(
            self.reader.stored_arrays, plan, writer.first_id + tails[:, 1]
        )
        for row in np.flatnonzero(~(is_last | is_cut)):
            values = [array[row : row + 1] for array in next_obs] if is_known[row] else None
            writer.appender.resume(tails[row, 0], episodes[row] & STEP_MASK, times[row], values)

    @interrupts.postponed()
    def checkpoint(self, name: str) -> None:
        self.prepare_to_save()
        self.flush()
        checkpoints.make(self.root, name)

    @interrupts.postponed()
    def delete_checkpoint(self, name: str) -> None:
        self.prepare_to_save()
        checkpoints.delete(self.root, name)

    def checkpoint_names(self) -> list[str]:
        self.check_open()
        names = list(self.cache.checkpoints) if self.cache else checkpoints.names(self.root)
        anchors.check(self.root)
        return names

    @interrupts.postponed()
    def restore(self, name: str) -> None:
        self.prepare_to_save()
        checkpoints.find(self.root, name)
        with self._saving, self.adding, self.reading, contextlib.ExitStack() as locks:
            self._save(closing=False, is_asked=True)  # so that nothing is lost if it fails
            writer, owned = self.writer, self._priorities_lock
            number = writer.number if writer else -1
            current = locks.enter_context(
                store.exclusive(self.manifest, has_writer=number, has_priorities=bool(owned))
            )
            for lock in filter(None, (writer.locks if writer else None, owned)):
                locks.enter_context(lock)
            self.writer = self._priorities_lock = None
            self.reader.priorities.has_updates = False
            if writer is not None:
                writer.finish()
            self.reader.view.close()  # NFS could not remove what it maps
            checkpoints.restore(current, name)
            self.random = Randomness.load(Manifest.read(self.root).journal("random"))
            self._saved_draws = self.random.draws
            self.info()

    def claim_priorities(self) -> None:
        """The caller holds `reading`."""
        if self._priorities_lock is None or self._failure:
            self.prepare_to_save()
            self._shared = Control(self.manifest, writable=True)
            self._priorities_lock = store.priorities_lock(self.root)

    @interrupts.postponed()
    def evict(self, partitions: Sequence[int], how: Callable[[Writer], None]) -> None:
        self.prepare_to_save()
        anchors.check(self.root)
        with self._saving, self.adding:
            own = self.writer if self.writer is not None and self.writer.number in partitions else None
            others = [number for number in partitions if own is None or number != own.number]
            bars = len(others) > 1  # so that a refusal comes before any change
            with store.barring_writers(self.root, others) if bars else contextlib.nullcontext():
                for number in others:
                    borrowed = Writer(self.root, [number], to_add=False, has_barrier=bars)
                    with contextlib.closing(borrowed):
                        how(borrowed)
            if own is not None:
                how(own)
        self._save(closing=False, is_asked=True)

    def info(self) -> Info:
        self.read(lambda: self._info._exchange(self._notes, self.reader.view.manifest))
        return self._info

    def episode_info(self, episode_id: int) -> Any:
        view = self.reader.view
        partition = episode_id >> PARTITION_SHIFT
        return self.read(
            lambda: self._notes.episode(view.manifest, view.standings[partition].commit, episode_id)
        )

    def set_episode_info(self, episode_id: int, info: Any) -> None:
        self.prepare_to_save()
        text, view, partition = to_json("info", info), self.reader.view, episode_id >> PARTITION_SHIFT

        def note() -> None:
            if (
                partition not in view.manifest.partitions
                or episode_id & STEP_MASK >= view.head(partition).episodes
            ):
                raise GoneError(f"there is no episode {episode_id}")
            self._notes.set_episode(view.standings[partition].commit, episode_id, text)

        self.read(note)

    @interrupts.postponed()
    def flush(self) -> None:
        self.check_open()
        if self.mode == "a" and not _is_mine(self._saving):  # else a signal handler interrupted a commit
            self.prepare_to_save()
            self._save(closing=False, is_asked=True)

    def _commit_unasked(self) -> None:
        try:
            self._save(closing=False, is_asked=False)
        except LockedError:
            time.sleep(_RETRY_SECONDS)
            self._keep_committing().wake()
        except Exception as error:  # `_save` has kept a failure for the caller, and an unfit info can wait
            if disk.is_full(error):
                warnings.warn(f"{self.location} cannot commit until its disk has room", stacklevel=1)

    @contextlib.contextmanager
    def _holding(self, lock: "threading.RLock", is_asked: bool) -> Iterator[None]:
        # The holder may be in a signal handler that waits for `_saving`, so the commit thread gives way.
        if not lock.acquire(timeout=-1 if is_asked else 5 * _RETRY_SECONDS):
            raise LockedError("busy")
        try:
            yield
        finally:
            lock.release()

    def _save(self, *, closing: bool, is_asked: bool) -> None:
        """Steps go first, so that nothing durable refers to a step that is not."""
        with self._saving:
            if self._failure:
                return
            try:
                if self.writer is not None:
                    with self._holding(self.adding, is_asked):
                        progress = self.writer.appender.progress()
                    self.writer.commit(progress)
                self._save_priorities(closing, is_asked)
                self._save_notes(closing, is_asked)
            except (LockedError, SchemaError):
                raise
            except Exception as error:
                if disk.is_full(error):  # the next commit starts afresh, as it does after an interrupt
                    raise
                self._failure, self._is_failure_known = error, is_asked
                if self.writer is not None:
                    self.writer.failure = self.writer.failure or error
                    self.writer.is_failure_known |= is_asked
                raise
        if not _is_mine(self.reading) and self.reading.acquire(blocking=False):
            try:
                self.reader.view.drop_dead_files()
            finally:
                self.reading.release()

    def _save_priorities(self, closing: bool, is_asked: bool) -> None:
        if self._priorities_lock is not None:
            with self._holding(self.reading, is_asked):
                journal = self.reader.priorities.stage(self._shared, closing=closing)
            if journal is not None:
                store.settle(self.root)
                journal.sync()
                self._shared.announce(control.PRIORITIES)

    def _save_notes(self, closing: bool, is_asked: bool) -> None:
        unfit_info = self._info._exchange(self._notes, None)
        random = Randomness(self.random.key, self.random.draws)
        if random.draws != self._saved_draws or self._notes.needs_saving(closing=closing):
            with store.notes_lock(self.root, wait=is_asked):
                store.settle(self.root)
                manifest = Manifest.read(self.root)
                if self._notes.needs_saving(closing=closing):
                    self._notes.save(manifest, closing=closing)
                if random.draws != self._saved_draws:
                    manifest.journal("random").write(random.entry(), whole=True)
                    self._saved_draws = random.draws
        if unfit_info:
            raise unfit_info

    @interrupts.postponed()
    def close(self) -> None:
        if is_background_thread():  # the garbage collector runs anywhere, and a thread cannot wait for itself
            return threading.Thread(target=self.close, daemon=False).start()
        if any(map(_is_mine, (self._saving, self.adding, self.reading))):
            # A signal handler has interrupted a call, which may yet go on. The buffer closes at exit.
            return None if self.is_closed else self.flush()
        if self.committer is not None:
            self.committer.stop()
        with self._saving, self.adding, self.reading:
            if self.is_closed:
                return
            self.is_closed = True
            try:
                self._let_go()
            finally:
                self.reader.close()
                self._anchor.close()
                if self.cache:
                    self.cache.close()

    def close_unasked(self) -> None:
        """For garbage collection and exit. A caller who deleted the store wants nothing saved."""
        if is_background_thread():
            return threading.Thread(target=self.close_unasked, daemon=False).start()
        try:
            self.close()
        except MovedError:
            pass

    def _let_go(self) -> None:
        """Saves everything and gives up the locks. Raises a failure that the caller has not seen yet."""
        writer, self.writer = self.writer, None
        try:
            if writer is not None:
                writer.close()
            if self._failure and not self._is_failure_known and writer is None:
                raise ended(self._failure, self.root)
            if self.mode == "a":
                self._save(closing=True, is_asked=True)
        finally:
            if self._priorities_lock is not None:
                self._priorities_lock.release()
                self._priorities_lock = None

    def become_child(self) -> None:
        if self.mode == "a":  # from now on it follows what the parent commits
            self.reader.priorities.has_updates = False
        self.mode, self.random = "r", Randomness.seeded(None)
        self.reader.gatherer.work_alone()
        self._inherited = self.writer  # it must never be closed from here
        self._reset_writing()
