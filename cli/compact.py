"""`mmreplay compact`."""

from __future__ import annotations

import click

import mmreplay

from .options import COMPRESSION, json_option, path_argument
from .output import print_json, progress_bar, say, size


@click.command()
@path_argument
@click.option("--compression", type=COMPRESSION, help="Change the codec.  [default: keep it]")
@json_option
def compact(path: str, compression: str | None, as_json: bool) -> None:
    """Rewrite a store in less space.

    It drops evicted rows and deleted steps' values, compresses harder, and folds the journals and any
    updates in. Ids and priorities stay. It is safe to kill, and refuses to run beside a writer or a learner.
    """
    with progress_bar("Compacting") as update:
        report = mmreplay.compact(path, compression, progress=update)
    if as_json:
        print_json(report)
        return
    saved = report["bytes_saved"]
    change = f"saved {saved:,} bytes" if saved >= 0 else f"grew by {-saved:,} bytes"
    sizes = f"{size(report['bytes_before'])} to {size(report['bytes_after'])}"
    say(f"{path}: {sizes}, {change} (compression {report['compression']})")
