"""A PrioritizedSampler keeps its priorities in RAM and tells the storage nothing. This copies them."""

import os
import time
from typing import Any

import numpy as np
import torch

from mmreplay.compat._ring import Ring
from mmreplay.system.background import is_background_thread

_KEY = "max_priority"  # in the store's info
_SECONDS = 5.0


class PriorityKeeper:
    def __init__(self, ring: Ring, sampler: Any) -> None:
        self._ring, self.sampler, self._owner = ring, sampler, os.getpid()
        self._due = time.monotonic() + _SECONDS

    def _rows(self) -> tuple[np.ndarray, np.ndarray]:
        """The sampler's numbers for the filled rows, and their ids."""
        ring = self._ring
        places = np.arange(min(ring.size * ring.envs, self.sampler.max_size))
        return places, ring.ids(places // ring.envs, places % ring.envs)

    def has_saved(self) -> bool:
        return bool(self._ring.size) and _KEY in self._ring.buffer.info

    def restore(self) -> None:
        """The sampler must be empty."""
        places, ids = self._rows()
        buffer, sampler = self._ring.buffer, self.sampler
        priorities = torch.from_numpy(buffer.priorities(ids)).to(sampler.dtype)
        sampler.update_priority(torch.from_numpy(places), priorities)
        largest, place = sampler._max_priority
        if not sampler._max_priority_within_buffer:  # its row may be gone
            sampler._max_priority = largest.clamp(min=buffer.info[_KEY]), place

    def save_if_due(self) -> None:
        if time.monotonic() >= self._due:
            self.save()

    def save_at_the_end(self) -> None:
        """The garbage collector may run in a store's thread, which would wait for itself, or after rmtree."""
        if not is_background_thread() and self._ring.buffer.path.exists():
            self.save()

    def save(self) -> None:
        self._due, sampler, buffer = time.monotonic() + _SECONDS, self.sampler, self._ring.buffer
        if os.getpid() != self._owner or not sampler.alpha:  # a forked child may not write
            return
        places, ids = self._rows()
        if not len(ids):
            return
        masses = sampler._sum_tree[torch.from_numpy(places).to(sampler.device)]
        masses = torch.as_tensor(masses).numpy(force=True).astype(np.float64)
        priorities = np.maximum(masses ** (1 / sampler.alpha) - sampler._eps, 0)
        is_new = (masses > 0) & np.isfinite(priorities) & (priorities != buffer.priorities(ids))
        buffer.update_priorities(ids[is_new], priorities[is_new])
        if np.isfinite(largest := float(sampler.default_priority)):
            buffer.info[_KEY] = largest
