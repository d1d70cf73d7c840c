"""Moves ids along their episodes: by following links, until that has cost as much as using the index."""

import numpy as np

from mmreplay.kernels.reading.limits import Limits
from mmreplay.kernels.reading.lookups import Shift
from mmreplay.sampling.index import all_of, fewest_runs
from mmreplay.sampling.scope import Scope

# What it costs to bring the runs up to date, in the time that it takes to follow a link.
_LEAST_COST, _RUN_COST, _STEP_COST = 100_000, 50, 2


class Shifter:
    """Keeps the whole store's runs. Steps that are newer than those are walked."""

    def __init__(self, whole: Scope) -> None:
        self._whole, self._runs, self._edition = whole, all_of([]), -1
        self._credit, self._granted = np.array([_LEAST_COST]), _LEAST_COST

    def shift(self, limits: Limits, ids: np.ndarray, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The ids moved, and whether each went the whole way. Takes C-ordered live ids, and their offsets."""
        moved, rests = self.move(limits, ids, offsets)
        return moved, np.asarray(rests == 0)

    def move(self, limits: Limits, ids: np.ndarray, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The same, but with what is left of each forward offset."""
        whole, index = self._whole, self._whole.index
        if self._edition != index.edition():
            self._runs = all_of([])
        shift = Shift(whole.view, limits, ids, offsets)
        while not shift.run(self._runs, self._credit):
            whole.follow()
            walked = self._granted - int(self._credit[0])
            cost = _LEAST_COST + _RUN_COST * len(self._runs) + _STEP_COST * index.unread(whole.bounds)
            if walked >= cost:
                self._edition, self._runs, walked = index.edition(), fewest_runs(whole.exact()[0].runs), 0
                cost = _LEAST_COST + _RUN_COST * len(self._runs)
            self._granted, self._credit[0] = cost, cost - walked
        return shift.ids, shift.rests
