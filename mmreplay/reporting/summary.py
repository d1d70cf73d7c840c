"""The table that a buffer shows in Jupyter. It reads no step, so it is quick whatever the store's size."""

import json

import numpy as np

from mmreplay.buffer import ReplayBuffer, engine_of
from mmreplay.reporting.leaves import Leaf, leaves
from mmreplay.reporting.markup import Html, counted, number, table, tag, visible

_MOST_ROWS = 40


def summary_html(buffer: ReplayBuffer) -> str:
    fields = leaves(buffer)
    rows = [(leaf.name, *describe(leaf)) for leaf in fields[:_MOST_ROWS]]
    if len(fields) > _MOST_ROWS:
        rows.append((f"and {counted(len(fields) - _MOST_ROWS, 'more field')}", "", "", ""))
    facts: list[tuple[str, object]] = [("state", "closed")]
    if not engine_of(buffer).is_closed:
        facts = [("mode", buffer.mode), ("steps", f"{len(buffer):,}"), *settings(buffer)]
    title = tag("p", tag("b", "ReplayBuffer"), " at ", tag("code", buffer.path))
    # Jupyter would otherwise typeset what lies between two dollar signs.
    literal = "tex2jax_ignore mathjax_ignore"
    return str(tag("div", title, table((), facts), table(("field", *COLUMNS), rows), class_=literal))


def settings(buffer: ReplayBuffer) -> list[tuple[str, object]]:
    rows: list[tuple[str, object]] = [
        ("ever added", f"{buffer.total_added:,}"),
        ("capacity", "unlimited" if buffer.capacity is None else f"{buffer.capacity:,}"),
    ]
    if buffer.writers > 1:
        rows.append(("writers", buffer.writers))
    info = list(buffer.info.items())
    rows += [(f"info: {visible(key, 60)}", _json(value)) for key, value in info[:_MOST_ROWS]]
    if len(info) > _MOST_ROWS:
        rows.append(("info", f"and {counted(len(info) - _MOST_ROWS, 'more key')}"))
    return rows


def _json(value: object) -> Html:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=repr)
    return tag("code", visible(text, 300))


COLUMNS = ("dtype", "shape", "space")


def describe(leaf: Leaf) -> tuple[str, str, str]:
    """A cell for each of `COLUMNS`."""
    if leaf.is_text:
        return "text", "scalar", f"Text, up to {counted(leaf.max_length, 'character')}"
    low, high = leaf.bounds()
    span = f"{number(float(np.min(low)))} to {number(float(np.max(high)))}"
    return leaf.dtype.name, "×".join(map(str, leaf.shape)) or "scalar", f"{type(leaf.space).__name__}, {span}"
