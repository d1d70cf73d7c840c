"""`mmreplay checkpoint`."""

from __future__ import annotations

import click

import mmreplay

from .options import json_option, path_argument
from .output import counted, print_json, say


@click.command()
@path_argument
@click.argument("name", required=False)
@click.option("--list", "listing", is_flag=True, help="List the names, oldest first.  [default without NAME]")
@click.option("--restore", is_flag=True, help="Go back to NAME, and drop what was added since.")
@click.option("--delete", is_flag=True, help="Delete NAME.")
@json_option
def checkpoint(
    path: str, name: str | None, listing: bool, restore: bool, delete: bool, as_json: bool
) -> None:
    """Make, list, restore or delete checkpoints.

    With NAME alone it makes one, which shares the store's sealed files and works beside live writers.
    """
    if listing + restore + delete > 1:
        raise click.UsageError("give only one of --list, --restore and --delete")
    if listing and name is not None:
        raise click.UsageError("--list takes no NAME")
    if (restore or delete) and name is None:
        raise click.UsageError("give the NAME of a checkpoint")

    with mmreplay.open(path, "r" if name is None else "a") as buffer:
        if name is None:
            lines = list(buffer.checkpoints)
        elif restore:
            buffer.restore(name)
            lines = [f"{path}: restored checkpoint {name}; the store holds {counted(len(buffer), 'step')}"]
        elif delete:
            buffer.delete_checkpoint(name)
            lines = [f"{path}: deleted checkpoint {name}"]
        else:
            buffer.checkpoint(name)
            lines = [f"{path}: made checkpoint {name}"]
        report = {"path": path, "steps": len(buffer), "checkpoints": list(buffer.checkpoints)}

    if as_json:
        print_json(report)
        return
    for line in lines:
        say(line)
    if not lines:
        say(f"{path} has no checkpoints", err=True)  # stdout stays a plain list of names
