"""Background commits, signal handlers and forks, each at the worst moment."""

import errno
import threading

import numpy as np
import pytest
from gymnasium import spaces

import mmreplay
from mmreplay.system import disk

PRELUDE = """
        import faulthandler, os, signal, sys, threading
        import numpy as np, mmreplay
        from gymnasium.spaces import Box
        faulthandler.dump_traceback_later(120, exit=True)
        sys.setswitchinterval(1e-5)
        frame = np.zeros((32, 32), np.uint8)
        buffer = mmreplay.create(sys.argv[1], Box(0, 255, (32, 32), np.uint8), None, capacity=2000,
                                 flush_seconds=0.002)
        def add():
            return buffer.add(frame, None, 0.0, frame, False, False)
"""


def test_a_signal_handler_may_flush(run_python, tmp_path):
    program = """
        add(), buffer.sample(4), buffer.update_priorities([0], [2.0])
        flushes = []
        def on_alarm(*_):
            flushes.append(buffer.flush())
            signal.setitimer(signal.ITIMER_REAL, 0.002 if len(flushes) < 100 else 0)
        signal.signal(signal.SIGALRM, on_alarm)
        on_alarm()
        while len(flushes) < 100:
            last = add()
            buffer.update_priorities(buffer.sample(4, prioritized=True)["id"], np.ones(4))
        print(last)
    """
    last = int(run_python(PRELUDE + program, tmp_path / "store"))
    assert mmreplay.inspect(tmp_path / "store")["total_added"] == last + 1
    assert mmreplay.verify(tmp_path / "store")["ok"]


def test_threads_may_fork_while_files_are_sealed(run_python, tmp_path):
    program = """
        def fork_and_sample():
            for _ in range(10):
                if not (child := os.fork()):
                    signal.alarm(60)
                    os._exit(len(buffer.sample(3)["id"]))
                codes.append(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        codes = []
        add(), buffer.sample(1)
        threads = [threading.Thread(target=fork_and_sample) for _ in range(2)]
        [thread.start() for thread in threads]
        while any(thread.is_alive() for thread in threads):
            frame[0, 0] ^= 1
            buffer.add(frame, None, 0.0, None, False, False)
            add()
        print(codes == [3] * 20)
    """
    assert run_python(PRELUDE + program, tmp_path / "store").strip() == "True"


def test_a_forked_child_follows_its_parents_priorities(run_python, tmp_path):
    program = """
        add(), buffer.update_priorities([0], [2.0])
        wait, go = os.pipe()
        if not (child := os.fork()):
            os.read(wait, 1)
            os._exit(int(buffer.priorities([0])[0]))
        buffer.update_priorities([0], [9.0]), buffer.flush(), os.write(go, b".")
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    """
    assert run_python(PRELUDE + program, tmp_path / "store").strip() == "9"


def test_info_may_change_while_it_is_committed(run_python, tmp_path):
    program = """
        buffer.info = {"count": 0, "scores": {}}
        scores = buffer.info["scores"]
        for number in range(3000):
            buffer.info["count"] += 1
            scores[str(number % 50)] = number
            scores.pop(str((number + 25) % 50), None)
            add()
    """
    run_python(PRELUDE + program, tmp_path / "store")
    info = mmreplay.inspect(tmp_path / "store")["info"]
    assert info["count"] == 3000
    assert sorted(info["scores"].values()) == list(range(2975, 3000))


def test_a_value_that_stops_being_json_is_named_and_spoils_nothing_else(make):
    buffer = make()
    buffer.info = {"bad": {}, "good": 1}
    buffer.info["bad"]["x"] = {1}
    with pytest.raises(mmreplay.SchemaError, match="bad"):
        buffer.flush()
    assert mmreplay.inspect(buffer.path)["info"]["good"] == 1
    del buffer.info["bad"]
    buffer.flush()
    assert mmreplay.inspect(buffer.path)["info"] == {"good": 1}


