"""Writes stores that were changed. `python tests/released/change_samples.py FOLDER` makes a new set.

Never make the archives in `changes` again: every later release must open them.
"""

import os
import signal
import sys
from pathlib import Path

import numpy as np
from gymnasium import spaces
from samples import STACK, archive, step

import mmreplay

PICTURE = spaces.Box(0, 255, (16, 16), np.uint8)
LATENT = spaces.Box(-np.inf, np.inf, (5,), np.float32)
DELETED = [0, 9, 10, 29]
STREAMS, TURNS = 100, 12


def _change(path):
    """Thirty steps, of which 8 and 20 have new values. Episode 1 is cut in two."""
    extras = {"dropped": PICTURE, "picture": PICTURE}
    buffer = mmreplay.create(path, STACK, spaces.Discrete(5), capacity=40, extras=extras, flush_seconds=None)
    for number in range(30):
        buffer.add(*step(STACK, number), extras=dict.fromkeys(extras, np.full((16, 16), number, np.uint8)))
    buffer.set_episode_info(1, {"task": "reach"})
    buffer.drop_extras(["dropped"])
    buffer.add_extras({"latent": LATENT})
    buffer.delete(DELETED)
    buffer.resize(50)
    for value in (100, 200):
        extras = {"picture": np.full((2, 16, 16), value), "latent": np.full((2, 5), value)}
        buffer.update([8, 20], {"reward": [value, value], "extras": extras})
        buffer.flush()
    return buffer


def folded(path):
    _change(path).close()


def unfolded(path):
    """Its owner was killed, so the updates lie in slots. Its last commit lacks the extra `note`."""
    if child := os.fork():
        os.waitpid(child, 0)
        return
    buffer = _change(path)
    with buffer._engine.committer.alone():
        pass  # gives up the partition, which `add_extras` would otherwise take again
    buffer.add_extras({"note": spaces.Text(4)})
    buffer.update([3], {"action": [4]})
    buffer.flush()
    buffer.update([3], {"action": [0]})
    os.kill(os.getpid(), signal.SIGKILL)


def reach(path):
    """It has so many streams that a step refers to frames several files back."""
    with mmreplay.create(path, STACK, spaces.Discrete(5), capacity=500, flush_seconds=None) as buffer:
        for number in range(TURNS):
            for stream in range(STREAMS):
                buffer.add(*step(STACK, number, stream), stream=stream)


if __name__ == "__main__":
    archive([unfolded, folded, reach], Path(sys.argv[1]))
