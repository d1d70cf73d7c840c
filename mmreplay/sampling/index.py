"""The index of episodes: the runs in each segment of a partition, which are found once and then kept."""

import contextlib
import hashlib
import itertools
import math
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from mmreplay.errors import LockedError
from mmreplay.kernels.reading.returns import rewards_of
from mmreplay.kernels.reading.runs import RUN, find_runs, with_current_episodes
from mmreplay.layout.columns import Placement
from mmreplay.layout.rows import PARTITION_SHIFT, STEP_MASK, STEPS
from mmreplay.sampling.warmth import Warmth
from mmreplay.storage import locking
from mmreplay.storage.format import episodes
from mmreplay.storage.reading.view import View

# The steps in a segment, which begins at a multiple of its size. The small ones serve the two ends of a
# partition, so that little is read again when those move.
SIZES = (1 << 18, 1 << 14, 1 << 10)
_AT_ONCE = 1 << 15  # numbers of rewards, which stay in the cache
_LEAST_READ = 1 << 24  # steps that `save` may read, however few were added since the store was opened
_STEPS_A_RUN = 32  # with fewer, reading the steps takes little longer than reading their saved runs

Bounds = Sequence[Sequence[int]]  # for each partition, the first step and the end


@dataclass(eq=False)
class Segment:
    """The runs among the live steps of a range of ids, in order of their first steps."""

    runs: np.ndarray
    returns: np.ndarray  # for each run, the sums of all the reward's numbers
    holes: bytes  # a digest of those in its range
    key: str | None  # a digest of all that it was made from, if a commit has the checksums for that
    edition: int
    updates: object


