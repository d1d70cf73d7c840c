"""What `update`, `add_extras`, `drop_extras`, `delete` and `resize` promise, one case at a time."""

import functools
import json
import os
import pickle
import shutil

import numpy as np
import pytest
import zarr
from changing import (
    CHANGES,
    EXTRAS,
    LATER,
    NUMBER,
    Changer,
    abandon,
    add,
    assert_sound,
    create,
    prepare,
    state_at,
    state_of,
    update,
    values,
    versions,
)
from gymnasium.spaces import Box, Dict, Discrete, Graph, Text, Tuple
from model import assert_same

import mmreplay

pytestmark = pytest.mark.usefixtures("tiny_files", "no_syncs")
IDS = np.arange(5, 25)
SECOND = 1 << 48  # the first id of a second writer


@pytest.fixture
def path(tmp_path):
    return prepare(tmp_path / "store")


@pytest.fixture
def buffer(path):
    with mmreplay.open(path, "a") as buffer:
        yield buffer


def manifest_of(path):
    return json.loads((path / "zarr.json").read_text())["attributes"]["mmreplay"]


# Refusals

GOOD = {"action": [7, 7]}
REFUSED = {
    "obs": ("update", [6, 7], GOOD | {"obs": [1, 2]}),
    "next_obs": ("update", [6, 7], GOOD | {"next_obs": [1, 2]}),
    "terminated": ("update", [6, 7], GOOD | {"terminated": [True, True]}),
    "is_last": ("update", [6, 7], GOOD | {"is_last": [True, True]}),
    "episode": ("update", [6, 7], GOOD | {"episode": [1, 2]}),
    "rewrad": ("update", [6, 7], GOOD | {"rewrad": [1.0, 2.0]}),
    "latnet": ("update", [6, 7], GOOD | {"extras": {"latnet": np.zeros((2, 160), np.int64)}}),
    "reward.*shape": ("update", [6, 7], GOOD | {"reward": [1.0, 2.0, 3.0]}),
    "reward.*shape ": ("update", [[6], [7]], {"reward": [1.0, 2.0]}),
    "reward": ("update", [6, 7], GOOD | {"reward": ["a", "b"]}),
    "latent.*shape": ("update", [6, 7], GOOD | {"extras": {"latent": np.zeros(160, np.int64)}}),
    "latent": ("update", [6, 7], GOOD | {"extras": {"latent": np.full((2, 160), 0.5)}}),
    "picture": ("update", [6, 7], GOOD | {"extras": {"picture": np.full((2, 16, 16, 3), 256)}}),
    "word": ("update", [6, 7], GOOD | {"extras": {"word": ["a", "b" * 200]}}),
    "extras": ("update", [6, 7], GOOD | {"extras": [1, 2]}),
    "values": ("update", [6, 7], [1.0, 2.0]),
    "ids": ("update", [6.5, 7.0], GOOD),
    "ids|mask": ("delete", np.ones(20, bool)),
    "(ids)": ("delete", [6.5]),
    "(latent)": ("add_extras", LATER | {"latent": Discrete(2)}),
    "graph": ("add_extras", LATER | {"graph": Graph(Discrete(2), None)}),
    "spaces|extras": ("add_extras", ["later"]),
    "absent": ("drop_extras", ["word", "absent"]),
    "action": ("drop_extras", ["action"]),
    "capacity": ("resize", 0),
    "(capacity)": ("resize", -3),
    "capacity ": ("resize", 2.5),
}


