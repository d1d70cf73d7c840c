import io
import json
from fractions import Fraction

import av
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

import mmreplay
from mmreplay.errors import DatasetError
from mmreplay.formats import reading
from mmreplay.formats.containers.video import Video
from mmreplay.formats.writers.mp4 import open_encoder
from mmreplay.media.decoding import decoded

CAMERA, FPS, LENGTHS, TASKS = "observation.images.top", 10, (5, 1, 7), ("lift", "stack")
EPISODES = "meta/episodes/chunk-000/file-000.parquet"
PICTURES = np.random.default_rng(0).integers(0, 256, (13, 4, 6, 3), np.uint8)


def write_video(path, count, seed=0, codec="libx264"):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, FPS, options={"g": "12"}, width=64, height=64)
        open_encoder(stream.codec_context)
        for number in range(count):
            pixels = np.full((64, 64, 3), 20 * seed, np.uint8)
            pixels[number % 64], pixels[:, number // 64] = 255, 128
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            frame.pts, frame.time_base = number, Fraction(1, FPS)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def frames(path):
    with av.open(str(path)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


def picture(number):
    file = io.BytesIO()
    Image.fromarray(PICTURES[number]).save(file, "PNG")
    return {"bytes": file.getvalue(), "path": f"frame_{number}.png"}


def table(episode):
    at = np.arange(LENGTHS[episode])
    index = sum(LENGTHS[:episode]) + at
    return pa.table(
        {
            "observation.state": pa.array([[i, -i] for i in index], pa.list_(pa.float32(), 2)),
            "observation.images.wrist": [picture(i) for i in index],
            "action": [[[0.5 * i], [1.0]] for i in index],
            "next.reward": np.float32(index),
            "next.done": at >= len(at) - 2,
            "timestamp": np.float32(at / FPS),
            "episode_index": at * 0 + episode,
            "task_index": at * 0 + episode % 2,
            "operator": [f"arm {episode}"] * len(at),
            "subtask": ["é" * i for i in index],
        }
    )


def save(table, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path, row_group_size=4, write_page_checksum=True)


def write(root, version, **changes):
    """Gives the frames that the rows should get."""
    (root / "meta").mkdir(parents=True)
    info = {"codebase_version": version, "fps": FPS, "chunks_size": 2}
    info["features"] = {CAMERA: {"dtype": "video", "shape": [3, 64, 64]}}
    rows = [{"episode_index": e, "length": n, "tasks": [TASKS[e % 2]]} for e, n in enumerate(LENGTHS)]
    if version == "v2.1":
        info["data_path"] = "data/part{episode_chunk}/{episode_index:03d}.parquet"
        info["video_path"] = "videos/{video_key}/{episode_index}.mp4"
        tasks = [{"task_index": number, "task": task} for number, task in enumerate(TASKS)]
        for name, lines in {"episodes": rows, "tasks": tasks}.items():
            (root / f"meta/{name}.jsonl").write_text("\n".join(map(json.dumps, lines)))
        for episode, length in enumerate(LENGTHS):
            save(table(episode), root / f"data/part{episode // 2}/00{episode}.parquet")
            write_video(root / f"videos/{CAMERA}/{episode}.mp4", length, episode)
        expected = np.concatenate([frames(root / f"videos/{CAMERA}/{episode}.mp4") for episode in range(3)])
    else:
        info["data_path"] = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
        info["video_path"] = "videos/{video_key}/{chunk_index}-{file_index}.mp4"
        starts = (90, 3, 4)  # out of order and far apart, so that it takes seeking
        for row, start in zip(rows, starts, strict=True):
            row |= {"data/chunk_index": 0, "data/file_index": row["episode_index"] // 2, "stats/x": [1]}
            span = {"from_timestamp": start / FPS, "to_timestamp": (start + row["length"]) / FPS}
            row |= {f"videos/{CAMERA}/{k}": v for k, v in {"chunk_index": 0, "file_index": 0, **span}.items()}
        save(pa.Table.from_pylist(rows), root / EPISODES)
        pd.DataFrame({"task_index": [0, 1]}, index=TASKS).to_parquet(root / "meta/tasks.parquet")
        save(pa.concat_tables([table(0), table(1)]), root / "data/chunk-000/file-000.parquet")
        save(table(2), root / "data/chunk-000/file-001.parquet")
        write_video(root / f"videos/{CAMERA}/0-0.mp4", 100)
        expected = frames(root / f"videos/{CAMERA}/0-0.mp4")[np.r_[90:95, 3:11]]
    (root / "meta/info.json").write_text(json.dumps(info | changes))
    return expected


def replace_column(path, name, values):
    old = pq.read_table(path)
    save(old.drop([name]).append_column(name, pa.array(values)), path)


def test_nvidias_dataset_equals_its_tables_and_videos(real_data, imported):
    report, buffer = imported(real_data / "lerobot", format="lerobot")
    assert (report["steps"], report["episodes"]) == (2096, 5)
    assert "observation.images.egoview: its video files are absent" in report["notes"][0]
    tables, videos = (sorted(real_data.glob(f"lerobot/**/*.{kind}")) for kind in ("parquet", "mp4"))
    for episode, path, video in zip(buffer.episodes, tables, videos, strict=True):
        rows, batch = pd.read_parquet(path), buffer.get(episode.ids, fields=("obs", "action", "reward"))
        assert_array_equal(
            batch["obs"]["observation.state"], np.stack(rows["observation.state"]), strict=True
        )
        assert_array_equal(batch["action"], np.stack(rows["action"]), strict=True)
        assert_array_equal(batch["reward"], rows["next.reward"].to_numpy(), strict=True)
        assert np.array_equal(batch["obs"]["observation.images.ego_view"], frames(video))
        assert episode.info["task"] == episode.info["tasks"][0]
    size = mmreplay.inspect(buffer.path)["bytes"]["columns"]["obs-1-observation_images_ego_view"]
    assert size < 1.01 * sum(video.stat().st_size for video in videos)
    drawn = buffer.sample(50_000, fields=("id", "reward"), rng=np.random.default_rng(0))
    assert len(set(drawn["id"][drawn["reward"] == 1])) == 5


@pytest.mark.parametrize("piece", [30_000, 1 << 20])
@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_both_versions_give_each_row_its_frame(tmp_path, imported, monkeypatch, version, piece):
    monkeypatch.setattr(reading, "PIECE_BYTES", piece)
    expected, index = write(tmp_path / "set", version), np.arange(13)
    report, buffer = imported(tmp_path / "set" / "data", format="lerobot")
    batch = buffer.get(index) | buffer.get(index, fields=("is_last", "has_next_obs"))
    assert (report["steps"], len(report["notes"])) == (13, 1)
    assert_array_equal(batch["obs"][CAMERA], expected)
    assert_array_equal(batch["obs"]["observation.images.wrist"], PICTURES)
    assert_array_equal(batch["obs"]["observation.state"], np.float32([index, -index]).T, strict=True)
    assert_array_equal(batch["action"][:, 0, 0], index / 2, strict=True)
    assert_array_equal(batch["reward"], np.float32(index), strict=True)
    assert batch["extras"]["subtask"].tolist() == ["é" * i for i in index]
    assert np.flatnonzero(batch["is_last"]).tolist() == [4, 5, 12]
    assert_array_equal(batch["has_next_obs"], ~batch["is_last"])
    assert_array_equal(batch["terminated"], batch["extras"]["next.done"])
    assert buffer.episodes[1].info == dict(episode_index=1, tasks=["stack"], task="stack", operator="arm 1")


def test_columns_choose_the_fields(tmp_path, imported):
    write(tmp_path / "set", "v3.0")
    columns = {"obs": "observation.state", "terminated": "next.done"}
    batch = imported(tmp_path / "set", format="lerobot", columns=columns)[1].get(np.arange(13))
    assert batch["obs"].shape == (13, 2)
    assert np.flatnonzero(batch["terminated"]).tolist() == [4, 5, 12]
    assert np.flatnonzero(batch["extras"]["next.done"]).tolist() == [3, 4, 5, 11, 12]


def test_a_video_with_other_frames_than_rows_is_matched_by_time(tmp_path, imported):
    stamps, chosen = [0.1, 0.2, 0.5, 0.59, 0.91], [1, 2, 5, 6, 9]
    root = tmp_path / "set"
    write(root, "v2.1")
    write_video(root / f"videos/{CAMERA}/0.mp4", 10)
    replace_column(root / "data/part0/000.parquet", "timestamp", stamps)
    for episode in (1, 2):
        path = root / f"data/part{episode // 2}/00{episode}.parquet"
        replace_column(path, "timestamp", np.arange(5, LENGTHS[episode] + 5) / FPS)
        write_video(root / f"videos/{CAMERA}/{episode}.mp4", LENGTHS[episode] + 1)
    report, buffer = imported(root, format="lerobot")
    found = buffer.get(np.arange(13))["obs"][CAMERA]
    assert_array_equal(found[:5], frames(root / f"videos/{CAMERA}/0.mp4")[chosen])
    assert_array_equal(found[6:], frames(root / f"videos/{CAMERA}/2.mp4")[:7])
    assert report["notes"][0].startswith("in 2 episodes, timestamps start late")


@pytest.mark.parametrize(("codec", "suffix"), [("libx264", "mp4"), ("libsvtav1", "mp4"), ("ffv1", "mkv")])
def test_seeking_finds_what_decoding_in_order_does(tmp_path, codec, suffix):
    if codec not in av.codecs_available:
        pytest.skip(f"this PyAV lacks {codec}")
    write_video(path := tmp_path / f"video.{suffix}", 130, codec=codec)
    order, video = np.random.default_rng(0).permutation(130), Video(path, "video")
    assert_array_equal(
        decoded(video.frames(order / FPS, 0.05), video.shape, video.dtype), frames(path)[order]
    )
    video.close()


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


def link_outside(path, outside):
    path.rename(outside)
    path.symlink_to(outside)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data, video: data.unlink(), "002.parquet is missing"),
        (lambda data, video: data.write_bytes(data.read_bytes()[:-9]), "002.parquet is damaged"),
        (lambda data, video: flip(data, 40), "002.parquet is damaged"),
        (lambda data, video: replace_column(data, "action", [None] * 7), "action has missing values"),
        (lambda data, video: replace_column(data, "action", [[1.0], []] + [[1.0]] * 5), "differing lengths"),
        (lambda data, video: replace_column(data, "next.reward", [0.1] * 7), "changes its type"),
        (lambda data, video: video.unlink(), "2.mp4 is missing"),
        (lambda data, video: write_video(video, 6), "no frame at 0.600 s"),
        (lambda data, video: video.write_bytes(video.read_bytes()[:900]), "2.mp4 is damaged"),
        (lambda data, video: video.write_text("ffconcat version 1.0\nfile 0.mp4\n"), "not an MP4"),
        (lambda data, video: video.write_text("version https://git-lfs.github.com/spec/v1"), "LFS pointer"),
        (lambda data, video: link_outside(video, video.parents[3] / "other.mp4"), "leads outside"),
    ],
)
def test_damage_is_named(tmp_path, imported, damage, cause):
    write(root := tmp_path / "set", "v2.1")
    damage(root / "data/part1/002.parquet", root / f"videos/{CAMERA}/2.mp4")
    with pytest.raises(DatasetError, match=cause):
        imported(root, format="lerobot")


