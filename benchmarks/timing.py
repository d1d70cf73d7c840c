"""Turns of adding and sampling, and the rounds in which the contenders take them."""

from __future__ import annotations

import gc
import time
from collections.abc import Callable

import numpy as np
import pagecache
from contenders import Call, Contender, Ours

Turn = Callable[[], float]  # runs once, and gives the seconds that a call took on average

TURN_SECONDS = 0.04
LONG_TURN_SECONDS = 0.4  # for calls that take many milliseconds
PAUSE_SECONDS = 0.01  # thread pools spin for a while after their last job
# Untimed calls, then timed ones. The first bring sealing to its steady backlog, so that a turn inherits as
# much work as it leaves behind; the second span many files.
SUSTAINED_FRAMES = (10_000, 25_000)
SUSTAINED_STEPS = (1_000, 20_000)
SUSTAINED_VECTORS = (16, 256)


def in_turns(turns: dict[str, Turn], rounds: int) -> dict[str, list[float]]:
    """Each round starts with another contender, so that drift and neighbours touch all alike."""
    names = list(turns)
    seconds: dict[str, list[float]] = {name: [] for name in names}
    gc.collect()
    gc.disable()  # a collection would charge one contender for the objects of all
    try:
        for number in range(rounds):
            first = number % len(names)
            for name in names[first:] + names[:first]:
                time.sleep(PAUSE_SECONDS)
                seconds[name].append(turns[name]())
    finally:
        gc.enable()
    return seconds


def check(contender: Contender, batch: object, shape: tuple[int, ...]) -> np.ndarray:
    """The positions of the batch's steps, once they prove right."""
    steps = contender.plain(batch)
    try:
        contender.work.check(steps, shape, keeps_final_obs=contender.keeps_final_obs)
    except RuntimeError as error:
        raise RuntimeError(f"{contender.name}: {error}") from None
    return steps["reward"]


def repeat(call: Call, seconds: float) -> tuple[float, object]:
    """The mean time of a call, and the last result. Like a training loop, it holds one while it draws."""
    count, started = 0, time.perf_counter()
    while True:
        result = call()
        count += 1
        if (elapsed := time.perf_counter() - started) >= seconds:
            return elapsed / count, result


def _checked_turn(call: Call, verify: Callable[[object], object], seconds: float) -> Turn:
    verify(call())  # also compiles

    def turn() -> float:
        repeat(call, seconds / 4)
        mean, batch = repeat(call, seconds)
        verify(batch)
        return mean

    return turn


def sampling(contender: Contender, call: Call, shape: tuple[int, ...]) -> Turn:
    return _checked_turn(call, lambda batch: check(contender, batch, shape), TURN_SECONDS)


def adding(contender: Contender) -> Turn:
    work, add = contender.work, contender.add

    def run(lead_in: int, count: int) -> float:
        untimed, timed = contender.next_arguments(lead_in), contender.next_arguments(count)
        for arguments in untimed:
            add(*arguments)
        started = time.perf_counter()
        for arguments in timed:
            add(*arguments)
        seconds = time.perf_counter() - started
        contender.settle()
        return seconds / count

    estimate = run(2, 8)
    if not isinstance(contender, Ours):  # a peer defers no work, so short turns show its steady state
        counts = 8, max(8, min(int(TURN_SECONDS / estimate), 5_000 if work.streams == 1 else 256))
    elif work.streams > 1:
        counts = SUSTAINED_VECTORS
    else:
        counts = SUSTAINED_FRAMES if work.stacked else SUSTAINED_STEPS
    return lambda: run(*counts)


def check_added(contender: Contender) -> None:
    """Draw until a step turns up that only the timed calls can have stored."""
    call = contender.sampler(256)
    if not any(check(contender, call(), (256,)).max() >= len(contender.work) for _ in range(2_000)):
        raise RuntimeError(f"{contender.name}: none of the added steps is ever drawn")


def check_returns(contender: Contender, batch: object, size: int) -> None:
    work = contender.work
    try:
        work.check_returns(contender.plain(batch), size, contender.time * work.streams)
    except RuntimeError as error:
        raise RuntimeError(f"{contender.name}: {error}") from None


def sampling_returns(contender: Contender, size: int) -> Turn:
    call = contender.returns_sampler(size)
    return _checked_turn(call, lambda batch: check_returns(contender, batch, size), LONG_TURN_SECONDS)


def training(contender: Contender, batches: int, size: int) -> Turn:
    """Rounds of one step of every stream, and then batches of returns."""
    add, sample = contender.add, contender.returns_sampler(size)

    def run(lead_in: int, count: int) -> float:
        for rounds in contender.next_arguments(lead_in), contender.next_arguments(count):
            started = time.perf_counter()
            for arguments in rounds:
                add(*arguments)
                for _ in range(batches):
                    batch = sample()
        seconds = time.perf_counter() - started
        check_returns(contender, batch, size)
        contender.settle()
        return seconds / count

    run(1, 1)  # compiles
    counts = SUSTAINED_VECTORS if isinstance(contender, Ours) else (8, 32)  # a peer defers no work
    return lambda: run(*counts)


def cold_sampling(contender: Contender, size: int, bytes_a_step: list[float]) -> Turn:
    """One batch from an empty page cache. What it reads, opening included, goes into `bytes_a_step`."""

    def turn() -> float:
        before = pagecache.bytes_read()
        contender.chill()
        call = contender.sampler(size)
        ready, started = pagecache.bytes_read(), time.perf_counter()
        batch = call()
        seconds, after = time.perf_counter() - started, pagecache.bytes_read()
        if after - ready < size * 1024:
            raise RuntimeError(f"{contender.name} read only {after - ready} bytes: the cache was not cold")
        bytes_a_step.append((after - before) / size)
        check(contender, batch, (size,))
        return seconds

    return turn


def copying(size: int) -> Turn:
    """The floor: one copy of that many bytes between arrays that already exist."""
    source, target = memoryview(np.ones(size, np.uint8)), memoryview(np.ones(size, np.uint8))
    copies = range(max(1, min(1_000, 2**22 // size)))  # so that reading the clock does not count

    def call() -> None:
        for _ in copies:
            target[:] = source

    return lambda: repeat(call, TURN_SECONDS / 4)[0] / len(copies)