def test_a_call_that_does_not_fit_is_refused_by_name_and_changes_nothing(buffer, path, fingerprint):
    before, files = state_of(buffer), fingerprint(path / "0")
    for named, (call, *arguments) in REFUSED.items():
        with pytest.raises(mmreplay.SchemaError, match=named):
            getattr(buffer, call)(*arguments)
        assert state_of(buffer) == before, named
    buffer.close()
    assert fingerprint(path / "0") == files and manifest_of(path)["features"] == []


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_only_an_open_handle_in_mode_a_changes_a_store(buffer, path, fingerprint, change):
    buffer.checkpoint("old")
    before = fingerprint(path)
    for reader in (
        mmreplay.open(path),
        mmreplay.open(path, checkpoint="old"),
        pickle.loads(pickle.dumps(buffer)),
    ):
        with reader, pytest.raises(PermissionError):
            change(reader)

    def forked(say):
        with pytest.raises(PermissionError):
            change(buffer)

    Changer(forked).finish()
    buffer.close()
    with pytest.raises(ValueError, match="closed"):
        change(buffer)
    assert fingerprint(path) == before


@pytest.mark.parametrize("name", ["delete", "add_extras", "drop_extras", "resize"])
def test_another_handle_that_adds_keeps_out_all_changes_but_updates(buffer, path, name):
    with mmreplay.open(path, "a") as actor:
        add(actor, 1)
        before = state_of(actor)
        with pytest.raises(mmreplay.LockedError):
            CHANGES[name](buffer)
        assert state_of(buffer) == state_of(actor) == before
        add(actor, 1)
    CHANGES[name](buffer)


def test_updates_have_one_owner_until_it_closes(buffer, path):
    with mmreplay.open(path, "a") as learner:
        update(learner, IDS, 1)
        for name in ("update", "add_extras", "drop_extras", "resize"):
            with pytest.raises(mmreplay.LockedError):
                CHANGES[name](buffer)
        with pytest.raises(mmreplay.LockedError):
            mmreplay.compact(path)
        add(buffer, 2)
        assert buffer.delete([8]) == 1 and update(learner, [8, 26], 2) == 1
    update(buffer, [7], 3)
    assert versions(buffer) == [3, *[1] * 16, 0, 2]


# update


def test_update_skips_what_is_gone_ignores_padding_and_lets_the_last_duplicate_win(buffer):
    ids = np.array([[6, -1, 4], [6, 25, 7], [SECOND, -1, 6]])
    assert buffer.update(ids, values(ids, np.arange(1, 10).reshape(3, 3))) == 3
    assert update(buffer, np.zeros(0, np.int64), 1) == update(buffer, 8, 2) == 0
    add(buffer, 1)
    assert versions(buffer) == [9, 6, 2, *[0] * 17]


def test_update_keeps_no_hold_on_the_callers_arrays_and_changes_no_earlier_batch(buffer):
    given = values(IDS, 1)
    buffer.update(IDS, given)
    batch = buffer.get(IDS)
    given["extras"]["latent"][:] = 0
    assert versions(buffer) == [1] * 20
    update(buffer, IDS, 2)
    assert_same({key: batch[key] for key in given}, values(IDS, 1))


def test_update_takes_arrays_in_any_memory_order(buffer):
    ids = IDS.reshape(4, 5)
    given = values(ids, 3)
    given["extras"]["latent"] = np.asfortranarray(given["extras"]["latent"] + np.arange(160))
    given["action"] = given["action"].astype(">i8")
    buffer.update(np.asfortranarray(ids.astype(np.int32)), given)
    assert_same(buffer.get(ids)["extras"], given["extras"] | {"latent": given["extras"]["latent"].copy("C")})
    assert (buffer.get(ids)["action"] == given["action"]).all()


def test_a_member_of_a_nested_field_is_updated_alone(make):
    buffer = make(NUMBER, Dict(arm=Discrete(9), hand=Tuple((Discrete(9), Text(3)))))
    buffer.add(0, {"arm": 1, "hand": (2, "a")}, 0.0, 1, False, False)
    buffer.update([0], {"action": {"arm": [5]}})
    assert_same(
        buffer.get([0])["action"], {"arm": np.array([5]), "hand": (np.array([2]), np.array(["a"], object))}
    )


