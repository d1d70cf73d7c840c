"""Does cost follow the job? Work that could fall off a cliff, at its usual size and at ten times it.

Each figure has a reference from the same run, mostly the same call without what makes it hard.
"""

from __future__ import annotations

import argparse
import gc
import os
import re
import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import timing
from gymnasium import spaces
from report import BUILD, figure
from size import bytes_on_disk

import mmreplay

Pair = tuple[float, float]  # a figure and its reference
ROUNDS = 5
VECTOR, ACTIONS = spaces.Box(-np.inf, np.inf, (4,), np.float32), spaces.Discrete(4)


def require(condition: object, what: str) -> None:
    if not condition:
        raise RuntimeError(f"it does not hold that {what}")


def milliseconds(*calls: tuple[Callable[[], object], Callable[..., None]]) -> tuple[float, ...]:
    """The median time of each call, taken in turns. Its partner checks the last result of each turn."""

    def turn(call: Callable[[], object], check: Callable[..., None]) -> float:
        seconds, result = timing.repeat(call, timing.TURN_SECONDS)
        check(result)
        return seconds

    turns = {str(number): partial(turn, *pair) for number, pair in enumerate(calls)}
    timing.in_turns(turns, 1)  # compiles, and maps the files
    return tuple(1e3 * median(seconds) for seconds in timing.in_turns(turns, ROUNDS).values())


def vectors(numbers: np.ndarray) -> np.ndarray:
    return np.repeat(numbers.astype(np.float32)[:, None], *VECTOR.shape, axis=1)


