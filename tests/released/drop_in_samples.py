"""Like samples.py, for what the drop-in classes keep: their folders, and the files that they save."""

import pickle
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from gymnasium import spaces
from samples import VECTOR, archive

from mmreplay.compat import evorl, mpcrl, mushroom, oakemu, xuance

ACTIONS = spaces.Discrete(100)
STEPS = 11  # into rings of 8, so that the cursor is at 3
SLOTS = [8, 9, 10, 3, 4, 5, 6, 7]


def rows(number, envs=1):
    return np.full((envs, 3), number, np.float32)


def open_prioritized(path):
    return xuance.PerOffPolicyBuffer(VECTOR, ACTIONS, None, 2, 16, 4, path=path / "prioritized")


def open_rollout(path):
    return xuance.DummyOnPolicyBuffer(VECTOR, ACTIONS, {"old_logp": ()}, 2, 16, path=path / "rollout")


def open_recurrent(path):
    return xuance.RecurrentOffPolicyBuffer(VECTOR, ACTIONS, None, 1, 4, 2, 50, 3, path=path / "recurrent")


def open_deque(path):
    return mpcrl.ExperienceReplay(maxlen=8, path=path / "deque")


def open_oakemu(path):
    return oakemu.PrioritizedExperienceReplayBuffer(8, (3,), np.float32, path=path / "oakemu")


def open_mushroom(path):
    info = SimpleNamespace(
        gamma=0.5, observation_space=VECTOR, action_space=SimpleNamespace(shape=(1,), n=100)
    )
    return mushroom.ReplayMemory(info, None, 1, 8, path=path / "mushroom")


def open_evorl(path):
    buffer = evorl.ReplayBuffer(capacity=8, sample_batch_size=2, path=path / "evorl")
    return buffer, buffer.init({"obs": rows(0)[0], "next_obs": rows(0)[0]})


def open_sb3(path):
    from mmreplay.compat.sb3 import ReplayBuffer

    return ReplayBuffer(8, VECTOR, ACTIONS, "cpu", path=path and path / "sb3")


def open_torchrl(path):
    from torchrl.data import ReplayBuffer

    from mmreplay.compat.torchrl import Storage

    return ReplayBuffer(storage=Storage(8, path=path / "torchrl"))


def drop_ins(path):
    import torch

    opened = [open(path) for open in (open_prioritized, open_rollout, open_recurrent, open_deque)]
    opened += [open_oakemu(path), open_mushroom(path), open_sb3(path), open_sb3(None)]
    prioritized, rollout, recurrent, deque, oak, memory, *sb3 = opened
    (evo, state), torch_buffer, episode = open_evorl(path), open_torchrl(path), xuance.EpisodeBuffer()
    episode.obs.append(rows(0)[0])
    for n in range(STEPS):
        prioritized.store(rows(n, 2), n, n, False, rows(n + 1, 2))
        rollout.store(rows(n, 2), n, n, n / 2, False, {"old_logp": -n})
        episode.put([rows(n + 1)[0], n, n / 2, n == STEPS - 1])
        deque.append((rows(n), {"n": n}))
        oak.add(rows(n), [n], [n], rows(n + 1), [False], [3], {"bonus": n / 2})
        memory.add([(rows(n)[0], [n], n, rows(n + 1)[0], False, False)])
        state = evo.add(state, {"obs": rows(n), "next_obs": rows(n + 1)})
        torch_buffer.add(torch.from_numpy(rows(n)[0]))
        for buffer in sb3:
            buffer.add(rows(n), rows(n + 1), np.array([n]), np.array([n]), np.array([False]), [{}])
    recurrent.store(episode)
    prioritized.update_priorities(np.array([[0, 1], [0, 1]]), np.array([1e9, 1, 1, 1e9]))
    oak.update_priorities([2], [1e12])
    oak.save(path / "oakemu.npz")
    memory.save(path / "mushroom.zip", full_save=True)
    (path / "sb3.pkl").write_bytes(pickle.dumps(sb3[1]))
    for buffer in (*opened, evo, torch_buffer.storage):
        buffer.close()


if __name__ == "__main__":
    archive([drop_ins], Path(sys.argv[1]))
