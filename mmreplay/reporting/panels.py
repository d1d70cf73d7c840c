"""The plots, each as a panel that draws itself on one pair of axes. Figures and pages only arrange them."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from mmreplay.buffer import BufferView
from mmreplay.buffer.episodes import surviving
from mmreplay.layout.leaves import Leaf
from mmreplay.layout.rows import STEP_MASK
from mmreplay.reporting.histograms import Histogram, drawable, histograms
from mmreplay.reporting.pictures import evenly
from mmreplay.reporting.reading import Variation, fetch, numeric, scan, short_name
from mmreplay.schema.trees import look_up
from mmreplay.system.markup import counted, visible
from mmreplay.system.optional import require

MOST_PANELS = 24
MOST_POINTS = 2000
_MOST_CURVES = 8
_BLUE, _DARK, _GREY, _ORANGE = "#4c86c6", "#173f6b", "#667085", "#d9822b"
LITERAL = {"parse_math": False, "usetex": False}


@dataclass(frozen=True)
class Panel:
    title: str
    content: Callable[[Any], None] | str  # or the reason why there is none
    remark: str = ""

    def draw(self, axes: Any) -> None:
        title = visible(self.title, 36)
        axes.set_title(title, loc="left", fontsize=10, weight="bold", pad=16 if self.remark else 6, **LITERAL)
        if self.remark:
            place = {"xycoords": "axes fraction", "xytext": (0, 4), "textcoords": "offset points"}
            axes.annotate(self.remark, (0, 1), fontsize=8, color=_GREY, **place, **LITERAL)
        if isinstance(self.content, str):
            axes.text(0.5, 0.5, self.content, ha="center", va="center", color=_GREY, **LITERAL)
            axes.set_axis_off()
            return
        axes.spines[["top", "right"]].set_visible(False)
        axes.spines[["left", "bottom"]].set_color(_GREY)
        axes.tick_params(labelsize=8, color=_GREY)
        axes.grid(axis="y", alpha=0.25)
        axes.set_axisbelow(True)
        axes.locator_params(nbins=5)
        self.content(axes)
        for axis in (axes.xaxis, axes.yaxis):
            axis.label.set_fontsize(9)
            axis.get_offset_text().set_fontsize(8)


def _elements(
    fields: list[Leaf], batches: Iterable[Any], most: int = MOST_PANELS, constants: bool = True
) -> tuple[list[tuple[Leaf, int]], str]:
    """The numbers to show, those that vary in the batches first, and a remark if they are not all."""
    total = sum(math.prod(leaf.shape) for leaf in fields)
    varies = Variation(fields, batches if total > 1 else ()).found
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


def _column(batch: Any, leaf: Leaf, index: int) -> np.ndarray:
    values = look_up(batch, leaf.path)
    return values.reshape(len(values), -1)[:, index]


def _remark(*parts: str, left_out: int = 0) -> str:
    return "; ".join(filter(None, [*parts, f"{left_out:,} not finite, left out" if left_out else ""]))


def _count_along(axis: Any) -> None:
    """Whole ticks, written as 20k and 3M."""
    axis.get_major_locator().set_params(integer=True)
    axis.set_major_formatter(require("matplotlib.ticker", "plot").EngFormatter(sep=""))


def returns(buffer: BufferView, table: dict[str, Any]) -> list[Panel]:
    fields, batch = numeric(buffer, "reward"), {"reward": table["return"]}
    if not fields or not len(table["id"]):
        return [Panel("Returns", "The store is empty" if fields else "The store has no rewards")]
    chosen, limit = _elements(fields, [batch])
    # Each writer numbers its own episodes, and equal numbers are the best guess at equal times.
    order = np.argsort(table["id"] & STEP_MASK, kind="stable")
    steps, complete = np.cumsum(table["length"][order]), table["complete"][order]
    panels = []
    for leaf, index in chosen:
        values = _column(batch, leaf, index)[order]
        kept = drawable(values)
        title = "Returns" if len(chosen) == 1 else f"Returns of {leaf.element(index)}"
        draw = functools.partial(_draw_returns, steps[kept], values[kept], complete[kept])
        panels.append(Panel(title, draw, _remark(limit, left_out=int((~kept).sum()))))
    return panels


def _draw_returns(steps: np.ndarray, values: np.ndarray, complete: np.ndarray, axes: Any) -> None:
    for which, label, colour in ((complete, "complete", _BLUE), (~complete, "incomplete", _ORANGE)):
        x, y = steps[which], values[which]
        if len(x) > MOST_POINTS:  # a band of all, since a sample of dots would hide the outliers
            starts = np.linspace(0, len(x), MOST_POINTS // 10, endpoint=False).astype(np.int64)
            band = np.minimum.reduceat(y, starts), np.maximum.reduceat(y, starts)
            axes.fill_between(x[starts], *band, color=colour, alpha=0.3, lw=0, label=label)
        elif len(x):
            size, alpha = (4, 0.9) if len(x) < 100 else (2.5, 0.5)
            axes.plot(x, y, "o", color=colour, ms=size, mew=0, alpha=alpha, label=label)
    x, y = steps[complete], values[complete]
    if len(x) >= 20:
        window = max(5, len(x) // 20)
        ends = evenly(np.arange(window, len(x) + 1), MOST_POINTS // 10)
        means = [(y[end - window : end] / window).sum() for end in ends]
        axes.plot(x[ends - 1], means, color=_DARK, lw=1.5, label=f"mean of {window:,}")
    axes.set(xlabel="steps so far", ylabel="return")
    axes.set_xlim(left=0)
    _count_along(axes.xaxis)
    if len(values):
        below = {"loc": "upper center", "bbox_to_anchor": (0.45, 0), "borderaxespad": 4.5}  # hiding no dot
        tight = {"columnspacing": 0.8, "handlelength": 1, "handletextpad": 0.4}
        axes.legend(fontsize=7, frameon=False, ncols=3, **below, **tight)


def lengths(table: dict[str, Any]) -> list[Panel]:
    if not len(table["id"]):
        return [Panel("Episode lengths", "The store is empty")]
    (histogram,) = histograms(lambda: [[table["length"]]], [None])
    partial = int((~table["complete"]).sum())
    remark = f"with {counted(partial, 'incomplete episode')}" if partial else ""
    return [_bars("Episode lengths", histogram, "steps", "episodes", remark)]


def actions(buffer: BufferView, constants: bool = True) -> list[Panel]:
    """`constants` says whether the numbers that never vary get panels too."""
    fields = numeric(buffer, "action")
    if not fields or not len(buffer):
        absent = "The store has no actions" if buffer.action_space is None else "The actions are text"
        return [Panel("Actions", "The store is empty" if fields else absent)]
    chosen, limit = _elements(fields, scan(buffer, fields), constants=constants)
    fields = list({leaf.path: leaf for leaf, _ in chosen}.values())
    bounds = [_bounds(leaf, index) for leaf, index in chosen]
    results = histograms(
        lambda: ([_column(batch, *element) for element in chosen] for batch in scan(buffer, fields)),
        [span if leaf.dtype.kind != "f" else None for (leaf, _), span in zip(chosen, bounds, strict=True)],
    )
    names = [leaf.element(index) for leaf, index in chosen]
    return [
        _bars("Actions" if name == "action" else name, histogram, "value", "steps", limit, span)
        for name, histogram, span in zip(names, results, bounds, strict=True)
    ]


def _bounds(leaf: Leaf, index: int) -> tuple[float, float]:
    low, high = (float(np.broadcast_to(bound, leaf.shape).flat[index]) for bound in leaf.bounds())
    return low, high


def priorities(buffer: BufferView) -> list[Panel]:
    if not len(buffer):
        return [Panel("Priorities", "The store is empty")]
    zeros = 0

    def pieces() -> Iterator[list[np.ndarray]]:
        nonlocal zeros
        zeros = 0
        for batch in scan(buffer, [], "id"):
            for values in surviving(buffer.priorities, batch["id"]):
                zeros += int((values == 0).sum())
                yield [values[values > 0]]  # a single zero would rule out a logarithmic axis

    (histogram,) = histograms(pieces, [None], log=True)
    remark = f"{counted(zeros, 'step')} at 0, left out" if zeros else ""
    return [_bars("Priorities", histogram, "priority", "steps", remark)]


def _bars(
    title: str, histogram: Histogram, x: str, y: str, remark: str, bounds: tuple[float, float] | None = None
) -> Panel:
    def draw(axes: Any) -> None:
        edges, widths = histogram.edges, np.diff(histogram.edges)
        gaps = widths * (0.1 if histogram.style == "values" else 0)
        bars = {"align": "edge", "color": _BLUE, "edgecolor": "white", "linewidth": 0.3}
        axes.bar(edges[:-1] + gaps, histogram.counts, widths - 2 * gaps, **bars)
        rare = (histogram.counts > 0) & (histogram.counts < histogram.counts.max() / 100)
        if rare.any():  # their bars are too low to see, and outliers are what one looks for
            centres = (edges[:-1] + widths / 2)[rare]
            axes.scatter(centres, histogram.counts[rare], s=5, color=_DARK, zorder=3, clip_on=False)
        axes.set(xlabel=x, ylabel=y)
        _count_along(axes.yaxis)
        if histogram.style == "log":
            axes.set_xscale("log")
        elif histogram.style == "values":
            axes.set_xticks((edges[:-1] + widths / 2)[:: -(-len(widths) // (10 if edges[-1] < 1000 else 4))])
            axes.set_xlim(edges[0] - widths[0] / 2, edges[-1] + widths[0] / 2)
        if bounds:
            margin = 0.5 if histogram.style == "values" and widths[0] == 1 else 0
            for bound in (bounds[0] - margin, bounds[1] + margin):
                if edges[0] + widths[0] / 4 < bound < edges[-1] - widths[0] / 4:
                    axes.axvline(bound, color=_ORANGE, ls="--", lw=1.2)

    return Panel(
        title, draw if histogram.counts.any() else "No values", _remark(remark, left_out=histogram.left_out)
    )


def curves(buffer: BufferView, leaf: Leaf, ids: np.ndarray) -> Panel:
    """An episode's field that is no image, against time."""
    if leaf.is_text:
        return Panel(leaf.name, "The field is text")
    size, shown = math.prod(leaf.shape), evenly(ids, MOST_POINTS)
    chosen, limit = _elements([leaf], fetch(buffer, shown, [leaf], leaf.path), _MOST_CURVES)
    indexes = [index for _, index in chosen]
    pieces = [
        (batch["t"], look_up(batch, leaf.path).reshape(-1, size)[:, indexes].astype(np.float64))
        for batch in fetch(buffer, shown, [leaf], leaf.path, "t")
    ]
    if not pieces:
        return Panel(leaf.name, "The episode was evicted")
    times, values = map(np.concatenate, zip(*pieces, strict=True))

    def draw(axes: Any) -> None:
        lines = axes.plot(times, np.where(drawable(values), values, np.nan), "." if len(times) == 1 else "-")
        axes.set(xlabel="t")
        axes.locator_params(axis="x", integer=True)
        if size > 1:
            labels = [visible(short_name(leaf, index), 22) for index in indexes]
            beside = {"loc": "upper left", "bbox_to_anchor": (1, 1)}
            for text in axes.legend(lines, labels, fontsize=7, frameon=False, **beside).texts:
                text.set(**LITERAL)

    remark = _remark(limit, f"{len(shown):,} of {len(ids):,} steps" if len(shown) < len(ids) else "")
    return Panel(leaf.name, draw, remark)
