"""Private memory of the classes for Atari, with a million steps of Seaquest."""

import argparse
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
from gymnasium import spaces

sys.path.append(str(Path(__file__).parents[1]))
import data  # noqa: E402
from scale import describe, private_megabytes  # noqa: E402

ENVS = 4


def sb3(path: Path, play: data.Play, steps: int) -> tuple[object, Callable[..., None]]:
    from mmreplay.compat.sb3 import ReplayBuffer

    buffer = ReplayBuffer(steps, play.observation_space, play.action_space, "cpu", ENVS, path=path)
    infos = [{}] * ENVS
    return buffer, lambda obs, action, reward, after, done: buffer.add(
        obs, after, action, reward, done, infos
    )


def xuance(path: Path, play: data.Play, steps: int) -> tuple[object, Callable[..., None]]:
    from mmreplay.compat.xuance import DummyOffPolicyBuffer_Atari

    space = spaces.Box(0, 255, (84, 84, 4), np.uint8)
    buffer = DummyOffPolicyBuffer_Atari(space, play.action_space, None, ENVS, steps, 32, path=path)

    def store(obs, action, reward, after, done):
        buffer.store(
            np.stack(obs.swapaxes(0, 1), -1), action, reward, done, np.stack(after.swapaxes(0, 1), -1)
        )

    return buffer, store


def mapped(play: data.Play, folder: Path) -> data.Play:
    """The same play with its frames in a file, so that they are no private memory."""
    np.save(folder / "frames.npy", play.frames)
    return data.Play(**vars(play) | {"frames": np.load(folder / "frames.npy", mmap_mode="r")})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", choices=["sb3", "xuance"])
    parser.add_argument("--steps", type=int, default=1_000_000)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=data.CACHE.parent) as folder:
        play, path = mapped(data.load("Seaquest"), Path(folder)), Path(folder, "store")
        buffer, store = globals()[args.library](path, play, args.steps)
        empty = peak = private_megabytes()
        starts = np.arange(ENVS) * (len(play) // ENVS)
        for row in range(args.steps // ENVS):
            store(*play.steps((starts + row) % len(play))[:5])
            if row % 100 == 99:
                buffer.sample(32)
                peak = max(peak, private_megabytes())
        buffer.close()
        print(f"{args.library}: {peak:.0f} MB of private memory at most, {empty:.0f} MB of it while empty")
        print(f"{args.steps:,} steps: {describe(path, args.steps)}")


if __name__ == "__main__":
    main()
