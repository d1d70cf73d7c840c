"""The stores, checkpoints, mirrors and exports of the second release open, whole."""

import json

import numpy as np
import pytest
import release_2_samples as samples
from footage import pictures
from release_2_samples import FRAMES, LARGE, SECOND, SMALL
from samples import EPISODE, STACK, VECTOR, step, unpack
from test_format_1 import KEYS
from test_groups import nearest

import mmreplay
from mmreplay.schema import trees

pytestmark = pytest.mark.usefixtures("no_syncs")


@pytest.fixture
def sample(tmp_path):
    return lambda name: unpack(name, tmp_path / name, samples.FOLDER)


def readings(path, fingerprint):
    """The store as it was left, which reading must not change, and then as this release rewrites it."""
    before = fingerprint(path)
    assert mmreplay.verify(path)["ok"]
    with mmreplay.open(path) as buffer:
        yield buffer
    assert fingerprint(path) == before
    mmreplay.open(path, "a").close()
    mmreplay.compact(path)
    assert mmreplay.verify(path)["ok"]
    with mmreplay.open(path) as buffer:
        yield buffer


def check_steps(buffer, space, ids, updates=None):
    """`updates` has the new values by id."""
    assert buffer.ids().tolist() == list(ids)
    batch = buffer.get(list(ids), fields=(*KEYS, "t"))
    for row, id in enumerate(ids):
        expected = dict(zip(KEYS, step(space, id % SECOND), strict=True), t=id % SECOND % EPISODE)
        np.testing.assert_equal(trees.take(batch, row), expected | (updates or {}).get(id, {}))


def episodes(buffer):
    return {episode.id: episode.ids.tolist() for episode in buffer.episodes}


def infos(buffer):
    return {episode.id: episode.info for episode in buffer.episodes if episode.info}


def test_deleted_steps_that_were_compacted_away_and_a_smaller_capacity(sample, fingerprint):
    ids = [id for id in range(4, 70) if id not in samples.PURGED]
    for buffer in readings(sample("purged"), fingerprint):
        check_steps(buffer, STACK, ids)
        assert buffer.capacity == 66
        assert buffer.get(ids)["extras"]["latent"].tolist() == [[0] * 5] * len(ids)
        assert (episodes(buffer)[8], episodes(buffer)[10]) == ([56, 57], [59, 60, 61, 62])


def test_an_update_reaches_only_one_of_the_linked_files_of_an_added_extra(sample):
    with mmreplay.open(path := sample("purged"), "a") as buffer:
        buffer.update([5], {"extras": {"latent": np.ones((1, 5))}})
    with mmreplay.open(path) as buffer:
        assert (buffer.get(buffer.ids())["extras"]["latent"].T == (buffer.ids() == 5)).all()


def test_one_that_was_grown_restored_and_cleared(sample, fingerprint):
    for buffer in readings(path := sample("grown"), fingerprint):
        check_steps(buffer, VECTOR, range(52, 70))
        assert buffer.capacity == 5000
        assert infos(buffer) == {number: {"number": number} for number in (7, 8, 9)}
        assert buffer.priorities(buffer.ids()).tolist() == [2.5 if id == 60 else 1 for id in range(52, 70)]
    with mmreplay.open(path, checkpoint="seven") as buffer:
        check_steps(buffer, VECTOR, range(7))
        assert buffer.priorities([2, 3]).tolist() == [1, 50]


def test_killed_writers_keep_their_steps_and_their_committed_updates(sample, fingerprint):
    ids = [*range(25, 55), *(SECOND + number for number in range(25) if number != 9)]
    updates = {id: {"reward": -4, "action": 4} for id in (31, SECOND + 17)}
    for buffer in readings(sample("uncommitted"), fingerprint):
        check_steps(buffer, STACK, ids, updates)
        assert episodes(buffer)[SECOND + 3] == [SECOND + number for number in range(10, 14)]


def test_a_saved_index_gives_the_episodes_that_the_steps_have(sample):
    ids = np.delete(np.arange(samples.LONG), samples.LONG_DELETED)
    numbers = ids // samples.LONG_EPISODE
    is_last = (ids + 1) % samples.LONG_EPISODE == 0
    numbers[(numbers == 1) & (ids > samples.LONG_DELETED)] = numbers[-1] + 1
    with mmreplay.open(sample("indexed")) as buffer:
        table, found = buffer.episodes.table(), buffer.get(buffer.ids(), fields=[*KEYS[2:], "obs", "episode"])
    assert table["length"].tolist() == np.bincount(numbers).tolist()
    assert table["return"].tolist() == np.bincount(numbers, ids % 4).tolist()
    assert list(table["ending"]) == ["terminated", "cut", *["terminated"] * 25, "open", "terminated"]
    expected = {"obs": ids % 2, "reward": ids % 4, "next_obs": (ids + 1) % 2 ^ is_last, "episode": numbers}
    np.testing.assert_equal(found, expected | {"terminated": is_last, "truncated": ids < 0})


def test_codecs_for_single_fields_and_blocks_that_were_sealed_uncompressed(sample, fingerprint):
    grains = np.stack([samples.grain(t) for t in range(21)])
    for buffer in readings(sample("codecs"), fingerprint):
        batch = buffer.get(buffer.ids())
        np.testing.assert_equal(batch["obs"], dict.fromkeys(samples.GRAINY, grains[:-1]))
        np.testing.assert_equal(batch["next_obs"], dict.fromkeys(samples.GRAINY, grains[1:]))
        assert (batch["action"].T == range(20)).all() and batch["reward"].tolist() == list(range(20))


