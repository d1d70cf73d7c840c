"""A storage for TorchRL's replay buffers, on disk. It stands in for `LazyTensorStorage`."""

import contextlib
import math
import multiprocessing.context
import sys
import weakref
from pathlib import Path
from typing import Any

from mmreplay.system.optional import require

require("torchrl", "torchrl")

# ruff: noqa: E402
import numpy as np
import torch
from tensordict import TensorDict, is_tensor_collection
from torchrl.data import PrioritizedSampler, RoundRobinWriter, TensorStorage

from mmreplay.compat import _loading, _saving, _snapshots
from mmreplay.compat._home import Location, check_matches
from mmreplay.compat._leaves import Keys, Leaf, Table, check_leaves, name_of
from mmreplay.compat.torchrl import _callers as callers
from mmreplay.compat.torchrl import _trees as trees
from mmreplay.compat.torchrl._edits import Edits
from mmreplay.compat.torchrl._indexing import ids_at, slots_of
from mmreplay.compat.torchrl._priorities import PriorityKeeper
from mmreplay.errors import ClosedError, NotEnoughData, ReadOnlyError, SchemaError
from mmreplay.schema.arguments import local_path, whole

__all__ = ["Storage"]

_DUMP = "mmreplay"  # the folder in a dump, and the key in a state dict


class _Unwritten(NotEnoughData, RuntimeError):
    """TorchRL raises RuntimeError."""


