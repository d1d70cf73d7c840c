"""The file with the index of episodes. It is only a cache: a journal of one entry, which is never synced."""

import contextlib
from collections.abc import Mapping

import numpy as np

from mmreplay.errors import CorruptError
from mmreplay.kernels.reading.runs import RUN
from mmreplay.storage.format.journal import Entry, Journal, decoding
from mmreplay.storage.format.manifest import JOURNAL, Manifest
from mmreplay.system import disk

Segments = Mapping[str, tuple[np.ndarray, np.ndarray]]  # by its key, each one's runs and their returns


def _journal(manifest: Manifest) -> Journal:
    journal = manifest.journal("episodes")
    journal.path = manifest.root / JOURNAL / "episodes"  # it outlasts a generation
    return journal


def read(manifest: Manifest, width: int) -> tuple[Segments, bool]:
    """The segments, whose returns have `width` numbers, and whether a deletion had split an episode."""
    journal, segments, offset = _journal(manifest), {}, 0
    with contextlib.suppress(CorruptError, OSError), decoding(journal.path):
        (entry,) = journal.read()
        blob = entry.blob.copy()
        for key, count in entry.body["segments"]:
            runs = np.frombuffer(blob, RUN, count, offset)
            returns = np.frombuffer(blob, np.float64, count * width, offset + runs.nbytes)
            segments[key] = runs, returns.reshape(count, width)
            offset += runs.nbytes + returns.nbytes
        return segments, entry.body["has_splits"]
    return {}, False


def write(manifest: Manifest, segments: Segments, has_splits: bool) -> None:
    """The caller holds the lock of the index."""
    journal, counts = _journal(manifest), [(key, len(runs)) for key, (runs, _) in segments.items()]
    blob = [part.ravel().view(np.uint8) for parts in segments.values() for part in parts]
    entry = Entry({"has_splits": has_splits, "segments": counts}, blob, sum(map(len, blob)))
    try:
        journal.stage(entry, whole=True)
        # It is not synced, since a torn cache costs only a reading of the steps.
        disk.rename(disk.unfinished(journal.path), journal.path)
    finally:
        disk.remove(disk.unfinished(journal.path))
