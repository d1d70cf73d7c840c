"""Like pickle_samples.py, for the second release. Never make them again.

`pickles` and `drop_ins` repeat the first release's scripts, and share their tests. `saves` has what is new.
"""

import contextlib
import shutil
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace

import drop_in_samples
import numpy as np
import pickle_samples
from drop_in_samples import ACTIONS, STEPS, open_mushroom, open_oakemu, rows
from pickle_samples import ORIGIN, dump, open_torchrl
from samples import VECTOR, _create, _play, archive

from mmreplay import offline
from mmreplay.compat import mpcrl, oakemu, xuance


@contextlib.contextmanager
def _at_origin(path):
    ORIGIN.mkdir()
    try:
        with contextlib.chdir(ORIGIN):
            yield ORIGIN
    finally:
        shutil.move(ORIGIN, path)


def pickles(path):
    pickle_samples.pickles(path)
    with zipfile.ZipFile(path / "model.zip") as model:  # which describes the machine
        members = {name: model.read(name) for name in model.namelist() if name != "system_info.txt"}
    with zipfile.ZipFile(path / "model.zip", "w") as model:
        for name, data in members.items():
            model.writestr(name, data)


def drop_ins(path):
    with _at_origin(path) as origin:
        drop_in_samples.drop_ins(origin)


def _views(path):
    from mmreplay.torch import Dataset

    with _create(path / "vector", VECTOR, capacity=100) as buffer:
        _play(buffer, VECTOR, range(14), streams=2)
        buffer.set_episode_info(0, {"task": "reach"})
        first, second = buffer.select(episodes=[0]), buffer.select(streams=[1])
        options = {"fields": ["reward", "info/task"], "windows": {"action": [0, 1]}}
        dump(
            path,
            episodes=buffer.select(episodes=[0, 3]),
            newest=second.select(newest=3),
            whole=buffer,
            halves=buffer.split(0.5),
            windows=Dataset(first, 4, shuffle=False, batches="equal", **options),
            mixture=Dataset([first, second], 4, shares=[1, 3], shuffle=False, batches=2),
            quantiles=offline.statistics(first, fields=["reward"], quantiles=[0.5]),
        )


def open_sb3():
    from mmreplay.compat.sb3 import ReplayBuffer

    return ReplayBuffer(8, VECTOR, ACTIONS, "cpu", n_steps=2, gamma=0.5, path="sb3", max_checkpoints=1)


def open_objects(path):
    return xuance.DummyOnPolicyBuffer(VECTOR, ACTIONS, {"old_dist": None}, 2, 16, path=path / "objects")


def open_seeded(path, items=(1, 2)):
    return mpcrl.ExperienceReplay(items, maxlen=8, path=path / "seeded")


def _resumed(path):
    """Each ring was resumed after step 5, which breaks its one episode. The saves name their stores."""
    for numbers in (range(6), range(6, STEPS)):
        with contextlib.closing(open_sb3()) as buffer, contextlib.closing(open_mushroom(Path())) as memory:
            for n in numbers:
                buffer.add(rows(n), rows(n + 1), np.array([n]), np.array([n]), np.array([False]), [{}])
                memory.add([(rows(n)[0], [n], n, rows(n + 1)[0], False, False)])
            if numbers[0]:
                dump(path, sb3=buffer)
                memory.save(path / "mushroom_light.zip")
                memory.save(path / "mushroom_full.zip", full_save=True)


def _others(path):
    import torch
    from tensordict import TensorDict

    with contextlib.closing(open_oakemu(path)) as buffer:
        buffer.add(rows(1), [1], [1], rows(2), [False], [3], {"bonus": 0.5})
        buffer.save(path / "oakemu.npz")
    oakemu.PrioritizedExperienceReplayBuffer.load_from_path("oakemu.npz", store_path="oakemu_loaded").close()

    with contextlib.closing(open_objects(path)) as buffer:
        buffer.store(rows(1, 2), 1, 1, 0, False, {"old_dist": np.array([SimpleNamespace(mean=1)] * 2)})
        dump(path, objects=buffer)
    with contextlib.closing(open_seeded(path)) as deque:
        deque.append(3)

    buffer = open_torchrl(path / "torchrl")
    buffer.extend(TensorDict({"obs": torch.from_numpy(rows(0, 3)), "value": torch.arange(3.0)}, [3]))
    buffer.set_at_("value", torch.tensor([9.0]), [1])
    buffer.dumps(path / "torchrl_dump")
    dump(path, torchrl=buffer)
    buffer.storage.close()


def saves(path):
    with _at_origin(path) as origin:
        for write in (_views, _resumed, _others):
            write(origin)


if __name__ == "__main__":
    archive([pickles, drop_ins, saves], Path(sys.argv[1]).absolute())
