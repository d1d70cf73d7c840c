"""Leaves of a source what a `Choice` keeps, whether or not its reader has done some of that."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from mmreplay.formats.choice import Choice, Moves
from mmreplay.formats.source import Source, Steps
from mmreplay.schema import trees
from mmreplay.schema.fields import GROUPS


def chosen(source: Source, choice: Choice) -> Source:
    given = (source.observation_space, source.action_space, source.reward_space, source.extras)
    moves = Moves(choice, dict(zip(GROUPS, given, strict=True)))
    choice.check_names()
    if choice.episodes is not None and not source.is_chosen:
        source = replace(source, steps=_of_episodes(source.steps, choice, choice.episodes), total=0)
    return replace(
        source,
        observation_space=moves.spaces["obs"],
        action_space=moves.spaces["action"],
        reward_space=moves.spaces["reward"],
        extras=moves.spaces["extras"],
        steps=(replace(piece, **moves.moved(vars(piece))) for piece in source.steps),
        frame_stack=moves.frame_stack(source.frame_stack),
        info=moves.info(source.info),
    )


def _of_episodes(pieces: Iterable[Steps], choice: Choice, wanted: set[int]) -> Iterator[Steps]:
    """Numbers the episodes as a store of them all would, and stops reading after the last that is wanted."""
    numbers, last, number, before = np.array(sorted(wanted)), max(wanted), -1, None
    for piece in filter(len, pieces):
        is_first = np.r_[
            before is None or before.is_cut or _ends(before, piece.part(0, 1))[0], _ends_within(piece)
        ]
        own = number + np.cumsum(is_first)
        is_kept = numbers[np.searchsorted(numbers, own).clip(0, len(numbers) - 1)] == own
        is_last = piece.flag("is_last")
        for start, end in (
            np.flatnonzero(np.diff(is_kept, prepend=False, append=False)).reshape(-1, 2).tolist()
        ):
            part = piece.part(start, end)
            yield part if end == len(piece) else replace(part, is_cut=not is_last[end - 1])
        number, before = int(own[-1]), piece.part(len(piece) - 1, len(piece))
        if number > last:
            break
    choice.among(range(number + 1))


def _ends_within(piece: Steps) -> np.ndarray:
    rows = len(piece)
    return _ends(piece.part(0, rows - 1), piece.part(1, rows)) if rows > 1 else np.zeros(0, bool)


def _ends(steps: Steps, following: Steps) -> np.ndarray:
    """Which steps end their episodes. The store also cuts one where the next `obs` is not its `next_obs`."""
    ends = steps.flag("is_last") != 0
    if steps.next_obs is not None:
        for differs in trees.leaves(trees.map(_differ, steps.next_obs, following.obs)):
            ends |= differs & (steps.flag("has_next_obs") != 0)
    return np.asarray(ends)


def _differ(rows: np.ndarray, others: np.ndarray) -> np.ndarray:
    if others.dtype.kind == "f":  # bit for bit, as the store compares
        rows, others = rows.astype(others.dtype).view(bits := f"u{others.itemsize}"), others.view(bits)
    return np.asarray((rows != others).reshape(len(rows), -1).any(axis=1))
