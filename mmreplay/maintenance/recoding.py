"""For `compact`: writes the fields anew that change between pixels and an encoding, or between encodings.

Their rows cannot keep their addresses. So the values are added to a store of their own, which shares and
seals them as ever. The new generation gets that store's files, and steps that refer to them.
"""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from mmreplay.kernels.adding.appender import Rows
from mmreplay.kernels.reading.windows import LOOKUP, Rule
from mmreplay.layout.columns import Column, Geometry, Layout, Placement
from mmreplay.layout.rows import HAS_NEXT_OBS, PARTITION_SHIFT, REFERENCES, STEPS, STREAM_SHIFT
from mmreplay.sampling.randomness import Randomness
from mmreplay.sampling.reader import Reader
from mmreplay.schema.fields import FieldPath, Schema
from mmreplay.storage import generation, revising, store
from mmreplay.storage.format import sealed
from mmreplay.storage.format.commits import Commit, Extent
from mmreplay.storage.format.manifest import JOURNAL, Manifest
from mmreplay.storage.ranges import within
from mmreplay.storage.reading.files import Files, has_sound_rows, span_sums, step_rows
from mmreplay.storage.rewriting import damaged
from mmreplay.storage.writing.failure import Failure
from mmreplay.storage.writing.writer import Writer
from mmreplay.system import disk, interrupts

_PIECE_BYTES = 64 << 20  # of pixels


def changed(old: Layout, new: Layout) -> list[tuple[Placement, Placement]]:
    pairs = zip(old.placements, new.placements, strict=True)
    return [(was, now) for was, now in pairs if was.geometry.encoding != now.geometry.encoding]


