"""Fixtures shared by the tests."""

import hashlib
import itertools
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import mmreplay


@pytest.fixture
def tiny_files(monkeypatch):
    """Four rows a file and two frames a block, so that a few steps cross every boundary."""
    monkeypatch.setattr("mmreplay.layout.planning.MAX_ROWS", 4)
    monkeypatch.setattr("mmreplay.layout.planning.BLOCK_FRAMES", 2)
    monkeypatch.setattr("mmreplay.layout.planning.GROUP_BLOCK_BYTES", 256)


@pytest.fixture
def no_syncs(monkeypatch):
    """Only a power cut can tell whether a sync happened, and waiting for them would double the run."""
    monkeypatch.setattr("os.fsync", lambda descriptor: None)


@pytest.fixture
def make(tmp_path, no_syncs):
    """Creates buffers that are closed after the test. By default an observation is one integer."""
    buffers = []
    names = itertools.count()
    number, choice = spaces.Box(-(2**62), 2**62, (), np.int64), spaces.Discrete(4)

    def make(observation_space=number, action_space=choice, *, seed=0, **options):
        path = tmp_path / f"store{next(names)}"
        buffers.append(mmreplay.create(path, observation_space, action_space, seed=seed, **options))
        return buffers[-1]

    yield make
    for buffer in buffers:
        buffer.close()


@pytest.fixture
def fill():
    """Extends a buffer of integer observations by steps that reveal their id.

    Step i has obs i, action i % 4 and reward i. Its next_obs is i + 1, or -i - 1 at an episode's end.
    """

    def fill(buffer, count, episode_length=None, **options):
        ids = buffer.total_added + np.arange(count)
        last = (ids + 1) % episode_length == 0 if episode_length else np.zeros(count, bool)
        next_obs = np.where(last, -ids - 1, ids + 1)
        rewards = ids.astype(np.float32)
        return buffer.extend(ids, ids % 4, rewards, next_obs, last, np.zeros(count, bool), **options)

    return fill


@pytest.fixture
def real_data():
    """Other people's datasets, which are not ours to ship. MMREPLAY_DATASETS names their folder."""
    folder = Path(os.environ.get("MMREPLAY_DATASETS", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("the real datasets are absent")
    return folder


@pytest.fixture
def fingerprint():
    """Describes a folder so that any write to it shows."""

    def fingerprint(folder):
        return {
            str(path.relative_to(folder)): path.is_file() and hashlib.sha256(path.read_bytes()).hexdigest()
            for path in folder.rglob("*")
        }

    return fingerprint


@pytest.fixture
def disk_bytes():
    """Without the pages that a file has given back."""

    def disk_bytes(folder):
        files = [path.stat() for path in Path(folder).rglob("*") if path.is_file()]
        return sum(min(file.st_size, 512 * file.st_blocks) for file in files)

    return disk_bytes


@pytest.fixture
def run_python(tmp_path):
    """Runs a program in a new interpreter and returns what it printed."""

    def run_python(source, *arguments):
        program = tmp_path / "program.py"
        program.write_text(textwrap.dedent(source))
        command = [sys.executable, program, *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
        assert done.returncode == 0, f"exit {done.returncode}\n{done.stdout}\n{done.stderr}"
        return done.stdout

    return run_python


@pytest.fixture(scope="session")
def atari_play():
    """The spaces and 600 steps of random Seaquest in 4x84x84 stacks, cut into episodes by a time limit."""
    import ale_py

    gymnasium.register_envs(ale_py)
    env = gymnasium.make("ALE/Seaquest-v5", frameskip=1)
    env = gymnasium.wrappers.AtariPreprocessing(env)
    env = gymnasium.wrappers.TimeLimit(gymnasium.wrappers.FrameStackObservation(env, 4), 250)
    env.action_space.seed(0)
    obs, _ = env.reset(seed=0)
    steps = []
    for _ in range(600):
        action = env.action_space.sample()
        next_obs, reward, terminated, truncated, _ = env.step(action)
        steps.append((obs, action, np.float32(reward), next_obs, terminated, truncated))
        obs = env.reset()[0] if terminated or truncated else next_obs
    env.close()
    return env.observation_space, env.action_space, steps
