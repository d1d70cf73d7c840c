"""Changes to what a store holds: its values, its extras, its steps and its capacity."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from mmreplay.buffer import history
from mmreplay.buffer.engine import Engine
from mmreplay.buffer.values import convert, encode_text
from mmreplay.errors import SchemaError
from mmreplay.kernels.reading.windows import LOOKUP, Rule
from mmreplay.layout import revising as layouts
from mmreplay.layout.columns import Layout
from mmreplay.layout.rows import PARTITION_SHIFT, STEP_MASK
from mmreplay.schema import arguments, spaces, trees
from mmreplay.schema.fields import Description, FieldPath
from mmreplay.storage import generation, locking, revising
from mmreplay.storage.format.manifest import Manifest
from mmreplay.storage.ranges import covering
from mmreplay.storage.writing.writer import Writer
from mmreplay.system import interrupts

_UPDATABLE = ("action", "reward", "extras")


def checked_values(layout: Layout, shape: tuple[int, ...], values: Any) -> dict[int, np.ndarray]:
    """The argument `values` of `update` for ids of this shape, as arrays by the number of their field."""
    if not isinstance(values, Mapping):
        raise SchemaError(f"values must be a dict that nests like a batch, not {type(values).__name__}")
    given: dict[FieldPath, Any] = {}
    for key, value in values.items():
        if key not in _UPDATABLE:
            extras = layout.schema.spaces["extras"]
            hint = (
                f'; give it as {{"extras": {{{key!r}: ...}}}}'
                if extras and key in dict(extras["members"])
                else ""
            )
            raise SchemaError(f"{key} cannot be updated: only action, reward and extras can{hint}")
        given.update(_leaves(layout.schema.spaces[key], (key,), value))
    if not given:
        raise SchemaError("values names no field to update")
    arrays = {}
    for number, placement in enumerate(layout.placements):
        if (field := placement.field).path not in given:
            continue
        if placement.geometry.encoding:
            raise SchemaError(f"{field.name} cannot be updated, since its pictures are stored encoded")
        value = given[field.path]
        arrays[number] = (
            encode_text(field.name, value, shape, field)
            if field.is_text
            else convert(field.name, value, field.dtype, shape + field.shape)
        )
    return arrays


def _leaves(space: Description | None, path: FieldPath, value: Any) -> Iterator[tuple[FieldPath, Any]]:
    name = trees.name(path)
    if space is None:
        raise SchemaError(f"{name} is not a field of this store")
    if "members" not in space:
        yield path, value
        return
    members = dict(space["members"])
    if space["type"] == "Tuple":
        if not isinstance(value, tuple) or len(value) != len(members):
            raise SchemaError(
                f"{name} must be a tuple of {len(members)} members, with None for those that stay"
            )
        value = {position: member for position, member in enumerate(value) if member is not None}
    elif not isinstance(value, Mapping):
        raise SchemaError(
            f"{name} must be a dict with some of the keys {list(members)}, not {type(value).__name__}"
        )
    for key, member in value.items():
        yield from _leaves(members.get(key), (*path, key), member)


def update(engine: Engine, ids: np.ndarray, values: Any) -> int:
    with engine.reading:
        engine.check_writable()
        return engine.update(ids, checked_values(engine.current().layout, ids.shape, values))


def delete(engine: Engine, ids: np.ndarray) -> int:
    engine.check_writable()
    ids, counts = _live(engine, np.unique(ids)), []

    def delete_own(writer: Writer) -> None:
        # Only now that the partition is ours can no other writer evict or continue these steps.
        if len(own := _live(engine, ids[ids >> PARTITION_SHIFT == writer.number])):
            generation.amend(engine.root, lambda manifest: replace(manifest, has_deletions=True))
            with writer.deleting(covering(own & STEP_MASK), _splits(engine, writer, own)):
                engine.committer.commit_with(writer)
            counts.append(len(own))

    if len(ids):
        history.evict(engine, np.unique(ids >> PARTITION_SHIFT).tolist(), delete_own)
    return sum(counts)


def _live(engine: Engine, ids: np.ndarray) -> np.ndarray:
    return engine.read(engine.reader.eligible, Rule(LOOKUP), ids)


def _splits(engine: Engine, writer: Writer, ids: np.ndarray) -> np.ndarray:
    """Gives a new episode to what follows each gap that has steps of its episode on both sides."""
    reader = engine.reader
    (episodes,) = engine.read(reader.arrays, engine.plan(("episode",), ()), Rule(LOOKUP), ids)
    order = np.argsort(episodes, kind="stable")
    sides = []
    for offset in (-1, 1):
        neighbours, exists = engine.read(reader.shift, ids[order], np.full(len(ids), offset))
        is_edge = ~(exists & np.isin(neighbours, ids))  # each gap has one first step and one last
        sides.append((neighbours[is_edge], exists[is_edge], episodes[order][is_edge]))
    (_, has_before, _), (following, has_after, cut) = sides
    following, cut = following[has_before & has_after], cut[has_before & has_after]
    numbers = writer.new_episodes(len(cut))
    infos = {episode: engine.episode_info(episode) for episode in set(cut.tolist())}
    for episode, number in zip(cut.tolist(), numbers.tolist(), strict=True):
        if infos[episode] != {}:
            engine.set_episode_info(writer.first_id + number, infos[episode])
    if len(cut):
        engine.committer.commit()  # so that the new episodes never exist without their infos
    return np.column_stack([cut & STEP_MASK, following & STEP_MASK, numbers])


def add_extras(engine: Engine, extras: Any) -> None:
    if not isinstance(extras, Mapping):
        raise SchemaError(f"spaces must map names to spaces, not be {type(extras).__name__}")
    added = spaces.describe(extras, "extras")
    _revise(engine, lambda old: replace(old, layout=layouts.with_extras(old.layout, added)))


def drop_extras(engine: Engine, names: Any) -> None:
    try:
        dropped = [names] if isinstance(names, str) else list(dict.fromkeys(names))
    except TypeError:
        raise SchemaError(f"names must be a list of the names of extras, not {names!r:.80}") from None
    _revise(engine, lambda old: replace(old, layout=layouts.without_extras(old.layout, dropped)))


def resize(engine: Engine, capacity: Any) -> None:
    capacity = None if capacity is None else arguments.whole("capacity", capacity, 1)

    def resized(old: Manifest) -> Manifest:
        settings = replace(old.settings, capacity=capacity)
        return replace(
            old, settings=settings, layout=layouts.for_capacity(old.layout, settings.partition_capacity)
        )

    _revise(engine, resized)


@interrupts.postponed()
def _revise(engine: Engine, change: Callable[[Manifest], Manifest]) -> None:
    """Gives the store a changed manifest. The handle's open episodes go on."""
    engine.check_writable()
    if change(manifest := engine.current()) == manifest:
        return locking.settle(engine.root)  # a killed run may have made this change, but not synced it
    with engine.guards.committing, engine.adding:
        writer = engine.committer.writer
        try:
            with engine.committer.alone() as current:
                revising.revise(current, change(current))
            engine.current()  # so that the handle has the new extras and capacity, even once it is closed
        finally:
            if writer is not None and not engine.is_writer:
                with contextlib.suppress(OSError):  # the next `add` tries again, as after a restart
                    engine.claim_writer(resumes=writer.number)
