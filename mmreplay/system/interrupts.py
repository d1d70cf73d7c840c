"""Makes Ctrl-C wait for work that takes locks, starts threads or compiles, and so cannot stop halfway."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any


class _Postponer:
    """Stands in for the program's handler of SIGINT."""

    def __init__(self, handler: Callable[..., Any]) -> None:
        self.handler = handler
        self._pending: tuple[Any, ...] = ()

    def __call__(self, *arguments: Any) -> None:
        self._pending = arguments

    def deliver(self) -> None:
        arguments, self._pending = self._pending, ()
        if arguments:
            self.handler(*arguments)


def _handler() -> Any:
    """The handler of SIGINT, or None on other threads than the main one, which signals never reach."""
    return signal.getsignal(signal.SIGINT) if threading.current_thread() is threading.main_thread() else None


@contextlib.contextmanager
def postponed() -> Iterator[None]:
    """Holds Ctrl-C back until the block ends, or until an `allow` within it."""
    handler = _handler()
    if not callable(handler) or isinstance(handler, _Postponer):
        yield
        return
    postponer = _Postponer(handler)
    try:
        signal.signal(signal.SIGINT, postponer)
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        postponer.deliver()


def allow() -> None:
    """Lets a postponed Ctrl-C through, at a point in long work where any exception is safe."""
    if isinstance(handler := _handler(), _Postponer):
        handler.deliver()


def stop_postponing() -> None:
    """For a forked child. If another thread forked it during a block, that block would never end there."""
    if isinstance(handler := _handler(), _Postponer):
        signal.signal(signal.SIGINT, handler.handler)
