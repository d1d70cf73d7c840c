"""The files of a LeRobot dataset's meta/ folder, and the numbered Parquet files that it shares with data/."""

import itertools
import json
from collections import defaultdict
from pathlib import Path
from typing import Any

from mmreplay.formats import reading
from mmreplay.formats.stored import Stored
from mmreplay.system.optional import require

CHUNK_FILES, DATA_MB, VIDEO_MB = 1000, 100, 200  # LeRobot's own limits
_PLACE = "chunk-{chunk_index:03d}/file-{file_index:03d}"
DATA_PATH, VIDEO_PATH = f"data/{_PLACE}.parquet", f"videos/{{video_key}}/{_PLACE}.mp4"
EPISODES_PATH = f"meta/episodes/{_PLACE}.parquet"
_LAYOUT = ("data/", "videos/", "meta/", "stats/", "dataset_")
_TYPES = {bool: "bool", int: "int64", float: "float64", str: "string"}


def place(number: int) -> dict[str, int]:
    """Where the file with this number is."""
    return {"chunk_index": number // CHUNK_FILES, "file_index": number % CHUNK_FILES}


def new_file(root: Path, template: str, number: int, **values: str) -> Path:
    path = root / template.format(**place(number), **values)
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


class Tables:
    """Rows for one Parquet file after another. They are gathered, so that row groups are not tiny."""

    def __init__(self, root: Path, template: str) -> None:
        self._root, self._template, self._number = root, template, 0
        self._writer: Any = None
        self._held: list[Any] = []
        self._held_bytes = 0

    def begin(self) -> dict[str, int]:
        """The place of the rows that follow. An episode's must stay in one file."""
        if self._writer and self._path.stat().st_size >= DATA_MB << 20:
            self.finish()
            self._number += 1
        return place(self._number)

    def add(self, table: Any) -> None:
        self._held.append(table)
        self._held_bytes += table.nbytes
        if self._held_bytes >= reading.PIECE_BYTES or len(self._held) >= 256:
            self._flush()

    def _flush(self) -> None:
        table = require("pyarrow", "arrow").concat_tables(self._held)
        if self._writer is None:
            self._path = new_file(self._root, self._template, self._number)
            parquet = require("pyarrow.parquet", "arrow")
            self._writer = parquet.ParquetWriter(str(self._path), table.schema, compression="zstd")
        self._writer.write_table(table)
        self._held, self._held_bytes = [], 0

    def finish(self) -> None:
        if self._held:
            self._flush()
        self.close()

    def close(self) -> None:
        writer, self._writer = self._writer, None
        if writer:
            writer.close()


def info_of(stored: Stored, episode: int) -> dict[str, Any]:
    return info if isinstance(info := stored.info(episode), dict) else {"info": info}


def info_types(stored: Stored) -> dict[str, Any]:
    """The keys of the episodes' infos that can be columns of meta/episodes, with their Arrow types."""
    seen = defaultdict[str, set[tuple[bool, Any]]](set)
    for episode in range(len(stored.runs)):
        for key, value in info_of(stored, episode).items():
            is_list = isinstance(value, list)
            for item in value if is_list else [value] * (value is not None):
                is_huge = type(item) is int and abs(item) >= 2**63
                seen[key].add((is_list, None if is_huge else _TYPES.get(type(item))))
    arrow, types, left = require("pyarrow", "arrow"), {}, []
    for key, kinds in seen.items():
        if key in ("episode_index", "length", "task", "tasks"):
            continue
        (is_list, name), *others = {
            (a, "float64" if b == "int64" and (a, "float64") in kinds else b) for a, b in kinds
        }
        if others or name is None or key.startswith(_LAYOUT):
            left.append(key)
        else:
            types[key] = arrow.list_(arrow.type_for_alias(name)) if is_list else arrow.type_for_alias(name)
    if left:
        stored.notes.append(f"left out the episode infos that fit no column: {', '.join(sorted(left))}")
    return types


def splits(stored: Stored) -> dict[str, str]:
    """LeRobot has a range for each. Splits that are mixed up are told only by the episodes' column."""
    names = [info_of(stored, episode).get("split") for episode in range(len(stored.runs))]
    found, start = dict[str, str](), 0
    for name, run in itertools.groupby(names):
        if not isinstance(name, str) or name in found:
            return {"train": f"0:{len(names)}"}
        found[name] = f"{start}:{(start := start + len(list(run)))}"
    return found


def write_tasks(root: Path, texts: list[str]) -> None:
    """LeRobot reads this with pandas, and takes the texts from the index."""
    arrow = require("pyarrow", "arrow")
    table = arrow.table({"task_index": list(range(len(texts))), "task": arrow.array(texts, arrow.string())})
    types = {"task_index": ("int64", "int64"), "task": ("unicode", "object")}
    described = [
        {"name": name, "field_name": name, "pandas_type": own, "numpy_type": numpy, "metadata": None}
        for name, (own, numpy) in types.items()
    ]
    about = {"pandas": json.dumps({"index_columns": ["task"], "column_indexes": [], "columns": described})}
    require("pyarrow.parquet", "arrow").write_table(
        table.replace_schema_metadata(about), str(root / "meta/tasks.parquet")
    )
