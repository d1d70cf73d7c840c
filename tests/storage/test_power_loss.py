"""Whatever a power cut leaves opens at a commit no older than the last flush, with every step exact.

A scenario runs on a simulated disk. Images of what a cut could leave are then opened by the real code, added
to and opened again. MMREPLAY_TORTURE=1 opens over 50,000 of them, and removes each sync in turn.
"""

import ast
import contextlib
import itertools
import os
import random
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import pytest
from powerloss import Cut, Killed, Machine, Site, choose, in_variety
from promises import ROWS_IN_FILE, Promise, User

import mmreplay
from mmreplay.storage.format.manifest import Manifest

IS_LONG = os.environ.get("MMREPLAY_TORTURE") == "1"
STORE = "runs/store"
_TRIED = 30  # images in each trial, when a sync is removed


def fill(user):
    user.open()
    user.add(14)
    user.learn()
    user.close()


def create(user, machine):
    user.open()
    user.add(3)
    user.flush()
    user.add(6)
    user.close()


def train(user, machine):
    """Seals, evicts, and both appends to the journals and folds them."""
    user.open()
    for count in (7, 1, 12, 3, 2):
        user.add(count)
        user.learn()
        user.flush()
    user.trim(keep=3)
    user.add(5)
    user.learn()
    user.close()


def learn_beside_an_actor(user, machine):
    """The learner saves priorities and infos for steps that the actor has yet to commit."""
    user.open()
    user.open_learner()
    for count in (2, 7):
        user.add(count)
        user.learn()
        user.flush(user.learner)
        user.add(1)
        user.flush()
    user.close()


def compact(user, machine):
    user.compact("none")
    user.compact("zstd")


def checkpoint(user, machine):
    user.open()
    user.add(3)
    name = user.checkpoint()
    user.add(6)
    user.learn()
    user.flush()
    user.delete_checkpoint(name)


def checkpoint_amid_commits(user, machine):
    """The learner's checkpoints share files with commits that the actor has written but not yet synced."""
    user.open()
    user.open_learner()
    user.add(3)
    machine.before_sync["0/journal/commits"] = user.checkpoint
    user.flush()
    for name in list(user.promise.state["checkpoints"]):
        user.delete_checkpoint(name)
    user.add(4)
    machine.before_sync["0/journal"] = user.checkpoint
    user.close()


def fill_past_a_checkpoint(user):
    user.open()
    user.add(11)
    user.learn()
    user.checkpoint()
    user.add(7)
    user.learn()
    user.close()


def restore(user, machine):
    user.open()
    user.add(1)
    user.restore(next(iter(user.promise.state["checkpoints"])))
    user.add(4)
    user.flush()


