"""`mmreplay.verify`."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mmreplay.errors import CorruptError
from mmreplay.maintenance.damage import Examination, Fault, merged, without
from mmreplay.storage import commits, metadata, store
from mmreplay.storage.journal import Journal
from mmreplay.storage.layout import PARTITION_SHIFT
from mmreplay.storage.manifest import JOURNAL, METADATA, Manifest

Progress = Callable[[int, int], None]


class Counter:
    """Tells a caller's `progress(done, total)` of each file."""

    def __init__(self, progress: Progress | None, total: int) -> None:
        self._progress, self._total, self._done = progress, total, 0

    def advance(self) -> None:
        self._done += 1
        if self._progress is not None:
            self._progress(min(self._done, self._total), self._total)


def verify(path: str | os.PathLike[str], *, progress: Progress | None = None) -> dict[str, Any]:
    """Checks every committed byte and link. Damage is reported, not raised. It works beside a live writer."""
    root = Path(path).absolute()
    try:
        manifest = Manifest.read(root)
    except CorruptError as error:
        return _report(root, 0, 1, [(0, _fault(root / METADATA, error))])
    faults = [(0, fault) for fault in check_shared_files(manifest)]
    examinations, steps = {}, 0
    for partition in manifest.partitions:
        journal = manifest.journal("commits", partition)
        try:
            commit = commits.read(journal, manifest.layout)
        except CorruptError as error:
            faults.append((partition, _fault(journal.path, error)))
            continue
        examinations[partition] = Examination(manifest, partition, commit)
        steps += sum(
            high - low for low, high in without([(commit.head.first, commit.head.end)], list(commit.holes))
        )
    files = sum(len(examination.chunks) for examination in examinations.values())
    counter = Counter(progress, files)
    for partition, examination in examinations.items():
        faults += [(partition, fault) for fault in examination.faults(counter.advance)]
    return _report(root, steps, files, faults)


def check_shared_files(manifest: Manifest) -> list[Fault]:
    faults = [fault for name in store.SHARED_JOURNALS for fault in _check_journal(manifest.journal(name))]
    if not metadata.matches(manifest.root / JOURNAL, metadata.JOURNAL_FOLDER):
        faults.append(Fault(manifest.root / JOURNAL / METADATA, "is missing or damaged"))
    return faults


def _check_journal(journal: Journal) -> list[Fault]:
    try:
        journal.read()
    except CorruptError as error:
        return [_fault(journal.path, error)]
    return []


def _fault(path: Path, error: CorruptError) -> Fault:
    return Fault(path, str(error).removeprefix(f"{path} "))


def _report(root: Path, steps: int, files: int, faults: list[tuple[int, Fault]]) -> dict[str, Any]:
    entries = []
    for partition, fault in faults:
        lost = [[partition << PARTITION_SHIFT | edge for edge in run] for run in merged(fault.steps)]
        span = [lost[0][0], lost[-1][1]] if lost else None
        entries.append({"file": str(fault.path.relative_to(root)), "problem": fault.problem, "steps": span})
    return {"ok": not faults, "steps": steps, "files": files, "faults": entries}