class Storage(TensorStorage):  # type: ignore[misc]
    """Rows are added first in, first out. All but observations and flags can be edited. Reads are copies.

    Args:
        path: The store, which is resumed if it exists. By default it is a temporary folder.

    Raises:
        SchemaError: The store at `path` has another `max_size` or `ndim`.
    """

    supports_conditional_update = True

    def __init__(self, max_size: int, *, device: Any = "cpu", ndim: int = 1, path: Location = None) -> None:
        self._table: Table | None = None  # made by the first write, which shows what a row is
        self._classes: trees.Classes = {}
        self._keeper: PriorityKeeper | None = None
        self._is_closed = False
        super().__init__(None, whole("max_size", max_size, 1), device=device, ndim=whole("ndim", ndim, 1))
        self._path = None if path is None else local_path(path)
        if table := Table.open(self._path):
            self._check_fits(table)
            self._adopt(table)

    def _check_fits(self, table: Table) -> None:
        ring = table.ring
        if table.notes is None:
            raise SchemaError(f"{ring.home.path} was not written by a TorchRL storage")
        stored = {"ndim": len(table.notes["env_shape"]) + 1, "max_size": ring.capacity}
        whole_slots = -(-self.max_size // ring.envs) * ring.envs
        check_matches(ring.home.path, stored, {"ndim": self.ndim, "max_size": whole_slots})

    def _adopt(self, table: Table) -> None:
        self._table, self.initialized, self.max_size = table, True, table.ring.capacity
        self._env_shape: tuple[int, ...] = tuple(table.notes["env_shape"])
        self._set_last_cursor((table.ring.cursor - 1) % table.ring.slots if table.ring.rows else None)
        for buffer in self._attached_entities:
            self._keep_priorities(buffer)

    def _create(self, leaves: list[Leaf], notes: dict[str, Any]) -> Table:
        if self._is_closed:
            raise ClosedError("the storage is closed")
        envs = whole("the number of environments", math.prod(notes["env_shape"]), 1)
        self._adopt(
            table := Table(self._path, leaves, slots=-(-self.max_size // envs), envs=envs, notes=notes)
        )
        return table

    # What TorchRL's base class keeps in attributes

    @property
    def _len(self) -> int:
        return self._table.ring.size * self._table.ring.envs if self._table else 0

    @_len.setter
    def _len(self, value: int) -> None:
        if value != self._len:
            raise ReadOnlyError("the length of this storage changes only by adding and emptying")

    @property
    def _total_shape(self) -> torch.Size | None:
        return torch.Size((self._table.ring.slots, *self._env_shape)) if self._table else None

    # Resuming a buffer

    @property
    def checkpointer(self) -> None:
        return None

    @checkpointer.setter
    def checkpointer(self, value: Any) -> None:
        """A buffer sets this once it has its writer and sampler, which `attach` is too early to see."""
        if value is not None:
            raise SchemaError("this storage saves itself, and takes no checkpointer")
        for buffer in self._attached_entities[-1:]:
            if self._table:
                self._align_writers()
                for writer in self._writers([buffer]):
                    writer._write_count = max(writer._write_count, self._table.ring.rows)
                    if writer.tracks_generations and writer._generation is None:
                        # Or `update_if_present` would pass over the resumed rows, as never written.
                        writer._bump_generation(torch.arange(self._table.ring.size), None)
                if self._keep_priorities(buffer):
                    self._restore_priorities_later(buffer)

    def _writers(self, buffers: list[Any]) -> list[Any]:
        writers = (getattr(buffer, "_writer", None) for buffer in buffers)
        return [writer for writer in writers if isinstance(writer, RoundRobinWriter)]

    def _align_writers(self) -> None:
        for writer in self._writers(self._attached_entities):
            writer._cursor = self._table.ring.cursor if self._table else 0

    def _keep_priorities(self, buffer: Any) -> bool:
        """A store has one set of priorities: those of the first buffer that has any."""
        sampler = getattr(buffer, "_sampler", None)
        if not (self._table and self._path) or self._keeper or not isinstance(sampler, PrioritizedSampler):
            return False
        self._keeper = PriorityKeeper(self._table.ring, sampler)
        self._last_save = weakref.finalize(self, self._keeper.save_at_the_end)  # which also runs at exit
        return True

    def _restore_priorities_later(self, buffer: Any) -> None:
        """The buffer is about to give every row the default priority, so this takes that step over, once."""

        def initialize() -> None:
            del buffer._initialize_prioritized_sampler
            buffer._initialize_prioritized_sampler()
            if self._keeper and self._keeper.has_saved():
                self._keeper.sampler._empty()  # forgets the default priority, which may exceed all the saved
                self._keeper.restore()

        buffer._initialize_prioritized_sampler = initialize

    # Writing

    def set(self, cursor: Any, data: Any, *, set_cursor: bool = True) -> None:
        try:
            if set_cursor:
                self._append(cursor, data)
                self._set_last_cursor(cursor)
            elif callers.is_for_a_new_row(sys._getframe(1)):
                raise ReadOnlyError("this storage only appends, oldest out first, and reuses no other slot")
            else:
                self._edits()[cursor] = data
        except BaseException:
            self._align_writers()  # they move on before they write
            raise
        self._bump_mutation_revision()

    def _append(self, cursor: Any, data: Any) -> None:
        table = self._table
        slots = slots_of(cursor, table.ring.slots if table else self.max_size)
        if slots is None:
            raise ReadOnlyError("this storage only appends whole slots; `storage[index] = data` edits rows")
        if isinstance(data, list):
            data = trees.stacked(data)
        tensors: dict[Keys, torch.Tensor] = {}
        classes: trees.Classes = {}
        axes = slots.ndim + self.ndim - 1
        structure = trees.flatten(data, axes, tensors, classes)
        if not tensors:
            raise SchemaError("the data holds no tensor")
        env_shape = self._env_shape if table else tuple(next(iter(tensors.values())).shape[slots.ndim : axes])
        leading = slots.shape + env_shape
        if is_tensor_collection(data) and data.ndim < axes:
            raise SchemaError(f"the data has batch size {tuple(data.shape)}, but needs {axes} batch axes")
        for keys, tensor in tensors.items():
            if tensor.ndim < axes or tensor.shape[:axes] != leading:
                raise SchemaError(
                    f"{name_of(keys)} has shape {tuple(tensor.shape)}, not one led by {leading}"
                )
        self._check_next(slots.reshape(-1), math.prod(env_shape))
        if self.device == "auto":
            self.device: Any = next(iter(tensors.values())).device
        if table is None:
            leaves = [trees.describe(keys, tensor, axes) for keys, tensor in tensors.items()]
            table = self._create(leaves, {"structure": structure, "env_shape": env_shape})
        arrays = trees.rows(table.leaves, tensors, leading, casts=not slots.ndim)
        if self._keeper:
            self._keeper.save_if_due()  # now, while the sampler's priorities belong to the stored rows
        if slots.size:
            table.add(arrays)
        self._classes = classes

    def _check_next(self, slots: np.ndarray, envs: int) -> None:
        first = self._table.ring.cursor if self._table else 0
        expected = np.arange(first, first + len(slots)) % -(-self.max_size // max(envs, 1))
        if not np.array_equal(slots, expected):
            raise ReadOnlyError(
                f"this storage only appends, oldest out first: the next slots are {expected}, not {slots}"
            )

    def _edits(self) -> Edits:
        return Edits(self._written(), self._env_shape)

    def _conditional_patch_leaf(self, key: Any) -> callers.Column:
        return callers.Column(self._written(), self._env_shape, self.device, key)

    def _apply_conditional_patch(self, index: torch.Tensor, patch: dict[Any, torch.Tensor]) -> None:
        self[index.unbind(-1) if index.ndim > 1 else index] = TensorDict(patch)

    def _empty(self) -> None:
        if self._table:
            self._table.ring.clear()
        self._align_writers()
        self._bump_mutation_revision()

    # Reading

    def _written(self) -> Table:
        if self._table is None:
            raise _Unwritten("nothing was ever written to this storage")
        if self.device == "auto":  # resumed, with no data to go by
            self.device = torch.device("cpu")
        return self._table

    def get(self, index: Any) -> Any:
        table = self._written()
        if self._keeper:
            self._keeper.save_if_due()
        ids = ids_at(table.ring, self._env_shape, index)
        if ids is None:
            if (column := callers.Columns(table, self._env_shape, self.device).get(index)) is not None:
                return column
            return trees.each(lambda rows: rows[index], self.get(slice(None)))
        tensors = [
            trees.to_torch(*pair, self.device) for pair in zip(table.read(ids), table.leaves, strict=True)
        ]
        return trees.unflatten(
            table.notes["structure"], tensors.__getitem__, ids.shape, self.device, self._classes
        )

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice) and index == slice(None):
            if callers.is_for_an_edit(caller := sys._getframe(1)):
                return self._edits()
            if callers.is_for_assigning(caller):
                raise ReadOnlyError(
                    "rows cannot be changed by `buffer[key] = x` or `buffer[i, j] = x`; "
                    "use `buffer.set_(key, x)` or `buffer.storage[i, j] = x`"
                )
            if callers.is_for_a_column(caller):
                return callers.Boundaries(self._written(), self._env_shape, self.device, caller)
        return self.get(index)

    def flatten(self) -> Any:
        if self.ndim == 1:
            return self
        return TensorStorage(trees.each(lambda rows: rows.flatten(0, self.ndim - 1), self.get(slice(None))))

    def __repr__(self) -> str:
        state = "closed" if self._is_closed else f"len={len(self)}"
        return f"Storage({state}, max_size={self.max_size}, path={self._path and str(self._path)!r})"

    # Saving

    def flush(self) -> None:
        """Commits the rows, and the priorities of the buffer's sampler."""
        if self._keeper:
            self._keeper.save()
        if self._table:
            self._table.ring.flush()

    def close(self) -> None:
        """Commits and gives up the path. A temporary folder is removed."""
        keeper, self._keeper, self._is_closed = self._keeper, None, True
        try:
            if keeper:
                self._last_save()
        finally:
            if self._table:
                self._table.ring.close()

    def state_dict(self) -> dict[str, Any]:
        return {_DUMP: _snapshots.pack(self._table.ring.buffer) if self._table else {}}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if _DUMP not in state_dict:
            raise SchemaError(
                "the state dict is another storage's; load it there, and extend this one with it"
            )
        callers.rehearse_load(sys._getframe(1))
        if not state_dict[_DUMP]:
            return self._empty()
        with contextlib.closing(_snapshots.unpack(state_dict[_DUMP])) as home:
            self._load(home.path)

    def dumps(self, path: Any) -> None:
        _saving.dump(self._written().ring.buffer, self._dump_in(path))

    def loads(self, path: Any) -> None:
        callers.rehearse_load(sys._getframe(1))
        self._load(_saving.find_dump(self._dump_in(path)))

    def _dump_in(self, path: Any) -> Path:
        target = (local_path(path) / _DUMP).resolve()
        if self._path and (target.is_relative_to(own := self._path.resolve()) or own.is_relative_to(target)):
            raise SchemaError(f"a dump in {path} would overlap the storage's own path")
        return target

    def _load(self, folder: Path) -> None:
        if (source := Table.open(folder, "r")) is None:
            raise SchemaError(f"{folder.parent} holds no dump of this storage class")
        try:
            self._check_fits(source)
            _loading.check_whole(source.ring)
            table = self._table or self._create(source.leaves, source.notes)
            check_leaves("what is loaded", table.leaves, source.leaves)
            own, loaded = ({"env_shape": tuple(each.notes["env_shape"])} for each in (table, source))
            check_matches("what is loaded", own, loaded)
            _loading.replace(table.ring, source.ring)
            self._adopt(table)
        finally:
            source.ring.close()
            self._align_writers()
            self._bump_mutation_revision()

    def __getstate__(self) -> dict[str, Any]:
        if multiprocessing.context.get_spawning_popen() is not None:
            raise SchemaError("processes cannot share this storage; `mmreplay.open` reads its path from any")
        state = super(TensorStorage, self).__getstate__()
        assert isinstance(state, dict)
        return state | {"_path": None, "_keeper": None, "_last_save": None}
