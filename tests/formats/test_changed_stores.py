"""Copies and exports of views, and of stores whose steps were deleted or updated."""

import numpy as np
import pytest
from gymnasium import spaces
from played import NUMBER, assert_same, named, play

import mmreplay

PAIR = spaces.Box(-9, 9, (2,), np.float32)
FIELDS = (
    "obs",
    "action",
    "reward",
    "next_obs",
    "extras",
    "terminated",
    "truncated",
    "is_last",
    "has_next_obs",
)
WAYS = ["copy", "npz", "parquet", "zarr", "d4rl", "minari"]


def through(way, source, folder):
    if way == "copy":
        return mmreplay.copy(source, folder / "new"), folder / "new"
    report = mmreplay.export(source, folder / "file", format=way)
    mmreplay.import_dataset(folder / "file", folder / "new")
    return report, folder / "new"


def assert_holds(path, buffer, episodes):
    """`episodes` has the ids of each."""
    with mmreplay.open(path) as new:
        assert [len(episode) for episode in new.episodes] == list(map(len, episodes))
        wanted = buffer.get(np.concatenate(episodes), fields=FIELDS)
        assert_same(named(new.get(new.ids(), fields=FIELDS)), named(wanted))


@pytest.fixture
def buffer(make):
    """Two streams take turns, so episode 0 has the even ids below 20. A reward is its step's id."""
    buffer = make(PAIR, PAIR, extras={"cost": NUMBER})
    for turn, t, stream in np.ndindex(2, 10, 2):
        obs, step = np.array([2 * turn + stream, t]), buffer.total_added
        buffer.add(obs, -obs, step, obs + [0, 1], t == 9, False, extras={"cost": t}, stream=stream)
    buffer.set_episode_info(1, {"task": "lift"})
    return buffer


@pytest.mark.parametrize("is_closed", [False, True])
@pytest.mark.parametrize("way", WAYS)
def test_exactly_the_live_steps_come_with_their_newest_values(buffer, tmp_path, way, is_closed):
    buffer.add_extras({"value": PAIR})
    buffer.update(
        [1, 13, 30], {"reward": [-1, -2, -3], "extras": {"value": np.ones((3, 2)), "cost": [7] * 3}}
    )
    buffer.delete([0, 2, 9, 11, 38, *range(21, 40, 2)])
    path = buffer.path
    buffer.close() if is_closed else buffer.flush()
    report, new = through(way, path, tmp_path)
    assert (report["steps"], report["episodes"]) == (25, 4)
    with mmreplay.open(path) as old, mmreplay.open(new) as made:
        assert_holds(new, old, [np.r_[4:20:2], np.r_[1:9:2], np.r_[20:38:2], np.r_[13:20:2]])
        assert made.get([8, 21])["reward"].tolist() == [-1, -2]
        assert made.get(made.ids())["extras"]["value"].sum() == 6
        assert made.episodes.table()["ending"].tolist() == ["terminated", "cut", "cut", "terminated"]
        if way == "copy":
            late = {"has_start": False}
            assert [each.info for each in made.episodes] == [
                late,
                {"task": "lift"},
                {},
                {"task": "lift"} | late,
            ]


@pytest.mark.parametrize("way", WAYS)
def test_a_view_gives_its_steps_and_stays_open(buffer, tmp_path, way):
    buffer.update([35], {"reward": [-1]})
    view = buffer.select(streams=[1]).select(newest=13)
    _, new = through(way, view, tmp_path)
    assert_holds(new, buffer, [np.r_[15:20:2], np.r_[21:40:2]])
    assert len(view) == 13 and buffer.add([0, 0], [0, 0], 0, None, True, False, extras={"cost": 0}) == 40


def test_views_and_paths_merge_with_what_their_writer_has_not_committed(make, tmp_path):
    first, second = (make(PAIR, PAIR, extras={"cost": NUMBER}, flush_seconds=1000) for _ in range(2))
    play(first, 80), play(second, 10, seed=1)
    part = first.split(0.5)[1]
    first.set_episode_info(part.episodes[0].id, {"new": True})
    first.update_priorities(part.episodes[0].ids[:1], [77])
    report = mmreplay.copy([part, second.path, second], tmp_path / "new")
    assert report["steps"] == len(part) + 20
    with mmreplay.open(tmp_path / "new") as new:
        assert (new.episodes[0].info, new.priorities(0)) == ({"new": True}, 77)
    with pytest.raises(mmreplay.SchemaError, match="there is no episode"):
        mmreplay.copy(part, tmp_path / "other", episodes=[first.split(0.5)[0].episodes[0].id])


def test_an_empty_view_is_refused(buffer, tmp_path):
    with pytest.raises(mmreplay.NotEnoughData):
        mmreplay.copy(buffer.select(streams=[5]), tmp_path / "new")
    with pytest.raises(mmreplay.DatasetError, match="holds no step"):
        mmreplay.export(buffer.select(streams=[5]), tmp_path / "new", format="npz")


def test_steps_that_are_deleted_meanwhile_stop_it(buffer, tmp_path, monkeypatch):
    monkeypatch.setattr("mmreplay.formats.reading.PIECE_BYTES", 1)
    with pytest.raises(mmreplay.DatasetError, match="evicted or deleted"):
        mmreplay.copy(buffer, tmp_path / "new", progress=lambda done, total: buffer.delete([31]))
    assert not (tmp_path / "new").exists()
