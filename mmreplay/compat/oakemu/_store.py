"""The store behind the OakEmu buffer: slots, versions and metadata columns.

Row n of the buffer's life lies in slot n % capacity, at version n // capacity + 1. Its id is n less the rows
that were gone before the store was built. Metadata lies in spare cells of each step, so that it is committed
and rolled back with the step; `info` says which cells a column has.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mmreplay.buffer import opening
from mmreplay.buffer.values import convert
from mmreplay.compat._home import Home
from mmreplay.compat._ring import Ring
from mmreplay.compat.oakemu._swap import sibling
from mmreplay.errors import NotEnoughData, SchemaError
from mmreplay.kernels.priorities.powers import EPSILON
from mmreplay.schema.arguments import as_array, real
from mmreplay.schema.spaces import unbounded
from mmreplay.schema.trees import look_up
from mmreplay.storage.format.manifest import METADATA
from mmreplay.system import disk

CELLS = 16  # for metadata, in a new store
_KEY = "oakemu"  # in the store's info
RUN, SOURCE = "oakemu_run", "oakemu_source"  # there too: its own run, and the one that it was loaded from
_PIECE_BYTES = 4 << 20
_MOST_STREAMS = 256  # each keeps its last observation in memory
_LARGE_BYTES = 1024  # of an observation that is worth a slower copy to store once
_SAMPLED = ("obs", "action", "reward", "next_obs", "terminated", "extras/n_steps", "id")

# Each array of a piece of rows, and where a batch of the store has it.
FIELDS = {
    "states": ("obs",),
    "actions": ("action",),
    "rewards": ("reward",),
    "next_states": ("next_obs",),
    "dones": ("terminated",),
    "n_steps": ("extras", "n_steps"),
    "metadata": ("extras", "metadata"),
    "streams": ("stream",),
}


@dataclass(frozen=True)
class Settings:
    capacity: int
    shape: tuple[int, ...]
    dtype: np.dtype
    alpha: float
    cells: int = CELLS

    def row_types(self) -> dict[str, tuple[tuple[int, ...], np.dtype]]:
        """The shape and dtype of a row, for each array of a piece."""
        observation, whole = (self.shape, self.dtype), ((), np.dtype(np.int64))
        return {
            "states": observation,
            "actions": whole,
            "rewards": ((), np.dtype(np.float32)),
            "next_states": observation,
            "dones": ((), np.dtype(bool)),
            "n_steps": whole,
            "metadata": ((self.cells,), np.dtype(np.float64)),
            "streams": whole,
            "priorities": ((), np.dtype(np.float64)),
        }

    @property
    def observation_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def piece_rows(self) -> int:
        return max(1, _PIECE_BYTES // (2 * self.observation_bytes + 8 * self.cells + 64))


@dataclass(frozen=True)
class Summary:
    """All that a buffer holds besides its rows."""

    settings: Settings
    size: int
    written: int  # the rows ever added
    top: float  # the largest priority so far
    columns: dict[str, list[int]]  # the shape of a row of each, in the order of their cells


def stored_cells(path: Path) -> int:
    if (path / METADATA).exists():
        with opening.open(path) as buffer:
            if shape := getattr(buffer.extras.get("metadata"), "shape", None):
                return int(shape[0])
    return CELLS


class Store(Ring):
    """It counts slots from the first row of the buffer's life, and not from the ring's `start`."""

    def __init__(self, home: Home, settings: Settings, seed: int | None = None) -> None:
        self.settings, self.types, whole = settings, settings.row_types(), unbounded((), np.int64)
        obs = unbounded(settings.shape, settings.dtype, "observation_dtype")
        extras = {"n_steps": whole, "metadata": unbounded((settings.cells,), np.float64)}
        super().__init__(
            home, obs, whole, slots=settings.capacity, extras=extras, alpha=settings.alpha, seed=seed
        )

    @property
    def run(self) -> str:
        """The id of the first store at this path. Those that replace it pass it on."""
        return self.buffer.info.get(RUN, self.engine.manifest.store_id)

    def _catch_up(self) -> None:
        super()._catch_up()
        info = self.buffer.info.get(_KEY, {"gone": 0, "columns": []})
        self._gone: int = info["gone"]
        self.columns: dict[str, list[int]] = dict(info["columns"])
        self.cells_of, start = {}, 0
        for name, shape in self.columns.items():
            self.cells_of[name] = slice(start, start + math.prod(shape))
            start += math.prod(shape)

    def save_columns(self, columns: dict[str, list[int]], gone: int | None = None) -> None:
        """Commits at once, so that no step is ever durable without the names of its cells."""
        gone = self._gone if gone is None else gone
        self.buffer.info[_KEY] = {"gone": gone, "columns": list(columns.items())}
        self.flush()
        self._catch_up()

    def _take_over(self) -> None:
        super()._take_over()
        disk.remove_tree(sibling(self.home.path, "new"))  # what a killed replacement left

    # Slots and versions

    @property
    def written(self) -> int:
        self.refresh()
        return self._gone + self.end

    def slots_and_versions(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        laps, slots = np.divmod(ids + (self._gone + self.capacity), self.capacity)
        return slots, laps.view(np.uint64)

    def occupants(self, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The id and the version of what each slot holds. An empty one has version 0 and a negative id."""
        versions = (self.written + self.capacity - 1 - slots) // self.capacity
        return versions * self.capacity + (slots - (self.capacity + self._gone)), versions.view(np.uint64)

    def masses(self, slots: np.ndarray) -> np.ndarray:
        ids, masses = self.occupants(slots)[0], np.zeros(len(slots))
        is_live = ids >= 0
        if len(self.buffer) < min(self.end, self.capacity):  # after a trim or a repair
            is_live = np.isin(ids, self.buffer.ids())
        masses[is_live] = (self.buffer.priorities(ids[is_live]) + EPSILON) ** self.settings.alpha
        return masses

    # Rows

    def add_rows(self, rows: Mapping[str, np.ndarray], streams: np.ndarray | None = None) -> None:
        step = rows["states"], rows["actions"], rows["rewards"], rows["next_states"], rows["dones"]
        extras = {"n_steps": rows["n_steps"], "metadata": rows["metadata"]}
        truncated = np.zeros(len(rows["dones"]), bool)
        self.extend(*step, truncated, extras=extras, priority=rows.get("priorities"), streams=streams)

    def sample(
        self, targets: Mapping[str, np.ndarray], weights: np.ndarray, beta: float, *, with_metadata: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """Fills the targets, without a copy where their layout allows. Returns ids and metadata cells."""
        count, rows = len(weights), dict(targets)
        for name, target in targets.items():
            if target.dtype != self.types[name][1] or not target.flags.carray:
                rows[name] = np.empty(target.shape, self.types[name][1])
        cells = np.empty((count, self.settings.cells * with_metadata))
        out: dict[str, Any] = {FIELDS[name][0]: array for name, array in rows.items()}
        out["extras"] = {"n_steps": rows["n_steps"], **({"metadata": cells} if with_metadata else {})}
        out["id"], out["weight"] = np.empty(count, np.int64), np.empty(count, np.float32)
        fields = (*_SAMPLED, "extras/metadata") if with_metadata else _SAMPLED
        self.buffer.sample(count, prioritized=True, beta=beta, fields=fields, out=out)
        for name, target in targets.items():
            if rows[name] is not target:
                target[...] = rows[name]
        weights[...] = out["weight"]
        return out["id"], cells

    def sample_slowly(
        self, targets: Mapping[str, np.ndarray], weights: np.ndarray, alpha: float, beta: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """As `sample`, with another alpha than the tree was built for. It reads every priority."""
        count, beta, ids = len(weights), real("beta", beta, 0), self.buffer.ids()
        if not len(ids):
            raise NotEnoughData("the buffer is empty")
        priorities = self.buffer.priorities(ids) + EPSILON
        masses = (priorities / priorities.max()) ** alpha
        bounds, rng = masses.cumsum(), np.random.default_rng(self.engine.next_seed())
        points = (np.arange(count) + rng.random(count)) / count * bounds[-1]
        picks = bounds.searchsorted(np.minimum(points, np.nextafter(bounds[-1], 0)), "right")
        batch = self.buffer.get(ids[picks])
        for name, target in targets.items():
            target[...] = look_up(batch, FIELDS[name])
        weights[...] = (masses[picks].min() / masses[picks]) ** beta
        return ids[picks], batch["extras"]["metadata"]

    def summary(self) -> Summary:
        written, top = self.written, self.engine.priority_tree().top
        return Summary(self.settings, self.end - self.oldest, written, top, self.columns)

    def pieces(self, summary: Summary, names: Iterable[str]) -> Iterator[dict[str, np.ndarray]]:
        """Those arrays of the rows, oldest first, a few megabytes at a time."""
        names, end, length = list(names), summary.written - self._gone, self.settings.piece_rows
        fields = [FIELDS[name] for name in names if name in FIELDS]
        for start in range(end - summary.size, end, length):
            ids = np.arange(start, min(start + length, end))
            batch = self.buffer.get(ids, fields=fields) if fields else {}
            yield {
                name: look_up(batch, FIELDS[name]) if name in FIELDS else self.buffer.priorities(ids)
                for name in names
            }

    def fill(self, summary: Summary, pieces: Iterable[dict[str, np.ndarray]]) -> None:
        """Makes a new store hold what the summary describes."""
        self.save_columns(summary.columns, summary.written - summary.size)
        for piece in pieces:
            spare = self.settings.cells - piece["metadata"].shape[1]
            piece["metadata"] = np.pad(piece["metadata"], ((0, 0), (0, spare)))
            streams = piece["streams"]
            if self.settings.observation_bytes < _LARGE_BYTES or not 0 < streams.max() < _MOST_STREAMS:
                self.add_rows(piece)
                continue
            edges = [0, *(np.flatnonzero(np.diff(streams) <= 0) + 1).tolist(), len(streams)]
            for start, end in itertools.pairwise(edges):
                self.add_rows({name: array[start:end] for name, array in piece.items()}, streams[start:end])
        self.engine.raise_top_priority(summary.top)  # which outlives the row that had it


def streams_for(states: np.ndarray, next_states: np.ndarray) -> np.ndarray | None:
    """Rows that do not continue one another are taken for parallel environments.

    The store then holds each frame once either way. A wrong guess costs space, and changes no value.
    """
    count = len(states)
    joins = range(min(count - 1, 4))
    if count > _MOST_STREAMS or any(next_states[row].tobytes() == states[row + 1].tobytes() for row in joins):
        return None
    return np.arange(count)


def metadata_rows(metadata: Any, count: int, columns: Mapping[str, list[int]]) -> dict[str, np.ndarray]:
    """Checks a caller's metadata, and gives each column as float64 with a row for each step."""
    if not isinstance(metadata, Mapping):
        raise SchemaError(f"reward_shaping_metadata must be a dict, not {type(metadata).__name__}")
    rows = {}
    for name, value in metadata.items():
        if not isinstance(name, str):
            raise SchemaError(f"the names of reward_shaping_metadata must be strings, not {name!r}")
        label = f"reward_shaping_metadata[{name!r}]"
        array = as_array(label, value)
        shape = (count, *columns.get(name, array.shape[1:]))
        values = convert(label, array, np.dtype(np.float64), shape if array.ndim else ())
        rows[name] = values if array.ndim else np.full(shape, values)
    return rows
