import io
import json
import os
import subprocess
import sys

import numpy as np
import pytest
import robots
from click.testing import CliRunner
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from robots import CAMERA, STATE, errors, read, scene

import mmreplay
from mmreplay.errors import DatasetError, SchemaError
from mmreplay.formats import reading
from mmreplay.formats.writers import lerobot_meta
from mmreplay.schema import trees
from mmreplay_cli.main import main

COUNTERS = ("timestamp", "frame_index", "episode_index", "index", "task_index")
LOSS = 6  # the mean error that encoding may give a frame. Its neighbours are at 35 or more


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch, no_syncs):
    monkeypatch.setattr(reading, "PIECE_BYTES", 100_000)


def stored(tmp_path, name="a", *arguments, **options):
    """A new dataset's values, and the store that it was imported to."""
    source = robots.write(tmp_path / f"{name}-source", *arguments)
    mmreplay.import_dataset(source, tmp_path / name, **options)
    return read(source)[2], tmp_path / name


def export(path, **options):
    report = mmreplay.export(path, dest := path.with_name(f"{path.name}-out"), format="lerobot", **options)
    return "\n".join(report["notes"]), *read(dest)


def test_a_dataset_comes_back_as_it_was_and_imports_again(tmp_path):
    expected, path = stored(tmp_path)
    notes, info, episodes, values = export(path)
    assert values.keys() == expected.keys()
    for name in values:
        assert_array_equal(values[name], expected[name], strict=True)
    assert notes == f"copied 48 frames of {CAMERA} from their video, without encoding them again"
    former, former_episodes, _ = read(tmp_path / "a-source")
    assert info["features"][CAMERA].pop("info")["video.codec"] == "h264"
    assert {key: info[key] for key in former} == former
    assert episodes[former_episodes.columns].map(str).equals(former_episodes.map(str))
    mmreplay.import_dataset(tmp_path / "a-out", tmp_path / "again")
    with mmreplay.open(path) as first, mmreplay.open(tmp_path / "again") as second:
        trees.map(assert_array_equal, first.get(first.ids()), second.get(second.ids()))
        assert [each.info for each in first.episodes] == [each.info for each in second.episodes]


def test_the_statistics_are_those_of_the_episodes_and_of_all(tmp_path):
    expected, path = stored(tmp_path)
    _, _, episodes, _ = export(path, episodes=[0, 3])
    rows = np.r_[:13, 25:40]
    stats = json.loads((tmp_path / "a-out/meta/stats.json").read_text())
    own = {key: episodes[f"stats/action/{key}"][1] for key in stats["action"]}
    for found, values in (stats["action"], expected["action"][rows]), (own, expected["action"][25:40]):
        for key in ("min", "max", "mean", "std"):
            assert_allclose(found[key], getattr(values, key)(0), atol=1e-5)
        for key in ("q01", "q10", "q50", "q90", "q99"):
            bounds = [np.quantile(values, int(key[1:]) / 100, 0, method=way) for way in ("lower", "higher")]
            assert (bounds[0] <= found[key]).all() and (found[key] <= bounds[1]).all()
        assert list(found["count"]) == [len(values)]
    frames = expected[CAMERA][rows] / 255
    for key in ("mean", "std"):
        assert_allclose(stats[CAMERA][key], getattr(frames, key)((0, 1, 2))[:, None, None], atol=0.02)
    assert stats["index"]["max"] == [27] and stats[CAMERA]["count"] == [28]


