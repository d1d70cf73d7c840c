"""Stores as Ray datasets. The caller notes the live steps, and each task opens the store to read some."""

import contextlib
import functools
import itertools
import json
import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from ray.data import Datasource, ReadTask, read_datasource
from ray.data.block import BlockMetadata

from mmreplay.buffer import ReplayBuffer, engine_of, opening
from mmreplay.errors import DatasetError, NotAStoreError, SchemaError
from mmreplay.formats import reading
from mmreplay.formats.checking import Checked
from mmreplay.formats.columns import FLAG, columns, spaces_of, step_columns
from mmreplay.formats.stored import Stored
from mmreplay.ray.data.arrow import INFO, OF_EPISODE, to_arrow, to_ragged
from mmreplay.sampling.requests import Fields, field_names
from mmreplay.schema.spaces import unbounded

_CACHE_BYTES = 256 << 20  # of a store in S3: a node runs many tasks, and each reads its range once


def read_steps(
    path: str | os.PathLike[str], *, fields: Fields = None, checkpoint: str | None = None, **options: Any
) -> Any:
    """A `ray.data.Dataset` with a row for each step that is live now. Ray reads them later.

    Args:
        path: A store that every node sees at this path, or a mirror at `s3://`.
        fields: The columns to read: the names that `get` takes, and "episode_info".
        checkpoint: Read this checkpoint, whose steps no writer can take away.
        options: For `ray.data.read_datasource`.

    Raises:
        DatasetError: When Ray reads, if steps have gone meanwhile, or the store was restored or changed.
        CorruptError: When Ray reads, if a file fails its checksums.
    """
    with opening.open(path, checkpoint=checkpoint) as buffer:
        source = StepSource(_Reader(buffer, fields), engine_of(buffer).live_ranges())
    return read_datasource(source, **options)


def read_episodes(
    path: str | os.PathLike[str], *, fields: Fields = None, checkpoint: str | None = None, **options: Any
) -> Any:
    """A Ray dataset with a row for each episode, whose arrays have a leading axis of steps.

    Args:
        path, fields, checkpoint, options: As in `read_steps`.
    """
    with opening.open(path, checkpoint=checkpoint) as buffer:
        source = EpisodeSource(_Reader(buffer, fields), Stored(buffer).runs)
    return read_datasource(source, **options)


