"""A replay for DreamerV3 that outgrows RAM and survives a kill, with the latents that were written back.

It has the calls that Dreamer's training loop makes: `add`, `sample`, `update`, `save` and `load`. Run this
file to drive it with CartPole and a stand-in for the world model; kill it, and run it again.
"""

from __future__ import annotations

import sys
from collections import defaultdict, deque

import gymnasium as gym
import numpy as np

import mmreplay

SEQUENCES = {"boundary": "cross", "layout": "observations"}  # a row for each observation, as Dreamer has


class Replay:
    """`obs`, `actions` and `latents` map the keys of Dreamer's rows to their spaces."""

    def __init__(self, path, obs, actions, latents, *, length, capacity, seed=0):
        spaces = gym.spaces.Dict(obs), gym.spaces.Dict(actions)
        self.buffer = mmreplay.create(
            path, *spaces, extras=latents, capacity=capacity, seed=seed, exist_ok=True
        )
        self.keys, self.length = (list(obs), list(actions), list(latents)), length
        self.previous = {}  # each worker's last row, which becomes a step once the next row shows its outcome
        self.unqueued = defaultdict(list)  # the ids of each worker's newest rows
        self.fresh = deque(maxlen=capacity // length)  # where the sequences start that were never trained on

    def __len__(self):
        return len(self.buffer)

    def add(self, row, worker=0):
        obs, action, latents = ({key: np.copy(row[key]) for key in keys} for keys in self.keys)
        previous, ids = self.previous.pop(worker, None), self.unqueued[worker]
        if previous and row["is_first"]:  # the episode was abandoned
            self.buffer.end_episode(worker)
            if ids and ids[-1] >= 0:
                ids.append(-1)
        elif previous:
            ends = row["is_terminal"], row["is_last"] and not row["is_terminal"]
            step = previous[0], previous[1], row["reward"], obs, *ends
            ids.append(self.buffer.add(*step, extras=previous[2], stream=worker))
            if row["is_last"]:
                ids.append(-1)  # an episode's last row is no step, and so starts no sequence
        if not row["is_last"]:
            self.previous[worker] = obs, action, latents
        if len(ids) >= self.length:
            self.fresh.append(ids[0])
            del ids[: self.length]
        if ids[:1] == [-1]:
            del ids[0]

    def sample(self, count, mode="train"):
        """Training takes the fresh sequences first, each once, and draws the rest uniformly."""
        parts = []
        while mode == "train" and self.fresh and len(parts) < count:
            try:
                parts.append(self.buffer.get_sequences([self.fresh.popleft()], self.length, **SEQUENCES))
            except (KeyError, mmreplay.NotEnoughData):
                pass  # it was evicted while it waited
        if len(parts) < count:
            # One row more, so that none ends on a worker's newest row, whose action is not stored yet.
            parts.append(self.buffer.sample_sequences(count - len(parts), self.length + 1, **SEQUENCES))
        parts = [self._as_dreamers(part) for part in parts]
        return {key: np.concatenate([part[key][:, : self.length] for part in parts]) for key in parts[0]}

    def _as_dreamers(self, batch):
        rows = {key: batch[key] for key in ("reward", "is_first", "is_last")}
        rows["is_first"][:, 0] = True  # the model has no state from before the sequence
        rows["is_terminal"] = batch["terminated"]
        rows["stepid"] = batch["id"][..., None].view(np.uint8)  # bytes, because JAX would narrow an int64
        return rows | batch["obs"] | batch["action"] | batch["extras"]

    def update(self, rows):
        """Takes `stepid` and new latents. Those of steps that were evicted meanwhile are skipped."""
        ids = np.ascontiguousarray(rows["stepid"]).view(np.int64)[..., 0]
        self.buffer.update(ids, {"extras": {key: rows[key] for key in self.keys[2] if key in rows}})

    def save(self):
        self.buffer.flush()

    def load(self, data=None):
        """There is nothing to do: the constructor has resumed the store."""


def main(path="runs/dreamer", rounds=200):
    env = gym.make("CartPole-v1")
    spaces = {"vector": env.observation_space}, {"action": env.action_space}
    replay = Replay(path, *spaces, {"deter": gym.spaces.Box(-1, 1, (4,))}, length=17, capacity=10_000)
    print(f"starting with {len(replay):,} steps", flush=True)
    row = {"is_last": True}
    for _ in range(int(rounds)):
        for _ in range(20):
            if is_first := row["is_last"]:
                obs, reward, terminated, truncated = env.reset()[0], 0.0, False, False
            else:
                obs, reward, terminated, truncated, _ = env.step(row["action"])
            flags = {"is_first": is_first, "is_last": terminated or truncated, "is_terminal": terminated}
            row = {"vector": obs, "reward": reward, **flags, "action": env.action_space.sample()}
            replay.add(row | {"deter": np.zeros(4, np.float32)})
        batch = replay.sample(4)
        # The first row's latent is the context that the model starts from, and the others are written back.
        replay.update({"stepid": batch["stepid"][:, 1:], "deter": np.tanh(batch["vector"][:, 1:])})
    print(f"stopping with {len(replay):,} steps")
    replay.buffer.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
