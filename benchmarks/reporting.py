"""The report against reading its store twice, in order and with a batch's usual keys. All files are cached.

Each store is timed in a new process, after a report on a few of its episodes has loaded the libraries.
"""

from __future__ import annotations

import argparse
import multiprocessing
import re
import runpy
import statistics
import tempfile
import threading
import time
from pathlib import Path

import data
import numpy as np
from gymnasium import spaces

import mmreplay

STEPS = 1_000_000


def write_atari(path: Path) -> None:
    """Real play over and over. The rewards tell the rounds apart, or all would be duplicates."""
    play = data.load("Seaquest", 10_000)
    with mmreplay.create(path, play.observation_space, play.action_space) as buffer:
        for number in range(STEPS // len(play)):
            for obs, action, reward, *rest in play.batches():
                buffer.extend(obs, action, reward + number, *rest)
            buffer.end_episode()


def write_vectors(path: Path) -> None:
    rng, is_last = np.random.default_rng(0), np.arange(1000) == 999
    with mmreplay.create(path, spaces.Box(-np.inf, np.inf, (17,)), spaces.Box(-1, 1, (6,))) as buffer:
        for _ in range(STEPS // 1000):
            obs, actions = rng.normal(size=(1001, 17)).cumsum(0), rng.uniform(-1, 1, (1000, 6))
            buffer.extend(obs[:-1], actions, rng.normal(size=1000), obs[1:], is_last & False, is_last)


def write_cameras(path: Path) -> None:
    """The notebooks' arm at 256x192, with a sensor's noise."""
    demonstrate = runpy.run_path(str(Path(__file__).parents[1] / "notebooks" / "toy_arm.py"))["demonstrate"]
    joints, camera = spaces.Box(-np.inf, np.inf, (3,)), spaces.Box(0, 255, (192, 256, 3), np.uint8)
    noise = np.random.default_rng(0).integers(0, 4, (120, *camera.shape), np.uint8)
    with mmreplay.create(path, spaces.Dict(top=camera, state=joints), joints, reward_space=None) as buffer:
        buffer.info["fps"] = 30
        for number in range(100):
            frames, states, actions, task = demonstrate(number, 100)
            frames = frames.repeat(2, 1).repeat(2, 2) ^ noise[: len(frames)]
            obs, next_obs = ({"top": frames[at], "state": states[at]} for at in (np.s_[:-1], np.s_[1:]))
            is_last = np.arange(len(actions)) == len(actions) - 1
            buffer.extend(obs, actions, None, next_obs, is_last, is_last & False)
            buffer.set_episode_info(number, {"task": task})


def write_video(path: Path) -> None:
    write_cameras(path.with_name("pixels"))
    mmreplay.export(path.with_name("pixels"), path.with_name("lerobot"), format="lerobot")
    mmreplay.import_dataset(path.with_name("lerobot"), path)


STORES = {
    "atari": ("1M steps of Seaquest", write_atari),
    "vectors": ("1M steps of 17 + 6 floats", write_vectors),
    "cameras": ("100 camera episodes, LZ4", write_cameras),
    "video": ("100 camera episodes, H.264", write_video),
}


def private_bytes() -> int:
    """Mapped files do not count, since the system takes them back when it needs the room."""
    return 1024 * int(re.findall(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def read_twice(path: Path) -> None:
    with mmreplay.open(path) as buffer:
        for _ in range(2):
            if sum(len(batch["id"]) for batch in buffer.epoch(256, shuffle=False)) != len(buffer):
                raise RuntimeError("an epoch missed steps")


def measure(path: Path, rounds: int) -> str:
    with mmreplay.open(path) as buffer:
        mmreplay.report(buffer.select(episodes=[0, 1, 2]))
    sizes, stop = [private_bytes()], threading.Event()

    def watch() -> None:
        while not stop.wait(0.01):
            sizes.append(private_bytes())

    (watcher := threading.Thread(target=watch)).start()
    mmreplay.report(path)
    stop.set()
    watcher.join()
    seconds: dict = {call: [] for call in (read_twice, mmreplay.health, mmreplay.report)}
    for _ in range(rounds):
        for call, taken in seconds.items():
            started = time.perf_counter()
            call(path)
            taken.append(time.perf_counter() - started)
    twice, checks, report = map(statistics.median, seconds.values())
    memory = f"{max(sizes) / 1e6:.0f} | {(max(sizes) - sizes[0]) / 1e6:.0f}"
    return f"{twice:.2f} | {checks:.2f} | {report:.2f} | {report / twice:.2f} | {memory}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stores", nargs="+", choices=STORES, default=STORES)
    parser.add_argument("--folder", type=Path, help="where the temporary files go")
    parser.add_argument("--rounds", type=int, default=1)
    args = parser.parse_args()
    print("| Store | Two reads, s | `health`, s | `report`, s | Report / two reads | Peak, MB | Growth, MB |")
    print("|---" + "|--:" * 6 + "|")
    for title, write in map(STORES.get, args.stores):
        with tempfile.TemporaryDirectory(dir=args.folder) as folder:
            write(path := Path(folder, "store"))
            with multiprocessing.get_context("spawn").Pool(1) as process:
                print(f"| {title} | {process.apply(measure, (path, args.rounds))} |", flush=True)


if __name__ == "__main__":
    main()
