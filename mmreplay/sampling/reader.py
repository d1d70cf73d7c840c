"""Turns a request into a batch: chooses the windows, then gathers their rows."""

import copy
from time import perf_counter
from typing import Any

import numpy as np

from mmreplay.errors import GoneError, NotEnoughData
from mmreplay.kernels.reading.gatherer import Gatherer
from mmreplay.kernels.reading.lookups import first_gone
from mmreplay.kernels.reading.offsets import Neighbours
from mmreplay.kernels.reading.selection import Selection
from mmreplay.kernels.reading.windows import CROSS, LOOKUP, PAD, TRANSITION, Rule
from mmreplay.layout.rows import STEP_MASK
from mmreplay.sampling.draw import draw, eligible, urn_of
from mmreplay.sampling.encoded import Encoded
from mmreplay.sampling.index import Index
from mmreplay.sampling.memory import BatchMemory
from mmreplay.sampling.plan import Plan, Window
from mmreplay.sampling.priorities import Priorities
from mmreplay.sampling.scope import Criteria, Scope
from mmreplay.sampling.shifting import Shifter
from mmreplay.sampling.warmth import SLOW_SECONDS, Warmth
from mmreplay.schema.fields import FieldPath
from mmreplay.schema.trees import Batch
from mmreplay.storage.reading.view import View

_MOST_PLANS = 256
_MOST_TRUSTED_BYTES = 4096  # of a row. Copying larger ones in vain would cost more than trust saves


