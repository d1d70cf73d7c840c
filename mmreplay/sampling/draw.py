"""Drawing windows, uniformly or by priority, from among those that a rule admits."""

import numpy as np

from mmreplay.errors import NotEnoughData
from mmreplay.kernels.priorities.tree import SumTree
from mmreplay.kernels.reading.selection import Selection, Urn
from mmreplay.kernels.reading.windows import CROSS, TRANSITION, WITHIN, Rule
from mmreplay.sampling.scope import Scope
from mmreplay.storage.reading.view import View
from mmreplay.system.markup import counted, worded

_PIECE = 1 << 16
# Costs, in units of the time that it takes to follow a link: of a draw, of finding an episode's starts, and
# the least that is worth saving.
_DRAW_COST, _EPISODE_COST, _LEAST_WASTE = 16, 50, 100_000
_SEED_MASK = (1 << 63) - 1
_SEED_STEP = 0x2545F4914F6CDD1D  # far from any small multiple of the generator's own step


def draw(scope: Scope, selection: Selection, rule: Rule, count: int, tree: SumTree | None, seed: int) -> bool:
    """Fills the selection. Rejected draws are made again, which leaves each eligible window its share.

    Returns whether none was rejected.
    """
    view, (urn, total) = scope.view, urn_of(scope, tree)
    if not rule.could_fit(total):
        raise _nothing_in(scope, rule)
    selection.begin(rule, count, rule.rows)
    size, drawn, may_narrow = count, 0, True
    # After this many draws, looking at every step is about as cheap as drawing on.
    while drawn < 4 * count or drawn < total // 4:
        selection.offer_draws(urn, seed, size, not drawn)
        if selection.kept == count:
            return not drawn
        drawn += size
        size = 16 + (count - selection.kept) * drawn // max(1, selection.kept)
        if may_narrow and _is_wasteful(view, rule, size, count, tree):
            urn, may_narrow = _starts(scope, rule, tree), False
            size, drawn = count - selection.kept, selection.kept
        size, seed = min(_PIECE, size), (seed + _SEED_STEP) & _SEED_MASK
    scope.follow()
    selection.offer(_draw_from_all(scope, rule, count - selection.kept, tree, np.random.default_rng(seed)))
    return False


def urn_of(scope: Scope, tree: SumTree | None) -> tuple[Urn, int]:
    """What to draw a scope's steps from, and an upper bound on their count. Raises if there are none."""
    view = scope.view
    urn: Urn = tree
    total = view.count() if view.has_holes and scope.is_whole else view.total
    if not scope.is_whole or (tree is None and 2 * total < view.total):  # a tree has no mass in holes
        scope.follow()
        if tree is None:
            urn = ranked = scope.ranked()
            total = ranked.ranks.total + ranked.loose
        else:
            urn = marked = scope.marked(tree)
            total = sum(end - first for first, end in scope.bounds) if marked.total else 0
    if not total:
        raise NotEnoughData("the buffer is empty" if scope.is_whole else "the view has no live step")
    return urn, total


def _spared(rule: Rule) -> int:
    """How many of an episode's last steps surely start no such window."""
    return max(0, rule.length - 1 - rule.observations) if rule.kind == WITHIN else 0


def _is_wasteful(view: View, rule: Rule, draws: int, count: int, tree: SumTree | None) -> bool:
    """Whether so many more draws cost more than finding the starts of sequences.

    It ignores what the index has at hand, or the same seed would give other batches after reopening.
    """
    if rule.stride == 1 and not _spared(rule):  # any step may be a start
        return False
    cost = draws * (_DRAW_COST + _spared(rule) // (2 * rule.stride))
    if draws < 8 * count or cost < _LEAST_WASTE:
        return False
    begun = sum(view.head(partition).episodes for partition in view.manifest.partitions)
    return tree is not None or cost > _EPISODE_COST * begun * view.total // view.total_added()


def _starts(scope: Scope, rule: Rule, tree: SumTree | None) -> Urn:
    """An urn that has every start of such a sequence, and little else."""
    scope.follow()
    if tree is None:
        if (ranked := scope.starts(rule.stride, _spared(rule))).ranks.total:
            return ranked
    elif (marked := scope.marked(tree, rule.stride, _spared(rule))).total:
        return marked
    raise _nothing_in(scope, rule)


def _nothing_in(scope: Scope, rule: Rule) -> NotEnoughData:
    scope.follow()
    return NotEnoughData(nothing_eligible(rule, scope.count()))


def eligible(selection: Selection, rule: Rule, ids: np.ndarray) -> np.ndarray:
    """Those of the ids at which a window may start, in memory that the selection will use again."""
    selection.begin(rule, ids.size, 0)
    selection.offer(ids)
    return selection.start_ids()


def _draw_from_all(
    scope: Scope, rule: Rule, count: int, tree: SumTree | None, rng: np.random.Generator
) -> np.ndarray:
    """Looks at every step in one pass. Each piece takes over its share of the draws made so far."""
    judge, chosen, total = Selection(scope.view, scope.limits), np.empty(count, np.int64), 0.0
    for ids in scope.id_pieces():
        if len(starts := eligible(judge, rule, ids)):
            masses = np.ones(len(starts)) if tree is None else tree.masses(starts)
            total += masses.sum()
            taken = rng.random(count) < masses.sum() / total
            chosen[taken] = rng.choice(starts, int(taken.sum()), p=masses / masses.sum())
    if not total:
        raise _nothing_in(scope, rule)
    return chosen


def nothing_eligible(rule: Rule, steps: int) -> str:
    """The message for a NotEnoughData."""
    if rule.kind == TRANSITION:
        text = "[the only step cannot be drawn: its|none of the {} steps can be drawn: their] next_obs"
        return worded(steps, f"{text} is unknown")
    place = "stream" if rule.kind == CROSS else "episode"
    stride = f" from a step with t % {rule.stride} == 0" if rule.stride > 1 else ""
    return f"no {place} among the {counted(steps, 'step')} has a sequence of length {rule.length}{stride}"
