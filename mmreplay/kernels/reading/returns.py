"""Discounted sums of rewards over n-step windows."""

import math

import numpy as np

from mmreplay.kernels.addresses import NULL, Address, Pointer, address
from mmreplay.kernels.compiling import Routine, inline, inner, kernel
from mmreplay.kernels.native import (
    acquire,
    bits_float,
    copy_bytes,
    float_bits,
    get,
    get_address,
    get_f64,
    load,
    load_f32,
    load_f64,
    load_u8,
    put_f64,
    shift_down,
    store_8,
    store_f32,
)
from mmreplay.kernels.reading.ahead import locate_all
from mmreplay.kernels.reading.frames import WorkspaceState, workspace_at
from mmreplay.kernels.reading.items import BLOCKS, COPYING, DISCOUNT, MOST_TILE, ItemState, item_at
from mmreplay.kernels.reading.live import LiveSteps, ViewState, view_at
from mmreplay.kernels.reading.steps import ask_for_window, successor
from mmreplay.kernels.tables import DAMAGED, FIELD_BYTES, FieldState, field_at, locate, stop_for
from mmreplay.kernels.updates.reading import is_unchanged, value_address
from mmreplay.layout.columns import Placement
from mmreplay.layout.rows import FLAGS, NEXT, TERMINATED

_FLOAT, _SIGNED = ord("f"), ord("i")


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
def _half_bits(value: float) -> int:
    """The float16 that is nearest to a value."""
    sign = shift_down(float_bits(value), 63) << 15
    if not abs(value) < 65520.0:
        return sign | (0x7C00 if value == value else 0x7E00)
    exponent = max(-14, (float_bits(value) >> 52 & 2047) - 1023)
    # Adding a power of two this large rounds the rest away, and leaves the fraction in the low bits.
    return sign | (exponent + 14 << 10) + (float_bits(abs(value) + bits_float(exponent + 1065 << 52)) & 4095)


@inline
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
def _sum_window(
    view: ViewState,
    field: FieldState,
    first: int,
    first_row: Address,
    count: int,
    gamma: float,
    sums: Address,
) -> int:
    """Writes the discounted sum of `count` steps' rewards to `sums`, and returns how many float64 that is."""
    size, is_whole = field.number_bytes, False
    width = 1 if field.size == size else field.size // size
    while not is_whole:  # a reward was updated while it was read
        step, row, weight, is_whole = first, first_row, 1.0, True
        for position in range(count):
            if position:
                step, row = successor(view, step, row)
                weight *= gamma
            pointer = locate(view, field.pointers, step) if field.pointers and step >= 0 else NULL
            word = acquire(pointer) if pointer else 0
            if word:
                reward = value_address(view, field, pointer, word)
            else:
                reward = locate(view, field.column, step) if step >= 0 else NULL
            if view.stop or not reward:
                stop_for(view, DAMAGED, NEXT, first)  # unless there is a stop already
                return 0
            for item in range(width):
                term = weight * _number(reward + item * size, field.number_kind, size)
                put_f64(sums, item, get_f64(sums, item) + term if position else term)
            is_whole &= not word or is_unchanged(pointer, word)
    return width


@inline
def _store_sums(field: FieldState, sums: Address, width: int, out: Address) -> None:
    """Floats keep their dtype, and the sums of other numbers are float64."""
    if field.number_kind != _FLOAT or field.number_bytes == 8:
        copy_bytes(out, sums, 8 * width)
        return
    for item in range(width):
        if field.number_bytes == 4:
            store_f32(out + 4 * item, get_f64(sums, item))
        else:
            store_8(out + 2 * item, _half_bits(get_f64(sums, item)))
            store_8(out + 2 * item + 1, _half_bits(get_f64(sums, item)) >> 8)


@inline
def _sum_floats(workspace: WorkspaceState, rewards: Address, out: Address) -> None:
    """`_sum_window` for a whole tile of the usual rewards, single float32, whose addresses are known."""
    counts, walk, gamma = workspace.counts, workspace.walk, workspace.gamma
    for index in range(workspace.count):
        total, weight = load_f32(get_address(rewards, index * walk)), 1.0
        for position in range(index * walk + 1, index * walk + get(counts, index)):
            weight *= gamma
            total += weight * load_f32(get_address(rewards, position))
        store_f32(out + 4 * index, total)


@inline
def _store_discounts(workspace: WorkspaceState, out: Address) -> None:
    """gamma ** count, or 0 if the window terminated."""
    known_count, discount = 0, 1.0
    for index in range(workspace.count):
        if get(workspace.counts, index) != known_count:
            known_count = get(workspace.counts, index)
            discount = workspace.gamma**known_count
        has_ended = load_u8(get_address(workspace.rows, MOST_TILE + index) + FLAGS) & TERMINATED
        store_f32(out + 4 * index, 0.0 if has_ended else discount)


@Routine
def gather_returns(
    workspace_address: Pointer[WorkspaceState], item_address: Pointer[ItemState], depth: int,
    rewards: Address, out: Address,
) -> int:  # fmt: skip
    """The gather kernel's routine for a RETURN and for DISCOUNT."""
    workspace, item = workspace_at(workspace_address), item_at(item_address)
    view = view_at(workspace.own_view)
    field = field_at(view.fields + item.field * FIELD_BYTES)
    is_usual = field.number_kind == _FLOAT and field.size == field.number_bytes == 4
    if item.kind == DISCOUNT:
        if depth == COPYING:
            _store_discounts(workspace, out)
    elif workspace.walk and is_usual and not field.pointers:
        if depth == BLOCKS:
            locate_all(view, field.column, workspace.walked, workspace.count * workspace.walk, rewards)
        elif depth == COPYING:
            _sum_floats(workspace, rewards, out)
    elif depth >= BLOCKS:
        for index in range(workspace.count):
            step, count = get(workspace.origins, index), get(workspace.counts, index)
            if depth == BLOCKS:
                ask_for_window(view, field.column, step, 0, count)
            elif not view.stop:
                row = get_address(workspace.rows, index)
                width = _sum_window(view, field, step, row, count, workspace.gamma, workspace.sums)
                _store_sums(field, workspace.sums, width, out + index * item.size)
    return 0


@kernel
def _read_rewards(
    view_address: Pointer[ViewState], column: int, ids: Address, values: Address, done: int, count: int
) -> int:
    """Writes the reward in `column` of each of `ids` to `values`, as float64. Returns how far it got."""
    view, at = view_at(view_address), view_at(view_address).fields
    while field_at(at).column != column:
        at += FIELD_BYTES
    size = 8 * (field_at(at).size // field_at(at).number_bytes)
    for index in range(done, count):
        _sum_window(view, field_at(at), get(ids, index), NULL, 1, 1.0, values + index * size)
        if view.stop:
            return index
    return count


def rewards_of(view: LiveSteps, placement: Placement, ids: np.ndarray) -> np.ndarray:
    """A row of float64 for each of C-ordered live ids, from one field of the reward."""
    values = np.empty((len(ids), math.prod(placement.field.shape)))
    view.run(_read_rewards, len(ids), placement.column, address(ids), address(values))
    return values
