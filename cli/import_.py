"""`mmreplay import`."""

from __future__ import annotations

import shlex
from typing import Any

import click

import mmreplay
from mmreplay import formats

from .options import COMPRESSION, COUNT, choice_options, json_option, path_argument
from .output import print_json, progress_bar, say, steps_in_episodes

FORMATS = [*formats.FORMATS, *formats.ALIASES]
_FEW_FRAMES = 8  # from one key frame to the next


def _columns(ctx: click.Context, param: click.Parameter, pairs: tuple[str, ...]) -> Any:
    columns: dict[str, list[str]] = {}
    for pair in pairs:
        field, equals, names = pair.partition("=")
        if not field.strip() or not equals:
            raise click.BadParameter(f"{pair!r} is not of the form FIELD=NAME[,NAME...]")
        columns.setdefault(field.strip(), []).extend(filter(None, map(str.strip, names.split(","))))
    return {field: names[0] if len(names) == 1 else names for field, names in columns.items()} or None


@click.command("import")
@click.argument("source", type=click.Path(readable=False))
@path_argument
@click.option(
    "--format",
    type=click.Choice(FORMATS),
    metavar="NAME",
    help=f"One of {', '.join(FORMATS)}.  [default: detect it]",
)
@choice_options
@click.option("--compression", type=COMPRESSION, default="auto", show_default=True, help="The store's codec.")
@click.option(
    "--frame-stack", type=COUNT, help="Observations are this many overlapping frames.  [default: guess]"
)
@click.option(
    "--column",
    "columns",
    multiple=True,
    callback=_columns,
    metavar="FIELD=NAME[,NAME...]",
    help="Which of the source's columns or keys make a field, as in obs=x,y or action=torque. "
    "With no name, as in t=, it has none. Repeatable.",
)
@click.option(
    "--ending",
    type=click.Choice(["terminated", "truncated", "unknown"]),
    help="Why episodes end, where the source does not say.  "
    "[default: terminated, if marked done or if the last reward could not be sampled otherwise]",
)
@click.option("--split", help="The split to take (RLDS, robomimic, OGBench), or all (RLDS, OGBench).")
@click.option("--max-episode-steps", type=COUNT, help="The time limit, for a file without timeouts (D4RL).")
@click.option(
    "--episode-end",
    type=click.Choice(["flags", "timeouts", "terminals", "jumps", "none"]),
    help="What ends an episode (D4RL).",
)
@click.option(
    "--last-action",
    type=click.Choice(["keep", "drop"]),
    help="Whether an episode's last row is a step (RLDS).",
)
@click.option("--stack-size", type=COUNT, help="The frames in an observation (DQN Replay).  [default: 4]")
@click.option(
    "--missing-chunks",
    type=click.Choice(["error", "fill"]),
    help="Whether an absent chunk is damage or the fill value (diffusion-policy).",
)
@click.option("--delimiter", help="The character between cells (CSV).")
@click.option("--decimal", help="The decimal mark, . or , (CSV).")
@click.option("--encoding", help="The text encoding (CSV).")
@json_option
def import_(source: str, path: str, as_json: bool, **options: Any) -> None:
    """Make a store of a dataset in another format.

    It streams, and the store appears only when it is whole. Where a file is ambiguous, the message names
    the option that settles it.
    """
    given = {name: value for name, value in options.items() if value is not None}
    with progress_bar("Importing") as update:
        report = mmreplay.import_dataset(source, path, progress=update, **given)
    if as_json:
        print_json(report)
        return
    say(f"{path}: {steps_in_episodes(report)}, from {report['format']}")
    for camera in report.get("cameras", ()):
        keys = f", a key frame in {camera['key_interval']}" if camera["key_interval"] > 1 else ""
        cost = f"a frame takes {camera['milliseconds']:.1f} ms of a core to read"
        say(f"{camera['field']}: {camera['codec']}{keys}; {cost}")
    if any(camera["key_interval"] > _FEW_FRAMES for camera in report.get("cameras", ())):
        command = shlex.join(["mmreplay", "compact", path, "--compression", "jpeg"])
        say(f"Key frames are rare, so random reads are slow. For a larger, faster and lossy store: {command}")
    for note in report["notes"]:
        say(f"note: {note}")
