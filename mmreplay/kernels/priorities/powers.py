"""Raises priorities to a power, in loops that LLVM vectorises. The `pow` of libm takes one at a time."""

import math

import numpy as np

from mmreplay.kernels.addresses import Address
from mmreplay.kernels.compiling import inline, inner
from mmreplay.kernels.native import bits_float, float_bits, get_f64, multiply_add, put_f64

EPSILON = 1e-6  # added to every priority, so that any step can be drawn

_ROUNDER = 1.5 * 2.0**52  # adding this leaves a float's nearest integer in its low bits
_ROUNDER_BITS = int(np.float64(_ROUNDER).view(np.int64))
_ROOT_HALF_BITS = int(np.float64(math.sqrt(0.5)).view(np.int64))
_LOG_TERMS = tuple(2 / math.log(2) / odd for odd in range(19, 0, -2))
_EXP_TERMS = tuple(math.log(2) ** n / math.factorial(n) for n in range(12, -1, -1))


@inline
def log2(value: float) -> float:
    """The logarithm of a positive, finite number."""
    exponent = (float_bits(value) - _ROOT_HALF_BITS) >> 52
    mantissa = bits_float(float_bits(value) - (exponent << 52))  # within a factor of √2 from 1
    ratio = (mantissa - 1.0) / (mantissa + 1.0)
    square, series = ratio * ratio, 0.0
    for term in _LOG_TERMS:
        series = multiply_add(series, square, term)
    return float(bits_float(_ROUNDER_BITS + exponent) - _ROUNDER + ratio * series)


@inline
def _exp2(value: float) -> float:
    rounded = value + _ROUNDER
    rest, series = value - (rounded - _ROUNDER), 0.0
    for term in _EXP_TERMS:
        series = multiply_add(series, rest, term)
    return float(bits_float(float_bits(series) + (float_bits(rounded) << 52)))


@inner
def to_masses(values: Address, count: int, alpha: float) -> None:
    """Turns copies of leaves into (priority + EPSILON) ** alpha, to about 1e-14, and empty ones into 0."""
    # In two short loops, the processor overlaps more of the long chains of multiplications.
    for index in range(count):
        leaf = get_f64(values, index)
        power = alpha * log2(EPSILON - leaf)
        put_f64(values, index, power if float_bits(leaf) < 0 else -math.inf)
    raise_two(values, count)


@inner
def raise_two(powers: Address, count: int) -> None:
    """Replaces each float64 with 2 to that power, or with 0 if that would be tiny."""
    for index in range(count):
        power = get_f64(powers, index)
        result = _exp2(power)
        put_f64(powers, index, result if power > -1000.0 else 0.0)
