"""A mirror follows every change of its source, and no change of its own is overwritten unasked."""

import pytest
from changing import CHANGES, abandon, add, assert_sound, prepare, state_at, state_of, update

import mmreplay

pytestmark = pytest.mark.usefixtures("tiny_files", "no_syncs")
EDITS = [name for name in CHANGES if name != "resize"]  # which only evicts, and a sync may undo that


@pytest.fixture
def places(tmp_path):
    mmreplay.sync(prepare(tmp_path / "source"), tmp_path / "mirror")
    return tmp_path / "source", tmp_path / "mirror"


def test_a_mirror_follows_each_change_of_a_live_source_and_a_restore(places):
    source, mirror = places
    with mmreplay.open(source, "a") as buffer, mmreplay.open(mirror) as reader:
        buffer.checkpoint("start")
        again = [lambda buffer, turn=turn: update(buffer, [6, 20], turn) for turn in (8, 9)]
        for change in (*again, *CHANGES.values(), lambda buffer: buffer.restore("start")):
            change(buffer)
            buffer.flush()
            assert mmreplay.sync(source, mirror)["files_sent"] > 0
            assert state_of(reader) == state_of(buffer)
            assert_sound(mirror)
        assert state_at(mirror, checkpoint="start") == state_of(buffer)


def test_a_source_that_only_grew_is_sent(places):
    source, mirror = places
    with mmreplay.open(source, "a") as buffer:
        buffer.resize(40)
    mmreplay.sync(source, mirror)
    assert state_at(mirror) == state_at(source) and state_at(mirror)["shape"][0] == 40


def test_only_the_files_that_an_update_touched_travel(places):
    source, mirror = places
    with mmreplay.open(source, "a") as buffer:
        buffer.update([9], {"reward": [1.0]})
    assert mmreplay.sync(source, mirror)["bytes_sent"] < 16 * 160 * 8  # one file of latents
    assert state_at(mirror) == state_at(source)
    assert mmreplay.sync(source, mirror)["files_sent"] == 0


def test_the_committed_updates_of_a_killed_learner_are_sent(places):
    source, mirror = places
    abandon(source, lambda buffer: (CHANGES["update"](buffer), buffer.flush()))
    before = state_at(mirror)
    mmreplay.sync(source, mirror)
    assert state_at(mirror) == state_at(source) != before


@pytest.mark.parametrize("name", EDITS)
def test_a_change_of_a_closed_source_is_sent_and_an_older_copy_does_not_undo_it(places, tmp_path, name):
    source, mirror = places
    mmreplay.sync(source, stale := tmp_path / "stale")
    with mmreplay.open(source, "a") as buffer:
        CHANGES[name](buffer)
    mmreplay.sync(source, mirror)
    with pytest.raises(FileExistsError):
        mmreplay.sync(stale, mirror)
    assert state_at(mirror) == state_at(source) != state_at(stale)


@pytest.mark.parametrize(
    ("name", "is_killed"), [*((name, False) for name in EDITS), ("update", True), ("delete", True)]
)
def test_a_change_of_the_mirror_is_kept_unless_forced(places, name, is_killed):
    source, mirror = places
    abandon(mirror, lambda buffer: (CHANGES[name](buffer), buffer.flush() if is_killed else buffer.close()))
    changed = state_at(mirror)
    with mmreplay.open(source, "a") as buffer:
        add(buffer, 1)
    with pytest.raises(FileExistsError):
        mmreplay.sync(source, mirror)
    assert state_at(mirror) == changed
    mmreplay.sync(source, mirror, force=True)
    assert state_at(mirror) == state_at(source)
    assert_sound(mirror)
