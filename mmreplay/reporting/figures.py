"""Draws a panel on a pair of matplotlib's axes."""

from typing import Any

from mmreplay.reporting.panels import BLUE, DARK, GREY, ORANGE, Bars, Curves, Panel
from mmreplay.system.markup import visible
from mmreplay.system.optional import require

_LITERAL = {"parse_math": False, "usetex": False}


def draw(panel: Panel, axes: Any) -> None:
    title, content = visible(panel.title, 36), panel.content
    axes.set_title(title, loc="left", fontsize=10, weight="bold", pad=16 if panel.remark else 6, **_LITERAL)
    if panel.remark:
        place = {"xycoords": "axes fraction", "xytext": (0, 4), "textcoords": "offset points"}
        axes.annotate(panel.remark, (0, 1), fontsize=8, color=GREY, **place, **_LITERAL)
    if isinstance(content, str):
        axes.text(0.5, 0.5, content, ha="center", va="center", color=GREY, **_LITERAL)
        axes.set_axis_off()
        return
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color(GREY)
    axes.tick_params(labelsize=8, color=GREY)
    axes.grid(axis="y", alpha=0.25)
    axes.set_axisbelow(True)
    axes.locator_params(nbins=5)
    axes.set(xlabel=content.x_label, ylabel=content.y_label)
    if isinstance(content, Bars):
        _bars(content, axes)
    else:
        _curves(content, axes)
    for axis in (axes.xaxis, axes.yaxis):
        axis.label.set_fontsize(9)
        axis.get_offset_text().set_fontsize(8)


def _count_along(axis: Any) -> None:
    """Whole ticks, written as 20k and 3M."""
    axis.get_major_locator().set_params(integer=True)
    axis.set_major_formatter(require("matplotlib.ticker", "plot").EngFormatter(sep=""))


def _bars(bars: Bars, axes: Any) -> None:
    (lefts, rights), counts, rare = bars.sides(), bars.histogram.counts, bars.rare()
    axes.bar(lefts, counts, rights - lefts, align="edge", color=BLUE, edgecolor="white", linewidth=0.3)
    if rare.any():
        axes.scatter((lefts + rights)[rare] / 2, counts[rare], s=5, color=DARK, zorder=3, clip_on=False)
    _count_along(axes.yaxis)
    if bars.histogram.style == "log":
        axes.set_xscale("log")
    elif bars.histogram.style == "values":
        axes.set_xticks(bars.values())
        axes.set_xlim(*bars.limits())
    for bound in bars.crossed():
        axes.axvline(bound, color=ORANGE, ls="--", lw=1.2)


def _curves(curves: Curves, axes: Any) -> None:
    marks = []
    for each in curves.series:
        if each.kind == "band":
            marks.append(axes.fill_between(each.x, *each.y, color=each.colour, alpha=0.3, lw=0))
        elif each.kind == "dots":
            size, alpha = (4, 0.9) if len(each.x) < 100 else (2.5, 0.5)
            marks += axes.plot(each.x, each.y, "o", color=each.colour, ms=size, mew=0, alpha=alpha)
        else:
            marks += axes.plot(each.x, each.y, color=each.colour, lw=1.5)
    place: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1, 1)}
    if curves.is_cumulative:
        axes.set_xlim(left=0)
        _count_along(axes.xaxis)
        place = {"loc": "upper center", "bbox_to_anchor": (0.45, 0), "borderaxespad": 4.5}  # hiding no dot
        place |= {"ncols": 3, "columnspacing": 0.8, "handlelength": 1, "handletextpad": 0.4}
    else:
        axes.locator_params(axis="x", integer=True)
    if any(labels := [visible(each.label, 22) for each in curves.series]):
        for text in axes.legend(marks, labels, fontsize=7, frameon=False, **place).texts:
            text.set(**_LITERAL)
