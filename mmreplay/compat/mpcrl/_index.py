"""The order of a deque's items: where each lies in the log, in 16 bytes of RAM."""

from array import array

APPEND, APPEND_LEFT, INSERT, SET, DELETE, ROTATE, REVERSE, CLEAR = range(8)


class Index:
    """An offset and a size for each item. Slack before the first makes both ends O(1), amortised."""

    def __init__(self, maxlen: int | None) -> None:
        self._maxlen = maxlen
        self._words, self._start = array("q"), 0
        self.count = self.live_bytes = 0

    def place(self, position: int) -> tuple[int, int]:
        at = self._start + 2 * position
        return self._words[at], self._words[at + 1]

    def apply(self, operation: int, argument: int, offset: int, size: int) -> None:
        """Takes an entry of the log. Positions and rotations are not negative."""
        if operation == APPEND:
            self._insert(self.count, offset, size)
            if self._maxlen is not None and self.count > self._maxlen:
                self._delete(0)
        elif operation == APPEND_LEFT:
            self._insert(0, offset, size)
            if self._maxlen is not None and self.count > self._maxlen:
                self._delete(self.count - 1)
        elif operation == INSERT:
            self._insert(argument, offset, size)
        elif operation == SET:
            at = self._start + 2 * argument
            self.live_bytes += size - self._words[at + 1]
            self._words[at], self._words[at + 1] = offset, size
        elif operation == DELETE:
            self._delete(argument)
        elif operation == ROTATE:
            self._rotate(argument)
        elif operation == REVERSE:
            words, self._start = self._words[self._start :], 0
            words[::2], words[1::2] = words[-2::-2], words[::-2]
            self._words = words
        elif operation == CLEAR:
            self._words, self._start, self.count, self.live_bytes = array("q"), 0, 0, 0
        else:
            raise ValueError(f"there is no operation {operation}")

    def _insert(self, position: int, offset: int, size: int) -> None:
        if position == self.count:
            self._words.extend((offset, size))
        elif position == 0:
            self._prepend(array("q", (offset, size)))
        else:
            at = self._start + 2 * position
            self._words[at:at] = array("q", (offset, size))
        self.count += 1
        self.live_bytes += size

    def _delete(self, position: int) -> None:
        at = self._start + 2 * position
        self.live_bytes -= self._words[at + 1]
        self.count -= 1
        if position:
            del self._words[at : at + 2]
        else:
            self._drop_first(2)

    def _rotate(self, steps: int) -> None:
        if 2 * steps <= self.count:
            moved = self._words[len(self._words) - 2 * steps :]
            del self._words[len(self._words) - 2 * steps :]
            self._prepend(moved)
        else:
            length = 2 * (self.count - steps)
            self._words.extend(self._words[self._start : self._start + length])
            self._drop_first(length)

    def _prepend(self, words: array) -> None:
        if self._start < len(words):
            slack = len(words) + self.count
            self._words[:0] = array("q", bytes(8 * slack))
            self._start += slack
        self._start -= len(words)
        self._words[self._start : self._start + len(words)] = words

    def _drop_first(self, length: int) -> None:
        self._start += length
        if self._start > 3 * self.count + 64:  # more than `_prepend` leaves, so the two never take turns
            del self._words[: self._start]
            self._start = 0
