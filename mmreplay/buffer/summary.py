"""The table that a buffer shows in Jupyter. It reads no step, so it is quick whatever the store's size."""

import json

import numpy as np

from mmreplay.buffer.engine import Engine
from mmreplay.layout.leaves import Leaf, leaves_of
from mmreplay.system.markup import Html, counted, number, table, tag, visible

COLUMNS = ("dtype", "shape", "space")
_MOST_ROWS = 40


def summary_html(engine: Engine) -> str:
    fields = leaves_of(engine.manifest.layout)
    rows = [(leaf.name, *describe(leaf)) for leaf in fields[:_MOST_ROWS]]
    if len(fields) > _MOST_ROWS:
        rows.append((f"and {counted(len(fields) - _MOST_ROWS, 'more field')}", "", "", ""))
    facts: list[tuple[str, object]] = [("state", "closed")]
    if not engine.is_closed:
        facts = [("mode", engine.mode), ("steps", f"{engine.state().steps:,}"), *settings(engine)]
    title = tag("p", tag("b", "ReplayBuffer"), " at ", tag("code", engine.location))
    # Jupyter would otherwise typeset what lies between two dollar signs.
    literal = "tex2jax_ignore mathjax_ignore"
    return str(tag("div", title, table((), facts), table(("field", *COLUMNS), rows), class_=literal))


def settings(engine: Engine) -> list[tuple[str, object]]:
    capacity, writers = engine.manifest.settings.capacity, engine.manifest.settings.writers
    rows: list[tuple[str, object]] = [
        ("ever added", f"{engine.state().added:,}"),
        ("capacity", "unlimited" if capacity is None else f"{capacity:,}"),
    ]
    if writers > 1:
        rows.append(("writers", writers))
    info = list(engine.info().items())
    rows += [(f"info: {visible(key, 60)}", _json(value)) for key, value in info[:_MOST_ROWS]]
    if len(info) > _MOST_ROWS:
        rows.append(("info", f"and {counted(len(info) - _MOST_ROWS, 'more key')}"))
    return rows


def _json(value: object) -> Html:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=repr)
    return tag("code", visible(text, 300))


def describe(leaf: Leaf) -> tuple[str, str, str]:
    """A cell for each of `COLUMNS`."""
    if leaf.is_text:
        return "text", "scalar", f"Text, up to {counted(leaf.max_length, 'character')}"
    low, high = leaf.bounds()
    span = f"{number(float(np.min(low)))} to {number(float(np.max(high)))}"
    return leaf.dtype.name, "×".join(map(str, leaf.shape)) or "scalar", f"{type(leaf.space).__name__}, {span}"
