"""Beside a change, no reader gets a torn value or goes back to an older one, and no checkpoint changes."""

import contextlib
import itertools
import multiprocessing
import signal
import sys
import threading
import time

import numpy as np
import pytest
from changing import (
    CHANGES,
    LATER,
    Changer,
    add,
    assert_sound,
    create,
    prepare,
    update,
    versions,
    versions_in,
)
from gymnasium.spaces import Box
from test_races import LONGER, in_threads

import mmreplay
from mmreplay.storage.format.manifest import Manifest
from mmreplay.storage.reading.view import View

pytestmark = pytest.mark.usefixtures("tiny_files", "no_syncs")
IDS = np.arange(5, 25)


def shared_number():
    return multiprocessing.RawValue("q", 0)


def watch(buffer, acknowledged, goal):
    """Reads until the updates have come so far. Each must show from the moment that its call returns."""
    newest = np.zeros((5, IDS[-1] + 1), np.int64)
    for turn in itertools.count():
        least = acknowledged.value
        batch = (
            buffer.get(IDS),
            buffer.sample(30, prioritized=turn % 2 == 0),
            buffer.sample_sequences(3, 4),
        )[turn % 3]
        ids, found = batch["id"].ravel(), versions_in(batch)
        assert (found >= least).all(), f"update {least} had returned, but a reader got {found.min()}"
        assert (found >= newest[:, ids]).all(), "a reader went back to an older value"
        newest[:, ids] = found
        if least >= goal and turn >= 30 * LONGER:
            return


def reopen(buffer):
    buffer.close()
    return create(buffer.path, capacity=buffer.capacity, flush_seconds=0.001)


def reshape(buffer):
    buffer.drop_extras(["later"]) if "later" in buffer.extras else buffer.add_extras(LATER)
    buffer.resize(buffer.capacity + 1)
    return buffer


@pytest.mark.parametrize(
    "between", [lambda buffer: buffer, reopen, reshape], ids=["commits", "folds", "shapes"]
)
def test_readers_in_other_processes_get_whole_values_that_only_get_newer(tmp_path, between):
    path, acknowledged = prepare(tmp_path / "store"), shared_number()

    def keep_updating(say):
        buffer = create(path, capacity=20, flush_seconds=0.001)
        for turn in itertools.count(1):
            update(buffer, IDS, turn)
            acknowledged.value = turn
            buffer = buffer if turn % 5 else between(buffer)

    def look_on(say):
        shared, own = mmreplay.open(path), mmreplay.open(path)
        in_threads(
            *(lambda buffer=b: watch(buffer, acknowledged, 20 * LONGER) for b in (shared, shared, own))
        )

    def visit(say):
        for _ in range(3 * LONGER):
            least = acknowledged.value
            with mmreplay.open(path) as visitor:
                assert versions_in(visitor.get(IDS)).min() >= least
            assert_sound(path)
            assert mmreplay.inspect(path)["steps"] == 20

    with Changer(keep_updating) as learner, Changer(look_on) as onlooker, Changer(visit) as visitor:
        while learner.is_running() and (onlooker.is_running() or visitor.is_running()):
            time.sleep(0.01)
        assert learner.kill().exit == -signal.SIGKILL
        onlooker.finish(), visitor.finish()


