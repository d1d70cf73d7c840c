"""A storage's `dumps` and `state_dict` are copies of its store, with frames compressed as they are there."""

import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from mmreplay.compat import _snapshots
from mmreplay.compat._leaves import Table

_BYTES_AT_ONCE = 1 << 25


def dump(table: Table, target: Path) -> None:
    """The previous dump goes only once the new one is whole."""
    fresh, stale = target.with_suffix(".new"), target.with_suffix(".old")
    shutil.rmtree(fresh, ignore_errors=True)
    _snapshots.copy(table.ring.buffer, fresh)
    if target.exists():
        shutil.rmtree(stale, ignore_errors=True)
        target.rename(stale)
    fresh.rename(target)
    shutil.rmtree(stale, ignore_errors=True)


def find_dump(target: Path) -> Path:
    """A kill between the two renames leaves only the previous one."""
    return target if target.exists() else target.with_suffix(".old")


def replay(source: Table, target: Table) -> None:
    """Gives `target` the same rows in the same slots, and the same cursor."""
    numbers = {leaf.keys: number for number, leaf in enumerate(source.leaves)}
    target.ring.clear()
    for ids in _in_order_of_writing(source):
        arrays = source.read(ids)
        target.add([arrays[numbers[leaf.keys]] for leaf in target.leaves])
    target.ring.flush()


def _in_order_of_writing(table: Table) -> Iterator[np.ndarray]:
    ring = table.ring
    # Slots fill from 0, so those before a full ring's cursor are written twice to bring the cursor there.
    slots = np.arange(ring.size + (ring.cursor if ring.size == ring.slots else 0)) % ring.slots
    row = sum(array.nbytes for array in table.read(ring.ids(slots[:1]))) * ring.envs
    step = max(1, _BYTES_AT_ONCE // max(row, 1))
    for start in range(0, len(slots), step):
        yield ring.ids(slots[start : start + step, None], np.arange(ring.envs)).reshape(-1)
