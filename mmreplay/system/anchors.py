"""Paths that belong to one folder, whatever is later put in its place.

A job may outlive its store: someone deletes or moves the folder, and starts a new run under the same name.
So a store's root is an anchored path, as is every path made from it, and `disk` refuses to use one whose
folder has gone. Changes go through a descriptor of the folder, so that none can slip in after the check.
"""

import errno
import os
from pathlib import Path, PosixPath
from typing import Any, Self

from mmreplay.errors import MovedError


class Anchor:
    """Holds a folder open. `witness` names something in it, which tells if it was emptied and used again."""

    descriptors: tuple[int, ...] = ()

    def __init__(self, folder: Path, witness: str) -> None:
        self._folder = os.path.realpath(folder)  # a link to it may be pointed elsewhere later
        self._witness = os.path.join(self._folder, witness)
        self.descriptors = (os.open(self._folder, os.O_RDONLY),)
        # While it is open, the system cannot give its inode's number to another file.
        self.descriptors += (os.open(witness, os.O_RDONLY, dir_fd=self.descriptors[0]),)
        self._status = os.fstat(self.descriptors[1])
        # `root / name` inherits nothing from `root` but its class, so each anchor needs a class of its own.
        self.root: Path = type("AnchoredPath", (_Anchored,), {"holder": self, "__slots__": ()})(self._folder)

    def check(self) -> None:
        """Raises MovedError unless the witness is still at its path."""
        try:
            is_there = not self.descriptors or os.path.samestat(os.stat(self._witness), self._status)
        except (FileNotFoundError, NotADirectoryError):
            is_there = False
        if not is_there:
            raise MovedError(errno.ESTALE, "it was moved, deleted or replaced while in use", self._folder)

    def locate(self, path: str) -> tuple[str, int | None]:
        self.check()
        if not self.descriptors or not f"{path}/".startswith(f"{self._folder}/"):
            return path, None
        return path[len(self._folder) + 1 :] or ".", self.descriptors[0]

    def close(self) -> None:
        """Closes the descriptors. Its paths are then no longer checked."""
        descriptors, self.descriptors = self.descriptors, ()
        for descriptor in descriptors:
            os.close(descriptor)

    __del__ = close

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class _Anchored(PosixPath):
    __slots__ = ()
    holder: Anchor

    def __reduce__(self) -> tuple[Any, ...]:
        return Path, (str(self),)


def is_anchored(path: Path) -> bool:
    return isinstance(path, _Anchored) and bool(path.holder.descriptors)


def check(path: Path) -> None:
    """Raises MovedError if the path's folder is no longer in its place."""
    if isinstance(path, _Anchored):
        path.holder.check()


def locate(path: Path | str) -> tuple[str, int | None]:
    """Checks a path, and gives it as a name and a `dir_fd` for the functions of `os`."""
    return path.holder.locate(str(path)) if isinstance(path, _Anchored) else (str(path), None)
