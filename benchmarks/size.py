"""Bytes on disk a step, everything counted, for closed stores of random Atari play."""

from __future__ import annotations

import argparse
import tempfile
import time
from pathlib import Path

import data
import numpy as np
from gymnasium import spaces

import mmreplay


def bytes_on_disk(path: Path) -> int:
    """The larger of the apparent and the allocated size, so that neither holes nor small files hide."""
    stats = [entry.lstat() for entry in (path, *path.rglob("*"))]
    return max(sum(stat.st_size for stat in stats), sum(stat.st_blocks * 512 for stat in stats))


def check_exact(path: Path, play: data.Play) -> None:
    """A size means nothing unless every step comes back."""
    keys = ("obs", "action", "reward", "next_obs", "terminated", "truncated")
    with mmreplay.open(path) as buffer:
        for ids in np.array_split(np.arange(len(play)), len(play) // 256 + 1):
            batch = buffer.get(ids)
            for key, expected in zip(keys, play.steps(ids), strict=True):
                if not np.array_equal(batch[key], expected):
                    raise RuntimeError(f"{key} differs from what was added, in steps {ids[0]} to {ids[-1]}")


def measure(path: Path, play: data.Play) -> tuple[float, float, float]:
    """Bytes a step as recorded and after compacting, and the seconds that compacting took."""
    with mmreplay.create(path, play.observation_space, play.action_space) as buffer:
        for batch in play.batches():
            buffer.extend(*batch)
    recorded = bytes_on_disk(path)
    check_exact(path, play)
    started = time.perf_counter()
    mmreplay.compact(path, "zstd")
    seconds = time.perf_counter() - started
    check_exact(path, play)
    return recorded / len(play), bytes_on_disk(path) / len(play), seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--games", nargs="+", choices=data.GAMES, default=data.GAMES)
    parser.add_argument("--steps", type=int, default=data.STEPS)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="mmreplay-size-") as folder:
        empty = Path(folder) / "empty"
        stacks = spaces.Box(0, 255, (4, 84, 84), np.uint8)
        mmreplay.create(empty, stacks, spaces.Discrete(18), capacity=1_000_000).close()
        print(f"An empty store: {bytes_on_disk(empty):,} bytes\n")
        print(f"| Bytes a step, {args.steps:,} steps | Recorded | After zstd | Compacting |")
        print("|---|---|---|---|", flush=True)
        for game in args.games:
            recorded, compacted, seconds = measure(Path(folder) / game, data.load(game, args.steps))
            row = f"{game} | {recorded:.1f} | {compacted:.1f} | {seconds:.0f} s"
            print(f"| {row} |", flush=True)


if __name__ == "__main__":
    main()
