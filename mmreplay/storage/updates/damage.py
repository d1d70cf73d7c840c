"""Checks the committed updates against their checksums, even while their owner goes on."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from mmreplay.errors import CorruptError
from mmreplay.storage.format.commits import Commit
from mmreplay.storage.format.manifest import Manifest
from mmreplay.storage.ranges import covering, within
from mmreplay.storage.reading.files import ADVICE
from mmreplay.storage.recovery.damage import Fault
from mmreplay.storage.updates.files import UpdateFiles
from mmreplay.storage.updates.saved import Patch, Saved


def update_faults(manifest: Manifest, commits: Sequence[Commit]) -> list[tuple[int, Fault]]:
    """Those of the journal and of the values of these commits' steps, each with its partition."""
    try:
        return find_faults(manifest, commits, lambda: Saved(manifest, commits, [c.head.end for c in commits]))
    except CorruptError as error:
        return [(0, Fault.of(manifest.journal("updates").path, error))]


def find_faults(
    manifest: Manifest, commits: Sequence[Commit], load: Callable[[], Saved]
) -> list[tuple[int, Fault]]:
    """Each with its partition. `load` reads the journal, and may raise CorruptError."""
    saved, rows = load(), manifest.layout.step_rows
    files = {field: UpdateFiles(manifest, field) for field in manifest.updated}
    suspects = [
        (patch, *found)
        for patch in (saved.merged(place) for place in saved.places if place.field in files)
        for found in _mismatches(files[patch.place.field], patch)
    ]
    # A slot is used again only after a commit has dropped it. So a pointer that is still listed is damaged.
    saved, faults = load() if suspects else saved, []
    for patch, path, problem, indices in suspects:
        place, now = patch.place, saved.merged(patch.place)
        listed, positions = np.full((2, rows), -1), patch.positions()[indices]
        listed[:, now.positions()] = now.slots, now.sums
        is_listed = (listed[:, positions] == [patch.slots[indices], patch.sums[indices]]).all(axis=0)
        steps, commit = place.chunk * rows + positions[is_listed], commits[place.partition]
        if len(steps := steps[(steps >= commit.head.first) & ~within(steps, commit.holes)]):
            faults.append((place.partition, Fault(path, problem, steps=covering(steps))))
    return faults


def _mismatches(files: UpdateFiles, patch: Patch) -> Iterator[tuple[Path, str, np.ndarray]]:
    """Each file with bad values, its problem, and where those values are in the patch."""
    for chunk, indices in files.by_chunk(patch.slots) if files.has_slots else ():
        path = files.slots_path(chunk)
        try:
            if len(bad := indices[files.sums(patch.slots[indices]) != patch.sums[indices]]):
                yield path, "fails its checksums", bad
        except CorruptError as error:
            yield path, Fault.of(path, error).problem, indices


def check(manifest: Manifest, commits: Sequence[Commit], load: Callable[[], Saved]) -> None:
    """Raises CorruptError for the first fault."""
    for _, fault in find_faults(manifest, commits, load):
        raise CorruptError(f"{fault.path} {fault.problem}; {ADVICE}")
