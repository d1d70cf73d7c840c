"""The spaces of a store that is written from a dataset: as given, as another store's, or by the columns."""

import contextlib
import copy
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from mmreplay.buffer import ReplayBuffer, engine_of, opening
from mmreplay.errors import DatasetError
from mmreplay.formats.columns import spaces_by_name, spaces_of
from mmreplay.schema import arguments, trees
from mmreplay.schema.fields import GROUPS
from mmreplay.schema.spaces import describe, unbounded


class Wishes:
    """What the caller said about the new store. It is checked before the dataset is computed."""

    def __init__(self, like: Any, given: Mapping[str, Any], frame_stack: int | None) -> None:
        self._spaces: dict[str, Any] = {}
        self.info: dict[str, Any] = {}
        self.frame_stack = None if frame_stack is None else arguments.whole("frame_stack", frame_stack, 1)
        if like is not None:
            opened = contextlib.nullcontext(like) if isinstance(like, ReplayBuffer) else opening.open(like)
            with opened as model:
                self._spaces, self.info = spaces_of(model), copy.deepcopy(dict(model.info))
                if frame_stack is None and given["obs"] is None:
                    self.frame_stack = engine_of(model).manifest.settings.frame_stack
        for group, space in given.items():
            if space is not None:
                describe(space, group)
                self._spaces[group] = space

    def spaces(self, row: Mapping[str, np.ndarray], text_space: Callable[[str], Any]) -> dict[str, Any]:
        """`row` has one step. A map may add extras to those that are declared."""

        def space_of(name: str) -> Any:
            values = row[name]
            return (
                text_space(name)
                if values.dtype == object
                else unbounded(values.shape[1:], values.dtype, name)
            )

        known = {group: self._spaces[group] for group in GROUPS if group in self._spaces}
        extras = dict(known.pop("extras", {}))
        taken = {"extras", *(trees.name(path) for path, _ in trees.items(extras, ("extras",)))}
        names = [name for name in row if name not in taken and name.partition("/")[0] not in known]
        found = spaces_by_name(names, space_of) | known
        if found["obs"] is None:
            raise DatasetError("it has no column obs")
        return {**found, "extras": {**(found["extras"] or {}), **extras} or None}
