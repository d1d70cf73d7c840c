"""A dead writer's steps beyond its last commit count exactly when they are all there."""

import os
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from children import Child, add_steps, assert_whole, create, wait_for_sealing
from gymnasium.spaces import Box, Dict, Text

import mmreplay
from mmreplay.kernels.control import END
from mmreplay.storage.format import commits, control
from mmreplay.storage.format.manifest import Manifest

pytestmark = pytest.mark.usefixtures("no_syncs")


def killed(path, kind, committed=20, total=45, **options):
    """Returns the files as they were at the last commit."""

    def job(say):
        buffer = create(path, kind, flush_seconds=None, **options)
        add_steps(buffer, committed)
        buffer.flush()
        wait_for_sealing(buffer)
        shutil.copytree(path, path.with_name("committed"))
        add_steps(buffer, total - committed, priority=2.0)
        os._exit(0)

    Child(job).finish()
    return path.with_name("committed")


def total_of(path, kind, mode="r"):
    with mmreplay.open(path, mode) as buffer:
        assert_whole(buffer, kind)
        return buffer.total_added


@pytest.mark.parametrize("capacity", [None, 10])
@pytest.mark.parametrize("kind", ["vector", "frames"])
def test_whole_steps_are_kept_in_another_boot_and_in_a_copy(
    tmp_path, tiny_files, monkeypatch, kind, capacity
):
    killed(tmp_path / "store", kind, capacity=capacity)
    shutil.copytree(tmp_path / "store", tmp_path / "copy")
    monkeypatch.setattr(control, "boot_id", lambda: "another")
    for name in ("store", "copy"):
        assert [total_of(tmp_path / name, kind, mode) for mode in "rar"] == [45] * 3
        assert mmreplay.verify(tmp_path / name)["ok"]


def test_whole_steps_are_kept_in_another_container(tmp_path):
    container = ["unshare", "--mount", *(["--map-root-user"] if os.geteuid() else [])]
    if not shutil.which("unshare") or subprocess.run([*container, "true"], check=False).returncode:
        pytest.skip("private mounts are not allowed here")
    killed(tmp_path / "store", "frames")
    program = "import sys, mmreplay; mmreplay.open(sys.argv[1], 'a').close()"
    subprocess.run([*container, sys.executable, "-c", program, tmp_path / "store"], check=True)
    assert total_of(tmp_path / "store", "frames") == 45


@pytest.mark.parametrize("kind", ["vector", "frames"])
def test_any_lost_byte_goes_back_to_the_commit(tmp_path, monkeypatch, kind):
    monkeypatch.setattr("mmreplay.layout.planning.MAX_ROWS", 256)
    path, rng, tried = tmp_path / "store", np.random.default_rng(0), set()
    committed = killed(path, kind)
    for file in [*path.glob("0/*/c.*"), *path.glob("0/*/raw.*")]:
        twin, now = committed / file.relative_to(path), np.fromfile(file, np.uint8)
        before = np.fromfile(twin, np.uint8) if twin.exists() else np.zeros_like(now)
        changed = np.flatnonzero(now != before)
        for offset in rng.choice(changed, 6) if len(changed) else ():
            data = np.memmap(file, np.uint8)
            data[offset] = before[offset]
            assert total_of(path, kind) == 20, (file, offset)
            data[offset] = now[offset]
            tried.add(file.parent.name)
    assert tried >= {"steps", "next", "priority", "obs", "action", "reward"}
    assert total_of(path, kind) == 45


def test_fields_of_every_size_add_up(tmp_path):
    spaces = Dict({f"b{size}": Box(0, 255, (size,), np.uint8) for size in range(1, 10)} | {"text": Text(70)})
    image = Box(0, 255, (17, 19, 4), np.uint8)

    def job(say):
        buffer = mmreplay.create(tmp_path / "store", image, spaces, extras=spaces, flush_seconds=None)
        for stream in range(30):
            action, extras = spaces.sample(), spaces.sample()
            buffer.add(
                image.sample(), action, 1.0, image.sample(), False, False, extras=extras, stream=stream
            )
        os._exit(0)

    Child(job).finish()
    with mmreplay.open(tmp_path / "store") as buffer:
        assert len(buffer) == 30


