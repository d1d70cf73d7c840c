"""How a saved buffer finds its store again, and how a store takes a saved buffer's steps.

A load writes only to a store that is the run's own: the one that the loading buffer has open, or the very
one that was saved. Otherwise the steps go on in a temporary copy, with a warning.
"""

import contextlib
import copy
import uuid
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from mmreplay.compat._home import check_matches
from mmreplay.compat._ring import Ring
from mmreplay.errors import CorruptError, NotAStoreError
from mmreplay.maintenance.verify import verify
from mmreplay.schema import trees
from mmreplay.schema.arguments import local_path
from mmreplay.storage.format.manifest import Manifest

Origin = dict[str, Any]  # as JSON: which store a save came from, and what that held

_BYTES_AT_ONCE = 1 << 25
_STEP = ("obs", "action", "reward", "next_obs", "terminated", "truncated")


def origin_of(ring: Ring) -> Origin | None:
    """None for a temporary store, which nobody can go back to."""
    if ring.home.is_temporary:
        return None
    rows, store_id = ring.rows, ring.engine.manifest.store_id
    state = [ring.engine.restores(), ring.end, rows]  # the end only grows, except in a restore
    edits: list[Any] = ring.engine.edits() or [uuid.uuid4().int]  # unfolded updates may differ at any time
    changes = [ring.capacity, sorted(ring.buffer.extras), *edits]
    place = {"given": ring.home.given, "path": str(ring.home.path), "id": store_id}
    return place | {"state": state, "changes": changes}


def find(origin: Origin) -> Path | None:
    """A relative path counts first, so that a run's folder can be moved or copied."""
    for path in map(local_path, (origin["given"], origin["path"])):
        with contextlib.suppress(NotAStoreError):
            if Manifest.read(path).store_id == origin["id"]:
                return path
    return None


def is_unchanged(ring: Ring, origin: Origin | None) -> bool:
    """Whether the ring is the one that was saved, with the steps that it had then."""
    if not (now := origin_of(ring)) or not origin:
        return False
    origin = {"changes": [*now["changes"][:2], 0, 0]} | origin  # older saves are of stores without edits
    return all(now[key] == origin[key] for key in ("path", "id", "state", "changes"))


def detached(ring: Ring, reason: object) -> Ring:
    """A temporary copy, for a loaded buffer that has no store to go on in."""
    warnings.warn(
        f"the loaded replay buffer goes on in a temporary copy, which a restart loses: {reason}", stacklevel=5
    )
    return ring if ring.home.is_temporary else copy.deepcopy(ring)


def check_fits(target: Ring, source: Ring) -> None:
    names = ("capacity", "observation_space", "action_space", "reward_space", "extras")
    own, loaded = ({"envs": r.envs} | {n: getattr(r.buffer, n) for n in names} for r in (target, source))
    check_matches(target.home.path, own, loaded)


def check_whole(source: Ring) -> None:
    if not verify(source.buffer.path)["ok"]:
        raise CorruptError(f"the saved buffer in {source.buffer.path} is damaged, so nothing was loaded")


def replace(target: Ring, source: Ring) -> None:
    """Gives `target` the same steps in the same slots, and the same cursor, completely or not at all.

    The caller has checked that `source` fits and is whole.
    """
    size = source.size  # which also brings the ring up to date
    first = source.oldest
    with target.undoable():
        target.clear()
        shift = target.end - first
        if size or source.ahead:
            _copy_steps(target, source, first)
        target.move(source.start + shift, [step + shift for step in source.breaks])


def _copy_steps(target: Ring, source: Ring, first: int) -> None:
    buffer, envs, read = target.buffer, source.envs, source.buffer.get
    step_bytes = sum(array.nbytes for array in trees.leaves(read([first])))
    length = max(1, _BYTES_AT_ONCE // (step_bytes * envs)) * envs
    for start in range(first, source.end, length):
        ids = np.arange(start, min(start + length, source.end))
        batch, more = read(ids), read(ids, fields=("stream", "t", "is_last"))
        options = {"extras": batch.get("extras"), "is_last": more["is_last"]}
        columns = tuple(map(batch.get, _STEP)), options
        # One call takes a run of one episode, or a step of each environment.
        is_first = more["t"] == 0
        starts = np.union1d(0, np.flatnonzero(is_first)) if envs == 1 else np.arange(0, len(ids), envs)
        for rows in map(slice, starts, [*starts[1:], None]):
            step, options = trees.take(columns, rows)
            streams = more["stream"][rows]
            for stream in streams[is_first[rows]].tolist():
                buffer.end_episode(stream)
            if envs == 1:
                buffer.extend(*step, **options)
            else:
                buffer.add_vector(*step, **options, streams=streams)