def fill_and_damage(user):
    user.open()
    user.add(14)
    user.learn()
    user.flush()
    journal, priorities = user.root / "0/journal/priorities", user.promise.state["priorities"]
    second_record = journal.stat().st_size
    for _ in range(2):
        user.learn()
        user.flush()
    unfolded = journal.read_bytes()
    user.close()
    journal.write_bytes(unfolded)
    user.damage(journal, second_record + 40, priorities=priorities)
    total, steps = user.promise.state["steps"]
    user.damage(user.root / "0/action/c.2", 0, steps=(total, tuple(s for s in steps if s.id // 4 != 2)))


def repair(user, machine):
    """The writer was killed, so the repair takes over steps that are only cached."""
    user.open()
    user.add(3)
    die(user, machine)
    user.repair()


def fill_a_source(user):
    other = User(user.root.with_name("source"), user.promise)
    fill_past_a_checkpoint(other)
    user.promise = replace(user.promise, source=other.promise.state, serial=other.promise.serial)
    return other


def fall_behind_a_source(user):
    other = fill_a_source(user)
    user.sync()
    other.open()
    other.delete_checkpoint(next(iter(other.promise.state["checkpoints"])))
    other.add(5)
    other.checkpoint()
    other.learn()
    other.close()
    user.promise = replace(user.promise, source=other.promise.state, serial=other.promise.serial)


def sync(user, machine):
    user.sync()


def reach_back(user, machine):
    user.open()
    for count in (9, 8, 9, 8):
        user.add(count)
        user.flush()
    user.close()
    assert Manifest.read(user.root).reach > 1


def rewrite(user, machine):
    """The first update of a store. Slots are freed and taken again, and closing folds the rest."""
    user.open()
    for count, every in ((0, 1), (2, 3), (7, 2), (1, 1)):
        user.add(count)
        user.update(every)
        user.update(every + 1)
        user.flush()
    user.update(4)
    user.close()


def rewrite_beside_an_actor(user, machine):
    """The learner commits values for steps that may yet be lost, while evicted ones may yet come back."""
    user.open()
    user.open_learner()
    user.update()
    for count in (2, 5):
        user.add(count)
        for _ in range(2):
            user.update(2)
            user.flush(user.learner)
        user.add(1)
        user.flush()
    user.close()


def rewrite_amid_commits(user, machine):
    """The learner drops the updates of steps that a commit evicts, which the actor has yet to sync."""
    user.open()
    user.open_learner()
    for path, commit in (("0/journal/commits", user.flush), ("0/journal", user.close)):
        user.update()
        user.flush(user.learner)
        user.add(8)
        len(user.learner)
        machine.before_sync[path] = lambda: user.flush(user.learner)
        commit()


def rewrite_past_a_checkpoint(user, machine):
    user.open()
    user.add(1)
    user.update(2)
    name = user.checkpoint()
    user.update(3)
    user.add(2)
    user.flush()
    user.restore(name)
    user.update(5)
    user.flush()


def die(user, machine):
    machine.is_dead = True
    user.abandon()
    machine.is_dead = False


def compact_what_a_learner_left(user, machine):
    user.open()
    user.update(2)
    user.delete(4)
    user.flush()
    die(user, machine)
    user.compact("zstd")


def delete(user, machine):
    """Cuts episodes in two, one with an info, and takes the newest step of an open one."""
    user.open()
    user.add(7)
    user.learn()
    user.flush()
    user.delete(3, 6)
    user.add(2)
    user.delete(0, -1)
    user.add(3)
    user.close()
    user.compact("none")


def change_the_extras(user, machine):
    user.open()
    user.add(2)
    user.add_extra("picture")
    user.add(3)
    user.update(2)
    user.drop_extra("latent")
    user.add(1)
    user.close()


def add_the_first_extra(user, machine):
    user.open()
    user.add_extra("latent")
    user.add(5)
    user.flush()


class Stopped(BaseException):
    """The program ends without cleaning up."""


def give_up_adding_an_extra(user, machine):
    """The spare manifest names it, but the root's never does. The next opening takes it back."""

    def stop():
        raise Stopped

    user.open()
    machine.before_sync["store/zarr.json.unfinished"] = stop
    with contextlib.suppress(Stopped):
        user.add_extra("latent")
    die(user, machine)
    user.look(after_power_cut=False)
    user.open()
    user.close()


def resize(user, machine):
    user.open()
    user.add(2)
    user.update(2)
    user.learn()
    user.resize(5)
    user.add(2)
    user.resize(16)
    user.add(3)
    user.flush()


def fall_behind_a_changed_source(user):
    other = fill_a_source(user)
    user.sync()
    other.open()
    other.update(2)
    other.delete(4)
    other.add_extra("latent")
    other.resize(9)
    other.close()
    user.promise = replace(user.promise, source=other.promise.state, serial=other.promise.serial)


def rewrite_again(user):
    user.update(2)
    user.flush()
    user.update(3)


def changing(act, prepare=fill, **options):
    return Scenario(act, prepare, **{"kind": "extras", "again": rewrite_again, "share": 0.3} | options)


class Scenario(NamedTuple):
    act: Callable
    prepare: Callable = fill
    kind: str = "frames"
    has_links: bool = True
    again: Callable = lambda user: None  # what a restarted program does besides training
    is_slow: bool = False  # then the quick run cuts the power only during its first try
    share: float = 1.0  # of the quick run's images
    least: int = 100  # images that each test of the long run must find


SCENARIOS = {
    "create": Scenario(create, lambda user: None),
    "frames": Scenario(train),
    "vectors": Scenario(train, kind="vectors"),
    "groups": Scenario(train, kind="groups", is_slow=True),
    "recode": Scenario(lambda user, machine: user.compact("kept"), is_slow=True),
    "learner": Scenario(learn_beside_an_actor),
    "compact": Scenario(compact),
    "checkpoint": Scenario(checkpoint, again=User.checkpoint),
    "checkpoint-amid-commits": Scenario(checkpoint_amid_commits),
    "restore": Scenario(restore, fill_past_a_checkpoint),
    "restore-without-links": Scenario(restore, fill_past_a_checkpoint, has_links=False),
    "repair": Scenario(repair, fill_and_damage),
    "first-sync": Scenario(sync, fill_a_source, kind="vectors", is_slow=True),
    "later-sync": Scenario(sync, fall_behind_a_source, kind="vectors", is_slow=True),
    "reach": Scenario(reach_back, lambda user: None, kind="streams", is_slow=True, share=0.5),
    "update": changing(rewrite),
    "update-beside-an-actor": changing(rewrite_beside_an_actor, is_slow=True),
    "update-amid-commits": changing(rewrite_amid_commits, share=0),
    "update-and-restore": changing(rewrite_past_a_checkpoint, is_slow=True),
    "update-without-links": changing(rewrite_past_a_checkpoint, has_links=False, share=0),
    "update-and-compact": changing(compact_what_a_learner_left, is_slow=True),
    "delete": Scenario(delete, again=lambda user: user.delete(1), is_slow=True),
    "extras": changing(change_the_extras, is_slow=True),
    "first-extra": Scenario(add_the_first_extra, is_slow=True, share=0.5),
    "half-an-extra": Scenario(give_up_adding_an_extra, kind="vectors", share=0, least=50),
    "resize": changing(resize, is_slow=True),
    "sync-of-changes": changing(sync, fall_behind_a_changed_source, share=0),
}


class Trial:
    """The ways to come to a power cut in one scenario. Each returns histories, which are lists of moments."""

    def __init__(self, name, folder, monkeypatch, removed=()):
        self.scenario, self.folder, self.removed = SCENARIOS[name], folder, removed
        self.rng, self.reached, self.neglected = random.Random(name), set(), set()
        self._monkeypatch, self._boots = monkeypatch, itertools.count()
        monkeypatch.setattr("mmreplay.layout.planning.MAX_ROWS", ROWS_IN_FILE[self.scenario.kind])
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        user = User(folder / STORE, Promise(self.scenario.kind))
        with Machine(folder, lambda: None):  # for its sealer, which makes the files the same in every run
            self.scenario.prepare(user)
        with Machine(folder, lambda: user.promise) as machine:
            machine.note_moment("at the start")
        self.start = Cut(machine.moments[0], "everything kept", [])

    def boot(self, cut):
        shutil.rmtree(self.folder)
        cut.write(self.folder)
        boot = f"boot {next(self._boots)}"
        self._monkeypatch.setattr("mmreplay.storage.format.control.boot_id", lambda: boot)
        return User(self.folder / STORE, cut.moment.promise)

    @contextlib.contextmanager
    def watching(self, cut, **faults):
        user, has_links = self.boot(cut), self.scenario.has_links
        with Machine(self.folder, lambda: user.promise, has_links, self.removed, **faults) as machine:
            user.returned, user.added = machine.note_moment, machine.observe
            try:
                yield user, machine
                machine.note_moment("at the end")
            finally:
                machine.is_dead = True
                user.abandon()
        self.reached |= machine.reached
        self.neglected |= machine.neglected

    def at_work(self):
        with self.watching(self.start) as (user, machine):
            self.scenario.act(user, machine)
        self.syncs = machine.syncs
        return [machine.moments]

    def after_a_kill(self):
        return self._after("kill_at", lambda site: True)

    def after_a_failed_sync(self):
        return self._after("fail_at", lambda site: not site.is_folder)

    def _after(self, fault, is_fit):
        self.at_work()
        by_site, histories = {}, []
        for index, site in enumerate(self.syncs):
            if is_fit(site):
                by_site.setdefault((site, *self.syncs[index + 1 : index + 2]), []).append(index)
        for index in itertools.islice(in_variety(by_site, self.rng), 30 if IS_LONG else 2):
            with self.watching(self.start, **{fault: index}) as (user, machine):
                with contextlib.suppress(Killed, OSError):
                    self.scenario.act(user, machine)
                assert len(machine.syncs) > index, "the scenario took another course this time"
                user.abandon()
                machine.is_dead, machine.moments, machine.before_sync = False, [], {}
                user.look(after_power_cut=False)
                self._carry_on(user)
            histories.append(machine.moments)
        return histories

    def after_a_power_cut(self):
        histories = []
        for cut in list(choose(self.at_work(), 12 if IS_LONG else 2, self.rng)):
            with self.watching(cut) as (user, machine):
                user.look(after_power_cut=True)
                self._carry_on(user)
            histories.append(machine.moments)
        return histories

    def _carry_on(self, user):
        user.open()
        user.add(2)
        user.flush()
        self.scenario.again(user)
        user.learn()
        user.close()

    def examine(self, cut):
        user = self.boot(cut)
        try:
            user.look(after_power_cut=True)
            user.open()
            user.add(3)
            user.close()
            user.look(after_power_cut=False)
            user.check_checkpoints()
        except Exception as error:
            user.abandon()
            raise AssertionError(f"{cut}: {error}") from error


# How many images each test opens, in the quick run and in the long one. A short scenario may have fewer.
COUNTS = {
    Trial.at_work: (14, 500),
    Trial.after_a_kill: (6, 700),
    Trial.after_a_failed_sync: (4, 400),
    Trial.after_a_power_cut: (4, 400),
}


@pytest.fixture
def folder(tmp_path, monkeypatch, no_syncs):
    monkeypatch.setattr("mmreplay.layout.planning.BLOCK_FRAMES", 2)
    monkeypatch.setattr("mmreplay.layout.planning.GROUP_BLOCK_BYTES", 256)
    monkeypatch.setattr("mmreplay.storage.format.journal.FOLD_BYTES", 500)
    # An image stands for the same disk after a reboot, so it must not get the closer look that copies get.
    monkeypatch.setattr("mmreplay.storage.recovery.survey.is_copy", lambda *_: False)
    # The simulator follows one thread.
    monkeypatch.setattr("mmreplay.mirrors.receiving.each", lambda work, tasks: list(map(work, tasks)))
    with tempfile.TemporaryDirectory(dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else tmp_path) as path:
        yield Path(path, "disk")


@pytest.mark.parametrize("when", COUNTS, ids=lambda when: when.__name__)
@pytest.mark.parametrize("name", SCENARIOS)
def test_a_power_cut_loses_nothing_that_was_flushed(name, when, folder, monkeypatch, record_property):
    scenario, (quick, long) = SCENARIOS[name], COUNTS[when]
    count = (
        long
        if IS_LONG
        else 0
        if scenario.is_slow and when is not Trial.at_work
        else int(quick * scenario.share)
    )
    if not count:
        pytest.skip("part of `make torture`")
    trial = Trial(name, folder, monkeypatch)
    cuts = list(choose(when(trial), count, trial.rng))
    assert len(cuts) >= min(count, scenario.least)
    for cut in cuts:
        trial.examine(cut)
    record_property("crash images", len(cuts))


def kill_before(machine, *paths):
    """Once these have come to be synced, one after the other, and before the last is."""

    def come():
        if paths[1:]:
            return kill_before(machine, *paths[1:])
        machine.is_dead = True
        raise Killed

    machine.before_sync[paths[0]] = come


def start_again(user, machine, change, *paths):
    user.open()
    kill_before(machine, *paths)
    with pytest.raises(Killed):
        change()
    die(user, machine)
    machine.moments = []
    user.look(after_power_cut=False)


def resize_twice(user, machine):
    """The second finds nothing to do."""
    start_again(user, machine, lambda: user.resize(16), "store/zarr.json.unfinished", "store")
    user.open()
    assert user.actor.capacity == 16
    user.resize(16)


def delete_the_restored_checkpoint(user, machine):
    name, state = next(iter(user.promise.state["checkpoints"].items()))
    start_again(user, machine, lambda: user.restore(name), "store/zarr.json.unfinished", "store")
    user.open()
    assert user.promise.state["steps"] == state["steps"]
    user.delete_checkpoint(name)
    user.promise = user.promise.kept(user.promise.state)  # for nothing else holds that state now


def add_an_extra_after_half_of_one(user, machine):
    """A handle that was already open has not taken the other's back."""
    bystander, serial = mmreplay.open(user.root, "a"), user.promise.serial
    start_again(user, machine, lambda: user.add_extra("latent"), "store/zarr.json.unfinished")
    user.actor = user.learner = bystander
    user.promise = replace(user.promise, serial=serial)  # which gives the extra the same name
    user.add_extra("latent")


@pytest.mark.parametrize(
    "act", [resize_twice, delete_the_restored_checkpoint, add_an_extra_after_half_of_one]
)
def test_nothing_rests_on_what_a_killed_change_left_unsynced(act, folder, monkeypatch):
    trial = Trial("restore", folder, monkeypatch)
    with trial.watching(trial.start) as (user, machine):
        act(user, machine)
    for moments, count in (machine.moments[-1:], 4), (machine.moments, 20):
        for cut in list(choose([moments], count, trial.rng)):
            trial.examine(cut)


def syncs_in_the_source():
    """Each call of `disk.sync` for a store, and both syncs of each call that publishes a file."""
    package = Path(mmreplay.__file__).parent
    others = {package / name for name in ("compat", "ray", "reporting")}  # their own files are no store's
    others.add(package / "mirrors/history.py")  # tests/mirrors/test_sync_crashes.py removes its syncs
    for path in sorted(path for path in package.rglob("*.py") if others.isdisjoint([path, *path.parents])):
        for call in ast.walk(ast.parse(path.read_text())):
            function = ast.unparse(call.func) if isinstance(call, ast.Call) else None
            label = f"{path.name}:{getattr(call, 'lineno', 0)}"
            if function == "disk.sync":
                yield pytest.param({Site(str(path), call.lineno, kind) for kind in (False, True)}, id=label)
            elif function in ("disk.finish", "disk.publish"):
                yield pytest.param({Site(str(path), call.lineno, False)}, id=f"{label}-content")
                yield pytest.param({Site(str(path), call.lineno, True)}, id=f"{label}-name")


@pytest.fixture(scope="module")
def reached():
    """The sites that each trial is known to reach, which spares running it for the others."""
    return {}


def first_failure(removed, reached, folder, monkeypatch):
    """Goes through the images of the test above, but opens only the likeliest to show the removal."""
    for when, name in itertools.product(COUNTS, SCENARIOS):
        if removed.isdisjoint(reached.get((when, name), removed)):
            continue
        trial = Trial(name, folder, monkeypatch, removed)
        try:
            histories = when(trial)
            reached[when, name] = trial.reached
            cuts = choose(histories, COUNTS[when][IS_LONG], trial.rng) if trial.neglected else ()
            touched = (cut for cut in cuts if any(change.inode in trial.neglected for change in cut.lost))
            for cut in sorted(touched, key=lambda cut: not cut.is_sharp)[:_TRIED]:
                trial.examine(cut)
        except AssertionError as error:
            return f"{name}, {when.__name__}: {error}"
    return None


@pytest.mark.skipif(not IS_LONG, reason="part of `make torture`")
@pytest.mark.parametrize("removed", list(syncs_in_the_source()))
def test_no_sync_can_be_removed(removed, reached, folder, monkeypatch, record_property):
    failure = first_failure(removed, reached, folder, monkeypatch)
    assert failure, "no image needs this sync: add the scenario that does, or remove it"
    print(failure)
    record_property("removed syncs that were caught", 1)
