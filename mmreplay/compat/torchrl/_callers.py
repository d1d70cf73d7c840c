"""What TorchRL means by a call, where only the calling frame tells.

It takes `storage[:]` for a view, which is free and can be written through. Here that would be a full copy.
"""

import copy
import json
from pathlib import Path
from types import FrameType
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torchrl.data import ReplayBuffer

from mmreplay.compat._leaves import Table
from mmreplay.compat.torchrl import _trees as trees
from mmreplay.compat.torchrl._indexing import ids_at

_PACKAGE = "torchrl.data.replay_buffers"
_EPISODE_FINDERS = (f"{_PACKAGE}.samplers.slice", f"{_PACKAGE}.samplers._trajectory", f"{_PACKAGE}.her")
_EDITS = ("set_", "set_at_", "update_")


def is_for_a_column(caller: FrameType) -> bool:
    """Slice samplers look for the ends of episodes at each draw, and must not read every frame for that."""
    return caller.f_globals.get("__name__") in _EPISODE_FINDERS


def is_for_an_edit(caller: FrameType) -> bool:
    return caller.f_code.co_name in _EDITS and caller.f_globals.get("__name__", "").startswith(_PACKAGE)


def is_for_a_new_row(caller: FrameType) -> bool:
    """A writer fills consumed slots with the call that edits. The store would take the new rows for old."""
    return caller.f_code.co_name == "write_at"


def is_for_assigning(caller: FrameType | None) -> bool:
    """For a key or a tuple, `buffer[...] = x` writes to `buffer[:]`. A copy would lose that unnoticed."""
    while caller and caller.f_globals.get("__name__", "").startswith(_PACKAGE):
        if caller.f_code.co_name == "__setitem__":
            return True
        caller = caller.f_back
    return False


def rehearse_load(caller: FrameType) -> None:
    """A buffer loads its storage first. If the rest is damaged, that must show before the rows change."""
    buffer, path, state = map(caller.f_locals.get, ("self", "path", "state_dict"))
    if not isinstance(buffer, ReplayBuffer):
        return
    sampler, writer, transform = copy.deepcopy((buffer.sampler, buffer.writer, buffer.transform))
    if isinstance(path, Path):
        sampler.loads(path / "sampler")
        writer.loads(path / "writer")
        if (path / "transform.t").exists():
            transform.load_state_dict(torch.load(path / "transform.t", weights_only=True))
        if (path / "rng_state").exists():
            saved = TensorDict.load_memmap(path / "rng_state")
            torch.Generator(saved.device).set_state(saved["rng_state"])
        _ = json.loads((path / "buffer_metadata.json").read_bytes())["batch_size"]
    elif state is not None:
        for part, key in (sampler, "_sampler"), (writer, "_writer"), (transform, "_transforms"):
            part.load_state_dict(copy.deepcopy(state[key]))
        if rng := state.get("_rng"):
            torch.Generator(rng[1]).set_state(rng[0])
        _ = state["_batch_size"]


class Column:
    """One leaf of all rows, as far as `update_if_present` uses a tensor. It reads just what is indexed."""

    def __init__(self, table: Table, env_shape: tuple[int, ...], device: torch.device, key: Any) -> None:
        self._table, self._env_shape, self.device = table, env_shape, device
        self._number = table.numbers[key if isinstance(key, tuple) else (key,)]
        self._leaf = table.leaves[self._number]
        self.shape, self.dtype = (table.ring.slots, *env_shape, *self._leaf.shape), trees.dtype_of(self._leaf)

    def __getitem__(self, index: Any) -> torch.Tensor:
        ids = np.asarray(ids_at(self._table.ring, self._env_shape, index))
        return trees.to_torch(self._table.read_leaf(self._number, ids), self._leaf, self.device)


class Columns:
    """The filled rows, as far as slice samplers use a TensorDict. It reads just the leaves asked for."""

    def __init__(self, table: Table, env_shape: tuple[int, ...], device: torch.device) -> None:
        self._table, self._env_shape, self._device = table, env_shape, device

    def __getitem__(self, key: Any) -> torch.Tensor:
        if (column := self.get(key)) is None:
            raise KeyError(key)
        return column

    def get(self, key: Any, default: Any = None) -> Any:
        keys = key if isinstance(key, tuple) else (key,)
        if not all(isinstance(part, str) for part in keys) or keys not in self._table.numbers:
            return default
        return Column(self._table, self._env_shape, self._device, keys)[:]


class Boundaries(Columns):
    """The columns in which a sampler looks for episodes: flags of their ends, or their numbers.

    Here they also show each resume. It cut an episode short without a flag, and numbers began anew at it.
    """

    def __init__(
        self, table: Table, env_shape: tuple[int, ...], device: torch.device, caller: FrameType
    ) -> None:
        super().__init__(table, env_shape, device)
        self._are_numbers = getattr(caller.f_locals.get("self"), "_fetch_traj", False)

    def get(self, key: Any, default: Any = None) -> Any:
        column, ring = super().get(key), self._table.ring
        if column is None or not ring.breaks:
            return default if column is None else column
        ids = np.asarray(ids_at(ring, self._env_shape, slice(None)))
        ids = ids.reshape(ids.shape + (1,) * (column.ndim - ids.ndim))
        if not self._are_numbers:
            return column.logical_or(torch.as_tensor(ring.is_interrupted(ids), device=column.device))
        ranks = column.unique(return_inverse=True)[1]
        return ranks * (len(ring.breaks) + 1) + torch.as_tensor(ring.runs(ids), device=column.device)
