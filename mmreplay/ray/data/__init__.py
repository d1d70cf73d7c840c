"""Stores as Ray datasets, and back."""

from mmreplay.system.optional import require

for _module in ("pyarrow", "pandas", "ray.data"):
    require(_module, "ray")

from mmreplay.ray.data.reading import read_episodes, read_steps  # noqa: E402
from mmreplay.ray.data.writing import write_dataset  # noqa: E402

__all__ = ["read_episodes", "read_steps", "write_dataset"]
