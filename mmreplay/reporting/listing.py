"""The report's tables of episodes and of tasks."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from mmreplay.buffer import BufferView
from mmreplay.buffer.episodes import Episodes
from mmreplay.reporting.checks import TITLES, Check
from mmreplay.reporting.histograms import drawable
from mmreplay.reporting.pictures import evenly
from mmreplay.reporting.reading import leaves, rate, tasks
from mmreplay.reporting.strips import FRAMES, Strips
from mmreplay.system.markup import Html, counted, image, number, table, tag, visible

_MOST_CAMERAS = 4
_MOST_STRIPS = 120  # of sound episodes, which are also no more than this
_WITHOUT_STRIPS = 25  # episodes; more rows of bare numbers tell no more than the plots
_MOST_WARNED = 30
_MOST_TASKS = 40


def judged(rows: dict[str, Any]) -> np.ndarray:
    """The rows of the complete episodes whose return is one finite number."""
    returns = rows["return"]
    if not isinstance(returns, np.ndarray) or returns.ndim != 1:
        return np.zeros(0, np.int64)
    return np.flatnonzero(rows["complete"] & drawable(returns))


class Listing:
    def __init__(self, buffer: BufferView, episodes: Episodes) -> None:
        self.episodes, self.rows, self._fps = episodes, episodes.table(), rate(buffer)
        self._tasks = tasks(buffer, episodes)
        cameras = [leaf for leaf in leaves(buffer, "obs") if leaf.is_image]
        self._unseen, cameras = cameras[_MOST_CAMERAS:], cameras[:_MOST_CAMERAS]
        self.notable: dict[int, str] = {}
        self._judged = judged(self.rows)
        if len(self._judged) and np.ptp(returns := self.rows["return"][self._judged]):
            self.notable = {int(self._judged[returns.argmax()]): "best"}
            self.notable[int(self._judged[returns.argmin()])] = "worst"
        most = _MOST_STRIPS // len(cameras) if cameras else _WITHOUT_STRIPS
        self._sample = sorted({*evenly(np.arange(len(episodes)), most).tolist(), *self.notable})
        self.strips = Strips(buffer, episodes, cameras, self._sample)

    def of_episodes(self, found: dict[str, Check]) -> list[Html]:
        """Those that a check names come first, with some from every check."""
        warnings, warned = defaultdict(list), set()
        failed = {name: check["episodes"] for name, check in found.items() if check["episodes"]}
        for name, ids in failed.items():
            rows = np.searchsorted(self.rows["id"], ids).tolist()
            warned.update(rows[: _MOST_WARNED // len(failed)])
            for row in rows:
                warnings[row].append(TITLES[name])
        shown = [*sorted(warned), *(row for row in self._sample if row not in warned)]
        if not shown:
            return []
        columns: dict[str, list[object]] = {"episode": [self._name(row, warnings[row]) for row in shown]}
        if any(self._tasks):
            columns["task"] = [tag("div", visible(self._tasks[row], 300), class_="task") for row in shown]
        columns["steps"] = [self._length(self.rows["length"][row]) for row in shown]
        if self.notable:
            columns["return"] = [number(self.rows["return"][row]) for row in shown]
        if len(set(self.rows["ending"])) > 1:
            columns["ending"] = self.rows["ending"][shown].tolist()
        if self.strips.cameras:
            columns[f"{FRAMES} frames, from first to last"] = [
                tag("div", *self._strips(row)) for row in shown
            ]
        total = len(self.episodes)
        remarks = [
            f"All {total:,}." if len(shown) == total else f"{len(shown):,} of {total:,}, spread evenly."
        ]
        if warned:
            remarks.append("Those with a warning come first.")
        if len(shown) * len(self.strips.cameras) > 6:
            remarks.append("Scroll within the table for more.")
        if len(self.strips.cameras) > 1:
            remarks.append(f"From top to bottom: {', '.join(leaf.name for leaf in self.strips.cameras)}.")
        if self._unseen:
            remarks.append(f"{counted(len(self._unseen), 'more camera')} not shown.")
        listed = table(list(columns), zip(*columns.values(), strict=True))
        return [tag("p", " ".join(remarks), class_="quiet"), tag("div", listed, class_="card scroll")]

    def _name(self, row: int, warnings: list[str]) -> Html:
        marks = [tag("span", word.lower(), class_="badge warned") for word in warnings]
        marks += [tag("span", self.notable[row], class_="badge")] if row in self.notable else []
        return tag("div", self.rows["id"][row], *marks, class_="name")

    def _length(self, steps: int) -> Html:
        time = [tag("div", f"{steps / self._fps:,.1f} s", class_="quiet")] if self._fps else []
        return tag("div", f"{steps:,}", *time)

    def _strips(self, row: int) -> Iterator[Html]:
        for leaf, jpeg in zip(self.strips.cameras, self.strips.of(row), strict=False):
            yield image(jpeg, "jpeg", f"{leaf.name} in episode {self.rows['id'][row]}", class_="strip")

    def of_tasks(self) -> list[Html]:
        if not any(self._tasks):
            return []
        members = defaultdict(list)
        for row, text in enumerate(self._tasks):
            members[text].append(row)
        lines = []
        for text, rows in sorted(members.items(), key=lambda pair: -len(pair[1]))[:_MOST_TASKS]:
            line = [visible(text, 300) or tag("i", "no task"), f"{len(rows):,}"]
            line.append(f"{self.rows['length'][rows].sum():,}")
            if self.notable:
                returns = self.rows["return"][np.intersect1d(rows, self._judged)]
                line.append(number((returns / len(returns)).sum() if len(returns) else None))
            lines.append(line)
        header = ["task", "episodes", "steps", *["mean return"] * bool(self.notable)]
        rest = f"The {len(lines)} most common of {len(members):,}." if len(members) > len(lines) else ""
        return [tag("p", rest, class_="quiet"), tag("div", table(header, lines), class_="card scroll")]
