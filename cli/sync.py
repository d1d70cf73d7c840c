"""`mmreplay sync`."""

from __future__ import annotations

import click

import mmreplay

from .options import json_option
from .output import counted, print_json, progress_bar, say, size


@click.command()
@click.argument("source", type=click.Path(readable=False))
@click.argument("dest", type=click.Path(readable=False))
@click.option("--force", is_flag=True, help="Drop what only DEST has, and compare every file's content anew.")
@json_option
def sync(source: str, dest: str, force: bool, as_json: bool) -> None:
    """Mirror a store to or from a folder or s3://bucket/prefix.

    It sends only the files that changed, and works beside a live writer. Until it has finished, DEST holds
    what it held before.
    """
    with progress_bar("Sending") as update:
        report = mmreplay.sync(source, dest, force=force, progress=update)
    if as_json:
        print_json(report)
        return
    files = counted(report["files"], "file")
    say(f"{dest}: sent {report['files_sent']:,} of {files}, {size(report['bytes_sent'])}")
