"""Drawing windows, uniformly or by priority, from among those that a rule admits."""

from collections.abc import Iterator

import numpy as np

from mmreplay.errors import NotEnoughData
from mmreplay.sampling import priorities
from mmreplay.sampling.tree import SumTree, draw_fractions, find
from mmreplay.sampling.windows import CROSS, TRANSITION, WITHIN, Rule, Selection
from mmreplay.storage.compiling import kernel
from mmreplay.storage.layout import PARTITION_SHIFT
from mmreplay.storage.native import address, below, put, random_bits
from mmreplay.storage.view import PART_BYTES, View, part_at, view_at

_PIECE = 1 << 16
_SEED_MASK = (1 << 63) - 1
_SEED_STEP = 0x2545F4914F6CDD1D  # far from any small multiple of the generator's own step


@kernel
def _draw_uniform(view_address: int, seed: int, ids: int, count: int) -> None:
    view = view_at(view_address)
    for index in range(count):
        rank = below(random_bits(seed, index), view.total)
        low, high = 0, view.part_count - 1
        while low < high:
            middle = (low + high + 1) >> 1
            if part_at(view.parts + middle * PART_BYTES).before <= rank:
                low = middle
            else:
                high = middle - 1
        part = part_at(view.parts + low * PART_BYTES)
        put(ids, index, low << PARTITION_SHIFT | part.first + rank - part.before)


def id_pieces(view: View, size: int = _PIECE) -> Iterator[np.ndarray]:
    """The ids that are live now, in order."""
    ranges = [(p << PARTITION_SHIFT, live) for p in view.manifest.partitions for live in view.live_ranges(p)]
    return (
        np.arange(base + start, base + min(start + size, end))
        for base, (first, end) in ranges
        for start in range(first, end, size)
    )


class Drawer:
    def __init__(self, view: View) -> None:
        self._view = view
        self._reserve(4096)

    def _reserve(self, count: int) -> None:
        self._room = 0
        self._candidates = np.empty(count, np.int64)
        self.scratch, self._room = address(self._candidates), count  # free for others between draws

    def draw(self, selection: Selection, rule: Rule, count: int, tree: SumTree | None, seed: int) -> None:
        """Rejected draws are made again, which leaves each eligible window its share of the rest."""
        view = self._view
        if not view.total or (view.has_holes and not view.count()):
            raise NotEnoughData("the buffer is empty")
        if rule.kind in (WITHIN, CROSS) and rule.length > view.total * (1 + rule.observations):
            raise NotEnoughData(_nothing_eligible(rule, view))
        selection.begin(rule, count, rule.rows)
        size, drawn = count, 0
        # By this many draws, looking at every step costs little more.
        while drawn < 4 * count or drawn < view.total // 4:
            if size > self._room:
                self._reserve(size)
            if tree is None:
                _draw_uniform(view.address, seed, self.scratch, size)
            else:
                draw_fractions(seed, self.scratch, size, not drawn)
                find(tree.address, self.scratch, size)
            selection.offer(self.scratch, size)
            if selection.kept == count:
                return
            drawn += size
            size = min(_PIECE, 16 + (count - selection.kept) * drawn // max(1, selection.kept))
            seed = (seed + _SEED_STEP) & _SEED_MASK
        rest = self._enumerate(rule, count - selection.kept, tree, np.random.default_rng(seed))
        selection.offer(address(rest), len(rest))

    def _enumerate(
        self, rule: Rule, count: int, tree: SumTree | None, rng: np.random.Generator
    ) -> np.ndarray:
        """Draws from all the eligible starts in one pass: each piece takes over its share of the draws."""
        judge, chosen, total = Selection(self._view), np.empty(count, np.int64), 0.0
        for ids in id_pieces(self._view):
            judge.begin(rule, len(ids), 0)
            judge.offer(address(ids), len(ids))
            if judge.kept:
                starts = judge.start_ids()
                masses = np.ones(len(starts)) if tree is None else priorities.masses(tree, starts)
                total += masses.sum()
                taken = rng.random(count) < masses.sum() / total
                chosen[taken] = rng.choice(starts, int(taken.sum()), p=masses / masses.sum())
        if not total:
            raise NotEnoughData(_nothing_eligible(rule, self._view))
        return chosen


def _nothing_eligible(rule: Rule, view: View) -> str:
    if rule.kind == TRANSITION:
        return f"none of the {view.count():,} steps can be drawn: their next_obs is unknown"
    place = "stream" if rule.kind == CROSS else "episode"
    stride = f" from a step with t % {rule.stride} == 0" if rule.stride > 1 else ""
    return f"no {place} among the {view.count():,} steps has a sequence of length {rule.length}{stride}"
