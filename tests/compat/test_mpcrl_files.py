"""What the mpcrl memory's file promises: through kills, tears, damage and a full disk."""

import collections
import errno
import os
import random
import subprocess
import sys
import threading
import tracemalloc

import numpy as np
import pytest

import mmreplay
from mmreplay.compat.mpcrl import ExperienceReplay

pytestmark = pytest.mark.usefixtures("no_syncs")

PLAY = """
def play(memory, turn):
    if turn % 7 == 3:
        memory.rotate(turn)
    elif turn % 7 == 5:
        memory.popleft()
    else:
        (memory.append if turn % 3 else memory.appendleft)((turn, bytes([turn % 251]) * (turn * 997 % 9000)))
"""
WRITER = """
import itertools, os, sys
from mmreplay.compat import mpcrl
from mmreplay.compat.mpcrl import _log
assert not {"mpcrl", "torch", "jax"} & set(sys.modules)
_log.SLACK_BYTES = 0
memory = mpcrl.ExperienceReplay(maxlen=9, path=sys.argv[1])
for turn in itertools.count(int(sys.argv[2])):
    play(memory, turn)
    os.write(1, b".")
"""


def test_a_kill_keeps_every_change_that_returned(tmp_path):
    exec(PLAY, names := {})
    model, turn = collections.deque(maxlen=9), 0
    for patience in (30, 211, 400):
        command = [sys.executable, "-c", PLAY + WRITER, tmp_path, str(turn)]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as writer:
            assert len(writer.stdout.read(patience)) == patience
            with pytest.raises(mmreplay.LockedError):
                ExperienceReplay(maxlen=9, path=tmp_path)
            writer.kill()
            returned = patience + len(writer.stdout.read())
        for _ in range(returned):
            names["play"](model, turn)
            turn += 1
        memory = ExperienceReplay(maxlen=9, path=tmp_path)
        if memory != model:  # the call in hand got through
            names["play"](model, turn)
            turn += 1
        assert list(memory) == list(model)
        memory.close()
        assert sorted(os.listdir(tmp_path)) == ["initial.sha256", "items.lock", "items.log"]


def reopened(folder, data):
    (folder / "items.log").write_bytes(data)
    memory = ExperienceReplay(path=folder)
    memory.append("next")
    memory.close()
    return list(ExperienceReplay(path=folder))[:-1]


def test_a_torn_tail_is_dropped_and_damage_to_what_was_flushed_is_reported(tmp_path, monkeypatch):
    monkeypatch.setattr("mmreplay.compat.mpcrl._log._FLUSH_SECONDS", None)
    memory, file = ExperienceReplay(["a"], path=tmp_path), tmp_path / "items.log"
    memory.append("b")
    memory.flush()
    ends = [file.stat().st_size]
    for item in "cd":
        memory.append(item)
        ends.append(file.stat().st_size)
    image = file.read_bytes()
    memory.close()
    for at in range(len(image)):
        flipped = image[:at] + bytes([image[at] ^ 16]) + image[at + 1 :]
        if at >= ends[0]:
            kept = ["a", "b", "c"][: 2 + (at >= ends[1])]
            assert reopened(tmp_path, image[:at]) == reopened(tmp_path, flipped) == kept
        elif 24 <= at < 48:  # either mark may be torn
            assert reopened(tmp_path, flipped) == list("abcd")
        else:
            for data in (flipped, image[:at]):
                with pytest.raises(mmreplay.CorruptError, match="items.log"):
                    reopened(tmp_path, data)
                assert file.read_bytes() == data


