"""A small strip of frames for each camera of some episodes."""

import io
from collections import defaultdict
from typing import Any

import numpy as np

from mmreplay.buffer import BufferView
from mmreplay.buffer.episodes import Episodes
from mmreplay.layout.leaves import Leaf
from mmreplay.reporting import pictures
from mmreplay.reporting.reading import Piece, fetch, live_ids
from mmreplay.schema.trees import Batch, look_up
from mmreplay.system.optional import require

FRAMES = 8
_HEIGHT, _WIDEST, _GAP = 84, 150, 2  # of a frame, in pixels


class Strips:
    """Those of `rows` come from the pieces that the checks read, since a video is slow to seek in."""

    def __init__(self, buffer: BufferView, episodes: Episodes, cameras: list[Leaf], rows: list[int]) -> None:
        self.cameras, self._buffer, self._episodes = cameras, buffer, episodes
        self._pillow: Any = require("PIL.Image", "plot") if cameras else None
        self._wanted = {row: self._ids(row) for row in rows} if cameras else {}
        self._frames: dict[int, list[list[np.ndarray]]] = defaultdict(list)
        self._done: dict[int, list[bytes]] = {}

    def _ids(self, row: int) -> np.ndarray:
        return pictures.evenly(live_ids(self._episodes[row]), FRAMES)

    def watch(self, piece: Piece, fields: list[Leaf]) -> None:
        for row in self._wanted.keys() & piece.rows.tolist() if any(f.is_image for f in fields) else ():
            ids, wanted = piece.batch["id"], self._wanted[row]
            is_wanted = (ids[:, None] == wanted).any(axis=1)
            if is_wanted.any():
                self._frames[row].append(self._small(piece.batch, is_wanted))
                if wanted[-1] in ids:
                    self._done[row] = self._encoded(self._frames.pop(row))

    def of(self, row: int) -> list[bytes]:
        """A JPEG for each camera, or none if the episode is gone."""
        if row in self._done or not self.cameras:
            return self._done.get(row, [])
        batches = fetch(self._buffer, self._ids(row), self.cameras, *(leaf.path for leaf in self.cameras))
        return self._encoded([self._small(batch, slice(None)) for batch in batches])

    def _small(self, batch: Batch, steps: np.ndarray | slice) -> list[np.ndarray]:
        frames = (pictures.newest(look_up(batch, leaf.path)[steps], leaf) for leaf in self.cameras)
        return [pictures.thinned(each, 2 * _WIDEST) for each in frames]

    def _encoded(self, parts: list[list[np.ndarray]]) -> list[bytes]:
        pillow, files = self._pillow, []
        for leaf, *pieces in zip(self.cameras, *parts, strict=True) if parts else ():
            frames = pictures.in_colour(np.concatenate(pieces), leaf)
            width = int(np.clip(_HEIGHT * frames.shape[2] / frames.shape[1], _HEIGHT / 2, _WIDEST))
            strip, file = pillow.new("RGB", (FRAMES * (width + _GAP) - _GAP, _HEIGHT), "white"), io.BytesIO()
            for place, frame in enumerate(frames):
                small = pillow.fromarray(frame).resize((width, _HEIGHT), pillow.Resampling.BOX)
                strip.paste(small, (place * (width + _GAP), 0))
            strip.save(file, "JPEG", quality=80)
            files.append(file.getvalue())
        return files
