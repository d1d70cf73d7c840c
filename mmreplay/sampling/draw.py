"""Drawing windows, uniformly or by priority, from among those that a rule admits."""

from collections.abc import Iterator

import numpy as np

from mmreplay.errors import NotEnoughData
from mmreplay.kernels.priorities.tree import SumTree
from mmreplay.kernels.reading.selection import Selection
from mmreplay.kernels.reading.windows import CROSS, TRANSITION, Rule
from mmreplay.layout.rows import PARTITION_SHIFT
from mmreplay.storage.reading.view import View

_PIECE = 1 << 16
_SEED_MASK = (1 << 63) - 1
_SEED_STEP = 0x2545F4914F6CDD1D  # far from any small multiple of the generator's own step


def id_pieces(view: View, size: int = _PIECE) -> Iterator[np.ndarray]:
    """The ids that are live now, in order."""
    ranges = [(p << PARTITION_SHIFT, live) for p in view.manifest.partitions for live in view.live_ranges(p)]
    return (
        np.arange(base + start, base + min(start + size, end))
        for base, (first, end) in ranges
        for start in range(first, end, size)
    )


def draw(view: View, selection: Selection, rule: Rule, count: int, tree: SumTree | None, seed: int) -> None:
    """Fills the selection. Rejected draws are made again, which leaves each eligible window its share."""
    if not view.total or (view.has_holes and not view.count()):
        raise NotEnoughData("the buffer is empty")
    if not rule.could_fit(view.total):
        raise NotEnoughData(nothing_eligible(rule, view.count()))
    selection.begin(rule, count, rule.rows)
    size, drawn = count, 0
    # After this many draws, looking at every step is about as cheap as drawing on.
    while drawn < 4 * count or drawn < view.total // 4:
        selection.offer_draws(tree, seed, size, not drawn)
        if selection.kept == count:
            return
        drawn += size
        size = min(_PIECE, 16 + (count - selection.kept) * drawn // max(1, selection.kept))
        seed = (seed + _SEED_STEP) & _SEED_MASK
    selection.offer(_draw_from_all(view, rule, count - selection.kept, tree, np.random.default_rng(seed)))


def eligible(selection: Selection, rule: Rule, ids: np.ndarray) -> np.ndarray:
    """Those of the ids at which a window may start, in memory that the selection will use again."""
    selection.begin(rule, ids.size, 0)
    selection.offer(ids)
    return selection.start_ids()


def _draw_from_all(
    view: View, rule: Rule, count: int, tree: SumTree | None, rng: np.random.Generator
) -> np.ndarray:
    """Looks at every step in one pass. Each piece takes over its share of the draws made so far."""
    judge, chosen, total = Selection(view), np.empty(count, np.int64), 0.0
    for ids in id_pieces(view):
        if len(starts := eligible(judge, rule, ids)):
            masses = np.ones(len(starts)) if tree is None else tree.masses(starts)
            total += masses.sum()
            taken = rng.random(count) < masses.sum() / total
            chosen[taken] = rng.choice(starts, int(taken.sum()), p=masses / masses.sum())
    if not total:
        raise NotEnoughData(nothing_eligible(rule, view.count()))
    return chosen


def nothing_eligible(rule: Rule, steps: int) -> str:
    """The message for a NotEnoughData."""
    if rule.kind == TRANSITION:
        return f"none of the {steps:,} steps can be drawn: their next_obs is unknown"
    place = "stream" if rule.kind == CROSS else "episode"
    stride = f" from a step with t % {rule.stride} == 0" if rule.stride > 1 else ""
    return f"no {place} among the {steps:,} steps has a sequence of length {rule.length}{stride}"
