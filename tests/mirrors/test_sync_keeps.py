"""What `sync` must not destroy: what only the mirror has, a good copy, and a store that took a path over."""

import errno
import os
import resource
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from children import Child, wait_for_sealing
from mirroring import contents, flip, go_on, new_store, play, read_only

import mmreplay
from mmreplay.mirrors import folders
from mmreplay.storage import checkpoints, generation, locking

pytestmark = pytest.mark.usefixtures("tiny_files", "no_syncs")


@pytest.fixture
def a(tmp_path):
    return tmp_path / "a"


@pytest.fixture
def b(tmp_path):
    return tmp_path / "b"


@pytest.fixture
def mirror(tmp_path):
    return tmp_path / "mirror"


def hand_over(a, mirror, b):
    mmreplay.sync(a, mirror)
    mmreplay.sync(mirror, b)


def assert_synced(source, dest, **options):
    mmreplay.sync(source, dest, **options)
    assert contents(dest) == contents(source)


def assert_refused(source, dest, cause):
    kept = contents(dest), mmreplay.inspect(dest)["checkpoints"]
    with pytest.raises(FileExistsError, match=cause):
        mmreplay.sync(source, dest)
    assert (contents(dest), mmreplay.inspect(dest)["checkpoints"]) == kept


def forget(*roots):
    """Leaves what the first release would have."""
    for root in roots:
        (root / "journal/history.json").unlink()


@pytest.mark.parametrize(
    ("count", "restore", "cause"),
    [
        (5, None, "other steps under the same ids"),
        (7, None, "other steps under the same ids"),
        (30, None, "steps that are not known to have been in"),
        (1, "start", "5 steps that are newer"),
        (7, "start", "5 steps that are newer"),
    ],
)
def test_a_copy_that_went_its_own_way_replaces_the_mirror_only_by_force(a, b, mirror, count, restore, cause):
    go_on(a, 4, checkpoint="start", capacity=12)
    hand_over(a, mirror, b)
    go_on(b, 5, salt=1, capacity=12)
    mmreplay.sync(b, mirror)
    go_on(a, count, salt=2, restore=restore, capacity=12)
    for _ in range(2):
        assert_refused(a, mirror, cause)
    assert_synced(a, mirror, force=True)
    assert_refused(b, mirror, "step")


def test_a_job_moves_between_nodes_through_restores_evictions_and_compactions(a, b, mirror):
    go_on(a, 4, checkpoint="0", capacity=8)
    for turn, (here, there) in enumerate([(a, b), (b, a), (a, b), (b, a)], 1):
        hand_over(here, mirror, there)
        with new_store(there, capacity=8) as buffer:
            buffer.restore(str(turn - 1))
            play(buffer, 11, salt=turn)
            buffer.checkpoint(str(turn))
            buffer.delete_checkpoint(str(turn - 1))
            assert_synced(there, mirror)
            play(buffer, 17)
        mmreplay.compact(there, ["zstd", "none"][turn % 2])
        assert_synced(there, mirror)
        assert {*mmreplay.inspect(mirror)["checkpoints"]} == {*mmreplay.inspect(there)["checkpoints"]}


@pytest.mark.parametrize("compression", ["lz4", "none"])
@pytest.mark.parametrize("values", [(0, 9), (9, 0)])
def test_copies_that_differ_in_one_frame_alone_are_told_apart(a, b, compression, values):
    go_on(a, 3, compression=compression)
    shutil.copytree(a, b)
    for path, value in zip((a, b), values, strict=True):
        with mmreplay.open(path, "a") as buffer:
            frames = np.array([1, 2, value], np.uint8).repeat(256).reshape(3, 16, 16)
            buffer.add(frames[:2], 0, 0.0, frames[1:], False, False)
    assert_refused(a, b, "other steps")


