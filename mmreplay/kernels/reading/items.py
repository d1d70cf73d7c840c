"""What the gather kernel is to fill. Each item stands for one array of a batch, or for two."""

from mmreplay.kernels.addresses import Struct, struct, structs

MOST_TILE = 256  # the rows that are worked on together
MOST_ITEMS = 32  # in one run of the kernel, which begins its tile again for each file that must be mapped

# Stored fields. The first four have one row to copy; STACKED ones are put together or decoded.
OF_ORIGIN, OF_OUTCOME, REFERENCED, NEXT_REFERENCED, STACKED = range(5)
# Fields that are worked out from the rows of `steps`.
ID, EPISODE, STREAM, TIME = range(5, 9)  # int64
VALID, IS_FIRST, WAS_CUT, IS_CUT, HAS_OBS, IS_LAST_ROW, FLAG = range(9, 16)  # bool


@struct
class ItemState(Struct):
    kind: int
    field: int  # its number, or for FLAG the bit
    out: int  # the array's position in the batch's tuple, or -1
    next_out: int  # likewise for the `next_obs` of a STACKED field, which shares its decoding


class Items:
    def __init__(self, items: list[tuple[int, ...]]) -> None:
        self._array, first = structs(ItemState, len(items))
        self._array[:] = items
        self.runs = [
            (first + start * ItemState.dtype.itemsize, min(MOST_ITEMS, len(items) - start))
            for start in range(0, len(items), MOST_ITEMS)
        ]