def test_steps_that_shared_a_picture_are_updated_apart(make):
    buffer, picture = make(extras={"picture": EXTRAS["picture"]}), np.ones((16, 16, 3), np.uint8)
    for t in range(6):
        buffer.add(t, 0, 0.0, t + 1, False, False, extras={"picture": picture})
    buffer.update([2, 5], {"extras": {"picture": [2 * picture, 3 * picture]}})
    buffer.checkpoint("folded"), buffer.restore("folded")
    buffer.add(6, 0, 0.0, 7, False, False, extras={"picture": picture})
    buffer.close()
    with mmreplay.open(buffer.path) as closed:
        assert closed.get(closed.ids())["extras"]["picture"].mean((1, 2, 3)).tolist() == [1, 1, 2, 1, 1, 3, 1]


def test_sums_and_returns_follow_an_update_at_once_in_every_process(buffer, path):
    def figures(handle):
        sums = handle.get([10, 18], n_step=3, gamma=0.5)["reward"]
        return [*sums.tolist(), *handle.episodes.table()["return"].tolist()]

    def in_a_child(say):
        say("figures", [figures(buffer), figures(mmreplay.open(path))])

    with mmreplay.open(path) as reader:
        assert figures(buffer) == figures(reader) == [0] * 5
        for scale in (1, 2):
            buffer.update([11, 12, 19], {"reward": scale * np.array([4.0, 8.0, 16.0])})
            expected = [4 * scale, 8 * scale, 0, 28 * scale, 0]
            assert figures(buffer) == figures(reader) == expected
            assert Changer(in_a_child).finish().said("figures") == [[expected, expected]]


def test_a_step_does_not_inherit_the_update_of_one_that_was_evicted_or_lost(buffer):
    buffer.checkpoint("old")
    for _ in range(3):
        update(buffer, buffer.ids(), 1)
        add(buffer, 20)
        assert versions(buffer) == [0] * 20
    update(buffer, buffer.ids(), 2)
    buffer.restore("old")
    add(buffer, 60)
    assert versions(buffer) == [0] * 20
    update(buffer, buffer.ids(), 3)
    buffer.clear()
    add(buffer, 5)
    assert versions(buffer) == [0] * 5


def test_a_learner_updates_the_steps_of_several_writers(tmp_path):
    path = tmp_path / "store"
    with create(path, capacity=24, writers=2) as one, create(path, capacity=24, writers=2) as other:
        with mmreplay.open(path, "a") as learner:
            for turn in range(4):
                ids = np.concatenate([add(one, 7, 7 * turn), add(other, 7, SECOND + 7 * turn)])
                assert update(learner, ids, turn + 1) == 0
                learner.flush()
        expected = 2 * ([3] * 5 + [4] * 7)
        assert versions(one) == versions(other) == expected
        one.checkpoint("both")
    for name in (None, "both"):
        with mmreplay.open(path, checkpoint=name) as closed:
            assert versions(closed) == expected
    assert_sound(path)


@pytest.mark.parametrize("last", ["learner", "actor", "the next to open it"])
def test_a_closed_store_shows_updates_to_stock_zarr(path, last):
    if last == "the next to open it":
        abandon(path, lambda learner: (add(learner, 1), update(learner, IDS + 1, IDS + 1), learner.flush()))
        mmreplay.open(path, "a").close()
    else:
        handles = {"actor": mmreplay.open(path, "a"), "learner": mmreplay.open(path, "a")}
        add(handles["actor"], 1)
        update(handles["learner"], IDS + 1, IDS + 1)
        for name in sorted(handles, key=last.__eq__):
            handles[name].close()
    root, expected = zarr.open_group(path, mode="r"), values(IDS + 1, IDS + 1)
    manifest = root.attrs["mmreplay"]
    list(root.members(max_depth=None))  # which warns of any file that is no part of the hierarchy
    partition = root[manifest["partitions"][0]]
    arrays = {field["path"][-1]: partition[field["array"]] for field in manifest["fields"]}
    for name in ("action", "reward"):
        assert_same(arrays[name][6:26], expected[name], name)
    assert_same(arrays["latent"][6:26], expected["extras"]["latent"], "latent")
    rows = partition["steps"][6:26][:, 8]  # after the three words of `obs`
    assert_same(arrays["picture"][:][rows], expected["extras"]["picture"], "picture")


