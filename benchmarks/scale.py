"""Large stores. Each part runs alone, prints its figures, and deletes its stores.

The Atari stores repeat recorded Seaquest play. It needs Linux, and a --folder that is on a real disk.
"""

from __future__ import annotations

import argparse
import ctypes
import math
import multiprocessing
import os
import resource
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path

import data
import numpy as np
from gymnasium import spaces
from size import bytes_on_disk

import mmreplay
from mmreplay.kernels.mapping import Mapping

KEYS = ("obs", "action", "reward", "next_obs", "terminated", "truncated")
RAM = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
DESCRIPTORS = 128


class Loop:
    """Whole episodes of recorded play, repeated for ever."""

    def __init__(self, about: int) -> None:
        self.play = data.load("Seaquest")
        ends = np.flatnonzero(self.play.terminated | self.play.truncated) + 1
        self.period = int(ends[np.abs(ends - about).argmin()])

    def steps(self, ids: np.ndarray) -> tuple[np.ndarray, ...]:
        return self.play.steps(ids % self.period)

    def store(self, path: Path, steps: int, **options: str) -> None:
        arrays, started = self.steps(np.arange(self.period)), time.perf_counter()
        with mmreplay.create(path, self.play.observation_space, self.play.action_space, **options) as buffer:
            for first in range(0, steps, self.period):
                buffer.extend(*(array[: steps - first] for array in arrays))
        seconds = time.perf_counter() - started
        print(f"Stored {steps:,} steps in {seconds:.0f} s: {describe(path, steps)}")


def files(path: Path) -> list[Path]:
    return [entry for entry in path.rglob("*") if entry.is_file()]


def describe(path: Path, steps: int) -> str:
    size = bytes_on_disk(path)
    return f"{size / 1e9:.2f} GB, {size / steps:,.0f} bytes a step, {len(files(path)):,} files"


def need_disk(folder: Path, size: float) -> None:
    free, needed = shutil.disk_usage(folder).free, 1.05 * size + 1e9
    if free < needed:
        raise SystemExit(f"{folder.parent} has {free / 1e9:.1f} GB free, and this needs {needed / 1e9:.1f}")


def check(batch: dict, expected: Iterable[np.ndarray]) -> None:
    for key, values in zip(KEYS, expected, strict=True):
        if not np.array_equal(batch[key], values):
            raise RuntimeError(f"{key} differs from what was added")


def timed(call: Callable[[], object]) -> float:
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def sample_time(buffer: mmreplay.ReplayBuffer, size: int, calls: int) -> float:
    """The mean microseconds of a call."""
    return 1e6 * statistics.mean(timed(lambda: buffer.sample(size)) for _ in range(calls))


def private_megabytes() -> float:
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["RssAnon"].split()[0]) * 1024 / 1e6


def faults() -> np.ndarray:
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return np.array([usage.ru_minflt, usage.ru_majflt])


def evict(path: Path) -> None:
    for file in files(path):
        with file.open("rb") as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def lock_in_memory(paths: list[Path]) -> list[Mapping]:
    """Reads stores into the page cache and holds them there. Some hosts evict idle pages despite free RAM."""
    maps = [Mapping(file) for path in paths for file in files(path) if file.stat().st_size]
    mlock = ctypes.CDLL(None).mlock
    if any([mlock(ctypes.c_void_p(each.address), ctypes.c_size_t(each.size)) for each in maps]):
        print("Locking the files in memory failed (see `ulimit -l`), so watch the major faults below.")
    return maps


def hold_in_memory(paths: list[Path], pipe: Connection) -> None:
    maps = lock_in_memory(paths)
    pipe.send(len(maps))
    pipe.recv()


def warm_up(buffer: mmreplay.ReplayBuffer) -> None:
    """Fills this process's page tables, which random batches fill too slowly."""
    stride = 32  # a fault maps 64 KB, which is more than this many steps take
    for first in range(0, len(buffer), 256 * stride):
        buffer.get(np.arange(first, min(first + 256 * stride, len(buffer)), stride))
    sample_time(buffer, 256, 200)


