"""The parts of the report's page."""

import io
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from mmreplay.buffer import ReplayBuffer, engine_of, summary
from mmreplay.buffer.episodes import Episodes
from mmreplay.errors import GoneError
from mmreplay.layout.leaves import Leaf
from mmreplay.reporting import panels, pictures
from mmreplay.reporting.checks import TITLES, Check
from mmreplay.reporting.histograms import drawable
from mmreplay.reporting.reading import Variation, fetch, leaves, numeric
from mmreplay.schema.trees import look_up
from mmreplay.system.markup import Html, counted, image, number, table, tag
from mmreplay.system.optional import require
from mmreplay.training.moments import Statistics, statistics

_MOST_ELEMENTS = 32  # of a field, for each to get a row of statistics
_MOST_FIELDS = 3  # of an episode: so many strips, and so many panels of curves
_STRIP = 8


def body(buffer: ReplayBuffer, location: str, episodes: Episodes, found: dict[str, Check]) -> Html:
    rows = episodes.table()
    overview = [*panels.returns(buffer, rows), *panels.lengths(rows), *panels.priorities(buffer)]
    actions = panels.actions(buffer)
    if len(actions) == 1:
        overview, actions = [*overview, *actions], []
    warned = sum(not check["ok"] for check in found.values())
    parts = {
        "health": (f"Health: {counted(warned, 'warning') if warned else 'no warnings'}", [_health(found)]),
        "plots": ("Episodes and steps", [_plots(overview)]),
        "actions": ("Actions", [_plots(actions)] if actions else []),
        "examples": ("Example episodes", list(_examples(buffer, episodes, rows))),
        "fields": ("Fields", _fields(buffer)),
        "store": ("Store", [_card(table((), [*_endings(rows), *summary.settings(engine_of(buffer))]))]),
    }
    return tag(
        "main",
        tag("h1", Path(location).name),
        tag("p", "mmreplay report on ", tag("code", location), class_="quiet"),
        _tiles(rows),
        *(tag("section", tag("h2", title), *inner, id=key) for key, (title, inner) in parts.items() if inner),
    )


def _card(content: Html) -> Html:
    return tag("div", content, class_="card scroll")


def _judged(rows: dict[str, Any]) -> np.ndarray:
    """The rows of the complete episodes whose return is one finite number."""
    returns = rows["return"]
    if not isinstance(returns, np.ndarray) or returns.ndim != 1:
        return np.zeros(0, np.int64)
    return np.flatnonzero(rows["complete"] & drawable(returns))


def _tiles(rows: dict[str, Any]) -> Html:
    tiles = {"Steps": f"{rows['length'].sum():,}", "Episodes": f"{len(rows['id']):,}"}
    tiles["Complete episodes"] = f"{rows['complete'].sum():,}"
    if rows["complete"].any():
        tiles["Their mean length"] = number(rows["length"][rows["complete"]].mean())
    if len(judged := _judged(rows)):
        tiles["Their mean return"] = number((rows["return"][judged] / len(judged)).sum())
        tiles["Their best return"] = number(rows["return"][judged].max())
    cards = (tag("div", tag("dt", name), tag("dd", value), class_="card") for name, value in tiles.items())
    return tag("dl", *cards, class_="tiles")


def _endings(rows: dict[str, Any]) -> list[tuple[str, str]]:
    counts = zip(*np.unique(rows["ending"], return_counts=True), strict=True)
    return [("endings", ", ".join(f"{count:,} {ending}" for ending, count in counts) or "none")]


def _health(found: dict[str, Check]) -> Html:
    items = []
    for name, check in found.items():
        state = "ok" if check["ok"] else "warning"
        cells = tag("span", state, class_="badge"), tag("b", TITLES[name]), tag("p", check["message"])
        items.append(tag("li", *cells, class_=state, id=name))
    return tag("ul", *items, class_="card")


