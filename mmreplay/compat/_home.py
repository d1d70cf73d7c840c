"""Where a drop-in class keeps its files: the caller's path, or a temporary folder."""

import os

from mmreplay.arguments import local_path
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
        self.path = local_path(path)
        self.closers = self._folder.closers if self._folder else []  # run before a temporary folder goes

    def release(self) -> None:
        if self._folder is not None:
            self._folder.remove()
