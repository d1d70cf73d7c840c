"""D4RL's and diffusion policy's layouts lack cuts and final observations, so those go in a group aside."""

import zlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from mmreplay.formats.columns import Column, checked, columns, step_columns
from mmreplay.formats.stored import Stored
from mmreplay.formats.writers.common import description
from mmreplay.formats.writing import Progress
from mmreplay.schema.trees import Batch

Put = Callable[[int, np.ndarray], None]  # writes rows from a position on


def summed(values: np.ndarray, so_far: int = 0) -> int:
    """A checksum that does not depend on how the rows are cut into pieces."""
    if values.dtype.kind in "OU":
        return zlib.crc32("".join(f"{text}\0" for text in values).encode(errors="surrogatepass"), so_far)
    return zlib.crc32(np.ascontiguousarray(values).data, so_far)


def write(
    stored: Stored,
    layout: list[Column],
    aside: str,
    create: Callable[[Column, int], Put],
    progress: Progress,
    derive: Callable[[Batch], Batch] = lambda batch: {},
) -> dict[str, Any]:
    """Writes the layout's columns, and the rest in the group `aside`. Returns the description."""
    paths = {column.path for column in layout}
    rest = [replace(c, name=f"{aside}/{c.name}") for c in step_columns({}) if c.path not in paths]
    finals = [c for c in columns({"next_obs": stored.spaces["obs"]}) if c.path not in paths]
    finals = [replace(c, name=f"{aside}/final_obs_{i}") for i, c in enumerate(finals)]
    finals *= bool(stored.runs["has_next_obs"].any())
    checked([*layout, *rest, *finals])
    puts = {column: create(column, len(stored)) for column in (*layout, *rest)}
    # What lies aside is right only as long as nobody edits the observations and endings.
    sums = {column.name: 0 for column in layout if column.path[0] not in ("action", "reward", "extras")}
    for rows, batch in stored.batches([c.path for c in puts if c.path != ("timeouts",)], progress):
        batch |= derive(batch)
        for column, put in puts.items():
            put(rows.start, values := column.values(batch))
            if column.name in sums:
                sums[column.name] = summed(values, sums[column.name])
    for column in finals:
        put = create(column, len(stored.runs))
        for rows, batch in stored.last_steps(column.path, column.size):
            put(rows.start, column.values(batch))
    return description(stored, [*puts, *finals]) | {"finals": [c.name for c in finals], "checksums": sums}
