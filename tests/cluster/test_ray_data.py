"""Stores as Ray datasets and back, on a real cluster of two nodes."""

import json
import threading

import boto3
import numpy as np
import pyarrow
import pytest
import ray
from gymnasium import spaces
from moto.server import DomainDispatcherApplication, create_backend_app
from ray_nodes import ray_nodes
from werkzeug.serving import make_server

import mmreplay
from mmreplay.errors import CorruptError, DatasetError, SchemaError, StoreExistsError
from mmreplay.ray import read_episodes, read_steps, write_dataset
from mmreplay.schema import trees

pytestmark = pytest.mark.usefixtures("no_syncs", "cluster")
OBS = spaces.Dict(
    {
        "grid": spaces.Box(0, 255, (2, 3), np.uint8),
        "pair": spaces.Tuple([spaces.Box(0, 1, (3,), bool), spaces.Box(-9, 9, (1,), np.float16)]),
        "word": spaces.Text(6, min_length=0),
    }
)
EXTRAS = {"serial": spaces.Box(0, 2**64 - 1, (), np.uint64)}
VALUES = ("obs", "action", "reward", "next_obs", "terminated", "truncated", "is_last", "has_next_obs")
FEW = {"override_num_blocks": 3}


@pytest.fixture(scope="module")
def cluster():
    with ray_nodes(num_cpus=1):
        ray.data.DataContext.get_current().enable_progress_bars = False
        yield


def observation(rng):
    return {
        "grid": rng.integers(0, 256, (2, 3), np.uint8),
        "pair": (rng.random(3) < 0.5, rng.random(1).astype(np.float16)),
        "word": ["", "a\0", "é漢", "sixsix"][rng.integers(4)],
    }


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """Two writers of three interleaved streams each, with every kind of ending and lost starts."""
    path, rng = tmp_path_factory.mktemp("data") / "store", np.random.default_rng(0)
    with (
        mmreplay.create(path, OBS, spaces.Discrete(5), extras=EXTRAS, writers=2, capacity=200) as one,
        mmreplay.open(path, "a") as other,
    ):
        one.info = {"task": "nested"}
        current = {}
        for serial in range(300):
            buffer, stream = (one, other)[serial % 2], int(rng.integers(3))
            obs, next_obs = current.pop((serial % 2, stream), None) or observation(rng), observation(rng)
            ending = int(rng.integers(30))
            step = buffer.add(
                *(obs, serial % 5, rng.random(), None if ending in (2, 5) else next_obs),
                *(ending in (0, 6), ending == 1),
                is_last=ending < 4,
                extras={"serial": serial},
                stream=stream,
            )
            if ending == 4:
                buffer.end_episode(stream)
            elif ending > 4:
                current[serial % 2, stream] = next_obs
            if serial % 7 == 0:
                buffer.set_episode_info(int(buffer.get(step, fields=["episode"])["episode"]), {"n": [serial]})
    return path


def flat(buffer, ids, fields):
    return {trees.name(path): values for path, values in trees.items(buffer.get(ids, fields=fields))}


def assert_same(got, expected):
    assert got.keys() == expected.keys()
    for name, values in expected.items():
        assert (got[name].dtype, got[name].shape) == (values.dtype, values.shape), name
        assert got[name].tolist() == values.tolist(), name


def episodes_of(path, keeps=lambda serial: True):
    """The slow twin: each unbroken run of kept steps, with its info, by its first serial number."""
    runs = {}
    with mmreplay.open(path) as buffer:
        for episode in buffer.episodes:
            run = None
            for step in episode.ids:
                row = {
                    k: v[0].tolist() if v.dtype != object else v[0]
                    for k, v in flat(buffer, [step], (*VALUES, "extras", "t")).items()
                }
                t = row.pop("t")
                if not keeps(row["extras/serial"]):
                    run = None
                    continue
                if run is None:
                    run = runs[row["extras/serial"]] = [episode.info | ({"has_start": False} if t else {})]
                run.append(row)
    return runs


