"""What each plot shows, as numbers. `figures` draws a panel with matplotlib, and `svg` for the report."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from mmreplay.buffer import BufferView
from mmreplay.layout.leaves import Leaf
from mmreplay.layout.rows import STEP_MASK
from mmreplay.reporting.histograms import Extent, Histogram, drawable
from mmreplay.reporting.pictures import evenly
from mmreplay.reporting.reading import (
    Variation,
    as_columns,
    fetch,
    live_priorities,
    numeric,
    scan,
    short_name,
)
from mmreplay.schema.fields import FieldPath
from mmreplay.schema.trees import look_up
from mmreplay.system.markup import counted

MOST_PANELS = 24
MOST_POINTS = 2000
BLUE, DARK, GREY, ORANGE = "#4c86c6", "#173f6b", "#667085", "#d9822b"
_CURVE_COLOURS = BLUE, ORANGE, "#3a9a5c", "#d1495b", "#8e6bbf", "#8c5e48", "#2ab0bf", DARK


@dataclass(frozen=True)
class Bars:
    histogram: Histogram
    x_label: str
    y_label: str
    bounds: tuple[float, ...] = ()

    def sides(self) -> tuple[np.ndarray, np.ndarray]:
        """The bars of single values stand apart."""
        edges = self.histogram.edges
        gaps = np.diff(edges) * (0.1 if self.histogram.style == "values" else 0)
        return edges[:-1] + gaps, edges[1:] - gaps

    def limits(self) -> tuple[float, float]:
        edges = self.histogram.edges
        margin = (edges[1] - edges[0]) / 2 if self.histogram.style == "values" else 0
        return edges[0] - margin, edges[-1] + margin

    def values(self) -> np.ndarray:
        """Some of those that the bars stand for, as ticks."""
        edges = self.histogram.edges
        return (edges[:-1] + np.diff(edges) / 2)[:: -((1 - len(edges)) // (10 if edges[-1] < 1000 else 4))]

    def rare(self) -> np.ndarray:
        """Which bars get a dot, since they are too low to see and outliers are what one looks for."""
        counts = self.histogram.counts
        return np.asarray((counts > 0) & (counts < counts.max() / 100))

    def crossed(self) -> list[float]:
        """The bounds that have values on both sides."""
        edges = self.histogram.edges
        width = edges[1] - edges[0]
        margin = 0.5 if self.histogram.style == "values" and width == 1 else 0
        places = (bound + side * margin for bound, side in zip(self.bounds, (-1, 1), strict=False))
        return [place for place in places if edges[0] + width / 4 < place < edges[-1] - width / 4]


@dataclass(frozen=True)
class Series:
    kind: str  # "dots", "line", or "band", whose `y` has a row for each of its two edges
    x: np.ndarray
    y: np.ndarray  # NaN leaves a gap
    colour: str
    label: str


@dataclass(frozen=True)
class Curves:
    series: list[Series]
    x_label: str
    y_label: str = ""
    is_cumulative: bool = False  # x counts up from 0


@dataclass(frozen=True)
class Panel:
    title: str
    content: Bars | Curves | str  # or the reason why there is none
    remark: str = ""


def _elements(
    fields: list[Leaf], varies: dict[FieldPath, np.ndarray], most: int = MOST_PANELS, constants: bool = True
) -> tuple[list[tuple[Leaf, int]], str]:
    """The numbers to show, those that vary first, and a remark if they are not all."""
    total = sum(math.prod(leaf.shape) for leaf in fields)
    chosen = [
        (leaf, index)
        for wanted in (True, False)
        for leaf in fields
        for index in np.flatnonzero(varies[leaf.path] == wanted)[:most].tolist()
    ]
    count = sum(map(np.count_nonzero, varies.values()))
    most = most if constants or not count else min(most, int(count))
    remark = f"the first {most} of {total:,}" if count == total else f"{most} of {total:,}; {count:,} vary"
    return chosen[:most], remark if total > most else ""


def _remark(*parts: str, left_out: int = 0) -> str:
    return "; ".join(filter(None, [*parts, f"{left_out:,} not finite, left out" if left_out else ""]))


def returns(buffer: BufferView, table: dict[str, Any]) -> list[Panel]:
    fields, batch = numeric(buffer, "reward"), {"reward": table["return"]}
    if not fields or not len(table["id"]):
        return [Panel("Returns", "The store is empty" if fields else "The store has no rewards")]
    chosen, limit = _elements(fields, Variation(fields, [batch]).found)
    # Each writer numbers its own episodes, and equal numbers are the best guess at equal times.
    order = np.argsort(table["id"] & STEP_MASK, kind="stable")
    steps, complete = np.cumsum(table["length"][order]), table["complete"][order]
    panels = []
    for leaf, index in chosen:
        values = as_columns(batch, leaf)[index, order]
        kept = drawable(values)
        title = "Returns" if len(chosen) == 1 else f"Returns of {leaf.element(index)}"
        series = list(_return_series(steps[kept], values[kept], complete[kept]))
        content = Curves(series, "steps so far", "return", is_cumulative=True)
        panels.append(Panel(title, content, _remark(limit, left_out=int((~kept).sum()))))
    return panels


def _return_series(steps: np.ndarray, values: np.ndarray, complete: np.ndarray) -> Iterator[Series]:
    for which, label, colour in ((complete, "complete", BLUE), (~complete, "incomplete", ORANGE)):
        x, y = steps[which], values[which]
        if len(x) > MOST_POINTS:  # a band of all, since a sample of dots would hide the outliers
            starts = np.linspace(0, len(x), MOST_POINTS // 10, endpoint=False).astype(np.int64)
            band = np.stack([np.minimum.reduceat(y, starts), np.maximum.reduceat(y, starts)])
            yield Series("band", x[starts], band, colour, label)
        elif len(x):
            yield Series("dots", x, y, colour, label)
    x, y = steps[complete], values[complete]
    if len(x) >= 20:
        window = max(5, len(x) // 20)
        ends = evenly(np.arange(window, len(x) + 1), MOST_POINTS // 10)
        means = np.array([(y[end - window : end] / window).sum() for end in ends])
        yield Series("line", x[ends - 1], means, DARK, f"mean of {window:,}")


def lengths(table: dict[str, Any]) -> list[Panel]:
    if not len(table["id"]):
        return [Panel("Episode lengths", "The store is empty")]
    histogram = Extent(1, [table["length"][None]]).histogram(0)
    histogram.add(table["length"])
    partial = int((~table["complete"]).sum())
    remark = f"with {counted(partial, 'incomplete episode')}" if partial else ""
    return [_bars("Episode lengths", histogram, "steps", "episodes", remark)]


class ActionRanges:
    """The first of the histograms' two passes. Actions that fit into `room` bytes are kept for the second."""

    def __init__(self, buffer: BufferView, room: int = 0) -> None:
        fields = numeric(buffer, "action")
        self.extents = {leaf.path: Extent(math.prod(leaf.shape)) for leaf in fields}
        self.kept: dict[FieldPath, list[np.ndarray]] = {leaf.path: [] for leaf in fields}
        self._room = room

    def add(self, leaf: Leaf, columns: np.ndarray) -> None:
        self.extents[leaf.path].add(columns)
        self._room -= columns.nbytes
        if self._room >= 0:
            self.kept[leaf.path].append(columns)
        else:
            self.kept.clear()