class _Reader:
    """What travels to a task: where the store is, what it was, and the columns to read."""

    def __init__(self, buffer: ReplayBuffer, fields: Fields) -> None:
        engine, names = engine_of(buffer), field_names(fields)
        self.path, self.identity, infos = str(buffer.path), engine.identity(), engine.saved_episode_infos()
        number = unbounded((), np.int64)
        self.columns = [*step_columns(spaces_of(buffer)), *columns({"id": number, "stream": number})]
        self.has_info = bool(infos) if names is None else INFO in names
        if names is not None:
            if not names:
                raise SchemaError("fields must name at least one field")
            plan = engine.plan(tuple(name for name in names if name != INFO) or ("episode",), ())
            paths = {output.path for output in plan.outputs}
            self.columns = [c for c in (*self.columns, *columns({"is_first": FLAG})) if c.path in paths]
        self.step_bytes = sum(column.size for column in self.columns)
        self.info_bytes = max(map(len, infos.values()), default=2) * self.has_info

    @contextlib.contextmanager
    def _opened(self) -> Iterator[tuple[ReplayBuffer, Checked]]:
        try:
            buffer = opening.open(self.path, cache_bytes=_CACHE_BYTES)
        except NotAStoreError as error:
            raise NotAStoreError(f"{error}; every node must see the store at that path") from None
        with buffer:
            checked = Checked(
                buffer,
                f"steps of {self.path} were deleted or evicted after the dataset was made, or this node "
                "cannot see them yet; stop the writer, or make a checkpoint and pass `checkpoint=`",
            )
            if engine_of(buffer).identity() != self.identity:
                raise DatasetError(
                    f"{self.path} was restored, repaired, compacted, changed or replaced after the dataset "
                    "was made; read it again"
                )
            yield buffer, checked

    def _block(self, buffer: ReplayBuffer, ids: np.ndarray, ends: np.ndarray | None = None) -> Any:
        """A row for each id, or for each of the episodes that `ends` delimits."""
        batch = buffer.get(ids, fields=("episode", *(column.path for column in self.columns)))
        rows = slice(None) if ends is None else ends - 1
        arrays = {}
        for column in self.columns:
            name, values = column.name, column.values(batch)
            is_single = ends is None or name in OF_EPISODE
            arrays[name] = to_arrow(name, values[rows]) if is_single else to_ragged(name, values, ends)  # type: ignore[arg-type]
        if ends is not None:
            arrays["length"] = pa.array(np.diff(ends, prepend=0))
        if self.has_info:
            episodes, places = np.unique(batch["episode"][rows], return_inverse=True)
            texts = [json.dumps(engine_of(buffer).episode_info(episode)) for episode in episodes.tolist()]
            arrays[INFO] = pa.array(texts, pa.string()).take(places)
        return pa.table(arrays)

    def steps(self, ranges: np.ndarray, start: int, stop: int) -> Iterator[Any]:
        """Counting through the ranges of ids, the steps from position `start` to `stop`."""
        ends = np.cumsum(ranges[:, 1] - ranges[:, 0])
        with self._opened() as (buffer, checked):
            for rows in reading.slices(stop - start, self.step_bytes + self.info_bytes):
                positions = start + np.arange(rows.start, rows.stop)
                ids = positions + (ranges[:, 1] - ends)[ends.searchsorted(positions, "right")]
                with checked.reading():
                    block = self._block(buffer, ids)
                yield block

    def episodes(self, runs: np.ndarray) -> Iterator[Any]:
        """`runs` are as `Stored` has them."""
        sizes = self.sizes(runs)
        with self._opened() as (buffer, checked):
            for part in _split(runs, sizes, -(-int(sizes.sum()) // reading.PIECE_BYTES)):
                ids = np.concatenate(
                    [_ids(checked, *run) for run in part[["first", "length", "last"]].tolist()]
                )
                with checked.reading():
                    block = self._block(buffer, ids, np.cumsum(part["length"]))
                yield block

    def sizes(self, runs: np.ndarray) -> np.ndarray:
        return np.asarray(runs["length"] * self.step_bytes + self.info_bytes)


def _ids(checked: Checked, first: int, length: int, last: int) -> np.ndarray:
    return np.arange(first, last + 1) if last - first + 1 == length else checked.follow(first, length, last)


def _split(runs: np.ndarray, sizes: np.ndarray, count: int) -> list[np.ndarray]:
    """At most `count` parts. None is more than one episode above its share of the bytes."""
    shares = (np.cumsum(sizes) - sizes) // -(-int(sizes.sum()) // count)
    return np.split(runs, np.flatnonzero(np.diff(shares)) + 1)


def _task(rows: int, size: int, read: Callable[..., Iterator[Any]], *arguments: Any) -> Any:
    metadata = BlockMetadata(num_rows=rows, size_bytes=size, exec_stats=None, input_files=None)
    return ReadTask(functools.update_wrapper(functools.partial(read, *arguments), read), metadata)


class StepSource(Datasource):  # type: ignore[misc]
    def __init__(self, reader: _Reader, ranges: list[tuple[int, int]]) -> None:
        super().__init__()
        self._reader, self._ranges = reader, np.array(ranges, np.int64)
        self._total = sum(end - first for first, end in ranges)
        self._row_bytes = reader.step_bytes + reader.info_bytes

    def get_name(self) -> str:
        return "Steps"

    def estimate_inmemory_data_size(self) -> int:
        return self._total * self._row_bytes

    def get_read_tasks(self, parallelism: int, *_: Any, **__: Any) -> list[Any]:
        count = min(parallelism, self._total)
        edges = itertools.pairwise(self._total * i // max(1, count) for i in range(count + 1))
        return [
            _task(
                stop - start, (stop - start) * self._row_bytes, self._reader.steps, self._ranges, start, stop
            )
            for start, stop in edges
        ]


class EpisodeSource(Datasource):  # type: ignore[misc]
    def __init__(self, reader: _Reader, runs: np.ndarray) -> None:
        super().__init__()
        self._reader, self._runs = reader, runs

    def get_name(self) -> str:
        return "Episodes"

    def estimate_inmemory_data_size(self) -> int:
        return int(self._reader.sizes(self._runs).sum())

    def get_read_tasks(self, parallelism: int, *_: Any, **__: Any) -> list[Any]:
        reader, runs = self._reader, self._runs
        parts = _split(runs, reader.sizes(runs), parallelism) if len(runs) else []
        return [_task(len(part), int(reader.sizes(part).sum()), reader.episodes, part) for part in parts]
