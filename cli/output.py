"""Printing: rich tables and progress bars on a terminal, plain text in a pipe.

Paths, field names and metadata come from users and files, so all text goes through `escape`.
"""

from __future__ import annotations

import json
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import click


def escape(text: str) -> str:
    """Spell out the characters that a terminal would obey or hide."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def one_line(text: str) -> str:
    return escape(" ".join(line.strip() for line in text.split("\n")))


def say(text: str, *, err: bool = False) -> None:
    click.echo(escape(text), err=err)


def print_json(report: dict[str, Any]) -> None:
    """JSON has no NaN and no infinity, so those become null."""
    strict = json.loads(json.dumps(report), parse_constant=lambda word: None)
    click.echo(json.dumps(strict, indent=2))


def size(count: float) -> str:
    """A number of bytes in decimal units."""
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if abs(count) >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count:.0f} B"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def steps_in_episodes(report: dict[str, Any]) -> str:
    return f"{counted(report['steps'], 'step')} in {counted(report['episodes'], 'episode')}"


def confirm(question: str) -> None:
    """Returns if the answer is yes. A job that has nobody to answer fails, and learns of --yes."""
    click.echo(f"{question} [y/N] ", nl=False, err=True)
    answer = sys.stdin.readline()
    if not (answer and sys.stdin.isatty()):
        click.echo(err=True)  # no terminal has ended the line
    if answer.strip().lower() not in ("y", "yes"):
        raise click.ClickException(
            "nothing was changed" + ("" if answer else "; pass --yes to go ahead unasked")
        )


def readable(value: Any, width: int | None = None) -> str:
    """JSON as a line without its quotes. What is longer than `width` is cut."""
    text = _unquoted(value)
    text = text[1:-1] if value and isinstance(value, dict | list) else text
    return text if width is None or len(text) <= width else f"{text[: width - 3]}..."


def _unquoted(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_unquoted(member)}" for key, member in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_unquoted, value)) + "]"
    if isinstance(value, float):
        return format(value, ".0f" if 1e6 <= abs(value) < 1e15 else ".6g")
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    return str(value) or '""'


def aligned(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """A table as plain text. A rare long cell pushes its own row aside, rather than widen them all."""
    cells = [[escape(str(cell)) for cell in row] for row in (header, *rows)]
    widths = [min(max(map(len, column)), 120) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    if not sys.stdout.isatty():
        click.echo(aligned(header, rows) + "\n")
        return

    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    cells = [[escape(str(cell)) for cell in row] for row in (header, *rows)]
    table = Table(box=box.ROUNDED)
    for title in cells[0]:
        table.add_column(Text(title), overflow="fold")  # Text, because rich reads a str as markup
    for row in cells[1:]:
        table.add_row(*map(Text, row))
    Console().print(table)


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[[int, int], None]]:
    """Yield `update(done, total)`, which draws a bar if stderr is a terminal."""
    if not sys.stderr.isatty():
        yield lambda done, total: None
        return

    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True) as progress:
        task = progress.add_task(label, total=None)
        yield lambda done, total: progress.update(task, completed=done, total=total)