def test_a_row_never_gets_a_frame_of_the_next_episode(tmp_path, imported):
    write(root := tmp_path / "set", "v3.0")
    replace_column(root / EPISODES, f"videos/{CAMERA}/to_timestamp", [9.5, 0.4, 1.0])
    with pytest.raises(DatasetError, match=r"no frame at 0\.600 s of episode 2"):
        imported(root, format="lerobot")


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("../{episode_index}.parquet", "leads outside"),
        ("{episode_index.__class__}", "unknown field"),
        ("{episode_index:9999999999d}", "unknown field"),
    ],
)
def test_templates_name_only_the_datasets_files(tmp_path, imported, template, cause):
    write(tmp_path / "set", "v2.1", data_path=template)
    with pytest.raises(DatasetError, match=cause):
        imported(tmp_path / "set", format="lerobot")


def test_a_download_in_the_hugging_face_cache_is_read(tmp_path, imported):
    write(root := tmp_path / "snapshots" / "abc", "v2.1")
    (tmp_path / "blobs").mkdir()
    for number, path in enumerate([path for path in root.rglob("*") if path.is_file()]):
        link_outside(path, tmp_path / "blobs" / str(number))
    assert imported(root, format="lerobot")[0]["steps"] == 13


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_with_a_frame_for_each_row_the_clock_has_no_say(tmp_path, imported, version):
    expected, rng = write(root := tmp_path / "set", version), np.random.default_rng(0)
    for path in root.glob("data/*/*.parquet"):
        replace_column(path, "timestamp", 1.7e9 + rng.random(len(pq.read_table(path))).cumsum())
    assert_array_equal(imported(root)[1].get(np.arange(13))["obs"][CAMERA], expected)