def fill(buffer: mmreplay.ReplayBuffer, ticks: int, length: int, streams: int = 1) -> None:
    """Episodes of `length` steps. Observations count up, and a reward is the step's place in its episode."""
    if streams == 1:
        add, parts = buffer.extend, np.array_split(np.arange(ticks), -(-ticks // 100_000))
    else:
        add, parts = buffer.add_vector, np.arange(ticks).repeat(streams).reshape(ticks, streams)
    for tick in parts:
        episode, t = np.divmod(tick, length)
        obs = vectors(tick + episode)
        add(obs, t % 4, t, obs + 1, t == length - 1, t < 0)


def check_sequences(batch: dict) -> None:
    valid, ticks = batch["valid"], batch["obs"][..., 0]
    require(valid[:, 0].all() and (np.diff(ticks) == 1)[valid[:, 1:]].all(), "sequences are consecutive")


def prioritized_sequences(folder: Path, steps: int) -> list[Pair]:
    """R2D2's batch. A learner updates only the steps that start a sequence, so the rest stay at the top."""
    stride = 40
    with ExitStack() as stack:
        calls = []
        for error in 0.001, 1.0:
            buffer = mmreplay.create(folder / str(error), VECTOR, ACTIONS, alpha=0.9, seed=0)
            fill(stack.enter_context(buffer), steps, 1_000)
            starts = buffer.ids()[::stride]
            buffer.update_priorities(starts, np.full(len(starts), error))
            buffer.flush()
            draw = partial(buffer.sample_sequences, 64, 120, stride=stride, boundary="pad", prioritized=True)
            calls.append((draw, check_sequences))
        return [milliseconds(*calls)]


def whole_episodes(folder: Path, length: int) -> list[Pair]:
    def check(batch: dict) -> None:
        check_sequences(batch)
        require((batch["reward"] == np.arange(length)).all(), "each sequence is a whole episode")

    with mmreplay.create(folder, VECTOR, ACTIONS, seed=0) as buffer:
        fill(buffer, 12_000, length, streams=8)
        buffer.flush()
        draw = partial(buffer.sample_sequences, 32, length)
        return [milliseconds((draw, check), (partial(draw, boundary="pad"), check_sequences))]


def shift(folder: Path, length: int, streams: int) -> list[Pair]:
    with mmreplay.create(folder, VECTOR, ACTIONS, seed=0) as buffer:
        fill(buffer, length, length, streams)
        buffer.flush()
        start = buffer.sample(1024, fields=["id", "reward", "stream"])

        def check(offset: int, result: tuple[np.ndarray, np.ndarray]) -> None:
            reached = buffer.get(result[0], fields=["reward", "stream"])
            places = np.minimum(start["reward"].astype(np.int64) + offset, length - 1)
            require((reached["reward"] == places).all(), "ids move as far as they can")
            require((reached["stream"] == start["stream"]).all(), "ids stay in their stream")

        calls = [(partial(buffer.shift, start["id"], by), partial(check, by)) for by in (10**9, 1)]
        return [milliseconds(*calls)]


def record_stacks(path: Path, streams: int, ticks: int = 20) -> Pair:
    """Bytes and microseconds a step, closing included. Each frame has noise, so the size counts frames."""
    noise = np.random.default_rng(0).integers(0, 256, (streams, ticks + 4, 4, 84), np.uint8)
    obs, next_obs = np.zeros((2, streams, 4, 84, 84), np.uint8)
    action, never, spent = np.zeros(streams, np.int64), np.zeros(streams, bool), 0.0
    with mmreplay.create(
        path, spaces.Box(0, 255, obs.shape[1:], np.uint8), ACTIONS, capacity=10**6
    ) as buffer:
        for tick in range(ticks):
            obs[:, :, :4], next_obs[:, :, :4] = noise[:, tick : tick + 4], noise[:, tick + 1 : tick + 5]
            started = time.perf_counter()
            ids = buffer.add_vector(obs, action, action, next_obs, never, never)
            spent += time.perf_counter() - started
        started = time.perf_counter()
    spent += time.perf_counter() - started
    with mmreplay.open(path) as buffer:
        batch = buffer.get(ids[-256:])
    require(
        (batch["obs"] == obs[-256:]).all() and (batch["next_obs"] == next_obs[-256:]).all(), "stacks return"
    )
    return bytes_on_disk(path) / (streams * ticks), 1e6 * spent / (streams * ticks)


def stacked_streams(folder: Path, streams: int) -> list[Pair]:
    def turn(count: int) -> Pair:
        with tempfile.TemporaryDirectory(dir=folder) as place:
            return record_stacks(Path(place, "store"), count)

    turn(256)  # compiles
    rounds = timing.in_turns({"many": partial(turn, streams), "few": partial(turn, 256)}, ROUNDS)
    return list(zip(*(np.median(pairs, axis=0) for pairs in rounds.values()), strict=True))


def keyed_store(path: Path, keys: int, steps: int, writers: int = 1) -> None:
    """Each writer adds `steps` steps, whose observations all repeat their reward."""
    space = spaces.Dict({f"key{number}": VECTOR for number in range(keys)})
    t = np.arange(steps)
    obs, next_obs = (dict.fromkeys(space, vectors(numbers)) for numbers in (t, t + 1))
    mmreplay.create(
        path, space, ACTIONS, capacity=steps * writers, writers=writers, flush_seconds=None
    ).close()
    with ExitStack() as stack:  # all stay open, or the next would take the same partition
        for _ in range(writers):
            stack.enter_context(mmreplay.open(path, "a")).extend(obs, t % 4, t, next_obs, t < 0, t < 0)


def check_keys(batch: dict) -> None:
    expected = vectors(batch["reward"])
    require(all((rows == expected).all() for rows in batch["obs"].values()), "every key returns")


def many_fields(folder: Path, keys: int) -> list[Pair]:
    keyed_store(folder, keys, 768)
    rounds = []
    for _ in range(4):
        with mmreplay.open(folder) as buffer:
            first, batch = timing.repeat(partial(buffer.sample, 256), 0)
            check_keys(batch)
            rounds.append((first, timing.repeat(partial(buffer.sample, 256), timing.TURN_SECONDS)[0]))
    return [tuple(1e3 * np.median(rounds[1:], axis=0))]  # the first round compiles


def many_files(folder: Path, writers: int) -> list[Pair]:
    paths = folder / "many", folder / "one"
    keyed_store(paths[0], 100, 2048, writers)
    keyed_store(paths[1], 100, 2048 * writers)
    files = tuple(sum(len(names) for _, _, names in os.walk(path)) for path in paths)
    with mmreplay.open(paths[0]) as many, mmreplay.open(paths[1]) as one:
        for buffer in many, one:
            buffer.get(buffer.ids()[::128])  # touches every file
        return [milliseconds(*((partial(each.sample, 256), check_keys) for each in (many, one))), files]


def cycle_episodes(path: Path, episodes: int, with_infos: bool) -> Pair:
    """Kilobytes on disk, and those that Python holds for the writer, of a ring of 200 episodes."""
    live, length = 200, 5
    with mmreplay.create(path, VECTOR, ACTIONS, capacity=live * length) as buffer:
        tracemalloc.start()
        for first in range(0, episodes, live):
            fill(buffer, live * length, length)
            for episode in range(first, first + live) if with_infos else ():
                buffer.set_episode_info(episode, {"task": "open the top drawer", "seed": episode})
            if first % (10 * live) == 0:
                buffer.flush()
        buffer.flush()
        gc.collect()
        memory, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        if with_infos:
            batch = buffer.sample(256, fields=["episode", "info/seed"])
            require((batch["info"]["seed"] == batch["episode"]).all(), "live episodes keep their infos")
    return bytes_on_disk(path) / 1e3, memory / 1e3


def evicted_infos(folder: Path, episodes: int) -> list[Pair]:
    with mmreplay.create(folder / "compiling", VECTOR, ACTIONS, capacity=1_000) as buffer:
        fill(buffer, 10_000, 5)  # the compiler's memory is not the writer's
    figures = [cycle_episodes(folder / str(infos), episodes, infos) for infos in (True, False)]
    return list(zip(*figures, strict=True))


def small_store(folder: Path, steps: int) -> list[Pair]:
    """Noise in the shapes of BridgeData, in episodes of ten steps."""
    rng, length, raw = np.random.default_rng(0), 10, 0
    members = {f"image_{number}": spaces.Box(0, 255, (64, 64, 3), np.uint8) for number in range(4)}
    members |= {"state": spaces.Box(0, 255, (7,)), "embedding": spaces.Box(0, 255, (512,))}
    t, action = np.arange(length), rng.random((length, 7), np.float32)
    with mmreplay.create(folder, spaces.Dict(members), spaces.Box(0, 1, (7,))) as buffer:
        for _ in range(steps // length):
            seen = {
                key: rng.integers(256, size=(length + 1, *box.shape)).astype(box.dtype)
                for key, box in members.items()
            }
            obs, next_obs = (
                {key: rows[part] for key, rows in seen.items()} for part in (np.s_[:-1], np.s_[1:])
            )
            ids = buffer.extend(obs, action, t, next_obs, t == length - 1, t < 0)
            raw += sum(rows.nbytes for rows in seen.values()) + action.nbytes + length * (4 + 2)
    with mmreplay.open(folder) as buffer:
        batch = buffer.get(ids)
    require(
        all((batch["next_obs"][key] == next_obs[key]).all() for key in members), "the last episode returns"
    )
    stats = [entry.stat() for entry in folder.rglob("*")]
    sizes = sum(512 * stat.st_blocks for stat in stats), sum(stat.st_size for stat in stats)
    return [(size / 1e6, raw / 1e6) for size in sizes]


@dataclass(frozen=True)
class Cliff:
    key: str
    measure: Callable[[Path, int], list[Pair]]
    usual: int
    counted: str
    reference: str
    titles: tuple[str, ...]  # one for each pair that it measures


CLIFFS = (
    Cliff(
        "prioritized",
        prioritized_sequences,
        1_000_000,
        "steps",
        "errors of 1",
        ("64 prioritized sequences of 120 with errors of 0.001, ms",),
    ),
    Cliff("episodes", whole_episodes, 200, "steps each", '`boundary="pad"`', ("32 whole episodes, ms",)),
    Cliff(
        "shift-one",
        partial(shift, streams=1),
        100_000,
        "steps an episode",
        "by one step",
        ("`shift` of 1,024 ids to the end, ms",),
    ),
    Cliff(
        "shift-streams",
        partial(shift, streams=8),
        10_000,
        "steps an episode",
        "by one step",
        ("`shift` of 1,024 ids to the end, 8 streams, ms",),
    ),
    Cliff(
        "stacks",
        stacked_streams,
        1_024,
        "streams",
        "256 streams",
        ("Stacked frames, bytes a step", "Stacked frames, µs a step"),
    ),
    Cliff("fields", many_fields, 100, "fields", "later batches", ("A handle's first `sample(256)`, ms",)),
    Cliff(
        "files",
        many_files,
        8,
        "writers",
        "one writer",
        ("`sample(256)` of 100 fields, ms", "Files of that store"),
    ),
    Cliff(
        "infos",
        evicted_infos,
        4_000,
        "episodes",
        "no infos",
        ("Infos in a ring of 200 episodes, KB on disk", "Infos in a ring of 200 episodes, KB of memory"),
    ),
    Cliff(
        "small",
        small_store,
        250,
        "steps",
        "its arrays",
        ("A small closed store, MB on disk", "A small closed store, MB with its files' holes"),
    ),
)

# All that a new process does. It imports nothing of the benchmarks, which would pad both of its times.
FIRST_BATCH = """
import sys
import numpy as np
from gymnasium import spaces
import mmreplay

rng = np.random.default_rng(0)
if sys.argv[1] == "Atari":
    frames = rng.integers(0, 256, (304, 7, 7), np.uint8).repeat(12, 1).repeat(12, 2)
    obs, action = np.stack([frames[t : t + 4] for t in range(301)]), 0
    both = spaces.Box(0, 255, (4, 84, 84), np.uint8), spaces.Discrete(18)
else:
    obs, action = rng.random((301, 17), np.float32), np.zeros(6, np.float32)
    both = spaces.Box(-np.inf, np.inf, (17,), np.float32), spaces.Box(-1, 1, (6,), np.float32)
with mmreplay.create(sys.argv[2], *both, capacity=1_000_000) as buffer:
    for t in range(300):
        buffer.add(obs[t], action, float(t), obs[t + 1], False, False)
    batch = buffer.sample(256)
    print(flush=True)
if not np.array_equal(batch["next_obs"], obs[batch["reward"].astype(int) + 1]):
    sys.exit("next_obs differs from what was added")
"""


def first_batch(kind: str, folder: Path, store: str) -> float:
    """Seconds from starting Python until it has a batch, with the compile cache that is in `folder`."""
    command = [sys.executable, "-c", FIRST_BATCH, kind, store]
    environment = os.environ | {"NUMBA_CACHE_DIR": str(folder / "kernels")}
    started = time.perf_counter()
    with subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        seconds = time.perf_counter() - started
    require(process.returncode == 0, "the new process succeeds")
    return seconds


def scratch() -> tempfile.TemporaryDirectory:
    return tempfile.TemporaryDirectory(
        prefix="growth-", dir=BUILD
    )  # not in /tmp, which may be held in memory


def print_cliffs(cliffs: list[Cliff]) -> None:
    print("| Work | Usual size | Reference | Usual | Its reference | Ten times | Its reference | Ratios |")
    print("|---|---|---|--:|--:|--:|--:|--:|")
    for cliff in cliffs:
        sizes = []
        for size in cliff.usual, 10 * cliff.usual:
            with scratch() as folder:
                sizes.append(cliff.measure(Path(folder), size))
        for title, usual, large in zip(cliff.titles, *sizes, strict=True):
            ratios = ", ".join(figure(value / reference) for value, reference in (usual, large))
            cells = [title, f"{cliff.usual:,} {cliff.counted}", cliff.reference, *map(figure, usual + large)]
            print(f"| {' | '.join(cells)} | {ratios} |")
    print()


def print_first_batches() -> None:
    print("| A new process's first batch, s | Empty compile cache | Full | Ratio |\n|---|--:|--:|--:|")
    for kind in "Vector", "Atari":
        with scratch() as folder:  # the first process fills the cache for the rest
            empty, *later = (first_batch(kind, Path(folder), f"store-{number}") for number in range(4))
        full = median(later)
        print(f"| {kind} | {empty:.2f} | {full:.2f} | {empty / full:.1f} |")
    print()


def main() -> None:
    keys = [*(cliff.key for cliff in CLIFFS), "compile"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", metavar="PATTERN", help=f"a regular expression for: {', '.join(keys)}")
    args = parser.parse_args()
    try:
        wanted = {key for key in keys if re.search(args.only or "", key)}
    except re.error as error:
        parser.error(f"--only is no regular expression: {error}")
    if not wanted:
        parser.error(f"--only matches none of {', '.join(keys)}")

    BUILD.mkdir(exist_ok=True)
    started = time.perf_counter()
    if cliffs := [cliff for cliff in CLIFFS if cliff.key in wanted]:
        print_cliffs(cliffs)
    if "compile" in wanted:
        print_first_batches()
    print(f"The run took {time.perf_counter() - started:.0f} s.")


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    main()
