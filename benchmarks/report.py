"""The results of speed.py as a table, a plot and a file of raw times."""

from __future__ import annotations

import json
import os
import platform
import re
from dataclasses import asdict, dataclass, field
from importlib.metadata import version
from pathlib import Path
from statistics import median

from contenders import PEER_NAMES, Ours

ROOT = Path(__file__).resolve().parents[1]
BUILD = ROOT / "build"
RAW = BUILD / "speed.json"
PAGE = ROOT / "docs" / "performance.md"
PLOT = ROOT / "docs" / "speed.svg"
BEGIN, END = "<!-- make bench: begin -->", "<!-- make bench: end -->"

FLOOR = "Copy"
COLUMNS = (Ours.name, *PEER_NAMES, FLOOR)
HEADER = f"| Work, µs a call | {' | '.join(COLUMNS)} | Ratio |\n|---|{'--:|' * len(COLUMNS)}--:|"
PACKAGES = ("numpy", "numba", "cpprb", "stable-baselines3", "flashbax", "jax", "torchrl", "torch")


@dataclass(frozen=True)
class Result:
    data: str
    work: str
    seconds: dict[str, list[float]]  # a call's mean time in each round
    bytes_read: dict[str, list[float]]  # from the disk for each step, in each cold round
    bytes_stored: dict[str, float] = field(default_factory=dict)  # for each step

    @property
    def title(self) -> str:
        return f"{self.data}, {self.work}"

    @property
    def fastest_peer(self) -> str | None:
        peers = [name for name in self.seconds if name not in (Ours.name, FLOOR)]
        return min(peers, key=lambda name: median(self.seconds[name]), default=None)

    @property
    def ratio(self) -> float | None:
        peer = self.fastest_peer
        return None if peer is None else median(self.seconds[Ours.name]) / median(self.seconds[peer])


def figure(value: float) -> str:
    return f"{value:,.{0 if value >= 20 else 1 if value >= 1 else 2}f}"


def line(result: Result) -> str:
    cells = [figure(median(result.seconds[name]) * 1e6) if name in result.seconds else "" for name in COLUMNS]
    ratio = "" if result.ratio is None else f"{result.ratio:.2f}"
    return f"| {' | '.join([result.title, *cells, ratio])} |"


def summary(results: list[Result]) -> str:
    rows = ["| Cold batch, KB read from disk a step | mmreplay | TorchRL |", "|---|--:|--:|"]
    for result in filter(lambda result: result.bytes_read, results):
        read = {name: median(rounds) for name, rounds in result.bytes_read.items()}
        cells = [figure(read[name] / 1e3) if name in read else "" for name in (Ours.name, "TorchRL")]
        rows.append(f"| {result.data} | {' | '.join(cells)} |")
    parts = ["\n".join(rows)] if len(rows) > 2 else []
    for result in filter(lambda result: result.bytes_stored, results):
        sizes = ", ".join(f"{name} {size:,.0f}" for name, size in result.bytes_stored.items())
        parts.append(f"{result.data}, bytes stored a step: {sizes}.")
    return "\n\n".join(parts)


def hardware() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    versions = ", ".join(f"{name} {version(name)}" for name in PACKAGES)
    return (
        f"Measured on {os.cpu_count()} cores of {model[1] if model else platform.machine()} with "
        f"{memory:.0f} GiB of RAM, under {platform.system()} and Python {platform.python_version()}.\n"
        f"Versions: {versions}."
    )


def plot(results: list[Result], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    chart = Figure(figsize=(9, 1.2 + 0.27 * len(results)), layout="constrained")
    axes = chart.subplots()
    for row, result in enumerate(results):
        ratio = result.ratio
        axes.barh(row, ratio - 1, left=1, height=0.6, color="#2a78b5" if ratio <= 1 else "#d9822b")
        label = f"{ratio:.2f} of {result.fastest_peer}"
        axes.text(1.01, row, label, va="center", transform=axes.get_yaxis_transform())
    axes.axvline(1, color="0.3", linewidth=0.8)
    axes.set_xscale("log")
    low = min(0.08, *(result.ratio / 1.2 for result in results))
    high = max(2.2, *(result.ratio * 1.2 for result in results))
    ticks = [tick for tick in (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 20) if low <= tick <= high]
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.minorticks_off()
    axes.set_yticks(range(len(results)), [result.title.replace("`", "") for result in results])
    axes.set(xlim=(low, high), ylim=(len(results) - 0.4, -0.6))
    axes.set_xlabel("mmreplay's time over the fastest peer's\nLeft of 1 is faster.")
    axes.grid(axis="x", color="0.9")
    axes.set_axisbelow(True)
    axes.spines[["top", "right"]].set_visible(False)
    # Text stays text, and nothing varies but the figures, so the file is small and its diffs are too.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "speed"}):
        chart.savefig(path, metadata={"Date": None})


def publish(results: list[Result]) -> None:
    machine = hardware()
    RAW.write_text(json.dumps({"hardware": machine, "results": [asdict(result) for result in results]}))
    before, _, rest = PAGE.read_text(encoding="utf-8").partition(BEGIN)
    _, end, after = rest.partition(END)
    if not end:
        raise SystemExit(f"{PAGE} lacks the lines {BEGIN} and {END}. The times are in {RAW}.")
    plot(results, PLOT)
    table = "\n".join([HEADER, *map(line, results)])
    image = f"![mmreplay's time over the fastest peer's, for each row of the table]({PLOT.name})"
    region = "\n\n".join([BEGIN, image, table, summary(results), machine, END])
    PAGE.write_text(before + region + after, encoding="utf-8")
