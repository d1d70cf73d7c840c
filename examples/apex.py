"""Ape-X on one host: actor processes add to a store, and a learner samples it by priority. No server runs.

    python examples/apex.py runs/apex --actors 4

It needs PyTorch. Kill an actor and the rest go on. Watch from elsewhere with `mmreplay inspect runs/apex`.
"""

import argparse
import copy
import itertools

import gymnasium as gym
import numpy as np
import torch
from torch import nn

import mmreplay
from mmreplay.torch import as_tensors

GAMMA, BATCH = 0.99, 128
PACE = dict(min_steps=500, samples_per_insert=32, tolerance=4096)  # the same in every process


def act(args: argparse.Namespace, number: int, network: nn.Module) -> None:
    """Plays until it is killed. The network lies in shared memory, so it is always the learner's newest."""
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    env, rng = gym.make(args.env), np.random.default_rng([args.seed, number])
    epsilon = 0.4 ** (1 + 4 * number / max(1, args.actors - 1))
    with mmreplay.open(args.path, "a") as buffer:  # its first add claims a free partition
        pace = mmreplay.Pace(buffer, **PACE)
        for episode in itertools.count():
            obs, _ = env.reset(seed=None if episode else args.seed + number)
            values, terminated, truncated = network(torch.as_tensor(obs)), False, False
            while not (terminated or truncated):
                action = int(rng.integers(len(values)) if rng.random() < epsilon else values.argmax())
                next_obs, reward, terminated, truncated, _ = env.step(action)
                next_values = network(torch.as_tensor(next_obs))
                error = float(reward + GAMMA * (not terminated) * next_values.max() - values[action])
                pace.wait_to_add()
                buffer.add(obs, action, reward, next_obs, terminated, truncated, priority=abs(error))
                obs, values = next_obs, next_values


def learn(buffer: mmreplay.ReplayBuffer, online: nn.Module, updates: int) -> None:
    target, optimiser = copy.deepcopy(online), torch.optim.Adam(online.parameters(), 1e-3, fused=True)
    pace = mmreplay.Pace(buffer, **PACE)
    for update in range(1, updates + 1):
        pace.wait_to_sample(BATCH)
        batch = as_tensors(buffer.sample(BATCH, n_step=3, gamma=GAMMA, prioritized=True))
        with torch.no_grad():
            best = online(batch["next_obs"]).argmax(1, keepdim=True)
            wanted = batch["reward"] + batch["discount"] * target(batch["next_obs"]).gather(1, best)[:, 0]
        error = online(batch["obs"]).gather(1, batch["action"][:, None])[:, 0] - wanted
        optimiser.zero_grad()
        (batch["weight"] * error**2).mean().backward()
        optimiser.step()
        buffer.update_priorities(batch["id"], error.detach().abs())
        if update % 64 == 0:
            target.load_state_dict(online.state_dict())
        if update % 500 == 0 or update == updates:
            print(f"update {update}: {buffer.total_added} steps, mean return {score(buffer):.1f}", flush=True)


def score(buffer: mmreplay.ReplayBuffer) -> float:
    """The mean return of each actor's last five episodes."""
    table = buffer.episodes.table()
    returns, partitions = table["return"][table["complete"]], table["id"][table["complete"]] >> 48
    return np.mean([returns[partitions == number][-5:].mean() for number in set(partitions)] or np.nan)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("path", help="the store, which a later run continues with a fresh network")
    parser.add_argument("--env", default="CartPole-v1", help="one with float32 vectors and discrete actions")
    parser.add_argument("--actors", type=int, default=3)
    parser.add_argument("--updates", type=int, default=5_000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    torch.set_num_threads(1)
    torch.manual_seed(args.seed)
    env = gym.make(args.env)
    layers = [nn.Linear(env.observation_space.shape[0], 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU()]
    network = nn.Sequential(*layers, nn.Linear(128, env.action_space.n)).share_memory()
    settings = dict(capacity=100_000, writers=args.actors, seed=args.seed, exist_ok=True)
    with mmreplay.create(args.path, env.observation_space, env.action_space, **settings) as buffer:
        spawn = torch.multiprocessing.get_context("spawn")
        actors = [spawn.Process(target=act, args=(args, n, network), daemon=True) for n in range(args.actors)]
        for actor in actors:
            actor.start()
        try:
            learn(buffer, network, args.updates)
        finally:
            for actor in actors:
                actor.kill()  # which loses no step
                actor.join()
    mmreplay.open(args.path, "a").close()  # seals what the actors left, so that stock Zarr reads it


if __name__ == "__main__":
    main()
