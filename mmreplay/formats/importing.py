"""`import_dataset`: finds the format, and turns its episodes into a store."""

import contextlib
import errno
import importlib
import inspect
import os
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from mmreplay.errors import DatasetError, Error, SchemaError
from mmreplay.formats import ALIASES, FORMATS, costs
from mmreplay.formats.choice import Choice
from mmreplay.formats.chosen import chosen
from mmreplay.formats.containers import folders
from mmreplay.formats.own import exported
from mmreplay.formats.reading import option
from mmreplay.formats.source import Source, Steps, with_hidden_rewards_noted, with_reasons
from mmreplay.formats.writing import Progress, write
from mmreplay.layout import choices
from mmreplay.layout.choices import Compression
from mmreplay.media.decoding import Undecodable
from mmreplay.schema import arguments
from mmreplay.storage.format import manifest
from mmreplay.system.drafts import drafting
from mmreplay.training.prefetching import prefetch

_ALONE = (".hdf5", ".h5", ".csv", ".tsv", ".zip")  # of files that are each a whole dataset
_SUFFIXES = (*_ALONE, ".npz")


def import_dataset(
    source: str | os.PathLike[str],
    path: str | os.PathLike[str],
    *,
    format: str | None = None,
    compression: Compression = "auto",
    frame_stack: int | None = None,
    episodes: Iterable[int] | None = None,
    drop: str | Iterable[str] | None = None,
    rename: Mapping[str, str] | None = None,
    progress: Progress = None,
    **options: Any,
) -> dict[str, Any]:
    """Makes a store of a dataset in another format. It streams, and the store appears only when whole.

    Args:
        source: The dataset's file or folder.
        path: Where to make the store. Nothing is overwritten.
        format: Such as "minari", "d4rl", "lerobot", "rlds" or "csv". By default, it is detected.
        compression: As for `create`. "auto" keeps video and image files as they are, byte for byte.
        frame_stack: As for `create`. By default, the format or the data tell.
        episodes: Import only these, counted from 0 in the source's order, or by LeRobot's `episode_index`.
        drop: Fields to leave out, such as "obs/wrist".
        rename: New names for fields, by their old ones.
        progress: Called with the steps so far, and about how many there are.
        **options: The format's own, such as `columns`, `ending` or `split`.

    Returns:
        The `format`, the numbers of `steps` and `episodes`, and `notes` on what was skipped or assumed.
        If the store has encoded pictures, `cameras` says what a frame of each costs to read.

    Raises:
        DatasetError: The dataset is damaged or ambiguous. The message names the cause.
        SchemaError: An option is wrong, is not one of this format, or names an unknown episode or field.
        NotEnoughData: `episodes` is empty.
        FileNotFoundError: There is no such dataset.
        FileExistsError: `path` is taken.
        MissingLibraryError: The format needs a library that is not installed.
    """
    arguments.local_path(source)
    source, choice = Path(source).expanduser(), Choice(episodes, drop, rename)
    choices.checked(compression)
    if not source.exists():
        raise FileNotFoundError(errno.ENOENT, "there is no such dataset", str(source))
    if format is not None:
        format = ALIASES.get(arguments.one_of("format", format, (*FORMATS, *ALIASES)), format)
    with _blamed_on(source):
        format = format or _detect(source)
    known = list(inspect.signature(_module(format).read).parameters)[1:]
    if unknown := [name for name in options if name not in known or name == "choice"]:
        raise SchemaError(f"{option(unknown[0])} is no option of the format {format}")
    read = partial(_module(format).read, **({"choice": choice} if "choice" in known else {}))
    with drafting(Path(path)) as draft, contextlib.ExitStack() as stack:
        with _blamed_on(source):
            dataset: Source = stack.enter_context(exported.read(format, source, read, options, choice))
        dataset = with_hidden_rewards_noted(with_reasons(chosen(dataset, choice)))
        pieces = _pieces(dataset, source)
        stack.callback(pieces.close)  # type: ignore[attr-defined]
        ahead = stack.enter_context(prefetch(pieces.__next__, 1))  # decoding and storing take a core each
        info = {**dataset.info, "imported": {"format": format, "source": source.absolute().name}}
        dataset = replace(dataset, steps=ahead, info=info, frame_stack=frame_stack or dataset.frame_stack)
        info["imported"]["notes"] = dataset.notes
        try:
            report = {"format": format, **write(dataset, draft, progress, compression=compression)}
            return report | ({"cameras": cameras} if (cameras := costs.of_cameras(draft)) else {})
        except Undecodable as error:
            raise DatasetError(
                f"{source}: {error.group and error.group.origin or 'a video'} is damaged: {error}"
            ) from error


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
