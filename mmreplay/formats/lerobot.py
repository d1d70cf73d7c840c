"""LeRobot datasets of versions 2 and 3."""

from pathlib import Path


def matches(path: Path) -> bool:
    return (path / "meta" / "info.json").is_file()
