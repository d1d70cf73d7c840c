"""After a kill or a power cut during `sync`, the mirror still knows its source, and no other copy."""

import itertools
import multiprocessing
import os
import random
import shutil
import signal
from pathlib import Path

import pytest
from children import TORTURE
from mirroring import contents, go_on
from powerloss import Machine, Site, choose

import mmreplay
from mmreplay.mirrors import history
from mmreplay.system import disk

pytestmark = pytest.mark.usefixtures("no_syncs")


def prepare(folder):
    """The source is ahead of its mirror, and a stale copy has gone its own way."""
    source, mirror, stale = (folder / name for name in ("source", "mirror", "stale"))
    go_on(source, 2, checkpoint="start", capacity=8, compression="none")
    mmreplay.sync(source, stale)
    go_on(source, 1, capacity=8, compression="none")
    mmreplay.sync(source, mirror)
    for path, salt in ((source, 1), (stale, 2)):
        go_on(path, 2, salt, capacity=8, compression="none")
    return contents(mirror), contents(source)


def check(folder, states):
    source, mirror, stale = (folder / name for name in ("source", "mirror", "stale"))
    assert contents(mirror) in states
    for path in (source, stale):  # from here on, only a history can vouch for the mirror's steps
        go_on(path, 0, restore="start", capacity=8, compression="none")
    with pytest.raises(FileExistsError):
        mmreplay.sync(stale, mirror)
    mmreplay.sync(source, mirror)
    assert contents(mirror) == contents(source)
    assert not (mirror / "journal/incoming").exists()


def cut_the_power(folder, monkeypatch, removed=()):
    monkeypatch.setattr("mmreplay.layout.planning.MAX_ROWS", 8)
    monkeypatch.setattr("mmreplay.mirrors.receiving.each", lambda work, tasks: list(map(work, tasks)))
    states = prepare(folder)
    with Machine(folder, lambda: None, removed=removed) as machine:
        mmreplay.sync(folder / "source", folder / "mirror")
        machine.note_moment("at the end")
    count = 300 if TORTURE else 8
    for cut in choose([machine.moments[-8:], machine.moments], count, random.Random(0)):
        shutil.rmtree(folder)
        cut.write(folder)
        check(folder, states)


def test_a_power_cut_leaves_a_mirror_that_takes_its_source_alone(tmp_path, monkeypatch):
    cut_the_power(tmp_path / "disk", monkeypatch)


@pytest.mark.skipif(not TORTURE, reason="part of `make torture`")
@pytest.mark.parametrize("is_folder", [False, True], ids=["content", "name"])
def test_neither_sync_of_a_history_can_be_removed(tmp_path, monkeypatch, is_folder):
    lines = range(len(Path(history.__file__).read_text().splitlines()) + 1)
    with pytest.raises(FileExistsError, match="source; sync to a new place"):
        cut_the_power(tmp_path / "disk", monkeypatch, {Site(history.__file__, n, is_folder) for n in lines})


def sync_until_killed(folder, fatal):
    calls, rename = itertools.count(), disk.rename

    def rename_and_die(source, target):
        rename(source, target)
        if target.parent in (folder / "source/journal", folder / "mirror/journal", folder / "mirror"):
            if next(calls) == fatal:
                os.kill(os.getpid(), signal.SIGKILL)

    disk.rename = rename_and_die
    mmreplay.sync(folder / "source", folder / "mirror")


def test_a_kill_leaves_a_mirror_that_takes_its_source_alone(tmp_path, monkeypatch):
    monkeypatch.setattr("mmreplay.layout.planning.MAX_ROWS", 8)
    for fatal in itertools.count():
        states = prepare(folder := tmp_path / str(fatal))
        child = multiprocessing.get_context("fork").Process(target=sync_until_killed, args=(folder, fatal))
        child.start()
        child.join()
        check(folder, states)
        if child.exitcode != -signal.SIGKILL:
            break
    assert child.exitcode == 0 and fatal >= 3  # both histories, and the manifest between them
