"""OakEmu-RL's prioritized buffer on disk. It has that library's documented signatures, but not its files."""

import dataclasses
import math
import os
import threading
from collections.abc import Iterable, Mapping
from typing import Any, Self

import numpy as np

from mmreplay.buffer.values import convert
from mmreplay.compat import _snapshots
from mmreplay.compat._home import Home, Location, check_matches
from mmreplay.compat._saving import replacing
from mmreplay.compat.oakemu import _archive as archives
from mmreplay.compat.oakemu import _store as stores
from mmreplay.compat.oakemu._store import Settings, Store, Summary
from mmreplay.compat.oakemu._swap import settle, sibling, swap
from mmreplay.compat.oakemu._tree import SlotError, SumTree, amounts, checked_slots
from mmreplay.errors import SchemaError, StoreExistsError
from mmreplay.kernels.priorities.powers import EPSILON
from mmreplay.schema.arguments import as_array, local_path, real, whole
from mmreplay.system import disk

__all__ = ["HostBatchArrays", "PrioritizedExperienceReplayBuffer", "SumTree"]

_ADDED = ("states", "actions", "rewards", "next_states", "dones", "n_steps")
_STORAGE = ("_lock", "_store")  # the attributes that a copy has its own of


@dataclasses.dataclass
class HostBatchArrays:
    """The arrays that `sample_into` fills."""

    states: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    next_states: np.ndarray
    dones: np.ndarray
    n_steps: np.ndarray
    weights: np.ndarray

    @classmethod
    def allocate(cls, batch_size: int, observation_shape: Iterable[int], observation_dtype: Any) -> Self:
        """Zeros for one batch."""
        types = Settings(batch_size, _shape(observation_shape), np.dtype(observation_dtype), 0).row_types()
        arrays = {name: np.zeros((batch_size, *types[name][0]), types[name][1]) for name in _ADDED}
        return cls(**arrays, weights=np.zeros(batch_size, np.float32))


