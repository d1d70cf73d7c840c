"""`mmreplay copy`."""

from __future__ import annotations

from typing import Any

import click

import mmreplay

from .options import COMPRESSION, COUNT, SEED, choice_options, json_option
from .output import print_json, progress_bar, say, steps_in_episodes


@click.command()
@click.argument("sources", metavar="SOURCE...", nargs=-1, required=True, type=click.Path(readable=False))
@click.argument("dest", type=click.Path(readable=False))
@choice_options
@click.option("--min-return", type=float, help="Keep episodes with at least this return.")
@click.option("--max-return", type=float, help="Keep episodes with at most this return.")
@click.option("--min-length", type=COUNT, help="Keep episodes of at least this many steps.")
@click.option("--max-length", type=COUNT, help="Keep episodes of at most this many steps.")
@click.option(
    "--top",
    metavar="FRACTION",
    type=click.FloatRange(0, 1, min_open=True),
    help="Of the rest, keep this fraction with the highest returns.",
)
@click.option(
    "--validation", type=click.Path(readable=False), help="Put some episodes in this store instead."
)
@click.option(
    "--validation-fraction",
    metavar="FRACTION",
    type=click.FloatRange(0, 1, min_open=True, max_open=True),
    help="How many of the episodes go there.  [default: 0.1]",
)
@click.option("--seed", type=SEED, default=0, show_default=True, help="Seed the split.")
@click.option("--compression", type=COMPRESSION, help="The codecs.  [default: keep them]")
@json_option
def copy(sources: tuple[str, ...], dest: str, as_json: bool, **options: Any) -> None:
    """Merge, filter and split stores by episode.

    The sources are only read. DEST appears whole or not at all, and nothing is overwritten.
    """
    if options["validation_fraction"] is not None and options["validation"] is None:
        raise click.UsageError("--validation-fraction needs --validation PATH")
    with progress_bar("Copying") as update:
        report = mmreplay.copy(sources, dest, progress=update, **options)
    if as_json:
        print_json(report)
        return
    for path, counts in ((dest, report), (options["validation"], report["validation"])):
        if counts:
            say(f"{path}: {steps_in_episodes(counts)}")
    for note in report["notes"]:
        say(f"note: {note}")
