"""A store seen as the ring of slots that other libraries' buffers are.

The steps since the last `clear` are numbered from 0. With E environments, step n belongs to environment
n % E and lies in slot n // E % slots. So the cursor follows from the store's head, and survives with it.
"""

from collections.abc import Callable
from typing import Any, Self

import numpy as np

from mmreplay import opening, trees
from mmreplay.arguments import whole
from mmreplay.buffer import ReplayBuffer
from mmreplay.compat import _snapshots
from mmreplay.compat._home import Home, Location
from mmreplay.errors import SchemaError

_KEY = "ring"  # in the store's info


class Ring:
    """`options` are those of `mmreplay.create`. A store at `path` is resumed if it matches.

    A deep copy or a pickle holds the steps as they are then, and keeps them in a temporary folder of its own.
    """

    def __init__(
        self,
        path: Location,
        observation_space: Any,
        action_space: Any,
        *,
        slots: int,
        envs: int = 1,
        **options: Any,
    ) -> None:
        slots, envs = whole("the capacity", slots, 1), whole("the number of environments", envs, 1)
        home = Home(path)
        if home.is_temporary:
            options.setdefault("flush_seconds", None)
        buffer = opening.create(
            home.path, observation_space, action_space, capacity=slots * envs, exist_ok=True, **options
        )
        if _KEY not in buffer.info:
            if envs > 1 and buffer.total_added:
                raise SchemaError(f"{home.path} holds steps that were not added {envs} at a time")
            buffer.info[_KEY] = {"envs": envs, "start": 0}
            buffer.flush()
        elif (stored := buffer.info[_KEY]["envs"]) != envs:
            raise SchemaError(f"{home.path} does not match: it has {stored} environments, not {envs}")
        self._attach(home, buffer)

    @classmethod
    def open(cls, path: Location, *, checkpoint: str | None = None) -> Self:
        """The ring that a store holds. That of a checkpoint is read-only."""
        return cls._open(Home(path), checkpoint)

    @classmethod
    def _open(cls, home: Home, checkpoint: str | None = None) -> Self:
        buffer = opening.open(home.path, "r" if checkpoint else "a", checkpoint=checkpoint)
        if _KEY not in buffer.info:
            raise SchemaError(f"{home.path} was not written by a class of mmreplay.compat")
        ring = cls.__new__(cls)
        ring._attach(home, buffer)
        return ring

    def _attach(self, home: Home, buffer: ReplayBuffer) -> None:
        self.home, self.buffer, self._handle = home, buffer, buffer._handle
        home.closers.append(self._handle.close)
        self.envs: int = buffer.info[_KEY]["envs"]
        self.capacity = buffer.capacity or 0
        self.slots = self.capacity // self.envs
        # The libraries pass on neither resets nor lost lives, so their right loops look like wrong ones.
        self._handle.checks_loop = False
        self._is_counting = False  # whether `end` is kept up here, as it is while this ring is the writer
        self._seen: tuple[int, int, int] | None = None
        self._catch_up()

    # Where the cursor is

    def _catch_up(self) -> None:
        self.end: int = self.buffer.total_added
        live, start = len(self.buffer), self.buffer.info[_KEY]["start"]
        if self._seen != (self.end, live, start):
            self._seen, self.start = (self.end, live, start), int(start)
            if live < min(self.capacity, self.end - start):
                self.start = self._start_after_loss()

    def _start_after_loss(self) -> int:
        """After a trim, a repair or a kill inside `clear`, the ring begins with its newest unbroken rows."""
        first = self.end - unbroken(self.buffer.ids(), self.end)
        return min(self.end, first + (self.start - first) % self.envs)

    @property
    def rows(self) -> int:
        """How often all environments were added since the last `clear`."""
        if not self._is_counting or self._handle.writer is None:
            self._catch_up()
        return (self.end - self.start) // self.envs

    @property
    def cursor(self) -> int:
        return self.rows % self.slots

    @property
    def size(self) -> int:
        """The filled slots of each environment."""
        return min(self.rows, self.slots)

    @property
    def ahead(self) -> int:
        """Environments below this are a slot past `cursor`: a kill or an error cut an `add` short."""
        return (self.end - self.start) % self.envs

    def ids(self, slots: Any, envs: Any = 0) -> np.ndarray:
        """The steps in filled slots, as of the last look at `rows`, `cursor` or `size`. Both broadcast."""
        places = np.asarray(slots, np.int64)
        if self.envs > 1:
            places = places * self.envs + envs
        first = self.end - self.capacity
        if first <= self.start:
            return places + self.start
        return (places + (self.start - first)) % self.capacity + first

    def places(self, ids: Any) -> np.ndarray:
        """slot * envs + env, for each id."""
        return (np.asarray(ids, np.int64) - self.start) % self.capacity

    # Changing it

    def add(self, *step: Any, **options: Any) -> None:
        """A step of each environment, with the arguments of `add_vector`."""
        if getattr(step[4], "shape", None) != (self.envs,) and np.shape(step[4]) != (self.envs,):
            raise SchemaError(f"the flags have shape {np.shape(step[4])}, but must have shape ({self.envs},)")
        self._begin()
        if self.ahead:
            order = np.roll(np.arange(self.envs), -self.ahead)
            step, options = _reordered(step, order), {**_reordered(options, order), "streams": order}
        self.buffer.add_vector(*step, **options)
        self.end, self._is_counting = self.end + self.envs, True

    def add_one(self, *step: Any, **options: Any) -> None:
        """A step of the only environment, with the arguments of the buffer's `add`."""
        self._begin()
        self.end, self._is_counting = self.buffer.add(*step, **options) + 1, True

    def extend(self, *step: Any, **options: Any) -> None:
        """Consecutive steps of the only environment, with the arguments of the buffer's `extend`."""
        self._begin()
        self.end, self._is_counting = self.end + len(self.buffer.extend(*step, **options)), True

    def _begin(self) -> None:
        if not self._is_counting or self._handle.writer is None:
            with self._handle.adding:
                self._handle.claim_writer()
            self._catch_up()
            self._save_start()
        self._is_counting = False  # if the call fails half-way, the store knows how far it got

    def _save_start(self) -> None:
        if self.buffer.info[_KEY]["start"] != self.start:
            self.buffer.info[_KEY] = {"envs": self.envs, "start": self.start}
            self.buffer.flush()

    def clear(self) -> None:
        self._is_counting, self._seen = False, None
        self.buffer.clear()
        self.start = self.end = self.buffer.total_added
        self._save_start()

    def flush(self) -> None:
        self.buffer.flush()

    def close(self) -> None:
        try:
            self.buffer.close()
        finally:
            self.home.release()

    # Copies

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        home = Home(None)
        _snapshots.copy(self.buffer, home.path)
        return self._open(home)

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        return _unpickle, (_snapshots.pack(self.buffer),)


def unbroken(ids: np.ndarray, end: int) -> int:
    """How many of the live ids lead up to `end` without a hole, such as a repair can leave."""
    return int(np.count_nonzero(ids == np.arange(end - len(ids), end)))


def _unpickle(files: dict[str, bytes]) -> Ring:
    home = Home(None)
    _snapshots.unpack(files, home.path)
    return Ring._open(home)


def _reordered(arguments: Any, order: np.ndarray) -> Any:
    """What has no row for each environment is left for the buffer to judge."""
    return trees.map(lambda v: np.asarray(v)[order] if np.shape(v)[:1] == order.shape else v, arguments)
