"""The time of `checkpoint` on a live Atari store, whose writer has just been adding as fast as it can.

The store repeats recorded Seaquest play. It needs a --folder that is on a real disk.
"""

from __future__ import annotations

import argparse
import statistics
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from scale import Loop, check, describe, files, need_disk, timed

import mmreplay


def copied_bytes(checkpoint: Path) -> int:
    """The size of the files that have no other name."""
    return sum(status.st_size for status in map(Path.stat, files(checkpoint)) if status.st_nlink == 1)


def measure(path: Path, args: argparse.Namespace) -> None:
    need_disk(path.parent, 500 * (args.steps + args.rounds * args.between))
    loop = Loop(args.period)
    arrays, spaces = loop.steps(np.arange(loop.period)), (loop.play.observation_space, loop.play.action_space)

    def play(count: int) -> None:
        end = buffer.total_added + count
        while left := end - buffer.total_added:
            first = buffer.total_added % loop.period
            buffer.extend(*(array[first : first + left] for array in arrays))

    with mmreplay.create(path, *spaces, capacity=args.steps, seed=0) as buffer:
        play(args.steps)
        buffer.update_priorities(buffer.ids(), np.random.default_rng(0).uniform(0.1, 2, args.steps))
        seconds = []
        for number in range(args.rounds):
            play(args.between)
            buffer.update_priorities(buffer.sample(256, prioritized=True)["id"], np.ones(256))
            seconds.append(timed(partial(buffer.checkpoint, name := f"round-{number}")))
            copied = copied_bytes(path / "journal" / "checkpoints" / name)
            print(f"Checkpoint {number + 1}: {seconds[-1]:.3f} s, {copied / 1e6:.1f} MB copied", flush=True)
        print(
            f"{len(buffer):,} steps with priorities: median {statistics.median(seconds):.3f} s, "
            f"slowest {max(seconds):.3f} s"
        )
        print(f"The last one holds {describe(path / 'journal' / 'checkpoints' / name, len(buffer))}")

        expected = buffer.sample(256, prioritized=True)
        play(args.between)
        print(f"Restore: {timed(partial(buffer.restore, name)):.3f} s")
        batch = buffer.sample(256, prioritized=True)
        check(batch, loop.steps(expected["id"]))
        if not np.array_equal(batch["weight"], expected["weight"]):
            raise RuntimeError("the weights differ after the restore")
        print("The batch after it is right.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", help="where the store goes; by default the temporary folder")
    for name, default in {"steps": 1_000_000, "rounds": 5, "between": 10_000, "period": 10_000}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help="default: %(default)s")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="mmreplay-checkpoint-", dir=args.folder) as folder:
        measure(Path(folder) / "store", args)


if __name__ == "__main__":
    main()
