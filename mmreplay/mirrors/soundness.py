"""Checks what a sync is about to send against the store's own checksums, so that no damage travels."""

from dataclasses import replace

from mmreplay.errors import CorruptError
from mmreplay.layout.rows import NEXT
from mmreplay.mirrors.folders import Folder
from mmreplay.mirrors.inventory import Inventory, chunk_name, least_file_bytes, prefix_of
from mmreplay.storage.format.manifest import JOURNAL, SHARED_JOURNALS, Manifest
from mmreplay.storage.recovery.damage import Examination

_ADVICE = "a sync passes no damage on, and `mmreplay verify` tells what it costs"


def check_whole(inventory: Inventory) -> None:
    """A store that has lost a file must not replace a copy that still has it."""
    for part, items in inventory.parts.items():
        least_bytes = {f"0/{JOURNAL}/{name}": 1 for name in SHARED_JOURNALS}
        least_bytes |= {name: least_file_bytes(column) for name, column, _ in inventory.chunk_files(part)}
        for name, size in least_bytes.items():
            if name not in items or items[name].size < size:
                harm = "cut short" if name in items else "missing"
                raise CorruptError(f"{inventory.location}/{prefix_of(part)}{name} is {harm}")


class Checker:
    """It skips the final files that the destination already has, so the work follows what is new.

    Only files on this machine can be checked: a folder's before they are sent, and objects on arrival.
    """

    def __init__(self, origin: Inventory, dest: Inventory | None) -> None:
        self._origin, self._dest = origin, dest
        self._sound = _final_files(dest, None) if dest else set()

    def before_sending(self) -> None:
        if isinstance(self._origin, Folder):
            for part in self._origin.parts:
                try:
                    self._check(part, self._origin.standing(part)[0])
                except CorruptError:
                    self._origin.check_unchanged(part)  # what a new writer does is no damage
                    raise

    def on_arrival(self, part: str | None, manifest: Manifest) -> None:
        if not isinstance(self._origin, Folder):
            self._check(part, manifest)

    def _check(self, part: str | None, manifest: Manifest) -> None:
        """`manifest` says where on this machine the files of that part of the origin are."""
        contents, columns = self._origin.contents(part), manifest.layout.columns
        if self._dest and self._dest.contents(part) == contents:
            return
        try:
            for name in SHARED_JOURNALS:
                manifest.journal(name).read()
            for partition, commit in enumerate(self._origin.standing(part)[1]):
                chunks = [
                    (number, chunk)
                    for number, chunk in Examination(manifest, partition, commit).chunks
                    if (name := chunk_name(partition, columns[number], chunk), contents[name])
                    not in self._sound
                ]
                # Links have no checksums, and are checked against the steps from the head's `first` on.
                starts = [chunk * columns[NEXT].rows for number, chunk in chunks if number == NEXT]
                head = replace(
                    commit.head, first=max(commit.head.first, min(starts, default=commit.head.end))
                )
                examination = Examination(manifest, partition, replace(commit, head=head))
                examination.chunks = chunks
                if faults := examination.faults(beside_writer=False):
                    raise CorruptError(f"{faults[0].path} {faults[0].problem}; {_ADVICE}")
        except CorruptError as error:
            where = f"{self._origin.location}/{prefix_of(part)}"
            raise CorruptError(_renamed(str(error), manifest, where)) from None
        self._sound |= _final_files(self._origin, part)


def _final_files(inventory: Inventory, part: str | None) -> set[tuple[str, str]]:
    final = inventory.final_names(part)
    return {(name, digest) for name, digest in inventory.contents(part).items() if name in final}


def _renamed(message: str, manifest: Manifest, where: str) -> str:
    """Names the origin's file in place of the snapshot's or the draft's that was read."""
    for partition in manifest.partitions if f"{manifest.root}/" != where else ():
        message = message.replace(f"{manifest.folder(partition)}/", f"{where}{partition}/")
    return message
