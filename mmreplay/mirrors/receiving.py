"""Makes a folder hold what an inventory lists: as a new generation, which links the files that it had."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from mmreplay.errors import LockedError
from mmreplay.mirrors import history
from mmreplay.mirrors.folders import INCOMING, Folder, Receipt, stamp_of, sweep_outgoing
from mmreplay.mirrors.history import History
from mmreplay.mirrors.inventory import CHECKPOINTS, Inventory, prefix_of
from mmreplay.mirrors.soundness import Checker
from mmreplay.mirrors.transfer import Tally, each
from mmreplay.storage import checkpoints, generation, locking, store
from mmreplay.storage.format import metadata
from mmreplay.storage.format.manifest import JOURNAL, METADATA, Manifest
from mmreplay.system import disk


@contextlib.contextmanager
def locked(root: Path) -> Iterator[tuple[Path, Manifest | None]]:
    """Keeps others out of a folder. Gives its anchored path, and its manifest if it is a store."""
    if (root / METADATA).exists():
        with locking.exclusive(Manifest.read(root)) as manifest:
            yield manifest.root, manifest
        return
    store.make_root(root)
    with locking.anchor(root) as anchor, locking.gate(anchor.root):
        if (root / METADATA).exists():
            raise LockedError(f"another process has just created {root}")
        yield anchor.root, None


class Receiver:
    """The caller holds the locks. What was fetched outlasts an interruption, in `journal/incoming`."""

    def __init__(
        self, root: Path, old: Manifest | None, mirror: Folder | None, origin: Inventory, checker: Checker
    ) -> None:
        """`old` is None if there is no store yet, and `mirror` also if the store is too damaged to list."""
        self._root, self._old, self._mirror = root, old, mirror
        self._origin, self._checker = origin, checker
        self._incoming, self._receipt = root / INCOMING, Receipt.read(root)
        self._local: dict[str, tuple[Path, bool]] = {}  # by digest: a file here, and whether it is final
        if mirror is not None:
            for name, path in mirror.paths.items():
                item = mirror.items[name]
                if item.stamp or item.digest not in self._local:
                    self._local[item.digest] = path, bool(item.stamp)

    def receive(self, past: History, force: bool, tally: Tally) -> None:
        sweep_outgoing(self._root)
        current = self._old.generation if self._old else -1
        here = replace(self._origin.standing()[0], root=self._root, generation=current)
        held, wanted = set(checkpoints.names(self._root)), self._origin.checkpoints
        own = held - set(self._receipt.checkpoints) if self._old else set()
        parts = [part for part in (*wanted, None) if self._differs(part)]
        marker = self._root / f"{METADATA}.new"
        if self._old is None:
            self._begin(marker, here)
            history.update(self._root, lambda _: past)  # so that the store never exists without it
        if self._incoming.exists():  # a sync that was killed may have left a checkpoint's name unsynced
            disk.sync_folders(self._root / CHECKPOINTS)
        if force:
            disk.remove_tree(self._incoming)
        self._fetch(parts, tally)
        # This comes first, or after an interruption these checkpoints would count as made in the mirror.
        Receipt(self._receipt.digests, sorted({*wanted, *(held - own)})).write(self._root)
        for name in filter(None, parts):
            self._build_checkpoint(name)
        if None in parts:
            with generation.building(here) as new:
                self._fill(new, None)
        if self._old:  # only now, since a history must never list a state that has not come
            history.update(self._root, lambda _: past)
        disk.remove(marker)
        for name in sorted(held - own - set(wanted)):
            checkpoints.discard(self._root, name)
        Receipt(self._digests(), sorted(wanted)).write(self._root)
        disk.remove_tree(self._incoming)

    def _begin(self, marker: Path, here: Manifest) -> None:
        if not marker.exists():  # replacing an earlier try's could lose both in a power cut
            disk.write_new(marker, [])
        disk.sync(self._root)  # from here on, what lies about is known to be ours
        locking.remove_other_generations(here)
        disk.remove(self._root / JOURNAL / "control")
        metadata.write(self._root / JOURNAL, metadata.JOURNAL_FOLDER)

    def _differs(self, part: str | None) -> bool:
        if self._mirror is None or (part is None and not self._mirror.is_closed):
            return True
        if part is None and self._mirror.standing()[0].settings != self._origin.standing()[0].settings:
            return True  # a larger capacity changes nothing but the manifest
        return self._mirror.contents(part) != self._origin.contents(part)

    def _fetch(self, parts: list[str | None], tally: Tally) -> None:
        """Gathers each content in `incoming` under its digest, so that the mirror's old files may go."""
        needed = {
            key: prefix_of(part) + name for part in parts for name, key in self._origin.contents(part).items()
        }
        missing = (key for key in needed if key not in self._local and not (self._incoming / key).exists())
        tally.expect(self._origin.size(needed[key] for key in missing))
        if needed:
            disk.make_folder(self._incoming)
        for path in self._incoming.glob("*"):
            if path.name not in needed:  # or syncs that keep failing would fill the disk
                disk.remove_tree(path)

        def fetch(key: str) -> None:
            path, (lent, is_final) = self._incoming / key, self._local.get(key, (None, False))
            if lent is None and path.exists():
                return
            draft = disk.unfinished(path)  # since the next sync takes a file with that name for whole
            disk.remove(draft)
            if lent is not None and is_final:
                generation.link_or_copy(lent, draft)
            else:
                generation.write(draft, lent.read_bytes() if lent else self._origin.read(needed[key]))
            disk.rename(draft, path)
            if lent is None:
                tally.count(self._origin.items[needed[key]].size)

        each(fetch, needed)

    def _fill(self, new: Manifest, part: str | None) -> None:
        """A writer changes files in place, so only a checkpoint's and final ones are shared."""
        final = self._origin.final_names(part)
        for name, key in self._origin.contents(part).items():
            source, path = self._incoming / key, _path(new, name)
            disk.make_folder(path.parent)
            disk.remove(path)
            if part or name in final:
                generation.link_or_copy(source, path)
            else:
                generation.write(path, source.read_bytes())
        for partition in new.partitions:
            disk.sync_folders(new.folder(partition))
        self._checker.on_arrival(part, new)

    def _build_checkpoint(self, name: str) -> None:
        data = self._origin.read(prefix_of(name) + METADATA)
        with checkpoints.publishing(self._root, name) as draft:
            disk.write_new(draft / METADATA, [data])
            new = Manifest.read(draft)
            for partition in new.partitions:
                store.make_partition_folders(new, partition)
            self._fill(new, name)
            generation.write_manifests(new)

    def _digests(self) -> dict[str, str]:
        """Of the files at both ends that cannot change, so that the next sync need not read them."""
        digests = {item.stamp: item.digest for item in self._origin.items.values() if item.stamp}
        final = self._origin.final_names(None)
        for part in self._origin.parts if self._origin.is_checked else ():
            manifest = Manifest.read(self._root / prefix_of(part))
            for name, key in self._origin.contents(part).items():
                if part or name in final:
                    digests[stamp_of(_path(manifest, name))] = key
        return digests


def _path(manifest: Manifest, name: str) -> Path:
    partition, _, rest = name.partition("/")
    return manifest.folder(int(partition)) / rest
