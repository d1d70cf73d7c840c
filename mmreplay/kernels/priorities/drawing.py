"""Draws steps in proportion to their masses, and weighs them."""

import math

from mmreplay.kernels.addresses import Address, Arrays, Pointer
from mmreplay.kernels.compiling import inline, kernel
from mmreplay.kernels.native import (
    array_data,
    bits_float,
    float_bits,
    get,
    get_f64,
    prefetch,
    put,
    put_f64,
    random_bits,
    shift_down,
    store_f32,
)
from mmreplay.kernels.priorities.powers import EPSILON, log2, raise_two, to_masses
from mmreplay.kernels.priorities.tree import (
    TILE,
    TreeState,
    copy_leaves,
    leaf_of,
    level_of,
    sum_of_eight,
    tree_at,
)
from mmreplay.layout.rows import PARTITION_SHIFT


@inline
def _unless(condition: bool, value: float) -> float:
    """0 if the condition holds, else the value. A branch here would be mispredicted half the time."""
    return bits_float(float_bits(value) & (condition - 1))


@inline
def _choose(masses: Address, target: float) -> tuple[int, float]:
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
def find_steps(tree_address: Pointer[TreeState], ids: Address, count: int) -> None:
    """Reads float64 fractions of the total mass from `ids`, and writes over each the id that holds it.

    A tile of them descends the tree together, level by level, so that their cache misses overlap.
    """
    tree = tree_at(tree_address)
    total = sum_of_eight(level_of(tree, tree.levels - 1), 0)
    targets, nodes = tree.scratch + 64 * TILE, tree.scratch + 72 * TILE
    for start in range(0, count, TILE):
        rows = min(TILE, count - start)
        for row in range(rows):
            put_f64(targets, row, get_f64(ids, start + row) * total)
            put(nodes, row, 0)
        for level in range(tree.levels - 1, -2, -1):
            if level < 0:
                for row in range(rows):
                    copy_leaves(tree, row, get(nodes, row))
                to_masses(tree.scratch, 8 * rows, tree.alpha)
            children = level_of(tree, level - 1) if level > 0 else tree.leaves
            for row in range(rows):
                node = get(nodes, row)
                masses = level_of(tree, level) + 64 * node if level >= 0 else tree.scratch + 64 * row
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
def draw_fractions(seed: int, fractions: Address, count: int, is_stratified: bool) -> None:
    """Writes random float64 in [0, 1) to `fractions`: if stratified, one in each of `count` parts."""
    for index in range(count):
        fraction = shift_down(random_bits(seed, index), 11) * 2.0**-53
        put_f64(fractions, index, (index + fraction) / count if is_stratified else fraction)


@kernel
def find_weights(
    tree_address: Pointer[TreeState], ids: Address, count: int, beta: float, scratch: Address, arrays: Arrays
) -> None:
    """Writes the importance weight of each of `ids` to the first array, as float32.

    That is its mass ** -beta, divided by the largest in the batch. `scratch` has a float64 for each id.
    """
    tree, least = tree_at(tree_address), math.inf
    for index in range(count):
        priority = -get_f64(tree.leaves, leaf_of(tree, get(ids, index)))
        put_f64(scratch, index, priority + EPSILON)
        least = min(least, priority + EPSILON)
    exponent = min(tree.alpha * beta, 1e300)
    for index in range(count):
        put_f64(scratch, index, -exponent * log2(min(get_f64(scratch, index) / least, 1e300)))
    raise_two(scratch, count)
    for index in range(count):
        store_f32(array_data(arrays, 0) + 4 * index, get_f64(scratch, index))
