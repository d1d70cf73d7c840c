"""The priorities of a view's steps: loading them, following the writers, and saving them."""

import numpy as np

from mmreplay.kernels.control import PRIORITIES, UNDER_WAY
from mmreplay.kernels.priorities.tree import SumTree
from mmreplay.kernels.priorities.updates import catch_up, update_leaves
from mmreplay.layout.rows import PARTITION_SHIFT, STEP_MASK
from mmreplay.sampling import saved_priorities
from mmreplay.storage.format.control import Control
from mmreplay.storage.format.journal import Journal
from mmreplay.storage.ranges import AnyRanges, joined, numbers_in, without
from mmreplay.storage.reading.view import View


class Priorities:
    """A tree that is loaded on first use. Until its first update, it follows what another handle saves."""

    def __init__(self, view: View) -> None:
        self._view = view
        self.tree: SumTree | None = None
        self.has_updates = False  # then the journal is this handle's, and has nothing newer
        self.is_unsaved = False
        self._history = -1
        self._seen: object = None
        self._saved_ends: list[int] | None = None  # None calls for a snapshot
        self._journal: Journal | None = None

    def current(self) -> SumTree:
        """The tree, as of the view's last refresh."""
        view, tree = self._view, self.tree
        is_outdated = not self.has_updates and self._last_save() != self._seen
        if tree is None or self._history != view.history or is_outdated:
            return self._load()
        tree = self._caught_up(tree)
        if view.standings is not self._standings:
            self._empty_holes(tree, [standing.commit.holes for standing in self._standings])
        return tree

    def _empty_holes(self, tree: SumTree, known: list[AnyRanges]) -> None:
        """Takes the steps out of the tree that were lost or deleted, apart from those in `known` holes."""
        view = self._view
        for partition, standing in enumerate(view.standings if view.has_holes else ()):
            first, end = tree.bounds[partition].tolist()
            outside = joined(known[partition], [(0, first), (end, STEP_MASK)])
            if len(steps := numbers_in(without(standing.commit.holes, outside))):
                tree.leaves[tree.positions(partition << PARTITION_SHIFT | steps)] = 0
                tree.sum_all()
        self._standings = view.standings

    def _last_save(self) -> object:
        """Changes whenever the journal does."""
        word = self._view.words[PRIORITIES]
        return word if word != UNDER_WAY else self._view.manifest.journal("priorities").status()

    def _caught_up(self, tree: SumTree) -> SumTree:
        while ring := catch_up(self._view, tree):
            self._saved_ends = None
            self.tree = tree = self._resized(tree, ring)
        return tree

    def _load(self) -> SumTree:
        view = self._view
        self.tree, self._saved_ends, seen = None, None, self._last_save()
        self._journal = view.manifest.journal("priorities")
        tree = self._caught_up(saved_priorities.load(self._journal, view, catch_up(view, None)))
        self._empty_holes(tree, [[]] * len(view.standings))
        self._history, self._seen, self.tree = view.history, seen, tree
        return tree

    def _resized(self, old: SumTree, ring: int) -> SumTree:
        new = SumTree(len(old.bounds), ring, self._view.manifest.settings.alpha, old.top)
        for partition, first in enumerate(self._view.parts["first"].tolist()):
            end = max(first, int(old.bounds[partition, 1]))
            new.bounds[partition] = first, end
            for start, leaves in old.runs(partition, first, end):
                for step, target in new.runs(partition, start, start + len(leaves)):
                    target[:] = leaves[step - start :][: len(target)]
        new.sum_all()
        return new

    def update(self, ids: np.ndarray, priorities: np.ndarray) -> int:
        """Returns how many ids were skipped because their step is gone."""
        tree = self.current()
        self.has_updates = self.is_unsaved = True
        return update_leaves(self._view, tree, ids, priorities)

    def are_all_one(self) -> bool:
        """Whether none was ever given. It does not load the tree, which takes memory for each step."""
        were_added = (self._view.parts["priorities_from"] >= 0).any()
        journal = self._view.manifest.journal("priorities")
        return not (were_added or self.is_unsaved or journal.read()[-1].body)

    def known_top(self) -> float:
        """The largest priority in the tree, if one is loaded and still describes the view's steps."""
        return self.tree.top if self.tree and self._history == self._view.history else 1.0

    def stage(self, shared: Control, *, closing: bool) -> Journal | None:
        """Writes what changed to the journal, which the caller then syncs without holding up the samplers."""
        journal, tree = self._journal, self.tree
        if journal is None or tree is None or not self.has_updates:  # a follower's tree may be outdated
            return None
        if not (self.is_unsaved or journal.torn or (closing and journal.has_changes)):
            return None
        if (moved := self._view.manifest.journal("priorities")).path != journal.path:  # updates were folded
            self._journal = journal = moved
            self._saved_ends = None
        stamp = saved_priorities.stamp_of(self._standings)
        shared.words[PRIORITIES] = UNDER_WAY  # readers must notice even if this process dies now
        ends, self._saved_ends = self._saved_ends, None
        changes = None if ends is None or closing else saved_priorities.changes(tree, stamp, ends)
        whole = changes is None or journal.is_due(changes.blob_size)
        journal.stage(
            saved_priorities.snapshot(tree, stamp) if changes is None or whole else changes,
            whole=whole,
        )
        tree.changed[tree.changed.nonzero()] = 0
        self._saved_ends, self.is_unsaved = tree.bounds[:, 1].tolist(), False
        return journal
