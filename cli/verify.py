"""`mmreplay verify`."""

from __future__ import annotations

from collections.abc import Sequence

import click

import mmreplay

from .options import json_option, path_argument
from .output import print_json, print_table, progress_bar, say


@click.command()
@path_argument
@json_option
def verify(path: str, as_json: bool) -> None:
    """Check every checksum and link of a store.

    It names each damaged file and the steps that depend on it, and then exits with 1.
    """
    with progress_bar("Verifying") as update:
        report = mmreplay.verify(path, progress=update)
    faults = report["faults"]
    if as_json:
        print_json(report)
    elif report["ok"]:
        say(f"{path}: ok, {report['steps']:,} steps in {report['files']:,} files")
    else:
        rows = [(fault["file"], _steps(fault["steps"]), fault["problem"]) for fault in faults]
        print_table(["file", "steps", "problem"], rows)
    if not report["ok"]:
        more = f" (and {len(faults) - 1:,} more)" if len(faults) > 1 else ""
        raise click.ClickException(f"{path} is damaged: {faults[0]['file']}: {faults[0]['problem']}{more}")


def _steps(span: Sequence[int] | None) -> str:
    return "-" if span is None else f"{span[0]} to {span[1] - 1}"