def read_long(small_path: Path, long_path: Path, period: int, rounds: int) -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (DESCRIPTORS, DESCRIPTORS))
    small = mmreplay.open(small_path)
    small.sample(32)  # loads the kernels
    evict(long_path)
    started = time.perf_counter()
    large = mmreplay.open(long_path)
    batches = [large.sample(32)]
    print(f"Open and first batch, cold page cache: {time.perf_counter() - started:.3f} s")

    # In another process, whose maps do not count against this one's.
    context = multiprocessing.get_context("spawn")
    pipe, other_end = context.Pipe()
    holder = context.Process(target=hold_in_memory, args=([small_path, long_path], other_end))
    holder.start()
    pipe.recv()
    warm_up(large)
    warm_up(small)
    private = private_megabytes()
    for size in (32, 256):
        times, faulted, calls = [], np.zeros(2), 8192 // size
        for _ in range(rounds):
            reference, before = sample_time(small, size, calls), faults()
            times.append((sample_time(large, size, calls), reference))
            faulted += (faults() - before) / (rounds * calls)
            private = max(private, private_megabytes())
        ours, reference = np.median(times, axis=0)
        print(
            f"Warm sample({size}): {ours:,.0f} µs against {reference:,.0f} at {len(small):,} steps, "
            f"ratio {ours / reference:.2f}; "
            f"{faulted[0]:.1f} minor and {faulted[1]:.2f} major faults a batch"
        )
    pipe.send(None)
    holder.join()
    print(f"Private memory, limited to {DESCRIPTORS} descriptors: {private:.0f} MB")

    loop = Loop(period)  # only now, since the recording would count as private memory
    for batch in batches + [buffer.sample(256) for buffer in (small, large) * 4]:
        check(batch, loop.steps(batch["id"]))
    print("The batches are right.", flush=True)


def long(folder: Path, args: argparse.Namespace) -> None:
    need_disk(folder, 400 * (args.steps + args.reference))
    loop = Loop(args.period)
    print(f"The same {loop.period:,} steps repeat.")
    loop.store(folder / "small", args.reference)
    loop.store(folder / "long", args.steps)
    del loop
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        fresh.submit(read_long, folder / "small", folder / "long", args.period, args.rounds).result()


def sample_for(seconds: float, batches: Iterable[dict], loop: Loop) -> tuple[float, list[np.ndarray]]:
    """Batches a second, and the ids of each. The checks are not timed."""
    ids, spent = [], 0.0
    started = time.perf_counter()
    for batch in batches:
        spent += time.perf_counter() - started
        ids.append(batch["id"])
        check({key: batch[key][:8] for key in KEYS}, loop.steps(batch["id"][:8]))
        if spent >= seconds:
            break
        started = time.perf_counter()
    return len(ids) / spent, ids


def beyond_ram(folder: Path, args: argparse.Namespace) -> None:
    loop = Loop(args.period)
    play = loop.play
    frames = play.frames[: play.frame_index[loop.period - 1, -1] + 1]
    repeats = math.ceil(args.gigabytes * 1e9 / frames.nbytes)
    size = repeats * frames.nbytes
    need_disk(folder, size)
    print(f"{size / 1e9:.1f} GB of frames, {size / RAM:.2f} times RAM")

    # Each starts with the page cache as writing left it: full of its own data, as in a long run.
    loop.store(folder / "store", repeats * loop.period, compression="none")
    with mmreplay.open(folder / "store") as buffer:
        buffer.sample(256)  # loads the kernels
        ours, drawn = sample_for(args.seconds, iter(lambda: buffer.sample(256), None), loop)
    print(f"mmreplay: {ours:,.1f} batches of 256 a second")
    shutil.rmtree(folder / "store")

    with (folder / "frames").open("wb") as file:
        for _ in range(repeats):
            file.write(frames.data)
        file.flush()
        os.fsync(file.fileno())
    mapped = np.memmap(folder / "frames", np.uint8, "r", shape=(repeats * len(frames), *frames.shape[1:]))

    def gather(ids: np.ndarray) -> dict:
        repeat, rows = np.divmod(ids, loop.period)
        index = play.frame_index[rows] + len(frames) * repeat[:, None]
        batch = {"id": ids, "obs": mapped[index[:, :-1]], "next_obs": mapped[index[:, 1:]]}
        return batch | {key: getattr(play, key)[rows] for key in KEYS if key not in batch}

    plain, _ = sample_for(args.seconds, map(gather, drawn), loop)
    print(f"np.memmap, the same batches: {plain:,.1f} a second")
    print(f"Ratio of rates: {ours / plain:.1f}")


