"""Readers beside writers get only whole steps, and a store opens wherever it is moved or copied to."""

import contextlib
import gc
import itertools
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from children import (
    TORTURE,
    Child,
    add_steps,
    assert_checkpoint_is_whole,
    assert_exact,
    assert_whole,
    contents,
    create,
    place,
    priority,
    take_checkpoint,
    wait_for_sealing,
    write,
)
from faults import run_with_mounts
from gymnasium.spaces import Box

import mmreplay
from mmreplay.storage.reading.view import View

pytestmark = pytest.mark.usefixtures("tiny_files", "no_syncs")
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
torn_copies = pytest.mark.filterwarnings("ignore:.*was copied while it was written")

LONGER = 10 if TORTURE else 1


def read_and_check(buffer, kind="frames"):
    """Reads in every way that a writer could disturb. It is no fault if a chosen step goes meanwhile."""
    assert_exact(buffer.sample(8), kind)
    assert_exact(batch := buffer.sample(8, prioritized=True), kind)
    with contextlib.suppress(KeyError):
        batch = buffer.get(batch["id"])
    assert_exact(batch, kind)
    rows = buffer.sample_sequences(4, 3, boundary="pad")
    assert_exact({key: array[rows["valid"]] for key, array in rows.items()}, kind)
    for ids in rows["id"]:
        streams, counts = np.array([place(id) for id in ids[ids >= 0].tolist()]).T
        assert (streams == streams[0]).all() and (np.diff(counts) == 1).all()
    for batch in itertools.islice(buffer.epoch(8), 2):
        assert_exact(batch, kind)
    return batch["id"]


def keep_adding(say, path, first=0, pause=0.0):
    buffer = create(path, "frames", **settings_of(path))
    for id in itertools.count(first, 10):
        add_steps(buffer, 10, first=id)
        if id == first:
            say("began")
        time.sleep(pause)


def settings_of(path):
    with mmreplay.open(path) as buffer:
        return {"capacity": buffer.capacity, "writers": buffer.writers, "flush_seconds": 0.001}


def in_threads(*functions):
    with ThreadPoolExecutor(len(functions)) as pool:
        return [future.result() for future in [pool.submit(function) for function in functions]]


@pytest.mark.parametrize(("compression", "writers"), [("lz4", 1), ("none", 1), ("zstd", 2), ("kept", 1)])
def test_readers_never_see_a_mixed_row_while_writers_wrap_seal_and_delete(tmp_path, compression, writers):
    path = tmp_path / "store"
    create(path, "frames", capacity=16 * writers, compression=compression, writers=writers).close()

    def read(buffer):
        start = buffer.total_added
        for turn in itertools.count():
            read_and_check(buffer)
            if turn > 20 * LONGER and buffer.total_added > start + 10 * buffer.capacity:
                return

    def look_on(say):
        shared, own = mmreplay.open(path), mmreplay.open(path)
        in_threads(lambda: read(shared), lambda: read(shared), lambda: read(own))

    def examine(say):
        for _ in range(5 * LONGER):
            assert mmreplay.verify(path)["faults"] == []
            assert mmreplay.inspect(path)["steps"] <= 16 * writers

    with contextlib.ExitStack() as children:
        actors = []
        for number in range(writers):
            actors.append(children.enter_context(Child(keep_adding, path, number << 48)))
            actors[-1].wait_for("began")
        for reader in [children.enter_context(Child(job)) for job in (look_on, examine)]:
            reader.finish()
        assert all(actor.is_running() for actor in actors)


@pytest.mark.parametrize("compression", ["lz4", "none", "kept"])
def test_a_reader_that_is_lapped_at_any_file_gives_whole_rows(tmp_path, monkeypatch, compression):
    """A read stops to map each file, with part of its batch filled. There the writer overtakes it."""
    resolve, stops = View.resolve, []

    def lap():
        add_steps(writer, 40)
        writer.flush()

    def pausing(view, progress):
        stops.append(progress)
        if len(stops) == pause and pause % 2:
            lap()
        resolve(view, progress)
        if len(stops) == pause and not pause % 2:
            lap()

    monkeypatch.setattr(View, "resolve", pausing)
    with create(tmp_path / "store", "frames", capacity=16, compression=compression) as writer:
        lap()
        for pause in itertools.count(1):
            with mmreplay.open(writer.path, seed=0) as reader:
                stops.clear()
                assert_exact(reader.sample(64, prioritized=pause % 3 == 0), "frames")
            if len(stops) < pause:
                break
    assert pause > 10


