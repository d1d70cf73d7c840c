"""A LeRobot dataset of version 3: Parquet files with a row for each step, and videos that episodes share."""

import contextlib
import json
import math
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.spaces import Text

from mmreplay.errors import DatasetError, SchemaError
from mmreplay.formats.reading import option
from mmreplay.formats.stored import Stored
from mmreplay.formats.writers import lerobot_meta as meta
from mmreplay.formats.writers.common import segments
from mmreplay.formats.writers.lerobot_cameras import Camera, image_column, pixels
from mmreplay.formats.writers.lerobot_features import COUNTERS, Feature, added, features
from mmreplay.formats.writers.lerobot_stats import Stats, spacing
from mmreplay.formats.writers.lerobot_tasks import Tasks
from mmreplay.formats.writers.parquet import arrow_array
from mmreplay.formats.writing import Progress
from mmreplay.schema import trees
from mmreplay.schema.trees import Batch
from mmreplay.system.optional import require

_FLAGS = {"next.terminated": "terminated", "next.truncated": "truncated"}


def write(
    stored: Stored,
    draft: Path,
    dest: Path,
    progress: Progress,
    *,
    fps: float | None = None,
    task: str | None = None,
) -> None:
    if not isinstance(task, str | None):
        raise SchemaError(f"task must be text, not {task!r:.80}")
    # The later part of an episode that was cut in two has the newest id, but belongs with its video.
    stored.runs = np.sort(stored.runs, order="first")
    with contextlib.ExitStack() as stack:
        export = _Export(stored, draft, _rate(stored, fps), task, stack)
        for episode, start, batch, rows in segments(
            stored, stored.batches(export.fields, progress, encoded=True)
        ):
            export.add(episode, start, trees.take(batch, rows))
        export.finish()


def _rate(stored: Stored, fps: Any) -> Fraction:
    if fps is None and (fps := stored.store_info.get("fps")) is None:
        raise DatasetError(
            f"the format needs the steps a second, and info has no 'fps'; give {option('fps')}"
        )
    if isinstance(fps, bool) or not isinstance(fps, int | float | np.number) or not 0.001 <= fps <= 10_000:
        raise SchemaError(f"fps must be a number from 0.001 to 10,000, not {fps!r:.80}")
    return Fraction(float(fps)).limit_denominator(1001)  # which 29.97 needs


