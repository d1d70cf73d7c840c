"""`export`: writes a store in another project's format."""

import importlib
import os
from collections.abc import Iterable, Mapping
from typing import Any

from mmreplay.errors import DatasetError, SchemaError
from mmreplay.formats.choice import Choice
from mmreplay.formats.reading import option
from mmreplay.formats.stored import Store, Stored, reopened
from mmreplay.formats.writing import Progress
from mmreplay.schema import arguments
from mmreplay.system.drafts import drafting

# Each is a module in writers/, with `write(stored, draft, dest, progress, **options)`.
FORMATS = ("minari", "d4rl", "zarr", "npz", "parquet", "lerobot")


def export(
    path: Store,
    dest: str | os.PathLike[str],
    *,
    format: str,
    episodes: Iterable[int] | None = None,
    drop: str | Iterable[str] | None = None,
    rename: Mapping[str, str] | None = None,
    fps: float | None = None,
    task: str | None = None,
    progress: Progress = None,
) -> dict[str, Any]:
    """Writes a store in another format, which `import_dataset` reads again.

    Args:
        path: A store, a checkpoint's folder, a mirror at `s3://`, or a buffer or a view.
        dest: A new file, or for "zarr", "minari" and "lerobot" a new folder. It appears whole or not at all.
        format: "minari", "d4rl", "zarr", "npz", "parquet" or "lerobot".
        episodes: Write only the episodes with these ids.
        drop: Fields to leave out, such as "obs/wrist". They are not read.
        rename: New names for fields, by their old ones.
        fps: For "lerobot", the steps a second. By default, the store's `info["fps"]`.
        task: For "lerobot", the task of the episodes that have none.
        progress: Is called with the steps done and their total.

    Returns:
        The `format`, the `steps` and `episodes` that it wrote, and `notes` on what was left out.

    Raises:
        DatasetError: The format cannot hold the store, or a writer took steps away before they were read.
        SchemaError: The store lacks an episode or field that is named, or an option is wrong.
        NotEnoughData: `episodes` is empty.
        CorruptError: A file fails its checksums.
        StoreExistsError: `dest` exists.
    """
    name = arguments.one_of("format", format, FORMATS)
    writer = importlib.import_module(f"mmreplay.formats.writers.{name}")
    options = {key: value for key, value in (("fps", fps), ("task", task)) if value is not None}
    if options and name != "lerobot":
        raise SchemaError(f"{option(min(options))} is no option of the format {name}")
    target, choice = arguments.local_path(dest), Choice(episodes, drop, rename)
    with reopened(path) as buffer, drafting(target) as draft:
        try:
            stored = Stored(buffer, choice)
            choice.check_names()
            if not len(stored):
                raise DatasetError("it holds no step")
            writer.write(stored, draft, target, progress, **options)
        except (DatasetError, UnicodeEncodeError) as error:
            raise DatasetError(f"cannot export {buffer.path} as {format}: {error}") from None
        if stored.engine.has_priorities():
            stored.notes.append("left out the priorities")
    return {"format": format, "steps": len(stored), "episodes": len(stored.runs), "notes": stored.notes}
