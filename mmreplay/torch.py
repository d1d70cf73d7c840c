"""Batches as PyTorch tensors, and a dataset of them."""

import itertools
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, cast

import numpy as np

from mmreplay.buffer import BufferView, engine_of, opening
from mmreplay.buffer.episodes import surviving
from mmreplay.errors import NotEnoughData, SchemaError
from mmreplay.sampling.requests import Fields, Windows
from mmreplay.schema import trees
from mmreplay.schema.arguments import one_of, whole
from mmreplay.schema.fields import FieldPath
from mmreplay.schema.trees import Batch
from mmreplay.system.markup import counted
from mmreplay.system.optional import require
from mmreplay.training import mixing

require("torch", "torch")

import torch  # noqa: E402

__all__ = ["Dataset", "ToDevice", "as_tensors"]

_Source = BufferView | str | os.PathLike[str]
_Numpy = np.ndarray | np.generic
_Shard = tuple[int, int, int, int]  # a rank of so many, and one of its workers
_STAGES = 2  # one is filled while the other is on its way
_IDS_AHEAD = 4096  # that are chosen at once for a source of a mixture


def as_tensors(batch: Any) -> Any:
    """`batch`, nested as it is, with tensors that share its arrays' memory. Text stays as it is."""
    return _map(lambda _, tensor: tensor, batch, ())


