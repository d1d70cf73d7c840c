"""Writes sample stores with the feature "groups". The rules of `samples.py` hold for them too."""

import io
import os
import signal
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from footage import pictures, write_dataset
from gymnasium import spaces
from PIL import Image
from samples import archive

import mmreplay

CAMERAS = {kind: kind for kind in ("h264", "h264-open", "hevc", "av1", "mpeg4", "vp9")}
SPANS = [(5, 12), (0, 3)]
ROWS = np.r_[5:12, 0:3]
SMALL = pictures(14, height=16, width=24)
SPACE = spaces.Dict(
    colour=spaces.Box(0, 255, (16, 24, 3), np.uint8), greys=spaces.Box(0, 255, (2, 16, 24), np.uint8)
)


def observation(t):
    return {"colour": SMALL[t], "greys": SMALL[t : t + 2, ..., 0]}


def imported(path):
    root = path.with_name("dataset")
    write_dataset(root, CAMERAS, SPANS)
    table = pq.read_table(data := root / "data/chunk-000/file-000.parquet")
    for kind in ("png", "jpeg"):
        files = [io.BytesIO() for _ in ROWS]
        for row, file in zip(ROWS, files, strict=True):
            Image.fromarray(SMALL[row]).save(file, kind, quality=95)
        table = table.append_column(kind, pa.array([{"bytes": f.getvalue(), "path": ""} for f in files]))
    pq.write_table(table, data)
    mmreplay.import_dataset(root, path)


def recorded(path):
    """Its writer was killed four steps after a commit."""
    if child := os.fork():
        os.waitpid(child, 0)
        return
    extras = {"goal": SPACE["colour"]}
    buffer = mmreplay.create(
        path,
        SPACE,
        None,
        extras=extras,
        capacity=100,
        compression={"": "jpeg:95", "extras": "kept"},
        flush_seconds=None,
    )
    for t in range(12):
        buffer.add(
            observation(t), None, t, observation(t + 1), t == 11, False, extras={"goal": SMALL[t // 6]}
        )
        if t == 7:
            buffer.flush()
    os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    archive([recorded, imported], Path(sys.argv[1]))
