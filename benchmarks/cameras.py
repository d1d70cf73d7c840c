"""Robot video: the size and time of an import, and items against LeRobot's own loader on torchcodec.

Each source is a LeRobot dataset of version 3 whose video is real footage, repeated until it has 100 MB. The
footage is not ours to ship: MMREPLAY_DATASETS names a folder with `cameras/so100_wrist.mp4` and `lerobot/`.
All files are cached. Both sides read the same random steps, in turns, and give uint8 frames.
"""

from __future__ import annotations

import argparse
import json
import math
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

os.environ["HF_HUB_OFFLINE"] = "1"  # before the imports, which read it
sys.path.append(sys.path.pop(0))  # or datasets.py here would hide the library that LeRobot needs

import av
import numpy as np
import pandas as pd
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from lerobot.datasets.video_utils import concatenate_video_files
from torch.utils.data import default_collate

import mmreplay

FOLDER = Path(os.environ.get("MMREPLAY_DATASETS", Path(__file__).parents[2] / "shared" / "data"))
FOOTAGE = {"SO-100": "cameras/so100_wrist.mp4", "GR00T": "lerobot/*/videos/*/*/*.mp4"}
CAMERA, STATE, JOINTS, BATCH = "observation.images.camera", "observation.state", 6, 64
# The offsets of the observations and of the actions.
ITEMS = {"1 frame, 50 actions": ([0], range(50)), "2 frames, 16 actions": ([-1, 0], range(-1, 15))}
PLACE = "chunk-{chunk_index:03d}/file-{file_index:03d}"
FIRST = PLACE.format(chunk_index=0, file_index=0)


def write_source(root: Path, clips: list[Path], repeats: int) -> int:
    """Each clip is an episode, and a step's state and action are its number. Returns the rate."""
    lengths = []
    for clip in clips:
        with av.open(str(clip)) as file:
            video = file.streams.video[0]
            lengths.append(video.frames)
            fps, shape = int(video.average_rate), [video.height, video.width, 3]
    lengths = np.array(lengths * repeats)
    ends, episodes = np.cumsum(lengths), np.arange(len(lengths))
    index = np.arange(ends[-1])
    frames = index - np.repeat(ends - lengths, lengths)
    vectors = list(np.repeat(index[:, None], JOINTS, 1).astype(np.float32))
    numbers = {"timestamp": np.float32(frames / fps), "frame_index": frames, "index": index}
    numbers |= {"episode_index": np.repeat(episodes, lengths), "task_index": 0 * index}
    about = {"episode_index": episodes, "length": lengths, "tasks": [["move"]] * len(lengths)}
    about |= {"dataset_from_index": ends - lengths, "dataset_to_index": ends}
    about |= {f"{of}/{key}_index": 0 for of in ("data", f"videos/{CAMERA}") for key in ("chunk", "file")}
    about |= {
        f"videos/{CAMERA}/from_timestamp": (ends - lengths) / fps,
        f"videos/{CAMERA}/to_timestamp": ends / fps,
    }
    tables = {
        f"data/{FIRST}": pd.DataFrame({STATE: vectors, "action": vectors, **numbers}),
        f"meta/episodes/{FIRST}": pd.DataFrame(about),
        "meta/tasks": pd.DataFrame({"task_index": [0]}, index=["move"]),
    }
    for name, table in tables.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        table.to_parquet(root / f"{name}.parquet")
    concatenate_video_files(clips * repeats, root / f"videos/{CAMERA}/{FIRST}.mp4")
    features = {CAMERA: {"dtype": "video", "shape": shape, "names": ["height", "width", "channels"]}}
    features |= dict.fromkeys((STATE, "action"), {"dtype": "float32", "shape": [JOINTS]})
    features |= {name: {"dtype": values.dtype.name, "shape": [1]} for name, values in numbers.items()}
    info = {"codebase_version": "v3.0", "fps": fps, "features": features, "total_tasks": 1}
    info |= {"total_episodes": len(lengths), "total_frames": len(index)}
    info |= {"data_path": f"data/{PLACE}.parquet", "video_path": f"videos/{{video_key}}/{PLACE}.mp4"}
    (root / "meta/info.json").write_text(json.dumps(info))
    return fps


def size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def timed(call: Callable[[], object]) -> tuple[float, float, object]:
    """The wall time, the CPU time of all threads, and the result."""
    wall, cpu = time.perf_counter(), time.process_time()
    result = call()
    return time.perf_counter() - wall, time.process_time() - cpu, result


def decode(clips: list[Path]) -> None:
    """From start to end, into RGB arrays, on all cores."""
    for clip in clips:
        with av.open(str(clip)) as file:
            file.streams.video[0].thread_type = "AUTO"
            converter = av.video.reformatter.VideoReformatter()
            for frame in file.decode(video=0):
                converter.reformat(frame, format="rgb24").to_ndarray()