def piece_steps(old: Layout, new: Layout) -> int:
    return max(1, _PIECE_BYTES // max(1, sum(now.field.size for _, now in changed(old, new))))


def recode(
    reader: Reader, new: Manifest, partition: int, commit: Commit, advance: Callable[[], None]
) -> dict[int, Extent]:
    """Puts the files of `steps` and of the changed fields in place, and returns their extents by column."""
    old = reader.view.manifest
    if not (pairs := changed(old.layout, new.layout)):
        return {}
    side = _side_store(new, partition, [now for _, now in pairs])
    _fill(side, reader, pairs, partition, commit, piece_steps(old.layout, new.layout), advance)
    source, target, found = Files(side, 0), Files(new, partition), revising.last_commits(side)[0].extents
    moved = {now.field.path: own for (_, now), own in zip(pairs, side.layout.placements[1:], strict=True)}
    extents = {STEPS: _write_steps(old, new, partition, commit, source, moved)}
    for _, now in pairs:
        own = moved[now.field.path]
        for origin, number in [(own.column, now.column), (own.link, now.link)][: 1 + (now.link >= 0)]:
            extents[number] = extent = found[origin]
            for chunk in target.columns[number].chunks(extent.first, extent.end):
                _carry(target.columns[number], source.path(origin, chunk), target.path(number, chunk))
    disk.remove_tree(side.root)
    return extents


def _carry(column: Column, source: Path, target: Path) -> None:
    """A writer seals in haste, so the side store's files are compressed again, harder."""
    if column.is_compressed:
        interrupts.allow()
        rows, present, is_sound = sealed.decode(column, source)
        data = sealed.encode(column, rows, present, hard=True)
        if is_sound and data.nbytes < source.stat().st_size:
            return generation.write(target, data)
    generation.link_or_copy(source, target)


def _side_store(new: Manifest, partition: int, placements: list[Placement]) -> Manifest:
    """It lies in the new generation, and so goes with it after a kill. A store needs one observation."""
    members: dict[str, list[object]] = {"obs": [["", {"type": "Box", "dtype": "uint8", "shape": []}]]}
    for number, field in enumerate(placement.field for placement in placements):
        space = {"type": "Box", "dtype": field.dtype.name, "shape": list(field.shape)}
        members.setdefault("obs" if field.group == "obs" else "extras", []).append([str(number), space])
    spaces = {group: {"type": "Dict", "members": own} for group, own in members.items()}
    schema, rows = Schema({"action": None, "reward": None, "extras": None} | spaces), new.layout.step_rows
    layout = Layout(schema, rows, [Geometry(rows, True), *(placement.geometry for placement in placements)])
    root, settings = (
        new.folder(partition) / JOURNAL / "recoding",
        replace(new.settings, capacity=None, writers=1),
    )
    side = Manifest(root, new.store_id, 0, settings, new.compression, layout)
    store.create(side, Randomness.seeded(0).entry())
    return side


def _fill(
    side: Manifest,
    reader: Reader,
    pairs: list[tuple[Placement, Placement]],
    partition: int,
    commit: Commit,
    size: int,
    advance: Callable[[], None],
) -> None:
    def values(was: Placement, now: Placement, group: str, ids: np.ndarray) -> np.ndarray:
        path = (group, *was.field.path[1:])
        if was.geometry.encoding and now.geometry.encoding:
            return reader.view.read(reader.frames, ids, path)
        return reader.view.read(
            reader.arrays, reader.plan((path if path[1:] else group,), ()), Rule(LOOKUP), ids
        )[0]

    writer = Writer(side.root, [0], Failure(side.root), to_add=True)
    try:
        writer.appender.state.has_warned = -1
        for numbers, steps in step_rows(Files(reader.view.manifest, partition), commit.live):
            for start in range(0, len(numbers), size):
                interrupts.allow()
                ids = numbers[start : start + size] + (partition << PARTITION_SHIFT)
                words, blank = steps[start : start + size, 0], np.zeros(len(ids), np.uint8)
                arrays = [blank, *(values(was, now, was.field.group, ids) for was, now in pairs), blank]
                arrays += [values(was, now, "next_obs", ids) for was, now in pairs if was.is_paired]
                flags, streams = (
                    (words & HAS_NEXT_OBS).astype(np.uint8),
                    words.astype(np.int64) >> STREAM_SHIFT,
                )
                writer.add_rows(Rows(tuple(arrays), flags, streams, None))
                advance()
    finally:
        writer.close()


def _write_steps(
    old: Manifest,
    new: Manifest,
    partition: int,
    commit: Commit,
    side: Files,
    moved: dict[FieldPath, Placement],
) -> Extent:
    """Steps that are not live refer to row 0 of a changed field, which keeps no file from being evicted."""
    source, target, extent = Files(old, partition), Files(new, partition), commit.extents[STEPS]
    column, sums, done = target.columns[STEPS], [np.zeros(0, np.uint32)], 0
    for chunk in column.chunks(extent.first, extent.end):
        before, rows = source.rows(STEPS, chunk).copy(), np.zeros((column.rows, *column.shape), np.uint32)
        if not has_sound_rows(source.columns[STEPS], before.reshape(-1).view(np.uint8), chunk, extent):
            raise damaged(source.path(STEPS, chunk), "fails its checksums")
        is_live = within(np.arange(column.rows) + chunk * column.rows, commit.live)
        added = side.take(STEPS, done + np.arange(np.count_nonzero(is_live)))
        rows[:, : REFERENCES // 4], done = before[:, : REFERENCES // 4], done + len(added)
        for was, now in zip(old.layout.framed, new.layout.framed, strict=True):
            if own := moved.get(now.field.path):
                rows[is_live, _words(now)] = added[:, _words(own)]
            else:
                rows[:, _words(now)] = before[:, _words(was)]
        data = rows.reshape(-1).view(np.uint8)
        generation.write(target.path(STEPS, chunk), data)
        sums.append(span_sums(column, data, extent.end - chunk * column.rows))
    first_sum = extent.first // column.rows * column.rows // column.span
    return Extent(extent.first, extent.end, extent.end, first_sum, np.concatenate(sums))


def _words(placement: Placement) -> slice:
    return slice(placement.reference // 4, (placement.reference + placement.reference_bytes) // 4)