def test_an_episode_stays_open_while_its_writer_goes_on(make, fill):
    buffer, done = make(capacity=5000), threading.Event()
    fill(buffer, 10)

    def keep_adding():
        while not done.is_set():
            fill(buffer, 1)

    thread = threading.Thread(target=keep_adding)
    thread.start()
    try:
        with mmreplay.open(buffer.path) as reader:
            endings = {ending for _ in range(100) for ending in reader.episodes.table()["ending"]}
    finally:
        done.set()
        thread.join()
    assert endings == {"open"}


def test_sealed_bytes_count_towards_an_early_commit(make, tiny_files, monkeypatch):
    monkeypatch.setattr("mmreplay.storage.writing.writer._COMMIT_BYTES", 100_000)
    buffer = make(spaces.Box(0, 255, (32, 32), np.uint8), None, capacity=10, flush_seconds=None)
    frames, asked = np.random.default_rng(0).integers(0, 256, (201, 32, 32), np.uint8), []
    buffer.end_episode()
    buffer._engine.committer.writer.ask_for_commit = lambda: asked.append(buffer.total_added)
    for step in range(200):
        buffer.add(frames[step], None, 0.0, frames[step + 1], False, False)
    assert 80 < asked[0] < 130


def test_an_extend_that_meets_a_full_disk_says_how_far_it_got(make, fill, tiny_files, monkeypatch):
    def refuse(path, size, allocate=disk.allocate):
        if path.parent.name != "steps":
            return allocate(path, size)
        raise OSError(errno.ENOSPC, "No space left on device")

    buffer = make()
    fill(buffer, 1)
    with (
        monkeypatch.context() as patch,
        pytest.raises(OSError, match=r"first \d of this call's 10 rows") as caught,
    ):
        patch.setattr("mmreplay.system.disk.allocate", refuse)
        fill(buffer, 10)
    assert f"first {len(buffer) - 1} of" in caught.value.__notes__[0]


def test_an_integer_never_becomes_infinite(make):
    buffer = make(spaces.Box(0, 1, (1,), np.float16), None)
    with pytest.raises(mmreplay.SchemaError, match="obs"):
        buffer.add(np.array([-(2**31)], np.int32), None, 0.0, None, False, False)


def test_a_follower_sees_a_save_whose_owner_died_before_announcing_it(make, fill, monkeypatch):
    owner = make(flush_seconds=None)
    fill(owner, 3)
    with mmreplay.open(owner.path) as follower:
        assert follower.priorities([1]) == [1.0]
        monkeypatch.setattr("mmreplay.storage.format.control.Control.announce", lambda self, word: None)
        for priority in (5.0, 7.0):
            owner.update_priorities([1], [priority])
            owner.flush()
            assert follower.priorities([1]) == [priority]


def test_a_fork_may_wait_for_a_reader_that_looks_at_a_lock(run_python, tmp_path):
    program = """
        from mmreplay.buffer import engine_of
        engine, is_reading, is_forking = engine_of(buffer), threading.Event(), threading.Event()
        guard = engine.reading
        class Watched:
            def acquire(self):
                is_forking.set(), guard.acquire()
            release = guard.release
        def read():
            with guard:
                is_reading.set(), is_forking.wait()
                engine.reader.view.read(engine.reader.view.count)  # it finds the new writer by its lock
        add()
        faulthandler.dump_traceback_later(30, exit=True)
        threading.Thread(target=read).start()
        is_reading.wait()
        engine.reading = Watched()
        if not (child := os.fork()):
            os._exit(len(buffer))
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    """
    assert run_python(PRELUDE + program, tmp_path / "store").strip() == "1"


def test_a_commit_that_finds_no_free_descriptor_can_be_made_again(run_python, tmp_path):
    program = """
        import resource
        buffer.close()
        buffer = mmreplay.create(sys.argv[1] + "2", buffer.observation_space, None, flush_seconds=None)
        add(), buffer.flush(), add()
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
        try:
            buffer.flush()
        except OSError as error:
            print(error.errno)
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        add(), buffer.flush()
        print(mmreplay.verify(buffer.path)["steps"])
    """
    assert run_python(PRELUDE + program, tmp_path / "store").split() == [str(errno.EMFILE), "3"]
