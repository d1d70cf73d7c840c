"""The steps that a handle has taken and no shard has acknowledged yet."""

import contextlib
import hashlib
import threading
import time
import uuid
import warnings
from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from mmreplay.kernels.adding.appender import Rows, Step
from mmreplay.kernels.adding.state import SKIPPED
from mmreplay.layout.columns import Layout
from mmreplay.layout.rows import PARTITION_SHIFT
from mmreplay.ray.sharded.calls import Call, Shards, ShardUnavailable
from mmreplay.ray.sharded.wire import pack
from mmreplay.system.markup import counted

_BLOCK_BYTES, _BLOCK_ROWS = 8 << 20, 1024  # of single steps that travel together, before packing
BATCH_BYTES = 32 << 20  # a larger call is split, so that it fits any object store
_LINGER = 0.1  # seconds between the sendings of blocks that are not full


@dataclass
class _Batch:
    number: int
    count: int
    pieces: list[bytes]
    call: Call | None = None
    ids: np.ndarray | None = None


_Parts = list[tuple[np.ndarray, _Batch]]  # the batches of one call, each with its rows in the call


class _Block:
    """Copies of single steps."""

    def __init__(self, layout: Layout, size: int) -> None:
        fields = [placement.field for placement in layout.placements]
        fields += [field for field in fields if field.group == "obs"]
        arrays = tuple(np.zeros((size, *field.shape), field.dtype) for field in fields)
        self._rows = Rows(arrays, np.zeros(size, np.uint8), np.zeros(size, np.int64), None)
        self._priorities = np.zeros(size)
        self.count, self._has_priorities = 0, False

    def takes(self, priority: float | None) -> bool:
        is_alike = self._has_priorities == (priority is not None)
        return not self.count or (is_alike and self.count < len(self._priorities))

    def put(self, arrays: tuple[np.ndarray, ...], flags: int, stream: int, priority: float | None) -> None:
        row, rows = self.count, self._rows
        for target, value in zip(rows.arrays, arrays, strict=False):  # `next_obs` may be unknown
            target[row : row + 1] = value
        rows.flags[row], rows.streams[row] = flags, stream
        self._priorities[row], self._has_priorities = priority or 0.0, priority is not None
        self.count += 1

    def rows(self) -> Rows:
        priorities = self._priorities if self._has_priorities else None
        return self._rows._replace(priorities=priorities).part(slice(self.count))


