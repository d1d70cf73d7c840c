"""Asking the shards for a draw, with what the last such draw taught about its cost."""

import math

from mmreplay.errors import NotEnoughData
from mmreplay.ray import _wire
from mmreplay.ray._calls import Shards
from mmreplay.ray._race import Arrivals, Rate, Request, guess_horizon
from mmreplay.sampling.draw import nothing_eligible

_STRETCHES = (1.0, 1.25, 8.0, math.inf)  # of the horizon, in the tries of one draw
_MOST_REMEMBERED = 256


class Collector:
    def __init__(self, shards: Shards) -> None:
        self._shards = shards
        self._lessons: dict[Request, tuple[dict[int, Rate], dict[int, float]]] = {}  # rates, and bytes sent

    def collect(self, request: Request, seed: int, *, skips: bool) -> list[Arrivals]:
        """Parts that hold at least the batch."""
        shards, (rates, sizes) = self._shards, self._lessons.get(request, ({}, {}))
        for stretch in _STRETCHES:
            if len(shards.actors) == 1 or stretch == math.inf:
                horizon = math.inf
            else:  # the first draw of a kind begins by asking for the masses
                horizon = stretch * guess_horizon(rates, request.count, seed) if rates else 0.0
            [question] = _wire.cut((request, seed, horizon), 1)  # Ray takes far longer to pickle them
            asked = {s: (question, _wire.pieces_for(1.3 * sizes.get(s, 0))) for s in shards.numbers}
            parts, tops, sizes = {}, {}, dict(sizes)
            for shard, answer in shards.ask("draw", asked, skips=skips).items():
                pieces = [answer] if isinstance(answer, bytes) else answer
                parts[shard], tops[shard] = _wire.join(pieces)
                sizes[shard] = max(0.98 * sizes.get(shard, 0), sum(map(len, pieces)))
            rates = {shard: part.rate for shard, part in parts.items()}
            if len(self._lessons) >= _MOST_REMEMBERED:
                self._lessons.clear()
            self._lessons[request] = rates, sizes
            shards.note_tops(tops)
            if sum(len(part.times) for part in parts.values()) >= request.count:
                return list(parts.values())
            if horizon == math.inf:
                break
        steps = sum(part.steps for part in parts.values())
        raise NotEnoughData(nothing_eligible(request.rule, steps) if steps else "the buffer is empty")
