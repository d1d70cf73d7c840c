"""A sum tree over the priorities of the live steps.

Each node is the sum of eight below it, and is always summed afresh, so the tree cannot drift. The leaves
hold priorities rather than masses, so that a priority comes back exactly and takes no second copy. The
masses of eight leaves are worked out when needed, by a power function that LLVM vectorises.

A leaf holds its priority negated. So the sign tells a step from an empty leaf, and fresh memory is empty.
"""

import functools
import math
from typing import Any

import numpy as np

from mmreplay.storage.compiling import inline, inner, kernel
from mmreplay.storage.layout import PARTITION_SHIFT, STEP_MASK
from mmreplay.storage.native import (
    accessor,
    address,
    bits_float,
    copy,
    float_bits,
    get,
    get_f64,
    multiply_add,
    prefetch,
    put,
    put_f64,
    random_bits,
    record,
    shift_down,
)

EPSILON = 1e-6
TILE = 64  # rows whose leaves are turned into masses at once

TREE = record("leaves nodes offsets levels ring bounds changed scratch", "alpha top")
tree_at = accessor(TREE)

_ROUNDER = 1.5 * 2.0**52  # adding this leaves a float's nearest integer in its low bits
_ROUNDER_BITS = int(np.float64(_ROUNDER).view(np.int64))
_ROOT_HALF_BITS = int(np.float64(math.sqrt(0.5)).view(np.int64))
_LOG_TERMS = tuple(2 / math.log(2) / odd for odd in range(19, 0, -2))
_EXP_TERMS = tuple(math.log(2) ** n / math.factorial(n) for n in range(12, -1, -1))


