"""A failing disk or a Ctrl-C gives an exception, never a crash or a hang, and costs no acknowledged step."""

import contextlib
import errno
import gc
import itertools
import os
import shutil
import signal
import threading
import time
import traceback
from pathlib import Path

import numpy as np
import pytest
from children import (
    SPACES,
    TORTURE,
    Child,
    add_steps,
    assert_checkpoint_is_whole,
    assert_whole,
    create,
    priority,
    take_checkpoint,
)
from faults import CALLS, Saboteur, on_main_thread, run_with_mounts

import mmreplay

pytestmark = pytest.mark.usefixtures("tiny_files", "no_syncs")

FAULTS = [*itertools.product(["ENOSPC", "EIO", "short", "interrupt"], [False, True]), ("kill", False)]
TRIALS = 25 if TORTURE else 3  # for each operation and fault
OPTIONS = {"capacity": 10, "flush_seconds": None}


class User:
    """Works on a store, and says after each call what `total_added` may be if the process ends now."""

    def __init__(self, say, path, total):
        self.say, self.path, self.buffer, self.errors = say, path, None, []
        self.expect(total)

    def expect(self, *totals):
        self.totals = totals
        self.say("totals", totals)

    @contextlib.contextmanager
    def bearing_faults(self):
        try:
            yield
        except mmreplay.Error:
            raise  # the store is neither damaged nor locked by anyone else
        except (OSError, KeyboardInterrupt) as error:
            self.errors.append(repr(error))

    def open(self):
        self.buffer = create(self.path, "frames", **OPTIONS)

    def add(self, count=6):
        for _ in range(count):
            id = self.buffer.total_added
            assert id in self.totals
            self.expect(id, id + 1)
            add_steps(self.buffer, 1)
            self.expect(id + 1)

    def seal(self):
        self.add(30)

    def learn(self):
        """Gives the next commit something for each journal."""
        newest = self.buffer.total_added - 1
        self.buffer.sample(2)
        self.buffer.update_priorities([newest], [priority(newest)])
        self.buffer.info["newest"] = newest

    def commit(self):
        self.buffer.flush()

    def close(self):
        buffer, self.buffer = self.buffer, None
        if buffer is not None:
            buffer.close()

    def compact(self):
        mmreplay.compact(self.path, "zstd")

    def checkpoint(self):
        if str(self.buffer.total_added) not in self.buffer.checkpoints:
            self.say("checkpoint", take_checkpoint(self.buffer))

    def restore(self):
        self.expect(*self.totals, 12)
        self.buffer.restore("12")
        self.expect(12)


# What the user does beforehand, and what while the faults strike.
OPERATIONS = {
    "create": ("", "open"),
    "recover": ("", "open"),
    "add": ("open", "add"),
    "seal": ("open add", "seal"),
    "commit": ("open add learn commit add learn", "commit"),
    "close": ("open add learn", "close"),
    "compact": ("", "compact"),
    "checkpoint": ("open add", "checkpoint"),
    "restore": ("open add learn", "restore"),
}


def prepare(path, operation):
    """Leaves a store with 20 steps and a checkpoint at 12, and returns how many steps there are."""
    if operation == "create":
        path.mkdir()
        return 0
    with create(path.with_name("live") if operation == "recover" else path, "frames", **OPTIONS) as buffer:
        add_steps(buffer, 12)
        take_checkpoint(buffer)
        add_steps(buffer, 8)
    if operation == "recover":

        def abandon(say):
            buffer = mmreplay.open(path.with_name("live"), "a")
            add_steps(buffer, 3)
            buffer.flush()
            os._exit(0)

        Child(abandon).finish()
        path.with_name("live").rename(path)
    return 23 if operation == "recover" else 20


def suffer(say, path, total, operation, saboteur):
    """Returns the user, and how many calls the operation itself made."""
    user, (before, during) = User(say, path, total), OPERATIONS[operation]
    for action in before.split():
        getattr(user, action)()
    with saboteur:
        with user.bearing_faults():
            getattr(user, during)()
        calls = len(saboteur.calls)
        # A program may well catch the error and go on. Each call must then either work or raise.
        for action in (lambda: user.add(2), user.commit, user.close) if user.buffer is not None else ():
            with user.bearing_faults():
                action()
    assert user.errors or not saboteur.must_be_reported(), f"a failed {saboteur.struck[0]} went unreported"
    assert saboteur.struck or not user.errors, user.errors
    return user, calls


def assert_survived(path, totals, checkpoints=()):
    if (path / "zarr.json").exists():
        with mmreplay.open(path) as buffer:
            assert buffer.total_added in totals
            assert_whole(buffer, "frames")
            assert set(checkpoints) <= set(buffer.checkpoints)
            for name in set(buffer.checkpoints) - {"12"}:
                assert_checkpoint_is_whole(path, name)
    with create(path, "frames", **OPTIONS) as buffer:
        assert buffer.total_added in totals
        add_steps(buffer, 2)
        buffer.update_priorities([buffer.total_added - 1], [0.5])  # every lock is free again
        assert_whole(buffer, "frames")
    assert mmreplay.verify(path)["faults"] == []


