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


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    cells = [[escape(str(cell)) for cell in row] for row in (header, *rows)]
    if not sys.stdout.isatty():
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        for row in cells:
            click.echo("  ".join(map(str.ljust, row, widths)).rstrip())
        click.echo()
        return

    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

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
