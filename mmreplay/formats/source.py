"""What every reader gives: a dataset's spaces, and its episodes as a stream of pieces of bounded size."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from mmreplay.formats.reading import option
from mmreplay.schema import arguments, trees
from mmreplay.system.markup import worded


@dataclass
class Steps:
    """Consecutive steps, as for `ReplayBuffer.extend`: part of an episode, or several episodes.

    An array of pictures may hold frames, which are still encoded.

    Flags that are None are false, but `is_last` then is `terminated or truncated`, and `has_next_obs` is
    whether `next_obs` is given. An episode that ends for an unknown reason has `is_last` alone.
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
    done: Any = None  # a flag that gives no reason, for `with_reasons` to read
    is_cut: bool = False  # the last row's episode breaks off here, without an end
    infos: dict[int, Any] = field(default_factory=dict)  # JSON for the episodes, by any one of their rows

    def __len__(self) -> int:
        return len(trees.leaves(self.obs)[0])

    def part(self, start: int, end: int) -> "Steps":
        """Some of its rows."""
        arrays = {key: value for key, value in vars(self).items() if key not in ("is_cut", "infos")}
        infos = {row - start: info for row, info in self.infos.items() if start <= row < end}
        return Steps(
            **trees.take(arrays, slice(start, end)), is_cut=self.is_cut and end == len(self), infos=infos
        )

    def flag(self, name: str) -> np.ndarray:
        if (given := getattr(self, name)) is not None:
            return np.asarray(given)
        if name == "is_last":
            return (self.flag("terminated") != 0) | (self.flag("truncated") != 0)
        return np.full(len(self), name == "has_next_obs" and self.next_obs is not None)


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
    codecs: dict[str, str] = field(default_factory=dict)  # those that its fields had in a store
    ending: str | None = "unknown"  # for `with_reasons`, which by default has nothing to do
    is_chosen: bool = False  # the reader has itself left out the episodes that a `Choice` lacks
    is_export: bool = False  # it is a store of ours, of which there is nothing new to say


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


def with_endings(source: Source, ending: str | None) -> Source:
    """For a format whose endings may have no reason. `ending` is the user's word on it."""
    if ending is not None:
        arguments.one_of("ending", ending, ("terminated", "truncated", "unknown"))
    return replace(source, ending=ending)


def with_reasons(source: Source) -> Source:
    """Gives a reason to the endings that have none. It comes after the choice, to count only what is kept.

    `sample` draws a step without `next_obs` only if it is terminated, so left alone, such an ending would
    hide its reward, which often is the episode's only one.
    """
    if source.ending == "unknown":
        return source
    return replace(source, steps=_with_reasons(source.steps, source.ending, source.notes))


def _with_reasons(pieces: Iterable[Steps], ending: str | None, notes: list[str]) -> Iterator[Steps]:
    by_done = by_reward = 0
    for piece in pieces:
        terminated, truncated, is_last, done = (
            piece.flag(name) != 0 for name in ("terminated", "truncated", "is_last", "done")
        )
        done, bare = (flags & ~terminated & ~truncated for flags in (done, is_last))
        if ending == "truncated":
            truncated |= bare
        elif ending == "terminated":
            terminated |= done | bare
        else:
            lacks_next_obs = piece.flag("has_next_obs") == 0
            hidden = bare & ~done & lacks_next_obs & (piece.reward is not None)
            terminated |= done | hidden
            by_done, by_reward = by_done + int(done.sum()), by_reward + int(hidden.sum())
        yield replace(piece, terminated=terminated, truncated=truncated, is_last=is_last)
    hint = f"if they are time limits, give {option('ending', 'truncated')}"
    if by_done:
        notes.append(
            worded(by_done, f"assumed that the {{}} step[|s] marked done [is|are] terminated; {hint}")
        )
    if by_reward:
        notes.append(
            worded(
                by_reward,
                "assumed that {} episode[|s] with no reason for [its|their] end and no final observation "
                f"[is|are] terminated, so that [its|their] last reward is sampled; {hint}",
            )
        )


def with_hidden_rewards_noted(source: Source) -> Source:
    """Counts the rewards that stay out of `sample`'s reach, though their steps are not truncated."""

    def steps() -> Iterator[Steps]:
        hidden = 0
        for piece in source.steps:
            if piece.reward is not None:
                flags = [piece.flag(name) for name in ("has_next_obs", "terminated", "truncated")]
                hidden += int(np.count_nonzero(~np.any(flags, axis=0)))
            yield piece
        if hidden:
            source.notes.append(
                f"`sample` never draws {hidden:,} of the rewards: their episodes stop there "
                "without a final observation, and are not known to have terminated"
            )

    return source if source.is_export else replace(source, steps=steps())
