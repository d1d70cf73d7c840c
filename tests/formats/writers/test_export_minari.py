"""Exports to Minari, as Minari reads them."""

import minari
import numpy as np
import pytest
from gymnasium import spaces
from played import NESTED, NUMBER, assert_same, episodes, named, play

import mmreplay


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "root"))
    return tmp_path / "root"


def exported(path, root, name="team/game-v0"):
    report = mmreplay.export(path, root / name, format="minari")
    return report, minari.load_dataset(name)


def arrays(episode):
    keys = ("observations", "actions", "rewards", "terminations", "truncations", "infos")
    return named({key: getattr(episode, key) for key in keys})


def test_the_real_dataset_survives_import_and_export(real_data, imported, root):
    name = "D4RL/door/human-v2"
    original = minari.MinariDataset(real_data / "minari" / name / "data")
    report, dataset = exported(imported(real_data / "minari" / name, format="minari")[1].path, root, name)
    assert report == {"format": "minari", "steps": 6729, "episodes": 25, "notes": []}
    for found, wanted in zip(dataset, original, strict=True):
        assert_same(arrays(found), arrays(wanted))
    attributes = [list(each.storage.get_episode_metadata(range(25))) for each in (dataset, original)]
    np.testing.assert_equal(*attributes)
    changed = {"jpeg_encoding": False, "dataset_size": dataset.storage.metadata["dataset_size"]}
    changed["mmreplay"] = dataset.storage.metadata["mmreplay"]
    assert dataset.storage.metadata == original.storage.metadata | changed


@pytest.mark.parametrize("piece_bytes", [1, 30_000, 1 << 23])
def test_every_kind_of_episode_is_exact_or_noted(make, root, monkeypatch, piece_bytes):
    monkeypatch.setattr("mmreplay.formats.reading.PIECE_BYTES", piece_bytes)
    actions = spaces.Tuple([spaces.MultiDiscrete([2, 3], start=[1, 1]), spaces.Dict()])
    source = play(make(NESTED, actions, extras={"cost": NUMBER}, capacity=200), 240, has_finals=True)
    report, dataset = exported(source, root)
    assert (dataset.observation_space, dataset.action_space) == (NESTED, actions)
    assert list(minari.list_local_datasets()) == ["team/game-v0"]
    assert report["steps"] == dataset.total_steps == 200
    assert any("repeat the one before" in note for note in report["notes"])
    for episode, (steps, info, _) in zip(dataset, episodes(source), strict=True):
        is_known, is_last = steps["has_next_obs"][-1], steps["is_last"][-1]
        names = {"actions/0": "action/0", "rewards": "reward", "infos/cost": "extras/cost"}
        names |= {"terminations": "terminated", "truncations": "truncated"}
        wanted = {name: steps[key] for name, key in names.items()}
        wanted["truncations"][-1] |= not is_last
        for key in filter(lambda key: key.startswith("obs/"), steps):
            final = steps[f"next_{key}" if is_known else key][-1:]
            wanted[key.replace("obs", "observations")] = np.concatenate([steps[key], final])
        assert_same(arrays(episode), wanted)
        info |= {"id": episode.id, "total_steps": len(episode)} | (
            {"has_start": False} if steps["t"][0] else {}
        )
        (found,) = dataset.storage.get_episode_metadata([episode.id])
        assert bool(found.pop("mmreplay", None)) != (is_known and is_last) and found == info


@pytest.mark.parametrize("truncated", [False, True])
def test_a_step_that_needs_its_unknown_next_obs_is_neither_dropped_nor_completed(make, root, truncated):
    buffer = make()
    buffer.add(0, 0, 0, 1, False, False)
    buffer.add(1, 0, 5, None, False, truncated)
    with pytest.raises(mmreplay.DatasetError, match="1 episode that is not terminated lacks its last one"):
        exported(buffer.path, root)


def test_episodes_that_minari_adds_later_import_too(make, fill, root, imported):
    fill(buffer := make(), 3, 2)
    dataset = exported(buffer.path, root)[1]
    added = minari.data_collector.EpisodeBuffer(
        observations=np.array([7, 8]),
        actions=np.array([1]),
        rewards=np.ones(1, np.float32),
        terminations=[False],
        truncations=[True],
    )
    dataset.update_dataset_from_buffer([added])
    endings = imported(root / "team/game-v0")[1].episodes.table()["ending"]
    assert endings.tolist() == ["terminated", "cut", "truncated"]


def test_atari_frames_are_lossless(make, atari_play, root):
    buffer = make(
        spaces.Box(0, 255, (84, 84), np.uint8), atari_play[1]
    )  # a shape that Minari would make JPEG
    for obs, action, reward, next_obs, *flags in atari_play[2][:250]:
        buffer.add(obs[-1], action, reward, next_obs[-1], *flags)
    frames = [step[0][-1] for step in atari_play[2][:250]] + [atari_play[2][249][3][-1]]
    np.testing.assert_array_equal(exported(buffer.path, root)[1][0].observations, frames)


@pytest.mark.parametrize("piece_bytes", [1, 1 << 23])
@pytest.mark.parametrize(
    ("following", "wanted"),
    [([6, 7], {"a": [5, 6, 7]}), ([9, 7], {"a": [5, 6], "next_infos": {"a": [9, 7]}})],
)
def test_paired_infos_get_their_last_row_back(make, root, monkeypatch, piece_bytes, following, wanted):
    monkeypatch.setattr("mmreplay.formats.reading.PIECE_BYTES", piece_bytes)
    buffer = make(extras={"infos": spaces.Dict(a=NUMBER, b=NUMBER), "next_infos": spaces.Dict(a=NUMBER)})
    extras = {"infos": {"a": [5, 6], "b": [1, 2]}, "next_infos": {"a": following}}
    buffer.extend([0, 1], [0, 0], [0, 0], [1, 2], [False, True], [False, False], extras=extras)
    report, dataset = exported(buffer.path, root)
    np.testing.assert_equal(dataset[0].infos, {**wanted, "b": [1, 2]})
    assert report["notes"] == []


def test_episode_infos_become_attributes_or_are_named(make, fill, root):
    fill(buffer := make(), 4, 2)
    fit = {"seed": 2**100, "task": "öffne", "tags": ["a", "b"], "options": {"map": [[0.5] * 100] * 100}}
    unfit = {
        "none": None,
        "ragged": [[1], [2, 3]],
        "mixed": [1, "a"],
        "rounded": [0.5, 2**60 + 1],
        "nul": "\0",
    }
    buffer.set_episode_info(0, fit | unfit | {"id": 17})
    buffer.set_episode_info(1, [1, 2])
    buffer.flush()
    report, dataset = exported(buffer.path, root)
    first, second = dataset.storage.get_episode_metadata([0, 1])
    np.testing.assert_equal(first, fit | {"id": 0, "total_steps": 2})
    assert second["info"].tolist() == [1, 2]
    assert report["notes"] == [f"left out 5 episode infos that HDF5 cannot hold: {', '.join(sorted(unfit))}"]


@pytest.mark.parametrize(("name", "id", "notes"), [("game-v3", "game-v3", 0), ("my data", "my_data-v0", 1)])
def test_a_dataset_outside_the_root_has_a_valid_id(make, fill, tmp_path, name, id, notes):
    fill(buffer := make(), 4, 2)
    report = mmreplay.export(buffer.path, tmp_path / name, format="minari")
    assert minari.MinariDataset(tmp_path / name / "data").spec.dataset_id == id
    assert len(report["notes"]) == notes
