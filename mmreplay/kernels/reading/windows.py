"""Windows over a stream: n-step transitions, sequences, and shifts.

A window becomes rows, and a row is a pair of ids. Its head gives `obs` and the action; its tail gives the
reward, the flags and `next_obs`. Either may be -1, for padding and at the edges of Dreamer's episodes.
"""

from typing import Any, NamedTuple

import numpy as np

from mmreplay.sampling.steps import is_live, locate_all, predecessor, row_of, successor
from mmreplay.storage.compiling import inner, kernel
from mmreplay.storage.layout import (
    EPISODE,
    FLAGS,
    HAS_NEXT_OBS,
    IS_LAST,
    PARTITION_SHIFT,
    PREVIOUS,
    STEPS,
    TERMINATED,
    TIME,
)
from mmreplay.storage.native import address, get, load, load_u8, load_u32, put, put_8
from mmreplay.storage.view import View, view_at

# Kinds of window. Any live step starts a LOOKUP; a TRANSITION must also know where it leads.
LOOKUP, TRANSITION, WITHIN, PAD, CROSS = range(5)

_AHEAD = 512  # steps whose rows are asked for at once
_KEPT_WORDS = 1 << 18  # scratch memory beyond this is given back


class Rule(NamedTuple):
    kind: int
    length: int = 1
    stride: int = 1
    observations: int = 0  # Dreamer's layout

    @property
    def rows(self) -> int:
        return self.length if self.kind >= WITHIN else 1


@inner
def _transition(view: Any, step: int, row: int, length: int) -> tuple[int, int, int]:
    """The last step of an n-step window, its flags, and how many steps there are."""
    count = 1
    while count < length and not load_u8(row + FLAGS) & (TERMINATED | IS_LAST):
        following, following_row = successor(view, step)
        if following < 0 or load_u32(following_row + TIME) == 0:
            break
        step, row, count = following, following_row, count + 1
    return step, load_u8(row + FLAGS), count


@inner
def _sequence(
    view: Any, step: int, row: int, kind: int, length: int, observations: int, heads: int, tails: int
) -> bool:
    """Whether a sequence may start here. Writes its rows, unless `heads` is 0."""
    arrival = -1
    if observations and load_u32(row + TIME):
        arrival = predecessor(view, step, row)
        if arrival < 0:
            return False
    count = 0
    while step >= 0:
        if heads:
            put(heads, count, step)
            put(tails, count, arrival if observations else step)
        count += 1
        if count == length:
            break
        flags, arrival = load_u8(row + FLAGS), step
        step, row = successor(view, step)
        if step >= 0 and load_u32(row + TIME):
            continue
        if observations and flags & (HAS_NEXT_OBS | TERMINATED):
            if heads:
                put(heads, count, -1)
                put(tails, count, arrival)
            count += 1
        if kind != CROSS or count == length:
            break
        arrival = -1
    for padding in range(count, length if heads else 0):
        put(heads, padding, -1)
        put(tails, padding, -1)
    return count == length or kind == PAD


@kernel
def _select(
    view_address: int, kind: int, length: int, stride: int, observations: int,
    candidates: int, ahead: int, scratch: int, wanted: int, rows: int, done: int, count: int,
) -> int:  # fmt: skip
    """Appends the eligible candidates to the scratch memory, and returns how many were looked at."""
    view = view_at(view_address)
    kept, starts = load(scratch), scratch + 8
    counts, heads = starts + 8 * wanted, starts + 16 * wanted
    tails = heads + 8 * wanted * rows
    if not done:  # after a fault here, it starts again with nothing kept
        for index in range(count):
            put(ahead, index, get(candidates, index) if is_live(view, get(candidates, index)) else -1)
        view.touches = view.advised = 0
        locate_all(view, STEPS, ahead, count, ahead)
    while done < count and kept < wanted and not view.fault:
        step = get(candidates, done)
        row = row_of(view, step) if is_live(view, step) else 0
        if not row:
            is_eligible = False
        elif kind <= TRANSITION:
            tail, flags, steps = _transition(view, step, row, length)
            is_eligible = kind == LOOKUP or flags & (HAS_NEXT_OBS | TERMINATED) != 0
            if rows:
                put(heads, kept, step)
                put(tails, kept, tail)
                put(counts, kept, steps)
        else:
            offset = 8 * kept * rows
            is_eligible = (stride == 1 or load_u32(row + TIME) % stride == 0) and _sequence(
                view, step, row, kind, length, observations, heads + offset if rows else 0, tails + offset
            )
        if view.fault:
            break
        if is_eligible:
            put(starts, kept, step)
            kept += 1
        done += 1
    put(scratch, 0, kept)
    return count if kept == wanted else done


