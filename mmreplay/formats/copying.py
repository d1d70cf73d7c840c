"""`copy`: merges, filters and splits stores by episode."""

import contextlib
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from mmreplay.buffer import BufferView, opening
from mmreplay.errors import NotEnoughData, SchemaError
from mmreplay.formats.choice import Choice
from mmreplay.formats.merging import Merge
from mmreplay.formats.reading import option
from mmreplay.formats.source import Source, Steps
from mmreplay.formats.stored import Store, Stored, reopened
from mmreplay.formats.writing import Progress, write
from mmreplay.layout import choices
from mmreplay.layout.choices import Compression
from mmreplay.schema import arguments
from mmreplay.system.drafts import drafting
from mmreplay.system.markup import worded

_Path = str | os.PathLike[str]


def copy(
    sources: Store | Iterable[Store],
    dest: _Path,
    *,
    episodes: Iterable[int] | None = None,
    drop: str | Iterable[str] | None = None,
    rename: Mapping[str, str] | None = None,
    min_return: float | None = None,
    max_return: float | None = None,
    min_length: int | None = None,
    max_length: int | None = None,
    top: float | None = None,
    validation: _Path | None = None,
    validation_fraction: float | None = None,
    seed: int = 0,
    compression: Compression | None = None,
    progress: Progress = None,
) -> dict[str, Any]:
    """Merges, filters and splits stores by episode. A new store appears whole or not at all.

    Args:
        sources: Paths, buffers or views, one or several. Their declared spaces must agree.
        episodes: Keep only the episodes with these ids. It takes one source.
        drop: Fields to leave out, such as "obs/wrist". They are not read.
        rename: New names for fields, by their old ones.
        min_return, max_return, min_length, max_length: Keep the episodes within these bounds.
        top: Of the rest, keep this fraction with the highest returns. Like the bounds on returns and
            `max_length`, it leaves out episodes that lack their start or end.
        validation: A second new store, which gets `validation_fraction` of the episodes, by default 0.1.
        seed: Decides that split.
        compression: As for `create`. By default fields keep their codecs, and nothing is encoded again.
        progress: Is called with the steps done and their total.

    Returns:
        The `steps` and `episodes` of `dest`, those of `validation`, and `notes`.

    Raises:
        SchemaError: The sources cannot be merged, or lack an episode or field that is named.
        NotEnoughData: No episode is left to copy.
        DatasetError: A writer took steps away before they were read.
        CorruptError: A file fails its checksums.
        StoreExistsError: A destination exists.
    """
    given = [sources] if isinstance(sources, str | os.PathLike | BufferView) else list(sources)
    if not given:
        raise SchemaError("sources must name at least one store")
    choice = Choice(episodes, drop, rename)
    if episodes is not None and len(given) > 1:
        raise SchemaError(f"{option('episodes')} takes one source, since each numbers its own episodes")
    dests = _destinations(dest, validation, validation_fraction)
    fraction = 0.1 if validation_fraction is None else _fraction("validation_fraction", validation_fraction)
    seed = arguments.whole("seed", seed, 0, (1 << 128) - 1)
    if compression is not None:
        choices.checked(compression)
    with contextlib.ExitStack() as stack:
        buffers = [stack.enter_context(reopened(store)) for store in given]
        drafts = [stack.enter_context(drafting(path)) for path in dests]
        stores = [Stored(buffer, choice) for buffer in buffers]
        choice.check_names()
        merge = Merge(stores)
        is_kept = _by_length(stores, min_length, max_length)
        by_return, remarks = (min_return, max_return, top) != (None, None, None), []
        if by_return or max_length is not None:
            # A fragment's return and length are not its episode's, and would often look better.
            is_whole = np.concatenate([stored.is_whole() for stored in stores])
            is_kept &= is_whole
            if count := np.count_nonzero(~is_whole):
                remarks.append(
                    worded(
                        count,
                        "{} [episode lacks its|episodes lack their] start or end, which the filters need",
                    )
                )
        if by_return:
            is_kept = _by_return(stores, is_kept, min_return, max_return, top)
        if not is_kept.any():
            text = "[the only episode is not|none of the sources' {} episodes is] left to copy"
            raise NotEnoughData("; ".join([worded(len(is_kept), text), *remarks]))
        shares = [is_kept] if validation is None else _split(is_kept, fraction, seed)
        notes = _notes(stores, is_kept) + remarks + merge.notes
        parts = [_chosen(stores, share) for share in shares]
        done, total, counts = 0, sum(len(stored) for part in parts for stored in part), []

        def advance(steps: int, _: int) -> None:
            if progress:
                progress(done + steps, total)

        for part, draft in zip(parts, drafts, strict=True):
            counts.append(_write(part, draft, merge, compression, advance))
            done += counts[-1]["steps"]
    return {**counts[0], "validation": None if validation is None else counts[1], "notes": notes}


def _destinations(dest: _Path, validation: _Path | None, fraction: float | None) -> list[Path]:
    if validation is None:
        if fraction is not None:
            raise SchemaError("validation_fraction needs `validation`, the path of a second store")
        return [Path(dest)]
    first, second = (arguments.local_path(path).resolve() for path in (dest, validation))
    if first.is_relative_to(second) or second.is_relative_to(first):
        raise SchemaError(f"the validation store {validation} must lie apart from {dest}")
    return [first, second]


