"""`import_dataset`: finds the format, and turns its episodes into a store."""

import contextlib
import errno
import importlib
import inspect
import os
import zipfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from mmreplay.errors import DatasetError, Error, SchemaError
from mmreplay.formats.containers import folders
from mmreplay.formats.own import exported
from mmreplay.formats.reading import option
from mmreplay.formats.source import Source, Steps
from mmreplay.formats.writing import Progress, write
from mmreplay.schema import arguments
from mmreplay.storage.format import manifest
from mmreplay.system.drafts import drafting
from mmreplay.training.prefetching import prefetch

# Each module has `matches(path)` and the context manager `read(path, **options)`.
FORMATS = {
    "minari": "readers.minari",
    "lerobot": "readers.lerobot",
    "rlds": "readers.rlds",
    "dqn-replay": "readers.dqn_replay",
    "diffusion-policy": "readers.diffusion_policy",
    "npz": "own.exported_npz",
    "dreamerv3": "readers.dreamerv3",
    "exorl": "readers.exorl",
    "ogbench": "readers.ogbench",
    "robomimic": "readers.robomimic",
    "d4rl": "readers.d4rl",
    "parquet": "tables.parquet",
    "csv": "tables.csv",
}
ALIASES = {"d3rlpy": "d4rl", "drqv2": "exorl"}
_ALONE = (".hdf5", ".h5", ".csv", ".tsv", ".zip")  # of files that are each a whole dataset
_SUFFIXES = (*_ALONE, ".npz")


def import_dataset(
    source: str | os.PathLike[str],
    path: str | os.PathLike[str],
    *,
    format: str | None = None,
    compression: str = "auto",
    frame_stack: int | None = None,
    progress: Progress = None,
    **options: Any,
) -> dict[str, Any]:
    """Makes a store of a dataset. Returns its `format`, `steps`, `episodes`, and `notes` on what was left."""
    arguments.local_path(source)
    source = Path(source).expanduser()
    if not source.exists():
        raise FileNotFoundError(errno.ENOENT, "there is no such dataset", str(source))
    if format is not None:
        format = ALIASES.get(arguments.one_of("format", format, (*FORMATS, *ALIASES)), format)
    with _blamed_on(source):
        format = format or _detect(source)
    read = _module(format).read
    known = list(inspect.signature(read).parameters)[1:]
    if unknown := [name for name in options if name not in known]:
        raise SchemaError(f"{option(unknown[0])} is no option of the format {format}")
    with drafting(Path(path)) as draft, contextlib.ExitStack() as stack:
        with _blamed_on(source):
            dataset: Source = stack.enter_context(exported.read(format, source, read, options))
        pieces = _pieces(dataset, source)
        stack.callback(pieces.close)  # type: ignore[attr-defined]
        ahead = stack.enter_context(prefetch(pieces.__next__, 1))  # decoding and storing take a core each
        info = {**dataset.info, "imported": {"format": format, "source": source.absolute().name}}
        dataset = replace(dataset, steps=ahead, info=info, frame_stack=frame_stack or dataset.frame_stack)
        info["imported"]["notes"] = dataset.notes
        return {"format": format, **write(dataset, draft, progress, compression=compression)}


def _module(format: str) -> Any:
    return importlib.import_module(f"mmreplay.formats.{FORMATS[format]}")


def _detect(source: Path) -> str:
    for format in FORMATS:
        if _module(format).matches(source):
            return format
    _explain(source)
    raise DatasetError(f"cannot tell its format; give {option('format')}, one of {', '.join(FORMATS)}")


def _explain(source: Path) -> None:
    """Raises the cause where naming a format would not help."""
    if (source / manifest.JOURNAL).is_dir() and (source / "zarr.json").is_file():
        raise DatasetError("it is a store already, which `copy` takes")
    files = [source]
    if source.is_dir():
        if not any(source.iterdir()):
            raise DatasetError("the folder is empty")
        files = sorted(file for file in source.glob("[!.]*") if file.suffix in _SUFFIXES)
    for file in filter(Path.is_file, files[:3]):
        folders.check_fetched(file, file.name)
        with file.open("rb") as stream:
            head = stream.read(4)
        if not head:
            raise DatasetError(f"{file.name} is empty")
        if head == b"PK\x03\x04" and not zipfile.is_zipfile(file):
            raise DatasetError(f"{file.name} is cut short or damaged: the end of its zip archive is missing")
    if source.is_dir() and (alone := [file for file in files if file.suffix in _ALONE]):
        raise DatasetError(
            f"give one file, such as {alone[0].name}; `copy` merges the stores of several imports"
        )


def _pieces(dataset: Source, source: Path) -> Iterator[Steps]:
    with _blamed_on(source):
        yield from dataset.steps


@contextlib.contextmanager
def _blamed_on(source: Path) -> Iterator[None]:
    """Each library has its own errors for a damaged file, and few of them say which file it was."""
    try:
        yield
    except DatasetError as error:
        raise DatasetError(f"{source}: {error}") from error.__cause__
    except (Error, PermissionError):
        raise
    except Exception as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error) or type(error).__name__
        raise DatasetError(f"{source} cannot be read: {cause}") from error