@pytest.mark.parametrize("change", ["priorities", "info", "episode", "checkpoint", "replaced checkpoint"])
def test_what_a_job_changed_without_adding_a_step_is_kept(a, b, mirror, change):
    go_on(a, 4, checkpoint="latest")
    hand_over(a, mirror, b)
    with mmreplay.open(b, "a") as buffer:
        if change == "priorities":
            buffer.update_priorities([1], [77.0])
        elif change == "info":
            buffer.info["epoch"] = 3
        elif change == "episode":
            buffer.set_episode_info(0, {"grade": "good"})
        elif change == "checkpoint":
            buffer.checkpoint("later")
        else:
            buffer.sample(1)
            buffer.delete_checkpoint("latest")
            buffer.checkpoint("latest")
    mmreplay.sync(b, mirror)
    go_on(a, 3)
    assert_refused(a, mirror, "info" if change == "episode" else change.split()[-1])


def test_each_writers_steps_are_kept(a, b, mirror):
    def add_with_the_second_writer(path, salt):
        with mmreplay.open(path, "a") as one, mmreplay.open(path, "a") as other:
            one.end_episode()
            other.add(*[(frames := np.zeros((2, 16, 16), np.uint8)), salt, 0.0, frames], True, False)
            assert other.ids()[-1] >> 48 == 1

    go_on(a, 3, writers=2)
    hand_over(a, mirror, b)
    add_with_the_second_writer(b, 1)
    mmreplay.sync(b, mirror)
    add_with_the_second_writer(a, 2)
    assert_refused(a, mirror, "other steps")


def test_steps_that_the_source_lost_in_a_crash_are_kept(a, mirror, monkeypatch, tmp_path):
    with new_store(a) as buffer:
        play(buffer, 4)
        frames = np.zeros((2, 16, 16), np.uint8)
        buffer.add(frames, 0, 0.0, frames, True, False, stream=5)
        mmreplay.sync(a, mirror)
        wait_for_sealing(buffer)
        shutil.copytree(a, crashed := tmp_path / "crashed", ignore=shutil.ignore_patterns("control"))
    go_on(crashed, 6)
    assert_refused(crashed, mirror, "1 step that is newer")


@pytest.mark.parametrize("how", ["drawn from", "compacted", "copied by cp", "damaged"])
def test_a_mirror_that_gained_nothing_is_brought_up_to_date(a, mirror, how):
    with new_store(a) as buffer:
        for number in range(9):
            frames = np.full((2, 16, 16), number, np.uint8)
            buffer.add(frames, 0, 0.0, frames + 100, True, False, priority=number + 1.0)
        buffer.info["note"] = "nine"
    if how == "copied by cp":
        shutil.copytree(a, mirror)
    else:
        mmreplay.sync(a, mirror)
    if how == "drawn from":
        with mmreplay.open(mirror, "a") as buffer:
            buffer.sample(3)
    elif how == "compacted":
        mmreplay.compact(mirror, "zstd")
    elif how == "damaged":
        flip(mirror / "0/reward/c.2")
    go_on(a, 5)
    assert_synced(a, mirror)


@pytest.mark.parametrize("kind", ["read-only", "first release", "checkpoints"])
def test_the_true_source_is_known_without_a_history_of_its_own(a, b, mirror, monkeypatch, kind):
    if kind == "read-only":
        read_only(monkeypatch, a)
    go_on(a, 4, checkpoint="start", capacity=8)
    hand_over(a, mirror, b)
    for turn, (count, restore) in enumerate([(3, None), (30, None), (2, "start")]):
        if kind == "first release":
            forget(a, mirror)
        go_on(a, count, restore=restore, checkpoint=f"turn{turn}", capacity=8)
        assert_synced(a / f"journal/checkpoints/turn{turn}" if kind == "checkpoints" else a, mirror)
    if kind == "first release":
        forget(b, mirror)
    go_on(b, 0, restore="start", capacity=8)
    go_on(b, 1, restore="start", capacity=8)
    assert_refused(b, mirror, "newer than those of")


def test_a_mirror_of_the_first_release_may_be_read_before_its_source_comes_back(a, b, mirror):
    go_on(a, 4, capacity=8)
    mmreplay.sync(a, mirror)
    forget(a, mirror)
    mmreplay.sync(mirror, b)
    go_on(a, 30, capacity=8)
    assert_synced(a, mirror)
    assert_synced(mirror, b)


