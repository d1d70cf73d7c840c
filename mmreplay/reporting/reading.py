"""Reads a buffer's fields in bounded memory, also beside a live writer."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np

from mmreplay.buffer import BufferView, engine_of, opening
from mmreplay.buffer.episodes import Episode, Episodes, spans, surviving
from mmreplay.errors import GoneError
from mmreplay.layout.leaves import Leaf, leaves_of
from mmreplay.schema.fields import FieldPath
from mmreplay.schema.trees import Batch, look_up

Progress = Callable[[int, int], None] | None

PIECE_BYTES = 1 << 22
_MOST_ROWS = 1 << 15


@dataclass(frozen=True)
class Named(Leaf):
    """A field whose numbers have names in the store's info, such as a robot's joints."""

    names: tuple[str, ...] = ()

    def element(self, index: int) -> str:
        return f"{self.name}[{self.names[index]}]"


def opened(source: Any) -> AbstractContextManager[BufferView]:
    """The caller's buffer or view, which stays open, or else the store at that path."""
    return nullcontext(source) if isinstance(source, BufferView) else opening.open(source)


def leaves(buffer: BufferView, group: str | None = None) -> list[Leaf]:
    known, found = buffer.info.get("names"), []
    for leaf in leaves_of(engine_of(buffer).manifest.layout):
        names = known.get(leaf.name) if isinstance(known, dict) else None  # an info can hold anything
        if isinstance(names, list) and len(names) == math.prod(leaf.shape):
            leaf = Named(**vars(leaf), names=tuple(map(str, names)))
        found.append(leaf)
    return [leaf for leaf in found if group in (None, leaf.group)]


def short_name(leaf: Leaf, index: int) -> str:
    """Of one number, for where its field is already named."""
    return leaf.names[index] if isinstance(leaf, Named) else leaf.element(index).removeprefix(leaf.name)


def rate(buffer: BufferView) -> float | None:
    """The steps in a second, if the store's info has them."""
    fps = buffer.info.get("fps")
    return fps if isinstance(fps, int | float) and 1e-6 < fps < 1e9 else None


def live_ids(episode: Episode) -> np.ndarray:
    """There are none if a writer has just evicted its start."""
    try:
        return episode.ids
    except GoneError:
        return np.zeros(0, np.int64)


def task(episode: Episode) -> str:
    info = episode.info
    text = info.get("task") if isinstance(info, dict) else None
    return text if isinstance(text, str) else ""


def tasks(buffer: BufferView, episodes: Episodes) -> list[str]:
    """Only those that have an info are asked for it."""
    described, texts = engine_of(buffer).described_episodes(), [""] * len(episodes)
    for row in np.flatnonzero(np.isin(episodes.table()["id"], described)).tolist():
        texts[row] = task(episodes[row])
    return texts


def numeric(buffer: BufferView, group: str | None = None) -> list[Leaf]:
    return [leaf for leaf in leaves(buffer, group) if not leaf.is_text]


