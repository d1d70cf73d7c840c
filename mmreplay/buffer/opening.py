"""`create` and `open`."""

import os
import uuid
from collections.abc import Mapping
from typing import Any

from mmreplay.buffer.engine import Engine
from mmreplay.buffer.replay import ReplayBuffer
from mmreplay.errors import SchemaError, StoreExistsError
from mmreplay.layout import planning
from mmreplay.layout.choices import Compression
from mmreplay.layout.revising import with_few_files
from mmreplay.sampling.randomness import Randomness
from mmreplay.schema import arguments, spaces
from mmreplay.schema.fields import GROUPS, Schema
from mmreplay.storage import store
from mmreplay.storage.format.manifest import Manifest, Settings


class _Float32Scalar:
    """The default reward space. It stands in for a Box, so that opening a store need not import Gymnasium."""

    def __repr__(self) -> str:
        return "<float32 scalar>"


FLOAT32_SCALAR = _Float32Scalar()
_SPACE_NAMES = ("observation_space", "action_space", "reward_space", "extras")


def create(
    path: str | os.PathLike[str],
    observation_space: Any,
    action_space: Any,
    *,
    capacity: int | None = None,
    reward_space: Any = FLOAT32_SCALAR,
    extras: Mapping[str, Any] | None = None,
    frame_stack: int | None = None,
    compression: Compression = "auto",
    alpha: float = 0.6,
    writers: int = 1,
    flush_seconds: float | None = 5.0,
    seed: int | None = None,
    exist_ok: bool = False,
) -> ReplayBuffer:
    """Makes a store, and opens it to add. It never erases one.

    Args:
        path: A folder that is empty or does not exist yet.
        observation_space: A Gymnasium Box, Discrete, MultiDiscrete, MultiBinary or Text, or a Dict or Tuple
            of such spaces.
        action_space: Likewise. None leaves the field out.
        capacity: How many of the newest steps to keep. None keeps all.
        reward_space: By default a float32 scalar. None leaves the field out.
        extras: The space of each further field of a step, by name.
        frame_stack: How many overlapping frames make an observation. None guesses; a wrong value only costs
            space.
        compression: "lz4", "zstd", "none", or "auto", which is LZ4 for images and long text. "jpeg", or
            "jpeg:95" for another quality than 90, is lossy, and applies to 8-bit colour and grey images. A
            dict such as {"obs/wrist": "jpeg"} chooses for single fields.
        alpha: The exponent of priorities, from 0 to 16.
        writers: How many handles may add at once. They divide the capacity.
        flush_seconds: The time between commits. With None, call `flush` yourself.
        seed: Of the samplers. A stored random state wins over it.
        exist_ok: Resume the store at `path` if there is one.

    Raises:
        FileExistsError: `path` holds other files, or a store while `exist_ok` is false.
        SchemaError: An argument cannot be used, or differs from that of the store to resume.
    """
    root = arguments.local_path(path)
    settings = Settings.checked(capacity, alpha, writers, frame_stack, compression, flush_seconds)
    schema = schema_of(observation_space, action_space, reward_space, extras)
    planned = planning.plan(schema, settings.partition_capacity, settings.frame_stack, compression)
    planned = with_few_files(planned, settings.partition_capacity, settings.writers)
    wanted = Manifest(root, uuid.uuid4().hex, 0, settings, settings.compression, planned)
    if not store.create(wanted, Randomness.seeded(seed).entry()):
        stored = Manifest.read(root)
        if not exist_ok:
            raise StoreExistsError(f"{root} already holds a store; pass exist_ok=True to resume it")
        if difference := _difference(stored, wanted):
            raise SchemaError(f"{root} does not match: {difference}")
    engine = Engine(root, "a", None)
    engine.options.flush_seconds = settings.flush_seconds
    return ReplayBuffer(engine)


def open(
    path: str | os.PathLike[str],
    mode: str = "r",
    *,
    checkpoint: str | None = None,
    seed: int | None = None,
    cache_bytes: int = 4 << 30,
) -> ReplayBuffer:
    """Opens a store, or one of its checkpoints.

    Args:
        path: The store's folder, or in mode "r" also `s3://bucket/prefix`.
        mode: "r" writes no byte, and works beside a live writer. "a" may add steps, save priorities and
            update values, and takes the lock for each when it first does.
        checkpoint: The name of a checkpoint to open instead, in mode "r".
        seed: Of the samplers. Without one, "a" continues the stored random state, and "r" draws afresh.
        cache_bytes: How much of a store in S3 to keep on the local disk.

    Raises:
        FileNotFoundError: There is no such store or checkpoint.
        CorruptError: A file is damaged or missing.
        SchemaError: An argument cannot be used, or the store has a newer format.
    """
    return ReplayBuffer(Engine.at(path, mode, checkpoint, seed, cache_bytes))


def schema_of(observation_space: Any, action_space: Any, reward_space: Any, extras: Any) -> Schema:
    from gymnasium.spaces import Box

    if reward_space is FLOAT32_SCALAR:
        reward_space = Box(-float("inf"), float("inf"), ())
    if extras is not None and not isinstance(extras, Mapping):
        raise SchemaError(f"extras must map names to spaces, not be {type(extras).__name__}")
    given = zip(
        GROUPS, _SPACE_NAMES, (observation_space, action_space, reward_space, extras or None), strict=True
    )
    return Schema(
        {group: None if space is None else spaces.describe(space, name) for group, name, space in given}
    )


def _difference(stored: Manifest, wanted: Manifest) -> str | None:
    for group, name in zip(GROUPS, _SPACE_NAMES, strict=True):
        old, new = stored.layout.schema.spaces[group], wanted.layout.schema.spaces[group]
        revision = stored.layout.revision if group == "extras" else None
        if revision and not spaces.difference(revision.created, new, name):
            continue
        if difference := spaces.difference(old, new, name):
            return difference
    names = ["capacity", "alpha", "writers"]
    stacks = [
        {p.field.path: p.geometry.stack for p in manifest.layout.placements if p.is_paired}
        for manifest in (stored, wanted)
    ]
    if wanted.settings.frame_stack is not None and stacks[0] != stacks[1]:
        names.append("frame_stack")
    for name in names:
        before, now = getattr(stored.settings, name), getattr(wanted.settings, name)
        if before != now:
            advice = "; open it, and `resize` changes that" if name == "capacity" else ""
            return f"{name} is {before!r} in the store, not {now!r}{advice}"
    before, now = (planning.described(each.layout, each.compression) for each in (stored, wanted))
    if now not in ("auto", before, stored.settings.compression):
        return f"compression is {before!r} in the store, not {now!r}; `compact` changes that"
    return None
