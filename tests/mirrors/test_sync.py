"""`sync` between folders. tests/cluster/test_s3.py has S3."""

import contextlib
import itertools
import json
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from click.testing import CliRunner
from mirroring import contents, new_store, play, read_only

import mmreplay
from mmreplay.mirrors import folders
from mmreplay.storage import checkpoints, generation
from mmreplay.system import disk
from mmreplay_cli.main import main

pytestmark = pytest.mark.usefixtures("tiny_files", "no_syncs")


@pytest.fixture
def source(tmp_path):
    return tmp_path / "source"


@pytest.fixture
def dest(tmp_path):
    return tmp_path / "mirrors" / "dest"


def test_a_mirror_has_the_steps_priorities_random_state_and_checkpoints(source, dest):
    with new_store(source, capacity=60) as buffer:
        play(buffer, 50)
        buffer.checkpoint("early")
        play(buffer, 50)
        buffer.sample(4)
    mmreplay.sync(source, dest)
    assert contents(dest) == contents(source)
    assert contents(dest, checkpoint="early") == contents(source, checkpoint="early")
    assert mmreplay.verify(dest)["ok"]
    with new_store(source, capacity=60) as one, new_store(dest, capacity=60) as other:
        assert (
            one.sample(9, prioritized=True)["id"].tolist() == other.sample(9, prioritized=True)["id"].tolist()
        )
        other.restore("early")
        assert other.total_added == 50


def test_only_what_changed_is_sent_or_even_read(source, dest, fingerprint, monkeypatch):
    with new_store(source) as buffer:
        play(buffer, 200)
    first = mmreplay.sync(source, dest)
    assert mmreplay.sync(source, dest)["files_sent"] == 0  # it makes the lock files
    before = fingerprint(source), fingerprint(dest)
    assert mmreplay.sync(source, dest)["files_sent"] == 0
    assert (fingerprint(source), fingerprint(dest)) == before
    with new_store(source) as buffer:
        play(buffer, 3)
    hashed, file_digest = [], folders.hashlib.file_digest
    monkeypatch.setattr(folders.hashlib, "file_digest", lambda *a: hashed.append(a) or file_digest(*a))
    second = mmreplay.sync(source, dest)
    assert 0 < second["files_sent"] < 30 < first["files_sent"] / 5
    assert len(hashed) < 60
    assert contents(dest) == contents(source)


def test_a_live_store_is_mirrored_and_goes_on_in_both_places(source, dest):
    with new_store(source, capacity=40) as buffer:
        for _ in range(4):
            play(buffer, 23)
            mmreplay.sync(source, dest)
            assert contents(dest) == contents(source)
        assert buffer.checkpoints == []
        expected = contents(source)
        with new_store(dest, capacity=40) as resumed:
            play(resumed, 50, salt=7)
        assert contents(source) == expected
    assert mmreplay.verify(source)["ok"] and mmreplay.verify(dest)["ok"]


def test_writing_to_a_mirror_leaves_its_checkpoints_alone(source, dest, fingerprint):
    with new_store(source) as buffer:
        play(buffer, 30)
        buffer.checkpoint("same")
    mmreplay.sync(source, dest)
    before = fingerprint(dest / "journal" / "checkpoints")
    with new_store(dest) as buffer:
        play(buffer, 30)
    assert fingerprint(dest / "journal" / "checkpoints") == before


def test_newer_steps_are_dropped_only_by_force_or_after_a_restore(source, dest):
    with new_store(source) as buffer:
        play(buffer, 10)
        buffer.checkpoint("ten")
    mmreplay.sync(source, dest)
    with new_store(source) as buffer:
        play(buffer, 10)
    kept = contents(source)
    with pytest.raises(FileExistsError, match="10 steps that are newer"):
        mmreplay.sync(dest, source)
    assert contents(source) == kept
    for salt in (1, 2):
        mmreplay.sync(source, dest)
        with new_store(source) as buffer:
            buffer.restore("ten")
            play(buffer, 5 - salt, salt)
    mmreplay.sync(source, dest)
    assert contents(dest) == contents(source)
    with new_store(source) as buffer:
        play(buffer, 10)
    with pytest.raises(FileExistsError, match="newer"):
        mmreplay.sync(dest, source)
    mmreplay.sync(dest, source, force=True)
    assert contents(source) == contents(dest)


