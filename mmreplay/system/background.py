"""A thread that does one chore whenever it is woken."""

import threading
from collections.abc import Callable
from queue import Empty, SimpleQueue


class Background:
    """Runs `chore` after each `wake`, and also after `every` seconds without one."""

    def __init__(self, name: str, chore: Callable[[], None], every: float | None = None) -> None:
        self._chore, self._every = chore, every and min(every, 1e6)
        self._wakes: SimpleQueue[None] = SimpleQueue()  # unlike an Event, it is safe against interrupts
        self._is_stopping = False
        self._thread = threading.Thread(target=self._run, name=f"mmreplay-{name}", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        while not self._is_stopping:
            try:
                self._wakes.get(timeout=self._every)
                while True:
                    self._wakes.get_nowait()
            except Empty:
                if not self._is_stopping:
                    self._chore()

    def wake(self) -> None:
        self._wakes.put(None)

    def stop(self) -> None:
        """Ends the thread, and waits for the chore that is running."""
        self._is_stopping = True
        self.wake()
        self._thread.join()


def is_background_thread() -> bool:
    """Whether this is one of the package's own threads, rather than the caller's."""
    return threading.current_thread().name.startswith("mmreplay-")


def off_background(function: Callable[[], None]) -> None:
    """Calls a finalizer, on a new thread if this is one of ours, which it may have to wait for."""
    if is_background_thread():
        threading.Thread(target=function, daemon=False).start()
    else:
        function()
