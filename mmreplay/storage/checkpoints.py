"""Checkpoints: closed stores inside the store, which share every file that can no longer change."""

import contextlib
import itertools
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from mmreplay.errors import CorruptError, LockedError, NotAStoreError, SchemaError, StoreExistsError
from mmreplay.kernels.mapping import Mapping
from mmreplay.layout.rows import NEXT
from mmreplay.storage import generation, locking, revising, store
from mmreplay.storage.format import metadata
from mmreplay.storage.format.commits import Commit, column_ranges
from mmreplay.storage.format.control import Control
from mmreplay.storage.format.manifest import JOURNAL, METADATA, SHARED_JOURNALS, Manifest
from mmreplay.storage.reading.files import Files, check_open_files
from mmreplay.storage.recovery.survey import Standing, survey
from mmreplay.system import disk

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}")
_TRIES = 20  # to get a live writer's oldest files before it deletes them


def _folder(root: Path) -> Path:
    return root / JOURNAL / "checkpoints"


def path_of(root: Path, name: str) -> Path:
    """Where a checkpoint would lie. Raises SchemaError for a name that none can have."""
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise SchemaError(
            "a checkpoint's name has 1 to 100 letters, digits, dots, dashes and underscores, and begins "
            f"with a letter or a digit; {name!r} does not"
        )
    return _folder(root) / name


def is_one(root: Path) -> bool:
    """Whether a folder lies where a store keeps its checkpoints."""
    return len(root.parents) > 2 and root.parent == _folder(root.parents[2])


def find(root: Path, name: str) -> Path:
    """A checkpoint's folder. Raises NotAStoreError if there is none so named."""
    if not path_of(root, name).is_dir():
        Manifest.read(root)
        raise NotAStoreError(f"{root} has no checkpoint {name!r}; it has {names(root) or 'none'}")
    return path_of(root, name)


def names(root: Path) -> list[str]:
    """The checkpoints of a store, oldest first."""
    found = []
    for path in _folder(root).glob("*"):
        with contextlib.suppress(OSError):
            if _NAME.fullmatch(path.name):
                found.append(((path / METADATA).stat().st_mtime_ns, path.name))
    return [name for _, name in sorted(found)]


def make(root: Path, name: str) -> None:
    """Makes a checkpoint of what was added so far. Raises StoreExistsError if the name is taken."""
    path = path_of(root, name)
    with locking.notes_lock(root):  # which keeps out other checkpoints, and whatever replaces a generation
        if path.exists():
            raise StoreExistsError(f"{root} already has a checkpoint {name!r}; delete it first")
        locking.settle(root)
        source = Manifest.read(root)
        with publishing(root, name) as draft:
            _freeze(source, draft, resumes=True)


def snapshot(root: Path, folder: Path, *, locks: bool) -> None:
    """Like a checkpoint, but in any folder. A writer that goes on from it cuts the open episodes."""
    with locking.notes_lock(root) if locks else contextlib.nullcontext():
        _begin(folder)
        source = Manifest.read(root)
        _freeze(source, folder, resumes=False)
        if source.updated and not locks:
            revising.check_none_evicted(source, Manifest.read(folder))


@contextlib.contextmanager
def publishing(root: Path, name: str) -> Iterator[Path]:
    """Gives a folder that becomes the checkpoint, in place of any so named. The caller holds the lock."""
    path = path_of(root, name)
    disk.make_folder(_folder(root))
    disk.sync(root / JOURNAL)  # or a power cut could lose the folder with all its checkpoints
    _clear_hidden(root)
    draft = _hidden_name(root)
    try:
        _begin(draft)
        yield draft
    except BaseException:
        with contextlib.suppress(OSError):
            disk.remove_tree(draft)
        raise
    replaced = _hidden_name(root)
    if path.exists():
        disk.rename(path, replaced)
    disk.rename(draft, path)
    disk.sync(_folder(root))  # now the checkpoint exists
    disk.remove_tree(replaced)


def _begin(folder: Path) -> None:
    disk.make_folder(folder)
    disk.make_folder(folder / JOURNAL)
    metadata.write(folder / JOURNAL, metadata.JOURNAL_FOLDER)


def _freeze(source: Manifest, folder: Path, *, resumes: bool) -> None:
    """Fills a folder with a closed store. With `resumes`, its next writer continues the open episodes."""
    target = replace(revising.folded(source), root=folder, generation=0)
    _copy_store(source, target, is_restore=False, resumes=resumes)
    if source.updated:
        revising.fold_copy(source, target)
    generation.write_manifests(target)


def restore(current: Manifest, name: str) -> None:
    """Makes a checkpoint's state the store's next generation. The caller holds every lock."""
    source = Manifest.read(find(current.root, name))
    if source.store_id != current.store_id:
        raise CorruptError(f"{source.root} is a checkpoint of another store")
    here = replace(source, root=current.root, generation=current.generation, restores=current.restores + 1)
    with generation.building(here) as target:
        _copy_store(source, target, is_restore=True, resumes=True)


