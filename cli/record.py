"""`mmreplay record`."""

from __future__ import annotations

import importlib
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from itertools import cycle
from typing import Any

import click

import mmreplay

from .options import COMPRESSION, COUNT, SEED, capacity_option, json_option, path_argument
from .output import counted, print_json, progress_bar, say

Policy = Callable[[Any], Any]


@click.command()
@path_argument
@click.option("--env", "env_id", metavar="ID", required=True, help="A Gymnasium id, such as ALE/Pong-v5.")
@click.option("--steps", type=COUNT, required=True, help="Steps to add, over all environments together.")
@click.option("--envs", "count", type=COUNT, default=1, show_default=True, help="Environments to play.")
@click.option(
    "--policy", metavar="MODULE:FUNCTION", help="Maps one observation to its action.  [default: random]"
)
@click.option("--seed", type=SEED, help="Seed the environments and the random policy.")
@capacity_option
@click.option("--compression", type=COMPRESSION, help="The codec.  [default: auto]")
@json_option
def record(
    path: str,
    env_id: str,
    steps: int,
    count: int,
    policy: str | None,
    seed: int | None,
    capacity: int | None,
    compression: str | None,
    as_json: bool,
) -> None:
    """Play an environment into a new or existing store.

    Atari games get the standard preprocessing (4x84x84). Ctrl-C keeps every step so far.
    """
    from .envs import make_envs

    with ExitStack() as stack:
        stack.enter_context(redirect_stdout(sys.stderr))  # what the user's code prints is not our report
        act = None if policy is None else _load_policy(policy)
        envs = [stack.enter_context(env) for env in make_envs(env_id, min(count, steps))]
        stop = stack.enter_context(_stop_on_signal())
        buffer = stack.enter_context(_open_store(path, envs[0], capacity, compression, seed))
        recorders = [mmreplay.Record(env, buffer, stream=stream) for stream, env in enumerate(envs)]
        before = buffer.total_added
        players = [_play(env, act, _seed_of(seed, i, before)) for i, env in enumerate(recorders)]
        started = time.perf_counter()
        added = _take_turns(players, steps, stop)
        seconds, total = time.perf_counter() - started, len(buffer)

    if as_json:
        print_json({"path": path, "added": added, "steps": total, "seconds": seconds})
    else:
        say(f"{path}: added {counted(added, 'step')} in {seconds:.1f} s; the store holds {total:,}")
    if added < steps:
        raise click.ClickException(
            f"interrupted after {added:,} of {counted(steps, 'step')}; the store is whole"
        )


def _load_policy(name: str) -> Policy:
    from .envs import search_current_directory

    module, _, function = name.partition(":")
    if not module or not function:
        raise click.BadParameter(f"{name!r} is not of the form module:function", param_hint="--policy")
    search_current_directory()
    try:
        policy: Any = importlib.import_module(module)
        for attribute in function.split("."):
            policy = getattr(policy, attribute)
    except Exception as error:  # importing runs the user's code
        raise click.ClickException(f"cannot load the policy {name}: {_describe(error)}") from error
    if not callable(policy):
        raise click.ClickException(f"the policy {name} is not callable")
    return policy


def _open_store(
    path: str, env: Any, capacity: int | None, compression: str | None, seed: int | None
) -> mmreplay.ReplayBuffer:
    try:
        buffer = mmreplay.open(path, "a")
    except FileNotFoundError:
        spaces = env.observation_space, env.action_space
        return mmreplay.create(path, *spaces, capacity=capacity, compression=compression or "auto", seed=seed)
    # An existing store keeps its settings, so options that were left out must not count as differences.
    with ExitStack() as on_error:
        on_error.enter_context(buffer)
        if capacity not in (None, buffer.capacity):
            raise click.ClickException(f"{path} has capacity {buffer.capacity}, not {capacity}")
        if compression not in (None, "auto"):
            stored = mmreplay.inspect(path)["compression"]
            if compression not in (stored, f"{stored}:90"):
                raise click.ClickException(f"{path} has compression {stored}, not {compression}")
        on_error.pop_all()
    return buffer


def _seed_of(seed: int | None, number: int, steps_before: int) -> int | None:
    """The seed of one environment. A store that has steps gets others, or it would get its episodes again."""
    import numpy as np

    if seed is None:
        return None
    if not steps_before:
        return seed + number
    return int(np.random.SeedSequence(seed, spawn_key=(number, steps_before)).generate_state(1)[0])


def _play(env: Any, act: Policy | None, seed: int | None) -> Iterator[None]:
    """Take one step for each `next`."""
    env.action_space.seed(seed)
    obs, _ = env.reset(seed=seed)
    while True:
        action = env.action_space.sample() if act is None else act(obs)
        obs, _, terminated, truncated, _ = env.step(action)
        yield
        if terminated or truncated:
            obs, _ = env.reset()


def _take_turns(players: list[Iterator[None]], steps: int, stop: threading.Event) -> int:
    added = 0
    with progress_bar("Recording") as update:
        for player in cycle(players):
            if added == steps or stop.is_set():
                break
            try:
                next(player)
            except (mmreplay.Error, OSError):
                raise
            except Exception as error:  # the policy's or the environment's own
                where = traceback.extract_tb(error.__traceback__)[-1]
                cause = f"{_describe(error)} ({where.filename}, line {where.lineno})"
                raise click.ClickException(f"stopped after {counted(added, 'step')} by {cause}") from error
            added += 1
            update(added, steps)
    return added


@contextmanager
def _stop_on_signal() -> Iterator[threading.Event]:
    """Turn Ctrl-C and SIGTERM into a request to stop between steps. A second one interrupts at once."""
    stop = threading.Event()

    def handle(*_: object) -> None:
        if stop.is_set():
            raise KeyboardInterrupt
        stop.set()

    previous = {number: signal.signal(number, handle) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield stop
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"
