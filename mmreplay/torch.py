"""Batches as PyTorch tensors."""

import threading
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from mmreplay.errors import SchemaError

try:
    import torch  # type: ignore[import-not-found]
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise ModuleNotFoundError("mmreplay.torch needs PyTorch: pip install torch", name="torch") from None

__all__ = ["ToDevice", "as_tensors"]

_Path = tuple[Any, ...]
_STAGES = 2  # one is filled while the other is on its way


def as_tensors(batch: Any) -> Any:
    """The batch, nested as it is, with tensors that share its arrays' memory. Text stays as it is."""
    return _map(lambda _, tensor: tensor, batch, ())


class ToDevice:
    """Called with a batch, it gives tensors on `device`. Copies to CUDA go through reused pinned memory."""

    def __init__(self, device: "torch.device | str | int") -> None:
        try:
            self.device = torch.device(device)
        except (RuntimeError, TypeError) as error:
            raise SchemaError(f"device {device!r} is not usable: {error}") from None
        if self.device.type == "cuda" and not torch.cuda.is_available():
            raise SchemaError(f"device is {device!r}, but PyTorch finds no CUDA device")
        self._stages = deque(_Stage() for _ in range(_STAGES))
        self._lock = threading.Lock()

    def __call__(self, batch: Any) -> Any:
        if self.device.type != "cuda":
            return _map(lambda _, tensor: tensor.to(self.device), batch, ())
        with self._lock:
            self._stages.rotate()
            return self._stages[0].send(batch, self.device)


class _Stage:
    """Pinned memory for one batch, and the event that marks the end of the last copy out of it."""

    def __init__(self) -> None:
        self._memory: dict[_Path, torch.Tensor] = {}
        self._copied: Any = None

    def send(self, batch: Any, device: "torch.device") -> Any:
        if self._copied is not None:
            self._copied.synchronize()
        try:
            return _map(lambda path, tensor: self._send(path, tensor, device), batch, ())
        finally:  # also after an error, since the copies of earlier fields are under way
            self._copied = torch.cuda.current_stream(device).record_event()

    def _send(self, path: _Path, tensor: "torch.Tensor", device: "torch.device") -> "torch.Tensor":
        if tensor.device.type != "cpu":
            return tensor.to(device)
        memory = self._memory.get(path)
        if memory is None or memory.dtype != tensor.dtype or memory.numel() < tensor.numel():
            with torch.inference_mode(False):  # else later calls outside that mode could not write to it
                memory = self._memory[path] = torch.empty(tensor.numel(), dtype=tensor.dtype, pin_memory=True)
        pinned = memory[: tensor.numel()].view(tensor.shape)
        return pinned.copy_(tensor.detach()).to(device, non_blocking=True)


def _map(change: Callable[[_Path, "torch.Tensor"], Any], value: Any, path: _Path) -> Any:
    if isinstance(value, Mapping):
        return {key: _map(change, member, (*path, key)) for key, member in value.items()}
    if isinstance(value, tuple | list):
        members = [_map(change, member, (*path, index)) for index, member in enumerate(value)]
        return members if isinstance(value, list) else tuple(members)
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind not in "OSU":
        try:
            value = torch.from_numpy(np.asarray(value))
        except (TypeError, ValueError) as error:
            name = "/".join(map(str, path)) or "the array"
            raise SchemaError(f"{name} cannot be shared with a tensor: {error}") from None
    return change(path, value) if isinstance(value, torch.Tensor) else value
