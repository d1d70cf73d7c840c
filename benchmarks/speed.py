"""Time mmreplay in turns with cpprb, SB3, Flashbax, TorchRL and plain rings, on the same data.

A full run rewrites the table and plot of docs/performance.md. A run of some rows, games or peers only prints.
"""

from __future__ import annotations

import argparse
import re
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import data
import numpy as np
import pagecache
import report
import timing
import workloads
from contenders import (
    LIBRARIES,
    PEER_NAMES,
    PEERS,
    Contender,
    Cpprb,
    Flashbax,
    NumpyStacks,
    Ours,
    Sb3,
    TorchRing,
    TorchRl,
)
from size import bytes_on_disk

ROUNDS = {"sample": 7, "prioritized": 7, "sequences": 7, "add": 5, "cold": 5, "returns": 7, "training": 5}
STREAM_COUNT = 4096


@dataclass(frozen=True)
class Row:
    key: str
    title: str
    kind: str
    shape: tuple[int, ...]
    peers: tuple[type[Contender], ...] = LIBRARIES
    uncompressed: bool = False


# Rows of one group share their buffers, and run in this order: the cold row closes our writer.
VECTOR = (
    Row("vector-sample", "`sample(256)`", "sample", (256,)),
    Row("vector-sequences", "16 sequences of 64", "sequences", (16, 64), (Flashbax, TorchRl)),
    Row("vector-add", "`add` of one step", "add", (1,)),
)
PRIORITIZED = (
    Row("vector-prioritized", "prioritized 256 and update", "prioritized", (256,), (Cpprb, Flashbax)),
)
STREAMS = (Row("vector-streams", "`add_vector` of 4,096 streams", "add", (STREAM_COUNT,)),)
LARGE = (Row("vector-large", "`sample(32768)`", "sample", (32768,), (Sb3,)),)
FASTTD3 = (Row("fasttd3", "FastTD3's round", "training", (2, 32768), (TorchRing,)),)
DRQ = (Row("drq", "DrQ-v2's batch", "returns", (256,), (NumpyStacks,)),)
ATARI = (
    Row("atari-32", "`sample(32)`", "sample", (32,)),
    Row("atari-256", "`sample(256)`", "sample", (256,)),
    Row("atari-raw", '`sample(256)`, `compression="none"`', "sample", (256,), uncompressed=True),
    Row("atari-add", "`add`, sustained", "add", (1,)),
    Row("atari-cold", "`sample(256)`, cold page cache", "cold", (256,), (TorchRl,)),
)
KEYS = [row.key for row in VECTOR + PRIORITIZED + STREAMS + LARGE + FASTTD3 + ATARI + DRQ]


def measure(row: Row, contenders: list[Contender], label: str) -> report.Result:
    bytes_read: dict[str, list[float]] = {}
    priorities = np.random.default_rng(0).exponential(size=row.shape).astype(np.float32)
    turns = {}
    for contender in contenders:
        if row.kind == "add":
            turn = timing.adding(contender)
        elif row.kind == "cold":
            turn = timing.cold_sampling(contender, *row.shape, bytes_read.setdefault(contender.name, []))
        elif row.kind == "training":
            turn = timing.training(contender, *row.shape)
        elif row.kind == "returns":
            turn = timing.sampling_returns(contender, *row.shape)
        elif row.kind == "prioritized":
            turn = timing.sampling(contender, contender.prioritized_sampler(priorities), row.shape)
        elif row.kind == "sequences":
            turn = timing.sampling(contender, contender.sequence_sampler(*row.shape), row.shape)
        else:
            turn = timing.sampling(contender, contender.sampler(*row.shape), row.shape)
        turns[contender.name] = turn
    steps = int(np.prod(row.shape)) + (STREAM_COUNT if row.kind == "training" else 0)
    turns[report.FLOOR] = timing.copying(contenders[0].work.step_bytes * steps)
    seconds = timing.in_turns(turns, ROUNDS[row.kind])
    if row.kind == "add":
        for contender in contenders:
            timing.check_added(contender)
    stored = bytes_stored(*contenders) if row in DRQ else {}
    return report.Result(label, row.title, seconds, bytes_read, stored)