def test_steps_are_the_live_ones_with_their_dtypes_and_shapes(store):
    batches = list(read_steps(store, **FEW).iter_batches(batch_size=None))
    got = {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}
    assert len(batches) == 3
    got = {name: values[np.argsort(got["id"])] for name, values in got.items()}
    with mmreplay.open(store) as buffer:
        infos = {episode.id: episode.info for episode in buffer.episodes}
        assert list(map(json.loads, got.pop("episode_info"))) == [infos[e] for e in got["episode"]]
        assert_same(got, flat(buffer, buffer.ids(), (*VALUES, "extras", "id", "stream", "episode", "t")))
    assert len(got["id"]) == 200


def test_an_episode_is_one_row_however_the_streams_were_interleaved(store):
    rows = {row["episode"]: row for row in read_episodes(store, **FEW).take_all()}
    with mmreplay.open(store) as buffer:
        assert sorted(rows) == [episode.id for episode in buffer.episodes]
        for episode in buffer.episodes:
            row, expected = rows[episode.id], flat(buffer, episode.ids, (*VALUES, "extras", "id", "t"))
            assert (row["length"], json.loads(row["episode_info"])) == (len(episode), episode.info)
            for name in ("obs/word", "next_obs/word"):
                row[name] = np.array(list(row[name]), object)
            assert_same({name: row[name] for name in expected}, expected)


def test_fields_choose_the_columns(store):
    row = read_steps(store, fields=["obs/pair", "t"], **FEW).take(1)[0]
    assert set(row) == {"obs/pair/0", "obs/pair/1", "t"}
    for fields, message in ((["rewards"], "no field 'rewards'"), ([], "at least one")):
        with pytest.raises(SchemaError, match=message):
            read_episodes(store, fields=fields)


@pytest.mark.parametrize("read", [read_steps, read_episodes])
def test_a_mapped_and_shuffled_dataset_comes_back_as_it_was(store, tmp_path, read):
    dataset = read(store, **FEW).map(lambda row: {**row}).random_shuffle(seed=0)
    result = write_dataset(dataset, tmp_path / "new", like=store)
    expected = episodes_of(store)
    assert episodes_of(tmp_path / "new") == expected
    assert (result["steps"], result["episodes"]) == (200, len(expected))
    with mmreplay.open(tmp_path / "new") as buffer:
        assert (buffer.observation_space, buffer.extras, dict(buffer.info)) == (
            OBS,
            EXTRAS,
            {"task": "nested"},
        )


@pytest.mark.parametrize("read", [read_steps, read_episodes])
def test_a_new_column_becomes_an_extra(store, tmp_path, read):
    dataset = read(store, **FEW).map(lambda row: {**row, "advantage": row["reward"] * 2, "label": "good"})
    write_dataset(dataset, tmp_path / "new", like=store)
    with mmreplay.open(tmp_path / "new") as buffer:
        got = buffer.get(buffer.ids())
    assert set(got["extras"]) == {"serial", "advantage", "label"} and set(got["extras"]["label"]) == {"good"}
    assert got["extras"]["advantage"].tolist() == (got["reward"] * 2).tolist()


@pytest.mark.parametrize("read", [read_steps, read_episodes])
def test_damage_is_not_passed_on(make, fill, tmp_path, read):
    with make() as buffer:
        fill(buffer, 20, 5)
    with (buffer.path / "0/action/c.0").open("r+b") as file:
        file.write(b"\x02")
    with pytest.raises(CorruptError, match="0/action/c.0 fails its checksums"):
        write_dataset(read(buffer.path, override_num_blocks=1), tmp_path / "new")
    assert not (tmp_path / "new").exists()


