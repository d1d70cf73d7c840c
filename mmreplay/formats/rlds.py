"""RLDS datasets, as TensorFlow Datasets writes them."""

from pathlib import Path


def matches(path: Path) -> bool:
    return (path / "features.json").is_file()
