"""A checkpoint is cheap, never changes, and takes a run back to exactly where it was."""

import copy
import multiprocessing
import shutil

import numpy as np
import pytest
import zarr
from actors import Actor, add, assert_exact, wait_until
from gymnasium import spaces
from model import Model, Player, assert_holds_the_steps, assert_same, play

import mmreplay

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # Irregular play earns the warnings.

FRAMES, STACK = spaces.Box(0, 255, (4, 16, 16), np.uint8), (4, 0)
CODECS = ["lz4", "zstd", "none"]


def folder_of(buffer, name):
    return buffer.path / "journal" / "checkpoints" / name


def inodes(folder, pattern):
    return {file.stat().st_ino for file in folder.glob(pattern)}


def assert_checkpoint_holds(path, name, model):
    with mmreplay.open(path, checkpoint=name) as saved:
        assert_holds_the_steps(saved, model)
        assert_same(saved.priorities(model.ids()), model.priorities(model.ids()))
        assert mmreplay.verify(saved.path)["ok"]


def test_sealed_atari_frames_are_shared_and_not_copied(make, atari_play, monkeypatch):
    monkeypatch.setattr("mmreplay.layout.planning.MAX_ROWS", 32)
    observation_space, action_space, steps = atari_play
    buffer, model = make(observation_space, action_space), Model()
    for step in steps:
        assert buffer.add(*step) == model.add(*step)
    wait_until(lambda: len(inodes(buffer.path, "0/obs/c.*")) >= 15)
    sealed = inodes(buffer.path, "0/obs/c.*")
    buffer.checkpoint("live")
    assert sealed <= inodes(folder_of(buffer, "live"), "0*/obs/c.*")
    assert_checkpoint_holds(buffer.path, "live", model)

    buffer.restore("live")
    assert sealed <= inodes(buffer.path, "0*/obs/c.*")
    assert_holds_the_steps(buffer, model)


@pytest.mark.parametrize("column", ["obs", "action", "reward", "steps"])
def test_of_an_uncompressed_column_only_the_file_being_written_is_copied(make, fill, tiny_files, column):
    buffer = make()
    fill(buffer, 42)
    buffer.checkpoint("a")
    saved = inodes(folder_of(buffer, "a"), f"0*/{column}/c.*")
    assert len(saved) == 11
    assert len(saved - inodes(buffer.path, f"0/{column}/c.*")) == 1


@pytest.mark.parametrize("codec", CODECS)
def test_nothing_that_happens_later_changes_a_checkpoint(make, tiny_files, fingerprint, codec):
    buffer, model = make(FRAMES, capacity=30, compression=codec), Model(30)
    options = {"streams": 3, "frames": STACK, "irregular": 0.05}
    saved = {}
    for seed, name in enumerate(("first", "second")):
        play(buffer, model, 21, seed=seed, **options)
        for twin in (buffer, model):
            twin.update_priorities(model.ids()[::2], model.ids()[::2])
        buffer.checkpoint(name)
        saved[name] = copy.deepcopy(model), fingerprint(folder_of(buffer, name))

    def assert_unchanged():
        for name, (_, files) in saved.items():
            assert fingerprint(folder_of(buffer, name)) == files

    play(buffer, model, 70, seed=2, **options)
    buffer.update_priorities(buffer.ids(), np.full(30, 99.0))
    buffer.flush()
    assert_unchanged()
    for name, (twin, _) in saved.items():
        buffer.restore(name)
        model = copy.deepcopy(twin)
        play(buffer, model, 9, seed=3, **options)
        assert_holds_the_steps(buffer, model)
        assert_unchanged()
    buffer.close()
    mmreplay.compact(buffer.path, "zstd" if codec == "none" else "none")
    assert_unchanged()
    with mmreplay.open(buffer.path, "a") as compacted:
        compacted.clear()
        compacted.restore("first")  # which has the old codec
        model = copy.deepcopy(saved["first"][0])
        play(compacted, model, 9, seed=4, **options)
        assert_holds_the_steps(compacted, model)
    assert_unchanged()
    assert mmreplay.verify(buffer.path)["ok"]
    for name, (twin, _) in saved.items():
        assert_checkpoint_holds(buffer.path, name, twin)