def test_ids_beyond_an_older_head_get_no_priority_of_the_lost_steps(tmp_path):
    """The control file reached the disk early, and the learner's journal late."""
    path = tmp_path / "store"

    def job(say):
        actor, learner = create(path, "vector", flush_seconds=None), mmreplay.open(path, "a")
        add_steps(actor, 10)
        early = (path / "journal/control").read_bytes()
        add_steps(actor, 10)
        learner.update_priorities([5, 15], [0.25, 0.25])
        learner.flush()
        (path / "journal/control").write_bytes(early)
        os._exit(0)

    Child(job).finish()
    with mmreplay.open(path, "a") as buffer:
        assert buffer.total_added == 10
        add_steps(buffer, 10)
    with mmreplay.open(path) as buffer:
        assert buffer.priorities([5, 15]).tolist() == [0.25, 1]


def test_a_kill_between_the_sum_and_the_end_keeps_the_steps_before(tmp_path):
    killed(tmp_path / "store", "frames")
    control.Control(Manifest.read(tmp_path / "store"), writable=True).head_words(0)[END] -= 1
    assert total_of(tmp_path / "store", "frames", "a") == 44


def test_a_learner_keeps_its_priorities_when_an_actor_is_replaced(tmp_path):
    killed(tmp_path / "store", "vector")
    with mmreplay.open(tmp_path / "store", "a") as learner:
        learner.update_priorities([3], [0.25])

        def actor(say):
            buffer = mmreplay.open(tmp_path / "store", "a")
            add_steps(buffer, 5)
            os._exit(0)

        Child(actor).finish(), Child(actor).finish()
        learner.update_priorities([54], [0.5])
    with mmreplay.open(tmp_path / "store") as buffer:
        assert buffer.priorities([3, 54]).tolist() == [0.25, 0.5]


@pytest.mark.parametrize("call", [lambda path: mmreplay.open(path, "a"), mmreplay.compact])
def test_damage_in_a_raw_file_is_not_sealed_as_sound(tmp_path, call):
    killed(tmp_path / "store", "frames")
    np.memmap(tmp_path / "store/0/obs/raw.0", np.uint8)[300] ^= 1
    with pytest.raises(mmreplay.CorruptError, match="raw.0 fails its checksums"):
        call(tmp_path / "store")
    assert mmreplay.verify(tmp_path / "store", repair=True)["lost"]
    call(tmp_path / "store")


def test_a_checkpoint_does_not_seal_damage_as_sound(tmp_path):
    with create(tmp_path / "store", "frames") as buffer:
        add_steps(buffer, 20)
        buffer.flush()
        np.memmap(tmp_path / "store/0/obs/raw.0", np.uint8)[300] ^= 1
        with pytest.raises(mmreplay.CorruptError, match="raw.0 fails its checksums"):
            buffer.checkpoint("a")


@pytest.mark.parametrize("size", [3, 68, 2000])
def test_long_calls_add_up_across_files_and_writers(tmp_path, monkeypatch, size):
    monkeypatch.setattr("mmreplay.layout.planning.MAX_ROWS", 256)
    space, rng = Box(0, 255, (size,), np.uint8), np.random.default_rng(0)
    rows, no = rng.integers(0, 256, (1001, size), np.uint8), np.zeros(1000, bool)

    def job(say):
        buffer = mmreplay.create(tmp_path / "store", space, space, flush_seconds=None, exist_ok=True)
        buffer.extend(rows[:-1], rows[1:], rng.random(1000), rows[1:], no, no)
        buffer.add_vector(rows[:-1], rows[1:], rng.random(1000), rows[1:], no, no, mask=~no, priority=2.0)
        os._exit(0)

    for total in (2000, 4000):
        Child(job).finish()
        with mmreplay.open(tmp_path / "store") as buffer:
            assert len(buffer) == total


def test_a_head_without_a_sum_counts_only_in_its_own_boot(tmp_path, monkeypatch):
    """That is what a killed writer of the first release leaves."""
    encode = commits.encode
    with monkeypatch.context() as patch:
        patch.setattr(
            commits, "encode", lambda commit, *rest: encode(replace(commit, running_sum=None), *rest)
        )
        killed(tmp_path / "store", "frames")
    assert total_of(tmp_path / "store", "frames") == 45
    monkeypatch.setattr(control, "boot_id", lambda: "another")
    assert total_of(tmp_path / "store", "frames", "a") == 20