def bytes_stored(ours: Ours, *peers: NumpyStacks) -> dict[str, float]:
    """For each step. It closes our store, and counts all its files, against the peer's stacks alone."""
    ours.buffer.close()
    sizes = {ours.name: bytes_on_disk(ours.folder), **{peer.name: peer.stacks.nbytes for peer in peers}}
    return {name: size / len(ours.work) for name, size in sizes.items()}


def run_group(rows: list[Row], label: str, peers: list[str]) -> Iterator[report.Result]:
    work = workload_of(rows[0], label)
    options = {"prioritized": True} if rows[0].kind == "prioritized" else {}
    # Not in /tmp, which may be held in memory.
    with tempfile.TemporaryDirectory(prefix="bench-", dir=report.BUILD) as folder, ExitStack() as stack:

        def fill(kind: type[Contender], name: str, **settings: object) -> Contender:
            contender = kind(work, Path(folder) / name, **settings)
            stack.callback(contender.close)
            return contender

        wanted = [kind for kind in PEERS if kind.name in peers and any(kind in row.peers for row in rows)]
        others = []
        with ThreadPoolExecutor(1) as disk:  # TorchRL's gigabytes reach the disk while the rest are filled
            syncs = []
            for kind in reversed(wanted):
                others.insert(0, fill(kind, kind.name, **options))
                syncs.append(disk.submit(others[0].settle))
            ours = {}
            for uncompressed in sorted({row.uncompressed for row in rows}):
                settings = {"compression": "none"} if uncompressed else {}
                ours[uncompressed] = fill(Ours, f"ours-{uncompressed}", **settings)
                ours[uncompressed].settle()
            for sync in syncs:
                sync.result()
        for row in rows:
            rivals = [peer for peer in others if type(peer) in row.peers]
            yield measure(row, [ours[row.uncompressed], *rivals], label)


def workload_of(row: Row, label: str) -> workloads.Workload:
    if label in data.GAMES:
        return workloads.atari(label)
    if row in DRQ:
        return workloads.walker()
    if row in FASTTD3:
        return workloads.vector(STREAM_COUNT, workloads.Returns)
    return workloads.vector(STREAM_COUNT if row in STREAMS else 1)


def main() -> None:
    names = list(PEER_NAMES)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", metavar="PATTERN", help=f"a regular expression for: {', '.join(KEYS)}")
    parser.add_argument("--games", nargs="+", choices=data.GAMES)
    parser.add_argument("--peers", nargs="*", choices=names, help="with no name, time mmreplay alone")
    args = parser.parse_args()
    try:
        keys = {key for key in KEYS if re.search(args.only or "", key)}
    except re.error as error:
        parser.error(f"--only is no regular expression: {error}")
    if not pagecache.AVAILABLE:
        print("The cold row needs Linux, and is left out.")
        keys.discard("atari-cold")
    if not keys:
        parser.error(f"--only matches none of {', '.join(KEYS)}")

    report.BUILD.mkdir(exist_ok=True)
    groups = [("Vector", group) for group in (VECTOR, PRIORITIZED, STREAMS, LARGE, FASTTD3)]
    groups += [(game, ATARI) for game in args.games or data.GAMES]
    groups.append(("Walker", DRQ))
    started, results = time.perf_counter(), []
    print(report.HEADER, flush=True)
    for label, group in groups:
        if rows := [row for row in group if row.key in keys]:
            for result in run_group(rows, label, names if args.peers is None else args.peers):
                print(report.line(result), flush=True)
                results.append(result)
    print(f"\n{report.summary(results)}\n\nThe run took {time.perf_counter() - started:.0f} s.")
    if args.only is None and args.games is None and args.peers is None:
        report.publish(results)
        print(f"Wrote {report.PAGE}, {report.PLOT} and {report.RAW}.")


if __name__ == "__main__":
    main()
