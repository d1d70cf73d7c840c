"""XuanCe's episodes: in lists while they are played, and then in a store that keeps the newest few."""

import contextlib
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mmreplay.buffer import ReplayBuffer, engine_of
from mmreplay.buffer.values import convert
from mmreplay.compat import _snapshots
from mmreplay.compat._home import Home, Location, check_matches, check_settings
from mmreplay.compat.xuance._base import each
from mmreplay.errors import ClosedError, ReadOnlyError, SchemaError
from mmreplay.schema import trees
from mmreplay.schema.arguments import as_array
from mmreplay.schema.fields import stored_dtype
from mmreplay.schema.spaces import unbounded
from mmreplay.storage.format.manifest import METADATA

_KEY = "xuance_episodes"  # in the store's info
_LISTS = ("obs", "action", "reward", "done")
_LEAST_TRIM = 1 << 15  # a trim is a commit, so evicted steps are left to gather


class EpisodeBuffer:
    """One episode. Append its first observation to `obs`, and then `put` each step with the next one."""

    def __init__(self) -> None:
        self.obs: list[Any] = []
        self.action: list[Any] = []
        self.reward: list[Any] = []
        self.done: list[Any] = []

    def put(self, transition: Any) -> None:
        """Takes (next observation, action, reward, done)."""
        for position, name in enumerate(_LISTS):
            getattr(self, name).append(transition[position])

    def sample(self, lookup_step: Any = None, idx: Any = None) -> dict[str, np.ndarray]:
        """`lookup_step` steps from `idx` on, with one observation more."""
        end = idx + lookup_step
        return {
            "obs": np.array(self.obs)[idx : end + 1],
            "acts": np.array(self.action)[idx:end],
            "rews": np.array(self.reward)[idx:end],
            "done": np.array(self.done)[idx:end],
        }

    def __len__(self) -> int:
        return len(self.action)


class _StoredEpisode(EpisodeBuffer):
    """`dtypes` has a character code for each array of the episode, in the order of the store's fields."""

    def __init__(self, buffer: ReplayBuffer, first: int, length: int, dtypes: bytes) -> None:
        self._buffer, self._first, self._length, self._dtypes = buffer, first, length, dtypes

    def __len__(self) -> int:
        return self._length

    def __getattr__(self, name: str) -> list[Any]:
        if name not in _LISTS:
            raise AttributeError(name)
        batch = read_windows([self], np.zeros(1, np.int64), self._length)[_LISTS.index(name)]
        return [trees.take(batch, (0, t)) for t in range(self._length + (name == "obs"))]

    def put(self, transition: Any) -> None:
        raise ReadOnlyError("a stored episode cannot be changed")


def read_windows(episodes: Sequence[_StoredEpisode], starts: np.ndarray, width: int) -> tuple[Any, ...]:
    """The four lists of episodes, stacked as numpy would stack them: in a dtype that holds them all."""
    buffer, firsts = episodes[0]._buffer, np.array([episode._first for episode in episodes])
    fields = ("obs", "action", "reward", "extras/done")
    rows = buffer.get_sequences(firsts + starts, width + 1, layout="observations", fields=fields)
    codes = zip(*{episode._dtypes for episode in episodes}, strict=True)

    def restored(array: np.ndarray) -> np.ndarray:
        return array.astype(np.result_type(*map(chr, next(codes))), order="C", copy=False)

    # A row has the action that is taken from its observation, and the reward for arriving there.
    action, done = trees.take((rows["action"], rows["extras"]["done"]), np.s_[:, :-1])
    return trees.map(restored, (rows["obs"], action, trees.take(rows["reward"], np.s_[:, 1:]), done))


