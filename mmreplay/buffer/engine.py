"""The inner interface of an open store, for `ReplayBuffer`, the drop-ins, Ray and the formats."""

import contextlib
import functools
import os
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from mmreplay.buffer.committer import Committer, Guards, Options, is_mine
from mmreplay.buffer.info import Info
from mmreplay.buffer.intake import Intake
from mmreplay.errors import ClosedError, Error, GoneError, MovedError, ReadOnlyError, SchemaError
from mmreplay.kernels.adding.appender import Rows
from mmreplay.kernels.control import SAMPLED
from mmreplay.kernels.priorities.tree import SumTree
from mmreplay.kernels.reading.lookups import first_gone
from mmreplay.kernels.reading.windows import Rule
from mmreplay.layout.rows import PARTITION_SHIFT, STEP_MASK
from mmreplay.mirrors import folders
from mmreplay.mirrors.s3.cache import Cache
from mmreplay.sampling.plan import Plan
from mmreplay.sampling.randomness import Randomness
from mmreplay.sampling.reader import Reader
from mmreplay.schema import arguments
from mmreplay.schema.fields import FieldPath
from mmreplay.schema.trees import Batch
from mmreplay.storage import checkpoints, revising
from mmreplay.storage.format.control import Control
from mmreplay.storage.format.infos import to_json
from mmreplay.storage.format.manifest import Manifest
from mmreplay.storage.locking import anchor
from mmreplay.storage.reading.view import View
from mmreplay.storage.updates.updater import Updater
from mmreplay.storage.writing import takeover
from mmreplay.storage.writing.writer import Writer
from mmreplay.system import disk, forking, interrupts
from mmreplay.system.background import off_background

_Result = TypeVar("_Result")
_EXTRAS_CHANGED = "another handle has just changed the extras; nothing was stored"


class State(NamedTuple):
    steps: int  # that are live
    added: int
    history: int  # changes when ids may have changed their meaning


