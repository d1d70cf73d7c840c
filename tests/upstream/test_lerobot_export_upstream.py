"""The real LeRobot reads our exports: at random, in order, and with its tools for datasets."""

import os

import numpy as np
import pytest

os.environ["HF_HUB_OFFLINE"] = "1"  # it is read when the library is imported
pytest.importorskip("lerobot")

import datasets
import robots
from gymnasium import spaces
from lerobot.datasets import dataset_tools
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from lerobot.utils.feature_utils import dataset_to_policy_features
from numpy.testing import assert_allclose, assert_array_equal
from robots import CAMERA, FPS, STATE, errors, scene

import mmreplay

WRIST, DEPTH = "observation.images.wrist", "observation.images.depth"
LOSS = 6  # the mean error that encoding may give a frame. Its neighbours are at 35 or more


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch, no_syncs):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")


def load(root, backend="torchcodec", **options):
    return LeRobotDataset("local/robots", root, video_backend=backend, return_uint8=True, **options)


def exported(store, **options):
    mmreplay.export(store, dest := store.with_name(f"{store.name}-out"), format="lerobot", **options)
    return dest


def assert_same(item, expected):
    assert item.keys() == expected.keys()
    for key, value in expected.items():
        assert_array_equal(item[key], value, key, strict=True)


def recorded(tmp_path, touch):
    """A dataset that LeRobot itself wrote, with its default encoders."""
    rng, sides = np.random.default_rng(0), ["height", "width", "channels"]
    features = dict.fromkeys((STATE, "action"), {"dtype": "float32", "shape": (2,), "names": ["pan", "grip"]})
    features |= {
        CAMERA: {"dtype": "video", "shape": (64, 96, 3), "names": sides},
        WRIST: {"dtype": "image", "shape": (20, 24, 3), "names": sides},
        DEPTH: {"dtype": "video", "shape": (64, 96, 1), "names": sides, "info": {"is_depth_map": True}},
        "observation.touch": {"dtype": "float32", "shape": touch, "names": None},
        "next.success": {"dtype": "bool", "shape": (1,), "names": None},
    }
    dataset = LeRobotDataset.create("local/robots", FPS, features, tmp_path / "source", robot_type="so100")
    for episode, length in enumerate((9, 6, 7)):
        for step in range(length):
            picture = scene(20 * episode + step)
            frame = {CAMERA: picture, WRIST: picture[:20, :24], DEPTH: 8 * picture[..., :1].astype(np.uint16)}
            frame |= {
                key: rng.random(features[key]["shape"], np.float32)
                for key in (STATE, "action", "observation.touch")
            }
            task = "let go" if step > 6 else robots.TASKS[episode % 2]
            dataset.add_frame(frame | {"next.success": np.array([step == 5]), "task": task})
        dataset.save_episode(parallel_encoding=False)
    dataset.finalize()
    mmreplay.import_dataset(tmp_path / "source", tmp_path / "store")
    return tmp_path / "source", tmp_path / "store"


def test_its_own_dataset_comes_back_with_the_same_items_and_statistics(tmp_path):
    source, store = recorded(tmp_path, touch=(2, 3))
    windows = {"delta_timestamps": {CAMERA: [-1 / FPS, 0], "action": [step / FPS for step in range(-1, 5)]}}
    theirs, ours = load(source, **windows), load(exported(store), **windows)
    assert len(ours) == len(theirs) == 22
    for index in np.random.default_rng(0).permutation(22).tolist():
        assert_same(ours[index], theirs[index])
    assert (ours.fps, ours.meta.robot_type, ours.meta.names) == (FPS, "so100", theirs.meta.names)
    assert ours.meta.tasks.equals(theirs.meta.tasks)
    assert dataset_to_policy_features(ours.features) == dataset_to_policy_features(theirs.features)
    assert ours.meta.stats.keys() == theirs.meta.stats.keys()
    del theirs.meta.stats["observation.touch"]  # it pools all but the last axis, and we none
    for name, stats in theirs.meta.stats.items():
        assert {key: each.shape for key, each in ours.meta.stats[name].items()} == {
            key: each.shape for key, each in stats.items()
        }
        for key in ("mean", "std", "count"):
            tolerance = (
                0.05 if name in ours.meta.camera_keys else 1e-4
            )  # of video, we see the frames after their encoding
            assert_allclose(ours.meta.stats[name][key], stats[key], tolerance, 1e-6, err_msg=f"{name} {key}")