class SumTree:
    """Partition p has the leaves from `p * ring`, and its step s lies at `s % ring` among them."""

    def __init__(self, partitions: int, ring: int, alpha: float, top: float) -> None:
        sizes = [-(-partitions * ring // 64) * 8]
        while sizes[-1] > 8:
            sizes.append(-(-sizes[-1] // 64) * 8)
        self.ring, self.alpha = ring, alpha
        self.leaves, self._nodes = _aligned_zeros(8 * sizes[0]), _aligned_zeros(sum(sizes))
        self.changed = np.zeros(
            sizes[0], np.uint8
        )  # a bit for each leaf that was updated since the last save
        self.bounds = np.zeros((partitions, 2), np.int64)  # the first step and the end of each partition
        self._offsets, self._scratch = np.cumsum([0, *sizes]), np.zeros(10 * TILE)
        parts = (address(self.leaves), address(self._nodes), address(self._offsets), len(sizes), ring)
        rest = (address(self.bounds), address(self.changed), address(self._scratch), alpha, top)
        self._record = np.array([(*parts, *rest)], TREE)
        self.address = address(self._record)

    @property
    def top(self) -> float:
        """The largest priority so far."""
        return float(self._record["top"][0])

    @property
    def total(self) -> float:
        return float(self._nodes[-8:].sum())

    def slots(self, ids: np.ndarray) -> np.ndarray:
        return (ids >> PARTITION_SHIFT) * self.ring + (ids & STEP_MASK) % self.ring

    def runs(self, partition: int, first: int, end: int, most: int = 1 << 18) -> list[tuple[int, np.ndarray]]:
        """The leaves of a range of steps, as views that each come with their first step."""
        runs = []
        while first < end:
            offset = first % self.ring
            count = min(end - first, self.ring - offset, most)
            runs.append((first, self.leaves[partition * self.ring + offset :][:count]))
            first += count
        return runs

    def sum_all(self) -> None:
        """After Python has written leaves."""
        for partition, (first, end) in enumerate(self.bounds.tolist()):
            _sum_steps(self.address, partition, first, end)


def _aligned_zeros(count: int) -> np.ndarray:
    """Eight items then share a cache line."""
    memory = np.zeros(count + 8)
    return memory[-address(memory) % 64 // 8 :][:count]


@functools.cache
def largest_priority(alpha: float) -> float:
    """Beyond this, a sum of masses could overflow."""
    return 2.0 ** (900 / alpha) if alpha > 0.9 else float(np.finfo(float).max)


@inline
def _log2(value: float) -> float:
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
def to_masses(values: int, count: int, alpha: float) -> None:
    """Turns copies of leaves into (priority + EPSILON) ** alpha, to about 1e-14, and empty ones into 0."""
    # In two short loops, the processor overlaps more of the long chains of multiplications.
    for index in range(count):
        leaf = get_f64(values, index)
        power = alpha * _log2(EPSILON - leaf)
        put_f64(values, index, power if float_bits(leaf) < 0 else -math.inf)
    _raise_two(values, count)


@inner
def _raise_two(powers: int, count: int) -> None:
    for index in range(count):
        power = get_f64(powers, index)
        result = _exp2(power)
        put_f64(powers, index, result if power > -1000.0 else 0.0)


@inline
def _sum_of_eight(values: int, group: int) -> float:
    at = 8 * group
    low = (get_f64(values, at) + get_f64(values, at + 1)) + (
        get_f64(values, at + 2) + get_f64(values, at + 3)
    )
    high = (get_f64(values, at + 4) + get_f64(values, at + 5)) + (
        get_f64(values, at + 6) + get_f64(values, at + 7)
    )
    return float(low + high)


@inline
def _level(tree: Any, level: int) -> int:
    return int(tree.nodes + 8 * get(tree.offsets, level))


@inline
def slot_of(tree: Any, step: int) -> int:
    return int((step >> PARTITION_SHIFT) * tree.ring + (step & STEP_MASK) % tree.ring)


@inner
def sum_slots(tree: Any, slots: int, count: int) -> None:
    """Sums again all that lies above some leaves. It goes level by level, so that cache misses overlap."""
    for start in range(0, count, TILE):
        rows = min(TILE, count - start)
        for row in range(rows):
            copy(tree.scratch + 64 * row, tree.leaves + 64 * (get(slots, start + row) >> 3), 64)
        to_masses(tree.scratch, 8 * rows, tree.alpha)
        for row in range(rows):
            put_f64(tree.nodes, get(slots, start + row) >> 3, _sum_of_eight(tree.scratch, row))
    for level in range(1, tree.levels):
        nodes, children = _level(tree, level), _level(tree, level - 1)
        for row in range(count):
            node = get(slots, row) >> 3 * level + 3
            put_f64(nodes, node, _sum_of_eight(children, node))


@inner
def sum_steps(tree: Any, partition: int, first: int, end: int) -> None:
    """Like `sum_slots`, for a range of steps."""
    while first < end:
        count = min(end - first, tree.ring - first % tree.ring, 8 * TILE - 8)
        slot = partition * tree.ring + first % tree.ring
        low, high = slot >> 3, (slot + count - 1) >> 3
        copy(tree.scratch, tree.leaves + 64 * low, 64 * (high + 1 - low))
        to_masses(tree.scratch, 8 * (high + 1 - low), tree.alpha)
        for node in range(low, high + 1):
            put_f64(tree.nodes, node, _sum_of_eight(tree.scratch, node - low))
        for level in range(1, tree.levels):
            for node in range(low >> 3 * level, (high >> 3 * level) + 1):
                put_f64(_level(tree, level), node, _sum_of_eight(_level(tree, level - 1), node))
        first += count


@kernel
def _sum_steps(tree_address: int, partition: int, first: int, end: int) -> None:
    sum_steps(tree_at(tree_address), partition, first, end)


@inline
def _unless(condition: bool, value: float) -> float:
    """The value or 0, without a branch, which would be mispredicted half the time."""
    return bits_float(float_bits(value) & (condition - 1))


@inline
def _choose(masses: int, target: float) -> tuple[int, float]:
    """Which of eight masses holds `target`, and how far into it. Rounding never gives an empty one."""
    low = (get_f64(masses, 0) + get_f64(masses, 1)) + (get_f64(masses, 2) + get_f64(masses, 3))
    child = 4 * (target >= low)
    target -= _unless(target < low, low)
    low = get_f64(masses, child) + get_f64(masses, child + 1)
    child += 2 * (target >= low)
    target -= _unless(target < low, low)
    low = get_f64(masses, child)
    child += target >= low
    target -= _unless(target < low, low)
    while child and get_f64(masses, child) == 0.0:
        child, target = child - 1, math.inf
    return child, target


@kernel
def find(tree_address: int, ids: int, count: int) -> None:
    """Replaces fractions of the total mass, given as float64, with the ids that hold them."""
    tree = tree_at(tree_address)
    total = _sum_of_eight(_level(tree, tree.levels - 1), 0)
    targets, nodes = tree.scratch + 64 * TILE, tree.scratch + 72 * TILE
    for start in range(0, count, TILE):
        rows = min(TILE, count - start)
        for row in range(rows):
            put_f64(targets, row, get_f64(ids, start + row) * total)
            put(nodes, row, 0)
        for level in range(tree.levels - 1, -2, -1):
            if level < 0:
                for row in range(rows):
                    copy(tree.scratch + 64 * row, tree.leaves + 64 * get(nodes, row), 64)
                to_masses(tree.scratch, 8 * rows, tree.alpha)
            children = _level(tree, level - 1) if level > 0 else tree.leaves
            for row in range(rows):
                node = get(nodes, row)
                masses = _level(tree, level) + 64 * node if level >= 0 else tree.scratch + 64 * row
                child, target = _choose(masses, get_f64(targets, row))
                put(nodes, row, 8 * node + child)
                put_f64(targets, row, target)
                prefetch(children + 64 * (8 * node + child if level >= 0 else node))
        for row in range(rows):
            partition = 0 if get(nodes, row) < tree.ring else get(nodes, row) // tree.ring
            first = get(tree.bounds, 2 * partition)
            put(
                ids, start + row, partition << PARTITION_SHIFT | first + (get(nodes, row) - first) % tree.ring
            )


@kernel
def draw_fractions(seed: int, fractions: int, count: int, is_stratified: bool) -> None:
    for index in range(count):
        fraction = shift_down(random_bits(seed, index), 11) * 2.0**-53
        put_f64(fractions, index, (index + fraction) / count if is_stratified else fraction)


@inner
def find_weights(tree: Any, ids: int, count: int, beta: float, weights: int) -> None:
    """Gives each id's mass ** -beta over the maximum of those."""
    least = math.inf
    for index in range(count):
        priority = -get_f64(tree.leaves, slot_of(tree, get(ids, index)))
        put_f64(weights, index, priority + EPSILON)
        least = min(least, priority + EPSILON)
    exponent = min(tree.alpha * beta, 1e300)
    for index in range(count):
        put_f64(weights, index, -exponent * _log2(min(get_f64(weights, index) / least, 1e300)))
    _raise_two(weights, count)
