"""EvoRL's `evorl.replay_buffers.replay_buffer`, on disk. It works eagerly, and inside `jit` and `scan`."""

import dataclasses
import functools
import weakref
from abc import ABC, abstractmethod
from typing import Any, Self, dataclass_transform

import numpy as np

from mmreplay.compat._home import Location
from mmreplay.compat.evorl import _trees as trees
from mmreplay.compat.evorl._store import Store, as_array
from mmreplay.compat.evorl._trees import find_jax
from mmreplay.errors import SchemaError
from mmreplay.schema.arguments import whole

__all__ = ["AbstractReplayBuffer", "ReplayBuffer", "ReplayBufferState"]


@dataclass_transform(kw_only_default=True, frozen_default=True, field_specifiers=(dataclasses.field,))
class _PyTree:
    """Every subclass is a frozen dataclass. It becomes a pytree when first made, since that imports JAX."""

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, kw_only=True)(cls)

    def __new__(cls, *_: Any, **__: Any) -> Self:
        _register(cls)  # type: ignore[arg-type]
        return super().__new__(cls)

    def replace(self, **fields: Any) -> Self:
        """A copy with other values in these fields."""
        return dataclasses.replace(self, **fields)  # type: ignore[type-var]

    def _flatten(self) -> tuple[tuple[Any, ...], Any]:
        return (), self

    @classmethod
    def _unflatten(cls, static: Any, children: Any) -> Any:
        return static


@functools.cache
def _register(cls: type[_PyTree]) -> None:
    if jax := find_jax():
        jax.tree_util.register_pytree_node(cls, cls._flatten, cls._unflatten)


_zero = functools.partial(np.zeros, (), np.int32)


class ReplayBufferState(_PyTree):
    """A handle on a store, valid until the next `add`. `data` is a tree of read-only columns."""

    data: Any
    current_index: Any = dataclasses.field(default_factory=_zero)
    buffer_size: Any = dataclasses.field(default_factory=_zero)
    # The two counters repeat with each lap of the ring, so they alone cannot expose an old state.
    _added: Any = dataclasses.field(default=None, repr=False)
    _store: Store | None = dataclasses.field(default=None, repr=False)

    def _flatten(self) -> tuple[tuple[Any, ...], Any]:
        store = self._store if self._store and self.data is self._store.columns else None
        return (self.current_index, self.buffer_size, self._added if store else self.data), store

    @classmethod
    def _unflatten(cls, static: Store | None, children: Any) -> Self:
        index, size, third = children
        if static is None:
            return cls(data=third, current_index=index, buffer_size=size)
        return cls(data=static.columns, current_index=index, buffer_size=size, _added=third, _store=static)

    def __reduce__(self) -> tuple[Any, ...]:
        _wait_for_callbacks()
        return self._unflatten, self._flatten()[::-1]


class AbstractReplayBuffer(_PyTree, ABC):
    """EvoRL's interface. A subclass is a frozen dataclass, whose fields are static in a pytree."""

    @abstractmethod
    def init(self, sample_spec: Any) -> ReplayBufferState: ...

    @abstractmethod
    def add(self, buffer_state: ReplayBufferState, xs: Any) -> ReplayBufferState: ...

    @abstractmethod
    def sample(self, buffer_state: ReplayBufferState, key: Any) -> Any: ...

    @abstractmethod
    def can_sample(self, buffer_state: ReplayBufferState) -> Any: ...

    @abstractmethod
    def is_full(self, buffer_state: ReplayBufferState) -> Any: ...


