"""A Ray dataset as a source: the cluster sorts the steps, and the caller stores them a piece at a time."""

import contextlib
import functools
import itertools
import json
import operator
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import ray
from gymnasium.spaces import Text

from mmreplay.buffer.values import convert
from mmreplay.errors import DatasetError, Error
from mmreplay.formats import reading, writing
from mmreplay.formats.source import Source, Steps, with_next_obs
from mmreplay.formats.tables.table_names import listing
from mmreplay.formats.writers.to_columns import columns
from mmreplay.ray.data.arrow import INFO, is_nested, joined, step_columns, to_arrow, to_numpy, to_rows
from mmreplay.ray.data.spaces import Wishes
from mmreplay.schema import trees
from mmreplay.schema.fields import GROUPS
from mmreplay.schema.trees import Batch
from mmreplay.system.drafts import drafting

_KEYS = ("episode", "t")
_FLAGS = ("terminated", "truncated", "is_last", "has_next_obs")
_DERIVED = ("id", "stream", "is_first")  # the new store works these out for itself


def write(dataset: Any, path: Path, wishes: Wishes, compression: str) -> dict[str, Any]:
    with drafting(path) as draft, _own_errors(path):
        steps = dataset.map_batches(_as_steps, batch_size=None, batch_format="pyarrow").materialize()
        if not steps.count():
            raise DatasetError("it holds no step")
        source = _source(steps.sort(list(_KEYS)).materialize(), wishes)
        return writing.write(source, draft, None, compression=compression)


@contextlib.contextmanager
def _own_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = getattr(error, "cause", error)  # Ray wraps what a task raises
        if isinstance(cause, DatasetError):
            raise DatasetError(f"cannot write the dataset to {path}: {cause}") from None
        if isinstance(cause, Error):
            raise cause from None
        raise


def _has_role(name: str) -> bool:
    """Any other column becomes an extra."""
    return name in (*_KEYS, *_FLAGS, INFO) or name.partition("/")[0] in (*GROUPS, "next_obs")


def _as_steps(table: Any) -> Iterator[Any]:
    """Runs in tasks. It gives a row for each step, in types that Ray can sort."""
    if not table.num_rows:
        return
    if missing := [name for name in (*_KEYS, *_FLAGS[:2]) if name not in table.column_names]:
        raise DatasetError(f"it lacks {listing(missing)}; its columns are {listing(table.column_names)}")
    is_episodic = is_nested(table["t"])
    derived = (*_DERIVED, "length") if is_episodic else _DERIVED
    names = [name for name in table.column_names if name not in derived]
    if is_episodic:
        lengths = [len(row) for row in to_rows("t", table["t"])]
        if not any(lengths):
            return
        values = {name: _unrolled(name, table[name], lengths) for name in names}
    else:
        values = {name: to_numpy(name, table[name]) for name in names}
    rows = (len(values["t"]),)
    for name in values.keys() & {*_KEYS, *_FLAGS}:
        if name == "episode" and values[name].dtype == object:  # any label will do
            continue
        if name == "episode" and values[name].dtype.kind == "f":
            raise DatasetError("episode must be integers or text: as floats, large ids run together")
        values[name] = convert(name, values[name], np.dtype(bool if name in _FLAGS else np.int64), rows)
    for name, array in values.items():
        is_text = array.dtype.kind in "OU" and all(isinstance(item, str) for item in array)
        if not is_text and array.dtype.kind not in "biuf":
            raise DatasetError(f"the column {name} must hold numbers or text, not {table[name].type}")
        if not _has_role(name) and f"extras/{name}" in values:
            raise DatasetError(f"it has both {name} and extras/{name}; rename or drop one")
    yield pa.table(
        {
            name if _has_role(name) else f"extras/{name}": to_arrow(name, array)
            for name, array in values.items()
        }
    )


def _unrolled(name: str, column: Any, lengths: list[int]) -> np.ndarray:
    """A single value stands for each step of its episode."""
    if not is_nested(column):
        return np.repeat(to_numpy(name, column), lengths)
    rows = [np.asarray(row) for row in to_rows(name, column)]
    for row, length in zip(rows, lengths, strict=True):
        if row.shape[:1] != (length,):
            raise DatasetError(f"an episode has {length} values of t, but {name} has shape {row.shape}")
    return joined(name, [row for row in rows if len(row)])


