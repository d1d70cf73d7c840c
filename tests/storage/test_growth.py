"""Cost follows the job, at shapes of work far from the usual ones. These count work, and time nothing."""

import json

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete

import mmreplay
from mmreplay.buffer import engine_of
from mmreplay.kernels.reading import gatherer

VECTOR = Box(-np.inf, np.inf, (1,))


def add_episodes(buffer, count, stream=0):
    t = np.arange(5 * count)
    obs = (t + t // 5).astype(np.float32)[:, None]
    return buffer.get(
        buffer.extend(obs, t % 2, t, obs + 1, t % 5 == 4, t < 0, stream=stream)[::5], fields="episode"
    )["episode"]


def test_the_infos_of_evicted_episodes_go_but_not_that_of_a_stalled_one(tmp_path):
    with mmreplay.create(tmp_path, VECTOR, Discrete(2), capacity=100, flush_seconds=None) as buffer:
        buffer.add([0], 0, 0, [1], False, False, stream=1)
        buffer.set_episode_info(0, "stalled")
        for _ in range(30):
            for episode in add_episodes(buffer, 20):
                buffer.set_episode_info(episode, f"{episode:>1000}")
            buffer.flush()
            assert len(engine_of(buffer).saved_episode_infos()) < 200
        buffer.add([1], 0, 0, [2], False, False, stream=1)
    with mmreplay.open(tmp_path) as buffer:
        infos = {episode.id: episode.info for episode in buffer.episodes}
        assert infos == {0: "stalled"} | {episode: f"{episode:>1000}" for episode in range(581, 601)}


def test_a_closed_store_takes_no_room_for_rows_that_it_lacks(tmp_path):
    space, used = Box(-1, 1, (512,)), []
    for _ in range(2):
        with mmreplay.create(tmp_path, space, None, exist_ok=True) as buffer:
            buffer.add(np.ones(512), None, 1, -np.ones(512), True, False)
        used.append(sum(path.stat().st_blocks * 512 for path in tmp_path.rglob("*") if path.is_file()))
    assert max(used) < 1e6 and mmreplay.verify(tmp_path)["ok"]
    with mmreplay.open(tmp_path) as buffer:
        assert (buffer.get([0, 1])["next_obs"] == -1).all()


def test_mapping_a_file_repeats_the_work_of_a_few_fields_only(tmp_path, monkeypatch):
    space, t = Dict({f"k{number}": VECTOR for number in range(70)}), np.arange(9.0)[:, None]
    obs, next_obs = ({key: t + shift + 100 * int(key[1:]) for key in space} for shift in (0, 1))
    counts, run_job = [], gatherer.run_job
    monkeypatch.setattr(gatherer, "run_job", lambda *given: counts.append(given[3]) or run_job(*given))
    with mmreplay.create(tmp_path, space, None, capacity=9) as buffer:
        batch = buffer.get(buffer.extend(obs, None, t[:, 0], next_obs, t[:, 0] < 0, t[:, 0] < 0))
    np.testing.assert_equal((batch["obs"], batch["next_obs"]), (obs, next_obs))
    assert sum(counts) > 140 and max(counts) <= 32


@pytest.mark.parametrize(("keys", "size", "capacity", "writers"), [(100, 2, 2048, 64), (1, 4096, 10**8, 1)])
def test_a_store_is_laid_out_in_files_that_can_all_be_mapped(keys, size, capacity, writers):
    from mmreplay.buffer.opening import schema_of
    from mmreplay.layout import planning, revising

    schema = schema_of(Dict({str(key): Box(0, 1, (size,)) for key in range(keys)}), None, None, None)
    usual = planning.plan(schema, capacity, None, "auto")
    files = [
        writers * sum(capacity // column.rows + 1 for column in layout.columns)
        for layout in (usual, revising.with_few_files(usual, capacity, writers))
    ]
    assert files[0] > 48_000 and files[1] <= 32_000


@pytest.mark.parametrize("compression", ["lz4", "none"])
def test_many_streams_share_their_frames_and_keep_them_through_eviction(tmp_path, compression):
    streams, turns, space = 100, 60, Box(0, 255, (4, 16, 16), np.uint8)
    frames = np.random.default_rng(0).integers(0, 256, (streams, turns + 4, 16, 16), np.uint8)
    no, options = np.zeros(streams, bool), {"capacity": 1500, "compression": compression}

    def check(buffer):
        turn, stream = np.divmod(buffer.ids(), streams)
        stacks = frames[stream[:, None], turn[:, None] + np.arange(4)]
        np.testing.assert_array_equal(buffer.get(buffer.ids())["obs"], stacks)

    with mmreplay.create(tmp_path, space, None, **options) as buffer:
        for t in range(turns):
            buffer.add_vector(frames[:, t : t + 4], None, no, frames[:, t + 1 : t + 5], no, no)
            if t % 7 == 0:
                buffer.flush()
                check(buffer)
    rows = json.loads((tmp_path / "0/obs/zarr.json").read_text())["attributes"]["end"]
    assert rows < 1.4 * streams * (turns + 4)
    assert json.loads((tmp_path / "zarr.json").read_text())["attributes"]["mmreplay"]["features"] == ["reach"]
    with mmreplay.open(tmp_path, "a") as buffer:
        for first in range(5000, 5900, 130):  # another writer must know how far the steps reach
            buffer.trim(first)
            check(buffer)
    assert mmreplay.verify(tmp_path)["ok"]
