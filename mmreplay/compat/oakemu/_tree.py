"""OakEmu's sum tree of masses."""

from typing import Any

import numpy as np

from mmreplay.buffer.values import convert
from mmreplay.errors import NotEnoughData, SchemaError
from mmreplay.schema.arguments import as_array, integers, whole

_FLOAT64 = np.dtype(np.float64)


class SlotError(SchemaError, IndexError):
    """An index names no slot, or an empty one."""


def checked_slots(indices: Any, capacity: int) -> np.ndarray:
    slots = integers("indices", indices)
    if slots.size and slots.view(np.uint64).max() >= capacity:  # negative ones are huge this way
        unfit = slots[(slots < 0) | (slots >= capacity)][0]
        raise SlotError(f"indices must be from 0 to {capacity - 1}, not {unfit}")
    return slots


def amounts(name: str, values: Any, shape: tuple[int, ...] | None = None) -> np.ndarray:
    array = as_array(name, values)
    array = convert(name, array, _FLOAT64, shape if array.ndim and shape is not None else array.shape)
    if not (np.isfinite(array) & (array >= 0)).all():
        raise SchemaError(f"{name} must be finite and not negative")
    return array if shape is None else np.broadcast_to(array, shape)


class SumTree:
    """A mass for each of `capacity` slots, at first 0. Every method takes one value or an array of them."""

    def __init__(self, capacity: int) -> None:
        self.capacity = whole("capacity", capacity, 1)
        self._depth = (self.capacity - 1).bit_length()
        self._nodes = np.zeros(2 << self._depth)  # node n is the sum of 2n and 2n + 1

    def __len__(self) -> int:
        return self.capacity

    @property
    def total(self) -> float:
        """The sum of all masses."""
        return float(self._nodes[1])

    def __getitem__(self, indices: Any) -> Any:
        return self._nodes[checked_slots(indices, self.capacity) + (1 << self._depth)]

    def update(self, indices: Any, masses: Any) -> None:
        """Sets masses. The last of duplicates wins."""
        slots = checked_slots(indices, self.capacity)
        values = amounts("masses", masses, slots.shape).ravel()[::-1]
        nodes, last = np.unique(slots.ravel()[::-1] + (1 << self._depth), return_index=True)
        self._nodes[nodes] = values[last]
        for _ in range(self._depth):  # summed afresh, so that the tree cannot drift
            nodes = nodes >> 1
            self._nodes[nodes] = self._nodes[2 * nodes] + self._nodes[2 * nodes + 1]

    def find(self, targets: Any) -> Any:
        """The first slot whose cumulative mass exceeds the target. From `total` on, the last with a mass."""
        rest = amounts("targets", targets)
        if not self.total:
            raise NotEnoughData("the tree holds no mass")
        nodes = np.ones(rest.shape, np.int64)
        for _ in range(self._depth):
            left = self._nodes[2 * nodes]
            is_right = (rest >= left) & (self._nodes[2 * nodes + 1] > 0)
            nodes, rest = 2 * nodes + is_right, rest - left * is_right
        return nodes - (1 << self._depth)
