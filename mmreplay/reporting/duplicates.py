"""Finds episodes that are the same. A quick sum names the suspects, and SHA-256 decides."""

import hashlib
from collections import defaultdict
from typing import Any

import numpy as np

from mmreplay.buffer import BufferView
from mmreplay.buffer.episodes import Episodes
from mmreplay.layout.leaves import Leaf
from mmreplay.reporting.reading import Piece, by_episode, fetch
from mmreplay.schema import trees
from mmreplay.schema.trees import Batch

_KEYS = ("t", "obs", "action", "reward", "terminated", "truncated")
_ODD = np.uint64(0x9E3779B97F4A7C15)


class Duplicates:
    def __init__(self, episodes: int) -> None:
        self._sums = np.zeros(episodes, np.uint64)

    def add(self, piece: Piece) -> None:
        """It skips most steps, and the piece may lack fields: what is left out only makes more suspects."""
        times = piece.batch["t"]
        steps = np.flatnonzero((times < 16) | (times & 15 == 0))
        mixed = np.zeros(len(steps), np.uint64)
        for values in _arrays(piece.batch, _KEYS) if len(steps) else ():
            if values.dtype != object:
                words = values.take(steps, axis=0).reshape(len(steps), -1).view(f"u{values.itemsize}")
                mixed = (mixed + np.einsum("ij->i", words, dtype=np.uint64)) * _ODD
                mixed ^= mixed >> np.uint64(32)
        np.add.at(self._sums, piece.row_of_step[steps], mixed)
        self._sums[piece.rows] += piece.lengths.astype(np.uint64)

    def groups(self, buffer: BufferView, episodes: Episodes, fields: list[Leaf]) -> list[list[int]]:
        """The ids of the episodes in each set of equal ones."""
        _, inverse, counts = np.unique(self._sums, return_inverse=True, return_counts=True)
        rows = np.flatnonzero(counts[inverse] > 1)
        suspects = {row: episodes[row] for row in rows.tolist()}
        hashes, unread = {row: hashlib.sha256() for row in suspects}, {r: len(e) for r, e in suspects.items()}
        fields, found = [leaf for leaf in fields if leaf.group != "extras"], defaultdict(list)
        others = "id", "t", "terminated", "truncated"
        for piece in by_episode(buffer, episodes, rows, fields, *others):
            steps = _as_bytes(piece.batch, _KEYS)
            for row, start, length in zip(piece.rows, piece.starts, piece.lengths, strict=True):
                hashes[row].update(steps[start : start + length].data)
                unread[row] -= length
            # Only an episode's last next_obs is no other step's obs. One that has lost steps is left out.
            is_whole = np.array([not unread[row] for row in piece.rows])
            lasts = piece.batch["id"][(piece.starts + piece.lengths - 1)[is_whole]]
            ends = dict(zip(lasts.tolist(), piece.rows[is_whole].tolist(), strict=True))
            for batch in fetch(buffer, lasts, fields, "id", "next_obs", "has_next_obs"):
                for id, end in zip(batch["id"], _as_bytes(batch, ("next_obs", "has_next_obs")), strict=True):
                    hashes[ends[id]].update(end)
                    found[hashes.pop(ends[id]).digest()].append(suspects[ends[id]].id)
        return sorted(ids for ids in found.values() if len(ids) > 1)


def _arrays(batch: Batch, keys: tuple[str, ...]) -> list[Any]:
    return [
        values for key in keys if key in batch for values in trees.leaves(batch[key]) if values is not None
    ]


def _as_bytes(batch: Batch, keys: tuple[str, ...]) -> np.ndarray:
    """A row for each step."""
    columns = []
    for values in _arrays(batch, keys):
        if values.dtype == object:
            digests = [hashlib.sha256(text.encode(errors="surrogatepass")).digest() for text in values]
            values = np.array(digests, "S32")
        columns.append(np.ascontiguousarray(values).reshape(len(values), -1).view(np.uint8))
    return np.concatenate(columns, axis=1)
