"""XuanCe's buffers after SIGKILL. The victims are this file, run as a program."""

import itertools
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from test_xuance import LAST_ARGUMENTS, held, new, store

import mmreplay

SLOTS = 50


def die(*_, **__):
    os.kill(os.getpid(), signal.SIGKILL)


def store_forever(folder):
    buffers = [new(name, folder / name, SLOTS) for name in LAST_ARGUMENTS]
    numbers = [int(max(held(buffer), default=-1)) + 1 for buffer in buffers]
    for turn in itertools.count():
        for position, buffer in enumerate(buffers):
            store(buffer, numbers[position] + turn)
            os.write(1, f"{position} {numbers[position] + turn}\n".encode())


def die_while_overwriting(folder):
    class Fatal:
        __array__ = die

    store(buffer := new("DummyOnPolicyBuffer", folder), *range(7))
    buffer.finish_path(1.0, 1)
    buffer.store(99, 99, 99, 99, Fatal())


def die_within_an_episode(folder):
    def add_half(buffer, *step, extras, is_last):
        buffer.add(
            *(part[0] for part in step), extras={k: v[0] for k, v in extras.items()}, is_last=is_last[0]
        )
        die()

    store(buffer := new("RecurrentOffPolicyBuffer", folder), 0, 1)
    mmreplay.ReplayBuffer.extend = add_half
    store(buffer, 99)


def die_after_flushing_priorities(folder):
    store(buffer := new("PerOffPolicyBuffer", folder), 0, 1)
    buffer.update_priorities([[0, 0], [0, 1]], np.array([8, 2, 3, 4]))
    buffer.flush()
    die()


def start(victim, folder):
    return subprocess.Popen([sys.executable, __file__, victim.__name__, folder], stdout=subprocess.PIPE)


def run(victim, folder):
    with start(victim, folder) as process:
        assert process.wait() == -signal.SIGKILL


def test_every_class_keeps_every_step_that_was_stored_and_goes_on(tmp_path, no_syncs):
    for delay in 0.0, 0.03:
        with start(store_forever, tmp_path) as process:
            lines = [process.stdout.readline() for _ in range(3 * len(LAST_ARGUMENTS))]
            time.sleep(delay)
            process.kill()
            returned = dict(map(int, line.split()) for line in lines + process.stdout.readlines())
        for position, name in enumerate(LAST_ARGUMENTS):
            buffer = new(name, tmp_path / name, SLOTS)
            numbers = held(buffer)
            end = int(numbers[-1]) + 1
            assert end - 1 - returned[position] in (0, 1)
            assert numbers == list(range(max(0, end - SLOTS), end))
            assert buffer.ptr == end % SLOTS
            buffer.close()


def test_a_rollout_slot_that_was_half_overwritten_has_its_old_step(tmp_path, no_syncs):
    run(die_while_overwriting, tmp_path / "s")
    buffer = new("DummyOnPolicyBuffer", tmp_path / "s")
    assert (held(buffer), buffer.start_ids.tolist()) == ([2, 3, 4, 5, 6], [0, 2])
    assert buffer.observations[:, 2].tolist() == [[2, 0], [2, 1]]
    assert buffer.auxiliary_infos["logp"][0].tolist() == [5, 6, 2, 3, 4]
    assert buffer.returns[1, 4] == pytest.approx(4.99)


def test_a_torn_episode_never_shows(tmp_path, no_syncs):
    run(die_within_an_episode, tmp_path / "s")
    assert len(mmreplay.open(tmp_path / "s")) == 9
    buffer = new("RecurrentOffPolicyBuffer", tmp_path / "s")
    assert (buffer.ptr, held(buffer)) == (2, [0, 1])
    store(buffer, 2)
    buffer.close()
    buffer = new("RecurrentOffPolicyBuffer", tmp_path / "s")
    assert (buffer.ptr, held(buffer), [len(episode) for episode in buffer.memory]) == (3, [0, 1, 2], [4] * 3)


def test_priorities_and_their_maxima_survive(tmp_path, no_syncs):
    run(die_after_flushing_priorities, tmp_path / "s")
    store(buffer := new("PerOffPolicyBuffer", tmp_path / "s"), 2)
    batch, priorities = buffer.sample(1), np.array([[2, 1, 8], [3, 4, 4]])
    drawn = np.take_along_axis(priorities, batch["step_choices"], 1)
    np.testing.assert_allclose(batch["weights"], (drawn / [[1], [3]]) ** -0.6)
    assert mmreplay.open(tmp_path / "s").priorities(range(6)).tolist() == priorities.T.ravel().tolist()


if __name__ == "__main__":
    os.fsync = lambda descriptor: None  # a kill, unlike a power cut, cannot tell
    globals()[sys.argv[1]](Path(sys.argv[2]))
