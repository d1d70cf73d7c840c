"""A kill, a failing disk or a Ctrl-C during a change leaves each value whole, and loses nothing committed."""

import contextlib
import errno
import gc
import itertools
import os
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import pytest
from changing import (
    CHANGES,
    EXTRAS,
    LATER,
    Changer,
    abandon,
    add,
    assert_between,
    assert_sound,
    create,
    prepare,
    state_at,
    state_of,
    update,
    versions,
    versions_in,
)
from children import TORTURE
from faults import CALLS, Saboteur, run_with_mounts

import mmreplay
from mmreplay.system import disk

pytestmark = pytest.mark.usefixtures("tiny_files", "no_syncs")

KILLS = 200 if TORTURE else 5  # in each test


def keep_updating(say, path, turn, adds, flush_seconds):
    """Each turn gives its number to every third step. Now and then it commits, and now and then it closes."""
    while True:
        with create(path, capacity=20, flush_seconds=flush_seconds) as buffer:
            for _ in range(11):
                turn += 1
                say("began", turn)
                if adds:
                    add(buffer, 1)
                ids = buffer.ids()
                update(buffer, ids[ids % 3 == turn % 3], turn)
                say("updated", [turn, ids[ids % 3 == turn % 3].tolist()])
                if turn % 4 == 0:
                    buffer.flush()
                    say("flushed", turn)
        say("flushed", turn)


@pytest.mark.parametrize(("adds", "flush_seconds"), [(False, None), (True, None), (True, 0.001)])
def test_after_a_kill_each_value_is_whole_and_no_older_than_the_last_commit(
    tmp_path, record_property, adds, flush_seconds
):
    path, rng, turn, least = prepare(tmp_path / "store"), np.random.default_rng(0), 0, {}
    with mmreplay.open(path) as onlooker:
        for kills in range(KILLS):
            with Changer(keep_updating, path, turn, adds, flush_seconds) as victim:
                victim.wait_for("flushed" if kills % 3 else "began")
                versions_in(onlooker.sample(20))
                time.sleep(rng.uniform(0, 0.08))
            assert victim.exit == -signal.SIGKILL
            flushed, turn = max([0, *victim.said("flushed")]), victim.said("began")[-1]
            least |= {id: own for own, ids in victim.said("updated") if own <= flushed for id in ids}

            # Mostly only look, which leaves recovery to the next victim.
            with mmreplay.open(path, "a" if kills % 4 == 3 else "r") as buffer:
                ids = buffer.ids()
                found = versions_in(buffer.get(ids))
            assert (found >= [least.get(id, 0) for id in ids.tolist()]).all() and found.max() <= turn
            assert ((found == 0) | (found % 3 == ids % 3)).all()
            # Until the next owner comes, a reader that was open may still see what was not committed.
            assert (versions_in(onlooker.get(ids)) >= found).all()
            least = dict(zip(ids.tolist(), found.min(0).tolist(), strict=True))
            assert_sound(path)
    assert max(least.values()) > 0
    record_property("kills", KILLS)


def test_a_killed_learners_lost_updates_do_not_come_back_with_the_next_learners(tmp_path):
    path = prepare(tmp_path / "store")
    with mmreplay.open(path, "a") as actor:
        add(actor, 1)
        ids = actor.ids()
        abandon(path, lambda learner: (update(learner, ids[:5], 1), learner.flush(), update(learner, ids, 2)))
        after_the_kill = [1] * 5 + [0] * 15
        for turn in range(3, 7):
            update(actor, ids[-1:], turn)
            actor.flush()
            assert versions(actor) == [*after_the_kill[:-1], turn]
    with mmreplay.open(path) as closed:
        assert versions(closed) == [*after_the_kill[:-1], 6]


def die_on_publishing(say, path, change, is_published):
    """Dies with the spare manifest replaced, and the root's either replaced too or not."""
    rename = disk.rename

    def rename_and_die(source, target):
        if is_published or target != path / "zarr.json":
            rename(source, target)
        if target == path / "zarr.json":
            os.kill(os.getpid(), signal.SIGKILL)

    disk.rename = rename_and_die
    change(mmreplay.open(path, "a"))


