"""`mpcrl.ExperienceReplay` on disk: a deque of items of any shape, which can be sampled."""

import operator
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, MutableSequence
from copy import deepcopy
from functools import partialmethod
from typing import Any, Self, TypeVar

import numpy as np

from mmreplay.compat._home import Home, Location
from mmreplay.compat.mpcrl import _index as operations
from mmreplay.compat.mpcrl._items import decode, encode, is_alike
from mmreplay.compat.mpcrl._log import Log

__all__ = ["ExperienceReplay"]

_Item = TypeVar("_Item")
_NO_MAXLEN = "a float sample_size is a share of maxlen, so maxlen cannot be None"
_STORAGE = ("_home", "_log", "_allow_pickle", "_mutations")  # the attributes that a copy has its own of


class ExperienceReplay(MutableSequence[_Item]):
    """Has every method of `collections.deque`. Items are stored by value, and come back as fresh copies.

    Args:
        iterable: Fills a new memory. For a resumed one it must be empty, or the same items again.
        path: The folder, which is resumed if it exists. By default it is a temporary one.
        allow_pickle: Permits writing and reading any object. Arrays, numbers, strings, None, and tuples,
            lists and dicts of them need no pickle.

    Raises:
        SchemaError: The memory at `path` has another `maxlen`, or began with other items.
        LockedError: Another memory has `path` open.
    """

    def __init__(
        self,
        iterable: Iterable[_Item] = (),
        maxlen: int | None = None,
        sample_size: float = 1,
        include_latest: float = 0,
        seed: Any = None,
        *,
        path: Location = None,
        allow_pickle: bool = False,
    ) -> None:
        if isinstance(sample_size, float) and maxlen is None:
            raise TypeError(_NO_MAXLEN)
        maxlen = deque((), maxlen).maxlen  # refuses what a deque refuses
        self.sample_size, self.include_latest = sample_size, include_latest
        self.reset(seed)
        self._attach(path, maxlen, allow_pickle, (encode(item, allow_pickle) for item in iterable))

    def _attach(self, path: Location, maxlen: int | None, allow_pickle: bool, items: Iterable[Any]) -> None:
        self._home, self._allow_pickle, self._mutations = Home(path), bool(allow_pickle), 0
        self._log = Log(self._home, maxlen, items)
        self._home.closers.append(self._log.close)
        weakref.finalize(self, self._log.close)  # which also runs at exit

    @property
    def maxlen(self) -> int | None:
        return self._log.maxlen

    # Sampling

    def reset(self, seed: Any = None) -> None:
        """Seeds the generator anew. The items stay."""
        self.np_random = np.random.default_rng(seed)

    def sample(self) -> Iterator[_Item]:
        """Yields distinct items: those drawn from the older ones, then the newest `include_latest`."""
        length = len(self)
        count: Any = self.sample_size
        latest: Any = self.include_latest
        if isinstance(count, float):
            if self.maxlen is None:
                raise TypeError(_NO_MAXLEN)
            count = int(self.maxlen * count)
        count = min(max(count, 0), length)
        latest = min(max(int(count * latest) if isinstance(latest, float) else latest, 0), count)
        newest = range(length - latest, length)
        positions = self.np_random.choice(newest.start, count - latest, False).tolist()
        yield from map(self.__getitem__, [*positions, *newest])

    # Reading

    def __len__(self) -> int:
        return self._log.index.count

    def _position(self, index: Any) -> int:
        position, count = operator.index(index), len(self)
        if not -count <= position < count:
            raise IndexError("deque index out of range")
        return position % count

    def __getitem__(self, index: Any) -> Any:
        log = self._log
        with log.reading:
            if type(index) is not int or not 0 <= index < log.index.count:
                index = self._position(index)
            data = log.read(index)
        return decode(data, self._allow_pickle)

    def _walk(self, positions: range, mutations: int) -> Iterator[_Item]:
        for position in positions:
            self._check_unchanged(mutations)
            yield self[position]
        if positions.step > 0:  # a deque's reverse iterator does not look again after its last item
            self._check_unchanged(mutations)

    def _check_unchanged(self, mutations: int) -> None:
        if self._mutations != mutations:
            raise RuntimeError("deque mutated during iteration")

    def __iter__(self) -> Iterator[_Item]:
        return self._walk(range(len(self)), self._mutations)

    def __reversed__(self) -> Iterator[_Item]:
        return self._walk(range(len(self))[::-1], self._mutations)

    def __contains__(self, value: object) -> bool:
        return any(is_alike(item, value) for item in self)

    def count(self, value: Any) -> int:
        return sum(is_alike(item, value) for item in self)

    def index(self, value: Any, start: int = 0, stop: int = sys.maxsize) -> int:
        positions = range(len(self))[operator.index(start) : operator.index(stop)]
        for position, item in zip(positions, self._walk(positions, self._mutations), strict=True):
            if is_alike(item, value):
                return position
        raise ValueError(f"{value!r} is not in deque")

    def __repr__(self) -> str:
        limit = "" if self.maxlen is None else f", maxlen={self.maxlen}"
        if self._log.is_closed:
            return f"<{type(self).__name__} at {str(self._home.path)!r}: closed>"
        return f"{type(self).__name__}([{', '.join(map(repr, self))}]{limit})"

    # Changing

    def _change(self, operation: int, argument: int = 0, item: Any = b"") -> None:
        with self._log.reading:
            self._log.change(operation, argument, item)
            self._mutations += operation != operations.SET

    def append(self, value: _Item) -> None:
        self._change(operations.APPEND, 0, encode(value, self._allow_pickle))

    def appendleft(self, value: _Item) -> None:
        self._change(operations.APPEND_LEFT, 0, encode(value, self._allow_pickle))

    def extend(self, values: Iterable[_Item]) -> None:
        for value in self.copy() if values is self else values:
            self._change(operations.APPEND, 0, encode(value, self._allow_pickle))

    def extendleft(self, values: Iterable[_Item]) -> None:
        for value in self.copy() if values is self else values:
            self._change(operations.APPEND_LEFT, 0, encode(value, self._allow_pickle))

    def insert(self, index: int, value: _Item) -> None:
        with self._log.reading:
            position = slice(operator.index(index)).indices(len(self))[1]
            if len(self) == self.maxlen:
                raise IndexError("deque already at its maximum size")
            self._change(operations.INSERT, position, encode(value, self._allow_pickle))

    def __setitem__(self, index: Any, value: Any) -> None:
        with self._log.reading:
            self._change(operations.SET, self._position(index), encode(value, self._allow_pickle))

    def __delitem__(self, index: Any) -> None:
        with self._log.reading:
            self._change(operations.DELETE, self._position(index))

    def _take(self, index: int) -> _Item:
        with self._log.reading:
            if not len(self):
                raise IndexError("pop from an empty deque")
            item = self[index]  # first, so that an item which cannot be read is not lost
            del self[index]
        return item

    def pop(self) -> _Item:  # type: ignore[override]
        return self._take(-1)

    def popleft(self) -> _Item:
        return self._take(0)

    def remove(self, value: _Item) -> None:
        with self._log.reading:
            del self[self.index(value)]

    def rotate(self, n: int = 1) -> None:
        with self._log.reading:
            steps = operator.index(n)
            if len(self) > 1:
                self._change(operations.ROTATE, steps % len(self))

    def reverse(self) -> None:
        self._change(operations.REVERSE)

    def clear(self) -> None:
        if len(self):
            self._change(operations.CLEAR)

    # Operators

    def _compare(self, other: Any, relation: Callable[[Any, Any], Any]) -> Any:
        if not isinstance(other, ExperienceReplay | deque):
            return NotImplemented
        if relation is operator.eq and (self is other or len(self) != len(other)):
            return self is other
        for mine, theirs in zip(self, other, strict=False):
            if not is_alike(mine, theirs):
                return relation is not operator.eq and bool(relation(mine, theirs))
        return relation(len(self), len(other))

    __eq__: Any = partialmethod(_compare, relation=operator.eq)
    __lt__ = partialmethod(_compare, relation=operator.lt)
    __le__ = partialmethod(_compare, relation=operator.le)
    __gt__ = partialmethod(_compare, relation=operator.gt)
    __ge__ = partialmethod(_compare, relation=operator.ge)

    def __add__(self, other: Any) -> Self:
        if not isinstance(other, ExperienceReplay | deque):
            return NotImplemented
        return self.copy().__iadd__(other)

    def __radd__(self, other: Any) -> Any:
        return other + deque(self) if isinstance(other, deque) else NotImplemented

    def __imul__(self, times: int) -> Self:
        with self._log.reading:
            times, length = operator.index(times), len(self)
            if times * length > sys.maxsize:
                raise MemoryError(f"{length:,} items cannot be repeated {times:,} times")
            if times < 1:
                self.clear()
            elif times > 1 and length:
                if self.maxlen is not None:  # further rounds would only evict their like
                    times = min(times, -(-self.maxlen // length))
                once = self.copy()
                for _ in range(times - 1):
                    for item in once._log.items():
                        self._change(operations.APPEND, 0, item)
        return self

    def __mul__(self, times: int) -> Self:
        times = operator.index(times)
        return self.copy().__imul__(times)

    __rmul__ = __mul__

    # Copies, which each get a temporary folder

    def _twin(self) -> Self:
        twin = type(self).__new__(type(self))
        with self._log.reading:
            self._log.check_open()
            twin._attach(None, self.maxlen, self._allow_pickle, self._log.items())
        return twin

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in _STORAGE}

    def copy(self) -> Self:
        """Keeps the settings, and a generator of its own in the same state."""
        twin = self._twin()
        vars(twin).update(self.__getstate__(), np_random=deepcopy(self.np_random))
        return twin

    __copy__ = copy

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = self._twin()
        vars(twin).update(deepcopy(self.__getstate__(), memo))
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        with self._log.reading:
            self._log.check_open()
            items = [bytes(item) for item in self._log.items()]
        return _unpickle, (type(self), self.maxlen, self._allow_pickle, items), self.__getstate__()

    # Upkeep

    def flush(self) -> None:
        """Makes every change so far survive a power cut. Each survives a kill as soon as it returns."""
        self._log.flush()

    def close(self) -> None:
        """Flushes and gives up the lock. A temporary folder is removed."""
        self._home.close()


def _unpickle(
    kind: type[ExperienceReplay], maxlen: int | None, allow_pickle: bool, items: list[bytes]
) -> Any:
    memory = kind.__new__(kind)
    memory._attach(None, maxlen, allow_pickle, items)
    return memory
