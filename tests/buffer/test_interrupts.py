"""Ctrl-C anywhere in a call, and then carrying on with the same buffer, as in a notebook."""

import gc
import itertools
import os
import shutil
import signal
import sys
import threading

import changing
import numpy as np
import pytest
from children import TORTURE, Child, add_steps, assert_exact, assert_whole, create, priority

import mmreplay
from mmreplay.storage import locking
from mmreplay.system import interrupts

pytestmark = pytest.mark.usefixtures("tiny_files", "no_syncs")
MOST_PLACES = 100_000 if TORTURE else 20  # for each call


class CtrlC:
    """Sends a real SIGINT at one of the places where Python looks for signals. Lists the places too."""

    def __init__(self, target=None):
        self.places, self._target = [], target

    def _watch(self, frame, event, _):
        if event in ("call", "c_return"):
            self.places.append((frame.f_code, frame.f_lasti))
            if len(self.places) - 1 == self._target:
                sys.setprofile(None)
                signal.raise_signal(signal.SIGINT)

    def run(self, call, *arguments):
        """Returns the interrupt, whose traceback keeps all that the call held, as a notebook does."""
        watch = self._watch  # Python 3.11 calls it once more if a finalizer is where it is switched off
        # Numba crashes if the profiler is switched off by a collection that begins inside its dispatcher.
        # The finalizers of earlier attempts would also shift the places.
        gc.disable()
        try:
            sys.setprofile(watch)
            call(*arguments)
        except KeyboardInterrupt as error:
            return error
        finally:
            sys.setprofile(None)
            gc.enable()


def reload_and_sample(buffer):
    buffer.sample_sequences(4, 2, prioritized=True)