class Selection:
    """The windows chosen for one batch. Its memory is used again for the next."""

    def __init__(self, view: View) -> None:
        self._view = view
        self._ahead = np.empty(_AHEAD, np.int64)
        self._ahead_address = address(self._ahead)
        self._allocate(_KEPT_WORDS >> 6)

    def _allocate(self, words: int) -> None:
        self._size = 0
        self._scratch = np.empty(words, np.int64)
        self._words, self._address, self._size = self._scratch.data, address(self._scratch), words

    def begin(self, rule: Rule, wanted: int, rows: int) -> None:
        """`rows` is the rule's, or 0 to learn only which starts are eligible."""
        words = 1 + 2 * wanted * (1 + rows)
        if words > self._size or self._size > max(_KEPT_WORDS, 4 * words):
            self._allocate(words)
        self.rule, self._wanted, self._rows = rule, wanted, rows
        self.kept = self._words[0] = 0
        self.starts = self._address + 8
        self.counts, self.heads = self.starts + 8 * wanted, self.starts + 16 * wanted
        self.tails = self.heads + 8 * wanted * rows

    def offer(self, candidates: int, count: int) -> None:
        """Takes the eligible ones of the ids at an address, in order, until it has enough."""
        view, output = self._view, (self._ahead_address, self._address, self._wanted, self._rows)
        for start in range(0, count, _AHEAD):
            view.run(_select, min(_AHEAD, count - start), *self.rule, candidates + 8 * start, *output)
            self.kept = self._words[0]
            if self.kept == self._wanted:
                break

    def start_ids(self) -> np.ndarray:
        return self._scratch[1 : 1 + self.kept]

    def head_ids(self) -> np.ndarray:
        return self._scratch[1 + 2 * self._wanted :][: self.kept * self._rows]


@inner
def _shift(view: Any, step: int, row: int, offset: int) -> tuple[int, bool]:
    episode, time = load(row + EPISODE), load_u32(row + TIME)
    if abs(offset) < 1 << 30:
        # Streams mostly take turns evenly, which gives the target without a walk.
        guess = step + offset * max(1, load_u32(row + PREVIOUS))
        found = row_of(view, guess) if is_live(view, guess) and (guess ^ step) >> PARTITION_SHIFT == 0 else 0
        if found and load(found + EPISODE) == episode and load_u32(found + TIME) == time + offset:
            return guess, True
    while offset > 0:
        following, row = successor(view, step)
        if following < 0 or load_u32(row + TIME) == 0:
            break
        step, offset = following, offset - 1
    while offset < 0 and row and load_u32(row + TIME) and predecessor(view, step, row) >= 0:
        step, offset = predecessor(view, step, row), offset + 1
        row = row_of(view, step)
    return step, offset == 0


@kernel
def _shift_all(view_address: int, ids: int, offsets: int, valid: int, done: int, count: int) -> int:
    view = view_at(view_address)
    for index in range(done, count):
        row = row_of(view, get(ids, index))
        target, is_exact = _shift(view, get(ids, index), row, get(offsets, index)) if row else (-1, False)
        if view.fault:
            return index
        put(ids, index, target)
        put_8(valid, index, is_exact)
    return count


def shift(view: View, ids: np.ndarray, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Takes C-ordered arrays of one shape. The ids must be live."""
    targets, valid = ids.copy(), np.empty(ids.shape, bool)
    view.run(_shift_all, ids.size, address(targets), address(offsets), address(valid))
    return targets, valid


@kernel
def _count_leading_live(view_address: int, ids: int, count: int) -> int:
    for index in range(count):
        if not is_live(view_at(view_address), get(ids, index)):
            return index
    return count


def first_gone(view: View, ids: np.ndarray) -> int | None:
    live = _count_leading_live(view.address, address(ids), ids.size)
    return int(ids.flat[live]) if live < ids.size else None
