"""Takes a partition over from its last writer, who may have died."""

import contextlib
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from mmreplay.errors import LockedError
from mmreplay.kernels.control import WRITERS
from mmreplay.storage.format.control import Control
from mmreplay.storage.format.manifest import Manifest
from mmreplay.storage.locking import check_not_barred, gate, settle, writer_lock_path
from mmreplay.storage.reading.files import Files, check_open_files
from mmreplay.storage.recovery.survey import survey
from mmreplay.storage.writing.partition import Partition, Progress
from mmreplay.system.locks import Lock


def take_over(manifest: Manifest, shared: Control, number: int, *, cuts: bool) -> tuple[Partition, Progress]:
    """Recovers a partition whose lock the caller holds. It is the caller's to commit or close.

    With `cuts`, its open episodes end, unless it was restored.
    """
    standing = survey(manifest, shared, number)
    commit, head = standing.commit, standing.head
    shared.revoke(number)
    shared.announce(WRITERS)
    if not commit.closed:
        # After a power cut, the control file may show a head from some time before. The ids beyond it are
        # issued again, and must not get the priorities or infos that were saved for their first steps.
        commit = replace(commit, rollbacks=(*commit.rollbacks, (head.end, head.episodes)))
    check_open_files(Files(manifest, number), commit)
    partition = Partition(manifest, number, standing.journal, commit)
    return partition, partition.recover(head, cut=cuts and not commit.resumes)


def close_abandoned(manifest: Manifest, shared: Control, number: int) -> None:
    """Finishes what a dead writer or a smaller capacity left. The caller holds the partition's lock."""
    if not survey(manifest, shared, number, checks_copies=False).is_tidy:
        partition, progress = take_over(manifest, shared, number, cuts=False)
        # Closing rewrites the arrays' metadata, so a power cut must not bring back an older, closed commit.
        partition.commit(progress, whole=True)
        partition.close(progress)
        shared.announce(WRITERS)


def tidy(root: Path, partitions: Iterable[int]) -> None:
    """Closes those of the partitions that have no writer."""
    for number in partitions:
        with gate(root), contextlib.suppress(LockedError), Lock(writer_lock_path(root, number), ""):
            check_not_barred(root)
            settle(root)  # or steps could go for a smaller capacity that a power cut then takes back
            manifest = Manifest.read(root)
            close_abandoned(manifest, Control(manifest, writable=True), number)
