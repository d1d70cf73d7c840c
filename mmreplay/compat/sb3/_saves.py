"""The checkpoints that pickles of the Stable-Baselines3 buffer refer to."""

import copy
import gc
import uuid
import warnings
from collections.abc import Callable
from pathlib import Path

from mmreplay.buffer import ReplayBuffer
from mmreplay.compat._ring import Ring
from mmreplay.errors import LockedError, NotAStoreError

_KEY = "sb3"  # in the store's info: the newest checkpoint, and the state that it holds
_PREFIX = "sb3-"


def save(buffer: ReplayBuffer, limit: int | None) -> str:
    """Names a checkpoint of the steps as they are, and deletes the oldest of its kind beyond `limit`."""
    name = _unchanged_since(buffer) or _checkpoint(buffer, "saved")
    if limit is not None:
        others = [other for other in buffer.checkpoints if other.startswith(_PREFIX) and other != name]
        for other in others[::-1][limit - 1 :]:
            buffer.delete_checkpoint(other)
    return name


def read(path: Path, name: str) -> Ring:
    try:
        return Ring.open(path, checkpoint=name)
    except NotAStoreError as error:
        raise NotAStoreError(
            f"this saved replay buffer keeps its steps in the checkpoint {name!r} of a store, but {error}"
        ) from None


def resume(saved: Ring, path: Path, name: str) -> Ring:
    """A ring that goes on from the checkpoint that `saved` reads. No newer step is lost."""
    live = Ring.open(path)
    try:
        # This takes the writer's lock, so that no step slips in between the checkpoint and the restore.
        despite_garbage(live.buffer.end_episode)
        kept = None if _unchanged_since(live.buffer) else _checkpoint(live.buffer, "replaced")
        live.buffer.restore(name)
    except LockedError:
        warnings.warn(
            f"another buffer is writing to {path}, so the loaded replay buffer goes on in a temporary copy, "
            "which a restart loses; close the other one first to go on in place",
            stacklevel=4,
        )
        return copy.deepcopy(saved)
    finally:
        live.close()
    if kept:
        warnings.warn(
            f"{path} goes back to the replay buffer that was loaded; "
            f"what it held until now is kept as the checkpoint {kept!r}",
            stacklevel=4,
        )
    return Ring.open(path)


def despite_garbage(write: Callable[[], object]) -> None:
    """`learn` leaves its model in a reference cycle, so one that was dropped may still hold the lock."""
    try:
        write()
    except LockedError:
        gc.collect()
        write()


def _unchanged_since(buffer: ReplayBuffer) -> str | None:
    # The count of steps only grows, except in a restore, which brings back the note of its time as well.
    note = buffer.info.get(_KEY)
    if note and note["state"] == _state(buffer) and note["checkpoint"] in buffer.checkpoints:
        return note["checkpoint"]
    return None


def _checkpoint(buffer: ReplayBuffer, kind: str) -> str:
    # The random part keeps a pickle from finding other steps under its name, as in a store made anew.
    name = f"{_PREFIX}{kind}-{buffer.total_added}-{uuid.uuid4().hex[:12]}"
    buffer.info[_KEY] = {"checkpoint": name, "state": _state(buffer)}
    buffer.checkpoint(name)
    return name


def _state(buffer: ReplayBuffer) -> list[int]:
    return [buffer.total_added, len(buffer)]
