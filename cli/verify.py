"""`mmreplay verify`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import click

import mmreplay

from .options import json_option, path_argument
from .output import counted, print_json, print_table, progress_bar, say


@click.command()
@path_argument
@click.option("--repair", is_flag=True, help="Keep every intact step, and set the damaged files aside.")
@click.option("--no-decode", is_flag=True, help="Do not decode imported video, which takes most of the time.")
@json_option
def verify(path: str, repair: bool, no_decode: bool, as_json: bool) -> None:
    """Check every checksum and link of a store, and decode its video.

    It names each damaged file and the steps that depend on it, and then exits with 1. With --repair it
    makes the store whole, says what was lost, and exits with 0.
    """
    with progress_bar("Repairing" if repair else "Verifying") as update:
        report = mmreplay.verify(path, repair=repair, decode=not no_decode, progress=update)
    faults = report["faults"]
    if as_json:
        print_json(report)
    elif not faults:
        say(f"{path}: ok, {counted(report['steps'], 'step')} in {counted(report['files'], 'file')}")
    else:
        rows = [(fault["file"], _steps(fault["steps"]), fault["problem"]) for fault in faults]
        print_table(["file", "steps", "problem"], rows)
        if repair:
            _print_repair(path, report)
    if not report["ok"]:
        more = f" (and {len(faults) - 1:,} more)" if len(faults) > 1 else ""
        raise click.ClickException(f"{path} is damaged: {faults[0]['file']}: {faults[0]['problem']}{more}")


def _print_repair(path: str, report: dict[str, Any]) -> None:
    lost = report["lost"]
    if lost:
        print_table(["lost ids", "steps"], [(_steps(span), f"{span[1] - span[0]:,}") for span in lost])
    for note in report["notes"]:
        say(note)
    if report["set_aside"] is not None:
        say(f"The damaged files are in {os.path.join(path, report['set_aside'])}")
    if report["ok"]:
        count = sum(end - first for first, end in lost)
        say(f"{path}: repaired, {counted(report['steps'], 'step')} kept and {count:,} lost")


def _steps(span: Sequence[int] | None) -> str:
    return "-" if span is None else f"{span[0]} to {span[1] - 1}"
