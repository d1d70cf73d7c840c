"""The entry point. Commands import numpy and the rest only when they run, so that --help is quick."""

from __future__ import annotations

from typing import Any

import click

import mmreplay

from .checkpoint import checkpoint
from .compact import compact
from .copy import copy
from .create import create
from .delete import delete
from .episodes import episodes
from .export import export
from .import_ import import_
from .inspect import inspect
from .output import one_line
from .record import record
from .report import report
from .resize import resize
from .sync import sync
from .verify import verify
from .view import view


class Commands(click.Group):
    """Reports every expected fault as one line of harmless text."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except click.UsageError as error:
            raise click.UsageError(one_line(error.format_message()), error.ctx) from error
        except BrokenPipeError:
            raise  # click ends quietly, as `| head` expects
        except (click.ClickException, mmreplay.Error, OSError) as error:
            raise click.ClickException(one_line(str(error))) from error


@click.group(
    "mmreplay",
    cls=Commands,
    commands=[
        create,
        record,
        inspect,
        episodes,
        verify,
        compact,
        delete,
        resize,
        checkpoint,
        import_,
        export,
        copy,
        sync,
        report,
        view,
    ],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="mmreplay", prog_name="mmreplay")
def main() -> None:
    """Record, examine and maintain replay stores.

    Exit codes: 0 on success, 1 on a fault, 2 on wrong usage.
    """
