"""Discounted sums of rewards over n-step windows."""

from mmreplay.kernels.addresses import NULL, Address, Arrays, Pointer
from mmreplay.kernels.compiling import inline, inner, kernel
from mmreplay.kernels.native import (
    acquire,
    array_data,
    bits_float,
    get,
    get_f64,
    load,
    load_f32,
    load_f64,
    load_u8,
    prefetch,
    put_f64,
    shift_down,
    store_f32,
)
from mmreplay.kernels.reading.live import ViewState, view_at
from mmreplay.kernels.reading.steps import ask_for_window, row_of, successor
from mmreplay.kernels.tables import DAMAGED, FIELD_BYTES, FieldState, field_at, locate, peek, stop_for
from mmreplay.kernels.updates.reading import is_unchanged, value_address
from mmreplay.layout.rows import FLAGS, NEXT, STEPS, TERMINATED

_FLOAT, _SIGNED = ord("f"), ord("i")
_AHEAD = 8  # windows whose rows are asked for before their turn


@inner
def _half(bits: int) -> float:
    """The value of a float16, which numba lacks."""
    exponent, fraction = bits >> 10 & 31, bits & 1023
    if exponent == 0:
        value = fraction * 2.0**-24
    else:
        value = bits_float((2047 if exponent == 31 else exponent + 1008) << 52 | fraction << 42)
    return float(-value if bits >> 15 else value)


@inner
def _number(at: Address, kind: int, size: int) -> float:
    """Reads a number of numpy's `kind` and `size` as a float64."""
    if kind == _FLOAT and size >= 4:
        return float(load_f32(at) if size == 4 else load_f64(at))
    if size == 8:
        return float(load(at)) if kind == _SIGNED else shift_down(load(at), 11) * 2048.0 + (load(at) & 2047)
    bits = 0
    for byte in range(size):
        bits |= load_u8(at + byte) << 8 * byte
    if kind == _FLOAT:
        return _half(bits)
    return float(bits << 64 - 8 * size >> 64 - 8 * size if kind == _SIGNED else bits)


@inline
def _field_in(view: ViewState, column: int) -> FieldState:
    number = 0
    while field_at(view.fields + number * FIELD_BYTES).column != column:
        number += 1
    return field_at(view.fields + number * FIELD_BYTES)


@kernel
def find_returns(
    view_address: Pointer[ViewState], column: int, kind: int, size: int, width: int, gamma: float,
    origins: Address, counts: Address, sums: Address, done: int, count: int,
) -> int:  # fmt: skip
    """Writes `width` float64 to `sums` for each window: the discounted sum of its rewards.

    A window has `counts` steps from its id in `origins`. The rewards lie in `column`, as numbers of numpy's
    `kind` and `size`. It goes from `done` to `count`, and returns how far it got.
    """
    view = view_at(view_address)
    field, index = _field_in(view, column), done
    while index < count:
        if index + 2 * _AHEAD < count and get(counts, index + 2 * _AHEAD) > 1:
            prefetch(peek(view, STEPS, get(origins, index + 2 * _AHEAD)))
        if index + _AHEAD < count and get(counts, index + _AHEAD) > 1:
            ask_for_window(view, STEPS, get(origins, index + _AHEAD), 1, get(counts, index + _AHEAD))
            ask_for_window(view, column, get(origins, index + _AHEAD), 0, get(counts, index + _AHEAD))
        step, weight, is_whole = get(origins, index), 1.0, True
        row = row_of(view, step) if get(counts, index) > 1 else NULL
        for position in range(get(counts, index)):
            if position:
                step, row = successor(view, step, row) if row else (-1, NULL)
                weight *= gamma
            pointer = locate(view, field.pointers, step) if field.pointers and step >= 0 else NULL
            word = acquire(pointer) if pointer else 0
            if word:
                reward = value_address(view, field, pointer, word)
            else:
                reward = locate(view, column, step) if step >= 0 else NULL
            if view.stop or not reward:
                stop_for(view, DAMAGED, NEXT, get(origins, index))  # unless there is a stop already
                return index
            for item in range(width):
                term = weight * _number(reward + item * size, kind, size)
                put_f64(
                    sums,
                    index * width + item,
                    get_f64(sums, index * width + item) + term if position else term,
                )
            is_whole &= not word or is_unchanged(pointer, word)
        index += is_whole  # or else a reward was updated while it was read, and the window is summed again
    return count


@kernel
def find_discounts(
    view_address: Pointer[ViewState],
    gamma: float,
    outcomes: Address,
    counts: Address,
    arrays: Arrays,
    done: int,
    count: int,
) -> int:
    """Writes each window's float32 to the first array: gamma ** its count, or 0 if it terminated.

    It reads `outcomes` and `counts` from `done` to `count`, and returns how far it got.
    """
    for index in range(done, count):
        prefetch(peek(view_at(view_address), STEPS, get(outcomes, min(index + 2 * _AHEAD, count - 1))))
        row = locate(view_at(view_address), STEPS, get(outcomes, index))
        if not row:
            return index
        discount = 0.0 if load_u8(row + FLAGS) & TERMINATED else gamma ** get(counts, index)
        store_f32(array_data(arrays, 0) + 4 * index, discount)
    return count
