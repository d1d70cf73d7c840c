"""A store's fields with their spaces, for showing them to people."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from mmreplay.layout.columns import Layout
from mmreplay.schema import spaces, trees
from mmreplay.schema.fields import Field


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


def leaves_of(layout: Layout) -> list[Leaf]:
    built = dict(trees.items({group: spaces.build(space) for group, space in layout.schema.spaces.items()}))
    stacks = {placement.field.path: placement.geometry.stack for placement in layout.placements}
    return [
        Leaf(field.path, field.dtype, field.shape, field.is_text, built[field.path], stacks[field.path])
        for field in layout.schema.fields
    ]