class Queue:
    """The newest `capacity` episodes of a store, which is made when the first one shows its dtypes.

    Each step notes its episode's number, length and dtypes. An episode counts once its last step is there.
    """

    def __init__(self, path: Location, capacity: int, settings: dict[str, Any]) -> None:
        self._home, self._capacity, self._settings = Home(path), capacity, settings
        self._buffer: ReplayBuffer | None = None
        self._episodes: deque[_StoredEpisode] = deque(maxlen=capacity)
        self._count = self._end = self._floor = self._steps = 0
        self._is_closed = self._has_written = False
        self._catch_up()

    @property
    def episodes(self) -> deque[_StoredEpisode]:
        self._catch_up()
        return self._episodes

    @property
    def rows(self) -> int:
        """How many were appended since the last `clear`."""
        self._catch_up()
        return self._count

    def _catch_up(self) -> None:
        if self._is_closed:
            raise ClosedError(f"the buffer at {self._home.path} is closed")
        if self._buffer is None and (self._home.path / METADATA).exists():
            self._attach(self._home.open())
        if self._buffer is not None:
            steps, added, _ = engine_of(self._buffer).state()
            check_settings(self._buffer, None)
            if (steps, added) != (self._steps, self._end):
                self._scan(self._buffer)

    def _attach(self, buffer: ReplayBuffer) -> None:
        check_settings(buffer, None)
        if not buffer.extras.keys() >= {"done", "episode", "dtypes"}:
            raise SchemaError(f"{buffer.path} was not written by a RecurrentOffPolicyBuffer")
        if _KEY not in buffer.info:
            buffer.info[_KEY] = self._settings
            buffer.flush()
        check_matches(buffer.path, buffer.info[_KEY], self._settings)
        self._buffer = buffer

    def _scan(self, buffer: ReplayBuffer) -> None:
        end, ids = buffer.total_added, buffer.ids()
        lasts = np.flatnonzero(buffer.get(ids, fields="is_last")["is_last"])
        extras = buffer.get(ids[lasts], fields=("extras/episode", "extras/dtypes"))["extras"]
        self._count, self._end = 0, -1  # if this is interrupted, the next call scans again
        self._episodes.clear()
        for last, (number, length), dtypes in zip(
            lasts, extras["episode"].tolist(), extras["dtypes"], strict=True
        ):
            span = max(length, 1) - 1
            if last >= span and ids[last] - ids[last - span] == span:  # else it has lost a part
                self._episodes.append(_StoredEpisode(buffer, int(ids[last - span]), length, dtypes.tobytes()))
            self._count = number + 1
        self._end, self._floor, self._steps = end, int(ids[0]) if len(ids) else end, len(ids)

    def append(self, episode: Any) -> None:
        self._catch_up()
        length, columns = len(episode.action), [_stacked(name, getattr(episode, name)) for name in _LISTS]
        for name, needed in zip(_LISTS, (length + 1, length, length, length), strict=True):
            if (count := len(getattr(episode, name))) != needed:
                raise SchemaError(f"an episode of {length} actions needs {needed} of {name}, not {count}")
        buffer = self._buffer if self._buffer is not None else self._create(columns, length)
        spaces = buffer.observation_space, buffer.action_space, buffer.reward_space, buffer.extras["done"]
        given: list[np.dtype] = []
        obs, action, reward, done = (
            _fitted(*parts, given) for parts in zip(_LISTS, columns, spaces, strict=True)
        )
        dtypes = "".join(dtype.char for dtype in given).encode()
        rows = max(length, 1)  # an episode without steps takes one, for its observation
        extras = {
            "done": done,
            "episode": np.tile([self._count, length], (rows, 1)),
            "dtypes": np.tile(np.frombuffer(dtypes, np.uint8), (rows, 1)),
        }
        terminated, is_last = done.reshape(rows, -1).any(1), np.arange(rows) == rows - 1
        step = trees.take(obs, slice(rows)), action, reward, trees.take(obs, slice(-rows, None))
        ids = buffer.extend(*step, terminated, is_last & ~terminated, extras=extras, is_last=is_last)
        self._episodes.append(_StoredEpisode(buffer, int(ids[0]), length, dtypes))
        self._count, self._end, self._has_written = self._count + 1, int(ids[-1]) + 1, True
        self._steps += rows
        self._trim(max(_LEAST_TRIM, (self._end - self._floor) // 8))

    def _create(self, columns: list[Any], length: int) -> ReplayBuffer:
        obs, action = (each(lambda a: unbounded(a.shape[1:], a.dtype), column) for column in columns[:2])
        if not length:
            action = each(lambda shape: unbounded(tuple(shape), float), self._settings["action_space"])
        # Rewards are often whole numbers at first and fractions later, and float64 holds both.
        reward, done = (each(lambda a: unbounded(a.shape[1:], float), column) for column in columns[2:])
        codes = unbounded((len(trees.leaves((obs, action, reward, done))),), np.uint8)
        extras = {"done": done, "episode": unbounded((2,), np.int64), "dtypes": codes}
        buffer = self._home.create(obs, action, reward_space=reward, extras=extras)
        self._attach(buffer)
        return buffer

    def _trim(self, least: int = 1) -> None:
        if self._buffer is not None and self._has_written and self._episodes:
            if (first := self._episodes[0]._first) - self._floor >= least:
                self._buffer.trim(first)
                self._floor, self._steps = first, len(self._buffer)

    def clear(self) -> None:
        self._catch_up()
        if self._buffer is not None:
            self._buffer.clear()
            self._scan(self._buffer)

    def flush(self) -> None:
        self._catch_up()
        self._trim()
        if self._buffer is not None:
            self._buffer.flush()

    def close(self) -> None:
        with contextlib.closing(self._home):
            if not self._is_closed:
                self._is_closed = True
                self._trim()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle has the episodes, and keeps them in a temporary folder of its own."""
        self._catch_up()
        files = None if self._buffer is None else _snapshots.Snapshot(self._buffer)
        return Queue, (None, self._capacity, self._settings), files

    def __setstate__(self, packed: _snapshots.Packed) -> None:
        self._home = _snapshots.unpack(packed)


def _stacked(name: str, items: Sequence[Any]) -> Any:
    if len(items) and isinstance(items[0], dict):
        if any(not isinstance(item, dict) or item.keys() != items[0].keys() for item in items):
            raise SchemaError(f"each {name} of an episode must be a dict with the same keys")
        return {key: _stacked(f"{name}/{key}", [item[key] for item in items]) for key in items[0]}
    array = as_array(name, items)
    return array.astype(stored_dtype(array.dtype, name), copy=False)


def _fitted(name: str, given: Any, space: Any, dtypes: list[np.dtype]) -> Any:
    """Casts to the store's dtypes, in its order of keys, and notes the old ones. No value may change."""
    if isinstance(space, Mapping):
        if not isinstance(given, dict) and not len(given):
            given = dict.fromkeys(space, given)
        if not isinstance(given, dict) or given.keys() != space.keys():
            raise SchemaError(f"each {name} must be a dict with the keys {list(space)}")
        return {key: _fitted(f"{name}/{key}", given[key], member, dtypes) for key, member in space.items()}
    if isinstance(given, dict):
        raise SchemaError(f"each {name} must be an array, as in the first episode, not a dict")
    dtypes.append(given.dtype)
    if not len(given):
        return np.zeros((1, *space.shape), space.dtype)
    cast = convert(name, given, space.dtype, (len(given), *space.shape))
    if given.dtype != cast.dtype and not np.array_equal(cast.astype(given.dtype), given, equal_nan=True):
        raise SchemaError(
            f"{name} has {given.dtype} values that the first episode's {cast.dtype} cannot hold"
        )
    return cast
