"""`sync`: mirrors a store to another folder or to S3, or back."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mmreplay.errors import CorruptError, SchemaError, StoreExistsError
from mmreplay.mirrors import receiving
from mmreplay.mirrors.bucket import Bucket
from mmreplay.mirrors.folders import Folder, Receipt, at_rest
from mmreplay.mirrors.inventory import Changed, Inventory, Tally, scratch
from mmreplay.mirrors.lineage import Lineage
from mmreplay.mirrors.objects import Objects
from mmreplay.mirrors.soundness import Checker, check_whole
from mmreplay.mirrors.uploading import Upload
from mmreplay.schema.arguments import is_address, local_path
from mmreplay.storage import checkpoints, locking

_TRIES = 3  # a writer may start, a checkpoint go, or another sync come first, while the files are read

Location = str | os.PathLike[str]


def sync(
    source: Location,
    dest: Location,
    *,
    force: bool = False,
    progress: Callable[[int, int], None] | None = None,
) -> dict[str, Any]:
    """Makes `dest` hold the steps and checkpoints of `source`. Returns how many files and bytes it sent.

    Until it has finished, `dest` holds what it held before. `force` lets it drop what only `dest` has, and
    compares every file's content anew.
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
        for tries in range(1, _TRIES + 1):
            try:
                _sync(held, end, force, tally, is_restless=tries > 1)
                break
            except Changed:
                if tries == _TRIES:
                    raise
    return tally.report()


def _sync(source: str | Path, dest: str | Path, force: bool, tally: Tally, is_restless: bool) -> None:
    mirror = Objects(Bucket(dest)) if isinstance(dest, str) else dest
    known = dict(mirror.stamps if isinstance(mirror, Objects) else Receipt.read(mirror).digests)
    known |= Receipt.read(source).digests if isinstance(source, Path) else {}
    known = {} if force else known
    with contextlib.ExitStack() as stack:
        origin: Inventory
        if isinstance(source, str):
            origin = Objects.to_read(source)
        else:
            origin = stack.enter_context(at_rest(source, known, is_restless=is_restless))
        for part in (None, *origin.checkpoints()):
            check_whole(origin, part)
        if isinstance(mirror, Objects):
            _to_bucket(origin, mirror, force, tally)
        else:
            _to_folder(origin, mirror, known, force, tally)


def _to_bucket(origin: Inventory, mirror: Objects, force: bool, tally: Tally) -> None:
    _check_same(mirror.store_id, origin, mirror.location)
    has = mirror if mirror.items and not force else None
    _check_in_place(origin, Checker(origin, has))
    lineage = Lineage(origin)
    if has:
        lineage.check(has, has.standing()[1])
    history = lineage.record()
    with contextlib.ExitStack() as stack:
        # No sync has vouched for these objects, and only files in a folder can be checked.
        if isinstance(origin, Objects) and not origin.history.was_received:
            root = stack.enter_context(scratch()) / "store"
            _to_folder(origin, root, {}, force, Tally(None))
            origin = Folder(root, Receipt.read(root).digests)
        tally.origin = origin
        Upload(mirror, origin, history, force).run(tally)


def _to_folder(origin: Inventory, dest: Path, known: dict[str, str], force: bool, tally: Tally) -> None:
    with receiving.locked(dest) as (root, old):
        has = None
        if old:
            _check_same(old.store_id, origin, root)
            with contextlib.suppress(*[CorruptError] if force else []):
                has = Folder(root, known)
        checker = Checker(origin, None if force else has)
        is_checked = _check_in_place(origin, checker)
        lineage = Lineage(origin)
        if old and has and not force:
            lineage.check(has, receiving.standing(old))
        history = lineage.record()
        tally.origin = origin
        receiver = receiving.Receiver(root, old, has, origin, None if is_checked else checker)
        receiver.receive(history, force, tally)


def _check_in_place(origin: Inventory, checker: Checker) -> bool:
    """Returns whether it could: objects are checked once they have arrived in a folder."""
    if not isinstance(origin, Folder):
        return False
    for part in (None, *origin.checkpoints()):
        try:
            checker.check(part, origin.standing(part)[0])
        except CorruptError:
            origin.check_unchanged(part)  # what a new writer does is no damage
            raise
    return True


def _check_same(store_id: str | None, origin: Inventory, dest: Location) -> None:
    if store_id not in (None, origin.standing()[0].store_id):
        raise StoreExistsError(f"{dest} holds another store, which a sync never replaces; choose a new place")