class _Export:
    def __init__(
        self, stored: Stored, root: Path, rate: Fraction, task: str | None, stack: contextlib.ExitStack
    ) -> None:
        self._stored, self._root, self._rate = stored, root, rate
        self._arrow = require("pyarrow", "arrow")
        self._tasks, self._infos, self._steps = Tasks(stored, task), meta.info_types(stored), 0
        self._features = {feature.name: feature for feature in features(stored)}
        self.fields: list[Any] = [
            *(each.path for each in self._features.values()),
            *self._tasks.fields,
            *_FLAGS.values(),
            "t",
        ]
        self._has_stamps = "features" in stored.store_info and "timestamp" in stored.spaces.get("extras", {})
        self.fields += [("extras", "timestamp")] * self._has_stamps
        self._restamped = set[int]()
        self._texts = self._constant_texts()
        self._features |= {key: Feature(key, (key,), Text(1)) for key in self._texts}
        self._flags = _FLAGS if self._needs_flags() else {}
        for name, dtype in (dict.fromkeys(self._flags, bool) | COUNTERS).items():
            self._features.setdefault(name, added(name, dtype))
        self._stats, self._spacing = self._new_stats(), spacing(len(stored))
        self._cameras = {
            name: stack.enter_context(contextlib.closing(Camera(root, feature, rate)))
            for name, feature in self._features.items()
            if feature.kind == "video"
        }
        self._data, self._episodes = (
            stack.enter_context(contextlib.closing(meta.Tables(root, template)))
            for template in (meta.DATA_PATH, meta.EPISODES_PATH)
        )

    def _constant_texts(self) -> list[str]:
        """An import moves a column of text to the infos if it changes within no episode. It moves back."""
        former = self._stored.store_info.get("features")
        keys = [
            key
            for key, kind in self._infos.items()
            if isinstance(former, dict) and key in former and key not in self._features and kind == "string"
        ]
        self._infos = {key: kind for key, kind in self._infos.items() if key not in keys}
        return keys

    def _needs_flags(self) -> bool:
        """Few datasets have them, so they are left out if an import would tell the same endings anyway."""
        runs, has_done = self._stored.runs, bool(self._features.keys() & {"next.done", "done", "dones"})
        if self._features.keys() & _FLAGS.keys() or runs["truncated"].any():
            return True
        if "reward" in self._stored.spaces:
            return not runs["terminated"].all()
        return not has_done and bool(runs["terminated"].any())

    def _new_stats(self) -> dict[str, Stats]:
        return {name: Stats(feature) for name, feature in self._features.items() if not feature.is_text}

    def add(self, episode: int, start: int, batch: Batch) -> None:
        """Takes steps of one episode, of which `start` came before."""
        if not start:
            self._begin(episode, batch)
        count = len(batch["t"])
        frames = start + np.arange(count)
        stamps = (frames / float(self._rate)).astype(np.float32)
        batch |= {"frame_index": frames, "timestamp": stamps, "index": self._steps + np.arange(count)}
        batch |= {
            "episode_index": np.full(count, episode),
            **dict.fromkeys(self._flags, np.zeros(count, bool)),
        }
        batch["task_index"] = self._tasks.numbers(episode, self._info, batch)
        batch |= {key: np.full(count, self._info.get(key) or "", object) for key in self._texts}
        self._used |= dict.fromkeys(batch["task_index"].tolist())
        if self._has_stamps:
            if not np.allclose(
                batch["extras"]["timestamp"].ravel(), batch["t"] / float(self._rate), atol=1e-4
            ):
                self._restamped.add(episode)
        # An import would take an ending without a reason for terminated, and so would most learners.
        if "reward" in self._stored.spaces:
            batch["truncated"] = batch["truncated"] | (batch["is_end"] & ~batch["terminated"])
        arrays = {}
        for name, feature in self._features.items():
            values = sample = feature.values(batch)
            if name in self._flags:
                values = sample = ((values.ravel() != 0) | batch[self._flags[name]]).astype(values.dtype)
            if feature.is_picture:
                sample = pixels(feature, values[frames % self._spacing == 0])
            if feature.kind == "video":
                self._cameras[name].add(values)
            elif feature.kind == "image":
                arrays[name] = image_column(feature, values)
            else:
                array = arrow_array(feature, values)
                arrays[name] = array.flatten() if feature.shape == (1,) else array  # LeRobot wants a number
            for stats in () if feature.is_text else (self._stats, self._own_stats):
                stats[name].add(sample, count)
        self._data.add(self._arrow.table(arrays))
        self._steps += count
        if batch["is_end"][-1]:
            self._end()

    def _begin(self, episode: int, batch: Batch) -> None:
        length = int(self._stored.runs["length"][episode])
        self._info, self._own_stats = meta.info_of(self._stored, episode), self._new_stats()
        self._used: dict[int, None] = {}
        self._row: dict[str, Any] = {"episode_index": episode, "tasks": [], "length": length}
        self._row |= {"dataset_from_index": self._steps, "dataset_to_index": self._steps + length}
        places: dict[str, Any] = {"data": self._data.begin(), "meta/episodes": self._episodes.begin()}
        for name, camera in self._cameras.items():
            file, first = camera.begin(self._features[name].values(batch)[0])
            span = {"from_timestamp": first / self._rate, "to_timestamp": (first + length) / self._rate}
            places[f"videos/{name}"] = meta.place(file) | {key: float(time) for key, time in span.items()}
        self._row |= {trees.name(path): value for path, value in trees.items(places)}

    def _end(self) -> None:
        row = self._row | {"tasks": [self._tasks.texts[number] for number in self._used]}
        for name, stats in self._own_stats.items():
            row |= {f"stats/{name}/{key}": value for key, value in stats.result().items()}
        arrays = {key: self._arrow.array([value]) for key, value in row.items()}
        arrays |= {key: self._arrow.array([self._info.get(key)], kind) for key, kind in self._infos.items()}
        self._episodes.add(self._arrow.table(arrays))

    def finish(self) -> None:
        stored, entries = self._stored, {name: feature.entry() for name, feature in self._features.items()}
        for name, camera in self._cameras.items():
            entries[name]["info"] = camera.finish(stored.notes)
        self._data.finish()
        self._episodes.finish()
        meta.write_tasks(self._root, self._tasks.texts)
        robot = stored.store_info.get("robot_type")
        info = {
            "codebase_version": "v3.0",
            "robot_type": robot if isinstance(robot, str) else None,
            "total_episodes": len(stored.runs),
            "total_frames": self._steps,
            "total_tasks": len(self._tasks.texts),
            "chunks_size": meta.CHUNK_FILES,
            "data_files_size_in_mb": meta.DATA_MB,
            "video_files_size_in_mb": meta.VIDEO_MB,
            "fps": math.floor(self._rate) if self._rate.denominator == 1 else float(self._rate),
            "splits": meta.splits(stored),
            "data_path": meta.DATA_PATH,
            "video_path": meta.VIDEO_PATH if self._cameras else None,
            "features": entries,
        }
        stats = {name: each.result() for name, each in self._stats.items()}
        for name, document in (("info", info), ("stats", stats)):
            (self._root / f"meta/{name}.json").write_text(json.dumps(document, indent=4))
        self._note()

    def _note(self) -> None:
        stored, runs = self._stored, self._stored.runs
        self._tasks.note()
        stored.note(runs["has_next_obs"].sum(), "left out the final observation[|s] of {} episode[|s]")
        if "reward" in stored.spaces:
            is_bare = ~runs["terminated"] & ~runs["truncated"]
            stored.note(
                is_bare.sum(), "marked {} [episode that ends|episodes that end] without a reason as truncated"
            )
        stored.note(
            len(self._restamped),
            "in {} episode[|s] the timestamps were not the steps' numbers over the rate, which they now are; "
            f"{option('rename', 'timestamp=NAME')} keeps the old ones too",
        )
        vectors = [each for each in self._features.values() if each.path[0] == "obs" and not each.is_picture]
        if vectors and not self._features.keys() & {"observation.state", "observation.environment_state"}:
            hint = option("rename", f"{trees.name(vectors[0].path)}=obs/state")
            stored.notes.append(f"LeRobot's policies look for observation.state; {hint} would make one")
