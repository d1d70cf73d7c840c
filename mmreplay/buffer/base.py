"""What `ReplayBuffer` and Ray's `ShardedBuffer` share: their spaces, and the checks of their arguments."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from mmreplay.buffer.values import convert
from mmreplay.errors import SchemaError
from mmreplay.kernels.priorities.updates import check_priorities
from mmreplay.kernels.reading.windows import TRANSITION
from mmreplay.sampling import requests
from mmreplay.sampling.plan import Plan
from mmreplay.sampling.requests import MOST_ROWS, Fields, Request, Windows
from mmreplay.schema import spaces
from mmreplay.schema.arguments import as_array, integers, real, whole
from mmreplay.schema.trees import Batch
from mmreplay.storage.format.manifest import Manifest

_FLOAT64 = np.dtype(np.float64)


class Buffer(ABC):
    """The calls that mean the same wherever the steps lie. A subclass does the work, in the last methods."""

    def __init__(self, manifest: Manifest) -> None:
        self._settings, self._spaces = manifest.settings, manifest.layout.schema.spaces
        self._manifest = manifest
        self._last_request: tuple[Any, Any] = None, None
        self._other_request: tuple[Any, Any] = None, None

    @property
    def alpha(self) -> float:
        """The exponent of priorities."""
        return self._settings.alpha

    @functools.cached_property
    def observation_space(self) -> Any:
        """The Gymnasium space of `obs` and `next_obs`."""
        return spaces.build(self._spaces["obs"])

    @functools.cached_property
    def action_space(self) -> Any:
        """The Gymnasium space of `action`, or None if the store has no actions."""
        return spaces.build(self._spaces["action"])

    @functools.cached_property
    def reward_space(self) -> Any:
        """The Gymnasium space of `reward`, or None if the store has no rewards."""
        return spaces.build(self._spaces["reward"])

    @property
    def extras(self) -> dict[str, Any]:
        """The space of each further field of a step, by name."""
        return dict(spaces.build(self._current().layout.schema.spaces["extras"]) or {})

    def _current(self) -> Manifest:
        """As it is now."""
        return self._manifest

    def add_vector(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any,
        *,
        extras: Any = None,
        streams: Any = None,
        mask: Any = None,
        priority: Any = None,
        is_last: Any = None,
        has_next_obs: Any = None,
        is_cut: Any = None,
    ) -> np.ndarray:
        """Stores one step for each of several streams. Returns their ids, with -1 where `mask` is false.

        Args:
            obs, action, reward, next_obs, terminated, truncated: As in `add`, with a row for each stream.
            extras, is_last, has_next_obs, is_cut: Likewise.
            streams: The rows' distinct streams. By default 0 to n-1.
            mask: Which rows to store. By default all.
            priority: One number, or one for each row.

        Raises:
            SchemaError, LockedError: As in `add`. No row is stored.
            OSError: The disk is full. The rows before that stay, and the error's note counts them.
        """
        values = obs, action, reward, next_obs, terminated, truncated, extras, priority
        return self._add_rows((*values, is_last, has_next_obs, is_cut), streams, None, mask)

    def extend(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any,
        *,
        extras: Any = None,
        stream: int = 0,
        priority: Any = None,
        is_last: Any = None,
        has_next_obs: Any = None,
        is_cut: Any = None,
    ) -> np.ndarray:
        """Stores consecutive steps of one stream, and returns their ids.

        Args:
            obs, action, reward, next_obs, terminated, truncated: As in `add`, with a row for each step.
            extras, is_last, has_next_obs, is_cut: Likewise.
            stream: The number of the environment that the steps come from.
            priority: One number, or one for each row.

        Raises:
            SchemaError, LockedError: As in `add`. No row is stored.
            OSError: The disk is full. The rows before that stay, and the error's note counts them.
        """
        values = obs, action, reward, next_obs, terminated, truncated, extras, priority
        return self._add_rows(
            (*values, is_last, has_next_obs, is_cut), None, whole("stream", stream, 0), None
        )

    def sample(
        self,
        batch_size: int,
        *,
        n_step: int = 1,
        gamma: float | None = None,
        prioritized: bool = False,
        beta: float = 0.4,
        fields: Fields = None,
        windows: Windows = None,
        out: Batch | None = None,
        rng: np.random.Generator | None = None,
    ) -> Batch:
        """Draws transitions with replacement, as a dict of arrays that nest like the spaces.

        The keys are `obs`, `action`, `reward`, `next_obs`, `terminated`, `truncated`, `id`, `has_next_obs`,
        `is_last` and `extras`. A window whose `next_obs` is unknown is drawn only if it is terminated.

        Args:
            batch_size: How many to draw.
            n_step: Sum the rewards of up to this many steps, and take `next_obs` and flags from the last.
            gamma: The discount, which `n_step` above 1 requires. It adds the key `discount`.
            prioritized: Draw in proportion to (priority + 1e-6) ** alpha. It adds the key `weight`.
            beta: The exponent of `weight`.
            fields: Only these keys, or paths as "obs/goal". Also "episode", "stream", "t", "is_first",
                and "info/<key>" for a key of each step's episode info.
            windows: Offsets in steps for keys or paths, as `{"obs": [-1, 0]}`. Each gets an axis after the
                batch's. Offsets clamp to the episode, and `batch["valid"][name]` is false where they did.
            out: A batch of the same shapes and dtypes, to fill and return.
            rng: A generator to use in place of the buffer's own random state.

        Raises:
            NotEnoughData: No step can be drawn.
        """
        plan, request = self._transitions(
            TRANSITION, n_step, gamma, fields, windows, ("weight",) if prioritized else ()
        )
        count = whole("batch_size", batch_size, 1, MOST_ROWS)
        return self._draw(plan, request, count, real("beta", beta, 0), out, rng)

    def sample_sequences(
        self,
        batch_size: int,
        length: int,
        *,
        boundary: str = "within",
        stride: int = 1,
        layout: str = "transitions",
        prioritized: bool = False,
        beta: float = 0.4,
        fields: Fields = None,
        out: Batch | None = None,
        rng: np.random.Generator | None = None,
    ) -> Batch:
        """Draws arrays of shape [batch_size, length, ...], each row from one stream.

        The keys are those of `sample`, with `valid` and `is_first`.

        Args:
            batch_size: How many sequences to draw.
            length: The steps in each.
            boundary: "within" stays in one episode, "pad" may run off its end, where `valid` is false,
                and "cross" goes on into the stream's next episode.
            stride: Start only at every such step of an episode.
            layout: "transitions", or Dreamer's "observations", with a row for each observation.
            prioritized: Draw by the first step's priority.
            beta, fields, out, rng: As in `sample`.

        Raises:
            NotEnoughData: No such sequence can be drawn.
        """
        plan, request = self._sequences(length, boundary, stride, layout, fields, prioritized)
        count = whole("batch_size", batch_size, 1, MOST_ROWS // request.rule.rows)
        return self._draw(plan, request, count, real("beta", beta, 0), out, rng)

    def _sequences(
        self, length: int, boundary: str, stride: int, layout: str, fields: Fields, prioritized: bool = False
    ) -> tuple[Plan, Request]:
        given = (length, boundary, stride, layout, fields, prioritized)
        is_plain = type(length) is type(stride) is int and (fields is None or type(fields) is tuple)
        return self._resolve(requests.sequences, given, is_plain)

    def _transitions(
        self,
        kind: int,
        n_step: int,
        gamma: float | None,
        fields: Fields,
        windows: Windows,
        added: tuple[str, ...],
    ) -> tuple[Plan, Request]:
        is_plain = (
            (fields is None or type(fields) is tuple)
            and windows is None
            and type(n_step) is int
            and (gamma is None or type(gamma) is float)
        )
        given = (kind, n_step, gamma, fields, windows, added)
        return self._resolve(requests.transitions, given, is_plain)

    def _resolve(
        self, check: Callable[..., Request], given: tuple[Any, ...], is_plain: bool
    ) -> tuple[Plan, Request]:
        """A training loop asks the same again and again. Plain arguments cannot change, so they are kept.

        The request before is kept too, for a loop that looks up more about each batch, such as its goals.
        """
        last, resolved = self._last_request
        if not (is_plain and given == last):
            other, resolved = self._other_request
            if not (is_plain and given == other):
                request = check(*given)
                resolved = self._plan(request.keys), request
            if is_plain:
                self._last_request, self._other_request = (given, resolved), self._last_request
        return resolved

    def update_priorities(self, ids: Any, priorities: Any) -> int:
        """Sets the priorities of steps, and returns how many ids were skipped because their step is gone.

        In mode "r" they are kept in memory only. A view also skips the ids outside it.

        Args:
            ids: Of any shape. The last of duplicates wins, and -1 is ignored.
            priorities: Of the same shape.

        Raises:
            SchemaError: A priority is negative or not finite. Nothing is changed.
            LockedError: Another handle saves this store's priorities.
        """
        ids = self._ids(ids)
        values = convert("priorities", priorities, _FLOAT64, ids.shape)
        check_priorities("priorities", values, self._settings.alpha)
        return self._update_priorities(ids, values)

    def _ids(self, ids: Any) -> np.ndarray:
        array = as_array("ids", ids)
        if array.dtype.itemsize < 8 and array.dtype.kind in "iu" and array.size and self._has_large_ids():
            raise SchemaError(
                f"ids must stay int64: as {array.dtype}, those of this store lose their high bits"
            )
        return integers("ids", array)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _add_rows(self, values: tuple[Any, ...], streams: Any, stream: int | None, mask: Any) -> np.ndarray:
        """Takes the arguments of `Intake.rows`, and returns the ids."""

    @abstractmethod
    def _plan(self, keys: tuple[Any, ...]) -> Plan: ...

    @abstractmethod
    def _draw(self, plan: Plan, request: Request, count: int, beta: float, out: Any, rng: Any) -> Batch: ...

    @abstractmethod
    def _update_priorities(self, ids: np.ndarray, priorities: np.ndarray) -> int: ...

    @abstractmethod
    def _has_large_ids(self) -> bool:
        """Whether some may not fit 32 bits."""
