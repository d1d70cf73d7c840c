"""A store seen as the ring of slots that other libraries' buffers are.

The steps since the last `clear` are numbered from 0. With E environments, step n belongs to environment
n % E and lies in slot n // E % slots. So the cursor follows from the store's head, and survives with it.

A *break* is the first step after a resume. The environments began anew there, whatever the flags say.
"""

import contextlib
import gc
from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np

from mmreplay.buffer import ReplayBuffer, engine_of
from mmreplay.compat import _snapshots
from mmreplay.compat._home import Home, Location, check_settings
from mmreplay.errors import LockedError, SchemaError
from mmreplay.schema import trees
from mmreplay.schema.arguments import whole
from mmreplay.schema.fields import FieldPath

_KEY = "ring"  # in the store's info
_UNDO = "mmreplay-before-load"  # a checkpoint, for as long as a load is unfinished


class Ring:
    """The spaces and `options` are those of `mmreplay.create`. A store at `path` is resumed if it matches.

    A deep copy or a pickle holds the steps as they are then, and keeps them in a temporary folder of its own.
    """

    def __init__(
        self, path: Location | Home, obs: Any, action: Any, *, slots: int, envs: int = 1, **options: Any
    ) -> None:
        slots, envs = whole("the capacity", slots, 1), whole("the number of environments", envs, 1)
        home = path if isinstance(path, Home) else Home(path)
        buffer = home.create(obs, action, capacity=slots * envs, **options)
        if _KEY not in buffer.info:
            if envs > 1 and buffer.total_added:
                raise SchemaError(f"{home.path} holds steps that were not added {envs} at a time")
            buffer.info[_KEY] = {"envs": envs, "start": 0}
            buffer.flush()
        elif (stored := buffer.info[_KEY]["envs"]) != envs:
            raise SchemaError(f"{home.path} does not match: it has {stored} environments, not {envs}")
        self._attach(home, buffer)

    @classmethod
    def open(cls, home: Home, mode: str = "a", checkpoint: str | None = None) -> Self:
        """The ring that a store or one of its checkpoints holds."""
        buffer = home.open(mode, checkpoint)
        if _KEY not in buffer.info:
            raise SchemaError(f"{home.path} was not written by a class of mmreplay.compat")
        ring = cls.__new__(cls)
        ring._attach(home, buffer)
        return ring

    def _attach(self, home: Home, buffer: ReplayBuffer) -> None:
        self.home, self.buffer, self.engine = home, buffer, engine_of(buffer)
        self.envs: int = buffer.info[_KEY]["envs"]
        self.capacity = buffer.capacity or 0
        self.slots = self.capacity // self.envs
        self._is_counting = False  # whether `end` is kept up here, as it is while this ring is the writer
        self.start = -1  # until it has first caught up
        self._is_loading = False
        self.is_resumed = True  # whether the next step is a break
        if buffer.mode == "a":
            with contextlib.suppress(LockedError):  # the load is still running
                self._undo_load()
        self._catch_up()

    # Where the cursor is

    def refresh(self) -> None:
        """Learns what the writer has done, if that is another."""
        if not self._is_counting or not self.engine.is_writer:
            self._catch_up()

    def _catch_up(self) -> None:
        self.end: int
        self.end, ranges = self.engine.added_and_live()
        check_settings(self.buffer, self.capacity)
        saved = self.buffer.info[_KEY]
        self.breaks: list[int] = saved.get("breaks", [])
        first = ranges[-1][0] if ranges and ranges[-1][1] == self.end else self.end
        start = saved["start"]
        if first > max(start, self.end - self.capacity):
            if self.engine.deletions() and any(start < end < first for _, end in ranges):
                raise SchemaError(
                    f"steps were deleted from {self.home.path}, and this buffer's slots cannot have a gap. "
                    f"Restore a checkpoint, or keep the steps after the gap with the store's trim({first})"
                )
            # A trim, a repair, a resize or a kill inside `clear`: it begins with its newest unbroken rows.
            start = min(self.end, first + (start - first) % self.envs)
            if ranges and self.start not in (-1, start):  # samplers keep their priorities by slot
                raise SchemaError(f"{self.home.path} lost steps while this buffer had it open; make it again")
        self.start = start

    @property
    def rows(self) -> int:
        """How often all environments were added since the last `clear`."""
        self.refresh()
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

    @property
    def oldest(self) -> int:
        """The id of the oldest step that has a slot."""
        return max(self.start, self.end - self.capacity)

    def ids(self, slots: Any, envs: Any = 0) -> np.ndarray:
        """The steps in filled slots, as of the last `refresh`, `rows`, `cursor` or `size`. Both broadcast."""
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

    def runs(self, ids: np.ndarray) -> np.ndarray:
        """A number for each id, which changes at every break."""
        return np.searchsorted(self.breaks, ids, "right")

    def is_interrupted(self, ids: np.ndarray) -> np.ndarray:
        """Whether a break lies between each step and its environment's next one."""
        return self.runs(ids) != self.runs(ids + self.envs)

    def read(self, field: FieldPath, ids: np.ndarray) -> np.ndarray:
        return trees.look_up(self.buffer.get(ids, fields=[field]), field)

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

    def extend(self, *step: Any, streams: np.ndarray | None = None, **options: Any) -> None:
        """Steps of the only environment. In the store they follow one another, or go one to each stream."""
        self._begin()
        if streams is None:
            ids = self.buffer.extend(*step, **options)
        else:
            ids = self.buffer.add_vector(*step, streams=streams, **options)
        self.end, self._is_counting = self.end + len(ids), True

    def claim(self) -> None:
        """Becomes the only writer, unless it is already."""
        if not self._is_counting or not self.engine.is_writer:
            try:
                self._take_over()
            except LockedError:
                gc.collect()  # agents lie in reference cycles, so a dropped one may still hold the lock
                self._take_over()
            self._is_counting = True

    def _take_over(self) -> None:
        self._undo_load()
        self.engine.claim_writer()
        self._catch_up()
        self.move(self.start, self.breaks)

    def _begin(self) -> None:
        self.claim()
        self._is_counting = False  # if the call fails half-way, the store knows how far it got
        if self.is_resumed:
            if self.end > self.start:
                for stream in range(self.envs):
                    self.buffer.end_episode(stream)
                self.move(self.start, [*self.breaks, self.end])
            self.is_resumed = False

    def move(self, start: int, breaks: list[int]) -> None:
        """Commits at once, so that no step is ever durable without its slot and its break."""
        oldest, saved = max(start, self.end - self.capacity), self.buffer.info[_KEY]
        breaks = sorted({step for step in breaks if step > oldest})
        if (saved["start"], saved.get("breaks", [])) != (start, breaks):
            self.buffer.info[_KEY] = {"envs": self.envs, "start": start, "breaks": breaks}
            self.buffer.flush()
        self.start, self.breaks = start, breaks

    def clear(self) -> None:
        self.claim()
        self._is_counting = False
        self.buffer.clear()
        self.end = self.buffer.total_added
        self.move(self.end, [])

    @contextlib.contextmanager
    def undoable(self) -> Iterator[None]:
        """If the block fails, the store goes back to what it held. After a kill, its next ring does that."""
        self.claim()
        try:
            self._is_loading = True
            self.buffer.checkpoint(_UNDO)
            yield
            self.buffer.flush()
            self.buffer.delete_checkpoint(_UNDO)
        finally:
            self._is_loading, self._is_counting, self.is_resumed = False, False, True
            self._undo_load()

    def _undo_load(self) -> None:
        if not self._is_loading and _UNDO in self.buffer.checkpoints:
            self.buffer.restore(_UNDO)
            self.buffer.delete_checkpoint(_UNDO)

    def flush(self) -> None:
        self.buffer.flush()

    def close(self) -> None:
        self.home.close()

    # Copies

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = self.open(_snapshots.unpack(_snapshots.Snapshot(self.buffer)))
        twin.is_resumed = self.is_resumed
        return twin

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        return _unpickle, (_snapshots.Snapshot(self.buffer),)


def _unpickle(packed: _snapshots.Packed) -> Ring:
    return Ring.open(_snapshots.unpack(packed))


def _reordered(arguments: Any, order: np.ndarray) -> Any:
    """What has no row for each environment is left for the buffer to judge."""
    return trees.map(lambda v: np.asarray(v)[order] if np.shape(v)[:1] == order.shape else v, arguments)
