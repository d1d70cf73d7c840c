"""Exact draws over all shards, usually in one round trip.

Each shard proposes steps at the times of a Poisson process whose rate is its mass now, and drops those that
are not eligible. Merged by time, the rest are independent draws from the eligible steps of the whole buffer,
and the batch is the first of them. A shard sends what arrives before a horizon. The handle guesses that from
the masses it saw last, and asks again with the same seed if too few arrived. So the guess affects the cost,
and never the batch.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from mmreplay.errors import NotEnoughData
from mmreplay.kernels.priorities.powers import EPSILON
from mmreplay.kernels.priorities.tree import SumTree
from mmreplay.kernels.reading.selection import propose
from mmreplay.layout.rows import PARTITION_SHIFT
from mmreplay.ray.sharded import wire
from mmreplay.ray.sharded.calls import Shards
from mmreplay.sampling.draw import nothing_eligible
from mmreplay.sampling.plan import Plan
from mmreplay.sampling.reader import Reader
from mmreplay.sampling.requests import Request
from mmreplay.schema.trees import Batch

_FEWEST, _MOST = 64, 1 << 16  # proposals that are judged at once
_STRETCHES = (1.0, 1.25, 8.0, math.inf)  # of the horizon, in the tries of one draw
_MOST_REMEMBERED = 256


class Rate(NamedTuple):
    mass: float
    share: float  # of the mass that is eligible; an estimate


class Arrivals(NamedTuple):
    times: np.ndarray
    arrays: tuple[np.ndarray | wire.Stacks, ...]  # the plan's outputs
    priorities: np.ndarray | None
    rate: Rate
    steps: int  # that are live


def _clock(seed: int, shard: int) -> np.random.Generator:
    return np.random.default_rng((seed, shard, 0))


def arrivals(reader: Reader, request: Request, count: int, shard: int, seed: int, horizon: float) -> Arrivals:
    """A shard's part. It runs inside `view.read`."""
    plan, steps = reader.plan(*request.keys), reader.view.count()
    tree, rule = reader.priorities.current() if plan.weight >= 0 else None, request.rule
    if not steps or not rule.could_fit(steps):
        return Arrivals(np.zeros(0), (), None, Rate(0.0, 0.0), steps)
    times, ids, rate = _run(reader, request, count, tree, shard, seed, horizon)
    if not len(ids):
        return Arrivals(times, (), None, rate, steps)
    arrays = reader.arrays(plan, rule, ids, request.gamma)
    for output, array in zip(plan.outputs, arrays, strict=True):
        if output.path in (("id",), ("episode",)):
            array |= shard << PARTITION_SHIFT  # which leaves the -1 of padding as it is
    given = None if tree is None else tree.priorities(ids)
    return Arrivals(times, _packed(plan, arrays, len(ids)), given, rate, steps)


