"""TorchRL's ways of changing stored rows, as updates of the store."""

from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, is_tensor_collection

from mmreplay.compat._leaves import Keys, Table, name_of
from mmreplay.compat.torchrl import _trees as trees
from mmreplay.compat.torchrl._indexing import ids_at
from mmreplay.errors import ReadOnlyError, SchemaError


class Edits:
    """The TensorDict of all rows, as far as a buffer writes to it. A refused call changes nothing."""

    def __init__(self, table: Table, env_shape: tuple[int, ...]) -> None:
        self._table, self._env_shape = table, env_shape

    def __setitem__(self, index: Any, data: Any) -> None:
        """The leaves that `data` lacks stay as they are."""
        if (ids := ids_at(self._table.ring, self._env_shape, index)) is None:
            raise ReadOnlyError("a part of a leaf cannot be changed; index rows, and give their whole values")
        tensors: dict[Keys, torch.Tensor] = {}
        trees.flatten(trees.stacked(data) if isinstance(data, list) else data, 0, tensors, {})
        self._table.update(ids, dict(self._fitted(*pair, ids.shape) for pair in tensors.items()))

    def set_at_(self, key: Any, value: Any, index: Any) -> None:
        self[index] = TensorDict({key: value})

    def set_(self, key: Any, value: Any) -> None:
        self.set_at_(key, value, slice(None))

    def update_(self, data: Any, clone: bool = False, keys_to_update: Any = None) -> None:
        data = data if is_tensor_collection(data) else TensorDict(data)
        self[:] = data if keys_to_update is None else data.select(*keys_to_update, strict=False)

    def _fitted(self, keys: Keys, tensor: torch.Tensor, leading: tuple[int, ...]) -> tuple[int, np.ndarray]:
        """The leaf's number, and the tensor cast and broadcast to its rows."""
        if (number := self._table.numbers.get(keys)) is None:
            raise SchemaError(f"{name_of(keys)} is not stored, and the first write has fixed the keys")
        leaf = self._table.leaves[number]
        dtype, shape = trees.dtype_of(leaf), leading + leaf.shape
        if not torch.can_cast(tensor.dtype, dtype):
            raise SchemaError(f"{leaf.name} is {leaf.dtype}, and cannot hold {tensor.dtype}")
        try:
            return number, trees.to_numpy(tensor.to(dtype).expand(shape))
        except RuntimeError:
            raise SchemaError(f"{leaf.name} has shape {tuple(tensor.shape)}, but needs {shape}") from None
