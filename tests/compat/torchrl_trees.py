"""Plain segment trees for TorchRL's PrioritizedSampler.

Its compiled ones load only beside the PyTorch release that its wheel was built for.
"""

import numpy as np
import torch
from torchrl.data.replay_buffers.samplers import prioritized


class SumTree:
    empty, reduce = 0.0, staticmethod(np.sum)

    def __init__(self, size):
        self.values = np.full(size, self.empty, np.float32)

    def __getitem__(self, index):
        values = self.values[np.asarray(index)]
        return torch.as_tensor(values) if isinstance(index, torch.Tensor) else values

    def __setitem__(self, index, values):
        self.values[np.asarray(index)] = np.asarray(values)

    def query(self, first, end):
        return float(self.reduce(self.values[first:end]))

    def scan_lower_bound(self, masses):
        return np.searchsorted(np.cumsum(self.values), np.asarray(masses))


class MinTree(SumTree):
    empty, reduce = np.finfo(np.float32).max, staticmethod(np.min)


def supply():
    if prioritized.SumSegmentTreeFp32 is None:
        prioritized.SumSegmentTreeFp32 = prioritized.SumSegmentTreeFp64 = SumTree
        prioritized.MinSegmentTreeFp32 = prioritized.MinSegmentTreeFp64 = MinTree
