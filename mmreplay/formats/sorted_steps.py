"""Turns batches that are sorted by `episode` and `t` into a source's steps. A gap in `t` cuts an episode."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from mmreplay.errors import DatasetError
from mmreplay.formats.columns import FLAGS
from mmreplay.formats.source import Steps
from mmreplay.schema import trees
from mmreplay.schema.fields import GROUPS
from mmreplay.schema.trees import Batch


class Unsorted(DatasetError):
    """The rows do not rise by `episode` and then by `t`."""


def following(rows: np.ndarray, later: np.ndarray) -> np.ndarray:
    """For each row, the one after it. `later` has the rows of the next batch."""
    return np.concatenate([rows[1:], later[:1]])


def with_edges(batches: Iterable[Batch]) -> Iterator[tuple[Batch, Batch]]:
    """Adds `is_start` and `is_end`, the edges of each unbroken part of an episode.

    With each batch comes the next one. The last comes with itself.
    """
    was_end = np.ones(1, bool)
    for batch, later in itertools.pairwise(itertools.chain(batches, [Batch()])):
        episode, t = batch["episode"], batch["t"]
        next_episode, next_t = (following(batch[key], (later or batch)[key]) for key in ("episode", "t"))
        is_same, has_next = next_episode == episode, np.ones(len(t), bool)
        has_next[-1] = bool(later)
        if (twice := np.flatnonzero(has_next & is_same & (next_t == t))).size:
            raise Unsorted(
                f"episode {episode[twice[0]]} has two steps with t {t[twice[0]]}; "
                "give each source's episodes their own numbers"
            )
        if (has_next & ((next_episode < episode) | (is_same & (next_t < t)))).any():
            raise Unsorted("its rows must be in the order of episode and t, each once")
        is_end = ~(has_next & is_same & (next_t == t + 1)) | batch.get("is_last", False)
        is_start, was_end = np.concatenate([was_end, is_end[:-1]]), is_end[-1:]
        yield batch | {"is_start": is_start, "is_end": is_end}, later or batch


def as_steps(batch: Batch, infos: dict[int, Any]) -> Iterator[Steps]:
    """Splits a batch where `is_end` is no true end. `infos` has each episode's by one of its rows."""
    values = {key: batch[key] for key in (*GROUPS, "next_obs", *FLAGS) if key in batch}
    rows = np.array(sorted(row for row, info in infos.items() if info != {}), np.int64)
    is_cut = batch["is_end"] & ~batch["is_last"]
    for start, end in itertools.pairwise(sorted({0, len(is_cut), *(np.flatnonzero(is_cut) + 1).tolist()})):
        own = rows[rows.searchsorted(start) : rows.searchsorted(end)].tolist()
        yield Steps(
            **trees.take(values, slice(start, end)),
            is_cut=bool(is_cut[end - 1]),
            infos={row - start: infos[row] for row in own},
        )


def without_start(info: Any) -> dict[str, Any]:
    """The info of an episode whose first steps are lost. The new store counts its `t` from 0 again."""
    return {**(info if isinstance(info, dict) else {"info": info}), "has_start": False}