def _fraction(name: str, value: Any, *, may_be_all: bool = False) -> float:
    fraction = arguments.real(name, value, 0, 1)
    if fraction == 0 or (fraction == 1 and not may_be_all):
        raise SchemaError(f"{name} must be above 0{'' if may_be_all else ' and below 1'}, not {value}")
    return fraction


def _column(stores: list[Stored], key: str) -> np.ndarray:
    return np.concatenate([stored.table[key] for stored in stores])


def _by_length(stores: list[Stored], least: int | None, most: int | None) -> np.ndarray:
    lengths = _column(stores, "length")
    is_kept = lengths >= (0 if least is None else arguments.whole("min_length", least, 0))
    return is_kept if most is None else is_kept & (lengths <= arguments.whole("max_length", most, 0))


def _by_return(
    stores: list[Stored], is_kept: np.ndarray, least: float | None, most: float | None, top: float | None
) -> np.ndarray:
    for stored in stores:  # as they are, since the rewards may be dropped from the copy
        space = stored.buffer.reward_space
        if space is None or space.shape is None or math.prod(space.shape) != 1:
            has = "no rewards" if space is None else "several rewards a step"
            raise SchemaError(f"cannot choose episodes by their return: {stored.buffer.path} has {has}")
    returns = np.concatenate([stored.table["return"].ravel() for stored in stores])
    if least is not None:
        is_kept = is_kept & (returns >= arguments.real("min_return", least, -math.inf))
    if most is not None:
        is_kept = is_kept & (returns <= arguments.real("max_return", most, -math.inf))
    if top is None:
        return is_kept
    rows = np.flatnonzero(is_kept)
    # In floats, 0.07 of 100 is a little more than 7.
    count = math.ceil(_fraction("top", top, may_be_all=True) * len(rows) * (1 - 1e-12))
    return np.isin(np.arange(len(is_kept)), rows[np.argsort(-returns[rows], kind="stable")[:count]])


def _split(is_kept: np.ndarray, fraction: float, seed: int) -> list[np.ndarray]:
    """By rank, unlike `BufferView.split`: the share is exact after any filter, and ids repeat across sources.

    A seed must keep its split from release to release, or held-out episodes would be trained on.
    """
    rows = np.flatnonzero(is_kept)
    if len(rows) < 2:
        raise NotEnoughData("one episode cannot be split into training and validation")
    count = min(max(1, round(fraction * len(rows))), len(rows) - 1)
    order = np.argsort(np.random.PCG64(seed).random_raw(len(rows)))  # numpy keeps raw streams the same
    is_held_out = np.isin(np.arange(len(is_kept)), rows[order[:count]])
    return [is_kept & ~is_held_out, is_held_out]


def _chosen(stores: list[Stored], is_chosen: np.ndarray) -> list[Stored]:
    flags = np.split(is_chosen, np.cumsum([len(stored.table["id"]) for stored in stores])[:-1])
    return [stored.only(flag) for stored, flag in zip(stores, flags, strict=True)]


def _notes(stores: list[Stored], is_kept: np.ndarray) -> list[str]:
    first = stores[0]
    runs = np.concatenate([stored.runs for stored in _chosen(stores, is_kept)])
    first.note((~is_kept).sum(), f"left out {{}} of {len(is_kept):,} episodes")
    first.note(
        (_column(stores, "ending")[is_kept] == "open").sum(),
        "cut {} [episode that was|episodes that were] still open",
    )
    first.note(
        np.count_nonzero(runs["t"]),
        "{} [episode lacks its|episodes lack their] start, as the info's has_start says",
    )
    if any(stored.buffer.alpha != first.buffer.alpha for stored in stores):
        first.notes.append(f"the sources differ in alpha; the first one's, {first.buffer.alpha:g}, is kept")
    return first.notes


def _write(
    stores: list[Stored], draft: Path, merge: Merge, compression: Compression | None, progress: Progress
) -> dict[str, int]:
    priorities: list[tuple[int, np.ndarray]] = []

    def steps() -> Iterator[Steps]:
        first_id = 0
        for number, stored in enumerate(stores):
            # Before the steps, since a writer may evict those that have been read.
            if stored.engine.has_priorities():
                start = first_id
                for values in stored.priorities():
                    priorities.append((start, values))
                    start += len(values)
            yield from stored.steps(merge.translation(number, stored))
            first_id += len(stored)

    first = stores[0].buffer
    obs, action, reward, extras = merge.spaces.values()
    total = sum(map(len, stores))
    source = Source(obs, action, reward, steps(), extras, total, stores[0].frame_stack, merge.info)
    source.codecs = merge.codecs()
    report = write(source, draft, progress, compression=compression, alpha=first.alpha)
    if priorities:
        with opening.open(draft, "a") as buffer:
            for start, values in priorities:
                buffer.update_priorities(np.arange(start, start + len(values)), values)
    return {"steps": report["steps"], "episodes": report["episodes"]}