def test_a_reader_that_is_stopped_at_any_moment_and_lapped_gives_whole_rows(tmp_path):
    rng = np.random.default_rng(0)

    def keep_reading(say):
        buffer = mmreplay.open(tmp_path / "store")
        while True:
            batch = buffer.sample(2000)  # so large that many stops fall within a copy
            ids, first, inverse = np.unique(batch["id"], return_index=True, return_inverse=True)
            assert all((array == array[first][inverse]).all() for array in batch.values())
            assert_exact({key: array[first] for key, array in batch.items()}, "frames")
            say("read", int(ids[0]))

    with create(tmp_path / "store", "frames", capacity=16) as writer:
        add_steps(writer, 16)
        with Child(keep_reading) as reader:
            reader.wait_for("read")
            for _ in range(25 * LONGER):
                time.sleep(rng.uniform(0, 0.02))
                reader.send(signal.SIGSTOP)
                add_steps(writer, 40)
                writer.flush()
                reader.send(signal.SIGCONT)
            while reader.is_running() and reader.said("read")[-1] < writer.total_added - 16:
                time.sleep(0.005)
            assert reader.kill().exit == -signal.SIGKILL


def test_a_reader_follows_compactions_and_restores(tmp_path):
    path = tmp_path / "store"
    with create(path, "frames", capacity=20) as buffer:
        names = [add_steps(buffer, 25) or take_checkpoint(buffer) for _ in range(2)]

    def keep_reading(say):
        buffer = mmreplay.open(path)
        while True:
            read_and_check(buffer)
            say("total", buffer.total_added)

    with Child(keep_reading) as reader:
        reader.wait_for("total")
        for turn in range(5 * LONGER):
            mmreplay.compact(path, ("none", "kept", "zstd", "lz4")[turn % 4])
            with mmreplay.open(path, "a") as buffer:
                buffer.restore(names[turn % 2])
                add_steps(buffer, 3)
                while reader.is_running() and reader.said("total")[-1] != buffer.total_added:
                    time.sleep(0.002)
        assert reader.kill().exit == -signal.SIGKILL


def test_threads_may_add_sample_update_and_checkpoint_on_one_buffer(tmp_path):
    path, steps = tmp_path / "store", 1000 * LONGER

    def job(say):
        sys.setswitchinterval(1e-4)
        buffer, done = create(path, "frames", capacity=30, flush_seconds=0.002), threading.Event()
        add_steps(buffer, 30)

        def add():
            try:
                add_steps(buffer, steps - 30)
            finally:
                done.set()

        def learn():
            while not done.is_set():
                ids = read_and_check(buffer)
                buffer.update_priorities(ids, priority(ids))
                say("learned")

        def save():
            for number in itertools.takewhile(lambda _: not done.wait(0.05), itertools.count()):
                buffer.info["number"] = number
                buffer.checkpoint(str(number))

        in_threads(add, learn, learn, save)
        buffer.close()

    assert Child(job).finish().said("learned")
    with mmreplay.open(path) as buffer:
        for name in [None, *buffer.checkpoints[:5]]:
            found = contents(path, checkpoint=name)
            ids = range(found["total"] - 30, found["total"])
            assert all(value in (1, priority(id)) for id, value in zip(ids, found["priorities"], strict=True))
            assert found["total"] == steps if name is None else found["info"] == {"number": int(name)}
    assert mmreplay.verify(path)["faults"] == []


def test_threads_that_add_to_one_buffer_get_distinct_ids_and_keep_their_streams(make):
    buffer = make(flush_seconds=0.002)

    def adder(stream):
        values = range(1000 * stream, 1000 * stream + 300)
        return lambda: [buffer.add(value, 0, 0.0, value + 1, False, False, stream=stream) for value in values]

    ids = np.array(in_threads(*map(adder, range(4))))
    assert sorted(ids.ravel()) == list(range(1200))
    assert (buffer.get(ids)["obs"] == 1000 * np.arange(4)[:, None] + np.arange(300)).all()
    assert sorted(episode.ids.tolist() for episode in buffer.episodes) == sorted(ids.tolist())


