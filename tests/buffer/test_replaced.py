"""A handle belongs to the store that it opened, whatever is later put at its path."""

import contextlib
import pickle
import shutil

import pytest
from children import add_steps, assert_whole, create, wait_for_sealing

import mmreplay
from mmreplay.system import anchors
from mmreplay.system.drafts import drafting

pytestmark = pytest.mark.usefixtures("tiny_files", "no_syncs")
OPTIONS = {"capacity": 20, "flush_seconds": None}


def delete(path):
    while path.exists():  # the old job's sealer may be putting files there meanwhile
        shutil.rmtree(path, ignore_errors=True)


def empty(path):
    for child in path.iterdir():
        delete(child) if child.is_dir() else child.unlink()


def swap_for_a_copy(path):
    shutil.copytree(path.rename(path.with_name("moved")), path)


WAYS = {
    "deleted": delete,
    "emptied": empty,
    "moved": lambda path: path.rename(path.with_name("moved")),
    "copied back": swap_for_a_copy,
}
CALLS = {
    "add": lambda buffer: add_steps(buffer, 30, first=12),
    "flush": lambda buffer: buffer.flush(),
    "clear": lambda buffer: buffer.clear(),
    "checkpoint": lambda buffer: buffer.checkpoint("late"),
    "restore": lambda buffer: buffer.restore("kept"),
    "delete_checkpoint": lambda buffer: buffer.delete_checkpoint("kept"),
    "close": lambda buffer: buffer.close(),
}


def old_job(path):
    buffer = create(path, "frames", **OPTIONS)
    add_steps(buffer, 10)
    buffer.checkpoint("kept")
    add_steps(buffer, 2)
    buffer.update_priorities([11], [5.0])
    buffer.info["job"] = "old"
    wait_for_sealing(buffer)  # which would report a half-deleted store as damaged
    return buffer


def new_run(path):
    with create(path, "frames", **OPTIONS) as buffer:
        add_steps(buffer, 25)
        if not buffer.checkpoints:
            buffer.checkpoint("kept")


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("way", WAYS)
def test_an_old_job_never_touches_the_store_in_its_place(tmp_path, fingerprint, way, call):
    path = tmp_path / "run"
    old = old_job(path)
    WAYS[way](path)
    new_run(path)
    before = fingerprint(path)
    with pytest.raises(OSError, match="moved, deleted or replaced"):
        CALLS[call](old)
    with contextlib.suppress(OSError):
        old.close()
    assert fingerprint(path) == before
    if way == "moved":
        with mmreplay.open(tmp_path / "moved", "a") as buffer:
            assert buffer.total_added >= 12
            assert_whole(buffer, "frames")


def test_a_change_cannot_slip_in_after_the_check(tmp_path, fingerprint, monkeypatch):
    path = tmp_path / "run"
    old = old_job(path)
    path.rename(tmp_path / "moved")
    new_run(path)
    before = fingerprint(path)
    monkeypatch.setattr(anchors.Anchor, "check", lambda self: None)
    for call in CALLS.values():
        with contextlib.suppress(OSError):
            call(old)
    assert fingerprint(path) == before


def test_a_job_goes_on_in_its_folder_when_a_link_is_pointed_elsewhere(tmp_path):
    link = tmp_path / "latest"
    for name in ("first", "second"):
        (tmp_path / name).mkdir()
    link.symlink_to("first")
    with old_job(link) as old:
        link.unlink()
        link.symlink_to("second")
        new_run(link)
        add_steps(old, 40)
        old.checkpoint("late")
        assert old.path == link and pickle.loads(pickle.dumps(old)).total_added == 52
    for name, total in (("first", 52), ("second", 25)):
        with mmreplay.open(tmp_path / name) as buffer:
            assert buffer.total_added == total
            assert_whole(buffer, "frames")


@pytest.mark.parametrize("way", WAYS)
def test_a_reader_never_reads_the_store_in_its_place(tmp_path, way):
    path = tmp_path / "run"
    old_job(path).close()
    with mmreplay.open(path) as reader:
        WAYS[way](path)
        new_run(path)
        with pytest.raises(OSError, match="moved, deleted or replaced"):
            reader.get(reader.ids())


def test_a_pickle_refuses_another_store(tmp_path):
    with old_job(tmp_path / "run") as old:
        data = pickle.dumps(old)
    shutil.rmtree(tmp_path / "run")
    new_run(tmp_path / "run")
    with pytest.raises(FileNotFoundError, match="replaced by another store"):
        pickle.loads(data)


def test_a_compaction_stops_when_its_store_is_replaced(tmp_path, fingerprint):
    path, before = tmp_path / "run", []
    old_job(path).close()

    def replace_once(done, total):
        if not before:
            shutil.rmtree(path)
            new_run(path)
            before.append(fingerprint(path))

    with pytest.raises(OSError):
        mmreplay.compact(path, progress=replace_once)
    assert [fingerprint(path)] == before


def test_a_draft_whose_folder_was_replaced_leaves_the_new_one_alone(tmp_path):
    path = tmp_path / "runs" / "file"
    with contextlib.ExitStack() as later:
        with pytest.raises(OSError, match="moved, deleted or replaced"), drafting(path):
            shutil.rmtree(path.parent)
            later.enter_context(drafting(path)).write_text("new")
    assert path.read_text() == "new"


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    new_run("~/run")
    mmreplay.compact("~/run"), mmreplay.copy(["~/run"], "~/copy"), mmreplay.sync("~/run", "~/mirror")
    mmreplay.export("~/run", "~/run.npz", format="npz"), mmreplay.import_dataset("~/run.npz", "~/imported")
    assert mmreplay.verify("~/mirror")["steps"] == mmreplay.inspect("~/copy")["steps"] == 20
    assert [path.name for path in tmp_path.iterdir()] == ["home"]