@pytest.mark.parametrize("force", [False, True])
@pytest.mark.parametrize(
    ("name", "offset"),
    [
        ("0/reward/c.1", 1),
        ("0/steps/c.3.0", 9),
        ("0/next/c.2", 0),
        ("0/obs/c.2.0.0", -6),
        ("0/obs/zarr.json", 30),
        ("0/journal/priorities", 40),
        ("journal/checkpoints/late/0/action/c.4", 0),
    ],
)
def test_damage_does_not_reach_the_mirror(a, mirror, name, offset, force):
    go_on(a, 6)
    mmreplay.sync(a, mirror)
    kept = contents(mirror)
    go_on(a, 12, checkpoint="late")
    flip(a / name, offset)
    with pytest.raises(mmreplay.CorruptError, match=f"^{a}/{name} "):
        mmreplay.sync(a, mirror, force=force)
    assert contents(mirror) == kept and mmreplay.inspect(mirror)["checkpoints"] == []


def test_damage_in_a_file_that_was_sent_long_ago_does_not_replace_its_good_copy(a, mirror):
    go_on(a, 9)
    mmreplay.sync(a, mirror)
    go_on(a, 1)
    expected = contents(a)
    flip(a / "0/reward/c.0", 6)
    mmreplay.sync(a, mirror)
    with pytest.raises(mmreplay.CorruptError, match="reward/c.0 fails its checksums"):
        mmreplay.sync(a, mirror, force=True)
    assert contents(mirror) == expected


@pytest.mark.parametrize(
    ("compression", "name"), [("lz4", "obs/raw.0"), ("none", "obs/c.0.0.0"), ("none", "reward/c.0")]
)
@pytest.mark.parametrize("frame", [0, -1])
def test_damage_in_a_live_writers_open_files_gets_no_new_checksum(
    a, mirror, monkeypatch, compression, name, frame
):
    monkeypatch.setattr("mmreplay.layout.planning.MAX_ROWS", 64)
    with new_store(a, compression=compression) as buffer:
        play(buffer, 6)
        flip(a / "0" / name, np.flatnonzero(np.fromfile(a / "0" / name, np.uint8))[frame])
        with pytest.raises(mmreplay.CorruptError, match=f"{name} fails its checksums"):
            mmreplay.sync(a, mirror)


def test_taking_over_from_a_killed_writer_is_no_divergence(a, b, mirror):
    def be_killed(path, count):
        def job(say):
            play(buffer := new_store(path), count)
            buffer.end_episode()
            os.kill(os.getpid(), signal.SIGKILL)

        Child(job).finish(-signal.SIGKILL)

    for here, there in [(a, b), (b, a), (a, b)]:
        for _ in range(2):
            be_killed(here, 5)
            assert_synced(here, mirror)
        be_killed(mirror, 0)
        go_on(here, 3)
        assert_synced(here, mirror)
        assert_synced(mirror, there)
        be_killed(here, 0)


def test_files_that_nfs_cannot_remove_yet_hinder_no_sync(a, mirror, monkeypatch):
    def unlink(name, *, dir_fd=None, unlink=os.unlink):
        if ".nfs" in str(name):
            raise OSError(errno.EBUSY, os.strerror(errno.EBUSY))
        unlink(name, dir_fd=dir_fd)

    with new_store(a) as buffer:
        play(buffer, 5)
        mmreplay.sync(a, mirror)
        for folder in (a / "journal/outgoing/0/obs", mirror / "journal/incoming", mirror / "0/obs"):
            folder.mkdir(parents=True, exist_ok=True)
            (folder / ".nfs01").touch()
        monkeypatch.setattr(os, "unlink", unlink)
        for force in (False, True):
            play(buffer, 5)
            assert_synced(a, mirror, force=force)


def test_more_writers_than_descriptors_are_mirrored(a, mirror):
    def job(say):
        most = len(os.listdir("/dev/fd")) + 40
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        with new_store(a, writers=most + 5) as buffer:
            for _ in range(2):
                play(buffer, 3)
                assert_synced(a, mirror)

    Child(job).finish()


