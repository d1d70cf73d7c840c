"""`prefetch`: batches that are made on a thread while the caller works."""

import atexit
import os
import threading
import weakref
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import Any, Generic, Self, TypeVar

from mmreplay.errors import SchemaError
from mmreplay.schema.arguments import whole

_Batch = TypeVar("_Batch")
_END: Any = object()
# Waking a thread is a system call, which would be most of the consumer's wait. So the thread looks for room
# by itself for a while, and has to be woken only after a pause or when it falls behind.
_NAP_SECONDS, _NAPS = 0.001, 10
_EXIT_SECONDS = 5.0


class _Producer:
    """The thread's side. It holds no reference to the iterator, so that dropping that one can stop it."""

    def __init__(self, sample_fn: Callable[[], Any], depth: int) -> None:
        self.pid = os.getpid()
        self.ready: SimpleQueue[Any] = SimpleQueue()
        self.wakes: SimpleQueue[None] = SimpleQueue()  # unlike an Event, it is safe in a finalizer
        self.failures: list[BaseException] = []
        self.is_stopping = self.is_asleep = False
        self.thread = threading.Thread(
            target=self._run, args=(sample_fn, depth), name="prefetch", daemon=True
        )
        _producers.add(self)
        self.thread.start()

    def _run(self, sample_fn: Callable[[], Any], depth: int) -> None:
        try:
            naps = 0
            while not self.is_stopping:
                # Set before looking for room: a consumer that takes a batch after the look will see it.
                self.is_asleep = naps >= _NAPS
                if self.ready.qsize() < depth:
                    naps, self.is_asleep = 0, False
                    while not self.wakes.empty():
                        self.wakes.get()
                    self.ready.put(sample_fn())
                else:
                    try:
                        self.wakes.get(timeout=None if self.is_asleep else _NAP_SECONDS)
                    except Empty:
                        naps += 1
        except BaseException as error:
            self.failures.append(error)
        finally:
            self.ready.put(_END)

    def stop(self) -> None:
        self.is_stopping = True
        self.wakes.put(None)


class Prefetcher(Generic[_Batch]):
    """The iterator that `prefetch` returns."""

    def __init__(self, sample_fn: Callable[[], _Batch], depth: int) -> None:
        self._sample_fn, self._depth = sample_fn, depth
        self._start()

    def _start(self) -> _Producer:
        self._producer = _Producer(self._sample_fn, self._depth)
        # It only signals: the collector may run on a thread that holds a lock which `sample_fn` waits for.
        weakref.finalize(self, self._producer.stop)
        return self._producer

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> _Batch:
        producer = self._producer
        if producer.is_stopping:
            raise StopIteration
        if producer.pid != os.getpid():  # a fork leaves the thread behind, and its batches are the parent's
            producer = self._start()
        if producer.ready.empty():  # an interrupt may have come between the last batch and its wake
            producer.wakes.put(None)
        batch = producer.ready.get()
        if batch is _END:
            producer.ready.put(_END)  # for other threads that wait
            if producer.is_stopping:
                raise StopIteration
            producer.is_stopping = True
            raise producer.failures.pop()
        if producer.is_asleep or producer.ready.empty():
            producer.wakes.put(None)
        return batch

    def close(self) -> None:
        """Waits for the call in hand, stops the thread and drops the batches that were not taken."""
        producer = self._producer
        producer.stop()
        if producer.pid == os.getpid() and producer.thread is not threading.current_thread():
            producer.thread.join()
            try:
                while True:
                    producer.ready.get_nowait()
            except Empty:
                producer.ready.put(_END)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def prefetch(sample_fn: Callable[[], _Batch], depth: int = 2) -> Prefetcher[_Batch]:
    """Yields the results of `sample_fn()` in order. A thread keeps up to `depth` of them ready.

    If `sample_fn` raises, so does the iterator, after the earlier results. `close` or leaving `with` stops
    the thread. Each call must return arrays of its own, so do not pass one `out` to all.
    """
    if not callable(sample_fn):
        raise SchemaError(
            "sample_fn must be a function such as `lambda: buffer.sample(32)`, "
            f"not {type(sample_fn).__name__}"
        )
    return Prefetcher(sample_fn, whole("depth", depth, 1))


_producers: "weakref.WeakSet[_Producer]" = weakref.WeakSet()


@atexit.register
def _stop_all() -> None:
    # A daemon thread that is still inside C++ code when the interpreter ends can abort the process.
    running = [producer for producer in _producers if producer.thread.is_alive()]
    for producer in running:
        producer.stop()
    for producer in running:
        producer.thread.join(_EXIT_SECONDS)
