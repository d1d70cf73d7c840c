"""Steps a second of examples/dqn.py on Atari, with our buffer and with Stable-Baselines3's.

Both runs live in this process and take short turns, so that the machine's drift hits them alike.
They have the same seed, and both learn from the first timed step on.
"""

from __future__ import annotations

import argparse
import itertools
import runpy
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

import mmreplay

SCRIPT = Path(__file__).resolve().parents[1] / "examples" / "dqn.py"
BUFFERS = ("mmreplay", "sb3")


def check_replay(path: Path, env: object, steps: int) -> None:
    """The emulator must give the stored frames again when it is fed the stored actions."""
    obs, _ = env.reset(seed=0)
    with mmreplay.open(path) as buffer:
        if buffer.total_added != steps:
            raise RuntimeError(f"{buffer.total_added} steps were stored, not {steps}")
        batch = buffer.get(np.arange(min(steps, 500)))
    for row, action in enumerate(batch["action"]):
        next_obs, _, terminated, truncated, _ = env.step(action)
        if not (np.array_equal(batch["obs"][row], obs) and np.array_equal(batch["next_obs"][row], next_obs)):
            raise RuntimeError(f"step {row} differs from what the game showed")
        obs = env.reset()[0] if terminated or truncated else next_obs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env", default="ALE/Seaquest-v5")
    parser.add_argument("--seconds", type=float, default=70, help="of turns, after the warm-up")
    parser.add_argument("--warm-up", type=int, default=5_000, help="steps that fill each buffer first")
    parser.add_argument("--turn", type=int, default=40, help="steps in a turn")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads(), help="of torch")
    parser.add_argument("--folder", help="where the stores go; by default the temporary folder")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    dqn = runpy.run_path(str(SCRIPT))
    with tempfile.TemporaryDirectory(prefix="mmreplay-training-", dir=args.folder) as folder:
        options = [f"--env={args.env}", f"--warm-up={args.warm_up}", f"--steps={10**9}"]
        options.append(f"--save-every={10**9}")  # the same for both, and it would fall into single turns
        runs = {
            name: dqn["train"](dqn["parse"]([f"{folder}/{name}", f"--buffer={name}", *options]))
            for name in BUFFERS
        }

        def advance(name: str, steps: int) -> float:
            started = time.perf_counter()
            for _ in itertools.islice(runs[name], steps):
                pass
            return time.perf_counter() - started

        for name in BUFFERS:
            advance(name, args.warm_up + args.turn)
        times = {name: [] for name in BUFFERS}
        deadline = time.perf_counter() + args.seconds
        while time.perf_counter() < deadline:
            for name in (*BUFFERS, *reversed(BUFFERS)):
                times[name].append(advance(name, args.turn))
        for run in runs.values():
            run.close()
        ours, theirs = (np.array(times[name]) for name in BUFFERS)
        steps = args.turn * len(ours)
        check_replay(
            Path(folder, "mmreplay", "replay"), dqn["make_env"](args.env), args.warm_up + args.turn + steps
        )

    low, median, high = np.percentile(theirs / ours, [25, 50, 75])
    print(f"{args.env}, {steps:,} timed steps each, torch threads: {args.threads}")
    print(f"Steps a second: {steps / ours.sum():.1f} with mmreplay, {steps / theirs.sum():.1f} with SB3")
    print(f"Ratio {theirs.sum() / ours.sum():.3f}")
    print(f"Turn by turn: median {median:.3f}, quartiles {low:.3f} and {high:.3f}")


if __name__ == "__main__":
    main()
