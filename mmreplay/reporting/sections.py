"""The parts of the report's page."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from mmreplay.buffer import BufferView, ReplayBuffer, engine_of, summary
from mmreplay.layout.leaves import Leaf
from mmreplay.reporting import panels, pictures, svg
from mmreplay.reporting.checks import TITLES, Check
from mmreplay.reporting.listing import Listing, judged
from mmreplay.reporting.reading import (
    Piece,
    Variation,
    fetch,
    leaves,
    live_ids,
    numeric,
    priorities_vary,
    rate,
    short_name,
)
from mmreplay.schema import trees
from mmreplay.system.markup import Html, counted, number, table, tag
from mmreplay.training.moments import Moments, Statistics, pooled

_MOST_ELEMENTS = 64  # of a field, for each to get a row of statistics
_MOST_KEPT = 1 << 25  # bytes of actions, which then need not be read again
_MOST_FIELDS = 3  # of an episode that are drawn as curves


class Survey:
    """The fields' statistics and the actions' ranges, from the pieces that the checks read."""

    def __init__(self, buffer: BufferView) -> None:
        self.moments = {leaf.path: Moments(leaf.shape) for leaf in numeric(buffer) if not leaf.is_image}
        self.actions = panels.ActionRanges(buffer, _MOST_KEPT)

    def watch(self, piece: Piece, fields: list[Leaf]) -> None:
        for leaf in fields:
            if leaf.path in self.moments:
                self.moments[leaf.path].add(piece.columns(leaf).T)
            if leaf.path in self.actions.extents:
                self.actions.add(leaf, piece.columns(leaf))


def body(
    buffer: BufferView, location: str, listing: Listing, survey: Survey, found: dict[str, Check]
) -> Html:
    """A plot is left out where it would show one value, or none."""
    rows, engine = listing.rows, engine_of(buffer)
    constant = found["constant_fields"]["fields"]
    returns_vary = any((values != values[:1]).any() for values in trees.leaves(rows["return"]))
    overview = panels.returns(buffer, rows) if returns_vary and numeric(buffer, "reward") else []
    overview += panels.lengths(rows) if len(set(rows["length"])) > 1 else []
    overview += panels.priorities(buffer) if priorities_vary(buffer) else []
    actions_vary = any(leaf.name not in constant for leaf in numeric(buffer, "action"))
    actions = panels.actions(buffer, survey.actions, constants=False) if actions_vary else []
    if len(actions) == 1:
        overview, actions = [*overview, *actions], []
    warned = sum(not check["ok"] for check in found.values())
    parts = {
        "health": (f"Health: {counted(warned, 'warning') if warned else 'no warnings'}", [_health(found)]),
        "episodes": ("Episodes", listing.of_episodes(found)),
        "tasks": ("Tasks", listing.of_tasks()),
        "plots": ("Plots", _plots(overview, 320, class_="card")),
        "examples": ("Example episodes", list(_examples(buffer, listing))),
        "actions": ("Actions", _plots(actions, 240, class_="card")),
        "fields": ("Fields", _fields(buffer, survey)),
        "store": ("Store", [_card(table((), [*_endings(rows), *summary.settings(engine)]))]),
    }
    parts = {key: section for key, section in parts.items() if section[1]}
    part = "" if isinstance(buffer, ReplayBuffer) else f", a selection of its {engine.state().steps:,} steps"
    return tag(
        "main",
        tag("h1", Path(location).name),
        tag("p", "mmreplay report on ", tag("code", location), part, class_="quiet"),
        _tiles(rows, rate(buffer), bool(listing.notable)),
        tag("nav", *(tag("a", title.partition(":")[0], href=f"#{key}") for key, (title, _) in parts.items())),
        *(tag("section", tag("h2", title), *inner, id=key) for key, (title, inner) in parts.items()),
    )


def _card(content: Html) -> Html:
    return tag("div", content, class_="card scroll")


def _tiles(rows: dict[str, Any], fps: float | None, returns_vary: bool) -> Html:
    steps, complete = rows["length"].sum(), rows["complete"]
    tiles = {"Steps": f"{steps:,}", "Episodes": f"{len(complete):,}"}
    if fps:
        unit, size = ("h", 3600) if steps / fps >= 7200 else ("min", 60) if steps / fps >= 120 else ("s", 1)
        tiles[f"Time, at {fps:g} a second"] = f"{steps / fps / size:,.1f} {unit}"
    if not complete.all():
        tiles["Complete episodes"] = f"{complete.sum():,}"
    mean = "Mean" if complete.all() else "Their mean"
    if complete.any():
        tiles[f"{mean} length"] = number(rows["length"][complete].mean())
    if len(finite := judged(rows)):
        tiles[f"{mean} return"] = number((rows["return"][finite] / len(finite)).sum())
    if returns_vary:
        tiles["Best return"] = number(rows["return"][finite].max())
    cards = (tag("div", tag("dt", name), tag("dd", value), class_="card") for name, value in tiles.items())
    return tag("dl", *cards, class_="tiles")


def _endings(rows: dict[str, Any]) -> list[tuple[str, str]]:
    counts = zip(*np.unique(rows["ending"], return_counts=True), strict=True)
    return [("endings", ", ".join(f"{count:,} {ending}" for ending, count in counts) or "none")]


def _health(found: dict[str, Check]) -> Html:
    """The checks that pass share one line, so that the warnings are what one sees."""
    items = []
    for name, check in found.items():
        if not check["ok"]:
            words = tag("div", tag("p", check["message"]), *(tag("code", line) for line in check["commands"]))
            cells = tag("span", "warning", class_="badge"), tag("b", TITLES[name]), words
            items.append(tag("li", *cells, class_="warning", id=name))
    if passed := [check["message"] for check in found.values() if check["ok"]]:
        cells = (
            tag("span", "ok", class_="badge"),
            tag("b", counted(len(passed), "check")),
            tag("div", *(tag("span", f"{words} ") for words in passed)),
        )
        items.append(tag("li", *cells, class_="ok"))
    return tag("ul", *items, class_="card")


def _plots(parts: list[panels.Panel], pixels: int, **attributes: object) -> list[Html]:
    figures = [svg.draw(panel, pixels, **attributes) for panel in parts]
    return [tag("div", *figures, class_="plots")] if figures else []


def _examples(buffer: BufferView, listing: Listing) -> Iterator[Html]:
    """The curves of the best and the worst episode, or else of one of the usual length."""
    rows, fields = listing.rows, [leaf for leaf in numeric(buffer, "obs") if not leaf.is_image]
    actions = [leaf for leaf in numeric(buffer, "action") if leaf.dtype.kind == "f"][:1]
    if not len(rows["id"]) or not fields + actions:
        return
    usual = int(np.argsort(rows["length"])[len(rows["id"]) // 2])
    for row, word in (listing.notable or {usual: "typical"}).items():
        title = f"{word.title()}: episode {rows['id'][row]}, {counted(rows['length'][row], 'step')}"
        title += f", {rows['ending'][row]}"
        title += f", return {number(rows['return'][row])}" if listing.notable else ""
        if not len(ids := live_ids(listing.episodes[row])):
            continue
        shown = pictures.evenly(ids, panels.MOST_POINTS)
        varies = Variation(fields, fetch(buffer, shown, fields, "id", *(leaf.path for leaf in fields))).found
        chosen = sorted(fields, key=lambda leaf: not varies[leaf.path].any())[:_MOST_FIELDS] + actions
        curves = _plots([panels.curves(buffer, leaf, ids) for leaf in chosen], 500)
        yield tag("div", tag("h3", title), *curves, class_="card")


def _fields(buffer: BufferView, survey: Survey) -> list[Html]:
    codecs = {
        each.field.path: each.geometry.compression for each in engine_of(buffer).manifest.layout.placements
    }
    rows: list[tuple[object, ...]] = []
    for leaf in leaves(buffer):
        if leaf.path not in survey.moments:
            rows.append((leaf.name, *summary.describe(leaf), _codec(codecs[leaf.path]), *[""] * 4))
            continue
        figures = survey.moments[leaf.path].result()
        rows.append((leaf.name, *summary.describe(leaf), "", *_cells(figures, slice(None))))
        for index in range(figures.mean.size) if 1 < figures.mean.size <= _MOST_ELEMENTS else ():
            name = tag("span", short_name(leaf, index), class_="element")
            rows.append((name, *[""] * 4, *_cells(figures, slice(index, index + 1))))
    header = (
        "field",
        *summary.COLUMNS,
        "stored as" * any(row[4] for row in rows),
        "mean",
        "std",
        "min",
        "max",
    )
    remark = "Over the finite values of every step. A field's own row pools all its numbers."
    return [tag("p", remark, class_="quiet"), _card(table(header, rows))]


def _codec(name: str) -> object:
    return tag("b", f"{name}, lossy") if name.startswith("jpeg") else "" if name == "none" else name


def _cells(figures: Statistics, part: slice) -> list[str]:
    count = figures.count.ravel()[part]
    if not count.any():
        return [number(None)] * 4
    arrays = (figures.mean, figures.std, figures.min, figures.max, figures.count)
    return [number(own.item()) for own in pooled((0,), *(a.ravel()[part][count > 0] for a in arrays))[:4]]
