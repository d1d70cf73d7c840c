"""Copies of a live store, for buffers that are copied or pickled along with their agent."""

import contextlib
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from mmreplay.buffer import ReplayBuffer
from mmreplay.storage import checkpoints


@contextlib.contextmanager
def _frozen(buffer: ReplayBuffer) -> Iterator[Path]:
    buffer.flush()
    if checkpoints.is_one(buffer.path):
        yield buffer.path
        return
    name = f"copy-{uuid.uuid4().hex}"
    checkpoints.make(buffer.path, name)
    try:
        yield checkpoints.find(buffer.path, name)
    finally:
        checkpoints.delete(buffer.path, name)


def copy(buffer: ReplayBuffer, target: Path) -> None:
    with _frozen(buffer) as folder:
        shutil.copytree(folder, target)


def pack(buffer: ReplayBuffer) -> dict[str, bytes]:
    """The store's files, with frames as compressed as they are on disk."""
    with _frozen(buffer) as folder:
        files = (path for path in folder.rglob("*") if path.is_file())
        return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def unpack(files: dict[str, bytes], target: Path) -> None:
    for name, data in files.items():
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        (target / name).write_bytes(data)
