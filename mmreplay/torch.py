"""Batches as PyTorch tensors, and a dataset of them."""

import itertools
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from mmreplay import opening, trees
from mmreplay.arguments import one_of, whole
from mmreplay.buffer import Fields, ReplayBuffer
from mmreplay.errors import NotEnoughData, SchemaError
from mmreplay.optional import require
from mmreplay.schema import FieldPath

require("torch", "torch")

import torch  # noqa: E402

__all__ = ["Dataset", "ToDevice", "as_tensors"]

_Batch = dict[str, Any]
_Shard = tuple[int, int, int, int]  # a rank of so many, and one of its workers
_STAGES = 2  # one is filled while the other is on its way


def as_tensors(batch: Any) -> Any:
    """The batch, nested as it is, with tensors that share its arrays' memory. Text stays as it is."""
    return _map(lambda _, tensor: tensor, batch, ())


class Dataset(torch.utils.data.IterableDataset):  # type: ignore[misc]
    """Epochs of batches for `DataLoader(dataset, batch_size=None)`, shared out among ranks and workers.

    A step's id decides who reads it, so the processes need not agree on a seed or an epoch's number.
    """

    def __init__(
        self,
        buffer: ReplayBuffer | str | os.PathLike[str],
        batch_size: int,
        *,
        shuffle: bool = True,
        batches: int | str | None = None,
        shard: tuple[int, int] | None = None,
        transform: Callable[[ReplayBuffer, _Batch, np.random.Generator], Any] | None = None,
        n_step: int = 1,
        gamma: float | None = None,
        fields: Fields = None,
    ) -> None:
        self.buffer = buffer if isinstance(buffer, ReplayBuffer) else opening.open(buffer)
        if isinstance(batches, str):
            one_of("batches", batches, ("equal",))
        elif batches is not None:
            batches = whole("batches", batches, 1)
        if transform is not None and not callable(transform):
            raise SchemaError(f"transform must be a function of (buffer, batch, rng), not {transform!r}")
        fields = tuple(fields) if isinstance(fields, Iterator) else fields
        self._options: dict[str, Any] = {"n_step": n_step, "gamma": gamma, "fields": fields}
        # This reads nothing. It refuses bad arguments here rather than in a worker.
        self.buffer.epoch(
            batch_size, shuffle=False, shard=(0, 1) if shard is None else shard, **self._options
        )
        self._size, self._shuffle, self._batches = int(batch_size), shuffle, batches
        self._shard, self._transform = shard, transform
        self._inherited_shard, self._epochs = (0, 1), 0

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker is in no process group, so its rank has to travel with the dataset.
        return {**vars(self), "_inherited_shard": self._rank()}

    def _rank(self) -> tuple[int, int]:
        if self._shard is not None:
            return self._shard
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            return torch.distributed.get_rank(), torch.distributed.get_world_size()
        return self._inherited_shard

    def __iter__(self) -> Iterator[Any]:
        (rank, ranks), info = self._rank(), torch.utils.data.get_worker_info()
        if info is None:
            worker, workers, seeds = 0, 1, [int(torch.randint(1 << 62, (), device="cpu"))]
        else:  # a new worker has a new seed, and a persistent one counts its epochs
            self._epochs += 1
            worker, workers, seeds = info.id, info.num_workers, [info.seed, self._epochs]
        shards = [(other, ranks, worker, workers) for other in range(ranks)]
        rng = np.random.default_rng([*seeds, *shards[rank]])  # ranks often have the same seed
        if self._batches is None:
            batches = self._epoch(shards[rank], rng)
        elif isinstance(self._batches, str):
            batches = self._as_many_as_the_others(shards, rank, rng)
        else:
            count = len(range(worker, self._batches, workers))
            batches = itertools.islice(self._full_batches(shards[rank], rng), count)
        transform = self._transform
        return (as_tensors(transform(self.buffer, batch, rng) if transform else batch) for batch in batches)

    def _epoch(self, shard: _Shard, rng: np.random.Generator) -> Iterator[_Batch]:
        return self.buffer.epoch(self._size, shuffle=self._shuffle, shard=shard, rng=rng, **self._options)

    def _full_batches(self, shard: _Shard, rng: np.random.Generator) -> Iterator[_Batch]:
        while True:
            is_empty = True
            for batch in self._epoch(shard, rng):
                if _rows(batch) == self._size:
                    is_empty = False
                    yield batch
            if is_empty:
                raise NotEnoughData(
                    f"{len(self.buffer):,} steps do not give each of {shard[1] * shard[3]} readers "
                    f"a batch of {self._size}"
                )

    def _as_many_as_the_others(
        self, shards: list[_Shard], rank: int, rng: np.random.Generator
    ) -> Iterator[_Batch]:
        """Splits a batch if this worker would otherwise have fewer than its twin in another rank."""
        options = self._options | {"fields": ("id",)}
        scans = (self.buffer.epoch(1 << 16, shuffle=False, shard=shard, **options) for shard in shards)
        steps = [sum(map(_rows, scan)) for scan in scans]
        counts = [-(-count // self._size) for count in steps]
        if min(steps) < max(counts):
            raise NotEnoughData(
                f"a reader with {min(steps):,} steps cannot give {max(counts):,} batches, as another does; "
                "use larger batches or fewer workers, or give batches a number"
            )
        missing = max(counts) - counts[rank]
        for batch in self._epoch(shards[rank], rng):
            parts = min(_rows(batch), missing + 1)
            missing -= parts - 1
            for rows in np.array_split(np.arange(_rows(batch)), parts):
                yield batch if parts == 1 else trees.take(batch, rows)


def _rows(batch: _Batch) -> int:
    return len(trees.leaves(batch)[0])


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
        self._memory: dict[FieldPath, torch.Tensor] = {}
        self._copied: Any = None

    def send(self, batch: Any, device: "torch.device") -> Any:
        if self._copied is not None:
            self._copied.synchronize()
        try:
            return _map(lambda path, tensor: self._send(path, tensor, device), batch, ())
        finally:  # also after an error, since the copies of earlier fields are under way
            self._copied = torch.cuda.current_stream(device).record_event()

    def _send(self, path: FieldPath, tensor: "torch.Tensor", device: "torch.device") -> "torch.Tensor":
        if tensor.device.type != "cpu":
            return tensor.to(device)
        memory = self._memory.get(path)
        if memory is None or memory.dtype != tensor.dtype or memory.numel() < tensor.numel():
            with torch.inference_mode(False):  # else later calls outside that mode could not write to it
                memory = self._memory[path] = torch.empty(tensor.numel(), dtype=tensor.dtype, pin_memory=True)
        pinned = memory[: tensor.numel()].view(tensor.shape)
        return pinned.copy_(tensor.detach()).to(device, non_blocking=True)


def _map(change: Callable[[FieldPath, "torch.Tensor"], Any], value: Any, path: FieldPath) -> Any:
    if isinstance(value, Mapping):
        return {key: _map(change, member, (*path, key)) for key, member in value.items()}
    if isinstance(value, tuple | list):
        members = [_map(change, member, (*path, index)) for index, member in enumerate(value)]
        return members if isinstance(value, list) else tuple(members)
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind not in "OSU":
        try:
            value = torch.from_numpy(np.asarray(value))
        except (TypeError, ValueError) as error:
            name = trees.name(path) or "the array"
            raise SchemaError(f"{name} cannot be shared with a tensor: {error}") from None
    return change(path, value) if isinstance(value, torch.Tensor) else value