def train(buffer, steps):
    """Adds, draws in every way and updates. Returns all that the buffer answered."""
    answers = []
    for number, step in enumerate(steps):
        answers.append(np.array(buffer.add(**step, priority=number if number % 5 == 0 else None)))
        if len(buffer) > 10:
            batch = buffer.sample(16, n_step=3, gamma=0.9, prioritized=True)
            buffer.update_priorities(batch["id"], abs(batch["reward"]) + number)
            sequences = buffer.sample_sequences(4, 5, boundary="pad", prioritized=True)
            answers += [batch, sequences, buffer.sample(8), next(buffer.epoch(8))]
    table = buffer.episodes.table()
    return (*answers, buffer.priorities(buffer.ids()), table | {"ending": table["ending"].astype(object)})


@pytest.mark.parametrize("where", ["same handle", "another handle", "after a reopen"])
@pytest.mark.parametrize("codec", ["lz4", "none"])
def test_after_a_restore_the_same_calls_give_the_same_batches(make, tiny_files, codec, where):
    buffer = make(FRAMES, capacity=40, compression=codec)
    player = Player(FRAMES, buffer.action_space, buffer.reward_space, frames=STACK)
    steps = [player.step(number % 3, irregular=0.03) | {"stream": number % 3} for number in range(90)]
    train(buffer, steps[:50])
    assert "open" in buffer.episodes.table()["ending"]
    buffer.checkpoint("middle")
    expected = train(buffer, steps[50:])
    for _ in range(2):
        if where != "same handle":
            buffer.close()
            buffer = mmreplay.open(buffer.path, "a")
        buffer.restore("middle")
        if where == "after a reopen":
            buffer.close()
            buffer = mmreplay.open(buffer.path, "a")
        assert_same(train(buffer, steps[50:]), expected)
    buffer.close()


def test_making_a_checkpoint_changes_no_later_batch(make, tiny_files):
    plain, saved = make(FRAMES, capacity=20), make(FRAMES, capacity=20)
    player = Player(FRAMES, plain.action_space, plain.reward_space, frames=STACK)
    for name in "abc":
        steps = [player.step() for _ in range(13)]
        assert_same(train(saved, steps), train(plain, steps))
        saved.checkpoint(name)


@pytest.mark.parametrize(("obs", "reward", "next_obs", "t"), [(6, 4 + 5 + 6, 7, 6), (50, 4 + 5, 6, 0)])
def test_a_window_crosses_the_seam_only_if_the_episode_goes_on(make, fill, obs, reward, next_obs, t):
    buffer = make()
    fill(buffer, 6)
    buffer.checkpoint("open")
    fill(buffer, 10)
    buffer.restore("open")
    assert buffer.get(4, n_step=3, gamma=1.0)["next_obs"] == 6  # not into the steps that were dropped
    assert buffer.add(obs, 0, obs, obs + 1, False, False) == 6
    window = buffer.get(4, n_step=3, gamma=1.0)
    assert (window["reward"], window["next_obs"], buffer.get(6, fields=["t"])["t"]) == (reward, next_obs, t)


def test_infos_and_priorities_go_back_and_never_reach_reissued_ids(make, fill):
    buffer = make()
    fill(buffer, 4, episode_length=2)
    buffer.info = {"epoch": 1}
    buffer.set_episode_info(0, "kept")
    buffer.update_priorities([0], [3.0])
    buffer.checkpoint("a")
    fill(buffer, 4, episode_length=2)
    buffer.info.update(epoch=2, later=True)
    buffer.set_episode_info(0, "dropped"), buffer.set_episode_info(2, "dropped")
    buffer.update_priorities([0, 5], [8.0, 9.0])
    buffer.restore("a")
    fill(buffer, 2, episode_length=2)
    buffer.flush()
    with mmreplay.open(buffer.path) as reader:
        for handle in (buffer, reader):
            assert handle.info == {"epoch": 1}
            assert [episode.info for episode in handle.episodes] == ["kept", {}, {}]
            assert handle.priorities(handle.ids()).tolist() == [3, 1, 1, 1, 3, 3]


