"""`mmreplay report`."""

from __future__ import annotations

import click

import mmreplay

from .options import json_option, path_argument
from .output import print_json, progress_bar, say


@click.command()
@path_argument
@click.argument("dest", required=False, type=click.Path(readable=False))
@json_option
def report(path: str, dest: str | None, as_json: bool) -> None:
    """Write an HTML page of plots and health checks.

    DEST is PATH.html unless given. An earlier report there is replaced, and nothing else is. It only reads
    the store, so it works beside a live writer. Warnings leave the exit code at 0.
    """
    with progress_bar("Reading") as update:
        result = mmreplay.report(path, dest, progress=update)
    if as_json:
        print_json(result)
        return
    for check in result["checks"].values():
        say(f"{'ok' if check['ok'] else 'warning':<9}{check['message']}")
        for command in check["commands"]:
            say(f"{'':<11}{command}")
    say(f"Wrote {result['page']}")
