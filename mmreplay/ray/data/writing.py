"""A Ray dataset as a source: the cluster sorts the steps, and the caller stores them a piece at a time."""

import contextlib
import functools
import itertools
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import ray.data

from mmreplay.buffer import ReplayBuffer
from mmreplay.buffer.values import convert
from mmreplay.errors import DatasetError, Error, SchemaError
from mmreplay.formats import reading, writing
from mmreplay.formats.columns import FLAGS, filled, step_columns
from mmreplay.formats.sorted_steps import as_steps, with_edges, without_start
from mmreplay.formats.source import Source, Steps, with_next_obs
from mmreplay.formats.tables.table_names import listing
from mmreplay.layout import choices
from mmreplay.layout.choices import Compression
from mmreplay.ray.data.arrow import INFO, is_nested, joined, to_arrow, to_numpy, to_rows
from mmreplay.ray.data.spaces import Wishes
from mmreplay.schema import arguments, trees
from mmreplay.schema.fields import GROUPS
from mmreplay.schema.trees import Batch
from mmreplay.system.drafts import drafting
from mmreplay.system.markup import worded

_KEYS = ("episode", "t")
_DERIVED = ("id", "stream", "is_first")  # the new store works these out for itself


def write_dataset(
    dataset: Any,
    path: str | os.PathLike[str],
    *,
    like: str | os.PathLike[str] | ReplayBuffer | None = None,
    observation_space: Any = None,
    action_space: Any = None,
    reward_space: Any = None,
    extras: Mapping[str, Any] | None = None,
    frame_stack: int | None = None,
    compression: Compression = "auto",
) -> dict[str, Any]:
    """Writes a dataset of steps or episodes, in any order, as a new store on this machine.

    Args:
        dataset: It needs `episode`, `t`, `obs`, `terminated` and `truncated`. New columns become extras.
        like: A store that gives its `info`, its `frame_stack` and the spaces that are not given. Any space
            that is still unknown follows from the columns.
        observation_space, action_space, reward_space, extras, compression: As in `mmreplay.create`.

    Returns:
        The `steps` and `episodes` that it wrote, and `notes`.

    Raises:
        DatasetError: A step comes twice, a value is missing, or the columns do not match the spaces.
        SchemaError: A value does not fit its dtype or shape.
        StoreExistsError: `path` exists.
    """
    if not isinstance(dataset, ray.data.Dataset):
        raise SchemaError(f"dataset must be a ray.data.Dataset, not {type(dataset).__name__}")
    choices.checked(compression)
    given = {"obs": observation_space, "action": action_space, "reward": reward_space, "extras": extras}
    path, wishes = arguments.local_path(path), Wishes(like, given, frame_stack)
    with drafting(path) as draft, _own_errors(path):
        steps = dataset.map_batches(_as_step_rows, batch_size=None, batch_format="pyarrow").materialize()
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
    return name in (*_KEYS, *FLAGS, INFO) or name.partition("/")[0] in (*GROUPS, "next_obs")


def _as_step_rows(table: Any) -> Iterator[Any]:
    """Runs in tasks. It gives a row for each step, in types that Ray can sort."""
    if not table.num_rows:
        return
    if missing := [name for name in (*_KEYS, "terminated", "truncated") if name not in table.column_names]:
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
    for name in values.keys() & {*_KEYS, *FLAGS}:
        if name == "episode" and values[name].dtype == object:  # any label will do
            continue
        if name == "episode" and values[name].dtype.kind == "f":
            raise DatasetError("episode must be integers or text: as floats, large ids run together")
        values[name] = convert(name, values[name], np.dtype(bool if name in FLAGS else np.int64), rows)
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
    return reading.text_space(longest, map(chr, codes))


def _source(ordered: Any, wishes: Wishes) -> Source:
    pieces = _pieces(ordered)
    first = next(pieces)
    spaces = wishes.spaces(first, functools.partial(_text_space, ordered))
    notes = list[str]()
    has_next_obs = any(name.partition("/")[0] == "next_obs" for name in first)
    nest = {**spaces, "next_obs": spaces["obs"] if has_next_obs else None}
    optional = {"is_last", "has_next_obs", INFO}
    needed = {column.name for column in step_columns(nest)} - optional
    if missing := sorted(needed - first.keys()):
        raise DatasetError(f"the spaces need the columns {listing(missing)}, which it lacks")
    if unknown := sorted(first.keys() - needed - optional):
        raise DatasetError(f"the spaces have no place for the columns {listing(unknown)}")
    steps = _in_episodes(_batches(first, pieces, nest), notes)
    if not has_next_obs:
        steps = with_next_obs(steps)
        notes.append("took next_obs from the following step; an episode's last is unknown")
    obs, action, reward, extras = spaces.values()
    return Source(obs, action, reward, steps, extras, 0, wishes.frame_stack, wishes.info, notes)


def _batches(first: Batch, others: Iterator[Batch], nest: Batch) -> Iterator[Batch]:
    """Adds the fields to the columns, nested as their spaces are."""
    for piece in itertools.chain([first], others):
        if differing := sorted(piece.keys() ^ first.keys()):
            raise DatasetError(f"only some of its rows have {listing(differing)}")
        values = {path: piece[trees.name(path)] for path, _ in trees.items(nest)}
        yield {"is_last": piece["terminated"] | piece["truncated"], **piece, **filled(nest, values)}


def _in_episodes(batches: Iterator[Batch], notes: list[str]) -> Iterator[Steps]:
    late_starts = 0
    for batch, _ in with_edges(batches):
        starts = np.flatnonzero(batch["is_start"])
        late_starts += int(np.count_nonzero(batch["t"][starts]))
        yield from as_steps(batch, {row: _info(batch, row) for row in starts.tolist()})
    if late_starts:
        notes.append(
            worded(
                late_starts, "{} [episode lacks its|episodes lack their] start, as the info's has_start says"
            )
        )


def _info(batch: Batch, row: int) -> Any:
    try:
        info = json.loads(batch[INFO][row]) if INFO in batch else {}
    except (TypeError, ValueError) as error:
        raise DatasetError(f"{INFO} of episode {batch['episode'][row]} is not JSON text: {error}") from None
    return without_start(info) if batch["t"][row] else info
