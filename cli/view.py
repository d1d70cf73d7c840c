"""`mmreplay view`."""

from __future__ import annotations

from contextlib import ExitStack

import click

import mmreplay

from .options import list_option, path_argument
from .output import progress_bar, say


@click.command()
@path_argument
@list_option("--episodes", help="Their ids, as in 0,3-9.  [default: ten, spread evenly]")
@click.option("--save", type=click.Path(readable=False), metavar="FILE.rrd", help="Write a file instead.")
def view(path: str, episodes: list[int] | None, save: str | None) -> None:
    """Watch episodes in the Rerun viewer.

    It shows the cameras, the task, and curves of the other fields, until the window is closed. It sends
    nothing to any other host. It only reads the store, so it works beside a live writer.
    """
    with mmreplay.open(path) as buffer, ExitStack() as bar:
        update = bar.enter_context(progress_bar("Reading"))

        def progress(done: int, total: int) -> None:
            update(done, total)
            if done == total:  # the bar must not stay for as long as the window
                bar.close()

        shown = mmreplay.plot.view(buffer, episodes, save=save, progress=progress)
    if save:
        say(f"Wrote {'episode' + 's' * (len(shown) > 1)} {', '.join(map(str, shown))} to {save}")
