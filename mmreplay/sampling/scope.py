"""The steps that a reader keeps to: all that are live, or those of a view."""

import itertools
import operator
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from mmreplay.errors import GoneError
from mmreplay.kernels.priorities.marks import MarkedTree
from mmreplay.kernels.priorities.tree import SumTree
from mmreplay.kernels.reading.limits import Limits
from mmreplay.kernels.reading.runs import Ranks
from mmreplay.kernels.reading.selection import Ranked
from mmreplay.kernels.reading.shuffling import ranks_in_order
from mmreplay.layout.rows import PARTITION_SHIFT, STEP_MASK
from mmreplay.sampling import index as indexing
from mmreplay.sampling.index import Bounds, Index, Segment, all_of, fewest_runs
from mmreplay.storage.reading.view import View

_NO_RANKS = Ranks(all_of([]))
_MOST_RULES = 4  # for which starts are kept


class ChosenEpisodes(NamedTuple):
    """Episodes in order of id, and what it takes to know them again after the store has changed."""

    ids: np.ndarray
    streams: np.ndarray
    firsts: np.ndarray
    restores: int
    rollbacks: list[int]  # how many each partition had
    parts: list[np.ndarray]  # for each partition, the episodes that deletions had split off by then


class Criteria(NamedTuple):
    """The arguments of one `select`. None admits any step."""

    episodes: ChosenEpisodes | None = None
    streams: np.ndarray | None = None
    newest: int | None = None


