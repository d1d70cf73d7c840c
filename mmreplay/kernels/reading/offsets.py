"""The steps at given offsets from each row of a batch, for the fields that `windows=` names."""

import numpy as np

from mmreplay.kernels.addresses import Address, Pointer, address
from mmreplay.kernels.compiling import kernel
from mmreplay.kernels.native import get, load_u32, put, put_8
from mmreplay.kernels.reading.limits import LimitsState, floor_of, limits_at
from mmreplay.kernels.reading.live import ViewState, view_at
from mmreplay.kernels.reading.lookups import move
from mmreplay.kernels.reading.selection import Selection
from mmreplay.kernels.reading.steps import row_of
from mmreplay.kernels.reading.windows import PAD, Rule
from mmreplay.layout.rows import TIME


@kernel
def _find_neighbours(
    view_address: Pointer[ViewState], limits_address: Pointer[LimitsState], steps: Address, offsets: Address,
    width: int, found: Address, valid: Address, done: int, count: int,
) -> int:  # fmt: skip
    """For each of `steps`, writes `width` ids to `found`, and to `valid` whether each was not clamped.

    It goes from `done` to `count`, and returns how far it got.
    """
    view = view_at(view_address)
    for index in range(done, count):
        step = get(steps, index)
        row = row_of(view, step)
        if not row:
            return index
        time, floor = load_u32(row + TIME), floor_of(limits_at(limits_address), step)
        for place in range(width):
            # Each move starts where the last one ended, so that no stretch is walked for every offset.
            step, is_exact = move(view, step, row, time + get(offsets, place) - load_u32(row + TIME), floor)
            row = row_of(view, step)
            if view.stop:
                return index
            put(found, index * width + place, step)
            put_8(valid, index * width + place, is_exact)
    return count


class Neighbours(Selection):
    """Windows whose rows lie at given offsets from a step, clamped to its episode."""

    def find(self, steps: Address, count: int, offsets: np.ndarray) -> np.ndarray:
        """Takes `count` live ids, and int64 offsets. Returns which rows were not clamped."""
        width = len(offsets)
        valid = np.empty((count, width), bool)
        self.begin(Rule(PAD, width), count, width)
        memory = steps, address(offsets), width, self.state.origins, address(valid)
        self._view.run(_find_neighbours, count, self._limits.pointer, *memory)
        self.kept, self.state.outcomes = count, self.state.origins
        return valid
