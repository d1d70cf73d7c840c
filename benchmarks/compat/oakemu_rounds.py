"""An add, a prioritized sample and an update. OakEmu-RL cannot be installed, so there is no original."""

import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from case import Case

from mmreplay.compat.oakemu import HostBatchArrays, PrioritizedExperienceReplayBuffer

CAPACITY, BATCH = 100_000, 32


def cases(folder: Path) -> Iterator[Case]:
    rng = np.random.default_rng(0)
    states, errors = rng.random((CAPACITY + 1, 17), np.float32), rng.normal(size=BATCH)
    buffer = PrioritizedExperienceReplayBuffer(CAPACITY, (17,), np.float32, path=folder / "oakemu", seed=0)
    zeros = np.zeros(CAPACITY, np.int64)
    buffer.add(states[:-1], zeros, zeros, states[1:], zeros, zeros + 1)
    out, turns = HostBatchArrays.allocate(BATCH, (17,), np.float32), itertools.cycle(range(CAPACITY))

    def play():
        turn = next(turns)
        buffer.add([states[turn]], [1], [0.5], [states[turn + 1]], [False], [1])
        indices, versions = buffer.sample_into(BATCH, arrays_out=out)
        buffer.update_priorities(indices, errors, versions)

    yield Case("PrioritizedExperienceReplayBuffer", "Vectors, prioritized, batch 32", play, None)