def _plots(parts: list[panels.Panel], inches: float = 3.3) -> Html:
    """An image for each panel, so that they flow with the window's width."""
    new_figure, images = require("matplotlib.figure", "plot").Figure, []
    # The browser sets the text, so a letter that matplotlib's font lacks does no harm.
    style = {"svg.fonttype": "none", "svg.hashsalt": "mmreplay"}
    with require("matplotlib.style", "plot").context(["default", style]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        for panel in parts:
            figure, file = new_figure((inches, 2.6), layout="constrained"), io.BytesIO()
            figure.get_layout_engine().set(w_pad=0.12, h_pad=0.1)
            panel.draw(figure.add_subplot())
            figure.savefig(file, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
            images.append(image(file.getvalue(), "svg+xml", panel.title))
    return tag("div", *images, class_="plots")


def _examples(buffer: ReplayBuffer, episodes: Episodes, rows: dict[str, Any]) -> Iterator[Html]:
    fields = numeric(buffer, "obs")
    if not fields or not len(episodes):
        return
    chosen = {"Longest": int(rows["length"].argmax())}
    if len(judged := _judged(rows)) and np.ptp(returns := rows["return"][judged]):
        chosen = {"Best": int(judged[returns.argmax()]), "Worst": int(judged[returns.argmin()])}
    for word, row in chosen.items():
        title = f"{word}: episode {rows['id'][row]}, {counted(rows['length'][row], 'step')}"
        title += f", {rows['ending'][row]}"
        title += "" if word == "Longest" else f", return {number(rows['return'][row])}"
        try:
            ids = episodes[row].ids
            strips = [_strip(buffer, leaf, ids) for leaf in [f for f in fields if f.is_image][:_MOST_FIELDS]]
        except GoneError:  # a writer evicted it meanwhile
            continue
        vectors = [leaf for leaf in fields if not leaf.is_image]
        shown = pictures.evenly(ids, panels.MOST_POINTS)
        batches = fetch(buffer, shown, vectors, "id", *(leaf.path for leaf in vectors))
        varies = Variation(vectors, batches).found
        vectors = sorted(vectors, key=lambda leaf: not varies[leaf.path].any())[:_MOST_FIELDS]
        wide = 5.0 if len(vectors) == 1 else 3.6
        curves = [_plots([panels.curves(buffer, leaf, ids) for leaf in vectors], wide)] if vectors else []
        yield tag("div", tag("h3", title), *strips, *curves, class_="card strips" if strips else "card")


def _strip(buffer: ReplayBuffer, leaf: Leaf, ids: np.ndarray) -> Html:
    figures = []
    for time, frame in zip(*pictures.pictures(buffer, leaf, pictures.evenly(ids, _STRIP)), strict=True):
        picture = image(pictures.encoded(frame[None], "PNG"), "png", f"{leaf.name} at t = {time}")
        figures.append(tag("figure", picture, tag("figcaption", f"t = {time:,}")))
    name = [tag("p", leaf.name, class_="quiet")] if len(leaf.path) > 1 else []
    return tag("div", *name, tag("div", *figures, class_="strip"))


def _fields(buffer: ReplayBuffer) -> list[Html]:
    fields = leaves(buffer)
    found = statistics(buffer, fields=[leaf.path for leaf in fields])
    rows: list[tuple[object, ...]] = []
    for leaf in fields:
        if leaf.is_text:
            rows.append((leaf.name, *summary.describe(leaf), *[""] * 5))
            continue
        figures = look_up(found, leaf.path)
        rows.append((leaf.name, *summary.describe(leaf), *_pooled(figures, slice(None))))
        for index in range(figures.mean.size) if 1 < figures.mean.size <= _MOST_ELEMENTS else ():
            name = tag("span", leaf.element(index).removeprefix(leaf.name), class_="element")
            rows.append((name, "", "", "", *_pooled(figures, slice(index, index + 1))))
    header = ("field", *summary.COLUMNS, "mean", "std", "min", "max", "not finite")
    remark = "Over the finite values of every step. A field's own row pools all its elements."
    return [_card(table(header, rows)), tag("p", remark, class_="quiet")]


def _pooled(figures: Statistics, part: slice) -> list[str]:
    count, non_finite = figures.count.ravel()[part], f"{figures.non_finite.ravel()[part].sum():,}"
    if not count.any():
        return [*[number(None)] * 4, non_finite]
    arrays = (figures.mean, figures.std, figures.min, figures.max)
    mean, std, low, high = (array.ravel()[part][count > 0] for array in arrays)
    unit = max(-low.min(), high.max()) or 1.0  # or the squares of huge values would overflow
    weights, mean, std = count[count > 0] / count.sum(), mean / unit, std / unit
    centre = mean[0] + weights @ (mean - mean[0])
    spread = np.sqrt(weights @ (std**2 + (mean - centre) ** 2))
    return [*map(number, (centre * unit, spread * unit, low.min(), high.max())), non_finite]
