"""Small LeRobot datasets of version 3 to import, and a plain reading of those that an export wrote."""

import json
from fractions import Fraction

import av
import numpy as np
import pandas as pd

from mmreplay.formats.writers.mp4 import open_encoder

CAMERA, STATE, FPS, TASKS = "observation.images.top", "observation.state", 30, ["lift", "stack", "wave"]
LENGTHS = (13, 11, 1, 15, 8)  # against groups of 8 frames, the second episode starts between key frames
STARTS = np.cumsum([0, *LENGTHS])
PLACE = "chunk-{chunk_index:03d}/file-{file_index:03d}"
FIRST = PLACE.format(chunk_index=0, file_index=0)
_X265 = "log-level=none:keyint=8:min-keyint=8:scenecut=0"
# The encoder, its pixels and its options. In "hevc-open" three frames of a group need the next key frame,
# and in those named "lead" one does, as in LeRobot's own HEVC.
CODECS = {
    "h264": ("libx264", "yuv420p", {"x264-params": "keyint=8:scenecut=0:bframes=3:b-adapt=0"}),
    "h264-709": ("libx264", "yuv444p", {"x264-params": "keyint=8:scenecut=0:colormatrix=bt709:fullrange=on"}),
    "hevc": ("libx265", "yuv420p", {"x265-params": f"{_X265}:open-gop=0:bframes=3:b-adapt=0"}),
    "hevc-cra": ("libx265", "yuv420p", {"x265-params": f"{_X265}:open-gop=1:bframes=0"}),
    "hevc-open": ("libx265", "yuv420p", {"x265-params": f"{_X265}:open-gop=1:bframes=3:b-adapt=0"}),
    "hevc-lead": ("libx265", "yuv420p", {"x265-params": f"{_X265}:open-gop=1:bframes=1:b-adapt=0"}),
    "hevc-10": ("libx265", "yuv420p10le", {"x265-params": f"{_X265}:open-gop=0"}),
    "av1": ("libsvtav1", "yuv420p", {"g": "8", "preset": "12"}),
    "vp9": ("libvpx-vp9", "yuv420p", {"g": "8", "keyint_min": "8", "crf": "20"}),
    "mpeg4": ("mpeg4", "yuv420p", {"g": "8", "qmax": "3", "sc_threshold": "1000000000"}),
    "mpeg4-lead": ("mpeg4", "yuv420p", {"g": "8", "bf": "1", "qmax": "3", "sc_threshold": "1000000000"}),
    "depth": ("libx265", "gray12le", {"x265-params": f"{_X265}:open-gop=0:lossless=1"}),
}


def scene(number, shape=(64, 96)):
    """Coloured waves that move so fast that no frame can be taken for its neighbour."""
    y, x = np.indices(shape)
    waves = [np.sin(x / (7 + tone) + y / (15 - 3 * tone) + number * (0.5 + 0.17 * tone)) for tone in range(3)]
    return (128 + 90 * np.stack(waves, -1)).astype(np.uint8)


