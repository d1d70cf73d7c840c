"""Double DQN that resumes after a kill: run the same command again.

    python examples/dqn.py runs/cartpole
    python examples/dqn.py runs/pong --env ALE/Pong-v5 --steps 2000000

It needs PyTorch. The buffer keeps every step; the networks and optimiser go back to their last save.
"""

import argparse
import copy
import os
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import nn

import mmreplay
from mmreplay.torch import ToDevice

GAMMA = 0.99
# All but the first two count environment steps.
VECTOR = dict(lr=1e-3, batch=128, warm_up=500, train_every=2, target_every=128, explore=4_000)
ATARI = dict(lr=1e-4, batch=32, warm_up=20_000, train_every=4, target_every=1_000, explore=250_000)


class SB3Buffer:
    """Stable-Baselines3's buffer behind the same calls, for comparison. A kill empties it."""

    def __init__(self, env: gym.Env, capacity: int) -> None:
        from stable_baselines3.common.buffers import ReplayBuffer

        self.buffer = ReplayBuffer(capacity, env.observation_space, env.action_space, device="cpu")

    def __len__(self) -> int:
        return self.buffer.size()

    def add(self, obs: Any, action: int, reward: float, next_obs: Any, terminated: bool, _: bool) -> None:
        self.buffer.add(obs, next_obs, np.array(action), reward, terminated, [{}])

    def sample(self, batch_size: int, gamma: float) -> dict[str, torch.Tensor]:
        batch = self.buffer.sample(batch_size)
        return {
            "obs": batch.observations,
            "action": batch.actions[:, 0],
            "reward": batch.rewards[:, 0],
            "next_obs": batch.next_observations,
            "discount": gamma * (1 - batch.dones[:, 0]),
        }

    def close(self) -> None:
        del self.buffer


class Network(nn.Sequential):
    def __init__(self, shape: tuple[int, ...], actions: int) -> None:
        if len(shape) == 3:
            body = [nn.Conv2d(shape[0], 32, 8, 4), nn.ReLU(), nn.Conv2d(32, 64, 4, 2), nn.ReLU()]
            body += [nn.Conv2d(64, 64, 3), nn.ReLU(), nn.Flatten(), nn.Linear(3136, 512)]
        else:
            body = [nn.Linear(shape[0], 128), nn.ReLU(), nn.Linear(128, 128)]
        super().__init__(*body, nn.ReLU(), nn.Linear(body[-1].out_features, actions))

    def forward(self, obs: torch.Tensor) -> torch.Tensor:
        return super().forward(obs / 255 if obs.dtype == torch.uint8 else obs.float())


def make_env(name: str) -> gym.Env:
    if not name.startswith("ALE/"):
        return gym.make(name)
    import ale_py

    gym.register_envs(ale_py)
    return gym.wrappers.FrameStackObservation(gym.wrappers.AtariPreprocessing(gym.make(name, frameskip=1)), 4)


def learn(online: Network, target: Network, optimiser: torch.optim.Optimizer, batch: dict) -> None:
    with torch.no_grad():
        best = online(batch["next_obs"]).argmax(1, keepdim=True)
        next_value = target(batch["next_obs"]).gather(1, best)[:, 0]
        wanted = batch["reward"].clamp(-1, 1) + batch["discount"] * next_value
    loss = nn.functional.smooth_l1_loss(
        online(batch["obs"]).gather(1, batch["action"][:, None])[:, 0], wanted
    )
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()


def save(state: dict, file: Path) -> None:
    """A kill or a power cut leaves the old file or the new one, never a part."""
    partial = file.with_suffix(".partial")
    with partial.open("wb") as output:
        torch.save(state, output)
        output.flush()
        os.fsync(output.fileno())
    partial.replace(file)


def train(args: argparse.Namespace) -> Iterator[int]:
    """Yields the number of each step after taking it."""
    env, to_device = make_env(args.env), ToDevice(args.device)
    spaces = env.observation_space, env.action_space
    plan = argparse.Namespace(**(ATARI if args.env.startswith("ALE/") else VECTOR))
    warm_up = min(args.warm_up or plan.warm_up, args.capacity)
    torch.manual_seed(args.seed)
    online = Network(env.observation_space.shape, env.action_space.n).to(args.device)
    target = copy.deepcopy(online)
    optimiser = torch.optim.Adam(online.parameters(), plan.lr, fused=True)
    parts = {"online": online, "target": target, "optimiser": optimiser}

    args.folder.mkdir(parents=True, exist_ok=True)
    if args.buffer == "sb3":
        buffer = SB3Buffer(env, args.capacity)
    else:
        path = args.folder / "replay"
        buffer = mmreplay.create(path, *spaces, capacity=args.capacity, seed=args.seed, exist_ok=True)
    start, file = 0, args.folder / "agent.pt"
    if file.exists():
        state = torch.load(file, map_location=args.device, weights_only=True)
        for name, part in parts.items():
            part.load_state_dict(state[name])
        start = state["step"]
        print(f"resumed at step {start} with {len(buffer)} steps in the buffer", flush=True)

    rng = np.random.default_rng([args.seed, start])
    obs, _ = env.reset(seed=args.seed + start)
    score, scores, stored = 0.0, deque(maxlen=10), len(buffer)
    try:
        for step in range(start + 1, args.steps + 1):
            if rng.random() < max(0.02, 1 - step / plan.explore):
                action = int(rng.integers(env.action_space.n))
            else:
                with torch.no_grad():
                    action = int(online(to_device(obs[None])).argmax())
            next_obs, reward, terminated, truncated, _ = env.step(action)
            buffer.add(obs, action, reward, next_obs, terminated, truncated)
            obs, score, stored = next_obs, score + reward, stored + 1
            if terminated or truncated:
                scores.append(score)
                obs, score = env.reset()[0], 0.0

            if stored >= warm_up and step % plan.train_every == 0:
                learn(online, target, optimiser, to_device(buffer.sample(plan.batch, gamma=GAMMA)))
            if step % plan.target_every == 0:
                target.load_state_dict(online.state_dict())
            if step % args.save_every == 0 or step == args.steps:
                save({"step": step} | {name: part.state_dict() for name, part in parts.items()}, file)
                print(f"step {step}: mean return {np.mean(scores or np.nan):.1f}", flush=True)
            yield step
    finally:
        buffer.close()
        env.close()


def parse(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="holds the buffer and the agent")
    parser.add_argument("--env", default="CartPole-v1", help="one with discrete actions, or ALE/<game>-v5")
    parser.add_argument("--steps", type=int, default=15_000)
    parser.add_argument("--buffer", choices=("mmreplay", "sb3"), default="mmreplay")
    parser.add_argument("--capacity", type=int, default=100_000)
    parser.add_argument("--warm-up", type=int, help="steps to store before learning")
    parser.add_argument("--save-every", type=int, default=1_000, help="steps between saves of the agent")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--seed", type=int, default=0)
    return parser.parse_args(arguments)


if __name__ == "__main__":
    for _ in train(parse()):
        pass