def test_threads_may_update_add_read_and_checkpoint_on_one_buffer(tmp_path):
    path, acknowledged, turns = tmp_path / "store", shared_number(), 60 * LONGER

    def job(say):
        sys.setswitchinterval(1e-4)
        buffer, done = create(path, flush_seconds=0.002), threading.Event()
        add(buffer, 25)

        def learn():
            try:
                for turn in range(1, turns + 1):
                    update(buffer, IDS, turn)
                    acknowledged.value = turn
            finally:
                done.set()

        def act():
            while not done.wait(0.005):
                buffer.delete(add(buffer, 2)[:1])

        def read():
            while not done.is_set():
                least = acknowledged.value
                assert versions_in(buffer.get(IDS)).min() >= least
                versions_in(buffer.sample(600))

        def save():
            while not done.wait(0.02):
                if str(least := acknowledged.value) not in buffer.checkpoints:
                    buffer.checkpoint(str(least))

        in_threads(learn, act, read, read, save)
        buffer.close()

    Changer(job).finish()
    with mmreplay.open(path) as buffer:
        assert (versions_in(buffer.get(IDS)) == turns).all()
        for name in buffer.checkpoints[:5]:
            with mmreplay.open(path, checkpoint=name) as checkpoint:
                assert versions_in(checkpoint.get(IDS)).min() >= int(name)
    assert_sound(path)