def test_a_gap_cuts_and_spaces_follow_from_the_columns(store, tmp_path):
    dataset = read_steps(store, **FEW).filter(lambda row: row["extras/serial"] % 5)
    write_dataset(dataset.repartition(7, shuffle=True), tmp_path / "new")
    assert episodes_of(tmp_path / "new") == episodes_of(store, lambda serial: serial % 5)
    with mmreplay.open(tmp_path / "new") as buffer:
        assert buffer.observation_space["pair"][1].dtype == np.float16
        assert buffer.observation_space["word"].max_length == 6


def steps(episode, t, **others):
    zeros = np.zeros(len(t), bool)
    row = {"episode": episode, "t": t, "obs": np.zeros(len(t)), "terminated": zeros, "truncated": zeros}
    return ray.data.from_arrow(pyarrow.table({k: v for k, v in (row | others).items() if v is not None}))


def test_a_text_space_from_the_columns_fits_the_final_observation(tmp_path):
    row = {"episode": 0, "t": 0, "obs": "a", "next_obs": "the end", "terminated": True, "truncated": False}
    write_dataset(ray.data.from_items([row]), tmp_path / "out")
    with mmreplay.open(tmp_path / "out") as buffer:
        assert buffer.get([0])["next_obs"].tolist() == ["the end"]
        assert "the end" in buffer.observation_space


def test_a_gap_cuts_even_where_the_observations_agree(tmp_path):
    result = write_dataset(steps(["b", "a", "a", "a", "b"], [5, 3, 1, 0, 4]), tmp_path / "new")
    with mmreplay.open(tmp_path / "new") as buffer:
        assert [len(episode) for episode in buffer.episodes] == [2, 1, 2]
        known = buffer.get(buffer.ids(), fields=["has_next_obs"])["has_next_obs"]
        assert known.tolist() == [True, False, False, True, False]
    assert any("took next_obs" in note for note in result["notes"])


@pytest.mark.parametrize(
    ("columns", "options", "error", "message"),
    [
        ({"t": [1, 1]}, {}, DatasetError, "episode 0 has two steps with t 1"),
        ({"terminated": None}, {}, DatasetError, "lacks 'terminated'"),
        ({"obs": [1.0, None]}, {}, DatasetError, "obs has missing values"),
        ({"when": np.zeros(2, "M8[s]")}, {}, DatasetError, "when must hold numbers or text"),
        ({"length": [1, 2], "extras/length": [3, 4]}, {}, DatasetError, "both length and extras/length"),
        ({"obs": [[1], [1, 2]]}, {}, DatasetError, "differ in shape"),
        ({"obs": [1, 300]}, {"observation_space": spaces.Box(0, 255, (), np.uint8)}, SchemaError, "300"),
        ({}, {"action_space": spaces.Discrete(2)}, DatasetError, "need the columns 'action'"),
    ],
)
def test_a_dataset_that_does_not_fit_leaves_nothing(tmp_path, columns, options, error, message):
    with pytest.raises(error, match=message):
        write_dataset(steps(**{"episode": [0, 0], "t": [0, 1]} | columns), tmp_path / "new", **options)
    assert not list(tmp_path.iterdir())


def test_nothing_is_overwritten_and_no_empty_store_is_made(store, make, tmp_path):
    with pytest.raises(StoreExistsError):
        write_dataset(read_steps(store), store)
    empty = make().path
    assert read_episodes(empty).take_all() == []
    with pytest.raises(DatasetError, match="holds no step"):
        write_dataset(read_steps(empty), tmp_path / "new")


def test_a_dataset_has_the_steps_of_its_call_or_says_why_not(tmp_path):
    def add(first, end):
        obs = np.arange(first, end)
        buffer.extend(obs, None, obs, obs + 1, obs < 0, obs < 0)

    with mmreplay.create(tmp_path / "s", spaces.Discrete(99), None, capacity=20) as buffer:
        add(0, 10)
        buffer.checkpoint("ten")
        early, episodes = (read(buffer.path, override_num_blocks=1) for read in (read_steps, read_episodes))
        add(10, 15)
        assert [row["obs"] for row in early.take_all()] == list(range(10))
        late = read_steps(buffer.path, override_num_blocks=1)
        add(15, 25)
        with pytest.raises(DatasetError, match="evicted after the dataset was made"):
            episodes.take_all()
        assert len(read_steps(buffer.path, checkpoint="ten", **FEW).take_all()) == 10
        buffer.restore("ten")
        add(50, 55)
        with pytest.raises(DatasetError, match="was restored"):
            late.take_all()