def test_a_deleted_checkpoint_goes_but_one_made_at_the_mirror_stays(source, dest):
    with new_store(source) as buffer:
        play(buffer, 10)
        buffer.checkpoint("sent")
        mmreplay.sync(source, dest)
        with mmreplay.open(dest, "a") as mirror:
            mirror.checkpoint("own")
        buffer.delete_checkpoint("sent")
        play(buffer, 5)
        mmreplay.sync(source, dest)
        assert mmreplay.inspect(dest)["checkpoints"] == ["own"]
        buffer.checkpoint("own")
        with pytest.raises(FileExistsError, match="another checkpoint 'own'"):
            mmreplay.sync(source, dest)


def test_what_is_not_a_copy_of_the_source_is_never_replaced(source, dest, tmp_path, fingerprint):
    for path in (source, dest):
        with new_store(path) as buffer:
            play(buffer, 5)
    (tmp_path / "papers").mkdir()
    (tmp_path / "papers" / "thesis.tex").write_text("mine")
    kept = contents(dest)
    with pytest.raises(FileExistsError, match="another store"):
        mmreplay.sync(source, dest, force=True)
    with pytest.raises(FileExistsError, match="neither empty nor a store"):
        mmreplay.sync(source, tmp_path / "papers")
    with pytest.raises(mmreplay.SchemaError, match="overlap"):
        mmreplay.sync(source, source / "inner")
    with pytest.raises(FileNotFoundError):
        mmreplay.sync(tmp_path / "nothing", dest)
    assert contents(dest) == kept
    assert list(fingerprint(tmp_path / "papers")) == ["thesis.tex"]


def test_a_writer_at_the_mirror_and_a_source_that_lost_a_file_are_refused(source, dest):
    with new_store(source) as buffer:
        play(buffer, 20)
    mmreplay.sync(source, dest)
    with new_store(dest) as buffer:
        buffer.end_episode()
        with pytest.raises(mmreplay.LockedError):
            mmreplay.sync(source, dest)
    (source / "0" / "reward" / "c.1").unlink()
    with pytest.raises(mmreplay.CorruptError, match="reward/c.1 is missing"):
        mmreplay.sync(source, dest)
    mmreplay.sync(dest, source)
    assert mmreplay.verify(source)["ok"]


@pytest.mark.parametrize(
    "name", ["0/reward/c.0", "0/journal/priorities", "journal/checkpoints/six/0/reward/c.1"]
)
def test_a_file_that_was_emptied_at_the_source_does_not_reach_the_mirror(source, dest, name):
    with new_store(source) as buffer:
        play(buffer, 6)
        buffer.checkpoint("six")
    mmreplay.sync(source, dest)
    kept = contents(dest), contents(dest, checkpoint="six")
    (source / name).write_bytes(b"")
    with pytest.raises(mmreplay.CorruptError, match=f"{name} is cut short"):
        mmreplay.sync(source, dest)
    assert (contents(dest), contents(dest, checkpoint="six")) == kept


def test_steps_that_a_repair_gave_up_stay_in_the_mirror_unless_forced(source, dest):
    with new_store(source) as buffer:
        play(buffer, 20)
    mmreplay.sync(source, dest)
    (source / "0/reward/c.1").unlink()
    mmreplay.verify(source, repair=True)
    with pytest.raises(FileExistsError, match="4 steps that a repair gave up"):
        mmreplay.sync(source, dest)
    mmreplay.sync(source, dest, force=True)
    mmreplay.sync(source, dest)
    assert contents(dest) == contents(source) and mmreplay.verify(dest)["ok"]
    (source / "0.1/reward/c.3").unlink()
    with pytest.raises(mmreplay.CorruptError, match="reward/c.3 is missing"):
        mmreplay.sync(source, dest)


def test_a_longer_copy_from_before_a_restore_does_not_replace_what_came_after(source, dest):
    with new_store(source) as buffer:
        play(buffer, 4)
        buffer.checkpoint("four")
        play(buffer, 8)
    mmreplay.sync(source, dest)
    with new_store(dest) as buffer:
        buffer.restore("four")
        play(buffer, 3, salt=1)
    with pytest.raises(FileExistsError, match="3 steps that are newer"):
        mmreplay.sync(source, dest)


