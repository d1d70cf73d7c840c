"""Moving pictures, and LeRobot datasets of version 3 that hold them."""

import functools
import json

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from mmreplay.formats.writers.mp4 import open_encoder

FPS = 10
QUIET = "log-level=none:pools=none"
ENCODERS = {
    "h264": ("libx264", {"g": "9", "x264-params": "bframes=3:b-adapt=0:scenecut=0"}),
    "h264-open": ("libx264", {"g": "8", "x264-params": "bframes=3:b-adapt=0:scenecut=0:open-gop=1"}),
    "h264-refresh": ("libx264", {"g": "9", "x264-params": "intra-refresh=1:scenecut=0"}),
    "h264-bt709": ("libx264", {"g": "2", "colorspace": "bt709", "color_range": "pc"}),
    "hevc": ("libx265", {"g": "9", "preset": "ultrafast", "x265-params": f"{QUIET}:open-gop=0"}),
    "hevc-open": ("libx265", {"g": "6", "preset": "ultrafast", "x265-params": QUIET}),
    "av1": ("libsvtav1", {"g": "2", "preset": "10"}),
    "mpeg4": ("mpeg4", {"g": "9", "colorspace": "bt709"}),
    "mpeg4-open": ("mpeg4", {"g": "9", "bf": "2"}),
    "vp9": ("libvpx-vp9", {"g": "9", "deadline": "realtime"}),
    "mpeg2": ("mpeg2video", {"g": "9"}),  # which no store keeps
}


@functools.cache
def pictures(count, seed=0, height=64, width=80):
    """A camera that pans over a smooth landscape, so that no two frames are alike."""
    rng, (y, x) = np.random.default_rng(seed), np.mgrid[: height + count, : width + 2 * count]
    waves = (np.sin(x * a + y * b + phase) for a, b, phase in rng.uniform(0.03, 0.2, (3, 3)))
    landscape = (128 + 100 * np.stack(list(waves), axis=-1)).astype(np.uint8)
    return np.stack([landscape[t : t + height, 2 * t : 2 * t + width] for t in range(count)])


def write_video(path, kind, count, seed=0):
    """Returns its frames as a plain decoding from the start gives them."""
    codec, options = ENCODERS[kind]
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, FPS, options=dict(options), width=80, height=64)
        open_encoder(stream.codec_context)
        for picture in pictures(count, seed):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(picture, format="rgb24")))
        container.mux(stream.encode())
    with av.open(str(path)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


def packets(path):
    with av.open(str(path)) as container:
        return [bytes(packet) for packet in container.demux(video=0) if packet.size]


def write_dataset(root, cameras, spans):
    """Each camera has a kind, and one file for the episodes' spans of frames. Returns each row's frames."""
    total, rows = max(end for _, end in spans), np.concatenate([np.arange(*span) for span in spans])
    frames = {
        name: write_video(root / f"videos/{name}.mp4", kind, total, seed)[rows]
        for seed, (name, kind) in enumerate(cameras.items())
    }
    episodes = [
        {"episode_index": number, "length": end - start, "data/chunk_index": 0, "data/file_index": 0}
        | {
            f"videos/{name}/{key}": value
            for name in cameras
            for key, value in dict(
                chunk_index=0, file_index=0, from_timestamp=start / FPS, to_timestamp=end / FPS
            ).items()
        }
        for number, (start, end) in enumerate(spans)
    ]
    numbers = np.repeat(np.arange(len(spans)), [end - start for start, end in spans])
    tables = {
        "meta/episodes/chunk-000/file-000.parquet": pa.Table.from_pylist(episodes),
        "meta/tasks.parquet": pa.table({"task_index": [0], "task": ["pan"]}),
        "data/chunk-000/file-000.parquet": pa.table(
            {"observation.state": np.float32(rows), "action": np.float32(rows), "episode_index": numbers}
        ),
    }
    for name, table in tables.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(table, root / name)
    info = {
        "codebase_version": "v3.0",
        "fps": FPS,
        "features": {name: {"dtype": "video"} for name in cameras},
    }
    paths = {"data_path": "data/chunk-000/file-000.parquet", "video_path": "videos/{video_key}.mp4"}
    (root / "meta/info.json").write_text(json.dumps(info | paths))
    return frames