def camera(folder: Path, args: argparse.Namespace) -> None:
    rng, shape, period = np.random.default_rng(0), (480, 640, 3), 64
    scene = np.empty((period, *shape), np.uint8)
    scene[:] = rng.integers(0, 256, (15, 20, 3), np.uint8).repeat(32, 0).repeat(32, 1)
    texture = rng.integers(0, 256, (96, 96, 3), np.uint8)
    for t, frame in enumerate(scene):
        frame[5 * t : 5 * t + 96, 8 * t : 8 * t + 96] = texture
    kinds = {"Synthetic scene": scene, "Noise": rng.integers(0, 256, scene.shape, np.uint8)}
    raw = (args.steps + 1) * scene[0].nbytes  # each frame once
    need_disk(folder, raw)
    for name, frames in kinds.items():
        path = folder / name
        with mmreplay.create(path, spaces.Box(0, 255, shape, np.uint8), spaces.Discrete(4)) as buffer:
            for t in range(args.steps):
                buffer.add(frames[t % period], t % 4, 0.0, frames[(t + 1) % period], False, False)
                if t == 0:  # which loads the kernels
                    started = time.perf_counter()
        adding = (time.perf_counter() - started) / (args.steps - 1)
        with mmreplay.open(path) as buffer:
            batch = buffer.sample(32)
            ids, zeros = batch["id"], np.zeros(32)
            check(batch, (frames[ids % period], ids % 4, zeros, frames[(ids + 1) % period], zeros, zeros))
            sampling = sample_time(buffer, 32, 20)
        print(f"{name}, {args.steps:,} steps: {describe(path, args.steps)}")
        print(f"  {bytes_on_disk(path) / raw:.4f} of raw")
        print(f"  add {adding * 1e6:,.0f} µs with sealing and closing, sample(32) {sampling:,.0f} µs")
        shutil.rmtree(path)


def streams(folder: Path, args: argparse.Namespace) -> None:
    loop, path, count = Loop(data.STEPS), folder / "store", args.streams
    starts = np.arange(count) * (loop.period // count)
    turns = max(args.steps // count, 2)
    need_disk(folder, 1000 * turns * count)
    with mmreplay.create(path, loop.play.observation_space, loop.play.action_space) as buffer:
        buffer.add_vector(*loop.steps(starts))  # loads the kernels
        spent = 0.0
        for turn in range(1, turns):
            step = loop.steps(starts + turn)
            started = time.perf_counter()
            buffer.add_vector(*step)
            spent += time.perf_counter() - started
        buffer.flush()
        live = describe(path, turns * count)
        closing = timed(buffer.close)
    print(f"{count} streams, {turns * count:,} steps: {describe(path, turns * count)}")
    print(f"  before closing: {live}")
    adding = spent / (turns - 1) * 1e6
    print(f"  add_vector {adding:,.0f} µs ({adding / count:.1f} a step), close {closing:.2f} s")
    with mmreplay.open(path) as buffer:
        warm_up(buffer)
        for size in (32, 256):
            batch = buffer.sample(size)
            check(batch, loop.steps(starts[batch["id"] % count] + batch["id"] // count))
            print(f"  sample({size}) {sample_time(buffer, size, 200):,.0f} µs")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    parts = {
        long: {"steps": 50_000_000, "reference": 1_000_000, "period": 10_000, "rounds": 30},
        beyond_ram: {"gigabytes": 1.2 * RAM / 1e9, "seconds": 60.0, "period": 10_000},
        camera: {"steps": 2_000},
        streams: {"steps": 1_024_000, "streams": 256},
    }
    for part, sizes in parts.items():
        command = commands.add_parser(part.__name__.replace("_", "-"))
        command.set_defaults(part=part)
        command.add_argument("--folder", help="where the stores go; by default the temporary folder")
        for name, default in sizes.items():
            command.add_argument(
                f"--{name}", type=type(default), default=default, help="default: %(default)s"
            )
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="mmreplay-scale-", dir=args.folder) as folder:
        args.part(Path(folder), args)


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    main()
