"""`mmreplay episodes`."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import click

import mmreplay

from .options import COUNT, json_option, list_option, path_argument
from .output import aligned, counted, print_json, progress_bar, readable, say

_MOST_INFOS = 12  # columns that are shown unasked
_WIDTH = 60  # of their cells
_ALWAYS_SHOWN = ["id", "length", "ending", "complete"]

Row = dict[str, Any]


@click.command()
@path_argument
@list_option("--episodes", "chosen", help="List only these episodes, as in 0,3-9.")
@click.option("--flagged", is_flag=True, help="List only those that the report's checks name.")
@click.option("--sort", metavar="COLUMN", default="id", show_default=True, help="As in return or info/task.")
@click.option("--reverse", is_flag=True, help="Put the largest first.")
@click.option("--limit", type=COUNT, help="List only the first so many, after sorting.")
@click.option("--info", "keys", multiple=True, metavar="KEY", help="Show only this info, uncut. Repeatable.")
@json_option
def episodes(
    path: str,
    chosen: list[int] | None,
    flagged: bool,
    sort: str,
    reverse: bool,
    limit: int | None,
    keys: tuple[str, ...],
    as_json: bool,
) -> None:
    """List a store's episodes, with their lengths, returns, endings and infos.

    It only reads, so it works beside a live writer.
    """
    with mmreplay.open(path) as buffer:
        rows = _rows(buffer if chosen is None else buffer.select(episodes=chosen))
        rows = _flagged(buffer, rows) if flagged else rows
    cells = [dict(_cells("", row)) for row in rows]
    counts = Counter(name for row in cells for name in row)
    infos = [name for name, _ in counts.most_common() if name.partition("/")[0] == "info"]
    asked = [name for key in keys for name in _below(key, infos)] if rows else []
    sort = _column(sort, counts)
    order = _order([row.get(sort) for row in cells], reverse)[:limit]
    if as_json:
        print_json({"path": path, "episodes": [rows[number] for number in order]})
        return
    own = [name for name in counts if name.partition("/")[0] != "info"] or _ALWAYS_SHOWN
    names, width = [*own, *(asked or infos[:_MOST_INFOS])], None if asked else _WIDTH
    table = [[readable(cells[n][name], width) if name in cells[n] else "-" for name in names] for n in order]
    click.echo(aligned(names, table))
    if not asked and (left := infos[_MOST_INFOS:]):
        say(
            f"note: left out {counted(len(left), 'info')}, such as {left[0]}; give --info or --json", err=True
        )


def _rows(buffer: Any) -> list[Row]:
    listed = buffer.episodes
    table = listed.table()
    if buffer.reward_space is None:
        del table["return"]
    return [row | {"info": episode.info} for row, episode in zip(_by_row(table), listed, strict=True)]


def _flagged(buffer: Any, rows: list[Row]) -> list[Row]:
    """Each is judged against the whole store, whichever are listed."""
    with progress_bar("Checking") as update:
        checks = mmreplay.health(buffer, progress=update)
    names = defaultdict(list)
    for name, check in checks.items():
        for id in check["episodes"]:
            names[id].append(name)
    return [row | {"flagged": ", ".join(names[row["id"]])} for row in rows if row["id"] in names]


def _by_row(nest: Any) -> Any:
    """From a nest of arrays, a nest of plain values for each row."""
    if isinstance(nest, dict):
        return [dict(zip(nest, row, strict=True)) for row in _by_row(tuple(nest.values()))]
    return list(zip(*map(_by_row, nest), strict=True)) if isinstance(nest, tuple) else nest.tolist()


def _cells(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """The members of a dict are columns of their own, and so are those of a return."""
    if isinstance(value, list | tuple) and name.startswith("return"):
        value = dict(enumerate(value))
    if not isinstance(value, dict):
        yield name, value
        return
    for key, member in value.items():
        yield from _cells(f"{name}/{key}" if name else key, member)


def _column(given: str, counts: Counter[str]) -> str:
    """A column's name. That of an info may lack `info/`."""
    for name in (given, f"info/{given}"):
        if name in counts or not counts:
            return name
    raise click.BadParameter(
        f"there is no column {given!r}, only {readable(list(counts), 400)}", param_hint="--sort"
    )


def _below(key: str, infos: list[str]) -> list[str]:
    """The columns of an info, which are several if it is a dict. Its name may have `info/` before it."""
    for name in (f"info/{key}", key):
        if found := [column for column in infos if f"{column}/".startswith(f"{name}/")]:
            return found
    others = f"only {readable(infos, 400)}" if infos else "nor any other"
    raise click.BadParameter(f"there is no column {f'info/{key}'!r}, {others}", param_hint="--info")


def _order(values: list[Any], reverse: bool) -> list[int]:
    """Numbers sort as numbers, and all else as text. Episodes without a value come last, either way."""
    keys = [
        None
        if value is None or value != value
        else (0, value)
        if isinstance(value, int | float)
        else (1, readable(value))
        for value in values
    ]
    known: dict[int, Any] = {number: key for number, key in enumerate(keys) if key}
    return sorted(known, key=known.__getitem__, reverse=reverse) + [
        n for n, key in enumerate(keys) if not key
    ]