def test_a_field_for_which_lz4_was_named_is_still_compressed_where_auto_would_not(sample):
    options = {"capacity": 100, "compression": samples.CODECS, "exist_ok": True}
    with mmreplay.create(sample("codecs"), samples.GRAINY, samples.WIDE, **options) as buffer:
        for t in range(20, 40):
            obs, next_obs = (dict.fromkeys(samples.GRAINY, samples.grain(n)) for n in (t, t + 1))
            buffer.add(obs, np.full(64, t), t, next_obs, False, False)
    auto, packed = (
        sum(file.stat().st_size for file in buffer.path.glob(f"0/obs-*-{name}/c.*"))
        for name in ("auto", "packed")
    )
    assert packed < 0.6 * auto


def test_kept_video(sample):
    with mmreplay.open(sample("videos")) as buffer:
        obs = buffer.get(buffer.ids())["obs"]
        backwards = [buffer.get(id, fields=["obs/joined"])["obs"]["joined"] for id in buffer.ids()[::-1]]
    lossy = {kind: pictures(FRAMES, seed) for seed, kind in enumerate(samples.KINDS)}
    for name, frames in (lossy | {"mjpeg": SMALL, "joined": LARGE}).items():
        assert nearest(obs[name], frames) == list(range(FRAMES)), name
    np.testing.assert_array_equal(backwards[::-1], obs["joined"])
    np.testing.assert_array_equal(obs["ffv1"], SMALL[:FRAMES], strict=True)
    np.testing.assert_array_equal(obs["depth"], samples.DEPTH, strict=True)


def test_kept_images_and_planes_as_jpeg(sample):
    path, found = sample("images"), {}
    for name in ("swapped", "jpegxl", "planes"):
        with mmreplay.open(path / name) as buffer:
            found[name] = buffer.get(buffer.ids())
    for name in ("swapped", "jpegxl"):
        (frames,) = trees.leaves(found[name]["obs"])
        np.testing.assert_array_equal(frames, SMALL[:FRAMES], strict=True)
    for name in samples.PLANES:
        frames = np.stack([samples.planes(t)[name] for t in range(FRAMES + 1)])
        assert nearest(found["planes"]["obs"][name], frames) == list(range(FRAMES))
        assert nearest(found["planes"]["next_obs"][name], frames) == list(range(1, FRAMES + 1))


def check_copy(location, count, checkpoint=None):
    """The changes came after ten steps."""
    is_changed = count > 10
    ids = [id for id in range(count) if id != 9 or not is_changed]
    with mmreplay.open(location, checkpoint=checkpoint) as buffer:
        check_steps(buffer, STACK, ids, {8: {"reward": -8}} if is_changed else {})
        extras = buffer.get(ids)["extras"]
        assert nearest(extras.pop("camera"), SMALL) == [id % 14 for id in ids]
        if is_changed:
            np.testing.assert_equal(extras, {"latent": np.outer(np.equal(ids, 8), np.ones(5))})
            assert (buffer.capacity, buffer.priorities([2, 3]).tolist()) == (50, [1, 9.5])
            assert infos(buffer) == {1: {"task": "reach"}, 2: {"task": "reach"}}
        else:
            np.testing.assert_equal(extras, {"dropped": np.stack([samples.grain(0)] * 10)})
            assert (buffer.capacity, buffer.priorities([2, 3]).tolist(), infos(buffer)) == (40, [1, 1], {})


@pytest.mark.parametrize("name", ["source", "folder", "objects"])
def test_a_changed_and_encoded_store_its_mirrors_and_their_checkpoints(name, sample):
    path = sample("copies")
    with samples.bucket_in(path / "objects") as url:
        location = url if name == "objects" else path / name
        check_copy(location, 20)
        check_copy(location, 10, "before")
        check_copy(location, 14, "changed")


def test_its_checkpoints_restore(sample):
    path = sample("copies") / "source"
    for name, count in ("before", 10), ("changed", 14):
        with mmreplay.open(path, "a") as buffer:
            buffer.restore(name)
        check_copy(path, count)
    assert mmreplay.verify(path)["ok"]


def test_the_mirrors_know_their_source_from_one_that_has_diverged(sample):
    path = sample("copies")
    check_copy(path / "sent", 14)
    with mmreplay.open(path / "source", "a") as buffer:
        buffer.update([0], {"reward": [-1]})
    with samples.bucket_in(path / "objects") as url:
        for mirror in (path / "folder", url):
            mmreplay.sync(path / "source", mirror)
            with mmreplay.open(mirror) as buffer:
                assert buffer.get([0, 8, 19])["reward"].tolist() == [-1, -8, 19]
            with pytest.raises(FileExistsError):
                mmreplay.sync(path / "sent", mirror)
    assert json.loads((path / "objects/journal/mirror.json").read_text())["retired"] == []


@pytest.mark.parametrize("format", samples.EXPORTS)
def test_an_export_imports_again(format, sample, tmp_path):
    name, space = samples.EXPORTS[format]
    mmreplay.import_dataset(sample("exports") / name, tmp_path / "store")
    with mmreplay.open(tmp_path / "store") as buffer:
        batch, noted = buffer.get(buffer.ids()), infos(buffer)
        assert len(buffer) == 14 and buffer.observation_space == space
    for number in range(14):
        expected = dict(zip(KEYS, samples.exported_step(space, number), strict=True))
        if format in ("zarr", "lerobot") and number % EPISODE == EPISODE - 1:
            del expected["next_obs"]  # for which these layouts have no place
        np.testing.assert_equal(trees.take({key: batch[key] for key in expected}, number), expected)
    assert batch["extras"]["logp"].tolist() == list(range(0, -14, -1))
    assert format not in ("minari", "lerobot") or noted[1]["task"] == "reach"