@pytest.mark.parametrize("commits", [True, False], ids=["committing", "never-flushed"])
def test_updating_for_ever_takes_bounded_disk(tmp_path, monkeypatch, disk_bytes, commits):
    monkeypatch.setattr("mmreplay.layout.planning.MAX_ROWS", 64)
    wide, rng, sizes = Box(0, 1, (4096,), np.float32), np.random.default_rng(0), []
    column = 512 * 4 * 4096
    with mmreplay.create(tmp_path, NUMBER, wide, capacity=512, flush_seconds=None) as buffer:
        rows, flags = np.zeros((512, 4096), np.float32), np.zeros(512, bool)
        for turn in range(40):
            if turn % 10 == 0:
                buffer.extend(np.arange(512), rows, flags, None, flags, flags)
                buffer.flush()
            ids = rng.permutation(buffer.ids())[: 512 if turn % 3 else 100]
            buffer.update(ids, {"action": rows[: len(ids)] + turn})
            if commits and turn % 2:
                buffer.flush()
            sizes.append(disk_bytes(tmp_path))
    assert max(sizes) < 3.6 * column
    assert disk_bytes(tmp_path) < 1.3 * column


# add_extras and drop_extras


def test_an_added_extra_reads_as_zeros_or_empty_text_until_it_is_given(buffer, path):
    with mmreplay.open(path) as reader:
        reader.sample(4), buffer.sample(4)
        buffer.add_extras(LATER | {"note": Text(5)})
        add(buffer, 1)
        extras = values(26, 0)["extras"] | {"word": str(26), "later": [4, 5, 6]}
        buffer.add(26, 26, 0.0, 27, False, False, extras=extras)
        buffer.update([8], {"extras": {"later": [[1, 2, 3]], "note": ["é"]}})
        for handle in (buffer, reader):
            assert set(handle.extras) == set(handle.sample(4)["extras"]) == {*EXTRAS, "later", "note"}
            found = handle.get([7, 8, 25, 26])["extras"]
            assert found["later"].tolist() == [[0, 0, 0], [1, 2, 3], [0, 0, 0], [4, 5, 6]]
            assert found["note"].tolist() == ["", "é", "", ""]
            assert versions(handle) == [0] * 20
    with pytest.raises(mmreplay.SchemaError, match="latent"):
        buffer.add(
            27, 27, 0.0, 28, False, False, extras={key: extras[key] for key in extras if key != "latent"}
        )


def test_an_extra_that_is_dropped_and_added_again_has_none_of_its_old_values(buffer):
    update(buffer, IDS[::2], 1)
    buffer.flush()
    buffer.drop_extras(["latent", "picture"])
    assert list(buffer.get(IDS)["extras"]) == ["word"]
    with pytest.raises(mmreplay.SchemaError, match="latent"):
        update(buffer, IDS, 2)
    buffer.add_extras({name: EXTRAS[name] for name in ("latent", "picture")})
    found = buffer.get(IDS)
    assert not found["extras"]["latent"].any() and not found["extras"]["picture"].any()
    assert found["reward"].tolist() == [1, 0] * 10


@pytest.mark.parametrize("name", ["add_extras", "drop_extras", "resize", "delete"])
def test_a_change_rewrites_no_full_file_of_another_column(buffer, path, name):
    def inodes():
        return {
            file.stat().st_ino for column in ("steps", "action") for file in path.glob(f"0*/{column}/c.0*")
        }

    before = inodes()
    shutil.copytree(path, path.with_name("pinned"), copy_function=os.link)  # so that no number is used again
    CHANGES[name](buffer)
    assert inodes() == before and len(before) == 2


