"""The cost of changing a store: `update` beside TorchRL and numpy, and the other calls at two sizes.

It needs a --folder that is on a real disk, with 3 GB free.
"""

from __future__ import annotations

import argparse
import logging
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import data
import numpy as np
from gymnasium.spaces import Box, Discrete
from report import figure
from timing import TURN_SECONDS, in_turns, repeat

import mmreplay

Row = tuple[str, float, str, float]  # the work, its seconds, what it is compared with, and that one's seconds

BATCH, LENGTH, LATENT = 16, 65, 2560  # float32, and so 10 KB
EPISODE = 1000


def medians(ours: Callable[[], float], theirs: Callable[[], float], rounds: int) -> list[float]:
    return [statistics.median(times) for times in in_turns({"ours": ours, "theirs": theirs}, rounds).values()]


def timed(call: Callable[..., object], *arguments: object) -> float:
    started = time.perf_counter()
    call(*arguments)
    return time.perf_counter() - started


def require(is_right: object, what: str) -> None:
    if not is_right:
        raise RuntimeError(f"{what} are wrong")


def images(count: int) -> np.ndarray:
    """Seaquest at 64x64, with three frames in a row as the channels."""
    pixels = np.linspace(0, 83, 64).round().astype(int)
    frames = data.load("Seaquest", count + 2).frames[: count + 2, pixels[:, None], pixels]
    return np.stack([frames[:-2], frames[1:-1], frames[2:]], -1)


def dreamer(folder: Path, args: argparse.Namespace) -> Iterator[Row]:
    """A turn spans a commit, and ends with a flush, so that it leaves no work behind. TorchRL never syncs."""
    import torch
    from tensordict import TensorDict
    from torchrl.data import LazyMemmapStorage, ReplayBuffer, SliceSampler

    logging.getLogger("torchrl").setLevel(logging.WARNING)  # it would print into the table
    count, rng = args.dreamer_steps, np.random.default_rng(0)
    frames, extras = images(count + 1), {"latent": Box(-np.inf, np.inf, (LATENT,))}
    ours = mmreplay.create(
        folder / "dreamer", Box(0, 255, frames.shape[1:], np.uint8), Discrete(18), extras=extras
    )
    slices = SliceSampler(slice_len=LENGTH, end_key="done", truncated_key=None, cache_values=True)
    theirs = ReplayBuffer(storage=LazyMemmapStorage(count, scratch_dir=folder / "torchrl"), sampler=slices)
    for n in np.arange(count).reshape(-1, EPISODE):
        latent, done = rng.random((EPISODE, LATENT), np.float32), n == n[-1]
        step = {"obs": frames[n], "action": n % 18, "reward": n.astype(np.float32), "done": done}
        ours.extend(
            *list(step.values())[:3], np.roll(frames[n], -1, 0), done, n < 0, extras={"latent": latent}
        )
        theirs.extend(TensorDict(step | {"latent": latent}, [EPISODE]))
    ours.flush()
    os.sync()
    new = rng.random((BATCH, LENGTH, LATENT), np.float32)
    written = TensorDict(latent=torch.from_numpy(new).flatten(0, 1), batch_size=[BATCH * LENGTH])
    fields = ("obs", "action", "reward", "terminated", "extras", "id")

    def our_round() -> np.ndarray:
        ids = ours.sample_sequences(BATCH, LENGTH, boundary="cross", fields=fields)["id"]
        ours.update(ids, {"extras": {"latent": new}})
        return ids

    def their_round() -> torch.Tensor:
        index = theirs.sample(BATCH * LENGTH, return_info=True)[1]["index"][0]
        theirs.storage[index] = written
        return index

    def our_turn() -> float:
        seconds, ids = repeat(our_round, args.seconds)
        flushing = timed(ours.flush)
        require((ours.get(ids[-1])["extras"]["latent"] == new[-1]).all(), "our latents")
        return seconds * (1 + flushing / args.seconds)

    def their_turn() -> float:
        seconds, index = repeat(their_round, args.seconds)
        require(np.isin(theirs[index]["latent"][:, 0].numpy(), new[..., 0]).all(), "TorchRL's latents")
        os.sync()  # untimed, or the next turn would pay for it
        return seconds

    def with_threads(threads: int) -> float:
        torch.set_num_threads(threads)
        return repeat(their_round, 1)[0]

    with ours:
        our_round(), their_round()
        torch.set_num_threads(min((1, os.cpu_count()), key=with_threads))
        seconds = medians(our_turn, their_turn, 3)
    yield (
        f"Dreamer's round, {BATCH} sequences of {LENGTH}",
        seconds[0],
        "TorchRL's memmap storage",
        seconds[1],
    )


