"""What every reader gives: a dataset's spaces, and its episodes as a stream of pieces of bounded size."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from mmreplay import trees


@dataclass
class Steps:
    """Consecutive steps, as for `ReplayBuffer.extend`: part of an episode, or several episodes.

    Flags that are None are false, but for `is_last`, which then is `terminated or truncated`. An episode
    that ends for an unknown reason has `is_last` alone.
    """

    obs: Any
    action: Any = None
    reward: Any = None
    next_obs: Any = None
    terminated: Any = None
    truncated: Any = None
    is_last: Any = None
    has_next_obs: Any = None
    extras: Any = None
    is_cut: bool = False  # the last row's episode breaks off here, without an end
    infos: dict[int, Any] = field(default_factory=dict)  # JSON for the episodes, by any one of their rows

    def __len__(self) -> int:
        return len(trees.leaves(self.obs)[0])

    def flag(self, name: str) -> np.ndarray:
        if (given := getattr(self, name)) is not None:
            return np.asarray(given)
        if name == "is_last":
            return (self.flag("terminated") != 0) | (self.flag("truncated") != 0)
        return np.zeros(len(self), bool)


@dataclass
class Source:
    """Nothing is read ahead of `steps` but what the spaces need."""

    observation_space: Any
    action_space: Any
    reward_space: Any
    steps: Iterable[Steps]
    extras: dict[str, Any] | None = None
    total: int = 0  # about how many steps there are, or 0 if that is unknown
    frame_stack: int | None = None
    info: dict[str, Any] = field(default_factory=dict)  # the dataset's own metadata, as JSON
    notes: list[str] = field(default_factory=list)  # what was skipped or assumed; may grow during `steps`


def with_next_obs(pieces: Iterable[Steps]) -> Iterator[Steps]:
    """For formats without final observations: `next_obs` is the following row, within an episode."""
    held = None
    for piece in filter(len, pieces):
        if held is not None:
            yield _followed_by(held, None if held.is_cut else piece)
        held = piece
    if held is not None:
        yield _followed_by(held, None)


def _followed_by(piece: Steps, following: Steps | None) -> Steps:
    known = piece.flag("is_last") == 0
    known[-1] &= following is not None
    after = (piece if following is None else following).obs
    next_obs = trees.map(lambda rows, later: np.concatenate([rows[1:], later[:1]]), piece.obs, after)
    return replace(piece, next_obs=next_obs, has_next_obs=known)
