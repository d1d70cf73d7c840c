"""Offline RL on Pendulum: record play of mixed quality, then learn a better policy from the store alone.

    python examples/offline.py runs/pendulum

It needs PyTorch. The method is advantage-weighted regression: imitate each action as far as it turned out
better than is usual in its state. A second run reuses the store.
"""

import argparse
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader

import mmreplay
from mmreplay import offline
from mmreplay.torch import Dataset

ENV, EPISODE_STEPS, GAMMA = "Pendulum-v1", 200, 0.97
TEMPERATURE, LARGEST_WEIGHT = 0.2, 20.0


def swing_up(obs: np.ndarray) -> np.ndarray:
    """Pumps in the energy that it takes to stand upright, then balances."""
    cos, sin, speed = obs.T
    energy = speed**2 / 2 + 15 * (cos - 1)
    return np.where(cos > 0.85, -10 * np.arctan2(sin, cos) - 2 * speed, -energy * np.sign(speed)).clip(-2, 2)


def record(path: Path, episodes: int, seed: int) -> None:
    """One player in five is good, two act at random and two only brake."""
    envs, rng = gym.make_vec(ENV, episodes), np.random.default_rng(seed)
    with mmreplay.create(path, envs.single_observation_space, envs.single_action_space) as buffer:
        envs, player = mmreplay.Record(envs, buffer), np.arange(episodes) % 5
        obs, _ = envs.reset(seed=seed)
        for _ in range(EPISODE_STEPS):
            choices = swing_up(obs), rng.uniform(-2, 2, episodes)
            torque = np.select([player == 0, player <= 2], choices, -obs[:, 2]) + rng.normal(0, 0.3, episodes)
            obs, *_ = envs.step(torque.clip(-2, 2).astype(np.float32)[:, None])
    envs.close()


class Network(nn.Module):
    """One number from inputs that it normalises itself."""

    def __init__(self, mean: np.ndarray, std: np.ndarray) -> None:
        super().__init__()
        self.mean, self.std = torch.tensor(mean).float(), torch.tensor(std).float()
        self.layers = nn.Sequential(
            nn.Linear(len(mean), 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1)
        )

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return self.layers((inputs - self.mean) / self.std)[:, 0]


def train(buffer: mmreplay.ReplayBuffer, epochs: int) -> dict[str, Network]:
    """The policy, and for comparison a clone that imitates every action alike."""
    stats, ids = offline.statistics(buffer, fields=["obs", "t"]), buffer.ids()
    returns = offline.returns_to_go(buffer, ids, gamma=GAMMA)
    returns = torch.tensor((returns - returns.mean()) / returns.std()).float()

    obs, t = stats["obs"], stats["t"]
    policy, clone = Network(obs.mean, obs.std), Network(obs.mean, obs.std)
    # A return-to-go shrinks towards the time limit, so the value needs the time too.
    value = Network(np.append(obs.mean, t.mean), np.append(obs.std, t.std))
    optimiser = torch.optim.Adam(nn.ModuleList([policy, clone, value]).parameters(), 3e-3, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, epochs)

    loader = DataLoader(Dataset(buffer, 256, fields=["obs", "action", "t", "id"]), batch_size=None)
    for _ in range(epochs):
        for batch in loader:
            states, actions = batch["obs"], batch["action"][:, 0]
            expected = value(torch.column_stack([states, batch["t"]]))
            advantages = returns[np.searchsorted(ids, batch["id"].numpy())] - expected
            weights = (advantages.detach() / TEMPERATURE).exp().clamp(max=LARGEST_WEIGHT)
            loss = advantages**2 + weights * (policy(states) - actions) ** 2 + (clone(states) - actions) ** 2
            optimiser.zero_grad()
            loss.mean().backward()
            optimiser.step()
        schedule.step()
    return {"plain cloning": clone, "trained policy": policy}


@torch.no_grad()
def evaluate(policy: Network, seed: int, episodes: int = 50) -> float:
    envs, total = gym.make_vec(ENV, episodes), 0.0
    obs, _ = envs.reset(seed=seed)
    for _ in range(EPISODE_STEPS):
        obs, rewards, *_ = envs.step(policy(torch.from_numpy(obs)).clamp(-2, 2).numpy()[:, None])
        total += rewards.mean()
    envs.close()
    return total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("path", type=Path, nargs="?", default=Path("runs/pendulum"))
    parser.add_argument("--episodes", type=int, default=300, help="how many to record")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    torch.manual_seed(args.seed)
    torch.set_num_threads(1)  # the networks are too small to gain from more

    if not (args.path / "zarr.json").exists():
        record(args.path, args.episodes, args.seed)
    with mmreplay.open(args.path) as buffer:
        returns = buffer.episodes.table()["return"]
        print(f"dataset: mean return {returns.mean():.0f} in {len(returns)} episodes, {len(buffer):,} steps")
        policies = train(buffer, args.epochs)
    for name, policy in policies.items():
        print(f"{name}: mean return {evaluate(policy, args.seed + 10**6):.0f}")  # from new starts


if __name__ == "__main__":
    main()
