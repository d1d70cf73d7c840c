"""A process killed at any moment loses nothing that it acknowledged, and leaves nothing torn."""

import itertools
import os
import signal
import time

import numpy as np
import pytest
from children import (
    CALLS,
    SPACES,
    TORTURE,
    Child,
    add_steps,
    assert_checkpoint_is_whole,
    assert_whole,
    contents,
    create,
    load_kernels,
    priority,
    step,
    take_checkpoint,
    write,
)
from model import assert_same

import mmreplay

pytestmark = pytest.mark.usefixtures("tiny_files")

KILLS = 200 if TORTURE else 12  # in each test


@pytest.fixture
def kill(record_property):
    """Starts a job, and kills it within `seconds` of its start, or of its first saying `after`."""
    rng = np.random.default_rng(0)

    def kill(seconds, job, *arguments, after=None, **options):
        with Child(job, *arguments, **options) as victim:
            if after:
                victim.wait_for(after)
            time.sleep(rng.uniform(0, seconds))
        if victim.exit == -signal.SIGKILL:
            record_property("kills", 1)  # `make torture` prints the sum
        return victim

    return kill


def seconds_for(job, *arguments, **options):
    load_kernels()
    began = time.monotonic()
    Child(job, *arguments, **options).finish()
    return time.monotonic() - began


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("vector", {"capacity": 50, "flush_seconds": None}),
        ("vector", {"capacity": 101, "flush_seconds": 0.005}),
        ("frames", {"capacity": 50, "flush_seconds": None, "compression": "lz4"}),
        ("frames", {"capacity": 101, "flush_seconds": 0.005, "compression": "zstd"}),
        ("frames", {"capacity": 50, "flush_seconds": 0.02, "compression": "kept"}),
    ],
    ids=["vector", "vector-committing", "lz4-frames", "zstd-frames-committing", "groups"],
)
def test_a_killed_writer_loses_no_acknowledged_step(kill, tmp_path, no_syncs, kind, options):
    path = tmp_path / "store"
    create(path, kind, **options).close()
    total, prioritized, kills = 0, set(), 0
    while kills < KILLS or total < 3 * options["capacity"] or not prioritized:
        # One kill in three may fall within opening and recovery, before the first add.
        victim = kill(0.04, write, path, kind, options, after="added" if kills % 3 else None)
        assert victim.exit == -signal.SIGKILL
        kills += 1
        acknowledged = max([total, *victim.said("added")])
        prioritized.update(victim.said("prioritized"))

        # Mostly only look, which leaves recovery to the next victim.
        with mmreplay.open(path, "a" if kills % 7 == 0 else "r") as buffer:
            total = buffer.total_added
            assert acknowledged <= total <= acknowledged + max(map(len, CALLS))
            assert_whole(buffer, kind)
            for id, found in zip(buffer.ids(), buffer.priorities(buffer.ids()), strict=True):
                assert found == priority(id) or (found == 1 and id not in prioritized)
        assert mmreplay.verify(path)["faults"] == []


def priorities_after(turn, ids):
    """Each turn of `learn` sets every third priority to its own number, and a little for the id."""
    latest = turn - (turn - ids) % 3
    return np.where(latest > 0, latest + ids / 1024, 1.0)


def learn(say, path, flush_seconds):
    buffer = create(path, "vector", flush_seconds=flush_seconds)
    ids = buffer.ids()
    for turn in itertools.count(buffer.info["turn"] + 1):
        buffer.sample(8, prioritized=True)
        chosen = ids[ids % 3 == turn % 3]
        buffer.update_priorities(chosen, priorities_after(turn, chosen))
        say("updated", turn)
        if turn % 7 == 0:
            buffer.flush()
            say("flushed", turn)


@pytest.mark.parametrize("flush_seconds", [None, 0.001])
def test_a_killed_learner_goes_back_to_a_commit(kill, tmp_path, no_syncs, flush_seconds):
    path, turn, draws = tmp_path / "store", 0, 0
    with create(path, "vector", seed=0) as actor, mmreplay.open(path, seed=0) as twin:
        add_steps(actor, 200)
        actor.flush()
        ids, batches = actor.ids(), []
        for kills in range(KILLS):
            actor.info["turn"] = turn
            actor.flush()
            victim = kill(0.03, learn, path, flush_seconds, after="flushed" if kills % 3 else None)
            assert victim.exit == -signal.SIGKILL
            oldest, newest = max([turn, *victim.said("flushed")]), max([turn, *victim.said("updated")]) + 1
            with mmreplay.open(path, "a") as buffer:
                found, batch = buffer.priorities(ids), buffer.sample(8)["id"].tolist()

            # The random state is that of some turn since the last flush too.
            possible = range(draws + oldest - turn, draws + newest - turn + 1)
            batches += [twin.sample(8)["id"].tolist() for _ in range(len(batches), possible.stop)]
            draws = batches.index(batch) + 1
            assert draws - 1 in possible
            turn = int(found.max()) if found.max() > 1 else 0
            assert oldest <= turn <= newest
            assert_same(found, priorities_after(turn, ids), "priorities")
            assert_same(actor.priorities(ids), found, "the actor's priorities")
        assert turn > 0
        add_steps(actor, 5)
        assert_whole(actor, "vector")
    assert mmreplay.verify(path)["faults"] == []