class _Stores(weakref.WeakSet[Store]):
    """What a buffer flushes and closes. Its copies start with none."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _Stores, ()


class ReplayBuffer(AbstractReplayBuffer):
    """Uniform sampling, from a store for each `init`.

    Args:
        path: The store, which `init` resumes if it exists. By default each `init` has a temporary one.
        num_envs: How many environments take turns in the rows. The right number saves space.
    """

    capacity: int
    sample_batch_size: int
    min_sample_timesteps: int = 0
    path: Location = None
    num_envs: int = 1
    _stores: _Stores = dataclasses.field(default_factory=_Stores, init=False, repr=False, compare=False)

    def init(self, spec: Any) -> ReplayBufferState:
        """The state of a new store for rows like `spec`, or of the one that is at `path` already."""
        store = Store(self.path, spec, self.capacity, whole("num_envs", self.num_envs, 1))
        self._stores.add(store)
        return _state(store, store.counters())

    def add(self, buffer_state: ReplayBufferState, xs: Any, mask: Any = None) -> ReplayBufferState:
        """Stores the rows of `xs` whose `mask` is true, and supersedes `buffer_state`."""
        counters, store = self._open(buffer_state)
        mask = None if mask is None else as_array(mask)
        arrays = store.checked_rows(xs, mask)
        if _is_traced(*counters, *arrays, mask):
            _check_traceable(store)
            like = find_jax().ShapeDtypeStruct((3,), np.int32)
            return ReplayBufferState._unflatten(store, _call_back(store.add, like, counters, arrays, mask))
        _wait_for_callbacks()
        return _state(store, store.add(counters, arrays, mask))

    def sample(self, buffer_state: ReplayBufferState, key: Any) -> Any:
        counters, store = self._open(buffer_state)
        count, jax = whole("sample_batch_size", self.sample_batch_size, 0), find_jax()
        slots = _draw(key, count, buffer_state.buffer_size)
        if _is_traced(*counters, slots):
            _check_traceable(store)
            arrays = _traced_read(store, counters, slots)
        else:
            arrays = store.read(counters, slots)
            if store.gives_jax:
                arrays = [jax.device_put(array) if _jax_keeps(array.dtype) else array for array in arrays]
        return trees.unflatten(store.structure, iter(arrays))

    def can_sample(self, buffer_state: ReplayBufferState) -> Any:
        return as_array(buffer_state.buffer_size >= self.min_sample_timesteps)[...]

    def is_full(self, buffer_state: ReplayBufferState) -> Any:
        return as_array(buffer_state.buffer_size == self.capacity)[...]

    def flush(self) -> None:
        """Commits the stores of all states that this buffer has served."""
        _wait_for_callbacks()
        for store in list(self._stores):
            store.table.ring.flush()

    def close(self) -> None:
        """Closes them. `init` may then resume `path`."""
        _wait_for_callbacks()
        while self._stores:
            self._stores.pop().table.ring.close()

    def _open(self, state: ReplayBufferState) -> tuple[tuple[Any, ...], Store]:
        counters, store = state._flatten() if isinstance(state, ReplayBufferState) else ((), None)
        if store is None:
            raise SchemaError("the state must come from this module's init or add, with its data unchanged")
        if store.table.ring.slots != self.capacity:
            raise SchemaError(f"the state has a capacity of {store.table.ring.slots}, not {self.capacity}")
        self._stores.add(store)
        return counters, store


def _state(store: Store, counters: np.ndarray) -> ReplayBufferState:
    scalars = [np.array(counter) for counter in counters]
    return ReplayBufferState._unflatten(store, find_jax().device_put(scalars) if store.gives_jax else scalars)


def _draw(key: Any, count: int, size: Any) -> Any:
    key, jax = as_array(key), find_jax()
    is_numbers = isinstance(key.dtype, np.dtype)  # and not one of JAX's typed keys
    if jax and (not is_numbers or (key.dtype == np.uint32 and key.ndim == 1)):
        return jax.random.randint(key, (count,), 0, size)
    if key.dtype.kind not in "iu" or key.shape not in ((), (2,)):
        raise SchemaError(
            f"a key is JAX's, an integer or a pair of them, not {key.dtype} of shape {key.shape}"
        )
    if _is_traced(key, size):
        raise SchemaError("inside jit or scan, the key must be one of JAX's")
    seed = [int(word) % (1 << 64) for word in np.ravel(key)]
    return np.random.default_rng(seed).integers(0, max(int(size), 1), count)


def _is_traced(*values: Any) -> bool:
    if not (jax := find_jax()):
        return False
    # While JAX traces, any operation gives a tracer. That catches a call whose arguments are all constants.
    return any(isinstance(value, jax.core.Tracer) for value in (*values, jax.numpy.logical_not(True)))


def _jax_keeps(dtype: np.dtype) -> bool:
    return bool(find_jax().dtypes.canonicalize_dtype(dtype) == dtype)


def _check_traceable(store: Store) -> None:
    for leaf, dtype in zip(store.table.leaves, store.dtypes, strict=True):
        if not _jax_keeps(dtype):
            raise SchemaError(f"JAX would narrow {leaf.name} from {dtype}: narrow the spec, or enable x64")


def _traced_read(store: Store, counters: tuple[Any, ...], slots: Any) -> list[Any]:
    """ERL maps `sample` over keys. JAX cannot map an ordered callback, so one call reads all the batches."""
    jax = find_jax()

    @jax.custom_batching.custom_vmap
    def read(counters: tuple[Any, ...], slots: Any) -> list[Any]:
        pairs = zip(store.table.leaves, store.dtypes, strict=True)
        like = [jax.ShapeDtypeStruct(slots.shape + leaf.shape, dtype) for leaf, dtype in pairs]
        return _call_back(store.read, like, counters, slots)

    @read.def_vmap
    def read_mapped(_: int, is_mapped: Any, counters: tuple[Any, ...], slots: Any) -> tuple[Any, list[bool]]:
        if any(is_mapped[0]):
            raise SchemaError("vmap can go over keys, but not over states: each init has one store")
        return read(counters, slots), [True] * len(store.dtypes)

    return read(counters, slots)


def _call_back(call: Any, like: Any, counters: tuple[Any, ...], *arguments: Any) -> Any:
    jax = find_jax()
    return jax.experimental.io_callback(call, like, jax.numpy.stack(counters), *arguments, ordered=True)


def _wait_for_callbacks() -> None:
    """A compiled function returns before it has run, and may have yet to add or sample."""
    if jax := find_jax():
        try:
            jax.effects_barrier()
        except jax.errors.JaxRuntimeError:
            pass  # the failed function's own results raise it, and the barrier would go on doing so