class Outbox:
    """A shard gets one batch at a time, again until it answers. The caller holds `lock`."""

    def __init__(self, shards: Shards, layout: Layout) -> None:
        self.lock = threading.RLock()
        self._shards, self._layout = shards, layout
        self._client, self._batches_made = uuid.uuid4().hex, 0
        self._row_bytes = sum(p.field.size * (1 + (p.field.group == "obs")) for p in layout.placements)
        size = min(_BLOCK_ROWS, 1 + _BLOCK_BYTES // self._row_bytes)
        self._blocks: dict[int, _Block] = defaultdict(lambda: _Block(layout, size))
        self._queues: dict[int, deque[_Batch]] = defaultdict(deque)
        self._sender: threading.Thread | None = None
        self._failed: tuple[bytes, _Parts] | None = None  # the last call, if it raised an error

    def __len__(self) -> int:
        queued = sum(batch.count for queue in self._queues.values() for batch in queue)
        return queued + sum(block.count for block in self._blocks.values())

    def add(self, step: Step) -> None:
        _, _, stream, priority = step
        shard, failed, self._failed = stream % len(self._shards.actors), self._failed, None
        block = self._blocks[shard]
        # Every shard must know of a new largest priority before later steps reach it.
        is_new_top = priority is not None and self._shards.is_new_top(shard, priority)
        is_full = not block.takes(priority)
        if not failed or failed[0] != _digest(step):
            if is_full:
                self._queue_block(shard)
            block.put(*step)
            self._keep_sending()
        try:
            if is_new_top:
                self.drain()
            elif is_full or failed:
                self._deliver([shard], leave=1)
        except BaseException as error:
            self._note_failure(error, _digest(step), [])
            raise

    def add_rows(self, rows: Rows) -> np.ndarray:
        failed, self._failed = self._failed, None
        is_repeat = failed is not None and failed[0] == _digest(rows)
        parts = failed[1] if failed and is_repeat else self._queue_rows(rows)
        try:
            self.drain()
        except BaseException as error:
            self._note_failure(error, _digest(rows), parts)
            raise
        ids = np.full(len(rows.flags), -1)
        for index, batch in parts:
            ids[index] = batch.ids
        return ids

    def _note_failure(self, error: BaseException, digest: bytes, parts: _Parts) -> None:
        self._failed = digest, parts
        self._keep_sending()
        error.add_note("This call's steps stay queued. Repeating it as the next add stores them only once.")

    def _queue_rows(self, rows: Rows) -> _Parts:
        homes = np.where(rows.flags & SKIPPED, -1, rows.streams % len(self._shards.actors))
        size, parts = 1 + BATCH_BYTES // self._row_bytes, []
        for shard in np.unique(homes[homes >= 0]).tolist():
            self._queue_block(shard)
            chosen = np.flatnonzero(homes == shard)
            for start in range(0, len(chosen), size):
                index = chosen[start : start + size]
                parts.append((index, self._queue(shard, rows.part(_as_slice(index)))))
        return parts

    def _queue(self, shard: int, rows: Rows) -> _Batch:
        self._batches_made += 1
        batch = _Batch(self._batches_made, len(rows.flags), pack(rows, self._layout))
        self._queues[shard].append(batch)
        return batch

    def _queue_block(self, shard: int) -> None:
        if (block := self._blocks.get(shard)) and block.count:
            self._queue(shard, block.rows())
            block.count = 0

    def drain(self, *, skips: bool = False) -> None:
        """Returns once all is acknowledged, except with `skips` by the shards that are away."""
        for shard in self._blocks:
            self._queue_block(shard)
        self._deliver(self._queues, skips=skips)

    def _deliver(self, shards: Iterable[int], *, leave: int = 0, skips: bool = False) -> None:
        """Waits until no queue is longer than `leave`. One shard's failure does not hold up the others."""
        busy = [s for s in shards if self._queues[s] and (not skips or self._shards.is_here(s))]
        failure = None
        while busy:
            for shard in busy:
                self._send(shard)
            deadline, waiting, busy = self._shards.deadline(is_optional=skips), busy, []
            for shard in (shard for shard in waiting if len(self._queues[shard]) > leave):
                try:
                    self._receive(shard, deadline, retries=not skips)
                    busy += [shard] * bool(self._queues[shard])
                except Exception as error:
                    if skips and isinstance(error, ShardUnavailable):
                        self._shards.note_away(shard)
                    else:
                        failure = failure or error
        if failure:
            raise failure

    def _send(self, shard: int) -> Call:
        batch = self._queues[shard][0]
        batch.call = batch.call or self._shards.start(shard, "add", self._client, batch.number, *batch.pieces)
        return batch.call

    def _receive(self, shard: int, deadline: float, *, retries: bool) -> None:
        batch, call = self._queues[shard][0], self._send(shard)
        try:
            answer = call.result(deadline, retries=retries)
        finally:
            if call.is_ready():  # else it is still under way, and a second one would only queue behind it
                batch.call = None
        if answer is None:  # it has restarted, and may have missed a new largest priority
            return self._shards.level(shard)
        batch.ids = answer[0] | shard << PARTITION_SHIFT
        self._queues[shard].popleft()
        self._shards.note_tops({shard: answer[1]})

    def _keep_sending(self) -> None:
        if self._sender is None:
            self._sender = threading.Thread(target=self._send_unasked, name="mmreplay-outbox", daemon=True)
            self._sender.start()

    def _send_unasked(self) -> None:
        """So that steps arrive even if their handle is never called again."""
        while True:
            time.sleep(_LINGER)
            with self.lock:
                if not len(self) or not self._shards.is_connected():
                    self._sender = None
                    return
                for shard in {*self._blocks, *self._queues}:
                    with contextlib.suppress(Exception):  # the next call that waits meets the same
                        self._advance(shard)

    def _advance(self, shard: int) -> None:
        queue = self._queues[shard]
        if queue and self._send(shard).is_ready():
            self._receive(shard, 0, retries=False)
        if not queue:
            self._queue_block(shard)
        if queue:
            self._send(shard)

    def drain_unasked(self) -> None:
        """For a handle that is dropped. Nobody could catch an error, so it warns."""
        with self.lock:
            cause = "Ray was shut down"
            try:
                if len(self) and self._shards.is_connected():
                    self.drain()
            except Exception as error:
                cause = str(error)
            if count := len(self):
                self.discard()
                warnings.warn(
                    f"{counted(count, 'step')} of a ShardedBuffer may be lost: {cause}", stacklevel=1
                )

    def discard(self) -> None:
        self._blocks.clear()
        self._queues.clear()


def _as_slice(index: np.ndarray) -> slice | np.ndarray:
    """Evenly spaced rows, which are the usual ones, need no copy."""
    step = int(index[1] - index[0]) if len(index) > 1 else 1
    return slice(index[0], index[-1] + 1, step) if (np.diff(index) == step).all() else index


def _digest(call: Step | Rows) -> bytes:
    """Tells whether a call repeats the one that failed."""
    digest = hashlib.sha256()
    for part in (*call[0], *call[1:]):
        digest.update(part.tobytes() if isinstance(part, np.ndarray) else repr(part).encode())
    return digest.digest()
