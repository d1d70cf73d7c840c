"""MushroomRL's datasets: those that an agent adds, and the one that a memory shows of itself."""

from typing import Any

import numpy as np

from mmreplay.buffer.values import convert
from mmreplay.compat._column import Column
from mmreplay.compat._ring import Ring
from mmreplay.compat.mushroom._backend import Backend, Shape, take
from mmreplay.errors import SchemaError
from mmreplay.schema.trees import Batch

POLICY = ("policy_state", "policy_next_state")
_FIELDS = {
    "state": "obs",
    "action": "action",
    "reward": "reward",
    "next_state": "next_obs",
    "absorbing": "terminated",
    "last": "is_last",
}
_BOOL = np.dtype(bool)


def store(ring: Ring, dataset: Any, shapes: dict[str, Shape]) -> None:
    """Adds a dataset, or a list of 6-tuples. `shapes` has the shape of a row for each column to keep."""
    is_stateful = POLICY[0] in shapes
    if is_stateful and not getattr(dataset, "is_stateful", False):
        raise AssertionError("the memory stores the policy's state, but the dataset has none")
    if not (count := len(dataset)):
        return
    if hasattr(dataset, "state"):
        columns = [getattr(dataset, name) for name in shapes]
    elif any(not hasattr(row, "__len__") or len(row) != len(_FIELDS) for row in dataset):
        raise SchemaError(f"each row of a dataset must be ({', '.join(_FIELDS)})")
    else:
        columns = dataset[0] if count == 1 else list(zip(*dataset, strict=True))
    rows = () if count == 1 else (count,)
    state, action, reward, next_state, absorbing, last, *policy = [
        take(name, column, rows + shape)
        for (name, shape), column in zip(shapes.items(), columns, strict=True)
    ]
    absorbing, last = convert("absorbing", absorbing, _BOOL, rows), convert("last", last, _BOOL, rows)
    step, extras = (state, action, reward, next_state), dict(zip(POLICY, policy, strict=False))
    if rows:
        ring.extend(*step, absorbing, last & ~absorbing, extras=extras or None, is_last=last)
        return
    # Agents add a row at a time, which the store does fastest if it may work out `is_last` by itself.
    ended, absorbed = bool(last), bool(absorbing)
    is_last = False if absorbed and not ended else None
    ring.add_one(*step, absorbed, ended and not absorbed, extras=extras or None, is_last=is_last)


def read(ring: Ring, ids: np.ndarray, fields: tuple[str, ...]) -> Batch:
    """Rows in which `is_last` also ends each episode that a resume interrupted, as a truncation."""
    rows = ring.buffer.get(ids, fields=fields)
    if ring.breaks and "is_last" in fields:
        rows["is_last"] |= ring.is_interrupted(ids)
    return rows


class Stored:
    """The filled slots of a memory, in the order of the ring. Columns are read when they are indexed."""

    def __init__(self, ring: Ring, backend: Backend) -> None:
        self._ring, self._backend = ring, backend
        self.is_stateful = POLICY[0] in ring.buffer.extras

    def __len__(self) -> int:
        return self._ring.size

    def __getattr__(self, name: str) -> Column:
        if name not in _FIELDS and not (name in POLICY and self.is_stateful):
            raise AttributeError(f"the memory has no column {name!r}")
        narrow = self._backend.narrow
        return Column(self._ring, ("slot",), lambda ids: narrow(self._read(name, ids)), len(self))

    def _read(self, name: str, ids: np.ndarray) -> np.ndarray:
        if name in POLICY:
            return self._ring.read(("extras", name), ids)
        return read(self._ring, ids, (_FIELDS[name],))[_FIELDS[name]]