@pytest.mark.parametrize("is_published", [False, True], ids=["spare", "both"])
@pytest.mark.parametrize("name", ["add_extras", "resize"])
def test_a_change_in_place_counts_from_the_moment_that_the_root_names_it(tmp_path, name, is_published):
    path = prepare(tmp_path / "store")
    with mmreplay.open(path, "a") as idle:
        Changer(die_on_publishing, path, CHANGES[name], is_published).finish(-signal.SIGKILL)
        first = 14 if is_published and name == "resize" else 5
        shape = (25 - first, [*EXTRAS, *LATER] if is_published and name == "add_extras" else [*EXTRAS], 25)
        assert state_at(path)["shape"] == shape
        assert_sound(path)
        mmreplay.sync(path, tmp_path / "mirror")
        assert state_at(tmp_path / "mirror", "a") == state_at(path)
        idle.resize(30)  # which must not bring back what a smaller capacity has evicted
        idle.add_extras(LATER)
        add(idle, 2)
    with mmreplay.open(path) as closed:
        assert closed.ids().tolist() == list(range(first, 27)) and not any(versions(closed))
        assert not closed.get(closed.ids())["extras"]["later"].any()
    assert_sound(path)


def keep_changing(say, path):
    """Goes round all the changes, and says before each what it is about to do."""
    buffer = mmreplay.open(path, "a")
    for turn in itertools.count(buffer.total_added):
        add(buffer, 4)
        ids, has_later = buffer.ids(), "later" in buffer.extras
        update(buffer, ids, turn)
        buffer.flush()
        say("updated", [turn, ids.tolist()])
        say("deleting", doomed := ids[[-3, len(ids) // 2]].tolist())
        buffer.delete(doomed)
        say("deleted", doomed)
        say("shaping", [buffer.capacity, not has_later])
        buffer.drop_extras(["later"]) if has_later else buffer.add_extras(LATER)
        say("shaped", [buffer.capacity, not has_later])
        say("shaping", [capacity := 12 + turn % 17, not has_later])
        buffer.resize(capacity)
        say("shaped", [capacity, not has_later])


def test_changes_that_are_killed_again_and_again_lose_nothing_and_leave_nothing(
    tmp_path, disk_bytes, record_property
):
    path, rng, shape, deleted = prepare(tmp_path / "store"), np.random.default_rng(0), [20, False], set()
    for kills in range(KILLS):
        with Changer(keep_changing, path) as victim:
            victim.wait_for("shaped" if kills % 2 else "updated")
            time.sleep(rng.uniform(0, 0.1))
        assert victim.exit == -signal.SIGKILL
        possible = [[shape, *victim.said("shaped")][-1], *victim.said("shaping")[-1:]]
        deleted |= {id for ids in victim.said("deleted") for id in ids}
        with mmreplay.open(path, "a" if kills % 4 == 3 else "r") as buffer:
            shape, ids = [buffer.capacity, "later" in buffer.extras], buffer.ids()
            found = versions_in(buffer.get(ids))
        turn, updated = victim.said("updated")[-1]
        assert shape in possible and (found[:, np.isin(ids, updated)] >= turn).all()
        doomed = set(sum(victim.said("deleting")[-1:], []))
        deleted |= doomed if doomed.isdisjoint(ids.tolist()) else set()
        assert ids.tolist() == [id for id in range(ids[0], ids[-1] + 1) if id not in deleted]
        assert_sound(path)
    with mmreplay.open(path, "a") as buffer:
        add(buffer, 1)
        buffer.resize(20)
    assert disk_bytes(path) < 2 * disk_bytes(prepare(tmp_path / "new")), (
        "the killed changes left files behind"
    )
    record_property("kills", KILLS)


@pytest.mark.parametrize("name", [*CHANGES, "close"])
def test_a_fault_at_any_call_of_a_change_raises_and_leaves_one_side_of_it(tmp_path, name):
    original, path, rng = prepare(tmp_path / "original"), tmp_path / "store", np.random.default_rng(0)
    change, starts = CHANGES.get(name, mmreplay.ReplayBuffer.close), []

    def attempt(say, saboteur, before=None, after=None):
        shutil.rmtree(path, ignore_errors=True)
        buffer, error = mmreplay.open(shutil.copytree(original, path), "a"), None
        if name != "update":  # only the first calls the system
            update(buffer, [7, 8, 20], 1)
            buffer.flush()
        add(buffer, 1)
        starts.append(state_of(buffer))
        with saboteur:
            try:
                change(buffer)
            except (OSError, KeyboardInterrupt) as caught:
                assert not isinstance(caught, mmreplay.Error), caught
                error = caught
        assert saboteur.struck or not error
        # Only a lack of room and Ctrl-C leave a handle that may go on writing.
        goes_on = saboteur.fault != "EIO" and "fsync" not in saboteur.struck and name != "close"
        if before and name != "close":
            assert_between(found := state_of(buffer), before, after, name)
            if goes_on and error and (found == before or name == "update"):
                change(buffer)
        with contextlib.suppress(() if goes_on else OSError):
            buffer.close()
        return goes_on

    def job(say):
        attempt(say, counter := Saboteur("none", None))
        before, after, calls = starts[0], state_at(path), np.array(counter.calls)
        kinds = [rng.permutation(np.flatnonzero(calls == call)).tolist() for call in rng.permutation(CALLS)]
        order = itertools.cycle(n for turn in itertools.zip_longest(*kinds) for n in turn if n is not None)
        for fault in ["ENOSPC", "EIO", "interrupt", "kill"] * (40 if TORTURE else 1):
            saboteur = Saboteur(fault, number := next(order), persists=fault != "kill" and rng.random() < 0.5)
            say("case", f"{fault} at call {number}")
            if fault == "kill":
                is_done = not Changer(attempt, saboteur).finish(0, -signal.SIGKILL).exit
            else:
                is_done = attempt(say, saboteur, before, after)
            assert_between(found := state_at(path), after if is_done else before, after, name)
            assert_sound(path)
            with mmreplay.open(path, "a") as buffer:
                assert state_of(buffer) == found
                add(buffer, 1)
                buffer.update([buffer.total_added - 1], {"reward": [1.0]})  # every lock is free again
            assert_sound(path)
            say("struck", bool(saboteur.struck) or not is_done)

    struck = Changer(job).finish().said("struck")
    assert sum(struck) > len(struck) / 2


@pytest.mark.parametrize("later", [[], [8]])
def test_a_deletion_that_others_could_see_is_not_taken_back(tmp_path, monkeypatch, later):
    path, finish = prepare(tmp_path / "store"), disk.finish

    def finish_and_fail(file):
        finish(file)
        if file.name.startswith("commits") and 13 not in left():
            raise OSError(errno.ENOSPC, "after the rename")

    def left():
        with mmreplay.open(path) as reader:
            return reader.ids().tolist()

    with mmreplay.open(path, "a") as buffer:
        add(buffer, 1)
        with monkeypatch.context() as patch, pytest.raises(OSError, match="after the rename"):
            patch.setattr(disk, "finish", finish_and_fail)
            buffer.delete([13, 14])
        seen = buffer.ids().tolist()
        buffer.delete(later)
    assert 13 not in seen and left() == [step for step in seen if step not in later]
    assert_sound(path)


def change_on_a_full_disk(folder):
    path, ballast = Path(folder, "store"), Path(folder, "ballast")

    def is_refused(pages, call, *arguments):
        gc.collect()
        with contextlib.suppress(OSError):  # the sealing thread may take the last pages first
            ballast.write_bytes(bytes(max(shutil.disk_usage(folder).free - 4096 * pages, 0)))
        try:
            call(*arguments)
        except OSError as error:
            assert error.errno == errno.ENOSPC, error
            return True
        finally:
            ballast.unlink()
        return False

    for pages in (0, 2, 9, 40) if TORTURE else (2,):
        buffer, turn = create(path, rows=64), 0
        ids = add(buffer, 600)
        for count in (1, 30, 600, 600):
            turn += 1
            if is_refused(pages, update, buffer, ids[:count], turn):
                assert versions_in(buffer.get(ids)).max() <= turn
                update(buffer, ids[:count], turn)
            if is_refused(pages, buffer.flush):
                buffer.flush()
        assert versions(buffer) == [turn] * 600
        for name in ("delete", "add_extras", "resize"):
            before = state_of(buffer)
            refused = is_refused(pages, CHANGES[name], buffer)
            if state_of(buffer) == before:
                assert refused
                CHANGES[name](buffer)
        update(buffer, buffer.ids(), turn + 1)
        buffer.flush()
        is_refused(pages, buffer.close)
        for mode in "ra":
            with mmreplay.open(path, mode) as reopened:
                assert versions(reopened) == [turn + 1] * 11 and "later" in reopened.extras
        assert_sound(path)
        del buffer, reopened
        shutil.rmtree(path)


def test_a_change_on_a_really_full_disk_raises_and_works_once_there_is_room(tmp_path):
    run_with_mounts('mount -t tmpfs -o size=16m tmpfs "$1"', change_on_a_full_disk, tmp_path)