def vectors(path: Path, count: int) -> mmreplay.ReplayBuffer:
    """Steps of 17 floats, whose reward is their id modulo 100,000."""
    buffer, n = mmreplay.create(path, Box(0, 1, (17,)), Box(0, 1, (6,)), capacity=count), np.arange(100_000)
    obs = np.random.default_rng(0).random((len(n) + 1, 17), np.float32)
    ends = n % EPISODE == EPISODE - 1
    for _ in range(count // len(n)):
        buffer.extend(obs[:-1], obs[:-1, :6], n, obs[1:] * ~ends[:, None], ends, n < 0)
    buffer.flush()
    return buffer


def rewards(folder: Path, args: argparse.Namespace) -> Iterator[Row]:
    count, rng = args.steps, np.random.default_rng(0)
    with vectors(folder / "updated", count) as buffer, vectors(folder / "untouched", count) as untouched:
        array = np.ones(count, np.float32)
        for order, ids in ("in order", np.arange(count)), ("shuffled", rng.permutation(count)):

            def update(ids: np.ndarray = ids) -> float:
                values = rng.random(count, np.float32)
                seconds = timed(buffer.update, ids, {"reward": values})
                require((buffer.get(ids[::97])["reward"] == values[::97]).all(), "the rewards")
                return seconds

            assign = partial(timed, array.__setitem__, ids, rng.random(count, np.float32))
            ours, theirs = medians(update, assign, 5)
            yield f"Update the reward of {count:,} steps, {order}", ours, "numpy, by the same ids", theirs

        def sampling(store: mmreplay.ReplayBuffer) -> float:
            repeat(partial(store.sample, 256), TURN_SECONDS / 4)
            return repeat(partial(store.sample, 256), TURN_SECONDS)[0]

        ours, theirs = medians(partial(sampling, buffer), partial(sampling, untouched), 31)
        yield "`sample(256)` after those ten updates", ours, "A store that was never updated", theirs


def sizes(folder: Path, args: argparse.Namespace) -> Iterator[Row]:
    def delete(buffer: mmreplay.ReplayBuffer) -> float:
        ids, before = buffer.episodes[len(buffer) // EPISODE // 2].ids, len(buffer)
        seconds = timed(buffer.delete, ids)
        require(len(buffer) == before - EPISODE, "the steps that are left")
        return seconds

    def add_extras(buffer: mmreplay.ReplayBuffer) -> float:
        return timed(buffer.add_extras, {f"embedding{len(buffer.extras)}": Box(-1, 1, (512,))})

    def grow(buffer: mmreplay.ReplayBuffer) -> float:
        return timed(buffer.resize, buffer.capacity + 100_000)

    def shrink(buffer: mmreplay.ReplayBuffer) -> float:
        return timed(buffer.resize, len(buffer) - 10_000)

    calls = {"`delete` of one episode": delete, "`add_extras`": add_extras}
    calls |= {"`resize`, growing": grow, "`resize`, shrinking": shrink}
    with vectors(folder / "large", 10 * args.steps) as large, vectors(folder / "small", args.steps) as small:
        for name, call in calls.items():
            ours, theirs = medians(partial(call, large), partial(call, small), 5)
            yield f"{name} at {10 * args.steps:,} steps", ours, f"At {args.steps:,} steps", theirs


def main() -> None:
    parts = {part.__name__: part for part in (dreamer, rewards, sizes)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"some of {', '.join(parts)}; by default all")
    parser.add_argument("--folder", help="where the stores go; by default the temporary folder")
    for name, default in {"steps": 1_000_000, "dreamer-steps": 20_000, "seconds": 6}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help="default: %(default)s")
    args = parser.parse_args()
    print("| Work | mmreplay, ms | Compared with | ms | Ratio |\n|---|--:|---|--:|--:|")
    for name in args.parts or parts:
        with tempfile.TemporaryDirectory(prefix="mmreplay-changes-", dir=args.folder) as folder:
            for work, ours, peer, theirs in parts[name](Path(folder), args):
                cells = work, figure(ours * 1e3), peer, figure(theirs * 1e3), f"{ours / theirs:.2f}"
                print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