@pytest.mark.filterwarnings("error::UserWarning")  # Zarr warns of files that are no part of the hierarchy.
def test_stock_zarr_reads_a_checkpoint_of_a_live_store(make, tiny_files):
    buffer = make(spaces.Box(0, 255, (16, 16), np.uint8), capacity=15)
    frames = np.arange(24, dtype=np.uint8).repeat(256).reshape(24, 16, 16)
    for t in range(23):
        buffer.add(frames[t], 0, t, frames[t + 1], False, False)
    buffer.checkpoint("a")
    root = zarr.open_group(folder_of(buffer, "a"), mode="r")
    assert list(root.members(max_depth=None))
    partition = root[root.attrs["mmreplay"]["partitions"][0]]
    live = slice(partition["steps"].attrs["first"], partition["steps"].attrs["end"])
    assert partition["reward"][live].tolist() == list(range(8, 23))
    assert_same(partition["obs"][...][partition["steps"][live, 5]], frames[8:23])
    buffer.close()
    assert "0/reward" in dict(zarr.open_group(buffer.path, mode="r").members(max_depth=None))


def test_a_copied_checkpoint_is_a_store_of_its_own(make, fill, tmp_path):
    buffer = make()
    fill(buffer, 10)
    buffer.checkpoint("a")
    buffer.close()
    shutil.copytree(folder_of(buffer, "a"), tmp_path / "branch")
    shutil.rmtree(buffer.path)
    with mmreplay.open(tmp_path / "branch", "a") as branch:
        fill(branch, 5)
        assert branch.get(branch.ids())["obs"].tolist() == list(range(15))


def test_checkpoints_beside_live_writers_hold_every_acknowledged_step(make, monkeypatch):
    monkeypatch.setattr("mmreplay.layout.planning.MAX_ROWS", 32)
    # A file here lasts about as long as one wait for a core on a busy machine.
    monkeypatch.setattr("mmreplay.storage.checkpoints._TRIES", 2000)
    buffer = make(writers=2, capacity=200, compression="lz4", flush_seconds=0.01)
    with Actor(buffer.path, 0).advance(100) as one, Actor(buffer.path, 1).advance(100) as other:
        acknowledged = {}
        for name in map(str, range(10)):
            acknowledged[name] = [one.advance(7).last_id, other.last_id]
            buffer.checkpoint(name)
        with pytest.raises(mmreplay.LockedError):
            buffer.restore("0")
        one.advance(200), other.advance()
    for name, last_ids in acknowledged.items():
        with mmreplay.open(buffer.path, checkpoint=name) as saved:
            ids = saved.ids().reshape(2, 100)
            assert (ids[:, -1] >= last_ids).all()
            assert_exact(saved.get(ids))
            assert mmreplay.verify(saved.path)["ok"]
    buffer.restore("9")
    assert_same(buffer.ids(), ids.ravel())
    assert add(buffer, 2, 1) == ids[0, -1] + 1


def test_restore_refuses_beside_a_learner_and_loses_nothing(make, fill):
    buffer = make()
    fill(buffer, 3)
    buffer.checkpoint("a")
    fill(buffer, 3)
    with mmreplay.open(buffer.path, "a") as learner:
        learner.update_priorities([0], [2.0])
        with pytest.raises(mmreplay.LockedError):
            buffer.restore("a")
    assert fill(buffer, 1) == 6
    assert buffer.get(6, fields=["t"])["t"] == 6


def answer(buffer, connection):
    while connection.recv():
        ids = buffer.ids()
        connection.send((buffer.get(ids)["obs"].tolist(), buffer.priorities(ids).tolist(), dict(buffer.info)))


