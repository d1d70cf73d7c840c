"""Runs the gather kernel over a batch, mapping the files that it stops for."""

import numpy as np

from mmreplay.sampling.gather import Workspace, gather
from mmreplay.sampling.plan import Plan
from mmreplay.storage.native import address
from mmreplay.storage.view import View


class Gatherer:
    def __init__(self, view: View) -> None:
        self._view = view
        self._history = -1
        self._cursor = np.zeros(1, np.int64)
        self._cursor_word, self._cursor_address = self._cursor.data, address(self._cursor)

    def gather(self, plan: Plan, arrays: tuple[np.ndarray, ...], heads: int, tails: int, total: int) -> None:
        view = self._view
        if self._history != view.history:  # the codecs may have changed
            self._workspace, self._history = Workspace(view.manifest.layout), view.history
        self._cursor_word[0], start = 0, -1
        job = (plan.items, plan.item_count, id(arrays), heads, tails, total, 64, self._cursor_address)
        while (start := gather(view.address, self._workspace.address, *job, start)) >= 0:
            view.resolve(start)
