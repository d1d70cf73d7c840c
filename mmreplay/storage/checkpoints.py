"""Checkpoints: closed stores inside the store, which share every file that can no longer change."""

import contextlib
import re
from dataclasses import replace
from pathlib import Path

from mmreplay.errors import CorruptError, NotAStoreError, SchemaError, StoreExistsError
from mmreplay.storage import disk, generation, metadata, store
from mmreplay.storage.commits import Commit
from mmreplay.storage.control import Control
from mmreplay.storage.files import Files
from mmreplay.storage.layout import NEXT
from mmreplay.storage.manifest import JOURNAL, METADATA, SHARED_JOURNALS, Manifest
from mmreplay.storage.partition import column_ranges

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}")
_TRIES = 20  # to get a live writer's oldest files before it deletes them


def _folder(root: Path) -> Path:
    return root / JOURNAL / "checkpoints"


def _path(root: Path, name: str) -> Path:
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise SchemaError(
            "a checkpoint's name has 1 to 100 letters, digits, dots, dashes and underscores, and begins "
            f"with a letter or a digit; {name!r} does not"
        )
    return _folder(root) / name


def is_one(root: Path) -> bool:
    return len(root.parents) > 2 and root.parent == _folder(root.parents[2])


def find(root: Path, name: str) -> Path:
    if not _path(root, name).is_dir():
        Manifest.read(root)
        raise NotAStoreError(f"{root} has no checkpoint {name!r}; it has {names(root) or 'none'}")
    return _path(root, name)


def names(root: Path) -> list[str]:
    """Oldest first."""
    found = []
    for path in _folder(root).glob("*"):
        with contextlib.suppress(OSError):
            if _NAME.fullmatch(path.name):
                found.append(((path / METADATA).stat().st_mtime_ns, path.name))
    return [name for _, name in sorted(found)]


def make(root: Path, name: str) -> None:
    path, draft = _path(root, name), _folder(root) / disk.UNFINISHED
    with store.notes_lock(root):  # which keeps out other checkpoints, and whatever replaces a generation
        if path.exists():
            raise StoreExistsError(f"{root} already has a checkpoint {name!r}; delete it first")
        store.settle(root)
        source = Manifest.read(root)
        target = replace(source, root=draft, generation=0)
        disk.make_folder(_folder(root))
        disk.sync(root / JOURNAL)  # or a power cut could lose the folder with all its checkpoints
        try:
            disk.remove_tree(draft)
            disk.make_folder(draft)
            disk.make_folder(draft / JOURNAL)
            metadata.write(draft / JOURNAL, metadata.JOURNAL_FOLDER)
            _copy_store(source, target, is_restore=False)
            disk.publish(target.spare_path, [target.encode()])
            disk.publish(draft / METADATA, [target.encode()])
        except BaseException:
            with contextlib.suppress(OSError):
                disk.remove_tree(draft)
            raise
        disk.rename(draft, path)
        disk.sync(_folder(root))  # now the checkpoint exists


def restore(current: Manifest, name: str) -> None:
    """The caller holds every lock."""
    source = Manifest.read(find(current.root, name))
    if source.store_id != current.store_id:
        raise CorruptError(f"{source.root} is a checkpoint of another store")
    with generation.building(replace(source, root=current.root, generation=current.generation)) as target:
        _copy_store(source, target, is_restore=True)


def delete(root: Path, name: str) -> None:
    with store.notes_lock(root):
        path, draft = find(root, name), _folder(root) / disk.UNFINISHED
        disk.remove_tree(draft)
        disk.rename(path, draft)
        disk.sync(_folder(root))  # or a power cut could bring back the name with half the files
        disk.remove_tree(draft)


def _copy_store(source: Manifest, target: Manifest, *, is_restore: bool) -> None:
    for partition in source.partitions:
        for tries_left in reversed(range(_TRIES)):
            standing = store.survey(source, Control(source, writable=False), partition)
            if tries_left < _TRIES - 1:
                disk.remove_tree(target.folder(partition))
            store.make_partition_folders(target, partition)
            try:
                _copy_files(source, target, partition, standing)
                break
            except FileNotFoundError as error:
                if not tries_left or standing.commit.closed:
                    raise CorruptError(f"{error.filename} is missing") from None
        commit, head = standing.commit, standing.head
        rollbacks = commit.rollbacks + ((head.end, head.episodes),) * is_restore
        # Not closed, because the copies may hold rows that a writer added after `head`.
        commit = replace(
            commit, closed=False, resumes=commit.resumes or standing.is_live, rollbacks=rollbacks
        )
        generation.finish_partition(target, partition, commit, head)
    for name in SHARED_JOURNALS:
        generation.copy_journal(source, target, name)


def _copy_files(source: Manifest, target: Manifest, partition: int, standing: store.Standing) -> None:
    old, new, commit = Files(source, partition), Files(target, partition), standing.commit
    if not is_one(source.root):
        # Its writer may not have synced this commit. Were it lost, recovery would change shared files.
        disk.sync(standing.journal.path)
        disk.sync(standing.journal.path.parent)
    first_frames = [commit.extents[placement.column].first for placement in source.layout.framed]
    for number, (first, end) in enumerate(column_ranges(source.layout, standing.head, first_frames)):
        column = old.columns[number]
        for chunk in column.chunks(first, end):
            if column.is_compressed:
                _copy_shard(old, new, number, chunk)
            elif _is_final(commit, number, chunk, column.rows):
                generation.link_or_copy(old.path(number, chunk), new.path(number, chunk))
            else:
                generation.copy(old.path(number, chunk), new.path(number, chunk))


def _is_final(commit: Commit, number: int, chunk: int, rows: int) -> bool:
    if number == NEXT and (commit.tails[:, 1] // rows == chunk).any():
        return False
    return (chunk + 1) * rows <= commit.extents[number].settled


def _copy_shard(old: Files, new: Files, number: int, chunk: int) -> None:
    mapping, is_sealed = old.map(number, chunk)
    if is_sealed:
        generation.link_or_copy(old.path(number, chunk), new.path(number, chunk))
    else:
        disk.write_new(new.plain_path(number, chunk), [mapping.bytes()])  # only to be sealed, so not synced