def test_damage_while_open_is_reported_by_the_read(tmp_path):
    memory, file = ExperienceReplay(["first", "second"], path=tmp_path), tmp_path / "items.log"
    file.write_bytes(file.read_bytes().replace(b"second", b"sekond"))
    assert memory[0] == "first"
    with pytest.raises(mmreplay.CorruptError):
        memory[1]


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "full"), KeyboardInterrupt()])
def test_a_write_that_fails_anywhere_loses_nothing(tmp_path, monkeypatch, error):
    monkeypatch.setattr("mmreplay.compat.mpcrl._log.SLACK_BYTES", 0)
    memory, model = ExperienceReplay(maxlen=3, path=tmp_path), collections.deque(maxlen=3)
    rng, real, failures = random.Random(0), os.pwrite, 0

    def pwrite(descriptor, data, offset):
        if rng.random() < 0.2:
            real(descriptor, data[: len(data) // 2], offset)
            raise error
        return real(descriptor, data, offset)

    with monkeypatch.context() as patch:
        patch.setattr("os.pwrite", pwrite)
        for item in range(200):
            try:
                memory.append(item)
                model.append(item)
            except type(error):
                failures += 1
                if isinstance(error, KeyboardInterrupt) and item in memory:  # it struck in the fold
                    model.append(item)
            assert memory == model
    memory.close()
    assert failures > 10 and ExperienceReplay(maxlen=3, path=tmp_path) == model


def test_a_flush_from_a_signal_handler_amid_a_fold_is_harmless(tmp_path, monkeypatch):
    memory, rename = ExperienceReplay(maxlen=1, path=tmp_path), os.replace
    monkeypatch.setattr("os.replace", lambda *paths, **folders: (rename(*paths, **folders), memory.flush()))
    memory.extend([bytes(2 << 20), 1])
    memory.close()
    assert list(ExperienceReplay(maxlen=1, path=tmp_path)) == [1]


def test_after_a_failed_sync_no_later_one_is_trusted(tmp_path, monkeypatch):
    threads, memory = set(threading.enumerate()), ExperienceReplay(path=tmp_path)
    memory.append(1)
    with monkeypatch.context() as patch:
        patch.setattr("os.fsync", lambda descriptor: os.close(-1))
        with pytest.raises(OSError):
            memory.flush()
    for call in (memory.flush, lambda: memory.append(2), memory.close):
        with pytest.raises(OSError, match="open it again"):
            call()
    assert set(threading.enumerate()) <= threads
    assert list(ExperienceReplay(path=tmp_path)) == [1]


def test_disk_and_writes_follow_the_live_items_and_memory_does_not(tmp_path, monkeypatch, disk_bytes):
    memory, item = ExperienceReplay(maxlen=400, path=tmp_path), np.zeros(50_000, np.uint8)
    written, real = [], os.pwrite
    monkeypatch.setattr("os.pwrite", lambda *arguments: written.append(real(*arguments)) or written[-1])
    tracemalloc.start()
    for _ in range(1500):
        memory.append(item)
        assert (tmp_path / "items.log").stat().st_size < 42e6
    memory.close()
    memory = ExperienceReplay(maxlen=400, path=tmp_path)
    assert len(memory.copy()) == 400
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5e6 and sum(written) < 2.3 * 1500 * item.nbytes
    memory.clear()
    assert disk_bytes(tmp_path) < 100


def test_a_path_that_holds_something_else_is_refused_and_left_alone(tmp_path, fingerprint):
    ExperienceReplay([1], 5, path=tmp_path / "memory").close()
    before = fingerprint(tmp_path)
    with pytest.raises(mmreplay.SchemaError, match="maxlen is 5 in the store, not None"):
        ExperienceReplay(path=tmp_path / "memory")
    for path in (tmp_path, tmp_path / "memory" / "items.log"):
        with pytest.raises(FileExistsError):
            ExperienceReplay(path=path)
    assert fingerprint(tmp_path) == before


def test_initial_items_are_stored_whole_or_not_at_all(tmp_path):
    with pytest.raises(TypeError):
        ExperienceReplay([1, object()], path=tmp_path)
    memory = ExperienceReplay([2, 3], path=tmp_path)
    assert list(memory) == [2, 3]
    memory.close()
    memory.close()
    for call in (memory.pop, memory.copy, memory.flush, lambda: memory.append(1)):
        with pytest.raises(ValueError, match="closed"):
            call()


def test_a_forked_child_reads_and_copies_but_cannot_write(tmp_path, run_python):
    source = """
        import os, sys
        from mmreplay.compat.mpcrl import ExperienceReplay
        memories = ExperienceReplay([1], path=sys.argv[1]), ExperienceReplay([1])
        if not os.fork():
            for memory in memories:
                try:
                    memory.append(2)
                except PermissionError:
                    print(list(memory + memory))
            sys.exit()
        os.wait()
        for memory in memories:
            memory.append(3)
            print(list(memory), memory._home.path.exists())
    """
    assert run_python(source, tmp_path / "memory") == 2 * "[1, 1]\n" + 2 * "[1, 3] True\n"
