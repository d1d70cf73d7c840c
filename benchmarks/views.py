"""What views, splits and the table of episodes cost, beside the same work on a whole or a smaller store.

Episodes have 100 steps. They are laid out in three ways: one after the other, as an import writes them; by 64
streams that take even turns; and by 64 that each miss a turn after an episode, as `Record` writes them.
"""

from __future__ import annotations

import argparse
import statistics
import tempfile
import tracemalloc
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from gymnasium import spaces
from timing import TURN_SECONDS, in_turns, repeat

import mmreplay

LENGTH, STREAMS, OBS, ACTION = 100, 64, 17, 6
LAYOUTS = ("one stream", "even turns", "uneven turns")


def build(path: Path, layout: str, steps: int) -> Path:
    box = partial(spaces.Box, -np.inf, np.inf)
    rows = 100_000 if layout == LAYOUTS[0] else STREAMS
    obs, actions = np.zeros((rows, OBS), np.float32), np.zeros((rows, ACTION), np.float32)
    rewards, never, times = np.ones(rows, np.float32), np.zeros(rows, bool), np.arange(rows)
    with mmreplay.create(path, box((OBS,)), box((ACTION,))) as buffer:
        if layout == LAYOUTS[0]:
            for _ in range(steps // rows):
                buffer.extend(obs, actions, rewards, obs, times % LENGTH == LENGTH - 1, never)
        else:
            period = LENGTH + (layout == LAYOUTS[2])
            for turn in range(steps // rows * period // LENGTH):
                phases = (times * 7 + turn) % period
                buffer.add_vector(
                    obs, actions, rewards, obs, phases == LENGTH - 1, never, mask=phases < LENGTH
                )
    return path


def medians(calls: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    for call in calls.values():
        repeat(call, 2 * TURN_SECONDS)  # maps the files
    turns = {name: lambda call=call: repeat(call, TURN_SECONDS)[0] for name, call in calls.items()}
    return {name: statistics.median(seconds) for name, seconds in in_turns(turns, rounds).items()}


def fresh_table(path: Path) -> int:
    """A new handle knows nothing but what is on disk."""
    with mmreplay.open(path) as buffer:
        if buffer.episodes.table()["length"].sum() != len(buffer):
            raise RuntimeError("the table lacks steps")
        return len(buffer.episodes)


def row(work: str, layout: str, seconds: float, peer: str, peer_seconds: float) -> None:
    cells = (
        work,
        layout,
        f"{seconds * 1e3:.3g}",
        peer,
        f"{peer_seconds * 1e3:.3g}",
        f"{seconds / peer_seconds:.2f}",
    )
    print(f"| {' | '.join(cells)} |", flush=True)


def measure_views(path: Path, layout: str, rounds: int) -> int:
    """Returns the bytes that a view of half the episodes keeps once it has been drawn from."""
    with mmreplay.open(path, seed=0) as buffer:
        ids = np.random.default_rng(0).permutation(buffer.episodes.table()["id"])
        chosen = {"a half": ids[: len(ids) // 2], "a thousandth": ids[: max(1, len(ids) // 1000)]}
        views = {name: buffer.select(episodes=own) for name, own in chosen.items()}
        for prioritized in (False, True):
            calls = {name: partial(view.sample, 256, prioritized=prioritized) for name, view in views.items()}
            seconds = medians({**calls, "all": partial(buffer.sample, 256, prioritized=prioritized)}, rounds)
            for name, call in calls.items():
                if not np.isin(call(fields=["episode"])["episode"], chosen[name]).all():
                    raise RuntimeError(f"the view of {name} gave other steps")
                work = f"`sample(256)`{' by priority' * prioritized} from {name}"
                row(work, layout, seconds[name], "The whole store", seconds["all"])
        # A view does part of its work when it is first used, so that counts.
        making = {
            f"`select` of {len(ids):,} episodes": lambda: buffer.select(episodes=ids).sample(1),
            "`split` of them": lambda: [view.sample(1) for view in buffer.split(0.1)],
        }
        seconds = medians({**making, "table": lambda: buffer.episodes.table()}, rounds)
        for name in making:
            row(f"{name}, and a first draw", layout, seconds[name], "`episodes.table()`", seconds["table"])
        tracemalloc.start()
        (view := buffer.select(episodes=chosen["a half"])).sample(1)
        kept = tracemalloc.get_traced_memory()[0] // len(view.episodes)
        tracemalloc.stop()
    return kept


def measure_table(folder: Path, large: Path, steps: int, rounds: int) -> None:
    """The smaller store has as many episodes, so equal times mean that the steps do not count."""
    small = folder / "small"
    with mmreplay.create(small, spaces.Discrete(1), spaces.Discrete(1)) as buffer:
        zeros = np.zeros(steps // 10, np.int64)
        ends = np.arange(1, len(zeros) + 1) % (LENGTH // 10) == 0
        buffer.extend(zeros, zeros, zeros, zeros, ends, zeros > 0)
    seconds = medians({"large": partial(fresh_table, large), "small": partial(fresh_table, small)}, rounds)
    work = f"Opening {steps:,} steps, and the table of their {fresh_table(large):,} episodes"
    row(work, LAYOUTS[0], seconds["large"], "As many episodes in a tenth of the steps", seconds["small"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10_000_000)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--folder", type=Path, help="where the stores go, one at a time")
    args = parser.parse_args()
    print("| Work | Layout | ms | Beside | ms | Ratio |\n|---|---|--:|---|--:|--:|")
    kept = {}
    for layout in LAYOUTS:
        with tempfile.TemporaryDirectory(dir=args.folder) as folder:
            path = build(Path(folder) / "store", layout, args.steps)
            if layout == LAYOUTS[0]:
                measure_table(Path(folder), path, args.steps, args.rounds)
            kept[layout] = measure_views(path, layout, args.rounds)
    print(f"\nBytes that a view keeps for each episode: {kept}")


if __name__ == "__main__":
    main()
