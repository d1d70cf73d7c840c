"""A buffer's fields with their spaces, and ways to read them in bounded memory beside a live writer."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mmreplay.buffer import ReplayBuffer, engine_of
from mmreplay.buffer.episodes import surviving
from mmreplay.errors import SchemaError
from mmreplay.schema import trees
from mmreplay.schema.fields import Field
from mmreplay.schema.trees import Batch

PIECE_BYTES = 1 << 22
_MOST_ROWS = 1 << 15


@dataclass(frozen=True)
class Leaf(Field):
    space: Any = None
    stack: int = 1

    def bounds(self) -> tuple[Any, Any]:
        """The least and the greatest value that the space allows. Text has none."""
        space = self.space
        if hasattr(space, "low"):
            return space.low, space.high
        if hasattr(space, "start"):
            return space.start, space.start + ((space.nvec if hasattr(space, "nvec") else space.n) - 1)
        return 0, 1

    def element(self, index: int) -> str:
        """The name of one number in the flattened field."""
        place = ", ".join(str(int(i)) for i in np.unravel_index(index, self.shape))
        return f"{self.name}[{place}]" if self.shape else self.name


def leaves(buffer: ReplayBuffer, group: str | None = None) -> list[Leaf]:
    if not isinstance(buffer, ReplayBuffer):
        raise SchemaError(f"expected a buffer from mmreplay.open, not {type(buffer).__name__}")
    groups = {"obs": buffer.observation_space, "action": buffer.action_space, "reward": buffer.reward_space}
    spaces = dict(trees.items({**groups, "extras": buffer.extras}))
    stacks = {p.field.path: p.geometry.stack for p in engine_of(buffer).manifest.layout.placements}
    return [
        Leaf(field.path, field.dtype, field.shape, field.is_text, spaces[field.path], stacks[field.path])
        for field in engine_of(buffer).manifest.layout.schema.fields
        if group in (None, field.group)
    ]


def _rows(chosen: Sequence[Leaf]) -> int:
    return max(1, min(_MOST_ROWS, PIECE_BYTES // (1 + sum(leaf.size for leaf in chosen))))


def scan(buffer: ReplayBuffer, chosen: Sequence[Leaf], *others: str) -> Iterator[Batch]:
    """Every live step, in order."""
    return buffer.epoch(_rows(chosen), shuffle=False, fields=(*(leaf.path for leaf in chosen), *others))


def fetch(buffer: ReplayBuffer, ids: np.ndarray, chosen: Sequence[Leaf], *fields: Any) -> Iterator[Batch]:
    """The `fields` of those steps that are still live, in pieces that suit the size of `chosen`."""
    rows = _rows(chosen)
    for start in range(0, len(ids), rows):
        yield from surviving(lambda some: buffer.get(some, fields=fields), ids[start : start + rows])
