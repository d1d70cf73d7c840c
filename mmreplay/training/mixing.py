"""`mix`: one batch from several sources."""

from collections.abc import Callable, Sequence
from fractions import Fraction
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from mmreplay.buffer import BufferView, engine_of
from mmreplay.errors import SchemaError
from mmreplay.schema import trees
from mmreplay.schema.arguments import real, whole
from mmreplay.schema.trees import Batch


def mix(
    sources: Sequence[BufferView | Callable[..., Batch]],
    batch_size: int,
    shares: Sequence[float] | None = None,
    **options: Any,
) -> Batch:
    """One batch from several buffers or samplers, in given shares. The key `source` has each row's index.

    Args:
        sources: Buffers, or functions of a count such as `buffer.sample_sequences`.
        batch_size: The rows of all sources together.
        shares: Non-negative numbers, by default equal. Counts are rounded at random, so they hold on average.
        options: Passed to each source. They cannot include `out`.

    Raises:
        SchemaError: The sources' batches differ in keys, shapes or kind of dtype.
    """
    if not isinstance(sources, Sequence) or not sources:
        raise SchemaError(f"sources must be a list of buffers or sampling functions, not {sources!r}")
    samplers = [source.sample if isinstance(source, BufferView) else source for source in sources]
    for number, sampler in enumerate(samplers):
        if not callable(sampler):
            raise SchemaError(f"source {number} must be a buffer or a sampling function, not {sampler!r}")
    if "out" in options:
        raise SchemaError("mix takes no out, since every source would fill the same arrays")
    due = rows_due(whole("batch_size", batch_size, 1), shares, len(samplers))
    # One random offset rounds them all: each count is its due on average, and never a whole row from it.
    offset = Fraction(_chance(sources, options.get("rng"))) if any(rows % 1 for rows in due) else 0
    counts = [int(end) - int(start) for start, end in pairwise(accumulate(due, initial=offset))]
    # A source without a row this time is still asked for one, so that dtypes and errors never vary.
    asked = [max(count, 1) for count in counts]
    batches = {number: samplers[number](asked[number], **options) for number, rows in enumerate(due) if rows}
    check_alike(batches, asked)
    # The sources take turns, so that the slices of a large batch have the same shares.
    turns = np.concatenate([(np.arange(count) + 0.5) / count for count in counts if count])
    order = np.argsort(turns, kind="stable")
    kept = (trees.take(batch, slice(counts[number])) for number, batch in batches.items())
    mixed = trees.map(lambda *parts: np.concatenate(parts)[order], *kept)
    return {**mixed, "source": np.repeat(np.arange(len(counts), dtype=np.int64), counts)[order]}


def rows_due(total: int, shares: Any, sources: int) -> list[Fraction]:
    """Each source's part of `total` rows, for the argument `shares`."""
    shares = [1] * sources if shares is None else shares
    if np.ndim(shares) != 1 or len(shares) != sources:
        raise SchemaError(f"shares must have a number for each of the {sources} sources, not {shares!r}")
    parts = [Fraction(real("a share", share, 0)) for share in shares]
    if not (whole_share := sum(parts)):
        raise SchemaError("shares must not all be 0")
    return [total * part / whole_share for part in parts]


def _chance(sources: Sequence[Any], rng: Any) -> float:
    """A uniform number from `rng`, or else from the first buffer's random state, so that a seed holds."""
    owners = (getattr(source, "__self__", source) for source in sources)
    buffer = next((owner for owner in owners if isinstance(owner, BufferView)), None)
    if not isinstance(rng, np.random.Generator):
        rng = np.random.default_rng(None if buffer is None else engine_of(buffer).next_seed())
    return float(rng.random())


def check_alike(batches: dict[int, Batch], counts: list[int]) -> None:
    """Raises unless the sources' batches, of so many rows, can be joined."""
    first = min(batches)
    model = dict(trees.items(batches[first]))
    for number, batch in batches.items():
        arrays = dict(trees.items(batch))
        for path in {**model, **arrays}:
            name = trees.name(path)
            if path not in model or path not in arrays:
                raise SchemaError(
                    f"only one of the sources {first} and {number} has {name}; "
                    "name what they have in common with fields="
                )
            a, b = model[path], arrays[path]
            if b.shape[:1] != (counts[number],):
                raise SchemaError(f"source {number} gave {name} of shape {b.shape} for {counts[number]} rows")
            # Within a kind, the wider dtype holds the other's values exactly.
            if a.shape[1:] != b.shape[1:] or a.dtype.kind != b.dtype.kind:
                raise SchemaError(
                    f"{name} is {a.dtype} of shape {a.shape[1:]} in source {first}, "
                    f"but {b.dtype} of shape {b.shape[1:]} in source {number}"
                )
