"""`mmreplay export`."""

from __future__ import annotations

from typing import Any

import click

import mmreplay

from .options import choice_options, json_option, path_argument
from .output import print_json, progress_bar, say, steps_in_episodes


@click.command()
@path_argument
@click.argument("dest", type=click.Path(readable=False))
@click.option(
    "--format",
    type=click.Choice(["minari", "d4rl", "zarr", "npz", "parquet", "lerobot"]),
    required=True,
    help="minari and d4rl need the extra hdf5, parquet needs arrow, and lerobot arrow and video.",
)
@click.option("--fps", type=float, help="The steps a second (lerobot).  [default: the store's]")
@click.option("--task", help="The task of the episodes that have none (lerobot).")
@choice_options
@json_option
def export(path: str, dest: str, format: str, as_json: bool, **options: Any) -> None:
    """Write a store in another format.

    DEST is a file for d4rl, npz and parquet, and a folder for zarr, minari and lerobot. It appears whole or
    not at all, and nothing is overwritten. What the format cannot hold is refused, or left out with a note.
    """
    with progress_bar("Exporting") as update:
        report = mmreplay.export(path, dest, format=format, progress=update, **options)
    if as_json:
        print_json(report)
        return
    say(f"{dest}: {steps_in_episodes(report)}, as {format}")
    for note in report["notes"]:
        say(f"note: {note}")
