"""Trains Stable-Baselines3's DQN on CartPole, on its own buffer and on ours, and prints both returns."""

import argparse
import tempfile
from pathlib import Path

import torch
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from mmreplay.compat.sb3 import ReplayBuffer

# The values that RL Baselines3 Zoo tuned for CartPole-v1.
SETTINGS = {
    "learning_rate": 2.3e-3,
    "batch_size": 64,
    "buffer_size": 100_000,
    "learning_starts": 1000,
    "target_update_interval": 10,
    "train_freq": 256,
    "gradient_steps": 128,
    "exploration_fraction": 0.16,
    "exploration_final_eps": 0.04,
}
# DQN learns this task and forgets it by turns, so the last return alone says little.
EPISODES, INTERVAL = 10, 2500


def train(name: str, steps: int, seed: int, **buffer: object) -> DQN:
    network = {"net_arch": [256, 256]}
    model = DQN(
        "MlpPolicy", "CartPole-v1", seed=seed, device="cpu", policy_kwargs=network, **SETTINGS, **buffer
    )
    returns = []

    def evaluate() -> None:
        returns.append(evaluate_policy(model, make_vec_env("CartPole-v1", seed=seed + 1), EPISODES)[0])

    def now_and_then(*_: object) -> bool:
        if model.num_timesteps % INTERVAL == 0 and model.num_timesteps < steps:
            evaluate()
        return True

    model.learn(steps, callback=now_and_then)
    evaluate()
    curve = " ".join(f"{value:.0f}" for value in returns)
    print(
        f"{name}: best {max(returns):.1f}, last {returns[-1]:.1f}; every {INTERVAL} steps: {curve}",
        flush=True,
    )
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=50_000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    torch.set_num_threads(1)
    build = Path(__file__).parents[2] / "build"
    build.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=build) as folder:
        buffer = {
            "replay_buffer_class": ReplayBuffer,
            "replay_buffer_kwargs": {"path": Path(folder, "store")},
        }
        ours = train("mmreplay", options.steps, options.seed, **buffer)
        ours.replay_buffer.close()
    original = train("Stable-Baselines3", options.steps, options.seed)
    is_same = all(map(torch.equal, ours.policy.parameters(), original.policy.parameters()))
    print("the weights are", "identical" if is_same else "different")


if __name__ == "__main__":
    main()
