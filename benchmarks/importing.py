"""The time and private memory of importing, beside just reading and decoding the same source.

The sources are made once and cached in build/bench-data. Each measurement runs in a fresh process.
"""

from __future__ import annotations

import argparse
import contextlib
import gzip
import multiprocessing
import shutil
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import data
import h5py
import numpy as np
from scale import private_megabytes

import mmreplay

GAME = "Seaquest"
BLOCK = 100_000  # rows of the D4RL file that are made, or read, at a time
WARM_UP = 2_000


def expect(batch: dict[str, np.ndarray], **expected: np.ndarray) -> None:
    for key, values in expected.items():
        if not np.array_equal(batch[key], values):
            raise RuntimeError(f"{key} differs from the source")


def logged_rows(play: data.Play, start: int, stop: int) -> np.ndarray:
    """The play's step in each row of an endless Dopamine log of it, or -1 for padding."""
    starts = np.flatnonzero(np.concatenate([[True], (play.terminated | play.truncated)[:-1]]))
    whole_episodes = np.insert(np.arange(starts[-1]), np.repeat(starts[:-1], data.STACK - 1), -1)
    return whole_episodes[np.arange(start, stop) % len(whole_episodes)]


@dataclass(frozen=True)
class DqnReplay:
    """One file of the logger. In all but number 0, the oldest row is in the last slot."""

    number: int

    def name(self, size: int) -> str:
        return f"dqn-replay-{GAME}-{self.number}-{size}"

    def rows(self, play: data.Play, size: int) -> np.ndarray:
        return logged_rows(play, max(0, self.number * size - 1), (self.number + 1) * size - 1)

    def make(self, path: Path, size: int) -> None:
        play = data.load(GAME)
        rows = self.rows(play, size)
        slots = np.roll(rows, -1) if self.number else np.append(rows, -1)
        columns = {
            "observation": play.frames[play.frame_index[:, -2]],
            "action": play.action.astype(np.int32),
            "reward": play.reward.clip(-1, 1),
            "terminal": (play.terminated | play.truncated).astype(np.uint8),
        }
        path.mkdir()
        for key, values in columns.items():
            header = np.lib.format.header_data_from_array_1_0(values) | {"shape": (size, *values.shape[1:])}
            # Dopamine's level 9 is many times slower to write.
            with gzip.open(path / f"$store$_{key}_ckpt.{self.number}.gz", "wb", compresslevel=6) as file:
                np.lib.format.write_array_header_1_0(file, header)
                for part in np.array_split(slots, size // 1_000 + 1):
                    block = values[part]
                    block[part < 0] = 0
                    file.write(block.tobytes())
        with gzip.open(path / f"add_count_ckpt.{self.number}.gz", "wb") as file:
            np.save(file, np.array((self.number + 1) * size - 1))

    def decode(self, path: Path) -> None:
        for name in path.iterdir():
            with gzip.open(name) as file:
                while file.read(1 << 20):
                    pass

    def load(self, path: Path, store: Path) -> None:
        mmreplay.import_dataset(path, store, format="dqn-replay")

    def check(self, buffer: mmreplay.ReplayBuffer, size: int) -> None:
        play = data.load(GAME)
        rows = self.rows(play, size)
        rows = rows[rows >= 0]
        expect({"steps": len(buffer)}, steps=len(rows))
        ids = np.linspace(data.STACK, len(rows) - 1, 500).astype(np.int64)
        obs, action, reward, _, terminated, truncated = play.steps(rows[ids])
        index = play.frame_index[rows[ids]]
        obs[index[:, :-1] == index[:, 1:]] = 0  # the recording pads with the first frame
        ends = terminated | truncated
        expect(buffer.get(ids), obs=obs, action=action, reward=reward.clip(-1, 1), terminated=ends)


@dataclass(frozen=True)
class D4rl:
    """HalfCheetah's shapes and time limit, with random values."""

    def name(self, size: int) -> str:
        return f"d4rl-{size}.hdf5"

    def block(self, start: int, size: int) -> dict[str, np.ndarray]:
        rng, episodes = np.random.default_rng(start), BLOCK // 1_000
        states = rng.standard_normal((episodes, 1_001, 17), np.float32)
        columns = {
            "observations": states[:, :-1].reshape(-1, 17),
            "next_observations": states[:, 1:].reshape(-1, 17),
            "actions": np.tanh(rng.standard_normal((BLOCK, 6), np.float32)),
            "rewards": rng.standard_normal(BLOCK, np.float32),
            "terminals": np.zeros(BLOCK, bool),
            "timeouts": np.arange(BLOCK) % 1_000 == 999,
        }
        return {key: values[: size - start] for key, values in columns.items()}

    def make(self, path: Path, size: int) -> None:
        blocks = [self.block(start, size) for start in range(0, size, BLOCK)]
        with h5py.File(path, "w") as file:
            for key in blocks[0]:
                file.create_dataset(key, data=np.concatenate([b[key] for b in blocks]), compression="gzip")

    def decode(self, path: Path) -> None:
        """Whole arrays, as D4RL reads them, so that no chunk is unpacked twice."""
        with h5py.File(path) as file:
            for array in file.values():
                array[:]

    def load(self, path: Path, store: Path) -> None:
        mmreplay.import_dataset(path, store, format="d4rl")

    def check(self, buffer: mmreplay.ReplayBuffer, size: int) -> None:
        expect({"steps": len(buffer)}, steps=size)
        for start in {0, (size - 1) // BLOCK * BLOCK}:
            block = self.block(start, size)
            expect(
                buffer.get(start + np.arange(len(block["rewards"]))),
                obs=block["observations"],
                next_obs=block["next_observations"],
                action=block["actions"],
                reward=block["rewards"],
                truncated=block["timeouts"],
            )


Case = DqnReplay | D4rl
CASES: dict[str, tuple[Case, int]] = {
    "dqn-first": (DqnReplay(0), 1_000_000),
    "dqn-later": (DqnReplay(1), 1_000_000),
    "d4rl": (D4rl(), 10_000_000),
}


def cached(case: Case, size: int) -> Path:
    path = data.CACHE / case.name(size)
    if not path.exists():
        data.CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=data.CACHE) as folder:  # an interrupted run leaves no bad cache
            case.make(Path(folder) / "source", size)
            (Path(folder) / "source").rename(path)
    return path


@contextlib.contextmanager
def sampling_memory() -> Iterator[list[float]]:
    samples, done = [private_megabytes()], threading.Event()

    def watch() -> None:
        while not done.wait(0.01):
            samples.append(private_megabytes())

    thread = threading.Thread(target=watch)
    thread.start()
    try:
        yield samples
    finally:
        done.set()
        thread.join()


def timed(call: Callable[..., None], *arguments: Path) -> float:
    started = time.perf_counter()
    call(*arguments)
    return time.perf_counter() - started


def measure(case: Case, size: int, source: Path, small: Path, store: Path) -> tuple[float, float, float]:
    """Seconds to decode, seconds to import, and the peak of private MB while importing."""
    case.load(small, store)  # loads the kernels
    shutil.rmtree(store)
    for file in source.iterdir() if source.is_dir() else [source]:
        with file.open("rb") as stream:  # both find the source in the page cache
            while stream.read(1 << 20):
                pass
    with sampling_memory() as samples:
        importing = timed(case.load, source, store)
    decoding = timed(case.decode, source)
    with mmreplay.open(store) as buffer:
        case.check(buffer, size)
    shutil.rmtree(store)
    return decoding, importing, max(samples)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--fractions", nargs="+", type=float, default=[0.1, 1], help="of the full size")
    parser.add_argument("--rounds", type=int, default=3, help="the times are their medians")
    parser.add_argument("--dir", type=Path, default=data.CACHE.parent, help="where the stores go")
    options = parser.parse_args()
    spawn = multiprocessing.get_context("spawn")
    print("| Source | Rows | Decode, s | Import, s | Ratio | Private MB |\n|---|--:|--:|--:|--:|--:|")
    for name in options.cases:
        case, full = CASES[name]
        for size in (round(full * fraction) for fraction in options.fractions):
            sources = cached(case, size), cached(case, WARM_UP)
            with (
                tempfile.TemporaryDirectory(dir=options.dir) as folder,
                ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool,
            ):
                job = measure, case, size, *sources, Path(folder) / "store"
                pool.submit(case.load, sources[1], Path(folder) / "compiled").result()
                decodes, imports, peaks = zip(
                    *(pool.submit(*job).result() for _ in range(options.rounds)), strict=True
                )
            decoding, importing = statistics.median(decodes), statistics.median(imports)
            figures = f"{decoding:.2f} | {importing:.2f} | {importing / decoding:.2f} | {max(peaks):.0f}"
            print(f"| {name} | {size:,} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
