"""Where a drop-in class keeps its files: the caller's path, or a temporary folder."""

import contextlib
import os
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from mmreplay.arguments import local_path
from mmreplay.errors import NotAStoreError
from mmreplay.storage import disk
from mmreplay.temporary import Folder

Location = str | os.PathLike[str] | None


class Home:
    """`path` may not exist yet. A temporary one goes on `release`, on garbage collection and at exit."""

    def __init__(self, path: Location) -> None:
        self.is_temporary = path is None
        self._folder = None
        if path is None:
            self._folder = Folder()
            path = self._folder.path / "store"
        self.given, self.path = os.fspath(path), local_path(path)
        self.closers = self._folder.closers if self._folder else []  # run before a temporary folder goes

    def release(self) -> None:
        if self._folder is not None:
            self._folder.remove()


class HeldFolder:
    """A folder that is no store, and that its owner must not mistake for a later one at the same path."""

    def __init__(self, path: Path) -> None:
        descriptor = os.open(path, os.O_RDONLY)  # while it is open, no other folder gets its inode
        self._path, self._status = path, os.fstat(descriptor)
        self.release = weakref.finalize(self, os.close, descriptor)

    def check(self) -> None:
        """Comes before anything is written, renamed or deleted by name."""
        with contextlib.suppress(FileNotFoundError):
            if os.path.samestat(self._status, self._path.stat()):
                return
        raise NotAStoreError(f"{self._path} was moved, deleted or replaced while this buffer had it open")


@contextlib.contextmanager
def replacing(location: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A file to save to. An earlier one stays whole until the new one is."""
    path = local_path(location).resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with disk.unfinished(path).open("wb") as file:
            yield file
        disk.finish(path)
    finally:
        disk.remove(disk.unfinished(path))