@on_linux
def test_maps_descriptors_and_threads_stay_flat(tmp_path):
    path = tmp_path / "store"

    def held():
        gc.collect()
        maps = Path("/proc/self/maps").read_text().count(str(path))
        return np.array([maps, len(os.listdir("/proc/self/fd")), threading.active_count()])

    def job(say):
        gc.freeze()
        before, counts = held(), []
        with create(path, "frames", capacity=16) as writer, mmreplay.open(path) as reader:
            for lap in range(40):
                add_steps(writer, 32)
                writer.update_priorities(read_and_check(writer)[:1], [2.0])
                writer.flush()
                read_and_check(reader)
                with mmreplay.open(path) as visitor:
                    visitor.sample(8)
                if lap % 10 == 0:
                    name = take_checkpoint(writer)
                    writer.restore(name)
                    writer.delete_checkpoint(name)
                counts.append(held())
        # A lap makes some forty files, so even one leak in each would show.
        assert (np.median(counts[-9:], axis=0) <= np.median(counts[1:10], axis=0) + [15, 0, 0]).all(), counts
        del writer, reader, visitor
        assert (held() == before).all(), (held(), before)

    Child(job).finish()


@on_linux
def test_cold_sampling_reads_little_more_than_it_returns(make, monkeypatch):
    def bytes_read():
        return int(Path("/proc/self/io").read_text().split("read_bytes:")[1].split()[0])

    monkeypatch.setattr("mmreplay.layout.planning.MAX_ROWS", 1 << 20)
    frames, flags = np.random.default_rng(0).integers(0, 256, (2001, 128, 128), np.uint8), np.zeros(2000)
    with make(Box(0, 255, (128, 128), np.uint8), None, compression="none") as writer:
        writer.extend(frames[:-1], None, flags, frames[1:], flags > 0, flags > 0)
        writer.sample(1)
    path = writer.path
    gc.collect()
    for file in path.glob("0/obs/c.*"):
        with open(file, "rb") as opened:
            os.fdatasync(opened)
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    with mmreplay.open(path, seed=0) as reader:
        before = bytes_read()
        batch = reader.sample(64)
        read = bytes_read() - before
    if not read:
        pytest.skip("this file system has no disk to read from")
    assert (batch["obs"] == frames[batch["id"]]).all()
    assert read < 2 * (batch["obs"].nbytes + batch["next_obs"].nbytes)


# Moving and copying


def abandon(path):
    """Kills a writer that has committed 30 steps and added 10 more."""

    def job(say):
        buffer = create(path, "frames", capacity=25, flush_seconds=None)
        add_steps(buffer, 30)
        take_checkpoint(buffer)
        add_steps(buffer, 10)
        os.kill(os.getpid(), signal.SIGKILL)

    Child(job).finish(-signal.SIGKILL)
    return path


def assert_goes_on(path, total):
    with mmreplay.open(path, "a") as buffer:
        assert buffer.total_added == total
        add_steps(buffer, 12)
        assert_whole(buffer, "frames")
    assert mmreplay.verify(path)["faults"] == []


@pytest.mark.parametrize("move", [shutil.move, shutil.copytree], ids=["moved", "copied"])
def test_a_killed_writers_store_opens_elsewhere_with_its_checkpoints(tmp_path, move):
    total = 40  # the last commit has 30
    move(abandon(tmp_path / "store"), there := tmp_path / "else where é")
    shutil.rmtree(tmp_path / "store", ignore_errors=True)
    assert contents(there)["total"] == total
    assert_goes_on(there, total)
    assert_checkpoint_is_whole(there, "30")
    with mmreplay.open(there, "a") as buffer:
        buffer.restore("30")
    assert_goes_on(there, 30)


