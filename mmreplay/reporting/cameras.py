"""Finds the episodes in which a camera is blank or frozen."""

import numpy as np

from mmreplay.layout.leaves import Leaf
from mmreplay.reporting import pictures
from mmreplay.reporting.outliers import FEWEST, Runs, apart
from mmreplay.reporting.reading import Piece
from mmreplay.schema.trees import look_up

_MOST_VALUES = 1 << 14  # of a frame that are looked at, as whole rows from top to bottom
_NOISE = 16  # the levels of 255 that a sensor or a lossy codec may add
_SHORTEST = 5  # steps
_LONG_SECONDS, _LONG_STEPS = 2, 200


class Camera:
    def __init__(self, leaf: Leaf, episodes: int) -> None:
        self.leaf, self._noise = leaf, _NOISE if pictures.is_photo(leaf) else 0
        # A frozen picture repeats exactly, unless it went through a codec. But a quiet scene nearly repeats
        # too, and then only the exact repeats stand out. So both are counted.
        self._blank, self._same, self._alike = Runs(episodes), Runs(episodes), Runs(episodes)
        self._row, self._last = -1, np.zeros(0)

    def add(self, piece: Piece) -> None:
        frames = pictures.newest(look_up(piece.batch, self.leaf.path), self.leaf)
        frames = frames[:, :: -(-frames[0].size // _MOST_VALUES)]
        # In the order of the memory, whether the channels come first or last.
        flat = frames.transpose(0, *1 + np.argsort(frames.strides[1:])[::-1]).reshape(len(frames), -1)
        is_same, is_alike, is_blank = np.zeros((3, len(flat)), bool)
        is_same[1:], is_alike[1:] = self._compare(flat[:-1], flat[1:])
        is_same[piece.starts] = is_alike[piece.starts] = False
        if piece.rows[0] == self._row:
            is_same[:1], is_alike[:1] = self._compare(self._last, flat[:1])
        self._row, self._last = piece.rows[-1], flat[-1:].copy()
        # One column tells most frames from a blank one.
        maybe = np.flatnonzero(self._is_flat(frames[:, :, frames.shape[2] // 2, None]))
        is_blank[maybe] = self._is_flat(frames[maybe])
        self._blank.add(piece, is_blank)
        self._same.add(piece, is_same & ~is_blank)
        self._alike.add(piece, is_alike & ~is_blank)

    def _compare(self, first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if not self._noise:
            bits = f"u{first.itemsize}"  # so that a NaN equals itself
            is_same = (first.view(bits) == second.view(bits)).all(axis=1)
            return is_same, is_same
        change = np.maximum(first, second)
        change -= np.minimum(first, second)
        largest = change.max(axis=1)
        return largest == 0, largest <= self._noise

    def _is_flat(self, frames: np.ndarray) -> np.ndarray:
        """Whether each has one colour. A frame without a finite value has."""
        high, low = (pick.reduce(pick.reduce(frames, 1), 1).astype(np.float64) for pick in (np.fmax, np.fmin))
        return ~(high > low + self._noise).any(axis=1)

    def blank(self, lengths: np.ndarray, fps: float | None) -> dict[int, int]:
        """The steps of the longest blank stretch, by the row of each episode that stands out."""
        return _standing_out(self._blank.longest, lengths, fps)

    def frozen(self, lengths: np.ndarray, fps: float | None) -> dict[int, int]:
        # A picture that repeats n times is shown n + 1 times.
        runs = (self._alike.longest + 1, self._same.longest + 1)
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