@pytest.mark.parametrize("name", ["update", "add_extras", "drop_extras", "resize"])
def test_the_callers_episode_goes_on_and_a_new_writer_still_cuts_it(buffer, path, name):
    add(buffer, 1)
    CHANGES[name](buffer)
    add(buffer, 1)
    assert buffer.get([25, 26], fields=["t"])["t"].tolist() == [0, 1]
    buffer.resize(30)
    buffer.close()
    with mmreplay.open(path, "a") as later:
        add(later, 1)
        assert later.get([27], fields=["t"])["t"].tolist() == [0]


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_keeps_the_priorities_the_infos_and_the_random_state(buffer, path, name):
    shutil.copytree(path, twin := path.with_name("twin"))
    with mmreplay.open(twin, "a") as unchanged:
        for handle in (buffer, unchanged):
            handle.update_priorities([19], [9.0])
            handle.info["seen"] = len(handle.sample(4)["id"])
        CHANGES[name](buffer)
        add(buffer, 1)
        assert buffer.priorities([18, 19, 25]).tolist() == [3, 9, 9] and buffer.info == {"seen": 4}
        assert {"task": "reach"} in [episode.info for episode in buffer.episodes]
        for handle in (buffer, unchanged):
            handle.resize(20), handle.clear(), add(handle, 40 - handle.total_added), handle.trim(30)
        assert_same(buffer.sample(16)["id"], unchanged.sample(16)["id"])


@pytest.mark.parametrize("name", ["update", "delete", "add_extras", "drop_extras"])
def test_the_line_that_created_a_store_resumes_it_after_a_change(buffer, path, name):
    CHANGES[name](buffer)
    expected = state_of(buffer)
    buffer.close()
    for extras in (EXTRAS, buffer.extras):
        with create(path, capacity=20, extras=extras) as resumed:
            assert state_of(resumed) == expected
    with pytest.raises(mmreplay.SchemaError, match="word"):
        create(path, capacity=20, extras=EXTRAS | {"word": Discrete(2)})


# delete


def test_deleting_trims_an_episode_or_cuts_it_in_two(buffer, path):
    assert buffer.delete([[5, 13, 14], [14, -1, 2], [99, 9, 24]]) == 5
    assert buffer.delete([13]) == buffer.delete([]) == 0
    with mmreplay.open(path) as reader:
        for handle in (buffer, reader):
            first, earlier, newest, later = handle.episodes
            assert [first.id, earlier.id, newest.id] == [0, 1, 2]
            assert first.ids.tolist() == [6, 7, 8] and newest.ids.tolist() == [20, 21, 22, 23]
            assert earlier.ids.tolist() == [10, 11, 12] and later.ids.tolist() == [15, 16, 17, 18, 19]
            assert earlier.info == later.info == {"task": "reach"}
            table = handle.episodes.table()
            assert table["ending"].tolist() == ["cut", "cut", "cut", "terminated"]
            assert not table["complete"].any() and len(handle) == 15 and handle.total_added == 25
            assert_same(
                handle.get([15], fields=["episode", "t"]),
                {"episode": np.array([later.id]), "t": np.array([5])},
            )
            assert handle.shift([12, 15], [1, -1])[0].tolist() == [12, 15]
            for look_up in (handle.get, handle.priorities, functools.partial(handle.shift, offsets=1)):
                with pytest.raises(KeyError):
                    look_up([13])
    assert buffer.update_priorities([13], [1.0]) == update(buffer, [13], 1) == 1


def test_the_parts_of_an_episode_have_infos_and_ids_of_their_own_for_good(buffer, path):
    buffer.delete([13])
    later = buffer.episodes[-1].id
    buffer.set_episode_info(1, {"task": "earlier"})
    assert buffer.episodes[-1].info == {"task": "reach"}
    buffer.set_episode_info(later, {"task": "later"})
    assert buffer.episodes[1].info == {"task": "earlier"}
    add(buffer, 11)  # which evicts the gap
    buffer.close()
    mmreplay.compact(path)
    with mmreplay.open(path) as closed:
        found = {episode.id: (episode.ids.tolist(), episode.info) for episode in closed.episodes}
    assert found.pop(later) == ([16, 17, 18, 19], {"task": "later"}) and len(found) == 3


