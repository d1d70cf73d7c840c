"""Stores on hosts with little room, few descriptors, and file systems that are not ext4."""

import errno
import fcntl
import gc
import itertools
import os
import resource
import signal
import tempfile
import time
from pathlib import Path

import pytest
from children import Child, add_steps, assert_whole, create

import mmreplay
from mmreplay.system import disk, temporary
from mmreplay.system.drafts import drafting

pytestmark = pytest.mark.usefixtures("tiny_files", "no_syncs")


@pytest.fixture
def nfs(monkeypatch):
    """Removing a file that this process maps or has open only renames it, until it is no longer in use."""
    unlink, rmdir, numbers = os.unlink, os.rmdir, itertools.count()
    if not Path("/proc/self/maps").exists():
        pytest.skip("needs /proc")

    def whole(name, dir_fd):
        return Path(name if dir_fd is None else f"{os.readlink(f'/proc/self/fd/{dir_fd}')}/{name}")

    def is_in_use(path):
        descriptors = [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()]
        return str(path) in descriptors or f" {path}\n" in Path("/proc/self/maps").read_text()

    def hiding_unlink(name, *, dir_fd=None):
        path = whole(name, dir_fd)
        if not is_in_use(path):
            return unlink(path)
        if path.name.startswith(".nfs"):
            raise OSError(errno.EBUSY, os.strerror(errno.EBUSY))
        path.rename(path.with_name(f".nfs{next(numbers)}"))

    def patient_rmdir(name, *, dir_fd=None):
        for hidden in itertools.filterfalse(is_in_use, whole(name, dir_fd).glob(".nfs*")):
            unlink(hidden)
        rmdir(name, dir_fd=dir_fd)

    monkeypatch.setattr(os, "unlink", hiding_unlink)
    monkeypatch.setattr(os, "rmdir", patient_rmdir)


def test_rewrites_work_where_a_mapped_file_cannot_go_yet(tmp_path, nfs):
    path = tmp_path / "store"
    with create(path, "frames") as buffer:
        add_steps(buffer, 12)
        for name in ("a", "b", "c"):
            buffer.checkpoint(name)
        readers = [mmreplay.open(path, checkpoint=name) for name in (None, "b", "c")]
        for reader in readers:
            assert_whole(reader, "frames")
        buffer.delete_checkpoint("b"), buffer.delete_checkpoint("c"), buffer.checkpoint("d")
        buffer.restore("a")
        add_steps(buffer, 3)
        assert buffer.checkpoints == ["a", "d"] and list(path.rglob(".nfs*"))
    assert_whole(readers[0], "frames")
    mmreplay.compact(path)
    mmreplay.copy([path], tmp_path / "copy")
    for reader in readers:
        reader.close()
    gc.collect()
    with create(path, "frames") as buffer:
        add_steps(buffer, 1)
        assert_whole(buffer, "frames")
    assert sorted(child.name for child in path.iterdir()) == ["0.2", "journal", "zarr.json"]
    assert sorted(child.name for child in (path / "journal/checkpoints").iterdir()) == ["a", "d"]
    assert sorted(child.name for child in tmp_path.iterdir()) == ["copy", "store"]


@pytest.mark.parametrize("code", [errno.ENOTSUP, errno.EINVAL, errno.ENOTTY, errno.EIO])
def test_only_an_unsupported_full_sync_is_passed_over(tmp_path, monkeypatch, code):
    def refuse(descriptor, command):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", refuse)
    if code == errno.EIO:
        with pytest.raises(OSError, match="Input/output"):
            create(tmp_path / "store", "vector")
    else:
        with create(tmp_path / "store", "vector") as buffer:
            add_steps(buffer, 3)
        assert mmreplay.verify(tmp_path / "store")["steps"] == 3


def test_more_writers_than_descriptors(tmp_path):
    path = tmp_path / "store"

    def job(say):
        most = len(os.listdir("/dev/fd")) + 30
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        with create(path, "vector", writers=most + 5) as buffer:
            add_steps(buffer, 5)
            buffer.checkpoint("a")
            buffer.clear()
            say("steps", len(buffer))
            buffer.restore("a")
        mmreplay.compact(path)
        say("steps", mmreplay.verify(path, repair=True)["steps"])
        for _ in range(most):
            mmreplay.open(path, checkpoint="a").close()

    assert Child(job).finish().said("steps") == [0, 5]


def test_no_writer_starts_during_a_compaction(tmp_path):
    with create(tmp_path / "store", "vector", writers=2) as buffer:
        add_steps(buffer, 5)
    refusals = []

    def intrude(done, total):
        with mmreplay.open(tmp_path / "store", "a") as buffer:
            for call in (lambda: add_steps(buffer, 1), buffer.clear, lambda: buffer.trim(2)):
                with pytest.raises(mmreplay.LockedError) as caught:
                    call()
                refusals.append(caught.value)

    mmreplay.compact(tmp_path / "store", progress=intrude)
    assert refusals and mmreplay.verify(tmp_path / "store")["steps"] == 5


@pytest.mark.parametrize("kind", ["vector", "frames"])
def test_a_disk_that_was_full_across_commits_takes_everything_again(tmp_path, monkeypatch, kind):
    path, pwrite, refused = tmp_path / "store", os.pwrite, []

    def refuse(descriptor, data, offset):
        pwrite(descriptor, data[: len(data) // 2], offset)
        refused.append(descriptor)
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    buffer = create(path, kind, capacity=30, flush_seconds=0.002)
    add_steps(buffer, 10)
    with pytest.warns(UserWarning, match="until there is room"):
        monkeypatch.setattr(os, "pwrite", refuse)
        buffer.update_priorities([9], [0.25])
        buffer.info["kept"] = True
        if kind == "frames":  # files wait to be compressed
            with pytest.raises(OSError, match="No space left"):
                add_steps(buffer, 1000)
        with pytest.raises(OSError, match="No space left"):
            buffer.flush()
        seen = len(refused)
        while len(refused) < seen + 5:
            time.sleep(0.001)
        monkeypatch.setattr(os, "pwrite", pwrite)
        buffer.flush()
    add_steps(buffer, 20)
    newest = buffer.total_added - 1
    buffer.update_priorities([newest], [0.5])
    buffer.flush()
    assert mmreplay.verify(path) | {"files": 0} == {"ok": True, "steps": 30, "files": 0, "faults": []}
    with mmreplay.open(path) as reader:
        assert reader.info == {"kept": True} and reader.priorities([newest]) == 0.5
        assert_whole(reader, kind)
    buffer.close()


def test_what_killed_processes_made_for_themselves_goes(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("TMPDIR", str(tmp_path))

    def job(say):
        folder = temporary.Folder()
        (folder.path / "steps").write_text("many")
        with drafting(tmp_path / "abandoned") as draft, create(tmp_path / "store", "vector") as buffer:
            draft.write_text("half")
            add_steps(buffer, 5)
            disk.link = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
            buffer.checkpoint("never")

    alive = temporary.Folder()
    with drafting(tmp_path / "slow") as slow:
        slow.write_text("slow")
        Child(job).finish(-signal.SIGKILL)
        assert len(list(tmp_path.iterdir())) == 5 and list(tmp_path.glob("store/journal/checkpoints/*"))
        temporary.Folder().remove()
        with drafting(tmp_path / "other") as draft:
            draft.write_text("other")
    mmreplay.open(tmp_path / "store", "a").close()
    assert alive.path.exists()
    alive.remove()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["other", "slow", "store"]
    assert not list(tmp_path.glob("store/journal/checkpoints/*"))
