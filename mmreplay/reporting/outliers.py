"""Judges episodes against the others of their dataset, since no fixed limit suits robots and games alike."""

import numpy as np

from mmreplay.reporting.reading import Piece

FEWEST = 3  # episodes, for one to be unlike the rest
_GAP = 2


def apart(values: np.ndarray, times: float, surely: float = np.inf) -> np.ndarray:
    """Which of these positive values are over `times` the median, and beyond a gap. NaN is not judged.

    Sound data can have a long tail, but a tail is unbroken. Above `surely` times the median no gap is needed.
    """
    ordered = np.sort(values[~np.isnan(values)])
    if len(ordered) < FEWEST:
        return np.zeros(len(values), bool)
    upper = ordered[(len(ordered) - 1) // 2 :]
    usual, below, above = upper[0], upper[:-1], upper[1:]
    far = above[(above > times * usual) & ((above >= _GAP * below) | (above > surely * usual))]
    return values >= far[0] if len(far) else np.zeros(len(values), bool)


class Runs:
    """Each episode's longest run of marked steps."""

    def __init__(self, episodes: int) -> None:
        self.longest = np.zeros(episodes, np.int64)
        self._row, self._length = -1, 0  # of the run at the end of the last piece

    def add(self, piece: Piece, is_marked: np.ndarray) -> None:
        steps = np.arange(len(is_marked))
        breaks = np.where(is_marked, -(1 << 62), steps)  # the last step before each run
        carried = np.zeros(len(piece.starts), np.int64)
        carried[0] = self._length if piece.rows[0] == self._row else 0
        breaks[piece.starts] = np.maximum(breaks[piece.starts], piece.starts - 1 - carried)
        lengths = steps - np.maximum.accumulate(breaks)
        piece.raise_to(self.longest, lengths)
        self._row, self._length = piece.rows[-1], lengths[-1]
