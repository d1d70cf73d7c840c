"""What the meta/ folder of a LeRobot dataset says, and how its two versions differ."""

from pathlib import Path
from typing import Any

from mmreplay.errors import DatasetError
from mmreplay.formats import folders
from mmreplay.formats.lerobot_tables import metadata_rows
from mmreplay.formats.reading import as_json


class Meta:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.info = folders.read_json(root, "meta/info.json")
        version = str(self.info["codebase_version"])
        if not version.startswith(("v2.", "v3.")):
            raise DatasetError(f"it is a LeRobot dataset of version {version}; only v2 and v3 can be read")
        self.shares_files = version.startswith("v3.")  # among episodes
        self.episodes = self._episodes()
        self.tasks = self._tasks()

    def _episodes(self) -> dict[int, dict[str, Any]]:
        names = ["meta/episodes.jsonl"]
        if self.shares_files:
            names = [str(path.relative_to(self.root)) for path in self.root.glob("meta/episodes/*/*.parquet")]
        rows = [row for name in names for row in metadata_rows(self.root, name)]
        episodes = {row["episode_index"]: row for row in sorted(rows, key=lambda row: row["episode_index"])}
        if not rows or len(episodes) != len(rows):
            raise DatasetError(f"meta/episodes lists {'an episode twice' if rows else 'no episode'}")
        return episodes

    def _tasks(self) -> dict[int, str]:
        name = "meta/tasks.parquet" if self.shares_files else "meta/tasks.jsonl"
        rows = metadata_rows(self.root, name) if (self.root / name).exists() else []
        return {row["task_index"]: row["task" if "task" in row else "__index_level_0__"] for row in rows}

    def data_file(self, episode: int) -> str:
        return folders.fill(self.info["data_path"], **self._place(episode, "data"))

    def video_file(self, episode: int, camera: str) -> str | None:
        if not self.info.get("video_path"):
            return None
        if self.shares_files and self.episodes[episode].get(f"videos/{camera}/file_index") is None:
            return None
        place = self._place(episode, f"videos/{camera}")
        return folders.fill(self.info["video_path"], video_key=camera, **place)

    def video_span(self, episode: int, camera: str) -> tuple[float, float | None]:
        """Where the episode starts in its video, and where it ends if that is not the file's end."""
        if not self.shares_files:
            return 0.0, None
        row = self.episodes[episode]
        return row[f"videos/{camera}/from_timestamp"], row[f"videos/{camera}/to_timestamp"]

    def episode_info(self, episode: int) -> dict[str, Any]:
        layout = ("data/", "videos/", "meta/", "dataset_", "length")
        return as_json({k: v for k, v in self.episodes[episode].items() if not k.startswith(layout)})

    def _place(self, episode: int, prefix: str) -> dict[str, int]:
        if self.shares_files:
            return {key: self.episodes[episode][f"{prefix}/{key}"] for key in ("chunk_index", "file_index")}
        return {"episode_index": episode, "episode_chunk": episode // self.info.get("chunks_size", 1000)}
