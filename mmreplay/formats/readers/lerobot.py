"""LeRobot datasets of versions 2 and 3: a Parquet row for each frame, and videos beside them."""

import contextlib
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from mmreplay.errors import DatasetError
from mmreplay.formats.choice import Choice
from mmreplay.formats.containers import arrow, folders
from mmreplay.formats.containers.video import Video
from mmreplay.formats.named.roles import Roles, Texts, choose, constant_texts, episode_notes, lone_done, under
from mmreplay.formats.readers.lerobot_columns import Column
from mmreplay.formats.readers.lerobot_meta import Meta
from mmreplay.formats.reading import Columns, blamed, box, main_split, piece_rows, space_bytes
from mmreplay.formats.source import Source, Steps, with_endings, with_next_obs
from mmreplay.schema import trees
from mmreplay.system.markup import worded

_SURVEY_ROWS = 1024
_COUNTERS = ("timestamp", "frame_index", "task_index", "episode_index")
_SIGNS = ("info.json", "episodes.jsonl", "tasks.jsonl", "tasks.parquet")


def matches(path: Path) -> bool:
    return bool(_roots(path))


@contextlib.contextmanager
def read(
    path: Path, *, choice: Choice, columns: Columns = None, ending: str | None = None
) -> Iterator[Source]:
    meta, notes = Meta(folders.only(_roots(path), "meta/info.json")), list[str]()
    keys = ("codebase_version", "robot_type", "fps", "features")
    info = {key: meta.info.values[key] for key in keys if key in meta.info.values}
    info["tasks"] = {str(number): task for number, task in meta.tasks.items()}
    with contextlib.suppress(DatasetError):  # only videos cannot do without it
        info["fps"] = int(meta.fps) if meta.fps.is_integer() else meta.fps
    with contextlib.ExitStack() as stack:
        videos: dict[str, Video] = {}
        stack.callback(lambda: [video.close() for video in videos.values()])
        dataset = _Dataset(meta, columns, notes, choice, videos)
        if names := dataset.names():
            info["names"] = names
        if depth := dataset.depth():
            info["depth"] = depth
        steps = stack.enter_context(contextlib.closing(dataset.steps()))  # type: ignore[type-var]
        source = dataset.roles.source(
            with_next_obs(steps), total=dataset.total, info=info, notes=notes, is_chosen=True
        )
        yield with_endings(source, ending)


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
    frame_index: int = 0  # of its latest row
    restarts: list[int] = field(default_factory=list)  # the rows at which frame_index falls back to 0