@pytest.mark.parametrize("codec", robots.CODECS)
def test_only_the_groups_that_lost_a_frame_are_encoded_again(tmp_path, codec):
    expected, path = stored(tmp_path, "a", codec)
    with mmreplay.open(path, "a") as buffer:
        buffer.delete([0, 1, 2, 35])
    notes, info, episodes, values = export(path)
    kept = np.delete(np.arange(48), [0, 1, 2, 35])
    assert_array_equal(values[STATE], expected[STATE][kept])
    assert episodes["length"].tolist() == [10, 11, 1, 10, 4, 8]
    is_broken = np.isin(kept // 8, (0, 4))
    is_broken |= {"open": (kept % 8 > 4) & (kept < 40), "lead": kept == 31}.get(codec[-4:], False)
    lost = errors(values[CAMERA], expected[CAMERA][kept])
    assert lost.max() <= (0 if codec == "depth" else LOSS)
    assert not lost[~is_broken].any()
    assert f"copied {sum(~is_broken)} frames" in notes and f"encoded {sum(is_broken)} frames" in notes
    assert ("without loss" if codec == "depth" else "which is lossy") in notes
    mmreplay.import_dataset(tmp_path / "a-out", tmp_path / "again")
    notes, _, _, again = export(tmp_path / "again")
    assert_array_equal(again[CAMERA], values[CAMERA])
    assert "copied 44 frames" in notes
    if codec == "depth":
        assert info["features"][CAMERA]["info"]["video.depth_max"] == 3.0


@pytest.mark.skipif(not hasattr(os, "sched_getscheduler"), reason="needs Linux")
def test_encoding_av1_leaves_the_caller_at_its_usual_priority(tmp_path):
    _, path = stored(tmp_path, "a", "av1")
    with mmreplay.open(path, "a") as buffer:
        buffer.delete([0])  # so that the rest of its group has to be encoded
    assert "which is lossy" in export(path)[0]
    assert os.sched_getscheduler(0) == os.SCHED_OTHER


def test_video_can_be_exported_while_the_program_exits(tmp_path):
    expected, path = stored(tmp_path)
    code = "import atexit, sys, mmreplay, pandas\n"  # pandas cannot be imported any later
    code += "atexit.register(mmreplay.export, *sys.argv[1:], format='lerobot')"
    subprocess.run([sys.executable, "-c", code, path, tmp_path / "out"], check=True)
    assert_array_equal(read(tmp_path / "out")[2][CAMERA], expected[CAMERA])


def test_import_delete_trim_relabel_merge_and_export(tmp_path, monkeypatch):
    monkeypatch.setattr(lerobot_meta, "CHUNK_FILES", 1)
    first, a = stored(tmp_path, "a", "av1")
    second, b = stored(tmp_path, "b", "h264", 100, ["wave", "pour", "lift"])
    with mmreplay.open(a, "a") as buffer:
        episodes = list(buffer.episodes)
        buffer.set_episode_info(
            episodes[0].id, {**episodes[0].info, "task": "lift the cube", "success": True}
        )
        buffer.update(episodes[4].ids[4:], {"reward": np.full(4, 9, np.float32)})
        buffer.update(episodes[4].ids[4:], {"extras": {"task_index": np.full(4, 2)}})
        buffer.delete(np.r_[episodes[1].ids, episodes[3].ids[-3:]])
    mmreplay.copy([a, b], tmp_path / "both")
    notes, info, episodes, values = export(tmp_path / "both")
    first["task"] = first["task"].astype(object)
    first["task"][:13], first["task"][44:], first["next.reward"][44:] = "lift the cube", "wave", 9
    kept = np.r_[:13, 24:37, 40:96]
    expected = {name: np.concatenate([first[name], second[name]])[kept] for name in first}
    for name in (STATE, "action", "next.reward", "operator", "task"):
        assert_array_equal(values[name], expected[name])
    lost = errors(values[CAMERA], expected[CAMERA])
    assert lost.max() <= LOSS and not lost[~np.isin(kept // 8, (1, 4))].any()
    assert values["index"].tolist() == list(range(len(kept))) and info["total_episodes"] == 9
    assert list(episodes["tasks"][3]) == ["stack", "wave"] and episodes["success"][0] is True
    assert episodes[f"videos/{CAMERA}/chunk_index"].tolist() == [0] * 4 + [1] * 5
    assert (
        "encoded 10 frames" in notes
        and "as AV1, which is lossy" in notes
        and "differ in their codecs" in notes
    )
    # The trimmed episode did not terminate, and must not come back so.
    mmreplay.import_dataset(tmp_path / "both-out", tmp_path / "again")
    with mmreplay.open(tmp_path / "again") as again:
        ends = again.get([episode.ids[-1] for episode in again.episodes], fields=["terminated"])
        assert ends["terminated"].tolist() == [True, True, False] + [True] * 6
        assert again.episodes[0].info["task"] == "lift the cube"


def test_files_roll_over_between_episodes_and_groups(tmp_path, monkeypatch):
    for name in ("DATA_MB", "VIDEO_MB"):
        monkeypatch.setattr(lerobot_meta, name, 0)
    monkeypatch.setattr(reading, "PIECE_BYTES", 1)
    expected, path = stored(tmp_path)
    _, _, episodes, values = export(path)
    assert (
        episodes["data/file_index"].tolist()
        == episodes["meta/episodes/file_index"].tolist()
        == [0, 1, 2, 3, 4]
    )
    assert episodes[f"videos/{CAMERA}/file_index"].tolist() == [0, 0, 1, 1, 2]
    assert_array_equal(values[CAMERA], expected[CAMERA])
    assert_array_equal(values["action"], expected["action"])


@pytest.mark.parametrize("codec", ["h264", "hevc-10", "depth"])
def test_a_store_of_pixels_is_encoded_and_says_how(tmp_path, codec):
    expected, path = stored(tmp_path, "a", codec, compression="lz4")
    notes, _, _, values = export(path)
    how = {"h264": "H.264, which is lossy", "hevc-10": "HEVC, which is lossy", "depth": "HEVC, without loss"}[
        codec
    ]
    assert notes == f"encoded 48 frames of {CAMERA} as {how}"
    assert errors(values[CAMERA], expected[CAMERA]).max() <= (0 if codec == "depth" else LOSS)


@pytest.mark.parametrize("compression", ["auto", "jpeg"])
def test_a_recording_gets_lerobots_names(make, compression):
    rng = np.random.default_rng(0)
    obs = {
        "images": {"odd": np.stack([scene(n, (33, 47)) for n in range(7)])},
        "front": np.stack([scene(n).transpose(2, 0, 1) for n in range(7)]),
        "depth": rng.integers(0, 2**16, (7, 16, 20, 1), np.uint16),
        "qpos": rng.random((7, 2, 3)),
    }
    space = trees.map(lambda rows: spaces.Box(0, 255**rows.itemsize, rows.shape[1:], rows.dtype), obs)
    space["depth"] = spaces.Box(0, 2**16 - 1, (16, 20, 1), np.uint16)
    extras = {"task": spaces.Text(9, charset="abc "), "grip": spaces.Box(0, 1, (1,))}
    buffer = make(
        spaces.Dict(space | {"images": spaces.Dict(space["images"])}), extras=extras, compression=compression
    )
    ends, tasks = np.arange(6) == 5, ["a b", "a b", "c", "c", "a b", "a b"]
    steps = trees.take(obs, slice(6)), np.arange(6) % 4, np.arange(6.0), trees.take(obs, slice(1, 7))
    buffer.extend(*steps, ends & False, ends, extras={"task": tasks, "grip": np.ones((6, 1), np.float32)})
    buffer.info = {"fps": 29.97, "names": {"action": ["key"]}}
    buffer.set_episode_info(0, {"seed": 3, "options": {"hard": True}, "goal": [1, 2.5]})
    buffer.flush()
    notes, info, episodes, values = export(buffer.path)
    cameras = ["observation.images.odd", "observation.images.front", "observation.images.depth"]
    others = ["observation.qpos", "action", "next.reward", "next.terminated", "next.truncated", "grip"]
    assert info["features"].keys() == {*cameras, *others, *COUNTERS}
    assert info["fps"] == 29.97 and info["features"]["action"] == {
        "dtype": "int64",
        "shape": [1],
        "names": ["key"],
    }
    assert errors(values[cameras[0]], obs["images"]["odd"][:6]).max() <= LOSS
    assert errors(values[cameras[1]], obs["front"][:6].transpose(0, 2, 3, 1)).max() <= LOSS
    depths = [np.asarray(Image.open(io.BytesIO(each["bytes"]))) for each in values[cameras[2]]]
    assert_array_equal(depths, obs["depth"][:6, ..., 0])
    assert_array_equal([np.stack(rows) for rows in values["observation.qpos"]], obs["qpos"][:6])
    assert values["task"].tolist() == tasks and values["next.truncated"].tolist() == ends.tolist()
    assert_array_equal(values["grip"], np.ones(6, np.float32), strict=True)
    assert (episodes["seed"][0], list(episodes["goal"][0])) == (3, [1, 2.5])
    for part in ("final observation of 1", "fit no column: options", "--rename obs/qpos=obs/state"):
        assert part in notes


def test_the_command_asks_for_a_rate_and_takes_a_task(tmp_path, make, fill):
    fill(buffer := make(), 6, 3)
    buffer.set_episode_info(1, {"task": "own"})
    buffer.flush()
    command = ["export", str(buffer.path), str(tmp_path / "out"), "--format", "lerobot"]
    result = CliRunner().invoke(main, command)
    assert result.exit_code and "--fps" in result.output and not (tmp_path / "out").exists()
    assert CliRunner().invoke(main, [*command, "--fps", "50", "--task", "count"]).exit_code == 0
    info, _, values = read(tmp_path / "out")
    assert (info["fps"], info["video_path"]) == (50, None)
    assert values["task"].tolist() == ["count"] * 3 + ["own"] * 3 and values[STATE].tolist() == list(range(6))
    assert "1 episode has an empty task" in export(buffer.path, fps=1)[0]


@pytest.mark.parametrize("options", [{"fps": 0}, {"fps": float("nan")}, {"fps": "30"}, {"fps": 1, "task": 5}])
def test_bad_options_are_refused(tmp_path, make, fill, options):
    fill(buffer := make(), 2)
    with pytest.raises(SchemaError, match=f"{list(options)[-1]} must be"):
        export(buffer.path, **options)
    with pytest.raises(SchemaError, match="--fps .* no option of the format npz"):
        mmreplay.export(buffer.path, tmp_path / "out", format="npz", **options)


def test_a_renamed_depth_camera_keeps_its_scale(tmp_path):
    expected, path = stored(tmp_path, "a", "depth", rename={CAMERA: "range"})
    _, info, _, values = export(path)
    assert_array_equal(values[name := "observation.images.range"], expected[CAMERA])
    assert info["features"][name]["info"].items() >= {"is_depth_map": True, "video.depth_max": 3.0}.items()
    # Logarithmic codes from 0.2 to 3 m, shifted by LeRobot's usual 3.5 m.
    lengths = 1000 * (3.7 * (6.5 / 3.7) ** (expected[CAMERA] / 4095) - 3.5)
    stats = json.loads((tmp_path / "a-out/meta/stats.json").read_text())[name]
    assert_allclose(np.ravel([stats["mean"], stats["max"]]), [lengths.mean(), lengths.max()])


def test_a_field_with_a_name_of_lerobots_own_is_not_lost_unnoticed(make, fill):
    fill(buffer := make(extras={"index": spaces.Discrete(9)}), 2, extras={"index": [7, 5]})
    notes, _, _, values = export(buffer.path, fps=1)
    assert "left out extras/index" in notes and values["index"].tolist() == [0, 1]


def test_two_fields_never_share_a_name(make, fill):
    buffer = make(extras={"action": spaces.Discrete(2)})
    fill(buffer, 2, extras={"action": [0, 1]})
    with pytest.raises(DatasetError, match="would both be 'action'"):
        export(buffer.path, fps=1)


def test_nvidias_dataset_keeps_its_frames_and_the_numbers_of_its_annotations(real_data, tmp_path):
    mmreplay.import_dataset(real_data / "lerobot", tmp_path / "a", episodes=[3])
    notes, info, _, values = export(tmp_path / "a")
    with mmreplay.open(tmp_path / "a") as buffer:
        batch, table = buffer.get(buffer.ids(), fields=["obs", "extras"]), buffer.info["tasks"]
    for name, expected in batch["obs"].items():
        assert_array_equal(values[name], expected, strict=True)
    assert_array_equal(values["task_index"], batch["extras"]["task_index"])
    assert info["total_tasks"] == len(table) and "encoded" not in notes
    assert len(info["features"]["action"]["names"]) == 44
