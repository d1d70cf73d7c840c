"""The spaces of a store that is written from a dataset: as given, as another store's, or by the columns."""

import contextlib
import copy
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from mmreplay.buffer import ReplayBuffer, engine_of, opening
from mmreplay.errors import DatasetError
from mmreplay.formats.writers.to_columns import nested_spaces
from mmreplay.ray.data.arrow import spaces_of
from mmreplay.schema import arguments, trees
from mmreplay.schema.spaces import describe, unbounded


class Wishes:
    def __init__(self, like: Any, given: Mapping[str, Any], frame_stack: int | None) -> None:
        self._spaces: dict[str, Any] = dict.fromkeys(given)
        self.info: dict[str, Any] = {}
        self.frame_stack = None if frame_stack is None else arguments.whole("frame_stack", frame_stack, 1)
        if like is not None:
            with (
                contextlib.nullcontext(like)
                if isinstance(like, ReplayBuffer)
                else opening.open(like) as model
            ):
                self._spaces, self.info = spaces_of(model), copy.deepcopy(dict(model.info))
                if frame_stack is None and given["obs"] is None:
                    self.frame_stack = engine_of(model).manifest.settings.frame_stack
        for group, space in given.items():
            if space is not None:
                describe(space, group)  # so that a bad one is refused before the dataset is computed
                self._spaces[group] = space

    def spaces(self, row: Mapping[str, np.ndarray], text_space: Callable[[str], Any]) -> dict[str, Any]:
        """`row` has one step. A map may add extras to those that are declared."""

        def found(group: str, taken: set[str]) -> Any:
            leaves = {
                name: text_space(name)
                if values.dtype == object
                else unbounded(values.shape[1:], values.dtype, name)
                for name, values in row.items()
                if name.partition("/")[0] == group and name not in taken
            }
            return nested_spaces(group, leaves) if leaves else None

        result = {
            group: found(group, set()) if space is None else space
            for group, space in self._spaces.items()
            if group != "extras"
        }
        if result["obs"] is None:
            raise DatasetError("it has no column obs")
        extras = dict(self._spaces["extras"] or {})
        taken = {"extras", *(trees.name(path) for path, _ in trees.items(extras, ("extras",)))}
        added = found("extras", taken) or {}
        return {**result, "extras": {**added, **extras} or None}
