"""Writes a source's steps into a new store."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from mmreplay.buffer import ReplayBuffer, engine_of, opening
from mmreplay.errors import DatasetError
from mmreplay.formats.source import Source, Steps

Progress = Callable[[int, int], None] | None


def write(source: Source, path: Path, progress: Progress, **options: Any) -> dict[str, Any]:
    """`options` are those of `create`. Returns the counts and the notes."""
    with opening.create(
        path,
        source.observation_space,
        source.action_space,
        reward_space=source.reward_space,
        extras=source.extras,
        **{"frame_stack": source.frame_stack, **options},
    ) as buffer:
        engine_of(buffer).options.checks_loop = False  # there is no loop to mend; the notes count the cuts
        steps, ends, is_open = 0, 0, False
        for piece in filter(len, source.steps):
            is_last = _add(buffer, piece)
            steps, is_open = steps + len(piece), not (is_last[-1] or piece.is_cut)
            ends += int(np.count_nonzero(is_last[:-1])) + (not is_open)
            if progress:
                progress(steps, max(steps, source.total))
        if not steps:
            raise DatasetError("it holds no step" + "".join(f"; {note}" for note in source.notes))
        buffer.end_episode()
        episodes = int(buffer.get(steps - 1, fields=("episode",))["episode"]) + 1
        if cuts := episodes - ends - is_open:
            source.notes.append(f"cut episodes at {cuts:,} steps whose next_obs is not the next step's obs")
        buffer.info = source.info
    if progress:
        progress(steps, steps)
    return {"steps": steps, "episodes": episodes, "notes": source.notes}


def _add(buffer: ReplayBuffer, piece: Steps) -> np.ndarray:
    is_last = piece.flag("is_last")
    ids = buffer.extend(
        piece.obs,
        piece.action,
        piece.reward,
        piece.next_obs,
        piece.flag("terminated"),
        piece.flag("truncated"),
        extras=piece.extras,
        is_last=is_last,
        has_next_obs=piece.has_next_obs,
    )
    if piece.is_cut:
        buffer.end_episode()
    if piece.infos:
        episodes = buffer.get(ids[list(piece.infos)], fields=("episode",))["episode"]
        for episode, info in zip(episodes.tolist(), piece.infos.values(), strict=True):
            buffer.set_episode_info(episode, info)
    return is_last
