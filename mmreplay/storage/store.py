"""Creates a store."""

import contextlib
from dataclasses import replace
from pathlib import Path

from mmreplay.errors import StoreExistsError
from mmreplay.storage.format import commits, metadata
from mmreplay.storage.format.commits import Commit
from mmreplay.storage.format.control import Control
from mmreplay.storage.format.journal import Entry
from mmreplay.storage.format.manifest import JOURNAL, METADATA, SHARED_JOURNALS, Manifest, is_unfinished
from mmreplay.storage.locking import GATE, gate, remove_other_generations
from mmreplay.system import disk, interrupts


def make_partition_folders(manifest: Manifest, partition: int) -> None:
    folder = manifest.folder(partition)
    disk.make_folder(folder)
    documents = {folder / JOURNAL: metadata.JOURNAL_FOLDER}
    documents |= {folder / column.name: metadata.array(column, 0, 0) for column in manifest.layout.columns}
    for path, document in documents.items():
        disk.make_folder(path)
        metadata.write(path, document)
    metadata.write(folder, metadata.GROUP)  # last, as it also syncs the names of the folders above


@interrupts.postponed()
def create(manifest: Manifest, random: Entry) -> bool:
    """Makes an empty store, or returns False if one is there. The root's `zarr.json` appears last."""
    root = manifest.root
    if (root / METADATA).exists():
        return False
    make_root(root)
    with gate(root):
        if (root / METADATA).exists():
            return False
        draft = root / f"{METADATA}.new"
        disk.publish(draft, [manifest.encode()])  # marks whatever a kill leaves in the folder as ours
        remove_other_generations(replace(manifest, generation=1))
        metadata.write(root / JOURNAL, metadata.JOURNAL_FOLDER)
        for partition in manifest.partitions:
            interrupts.allow()
            make_partition_folders(manifest, partition)
            empty = commits.encode(Commit.empty(manifest.layout), manifest.layout)
            manifest.journal("commits", partition).write(empty, whole=True)
        for name in SHARED_JOURNALS:
            manifest.journal(name).write(random if name == "random" else Entry({}), whole=True)
        disk.publish(manifest.spare_path, [manifest.encode()])
        disk.remove(root / JOURNAL / "control")
        Control(manifest, writable=True)
        disk.sync(root)  # or the manifest could outlive the folders that it names
        disk.rename(draft, root / METADATA)
        disk.sync(root)  # now the store exists
    return True


def make_root(root: Path) -> None:
    """Makes the folder for a new store, as far as its locks need it."""
    _check_vacant(root)
    for folder in [*reversed(root.parents), root]:
        if not folder.exists():
            disk.make_folder(folder)
        with contextlib.suppress(OSError):  # folders above may be unreadable, or of a kind that cannot sync
            disk.sync(folder.parent)  # or a power cut could lose the whole store
    disk.make_folder(root / JOURNAL)


def _check_vacant(root: Path) -> None:
    if not root.exists() or is_unfinished(root):
        return
    if not root.is_dir():
        raise StoreExistsError(f"{root} is a file")
    ours = {JOURNAL, f"{JOURNAL}/{GATE}", f"{METADATA}.new{disk.UNFINISHED}", "lost+found"}
    names = [path.name for path in root.iterdir()]
    if (root / JOURNAL).is_dir():
        names += [f"{JOURNAL}/{path.name}" for path in (root / JOURNAL).iterdir()]
    # Another process may have begun, or even finished, to create it meanwhile.
    if not ours.issuperset(names) and not is_unfinished(root) and not (root / METADATA).exists():
        raise StoreExistsError(f"{root} is neither empty nor a store: it has no {METADATA}")
