"""The actor that owns one store. Ray starts it again after a kill, and it then opens the store when asked."""

import contextlib
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from mmreplay.buffer import ReplayBuffer, engine_of, opening
from mmreplay.buffer.engine import Engine
from mmreplay.errors import ClosedError, GoneError, LockedError, NotAStoreError
from mmreplay.layout.rows import PARTITION_SHIFT
from mmreplay.ray.sharded import race, wire
from mmreplay.ray.sharded.calls import unavailable
from mmreplay.ray.sharded.ledger import Ledger
from mmreplay.sampling.memory import BatchMemory
from mmreplay.sampling.randomness import Randomness
from mmreplay.storage.format.manifest import Manifest
from mmreplay.system import disk

_LOCK_SECONDS = 5.0  # for a predecessor to finish dying
_T = TypeVar("_T")


class Top(NamedTuple):
    priority: float  # the largest so far
    life: str  # changes whenever that may have gone back


def _once_unlocked(claim: Callable[[], _T]) -> _T:
    deadline = time.monotonic() + _LOCK_SECONDS
    while True:
        try:
            return claim()
        except LockedError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.1)


class Shard:
    def __init__(self, root: Path, number: int, flush_seconds: float | None) -> None:
        self._path, self._number, self._flush_seconds = root / str(number), number, flush_seconds
        self._ledger_path = root / f"{number}.adds"
        self._memory = BatchMemory()
        self._opened: ReplayBuffer | None = None
        self._is_closed = False
        self._is_level = False  # whether it has heard the other shards' largest priority since it started

    def create(self, arguments: tuple[Any, ...], options: dict[str, Any]) -> tuple[Manifest, Randomness]:
        """The only call that may make a store. It checks one that exists."""
        self._sync_ledger()
        _once_unlocked(lambda: opening.create(self._path, *arguments, **options, exist_ok=True)).close()
        return self._engine.manifest, self._engine.random

    def mark(self, text: str) -> None:
        disk.publish(self._path.with_suffix(".json"), [text.encode()])

    @property
    def _buffer(self) -> ReplayBuffer:
        if self._is_closed:
            raise ClosedError(f"the buffer at {self._path.parent} was closed by its creator")
        if self._opened is None:
            self._sync_ledger()  # opening commits what a killed shard had added
            try:
                buffer = opening.open(self._path, "a")
            except NotAStoreError as error:
                raise unavailable(self._number, str(error)) from None
            options = engine_of(buffer).options
            options.flush_seconds = self._flush_seconds
            options.before_commit = self._sync_ledger  # or after a power cut, a retry could add rows twice
            with contextlib.ExitStack() as on_failure:
                on_failure.callback(buffer.close)
                self._take_over(buffer)
                self._ledger = Ledger(self._ledger_path, buffer.total_added)
                if self._ledger.top > 1:
                    engine_of(buffer).raise_top_priority(self._ledger.top)
                on_failure.pop_all()
            self._opened = buffer
        return self._opened

    @property
    def _engine(self) -> Engine:
        return engine_of(self._buffer)

    def _take_over(self, buffer: ReplayBuffer) -> None:
        _once_unlocked(engine_of(buffer).claim_writer)
        self._life = uuid.uuid4().hex

    def _sync_ledger(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            disk.sync(self._ledger_path)

    # Adding and changing

    def add(self, client: str, number: int, *pieces: bytes) -> tuple[np.ndarray, Top] | None:
        """Adds the rows of a batch that have not landed yet. None asks for `raise_top` first."""
        buffer = self._buffer
        landed = self._ledger.landed(client, number)
        if landed is None or not self._is_level:  # nobody waits for the answer to an old batch
            return None
        batch = wire.unpack(pieces, self._memory)
        if missing := len(batch.flags) - len(landed):
            rows, start = batch.part(slice(len(landed), None)), buffer.total_added
            self._ledger.begin(client, number, start, missing)
            try:
                engine_of(buffer).append(rows)
            except BaseException:
                self._ledger.stop_at(buffer.total_added)
                raise
            landed = np.append(landed, np.arange(start, start + missing))
        return landed, self.top()

    def end_episode(self, stream: int) -> None:
        self._buffer.end_episode(stream)

    def update(self, steps: np.ndarray, values: dict[int, np.ndarray]) -> int:
        return self._engine.update(steps, values)

    # Priorities

    def top(self) -> Top:
        """This loads no priorities, which a buffer may never need."""
        return Top(max(self._engine.top_priority(), self._ledger.top), self._life)

    def raise_top(self, priority: float) -> Top:
        engine = self._engine
        if priority > self._ledger.top:
            self._ledger.note_top(priority)
            engine.raise_top_priority(priority)
        self._is_level = True
        return self.top()

    def update_priorities(self, steps: np.ndarray, priorities: np.ndarray) -> tuple[int, Top]:
        skipped, top = self._buffer.update_priorities(steps, priorities), self.top()
        if top.priority > self._ledger.top:
            self._ledger.note_top(top.priority)
        return skipped, top

    def priorities(self, steps: np.ndarray) -> np.ndarray:
        if (gone := self._engine.first_gone(steps)) is not None:
            gone |= self._number << PARTITION_SHIFT  # the bare number is the id of a step on shard 0
            raise GoneError(f"step {gone} is not in the buffer: it was evicted, deleted or never added")
        return self._buffer.priorities(steps)

    # Reading

    def draw(self, question: bytes, pieces: int) -> Any:
        """Its arrivals and its top, cut into so many pieces."""
        request, count, seed, horizon = wire.join([question])
        part = self._engine.read_with(race.arrivals, request, count, self._number, seed, horizon)
        answer = wire.cut((part, self.top()), pieces)
        return answer if pieces > 1 else answer[0]

    def count(self) -> tuple[int, int]:
        return len(self._buffer), self._buffer.total_added

    # Upkeep

    def flush(self, random: Randomness | None) -> None:
        if random is not None:
            self._engine.random = random
        self._buffer.flush()

    def checkpoints(self) -> list[str]:
        return self._buffer.checkpoints

    def checkpoint(self, name: str, random: Randomness) -> None:
        if name not in self._buffer.checkpoints:
            self.flush(random)
            self._buffer.checkpoint(name)

    def delete_checkpoint(self, name: str) -> None:
        if name in self._buffer.checkpoints:
            self._buffer.delete_checkpoint(name)

    def restore(self, name: str) -> Randomness:
        buffer = self._buffer
        self._sync_ledger()
        try:
            buffer.restore(name)
            if self._ledger.top > 1:
                self._ledger.top = engine_of(buffer).priority_tree().top
            self._ledger.settle(buffer.total_added)
            self._take_over(buffer)
        except BaseException:
            self._opened = None  # the next call starts afresh
            buffer.close()
            raise
        return engine_of(buffer).random

    def close(self, random: Randomness) -> None:
        if not self._is_closed:
            self.flush(random)
            self._buffer.close()
            self._is_closed = True