@pytest.mark.parametrize("operation", OPERATIONS)
def test_a_fault_at_any_call_raises_and_leaves_the_store_whole(tmp_path, operation):
    original, path = tmp_path / "original", tmp_path / "store"
    total, rng = prepare(original, operation), np.random.default_rng(0)
    counts = (lambda name: not on_main_thread()) if operation == "seal" else (lambda name: True)

    needed = {"ENOSPC", "EIO", "kill"}

    def fresh_store():
        shutil.rmtree(path, ignore_errors=True)
        return shutil.copytree(original, path)

    def numbers(say, fault):
        """Takes turns among the kinds of call, since the rare ones matter most."""
        counter = Saboteur(fault, None, counts=counts)
        count = suffer(say, fresh_store(), total, operation, counter)[1]
        calls = np.array(counter.calls[:count])
        kinds = [rng.permutation(np.flatnonzero(calls == name)).tolist() for name in rng.permutation(CALLS)]
        return [number for turn in itertools.zip_longest(*kinds) for number in turn if number is not None]

    def try_faults(say):
        for fault in dict(FAULTS):
            order = itertools.chain.from_iterable(numbers(say, fault) for _ in range(10 * TRIALS))
            for persists in [persists for name, persists in FAULTS if name == fault]:
                trials = 0
                for number in order:
                    say("case", f"{fault} at call {number}, {'persistently' if persists else 'once'}")
                    saboteur = Saboteur(fault, number, persists=persists, counts=counts)
                    arguments = fresh_store(), total, operation, saboteur
                    if fault == "kill":
                        victim = Child(suffer, *arguments).finish(0, -signal.SIGKILL)
                        assert_survived(path, victim.said("totals")[-1], victim.said("checkpoint"))
                    else:
                        assert_survived(path, suffer(say, *arguments)[0].totals)
                    if has_struck := saboteur.struck or (fault == "kill" and victim.exit):
                        say("struck", fault)
                    # The sealing thread may not get as far as it did when its calls were counted.
                    trials += bool(has_struck or operation != "seal" or fault not in needed)
                    if trials == TRIALS:
                        break

    struck = set(Child(try_faults).finish().said("struck"))
    assert struck >= needed
    assert "interrupt" in struck or operation == "seal"


def test_a_failed_sync_is_never_tried_again(tmp_path):
    """The second try could succeed without the data, since the system forgets which pages failed."""
    for number in itertools.count():
        user = User(lambda *_: None, tmp_path / f"store{number}", 0)
        user.open(), user.add(2), user.learn()
        with Saboteur("EIO", number, counts=lambda name: name == "fsync") as saboteur:
            with user.bearing_faults():
                user.commit()
            if not saboteur.struck:
                break
            assert user.errors
            for action in (user.add, user.learn, user.commit):
                with pytest.raises(OSError, match="open the store again") as caught:
                    action()
                assert caught.value.errno == errno.EIO
            user.close()
        assert len(saboteur.calls) == number + 1
    user.close()
    assert number > 10


@pytest.mark.parametrize("call", ["add", "flush", "close"])
@pytest.mark.parametrize("thread", ["sealer", "commits"])
def test_a_failure_on_a_background_thread_reaches_the_caller(tmp_path, thread, call):
    path, reached, may_fail = tmp_path / "store", threading.Event(), threading.Event()

    def fsync(descriptor):
        if threading.current_thread().name == f"mmreplay-{thread}":
            reached.set()
            may_fail.wait()  # until no call is under way
            raise OSError(errno.EIO, os.strerror(errno.EIO))

    def job(say):
        os.fsync = fsync
        buffer = create(path, "frames", flush_seconds=0.001 if thread == "commits" else None)
        while not reached.wait(0.005):
            add_steps(buffer, 1)
        say("total", buffer.total_added)
        may_fail.set()
        while not buffer._engine.committer.failure.error:
            time.sleep(0.001)
        with pytest.raises(OSError) as caught:
            add_steps(buffer, 1) if call == "add" else getattr(buffer, call)()
        assert caught.value.errno == errno.EIO
        buffer.close()

    (total,) = Child(job).finish().said("total")
    with mmreplay.open(path, "a") as buffer:
        assert buffer.total_added == total
        assert_whole(buffer, "frames")