def test_a_dataset_follows_changes_before_its_call_and_never_passes_over_later_ones(make, fill):
    buffer = make()
    ids = fill(buffer, 12, 6)
    buffer.add_extras({"value": spaces.Box(0, 9, (2,))})
    early = read_steps(buffer.path, override_num_blocks=1)
    buffer.drop_extras(["value"]), buffer.add_extras({"value": spaces.Box(0, 9, ())})
    buffer.update(ids[4:6], {"reward": [-4, -5], "extras": {"value": [1, 2]}})
    buffer.delete(ids[[3, 11]])
    with pytest.raises(DatasetError, match="changed or replaced"):
        early.take_all()
    rows = sorted(read_episodes(buffer.path, **FEW).take_all(), key=lambda row: row["id"][0])
    assert [row["reward"].tolist() for row in rows] == [[0, 1, 2], [-4, -5], [6, 7, 8, 9, 10]]
    assert rows[1]["extras/value"].tolist() == [1, 2]
    late = read_steps(buffer.path, override_num_blocks=1)
    buffer.delete([7])
    with pytest.raises(DatasetError, match="deleted or evicted"):
        late.take_all()


def test_atari_is_read_from_s3_in_bounded_blocks_and_written_back(atari_play, tmp_path, monkeypatch):
    observation_space, action_space, played = atari_play
    with mmreplay.create(tmp_path / "s", observation_space, action_space) as buffer:
        for step in played:
            buffer.add(*step)
    http = make_server("127.0.0.1", 0, DomainDispatcherApplication(create_backend_app), threaded=True)
    thread = threading.Thread(target=http.serve_forever)
    thread.start()
    try:
        settings = {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{http.port}"}
        monkeypatch.setenv(*next(iter(settings.items())))
        monkeypatch.setattr(ray.data.DataContext.get_current(), "target_max_block_size", 8 << 20)
        boto3.client("s3").create_bucket(Bucket="data")
        mmreplay.sync(tmp_path / "s", "s3://data/s")
        dataset = read_steps(
            "s3://data/s", override_num_blocks=1, runtime_env={"env_vars": settings}
        ).materialize()
        sizes = [block.nbytes for block in ray.get(dataset.to_arrow_refs())]
        assert max(sizes) <= 16 << 20 < sum(sizes) / 2
        write_dataset(dataset.randomize_block_order(seed=1), tmp_path / "new", like="s3://data/s")
    finally:
        http.shutdown()
        thread.join()
    with mmreplay.open(tmp_path / "new") as buffer:
        got = buffer.get(buffer.ids())
        for key, values in zip(VALUES, zip(*played, strict=True), strict=False):
            assert np.array_equal(got[key], values), key
        assert len(buffer.episodes) == 3


def test_the_example_in_the_manual(store, tmp_path):
    good = read_episodes(store, **FEW).filter(lambda episode: episode["reward"].sum() > 3)
    clipped = good.map(lambda episode: {**episode, "reward": episode["reward"].clip(0, 0.5)})
    write_dataset(clipped, tmp_path / "good", like=store)
    with mmreplay.open(store) as old, mmreplay.open(tmp_path / "good") as new:
        rewards = [old.get(episode.ids)["reward"] for episode in old.episodes]
        expected = np.concatenate([values.clip(0, 0.5) for values in rewards if values.sum() > 3])
        assert np.array_equal(new.get(new.ids())["reward"], expected)
