"""Undoes what an export to Minari had to change: the extras' names, and the marks at episodes' ends."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from mmreplay.formats.columns import OWN
from mmreplay.formats.reading import space_bytes
from mmreplay.formats.source import Source, Steps
from mmreplay.schema import spaces, trees
from mmreplay.schema.fields import Schema


def restored(source: Source) -> Source:
    """Minari may have added episodes since, or combined datasets, so each episode has its own marks."""
    metadata = dict(source.info["minari"])
    source = replace(source, steps=_with_true_ends(source.steps))
    if (about := metadata.pop(OWN, None)) is None:
        return source
    source = replace(source, info={**about["info"], "minari": metadata}, frame_stack=about["frame_stack"])
    found = _named(source.reward_space, source.extras)
    names = {tuple(path): name for name, path in about["columns"].items()}
    fields = [field for field in Schema(about["spaces"]).fields if field.path in names]
    if found.keys() != about["columns"].keys():
        return source
    for field in fields:
        space = found[names[field.path]]
        if not field.is_text and (space.dtype, space_bytes(space)) != (field.dtype, field.size):
            return source
    nest = {group: spaces.build(about["spaces"][group]) for group in ("reward", "extras")}

    def renamed(piece: Steps) -> Steps:
        values = _named(piece.reward, piece.extras)
        leaves = (values[names[f.path]].reshape(len(piece), *(() if f.is_text else f.shape)) for f in fields)
        return replace(piece, **trees.map(lambda _: next(leaves), nest))

    return replace(
        source, reward_space=nest["reward"], extras=nest["extras"], steps=map(renamed, source.steps)
    )


def _named(reward: Any, extras: Any) -> dict[str, Any]:
    return {"rewards": reward, **{trees.name(path): leaf for path, leaf in trees.items(extras)}}


def _with_true_ends(pieces: Iterable[Steps]) -> Iterator[Steps]:
    """A piece lies within one episode, and the first has the episode's attributes."""
    marks: dict[str, bool] = {}
    for piece in pieces:
        for info in piece.infos.values():
            marks = info.pop(OWN, {})
        if marks and piece.flag("is_last")[-1]:
            for name in marks.keys() & {"truncated", "is_last", "has_next_obs"}:
                setattr(piece, name, np.append(piece.flag(name)[:-1], False))
            piece.is_cut, marks = "is_last" in marks, {}
        yield piece