def _rows(chosen: Sequence[Leaf]) -> int:
    # Images are not copied as floats, and a video is cheaper in long runs.
    most = PIECE_BYTES * (4 if any(leaf.is_image for leaf in chosen) else 1)
    return max(1, min(_MOST_ROWS, most // (1 + sum(leaf.size for leaf in chosen))))


def scan(buffer: BufferView, chosen: Sequence[Leaf], *others: str) -> Iterator[Batch]:
    """Every live step, in order."""
    return buffer.epoch(_rows(chosen), shuffle=False, fields=(*(leaf.path for leaf in chosen), *others))


def fetch(buffer: BufferView, ids: np.ndarray, chosen: Sequence[Leaf], *fields: Any) -> Iterator[Batch]:
    """The `fields` of those steps that are still live, in pieces that suit the size of `chosen`."""
    rows = _rows(chosen)
    for start in range(0, len(ids), rows):
        yield from surviving(lambda some: buffer.get(some, fields=fields), ids[start : start + rows])


def priorities(buffer: BufferView, ids: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The places in `ids` of the steps that are still live, with their priorities."""
    return surviving(lambda places: (places, buffer.priorities(ids[places])), np.arange(len(ids)))


def live_priorities(buffer: BufferView) -> Iterator[np.ndarray]:
    for batch in scan(buffer, [], "id"):
        yield from surviving(buffer.priorities, batch["id"])


def priorities_vary(buffer: BufferView) -> bool:
    seen: set[float] = set()
    for values in live_priorities(buffer) if engine_of(buffer).has_priorities() else ():
        seen |= {values.min(), values.max()}
        if len(seen) > 1:
            return True
    return False


def as_columns(batch: Batch, leaf: Leaf) -> np.ndarray:
    """A field's values as [number, step], along which numpy works several times as fast."""
    values = look_up(batch, leaf.path)
    return np.ascontiguousarray(values.reshape(len(values), -1).T)


class Piece:
    """Steps in the order of their episodes. Only its first and its last episode can go on in other pieces."""

    def __init__(self, batch: Batch, row_of_step: np.ndarray) -> None:
        self.batch, self.row_of_step = batch, row_of_step
        self.starts = np.flatnonzero(np.append(True, row_of_step[1:] != row_of_step[:-1]))
        self.rows = row_of_step[self.starts]
        self.lengths = np.diff(self.starts, append=len(row_of_step))
        self._columns: dict[FieldPath, np.ndarray] = {}

    def columns(self, leaf: Leaf) -> np.ndarray:
        """All who look at the piece share this array, so none may change it."""
        if leaf.path not in self._columns:
            self._columns[leaf.path] = as_columns(self.batch, leaf)
        return self._columns[leaf.path]

    def raise_to(self, tops: np.ndarray, values: np.ndarray) -> None:
        """Keeps in `tops`, which has a row for each episode, the largest of the steps' `values`."""
        tops[self.rows] = np.fmax(tops[self.rows], np.fmax.reduceat(values, self.starts))


def by_episode(
    buffer: BufferView, episodes: Episodes, rows: np.ndarray, chosen: Sequence[Leaf], *others: str
) -> Iterator[Piece]:
    """The steps of those `rows` of `episodes`. One that fits into a piece is not parted."""
    fields: tuple[Any, ...] = (*(leaf.path for leaf in chosen), *others)

    def read(steps: np.ndarray) -> Piece:
        return Piece(buffer.get(steps[:, 0], fields=fields), steps[:, 1])

    size, start, ends = _rows(chosen), 0, np.append(0, spans(episodes)["length"][rows].cumsum())
    while start < len(rows):
        stop = max(start + 1, int(ends.searchsorted(ends[start] + size, "right")) - 1)
        steps, start = _steps(episodes, rows[start:stop]), stop
        for part in np.array_split(steps, -(-len(steps) // size)) if len(steps) else ():
            yield from surviving(read, part)


def _steps(episodes: Episodes, rows: np.ndarray) -> np.ndarray:
    """Each step's id and row. Only episodes that share their stretch of ids are asked one by one."""
    first, last, length = (spans(episodes)[key][rows] for key in ("first", "last", "length"))
    starts = length.cumsum() - length
    steps = np.repeat([first - starts, rows], length, axis=1)
    steps[0] += np.arange(steps.shape[1])
    for at in np.flatnonzero(last - first >= length).tolist():
        ids = live_ids(episodes[int(rows[at])])
        steps[0, starts[at] : starts[at] + length[at]] = ids if len(ids) else -1
    return steps.T if steps[0].min() >= 0 else steps.T[steps[0] >= 0]


class Variation:
    """For each number of each field, whether it differs between any two steps. A text counts as one."""

    def __init__(self, fields: Sequence[Leaf], batches: Iterable[Batch] = ()) -> None:
        self.found = {f.path: np.zeros(1 if f.is_text else math.prod(f.shape), bool) for f in fields}
        self._firsts: dict[FieldPath, np.ndarray] = {}
        for batch in batches:
            for path in self.found:
                self.add(path, look_up(batch, path))

    def add(self, path: FieldPath, values: np.ndarray) -> None:
        rows = values.reshape(len(values), -1)
        first = self._firsts.setdefault(path, rows[0].copy())
        if not self.found[path].all():
            differs = rows != first
            if rows.dtype.kind == "f":
                differs &= ~(np.isnan(rows) & np.isnan(first))
            self.found[path] |= differs.any(axis=0)
