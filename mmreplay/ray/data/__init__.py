"""Stores as Ray datasets, and back. Ray Data is imported only when one of these is called."""

import os
from collections.abc import Mapping
from typing import Any

from mmreplay.buffer import ReplayBuffer, opening
from mmreplay.errors import SchemaError
from mmreplay.layout.codecs import COMPRESSIONS
from mmreplay.sampling.requests import Fields
from mmreplay.schema import arguments
from mmreplay.system.optional import require

_Location = str | os.PathLike[str]


def _ray_data() -> Any:
    for module in ("ray", "pyarrow", "pandas"):
        require(module, "ray")
    return require("ray.data", "ray")


def read_steps(
    path: _Location, *, fields: Fields = None, checkpoint: str | None = None, **options: Any
) -> Any:
    """A `ray.data.Dataset` with a row for each step that is live now. `options` go to `read_datasource`."""
    data = _ray_data()
    from mmreplay.ray.data.reading import StepSource

    with opening.open(path, checkpoint=checkpoint) as buffer:
        source = StepSource(buffer, fields)
    return data.read_datasource(source, **options)


def read_episodes(
    path: _Location, *, fields: Fields = None, checkpoint: str | None = None, **options: Any
) -> Any:
    """As `read_steps`, with a row for each episode, whose arrays have a leading axis of steps."""
    data = _ray_data()
    from mmreplay.ray.data.reading import EpisodeSource

    with opening.open(path, checkpoint=checkpoint) as buffer:
        source = EpisodeSource(buffer, fields)
    return data.read_datasource(source, **options)


def write_dataset(
    dataset: Any,
    path: _Location,
    *,
    like: _Location | ReplayBuffer | None = None,
    observation_space: Any = None,
    action_space: Any = None,
    reward_space: Any = None,
    extras: Mapping[str, Any] | None = None,
    frame_stack: int | None = None,
    compression: str = "auto",
) -> dict[str, Any]:
    """Writes a dataset of steps or episodes, in any order, as a new store on this machine.

    A space that is not given comes from the store `like`, or else from the columns. Returns the `steps` and
    `episodes` that it wrote, and `notes`.
    """
    data = _ray_data()
    from mmreplay.ray.data.spaces import Wishes
    from mmreplay.ray.data.writing import write

    if not isinstance(dataset, data.Dataset):
        raise SchemaError(f"dataset must be a ray.data.Dataset, not {type(dataset).__name__}")
    arguments.one_of("compression", compression, COMPRESSIONS)
    given = {"obs": observation_space, "action": action_space, "reward": reward_space, "extras": extras}
    return write(dataset, arguments.local_path(path), Wishes(like, given, frame_stack), compression)
