"""`sync`: mirrors a store to another folder or to S3, or back."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mmreplay.arguments import is_address, local_path
from mmreplay.errors import CorruptError, SchemaError, StoreExistsError
from mmreplay.mirrors import receiving
from mmreplay.mirrors.bucket import Bucket
from mmreplay.mirrors.folders import Changed, Folder, Receipt, at_rest
from mmreplay.mirrors.inventory import Inventory, Tally, check_whole
from mmreplay.mirrors.objects import Objects
from mmreplay.storage import checkpoints
from mmreplay.storage.commits import Commit
from mmreplay.storage.manifest import Manifest
from mmreplay.storage.ranges import Ranges, without

_TRIES = 3  # a writer may start, or a checkpoint go, while the files are read

Location = str | os.PathLike[str]


def sync(
    source: Location,
    dest: Location,
    *,
    force: bool = False,
    progress: Callable[[int, int], None] | None = None,
) -> dict[str, Any]:
    """Makes `dest` hold the steps and checkpoints of `source`. Returns how many files and bytes it sent.

    Until it has finished, `dest` holds what it held before. `force` lets it drop steps that are newer than
    the source's, and compares every file's content anew.
    """
    _check_apart(source, dest)
    tally = Tally(progress)
    for tries in range(1, _TRIES + 1):
        try:
            with contextlib.ExitStack() as stack:
                _sync(source, dest, force, tally, stack, is_restless=tries > 1)
            break
        except Changed:
            if tries == _TRIES:
                raise
    return tally.report()


def _check_apart(source: Location, dest: Location) -> None:
    one, other = (Path(str(end)) if is_address(end) else local_path(end).resolve() for end in (source, dest))
    if one.is_relative_to(other) or other.is_relative_to(one):
        raise SchemaError(f"{source} and {dest} overlap")
    if checkpoints.is_one(other):
        raise SchemaError(f"{dest} is a checkpoint, which never changes")


def _sync(
    source: Location,
    dest: Location,
    force: bool,
    tally: Tally,
    stack: contextlib.ExitStack,
    is_restless: bool,
) -> None:
    mirror = Objects(Bucket(str(dest))) if is_address(dest) else None
    known = {item.stamp: item.digest for item in mirror.items.values() if item.stamp} if mirror else {}
    for end in (source, dest):
        known |= {} if is_address(end) else Receipt.read(local_path(end)).digests
    known = {} if force else known
    origin: Inventory
    if is_address(source):
        origin = Objects.to_read(str(source))
    else:
        origin = stack.enter_context(at_rest(local_path(source), known, is_restless=is_restless))
    manifest, last = origin.standing()
    check_whole(origin, None, manifest, last)
    for name in origin.checkpoints():
        check_whole(origin, name, *origin.standing(name))
    tally.origin = origin

    if mirror is not None:
        _check_same(mirror.store_id, manifest, dest)
        if mirror.items and not force:
            _check_not_ahead(mirror, mirror.standing()[1], origin, last)
        return mirror.receive(origin, manifest.store_id, force, tally)

    root, has = local_path(dest), None
    if old := stack.enter_context(receiving.locked(root)):
        _check_same(old.store_id, manifest, dest)
        try:
            has = Folder(root, known)
        except CorruptError:
            if not force:
                raise
        if has is not None and not force:
            _check_not_ahead(has, receiving.standing(old), origin, last)
    receiving.Receiver(root, old, has, origin).receive(manifest, last, force, tally)


def _check_same(store_id: str | None, manifest: Manifest, dest: Location) -> None:
    if store_id not in (None, manifest.store_id):
        raise StoreExistsError(f"{dest} holds another store, which a sync never replaces; choose a new place")


def _check_not_ahead(dest: Inventory, held: list[Commit], origin: Inventory, last: list[Commit]) -> None:
    """Two paths in the wrong order must not cost a night's steps. A `restore` at the source is no mistake."""
    pairs = list(zip(held, last, strict=True))
    if origin.restores > dest.restores:
        newer = 0
    else:
        newer = sum(
            max(0, old.head.end - _shared_end(old, new, dest.restores > origin.restores))
            for old, new in pairs
        )
    lost = sum(high - low for old, new in pairs for low, high in _given_up(old, new))
    if newer or lost:
        steps = (
            f"{newer:,} steps that are newer than those of"
            if newer
            else f"{lost:,} steps that a repair gave up in"
        )
        raise StoreExistsError(
            f"{dest.location} has {steps} {origin.location}; "
            "sync the other way, or drop them with --force (`force=True` in Python)"
        )


def _shared_end(old: Commit, new: Commit, was_restored: bool) -> int:
    """Where the steps end that both have. A mirror that was restored has its own from there on."""
    unknown = set(old.rollbacks) - set(new.rollbacks) if was_restored else set()
    return min([new.head.end, *(step for step, _ in unknown)])


def _given_up(old: Commit, new: Commit) -> Ranges:
    """The steps of `old` that `new` would have too, but for its holes."""
    return without(
        old.live, [(0, new.head.first), *new.live, (new.head.end, max(old.head.end, new.head.end))]
    )
