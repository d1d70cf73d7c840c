"""Windows against LeRobot's `delta_timestamps`, item for item, on datasets that LeRobot itself wrote."""

import functools
import os
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

os.environ["HF_HUB_OFFLINE"] = "1"  # before the import, which reads it

from lerobot.datasets.lerobot_dataset import LeRobotDataset
from torch.utils.data import DataLoader

import mmreplay
from mmreplay.torch import Dataset

FPS, STATE, CAMERA = 20, "observation.state", "observation.images.top"
DATASETS = Path(os.environ.get("MMREPLAY_DATASETS", Path(__file__).parents[3] / "shared" / "data"))
assert_equal = functools.partial(torch.testing.assert_close, rtol=0, atol=0)


def write(root, features, episodes):
    dataset = LeRobotDataset.create("local/test", FPS, features, root=root)
    for frames in episodes:
        for frame in frames:
            dataset.add_frame(frame)
        dataset.save_episode()
    dataset.finalize()


def vector(size):
    return {"dtype": "float32", "shape": (size,), "names": None}


def all_items(root, windows, **options):
    deltas = {key: [offset / FPS for offset in offsets] for key, offsets in windows.items()}
    dataset = LeRobotDataset("local/test", root=root, delta_timestamps=deltas, **options)
    return next(iter(DataLoader(dataset, batch_size=len(dataset))))


@pytest.fixture(scope="module")
def robot(tmp_path_factory):
    """A real recording, LeRobot's copy of it in the version that it still reads, and a store of each."""
    source, folder = DATASETS / "lerobot" / "v2_robot_sim.PickNPlace", tmp_path_factory.mktemp("robot")
    if not source.is_dir():
        pytest.skip("the real datasets are absent")
    episodes = [
        [
            {key: np.float32(row[key]) for key in (STATE, "action")} | {"task": f"task {number}"}
            for row in pq.read_table(path).to_pylist()
        ]
        for number, path in enumerate(sorted(source.glob("data/*/*.parquet")))
    ]
    write(folder / "v3", {STATE: vector(44), "action": vector(44)}, episodes)
    mmreplay.import_dataset(folder / "v3", folder / "copy")
    mmreplay.import_dataset(source, folder / "original")
    return folder


@pytest.mark.parametrize(
    "windows",
    [
        pytest.param({STATE: [-1, 0], "action": range(-1, 15)}, id="Diffusion Policy"),
        pytest.param({STATE: [0], "action": range(100)}, id="ACT"),
        pytest.param({STATE: [-400, -7, 0, 3], "action": [450, 5, 5, -2]}, id="beyond some episodes"),
    ],
)
def test_every_item_of_a_real_recording_matches(robot, windows):
    theirs = all_items(robot / "v3", windows)
    assert len(theirs["index"]) == 2096 and theirs["action_is_pad"].any()
    # The state is all of the copy's `obs`. In the original it lies beside a camera.
    for store, state in (("copy", "obs"), ("original", f"obs/{STATE}")):
        named = {state: windows[STATE], "action": windows["action"]}
        [batch] = Dataset(robot / store, 2096, shuffle=False, fields=(), windows=named)
        states = batch["obs"] if store == "copy" else batch["obs"][STATE]
        for key, name, values in ((STATE, state, states), ("action", "action", batch["action"])):
            assert_equal(values.float(), theirs[key])
            assert_equal(batch["valid"][name], ~theirs[f"{key}_is_pad"])
    [batch] = Dataset(robot / "copy", 2096, shuffle=False, fields=["info/task"])
    assert batch["info"]["task"].tolist() == list(theirs["task"])


def test_frames_of_a_video_match(tmp_path):
    def frame(step):
        image = np.full((64, 96, 3), 10 * step, np.uint8)
        return {CAMERA: image, "action": np.float32([step, -step]), "task": "fade in"}

    camera = {"dtype": "video", "shape": (64, 96, 3), "names": ["height", "width", "channels"]}
    episodes = [map(frame, steps) for steps in (range(9), range(9, 11), range(11, 24))]
    write(tmp_path / "v3", {CAMERA: camera, "action": vector(2)}, episodes)
    theirs = all_items(tmp_path / "v3", {CAMERA: [-3, 0, 1]}, return_uint8=True, video_backend="torchcodec")
    mmreplay.import_dataset(tmp_path / "v3", tmp_path / "store")
    [batch] = Dataset(tmp_path / "store", 24, shuffle=False, windows={"obs": [-3, 0, 1]})
    assert_equal(batch["valid"]["obs"], ~theirs[f"{CAMERA}_is_pad"])
    assert_equal(batch["action"], theirs["action"])
    # Two builds of FFmpeg may round colours differently. The next frame is 10 levels away.
    torch.testing.assert_close(batch["obs"].int(), theirs[CAMERA].movedim(2, -1).int(), rtol=0, atol=2)