def test_its_tools_cut_an_export_and_merge_it_with_its_source(tmp_path):
    source, store = recorded(tmp_path, touch=(6,))  # it cannot merge arrays of two axes, even its own
    theirs, ours = load(source), load(exported(store))
    dataset_tools.merge_datasets([theirs, ours], "local/robots", tmp_path / "merged")
    dataset_tools.delete_episodes(ours, [0], tmp_path / "cut", "local/robots")
    merged, cut = load(tmp_path / "merged"), load(tmp_path / "cut")
    assert (len(merged), len(cut)) == (44, 13)
    for index in range(9, 22):
        for key in (CAMERA, DEPTH, WRIST, STATE, "task"):
            assert_array_equal(merged[22 + index][key], theirs[index][key])
        assert_array_equal(cut[index - 9][STATE], theirs[index][STATE])
        assert errors(cut[index - 9][CAMERA].numpy(), theirs[index][CAMERA].numpy()).max() <= 2 * LOSS


@pytest.mark.parametrize("codec", robots.CODECS)
def test_trimmed_relabelled_and_merged_video_gives_each_step_its_frame(tmp_path, codec):
    sources = [robots.write(tmp_path / f"source{number}", codec, 100 * number) for number in range(2)]
    stores = [tmp_path / "a", tmp_path / "b"]
    for source, store in zip(sources, stores, strict=True):
        mmreplay.import_dataset(source, store)
    with mmreplay.open(stores[0], "a") as buffer:
        buffer.set_episode_info(buffer.episodes[0].id, {"task": "lift the cube"})
        buffer.delete(np.r_[:3, 13:24, 35])
    mmreplay.copy(stores, tmp_path / "both")
    root, kept = exported(tmp_path / "both"), np.r_[3:13, 24:35, 40:48, 36:40, 48:96]
    plain = robots.read(root)[2][CAMERA]
    expected = np.concatenate([robots.read(source)[2][CAMERA] for source in sources])[kept]
    is_copied = errors(plain, expected) == 0
    assert is_copied.mean() > 0.4
    # torchcodec cannot seek to a frame that needs the next key frame, not even in LeRobot's own files.
    for backend in ("pyav",) if codec.endswith("lead") else ("torchcodec", "pyav"):
        ours, theirs = load(root, backend), [load(source, backend) for source in sources]
        for index in [*range(len(kept)), *np.random.default_rng(0).permutation(len(kept)).tolist()]:
            item, (source, step) = ours[index], divmod(int(kept[index]), 48)
            is_out_of_reach = codec == "hevc-open" and not is_copied[index]
            wanted = expected[index].transpose(2, 0, 1) if is_out_of_reach else theirs[source][step][CAMERA]
            error = np.abs(item[CAMERA].float().numpy() - np.asarray(wanted)).mean()
            assert error <= (0 if is_copied[index] else LOSS), (backend, index)
            task = robots.TASKS[(np.searchsorted(robots.STARTS, step, "right") - 1) % 3]
            assert item["task"] == ("lift the cube" if kept[index] < 13 else task)
            assert item[STATE][0] == 100 * source + step


@pytest.mark.parametrize("fps", [50, 29.97])
def test_a_recording_of_pixels_loads(make, fps):
    rng = np.random.default_rng(0)
    obs = {
        "top": np.stack([scene(number, (33, 47)) for number in range(41)]),
        "depth": rng.integers(0, 2**16, (41, 16, 20, 1), np.uint16),
        "state": rng.integers(0, 9, (41, 2, 3), np.int16),
    }
    boxes = {
        key: spaces.Box(0, np.iinfo(each.dtype).max, each.shape[1:], each.dtype) for key, each in obs.items()
    }
    buffer, ends = make(spaces.Dict(boxes)), np.arange(40) % 20 == 19
    before, after = ({key: each[rows] for key, each in obs.items()} for rows in (slice(40), slice(1, 41)))
    buffer.extend(before, np.arange(40) % 4, np.arange(40.0), after, ends, ends & False)
    buffer.flush()
    ours = load(exported(buffer.path, fps=fps, task="wave"))
    for index in rng.permutation(40).tolist():
        item = ours[index]
        assert errors(item[CAMERA].permute(1, 2, 0).numpy()[None], obs["top"][index][None]) <= LOSS
        assert_array_equal(item[DEPTH][0], obs["depth"][index, ..., 0])
        assert_array_equal(item[STATE], obs["state"][index])
        assert (item["action"], item["next.reward"], item["task"]) == (index % 4, index, "wave")
