"""Noticing that a store was moved, deleted or replaced at its path during a sync."""

import errno
import os
from pathlib import Path
from typing import Self

from mmreplay.storage.manifest import JOURNAL


class Place:
    """Keeps the store's `journal` folder open, so that no new folder can take over its inode."""

    def __init__(self, root: Path) -> None:
        self.root, self._descriptor = root, os.open(root / JOURNAL, os.O_RDONLY)

    def is_same(self) -> bool:
        try:
            return os.path.samestat(os.fstat(self._descriptor), (self.root / JOURNAL).stat())
        except OSError:
            return False

    def check(self) -> None:
        if not self.is_same():
            raise OSError(errno.ESTALE, "it was moved, deleted or replaced during the sync", str(self.root))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._descriptor)
