"""Minari writes the datasets, and its own reading of them is the reference."""

import io
import json
import shutil

import numpy as np
import pytest
from gymnasium import spaces

from mmreplay.errors import DatasetError
from mmreplay.formats import reading
from mmreplay.formats.readers import minari as importer
from mmreplay.schema import trees

h5py = pytest.importorskip("h5py")
minari = pytest.importorskip("minari")
Image = pytest.importorskip("PIL.Image")
pytest.importorskip("pyarrow")

STORAGES = ["hdf5", "arrow", "parquet"]
VECTOR = spaces.Box(-1, 1, (3,), np.float32)
NESTED = spaces.Dict(
    camera=spaces.Box(0, 255, (32, 40, 3), np.uint8),
    stack=spaces.Box(0, 255, (2, 32, 32), np.uint8),
    mission=spaces.Text(9, charset="abé界"),
    parts=spaces.Tuple(
        [spaces.Discrete(5, start=-2), spaces.Dict(bits=spaces.MultiBinary(3), pose=spaces.Box(0, 1, (2, 2)))]
    ),
)
NESTED_ACTION = spaces.Tuple([spaces.MultiDiscrete([3, 4]), spaces.Text(4)])


def draw(space, rows):
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return trees.map(lambda leaf: draw(leaf, rows), space)
    values = [space.sample() for _ in range(rows)]
    return values if isinstance(space, spaces.Text) else np.array(values)


def episode(steps, obs=VECTOR, action=VECTOR, **changes):
    obs.seed(steps), action.seed(steps + 1)
    fields = {
        "observations": draw(obs, steps + 1),
        "actions": draw(action, steps),
        "rewards": np.arange(steps) / 3,
        "terminations": np.arange(steps) == (steps - 1 if steps % 2 else -1),
        "truncations": np.arange(steps) == (-1 if steps % 2 else steps - 1),
        "infos": {},
    }
    return minari.data_collector.EpisodeBuffer(**fields | changes)


@pytest.fixture
def written(tmp_path):
    def written(episodes, storage="hdf5", obs=VECTOR, action=VECTOR, **options):
        folder = tmp_path / "set-v0"
        folder.mkdir()
        made = minari.dataset.minari_storage.MinariStorage.new(
            folder / "data", obs, action, data_format=storage, **options
        )
        made.update_metadata({"dataset_id": "set-v0", "minari_version": "0.5.3"})
        made.update_episodes(episodes)
        return folder

    return written


def edit_metadata(folder, **changes):
    path = folder / "data/metadata.json"
    metadata = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in metadata.items() if value is not None}))


def same(got, expected):
    assert trees.map(lambda _: 0, got) == trees.map(lambda _: 0, expected)
    trees.map(np.testing.assert_array_equal, got, expected)


def assert_holds(buffer, episodes):
    for stored, expected in zip(buffer.episodes, episodes, strict=True):
        batch = buffer.get(stored.ids)
        same(batch["obs"], trees.map(lambda rows: rows[:-1], expected.observations))
        same(batch["next_obs"], trees.map(lambda rows: rows[1:], expected.observations))
        same(batch["action"], expected.actions)
        same(batch["reward"], expected.rewards)
        same((batch["terminated"], batch["truncated"]), (expected.terminations, expected.truncations))


def test_the_real_dataset_imports_as_minari_reads_it(real_data, imported):
    folder = real_data / "minari/D4RL/door/human-v2"
    report, buffer = imported(folder, format="minari")
    assert (report["steps"], report["episodes"], report["notes"]) == (6729, 25, [])
    dataset = minari.MinariDataset(folder / "data")
    assert_holds(buffer, dataset)
    assert (buffer.observation_space, buffer.action_space) == (
        dataset.observation_space,
        dataset.action_space,
    )
    assert buffer.episodes.table()["return"].sum() == pytest.approx(20070.3308, abs=1e-4)
    assert buffer.reward_space.dtype == np.float64
    assert buffer.info["minari"] == json.loads((folder / "data/metadata.json").read_text())
    stored, (attributes,) = buffer.episodes[10], dataset.storage.get_episode_metadata([10])
    assert stored.info == reading.as_json(attributes)
    extras, success = buffer.get(stored.ids)["extras"], dataset[10].infos["success"]
    same(extras, {"infos": {"success": success[:-1]}, "next_infos": {"success": success[1:]}})


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("jpeg", [True, False])
def test_nested_spaces_text_and_images_import_as_minari_reads_them(
    written, imported, monkeypatch, storage, jpeg
):
    monkeypatch.setattr(reading, "PIECE_BYTES", 25_000)
    episodes = [episode(steps, NESTED, NESTED_ACTION, seed=2**63 + steps) for steps in (7, 1, 4)]
    folder = written(episodes, storage, NESTED, NESTED_ACTION, jpeg_encoding=jpeg)
    expected = list(minari.MinariDataset(folder / "data"))
    edit_metadata(folder, jpeg_encoding=not jpeg)  # the flag is not to be trusted
    _, buffer = imported(folder, format="minari")
    assert_holds(buffer, expected)
    assert (buffer.observation_space, buffer.action_space) == (NESTED, NESTED_ACTION)
    assert [stored.info["seed"] for stored in buffer.episodes] == [2**63 + 7, 2**63 + 1, 2**63 + 4]