def open_copy(path):
    """The ids in a copy, which goes on working. One that is refused has none, and must be repairable."""
    try:
        with mmreplay.open(path) as buffer:
            total, ids = buffer.total_added, buffer.ids().tolist()
            assert ids == list(range(total - len(ids), total))
            if ids:
                assert_exact(buffer.get(ids), "frames")
    except mmreplay.CorruptError as error:
        assert "verify --repair" in str(error)
        report = mmreplay.verify(path, repair=True)
        assert report["ok"] and mmreplay.inspect(path)["steps"] == report["steps"]
        total, ids = None, []
    with mmreplay.open(path, "a") as buffer:
        add_steps(buffer, 12, first=total)
        assert_exact(buffer.get(buffer.ids()), "frames")
    assert mmreplay.verify(path)["faults"] == []
    return ids


def copy_part(source, target, is_wanted):
    for path in source.rglob("*"):
        name = path.relative_to(source)
        if path.is_dir():
            (target / name).mkdir(parents=True, exist_ok=True)
        elif is_wanted(name.parent.name):
            with contextlib.suppress(FileNotFoundError):  # it was sealed meanwhile
                shutil.copy(path, target / name)


@torn_copies
@pytest.mark.parametrize("capacity", [None, 20])
@pytest.mark.parametrize(
    "early",
    ["journal", "steps", "next", "reward", "obs", "obs-link", "steps next action reward obs obs-link"],
)
def test_a_copy_made_in_two_parts_opens_at_a_commit_that_it_holds(tmp_path, early, capacity):
    path, copy = tmp_path / "store", tmp_path / "copy"

    def advance(count):
        add_steps(buffer, count)
        buffer.flush()
        wait_for_sealing(buffer)  # or a shard could escape the copy

    with create(path, "frames", capacity=capacity, flush_seconds=None) as buffer:
        advance(30)
        copy_part(path, copy, lambda folder: folder in early.split())
        advance(1), advance(13)
        copy_part(path, copy, lambda folder: folder not in early.split())
    # With a capacity, the older commit's oldest files are gone before their turn comes.
    ids = open_copy(copy)
    assert ids[-1] + 1 in (30, 31, 44) and ids[0] <= (44 - capacity if capacity else 0)


@torn_copies
@pytest.mark.parametrize("capacity", [None, 100])
def test_cp_of_a_running_writers_store_is_whole_or_refused(tmp_path, capacity):
    path = tmp_path / "store"
    create(path, "frames", capacity=capacity).close()
    for _ in range(LONGER):
        with Child(keep_adding, path, mmreplay.inspect(path)["total_added"], pause=0.004) as writer:
            writer.wait_for("began")
            for number in range(5):
                # It fails if a file vanishes under it, but copies the rest.
                subprocess.run(
                    ["cp", "-R", path, tmp_path / f"copy{number}"], capture_output=True, check=False
                )
            assert writer.is_running()
        for number in range(5):
            open_copy(tmp_path / f"copy{number}")
            shutil.rmtree(tmp_path / f"copy{number}")
        if capacity is None:
            shutil.rmtree(path)
            create(path, "frames").close()


def read_through_a_read_only_mount(writable, mounted):
    writable, mounted = Path(writable), Path(mounted)
    for name, total in (("closed", 48), ("abandoned", 40)):
        assert contents(mounted / name)["total"] == total
        assert mmreplay.verify(mounted / name)["faults"] == []
        assert mmreplay.inspect(mounted / name)["total_added"] == total
        with mmreplay.open(mounted / name) as buffer:
            buffer.update_priorities(read_and_check(buffer)[:1], [2.0])
        with pytest.raises(OSError, match="Read-only"), mmreplay.open(mounted / name, "a") as buffer:
            add_steps(buffer, 1)
    assert_checkpoint_is_whole(mounted / "abandoned", "30")

    with mmreplay.open(writable / "closed", "a") as writer, mmreplay.open(mounted / "closed") as reader:
        for _ in range(5):
            add_steps(writer, 11)
            assert reader.total_added == writer.total_added
            assert_whole(reader, "frames")
            writer.flush()


def test_a_store_opens_through_a_read_only_mount(tmp_path):
    writable, mounted = tmp_path / "writable", tmp_path / "mounted"
    write(lambda *_: None, writable / "closed", "frames", {"capacity": 25}, steps=48)
    abandon(writable / "abandoned"), mounted.mkdir()
    commands = 'mount --bind "$1" "$2"; mount -o remount,bind,ro "$2"'
    run_with_mounts(commands, read_through_a_read_only_mount, writable, mounted)
