"""`mmreplay inspect`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import click

import mmreplay

from .options import json_option, path_argument
from .output import print_json, print_table, readable, size

_INFO_ROWS, _INFO_WIDTH = 16, 200  # for each key of the info


@click.command()
@path_argument
@json_option
def inspect(path: str, as_json: bool) -> None:
    """Show what a store holds and the space it takes.

    It only reads, so it works beside a live writer.
    """
    report = mmreplay.inspect(path)
    if as_json:
        print_json(report)
        return
    print_table(["store", path], _summary(report))
    if info := report["info"]:
        print_table(["info", "value"], [row for key in info for row in _info(key, info[key], _INFO_ROWS)])
    print_table(
        ["field", "dtype", "shape", "frame stack", "compression"],
        [
            (
                field["name"],
                field["dtype"],
                "x".join(map(str, field["shape"])) or "scalar",
                field["frame_stack"] or "-",
                field["compression"],
            )
            for field in report["fields"]
        ],
    )
    columns = sorted(report["bytes"]["columns"].items(), key=lambda column: -column[1])
    steps = report["steps"]
    print_table(
        ["column", "on disk", "bytes a step"],
        [(name, size(count), f"{count / steps:,.1f}" if steps else "-") for name, count in columns],
    )


def _summary(report: dict[str, Any]) -> list[tuple[str, str]]:
    episodes, disk = report["episodes"], report["bytes"]
    endings = "".join(f", {count:,} {name}" for name, count in episodes["endings"].items() if count)
    rows = [
        ("state", "closed" if report["closed"] else "not closed: a writer is live, or was killed"),
        ("steps", f"{report['steps']:,} ({report['total_added']:,} ever added)"),
        ("capacity", "no limit" if report["capacity"] is None else f"{report['capacity']:,}"),
        ("episodes", f"{episodes['count']:,} ({episodes['complete']:,} complete{endings})"),
        ("episode length", _spread(episodes["length"])),
        ("episode return", _spread(episodes["return"])),
        ("priorities", f"{_spread(report['priorities'])} (alpha {report['alpha']:g})"),
        ("on disk", size(disk["total"])),
    ]
    if report["steps"]:
        rows.append(("bytes a step", f"{disk['per_step']:,.1f}"))
        ratio = format(disk["ratio"], ",.2f" if disk["ratio"] >= 1 else ".2g")  # a tiny store's is not 0.00
        rows.append(("compression ratio", f"{ratio} ({size(disk['raw'])} as plain arrays)"))
    if report["writers"] > 1:
        rows.append(("writers", f"up to {report['writers']:,} at once"))
    if report["checkpoints"]:
        rows.append(("checkpoints", ", ".join(report["checkpoints"])))
    return rows


def _info(name: str, value: Any, room: int) -> Iterator[tuple[str, str]]:
    """A row for each member, if there is room for so many. A short list stays whole."""
    text, members = readable(value, _INFO_WIDTH), value if isinstance(value, dict | list) else ()
    if 0 < len(members) <= room and (isinstance(value, dict) or len(text) > _INFO_WIDTH // 2):
        for key, member in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _info(f"{name}/{key}", member, room // len(members))
    else:
        is_counted = len(members) > _INFO_ROWS and text != readable(value)
        yield name, f"{text} ({len(members):,} in all)" if is_counted else text


def _spread(stats: dict[str, float | None] | None) -> str:
    if stats is None:
        return "none"
    return ", ".join(
        f"{key} {'-' if value is None else format(value, ',.6g')}" for key, value in stats.items()
    )
