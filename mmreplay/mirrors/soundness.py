"""Checks what a sync is about to send against the store's own checksums, so that no damage travels."""

from collections.abc import Iterable
from dataclasses import replace

from mmreplay.errors import CorruptError
from mmreplay.layout.rows import NEXT
from mmreplay.mirrors.inventory import Inventory, chunk_name, final_names, least_file_bytes, prefix_of
from mmreplay.storage import checkpoints
from mmreplay.storage.format.commits import Commit
from mmreplay.storage.format.control import Control
from mmreplay.storage.format.manifest import JOURNAL, SHARED_JOURNALS, Manifest
from mmreplay.storage.reading.files import Files
from mmreplay.storage.recovery.damage import Examination, Fault
from mmreplay.storage.recovery.survey import survey

_ADVICE = "a sync passes no damage on, and `mmreplay verify` tells what it costs"


def check_whole(inventory: Inventory, checkpoint: str | None) -> None:
    """A store that has lost a file must not replace a copy that still has it."""
    manifest, last = inventory.standing(checkpoint)
    least_bytes = {f"0/{JOURNAL}/{name}": 1 for name in SHARED_JOURNALS}
    for partition, commit in enumerate(last):
        for column, extent in zip(manifest.layout.columns, commit.extents, strict=True):
            for chunk in column.chunks(extent.first, extent.end):
                least_bytes[chunk_name(partition, column, chunk)] = least_file_bytes(column)
    items = inventory.part(checkpoint)
    for name, size in least_bytes.items():
        if name not in items or items[name].size < size:
            harm = "cut short" if name in items else "missing"
            raise CorruptError(f"{inventory.location}/{prefix_of(checkpoint)}{name} is {harm}")


class Checker:
    """It skips the finished files that the destination already has, so the work follows what is new."""

    def __init__(self, origin: Inventory, dest: Inventory | None) -> None:
        self._origin, self._dest = origin, dest
        self._sound = _finished(dest, None) if dest else set()

    def check(self, checkpoint: str | None, manifest: Manifest) -> None:
        """`manifest` says where on this machine the files of that part of the origin are."""
        if self._dest and self._dest.contents(checkpoint) == self._origin.contents(checkpoint):
            return
        contents, columns = self._origin.contents(checkpoint), manifest.layout.columns
        try:
            for name in SHARED_JOURNALS:
                manifest.journal(name).read()
            for partition, commit in enumerate(self._origin.standing(checkpoint)[1]):
                chunks = [
                    (number, chunk)
                    for number, chunk in Examination(manifest, partition, commit).chunks
                    if (name := chunk_name(partition, columns[number], chunk), contents[name])
                    not in self._sound
                ]
                # Links have no checksums, and are checked against the steps that they join.
                starts = [chunk * columns[NEXT].rows for number, chunk in chunks if number == NEXT]
                first = max(commit.head.first, min(starts, default=commit.head.end))
                _refuse(_examination(manifest, partition, commit, chunks, first).faults(beside_writer=False))
        except CorruptError as error:
            where = f"{self._origin.location}/{prefix_of(checkpoint)}"
            raise CorruptError(_renamed(str(error), manifest, where)) from None
        self._sound |= _finished(self._origin, checkpoint)


def check_open_files(manifest: Manifest) -> None:
    """A snapshot gives the rows of a writer's open files new checksums, which would hide their damage."""
    shared = Control(manifest, writable=False)
    for partition in manifest.partitions:
        commit, files = survey(manifest, shared, partition).commit, Files(manifest, partition)
        chunks = [
            (number, chunk)
            for number, chunk in ([] if commit.closed else Examination(manifest, partition, commit).chunks)
            if _is_open(files, commit, number, chunk)
        ]
        if chunks:
            _refuse(_examination(manifest, partition, commit, chunks, commit.head.end).faults())


def _is_open(files: Files, commit: Commit, number: int, chunk: int) -> bool:
    if files.columns[number].is_compressed:
        return not files.path(number, chunk).exists()
    return not checkpoints.is_final(commit, number, chunk, files.columns[number].rows)


def is_damaged(manifest: Manifest, partition: int, commit: Commit, number: int, chunk: int) -> bool:
    examination = _examination(manifest, partition, commit, [(number, chunk)], commit.head.end)
    return any(fault.rows for fault in examination.faults(beside_writer=False))


def _examination(
    manifest: Manifest, partition: int, commit: Commit, chunks: list[tuple[int, int]], first: int
) -> Examination:
    """Of these chunks alone, and of the links of the steps from `first` on."""
    examination = Examination(manifest, partition, replace(commit, head=replace(commit.head, first=first)))
    examination.chunks = chunks
    return examination


def _refuse(faults: Iterable[Fault]) -> None:
    for fault in faults:
        raise CorruptError(f"{fault.path} {fault.problem}; {_ADVICE}")


def _finished(inventory: Inventory, checkpoint: str | None) -> set[tuple[str, str]]:
    final = final_names(*inventory.standing(checkpoint))
    return {(name, digest) for name, digest in inventory.contents(checkpoint).items() if name in final}


def _renamed(message: str, manifest: Manifest, where: str) -> str:
    """Names the origin's file in place of the snapshot's or the draft's that was read."""
    for partition in manifest.partitions if f"{manifest.root}/" != where else ():
        message = message.replace(f"{manifest.folder(partition)}/", f"{where}{partition}/")
    return message
