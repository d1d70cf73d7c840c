"""An append and a sample of 32 items, each the gradient and Hessian of 20 parameters."""

from collections.abc import Iterator
from pathlib import Path

import mpcrl
import numpy as np
from case import Case

from mmreplay.compat.mpcrl import ExperienceReplay


def cases(folder: Path) -> Iterator[Case]:
    rng = np.random.default_rng(0)
    gradient, hessian = rng.random(20), rng.random((20, 20))

    def round_on(memory):
        memory.extend((gradient.copy(), hessian.copy()) for _ in range(memory.maxlen))

        def play():
            memory.append((gradient.copy(), hessian.copy()))
            return list(memory.sample())

        return play

    # mpcrl's draw takes time in proportion to the length, so the ratio depends on it.
    for maxlen in (100, 10_000):
        settings = {"maxlen": maxlen, "sample_size": 32, "include_latest": 4, "seed": 0}
        ours = ExperienceReplay(**settings, path=folder / f"mpcrl-{maxlen}")
        original = mpcrl.ExperienceReplay(**settings)
        yield Case("ExperienceReplay", f"{maxlen:,} Hessians, batch 32", round_on(ours), round_on(original))
