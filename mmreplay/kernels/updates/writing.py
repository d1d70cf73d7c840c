"""Replacing values. Each goes to a free slot, and then its step's pointer moves there."""

from collections.abc import Callable

import numpy as np

from mmreplay.kernels.addresses import Address, Pointer, address, pointer, struct
from mmreplay.kernels.compiling import inline, kernel
from mmreplay.kernels.native import (
    accessor,
    copy_value,
    fence,
    get,
    get_u8,
    get_u32,
    load,
    load_u32,
    put_32,
    release,
)
from mmreplay.kernels.reading.live import LiveSteps, ViewState, view_at
from mmreplay.kernels.reading.steps import is_live
from mmreplay.kernels.tables import FileTable, TableState, file_at, find_file, locate
from mmreplay.layout.columns import Column
from mmreplay.layout.rows import SLOT_MASK, SMALL_BYTES, TURN, TURNS, UNSAVED, UPDATED

POINTERS, SLOTS = range(2)  # the columns of a pool's table


@struct
class PoolState(TableState):
    """The slots of one field."""

    size: int  # of a value
    fresh: int  # the first slot that was never used
    used: int  # the slots that pointers name
    free: Address  # a stack, so that the slot which is taken is still in the cache
    free_count: int
    retired: Address  # slots that no pointer names, but a commit does
    retired_count: int
    room: int  # for how many slots each of those two has memory, and the files have places
    skipped: int


_pool_at = accessor(PoolState)


@inline
def _small_value(value: Address, size: int) -> int:
    if size == 4:
        return load_u32(value)
    bits = 0
    for byte in range(size):
        bits |= get_u8(value, byte) << 8 * byte
    return bits


@inline
def _fill_slot(pool: PoolState, value: Address, old: int) -> int:
    """Copies a value to a free slot, and lets go of the slot in the word `old`. Gives -1 if it cannot."""
    slot = get_u32(pool.free, pool.free_count - 1) if pool.free_count else pool.fresh
    if slot >= pool.room:
        return -1
    target = locate(pool, SLOTS, slot)
    if not target:
        return -1
    fence(True)  # a reader who sees the new bytes must also see that the slot's last pointer has moved
    copy_value(target, value, pool.size)
    if pool.free_count:
        pool.free_count -= 1
    else:
        pool.fresh += 1
    if old & UNSAVED:
        put_32(pool.free, pool.free_count, old & SLOT_MASK)
        pool.free_count += 1
    elif old:
        put_32(pool.retired, pool.retired_count, old & SLOT_MASK)
        pool.retired_count += 1
    else:
        pool.used += 1
    return slot


@kernel
def _write_values(
    view_address: Pointer[ViewState],
    pool_address: Pointer[PoolState],
    ids: Address,
    values: Address,
    done: int,
    count: int,
) -> int:
    """Gives each live step of `ids` its row of `values`, and counts the others but -1 as skipped.

    It writes the pool's files and its struct. It goes from `done` to `count`, and returns how far it got.
    """
    view, pool = view_at(view_address), _pool_at(pool_address)
    for index in range(done, count):
        step = get(ids, index)
        if not is_live(view, step):
            pool.skipped += step != -1
            continue
        word = locate(pool, POINTERS, step)
        if not word:
            return index
        old, value = load(word), values + index * pool.size
        slot = _small_value(value, pool.size) if pool.size <= SMALL_BYTES else _fill_slot(pool, value, old)
        if slot < 0:
            return index
        file_at(find_file(pool, POINTERS, step)).is_changed = 1
        release(word, (old & TURNS) + TURN & TURNS | UPDATED | UNSAVED | slot)
    return count


class Slots:
    """Owns the memory that the kernel works in, for one field and one thread at a time."""

    def __init__(self, columns: list[Column], partitions: int, used: np.ndarray) -> None:
        """`used` has the slots that pointers name."""
        self.table, self.state = FileTable(columns, partitions), PoolState()
        self.table.attach(self.state)
        self.state.size, self.state.used = columns[SLOTS].row_bytes, len(used)
        self.state.fresh = end = int(used.max()) + 1 if len(used) else 0
        self._lists = np.empty((2, 0), np.uint32)
        self.widen(end)
        is_free = np.ones(end, bool)
        is_free[used] = False
        self.set_free(np.flatnonzero(is_free))

    def widen(self, room: int) -> None:
        """Lets the kernel use this many slots."""
        state, lists = self.state, self._lists
        if room > lists.shape[1]:
            lists = np.empty((2, 2 * room), np.uint32)  # it takes memory only as far as it is used
            for row, count in enumerate((state.free_count, state.retired_count)):
                lists[row, :count] = self._lists[row, :count]
        self._lists, state.free, state.retired, state.room = lists, address(lists[0]), address(lists[1]), room

    def set_free(self, slots: np.ndarray) -> None:
        count = self.state.free_count + len(slots)
        self._lists[0, self.state.free_count : count] = slots
        self.state.free_count = count

    def take_retired(self) -> np.ndarray:
        slots, self.state.retired_count = self._lists[1, : self.state.retired_count].copy(), 0
        return slots

    def write(
        self, view: LiveSteps, ids: np.ndarray, values: np.ndarray, make_room: Callable[[], None]
    ) -> int:
        """Returns how many ids were gone. `make_room` must provide a file that it stopped for, or a slot."""
        if values.nbytes != ids.size * self.state.size or not values.flags.c_contiguous:
            raise IndexError("each id must have one value")
        done = self.state.skipped = self.state.stop = 0
        memory = view.pointer, pointer(self.state), address(ids), address(values)
        while (done := _write_values(*memory, done, ids.size)) < ids.size:
            make_room()
        return self.state.skipped