CALLS = {
    "first add": (lambda buffer: None, lambda buffer: add_steps(buffer, 1)),
    "add": (
        lambda buffer: add_steps(buffer, 2),
        lambda buffer: add_steps(buffer, 7, first=buffer.total_added),
    ),
    "first sample": (lambda buffer: None, lambda buffer: buffer.sample(2000, n_step=2, gamma=0.5)),
    "sample after a new writer": (lambda buffer: (buffer.sample(1), add_steps(buffer, 9)), reload_and_sample),
    "update": (lambda buffer: None, lambda buffer: buffer.update_priorities([11], [priority(11)])),
    "flush": (lambda buffer: (add_steps(buffer, 9), buffer.info.update(a=1)), lambda buffer: buffer.flush()),
    "checkpoint": (lambda buffer: add_steps(buffer, 2), lambda buffer: buffer.checkpoint("new")),
    "restore": (lambda buffer: add_steps(buffer, 2), lambda buffer: buffer.restore("old")),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_buffer_goes_on_after_an_interrupt_anywhere(tmp_path, name):
    original, path, (before, call) = tmp_path / "original", tmp_path / "store", CALLS[name]
    with create(original, "frames", capacity=10, flush_seconds=None) as buffer:
        add_steps(buffer, 12)
        buffer.checkpoint("old")

    def attempt(target):
        shutil.rmtree(path, ignore_errors=True)
        with mmreplay.open(shutil.copytree(original, path), "a") as buffer:
            before(buffer)
            ctrl_c = CtrlC(target)
            interrupt = ctrl_c.run(call, buffer)
            assert_whole(buffer, "frames")
            add_steps(buffer, 9)
            assert_exact(buffer.sample(2000, prioritized=True), "frames")
            buffer.checkpoint("last")
        assert mmreplay.verify(path)["faults"] == []
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        return ctrl_c.places, interrupt

    interrupt_everywhere(attempt, MOST_PLACES)


@pytest.mark.parametrize("name", [*changing.CHANGES, "first update"])
def test_an_interrupted_change_leaves_whole_values_and_can_be_made_again(tmp_path, name):
    original, path, states = changing.prepare(tmp_path / "original"), tmp_path / "store", []
    kind = name.removeprefix("first ")
    changing.load_kernels()

    def attempt(target):
        shutil.rmtree(path, ignore_errors=True)
        with mmreplay.open(shutil.copytree(original, path), "a") as buffer:
            changing.add(buffer, 1)
            if name != "first update":
                changing.update(buffer, [7, 8, 20], 1)
            before, ctrl_c = changing.state_of(buffer), CtrlC(target)
            interrupt = ctrl_c.run(changing.CHANGES[kind], buffer)
            states.append(changing.state_of(buffer))
            changing.assert_between(states[-1], before, states[0], kind)
            if states[-1] != states[0]:
                changing.CHANGES[kind](buffer)
            for turn in (8.0, 9.0):  # which would show a slot that is both free and in use
                buffer.flush()
                buffer.update([21, 23], {"reward": [turn, turn]})
            buffer.update([21, 23], {"reward": [0.0, 0.0]})
            assert changing.state_of(buffer) == states[0]
        assert changing.state_at(path) == states[0]
        changing.assert_sound(path)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        return ctrl_c.places, interrupt

    interrupt_everywhere(attempt, MOST_PLACES // (4 if "update" in name else 20))


def interrupt_everywhere(attempt, most):
    """`attempt(target)` returns the places that a call passed, and the interrupt if there was one."""

    def job(say):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.unraisablehook = lambda _: None  # an interrupt in a finalizer is only printed
        attempt(None)
        package, turns = os.path.dirname(mmreplay.__file__), {}
        for index, place in enumerate(attempt(None)[0]):
            if place[0].co_filename.startswith(package):
                turns.setdefault(place, []).append(index)
        rng = np.random.default_rng(0)
        shuffled = [
            rng.permutation(turns[place]).tolist() for place in sorted(turns, key=lambda _: rng.random())
        ]
        targets = [index for turn in itertools.zip_longest(*shuffled) for index in turn if index is not None]
        for target in targets[: min(most, 2 * len(turns))]:
            say("case", target)
            signal.alarm(60)
            say("struck", attempt(target)[1] is not None)

    struck = Child(job).finish().said("struck")
    assert sum(struck) > len(struck) / 2


def test_an_interrupt_waits_for_the_block_but_not_for_a_lock(tmp_path):
    def job(say):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        (tmp_path / "journal").mkdir()
        with pytest.raises(KeyboardInterrupt), interrupts.postponed():
            signal.raise_signal(signal.SIGINT)
            say("went on")
        with locking.gate(tmp_path), pytest.raises(KeyboardInterrupt), interrupts.postponed():
            signal.raise_signal(signal.SIGINT)
            with pytest.raises(KeyboardInterrupt):
                locking.gate(tmp_path)
            raise KeyboardInterrupt

    assert Child(job).finish().said("went on")


def test_a_child_that_another_thread_forks_during_such_a_block_hears_ctrl_c():
    def job(say):
        def fork():
            if not (child := os.fork()):
                os._exit(signal.getsignal(signal.SIGINT) is signal.default_int_handler)
            say("hears", os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))

        signal.signal(signal.SIGINT, signal.default_int_handler)
        with interrupts.postponed():
            thread = threading.Thread(target=fork)
            thread.start(), thread.join()

    assert Child(job).finish().said("hears") == [1]


def test_a_short_batch_is_whole_after_an_interrupt_in_the_change_of_its_plan(make, fill, monkeypatch):
    buffer = make()
    out = buffer.get(fill(buffer, 4))
    expected, batches = buffer.get([0, 1, 2]), buffer.epoch(4, shuffle=False, out=out)
    buffer.checkpoint("four"), buffer.restore("four"), buffer.trim(1)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("mmreplay.sampling.plan._kind", lambda *_: signal.default_int_handler(0, None))
        buffer.get([1])
    assert next(batches)["id"].tolist() == [1, 2, 3]
    np.testing.assert_array_equal(out["obs"][:2], expected["obs"][1:])
