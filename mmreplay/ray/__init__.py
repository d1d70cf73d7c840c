"""A buffer over several machines, and stores as Ray datasets."""

import importlib
from typing import TYPE_CHECKING, Any

from mmreplay.system.optional import require

require("ray", "ray")

from mmreplay.ray.sharded.buffer import ShardedBuffer  # noqa: E402
from mmreplay.ray.sharded.calls import ShardUnavailable  # noqa: E402

if TYPE_CHECKING:
    from mmreplay.ray.data import read_episodes, read_steps, write_dataset

__all__ = ["ShardedBuffer", "ShardUnavailable", "read_steps", "read_episodes", "write_dataset"]


def __getattr__(name: str) -> Any:
    # Ray Data is slow to import, and needs libraries that a sharded buffer does not.
    if name not in __all__:
        raise AttributeError(f"module 'mmreplay.ray' has no attribute {name!r}")
    return getattr(importlib.import_module("mmreplay.ray.data"), name)