@pytest.mark.parametrize("call", ["update_priorities", "flush", "close"])
def test_a_learner_hears_that_its_priorities_were_not_saved(tmp_path, call):
    with create(tmp_path / "store", "vector", flush_seconds=0.001) as buffer:
        add_steps(buffer, 5)
    learner = mmreplay.open(tmp_path / "store", "a")
    with Saboteur("EIO", 0, counts=lambda name: name == "pwrite" and not on_main_thread()):
        learner.update_priorities([0], [2.0])
        while not learner._engine.committer.failure.error:
            time.sleep(0.001)
    with pytest.raises(OSError, match="Input/output error"):
        getattr(learner, call)(*([[0], [3.0]] if call == "update_priorities" else []))
    learner.close()
    with mmreplay.open(tmp_path / "store") as buffer:
        assert buffer.priorities([0]) == 1


def test_ctrl_c_at_any_moment_leaves_the_store_whole(tmp_path):
    path, rng = tmp_path / "store", np.random.default_rng(0)
    total = prepare(path, "add")

    def work(user, actions):
        for action in actions:
            getattr(user, action)()

    def interrupt(number, frame):
        # Like Python's own handler, but it spares the test's checks.
        if any(caller.f_code is work.__code__ for caller, _ in traceback.walk_stack(frame)):
            raise KeyboardInterrupt

    def job(say):
        signal.signal(signal.SIGINT, interrupt)
        say("ready")
        totals, interrupts = (total,), 0
        while interrupts < (400 if TORTURE else 25):
            user = User(say, path, *totals)
            user.open()
            last = rng.choice(["seal", "checkpoint", "restore", "close"])
            with user.bearing_faults():
                work(user, ["add", "learn", "commit", "add", "learn", last])
            interrupts += len(user.errors)
            say("case", user.errors)
            for action in (user.add, user.close) if user.buffer is not None else ():
                with user.bearing_faults():
                    action()
            assert_survived(path, user.totals)
            with mmreplay.open(path, "a") as buffer:
                totals = (buffer.total_added,)
                for name in set(buffer.checkpoints) - {"12"}:
                    buffer.delete_checkpoint(name)

    with Child(job) as child:
        child.wait_for("ready")
        while child.is_running():
            time.sleep(rng.uniform(0, 0.04))
            child.send(signal.SIGINT)
    assert child.exit == 0


def fill_the_disk(folder):
    from mmreplay.layout import planning

    planning.MAX_ROWS, planning.BLOCK_FRAMES = 64, 2
    path, ballast = Path(folder, "store"), Path(folder, "ballast")

    def leave_free(size):
        gc.collect()  # the maps of a writer that failed hold deleted files, and would free them later
        ballast.unlink(missing_ok=True)
        # The sealer may take room meanwhile, so the free room cannot be measured beforehand.
        with pytest.raises(OSError, match="No space left"):
            ballast.write_bytes(bytes(shutil.disk_usage(folder).total + 1))
        os.truncate(ballast, ballast.stat().st_size - size)

    def assert_no_space(call, *arguments):
        with pytest.raises(OSError) as caught:
            call(*arguments)
        assert caught.value.errno == errno.ENOSPC, caught.value

    for kind, pages in itertools.product(SPACES, (0, 3, 11, 30)):
        leave_free(4096 * min(pages, 11))
        assert_no_space(create, path, kind)
        ballast.unlink()
        buffer = create(path, kind, flush_seconds=0.01)
        add_steps(buffer, 100)
        name = take_checkpoint(buffer)
        leave_free(4096 * pages)
        assert_no_space(add_steps, buffer, 100_000)
        time.sleep(0.1)  # across several commits
        ballast.unlink()
        add_steps(buffer, 100)
        buffer.flush()
        leave_free(4096 * pages)
        assert_no_space(add_steps, buffer, 100_000)
        total = buffer.total_added
        with contextlib.suppress(OSError):
            buffer.close()

        with mmreplay.open(path) as buffer:
            assert_whole(buffer, kind)

        # Recovery frees the files that the writer had allocated ahead, so the disk is filled after it.
        ballast.unlink()
        mmreplay.open(path, "a").close()
        leave_free(0)
        assert_no_space(mmreplay.compact, path)
        for method, argument in (("checkpoint", "more"), ("restore", name)):
            leave_free(0)
            with pytest.raises(OSError, match="No space left"), mmreplay.open(path, "a") as buffer:
                getattr(buffer, method)(argument)
        with mmreplay.open(path) as buffer:
            assert buffer.total_added == total
            assert_whole(buffer, kind)

        ballast.unlink()
        with mmreplay.open(path, "a") as buffer:
            add_steps(buffer, 100, first=total)
            assert_whole(buffer, kind)
            assert buffer.checkpoints == [name]
        assert_checkpoint_is_whole(path, name)
        assert mmreplay.verify(path)["faults"] == []
        shutil.rmtree(path)


def test_a_really_full_disk_raises_and_loses_nothing(tmp_path):
    run_with_mounts('mount -t tmpfs -o size=4m tmpfs "$1"', fill_the_disk, tmp_path)
