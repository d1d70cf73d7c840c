"""`mmreplay resize`."""

from __future__ import annotations

import click

import mmreplay

from .options import COUNT, json_option, path_argument, yes_option
from .output import confirm, counted, print_json, say

PARTITION_SHIFT = 48  # the bits of an id above these are its partition


def _capacity(ctx: click.Context, param: click.Parameter, value: str) -> int | None:
    return None if value.lower() == "none" else COUNT.convert(value, param, ctx)


@click.command()
@path_argument
@click.argument("capacity", callback=_capacity)
@yes_option
@json_option
def resize(path: str, capacity: int | None, yes: bool, as_json: bool) -> None:
    """Change how many steps a store keeps.

    CAPACITY is a count such as 2M, or "none" to keep all. If the oldest steps no longer fit, it asks before
    it drops them.
    """
    with mmreplay.open(path, "a") as buffer:
        state = buffer.total_added, len(buffer)
        if not yes and capacity is not None and (loss := _loss(buffer, capacity)):
            say(f"{path}: a capacity of {capacity:,} drops {loss}, of {len(buffer):,}", err=True)
            confirm("Drop them?")
            if (buffer.total_added, len(buffer)) != state:
                raise click.ClickException(f"{path} changed while the question was open; nothing was dropped")
        buffer.resize(capacity)
        report = {"path": path, "capacity": capacity, "dropped": state[1] - len(buffer), "steps": len(buffer)}

    if as_json:
        print_json(report)
        return
    keeps = "all steps" if capacity is None else f"the newest {counted(capacity, 'step')}"
    say(f"{path} now keeps {keeps}: it holds {report['steps']:,}, and dropped {report['dropped']:,}")


def _loss(buffer: mmreplay.ReplayBuffer, capacity: int) -> str | None:
    """What would not fit, in words. Each partition keeps its share, in which deleted steps count."""
    import numpy as np

    ids, share = buffer.ids(), -(-capacity // buffer.writers)
    partitions = np.split(ids, np.flatnonzero(np.diff(ids >> PARTITION_SHIFT)) + 1) if len(ids) else []
    # Steps that were deleted from a partition's end leave no id, so any partition may have had them.
    unseen = buffer.total_added - sum(int(own[-1]) % (1 << PARTITION_SHIFT) + 1 for own in partitions)
    count = sum(int(own.searchsorted(own[-1] + unseen - share, "right")) for own in partitions)
    bound = "up to " if unseen and buffer.writers > 1 else ""
    return f"{bound}the oldest {counted(count, 'step')}" if count else None