def delete(root: Path, name: str) -> None:
    with locking.notes_lock(root):
        find(root, name)
        locking.settle(root)  # or a power cut could take back a restore whose checkpoint is gone
        discard(root, name)


def discard(root: Path, name: str) -> None:
    """Deletes a checkpoint. The caller holds the notes lock."""
    disk.rename(path_of(root, name), _hidden_name(root))
    _clear_hidden(root)


def tidy(root: Path) -> None:
    """Clears the checkpoints that killed processes were making or deleting."""
    if _hidden(root):
        with contextlib.suppress(LockedError), locking.notes_lock(root, wait=False):
            _clear_hidden(root)


def _hidden(root: Path) -> list[Path]:
    return sorted(_folder(root).glob(".*"))


def _hidden_name(root: Path) -> Path:
    """A free name for a draft. On NFS, an earlier one stays for as long as a reader maps its files."""
    paths = (_folder(root) / f"{disk.UNFINISHED}-{number}" for number in itertools.count())
    return next(path for path in paths if not path.exists())


def _clear_hidden(root: Path) -> None:
    for path in _hidden(root):
        # It may be a checkpoint being deleted, whose name a power cut could bring back with half the files.
        disk.sync(_folder(root))
        disk.remove_tree(path)


def _copy_store(source: Manifest, target: Manifest, *, is_restore: bool, resumes: bool) -> None:
    for partition in source.partitions:
        store.make_partition_folders(target, partition)
        standing = _copy_partition(source, target, partition)
        commit, head = standing.commit, standing.head
        rollbacks = commit.rollbacks + ((head.end, head.episodes),) * is_restore
        # Not closed, because the copies may hold rows that a writer added after `head`.
        commit = replace(
            commit,
            closed=False,
            resumes=commit.resumes or (resumes and standing.is_live),
            rollbacks=rollbacks,
        )
        generation.finish_partition(target, partition, commit, head)
    for name in SHARED_JOURNALS:
        generation.copy_journal(source, target, name)


def _copy_partition(source: Manifest, target: Manifest, partition: int) -> Standing:
    """Links or copies a partition's files, and returns the standing that they hold."""
    old, new = Files(source, partition), Files(target, partition)
    for _ in range(_TRIES):
        standing = survey(source, Control(source, writable=False), partition)
        try:
            changing = _link_final_files(source, old, new, standing)
            break
        except FileNotFoundError as error:
            if survey(source, Control(source, writable=False), partition).commit.head == standing.commit.head:
                raise CorruptError(f"{error.filename} is missing") from None
            for path in [path for folder in new.folders for path in folder.glob("c.*")]:
                disk.remove(path)
    else:
        raise LockedError(
            f"the writer of {source.folder(partition)} evicts faster than a checkpoint can follow"
        )
    check_open_files(old, standing.commit)
    if not is_one(source.root):
        # Its writer may not have synced this commit yet. If a power cut lost it, recovery would go back to
        # an older one, and rewrite files that the checkpoint shares.
        disk.sync(standing.journal.path)
        disk.sync(standing.journal.path.parent)
    for (number, chunk), mapping in changing.items():
        disk.write_new(new.plain_path(number, chunk), [mapping.bytes()])  # closing it will sync or seal it
    return standing


def _link_final_files(
    source: Manifest, old: Files, new: Files, standing: Standing
) -> dict[tuple[int, int], Mapping]:
    """Links the files that will not change, and returns maps of the others, to be copied.

    A writer may be deleting the oldest files meanwhile, so those go first.
    """
    first_frames = [standing.commit.extents[placement.column].first for placement in source.layout.framed]
    ranges = column_ranges(source.layout, standing.head, first_frames)
    chunks = [column.chunks(*rows) for column, rows in zip(old.columns, ranges, strict=True)]
    by_age = sorted((age, number, c) for number, own in enumerate(chunks) for age, c in enumerate(own))
    changing = {}
    for _, number, chunk in by_age:
        column = old.columns[number]
        if column.is_compressed or not is_final(standing.commit, number, chunk, column.rows):
            mapping, is_sealed = old.map(number, chunk)
            if not is_sealed:
                changing[number, chunk] = mapping
                continue
        generation.link_or_copy(old.path(number, chunk), new.path(number, chunk))
    return changing


def is_final(commit: Commit, number: int, chunk: int, rows: int) -> bool:
    """Whether no byte of an uncompressed file can change any more."""
    if number == NEXT and (commit.newest[:, 1] // rows == chunk).any():
        return False
    return (chunk + 1) * rows <= commit.extents[number].settled