def test_a_creation_that_is_killed_can_be_repeated(kill, tmp_path):
    whole, kills = seconds_for(write, tmp_path / "trial", "frames", {}, steps=0), 0
    for attempt in itertools.count():
        path = tmp_path / f"store{attempt}"
        kills += kill(whole, write, path, "frames", {}, steps=0).exit == -signal.SIGKILL
        with create(path, "frames") as buffer:
            assert buffer.add(**step("frames", 0)) == 0
            assert_whole(buffer, "frames")
        if kills == KILLS:
            break


def compact(say, path, compression):
    mmreplay.compact(path, compression)


@pytest.mark.parametrize("kind", SPACES)
def test_a_killed_compaction_loses_nothing(kill, tmp_path, no_syncs, disk_bytes, kind):
    path = tmp_path / "store"
    write(lambda *_: None, path, kind, {"capacity": 50}, steps=100)
    before, whole = contents(path), seconds_for(compact, path, "zstd")
    tidy, kills = disk_bytes(path), 0
    for attempt, compression in enumerate(itertools.cycle(["lz4", "kept", "none", "zstd"])):
        kills += kill(whole, compact, path, compression).exit == -signal.SIGKILL
        assert contents(path, "a" if attempt % 4 == 0 else "r") == before
        assert mmreplay.verify(path)["faults"] == []
        if kills == KILLS:
            break

    mmreplay.compact(path, "zstd")
    assert disk_bytes(path) < 1.1 * tidy, "the killed compactions left files behind"


def keep_checkpointing(say, path):
    buffer = mmreplay.open(path, "a")
    while True:
        add_steps(buffer, 5)
        say("added", buffer.total_added)
        say("made", take_checkpoint(buffer))
        for name in buffer.checkpoints[:-2]:
            say("deleting", name)
            buffer.delete_checkpoint(name)
            say("deleted", name)


def test_a_killed_checkpoint_is_whole_or_absent(kill, tmp_path, no_syncs, disk_bytes):
    path, names, total = tmp_path / "store", [], 0
    create(path, "frames", capacity=20).close()
    for kills in range(KILLS):
        victim = kill(0.06, keep_checkpointing, path, after="added" if kills % 3 else "made")
        assert victim.exit == -signal.SIGKILL
        promised = {*names, *victim.said("made")} - set(victim.said("deleting"))
        with mmreplay.open(path) as buffer:
            names, total = buffer.checkpoints, buffer.total_added
            assert total >= victim.said("added")[-1]
            assert_whole(buffer, "frames")
        assert promised <= set(names) and not set(names) & set(victim.said("deleted"))
        for name in names:
            assert_checkpoint_is_whole(path, name)
        assert mmreplay.verify(path)["faults"] == []

    with mmreplay.open(path, "a") as buffer:
        add_steps(buffer, 1)
        take_checkpoint(buffer)
        for name in buffer.checkpoints:
            buffer.delete_checkpoint(name)
    assert not list((path / "journal").rglob("c.*")), "the killed checkpoints left files behind"


def keep_restoring(say, path, names):
    buffer = mmreplay.open(path, "a")
    for name in itertools.cycle(names):
        say("restoring", name)
        buffer.restore(name)
        say("restored", name)


def test_a_killed_restore_happens_in_full_or_not_at_all(kill, tmp_path, no_syncs):
    path, rng = tmp_path / "store", np.random.default_rng(0)
    with create(path, "frames", capacity=20) as buffer:
        names = [add_steps(buffer, 17) or take_checkpoint(buffer) for _ in range(3)]
    saved = {name: contents(path, checkpoint=name) for name in names}
    now = names[-1]
    for kills in range(KILLS):
        victim = kill(0.06, keep_restoring, path, rng.permutation(names).tolist(), after="restoring")
        assert victim.exit == -signal.SIGKILL
        possible = [now, *victim.said("restored")][-1], victim.said("restoring")[-1]
        found = contents(path, "a" if kills % 4 == 0 else "r")
        now = str(found["total"])
        assert now in possible and found == saved[now]
        assert mmreplay.verify(path)["faults"] == []
    assert {name: contents(path, checkpoint=name) for name in names} == saved


def test_a_killed_writer_frees_its_locks_though_its_children_live(tmp_path, no_syncs):
    path, (wait, release), (answers, answer) = tmp_path / "store", os.pipe(), os.pipe()

    def write_and_fork(say):
        buffer = create(path, "frames")
        add_steps(buffer, 10)
        buffer.update_priorities([0], [2.0])
        if os.fork() == 0:
            os.close(release)
            os.read(wait, 1)
            os._exit(os.write(answer, str(len(buffer)).encode()))
        say("forked")
        signal.pause()

    with open(release, "wb") as releasing, open(answers) as answered:
        with Child(write_and_fork) as writer:
            os.close(wait), os.close(answer)
            writer.wait_for("forked")
            with mmreplay.open(path, "a") as buffer:
                with pytest.raises(mmreplay.LockedError):
                    add_steps(buffer, 1)
                with pytest.raises(mmreplay.LockedError):
                    buffer.update_priorities([0], [3.0])
        with mmreplay.open(path, "a") as buffer:
            add_steps(buffer, 5)
            buffer.update_priorities([0], [3.0])
            assert_whole(buffer, "frames")
        releasing.close()
        assert answered.read() == "15", "the orphan lived all along, and follows the new writer"
