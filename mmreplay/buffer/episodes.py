"""A snapshot of a buffer's episodes, as the index has them."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, overload

import numpy as np

from mmreplay.buffer.engine import Engine
from mmreplay.errors import GoneError, NotEnoughData, SchemaError
from mmreplay.kernels.reading.lookups import first_gone
from mmreplay.kernels.reading.runs import Ranks
from mmreplay.kernels.reading.windows import LOOKUP, Rule
from mmreplay.layout.rows import IS_LAST, PARTITION_SHIFT, TERMINATED
from mmreplay.sampling.reader import Reader
from mmreplay.sampling.scope import ChosenEpisodes, were_lost
from mmreplay.sampling.splitting import second_side
from mmreplay.schema import trees
from mmreplay.schema.trees import Batch
from mmreplay.system.markup import worded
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
        """The ids of its steps, in order.

        Raises:
            KeyError: Since the snapshot, some were evicted, deleted or lost, or the store was restored.
        """
        return self._episodes._engine.read(self._live_ids)

    def _live_ids(self) -> np.ndarray:
        self._check_history(self._last)
        view = self._episodes._engine.reader.view
        if self._last - self._first + 1 == self._length:
            ids = np.arange(self._first, self._last + 1)
        else:
            own = slice(*np.searchsorted(self._episodes._owners, [self.id, self.id + 1]))
            ids = Ranks(self._episodes._runs[own]).ids(view, np.arange(self._length))
        if first_gone(view, ids) is not None:
            raise GoneError(f"steps of episode {self.id} were evicted or deleted since the snapshot")
        return ids

    @property
    def info(self) -> Any:
        """The JSON that `set_episode_info` gave it, or else an empty dict.

        Raises:
            KeyError: Since the snapshot, a crash lost the episode, or the store was restored.
        """
        engine = self._episodes._engine
        info = engine.episode_info(self.id)
        engine.read(self._check_history, self._first)  # afterwards, since another process may restore
        return info

    def _check_history(self, step: int, engine: Engine | None = None) -> None:
        """Raises if one of its steps may be another by now. It runs inside that engine's `read`."""
        restores, rollbacks, _ = self._episodes._history
        if were_lost((engine or self._episodes._engine).reader.view, restores, rollbacks, np.array([step])):
            raise GoneError(
                f"since the snapshot with episode {self.id}, the store went back to a checkpoint or lost "
                "steps in a crash, so its ids may name others now; take `episodes` again"
            )

    def __repr__(self) -> str:
        return f"Episode(id={self.id}, length={self._length})"


class Episodes(Sequence[Episode]):
    """The episodes that have live steps, in order of id."""

    def __init__(self, buffer: object, engine: Engine, reader: Reader) -> None:
        self._buffer, self._engine = buffer, engine  # the buffer would close if nothing referred to it
        self._columns, self._runs, self._history = engine.read(_take, reader)
        self._owners = self._runs["episode"].copy()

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
            "ending": np.where(columns["is_last"], ended, np.where(columns["was_cut"], "cut", "open")),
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
        return worded(len(self), "<{} episode[|s]>")


def id_of(episode: Episode, engine: Engine) -> int:
    """Its id, unless that may name another episode in this store."""
    if episode._episodes._engine.location != engine.location:
        raise SchemaError(f"{episode!r} belongs to another store")
    engine.read(episode._check_history, episode._first, engine)
    return episode.id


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


def chosen_by_id(episodes: Episodes, ids: np.ndarray) -> ChosenEpisodes:
    """Raises GoneError for an id that none of them has."""
    known = episodes._columns["id"]
    if len(unknown := ids[~np.isin(ids, known)]):
        others = worded(len(unknown) - 1, ", nor [has|have] {} other[|s]") if len(unknown) > 1 else ""
        ends = f"the ids here go from {known[0]} to {known[-1]}" if len(known) else "there are no episodes"
        raise GoneError(f"episode {unknown[0]} has no step here{others}; {ends}")
    return _chosen(episodes, np.isin(known, ids))