def _packed(plan: Plan, arrays: tuple[np.ndarray, ...], count: int) -> tuple[Any, ...]:
    packed: list[Any] = list(arrays)
    for placement in filter(wire.is_worth_pooling, plan.layout.placements):
        paths = placement.field.path, ("next_obs", *placement.field.path[1:])
        shapes = {i: output.shape for i, output in enumerate(plan.outputs) if output.path in paths}
        for shape in set(shapes.values()):  # `obs` and `next_obs` differ if their windows do
            chosen = [position for position in shapes if shapes[position] == shape]
            windows = np.arange(count).repeat(arrays[chosen[0]].nbytes // (count * placement.field.size))
            pooled = wire.pooled(placement, [arrays[position] for position in chosen], windows)
            for position, stacks in zip(chosen, pooled, strict=True):
                packed[position] = stacks
    return tuple(packed)


def _run(
    reader: Reader, request: Request, count: int, tree: SumTree | None, shard: int, seed: int, horizon: float
) -> tuple[np.ndarray, np.ndarray, Rate]:
    """The horizon only decides where this stops, so a later one gives the same arrivals and more."""
    view = reader.view
    clock, chooser = _clock(seed, shard), np.random.default_rng((seed, shard, 1))
    mass = float(view.total) if tree is None else tree.total
    times, ids, now, proposed, kept, size = [], [], 0.0, 0, 0, max(count, _FEWEST)
    # By this many proposals, looking at every step costs little more.
    while kept < count and now <= horizon and proposed < max(4 * count, view.total // 4):
        candidates = propose(view, tree, int(chooser.integers(1 << 62)), size)
        moments = now + clock.standard_exponential(size).cumsum() / mass
        eligible = reader.eligible(request.rule, candidates)
        times.append(moments if len(eligible) == size else moments[np.isin(candidates, eligible)])
        ids.append(eligible)
        now, proposed, kept = float(moments[-1]), proposed + size, kept + len(eligible)
        size = min(_MOST, max(_FEWEST, proposed // 2))
    share = kept / proposed
    if kept < count and now <= horizon:  # the same process goes on, at the rate of the eligible steps alone
        reader.scope.follow()
        starts = np.concatenate([reader.eligible(request.rule, piece) for piece in reader.scope.id_pieces()])
        masses = np.ones(len(starts)) if tree is None else tree.masses(starts)
        share = float(masses.sum()) / mass
        if len(starts):
            times.append(now + clock.standard_exponential(count - kept).cumsum() / masses.sum())
            ids.append(chooser.choice(starts, count - kept, p=masses / masses.sum()))
    moments = np.concatenate(times)[:count]
    arrived = int(moments.searchsorted(horizon, "right"))
    return moments[:arrived], np.concatenate(ids)[:arrived], Rate(mass, share)


class Collector:
    """The handle's part. It remembers the last draw of each kind, to guess what the next one needs."""

    def __init__(self, shards: Shards) -> None:
        self._shards = shards
        # For a request and its count: each shard's rate, and the bytes that it sent.
        self._last: dict[tuple[Request, int], tuple[dict[int, Rate], dict[int, float]]] = {}

    def collect(self, request: Request, count: int, seed: int, *, skips: bool) -> list[Arrivals]:
        """Parts that hold at least the batch."""
        shards, (rates, sizes) = self._shards, self._last.get((request, count), ({}, {}))
        for stretch in _STRETCHES:
            if len(shards.actors) == 1 or stretch == math.inf:
                horizon = math.inf
            else:  # the first draw of a kind begins by asking for the masses
                horizon = stretch * _guess_horizon(rates, count, seed) if rates else 0.0
            [question] = wire.cut((request, count, seed, horizon), 1)  # Ray takes far longer to pickle them
            asked = {s: (question, wire.pieces_for(1.3 * sizes.get(s, 0))) for s in shards.numbers}
            parts, tops, sizes = {}, {}, dict(sizes)
            for shard, answer in shards.ask("draw", asked, skips=skips).items():
                pieces = [answer] if isinstance(answer, bytes) else answer
                parts[shard], tops[shard] = wire.join(pieces)
                sizes[shard] = max(0.98 * sizes.get(shard, 0), sum(map(len, pieces)))
            rates = {shard: part.rate for shard, part in parts.items()}
            if len(self._last) >= _MOST_REMEMBERED:
                self._last.clear()
            self._last[request, count] = rates, sizes
            shards.note_tops(tops)
            if sum(len(part.times) for part in parts.values()) >= count:
                return list(parts.values())
            if horizon == math.inf:
                break
        steps = sum(part.steps for part in parts.values())
        raise NotEnoughData(nothing_eligible(request.rule, steps) if steps else "the buffer is empty")


def _guess_horizon(rates: Mapping[int, Rate], count: int, seed: int) -> float:
    """A time by which slightly more than `count` steps will have arrived, if little has changed."""
    mass, eligible = sum(p.mass for p in rates.values()), sum(p.mass * p.share for p in rates.values())
    if not eligible:
        return math.inf
    share = min(1.0, eligible / mass)
    proposals = (1.02 * count + 1 + 3 * math.sqrt(count * (1 - share))) / share
    if proposals * len(rates) > _MOST:
        return (proposals + 3 * math.sqrt(proposals)) / mass
    # The handle can read the shards' clocks, which spares the margin that chance would call for.
    rank = int(proposals)
    times = [_clock(seed, s).standard_exponential(rank).cumsum() / p.mass for s, p in rates.items() if p.mass]
    return float(np.partition(np.concatenate(times), rank - 1)[rank - 1])


def merge(
    parts: list[Arrivals], plan: Plan, shape: tuple[int, ...], exponent: float, out: Batch | None
) -> Batch:
    """The earliest arrivals, in order of time. `exponent` is that of the weights, alpha times beta."""
    count, arrays = shape[0], plan.arrays(shape, out)
    homes = np.repeat(np.arange(len(parts)), [len(part.times) for part in parts])
    homes = homes[np.argsort(np.concatenate([part.times for part in parts]), kind="stable")[:count]]
    given = np.empty(count)
    for number in np.unique(homes).tolist():
        part, rows = parts[number], np.flatnonzero(homes == number)
        for target, source in zip(arrays, part.arrays, strict=True):
            if isinstance(source, wire.Stacks):
                source.scatter(target, rows)
            else:
                target[rows] = source[: len(rows)]
        if part.priorities is not None:
            given[rows] = part.priorities[: len(rows)]
    if plan.weight >= 0:
        logarithms = np.log(given + EPSILON)
        arrays[plan.weight][:] = np.exp((logarithms.min() - logarithms) * min(exponent, 1e300))
    return plan.batch(arrays, out)
