"""`sync`: mirrors a store to another folder or to S3, or back."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mmreplay.errors import CorruptError, SchemaError, StoreExistsError
from mmreplay.mirrors import lineage, receiving
from mmreplay.mirrors.folders import Folder, Receipt, at_rest
from mmreplay.mirrors.inventory import Changed, Inventory, scratch
from mmreplay.mirrors.s3.bucket import Bucket
from mmreplay.mirrors.s3.objects import Objects
from mmreplay.mirrors.s3.uploading import Upload
from mmreplay.mirrors.soundness import Checker, check_whole
from mmreplay.mirrors.transfer import Tally
from mmreplay.schema.arguments import is_address, local_path
from mmreplay.storage import checkpoints, locking

_TRIES = 3  # a writer may start, a checkpoint go, or another sync come first, while the files are read


def sync(
    source: str | os.PathLike[str],
    dest: str | os.PathLike[str],
    *,
    force: bool = False,
    progress: Callable[[int, int], None] | None = None,
) -> dict[str, Any]:
    """Makes `dest` hold the steps and checkpoints of `source`. Until then it holds what it held before.

    Args:
        source, dest: Each a folder or `s3://bucket/prefix`. A writer may be at work in `source`.
        force: Drop what only `dest` has, and compare every file's content anew.
        progress: Called with the bytes sent and the bytes to send.

    Returns:
        The store's `files` and `bytes`, and of those the `files_sent` and `bytes_sent`.

    Raises:
        FileExistsError: `dest` holds other files, another store, or something that `source` never had.
        CorruptError: `source` is damaged.
        LockedError: `dest` is in use, or one end keeps changing.
    """
    # Links are followed once, so that both ends stay the same if one is pointed elsewhere meanwhile.
    start, end = (str(one) if is_address(one) else local_path(one).resolve() for one in (source, dest))
    if Path(start).is_relative_to(end) or Path(end).is_relative_to(start):
        raise SchemaError(f"{source} and {dest} overlap")
    if checkpoints.is_one(Path(end)):
        raise SchemaError(f"{dest} is a checkpoint, which never changes")
    tally = Tally(progress)
    with contextlib.ExitStack() as stack:
        held = start if isinstance(start, str) else stack.enter_context(locking.anchor(start)).root
        for earlier in range(_TRIES - 1):
            with contextlib.suppress(Changed):
                return _sync(held, end, force, tally, is_retry=earlier > 0)
        return _sync(held, end, force, tally, is_retry=_TRIES > 1)


def _sync(source: str | Path, dest: str | Path, force: bool, tally: Tally, is_retry: bool) -> dict[str, int]:
    mirror = Objects(Bucket(dest)) if isinstance(dest, str) else dest
    known = dict(mirror.stamps if isinstance(mirror, Objects) else Receipt.read(mirror).digests)
    known |= Receipt.read(source).digests if isinstance(source, Path) else {}
    known = {} if force else known
    with contextlib.ExitStack() as stack:
        origin: Inventory
        if isinstance(source, str):
            origin = Objects.to_read(source)
        else:
            origin = stack.enter_context(at_rest(source, known, always_freeze=is_retry))
        check_whole(origin)
        if isinstance(mirror, Objects):
            _to_bucket(origin, mirror, force, tally)
        else:
            _to_folder(origin, mirror, known, force, tally)
    total = {"files": len(origin.items), "bytes": origin.size(origin.items)}
    return {**total, "files_sent": tally.files, "bytes_sent": tally.bytes}


def _to_bucket(origin: Inventory, mirror: Objects, force: bool, tally: Tally) -> None:
    _check_same(mirror.store_id, origin, mirror.location)
    kept = mirror if mirror.items and not force else None
    Checker(origin, kept).before_sending()
    history = lineage.admit(origin, kept)
    with contextlib.ExitStack() as stack:
        # No sync has checked these objects, and only files in a folder can be checked.
        if isinstance(origin, Objects) and not origin.history.was_received:
            root = stack.enter_context(scratch()) / "store"
            _to_folder(origin, root, {}, force, Tally(None))
            origin = Folder(root, Receipt.read(root).digests)
        Upload(mirror, origin, history, force).run(tally)


def _to_folder(origin: Inventory, dest: Path, known: dict[str, str], force: bool, tally: Tally) -> None:
    with receiving.locked(dest) as (root, old):
        mirror = None
        if old:
            _check_same(old.store_id, origin, str(root))
            with contextlib.suppress(*[CorruptError] if force else []):
                mirror = Folder(root, known)
        kept = None if force else mirror
        checker = Checker(origin, kept)
        checker.before_sending()
        history = lineage.admit(origin, kept)
        receiving.Receiver(root, old, mirror, origin, checker).receive(history, force, tally)


def _check_same(store_id: str | None, origin: Inventory, dest: str) -> None:
    if store_id not in (None, origin.standing()[0].store_id):
        raise StoreExistsError(f"{dest} holds another store, which a sync never replaces; choose a new place")