class _Dataset:
    def __init__(
        self, meta: Meta, columns: Columns, notes: list[str], choice: Choice, videos: dict[str, Video]
    ) -> None:
        """It keeps each camera's open file in `videos`, for the caller to close."""
        self._meta, self._notes, self._remarks, self._videos = meta, notes, Counter[str](), videos
        self._wanted, self._splits = choice.among(meta.episodes), meta.splits(notes)
        self._listed: dict[str, list[int]] = {}
        for episode in meta.episodes:
            self._listed.setdefault(meta.data_file(episode), []).append(episode)
        found = (str(path.relative_to(meta.root)) for path in meta.root.glob("data/*/*.parquet"))
        self._unlisted = sorted(set(found) - self._listed.keys())
        # As after a download of some episodes, the files of the others may be absent.
        self._listed = {name: each for name, each in self._listed.items() if self._wanted.intersection(each)}
        self._columns, problems = self._find_columns()
        cameras = self._find_cameras(choice)
        names = [name for name in (*self._columns, *problems, *cameras) if name != "episode_index"]
        chosen = choose(columns, self._usual(names, cameras), names)
        kept = set(trees.leaves(Roles.nests(names, chosen, choice)))
        self._unread = {name for name in names if name not in kept and self._is_bulky(name)}
        self._columns = {name: each for name, each in self._columns.items() if name not in self._unread}
        self._cameras = {camera: self._space(camera) for camera in cameras if camera in kept}
        self._needed = {"episode_index", *(name for each in chosen.values() for name in each)} - self._unread
        for name, problem in problems.items():
            if name not in self._unread:
                self._skip(name, problem)
        self._texts = {name: Texts() for name, column in self._columns.items() if column.kind == "text"}
        self._files = self._find_episodes()
        self.total = sum(e.rows for each in self._files.values() for e in each if e.number in self._wanted)
        spaces = {name: column.space for name, column in self._columns.items()} | self._cameras
        spaces |= {name: seen.space() for name, seen in self._texts.items()}
        spaces.pop("episode_index", None)
        self._constants = constant_texts(self._texts, chosen)
        spaces = {name: space for name, space in spaces.items() if name not in self._constants}
        self._constants = [name for name in self._constants if name in kept]
        self.roles = Roles(spaces, chosen, lone_done(spaces, chosen), choice)

    def _is_bulky(self, name: str) -> bool:
        """Other columns are read even if they are dropped, since they may give times, tasks or endings."""
        return name not in self._columns or self._columns[name].kind == "image"

    def names(self) -> dict[str, list[str]]:
        """Those of each field's numbers, such as its joints."""
        spaces: dict[str, Any] = {k: each.space for k, each in self._columns.items() if each.kind == "number"}
        found = {name: self._meta.names(name) for name, space in spaces.items() if len(space.shape) < 2}
        return self.roles.by_field({k: v for k, v in found.items() if len(v) == math.prod(spaces[k].shape)})

    def depth(self) -> dict[str, Any]:
        cameras = (name for name, space in self._cameras.items() if space.shape[2] == 1)
        return self.roles.by_field({c: self._meta.depth_scale(c) for c in cameras if self._meta.is_depth(c)})

    def _usual(self, names: list[str], cameras: list[str]) -> dict[str, list[str]]:
        pictures = [name for name, column in self._columns.items() if column.kind == "image"]
        seen = under("observation", names, ".") or under("state", names, ".")
        action = ["action"] if "action" in names else under("action", names, ".") or under("actions", names)
        usual = {"obs": list(dict.fromkeys([*seen, *cameras, *pictures])), "action": action}
        for key in ("reward", "terminated", "truncated"):
            usual[key] = under(f"next.{key}", names) or under(key, names)
        return usual

    def _skip(self, name: str, problem: DatasetError) -> None:
        """A problem in a side column costs only that column."""
        if name in self._needed:
            raise problem
        self._columns.pop(name, None)
        self._notes.append(f"skipped {name}: {problem}")

    def _find_columns(self) -> tuple[dict[str, Column], dict[str, DatasetError]]:
        meta = self._meta
        names = [
            name for name in (*self._listed, *self._unlisted) if folders.inside(meta.root, name).exists()
        ]
        if not names:
            raise DatasetError(
                f"{min(self._listed)} is missing, and so is all that data_path in meta/info.json names"
            )
        for name in names:
            with meta.opened(name) as file:
                first = next(arrow.batches(file, 1, file.schema_arrow.names), None)
            if first is not None:
                break
        else:
            raise DatasetError("it holds no step")
        columns, problems = {}, {}
        for key in first.schema.names:
            try:
                column = Column(meta.root, key, first[key], meta.shape(key))
            except DatasetError as problem:
                problems[key] = DatasetError(f"in {name}: {problem}")
                continue
            if column.kind != "other":
                columns[key] = column
            elif key not in meta.cameras:
                self._notes.append(f"skipped {key}: it is empty, or {first[key].type} cannot be stored")
        for key in meta.features:
            if key not in first.schema.names and key not in meta.cameras:
                if (video := meta.video_file(min(self._wanted), key)) and (meta.root / video).exists():
                    raise DatasetError(
                        f'dtype in {meta.features[key].name} must be "video", as {video} exists'
                    )
                self._notes.append(f"skipped {key}: info.json declares it, but there is no such column")
        return columns, problems

    def _find_cameras(self, choice: Choice) -> list[str]:
        cameras = []
        for camera in (name for name in self._meta.cameras if name not in self._columns):
            if any(self._video_files(camera).values()) or choice.drops(("obs", camera)):
                cameras.append(camera)
            else:
                self._notes.append(f"skipped the camera {camera}: its video files are absent")
        return cameras

    def _video_files(self, camera: str) -> dict[str | None, bool]:
        """Those of the chosen episodes, and whether each is there."""
        meta = self._meta
        names = dict.fromkeys(meta.video_file(episode, camera) for episode in sorted(self._wanted))
        return {name: bool(name and folders.inside(meta.root, name).exists()) for name in names}

    def _space(self, camera: str) -> Any:
        files = self._video_files(camera)
        if missing := [name or f"a video of {camera}" for name, is_there in files.items() if not is_there]:
            raise DatasetError(f"{min(missing)} is missing")
        video = self._videos[camera] = self._open(camera, str(next(iter(files))))
        return box(camera, video.shape, video.dtype)

    def _open(self, camera: str, name: str, like: Video | None = None) -> Video:
        return Video(folders.existing(self._meta.root, name), name, self._meta.is_depth(camera), like)

    def _find_episodes(self) -> dict[str, list[_Episode]]:
        """LeRobot's converter to v3 lists some episodes under the wrong file, so the rows decide."""
        meta = self._meta
        files = {name: self._survey(name) for name in self._listed if (meta.root / name).exists()}
        absent = {number for number in self._wanted if meta.length(number) != 0}
        absent -= {episode.number for episodes in files.values() for episode in episodes}
        for name in self._unlisted if meta.shares_files else ():
            if absent and absent & (numbers := {each.number for each in self._survey(name)}):
                files[name], absent = self._survey(name), absent - numbers
        if absent:
            name = meta.data_file(min(absent))
            cause = f"lacks episode {min(absent)}" if name in files else "is missing"
            raise DatasetError(f"{name} {cause}; meta/episodes and data_path in meta/info.json lead there")
        unseen = set(meta.episodes)
        for name, episodes in files.items():
            for number in (episode.number for episode in episodes):
                if number not in unseen:
                    cause = "are not all together" if number in meta.episodes else "are not in meta/episodes"
                    raise DatasetError(f"{name} has rows of episode {number}, which {cause}")
                unseen.remove(number)
        if left := [name for name in self._unlisted if name not in files]:
            self._notes.append(
                worded(len(left), f"skipped {{}} file[|s] that meta/episodes omits, such as {left[0]}")
            )
        return dict(sorted(files.items(), key=lambda item: [episode.number for episode in item[1]]))

    def _survey(self, name: str) -> list[_Episode]:
        """A first pass, for the episodes' extents, the lengths of texts, and problems in side columns."""
        episodes = list[_Episode]()
        with self._meta.opened(name) as file:
            for batch, values in self._light_columns(file, name):
                if self._meta.shares_files or len(self._listed[name]) > 1:
                    if (numbers := values.get("episode_index")) is None:
                        raise DatasetError(f"{name} lacks the column episode_index")
                else:
                    numbers = np.full(len(batch), self._listed[name][0])
                starts = [0, *(np.flatnonzero(np.diff(numbers)) + 1).tolist()]
                for start, stop in zip(starts, [*starts[1:], len(batch)], strict=True):
                    self._see(episodes, int(numbers[start]), {k: v[start:stop] for k, v in values.items()})
                    episodes[-1].rows += stop - start
        return episodes

    def _light_columns(self, file: Any, name: str) -> Iterator[tuple[Any, dict[str, np.ndarray]]]:
        """Batches, with the values of all but the observations, actions and pictures, which can be large."""
        present = file.schema_arrow.names
        for key in [key for key in self._columns if key not in present]:
            self._skip(key, DatasetError(f"{name} lacks the column {key}"))
        for key in present:
            is_known = key in self._columns or key in self._meta.cameras or key in self._unread
            if not is_known and not any(note.startswith(f"skipped {key}:") for note in self._notes):
                self._notes.append(f"skipped {key}: only some of the files have it")
        light = [
            key
            for key, column in self._columns.items()
            if column.kind != "image" and (key not in self._needed or key in (*_COUNTERS, *self._texts))
        ]
        size = sum(space_bytes(space) for key in light if (space := self._columns[key].space) is not None)
        for batch in arrow.batches(file, min(_SURVEY_ROWS, piece_rows(size)), light or present[:1]):
            values = {}
            for key in (key for key in light if key in self._columns):
                try:
                    with blamed(f"in {name}"):
                        values[key] = self._columns[key].read(batch[key]).reshape(len(batch), -1)[:, 0]
                except DatasetError as problem:
                    self._skip(key, problem)
            self._texts = {key: seen for key, seen in self._texts.items() if key in self._columns}
            yield batch, values

    def _see(self, episodes: list[_Episode], number: int, values: dict[str, np.ndarray]) -> None:
        times, tasks = values.get("timestamp", np.zeros(1)), values.get("task_index")
        if not episodes or episodes[-1].number != number:
            episodes.append(_Episode(number, float(times[0]), None if tasks is None else int(tasks[0])))
        episode = episodes[-1]
        episode.last_time = float(times[-1])
        if tasks is not None and (tasks != episode.task).any():
            episode.task = None
        if (frames := values.get("frame_index")) is not None:
            falls = (frames == 0) & (np.r_[episode.frame_index, frames[:-1]] != 0)
            episode.restarts += (episode.rows + np.flatnonzero(falls)).tolist()
            episode.frame_index = frames[-1]
        for name, seen in self._texts.items():
            seen.see(number, values[name])

    def steps(self) -> Iterator[Steps]:
        pixels = sum(map(space_bytes, self._cameras.values()))
        size = min(max(1, self.total), piece_rows(self.roles.row_bytes - pixels))
        for name, episodes in self._files.items():
            with self._meta.opened(name) as file:
                batches = arrow.batches(file, size, list(self._columns))
                batch: Any = ()
                for episode in episodes:
                    done = 0
                    while done < episode.rows:
                        batch = batch if len(batch) else next(batches)
                        count = min(episode.rows - done, self._most_frames(episode))
                        rows, batch = batch[:count], batch[count:]
                        if episode.number in self._wanted:
                            yield self._piece(name, episode, done, rows)
                        done += len(rows)
        self._notes += episode_notes(self._remarks)

    def _most_frames(self, episode: _Episode) -> int:
        cameras = self._cameras if episode.number in self._wanted else ()
        return piece_rows(sum(self._video(camera, episode).frame_bytes for camera in cameras))

    def _video(self, camera: str, episode: _Episode) -> Video:
        name, video = str(self._meta.video_file(episode.number, camera)), self._videos[camera]
        if video.name != name:
            video.close()
            video = self._videos[camera] = self._open(camera, name, video)
            found, first = (f"{each.dtype} {each.shape}" for each in (video, self._cameras[camera]))
            if found != first:
                raise DatasetError(f"{name} has frames of {found}, not {first}")
        return video

    def _piece(self, file: str, episode: _Episode, done: int, rows: Any) -> Steps:
        with blamed(f"in {file}"):
            values = {name: column.read(rows[name]) for name, column in self._columns.items()}
        places, shifted = done + np.arange(len(rows)), False
        for camera in self._cameras:
            stamps = values["timestamp"] if "timestamp" in values else places / self._meta.fps
            stamps = stamps.astype(np.float64).reshape(-1)
            values[camera], shift = self._frames(camera, episode, places, stamps)
            shifted |= bool(shift)
        piece = self.roles.steps(values, np.isin(places + 1, [*episode.restarts, episode.rows]))
        if len(starts := np.flatnonzero(np.isin(places, [0, *episode.restarts]))):
            info = self._meta.episode_info(episode.number) | {key: values[key][0] for key in self._constants}
            if episode.task in self._meta.tasks:
                info.setdefault("task", self._meta.tasks[episode.task])
            if self._splits:
                own = [name for name, numbers in self._splits.items() if episode.number in numbers]
                info.setdefault("split", main_split(own))
            piece.infos = dict.fromkeys(starts.tolist(), info)
        if not done:
            if shifted:
                self._remarks["timestamps start late and outlast the video, so the first counts as 0"] += 1
            if episode.restarts:
                self._remarks["frame_index starts again, so a new episode was begun there"] += 1
            if self._meta.length(episode.number) not in (None, episode.rows):
                self._remarks["the length in meta/episodes is wrong, so the rows were trusted"] += 1
        return piece

    def _frames(
        self, camera: str, episode: _Episode, places: np.ndarray, stamps: np.ndarray
    ) -> tuple[np.ndarray, float]:
        """The frames, and how much was taken off the timestamps to find them."""
        video = self._video(camera, episode)
        start, end = self._meta.video_span(episode.number, camera)
        tolerance = 0.5 / self._meta.fps
        span = np.searchsorted(video.times, [start - tolerance, math.inf if end is None else end - tolerance])
        if span[1] - span[0] == episode.rows:  # a frame for each row, so the clock has no say
            return video.frames(video.times[span[0] + places], tolerance), 0.0
        latest = (end if end is not None else video.end or math.inf) - start - tolerance
        # Some writers stamp a row with the time after its step, but start the video at 0 all the same.
        shift = episode.first_time if episode.last_time > latest else 0.0
        times = stamps - shift
        # In a shared file, a time beyond the span would quietly find another episode's frame.
        fits = (times >= -tolerance) & (times <= (math.inf if end is None else latest))
        if not fits.all():
            raise DatasetError(
                f"{video.name} has no frame at {stamps[~fits][0]:.3f} s of episode {episode.number}"
            )
        return video.frames(start + times, tolerance), shift
