"""Like samples.py, for every kind of pickle and save. Never make them again.

A pickle names modules and private attributes, so these show when a move or a new name strands users' files.
"""

import collections
import contextlib
import os
import pickle
import pickletools
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import drop_in_samples as drop_ins
import gymnasium as gym
import numpy as np
from drop_in_samples import ACTIONS, STEPS, rows
from samples import VECTOR, _create, _play, archive

import mmreplay
from mmreplay import offline
from mmreplay.compat import evorl, mushroom, xuance

# Pickles hold absolute paths, so the samples are written here, and `load` puts another folder in its place.
ORIGIN = Path("/tmp/mmreplay-released-pickles")
PROTOCOL = 3  # the last without frames, in which a string can change its length


def load(path, name):
    data, here = (path / f"{name}.pkl").read_bytes(), os.path.relpath(path, ORIGIN.parent.resolve())
    for operation, text, _ in pickletools.genops(data):
        if operation.name == "BINUNICODE" and ORIGIN.name in text:
            old, new = (string.encode() for string in (text, text.replace(ORIGIN.name, here)))
            data = data.replace(*(b"X" + len(raw).to_bytes(4, "little") + raw for raw in (old, new)))
    return pickle.loads(data)


def dump(path, **objects):
    for name, value in objects.items():
        (path / f"{name}.pkl").write_bytes(pickle.dumps(value, PROTOCOL))


def core(path):
    from mmreplay.torch import Dataset

    with _create(path / "vector", VECTOR) as buffer:
        _play(buffer, VECTOR, range(10))
        buffer.info["note"] = 1
        dump(
            path,
            buffer=buffer,
            info=buffer.info,
            pace=mmreplay.Pace(buffer, min_steps=11, timeout=0),
            dataset=Dataset(buffer, 4, shuffle=False, n_step=2, gamma=0.5),
            statistics=offline.statistics(buffer),
            error=mmreplay.SchemaError("no"),
        )
    for name, env in ("record", gym.make("CartPole-v1")), ("vector_record", gym.make_vec("CartPole-v1", 2)):
        spaces = gym.make("CartPole-v1").observation_space, gym.spaces.Discrete(2)
        with mmreplay.create(path / name, *spaces) as buffer:
            env = mmreplay.Record(env, buffer)
            env.reset(seed=0)
            env.step(env.action_space.sample())
            dump(path, **{name: env})


def plain_drop_ins(path):
    info = SimpleNamespace(
        gamma=0.5, observation_space=VECTOR, action_space=SimpleNamespace(shape=(1,), n=100)
    )
    history = mushroom.HistoryManager.default_streams(info, None, 2, 1)
    buffers = {
        "prioritized": drop_ins.open_prioritized(path),
        "rollout": drop_ins.open_rollout(path),
        "recurrent": drop_ins.open_recurrent(path),
        "deque": drop_ins.open_deque(path),
        "oakemu": drop_ins.open_oakemu(path),
        "mushroom": mushroom.ReplayMemory(info, None, 1, 8, history, 2, path=path / "mushroom"),
        "uniform": xuance.DummyOffPolicyBuffer(VECTOR, ACTIONS, None, 2, 16, 4),
        "atari": xuance.DummyOffPolicyBuffer_Atari(VECTOR, ACTIONS, None, 2, 16, 4),
        "rollout_atari": xuance.DummyOnPolicyBuffer_Atari(VECTOR, ACTIONS, None, 2, 16),
        "sequential": xuance.SequentialReplayBuffer(VECTOR, ACTIONS, None, 2, 16, 4),
    }
    own, episode = SimpleNamespace(**buffers), xuance.EpisodeBuffer()
    episode.obs.append(rows(0)[0])
    evo = evorl.ReplayBuffer(capacity=8, sample_batch_size=2)
    pair = collections.OrderedDict
    state = evo.init({"obs": rows(0)[0], "next_obs": rows(0)[0], "extras": pair(more=(rows(0)[0], None))})
    for n in range(STEPS):
        for buffer in (own.prioritized, own.uniform, own.atari):
            buffer.store(rows(n, 2), n, n, False, rows(n + 1, 2))
        own.rollout.store(rows(n, 2), n, n, n / 2, False, {"old_logp": -n})
        own.rollout_atari.store(rows(n, 2), n, n, n / 2, False)
        own.sequential.store(rows(n, 2), n, n, False, False, n == 0)
        episode.put([rows(n + 1)[0], n, n / 2, n == STEPS - 1])
        own.deque.append((rows(n), {"n": n}))
        own.oakemu.add(rows(n), [n], [n], rows(n + 1), [False], [3], {"bonus": n / 2})
        own.mushroom.add([(rows(n)[0], [n], n, rows(n + 1)[0], False, False)])
        state = evo.add(
            state, {"obs": rows(n), "next_obs": rows(n + 1), "extras": pair(more=(rows(-n), None))}
        )
    own.recurrent.store(episode)
    own.prioritized.update_priorities(np.array([[0, 1], [0, 1]]), np.array([1e9, 1, 1, 1e9]))
    own.oakemu.update_priorities([2], [1e12])
    own.mushroom.get(1)
    history(rows(7)[0])
    own.mushroom.save(path / "mushroom_light.zip")
    history.save(path / "history.zip")
    dump(path, **buffers, episode=episode, history=history, evorl=(evo, state), column=own.uniform.rewards)
    for buffer in (*buffers.values(), evo):
        buffer.close()


def sb3(path):
    from stable_baselines3 import DQN

    from mmreplay.compat.sb3 import ReplayBuffer

    buffer = drop_ins.open_sb3(path)
    for n in range(STEPS + 2):
        if n == STEPS:
            dump(path, sb3=buffer)
        buffer.add(rows(n), rows(n + 1), np.array([n]), np.array([n]), np.array([False]), [{}])
    buffer.close()
    with contextlib.chdir(path):
        options = {"replay_buffer_class": ReplayBuffer, "replay_buffer_kwargs": {"path": "model"}}
        model = DQN("MlpPolicy", "CartPole-v1", buffer_size=50, policy_kwargs={"net_arch": []}, **options)
        model.learn(20).save("model.zip")
        model.replay_buffer.close()


def open_torchrl(path):
    from torchrl.data import TensorDictReplayBuffer

    from mmreplay.compat.torchrl import Storage

    return TensorDictReplayBuffer(storage=Storage(8, path=path), batch_size=2)


def torchrl(path):
    import torch
    from tensordict import TensorDict

    buffer = open_torchrl(None)
    for n in range(STEPS):
        obs, next_obs = torch.from_numpy(rows(n)), torch.from_numpy(rows(n + 1))
        buffer.extend(TensorDict({"obs": obs, "next": {"obs": next_obs}}, [1]))
    buffer.dumps(path / "torchrl_dump")
    dump(path, torchrl=buffer, torchrl_state=buffer.state_dict())
    buffer.storage.close()


def pickles(path):
    ORIGIN.mkdir()
    for write in (core, plain_drop_ins, sb3, torchrl):
        write(ORIGIN)
    shutil.move(ORIGIN, path)


if __name__ == "__main__":
    archive([pickles], Path(sys.argv[1]))
