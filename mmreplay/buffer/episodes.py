"""A snapshot of a buffer's episodes, worked out from its live steps."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, overload

import numpy as np

from mmreplay.buffer.engine import Engine
from mmreplay.errors import GoneError
from mmreplay.kernels.reading.windows import LOOKUP, Rule
from mmreplay.sampling.draw import id_pieces
from mmreplay.schema import trees
from mmreplay.schema.trees import Batch
from mmreplay.system.optional import require


class Episode:
    """The steps of one episode that were live when the snapshot was taken."""

    def __init__(self, episodes: "Episodes", row: int) -> None:
        self._episodes = episodes
        self.id, self._first, self._last, self._length = (
            int(episodes._columns[key][row]) for key in ("id", "first", "last", "length")
        )

    def __len__(self) -> int:
        return self._length

    @property
    def ids(self) -> np.ndarray:
        """The ids of its steps, in order. It may raise KeyError if some were evicted since the snapshot."""
        if self._last - self._first + 1 == self._length:
            return np.arange(self._first, self._last + 1)
        engine = self._episodes._engine
        ids = engine.follow(self._first, self._length)
        if len(ids) < self._length:  # a repair took steps out of its middle
            batches = _scan(engine, ("id", "episode"), self._first, self._last)
            ids = np.concatenate([batch["id"][batch["episode"] == self.id] for batch in batches])
        if len(ids) < self._length:
            raise GoneError(f"steps of episode {self.id} were evicted since the snapshot")
        return ids

    @property
    def info(self) -> Any:
        """The JSON that `set_episode_info` gave it, or else an empty dict."""
        return self._episodes._engine.episode_info(self.id)

    def __repr__(self) -> str:
        return f"Episode(id={self.id}, length={self._length})"


class Episodes(Sequence[Episode]):
    """The episodes that have live steps, in order of id."""

    def __init__(self, buffer: object, engine: Engine) -> None:
        self._buffer, self._engine = buffer, engine  # the buffer would close if nothing referred to it
        fields: tuple[str, ...] = ("id", "episode", "t", "terminated", "is_last")
        fields += ("reward",) if engine.manifest.layout.schema.spaces["reward"] else ()
        pieces = [_merge(_as_episodes(batch)) for batch in _scan(engine, fields)]
        self._columns = _merge(trees.map(lambda *arrays: np.concatenate(arrays), *pieces))

    def __len__(self) -> int:
        return len(self._columns["id"])

    @overload
    def __getitem__(self, index: int) -> Episode: ...
    @overload
    def __getitem__(self, index: slice) -> list[Episode]: ...
    def __getitem__(self, index: int | slice) -> Episode | list[Episode]:
        rows = range(len(self))[index]
        return Episode(self, rows) if isinstance(rows, int) else [Episode(self, row) for row in rows]

    def table(self) -> dict[str, Any]:
        """`id`, `length`, `return`, `ending` and `complete`, with a row for each episode."""
        columns = self._columns
        ended = np.where(columns["terminated"], "terminated", "truncated")
        return {
            "id": columns["id"].copy(),
            "length": columns["length"].copy(),
            "return": trees.map(np.copy, columns["return"]),
            "ending": np.where(columns["is_last"], ended, np.where(columns["is_cut"], "cut", "open")),
            "complete": columns["is_last"] & (columns["length"] == columns["t"] + 1),
        }

    def to_pandas(self) -> Any:
        """The table as a DataFrame. A reward with several values gives a column for each, as `return/0`."""
        columns = {}
        for path, values in trees.items(self.table()):
            for index in np.ndindex(values.shape[1:]):
                columns[trees.name(path + index)] = values[(slice(None), *index)]
        return require("pandas", "plot").DataFrame(columns)

    def __repr__(self) -> str:
        return f"<{len(self):,} episodes>"


def is_from(episode: Episode, engine: Engine) -> bool:
    return episode._episodes._engine.location == engine.location


def surviving(read: Callable[[np.ndarray], Any], ids: np.ndarray) -> Iterator[Any]:
    """`read(ids)`, in as many parts as it takes to leave out the steps that a writer has just evicted."""
    try:
        result = read(ids)
    except GoneError:
        for half in np.array_split(ids, 2) if len(ids) > 1 else ():
            yield from surviving(read, half)
    else:
        yield result


def spans(episodes: Episodes) -> Batch:
    """For the rest of the package: each episode's `first` and `last` live id, and its `length`."""
    return {key: episodes._columns[key] for key in ("first", "last", "length")}


def _scan(engine: Engine, fields: tuple[str, ...], first: int = 0, last: int = 1 << 62) -> Iterator[Batch]:
    """The live steps from `first` to `last`. An empty batch comes first, so that there is always one."""
    reader, plan = engine.reader, engine.plan(fields, ("is_cut",))
    yield engine.read(reader.get, plan, Rule(LOOKUP), np.zeros(0, np.int64), 1.0, None)
    for ids in engine.read(id_pieces, reader.view):
        if ids[-1] >= first and ids[0] <= last:
            ids = ids[(ids >= first) & (ids <= last)]
            if batch := engine.read(reader.get_live, plan, Rule(LOOKUP), ids):
                yield batch


def _as_episodes(batch: Batch) -> Batch:
    """Each step as an episode of its own, for `_merge` to join."""
    rewards = batch.get("reward", np.full(len(batch["id"]), np.nan))
    return {
        "id": batch["episode"],
        "first": batch["id"],
        "last": batch["id"],
        "length": np.ones_like(batch["id"]),
        "return": trees.map(lambda array: array.astype(np.float64), rewards),
        **{key: batch[key] for key in ("t", "terminated", "is_last", "is_cut")},
    }


def _merge(parts: Batch) -> Batch:
    """Joins the rows of each episode, which must come in the order of their steps."""
    if not len(parts["id"]):
        return parts
    order = np.argsort(parts["id"], kind="stable")
    starts = np.flatnonzero(np.diff(parts["id"][order], prepend=-1))
    merged = trees.take(parts, order[np.append(starts[1:], len(order)) - 1])  # as at each one's last step
    merged["first"] = parts["first"][order[starts]]
    for key in ("length", "return"):
        merged[key] = trees.map(lambda values: np.add.reduceat(values[order], starts), parts[key])
    return merged
