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
    assert dataset.storage.metadata == original.storage.metadata | changed


@pytest.mark.parametrize("piece_bytes", [1, 30_000, 1 << 23])
def test_every_kind_of_episode_is_exact_or_noted(make, root, monkeypatch, piece_bytes):
    monkeypatch.setattr("mmreplay.formats.reading.PIECE_BYTES", piece_bytes)
    actions = spaces.Tuple([spaces.MultiDiscrete([2, 3], start=[1, 1]), spaces.Dict()])
    source = play(make(NESTED, actions, extras={"cost": NUMBER}, capacity=200), 240)
    report, dataset = exported(source, root)
    assert (dataset.observation_space, dataset.action_space) == (NESTED, actions)
    assert list(minari.list_local_datasets()) == ["team/game-v0"]
    shortened = sum(not steps["has_next_obs"][-1] for steps, _, _ in episodes(source))
    assert any(note.startswith(f"left out the last step of {shortened} episodes") for note in report["notes"])
    kept = [episode for episode in episodes(source) if episode[0]["has_next_obs"].tolist() != [False]]
    assert report["steps"] == dataset.total_steps == 200 - shortened
    for episode, (steps, info, _) in zip(dataset, kept, strict=True):
        is_known = bool(steps["has_next_obs"][-1])
        names = {"actions/0": "action/0", "rewards": "reward", "infos/cost": "extras/cost"}
        names |= {"terminations": "terminated", "truncations": "truncated"}
        wanted = {name: steps[key][: None if is_known else -1] for name, key in names.items()}
        wanted["truncations"][-1] |= not (is_known and steps["is_last"][-1])
        for key in filter(lambda key: key.startswith("obs/"), steps):
            final = steps[f"next_{key}"][-1:][: int(is_known)]
            wanted[key.replace("obs", "observations")] = np.concatenate([steps[key], final])
        assert_same(arrays(episode), wanted)
        info |= {"id": episode.id, "total_steps": len(episode)} | (
            {"has_start": False} if steps["t"][0] else {}
        )
        assert list(dataset.storage.get_episode_metadata([episode.id])) == [info]


def test_atari_frames_are_lossless(make, atari_play, root):
    buffer = make(
        spaces.Box(0, 255, (84, 84), np.uint8), atari_play[1]
    )  # a shape that Minari would make JPEG
    for obs, action, reward, next_obs, *flags in atari_play[2][:250]:
        buffer.add(obs[-1], action, reward, next_obs[-1], *flags)
    frames = [step[0][-1] for step in atari_play[2][:250]] + [atari_play[2][249][3][-1]]
    np.testing.assert_array_equal(exported(buffer.path, root)[1][0].observations, frames)


@pytest.mark.parametrize("piece_bytes", [1, 1 << 23])
@pytest.mark.parametrize(("following", "notes"), [([6, 7], 0), ([9, 7], 1)])
def test_paired_infos_get_their_last_row_back(make, root, monkeypatch, piece_bytes, following, notes):
    monkeypatch.setattr("mmreplay.formats.reading.PIECE_BYTES", piece_bytes)
    buffer = make(extras={"infos": spaces.Dict(a=NUMBER, b=NUMBER), "next_infos": spaces.Dict(a=NUMBER)})
    extras = {"infos": {"a": [5, 6], "b": [1, 2]}, "next_infos": {"a": following}}
    buffer.extend([0, 1], [0, 0], [0, 0], [1, 2], [False, True], [False, False], extras=extras)
    report, dataset = exported(buffer.path, root)
    np.testing.assert_equal(dataset[0].infos, {"a": [5, 6, 7], "b": [1, 2]})
    assert report["notes"] == ["left out extras/next_infos/a where it is not the next step's value"] * notes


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