def test_a_deleted_step_is_never_drawn_whatever_its_priority(buffer, path):
    with mmreplay.open(path) as reader:
        buffer.update_priorities([12], [1e12])
        buffer.flush()
        for handle in (buffer, reader):
            assert set(handle.sample(8, prioritized=True)["id"].tolist()) == {12}
        buffer.delete(IDS[IDS != 17])
        for handle in (buffer, reader):
            for prioritized in (False, True):
                assert set(handle.sample(64, prioritized=prioritized)["id"].tolist()) == {17}
        buffer.delete([17])
        for prioritized in (False, True):
            with pytest.raises(mmreplay.NotEnoughData):
                reader.sample(1, prioritized=prioritized)


def test_a_pass_that_has_begun_leaves_out_what_is_deleted(buffer):
    batches = buffer.epoch(4, shuffle=False)
    seen = next(batches)["id"].tolist()
    buffer.delete([10, 11, 20])
    assert seen + [id for batch in batches for id in batch["id"].tolist()] == buffer.ids().tolist()


def test_a_restored_writer_goes_on_after_its_newest_step_was_deleted(buffer):
    add(buffer, 3)
    buffer.delete([27])
    buffer.checkpoint("cut"), buffer.restore("cut")
    add(buffer, 1)
    buffer.checkpoint("open"), buffer.restore("open")
    buffer.delete([28])
    add(buffer, 1)
    assert buffer.get([26, 29], fields=["t"])["t"].tolist() == [1, 0]


def test_delete_reaches_every_partition_or_none(tmp_path):
    path = tmp_path / "store"
    with create(path, writers=2) as one:
        add(one, 10)
        with create(path, writers=2) as other:
            add(other, 10, SECOND)
            with pytest.raises(mmreplay.LockedError):
                one.delete([3, SECOND + 3])
            with pytest.raises(mmreplay.LockedError):
                other.delete([3, SECOND + 3])
            assert len(one) == 20 and one.delete([0]) == other.delete([SECOND]) == 1
        assert one.delete([3, SECOND + 3]) == 2
        assert [len(episode) for episode in one.episodes] == [2, 6, 2, 6]
        assert len({episode.id for episode in one.episodes}) == 4


def test_exports_and_copies_have_the_new_values_and_no_deleted_step(buffer, path, tmp_path):
    CHANGES["update"](buffer), CHANGES["delete"](buffer)
    expected = buffer.get(buffer.ids())
    mmreplay.copy(path, tmp_path / "copy")
    mmreplay.export(path, tmp_path / "steps.npz", format="npz")
    mmreplay.import_dataset(tmp_path / "steps.npz", tmp_path / "imported")
    for name in ("copy", "imported"):
        with mmreplay.open(tmp_path / name) as other:
            found = other.get(other.ids())
            order = np.argsort(found["obs"])
            for key in ("obs", "action", "reward", "next_obs"):
                assert_same(found[key][order], expected[key], key)
            assert_same(found["extras"]["picture"][order], expected["extras"]["picture"], "picture")
            assert sorted(map(len, other.episodes)) == [3, 4, 4, 5]


# resize


def test_growing_brings_back_nothing_and_shrinking_evicts_the_oldest(buffer, path, disk_bytes):
    with mmreplay.open(path) as reader:
        add(buffer, 2)
        for capacity, count, first in ((50, 0, 7), (50, 40, 17), (None, 60, 17), (8, 0, 119), (20, 3, 119)):
            large = disk_bytes(path)
            buffer.resize(capacity)
            assert capacity != 8 or disk_bytes(path) < large / 2
            add(buffer, count) if count else None
            for handle in (buffer, reader):
                assert handle.ids().tolist() == list(range(first, buffer.total_added))
                assert handle.capacity == capacity and not any(versions(handle))
                assert set(handle.sample(3000, prioritized=True)["id"].tolist()) == set(handle.ids().tolist())
    assert_sound(path)


