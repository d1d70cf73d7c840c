"""Remembers that saving has failed for good."""

import errno
import os
from pathlib import Path

from mmreplay.errors import MovedError
from mmreplay.system.background import is_background_thread


class Failure:
    """A failed sync must never be tried again: the second try can succeed without the data."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self.error: BaseException | None = None
        self.is_known = False  # the user's own thread has seen it

    def remember(self, error: BaseException) -> None:
        self.error = self.error or error
        self.is_known |= not is_background_thread()

    def check(self) -> None:
        """Raises OSError if saving has failed."""
        if (error := self.error) is None:
            return
        self.remember(error)
        if isinstance(error, MovedError):
            raise MovedError(error.errno, error.strerror, error.filename)
        code = getattr(error, "errno", None)
        cause = os.strerror(code) if code else repr(error)
        message = f"saving failed ({cause}), so this handle writes no more; open the store again"
        raise OSError(code or errno.EIO, message, str(self._root)) from error