def test_a_checkpoint_that_an_interrupted_sync_brought_is_still_the_sources(source, dest, monkeypatch):
    with new_store(source) as buffer:
        mmreplay.sync(source, dest)
        play(buffer, 3)
        for name in ("old", "latest"):
            buffer.checkpoint(name)
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(generation, "building", lambda _: 1 / 0)
            mmreplay.sync(source, dest)
        play(buffer, 3)
        for name in ("old", "latest"):
            buffer.delete_checkpoint(name)
        buffer.checkpoint("latest")
    mmreplay.sync(source, dest)
    assert mmreplay.inspect(dest)["checkpoints"] == ["latest"]
    assert contents(dest, checkpoint="latest") == contents(source)


def test_a_checkpoint_that_an_interrupted_sync_left_unsynced_is_made_durable(source, dest, monkeypatch):
    def die_after_the_rename(path):
        if (dest / "journal/checkpoints/new").exists():
            raise KeyboardInterrupt

    with new_store(source) as buffer:
        mmreplay.sync(source, dest)
        buffer.checkpoint("new")
    monkeypatch.setattr(disk, "sync", die_after_the_rename)
    with pytest.raises(KeyboardInterrupt):
        mmreplay.sync(source, dest)
    synced = []
    monkeypatch.setattr(disk, "sync", synced.append)
    mmreplay.sync(source, dest)
    assert dest / "journal/checkpoints" in synced


def test_half_a_copy_is_not_taken_for_a_file_where_there_are_no_hard_links(source, dest, monkeypatch):
    def copy_half(lent, target):
        target.write_bytes(lent.read_bytes()[:2])
        raise OSError(28, "No space left on device")

    for count in (12, 1):
        with new_store(source) as buffer:
            play(buffer, count)
        with monkeypatch.context() as patch, contextlib.suppress(OSError):
            if dest.exists():
                patch.setattr(generation, "link_or_copy", copy_half)
            mmreplay.sync(source, dest)
    for path in list(dest.glob("0/*/c.*")):
        path.unlink()
    mmreplay.sync(source, dest)
    assert contents(dest) == contents(source)


def test_the_snapshot_of_a_killed_sync_goes_with_the_next(source, dest):
    new_store(source).close()
    checkpoints.snapshot(source, source / "journal/outgoing", locks=True)
    mmreplay.sync(source, dest)
    assert not (source / "journal/outgoing").exists()


def test_a_live_store_that_cannot_be_written_is_mirrored_untouched(source, dest, fingerprint, monkeypatch):
    read_only(monkeypatch, source)
    with new_store(source, compression="none") as buffer:
        play(buffer, 9)
        buffer._engine.committer.writer._sealer.stop()  # or it would change files itself
        before = fingerprint(source)
        mmreplay.sync(source, dest)
        assert fingerprint(source) == before
    assert contents(dest) == contents(source)


def test_force_mends_a_damaged_mirror(source, dest):
    with new_store(source) as buffer:
        play(buffer, 20)
    mmreplay.sync(source, dest)
    (dest / "0" / "journal" / "commits").write_bytes(b"nonsense")
    with pytest.raises(mmreplay.CorruptError):
        mmreplay.sync(source, dest)
    mmreplay.sync(source, dest, force=True)
    assert contents(dest) == contents(source)


@pytest.mark.parametrize("is_first", [True, False])
def test_a_sync_that_fails_anywhere_leaves_the_old_mirror_or_the_new(
    source, dest, tmp_path, monkeypatch, is_first
):
    with new_store(source, capacity=8) as buffer:
        play(buffer, 6)
        if not is_first:
            mmreplay.sync(source, tmp_path / "old")
        buffer.checkpoint("six")
        play(buffer, 7)
    allowed = [contents(source), None if is_first else contents(tmp_path / "old")]
    for failing in itertools.count(0, 23):
        shutil.rmtree(dest, ignore_errors=True)
        if not is_first:
            shutil.copytree(tmp_path / "old", dest)
        calls = itertools.count()

        def broken(function, calls=calls, failing=failing):
            def call(*arguments):
                if next(calls) >= failing:
                    raise OSError(5, "Input/output error")
                return function(*arguments)

            return call

        with monkeypatch.context() as patch:
            for name in ("write_new", "rename", "link", "remove"):
                patch.setattr(disk, name, broken(getattr(disk, name)))
            try:
                mmreplay.sync(source, dest)
                break
            except OSError:
                pass
        assert (contents(dest) if (dest / "zarr.json").exists() else None) in allowed
        mmreplay.sync(source, dest)
        assert contents(dest) == allowed[0]
        assert contents(dest, checkpoint="six") == contents(source, checkpoint="six")
    assert failing > 100