class PrioritizedExperienceReplayBuffer:
    """A ring of n-step transitions, drawn in proportion to (|priority| + epsilon) ** alpha.

    Threads may share it.

    Args:
        path: The store, which is resumed if it exists. By default it is a temporary folder.
        seed: For the draws from a new store. A resumed one goes on with its own generator.

    Raises:
        SchemaError: The store at `path` has other settings.
    """

    def __init__(
        self,
        capacity: int,
        observation_shape: Iterable[int],
        observation_dtype: Any,
        alpha: float = 0.6,
        *,
        path: Location = None,
        seed: int | None = None,
    ) -> None:
        dtype = np.dtype(observation_dtype).newbyteorder("=")
        given = whole("capacity", capacity, 1), _shape(observation_shape), dtype
        alpha = real("alpha", alpha, 0)
        home = Home(path)
        home.path = home.path.resolve()  # a replacement must move the folder, and not a link to it
        settle(home.path)
        self._open(home, Settings(*given, alpha, stores.stored_cells(home.path)), seed)

    def _open(self, home: Home, settings: Settings, seed: int | None = None) -> None:
        self._store, self._lock = Store(home, settings, seed), threading.RLock()

    @property
    def capacity(self) -> int:
        return self._store.settings.capacity

    @property
    def observation_shape(self) -> tuple[int, ...]:
        return self._store.settings.shape

    @property
    def observation_dtype(self) -> np.dtype:
        return self._store.settings.dtype

    @property
    def alpha(self) -> float:
        return self._store.settings.alpha

    @property
    def epsilon(self) -> float:
        return EPSILON

    @property
    def tree(self) -> SumTree:
        """Reads and sets the buffer's own priorities, as masses."""
        return _BufferTree(self)

    @property
    def versions(self) -> np.ndarray:
        """How often each slot has been written, as a fresh array."""
        with self._lock:
            laps, cursor = divmod(self._store.written, self.capacity)
        versions = np.full(self.capacity, laps, np.uint64)
        versions[:cursor] = laps + 1
        return versions

    def __len__(self) -> int:
        with self._lock:
            return len(self._store.buffer)

    def add(
        self,
        state: Any,
        action: Any,
        reward: Any,
        next_state: Any,
        done: Any,
        n_steps: Any,
        reward_shaping_metadata: Mapping[str, Any] | None = None,
    ) -> None:
        """Stores a batch, given as parallel lists or arrays, with the largest priority so far."""
        given = state, action, reward, next_state, done, n_steps
        count = _common_length(given)
        if not count:
            return
        with self._lock:
            self._store.claim()  # which also learns the columns that the last writer added
            if count == 1 and reward_shaping_metadata is None:  # the store checks a single step much faster
                extras = {"n_steps": n_steps[0], "metadata": np.zeros(self._store.settings.cells)}
                return self._store.add_one(
                    state[0], action[0], reward[0], next_state[0], done[0], False, extras=extras
                )
            rows = {
                name: convert(name, values, self._store.types[name][1], (count, *self._store.types[name][0]))
                for name, values in zip(_ADDED, given, strict=True)
            }
            rows["metadata"] = self._cells(reward_shaping_metadata, count)
            self._store.add_rows(rows, stores.streams_for(rows["states"], rows["next_states"]))

    def _cells(self, metadata: Any, count: int) -> np.ndarray:
        """Makes room for columns that are new."""
        given = {} if metadata is None else stores.metadata_rows(metadata, count, self._store.columns)
        if not given.keys() <= self._store.columns.keys():
            columns = self._store.columns | {name: list(rows.shape[1:]) for name, rows in given.items()}
            if (needed := sum(map(math.prod, columns.values()))) > self._store.settings.cells:
                if added := self._store.engine.manifest.layout.schema.optional:
                    raise SchemaError(f"more metadata needs a new store, which would lose the extras {added}")
                summary = self._store.summary()
                wider = dataclasses.replace(summary.settings, cells=2 * needed)
                pieces = self._store.pieces(summary, self._store.types)
                self._replace(dataclasses.replace(summary, settings=wider), pieces)
            self._store.save_columns(columns)
        cells = np.zeros((count, self._store.settings.cells))
        for name, rows in given.items():
            cells[:, self._store.cells_of[name]] = rows.reshape(count, -1)
        return cells

    def sample_into(
        self,
        batch_size: int,
        *,
        arrays_out: Any,
        reward_shaping_metadata_out: Mapping[str, Any] | None = None,
        alpha: float | None = None,
        beta: float = 0.4,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Fills the arrays' first rows, and returns the slots and their versions.

        `alpha` is the buffer's own by default. With another, the draw reads every priority.
        """
        count, wanted = whole("batch_size", batch_size, 1), reward_shaping_metadata_out
        wanted = {} if wanted is None else wanted
        if not isinstance(wanted, Mapping):
            raise SchemaError(f"reward_shaping_metadata_out must be a dict, not {type(wanted).__name__}")
        with self._lock:
            store = self._store
            targets = {
                name: _target(name, _named(arrays_out, name), count, self._store.types[name][0])
                for name in _ADDED
            }
            weights = _target("weights", _named(arrays_out, "weights"), count, ())
            if not wanted.keys() <= store.columns.keys():
                store.refresh()
            columns = {
                name: _target(f"the metadata array {name!r}", array, count, store.columns.get(name))
                for name, array in wanted.items()
            }
            if alpha is None or alpha == store.settings.alpha:
                ids, metadata = store.sample(targets, weights, beta, with_metadata=bool(wanted))
            else:
                ids, metadata = store.sample_slowly(targets, weights, real("alpha", alpha, 0, 16), beta)
            for name, target in columns.items():
                cells = store.cells_of.get(name)
                target[...] = 0 if cells is None else metadata[:, cells].reshape(target.shape)
            return store.slots_and_versions(ids)

    def update_priorities(self, indices: Any, priorities: Any, versions: Any = None) -> int:
        """Takes TD errors of either sign. Returns how many were skipped because their version has changed."""
        slots = checked_slots(indices, self.capacity)
        errors = as_array("priorities", priorities)
        if errors.shape == (*slots.shape, 1):  # as TD errors are after a `gather`
            errors = errors[..., 0]
        values = np.abs(convert("priorities", errors, np.dtype(np.float64), slots.shape)).ravel()
        with self._lock:
            ids, current = self._store.occupants(slots.ravel())
            skipped = 0
            if versions is not None:
                is_fresh = convert("versions", versions, np.dtype(np.uint64), slots.shape).ravel() == current
                if skipped := len(ids) - int(np.count_nonzero(is_fresh)):
                    if not np.isfinite(values).all():
                        raise SchemaError(f"priorities must be finite, not {values[~np.isfinite(values)][0]}")
                    ids, values = ids[is_fresh], values[is_fresh]
            if len(ids) and ids.min() < 0:
                raise SlotError(f"slot {self._store.slots_and_versions(ids[ids < 0])[0][0]} is empty")
            return skipped + self._store.buffer.update_priorities(ids, values)

    # Saving and loading

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one compressed `.npz` at exactly `path`."""
        with self._lock, replacing(path) as file:
            archives.write(self._store, file)

    def load(self, path: str | os.PathLike[str]) -> None:
        """Replaces the contents and `alpha` with those of a saved buffer, completely or not at all."""
        with local_path(path).open("rb") as file, self._lock:
            archive, names = archives.Archive(file), ("capacity", "shape", "dtype")
            saved, own = (
                {n: getattr(each.settings, n) for n in names} for each in (archive.summary, self._store)
            )
            check_matches(path, saved, own, "file")
            self._replace(archive.summary, archive.pieces())

    @classmethod
    def load_from_path(
        cls, path: str | os.PathLike[str], *, store_path: Location = None, seed: int | None = None
    ) -> Self:
        """A new buffer from a saved one. `store_path` is the constructor's `path`, and no other run's."""
        with local_path(path).open("rb") as file:
            archive = archives.Archive(file)
            saved = archive.summary.settings
            buffer = cls(saved.capacity, saved.shape, saved.dtype, saved.alpha, path=store_path, seed=seed)
            try:
                info = buffer._store.buffer.info
                if len(buffer) and archive.run not in (buffer._store.run, info.get(stores.SOURCE, "")):
                    raise StoreExistsError(
                        f"{store_path} holds another run's rows; to replace them, make a buffer with that "
                        "path and call its load"
                    )
                buffer._replace(archive.summary, archive.pieces())
                if archive.run != buffer._store.run:
                    buffer._store.buffer.info[stores.SOURCE] = archive.run
                    buffer.flush()
            except BaseException:
                buffer.close()
                raise
        return buffer

    def _replace(self, summary: Summary, pieces: Iterable[Any]) -> None:
        """Builds another store beside this one, and swaps them once it is whole."""
        old, home = self._store, self._store.home
        old.claim()
        old.engine.claim_priorities()  # another handle's updates would go to the replaced store
        old.flush()  # refuses if the path now holds another store
        settle(home.path)
        folder = sibling(home.path, "new")
        try:
            new = Store(Home(folder), summary.settings)
            with new.buffer:
                new.buffer.info = {**old.buffer.info, **new.buffer.info, stores.RUN: old.run}
                new.fill(summary, pieces)
            old.flush()
            try:
                old.buffer.close()
                swap(home.path)
            finally:
                self._reopen(old.settings if folder.exists() else summary.settings)
        finally:
            disk.remove_tree(folder)

    def _reopen(self, settings: Settings) -> None:
        home, random = self._store.home, self._store.engine.random
        try:
            settle(home.path)
        finally:
            if home.path.exists():  # an empty store made here would pass for the replacement
                self._store = Store(home, settings)
                self._store.engine.random = random
        self._store.claim()

    # Copies, which each get a temporary folder

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in _STORAGE}

    def __reduce__(self) -> tuple[Any, ...]:
        settings = dataclasses.astuple(self._store.settings)
        return _unpickle, (type(self), settings, _snapshots.Snapshot(self._store.buffer)), self.__getstate__()

    # Upkeep

    def flush(self) -> None:
        """Commits the rows and the priorities."""
        with self._lock:
            self._store.flush()

    def close(self) -> None:
        """Commits and gives up the locks. A temporary folder is removed."""
        with self._lock:
            self._store.close()


