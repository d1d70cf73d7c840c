"""Actor processes whose steps reveal who added them, and when."""

import itertools
import multiprocessing
import os
import time

import numpy as np

import mmreplay

SPAN = 10**9  # actor a's observation at time t is a * SPAN + t
EPISODE_LENGTH = 10
_LAST_ID, _STOP = range(2)


def step(number, t):
    """Its next_obs is obs + 1, negated at an episode's end."""
    obs, is_last = number * SPAN + t, (t + 1) % EPISODE_LENGTH == 0
    return obs, t % 4, t % 1000, -obs - 1 if is_last else obs + 1, is_last, False


def add(buffer, number, count, start=0):
    return np.array([buffer.add(*step(number, t)) for t in range(start, start + count)])


def assert_exact(batch):
    """Each row is one whole step of one actor."""
    t = batch["obs"] % SPAN
    assert (batch["next_obs"] == np.where(batch["terminated"], -1, 1) * (batch["obs"] + 1)).all()
    assert (batch["action"] == t % 4).all() and (batch["reward"] == t % 1000).all()
    assert (batch["terminated"] == ((t + 1) % EPISODE_LENGTH == 0)).all()


def look_on(buffer, rounds):
    assert buffer.mode == "r"
    for _ in range(rounds):
        assert_exact(buffer.sample(64, prioritized=True))
        assert (np.diff(buffer.sample_sequences(8, 4)["obs"]) == 1).all()


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def _act(path, number, shared, pace):
    os.fsync = lambda descriptor: None  # as `no_syncs`, which a spawned process does not inherit
    parent = os.getppid()
    with mmreplay.open(path, "a") as buffer:
        wait = mmreplay.Pace(buffer, **pace).wait_to_add if pace else lambda: time.sleep(0.0002)
        for t in itertools.takewhile(
            lambda _: not shared[_STOP] and os.getppid() == parent, itertools.count()
        ):
            wait()
            shared[_LAST_ID] = buffer.add(*step(number, t))


class Actor:
    """Adds until it is stopped or killed. Leaving `with` kills it."""

    def __init__(self, path, number, method="fork", pace=None):
        context = multiprocessing.get_context(method)
        self._shared = context.RawArray("q", [-1, 0])  # without a lock, which a kill could leave taken
        self._process = context.Process(target=_act, args=(path, number, self._shared, pace), daemon=True)
        self._process.start()
        self.number = number

    @property
    def last_id(self):
        """Of the newest `add` that returned."""
        return self._shared[_LAST_ID]

    def advance(self, count=1):
        """Waits for at least that many more steps."""
        wait_until(lambda: self.last_id >= 0 or not self._process.is_alive())
        goal = self.last_id + count
        wait_until(lambda: self.last_id >= goal or not self._process.is_alive())
        assert self._process.is_alive()
        return self

    def stop(self):
        self._shared[_STOP] = 1
        self._process.join(120)
        assert self._process.exitcode == 0

    def kill(self):
        self._process.kill()
        self._process.join()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