def test_syncs_beside_a_busy_writer_and_after_its_kill_are_whole(source, dest):
    program = f"""
import sys
sys.path.insert(0, {str(Path(__file__).parents[1] / "support")!r})
import mirroring
from mmreplay.layout import planning
planning.MAX_ROWS = 64
buffer = mirroring.new_store({str(source)!r}, capacity=500)
while True:
    mirroring.play(buffer, 37)
    print(flush=True)
    __import__("time").sleep(0.01)
"""
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as writer:
        try:
            writer.stdout.readline()
            for _ in range(4):
                mmreplay.sync(source, dest)
                assert mmreplay.verify(dest)["ok"]
                with mmreplay.open(dest) as mirror:
                    assert mirror.get(mirror.ids())["reward"].tolist() == mirror.ids().tolist()
                time.sleep(0.05)
        finally:
            writer.send_signal(signal.SIGKILL)
    mmreplay.sync(source, dest)
    assert contents(dest) == contents(source)


def test_several_writers_and_later_generations(source, dest):
    with new_store(source, writers=2) as one, mmreplay.open(source, "a") as other:
        play(one, 9)
        other.extend(*(one.get(one.ids())[key] for key in list(one.get(0))[:6]))
    mmreplay.sync(source, dest)
    mmreplay.compact(source, "zstd")
    mmreplay.sync(source, dest)
    assert contents(dest) == contents(source)
    assert mmreplay.inspect(dest)["compression"] == "zstd"


def test_the_command(source, dest):
    with new_store(source) as buffer:
        play(buffer, 5)
    result = CliRunner().invoke(main, ["sync", str(source), str(dest), "--json"])
    assert json.loads(result.stdout)["files_sent"] > 0
    assert "sent 0 of" in CliRunner().invoke(main, ["sync", str(source), str(dest)]).stdout
    result = CliRunner().invoke(main, ["sync", str(source), "gs://bucket/run"])
    assert result.exit_code == 1 and "s3://bucket/prefix" in result.output


@pytest.mark.parametrize(
    "call", [mmreplay.verify, mmreplay.compact, new_store, lambda url: mmreplay.open(url, "a")]
)
def test_an_address_is_never_taken_for_a_folder(call, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(mmreplay.SchemaError, match="mmreplay sync"):
        call("s3://bucket/run")
    assert not list(tmp_path.iterdir())


def test_a_stale_copy_that_was_restored_and_compacted_does_not_replace_a_newer_mirror(source, dest):
    with new_store(source) as buffer:
        play(buffer, 5)
        buffer.checkpoint("five")
        buffer.restore("five")
    mmreplay.sync(source, dest)
    with new_store(dest) as buffer:
        play(buffer, 4)
    mmreplay.compact(source)
    with pytest.raises(FileExistsError, match="4 steps that are newer"):
        mmreplay.sync(source, dest)


def test_a_checkpoint_stays_until_the_one_that_replaces_it_is_whole(source, dest, monkeypatch):
    with new_store(source) as buffer:
        for count in (5, 4):
            play(buffer, count)
            if buffer.checkpoints:
                mmreplay.sync(source, dest)
                buffer.delete_checkpoint("latest")
            buffer.checkpoint("latest")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("mmreplay.storage.generation.write_manifests", lambda manifest: 1 / 0)
        mmreplay.sync(source, dest)
    assert len(mmreplay.open(dest, checkpoint="latest")) == 5
    mmreplay.sync(source, dest)
    assert len(mmreplay.open(dest, checkpoint="latest")) == 9
