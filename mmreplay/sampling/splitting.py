"""Which side of a split an episode is on."""

from fractions import Fraction

import numpy as np

from mmreplay.kernels.reading.shuffling import random_words
from mmreplay.layout.rows import STEP_MASK

_FINEST = 10**6  # the largest denominator of a fraction


def second_side(episodes: np.ndarray, fraction: float, seed: int, depth: int) -> np.ndarray:
    """Marks about `fraction` of two or more distinct ids: never none, and never all.

    All possible ids are cut into blocks, of ten for a tenth, and a lot picks one of each block for the
    smaller side. So an id's side does not depend on which others exist, and consecutive ids are shared out
    as asked, to within one or two. `depth` counts the splits that these ids came through, since the same
    lots would put them all on one side again.
    """
    share = max(Fraction(min(fraction, 1 - fraction)).limit_denominator(_FINEST), Fraction(1, _FINEST))
    blocks, period = share.as_integer_ratio()  # so many blocks take up so many ids
    entropy = np.random.SeedSequence(seed, spawn_key=(depth, blocks, period))
    key = int(entropy.generate_state(1, np.uint64)[0]) >> 1
    places = (episodes & STEP_MASK) % period
    block = places * blocks // period
    start, end = (-(-edge * period // blocks) for edge in (block, block + 1))
    is_picked = random_words(key, episodes - places + start) % (end - start) == places - start
    if is_picked.all() or not is_picked.any():
        lots, count = random_words(key, ~episodes), max(1, round(share * len(episodes)))
        is_picked = lots < np.partition(lots, count)[count]
    return np.asarray(is_picked if fraction <= 0.5 else ~is_picked)
