"""Draws a panel as HTML and SVG. Matplotlib takes longer for one plot than a read of a million vectors."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from mmreplay.reporting.panels import BLUE, DARK, ORANGE, Bars, Curves, Panel, Series
from mmreplay.system.markup import Html, tag, visible

# Lengths are in tenths of a pixel, so that whole numbers place a point well enough.
_HEIGHT, _TOP, _BOTTOM, _LETTER = 1900, 80, 1500, 68
STYLE = """
figure { margin: 0; min-width: 0; font-size: 13px }
figure svg { display: block; margin-top: 6px; font-size: 110px; fill: #5b6678; text-anchor: middle }
figure path { stroke-linecap: round; stroke-linejoin: round }
figure .y { text-anchor: end }
figcaption b { margin-right: 4px }
.legend { display: flex; flex-wrap: wrap; justify-content: center; gap: 0 12px; font-size: 12px }
.legend i { display: inline-block; width: 9px; height: 9px; margin-right: 4px; border-radius: 5px }
"""


@dataclass
class _Axis:
    low: float
    high: float
    ticks: np.ndarray
    is_log: bool = False
    start: int = _BOTTOM
    end: int = _TOP

    def place(self, values: np.ndarray) -> np.ndarray:
        scale = np.log10 if self.is_log else np.asarray
        low, high = scale([self.low, self.high])
        return (self.start + (scale(values) - low) / (high - low) * (self.end - self.start)).astype(np.int64)

    def labels(self) -> list[str]:
        size = 0 if self.is_log else np.abs(self.ticks).max(initial=0)
        unit, suffix = (1e6, "M") if 1e6 <= size < 1e10 else (1e3, "k") if 1e4 <= size < 1e6 else (1, "")
        return [f"{tick / unit:.14g}{suffix}" if tick else "0" for tick in self.ticks]


def _linear(low: float, high: float, is_whole: bool = False) -> _Axis:
    """With up to six ticks at round numbers."""
    if high - low <= max(1e-12 * max(-low, high), 1e-300):
        low, high = low - max(1, abs(low) / 100), high + max(1, abs(low) / 100)
    least = max((high - low) / 5, is_whole)
    power = 10.0 ** math.floor(math.log10(least))
    step = next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor >= least)
    return _Axis(low, high, step * np.arange(math.ceil(low / step), math.floor(high / step) + 1))


def _around(values: np.ndarray, is_whole: bool = False) -> _Axis:
    values = values[~np.isnan(values)]
    low, high = (float(values.min()), float(values.max())) if len(values) else (0, 0)
    return _linear(low - (high - low) / 25, high + (high - low) / 25, is_whole)


def _axes(content: Bars | Curves) -> tuple[_Axis, _Axis]:
    if isinstance(content, Curves):
        xs = np.concatenate([[0] * content.is_cumulative, *(each.x for each in content.series)])
        return _around(xs, True), _around(np.concatenate([[], *(each.y.ravel() for each in content.series)]))
    (low, high), style = content.limits(), content.histogram.style
    if style == "log":
        powers = np.arange(math.ceil(math.log10(low)), math.floor(math.log10(high)) + 1)
        x = _Axis(low, high, 10.0**powers, is_log=True)
    else:
        x = _Axis(low, high, content.values()) if style == "values" else _around(np.array([low, high]))
    return x, _linear(0, 1.04 * content.histogram.counts.max(), True)


def _shape(outline: str, colour: str, **more: object) -> Html:
    return tag("path", d=Html(outline), fill=colour, **more)


def _stroke(outline: str, colour: str, width: int, **more: object) -> Html:
    return _shape(outline, "none", stroke=colour, **{"stroke-width": width}, **more)


def _through(xs: np.ndarray, ys: np.ndarray) -> str:
    """It ends in a stroke of no length, so that a lone point shows as a dot."""
    return ("M" + "%d %d " * len(xs) + "h0") % tuple(np.column_stack([xs, ys]).ravel().tolist())


def _dots(xs: np.ndarray, ys: np.ndarray) -> str:
    return "".join(map("M{} {}h0".format, xs.tolist(), ys.tolist()))


def _bars(bars: Bars, x: _Axis, y: _Axis) -> Iterator[Html]:
    (lefts, rights), counts, rare = map(x.place, bars.sides()), bars.histogram.counts, bars.rare()
    tops = y.place(counts)
    corners = np.column_stack([lefts + 3, tops, rights - 3])[counts > 0].tolist()
    yield _shape("".join(f"M{left} {_BOTTOM}V{top}H{right}V{_BOTTOM}" for left, top, right in corners), BLUE)
    yield _stroke(_dots((lefts + rights)[rare] // 2, tops[rare]), DARK, 36)
    for place in x.place(np.array(bars.crossed())):
        yield _stroke(f"M{place} {_TOP}V{_BOTTOM}", ORANGE, 16, **{"stroke-dasharray": 50})


def _series(series: Series, x: _Axis, y: _Axis) -> Html:
    xs, ys = x.place(series.x), y.place(np.nan_to_num(series.y, nan=y.low))
    if series.kind == "band":
        return _shape(_through(np.r_[xs, xs[::-1]], np.r_[ys[0], ys[1, ::-1]]), series.colour, opacity=0.3)
    stretches = np.flatnonzero(np.diff(~np.isnan(series.y), prepend=False, append=False)).reshape(-1, 2)
    if series.kind == "dots":
        kept, few = ~np.isnan(series.y), len(xs) < 100
        return _stroke(
            _dots(xs[kept], ys[kept]), series.colour, 55 if few else 26, opacity=0.9 if few else 0.6
        )
    return _stroke("".join(_through(xs[a:b], ys[a:b]) for a, b in stretches), series.colour, 14)


def _plot(content: Bars | Curves, width: int) -> Iterator[Html]:
    x, y = _axes(content)
    x_labels, y_labels = x.labels(), y.labels()
    x_room, y_room = (_LETTER * max(map(len, labels), default=0) for labels in (x_labels, y_labels))
    x.start, x.end = 70 + y_room + 170 * bool(content.y_label), width - max(30, x_room // 2)
    heights = y.place(y.ticks)
    yield _stroke("".join(f"M{x.start} {height}H{x.end}" for height in heights), "#e8ebf0", 10)
    for height, label in zip(heights, y_labels, strict=True):
        yield tag("text", label, x=x.start - 50, y=height + 38, class_="y")
    every = 1 + len(x_labels) * (x_room + _LETTER) // (x.end - x.start)  # or they would touch
    places = x.place(x.ticks[::every])
    for place, label in zip(places, x_labels[::every], strict=True):
        yield tag("text", label, x=place, y=_BOTTOM + 170)
    marks = "".join(f"M{place} {_BOTTOM}v40" for place in places)
    yield _stroke(f"M{x.start} {_BOTTOM}H{x.end}{marks}", "#98a2b3", 10)
    yield tag("text", content.x_label, x=(x.start + x.end) // 2, y=_HEIGHT - 60)
    yield tag("text", content.y_label, x=-(_TOP + _BOTTOM) // 2, y=100, transform="rotate(-90)")
    if isinstance(content, Bars):
        yield from _bars(content, x, y)
    else:
        yield from (_series(series, x, y) for series in content.series)


def draw(panel: Panel, pixels: int, **attributes: object) -> Html:
    """It fills the width that it is given, and its text has its proper size at `pixels`."""
    content, remark = panel.content, tag("span", f" {panel.remark}", class_="quiet")
    caption = tag("figcaption", tag("b", visible(panel.title, 80)), remark)
    if isinstance(content, str):
        return tag("figure", caption, tag("p", content, class_="quiet"), **attributes)
    size = f"0 0 {10 * pixels} {_HEIGHT}"
    plot = tag("svg", *_plot(content, 10 * pixels), viewBox=size, role="img", **{"aria-label": panel.title})
    keys = [
        tag("span", tag("i", style=f"background:{series.colour}"), visible(series.label, 40))
        for series in (content.series if isinstance(content, Curves) else ())
        if series.label
    ]
    return tag("figure", caption, plot, tag("div", *keys, class_="legend"), **attributes)
