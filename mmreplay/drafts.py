"""Builds a store, folder or file beside its path and then renames it, so that it appears only whole."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from mmreplay.arguments import local_path
from mmreplay.errors import StoreExistsError
from mmreplay.storage import disk, manifest
from mmreplay.storage.locks import Lock


@contextlib.contextmanager
def drafting(path: Path) -> Iterator[Path]:
    """Gives a path that does not exist yet. A kill leaves a hidden folder, which the next try clears."""
    path = Path(os.path.realpath(local_path(path)))
    _check_vacant(path)
    workshop = path.with_name(f".{path.name}{manifest.DRAFT}")
    workshop.mkdir(parents=True, exist_ok=True)
    draft = workshop / f"new{path.suffix}"  # some writers go by the suffix
    with Lock(workshop / "lock", f"another process is already writing {path}"):
        manifest.own_drafts.add(draft)
        try:
            disk.remove_tree(draft)
            yield draft
            _check_vacant(path)
            disk.publish_tree(draft, path)
        finally:
            manifest.own_drafts.discard(draft)
            with contextlib.suppress(OSError):
                disk.remove_tree(workshop)


def _check_vacant(path: Path) -> None:
    if os.path.ismount(path) or path == Path.cwd():
        raise StoreExistsError(f"{path} cannot be replaced; name a new folder inside it")
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise StoreExistsError(f"{path} already exists, and nothing is ever overwritten; choose another path")