class Scope:
    """Follows the store. Its methods run inside `view.read`, after `follow`."""

    def __init__(
        self, view: View, index: Index, parent: "Scope | None" = None, criteria: Criteria | None = None
    ) -> None:
        self.view, self.index, self._parent = view, index, parent
        self.limits = Limits(view, are_narrow=parent is not None)
        episodes, streams, self._newest = self.criteria = criteria or Criteria()
        if parent and parent.streams is not None:
            streams = parent.streams if streams is None else np.intersect1d(streams, parent.streams)
        self.streams: np.ndarray | None = streams
        self.chosen: ChosenEpisodes | None = episodes or (parent.chosen if parent else None)
        self._episodes: np.ndarray | None = None
        self.is_whole, self.is_filtered = parent is None, streams is not None or self.chosen is not None
        self.bounds: Bounds = []
        self._edition, self._heads = -1, b""
        self._standings: object = None
        self._held: dict[bool, list[Segment]] = {}  # so that the index keeps them

    def follow(self) -> None:
        """Catches up with the store."""
        view, heads, standings = self.view, self.view.parts.tobytes(), self.view.standings
        if heads == self._heads and standings is self._standings:
            return
        self._heads, parent, edition = b"", self._parent, self.index.edition()
        if parent is None:
            self.bounds = list(zip(view.parts["first"].tolist(), view.parts["end"].tolist(), strict=True))
        else:
            parent.follow()
            self.bounds = parent.bounds if self._newest is None else parent._newest_bounds(self._newest)
            self.limits.floors[:] = [floor for floor, _ in self.bounds]
        if self.chosen and standings is not self._standings:
            self._check_history(self.chosen)
        if edition != self._edition:
            self._begin_edition()
        self._ranked: Ranked | None = None
        self._exact: tuple[Ranks, np.ndarray] | None = None
        self._starts: dict[tuple[int, int], Ranks] = {}
        self._edition, self._standings, self._heads = edition, standings, heads

    def _begin_edition(self) -> None:
        self._own: weakref.WeakKeyDictionary[Segment, np.ndarray] = weakref.WeakKeyDictionary()
        self._marked: dict[tuple[int, int], MarkedTree] = {}
        self._inner: tuple[Bounds, Ranks] = [], _NO_RANKS
        self._listed: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        if (chosen := self.chosen) is not None:
            self._episodes = self._with_parts(chosen) if self.index.has_splits else chosen.ids
        self.limits.keep_to(self.streams, self._episodes)

    def _check_history(self, chosen: ChosenEpisodes) -> None:
        """Raises if the ids of the chosen episodes may name others by now."""
        if were_lost(self.view, chosen.restores, chosen.rollbacks, chosen.firsts):
            raise GoneError(
                "since this view's episodes were chosen, the store went back to a checkpoint or lost steps "
                "in a crash, so their ids may name others now; select or split again"
            )

    def _with_parts(self, chosen: ChosenEpisodes) -> np.ndarray:
        """The chosen episodes, and those that deletions have split off them since."""
        found = [chosen.ids]
        for partition, (standing, known) in enumerate(zip(self.view.standings, chosen.parts, strict=True)):
            origins, _, parts = standing.commit.deletions.splits.T + (partition << PARTITION_SHIFT)
            # A new part came from the nearest older part before it, or else from the episode in its rows.
            is_old = np.isin(parts & STEP_MASK, known)
            nearest = np.maximum.accumulate(np.where(is_old, np.arange(len(parts)), -1))
            owners = np.where((nearest >= 0) & (origins[nearest] == origins), parts[nearest], origins)
            found.append(parts[np.isin(owners, chosen.ids)])
        return np.unique(np.concatenate(found))

    def _newest_bounds(self, count: int) -> Bounds:
        """Its newest steps. Partitions share no clock, so each gives as many as the others, if it can."""
        counts, shares = self._counts(), [0] * len(self.bounds)
        for done, partition in enumerate(sorted(range(len(counts)), key=counts.__getitem__)):
            shares[partition] = min(counts[partition], count // (len(counts) - done))
            count -= shares[partition]
        return [
            (first if share == own else self._floor(partition, share) if share else end, end)
            for partition, ((first, end), own, share) in enumerate(
                zip(self.bounds, counts, shares, strict=True)
            )
        ]

    def _floor(self, partition: int, count: int) -> int:
        """The step with which its newest `count` in a partition begin."""
        if not self.is_filtered:
            return self.view.step_of(partition, self.view.rank(partition, self.bounds[partition][1]) - count)
        (ranks, edges), rank = self.exact(), sum(self._counts()[: partition + 1]) - count
        number = int(edges.searchsorted(rank, "right")) - 1
        runs, listed = self._runs_of(self._held[True][number]), self._listed.get(partition)
        if listed is None or listed[0] is not runs:
            ids = np.sort(ranks.ids(self.view, np.arange(edges[number], edges[number + 1])))
            self._listed[partition] = listed = runs, ids
        return max(int(listed[1][rank - edges[number]]), partition << PARTITION_SHIFT) & STEP_MASK

    # Its steps

    def count(self) -> int:
        return sum(self._counts())

    def holds(self, ids: np.ndarray) -> np.ndarray:
        """For each of C-ordered int64 ids, whether it is one of its steps. It follows the store first."""
        self.follow()
        return self.limits.are_within(ids)

    def _counts(self) -> list[int]:
        if self.is_filtered:
            ranks = self.exact()[0]
            starts = np.arange(len(self.bounds) + 1) << PARTITION_SHIFT
            return list(np.diff(ranks.before[ranks.runs["first"].searchsorted(starts)]).tolist())
        rank = self.view.rank
        return [rank(number, end) - rank(number, first) for number, (first, end) in enumerate(self.bounds)]

    def _admitted(self, runs: np.ndarray) -> np.ndarray:
        marks = np.ones(len(runs), bool)
        for key, chosen in (("stream", self.streams), ("episode", self._episodes)):
            if chosen is not None:
                marks &= chosen.searchsorted(runs[key], "right") > chosen.searchsorted(runs[key])
        return marks

    def _runs_of(self, segment: Segment) -> np.ndarray:
        runs = self._own.get(segment) if self.is_filtered else segment.runs
        if runs is None:
            runs = self._own[segment] = segment.runs.compress(self._admitted(segment.runs))
        return runs

    def exact(self) -> tuple[Ranks, np.ndarray]:
        """Ranks for just its steps, and the rank at which each segment begins."""
        if self._exact is None:
            self._held[True] = segments = self.index.segments(self.bounds)
            parts = list(map(self._runs_of, segments))
            ranks = Ranks(all_of(parts))
            self._exact = ranks, ranks.before[[0, *itertools.accumulate(map(len, parts))]]
        return self._exact

    def runs_and_returns(self) -> tuple[np.ndarray, np.ndarray]:
        """Its runs, in order of their first steps, and the sums of their rewards."""
        self._held[True] = segments = self.index.segments(self.bounds, with_returns=True)
        self._exact = None
        runs = all_of([segment.runs for segment in segments])
        returns = np.concatenate([np.zeros((0, self.index.width)), *(own.returns for own in segments)])
        if not self.is_filtered:
            return runs, returns
        marks = self._admitted(runs)
        return runs.compress(marks), returns[marks]

    def ranges(self, partition: int) -> list[tuple[int, int]]:
        """The live steps from its floor on, whatever their streams and episodes."""
        floor = self.bounds[partition][0]
        return [(max(first, floor), end) for first, end in self.view.live_ranges(partition) if end > floor]

    def id_pieces(self, size: int = 1 << 16) -> Iterator[np.ndarray]:
        """Its ids, in order."""
        if self.is_filtered:
            return self.ids_in_order(operator.call, None)
        return (
            (partition << PARTITION_SHIFT) + np.arange(start, min(start + size, end))
            for partition in range(len(self.bounds))
            for first, end in self.ranges(partition)
            for start in range(first, end, size)
        )

    def ids_in_order(self, read: Callable[..., np.ndarray], seed: int | None) -> Iterator[np.ndarray]:
        """The ids that it has now, ascending or shuffled by a seed. Each piece is found inside `read`."""
        ranks, edges = self.exact()
        if seed is None:  # a segment at a time, since the runs of its streams are interleaved
            parts = itertools.starmap(np.arange, itertools.pairwise(np.unique(edges).tolist()))
            pieces = (np.sort(read(ranks.ids, self.view, part)) for part in parts)
        else:
            pieces = (read(ranks.ids, self.view, part) for part in ranks_in_order(ranks.total, seed))
        return (ids[ids >= 0] for ids in pieces)

    # What draws are made from

    def ranked(self) -> Ranked:
        """Its steps, for uniform draws. They depend on the store's state alone, so that a seed holds."""
        if self._ranked is None:
            self._ranked = self._rank()
        return self._ranked

    def _rank(self) -> Ranked:
        size = sum(end - first for first, end in self.bounds)
        if not self.is_filtered and (not self.view.has_holes or 2 * self.count() >= size):
            self.limits.ranked[:] = [(end, end) for _, end in self.bounds]
            return Ranked(_NO_RANKS, size if not self.view.has_holes or self.count() else 0)
        # The ids at both ends stay loose, so that the ranks hold until an end has passed a whole segment.
        grid, inner = indexing.SIZES[-1], []
        for first, end in self.bounds:
            low = min(first + -first % grid, end)
            inner.append((low, max(low, end - end % grid)))
        if inner != self._inner[0]:
            self._held[False] = segments = self.index.segments(inner)
            self._inner = inner, Ranks(all_of(list(map(self._runs_of, segments))))
        ranks, loose = self._inner[1], size - sum(high - low for low, high in inner)
        self.limits.ranked[:] = inner
        return Ranked(ranks, loose) if loose <= ranks.total else Ranked(self.exact()[0], 0)

    def starts(self, every: int, spared: int) -> Ranked:
        """Its steps at each `every`-th `t` that have `spared` more steps after them in their episode."""
        if (every, spared) not in self._starts:
            _make_room(self._starts)
            self._starts[every, spared] = Ranks(fewest_runs(self.exact()[0].runs), every, spared)
        return Ranked(self._starts[every, spared], 0)

    def marked(self, tree: SumTree, every: int = 1, spared: int = 0) -> SumTree:
        """A tree of its steps at each `every`-th `t`, without each ended episode's last `spared`."""
        bounds = [
            (max(floor, first), max(floor, first, min(end, last)))
            for (floor, end), (first, last) in zip(self.bounds, tree.bounds.tolist(), strict=True)
        ]
        marked = self._marked.pop((every, spared), None)  # one that is interrupted is made anew
        if marked is None or not marked.follow(tree, bounds):
            _make_room(self._marked)
            marked = MarkedTree(self.view, self.limits, tree, every, spared)
            marked.fill(self.id_pieces(), bounds)
        self._marked[every, spared] = marked
        return marked


def were_lost(view: View, restores: int, rollbacks: list[int], steps: np.ndarray) -> bool:
    """Whether any of these ids may name another step than when the store had gone back so many times."""
    return view.manifest.restores != restores or any(
        (steps[steps >> PARTITION_SHIFT == partition] & STEP_MASK >= step).any()
        for partition, (standing, known) in enumerate(zip(view.standings, rollbacks, strict=True))
        for step, _ in standing.commit.rollbacks[known:]
    )


def _make_room(kept: dict[tuple[int, int], Any]) -> None:
    if len(kept) >= _MOST_RULES:
        del kept[next(iter(kept))]
