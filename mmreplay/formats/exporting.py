"""`export`: writes a store in another project's format."""

import importlib
import os
from typing import Any

from mmreplay.buffer import opening
from mmreplay.errors import DatasetError
from mmreplay.formats.stored import Stored
from mmreplay.formats.writing import Progress
from mmreplay.schema import arguments
from mmreplay.system.drafts import drafting

# Each is a module `to_<format>` with `write(stored, draft, dest, progress)`, which returns the counts.
FORMATS = ("minari", "d4rl", "zarr", "npz", "parquet")


def export(
    path: str | os.PathLike[str], dest: str | os.PathLike[str], *, format: str, progress: Progress = None
) -> dict[str, Any]:
    """Returns the `format`, the `steps` and `episodes` that it wrote, and `notes` on what was left out."""
    module = importlib.import_module(
        f"mmreplay.formats.writers.to_{arguments.one_of('format', format, FORMATS)}"
    )
    target = arguments.local_path(dest)
    with opening.open(path) as buffer, drafting(target) as draft:
        try:
            stored = Stored(buffer)
            if not len(stored):
                raise DatasetError("it holds no step")
            steps, episodes = module.write(stored, draft, target, progress)
        except (DatasetError, UnicodeEncodeError) as error:
            raise DatasetError(f"cannot export {path} as {format}: {error}") from None
        if stored.has_priorities():
            stored.notes.append("left out the priorities")
    return {"format": format, "steps": steps, "episodes": episodes, "notes": stored.notes}