class _BufferTree(SumTree):
    """It has no nodes of its own, so it always agrees with what the buffer draws."""

    def __init__(self, owner: PrioritizedExperienceReplayBuffer) -> None:
        self.capacity, self._owner = owner.capacity, owner

    @property
    def total(self) -> float:
        with self._owner._lock:
            return self._owner._store.engine.priority_tree().total

    def __getitem__(self, indices: Any) -> Any:
        slots = checked_slots(indices, self.capacity)
        with self._owner._lock:
            return self._owner._store.masses(slots.ravel()).reshape(slots.shape)[()]

    def update(self, indices: Any, masses: Any) -> None:
        """No mass falls below that of priority 0."""
        slots, alpha = checked_slots(indices, self.capacity), self._owner.alpha
        if not alpha:
            raise SchemaError("with alpha 0 every mass is 1")
        priorities = amounts("masses", masses, slots.shape) ** (1 / alpha) - EPSILON
        self._owner.update_priorities(slots, np.maximum(priorities, 0))

    def find(self, targets: Any) -> Any:
        """Reads every priority, since the buffer's own tree has the slots in another order."""
        tree, slots = SumTree(self.capacity), np.arange(self.capacity)
        tree.update(slots, self[slots])
        return tree.find(targets)


def _unpickle(kind: type[PrioritizedExperienceReplayBuffer], settings: Any, packed: _snapshots.Packed) -> Any:
    buffer = kind.__new__(kind)
    buffer._open(_snapshots.unpack(packed), Settings(*settings))
    return buffer


