"""Ray datasources. The caller notes which steps are live, and each task opens the store to read a range."""

import contextlib
import functools
import itertools
import json
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from ray.data import Datasource, ReadTask
from ray.data.block import BlockMetadata

from mmreplay.buffer import ReplayBuffer, engine_of, opening
from mmreplay.errors import CorruptError, DatasetError, GoneError, NotAStoreError, SchemaError
from mmreplay.formats import checking, reading
from mmreplay.formats.stored import Stored
from mmreplay.formats.writers.to_columns import FLAG, columns
from mmreplay.layout.rows import PARTITION_SHIFT
from mmreplay.ray.data.arrow import INFO, OF_EPISODE, spaces_of, step_columns, to_arrow, to_ragged
from mmreplay.sampling.requests import Fields, field_names
from mmreplay.schema.spaces import unbounded

_CACHE_BYTES = 256 << 20  # of a store in S3: a node runs many tasks, and each reads its range once


class _Reader:
    """What travels to a task: where the store is, what it was, and the columns to read."""

    def __init__(self, buffer: ReplayBuffer, fields: Fields) -> None:
        self.path, self.identity = str(buffer.path), engine_of(buffer).identity()
        engine, names = engine_of(buffer), field_names(fields)
        notes = engine.saved_episode_infos()
        number = unbounded((), np.int64)
        self.columns = [*step_columns(spaces_of(buffer)), *columns({"id": number, "stream": number})]
        self.has_info = bool(notes) if names is None else INFO in names
        if names is not None:
            if not names:
                raise SchemaError("fields must name at least one field")
            plan = engine.plan(tuple(name for name in names if name != INFO) or ("episode",), ())
            paths = {output.path for output in plan.outputs}
            self.columns = [c for c in (*self.columns, *columns({"is_first": FLAG})) if c.path in paths]
        self.step_bytes = sum(column.size for column in self.columns)
        self.info_bytes = max(map(len, notes.values()), default=2) * self.has_info

    @contextlib.contextmanager
    def _opened(self) -> Iterator[ReplayBuffer]:
        try:
            buffer = opening.open(self.path, cache_bytes=_CACHE_BYTES)
        except NotAStoreError as error:
            raise NotAStoreError(f"{error}; every node must see the store at that path") from None
        with buffer:
            self._check(buffer)
            engine_of(buffer).check_reads()
            try:
                yield buffer
            except CorruptError:
                self._check(buffer)
                raise
            except GoneError:
                self._check(buffer)
                raise DatasetError(
                    f"steps of {self.path} were evicted after the dataset was made, or this node cannot see "
                    "them yet; stop the writer, or make a checkpoint and pass `checkpoint=`"
                ) from None

    def _check(self, buffer: ReplayBuffer) -> None:
        if engine_of(buffer).identity() != self.identity:
            raise DatasetError(
                f"{self.path} was restored, repaired, compacted or replaced after the dataset was made; "
                "read it again"
            )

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
        self._check(buffer)
        return pa.table(arrays)

    def steps(self, ranges: list[tuple[int, int]]) -> Iterator[Any]:
        with self._opened() as buffer:
            for first, end in ranges:
                for rows in reading.slices(end - first, self.step_bytes + self.info_bytes):
                    yield self._block(buffer, np.arange(first + rows.start, first + rows.stop))

    def episodes(self, runs: np.ndarray) -> Iterator[Any]:
        with self._opened() as buffer:
            sizes = self.sizes(runs)
            for part in _split(runs, sizes, -(-int(sizes.sum()) // reading.PIECE_BYTES)):
                ids = np.concatenate([_ids(buffer, run) for run in part])
                yield self._block(buffer, ids, np.cumsum(part["length"]))

    def sizes(self, runs: np.ndarray) -> np.ndarray:
        return np.asarray(runs["length"] * self.step_bytes + self.info_bytes)


def _ids(buffer: ReplayBuffer, run: Any) -> np.ndarray:
    first, length = int(run["first"]), int(run["length"])
    if run["last"] - first + 1 == length:
        return np.arange(first, first + length)
    return checking.follow(buffer, first, length, run["last"])


def _split(runs: np.ndarray, sizes: np.ndarray, count: int) -> list[np.ndarray]:
    """At most `count` parts. None is more than one episode above its share of the bytes."""
    shares = (np.cumsum(sizes) - sizes) // -(-int(sizes.sum()) // count)
    return np.split(runs, np.flatnonzero(np.diff(shares)) + 1)


def _task(read: Callable[[Any], Iterator[Any]], part: Any, rows: int, size: int) -> Any:
    metadata = BlockMetadata(num_rows=rows, size_bytes=size, exec_stats=None, input_files=None)
    return ReadTask(functools.update_wrapper(functools.partial(read, part), read), metadata)


class StepSource(Datasource):  # type: ignore[misc]
    def __init__(self, buffer: ReplayBuffer, fields: Fields) -> None:
        super().__init__()
        self._reader, view = _Reader(buffer, fields), engine_of(buffer).reader.view
        self._ranges: list[tuple[int, int]] = engine_of(buffer).read(
            lambda: [
                ((number << PARTITION_SHIFT) + first, (number << PARTITION_SHIFT) + end)
                for number in view.manifest.partitions
                for first, end in view.live_ranges(number)
            ]
        )
        self._total = sum(end - first for first, end in self._ranges)
        self._row_bytes = self._reader.step_bytes + self._reader.info_bytes

    def get_name(self) -> str:
        return "Steps"

    def estimate_inmemory_data_size(self) -> int:
        return self._total * self._row_bytes

    def get_read_tasks(self, parallelism: int, *_: Any, **__: Any) -> list[Any]:
        count, ranges, tasks = min(parallelism, self._total), self._ranges[::-1], []
        for start, stop in itertools.pairwise(self._total * i // max(1, count) for i in range(count + 1)):
            part, left = [], stop - start
            while left:
                first, end = ranges.pop()
                if end - first > left:
                    ranges.append((first + left, end))
                    end = first + left
                part.append((first, end))
                left -= end - first
            tasks.append(_task(self._reader.steps, part, stop - start, (stop - start) * self._row_bytes))
        return tasks


class EpisodeSource(Datasource):  # type: ignore[misc]
    def __init__(self, buffer: ReplayBuffer, fields: Fields) -> None:
        super().__init__()
        self._reader, self._runs = _Reader(buffer, fields), Stored(buffer).runs

    def get_name(self) -> str:
        return "Episodes"

    def estimate_inmemory_data_size(self) -> int:
        return int(self._reader.sizes(self._runs).sum())

    def get_read_tasks(self, parallelism: int, *_: Any, **__: Any) -> list[Any]:
        reader, runs = self._reader, self._runs
        parts = _split(runs, reader.sizes(runs), parallelism) if len(runs) else []
        return [_task(reader.episodes, part, len(part), int(reader.sizes(part).sum())) for part in parts]