class Dataset(torch.utils.data.IterableDataset):  # type: ignore[misc]
    """Epochs of batches for `DataLoader(dataset, batch_size=None)`, shared out among ranks and workers.

    A step's id decides which rank reads it, so the ranks need not agree on a seed or an epoch's number.

    Args:
        buffer: A buffer or view, or the path or address of a store. A list of them gives a mixture, whose
            batches are full and have the key `source`. Each source starts again when it runs out.
        shares: The sources' parts of each batch, as for `offline.mix`. By default they are equal.
        batches: None gives each step once, and all ranks equally many batches, repeating a step if it must.
            "equal" raises instead of repeating. A number gives so many full batches, also beside a writer.
        shard: `(rank, ranks)`. By default those of `torch.distributed`.
        transform: Called in the worker as `(buffer, batch, rng)` on the numpy batch. Its result is yielded.
        batch_size, shuffle, n_step, gamma, fields, windows: As for `ReplayBuffer.epoch`.

    Raises:
        NotEnoughData: In a pass, if a rank or worker has too few steps for `batches`.
    """

    _counted: tuple[object, list[int]] = None, []  # a state of the store, and each rank's steps in it
    _shares: Sequence[float] = ()  # only a mixture has any

    def __init__(
        self,
        buffer: _Source | Sequence[_Source],
        batch_size: int,
        *,
        shares: Sequence[float] | None = None,
        shuffle: bool = True,
        batches: int | str | None = None,
        shard: tuple[int, int] | None = None,
        transform: Callable[[Any, Batch, np.random.Generator], Any] | None = None,
        n_step: int = 1,
        gamma: float | None = None,
        fields: Fields = None,
        windows: Windows = None,
    ) -> None:
        is_mixture = isinstance(buffer, list | tuple)
        sources = [_opened(source) for source in cast(Any, buffer if is_mixture else [buffer])]
        self.buffer: Any = sources if is_mixture else sources[0]
        if isinstance(batches, str):
            one_of("batches", batches, ("equal",))
        elif batches is not None:
            batches = whole("batches", batches, 1)
        if transform is not None and not callable(transform):
            raise SchemaError(f"transform must be a function of (buffer, batch, rng), not {transform!r}")
        fields = tuple(fields) if isinstance(fields, Iterator) else fields
        self._options: dict[str, Any] = {
            "n_step": n_step,
            "gamma": gamma,
            "fields": fields,
            "windows": windows,
        }
        for source in sources:
            # This reads nothing. It refuses bad arguments here rather than in a worker.
            source.epoch(batch_size, shuffle=False, shard=(0, 1) if shard is None else shard, **self._options)
            if source.get([], **self._options).keys() & {"info", "has_info"}:
                engine_of(source).flush()  # workers see only the infos that are saved
        self._size, self._shuffle, self._batches = int(batch_size), shuffle, batches
        self._shard, self._transform = shard, transform
        self._inherited_shard, self._epochs = (0, 1), 0
        if is_mixture:
            self._shares = self._checked_shares(shares)
        elif shares is not None:
            raise SchemaError("shares needs a list of buffers to mix")

    def _checked_shares(self, shares: Any) -> list[float]:
        if not self.buffer:
            raise SchemaError("a mixture needs at least one buffer")
        if self._batches == "equal":
            raise SchemaError('a mixture repeats steps, so batches cannot be "equal"')
        due = mixing.rows_due(self._size, shares, len(self.buffer))
        empty = {n: source.get([], **self._options) for n, source in enumerate(self.buffer) if due[n]}
        mixing.check_alike(empty, [0] * len(due))
        return [1] * len(due) if shares is None else list(shares)

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker is in no process group, so its rank has to travel with the dataset.
        return {**vars(self), "_inherited_shard": self._rank()}

    def _rank(self) -> tuple[int, int]:
        if self._shard is not None:
            return self._shard
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            return torch.distributed.get_rank(), torch.distributed.get_world_size()
        return self._inherited_shard

    def __len__(self) -> int:
        """The batches of a pass in each rank, with any number of workers, if the store stays as it is."""
        if isinstance(self._batches, int):
            return self._batches
        if self._shares:
            steps = sum(len(source) for source, share in zip(self.buffer, self._shares, strict=True) if share)
            return -(-steps // (self._size * self._rank()[1]))
        return -(-max(self._steps_by_rank()) // self._size)

    def _state(self) -> tuple[int, int, int]:
        return self.buffer.total_added, len(self.buffer), self._rank()[1]

    def _steps_by_rank(self) -> list[int]:
        if self._counted[0] != (state := self._state()):
            scans = (
                _ids(self.buffer, self._options, 1 << 16, (rank, state[2]), shuffle=False)
                for rank in range(state[2])
            )
            self._counted = state, [sum(map(len, scan)) for scan in scans]
        return self._counted[1]

    def __iter__(self) -> Iterator[Any]:
        (rank, ranks), info = self._rank(), torch.utils.data.get_worker_info()
        if info is None:
            worker, workers, seeds = 0, 1, [int(torch.randint(1 << 62, (), device="cpu"))]
        else:  # new workers share a new seed, and persistent ones count their epochs
            self._epochs += 1
            worker, workers, seeds = info.id, info.num_workers, [info.seed - info.id, self._epochs]
        shard = rank, ranks, worker, workers
        rng = np.random.default_rng([*seeds, *shard])  # ranks often have the same seed
        batches = self._mixed(shard, rng) if self._shares else self._batches_of_one(shard, seeds, rng)
        if self._options["fields"] is None:  # the keys of `sample`, however the steps were read
            batches = ({key: batch[key] for key in batch if key != "is_cut"} for batch in batches)
        transform = self._transform
        return (as_tensors(transform(self.buffer, batch, rng) if transform else batch) for batch in batches)

    def _mixed(self, shard: _Shard, rng: np.random.Generator) -> Iterator[Batch]:
        feeds = [_Feed(source, self._options, shard, self._shuffle) for source in self.buffer]
        for _ in range(shard[2], len(self), shard[3]):
            yield mixing.mix(feeds, self._size, self._shares, rng=rng)

    def _batches_of_one(self, shard: _Shard, seeds: list[int], rng: np.random.Generator) -> Iterator[Batch]:
        rank, ranks, worker, workers = shard
        # A pass must have just `len(self)` batches if ranks wait for each other, or if a caller has asked
        # for the length and the store is still as it was then.
        has_length = self._batches == "equal" or ranks > 1 or self._counted[0] == self._state()
        if isinstance(self._batches, int):
            count = len(range(worker, self._batches, workers))
            return itertools.islice(self._full_batches(shard, rng), count)
        if has_length and ranks * workers > 1:
            ids = self._equal_batches(rank, ranks, np.random.default_rng([*seeds, rank]))
            mine = itertools.islice(ids, worker, len(self), workers)
            return (_joined(parts) for some in mine if (parts := _read(self.buffer, self._options, some)))
        # Ids decide among the workers too, which holds while a writer is at work.
        return self._epoch(shard, rng)

    def _epoch(self, shard: _Shard, rng: np.random.Generator) -> Iterator[Batch]:
        return self.buffer.epoch(self._size, shuffle=self._shuffle, shard=shard, rng=rng, **self._options)

    def _full_batches(self, shard: _Shard, rng: np.random.Generator) -> Iterator[Batch]:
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

    def _equal_batches(self, rank: int, ranks: int, rng: np.random.Generator) -> Iterator[np.ndarray]:
        """A rank's ids in at least `len(self)` batches. To have enough, it splits some or starts again."""
        steps, count = self._steps_by_rank(), len(self)
        if min(steps) < (count if self._batches == "equal" else min(count, 1)):
            raise NotEnoughData(
                f"a rank with {counted(min(steps), 'step')} cannot give {count:,} batches, as another does; "
                "use larger batches or fewer ranks"
            )
        missing = count - -(-steps[rank] // self._size)
        for _ in range(count):
            for ids in _ids(
                self.buffer, self._options, self._size, (rank, ranks), shuffle=self._shuffle, rng=rng
            ):
                parts = min(len(ids), missing + 1)
                missing -= parts - 1
                yield from np.array_split(ids, parts)


class _Feed:
    """Called with a count, it gives the next steps of a reader's share of a buffer, epoch after epoch."""

    def __init__(self, buffer: BufferView, options: dict[str, Any], shard: _Shard, shuffle: bool) -> None:
        self._buffer, self._options, self._shard, self._shuffle = buffer, options, shard, shuffle
        self._pieces: Iterator[np.ndarray] = iter(())
        self._ahead = np.zeros(0, np.int64)

    def __call__(self, count: int, rng: np.random.Generator) -> Batch:
        parts: list[Batch] = []
        while missing := count - sum(map(_rows, parts)):
            if not len(self._ahead):
                self._ahead = self._next_piece(rng)
            ids, self._ahead = self._ahead[:missing], self._ahead[missing:]
            parts += _read(self._buffer, self._options, ids)
        return _joined(parts)

    def _next_piece(self, rng: np.random.Generator) -> np.ndarray:
        buffer, shard = self._buffer, self._shard
        if (ids := next(self._pieces, None)) is None:
            self._pieces = _ids(buffer, self._options, _IDS_AHEAD, shard, shuffle=self._shuffle, rng=rng)
            if (ids := next(self._pieces, None)) is None:
                raise NotEnoughData(
                    f"the {len(buffer):,} steps from {buffer.path} do not give each of "
                    f"{shard[1] * shard[3]} readers one to mix"
                )
        return ids


def _opened(source: _Source) -> BufferView:
    if not isinstance(source, BufferView | str | os.PathLike):
        raise SchemaError(f"a dataset reads buffers, views or paths, not {source!r:.80}")
    return source if isinstance(source, BufferView) else opening.open(source)


def _ids(
    buffer: BufferView, options: dict[str, Any], size: int, shard: tuple[int, ...], **order: Any
) -> Iterator[np.ndarray]:
    options = options | order | {"fields": ("id",), "windows": None}
    return (batch["id"] for batch in buffer.epoch(size, shard=shard, **options))


def _read(buffer: BufferView, options: dict[str, Any], ids: np.ndarray) -> list[Batch]:
    """The steps that are still live, in parts."""
    return list(surviving(lambda some: buffer.get(some, **options), ids))


def _joined(parts: list[Batch]) -> Batch:
    return parts[0] if len(parts) == 1 else trees.map(lambda *arrays: np.concatenate(arrays), *parts)


def _rows(batch: Batch) -> int:
    return len(trees.leaves(batch)[0])


class ToDevice:
    """Called with a batch, it gives tensors on `device`. Copies to CUDA go through reused pinned memory.

    A call does not wait for the copy, which is queued on the current stream. Text stays as it is.

    Raises:
        SchemaError: PyTorch has no such device.
    """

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
                memory = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu", pin_memory=True)
            self._memory[path] = memory
        pinned = memory[: tensor.numel()].view(tensor.shape)
        return pinned.copy_(tensor.detach()).to(device, non_blocking=True)


def _map(change: Callable[[FieldPath, "torch.Tensor"], Any], value: Any, path: FieldPath) -> Any:
    if isinstance(value, _Numpy):  # the usual case comes first, since the other tests are slow
        if value.dtype.kind in "OSU":
            return value
        try:
            tensor = torch.from_numpy(np.asarray(value))
        except (TypeError, ValueError) as error:
            name = trees.name(path) or "the array"
            raise SchemaError(f"{name} cannot be shared with a tensor: {error}") from None
        return change(path, tensor)
    if isinstance(value, Mapping):
        return {key: _map(change, member, (*path, key)) for key, member in value.items()}
    if isinstance(value, tuple | list):
        members = [_map(change, member, (*path, index)) for index, member in enumerate(value)]
        return members if isinstance(value, list) else tuple(members)
    return change(path, value) if isinstance(value, torch.Tensor) else value