def _shape(shape: Any) -> tuple[int, ...]:
    lengths = shape if isinstance(shape, Iterable) else [shape]
    return tuple(whole("each length of observation_shape", length, 1) for length in lengths)


def _common_length(columns: tuple[Any, ...]) -> int:
    try:
        lengths = list(map(len, columns))
    except TypeError:
        raise SchemaError("add takes a batch: each argument needs a row for each transition") from None
    if lengths.count(lengths[0]) != len(lengths):
        raise SchemaError(f"the lists of a batch must have one length, not {lengths}")
    return lengths[0]


def _named(arrays: Any, plural: str) -> Any:
    for name in (plural, plural[:-1]):
        if (array := getattr(arrays, name, None)) is not None:
            return array
        if isinstance(arrays, Mapping) and name in arrays:
            return arrays[name]
    raise SchemaError(f"arrays_out has neither {plural!r} nor {plural[:-1]!r}")


def _target(name: str, array: Any, count: int, row_shape: Any) -> np.ndarray:
    """The rows to fill. Rows of any shape will do if `row_shape` is None."""
    if not isinstance(array, np.ndarray) and hasattr(array, "numpy"):
        array = as_array(name, array)  # a tensor on the host shares its memory
    if not isinstance(array, np.ndarray) or not array.flags.writeable or array.dtype.kind not in "biufc":
        raise SchemaError(f"{name} must be a writable array of numbers, since it is filled in place")
    shape = array.shape
    if not shape or shape[0] < count or (row_shape is not None and shape[1:] != tuple(row_shape)):
        raise SchemaError(
            f"{name} has shape {shape}, but needs {count} rows of shape {tuple(row_shape or ())}"
        )
    return array[:count]
