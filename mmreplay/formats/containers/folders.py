"""Finding a dataset's folder, and staying inside it."""

import itertools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mmreplay.errors import DatasetError
from mmreplay.formats.reading import check_size

_MOST_FOLDERS = 256  # looked into at each level, so that detection stays cheap in any folder


def find(path: Path, is_dataset: Callable[[Path], bool], depth: int) -> list[Path]:
    """The datasets that are nearest below a folder."""
    level = [path] if path.is_dir() else []
    for _ in range(depth):
        if any(map(is_dataset, level)):
            break
        below = (entry for folder in level for entry in folder.iterdir() if entry.is_dir())
        level = sorted(itertools.islice(below, _MOST_FOLDERS))
    return list(filter(is_dataset, level))


def only(found: list[Path], sign: str) -> Path:
    if len(found) > 1:
        raise DatasetError(f"it holds several datasets; give one of {', '.join(map(str, found))}")
    if not found:
        raise DatasetError(f"it lacks {sign}")
    return found[0]


def inside(root: Path, name: str | Path) -> Path:
    """The path of a file that the dataset names. It may be absent."""
    path, home = root / name, root.resolve()
    # The Hugging Face cache keeps a download's files in blobs/, and links to them from snapshots/<commit>/.
    blobs = [parent.parent / "blobs" for parent in home.parents if parent.name == "snapshots"]
    if not any(map(path.resolve().is_relative_to, [home, *blobs])):
        raise DatasetError(f"{name} leads outside the dataset")
    if path.exists() and not path.is_file():
        raise DatasetError(f"{name} is not a plain file")
    return path


def existing(root: Path, name: str | Path) -> Path:
    if not (path := inside(root, name)).exists():
        raise DatasetError(f"{name} is missing")
    check_fetched(path, name)
    return path


def check_fetched(path: Path, name: str | Path) -> None:
    with path.open("rb") as file:
        if file.read(24) == b"version https://git-lfs.":
            raise DatasetError(f"{name} is only a Git LFS pointer; fetch the file with `git lfs pull`")


def read_bytes(root: Path, name: str) -> bytes:
    path = existing(root, name)
    check_size(name, path.stat().st_size)
    return path.read_bytes()


def fill(template: str, where: str, **values: Any) -> str:
    """`str.format` for a dataset's path template, without its attribute lookups and boundless widths."""

    def value(field: re.Match[str]) -> str:
        name, _, style = field[1].partition(":")
        kind = "s" if isinstance(values.get(name), str) else "d"
        if name not in values or not re.fullmatch(rf"\d{{0,3}}{kind}?", style):
            raise DatasetError(f"{where} has the unknown field {field[0]}")
        return format(values[name], style)

    if "\0" in (path := re.sub(r"\{([^}]*)\}", value, template)):
        raise DatasetError(f"{where} gives {path!r}, which no file can be named")
    return path
