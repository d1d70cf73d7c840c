"""`mmreplay.inspect`."""

import contextlib
import math
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from mmreplay.buffer import engine_of, opening
from mmreplay.layout import planning
from mmreplay.sampling.reader import Reader
from mmreplay.storage.format.manifest import FORMAT, JOURNAL, Manifest


def inspect(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Describes a store. It writes nothing, reads no observation, and works beside a live writer.

    Args:
        path: The store's folder, or `s3://bucket/prefix`.

    Returns:
        A dict with `path`, `format`, `closed`, `steps`, `total_added`, `capacity`, `writers`, `alpha`,
        `compression`, `info`, `checkpoints`, `fields`, `episodes`, `priorities` and `bytes`.

    Raises:
        FileNotFoundError: There is no such store.
        CorruptError: A file that it needs is damaged or missing.
    """
    with opening.open(path) as buffer:
        engine = engine_of(buffer)
        steps, total_added, _ = engine.state()
        manifest = engine.manifest
        return {
            "path": str(buffer.path),
            "format": FORMAT,
            "closed": engine.is_at_rest(),
            "steps": steps,
            "total_added": total_added,
            "capacity": manifest.settings.capacity,
            "writers": manifest.settings.writers,
            "alpha": manifest.settings.alpha,
            "compression": planning.described(manifest.layout, manifest.compression),
            "info": dict(engine.info()),
            "checkpoints": buffer.checkpoints,
            "fields": _fields(manifest),
            "episodes": _episodes(buffer.episodes.table()),
            "priorities": engine.read_with(_priorities),
            "bytes": _bytes(manifest, steps, engine.cache.sizes if engine.cache else None),
        }


def _statistics(pieces: Iterable[np.ndarray]) -> dict[str, float] | None:
    """The least, mean and largest of the finite values, since JSON has no others."""
    finite = (piece[np.isfinite(piece)] for piece in pieces)
    parts = [
        (piece.min().item(), piece.mean().item(), piece.max().item(), piece.size)
        for piece in finite
        if piece.size
    ]
    if not parts:
        return None
    lows, means, highs, sizes = zip(*parts, strict=True)
    return {"min": min(lows), "mean": float(np.average(means, weights=sizes)), "max": max(highs)}


def _fields(manifest: Manifest) -> list[dict[str, Any]]:
    return [
        {
            "name": placement.field.name,
            "dtype": "text" if placement.field.is_text else placement.field.dtype.name,
            "shape": [] if placement.field.is_text else list(placement.field.shape),
            "frame_stack": placement.geometry.stack,
            "compression": placement.geometry.compression,
        }
        for placement in manifest.layout.placements
    ]


def _episodes(table: dict[str, Any]) -> dict[str, Any]:
    returns = table["return"]
    return {
        "count": len(table["id"]),
        "complete": int(table["complete"].sum()),
        "endings": dict(Counter(table["ending"].tolist())),
        "length": _statistics([table["length"]]),
        "return": _statistics([returns] if isinstance(returns, np.ndarray) and returns.ndim == 1 else []),
    }


def _priorities(reader: Reader) -> dict[str, float] | None:
    view = reader.view
    if reader.priorities.are_all_one():
        return None
    tree = reader.priorities.current()
    runs = (
        run for p in view.manifest.partitions for live in view.live_ranges(p) for run in tree.runs(p, *live)
    )
    return _statistics(-leaves for _, leaves in runs)


def _files(folder: Path) -> Iterator[os.stat_result]:
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(FileNotFoundError):  # a writer deleted it
                yield os.lstat(os.path.join(parent, name))


def _size(status: os.stat_result) -> int:
    """Without the pages of zeros that take no room."""
    return min(status.st_size, 512 * status.st_blocks)


def bytes_on_disk(folder: Path) -> int:
    """The size of all the files below a folder. One that has several names counts once."""
    return sum({status.st_ino: _size(status) for status in _files(folder)}.values())


def unshared_bytes(folder: Path) -> int:
    """What deleting a folder would free: the size of the files that have no other name."""
    return sum(_size(status) for status in _files(folder) if status.st_nlink <= 1)


def _bytes(manifest: Manifest, steps: int, sizes: dict[str, int] | None) -> dict[str, Any]:
    """What the store takes, in all and by column. For a store in S3, `sizes` gives each file's size."""
    layout = manifest.layout
    names = [column.name for column in layout.columns] + [JOURNAL]
    if sizes is None:
        folders = [manifest.folder(partition) for partition in manifest.partitions]
        columns = {name: sum(bytes_on_disk(folder / name) for folder in folders) for name in names}
        total = bytes_on_disk(manifest.root)
    else:
        columns = {name: sum(size for key, size in sizes.items() if f"/{name}/" in key) for name in names}
        total = sum(sizes.values())
    raw = steps * (2 + math.fsum(p.field.size * (1 + p.is_paired) for p in layout.placements))
    per_step = total / steps if steps else None
    return {"total": total, "per_step": per_step, "raw": int(raw), "ratio": raw / total, "columns": columns}