@pytest.mark.parametrize("storage", STORAGES)
def test_each_natural_path_is_recognised_and_episodes_come_by_number(written, imported, storage):
    episodes = [episode(steps) for steps in range(1, 13)]
    folder = written(episodes, storage)
    for path in (folder, folder / "data", folder / "data/metadata.json", *folder.glob("data/*.hdf5")):
        assert importer.matches(path)
        assert_holds(imported(path, format="minari")[1], episodes)
    assert importer.matches(folder.parent)  # as Minari's root


@pytest.mark.parametrize("storage", STORAGES)
def test_infos_become_extras_unless_they_differ_between_episodes(written, imported, monkeypatch, storage):
    monkeypatch.setattr(reading, "PIECE_BYTES", 128)

    def infos(steps):
        rows = np.arange(steps + 1)
        kept = {"level": rows * 1.5, "arm": {"pose": np.arange(4 * len(rows)).reshape(-1, 2, 2)}}
        kept["said"] = ["é" * int(row) for row in rows]
        return kept | {"wide": np.zeros((steps + 1, steps)), f"only{steps}": rows}

    report, buffer = imported(written([episode(n, infos=infos(n)) for n in (2, 5)], storage), format="minari")
    expected = {key: infos(5)[key] for key in ("level", "arm", "said")}
    extras = buffer.get(buffer.episodes[1].ids)["extras"]
    same(extras["infos"], trees.map(lambda rows: rows[:-1], expected))
    same(extras["next_infos"], trees.map(lambda rows: rows[1:], expected))
    skipped = sorted(note.split(":")[0] for note in report["notes"])
    assert skipped == ["skipped infos/only2", "skipped infos/only5", "skipped infos/wide"]


@pytest.mark.parametrize("storage", STORAGES[1:])
def test_arrow_infos_with_holes_or_ragged_rows_are_skipped(written, imported, storage):
    infos = {"hole": [1.0, None, 2.0], "ragged": [[1], [2, 3], []], "lists": [[1, 2], [3, 4], [5, 6]]}
    report, buffer = imported(written([episode(2, infos=infos)], storage), format="minari")
    same(buffer.get([0, 1])["extras"]["next_infos"], {"lists": np.array([[3, 4], [5, 6]])})
    assert len(report["notes"]) == 2


def test_infos_with_a_row_for_each_step_have_no_next(written, imported):
    _, buffer = imported(written([episode(3, infos={"cost": np.arange(3)})]), format="minari")
    same(buffer.get([0, 1, 2])["extras"], {"infos": {"cost": np.arange(3)}})


@pytest.mark.parametrize("storage", STORAGES[1:])
def test_an_episode_of_several_record_batches_stays_one(written, imported, monkeypatch, storage):
    monkeypatch.setattr(reading, "PIECE_BYTES", 400_000)
    steps, rng = 40_000, np.random.default_rng(0)
    obs, ends = rng.random((steps + 1, 3), np.float32), np.arange(steps) == steps - 1
    long = episode(
        1, observations=obs, actions=-obs[1:], rewards=rng.random(steps), terminations=ends, truncations=ends
    )
    assert_holds(imported(written([long], storage), format="minari")[1], [long])


@pytest.mark.parametrize("storage", STORAGES)
def test_a_missing_final_observation_is_not_made_up(written, imported, storage):
    short = episode(4, observations=draw(VECTOR, 4))
    report, buffer = imported(written([short, episode(2)], storage), format="minari")
    batch = buffer.get(buffer.ids(), fields=("obs", "next_obs", "has_next_obs"))
    assert batch["has_next_obs"].tolist() == [True, True, True, False, True, True]
    same((batch["obs"][:4], batch["next_obs"][:3]), (short.observations, short.observations[1:]))
    assert "1 episode lacks its final observation" in report["notes"][0]


def test_stored_dtypes_are_kept_and_widened_across_episodes(written, imported):
    episodes = [episode(2, rewards=np.array([0, 1])), episode(3, actions=np.full((3, 3), 0.1))]
    report, buffer = imported(written(episodes), format="minari")
    assert_holds(buffer, episodes)
    assert buffer.action_space == spaces.Box(-1, 1, (3,), np.float64)
    assert "float64" in report["notes"][0]