def _pieces(ordered: Any) -> Iterator[Batch]:
    """Blocks are mapped from Ray's object store one at a time. Its batch iterators may reorder them."""
    for bundle in ordered.iter_internal_ref_bundles():
        for reference in bundle.block_refs:
            if rows := len(table := ray.get(reference)):
                for part in reading.slices(rows, table.nbytes // rows):
                    piece = table.slice(part.start, part.stop - part.start)
                    yield {name: to_numpy(name, piece[name]) for name in piece.column_names}


def _text_space(ordered: Any, name: str) -> Any:
    def survey(table: Any) -> Batch:
        # An episode's final observation is only in next_obs.
        names = {name, f"next_{name}"}.intersection(table.column_names)
        texts = [text for column in names for text in table[column].to_pylist()]
        codes = json.dumps(sorted(map(ord, set("".join(texts)))))
        return {"longest": [max(map(len, texts), default=0)], "codes": [codes]}

    longest, codes = 1, set[int]()
    for row in ordered.map_batches(survey, batch_size=None, batch_format="pyarrow").iter_rows():
        longest, codes = max(longest, row["longest"]), codes.union(json.loads(row["codes"]))
    return Text(longest, min_length=0, charset="".join(map(chr, sorted(codes))) or " ")


def _source(ordered: Any, wishes: Wishes) -> Source:
    pieces = _pieces(ordered)
    first = next(pieces)
    spaces = wishes.spaces(first, functools.partial(_text_space, ordered))
    notes = list[str]()
    has_next_obs = any(name.partition("/")[0] == "next_obs" for name in first)
    optional = {"is_last", "has_next_obs", INFO}
    needed = {c.name for c in step_columns(spaces) if has_next_obs or c.path[0] != "next_obs"} - optional
    if missing := sorted(needed - first.keys()):
        raise DatasetError(f"the spaces need the columns {listing(missing)}, which it lacks")
    if unknown := sorted(first.keys() - needed - optional):
        raise DatasetError(f"the spaces have no place for the columns {listing(unknown)}")
    nest = {**spaces, "next_obs": spaces["obs"] if has_next_obs else None}
    steps = _in_episodes(_same_columns(first, pieces), nest, notes)
    if not has_next_obs:
        steps = with_next_obs(steps)
        notes.append("took next_obs from the following step; an episode's last is unknown")
    return Source(
        spaces["obs"],
        spaces["action"],
        spaces["reward"],
        steps,
        extras=spaces["extras"],
        frame_stack=wishes.frame_stack,
        info=wishes.info,
        notes=notes,
    )


def _same_columns(first: Batch, others: Iterator[Batch]) -> Iterator[Batch]:
    yield first
    for piece in others:
        if differing := sorted(piece.keys() ^ first.keys()):
            raise DatasetError(f"only some of its rows have {listing(differing)}")
        yield piece


def _nested(nest: Batch, piece: Batch) -> Batch:
    names = (column.name for column in columns(nest))
    return trees.map(lambda _: piece[next(names)], nest)


def _in_episodes(pieces: Iterator[Batch], nest: Batch, notes: list[str]) -> Iterator[Steps]:
    """A step continues the one before it only if that is the previous `t` of its episode."""
    held: Steps | None = None  # whether it is cut shows only in the next step
    latest: Batch = {}
    late_starts = 0
    for piece in pieces:
        flags = {name: piece[name] for name in _FLAGS if name in piece}
        flags.setdefault("is_last", piece["terminated"] | piece["truncated"])
        own = {"episode": piece["episode"], "t": piece["t"], "is_last": flags["is_last"]}
        # The first step of all gets an ended one before it.
        latest = latest or {"episode": own["episode"][:1], "t": own["t"][:1] - 1, "is_last": np.ones(1, bool)}
        before = {key: np.concatenate([latest[key], values[:-1]]) for key, values in own.items()}
        latest = {key: values[-1:].copy() for key, values in own.items()}
        is_same = own["episode"] == before["episode"]
        _check_order(own, before, is_same)
        follows = is_same & (own["t"] == before["t"] + 1)
        begins, is_after_cut = ~follows | before["is_last"], ~follows & ~before["is_last"]
        late_starts += int(np.count_nonzero(own["t"][begins]))
        values = {**_nested(nest, piece), **flags}
        for start, end in itertools.pairwise(
            sorted({0, len(begins), *np.flatnonzero(is_after_cut).tolist()})
        ):
            if held is not None:
                held.is_cut = bool(is_after_cut[start])
                yield held
            infos = {row: _info(piece, start + row) for row in np.flatnonzero(begins[start:end]).tolist()}
            held = Steps(
                **trees.map(operator.itemgetter(slice(start, end)), values),
                infos={row: info for row, info in infos.items() if info != {}},
            )
    if late_starts:
        notes.append(f"{late_starts:,} episodes lack their start, and say so in their info's has_start")
    if held is not None:
        yield held


def _check_order(own: Batch, before: Batch, is_same: np.ndarray) -> None:
    if (repeated := np.flatnonzero(is_same & (own["t"] == before["t"]))).size:
        episode, t = (own[key][repeated[0]] for key in _KEYS)
        raise DatasetError(
            f"episode {episode} has two steps with t {t}; give each source's episodes their own numbers"
        )
    if ((own["episode"] < before["episode"]) | (is_same & (own["t"] < before["t"]))).any():
        raise DatasetError("Ray gave its sorted steps back out of order")


def _info(piece: Batch, row: int) -> Any:
    """With the mark of a lost start, as `copy` sets it."""
    try:
        info = json.loads(piece[INFO][row]) if INFO in piece else {}
    except (TypeError, ValueError) as error:
        raise DatasetError(f"{INFO} of episode {piece['episode'][row]} is not JSON text: {error}") from None
    if piece["t"][row]:
        return {**(info if isinstance(info, dict) else {"info": info}), "has_start": False}
    return info
