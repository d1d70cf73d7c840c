"""Finds the episodes in which a robot is idle, or a state or an action has a spike."""

from collections.abc import Iterable

import numpy as np

from mmreplay.layout.leaves import Leaf
from mmreplay.reporting.outliers import apart
from mmreplay.reporting.reading import Piece
from mmreplay.schema.trees import look_up

_WIDEST = 3  # steps of a spike
_SHORTEST = 8  # steps of an episode, for it to have had time to move


def _columns(piece: Piece, leaf: Leaf) -> np.ndarray:
    """As [number, step], along which numpy reduces fastest. What is not finite has a check of its own."""
    values = look_up(piece.batch, leaf.path)
    columns = np.array(values.reshape(len(values), -1).T, np.result_type(values, np.float32), order="C")
    columns[np.isinf(columns)] = np.nan
    return columns


def _excursions(piece: Piece, columns: np.ndarray) -> np.ndarray:
    """How far each value lies outside those a few steps before and after it, or else is negative.

    So a spike counts, which comes back, and a gripper that closes does not.
    """
    steps = np.arange(columns.shape[1])
    first, last = np.repeat([piece.starts, piece.starts + piece.lengths - 1], piece.lengths, axis=1)
    before, after = np.maximum(steps - _WIDEST, first), np.minimum(steps + _WIDEST, last)
    for end, inwards in ((first, 1), (last, -1)):  # these have only one side, so their neighbour decides
        ends = end[piece.starts]
        before[ends] = after[ends] = np.clip(ends + inwards, first[ends], last[ends])
    above, below = (columns - columns.take(side, axis=1) for side in (before, after))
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
            jumps = np.abs(np.diff(columns, prepend=0))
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
        heights = _excursions(piece, columns) / self._scale[:, None].astype(columns.dtype)
        tops = np.fmax.reduce(heights, axis=0)
        piece.raise_to(self._heights, tops)
        peaks = np.flatnonzero(tops == self._heights[piece.row_of_step])
        numbers = (heights[:, peaks] == tops[peaks]).argmax(axis=0)
        self._peaks[piece.row_of_step[peaks]] = np.column_stack([numbers, piece.batch["t"][peaks]])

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
