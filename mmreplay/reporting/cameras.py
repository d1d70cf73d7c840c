"""Finds the episodes in which a camera is blank or frozen."""

import numpy as np

from mmreplay.layout.leaves import Leaf
from mmreplay.reporting import pictures
from mmreplay.reporting.outliers import FEWEST, Runs, apart
from mmreplay.reporting.reading import Piece
from mmreplay.schema.trees import look_up

_MOST_VALUES = 1 << 14  # of a frame that are looked at, as whole rows from top to bottom
_NOISE, _RINGING = 16, 48  # the levels of 255 that a sensor may add, and a lossy codec at a sharp edge
_CACHED_VALUES = 1 << 18
_SHORTEST = 5  # steps
_LONG_SECONDS, _LONG_STEPS = 2, 200


class Camera:
    def __init__(self, leaf: Leaf, episodes: int) -> None:
        self.leaf, self._noise = leaf, _NOISE if pictures.is_photo(leaf) else 0
        # A frozen picture repeats exactly, unless it went through a codec. But a quiet scene nearly repeats
        # too, and then only the closer repeats stand out. So each tolerance has its own runs.
        self._still = {most: Runs(episodes) for most in ((_RINGING, _NOISE, 0) if self._noise else (0,))}
        self._blank = Runs(episodes)
        self._row, self._last = -1, np.zeros(0)

    def add(self, piece: Piece) -> None:
        frames = pictures.newest(look_up(piece.batch, self.leaf.path), self.leaf)
        frames = frames[:, :: -(-frames[0].size // _MOST_VALUES)]
        # In the order of the memory, whether the channels come first or last.
        flat = frames.transpose(0, *1 + np.argsort(frames.strides[1:])[::-1]).reshape(len(frames), -1)
        changes, size = np.empty(len(flat)), _CACHED_VALUES // flat.shape[1] + 1
        for start in range(0, len(flat) - 1, size):
            some = flat[start : start + size + 1]
            changes[start + 1 : start + len(some)] = self._change(some[:-1], some[1:])
        changes[piece.starts] = np.inf
        if piece.rows[0] == self._row:
            changes[:1] = self._change(self._last, flat[:1])
        self._row, self._last = piece.rows[-1], flat[-1:].copy()
        # One column tells most frames from a blank one.
        is_blank = self._is_flat(frames[:, :, frames.shape[2] // 2, None].copy())
        is_blank[is_blank] = self._is_flat(frames[is_blank])
        self._blank.add(piece, is_blank)
        for most, runs in self._still.items():
            runs.add(piece, (changes <= most) & ~is_blank)

    def _change(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """The largest difference in each pair of photos. Other frames only differ or not."""
        if not self._noise:
            bits = f"u{first.itemsize}"  # so that a NaN equals itself
            return (first.view(bits) != second.view(bits)).any(axis=1)
        change = np.maximum(first, second)
        change -= np.minimum(first, second)
        return change.max(axis=1)

    def _is_flat(self, frames: np.ndarray) -> np.ndarray:
        """Whether each has one colour. A frame without a finite value has."""
        high, low = (pick.reduce(pick.reduce(frames, 1), 1).astype(np.float64) for pick in (np.fmax, np.fmin))
        return ~(high > low + self._noise).any(axis=1)

    def blank(self, lengths: np.ndarray, fps: float | None) -> dict[int, int]:
        """The steps of the longest blank stretch, by the row of each episode that stands out."""
        return _standing_out(self._blank.longest, lengths, fps)

    def frozen(self, lengths: np.ndarray, fps: float | None) -> dict[int, int]:
        # A picture that repeats n times is shown n + 1 times.
        runs = (each.longest + 1 for each in self._still.values())
        return {row: steps for run in runs for row, steps in _standing_out(run, lengths, fps).items()}


def _standing_out(runs: np.ndarray, lengths: np.ndarray, fps: float | None) -> dict[int, int]:
    is_long = runs >= np.maximum(
        _SHORTEST, np.minimum(lengths / 4, _LONG_SECONDS * fps if fps else _LONG_STEPS)
    )
    stands_out = apart(runs + 2.0, 3, 20)
    if len(runs) >= FEWEST and np.median(runs / lengths) < 0.5:  # however long the others pause, they do move
        stands_out |= (runs >= 0.9 * lengths) & (runs > np.median(runs))
    rows = np.flatnonzero(is_long & stands_out)
    return dict(zip(rows.tolist(), runs[rows].tolist(), strict=True))
