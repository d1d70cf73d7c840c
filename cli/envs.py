"""Turns an `--env` id into environments."""

from __future__ import annotations

import contextlib
import os
import sys
from importlib.util import find_spec

import click
import gymnasium as gym

ATARI_PACKAGES = {"ale_py": "ale-py", "cv2": "opencv-python-headless"}


def make_envs(env_id: str, count: int = 1) -> list[gym.Env]:
    """Make `count` environments. Atari games get the standard preprocessing."""
    if ":" in env_id:  # gymnasium imports the module before the colon
        search_current_directory()
    if env_id not in gym.registry:
        _register_atari()
    try:
        first = gym.make(env_id)
        if not hasattr(first.unwrapped, "ale"):
            return [first, *(gym.make(env_id) for _ in range(count - 1))]
        first.close()
        return [_make_atari(env_id) for _ in range(count)]
    except Exception as error:  # making an environment runs other people's code
        cause = str(error)
        missing = [package for module, package in ATARI_PACKAGES.items() if not find_spec(module)]
        if missing and ("ALE/" in env_id or "NoFrameskip" in env_id):
            cause = f"Atari games need mmreplay's extra 'atari': pip install {' '.join(missing)}"
        raise click.ClickException(f"cannot make the environment {env_id}: {cause}") from error


def search_current_directory() -> None:
    """Let imports find the user's files, as `python -m` does and a console script does not."""
    # Last, so that a stray numpy.py or random.py cannot replace what we import later.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())


def _register_atari() -> None:
    with contextlib.suppress(ImportError):
        import ale_py

        ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)  # no banner


def _make_atari(env_id: str) -> gym.Env:
    # The wrapper skips frames itself, because it needs the last two of every four for max-pooling.
    game = gym.wrappers.AtariPreprocessing(gym.make(env_id, frameskip=1))
    return gym.wrappers.FrameStackObservation(game, 4)