def _columns(buffer: BufferView, leaf: Leaf) -> Iterator[np.ndarray]:
    return (as_columns(batch, leaf) for batch in scan(buffer, [leaf]))


def actions(buffer: BufferView, ranges: ActionRanges | None = None, constants: bool = True) -> list[Panel]:
    """`constants` says whether the numbers that never vary get panels too."""
    fields = numeric(buffer, "action")
    if not fields or not len(buffer):
        absent = "The store has no actions" if buffer.action_space is None else "The actions are text"
        return [Panel("Actions", "The store is empty" if fields else absent)]
    if ranges is None:
        ranges = ActionRanges(buffer)
        for leaf in fields:
            for columns in _columns(buffer, leaf):
                ranges.add(leaf, columns)
    varies = {path: extent.lows < extent.highs for path, extent in ranges.extents.items()}
    chosen, limit = _elements(fields, varies, constants=constants)
    found: dict[FieldPath, dict[int, Histogram]] = defaultdict(dict)
    for leaf, index in chosen:
        expected = _bounds(leaf, index) if leaf.dtype.kind != "f" else None
        found[leaf.path][index] = ranges.extents[leaf.path].histogram(index, expected)
    for leaf in (leaf for leaf in fields if leaf.path in found):
        for columns in ranges.kept.get(leaf.path) or _columns(buffer, leaf):
            for index, histogram in found[leaf.path].items():
                histogram.add(columns[index])
    panels = []
    for leaf, index in chosen:
        title = "Actions" if leaf.element(index) == "action" else leaf.element(index)
        panels.append(_bars(title, found[leaf.path][index], "value", "steps", limit, _bounds(leaf, index)))
    return panels