def test_writers_divide_the_new_capacity(tmp_path):
    with create(tmp_path, writers=2) as one:
        add(one, 10)
        with create(tmp_path, writers=2) as other:
            add(other, 10, SECOND)
        one.resize(6)
        assert one.ids().tolist() == [7, 8, 9, SECOND + 7, SECOND + 8, SECOND + 9]


def test_resuming_with_another_capacity_names_resize(buffer, path):
    with pytest.raises(mmreplay.SchemaError, match="resize"):
        create(path, capacity=40)
    buffer.resize(40)
    create(path, capacity=40).close()


# With the rest


@pytest.mark.parametrize("name", CHANGES)
def test_a_checkpoint_keeps_its_side_of_a_change_and_restore_goes_to_either(buffer, path, fingerprint, name):
    with mmreplay.open(path) as reader:
        update(buffer, IDS[::3], 1)
        buffer.checkpoint("before")
        states, files = {"before": state_of(buffer)}, fingerprint(path / "journal/checkpoints/before")
        CHANGES[name](buffer)
        buffer.checkpoint("after")
        states["after"] = state_of(buffer)
        assert states["before"] != states["after"]
        for side in ("before", "after", "before"):
            buffer.update(IDS, {"reward": np.full(20, 5.0)})
            buffer.restore(side)
            assert state_of(buffer) == state_of(reader) == state_at(path, checkpoint=side) == states[side]
            add(buffer, 1)
    buffer.close()
    assert fingerprint(path / "journal/checkpoints/before") == files
    assert_sound(path), assert_sound(path / "journal/checkpoints/after")


@pytest.mark.parametrize("name", CHANGES)
def test_a_handle_that_was_opened_before_a_change_adds_after_it(buffer, path, name):
    with mmreplay.open(path, "a") as idle:
        step = values([25], 0)
        idle.sample(4)
        CHANGES[name](buffer)
        buffer.close()
        extras = {key: array for key, array in step["extras"].items() if key in buffer.extras}
        idle.extend([25], step["action"], step["reward"], [26], [False], [False], extras=extras)
        assert idle.get([25])["extras"]["word"].tolist() == ["25"]
        expected = state_of(idle)
    assert state_at(path) == expected
    assert_sound(path)


def test_a_store_that_uses_nothing_new_stays_as_the_first_release_wrote_it(buffer, path):
    names, keys = (
        {file.name for file in path.rglob("*") if not file.name.startswith("c.")},
        set(manifest_of(path)),
    )
    assert buffer.delete([-1, 2]) == 0
    buffer.add_extras({}), buffer.drop_extras([]), buffer.resize(20)
    add(buffer, 30)
    buffer.close()
    assert (manifest_of(path)["format"], manifest_of(path)["features"]) == (1, [])
    assert set(manifest_of(path)) == keys and manifest_of(path)["partitions"] == ["0"]
    later = {file.name for file in path.rglob("*") if not file.name.startswith("c.")}
    assert all(name.endswith(".lock") for name in later - names)


def test_a_fold_disturbs_no_other_handle(tmp_path, make, fill):
    learner = make(capacity=100)
    fill(learner, 20)
    learner.flush()
    reader, later = mmreplay.open(learner.path), mmreplay.open(learner.path, "a")
    reader.update_priorities([3], [7.0])
    learner.update([4], {"reward": [-1.0]})
    assert later.priorities([5]) == 1 and reader.get(4)["reward"] == -1
    mmreplay.copy(learner.path, tmp_path / "copy", progress=lambda *_: learner.close())
    assert manifest_of(learner.path)["folds"] == 1 and mmreplay.open(tmp_path / "copy").get(4)["reward"] == -1
    assert reader.priorities([3]) == 7
    later.update_priorities([5], [2.0])
    later.close()
    assert mmreplay.open(learner.path).priorities([3, 5]).tolist() == [1, 2]