class Engine:
    """One open store. Threads may share it. Its methods take arguments that were already checked."""

    def __init__(self, root: Path, mode: str, seed: int | None, cache: Cache | None = None) -> None:
        self.mode, self.cache, self.is_closed = mode, cache, False
        self.location = cache.url if cache else root  # as the user gave it
        with contextlib.ExitStack() as on_failure:
            self._anchor = on_failure.enter_context(anchor(root))
            self.root = self._anchor.root
            self.reader = Reader(View(self.root, cache))
            manifest = self.manifest
            self.options, self._intake = Options(manifest.settings.flush_seconds), _intake_for(manifest)
            is_stored = mode == "a" and seed is None
            self._begin(Randomness.load(manifest.journal("random")) if is_stored else Randomness.seeded(seed))
            if mode == "a":
                self._tidy()
            on_failure.pop_all()
        forking.handles.add(self)

    @classmethod
    def at(cls, path: Any, mode: str, checkpoint: str | None, seed: int | None, cache_bytes: int) -> "Engine":
        """Opens a store, with the arguments of `mmreplay.open`."""
        if arguments.one_of("mode", mode, ("r", "a")) == "r" and arguments.is_address(path):
            cache = Cache(str(path), checkpoint, arguments.whole("cache_bytes", cache_bytes, 0, 1 << 62))
            return cls(cache.root, mode, seed, cache)
        root = arguments.local_path(path)
        if checkpoint is not None:
            root = checkpoints.find(root, checkpoint)
        if mode != "r" and checkpoints.is_one(Path(os.path.realpath(root))):
            raise SchemaError(
                f'{root} is a checkpoint, which opens only with mode "r"; `restore` goes back to it'
            )
        return cls(root, mode, seed)

    def _begin(self, random: Randomness) -> None:
        self.guards = guards = Guards()
        self.adding, self.reading = guards.adding, guards.reading  # one look-up less for each call
        self.committer = Committer(self.reader, guards, self.options, random, Info(self.check_writable))

    @interrupts.postponed()
    def _tidy(self) -> None:
        """Finishes or clears what killed processes left."""
        standings = enumerate(self.reader.view.standings)
        takeover.tidy(self.root, [number for number, own in standings if not (own.is_tidy or own.is_live)])
        revising.tidy(self.manifest)
        checkpoints.tidy(self.root)
        folders.sweep(self.root)

    # State

    def check_open(self) -> None:
        if self.is_closed:
            raise ClosedError(f"the buffer at {self.location} is closed")

    def check_writable(self) -> None:
        """Comes before any change: raises unless the handle may write, and starts its commits."""
        self.check_open()
        if self.mode != "a":
            raise ReadOnlyError(
                f'{self.location} is read-only here; open it with mode "a" in this process to write'
            )
        self.committer.failure.check()
        self.committer.start()

    @property
    def manifest(self) -> Manifest:
        """As of the last read. Any handle may change the extras, the capacity and the codecs."""
        return self.reader.view.manifest

    def current(self) -> Manifest:
        """The manifest as it is now."""
        with self.reading:
            return self.manifest if self.is_closed else self.read(lambda: self.manifest)

    def edits(self) -> list[int] | None:
        """Differs after any `update` or `delete`, in any process. None until updates are folded in."""
        manifest = self.current()
        return None if manifest.updated else [manifest.folds, self.deletions()]

    def deletions(self) -> int:
        """Goes up when steps were deleted. As of the last read."""
        return self.reader.view.deletions

    def is_at_rest(self) -> bool:
        """Whether the store is closed, so that stock Zarr can read it. As of the last read."""
        return revising.is_closed(self.manifest, [standing.commit for standing in self.reader.view.standings])

    def state(self) -> State:
        view = self.reader.view
        return self.read(lambda: State(view.count(), view.total_added(), view.history))

    def identity(self) -> tuple[Any, ...]:
        """While this stays the same, an id names the same step in any process. As of the last read."""
        view = self.reader.view
        return view.manifest.store_id, view.manifest.generation, [s.commit.rollbacks for s in view.standings]

    def restores(self) -> int:
        """How often the store has gone back to a checkpoint, as of the last read."""
        return self.reader.view.manifest.restores

    def shared_counter(self) -> np.ndarray:
        """A word that all processes of this host share, for `Pace`."""
        self.check_writable()
        return Control(self.manifest, writable=True).words[SAMPLED:]

    @property
    def random(self) -> Randomness:
        return self.committer.random

    @random.setter
    def random(self, random: Randomness) -> None:
        self.committer.random = random

    # Adding

    @property
    def is_writer(self) -> bool:
        """Whether it holds a partition. While it does, nobody else changes that partition's steps."""
        return self.committer.writer is not None

    @property
    def intake(self) -> Intake:
        """What checks steps. Until this handle is a writer, another may change the extras."""
        if self.committer.writer is None:
            self._follow_extras()
        return self._intake

    def _follow_extras(self) -> None:
        if (manifest := self.current()).layout.schema is not self._intake.schema:
            self._intake = _intake_for(manifest)

    def claim_writer(self, *, resumes: int | None = None) -> Writer:
        """This handle's writer. The first call takes a partition, or raises LockedError."""
        with self.adding, interrupts.postponed():
            self.check_writable()
            if self.committer.writer is not None:
                return self.committer.writer
            try:
                return self.committer.claim_writer(resumes)
            finally:
                self._follow_extras()

    def writer_for_checked(self) -> Writer:
        """`claim_writer`, for steps that `intake` has just checked."""
        schema, writer = self._intake.schema, self.claim_writer()
        if writer.schema.spaces != schema.spaces:
            raise SchemaError(_EXTRAS_CHANGED)
        return writer

    def append(self, rows: Rows) -> int:
        """Stores checked steps, and returns the id after the last."""
        with self.adding:
            return (self.committer.writer or self.writer_for_checked()).add_rows(rows)

    def update(self, ids: np.ndarray, values: dict[int, np.ndarray]) -> int:
        """Replaces values, given by their field's number. Returns how many ids were skipped as gone."""
        with self.reading:
            self.check_writable()
            updater = self.committer.updater
            if updater is None or not updater.has(values):
                updater = self._claim_updates(values)
            return self.read(updater.write, ids, values)

    @interrupts.postponed()
    def _claim_updates(self, fields: Iterable[int]) -> Updater:
        spaces = self.manifest.layout.schema.spaces
        updater = self.committer.updater = self.committer.updater or Updater(self.reader.view)
        if updater.manifest.layout.schema.spaces != spaces:
            raise SchemaError(_EXTRAS_CHANGED)
        updater.admit(fields)
        return updater

    # Reading

    def read(self, operation: Callable[..., _Result], *arguments: Any) -> _Result:
        """Runs methods of `reader` on one state of the store. It may run them again if that changes."""
        with self.reading:
            self.check_open()
            return self.reader.view.read(operation, *arguments)

    def read_with(self, operation: Callable[..., _Result], *arguments: Any) -> _Result:
        """`read` for a function that takes the `Reader` first, which it must not keep."""
        return self.read(operation, self.reader, *arguments)

    def plan(self, *keys: Any) -> Plan:
        """What a batch is to hold, for the arguments of `Reader.plan`."""
        return self.read(self.reader.plan, *keys)

    def draw(
        self, plan: Plan, rule: Rule, gamma: float, count: int, beta: float, out: Batch | None, rng: Any,
        reader: Reader | None = None,
    ) -> Batch:  # fmt: skip
        """Samples a batch. It takes `reading` itself, so that two threads never get the same seed."""
        reader = reader or self.reader
        with self.reading:
            self.check_open()
            seed = self.committer.random.seed(rng)
            batch = reader.view.read(reader.sample, plan, rule, count, seed, gamma, beta, out)
            if rng is None:
                self.count_draw()
        return batch

    def count_draw(self) -> None:
        """Moves the random state on. The caller holds `reading`."""
        committer = self.committer
        committer.random.draws += 1
        if committer.thread is None and self.mode == "a":
            committer.start()

    def next_seed(self) -> int:
        """The seed of the next batch, for a caller who draws it by other means."""
        with self.reading:
            self.check_open()
            seed = self.random.seed(None)
            self.count_draw()
        return seed

    def live_ranges(self) -> list[tuple[int, int]]:
        """The live ids, as the first and the end of each unbroken range."""
        view = self.reader.view
        return self.read(
            lambda: [
                ((number << PARTITION_SHIFT) + first, (number << PARTITION_SHIFT) + end)
                for number in view.manifest.partitions
                for first, end in view.live_ranges(number)
            ]
        )

    def added_and_live(self) -> tuple[int, list[tuple[int, int]]]:
        """How many steps were added, and the `live_ranges` of that moment, in a store with one writer."""
        view = self.reader.view
        return self.read(lambda: (view.total_added(), view.live_ranges(0)))

    def first_gone(self, ids: np.ndarray) -> int | None:
        """The first of C-ordered int64 ids that is not live, if any."""
        return self.read(first_gone, self.reader.view, ids)

    def follow(self, first: int, length: int) -> np.ndarray:
        """The ids of up to `length` steps of an episode, from `first` on."""
        return self.read(self.reader.follow, first, length)

    def frames(self, ids: np.ndarray, path: FieldPath) -> np.ndarray:
        """The values of an encoded field at a flat array of ids, as frames. `path` is as in a batch."""
        return self.read(self.reader.frames, ids, path)

    def check_reads(self) -> None:
        """From now on, each file must pass its checksums before it is read."""
        with self.reading:
            self.reader.view.check_reads()

    # Priorities

    def priority_tree(self) -> SumTree:
        return self.read(self.reader.priorities.current)

    def has_priorities(self) -> bool:
        """Whether any priority may differ from 1."""
        return not self.read(self.reader.priorities.are_all_one)

    def claim_priorities(self) -> None:
        """Makes this the one handle whose updates are saved."""
        with self.reading:
            self.check_writable()
            self.committer.claim_priorities()

    def update_priorities(self, ids: np.ndarray, priorities: np.ndarray) -> int:
        """Returns how many ids were skipped because their step is gone."""
        committer, reader = self.committer, self.reader
        with self.reading:
            if self.mode == "a" and (committer.priorities_lock is None or committer.failure.error):
                self.claim_priorities()
            self.check_open()
            return reader.view.read(reader.priorities.update, ids, priorities)

    def top_priority(self) -> float:
        """The largest priority that this handle has given or seen. It does not load the tree."""
        writer = self.committer.writer
        return max(writer.head().top_priority if writer else 1.0, self.read(self.reader.priorities.known_top))

    def raise_top_priority(self, priority: float) -> None:
        """Steps that are added from now on get at least this."""
        with self.reading:
            self.update_priorities(np.zeros(0, np.int64), np.zeros(0))  # so that the next commit saves it
            self.priority_tree().raise_top(priority)

    # Infos

    def info(self) -> Info:
        """The store's info, brought up to date with what other handles saved."""
        committer = self.committer
        self.read(lambda: committer.info.exchange(committer.infos, self.reader.view.manifest))
        return committer.info

    def episode_info(self, episode_id: int) -> Any:
        view, infos, partition = self.reader.view, self.committer.infos, episode_id >> PARTITION_SHIFT
        return self.read(lambda: infos.episode(view.manifest, view.standings[partition].commit, episode_id))

    def described_episodes(self) -> list[int]:
        """The episodes that were given an info, saved or not. Some may be gone."""
        return self.read(lambda: self.committer.infos.described(self.manifest))

    def saved_episode_infos(self) -> dict[int, str]:
        """The saved infos as JSON, by episode. Some may belong to episodes that are gone."""
        return self.read(lambda: self.committer.infos.saved_episodes(self.reader.view.manifest))

    def set_episode_info(self, episode_id: int, info: Any) -> None:
        self.check_writable()
        text, view, partition = to_json("info", info), self.reader.view, episode_id >> PARTITION_SHIFT

        def set_info() -> None:
            if (
                partition not in view.manifest.partitions
                or episode_id & STEP_MASK >= view.head(partition).episodes
            ):
                raise GoneError(f"there is no episode {episode_id}")
            self.committer.infos.set_episode(view.standings[partition].commit, episode_id, text)

        self.read(set_info)

    # Ending

    @interrupts.postponed()
    def flush(self) -> None:
        """Commits, unless this is a signal handler that has interrupted a commit."""
        self.check_open()
        if self.mode == "a" and not is_mine(self.guards.committing):
            self.check_writable()
            self.committer.commit()

    def close(self) -> None:
        off_background(self._close)

    def close_unasked(self) -> None:
        """Closes on garbage collection or exit, where a store that was deleted is no error."""
        off_background(functools.partial(self._close, MovedError))

    @interrupts.postponed()
    def _close(self, *ignored: type[Exception]) -> None:
        guards = self.guards
        if any(map(is_mine, (guards.committing, guards.adding, guards.reading))):
            # A signal handler has interrupted a call, which may yet go on. The buffer closes at exit.
            return None if self.is_closed else self.flush()
        if self.committer.thread is not None:
            self.committer.thread.stop()
        with guards.committing, guards.adding, guards.reading, contextlib.ExitStack() as afterwards:
            if self.is_closed:
                return
            self.is_closed = True
            if self.cache:
                afterwards.callback(self.cache.close)
            afterwards.callback(self._anchor.close)
            afterwards.callback(self.reader.close)
            if self.mode == "a":
                with contextlib.suppress(*ignored):
                    self.committer.close()
                    self._fold()
                with contextlib.suppress(Error, OSError):  # it is only a cache
                    self.reader.view.read(self.reader.scope.index.save)

    def _fold(self) -> None:
        """Leaves a store that stock Zarr can read, if this is the last handle at work on it."""
        if self.committer.failure.error is None:
            self.reader.view.close()  # NFS could not remove what it maps
            try:
                revising.fold_if_unused(self.root)
            except OSError as error:
                if not disk.is_full(error):
                    raise
                warnings.warn(
                    f"{self.root} has its updates, but no room to write them into its arrays", stacklevel=1
                )

    def become_child(self) -> None:
        """After a fork, the child only reads."""
        if self.mode == "a":  # from now on it follows what the parent commits
            self.reader.priorities.has_updates = False
        self.reader.gatherer.work_alone()
        self.mode, self._inherited = "r", self.committer  # the parent's writer must never be finalized here
        self._begin(Randomness.seeded(None))


def _intake_for(manifest: Manifest) -> Intake:
    encoded = [placement.field.path for placement in manifest.layout.encoded]
    return Intake(manifest.layout.schema, manifest.settings.alpha, encoded)
