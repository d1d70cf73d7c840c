"""Discounted sums of rewards over n-step windows."""

import math

import numpy as np

from mmreplay.sampling.steps import successor
from mmreplay.sampling.windows import Selection
from mmreplay.storage.chunks import DAMAGED, locate, report
from mmreplay.storage.compiling import inner, kernel
from mmreplay.storage.layout import FLAGS, NEXT, STEPS, TERMINATED, Placement
from mmreplay.storage.native import (
    address,
    array_data,
    bits_float,
    get,
    get_f64,
    load,
    load_f32,
    load_f64,
    load_u8,
    put_f64,
    shift_down,
    store_f32,
)
from mmreplay.storage.view import View, view_at

_FLOAT, _SIGNED = ord("f"), ord("i")


@inner
def _half(bits: int) -> float:
    exponent, fraction = bits >> 10 & 31, bits & 1023
    if exponent == 0:
        value = fraction * 2.0**-24
    else:
        value = bits_float((2047 if exponent == 31 else exponent + 1008) << 52 | fraction << 42)
    return float(-value if bits >> 15 else value)


@inner
def _number(at: int, kind: int, size: int) -> float:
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


@kernel
def _sum_rewards(
    view_address: int, column: int, kind: int, size: int, width: int, gamma: float,
    heads: int, counts: int, sums: int, done: int, count: int,
) -> int:  # fmt: skip
    view = view_at(view_address)
    for index in range(done, count):
        step, weight = get(heads, index), 1.0
        for position in range(get(counts, index)):
            if position:
                step, weight = successor(view, step)[0], weight * gamma
            reward = locate(view, column, step) if step >= 0 else 0
            if view.fault or not reward:
                report(view, DAMAGED, NEXT, get(heads, index))  # unless there is a fault already
                return index
            for item in range(width):
                term = weight * _number(reward + item * size, kind, size)
                put_f64(
                    sums,
                    index * width + item,
                    get_f64(sums, index * width + item) + term if position else term,
                )
    return count


def sum_rewards(view: View, placement: Placement, windows: Selection, gamma: float, out: np.ndarray) -> None:
    dtype, width = placement.field.dtype, math.prod(placement.field.shape)
    sums, source = np.empty(out.shape), (placement.column, ord(dtype.kind), dtype.itemsize, width, gamma)
    view.run(_sum_rewards, windows.kept, *source, windows.heads, windows.counts, address(sums))
    out[...] = sums


@kernel
def _discounts(
    view_address: int, gamma: float, tails: int, counts: int, arrays: int, done: int, count: int
) -> int:
    for index in range(done, count):
        row = locate(view_at(view_address), STEPS, get(tails, index))
        if not row:
            return index
        discount = 0.0 if load_u8(row + FLAGS) & TERMINATED else gamma ** get(counts, index)
        store_f32(array_data(arrays, 0) + 4 * index, discount)
    return count


def discounts(view: View, windows: Selection, gamma: float, out: np.ndarray) -> None:
    arrays = (out,)
    view.run(_discounts, windows.kept, gamma, windows.tails, windows.counts, id(arrays))