def split_in_two(
    episodes: Episodes, fraction: float, seed: int, depth: int
) -> tuple[ChosenEpisodes, ChosenEpisodes]:
    """The parts that deletions made of one episode stay together, unless there is nothing else."""
    count, ids = len(episodes), episodes._columns["id"]
    if count < 2:
        raise NotEnoughData(f"a split needs two episodes, but there is {'only one' if count else 'none'}")
    origins = episodes._columns["origin"]
    units, rows = np.unique(origins if np.ptp(origins) else ids, return_inverse=True)
    is_second = second_side(units, fraction, seed, depth)[rows]
    return _chosen(episodes, ~is_second), _chosen(episodes, is_second)


def _chosen(episodes: Episodes, marks: np.ndarray) -> ChosenEpisodes:
    ids, streams, firsts = (episodes._columns[key][marks] for key in ("id", "stream", "first"))
    return ChosenEpisodes(ids, streams, firsts, *episodes._history)


def _take(reader: Reader) -> tuple[Batch, np.ndarray, tuple[int, list[int], list[np.ndarray]]]:
    """The columns of a reader's episodes, their runs, and the store's history as `ChosenEpisodes` has it."""
    view, scope = reader.view, reader.scope
    scope.follow()
    runs, returns = scope.runs_and_returns()
    order = runs["episode"].argsort(kind="stable")
    runs = runs.take(order)
    starts = np.flatnonzero(np.diff(runs["episode"], prepend=-1))
    lasts = runs.take(np.append(starts, len(runs))[1:] - 1)
    is_last = lasts["flags"] & IS_LAST != 0
    # A cut is marked in the last step's link, which can change at any time.
    unended = reader.get_live(reader.plan(("id",), ("was_cut",)), Rule(LOOKUP), lasts["last"][~is_last])
    columns = {
        "id": lasts["episode"],
        "stream": lasts["stream"],
        "first": runs["first"][starts],
        "last": lasts["last"],
        "length": np.add.reduceat(runs["count"], starts),
        "return": _nested(reader, np.add.reduceat(returns[order], starts)),
        "t": lasts["time"] + lasts["count"] - 1,
        "terminated": lasts["flags"] & TERMINATED != 0,
        "is_last": is_last,
        "was_cut": np.isin(lasts["last"], unended["id"][unended["was_cut"]] if unended else ()),
    }
    commits = [standing.commit for standing in view.standings]
    columns["origin"] = _origins(columns["id"], [own.deletions.splits for own in commits])
    rollbacks, parts = (
        [len(own.rollbacks) for own in commits],
        [own.deletions.splits[:, 2] for own in commits],
    )
    return columns, runs, (view.manifest.restores, rollbacks, parts)


def _origins(ids: np.ndarray, splits: list[np.ndarray]) -> np.ndarray:
    """The ids that episodes had before deletions split them off. It takes each partition's splits."""
    olds, _, parts = np.concatenate(
        [own + (number << PARTITION_SHIFT) for number, own in enumerate(splits)]
    ).T
    origins, is_here = ids.copy(), np.isin(parts, ids)
    origins[ids.searchsorted(parts[is_here])] = olds[is_here]
    return origins


def _nested(reader: Reader, sums: np.ndarray) -> Any:
    """Nests the numbers of returns as a batch's rewards are."""
    rewards, parts = reader.scope.index.rewards, {}
    if not reader.view.manifest.layout.schema.spaces["reward"]:
        return np.full(len(sums), np.nan)
    for field in (placement.field for placement in rewards):
        own, sums = np.split(sums, [math.prod(field.shape)], axis=1)
        parts[field.path] = own.reshape(len(own), *field.shape)
    empty = reader.get(reader.plan(("reward",), ()), Rule(LOOKUP), np.zeros(0, np.int64), 1.0, None)
    ordered = (parts[path] for path, _ in trees.items(empty))
    return trees.map(lambda _: next(ordered), empty)["reward"]
