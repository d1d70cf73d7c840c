"""Writes a source's steps into a new store."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from mmreplay.buffer import ReplayBuffer, engine_of, opening
from mmreplay.errors import DatasetError
from mmreplay.formats.columns import filled
from mmreplay.formats.reading import slices
from mmreplay.formats.source import Source, Steps
from mmreplay.layout import choices
from mmreplay.layout.choices import Compression, is_bulky
from mmreplay.layout.codecs import KEPT
from mmreplay.layout.columns import Layout, Placement
from mmreplay.layout.planning import WIDE_BYTES
from mmreplay.media import decoding
from mmreplay.media.groups import holds_frames
from mmreplay.schema import trees
from mmreplay.schema.fields import GROUPS, FieldPath
from mmreplay.system import threads
from mmreplay.system.markup import worded

Progress = Callable[[int, int], None] | None


def write(
    source: Source, path: Path, progress: Progress, compression: Compression | None, **options: Any
) -> dict[str, Any]:
    """`options` are those of `create`. Returns the counts and the notes."""
    given = source.observation_space, source.action_space, source.reward_space, source.extras
    pieces = filter(len, source.steps)
    first = list(itertools.islice(pieces, 1))
    had = {trees.name(path): KEPT for piece in first for path in _with_frames(piece)} | source.codecs
    fields = opening.schema_of(*given).fields
    if had and not source.codecs:  # beside small frames, wide vectors would be much of the store
        wide = (
            f for f in fields if f.group in ("obs", "action") and f.size >= WIDE_BYTES and not is_bulky(f)
        )
        had = {field.name: "zstd" for field in wide} | had
        compression = None if compression == "auto" else compression
    with opening.create(
        path,
        source.observation_space,
        source.action_space,
        reward_space=source.reward_space,
        extras=source.extras,
        compression=choices.carried_over(fields, had, compression),
        **{"frame_stack": source.frame_stack, **options},
    ) as buffer:
        engine = engine_of(buffer)
        engine.options.checks_loop = False  # there is no loop to mend; the notes count the cuts
        steps, ends, is_open = 0, 0, False
        for piece in _fitted(itertools.chain(first, pieces), engine.manifest.layout):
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
            source.notes.append(
                worded(cuts, "cut episodes at {} step[|s] whose next_obs is not the next step's obs")
            )
        buffer.info = source.info
    if progress:
        progress(steps, steps)
    return {"steps": steps, "episodes": episodes, "notes": source.notes}


def _with_frames(piece: Steps) -> list[FieldPath]:
    values = {group: getattr(piece, group) for group in (*GROUPS, "next_obs")}
    return [path for path, rows in trees.items(values) if holds_frames(rows)]


def _fitted(pieces: Iterable[Steps], layout: Layout) -> Iterator[Steps]:
    """Decodes the frames of fields that hold pixels. Pieces that will be decoded are made small enough."""
    placements = {placement.field.path: placement for placement in layout.placements}
    for piece in pieces:
        own = {path: placements[path[0].removeprefix("next_"), *path[1:]] for path in _with_frames(piece)}  # type: ignore[union-attr]
        unkept = {path: placement for path, placement in own.items() if placement.geometry.encoding != KEPT}
        if not unkept:
            yield piece
            continue
        # Enough rows for every core to have groups of its own.
        size = sum(placement.field.size for placement in unkept.values()) // min(16, threads.most_threads())
        for rows in slices(len(piece), size):
            yield _decoded(piece.part(rows.start, rows.stop), unkept)


def _decoded(piece: Steps, placements: dict[FieldPath, Placement]) -> Steps:
    values = {group: getattr(piece, group) for group in (*GROUPS, "next_obs")}
    pixels = {
        path: np.empty((len(piece), *placement.field.shape), placement.field.dtype)
        for path, placement in placements.items()
        if not placement.geometry.encoding
    }
    decoding.decode_into(
        pair for path, out in pixels.items() for pair in zip(trees.look_up(values, path), out, strict=True)
    )
    return replace(piece, **filled(values, pixels))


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
