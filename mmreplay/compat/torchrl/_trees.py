"""Tensors, pytrees and TensorDicts as leaves and a structure in JSON, and back.

A structure is a leaf's number, or a dict with `kind` and `members`. Classes are not part of it, since
importing one by a stored name would run code. They are learnt from the data instead.
"""

import math
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, is_tensor_collection, is_tensorclass
from tensordict.utils import is_non_tensor
from torch.utils._pytree import tree_map

from mmreplay.compat._leaves import Keys, Leaf, check_leaves, name_of
from mmreplay.errors import SchemaError

Classes = dict[Keys, Any]

_NUMPY_HAS = "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 float32 float64"
_SHARED = {getattr(torch, name) for name in (*_NUMPY_HAS.split(), "complex64", "complex128")}
_BITS = {1: torch.uint8, 2: torch.uint16, 4: torch.uint32}  # for bfloat16 and the like, by size


def flatten(data: Any, axes: int, tensors: dict[Keys, Any], classes: Classes, keys: Keys = ()) -> Any:
    """Fills `tensors` and `classes`, and returns the structure of a row: what follows the leading `axes`."""
    if isinstance(data, torch.Tensor) and data.layout is torch.strided and not data.is_nested:
        tensors[keys] = data
        return len(tensors) - 1
    node: dict[str, Any]
    if is_tensor_collection(data) and not is_non_tensor(data):
        names = data.names[axes:] if data._has_names() else []
        node = {
            "kind": "tensordict",
            "shape": list(data.shape[axes:]),
            "names": names if any(names) else None,
        }
        if is_tensorclass(data):
            classes[keys], data = type(data), data._tensordict
        members = data.items()
    elif isinstance(data, Mapping) and all(type(key) in (str, int) for key in data):
        node, members = {"kind": "dict"}, data.items()
        if isinstance(data, OrderedDict):
            classes[keys] = type(data)
    elif isinstance(data, tuple | list):
        node, members = {"kind": "list" if isinstance(data, list) else "tuple"}, enumerate(data)
        if hasattr(data, "_fields"):
            classes[keys] = type(data)
    else:
        raise SchemaError(
            f"{name_of(keys)}: cannot store {type(data).__name__}; leaves must be dense tensors"
        )
    node["members"] = [[key, flatten(part, axes, tensors, classes, (*keys, key))] for key, part in members]
    return node


def unflatten(
    node: Any,
    take: Callable[[int], Any],
    leading: tuple[int, ...],
    device: Any,
    classes: Classes,
    keys: Keys = (),
) -> Any:
    if isinstance(node, int):
        return take(node)
    members = {
        key: take(part)
        if isinstance(part, int)
        else unflatten(part, take, leading, device, classes, (*keys, key))
        for key, part in node["members"]
    }
    kind, cls = node["kind"], classes.get(keys)
    if kind == "tensordict":
        names = node["names"] and [None] * len(leading) + node["names"]
        shape = torch.Size((*leading, *node["shape"]))
        # The constructor would check every leaf, which takes longer than reading them.
        tensordict = TensorDict._new_unsafe(members, batch_size=shape, device=device, names=names)
        return cls._from_tensordict(tensordict) if cls else tensordict
    if kind == "dict":
        return cls(members) if cls else members
    if kind == "list":
        return list(members.values())
    return cls(*members.values()) if cls else tuple(members.values())


def describe(keys: Keys, tensor: torch.Tensor, axes: int) -> Leaf:
    dtype, held = (str(kind).removeprefix("torch.") for kind in (tensor.dtype, _held(tensor.dtype)))
    return Leaf(keys, dtype, held, tuple(tensor.shape[axes:]))


def _held(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype in _SHARED else _BITS[dtype.itemsize]


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    if tensor.dtype not in _SHARED:
        tensor = tensor.detach().view(_held(tensor.dtype))
    return tensor.numpy(force=True)


def to_torch(array: np.ndarray, leaf: Leaf, device: torch.device) -> torch.Tensor:
    tensor = torch.from_numpy(array)
    if leaf.dtype != leaf.held:
        tensor = tensor.view(dtype_of(leaf))
    return tensor if device.type == "cpu" else tensor.to(device)


def dtype_of(leaf: Leaf) -> torch.dtype:
    dtype = vars(torch).get(leaf.dtype)
    if not isinstance(dtype, torch.dtype):
        raise SchemaError(f"{leaf.name} has dtype {leaf.dtype}, which PyTorch lacks")
    return dtype


def each(function: Callable[[Any], Any], rows: Any) -> Any:
    """A TensorDict is indexed and reshaped as a whole, and any other tree leaf by leaf."""
    return function(rows) if is_tensor_collection(rows) else tree_map(function, rows)


def stacked(rows: list[Any]) -> Any:
    """As in TorchRL, a list at the top holds rows."""
    if is_tensor_collection(rows[0]):
        return torch.stack(rows)
    return tree_map(lambda *leaves: torch.stack(leaves), *rows)


def rows(leaves: list[Leaf], tensors: dict[Keys, Any], leading: tuple[int, ...], casts: bool) -> list[Any]:
    """An array for each stored leaf, with one leading axis. TorchRL casts a single row, but not a batch."""
    arrays, axes, count = [], len(leading), math.prod(leading)
    for leaf in leaves:
        tensor, dtype = tensors.get(leaf.keys), dtype_of(leaf)
        if tensor is not None and casts and tensor.dtype != dtype:
            tensor = tensors[leaf.keys] = tensor.to(dtype)
        if tensor is None or tensor.dtype != dtype or tensor.shape[axes:] != leaf.shape:
            break
        arrays.append(to_numpy(tensor).reshape(count, *leaf.shape))
    if not len(arrays) == len(leaves) == len(tensors):
        check_leaves("the data", leaves, [describe(keys, tensor, axes) for keys, tensor in tensors.items()])
    return arrays
