"""What the gather kernel is to fill. Each item stands for one array of a batch, or for two."""

from mmreplay.kernels.addresses import CFunction, Pointer, Struct, struct, structs
from mmreplay.kernels.native import accessor

MOST_TILE = 256  # the rows that are worked on together
MOST_ITEMS = 32  # in one run of the kernel, which begins its tile again for each file that must be mapped

# Stored fields. The first four have one row to copy; STACKED ones are put together or decoded.
OF_ORIGIN, OF_OUTCOME, REFERENCED, NEXT_REFERENCED, STACKED = range(5)
# Fields that are worked out from the rows of `steps`.
ID, EPISODE, STREAM, TIME = range(5, 9)  # int64
VALID, IS_FIRST, WAS_CUT, IS_CUT, HAS_OBS, IS_LAST_ROW, FLAG = range(9, 16)  # bool
RETURN, DISCOUNT = 16, 17  # of an n-step window

# The passes over a tile. The first finds the rows of the values, and the next three each ask for all that is
# one link further on: a lease, a file's index or its frames, and a block.
FINDING, LEASES, FILES, BLOCKS, COPYING = range(5)


@struct
class ItemState(Struct):
    kind: int
    field: int  # its number, or for FLAG the bit
    size: int  # of a row of its arrays
    out: int  # the array's position in the batch's tuple, or -1
    next_out: int  # likewise for the `next_obs` of a STACKED field, which shares its decoding
    work: CFunction  # the routine that makes a pass over it


item_at = accessor(ItemState)


class Items:
    def __init__(self, items: list[tuple[int, ...]]) -> None:
        """Takes the members of each `ItemState` but the last. The `Gatherer` sets that on first use."""
        self.array, first = structs(ItemState, len(items))
        self.array[:], self.has_routines = [(*item, 0) for item in items], False
        # Even without an item it runs once, since it may have to check the windows.
        self.runs: list[tuple[Pointer[ItemState], int]] = [
            (first + start * ItemState.dtype.itemsize, min(MOST_ITEMS, len(items) - start))
            for start in range(0, max(1, len(items)), MOST_ITEMS)
        ]