def _bounds(leaf: Leaf, index: int) -> tuple[float, float]:
    low, high = (float(np.broadcast_to(bound, leaf.shape).flat[index]) for bound in leaf.bounds())
    return low, high


def priorities(buffer: BufferView) -> list[Panel]:
    if not len(buffer):
        return [Panel("Priorities", "The store is empty")]
    # A single zero would rule out a logarithmic axis.
    extent = Extent(1, (values[values > 0][None] for values in live_priorities(buffer)))
    histogram, zeros = extent.histogram(0, log=True), 0
    for values in live_priorities(buffer):
        zeros += int((values == 0).sum())
        histogram.add(values[values > 0])
    remark = f"{counted(zeros, 'step')} at 0, left out" if zeros else ""
    return [_bars("Priorities", histogram, "priority", "steps", remark)]


def _bars(
    title: str, histogram: Histogram, x: str, y: str, remark: str, bounds: tuple[float, ...] = ()
) -> Panel:
    content = Bars(histogram, x, y, bounds) if histogram.counts.any() else "No values"
    return Panel(title, content, _remark(remark, left_out=histogram.left_out))


def curves(buffer: BufferView, leaf: Leaf, ids: np.ndarray) -> Panel:
    """An episode's field that is no image, against time."""
    if leaf.is_text:
        return Panel(leaf.name, "The field is text")
    size, shown = math.prod(leaf.shape), evenly(ids, MOST_POINTS)
    varies = Variation([leaf], fetch(buffer, shown, [leaf], leaf.path)).found
    chosen, limit = _elements([leaf], varies, len(_CURVE_COLOURS))
    indexes = [index for _, index in chosen]
    pieces = [
        (batch["t"], look_up(batch, leaf.path).reshape(-1, size)[:, indexes].astype(np.float64))
        for batch in fetch(buffer, shown, [leaf], leaf.path, "t")
    ]
    if not pieces:
        return Panel(leaf.name, "The episode was evicted")
    times, values = map(np.concatenate, zip(*pieces, strict=True))
    kind, lines = "dots" if len(times) == 1 else "line", np.where(drawable(values), values, np.nan).T
    series = [
        Series(kind, times, line, colour, short_name(leaf, index) if size > 1 else "")
        for line, colour, index in zip(lines, _CURVE_COLOURS, indexes, strict=False)
    ]
    remark = _remark(limit, f"{len(shown):,} of {len(ids):,} steps" if len(shown) < len(ids) else "")
    return Panel(leaf.name, Curves(series, "t"), remark)