class Reader:
    """For one thread at a time. Methods that read steps run inside `view.read`."""

    def __init__(self, view: View) -> None:
        self.view = view
        self.priorities = Priorities(view)
        self.gatherer = Gatherer(view)
        self._memory, self._warmth = BatchMemory(), Warmth(view)
        self._begin_index()
        self._encoded = Encoded(view, self.gatherer)
        self._plans: dict[tuple[Any, ...], Plan] = {}

    def _begin_index(self) -> None:
        self._keep_to(Scope(self.view, Index(self.view, self._warmth)))
        self._shifter = Shifter(self.scope)

    def _keep_to(self, scope: Scope) -> None:
        self.scope = scope
        self._selection = Selection(self.view, scope.limits)
        self._neighbours = Neighbours(self.view, scope.limits)
        self._trusts = True  # the last batch had no draw rejected, so the next may be taken on trust

    def narrowed(self, criteria: Criteria) -> "Reader":
        """The same reader over fewer steps. The two share their files, memory and priorities."""
        reader = copy.copy(self)
        reader._keep_to(Scope(self.view, self.scope.index, self.scope, criteria))
        return reader

    def plan(
        self,
        fields: tuple[Any, ...] | None,
        added: tuple[str, ...],
        summed: bool = False,
        observations: bool = False,
        *more: Any,
    ) -> Plan:
        """The plan for these arguments of `Plan`, which is made only once."""
        key: tuple[Any, ...] = (fields, added, summed, observations, *more)
        plan = self._plans.get(key)
        if plan is None:
            if len(self._plans) >= _MOST_PLANS:
                self._plans.clear()
            plan = self._plans[key] = Plan(self.view.manifest.layout, self._memory, *key)
        return plan

    def sample(
        self, plan: Plan, rule: Rule, count: int, seed: int, gamma: float, beta: float, out: Batch | None
    ) -> Batch:
        """Draws `count` windows, by priority if the plan has a weight."""
        began = perf_counter()
        tree = self.priorities.current() if plan.weight >= 0 else None
        selection = self._selection
        is_trusted = self._trusts and rule.kind <= TRANSITION and plan.item_bytes <= _MOST_TRUSTED_BYTES
        if is_trusted:
            urn = urn_of(self.scope, tree)[0]
            selection.begin(rule, count, 1)
            selection.assume_draws(urn, seed)
            arrays = self._fill(plan, (count,), gamma, out, began)
        if not is_trusted or selection.state.has_unfit:  # the same seed gives the same draws again
            self._trusts = draw(self.scope, selection, rule, count, tree, seed)
            arrays = self._fill(plan, rule.shape(count), gamma, out, began)
        if tree is not None:
            selection.weigh(tree, beta, arrays[plan.weight])
        return plan.batch(arrays, out)

    def get(self, plan: Plan, rule: Rule, ids: np.ndarray, gamma: float, out: Batch | None) -> Batch:
        """The windows that start at `ids`. Raises GoneError or NotEnoughData if one cannot."""
        began, selection = perf_counter(), self._selection
        if rule.kind <= TRANSITION and self.scope.is_whole and out is None:
            selection.begin(rule, ids.size, 1)
            selection.assume(ids)
            arrays = self._fill(plan, ids.shape, gamma, None, began)
            if not selection.state.has_unfit:
                return plan.batch(arrays, None)
        if self._select(rule, ids) < ids.size:
            self.require_live(ids)
            raise NotEnoughData(self._unfit(rule, ids[~np.isin(ids, self._selection.start_ids())][:1]))
        return plan.batch(self._fill(plan, ids.shape + rule.shape(0)[1:], gamma, out, began), out)

    def _unfit(self, rule: Rule, start: np.ndarray) -> str:
        if self._select(rule._replace(length=1), start):
            cause = f"its {'stream' if rule.kind == CROSS else 'episode'} has too few steps from there on"
        else:
            cause = "its first row needs the reward of the step before, which is gone"
        return f"no sequence of length {rule.length} starts at step {start[0]}: {cause}"

    def arrays(self, plan: Plan, rule: Rule, ids: np.ndarray, gamma: float = 1.0) -> tuple[np.ndarray, ...]:
        """The plan's outputs for a flat array of eligible ids, with text as it is stored."""
        began = perf_counter()
        return self._fill(plan, rule.shape(self._select(rule, ids)), gamma, None, began)

    def get_live(
        self,
        plan: Plan,
        rule: Rule,
        ids: np.ndarray,
        gamma: float = 1.0,
        out: Batch | None = None,
        size: int = 0,
    ) -> Batch | None:
        """The steps among `ids` that are still live and eligible, if any. `out` has `size` rows."""
        began, count = perf_counter(), self._select(rule, ids)
        if not count:
            return None
        if out is not None and count < size:
            out = plan.leading(out, size, count)
        return plan.batch(self._fill(plan, (count,), gamma, out, began), out)

    def frames(self, ids: np.ndarray, path: FieldPath) -> np.ndarray:
        """The values of an encoded field as frames. Raises GoneError if a step is not live."""
        if self._select(Rule(LOOKUP), ids) < ids.size:
            self.require_live(ids)
        paths = [placement.field.path for placement in self.view.manifest.layout.placements]
        is_next = path[0] == "next_obs"
        return self._encoded.frames(
            self._selection, paths.index(("obs", *path[1:]) if is_next else path), is_next
        )

    def eligible(self, rule: Rule, ids: np.ndarray) -> np.ndarray:
        """Those of the ids at which the rule lets a window start, in their order."""
        self._follow()
        return eligible(self._selection, rule, ids).copy()

    def count(self) -> int:
        if self.scope.is_whole:
            return self.view.count()
        self.scope.follow()
        return self.scope.count()

    def ids(self) -> np.ndarray:
        self.scope.follow()
        return np.concatenate([np.zeros(0, np.int64), *self.scope.id_pieces(STEP_MASK)])

    def _follow(self) -> None:
        if not self.scope.is_whole:
            self.scope.follow()

    def _select(self, rule: Rule, ids: np.ndarray) -> int:
        self._follow()
        self._selection.begin(rule, ids.size, rule.rows)
        self._selection.offer(ids)
        return self._selection.kept

    def _fill(
        self, plan: Plan, rows: tuple[int, ...], gamma: float, out: Batch | None, began: float
    ) -> tuple[np.ndarray, ...]:
        view, selection = self.view, self._selection
        if plan.layout is not view.manifest.layout:
            plan.adopt(view.manifest.layout)
        arrays = plan.arrays(rows, out)
        selection.state.gamma = gamma
        self.gatherer.gather(plan.layout, plan.items, plan.item_bytes, selection, arrays)
        if selection.state.has_unfit:
            return arrays
        frames = self._encoded.find(selection, plan.encoded) if plan.encoded else []
        for window in plan.windows:
            self._fill_window(plan, window, arrays)
            frames += self._encoded.find(self._neighbours, window.encoded)
        if frames:
            self._encoded.fill(frames, arrays)
        if view.is_cold or perf_counter() - began > SLOW_SECONDS:
            self._warmth.count_batch(selection.kept)
        return arrays

    def _fill_window(self, plan: Plan, window: Window, arrays: tuple[np.ndarray, ...]) -> None:
        selection = self._selection
        steps = selection.state.outcomes if window.of_outcome else selection.state.origins
        valid = self._neighbours.find(steps, selection.kept, window.offsets)
        self.gatherer.gather(plan.layout, window.items, window.item_bytes, self._neighbours, arrays)
        for position in window.masks:
            arrays[position][...] = valid.reshape(arrays[position].shape)

    def close(self) -> None:
        self.gatherer.close()
        self.view.close()
        self.priorities.tree = None
        self._memory.close()
        self._begin_index()  # which frees the old one

    def require_live(self, ids: np.ndarray) -> None:
        if (gone := first_gone(self.view, ids)) is not None:
            raise GoneError(f"step {gone} is not in the buffer: it was evicted, deleted or never added")
        if not self.scope.is_whole:
            self.scope.follow()
            if not (are_within := self.scope.limits.are_within(ids)).all():
                raise GoneError(f"step {ids[~are_within][0]} is in the buffer, but not in this view")

    def shift(self, ids: np.ndarray, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        self.require_live(ids)
        return self._shifter.shift(self.scope.limits, ids, offsets)

    def advance(self, ids: np.ndarray, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Like `shift` forwards, but with how many steps each id went."""
        self.require_live(ids)
        moved, rests = self._shifter.move(self.scope.limits, ids, offsets)
        return moved, offsets - rests

    def look_up_priorities(self, ids: np.ndarray) -> np.ndarray:
        self.require_live(ids)
        return self.priorities.current().priorities(ids)

    def follow(self, first: int, length: int) -> np.ndarray:
        """Up to `length` steps of an episode from `first` on."""
        start = np.array([first])
        self.require_live(start)
        self._select(Rule(PAD, length), start)
        ids = self._selection.origin_ids()
        return ids[ids >= 0]