def test_a_store_can_be_synced_while_the_program_exits(a, b):
    go_on(a, 5)
    code = "import atexit, sys, mmreplay; atexit.register(mmreplay.sync, *sys.argv[1:])"
    assert not subprocess.run([sys.executable, "-c", code, a, b], capture_output=True, check=True).stderr
    assert contents(b) == contents(a)


def take_over(path, how):
    """A new run starts at the path."""
    if how == "moved":
        path.rename(path.with_name("moved"))
    else:
        shutil.rmtree(path)
    with ThreadPoolExecutor() as pool:  # on a thread of the library's own, `close` would not wait
        pool.submit(go_on, path, 7, salt=9).result()


@pytest.mark.parametrize("how", ["moved", "deleted"])
@pytest.mark.parametrize("end", ["source", "dest"])
def test_a_store_that_takes_over_a_path_during_a_sync_is_left_alone(a, mirror, fingerprint, how, end):
    go_on(a, 5)
    mmreplay.sync(a, mirror)
    kept, path, prints = contents(mirror), a if end == "source" else mirror, []
    go_on(a, 40, checkpoint="late")

    def replace_once(done, total):
        if not prints:
            take_over(path, how)
            prints.append(fingerprint(path))

    with pytest.MonkeyPatch.context() as patch, pytest.raises(OSError, match="moved, deleted or replaced"):
        patch.setattr("mmreplay.mirrors.transfer._THREADS", 1)
        mmreplay.sync(a, mirror, progress=replace_once)
    assert [fingerprint(path)] == prints
    assert end == "dest" or contents(mirror) == kept


def test_a_store_that_takes_over_the_mirrors_path_at_the_last_moment_is_left_alone(a, mirror, monkeypatch):
    go_on(a, 5)
    for _ in range(2):
        go_on(a, 1)
        mmreplay.sync(a, mirror)
    go_on(a, 1)
    link_or_copy, kept = generation.link_or_copy, []

    def replace_once(source, target):
        link_or_copy(source, target)
        if not kept and "incoming" not in target.parts:
            take_over(mirror, "moved")
            kept.append(contents(mirror))

    monkeypatch.setattr(generation, "link_or_copy", replace_once)
    with pytest.raises(OSError, match="moved, deleted or replaced"):
        mmreplay.sync(a, mirror)
    assert [contents(mirror)] == kept


def test_a_link_that_is_pointed_elsewhere_during_a_sync_does_not_turn_it(a, b, mirror, tmp_path, fingerprint):
    go_on(a, 5)
    go_on(b, 3, salt=1)
    mirror.mkdir()
    (latest := tmp_path / "latest").symlink_to(mirror)
    kept = fingerprint(b)
    mmreplay.sync(a, latest, progress=lambda *_: (latest.unlink(), latest.symlink_to(b)))
    assert contents(mirror) == contents(a) and fingerprint(b) == kept


def test_what_killed_syncs_left_is_swept_but_not_what_running_ones_need(a):
    go_on(a, 3)
    checkpoints.snapshot(a, a / "journal/outgoing", locks=True)
    (a / "journal/incoming").mkdir()
    (a / "journal/incoming/0123").write_bytes(b"half")
    leftovers = [a / "journal/outgoing", a / "journal/incoming"]
    with folders._sending(a), locking.notes_lock(a):
        folders.sweep(a)
    assert all(path.exists() for path in leftovers)
    folders.sweep(a)
    assert not any(path.exists() for path in leftovers)


def test_syncs_that_keep_failing_keep_only_what_the_last_one_needed(a, mirror, monkeypatch):
    monkeypatch.setattr(generation, "building", lambda _: 1 / 0)
    for _ in range(3):
        go_on(a, 20, capacity=8)
        with pytest.raises(ZeroDivisionError):
            mmreplay.sync(a, mirror)
    assert 0 < len(list((mirror / "journal/incoming").iterdir())) <= len(list(a.glob("0/*/*")))
