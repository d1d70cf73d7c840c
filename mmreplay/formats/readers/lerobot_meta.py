"""What the meta/ folder of a LeRobot dataset says, and how its two versions differ."""

import re
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from mmreplay.errors import DatasetError
from mmreplay.formats.containers import arrow, documents, folders
from mmreplay.formats.containers.documents import Document
from mmreplay.formats.reading import as_json, check_size

_DEPTH = {"depth_min": 0.01, "depth_max": 10.0, "shift": 3.5, "use_log": True}


class Meta:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.info = documents.read(root, "meta/info.json")
        version = self.info.get("codebase_version", str)
        if not version.startswith(("v2.", "v3.")):
            raise DatasetError(f"codebase_version in meta/info.json is {version!r}, which is not v2 or v3")
        self.shares_files = version.startswith("v3.")  # among episodes
        features = self.info.member("features")
        self.features = {name: features.member(name) for name in features.values}
        self.cameras = [name for name, each in self.features.items() if each.get("dtype", str) == "video"]
        self.episodes = self._episodes()
        self.tasks = self._tasks()

    def opened(self, name: str) -> AbstractContextManager[Any]:
        """One of the dataset's Parquet files."""
        return arrow.opened(folders.existing(self.root, name), name)

    def _rows(self, name: str) -> list[Document]:
        """The rows of a JSON Lines or Parquet file, without their statistics."""
        if name.endswith(".jsonl"):
            lines = enumerate(folders.read_bytes(self.root, name).splitlines(), 1)
            return [documents.parse(line, f"line {at} of {name}") for at, line in lines if line.strip()]
        rows, size = [], 0
        with self.opened(name) as file:
            names = [column for column in file.schema_arrow.names if not column.startswith("stats/")]
            for batch in arrow.batches(file, 256, names):
                size += batch.nbytes
                check_size(name, size)
                rows += batch.to_pylist()
        return [Document(row, f"row {number} of {name}") for number, row in enumerate(rows)]

    def _episodes(self) -> dict[int, Document]:
        names = ["meta/episodes.jsonl"]
        if self.shares_files:
            names = [str(path.relative_to(self.root)) for path in self.root.glob("meta/episodes/*/*.parquet")]
        episodes: dict[int, Document] = {}
        for row in (row for name in names for row in self._rows(name)):
            if episodes.setdefault(number := row.get("episode_index", int), row) is not row:
                raise DatasetError(f"{row.name} repeats the episode_index {number}")
        if not episodes:
            raise DatasetError("meta/episodes lists no episode")
        return dict(sorted(episodes.items()))

    def _tasks(self) -> dict[int, str]:
        name = "meta/tasks.parquet" if self.shares_files else "meta/tasks.jsonl"
        tasks = {}
        for row in self._rows(name) if (self.root / name).exists() else []:
            key = "__index_level_0__" if "task" not in row.values and self.shares_files else "task"
            if key not in row.values:
                raise DatasetError(f"{row.name} lacks task")
            tasks[row.get("task_index", int)] = row.values[key]
        return tasks

    @property
    def fps(self) -> float:
        if (fps := self.info.get("fps", float)) <= 0:
            raise DatasetError(f"fps in meta/info.json must be above 0, not {fps}")
        return float(fps)

    def shape(self, name: str) -> list[int]:
        """As declared, or empty. It is only a hint, since the files are trusted over it."""
        try:
            return self.features[name].each("shape", int)
        except (KeyError, DatasetError):
            return []

    def names(self, name: str) -> list[str]:
        """Those of a feature's numbers. They come as a list, as lists under a title, or with their places."""
        given = self.features[name].values.get("names") if name in self.features else None
        if isinstance(given, dict):
            has_places = all(type(place) is int for place in given.values())
            given = sorted(given, key=given.__getitem__) if has_places else list(given.values())
        groups = (
            (each if isinstance(each, list) else [each] for each in given) if isinstance(given, list) else ()
        )
        names = [name for group in groups for name in group]
        return names if all(isinstance(name, str) for name in names) else []

    def splits(self, notes: list[str]) -> dict[str, range]:
        """The episodes of each, which are written as "0:100"."""
        splits, given = {}, self.info.values.get("splits") or {}
        for name, span in given.items() if isinstance(given, dict) else [("splits", None)]:
            if match := re.fullmatch(r"\s*([0-9]{0,18})\s*:\s*([0-9]{0,18})\s*", str(span)):
                splits[name] = range(int(match[1] or 0), int(match[2] or max(self.episodes) + 1))
            else:
                notes.append(
                    f'skipped {name!r} among the splits of meta/info.json: it is no range such as "0:9"'
                )
        return splits

    def is_depth(self, camera: str) -> bool:
        groups = (self.features[camera].get(key, dict, {}) for key in ("info", "video_info"))
        return any(
            about.get(key) is True for about in groups for key in ("is_depth_map", "video.is_depth_map")
        )

    def depth_scale(self, camera: str) -> dict[str, Any]:
        """What turns a depth video's codes into metres. LeRobot has defaults for what is not given."""
        about = self.features[camera].get("info", dict, {})
        given = {key: about.get(f"video.{key}") for key in _DEPTH}
        return {key: _DEPTH[key] if value is None else value for key, value in given.items()}

    def length(self, episode: int) -> int | None:
        length: int | None = self.episodes[episode].get("length", int, None)
        return length

    def data_file(self, episode: int) -> str:
        return self._filled("data_path", episode, "data")

    def video_file(self, episode: int, camera: str) -> str | None:
        if not self.info.get("video_path", str, None):
            return None
        if self.shares_files and self.episodes[episode].get(f"videos/{camera}/file_index", int, None) is None:
            return None
        return self._filled("video_path", episode, f"videos/{camera}", video_key=camera)

    def video_span(self, episode: int, camera: str) -> tuple[float, float | None]:
        """Where the episode starts in its video, and where it ends if that is not the file's end."""
        if not self.shares_files:
            return 0.0, None
        row, prefix = self.episodes[episode], f"videos/{camera}"
        return row.get(f"{prefix}/from_timestamp", float), row.get(f"{prefix}/to_timestamp", float)

    def episode_info(self, episode: int) -> dict[str, Any]:
        layout = ("data/", "videos/", "meta/", "dataset_", "length")
        kept = {
            key: value for key, value in self.episodes[episode].values.items() if not key.startswith(layout)
        }
        return as_json(kept | {"episode_index": episode})

    def _filled(self, template: str, episode: int, prefix: str, **values: Any) -> str:
        if self.shares_files:
            row = self.episodes[episode]
            values |= {key: row.get(f"{prefix}/{key}", int) for key in ("chunk_index", "file_index")}
        else:
            if (size := self.info.get("chunks_size", int, 1000)) < 1:
                raise DatasetError(f"chunks_size in meta/info.json must be above 0, not {size}")
            values |= dict.fromkeys(("episode_chunk", "chunk_index"), episode // size)
            values["episode_index"] = episode
        return folders.fill(self.info.get(template, str), f"{template} in meta/info.json", **values)
