"""`mmreplay.verify`."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mmreplay.errors import CorruptError
from mmreplay.layout.rows import PARTITION_SHIFT
from mmreplay.maintenance import repair as repairs
from mmreplay.schema.arguments import local_path
from mmreplay.storage.format import commits
from mmreplay.storage.format.manifest import METADATA, Manifest
from mmreplay.storage.ranges import merged
from mmreplay.storage.recovery.damage import Examination, Fault, check_shared_files
from mmreplay.storage.updates.damage import update_faults

Progress = Callable[[int, int], None]


class Counter:
    """Tells a caller's `progress(done, total)` of each file."""

    def __init__(self, progress: Progress | None, total: int) -> None:
        self._progress, self._total, self._done = progress, total, 0

    def advance(self) -> None:
        self._done += 1
        if self._progress is not None:
            self._progress(min(self._done, self._total), self._total)


def verify(
    path: str | os.PathLike[str],
    *,
    repair: bool = False,
    decode: bool = True,
    progress: Progress | None = None,
) -> dict[str, Any]:
    """Checks every committed byte and link, even beside a live writer. Damage is reported, not raised.

    Args:
        path: The folder of a store or a checkpoint.
        repair: Make a store whole again, keeping every intact step under its id.
        decode: Also decode imported video, if PyAV is installed, to find packets that came damaged. That
            takes far longer than the checksums.
        progress: Called as `progress(done, total)`, in files and stretches of video.

    Returns:
        A dict with `ok`, `steps`, `files` and `faults`, each of which has `file`, `problem` and `steps`.
        After a repair also `lost`, `notes` and `set_aside`.

    Raises:
        FileNotFoundError: There is no such store.
        LockedError: With `repair`, an open handle has added steps, saved priorities or updated values.
    """
    root = local_path(path).resolve()
    if not repair:
        return _check(root, decode, progress)
    done = repairs.repair(root, decode)
    report = _check(root, False, progress)  # the repair has decoded all that it kept
    return {
        **report,
        "faults": _described(root, done.faults) + report["faults"],
        "lost": [list(ids) for ids in done.lost],
        "set_aside": done.set_aside and str(done.set_aside.relative_to(root)),
        "notes": done.notes,
    }


def _check(root: Path, decodes: bool, progress: Progress | None) -> dict[str, Any]:
    """Starts again if another handle replaces the manifest, as one that has updated does on closing."""
    while True:
        try:
            manifest = Manifest.read(root)
        except CorruptError as error:
            faults = [(0, Fault.of(root / METADATA, error))]
            return {"ok": False, "steps": 0, "files": 1, "faults": _described(root, faults)}
        try:
            report = _check_generation(manifest, decodes, progress)
            if report["ok"] or Manifest.read(root).encode() == manifest.encode():
                return report
        except (CorruptError, FileNotFoundError):
            if Manifest.read(root).encode() == manifest.encode():
                raise


def _check_generation(manifest: Manifest, decodes: bool, progress: Progress | None) -> dict[str, Any]:
    examinations, last, steps, root = {}, [], 0, manifest.root
    faults = [(0, fault) for fault in check_shared_files(manifest)]
    for partition in manifest.partitions:
        journal = manifest.journal("commits", partition)
        try:
            commit = commits.read(journal, manifest.layout)
            examinations[partition] = Examination(manifest, partition, commit)
        except CorruptError as error:
            faults.append((partition, Fault.of(journal.path, error)))
            continue
        last.append(commit)
        steps += sum(high - low for low, high in commit.live)
    if manifest.updated and len(last) == len(manifest.partitions):
        faults += update_faults(manifest, last)
    files = sum(len(examination.chunks) for examination in examinations.values())
    stretches = sum(len(examination.stretches) for examination in examinations.values())
    counter = Counter(progress, files + decodes * stretches)
    for partition, examination in examinations.items():
        found = examination.faults(counter.advance)
        found += examination.video_faults(found, counter.advance) if decodes else []
        faults += [(partition, fault) for fault in found]
    return {"ok": not faults, "steps": steps, "files": files, "faults": _described(root, faults)}


def _described(root: Path, faults: list[tuple[int, Fault]]) -> list[dict[str, Any]]:
    """Faults, each given with its partition, as the report lists them."""
    described = []
    for partition, fault in faults:
        lost = [[partition << PARTITION_SHIFT | edge for edge in run] for run in merged(fault.steps)]
        span = [lost[0][0], lost[-1][1]] if lost else None
        described.append({"file": str(fault.path.relative_to(root)), "problem": fault.problem, "steps": span})
    return described