@pytest.mark.parametrize("pixels", ["gray10le", "gray12le", "gray16le", "yuv420p12le"])
def test_depth_keeps_its_bits(tmp_path, imported, pixels):
    feature = {
        "dtype": "video",
        "info": {"video.is_depth_map": pixels.startswith("yuv"), "video.depth_max": 4},
    }
    write(root := tmp_path / "set", "v3.0", features={CAMERA: feature})
    bits = av.VideoFormat(pixels).components[0].bits
    depths = np.random.default_rng(0).integers(0, 2**bits, (95, 6, 10), np.uint16)
    with av.open(str(root / f"videos/{CAMERA}/0-0.mp4"), "w", format="matroska") as container:
        stream = container.add_stream("ffv1", FPS, width=10, height=6, pix_fmt=pixels)
        for depth in depths:
            frame = av.VideoFrame(10, 6, pixels)
            for plane in frame.planes:
                plane.update(bytes(plane.buffer_size))
            frame.planes[0].update(
                np.pad(depth, [(0, 0), (0, frame.planes[0].line_size // 2 - 10)]).tobytes()
            )
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    buffer = imported(root, rename={CAMERA: "range"}, compression="jpeg")[1]
    assert_array_equal(
        buffer.get(np.arange(13))["obs"]["range"], depths[np.r_[90:95, 3:11], ..., None], strict=True
    )
    scale = {"depth_min": 0.01, "depth_max": 4, "shift": 3.5, "use_log": True}
    assert buffer.info.get("depth") == ({"obs/range": scale} if pixels.startswith("yuv") else None)


@pytest.mark.parametrize("listed", [[0, 1, 1], [0, 0, 0], [0, 0, 5], [1, 1, 0]])
def test_rows_are_found_whichever_file_is_listed(tmp_path, imported, listed):
    expected = write(root := tmp_path / "set", "v3.0")
    replace_column(root / EPISODES, "data/file_index", listed)
    buffer = imported(root)[1]
    assert tuple(map(len, buffer.episodes)) == LENGTHS
    assert_array_equal(buffer.get(np.arange(13))["obs"][CAMERA], expected)
    (root / "data/chunk-000/file-001.parquet").unlink()
    with pytest.raises(DatasetError, match=r"parquet (is missing|lacks episode 2)"):
        imported(root)


def test_metadata_may_have_floats_and_either_name_for_the_chunk(tmp_path, imported):
    template = "data/part{chunk_index}/{episode_index:03d}.parquet"
    write(root := tmp_path / "set", "v2.1", data_path=template)
    for path in (root / "meta").iterdir():
        lines = [json.loads(line, parse_int=float) for line in path.read_text().splitlines()]
        path.write_text("\r\n".join(map(json.dumps, lines)), "utf-8-sig")
    buffer = imported(root)[1]
    assert tuple(map(len, buffer.episodes)) == LENGTHS
    assert buffer.info["tasks"] == {"0": "lift", "1": "stack"}


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("fps", None),
        ("fps", "fast"),
        ("chunks_size", 0),
        ("data_path", None),
        ("features", []),
        ("features", {CAMERA: {"dtype": "Video"}}),
        ("codebase_version", 2),
    ],
)
def test_wrong_metadata_is_named_by_file_and_key(tmp_path, imported, key, value):
    write(root := tmp_path / "set", "v2.1", **{key: value})
    with pytest.raises(DatasetError, match=rf"{key} in meta/info.json|meta/info.json lacks {key}"):
        imported(root)


@pytest.mark.parametrize("episode", [0, 2])
@pytest.mark.parametrize(("name", "value"), [("subtask", "x"), ("task_index", 0), ("timestamp", [0.5])])
def test_a_null_in_a_side_column_costs_only_that_column(tmp_path, imported, name, value, episode):
    expected = write(root := tmp_path / "set", "v2.1")
    path = root / f"data/part{episode // 2}/00{episode}.parquet"
    replace_column(path, name, [None] + [value] * (LENGTHS[episode] - 1))
    report, buffer = imported(root)
    assert_array_equal(buffer.get(np.arange(13))["obs"][CAMERA], expected)
    assert name not in buffer.extras and report["notes"][0].startswith(f"skipped {name}: in data/part")


def test_a_frame_index_that_starts_again_is_a_reset(tmp_path, imported):
    write(root := tmp_path / "set", "v2.1")
    for path, counts in zip(sorted(root.glob("data/*/*")), ([0, 1, 0, 1, 2], [0], range(7)), strict=True):
        save(pq.read_table(path).append_column("frame_index", pa.array(counts)), path)
    batch = imported(root)[1].get(np.arange(13), fields=("has_next_obs",))
    assert np.flatnonzero(~batch["has_next_obs"]).tolist() == [1, 4, 5, 12]


@pytest.mark.parametrize("names", [["x", "y"], {"motors": ["x", "y"]}, [["x", "y"]], {"y": 1, "x": 0}])
def test_splits_the_rate_and_the_names_are_kept(tmp_path, imported, names):
    features = {
        CAMERA: {"dtype": "video", "names": ["height", "width", "channel"]},
        "observation.state": {"dtype": "float32", "names": names},
        "next.reward": {"dtype": "float32", "names": ["too", "many"]},
    }
    write(tmp_path / "set", "v2.1", features=features, fps="10", splits={"train": "0:2", "val": "2:", "x": 3})
    report, buffer = imported(tmp_path / "set")
    assert (buffer.info["fps"], buffer.info["names"]) == (10, {"obs/observation.state": ["x", "y"]})
    assert [episode.info["split"] for episode in buffer.episodes] == ["train", "train", "val"]
    assert "skipped 'x' among the splits" in report["notes"][0]
    _, buffer = imported(tmp_path / "set", rename={"observation.state": "joints"}, drop=CAMERA)
    assert buffer.info["names"] == {"obs/joints": ["x", "y"]}


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_the_files_of_episodes_that_are_left_out_are_not_needed(tmp_path, imported, version):
    expected = write(root := tmp_path / "set", version)
    if version == "v2.1":
        (root / f"videos/{CAMERA}/0.mp4").write_bytes(b"damaged")
        (root / f"videos/{CAMERA}/2.mp4").unlink()
    (root / ("data/part1/002.parquet" if version == "v2.1" else "data/chunk-000/file-001.parquet")).unlink()
    report, buffer = imported(root, episodes=[1])
    assert (report["steps"], buffer.episodes[0].info["episode_index"]) == (1, 1)
    assert_array_equal(buffer.get([0])["obs"][CAMERA], expected[5:6])
    assert_array_equal(buffer.get([0])["obs"]["observation.images.wrist"], PICTURES[5:6])


def test_a_dropped_camera_is_not_read(tmp_path, imported):
    write(root := tmp_path / "set", "v2.1")
    (root / f"videos/{CAMERA}/0.mp4").write_bytes(b"damaged")
    (root / f"videos/{CAMERA}/1.mp4").unlink()
    replace_column(
        root / "data/part1/002.parquet", "observation.images.wrist", [{"bytes": b"?", "path": ""}] * 7
    )
    drop = [CAMERA, "obs/observation.images.wrist", "next.done", "timestamp", "operator"]
    report, buffer = imported(root, drop=drop)
    batch = buffer.get(buffer.ids())
    assert (list(batch["obs"]), list(batch["extras"])) == (["observation.state"], ["task_index", "subtask"])
    assert batch["obs"]["observation.state"][:, 0].tolist() == list(range(13))
    assert np.flatnonzero(batch["terminated"]).tolist() == [3, 4, 5, 11, 12]
    assert len(report["notes"]) == 1 and "operator" not in buffer.episodes[0].info