def test_a_reader_in_another_process_follows_a_restore(make, fill):
    buffer, fork = make(), multiprocessing.get_context("fork")
    ours, theirs = fork.Pipe()
    reader = fork.Process(target=answer, args=(buffer, theirs), daemon=True)
    reader.start()
    theirs.close()

    def ask():
        buffer.flush()
        ours.send(True)
        return ours.recv()

    fill(buffer, 2)
    buffer.checkpoint("a")
    fill(buffer, 2)
    buffer.update_priorities([0, 2], [5.0, 7.0])
    buffer.info["late"] = True
    assert ask() == ([0, 1, 2, 3], [5, 1, 7, 1], {"late": True})
    buffer.restore("a")
    add(buffer, 0, 2, start=100)  # as many steps as before, so that only their content tells
    assert ask() == ([0, 1, 100, 101], [1, 1, 1, 1], {})
    ours.send(False)
    reader.join()


def test_checkpoints_are_listed_oldest_first_and_deleted_one_by_one(make, fill, tiny_files, disk_bytes):
    buffer, names = make(), ["z", "10", "9", "A.b_c-d", "x" * 100]
    for name in names:
        buffer.checkpoint(name)  # the first is of an empty store
        fill(buffer, 9)
    assert buffer.checkpoints == mmreplay.inspect(buffer.path)["checkpoints"] == names
    buffer.restore("z")
    assert (len(buffer), buffer.total_added, buffer.checkpoints) == (0, 0, names)
    buffer.delete_checkpoint("10")
    buffer.checkpoint("10")
    assert buffer.checkpoints == [names[0], *names[2:], "10"]
    buffer.restore("9")
    for name in names:
        buffer.delete_checkpoint(name)
    assert buffer.checkpoints == [] and disk_bytes(folder_of(buffer, "")) == 0
    assert buffer.get(buffer.ids())["obs"].tolist() == list(range(18))


def test_a_bad_taken_or_unknown_name_is_refused_and_changes_nothing(make, fill, fingerprint):
    buffer = make(flush_seconds=None)
    fill(buffer, 3)
    buffer.checkpoint("taken")
    fill(buffer, 3)
    buffer.flush()
    before = fingerprint(folder_of(buffer, ""))
    using = [
        buffer.restore,
        buffer.delete_checkpoint,
        lambda name: mmreplay.open(buffer.path, checkpoint=name),
    ]
    for name in ["", ".", "..", "../..", "a/b", "/a", ".a", "-a", "a b", "a\n", "a\0", "é", "x" * 101, 7]:
        for call in (buffer.checkpoint, *using):
            with pytest.raises(mmreplay.SchemaError, match="name"):
                call(name)
    with pytest.raises(FileExistsError, match="taken"):
        buffer.checkpoint("taken")
    for call in using:
        with pytest.raises(FileNotFoundError, match="absent") as caught:
            call("absent")
        assert isinstance(caught.value, mmreplay.Error)
    assert fingerprint(folder_of(buffer, "")) == before
    assert fill(buffer, 1) == 6


def test_checkpoints_are_read_only_and_readers_cannot_change_them(make, fill, fingerprint):
    buffer = make()
    fill(buffer, 3)
    buffer.checkpoint("a")
    buffer.close()
    before = fingerprint(buffer.path)
    with pytest.raises(mmreplay.SchemaError, match='"r"'):
        mmreplay.open(buffer.path, "a", checkpoint="a")
    with mmreplay.open(buffer.path) as reader, mmreplay.open(buffer.path, checkpoint="a") as saved:
        saved.update_priorities(saved.sample(2, prioritized=True)["id"], [2.0, 3.0])
        for call, name in ((reader.checkpoint, "b"), (reader.restore, "a"), (reader.delete_checkpoint, "a")):
            with pytest.raises(PermissionError):
                call(name)
    assert fingerprint(buffer.path) == before