def write(root, codec="h264", offset=0, tasks=TASKS):
    """A step's state is its number, from `offset` on."""
    encoder, pixels, options = CODECS[codec]
    (video := root / f"videos/{CAMERA}/{FIRST}.mp4").parent.mkdir(parents=True)
    index, is_depth = np.arange(STARTS[-1]), codec == "depth"
    with av.open(str(video), "w") as file:
        stream = file.add_stream(encoder, FPS, options, width=96, height=64, pix_fmt=pixels)
        open_encoder(stream.codec_context)
        for number in index.tolist():
            picture = scene(number + offset)
            given = (picture[..., 0].astype(np.uint16) * 15, pixels) if is_depth else (picture, "rgb24")
            frame = av.VideoFrame.from_ndarray(*given)
            frame.pts, frame.time_base = number, Fraction(1, FPS)
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    episodes, frames = np.repeat(range(5), LENGTHS), index - np.repeat(STARTS[:-1], LENGTHS)
    vectors = np.float32([index + offset, np.sin(index)]).T
    numbers = {"next.reward": np.float32(index / 4), "next.done": np.isin(index + 1, STARTS)}
    numbers |= {"timestamp": np.float32(frames / FPS), "frame_index": frames, "episode_index": episodes}
    numbers |= {"index": index, "task_index": episodes % 3}
    columns = {
        STATE: list(vectors),
        "action": list(-vectors),
        **numbers,
        "operator": [f"arm {e}" for e in episodes],
    }
    about = {"episode_index": range(5), "length": LENGTHS, "tasks": [[tasks[e % 3]] for e in range(5)]}
    about |= {"dataset_from_index": STARTS[:-1], "dataset_to_index": STARTS[1:]}
    about |= {f"{of}/{key}_index": 0 for of in ("data", f"videos/{CAMERA}") for key in ("chunk", "file")}
    about |= {
        f"videos/{CAMERA}/from_timestamp": STARTS[:-1] / FPS,
        f"videos/{CAMERA}/to_timestamp": STARTS[1:] / FPS,
    }
    for name, table in {
        f"data/{FIRST}": pd.DataFrame(columns),
        f"meta/episodes/{FIRST}": pd.DataFrame(about),
        "meta/tasks": pd.DataFrame({"task_index": range(3)}, index=tasks),
    }.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        table.to_parquet(root / f"{name}.parquet")
    camera = {
        "dtype": "video",
        "shape": [64, 96, 1 if is_depth else 3],
        "names": ["height", "width", "channels"],
    }
    if is_depth:
        camera["info"] = {"is_depth_map": True, "video.depth_min": 0.2, "video.depth_max": 3.0}
    features = dict.fromkeys((STATE, "action"), {"dtype": "float32", "shape": [2], "names": ["pan", "grip"]})
    features |= {
        name: {"dtype": each.dtype.name, "shape": [1], "names": None} for name, each in numbers.items()
    }
    features |= {"operator": {"dtype": "string", "shape": [1], "names": None}, CAMERA: camera}
    info = {
        "codebase_version": "v3.0",
        "robot_type": "so100",
        "fps": FPS,
        "features": features,
        "total_tasks": 3,
    }
    info |= {"total_episodes": 5, "total_frames": len(index), "splits": {"train": "0:4", "test": "4:5"}}
    info |= {"data_path": f"data/{PLACE}.parquet", "video_path": f"videos/{{video_key}}/{PLACE}.mp4"}
    (root / "meta/info.json").write_text(json.dumps(info))
    return root


def read(root):
    """info.json, the episodes, and the steps with their `task` and their frames, decoded from the start."""
    info = json.loads((root / "meta/info.json").read_text())
    episodes, steps = (
        pd.concat(map(pd.read_parquet, sorted(root.glob(f"{name}/*/*.parquet"))), ignore_index=True)
        for name in ("meta/episodes", "data")
    )
    values = {name: np.array(list(column.to_numpy())) for name, column in steps.items()}
    values["task"] = np.array(
        pd.read_parquet(root / "meta/tasks.parquet").index[values["task_index"]].tolist()
    )
    for name in (name for name, feature in info["features"].items() if feature["dtype"] == "video"):
        parts, files = [], {}
        for _, row in episodes.iterrows():
            place = {key: row[f"videos/{name}/{key}"] for key in ("chunk_index", "file_index")}
            if (path := root / info["video_path"].format(video_key=name, **place)) not in files:
                files[path] = _frames(path, info["fps"])
            start, stop = (
                round(row[f"videos/{name}/{key}_timestamp"] * info["fps"]) for key in ("from", "to")
            )
            parts.append(files[path][start:stop])
        values[name] = np.concatenate(parts)
        assert sum(map(len, files.values())) == len(values[name]), "a file holds frames that no step has"
    return info, episodes, values


def _frames(path, fps):
    with av.open(str(path)) as file:
        file.streams.video[0].codec_context.options = {"err_detect": "crccheck+explode"}
        frames = list(file.decode(video=0))
    np.testing.assert_allclose([frame.time for frame in frames], np.arange(len(frames)) / fps, atol=1e-5)
    if frames[0].format.name == "gray12le":
        return np.stack([frame.to_ndarray()[..., None] for frame in frames])
    return np.stack([frame.to_ndarray(format="rgb24") for frame in frames])


def errors(frames, expected):
    """The mean difference in each frame."""
    assert frames.shape == expected.shape
    return np.abs(frames.astype(np.int32) - expected).reshape(len(frames), -1).mean(1)
