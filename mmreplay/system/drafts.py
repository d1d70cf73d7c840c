"""Builds a store, folder or file beside its path and then renames it, so that it appears only whole."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from mmreplay.errors import MovedError, StoreExistsError
from mmreplay.schema.arguments import local_path
from mmreplay.system import disk
from mmreplay.system.workshops import Workshop

DRAFT = ".mmreplay-draft"  # the suffix of the hidden folder
_own: set[Path] = set()  # the drafts that this process is filling


def is_foreign(path: Path) -> bool:
    """Whether it is the draft of another process, and so may be half done."""
    return path.parent.name.endswith(DRAFT) and path not in _own


@contextlib.contextmanager
def drafting(path: Path) -> Iterator[Path]:
    """Gives a new path to fill, and renames it to `path` if the block ends well.

    The draft of a killed process is deleted when the next is made in the same folder.
    """
    path = Path(os.path.realpath(local_path(path)))
    _check_vacant(path)
    hidden = path.with_name(f".{path.name}{DRAFT}")
    workshop = Workshop(hidden, DRAFT, f"another process is already writing {path}")
    draft = hidden / f"new{path.suffix}"  # some writers go by the suffix
    _own.add(draft)
    try:
        disk.remove_tree(draft)
        yield draft
        if not workshop.is_in_place():
            raise MovedError(f"{path.parent} was moved, deleted or replaced while {path.name} was written")
        _check_vacant(path)
        disk.publish_tree(draft, path)
    finally:
        _own.discard(draft)
        workshop.remove()


def _check_vacant(path: Path) -> None:
    if os.path.ismount(path) or path == Path.cwd():
        raise StoreExistsError(f"{path} cannot be replaced; name a new folder inside it")
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise StoreExistsError(f"{path} already exists, and nothing is ever overwritten; choose another path")