def test_the_group_is_the_episode_whatever_its_flags(written, imported):
    episodes = [episode(3, terminations=np.array([True, False, False])), episode(2)]
    assert_holds(imported(written(episodes), format="minari")[1], episodes)


def test_small_jpegs_of_equal_length_are_decoded(written, imported):
    space, data = spaces.Box(0, 255, (7, 7, 3), np.uint8), io.BytesIO()
    Image.fromarray(draw(space, 1)[0]).save(data, "JPEG")
    folder = written([episode(2, space)], obs=space)
    with h5py.File(folder / "data/main_data.hdf5", "a") as file:
        del file["episode_0/observations"]
        file["episode_0/observations"] = np.tile(np.frombuffer(data.getvalue(), np.uint8), (3, 1))
    same(imported(folder, format="minari")[1].get(1)["next_obs"], np.asarray(Image.open(data)))


@pytest.mark.parametrize("has_spaces", [True, False])
def test_old_files_have_their_metadata_in_attributes(written, imported, has_spaces):
    space = spaces.Tuple([VECTOR, VECTOR])
    episodes = [episode(3, space), episode(2, space)]
    folder = written(episodes, obs=space)
    if not has_spaces:
        edit_metadata(folder, observation_space=None, env_spec='{"entry_point": "never:imported"}')
    metadata = json.loads((folder / "data/metadata.json").read_text())
    (folder / "data/metadata.json").unlink()
    with h5py.File(folder / "data/main_data.hdf5", "a") as file:
        file.attrs.update(metadata)
    report, buffer = imported(folder, format="minari")
    assert_holds(buffer, episodes)
    assert buffer.info["minari"] == metadata
    assert (buffer.observation_space == space) == has_spaces == (not report["notes"])


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("number", [1, 2])
def test_a_missing_episode_is_an_error(written, imported, storage, number):
    folder = written([episode(steps) for steps in (2, 3, 4)], storage)
    if storage == "hdf5":
        with h5py.File(folder / "data/main_data.hdf5", "a") as file:
            del file[f"episode_{number}"]
    else:
        shutil.rmtree(folder / f"data/{number}")
    with pytest.raises(DatasetError, match=f"episode {number} is missing"):
        imported(folder, format="minari")


@pytest.mark.parametrize("storage", STORAGES)
def test_a_short_file_is_an_error(written, imported, storage):
    folder = written([episode(5)], storage)
    (file,) = folder.rglob(f"*.{storage}")
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(DatasetError, match=r"cannot be read|0/part-0\.\w+ is damaged"):
        imported(folder, format="minari")


@pytest.mark.parametrize(
    ("space", "message"),
    [
        ({"type": "Box", "dtype": "uint8", "shape": [10**6, 10**6], "low": 0, "high": 1}, "declares"),
        ({"type": "Box", "dtype": "float32", "shape": [4], "low": 0, "high": 1}, r"its space has \(4,\)"),
        ({"type": "Dict", "subspaces": {"a": {"type": "Discrete", "n": 2}}}, "lack 'a'"),
        ({"type": "Graph"}, "Graph"),
        ({"type": "Box"}, "observation_space in data/metadata.json lacks shape"),
        ({"type": "Discrete", "n": 2.5}, "n in observation_space in data/metadata.json must be a whole"),
        ({"type": "Discrete", "n": 0}, "observation_space in data/metadata.json is malformed"),
    ],
)
def test_a_wrong_space_is_named(written, imported, space, message):
    folder = written([episode(2)])
    edit_metadata(folder, observation_space=json.dumps(space))
    with pytest.raises(DatasetError, match=message):
        imported(folder, format="minari")


@pytest.mark.parametrize("storage", STORAGES)
def test_whole_numbers_may_be_written_as_floats(written, imported, storage):
    episodes = [episode(steps, action=spaces.Discrete(3)) for steps in (2, 3)]
    folder = written(episodes, storage, action=spaces.Discrete(3))
    for path in folder.rglob("metadata.json"):
        path.write_text(json.dumps(json.loads(path.read_text(), parse_int=float)))
    edit_metadata(folder, action_space='{"type": "Discrete", "n": 3.0, "start": 0.0, "dtype": "int32"}')
    report, buffer = imported(folder)
    assert (report["steps"], report["notes"]) == (5, [])
    assert buffer.action_space == spaces.Discrete(3, dtype=np.int32)
    actions = np.concatenate([each.actions for each in episodes]).astype(np.int32)
    np.testing.assert_array_equal(buffer.get(buffer.ids())["action"], actions, strict=True)
