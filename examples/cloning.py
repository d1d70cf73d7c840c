"""Behaviour cloning with action chunks: from the last two states, predict the next 16 actions.

    mmreplay import pusht_cchi_v7_replay.zarr runs/pusht
    python examples/cloning.py runs/pusht --state obs/state

It needs PyTorch. Without a store, it first logs a cart that is steered to a goal, and imports that.
"""

import argparse
import functools
import operator
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader

import mmreplay
from mmreplay import offline
from mmreplay.torch import Dataset

HISTORY, CHUNK = [-1, 0], range(16)


def demonstrate(log: Path, episodes: int = 100) -> None:
    """A state has the cart's place and goal but not its speed, which takes two states to tell."""
    rng, rows = np.random.default_rng(0), []
    for episode in range(episodes):
        place, goal, speed = *rng.uniform(-1, 1, (2, 2)), np.zeros(2)
        for _ in range(rng.integers(30, 50)):
            push = 0.15 * (goal - place) - 0.15 * speed + rng.normal(0, 0.001, 2)
            rows.append([episode, *place, *goal, *push])
            speed = speed + push
            place = place + speed
    header = "episode,obs_0,obs_1,obs_2,obs_3,action_0,action_1"
    np.savetxt(log, rows, "%g", ",", header=header, comments="")


def load(path: Path, state: str) -> tuple[DataLoader, DataLoader, dict[str, Any]]:
    """The whole data side: loaders for training and validation, and the training set's statistics."""
    train, validation = mmreplay.open(path).split(0.1, seed=0)
    options = {"fields": [state, "action"], "windows": {state: HISTORY, "action": CHUNK}}
    training = DataLoader(Dataset(train, 64, **options), batch_size=None)
    held_out = DataLoader(Dataset(validation, 512, **options), batch_size=None)
    return training, held_out, offline.statistics(train, fields=[state, "action"])


def normalised(batch: dict[str, Any], stats: dict[str, Any], name: str) -> torch.Tensor:
    """A field as [batch, offsets, numbers]."""
    values, own = (functools.reduce(operator.getitem, name.split("/"), tree) for tree in (batch, stats))
    if isinstance(values, dict):
        raise SystemExit(f"{name} has several members; choose one, as in --state {name}/{next(iter(values))}")
    scaled = (values.numpy() - own.mean) / (own.std + 1e-6)
    return torch.from_numpy(scaled).float().reshape(*values.shape[:2], -1)


def train(path: Path, state: str, epochs: int) -> None:
    training, held_out, stats = load(path, state)
    width = normalised(next(iter(held_out)), stats, "action")[0].numel()
    policy = nn.Sequential(
        nn.Flatten(), nn.LazyLinear(128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, width)
    )

    def errors(batch: dict[str, Any]) -> torch.Tensor:
        """One for each action. Those beyond an episode's end repeat its last, and do not count."""
        actions = normalised(batch, stats, "action")
        chunks = policy(normalised(batch, stats, state)).view_as(actions)
        return (chunks - actions).square().mean(2)[batch["valid"]["action"]]

    @torch.no_grad()
    def report(epoch: int) -> None:
        print(f"epoch {epoch}: validation loss {torch.cat([errors(batch) for batch in held_out]).mean():.4f}")

    report(0)
    optimiser = torch.optim.Adam(policy.parameters(), 1e-3, fused=True)
    for epoch in range(1, epochs + 1):
        for batch in training:
            optimiser.zero_grad()
            errors(batch).mean().backward()
            optimiser.step()
        report(epoch)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("store", type=Path, nargs="?", help="as `mmreplay import` made it")
    parser.add_argument("--state", default="obs", help="the field that the policy sees; default: %(default)s")
    parser.add_argument("--epochs", type=int, default=10)
    args = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(1)  # the network is too small to gain from more

    with tempfile.TemporaryDirectory() as folder:
        if args.store is None:
            log, args.store = Path(folder, "cart.csv"), Path(folder, "cart")
            demonstrate(log)
            mmreplay.import_dataset(log, args.store)  # which is what `mmreplay import` calls
        train(args.store, args.state, args.epochs)


if __name__ == "__main__":
    main()
