"""DQN Replay, and Dopamine's other ring checkpoints: single frames, with padding before each episode."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from mmreplay.errors import DatasetError
from mmreplay.formats.named import npz
from mmreplay.formats.readers import dqn_rings
from mmreplay.formats.reading import box, discrete_for, note_once, option
from mmreplay.formats.source import Source, Steps
from mmreplay.schema import arguments, trees

_FIELDS = ("observation", "action", "reward", "terminal")
_ROLES = {"obs": ["observation"], "action": ["action"], "reward": ["reward"]}


def matches(path: Path) -> bool:
    return bool(dqn_rings.find(path))


@contextlib.contextmanager
def read(path: Path, *, stack_size: int = 4) -> Iterator[Source]:
    stack_size = arguments.whole("stack_size", stack_size, 1, 1_024)
    if not (rings := dqn_rings.find(path)):
        raise DatasetError("it holds no file named like $store$_observation_ckpt.0.gz")
    with rings[0].arrays() as arrays:
        extras = [key for key in arrays if key not in _FIELDS]
        layout = npz.Layout(arrays, _ROLES, ["terminal"], extras)
        frames = arrays["observation"]
    stretches = dqn_rings.stretches(rings, layout)
    spans = [span for stretch in stretches for span in stretch if span.count]
    source = layout.source(
        _steps(stretches, layout, stack_size),
        total=sum(span.count for span in spans),
        frame_stack=stack_size if stack_size > 1 and len(frames.shape) > 1 else None,
        info={"checkpoints": [ring.number for ring in rings]},
        notes=layout.notes,
    )
    source.observation_space = box("observation", (stack_size, *frames.shape), frames.dtype)
    source.action_space = discrete_for((span.actions() for span in spans), source.action_space)
    yield source


def _steps(stretches: list[list[dqn_rings.Span]], layout: npz.Layout, stack_size: int) -> Iterator[Steps]:
    starts = blank_starts = 0
    for stretch in stretches:
        stacker = _Stacker(layout, stack_size, is_run_start=stretch[0].is_run_start)
        for span in stretch:
            for rows, ends in span.rows(layout, 2 * layout.row_bytes):
                yield from stacker.add(rows, ends, span.ring.number)
        yield from stacker.finish()
        starts, blank_starts = starts + stacker.starts, blank_starts + stacker.blank_starts
    if starts == blank_starts > 0:
        layout.notes.append(f"every episode starts with a row of zeros; is {option('stack_size')} too small?")


class _Stacker:
    """Makes steps of consecutive rows. The padding is zeros, so a row's stack is just the rows up to it."""

    def __init__(self, layout: npz.Layout, stack_size: int, *, is_run_start: bool) -> None:
        self._layout, self._size = layout, stack_size
        self._padding = stack_size - 1  # rows of it that are still to come
        self._is_sure = is_run_start  # that they are; elsewhere the end before them is overwritten
        self._is_new = True  # the next step begins an episode
        self._has_start = is_run_start
        self._history: np.ndarray | None = None
        self._held: npz.Rows | None = None  # the newest step, which waits for its next_obs
        self._held_end = np.zeros(0, bool)
        self.starts = self.blank_starts = 0

    def add(self, rows: npz.Rows, ends: np.ndarray, number: int) -> Iterator[Steps]:
        kept = self._unpadded(rows, ends, number)
        frames = rows["observation"]
        if self._history is None:
            self._history = np.zeros((self._size, *frames.shape[1:]), frames.dtype)
        frames = np.concatenate([self._history, frames])
        self._history = frames[-self._size :].copy()
        # Views, in which stack r + 1 ends at row r. Copying them would cost as much as gunzip does.
        stacks = np.moveaxis(np.lib.stride_tricks.sliding_window_view(frames, self._size, axis=0), -1, 1)
        rows = {**rows, "observation": stacks[1:]}
        if self._held is not None:
            yield self._piece(self._held, self._held_end, stacks[1:2])
            self._held = None
        if len(kept) and kept[-1] == len(ends) - 1:
            self._held, self._held_end, kept = trees.take(rows, [-1]), ends[-1:], kept[:-1]
        for run in np.split(kept, np.flatnonzero(np.diff(kept) > 1) + 1) if len(kept) else ():
            first, end = int(run[0]), int(run[-1]) + 1
            yield self._piece(
                trees.take(rows, slice(first, end)), ends[first:end], stacks[first + 2 : end + 2]
            )

    def finish(self) -> Iterator[Steps]:
        if self._held is not None:
            piece = self._piece(self._held, self._held_end, None)
            piece.is_cut = not self._held_end[0]
            yield piece

    def _unpadded(self, rows: npz.Rows, ends: np.ndarray, number: int) -> np.ndarray:
        """The positions of the rows that are steps."""
        kept, row, stops = np.zeros(len(ends), bool), 0, np.flatnonzero(ends)
        while row < len(ends):
            is_blank = (self._padding or self._is_new) and not any(rows[key][row].any() for key in _FIELDS)
            if self._padding and is_blank:
                self._has_start |= not self._is_sure
                self._padding, row = self._padding - 1, row + 1
                continue
            if self._padding and self._is_sure:
                raise DatasetError(
                    f"checkpoint {number} lacks the {self._size - 1} rows of zeros before an episode; "
                    f"give the {option('stack_size')} that it was written with"
                )
            self.starts, self.blank_starts = self.starts + self._is_new, self.blank_starts + is_blank
            following = np.searchsorted(stops, row)
            self._is_new, self._is_sure = bool(following < len(stops)), True
            self._padding = (self._size - 1) * self._is_new
            stop = int(stops[following]) + 1 if self._is_new else len(ends)
            kept[row:stop], row = True, stop
        return np.flatnonzero(kept)

    def _piece(self, steps: npz.Rows, ends: np.ndarray, next_obs: np.ndarray | None) -> Steps:
        terminated = steps["terminal"] != 0
        following = None if next_obs is None else {"observation": next_obs}
        piece = self._layout.between(steps, following, terminated=terminated, truncated=ends & ~terminated)
        if next_obs is not None:
            piece.has_next_obs = ~ends
        if not self._has_start:
            piece.infos, self._has_start = {0: {"has_start": False}}, True
            if self._size > 1:
                lost = "an episode's start is missing, so its first stacks have zeros for the lost frames"
                note_once(self._layout.notes, lost)
        return piece
