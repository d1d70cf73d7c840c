"""Where a drop-in class keeps its files: the caller's path, or a temporary folder."""

import contextlib
import os
from collections.abc import Iterator
from typing import BinaryIO

from mmreplay.schema.arguments import local_path
from mmreplay.system import disk
from mmreplay.system.temporary import Folder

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
