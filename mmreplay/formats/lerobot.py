"""LeRobot datasets of versions 2 and 3: a Parquet row for each frame, and videos beside them."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mmreplay.errors import DatasetError
from mmreplay.formats import folders
from mmreplay.formats import lerobot_tables as tables
from mmreplay.formats.lerobot_meta import Meta
from mmreplay.formats.reading import Columns, box, piece_rows
from mmreplay.formats.roles import Roles, Tally, Texts, choose, constant_texts, under
from mmreplay.formats.source import Source, Steps, with_next_obs
from mmreplay.formats.video import Video

_SURVEY_ROWS = 1024
_SIGNS = ("info.json", "episodes.jsonl", "tasks.jsonl", "tasks.parquet")


def matches(path: Path) -> bool:
    return bool(_roots(path))


@contextlib.contextmanager
def read(path: Path, *, columns: Columns = None) -> Iterator[Source]:
    meta, notes = Meta(folders.only(_roots(path), "meta/info.json")), list[str]()
    keys = ("codebase_version", "robot_type", "fps", "features")
    info = {key: meta.info[key] for key in keys if key in meta.info}
    info["tasks"] = {str(number): task for number, task in meta.tasks.items()}
    dataset = _Dataset(meta, columns, notes)
    with contextlib.closing(dataset.steps()) as steps:  # type: ignore[type-var]
        yield dataset.roles.source(with_next_obs(steps), total=dataset.total, info=info, notes=notes)


def _roots(path: Path) -> list[Path]:
    def is_dataset(folder: Path) -> bool:
        # Without info.json it is damaged. Taken for a Parquet log, it would lose its cameras unnoticed.
        return any((folder / "meta" / name).is_file() for name in _SIGNS)

    path = path.absolute()
    folder = path.parent if path.name == "info.json" else path
    if folder.name in ("meta", "data") and is_dataset(folder.parent):
        return [folder.parent]
    return folders.find(path, is_dataset, 1)


@dataclass
class _Episode:
    number: int
    first_time: float
    task: int | None  # if it has just one
    last_time: float = 0.0
    rows: int = 0


class _Dataset:
    def __init__(self, meta: Meta, columns: Columns, notes: list[str]) -> None:
        self._meta, self._notes, self._tally = meta, notes, Tally(notes)
        self._listed: dict[str, list[int]] = {}
        for episode in meta.episodes:
            self._listed.setdefault(meta.data_file(episode), []).append(episode)
        self._columns = self._find_columns()
        self._texts = {name: Texts() for name, column in self._columns.items() if column.kind == "text"}
        self._files = {name: self._survey(name) for name in self._listed}
        self.total = sum(episode.rows for episodes in self._files.values() for episode in episodes)
        found = {str(path.relative_to(meta.root)) for path in meta.root.glob("data/*/*.parquet")}
        if unlisted := sorted(found - self._listed.keys()):
            notes.append(f"skipped {len(unlisted):,} files that meta/episodes omits, such as {unlisted[0]}")
        cameras = self._find_cameras()
        spaces = {name: column.space for name, column in self._columns.items()} | cameras
        spaces |= {name: seen.space() for name, seen in self._texts.items()}
        spaces.pop("episode_index", None)
        chosen = choose(columns, self._usual(spaces, cameras), spaces)
        self._constants = constant_texts(self._texts, chosen)
        self._cameras = {name: space.shape for name, space in cameras.items()}
        self.roles = Roles({name: spaces[name] for name in spaces if name not in self._constants}, chosen)
        self._videos: dict[str, Video] = {}

    def _usual(self, names: dict[str, Any], cameras: dict[str, Any]) -> dict[str, list[str]]:
        pictures = [*cameras, *(name for name, column in self._columns.items() if column.kind == "image")]
        seen = under("observation", names, ".") or under("state", names, ".")
        action = ["action"] if "action" in names else under("action", names, ".") or under("actions", names)
        return {
            "obs": list(dict.fromkeys([*seen, *pictures])),
            "action": action,
            "reward": under("next.reward", names) or under("reward", names),
            "terminated": [],
            "truncated": [],
        }

    def _find_columns(self) -> dict[str, tables.Column]:
        root, features = self._meta.root, self._meta.info["features"]
        for name in self._listed:
            with tables.opened(root, name) as file:
                first = next(tables.batches(file, file.schema_arrow.names, 1, name), None)
            if first is not None:
                break
        else:
            raise DatasetError("it holds no step")
        columns = {}
        for name in first.schema.names:
            column = tables.Column(root, name, first[name], features.get(name, {}).get("shape"))
            if column.kind != "other":
                columns[name] = column
            elif features.get(name, {}).get("dtype") != "video":
                self._notes.append(f"skipped {name}: it is empty, or {first[name].type} cannot be stored")
        for name, feature in features.items():
            if name not in first.schema.names and feature["dtype"] != "video":
                self._notes.append(f"skipped {name}: info.json declares it, but there is no such column")
        return columns

    def _find_cameras(self) -> dict[str, Any]:
        meta, cameras = self._meta, {}
        for camera, feature in meta.info["features"].items():
            if feature["dtype"] != "video" or camera in self._columns:
                continue
            files = list(dict.fromkeys(meta.video_file(episode, camera) for episode in meta.episodes))
            present = [name for name in files if name and folders.inside(meta.root, name).exists()]
            if not present:
                self._notes.append(f"skipped the camera {camera}: its video files are absent")
                continue
            if missing := set(files) - set(present):
                raise DatasetError(f"{min(name or f'a video of {camera}' for name in missing)} is missing")
            with contextlib.closing(Video(folders.existing(meta.root, present[0]), present[0])) as video:
                cameras[camera] = box(camera, video.shape, np.uint8)
        fps = meta.info.get("fps")
        if cameras and not (isinstance(fps, int | float) and 0 < fps < math.inf):
            raise DatasetError(f"meta/info.json has videos, but {fps!r} for fps")
        return cameras

    def _survey(self, name: str) -> list[_Episode]:
        """A first pass over the light columns, for the episodes' extents and the lengths of texts."""
        listed, episodes = self._listed[name], list[_Episode]()
        light = ["timestamp", "task_index", "episode_index", *self._texts]
        light = [key for key in dict.fromkeys(light) if key in self._columns] or list(self._columns)[:1]
        with tables.opened(self._meta.root, name) as file:
            for key in file.schema_arrow.names:
                if key not in self._columns and not any(f"skipped {key}:" in note for note in self._notes):
                    if self._meta.info["features"].get(key, {}).get("dtype") != "video":
                        self._notes.append(f"skipped {key}: only some of the files have it")
            for batch in tables.batches(file, light, _SURVEY_ROWS, name):
                values = {key: self._columns[key].read(batch[key]).reshape(-1) for key in light}
                numbers = np.full(len(batch), listed[0])
                if self._meta.shares_files or len(listed) > 1:
                    numbers = values["episode_index"]
                starts = [0, *(np.flatnonzero(np.diff(numbers)) + 1).tolist()]
                for start, stop in zip(starts, [*starts[1:], len(batch)], strict=True):
                    self._see(episodes, int(numbers[start]), {k: v[start:stop] for k, v in values.items()})
                    episodes[-1].rows += stop - start
        found = sorted(episode.number for episode in episodes)
        if found != listed and (found or any(self._meta.episodes[n].get("length") != 0 for n in listed)):
            odd = min(set(found) ^ set(listed), default=None)
            cause = "mixes its episodes" if odd is None else f"and meta/episodes disagree on episode {odd}"
            raise DatasetError(f"{name} {cause}")
        return episodes

    def _see(self, episodes: list[_Episode], number: int, values: dict[str, np.ndarray]) -> None:
        times, tasks = values.get("timestamp", np.zeros(1)), values.get("task_index")
        if not episodes or episodes[-1].number != number:
            episodes.append(_Episode(number, float(times[0]), None if tasks is None else int(tasks[0])))
        episodes[-1].last_time = float(times[-1])
        if tasks is not None and (tasks != episodes[-1].task).any():
            episodes[-1].task = None
        for name, seen in self._texts.items():
            seen.see(number, values[name])

    def steps(self) -> Iterator[Steps]:
        size = min(max(1, self.total), piece_rows(self.roles.row_bytes))
        try:
            for name, episodes in self._files.items():
                with tables.opened(self._meta.root, name) as file:
                    batches = tables.batches(file, list(self._columns), size, name)
                    batch: Any = ()
                    for episode in episodes:
                        done = 0
                        while done < episode.rows:
                            batch = batch if len(batch) else next(batches)
                            rows, batch = batch[: episode.rows - done], batch[episode.rows - done :]
                            yield self._piece(episode, done, rows)
                            done += len(rows)
        finally:
            for video in self._videos.values():
                video.close()
        self._tally.finish()

    def _piece(self, episode: _Episode, done: int, rows: Any) -> Steps:
        values = {name: column.read(rows[name]) for name, column in self._columns.items()}
        places, shifted = done + np.arange(len(rows)), False
        for camera in self._cameras:
            stamps = values["timestamp"] if "timestamp" in values else places / self._meta.info["fps"]
            values[camera], shift = self._frames(camera, episode, stamps.astype(np.float64).reshape(-1))
            shifted |= bool(shift)
        piece = self.roles.steps(values, places == episode.rows - 1)
        if not done:
            info = self._meta.episode_info(episode.number) | {key: values[key][0] for key in self._constants}
            if episode.task in self._meta.tasks:
                info.setdefault("task", self._meta.tasks[episode.task])
            piece.infos = {0: info}
            if shifted:
                self._tally.count("timestamps start late and outlast the video, so the first counts as 0")
            if self._meta.episodes[episode.number].get("length", episode.rows) != episode.rows:
                self._tally.count("the length in meta/episodes is not the number of rows, which were trusted")
        return piece

    def _frames(self, camera: str, episode: _Episode, stamps: np.ndarray) -> tuple[np.ndarray, float]:
        """The frames, and how much was taken off the timestamps to find them."""
        name, video = str(self._meta.video_file(episode.number, camera)), self._videos.get(camera)
        if video is None or video.name != name:
            if video is not None:
                video.close()
            video = self._videos[camera] = Video(folders.existing(self._meta.root, name), name)
            if video.shape != self._cameras[camera]:
                raise DatasetError(f"{name} has frames of {video.shape}, not {self._cameras[camera]}")
        start, end = self._meta.video_span(episode.number, camera)
        tolerance = 0.5 / self._meta.info["fps"]
        latest = (end if end is not None else video.end or math.inf) - start - tolerance
        # Some writers stamp a row with the time after its step, but start the video at 0 all the same.
        shift = episode.first_time if episode.last_time > latest else 0.0
        times = stamps - shift
        # In a shared file, a time beyond the span would quietly find another episode's frame.
        fits = (times >= -tolerance) & (times <= (math.inf if end is None else latest))
        if not fits.all():
            raise DatasetError(f"{name} has no frame at {stamps[~fits][0]:.3f} s of episode {episode.number}")
        return video.frames(start + times, tolerance), shift
