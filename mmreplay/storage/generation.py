"""Building a store's next generation beside the current one."""

import contextlib
import errno
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from mmreplay.errors import CorruptError
from mmreplay.kernels.control import GENERATION, WRITERS
from mmreplay.kernels.mapping import Mapping
from mmreplay.storage import locking, store
from mmreplay.storage.format.commits import Commit, Head
from mmreplay.storage.format.control import Control
from mmreplay.storage.format.manifest import JOURNAL, METADATA, SPARE, Manifest
from mmreplay.storage.ranges import joined, merged, runs
from mmreplay.storage.writing.partition import Partition
from mmreplay.system import disk, interrupts

_PAGE = 4096
_NO_LINKS = (errno.EPERM, errno.EXDEV, errno.EMLINK, errno.EOPNOTSUPP, errno.ENOSYS)


@contextlib.contextmanager
def building(manifest: Manifest) -> Iterator[Manifest]:
    """Gives the next generation with empty folders, and publishes it if the block ends well.

    The caller holds every lock.
    """
    new = replace(manifest, generation=manifest.generation + 1)
    try:
        for partition in new.partitions:
            store.make_partition_folders(new, partition)
        yield new
        disk.publish(new.spare_path, [new.encode()])  # last, so that it marks a complete generation
    except BaseException:
        with contextlib.suppress(OSError):
            locking.remove_other_generations(manifest)
        raise
    _publish(new)


def _publish(manifest: Manifest) -> None:
    shared = Control(manifest, writable=True)
    shared.words[GENERATION] = manifest.generation  # readers now watch the manifest until it agrees
    shared.announce(WRITERS)
    disk.sync(manifest.root)  # or the manifest could outlive the folders that it names
    disk.publish(manifest.root / METADATA, [manifest.encode()])
    locking.remove_other_generations(manifest)


def amend(root: Path, change: Callable[[Manifest], Manifest], *, wait: bool = True) -> None:
    """Makes the manifest name a feature before the store comes to need it. The generation stays."""
    with locking.notes_lock(root, wait=wait):
        locking.settle(root)
        old = Manifest.read(root)
        if (new := change(old)).encode() != old.encode():
            replace_manifest(new)
        else:
            Control(new, writable=True).announce(WRITERS)  # whoever named it may have died before this


def replace_manifest(manifest: Manifest) -> None:
    """Within its generation. The caller holds the notes lock."""
    try:
        write_manifests(manifest)
    finally:
        Control(manifest, writable=True).announce(WRITERS)


def write_manifests(manifest: Manifest) -> None:
    """The spare goes first, so that it never names fewer features."""
    disk.publish(manifest.spare_path, [manifest.encode()])
    disk.publish(manifest.root / METADATA, [manifest.encode()])


def spare_manifest(root: Path) -> Manifest:
    """The spare manifest of the newest complete generation, for when the root's is damaged."""
    found = []
    for path in root.glob(f"0*/{JOURNAL}/{SPARE}"):
        with contextlib.suppress(CorruptError):
            found.append(Manifest.read(root, path))
    if not found:
        raise CorruptError(f"{root / METADATA} is damaged and so is its spare copy; nothing can be repaired")
    return max(found, key=lambda manifest: manifest.generation)


def write(path: Path, data: np.ndarray | bytes, needed: np.ndarray | None = None) -> None:
    """Writes and syncs a file. Its name is synced later, with its folder's metadata or the spare manifest.

    `needed` marks the rows that will be read. The others are zeros, and their pages take no room.
    """
    if needed is not None:
        content = np.frombuffer(data, np.uint8)
        disk.write_new(path, [], len(content))
        ranges = joined(runs(needed, 0, len(content) // len(needed)))
        for start, end in merged((ranges + [0, _PAGE - 1]) // _PAGE * _PAGE):
            disk.write_at(path, start, [content[start:end]])
    else:
        disk.write_new(path, [data])
    disk.sync(path)  # or the generation could be published without it


def link_or_copy(source: Path, target: Path) -> None:
    """Gives a durable file that will not change a second name, or copies it where links are refused."""
    interrupts.allow()
    try:
        disk.link(source, target)
    except OSError as error:
        if error.errno not in _NO_LINKS:
            raise
        write(target, Mapping(source).bytes())


def copy_journal(source: Manifest, target: Manifest, name: str) -> None:
    write(target.journal(name).path, source.journal(name).intact_bytes())


def finish_partition(manifest: Manifest, number: int, commit: Commit, head: Head) -> None:
    """Recovers and closes a partition whose files were put in place, as its next writer would."""
    partition = Partition(manifest, number, manifest.journal("commits", number), commit)
    partition.close(partition.recover(head, cut=False))