def check(ours: list[dict], theirs: list[dict], error: float) -> None:
    """The two builds of FFmpeg may round colours differently, so frames get a mean `error`."""
    for own, other in zip(ours, theirs, strict=True):
        frames = np.moveaxis(other[CAMERA].numpy(), -3, -1)
        is_alike = (
            frames.dtype == own["obs"][CAMERA].dtype == np.uint8
            and np.abs(own["obs"][CAMERA].ravel() - frames.ravel().astype(np.int16)).mean() <= error
            and np.array_equal(own["action"].ravel(), other["action"].ravel())
            and np.array_equal(own["obs"][STATE].ravel(), other[STATE].ravel())
        )
        if not is_alike:
            raise RuntimeError("the two sides gave different items")


def read(source: Path, stores: dict, fps: int, item: tuple, rounds: int) -> dict[str, dict[str, float]]:
    """By contender, the median CPU time of an item that is read alone, and the wall time of a batch."""
    seen, acted = item
    offsets = {"action": acted} | (dict.fromkeys((CAMERA, STATE), seen) if seen != [0] else {})
    stamps = {key: [offset / fps for offset in each] for key, each in offsets.items()}
    theirs = LeRobotDataset(
        "local/cameras", source, delta_timestamps=stamps, video_backend="torchcodec", return_uint8=True
    )
    options = {"windows": {"obs": seen, "action": acted}, "fields": ["obs", "action", "info/task"]}
    getters = {name: partial(store.get, **options) for name, store in stores.items()}
    calls = {name: (lambda step, get=get: get([step]), get) for name, get in getters.items()}
    calls["LeRobot"] = theirs.__getitem__, lambda steps: default_collate(theirs.__getitems__(steps))
    names, rng = list(calls), np.random.default_rng(0)
    times = {name: {"item": [], "batch": []} for name in names}
    for number in range(rounds + 1):  # the first opens the decoders, and does not count
        singles, steps = (rng.integers(len(theirs), size=count).tolist() for count in (BATCH // 2, BATCH))
        results = {}
        for name in np.roll(names, number).tolist():
            one, many = calls[name]
            _, cpu, items = timed(lambda: list(map(one, singles)))  # noqa: B023
            wall, _, batch = timed(partial(many, steps))
            times[name]["item"].append(cpu / len(singles))
            times[name]["batch"].append(wall)
            results[name] = [*items, batch]
        for name in stores:
            check(results[name], results["LeRobot"], 4 if name == "jpeg" else 1)
    return {name: {key: statistics.median(each[1:]) for key, each in times[name].items()} for name in names}


def measure(clips: list[Path], folder: Path, megabytes: int, rounds: int) -> dict[str, str]:
    """The cells of one footage's column."""

    def cell(ours: float, theirs: float, scale: float, unit: str) -> str:
        own, other = (f"{value * scale:,.{2 if value * scale < 10 else 0}f}" for value in (ours, theirs))
        return f"{own} / {other} {unit} = **{ours / theirs:.2f}**"

    repeats = math.ceil(megabytes * 1e6 / sum(clip.stat().st_size for clip in clips))
    fps = write_source(source := folder / "source", clips, repeats)
    mmreplay.import_dataset(source, folder / "warm", episodes=[0])  # compiles
    decoding = repeats * statistics.median(timed(partial(decode, clips))[0] for _ in range(3))
    importing = statistics.median(
        timed(partial(mmreplay.import_dataset, source, folder / f"kept{turn}"))[0] for turn in range(3)
    )
    mmreplay.import_dataset(source, folder / "jpeg", compression="jpeg")
    os.sync()  # so that no writing goes on beside the reading
    cells = {
        "Size of the default import / the source's": cell(size(folder / "kept0"), size(source), 1e-6, "MB"),
        "Time of that import / of decoding the video": cell(importing, decoding, 1, "s"),
        'Size with `"jpeg"` / the source\'s': cell(size(folder / "jpeg"), size(source), 1e-6, "MB"),
    }
    with mmreplay.open(folder / "kept0") as kept, mmreplay.open(folder / "jpeg") as jpeg:
        for title, item in ITEMS.items():
            times = read(source, {"kept": kept, "jpeg": jpeg}, fps, item, rounds)
            for name, store in ("kept", ""), ("jpeg", ', with `"jpeg"`'):
                for key, work in (
                    ("item", "CPU time of an item"),
                    ("batch", f"Wall time of a batch of {BATCH}"),
                ):
                    cells[f"{work}{store}: {title}"] = cell(
                        times[name][key], times["LeRobot"][key], 1e3, "ms"
                    )
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("footage", nargs="*", default=list(FOOTAGE), help=f"some of {', '.join(FOOTAGE)}")
    parser.add_argument("--megabytes", type=int, default=100, help="the least size of a source")
    parser.add_argument("--rounds", type=int, default=4)
    arguments, columns = parser.parse_args(), {}
    for name in arguments.footage:
        if not (clips := sorted(FOLDER.glob(FOOTAGE[name]))):
            parser.error(f"there is no {FOLDER / FOOTAGE[name]}; MMREPLAY_DATASETS names the folder")
        with tempfile.TemporaryDirectory() as folder:
            columns[name] = measure(clips, Path(folder), arguments.megabytes, arguments.rounds)
    print(f"| Work: mmreplay / LeRobot | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
    for row in next(iter(columns.values())):
        print(f"| {row} | {' | '.join(cells[row] for cells in columns.values())} |")


if __name__ == "__main__":
    main()
