"""A codec that is named for a field holds, where "auto" would leave its pictures as they are."""

import json

import numpy as np
import pytest
from gymnasium import spaces

import mmreplay

PICTURE = spaces.Box(0, 255, (32, 128), np.uint8)
CAMERAS = spaces.Dict({"a": PICTURE, "b": PICTURE})
FRAMES = np.zeros((401, 32, 128), np.uint8)
FRAMES[:, :16] = np.random.default_rng(0).integers(256, size=(401, 16, 128))  # so they shrink by half


def add(buffer):
    obs, next_obs = (dict.fromkeys("ab", frames) for frames in (FRAMES[:-1], FRAMES[1:]))
    last = np.arange(400) == 399
    with buffer:
        ids = buffer.extend(obs, None, last, next_obs, last, last & False)
    with mmreplay.open(buffer.path) as reader:
        np.testing.assert_array_equal(reader.get(ids)["obs"]["a"], FRAMES[:-1])
    return buffer.path


def compressed(path):
    """The cameras whose newest file is much smaller than its pixels."""
    found = ""
    for folder in sorted(path.glob("*/obs-*-?")):
        newest = max(folder.glob("c.*"), key=lambda file: int(file.name.split(".")[1]))
        found += folder.name[-1] * (newest.stat().st_size < 0.6 * FRAMES.nbytes)
    return found


@pytest.mark.parametrize("codec", ["lz4", "zstd"])
def test_it_holds_after_reopening_copying_and_compacting(make, tmp_path, codec):
    chosen = {"obs/a": codec}
    path = add(make(CAMERAS, None, compression=chosen))
    assert compressed(path) == "a"
    mmreplay.copy(path, tmp_path / "copy")
    assert compressed(tmp_path / "copy") == "a"
    assert compressed(add(mmreplay.create(path, CAMERAS, None, compression=chosen, exist_ok=True))) == "a"
    assert mmreplay.compact(path)["compression"] == chosen
    assert compressed(add(mmreplay.open(path, "a"))) == "a"


@pytest.mark.parametrize(
    ("before", "after", "cameras"),
    [("auto", {"obs/b": "lz4"}, "b"), ("auto", "lz4", "ab"), ({"obs": "lz4"}, "auto", "")],
)
def test_compact_chooses_for_later_steps_too(make, before, after, cameras):
    path = add(make(CAMERAS, None, compression=before))
    assert mmreplay.compact(path, after)["compression"] == after
    assert compressed(add(mmreplay.open(path, "a"))) == cameras


@pytest.mark.parametrize(("compression", "marks"), [("auto", 0), ("lz4", 0), ({"obs/a": "lz4"}, 1)])
def test_it_needs_no_feature_and_marks_only_what_is_named_beside_auto(make, compression, marks):
    path = make(CAMERAS, None, compression=compression).path
    manifest = json.loads((path / "zarr.json").read_text())["attributes"]["mmreplay"]
    assert manifest["features"] == []
    assert sum("named" in field for field in manifest["fields"]) == marks
