"""The Zarr replay buffers of diffusion_policy and UMI."""

from pathlib import Path


def matches(path: Path) -> bool:
    return (path / "meta" / "episode_ends" / ".zarray").is_file()
