"""`mmreplay delete`."""

from __future__ import annotations

from typing import Any

import click

import mmreplay

from .options import Ranges, json_option, list_option, path_argument, yes_option
from .output import confirm, counted, print_json, say


@click.command()
@path_argument
@list_option("--episodes", kind=Ranges("episodes"), help="Delete these episodes, as in 3,7-9.")
@list_option("--steps", kind=Ranges("steps"), help="Delete the steps with these ids, as in 0-99,250.")
@yes_option
@json_option
def delete(
    path: str, episodes: list[range] | None, steps: list[range] | None, yes: bool, as_json: bool
) -> None:
    """Remove episodes or steps.

    It says what would go, and asks first. The other steps keep their ids, and `compact` frees the space.
    """
    if not episodes and not steps:
        raise click.UsageError("give --episodes or --steps; `mmreplay episodes PATH` lists the episodes")

    with mmreplay.open(path, "a") as buffer:
        ids = _chosen(buffer, episodes, steps)
        touched = set(buffer.get(ids, fields=["episode"])["episode"].tolist())
        what = f"{counted(len(ids), 'step')} of {counted(len(touched), 'episode')}"
        if not yes:
            say(
                f"{path}: this deletes {what}, and leaves {counted(len(buffer) - len(ids), 'step')}", err=True
            )
            if "ring" in buffer.info:
                say("A drop-in buffer wrote this store, and will not go on from one with a gap", err=True)
            confirm("Delete them?")
            if _chosen(buffer, episodes, steps).tobytes() != ids.tobytes():
                raise click.ClickException(f"{path} changed while the question was open; nothing was deleted")
        deleted, left = buffer.delete(ids), len(buffer)

    if as_json:
        print_json({"path": path, "deleted": deleted, "steps": left})
    else:
        say(f"{path}: deleted {what}; the store holds {counted(left, 'step')}")


def _chosen(buffer: mmreplay.ReplayBuffer, episodes: list[range] | None, steps: list[range] | None) -> Any:
    """The ids of the live steps that either list names."""
    import numpy as np

    parts = []
    if steps:
        ids = buffer.ids()
        parts += [ids[rows] for rows in _found(ids, steps, "step")]
    if episodes:
        snapshot = buffer.episodes
        for rows in _found(snapshot.table()["id"], episodes, "episode"):
            parts += [episode.ids for episode in snapshot[rows]]
    return np.unique(np.concatenate(parts))


def _found(ids: Any, ranges: list[range], noun: str) -> list[slice]:
    """Where each range lies in sorted ids. One may span what is gone, but must find something."""
    found = [slice(*ids.searchsorted([each.start, each.stop]).tolist()) for each in ranges]
    for each, rows in zip(ranges, found, strict=True):
        if rows.start == rows.stop:
            typed = each.start if len(each) == 1 else f"from {each.start} to {each[-1]}"
            raise click.ClickException(f"the store has no {noun} {typed}; nothing was deleted")
    return found
