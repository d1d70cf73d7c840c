"""Steps on their way to a shard, packed without repeats."""

from collections.abc import Sequence

import numpy as np

from mmreplay.kernels.adding.appender import Rows
from mmreplay.layout.columns import Layout
from mmreplay.ray._wire import Stacks, cut, is_worth_pooling, join, pooled
from mmreplay.sampling.memory import BatchMemory


def pack(rows: Rows, layout: Layout) -> list[bytes]:
    """A copy in which large observations have each frame once."""
    arrays, fields = list(rows.arrays), len(layout.placements)
    for number, placement in enumerate(layout.placements):
        if is_worth_pooling(placement):
            both = slice(number, None, fields)  # `obs`, and `next_obs` if it is given
            arrays[both] = pooled(placement, arrays[both], rows.streams)
    dense = tuple(a if isinstance(a, Stacks) else np.ascontiguousarray(a) for a in arrays)
    priorities = None if rows.priorities is None else rows.priorities.copy()
    return cut(Rows(dense, rows.flags.copy(), rows.streams.copy(), priorities))


def unpack(pieces: Sequence[bytes], memory: BatchMemory) -> Rows:
    """Pooled fields come back as bytes, which is all that the writer sees of them."""
    rows: Rows = join(pieces)
    return Rows(tuple(a.as_bytes(memory) if isinstance(a, Stacks) else a for a in rows.arrays), *rows[1:])
