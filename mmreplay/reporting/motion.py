"""Finds the episodes in which a robot is idle, or a state or an action has a spike."""

from collections.abc import Iterable

import numpy as np

from mmreplay.layout.leaves import Leaf
from mmreplay.reporting.outliers import apart
from mmreplay.reporting.reading import Piece

_WIDEST = 3  # steps of a spike
_SHORTEST = 8  # steps of an episode, for it to have had time to move


def _columns(piece: Piece, leaf: Leaf) -> np.ndarray:
    """What is not finite has a check of its own."""
    columns = piece.columns(leaf).astype(np.result_type(leaf.dtype, np.float32), copy=False)
    return np.where(is_infinite, np.nan, columns) if (is_infinite := np.isinf(columns)).any() else columns


def _leaps(piece: Piece, columns: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """The only steps whose excursion can exceed `scale`: those far from an earlier one, or near an end."""
    distances = columns[:, _WIDEST:] - columns[:, :-_WIDEST]
    is_leap = np.ones(columns.shape[1], bool)
    is_leap[_WIDEST:] = (np.abs(distances, out=distances) > scale).any(axis=0)
    is_leap[np.minimum(piece.starts[:, None] + np.arange(-1, _WIDEST), len(is_leap) - 1)] = True
    return np.flatnonzero(is_leap)


def _excursions(piece: Piece, columns: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """How far the values of `steps` lie outside those a few steps before and after, or else a negative.

    So a spike counts, which comes back, and a gripper that closes does not.
    """
    episodes = piece.starts.searchsorted(steps, "right") - 1
    first, last = piece.starts[episodes], (piece.starts + piece.lengths - 1)[episodes]
    before, after = np.maximum(steps - _WIDEST, first), np.minimum(steps + _WIDEST, last)
    for end, inwards in ((first, 1), (last, -1)):  # these have only one side, so their neighbour decides
        at = steps == end
        before[at] = after[at] = np.clip(steps + inwards, first, last)[at]
    values = columns.take(steps, axis=1)
    above, below = (values - columns.take(side, axis=1) for side in (before, after))
    return np.maximum(np.minimum(above, below), -np.maximum(above, below))


class Motion:
    """Of one field of floats. `sample` has some of the episodes, and sets the scale of each number."""

    def __init__(self, leaf: Leaf, episodes: int, sample: Iterable[Piece]) -> None:
        self.leaf = leaf
        self.travel, self._heights = np.zeros(episodes), np.zeros(episodes)
        self._peaks = np.zeros((episodes, 2), np.int64)  # the number and the step of the highest spike
        self._scale = self._usual(sample)

    def _usual(self, sample: Iterable[Piece]) -> np.ndarray:
        parts = [np.zeros((3, int(np.prod(self.leaf.shape)), 0))]
        for piece in sample:
            columns = _columns(piece, self.leaf)
            jumps = np.zeros_like(columns)
            np.abs(np.diff(columns), out=jumps[:, 1:])
            jumps[:, piece.starts] = 0
            figures = columns, -columns, jumps
            parts.append(np.stack([np.fmax.reduceat(figure, piece.starts, 1) for figure in figures]))
        ordered = np.sort(np.nan_to_num(np.concatenate(parts, axis=2)), axis=2)
        if not ordered.size:
            return np.full(ordered.shape[1], np.inf)
        high, minus_low, jump = ordered[:, :, (ordered.shape[2] - 1) * 2 // 3]
        span = np.maximum(high + minus_low, 0)
        # What often jumps, such as a gripper, is measured by its jumps, and the rest by a part of its span.
        # A joint that mostly rests is measured by its fellows, or its least twitch would be a spike.
        scale = np.maximum(jump, np.maximum(span, span.mean()) / 8)
        return np.where(scale > 0, scale, np.inf)

    def add(self, piece: Piece) -> None:
        columns = _columns(piece, self.leaf)
        spans = np.fmax.reduceat(columns, piece.starts, 1) - np.fmin.reduceat(columns, piece.starts, 1)
        # Roots, so that a number in large units does not outweigh all the others.
        self.travel[piece.rows] = np.fmax(self.travel[piece.rows], np.nansum(np.sqrt(spans), axis=0))
        scale = self._scale[:, None].astype(columns.dtype)
        steps = _leaps(piece, columns, scale)
        heights, leaps = _excursions(piece, columns, steps) / scale, Piece({}, piece.row_of_step[steps])
        tops = np.fmax.reduce(heights, axis=0)
        leaps.raise_to(self._heights, tops)
        peaks = np.flatnonzero(tops == self._heights[leaps.row_of_step])
        numbers = (heights[:, peaks] == tops[peaks]).argmax(axis=0)
        self._peaks[leaps.row_of_step[peaks]] = np.column_stack([numbers, piece.batch["t"][steps[peaks]]])

    def spikes(self) -> dict[int, tuple[str, int]]:
        """The name of the number and the `t` of its spike, by the row of each episode that stands out."""
        rows = np.flatnonzero(apart(np.maximum(self._heights, 1), 5, 50)).tolist()
        return {row: (self.leaf.element(self._peaks[row, 0]), int(self._peaks[row, 1])) for row in rows}


def idle(motions: list[Motion], lengths: np.ndarray) -> np.ndarray:
    """Which episodes hardly move in their states, or in their actions where there are no states."""
    states = [motion for motion in motions if motion.leaf.group == "obs"] or motions
    travel = sum((motion.travel for motion in states), np.zeros(len(lengths)))
    is_judged = lengths >= max(_SHORTEST, np.median(lengths) / 4 if len(lengths) else 0)
    return apart(np.where(is_judged, 1 / np.maximum(travel, 1e-100), np.nan), 3, 20)