class Index:
    """For one thread at a time. Its methods run inside `view.read`."""

    def __init__(self, view: View, warmth: Warmth) -> None:
        self._view, self._warmth, self._added_before = view, warmth, view.total_added()
        self._standings: object = None
        self._history: object = None
        self._edition = self._reloads = self._deletions = 0
        self._holes: list[np.ndarray] = []  # for each partition, as of `edition`
        self._forget()

    def _forget(self) -> None:
        # A small segment lasts while a caller holds on to it.
        self._known: weakref.WeakValueDictionary[tuple[int, int], Segment] = weakref.WeakValueDictionary()
        self._large: dict[int, Segment] = {}
        # After a split, runs that were found before it may have an outdated episode.
        self._were_split = False
        self._saved: episodes.Segments | None = None

    def edition(self) -> int:
        """Goes up with any change to the steps, other than adding and evicting, and any change to ids."""
        view = self._view
        if view.standings is not self._standings:
            holes = [own.commit.holes for own in view.standings]
            history = view.history, view.mapper.checks
            if history != self._history:
                self._forget()
            is_same = (history, view.deletions) == (self._history, self._deletions)
            if not (is_same and all(map(np.array_equal, holes, self._holes))):
                self._edition += 1
                self._were_split |= self.has_splits
                self._holes, self._history, self._deletions = holes, history, view.deletions
            self._standings, self._reloads = view.standings, self._reloads + 1
        return self._edition

    def segments(self, bounds: Bounds, *, with_returns: bool = False) -> list[Segment]:
        """The segments that cover the bounds, in order. Unless `with_returns`, their returns may be old."""
        firsts = self._view.parts["first"].tolist()
        for start in [start for start in self._large if start & STEP_MASK < firsts[start >> PARTITION_SHIFT]]:
            del self._large[start]
        edition, updates, found = self.edition(), self._updates(), []
        for place in _cover(bounds):
            segment = self._known.get(place)
            if not segment or segment.edition != edition or (with_returns and segment.updates != updates):
                segment = self._renew(*place, with_returns)
            found.append(segment)
        return found

    def unread(self, bounds: Bounds) -> int:
        """How many steps `segments` would have to read."""
        self.edition()
        unknown = (place for place in _cover(bounds) if place not in self._known)
        return sum(end - start for start, end in unknown if self._key(start, end) not in self._load())

    def _renew(self, start: int, end: int, with_returns: bool) -> Segment:
        """Brings a segment up to date. It reads the steps only if no known or saved runs still apply."""
        edition, updates, known = self.edition(), self._updates(), self._known.get((start, end))
        holes, key = self._digest_of_holes(start, end), self._key(start, end)
        if known and known.holes == holes and (known.updates == updates or not with_returns):
            runs, returns, key, updates = known.runs, known.returns, known.key, known.updates
        elif known and key and known.key == key:
            runs, returns = known.runs, known.returns
        elif key and key in self._load():
            runs, returns = self._load()[key]
        else:
            runs, returns = self._read(start, end)
            if self._view.standings is not self._standings or updates != self._updates():
                key = None  # it may have read other steps or rewards than the key says
        if self._were_split:
            runs = with_current_episodes(self._view, runs)
        self._known[start, end] = segment = Segment(runs, returns, holes, key, edition, updates)
        if end - start == SIZES[0]:
            self._large[start] = segment
        return segment

    def _updates(self) -> object:
        """Changes whenever a reward may have. The first update of a field makes every view reload."""
        return self._reloads, self._view.updates() if self._has_updated_rewards() else None

    def _has_updated_rewards(self) -> bool:
        manifest = self._view.manifest
        return any(manifest.layout.placements[number].field.group == "reward" for number in manifest.updated)

    @property
    def has_splits(self) -> bool:
        """Whether a deletion has cut an episode in two."""
        return bool(self._view.parts["split_count"].any())

    @property
    def width(self) -> int:
        """How many numbers a reward has."""
        return sum(math.prod(placement.field.shape) for placement in self.rewards)

    @property
    def rewards(self) -> list[Placement]:
        """The reward's fields, whose numbers follow each other in a segment's `returns`."""
        return [own for own in self._view.manifest.layout.placements if own.field.group == "reward"]

    def _read(self, start: int, end: int) -> tuple[np.ndarray, np.ndarray]:
        runs, numbers = find_runs(self._view, start, end)
        self._warmth.count_batch(end - start)
        returns, size = np.zeros((self.width, len(runs))), max(1, _AT_ONCE // max(1, self.width))
        for low in range(0, end - start if len(returns) else 0, size):
            places = low + np.flatnonzero(numbers[low : low + size] >= 0)
            fields = (rewards_of(self._view, placement, start + places).T for placement in self.rewards)
            for sums, values in zip(returns, itertools.chain(*fields), strict=True):
                sums += np.bincount(numbers[places], values, len(runs))
        return runs, returns.T.copy()

    def _digest_of_holes(self, start: int, end: int) -> bytes:
        edges, low, high = self._holes[start >> PARTITION_SHIFT].ravel(), start & STEP_MASK, end & STEP_MASK
        first, last = int(edges.searchsorted(low, "right")), int(edges.searchsorted(high))
        return hashlib.blake2b(edges[first:last].tobytes() + bytes([first % 2]), digest_size=16).digest()

    def _key(self, start: int, end: int) -> str | None:
        view = self._view
        if end - start < SIZES[1] or self._has_updated_rewards():
            return None
        digest = hashlib.blake2b(
            f"{start} {end}".encode() + self._digest_of_holes(start, end), digest_size=16
        )
        extents = view.standings[start >> PARTITION_SHIFT].commit.extents
        low, high = start & STEP_MASK, end & STEP_MASK
        for number in (STEPS, *(placement.column for placement in self.rewards)):
            extent, span = extents[number], view.manifest.layout.columns[number].span
            if low % span or high % span or low // span < extent.first_sum or high > extent.settled:
                return None
            digest.update(extent.sums[low // span - extent.first_sum : high // span - extent.first_sum].data)
        return digest.hexdigest()

    # The saved segments. They are only a cache: one counts if its key is that of the steps as they are now.

    def _load(self) -> episodes.Segments:
        if self._saved is None:
            # Whoever checks each file wants to hear of damage, and so must read the steps themselves.
            view = self._view
            saved, has_splits = (
                ({}, False) if view.mapper.checks else episodes.read(view.manifest, self.width)
            )
            self._were_split |= has_splits
            self._saved = saved
        return self._saved

    def save(self) -> None:
        """Spares later handles the reading of a large store's steps, unless another is doing so right now."""
        self.edition()
        if self._has_updated_rewards():  # whoever folds them will save it
            return
        kept, manifest = self._worth_saving() if self._view.total >= SIZES[0] else {}, self._view.manifest
        if kept.keys() != self._load().keys():
            segments = {key: (own.runs, own.returns) for key, own in kept.items()}
            with contextlib.suppress(LockedError), locking.index_lock(manifest.root):
                episodes.write(manifest, segments, self.has_splits)

    def _worth_saving(self) -> dict[str, Segment]:
        view, kept = self._view, {}
        allowance = max(_LEAST_READ, view.total_added() - self._added_before)
        for start, end in _cover(view.parts[["first", "end"]].tolist()):
            key = self._key(start, end)
            is_known = key in self._load() or (start, end) in self._known
            if key and (is_known or allowance > 0):
                allowance -= 0 if is_known else end - start
                segment = self._renew(start, end, True)
                if segment.key == key and len(segment.runs) * _STEPS_A_RUN <= end - start:
                    kept[key] = segment
                elif not kept and end - start == SIZES[0]:
                    break  # the others are likely to be no use either
        return kept


def _cover(bounds: Bounds) -> Iterator[tuple[int, int]]:
    """The first id and the end of each segment."""
    least = SIZES[-1]
    for partition, (start, end) in enumerate(bounds):
        while start < end:
            fitting = (size for size in SIZES if start % size == 0 and start + size <= end)
            size = next(fitting, min(end - start, least - start % least))
            yield (partition << PARTITION_SHIFT) + start, (partition << PARTITION_SHIFT) + start + size
            start += size


def all_of(parts: Sequence[np.ndarray]) -> np.ndarray:
    """Arrays of runs as one. numpy would copy them a member at a time."""
    return np.concatenate([np.zeros(0, np.int64), *(part.view(np.int64) for part in parts)]).view(RUN)


def fewest_runs(runs: np.ndarray) -> np.ndarray:
    """The fewest runs that have the same steps, in order of episode and id."""
    if not len(runs):
        return runs
    runs = runs.take(runs["episode"].argsort(kind="stable"))
    ends = runs["time"] + runs["count"]
    begins = np.append(True, (np.diff(runs["episode"]) != 0) | (runs["time"][1:] != ends[:-1]))
    starts, owners = np.flatnonzero(begins), begins.cumsum() - 1
    whole, lasts = runs.take(starts), np.append(starts[1:], len(runs)) - 1
    whole["last"], whole["flags"] = runs["last"][lasts], runs["flags"][lasts]
    whole["count"] = ends[lasts] - whole["time"]
    strides = np.maximum(1, (whole["last"] - whole["first"]) // np.maximum(1, whole["count"] - 1))
    stride = strides[owners]
    is_even = runs["first"] == whole["first"][owners] + (runs["time"] - whole["time"][owners]) * stride
    is_even &= (runs["count"] == 1) | (runs["stride"] == stride)
    whole["stride"] = strides * np.logical_and.reduceat(is_even, starts)
    return whole