def test_a_reader_that_is_stopped_within_a_value_and_lapped_gives_a_whole_one(tmp_path):
    """A value is so large that most stops fall within its copy. Meanwhile its slot is used again."""
    rng, wide = np.random.default_rng(0), Box(0, 2**62, (1 << 16,), np.int64)

    def keep_reading(say):
        reader, newest, ids = mmreplay.open(tmp_path), np.zeros(4, np.int64), np.arange(32) % 4
        out = reader.get(ids, fields=["action"])
        while True:
            rows = reader.get(ids, fields=["action"], out=out)["action"][:, ::256]
            assert (rows == rows[:, :1]).all(), "a value is torn"
            assert (rows[:, 0] % 4 == ids).all(), "a value is another step's"
            assert (rows[:, 0] >= newest[ids]).all(), "a reader went back to an older value"
            newest = rows[:4, 0].copy()
            say("read", int(newest.min()) // 4)

    def stamps(ids, turn):
        return np.repeat(4 * turn + ids[:, None], 1 << 16, 1)

    with mmreplay.create(tmp_path, Box(0, 9, ()), wide, flush_seconds=None) as learner:
        ids, turns = np.arange(4), itertools.count(1)
        learner.extend(ids, stamps(ids, 0), ids, None, ids < 0, ids < 0)
        with Changer(keep_reading) as reader:
            reader.wait_for("read")
            for _ in range(25 * LONGER):
                time.sleep(rng.uniform(0, 0.01))
                reader.send(signal.SIGSTOP)
                for turn in itertools.islice(turns, rng.integers(2, 5)):
                    learner.update(ids := rng.permutation(4), {"action": stamps(ids, turn)})
                    learner.flush()
                reader.send(signal.SIGCONT)
            while reader.is_running() and reader.said("read")[-1] < turn:
                time.sleep(0.005)
            assert reader.kill().exit == -signal.SIGKILL


@pytest.mark.parametrize("closes", [False, True], ids=["commits", "folds"])
def test_a_reader_that_is_overtaken_at_any_file_gives_whole_new_values(tmp_path, monkeypatch, closes):
    """A read stops to map each file, with part of its batch filled. There the learner overtakes it."""
    path, resolve, stops, turns = prepare(tmp_path / "store"), View.resolve, [], itertools.count(1)
    learners, rng = [mmreplay.open(path, "a")], np.random.default_rng(0)

    def overtake():
        for turn in itertools.islice(turns, 3):
            update(learners[0], rng.permutation(IDS), turn)
            learners[0].flush()
        return turn

    def pausing(view, progress):
        if view is reader._engine.reader.view:
            stops.append(progress)
            if len(stops) == pause:
                overtake()
                learners[0] = reopen(learners[0]) if closes else learners[0]
        resolve(view, progress)

    for pause in itertools.count(1, 1 if LONGER > 1 else 3):
        least = overtake()
        with mmreplay.open(path) as reader, monkeypatch.context() as patch:
            stops.clear()
            patch.setattr(View, "resolve", pausing)
            assert versions_in(reader.get(IDS)).min() >= least
        if len(stops) < pause:
            break
    learners[0].close()
    assert pause > 5


def test_a_reader_follows_a_first_update_that_comes_while_it_looks_at_the_store(tmp_path, monkeypatch):
    path, read = prepare(tmp_path / "store"), Manifest.read

    def read_and_be_overtaken(*arguments):
        monkeypatch.setattr(Manifest, "read", read)
        manifest = read(*arguments)
        update(learner, IDS, 1)
        return manifest

    with mmreplay.open(path, "a") as learner, mmreplay.open(path) as reader:
        learner.update(IDS, {"reward": np.zeros(20)})
        monkeypatch.setattr(Manifest, "read", read_and_be_overtaken)
        len(reader)
        assert versions(reader) == [1] * 20


@pytest.mark.parametrize("name", ["close", "add_extras"])
def test_verify_finds_no_fault_in_a_store_that_is_changed_under_it(tmp_path, name):
    change = CHANGES.get(name, mmreplay.ReplayBuffer.close)
    with mmreplay.open(prepare(tmp_path / "store"), "a") as learner:
        update(learner, add(learner, 1), 1)
        assert mmreplay.verify(learner.path, progress=lambda done, total: change(learner))["faults"] == []


def test_checkpoints_and_mirrors_beside_a_learner_are_whole_and_never_change(tmp_path, fingerprint):
    path, flushed, taken = prepare(tmp_path / "store"), shared_number(), {}

    def keep_updating(say):
        buffer = mmreplay.open(path, "a")
        for turn in itertools.count(1):
            update(buffer, np.random.default_rng(turn).permutation(IDS), turn)
            buffer.flush()
            flushed.value = turn
            say("flushed")

    def examine(folder):
        with mmreplay.open(folder) as frozen:
            return versions_in(frozen.get(IDS)).tolist(), fingerprint(folder)

    with Changer(keep_updating) as learner, mmreplay.open(path, "a") as other:
        learner.wait_for("flushed")
        for number in range(4 * LONGER):
            least = flushed.value
            if number % 4 == 0:
                mmreplay.sync(path, folder := tmp_path / f"mirror{number}")
            else:
                other.checkpoint(str(number))
                folder = path / "journal/checkpoints" / str(number)
            taken[folder] = examine(folder)
            assert np.min(taken[folder][0]) >= least
        assert learner.kill().exit == -signal.SIGKILL
        update(other, IDS, 10**6)
    mmreplay.compact(path, "zstd")
    for folder, before in taken.items():
        assert examine(folder) == before
        assert_sound(folder)
    with mmreplay.open(path) as closed:
        assert versions(closed) == [10**6] * 20


def test_no_reader_gets_a_step_once_delete_has_returned_or_a_window_across_it(tmp_path):
    path, passed = tmp_path / "store", shared_number()

    def is_doomed(ids):
        return ids % 7 == 3

    def keep_deleting(say):
        buffer = create(path, capacity=40, flush_seconds=0.002)
        while True:
            ids = add(buffer, 7)
            update(buffer, ids, 1)
            buffer.delete(ids[is_doomed(ids)])
            passed.value = buffer.total_added
            say("deleted")

    with Changer(keep_deleting) as actor:
        actor.wait_for("deleted")
        with mmreplay.open(path) as reader:
            for turn in itertools.count():
                end = passed.value
                batch = reader.sample_sequences(16, 3, boundary="cross", prioritized=turn % 2 == 0)
                assert (np.diff(batch["id"]) == 1).all()
                assert (versions_in(batch)[:, batch["id"].ravel() < end] == 1).all()
                seen = [batch["id"].ravel(), reader.sample(32)["id"], reader.ids()]
                with contextlib.suppress(KeyError):  # it is no fault if a chosen step goes meanwhile
                    seen += [episode.ids for episode in reader.episodes]
                ids = np.concatenate(seen)
                assert not is_doomed(ids[ids < end]).any()
                if not actor.is_running() or (turn > 30 * LONGER and end > 70 * LONGER):
                    break
        assert actor.kill().exit == -signal.SIGKILL
